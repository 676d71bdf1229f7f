"""Cpuset partitions on cgroup v2, whose CPUs the kernel refuses to every other cgroup.

A cgroup deep in the tree becomes one once it and each of its ancestors list the CPUs in
`cpuset.cpus.exclusive`. The lists alone take nothing from anybody.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from cpuwarden.core.cgroups.names import from_the_top
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.linux.cgroups.cpuset import effective_cpus, partitioned_cpus, read_cpus
from cpuwarden.linux.cgroups.fs import Cgroups

_TYPE, _LIST = "cpuset.cpus.partition", "cpuset.cpus.exclusive"


class PartitionType(StrEnum):
    MEMBER = "member"
    """No partition."""
    ROOT = "root"
    ISOLATED = "isolated"
    """The scheduler does not balance load between its CPUs."""


class Partition(NamedTuple):
    type: str
    cpus: CpuSet
    invalid: str = ""
    """The kernel's reason, if it has accepted the type and does not act on it."""


def read_partition(cgroups: Cgroups, path: str) -> Partition:
    kind, _, invalid = cgroups.cpuset.read(path, _TYPE).partition(" ")
    reason = invalid.removeprefix("invalid").strip(" ()") or invalid
    return Partition(kind, partitioned_cpus(cgroups, path), reason)


def write_type(cgroups: Cgroups, path: str, kind: PartitionType) -> None:
    cgroups.cpuset.write(path, _TYPE, kind)


def read_exclusive(cgroups: Cgroups, path: str) -> CpuSet:
    return read_cpus(cgroups, path, _LIST)


def write_exclusive(cgroups: Cgroups, path: str, cpus: CpuSet) -> None:
    cgroups.cpuset.write(path, _LIST, str(cpus))


def cpus_with_partitions(cgroups: Cgroups, path: str, kubepods: str) -> CpuSet | None:
    """What `path` would have if the partitions beneath `kubepods` had taken nothing from it."""
    cpus, taken = effective_cpus(cgroups, path), partitioned_cpus(cgroups, kubepods)
    return before_partitions(path, cpus, taken, lambda above: read_cpus(cgroups, above))


def before_partitions(
    path: str, effective: CpuSet | None, taken: CpuSet, configured: Callable[[str], CpuSet]
) -> CpuSet | None:
    """`configured` gives a cgroup's `cpuset.cpus`, from the live tree or from a capture."""
    if effective is None or not taken:
        return effective
    cpus = effective | taken
    # The kernel lets a partition keep CPUs that an administrator has taken from a cgroup above it.
    for above in from_the_top(path):
        cpus = configured(above) & cpus or cpus
    return cpus


def why_no_partitions(cgroups: Cgroups, kubepods: str) -> str:
    """Empty if there can be partitions beneath `kubepods`."""
    if cgroups.version == 1:
        return "cgroup v1 has no cpuset partitions"
    try:
        cgroups.cpuset.read(kubepods, _LIST)
    except FileNotFoundError:
        return "cpuset partitions need Linux 6.7 or later"
    hidden = "the top of the cgroup tree is out of reach, and a partition needs it"
    for path in ("/", *from_the_top(kubepods)):
        try:
            kind = cgroups.cpuset.read(path, _TYPE)
        except FileNotFoundError:
            kind = None
        # Only the machine's own top cgroup lacks the file.
        if (kind is None) != (path == "/"):
            return hidden
        if kind not in (None, PartitionType.MEMBER):
            return f"{path} is a partition itself, and a list written there would shrink it"
    return ""
