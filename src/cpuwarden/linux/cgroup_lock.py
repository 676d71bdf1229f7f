"""One manager for each root cgroup."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from cpuwarden.core.errors import WardenError
from cpuwarden.linux.cgroupfs import Cgroups, MountedHierarchy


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


def lock_existing_root(cgroups: Cgroups, cgroup: str) -> AbstractContextManager[None]:
    """The same for a root that is somebody else's to create, and so may be missing."""
    tree = cgroups.cpuset
    if isinstance(tree, MountedHierarchy) and tree.exists(cgroup):
        return lock_root_cgroup(tree.folder(cgroup), cgroup)
    return nullcontext()
