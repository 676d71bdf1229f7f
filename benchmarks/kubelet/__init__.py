"""Admission time of the real kubelet beside cpuwarden's, on the same made-up machines."""
