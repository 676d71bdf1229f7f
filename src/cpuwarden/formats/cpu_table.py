"""From one row per online CPU, which is how every source lists a machine, to a topology."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum
from itertools import pairwise
from typing import Final, NamedTuple, TypeVar

from cpuwarden.core.cpuset import MAX_CPU_ID, NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.topology import Topology
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.values import convert

# The kernel's MAX_NUMNODES at its largest is 1024.
MAX_NODE_ID: Final = 1023
SAVE_TABLE: Final = "give the whole output of `lscpu -e --all`, or a `cpuwarden capture`"

# Intel's efficiency cores come in clusters of four.
_EFFICIENCY_CLUSTER = 4
# A chip's favoured cores are up to 6% faster than their peers, and efficiency cores over 10% slower.
_SLOWER_KIND = 0.9

_T = TypeVar("_T")


class Doubt(Enum):
    """What a source leaves open, and what is assumed instead."""

    NUMA = "does not say which CPUs are in which NUMA node, so the nodes are a guess"
    SOCKETS = "does not say which CPUs are in which socket, so the sockets are a guess"
    L3 = "does not say which CPUs share an L3 cache"
    SIBLINGS = "has no caches to confirm its siblings, and an ARM chip's core ids can repeat without SMT"
    UNLISTED = "has rows that name no CPU, which are left out"
    DISALLOWED = "leaves out CPUs that are offline or that lstopo could not use, and all count as offline"


class UnknownSiblingsError(InputError):
    """The source is sound, but no answer can do without the cores."""

    def __init__(self, source: str) -> None:
        super().__init__(f"{source} does not say which CPUs are siblings", remedy=SAVE_TABLE)


class Part(NamedTuple):
    """A socket or a cache. `key` tells it from the others; `id` is the kernel's, which may repeat."""

    key: Hashable
    id: int | None = None


class CpuRow(NamedTuple):
    cpu: int
    core: Hashable
    """Equal for siblings. It need only be unique within a socket."""
    socket: Part
    node: int | None
    """None if no NUMA node lists the CPU."""
    l3: Part | None = None
    speed: int = 0
    """The highest frequency or the capacity, in any one unit; 0 if unknown."""


def assemble(rows: Sequence[CpuRow], *, offline: Iterable[int] = (), nodes: Iterable[int] = ()) -> Topology:
    """Group the rows. `nodes` adds NUMA nodes that may have no CPU."""
    if not rows:
        raise InputError("no online CPU is listed", remedy=SAVE_TABLE)
    listed, offline = Counter(row.cpu for row in rows), list(offline)
    if max([*listed, *offline]) > MAX_CPU_ID:
        raise InputError(f"a CPU id must be between 0 and {MAX_CPU_ID}", remedy=SAVE_TABLE)
    if len(listed) < len(rows):
        raise InputError(
            f"CPU {listed.most_common(1)[0][0]} is listed twice", remedy="keep one machine in the file"
        )
    online = CpuSet.of(row.cpu for row in rows)
    cores = tuple(_group((row.cpu, (row.socket.key, row.core)) for row in rows).values())
    sockets, socket_ids = _parts([(row.cpu, row.socket) for row in rows])
    l3, l3_ids = _caches(rows)
    known = {*nodes, *(row.node for row in rows if row.node is not None)}
    # CPUs that no node lists share the first id that is not taken: 0 on a kernel without NUMA.
    spare = min(set(range(len(known) + 1)) - known)
    by_node = _group((row.cpu, spare if row.node is None else row.node) for row in rows)
    node_ids = sorted(known | {spare} if spare in by_node else known)
    missing = CpuSet.of(offline) - online
    if node_ids[-1] > MAX_NODE_ID:
        raise InputError(f"NUMA node id {node_ids[-1]} is too large", remedy=f"use ids up to {MAX_NODE_ID}")
    return Topology(
        online=online,
        cores=cores,
        sockets=sockets,
        numa={node: by_node.get(node, NO_CPUS) for node in node_ids},
        l3=l3,
        offline=missing,
        efficiency=_slower(rows) or (NO_CPUS if missing else _unpaired(cores, online)),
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


def first_claims(cpus: CpuSet, claims: Iterable[tuple[int, CpuSet]]) -> dict[int, int]:
    """For each of these CPUs, the first id whose set holds it. Sets overlap on real machines."""
    owner_of: dict[int, int] = {}
    for owner, claimed in claims:
        owner_of |= dict.fromkeys(claimed & cpus, owner)
        cpus -= claimed
    return owner_of


def number(text: str, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise InputError(f"{name} is {text[:40]!r}, not a number", remedy=SAVE_TABLE)
    return int(text)


def embedded_json(text: str, shape: type[_T]) -> _T:
    """The JSON object in a text that may have a shell's prompts before and after it."""
    start = found.start() if (found := re.search(r"\{\s*[^\w\s{}]\w", text)) else 0
    first, *others = load_documents(
        "\n" * text.count("\n", 0, start) + text[start : text.rfind("}") + 1 or None], ""
    ) or [None]
    if others:
        raise InputError("there is more than one document", remedy="keep one machine in the file")
    return convert(first, shape)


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


def _slower(rows: Sequence[CpuRow]) -> CpuSet:
    """The CPUs below the first large step in speed. One prime core above the others is not a kind."""
    speeds = sorted({(row.socket.key, row.core): row.speed for row in rows}.values(), reverse=True)
    steps = (low for high, low in pairwise(speeds[len(speeds) > 2 :]) if 0 < low <= high * _SLOWER_KIND)
    limit = next(steps, 0)
    return CpuSet.of(row.cpu for row in rows if 0 < row.speed <= limit)


def _unpaired(cores: Sequence[CpuSet], online: CpuSet) -> CpuSet:
    """An Intel hybrid's efficiency cores, by their look: single threads beside SMT cores.

    Cores whose siblings are offline look the same, but leave gaps in the ids or have distant siblings.
    """
    single = CpuSet.union(core for core in cores if len(core) == 1)
    paired = [core for core in cores if len(core) > 1]
    if not paired or len(single) < _EFFICIENCY_CLUSTER:
        return NO_CPUS
    adjacent = max(online) < len(online) and all(max(core) == core.lowest + 1 for core in paired)
    return single if adjacent or single.lowest > max(online - single) else NO_CPUS
