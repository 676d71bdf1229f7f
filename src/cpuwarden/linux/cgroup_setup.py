"""The steps that make a new cgroup fit to hold processes."""

import errno
import posixpath
from collections.abc import Collection

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.linux.cgroupfs import Cgroups, Hierarchy


def make_cgroup(cgroups: Cgroups, hierarchy: Hierarchy, path: str, within: CpuSet | None = None) -> None:
    """Make it if it is missing. A v1 cpuset takes no task while it is empty, so it gets its parent's."""
    if not hierarchy.exists(path):
        hierarchy.make(path)
    if cgroups.version == 2 or hierarchy != cgroups.cpuset:
        return
    parent = posixpath.dirname(path)
    if not hierarchy.read(path, "cpuset.mems"):
        hierarchy.write(path, "cpuset.mems", hierarchy.read(parent, "cpuset.mems"))
    if not hierarchy.read(path, "cpuset.cpus"):
        cpus = CpuSet.parse(hierarchy.read(parent, "cpuset.cpus"))
        hierarchy.write(path, "cpuset.cpus", str(cpus & (within or cpus)))


def missing_controllers(cgroups: Cgroups, path: str) -> list[str]:
    """Those of `cgroups` that a v2 cgroup does not yet hand down to its children."""
    handed_down = cgroups.cpuset.read(path, "cgroup.subtree_control").split()
    return [name for name in cgroups.hierarchies if name not in handed_down]


def set_controllers(unified: Hierarchy, path: str, names: Collection[str], *, enabled: bool) -> None:
    if names:
        sign = "+" if enabled else "-"
        unified.write(path, "cgroup.subtree_control", " ".join(sign + name for name in names))


def processes_in(hierarchy: Hierarchy, path: str) -> set[int]:
    """A cgroup's own processes. Those of another pid namespace are all listed as 0."""
    try:
        return set(map(int, hierarchy.read(path, "cgroup.procs").split()))
    except OSError as error:
        # ENODEV: removed during the read. EOPNOTSUPP: threaded, so its domain lists the processes.
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
            return set()
        raise
