"""Decisions as values: no I/O, clock or logging."""
