"""Advisory locks that end with the process, however it ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cpuwarden.core.errors import WardenError


@contextmanager
def locked(descriptor: int, if_taken: WardenError) -> Iterator[None]:
    """Never waits. The descriptor is closed on the way out."""
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise if_taken from None
        yield
    finally:
        os.close(descriptor)
