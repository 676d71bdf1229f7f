"""Reads a node once, into `Facts`. Nothing here writes, and nothing here judges."""

from cpuwarden.doctor.gather.node import FACTS_PATH, gather

__all__ = ["FACTS_PATH", "gather"]
