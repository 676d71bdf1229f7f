"""One module per command, and the views that they print."""
