"""Which NUMA nodes a request should come from: the fewest that have room, then the closest or lowest."""

from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate, combinations, islice
from math import comb
from typing import NamedTuple

from cpuwarden.core.layout import Layout

Nodes = frozenset[int]

EXHAUSTIVE_NODES = 8
"""Up to this many nodes, searches try every set. It is the most that a kubelet accepts by default."""
_EXHAUSTIVE_SETS = comb(EXHAUSTIVE_NODES, EXHAUSTIVE_NODES // 2)
_DISTANCE_BUDGET = 2000
"""How many distances a search through every set may add up. Eight nodes need at most 1,400."""
_STARTS = 8


def fewest_nodes(sizes: Iterable[int], count: int) -> int | None:
    """How many nodes of these sizes it takes to hold `count` CPUs."""
    totals = accumulate(sorted(sizes, reverse=True), initial=0)
    return next((width for width, total in enumerate(totals) if total >= count), None)


class NodeSearch(NamedTuple):
    layout: Layout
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
        distance = self.layout.distance
        spread = sum(distance(source, target) for source in nodes for target in nodes) if self.closest else 0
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
        distance = self.layout.distance
        chosen = set(self.required)
        pull = {node: sum(distance(node, member) for member in (start, *chosen)) for node in others}
        for places_left in reversed(range(width)):
            sizes = sorted((others[node] for node in pull), reverse=True)
            least = needed - sum(sizes[:places_left])
            nearest = min((node for node in pull if others[node] >= least), key=pull.__getitem__)
            chosen.add(nearest)
            needed -= others[nearest]
            pull = {node: total + distance(node, nearest) for node, total in pull.items() if node != nearest}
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
