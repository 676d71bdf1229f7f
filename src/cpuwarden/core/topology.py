"""The machine. A CPU is a logical processor, and a core is a set of sibling CPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cpuwarden.core.cpuset import NO_CPUS, CpuSet


@dataclass(frozen=True)
class Topology:
    """`cores`, `sockets`, `l3` and `numa` each partition the online CPUs.

    The tuples are ordered by lowest CPU; `l3` is empty on a machine that reports no such cache.
    """

    online: CpuSet
    cores: tuple[CpuSet, ...]
    sockets: tuple[CpuSet, ...]
    numa: Mapping[int, CpuSet]
    """By kernel node id. A node that has only memory maps to the empty set."""
    l3: tuple[CpuSet, ...] = ()
    offline: CpuSet = NO_CPUS
    isolated: CpuSet = NO_CPUS
    """The online CPUs in `isolcpus`."""
    efficiency: CpuSet = NO_CPUS
    """The slower CPUs of a machine with more than one kind of core."""
    distances: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    socket_ids: tuple[int, ...] = ()
    """The kernel's id of each of `sockets`, where known. The kubelet breaks ties by these."""
    l3_ids: tuple[int, ...] = ()
    """The same for `l3`."""
    memory_bytes: int | None = None
    numa_memory_bytes: Mapping[int, int] = field(default_factory=dict)
