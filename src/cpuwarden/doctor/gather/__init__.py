"""Reads a node once, into `Facts`. Nothing here writes, and nothing here judges."""

from cpuwarden.doctor.gather.node import gather
from cpuwarden.doctor.gather.warden import StateDirs

__all__ = ["StateDirs", "gather"]
