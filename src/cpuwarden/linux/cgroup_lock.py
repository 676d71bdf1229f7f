"""One manager for each root cgroup."""

import os
from contextlib import AbstractContextManager, nullcontext

from cpuwarden.core.errors import WardenError
from cpuwarden.linux.cgroupfs import Cgroups, MountedHierarchy
from cpuwarden.linux.file_lock import locked


def lock_root_cgroup(folder: str, cgroup: str) -> AbstractContextManager[None]:
    """The lock is on the cgroup's own folder, so it holds across state folders and containers."""
    taken = WardenError(
        f"another cpuwarden already manages the root cgroup {cgroup}",
        remedy="stop it first; only `run` can be given a cgroupRoot of its own",
    )
    return locked(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), taken)


def lock_existing_root(cgroups: Cgroups, cgroup: str) -> AbstractContextManager[None]:
    """The same for a root that is somebody else's to create, and so may be missing."""
    tree = cgroups.cpuset
    if isinstance(tree, MountedHierarchy) and tree.exists(cgroup):
        return lock_root_cgroup(tree.folder(cgroup), cgroup)
    return nullcontext()
