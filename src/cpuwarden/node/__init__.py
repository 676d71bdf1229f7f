"""The reconcile loop that `run` and `agent` share, with its state, API and metrics."""
