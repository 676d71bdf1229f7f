"""The topology policies: on which NUMA nodes a request may be met, and the search for those nodes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain, combinations, islice
from math import comb
from typing import NamedTuple

from cpuwarden.core.allocator.index import EXHAUSTIVE_NODES, TopologyIndex, spanned
from cpuwarden.core.pools import Pools
from cpuwarden.core.settings import NumaPolicy, PolicyOption

Nodes = frozenset[int]

_EXHAUSTIVE_SETS = comb(EXHAUSTIVE_NODES, EXHAUSTIVE_NODES // 2)
_DISTANCE_BUDGET = 2000
"""How many distances a search through every set may add up. Eight nodes need at most 1,400."""
_STARTS = 8


def fewest_nodes(sizes: Iterable[int], count: int) -> int | None:
    """How many nodes of these sizes it takes to hold `count` CPUs."""
    totals = accumulate(sorted(sizes, reverse=True), initial=0)
    return next((width for width, total in enumerate(totals) if total >= count), None)


class NodeSearch(NamedTuple):
    layout: TopologyIndex
    room: Mapping[int, int]
    """Free CPUs by node, in ascending order of node."""
    wanted: int
    required: Nodes
    closest: bool

    def narrowest(self, among: Collection[int] | None = None) -> Nodes | None:
        """The best of the smallest sets that include the required nodes and have room."""
        if among is not None and not self.required.issubset(among):
            return None
        others = {
            node: free
            for node, free in self.room.items()
            if free and node not in self.required and (among is None or node in among)
        }
        needed = self.wanted - sum(self.room[node] for node in self.required)
        width = fewest_nodes(others.values(), needed)
        if width is None:
            return None
        lowest = self.required | _lowest(others, width, needed)
        if not self.closest or not width:
            return lowest
        return min([lowest, *self._close_sets(others, width, needed)], key=self.rank)

    def within_sockets(self, sockets: int) -> Nodes | None:
        """The best set that spans no more than this many sockets."""
        members = [self.layout.nodes_of(socket) for socket in self.layout.sockets]
        members.sort(
            key=lambda nodes: (nodes.isdisjoint(self.required), -sum(map(self.room.__getitem__, nodes)))
        )
        limit = _EXHAUSTIVE_SETS if len(self.room) <= EXHAUSTIVE_NODES else 2
        groups = islice(combinations(members, sockets), limit)
        found = (self.narrowest(frozenset().union(*group)) for group in groups)
        return min(filter(None, found), key=self.rank, default=None)

    def rank(self, nodes: Nodes) -> tuple[int, int, int]:
        """Fewer nodes first, then less distance where that counts, then the lower highest node."""
        rows = (self.layout.distances[source] for source in nodes)
        spread = sum(sum(map(row.__getitem__, nodes)) for row in rows) if self.closest else 0
        return len(nodes), spread, sum(1 << node for node in nodes)

    def _close_sets(self, others: Mapping[int, int], width: int, needed: int) -> list[Nodes]:
        if comb(len(others), width) * (width + len(self.required)) ** 2 <= _DISTANCE_BUDGET:
            sets = combinations(others, width)
            return [
                self.required.union(nodes) for nodes in sets if sum(map(others.__getitem__, nodes)) >= needed
            ]
        roomiest = sorted(others, key=lambda node: -others[node])
        starts = roomiest[: _STARTS if width <= _STARTS else 2]
        return [self._grow_around(start, others, width, needed) for start in starts]

    def _grow_around(self, start: int, others: Mapping[int, int], width: int, needed: int) -> Nodes:
        """Keep adding the nearest node that still lets `width` of them reach the count."""
        distances = self.layout.distances
        chosen = set(self.required)
        pull = {node: sum(distances[node][member] for member in (start, *chosen)) for node in others}
        for places_left in reversed(range(width)):
            sizes = sorted(map(others.__getitem__, pull), reverse=True)
            least = needed - sum(sizes[:places_left])
            nearest = min([node for node in pull if others[node] >= least], key=pull.__getitem__)
            chosen.add(nearest)
            needed -= others[nearest]
            pull = {node: total + distances[node][nearest] for node, total in pull.items() if node != nearest}
        return frozenset(chosen)


def _lowest(room: Mapping[int, int], width: int, needed: int) -> Nodes:
    """From the top down, a node is left out whenever those below it can do without it."""
    if width == 1:
        return frozenset([next(node for node, free in room.items() if free >= needed)])
    chosen: list[int] = []
    sizes = sorted(room.values(), reverse=True)
    for node in reversed(list(room)):
        sizes.remove(room[node])
        if sum(sizes[: width - len(chosen)]) < needed:
            chosen.append(node)
            needed -= room[node]
    return frozenset(chosen)


@dataclass(frozen=True, slots=True)
class NumaRequest:
    """CPUs to be aligned together: a container's, or under the pod scope a pod's."""

    policy: NumaPolicy
    count: int
    devices: Nodes
    ever: int
    """The CPUs that an empty machine would offer, by which `restricted` judges."""
    tied: int = 0
    """CPUs that are already held, whose nodes must be among those chosen."""
    peak: int = 0
    """What it was while init containers ran. The nodes that were right then stay right."""


def align(pools: Pools, demand: NumaRequest, free: int, *, fewest_sockets: bool = False) -> int | None:
    """The CPUs of the nodes to draw on first, or None if the policy cannot be met.

    With `fewest_sockets`, `align-by-socket` puts few sockets before few nodes.
    """
    layout = pools.layout
    single = demand.policy is NumaPolicy.SINGLE_NUMA_NODE
    search = NodeSearch(
        layout,
        room={node: (cpus & free).bit_count() for node, cpus in layout.nodes.items()},
        wanted=demand.count,
        required=layout.nodes_of(demand.tied) if demand.tied else frozenset(),
        closest=pools.settings.prefer_closest_numa_nodes and not single,
    )
    nodes = _near_devices(pools, demand, search) if demand.devices else search.narrowest()
    if nodes is None:
        return layout.online if demand.policy is NumaPolicy.BEST_EFFORT else None
    if fewest_sockets and by_socket(pools, demand) and not demand.devices:
        sockets = fewest_nodes(((socket & free).bit_count() for socket in layout.sockets), demand.count)
        if sockets and sockets < spanned(layout.sockets, layout.cpus_of(nodes)):
            tighter = search.within_sockets(sockets)
            if tighter and (not demand.policy.binding or _is_ideal(pools, demand, tighter)):
                nodes = tighter
    if not _is_ideal(pools, demand, nodes):
        within = search.within_sockets(_fewest_sockets(pools, demand)) if by_socket(pools, demand) else None
        if within and _is_ideal(pools, demand, within):
            nodes = within
        elif demand.policy is not NumaPolicy.BEST_EFFORT:
            return None
    return layout.cpus_of(nodes)


def allowed_regions(pools: Pools, demand: NumaRequest, free: int) -> Iterator[int]:
    """The CPUs of each widest set of nodes that a binding policy allows and that has room.

    A set that it forbids comes as no CPUs, so that the caller can count the work.
    """
    layout, tied = pools.layout, pools.layout.nodes_of(demand.tied)
    single = demand.policy is NumaPolicy.SINGLE_NUMA_NODE
    base = tied if single else tied | demand.devices
    room = {node: (cpus & free).bit_count() for node, cpus in layout.nodes.items() if cpus & free}
    others = sorted(room.keys() - base, key=lambda node: (-room[node], node))
    width = min(max(ideal_width(pools, demand) - len(base), 0), len(others))

    def grown(nodes: Nodes, start: int, places: int, needed: int) -> Iterator[Nodes]:
        if not places and needed <= 0:
            yield nodes
        for index in range(start, len(others) - places + 1) if places else ():
            if sum(map(room.__getitem__, others[index : index + places])) < needed:
                break
            yield from grown(nodes | {others[index]}, index + 1, places - 1, needed - room[others[index]])

    sets: Iterable[Nodes] = grown(base, 0, width, demand.count - sum(room.get(node, 0) for node in base))
    if by_socket(pools, demand):
        groups = combinations(layout.sockets, min(_fewest_sockets(pools, demand), len(layout.sockets)))
        sets = chain(sets, (layout.nodes_of(sum(group)) for group in groups))
    for nodes in sets:
        yield layout.cpus_of(nodes) if tied <= nodes and _is_ideal(pools, demand, nodes) else 0


def is_aligned(pools: Pools, demand: NumaRequest) -> bool:
    """Whether the CPUs that are held could have come from a choice that `align` allows."""
    if _is_ideal(pools, demand, pools.layout.nodes_of(demand.tied)):
        return True
    # To the kubelet each chosen node opens its whole socket, and what it placed must not move.
    opened = by_socket(pools, demand) and not demand.devices
    return opened and spanned(pools.layout.sockets, demand.tied) <= ideal_width(pools, demand)


def _is_ideal(pools: Pools, demand: NumaRequest, nodes: Nodes) -> bool:
    """Whether these nodes are as good as an empty machine could offer."""
    devices = demand.devices
    if demand.policy is NumaPolicy.SINGLE_NUMA_NODE:
        return len(nodes) == 1 and (not devices or nodes <= devices)
    if devices and nodes <= devices:
        return True
    if len(nodes | devices) <= ideal_width(pools, demand):
        return True
    sockets = spanned(pools.layout.sockets, pools.layout.cpus_of(nodes | devices))
    return by_socket(pools, demand) and sockets <= _fewest_sockets(pools, demand)


def _near_devices(pools: Pools, demand: NumaRequest, search: NodeSearch) -> Nodes | None:
    """The devices' own nodes if they have room. Otherwise as few nodes as possible, and near them."""
    if local := search.narrowest(among=demand.devices):
        return local
    best = search.narrowest()
    if best is None:
        return None
    layout = pools.layout
    around = search._replace(required=search.required | demand.devices)
    options = [best, around.narrowest() or best]
    if len(best) == 1 and not search.required:
        options += [frozenset([node]) for node, free in search.room.items() if free >= demand.count]

    def remoteness(nodes: Nodes) -> tuple[int, int]:
        return len(nodes), sum(layout.distances[device][node] for device in demand.devices for node in nodes)

    return min(options, key=remoteness)


def ideal_width(pools: Pools, demand: NumaRequest) -> int:
    """How many nodes the demand would need on an empty machine."""
    if demand.policy is NumaPolicy.SINGLE_NUMA_NODE:
        return 1
    sizes = [(cpus & demand.ever).bit_count() for cpus in pools.layout.nodes.values()]
    return fewest_nodes(sizes, max(demand.count, demand.peak)) or len(sizes)


def by_socket(pools: Pools, demand: NumaRequest) -> bool:
    return (
        PolicyOption.ALIGN_BY_SOCKET in pools.settings.options
        and demand.policy is not NumaPolicy.SINGLE_NUMA_NODE
        and len(pools.layout.nodes) >= len(pools.layout.sockets)
    )


def _fewest_sockets(pools: Pools, demand: NumaRequest) -> int:
    nodes_per_socket = len(pools.layout.nodes) // len(pools.layout.sockets)
    return -(-ideal_width(pools, demand) // nodes_per_socket)
