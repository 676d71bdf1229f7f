"""One manager for each root cgroup."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cpuwarden.core.errors import WardenError


@contextmanager
def lock_root_cgroup(folder: str, cgroup: str) -> Iterator[None]:
    """The lock is on the cgroup's own folder, so it holds across state folders and containers."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WardenError(
                f"another cpuwarden already manages the root cgroup {cgroup}",
                remedy="stop it, or give this one its own cgroupRoot",
            ) from None
        yield
    finally:
        os.close(descriptor)
