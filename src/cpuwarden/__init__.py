"""Exclusive CPUs for Kubernetes containers, proved from the kernel.

The interface is the command line and its JSON. Every module below this one is private.
"""

__version__ = "0.2.0"
__all__ = ["__version__"]
