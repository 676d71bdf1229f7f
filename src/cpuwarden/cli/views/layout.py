"""How a machine nests and who has each CPU, for the terminal's map and the picture alike."""

import string
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from cpuwarden.cli.output import counted, printable
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.topology import Topology
from cpuwarden.formats.cpu_table import id_of_each


@dataclass(frozen=True)
class Owners:
    reserved: CpuSet = NO_CPUS
    shared: CpuSet = NO_CPUS
    exclusive: Mapping[str, CpuSet] = field(default_factory=dict)
    """By the label to show."""
    load: Mapping[int, float] = field(default_factory=dict)
    """How busy each CPU is, from 0 to 1."""


class Role(Enum):
    EXCLUSIVE = auto()
    RESERVED = auto()
    SHARED = auto()
    ISOLATED = auto()
    UNUSABLE = auto()
    OFFLINE = auto()
    ONLINE = auto()


@dataclass(frozen=True)
class Use:
    """A line of the legend. `mark` stands beside each CPU's id, so that colour is never needed."""

    role: Role
    mark: str
    label: str
    cpus: CpuSet
    hue: int = 0
    """Counts the exclusive owners, for a view to pick a colour by."""


UNMARKED = Use(Role.ONLINE, "", "online", NO_CPUS)


@dataclass(frozen=True)
class Block:
    """The cores that have a socket, a NUMA node and an L3 cache in common."""

    socket: int
    node: int
    l3: int | None
    cores: Sequence[CpuSet]


def legend(topology: Topology, owners: Owners | None) -> list[Use]:
    """The uses that occur. Where two lines name a CPU, the first gives it its mark."""
    uses = []
    unusable = NO_CPUS
    if owners is not None:
        held = [(label, cpus) for label, cpus in owners.exclusive.items() if cpus]
        uses += [
            Use(Role.EXCLUSIVE, _letters(hue), printable(label), cpus, hue)
            for hue, (label, cpus) in enumerate(held)
        ]
        uses.append(Use(Role.RESERVED, "r", "reserved", owners.reserved))
        uses.append(Use(Role.SHARED, ".", "shared pool", owners.shared))
        unusable = topology.online - CpuSet.union(use.cpus for use in uses) - topology.isolated
    uses.append(Use(Role.ISOLATED, "i", "isolated", topology.isolated))
    uses.append(Use(Role.UNUSABLE, "u", "not usable", unusable))
    uses.append(Use(Role.OFFLINE, "x", "offline", topology.offline))
    return [use for use in uses if use.cpus]


def use_of_each(uses: Sequence[Use]) -> dict[int, Use]:
    return {cpu: use for use in reversed(uses) for cpu in use.cpus}


def blocks(topology: Topology) -> list[Block]:
    """Ordered by socket, then node, then lowest CPU."""
    socket_of = id_of_each(topology.sockets, topology.socket_ids)
    l3_of = id_of_each(topology.l3, topology.l3_ids)
    node_of = id_of_each(list(topology.numa.values()), list(topology.numa))
    grouped: dict[tuple[int, int, int | None], list[CpuSet]] = defaultdict(list)
    for core in topology.cores:
        grouped[socket_of[core.lowest], node_of[core.lowest], l3_of.get(core.lowest)].append(core)
    found = [Block(socket, node, l3, cores) for (socket, node, l3), cores in grouped.items()]
    return sorted(found, key=lambda block: (block.socket, block.node))


def summary(topology: Topology) -> str:
    parts = [
        counted(len(topology.online), "CPU"),
        counted(len(topology.cores), "core"),
        counted(len(topology.sockets), "socket"),
        counted(len(topology.numa), "NUMA node"),
    ]
    if topology.l3:
        parts.append(counted(len(topology.l3), "L3 group"))
    if topology.memory_bytes:
        parts.append(f"{gibibytes(topology.memory_bytes)} of memory")
    return ", ".join(parts)


def gibibytes(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def even_rows(count: int, most_per_row: int) -> int:
    """How many to put in a row so that the last row is not nearly empty."""
    rows = -(-count // max(most_per_row, 1))
    return -(-count // max(rows, 1)) or 1


def wrap_cpus(cpus: CpuSet, width: int, prefix: str = "") -> list[str]:
    """The list in lines that break only after a comma, since half a number would name another CPU."""
    lines = [prefix]
    for piece in str(cpus).replace(",", ", ").split():
        if lines[-1] and len(lines[-1]) + len(piece) > width:
            lines.append("")
        lines[-1] += piece
    return lines


def _letters(position: int) -> str:
    """A to Z, then AA, as a spreadsheet names its columns."""
    before, last = divmod(position, len(string.ascii_uppercase))
    return (_letters(before - 1) if before else "") + string.ascii_uppercase[last]
