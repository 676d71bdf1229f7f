"""From one row per online CPU, which is how every source lists a machine, to a topology."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Final, NamedTuple

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.topology import Topology

# The kernel's MAX_NUMNODES at its largest is 1024.
MAX_NODE_ID: Final = 1023

# Intel's efficiency cores come in clusters of four.
_EFFICIENCY_CLUSTER = 4


class Part(NamedTuple):
    """A socket or a cache. `key` tells it from the others; `id` is the kernel's, which may repeat."""

    key: Hashable
    id: int | None = None


class CpuRow(NamedTuple):
    cpu: int
    core: Hashable
    """Equal for siblings. It need only be unique within a socket."""
    socket: Part
    node: int
    l3: Part | None = None


def assemble(rows: Sequence[CpuRow], *, offline: CpuSet = NO_CPUS, nodes: Iterable[int] = ()) -> Topology:
    """Group the rows. `nodes` adds NUMA nodes that may have no CPU."""
    if not rows:
        raise InputError("the machine has no online CPU", remedy="save it again, whole")
    online = CpuSet.of(row.cpu for row in rows)
    cores = tuple(_group((row.cpu, (row.socket.key, row.core)) for row in rows).values())
    sockets, socket_ids = _parts([(row.cpu, row.socket) for row in rows])
    l3, l3_ids = _caches(rows)
    by_node = _group((row.cpu, row.node) for row in rows)
    node_ids = sorted({*nodes, *(row.node for row in rows)})
    if node_ids[-1] > MAX_NODE_ID:
        raise InputError(f"NUMA node id {node_ids[-1]} is too large", remedy=f"use ids up to {MAX_NODE_ID}")
    return Topology(
        online=online,
        cores=cores,
        sockets=sockets,
        numa={node: by_node.get(node, NO_CPUS) for node in node_ids},
        l3=l3,
        offline=offline - online,
        efficiency=NO_CPUS if offline - online else _unpaired_tail(cores),
        socket_ids=socket_ids,
        l3_ids=l3_ids,
    )


def id_of_each(groups: Sequence[CpuSet], ids: Sequence[int] = ()) -> dict[int, int]:
    """The way back: each CPU's group, by the kernel's id where that is known and else by position."""
    return {
        cpu: group_id
        for group_id, cpus in zip(ids or range(len(groups)), groups, strict=True)
        for cpu in cpus
    }


def _group(members: Iterable[tuple[int, Hashable]]) -> dict[Hashable, CpuSet]:
    """The CPUs of each key, ordered by lowest CPU."""
    masks: dict[Hashable, int] = defaultdict(int)
    for cpu, key in sorted(members, key=lambda member: member[0]):
        masks[key] |= 1 << cpu
    return {key: CpuSet(mask) for key, mask in masks.items()}


def _parts(members: Sequence[tuple[int, Part]]) -> tuple[tuple[CpuSet, ...], tuple[int, ...]]:
    """The groups, and their ids if every group has its own."""
    groups = _group((cpu, part.key) for cpu, part in members)
    id_of = {part.key: part.id for _, part in members}
    ids = tuple(number for key in groups if (number := id_of[key]) is not None and number >= 0)
    return tuple(groups.values()), ids if len(set(ids)) == len(groups) else ()


def _caches(rows: Sequence[CpuRow]) -> tuple[tuple[CpuSet, ...], tuple[int, ...]]:
    if all(row.l3 is None for row in rows):
        return (), ()
    # Some cores have no L3, such as Meteor Lake's low-power ones. They form a group per socket.
    return _parts([(row.cpu, row.l3 or Part(("no L3", row.socket.key))) for row in rows])


def _unpaired_tail(cores: Sequence[CpuSet]) -> CpuSet:
    """An Intel hybrid's efficiency cores, by their look: single threads, numbered after all SMT cores."""
    single = CpuSet.union(core for core in cores if len(core) == 1)
    paired = CpuSet.union(core for core in cores if len(core) > 1)
    if paired and len(single) >= _EFFICIENCY_CLUSTER and single.lowest > max(paired):
        return single
    return NO_CPUS
