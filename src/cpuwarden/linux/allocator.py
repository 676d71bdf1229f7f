"""Keeps a long-running process's resident memory close to what it uses."""

import ctypes

_M_MMAP_THRESHOLD = -3
# Above asyncio's receive buffer, which would otherwise be mapped anew for each read.
_LARGE_BYTES = 512 * 2**10


def return_large_blocks() -> None:
    """Have glibc give each large block back to the kernel when it is freed.

    Left alone it soon takes them from the heap, where each one that Python rebuilds, such as its table
    of interned names, leaves a hole of about a mebibyte.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
