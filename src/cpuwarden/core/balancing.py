"""`distribute-cpus-across-numa`: equal shares from the fewest NUMA nodes that can give them.

Among sets of that many nodes, the one that leaves the nodes' free counts most even wins.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations

from cpuwarden.core.layout import Layout
from cpuwarden.core.numa import EXHAUSTIVE_NODES
from cpuwarden.core.packing import PACKED, pack

Portions = list[tuple[int, int]]
"""How many CPUs to take from which node, in order. A node is its place in the ranking."""


def distribute(layout: Layout, free: int, count: int, unit: int) -> int:
    """Shares are multiples of `unit`. Where no equal shares exist, the CPUs are packed."""
    nodes = layout.ranked_nodes(free)
    room = [(node & free).bit_count() for node in nodes]
    if count and count % unit == 0:
        units_per_node = -(-layout.online.bit_count() // (unit * len(layout.nodes)))
        fewest = -(-count // (unit * units_per_node))
        for width in range(fewest, min(count // unit, len(nodes)) + 1):
            if portions := _best_portions(room, width, count, unit):
                taken = 0
                for node, size in portions:
                    taken |= pack(layout, PACKED, nodes[node] & free & ~taken, size)
                return taken
    return pack(layout, PACKED, free, count)


def _best_portions(room: Sequence[int], width: int, count: int, unit: int) -> Portions:
    share = count // width // unit * unit
    able = [node for node, free in enumerate(room) if free >= share]
    if len(able) < width:
        return []
    candidates: Iterable[Sequence[int]]
    if len(room) <= EXHAUSTIVE_NODES:
        candidates = combinations(able, width)
    else:
        candidates = [sorted(sorted(able, key=lambda node: -room[node])[:width])]
    options = (_portions(room, chosen, share, count, unit) for chosen in candidates)
    return min(filter(None, options), key=lambda portions: _unevenness(room, portions), default=[])


def _portions(room: Sequence[int], chosen: Sequence[int], share: int, count: int, unit: int) -> Portions:
    """A share from each node, then the remainder a unit at a time from whichever has most left."""
    left = {node: room[node] - share for node in chosen}
    portions = [(node, share) for node in chosen]
    for _ in range((count - share * len(chosen)) // unit):
        node = max(left, key=left.__getitem__)
        if left[node] < unit:
            return []
        left[node] -= unit
        portions.append((node, unit))
    return portions


def _unevenness(room: Sequence[int], portions: Portions) -> int:
    """The total is the same for every choice, so the sum of squares ranks them as the variance does."""
    left = list(room)
    for node, size in portions:
        left[node] -= size
    return sum(free * free for free in left)
