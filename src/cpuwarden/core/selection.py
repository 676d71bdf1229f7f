"""From a wish and the CPUs that are open to it, to the CPUs that it gets."""

from collections.abc import Iterable, Iterator

from cpuwarden.core import packing
from cpuwarden.core.annotations import CoreKind, Isolated, Smt
from cpuwarden.core.layout import Layout, touching
from cpuwarden.core.pools import Pools, take_by_options
from cpuwarden.core.settings import PolicyOption
from cpuwarden.core.wishes import Wish

_SMT_OPTIONS = frozenset({PolicyOption.FULL_PCPUS_ONLY, PolicyOption.DISTRIBUTE_ACROSS_CORES})


def tiers(pools: Pools, wish: Wish) -> list[int]:
    """The sets that a grant may come from, the most wanted first. A grant lies within one of them."""
    grantable, isolated = pools.grantable.mask, pools.isolated.mask
    found = [grantable & isolated] if wish.isolated else []
    if wish.isolated is not Isolated.REQUIRE:
        found.append(grantable & ~isolated)
    slow = pools.topology.efficiency.mask
    if not slow or pools.like_kubelet:
        return found
    if wish.kind:
        return [tier & (slow if wish.kind is CoreKind.EFFICIENCY else ~slow) for tier in found]
    return [choice for tier in found for choice in (tier & ~slow, tier)]


def take(pools: Pools, wish: Wish, free: int, count: int) -> int:
    """At most `count` of the free CPUs, by the strategies that the node's options and the wish call for."""
    layout, options = pools.layout, pools.settings.options
    if wish.smt is Smt.SPREAD:
        return packing.pack(layout, packing.SPREAD, free, count)
    if wish.smt:
        options -= _SMT_OPTIONS
        if wish.whole_cores:
            options |= {PolicyOption.FULL_PCPUS_ONLY}
    taken = take_by_options(layout, options, free, count)
    if wish.whole_cores and not layout.even and layout.whole_cores(taken) != taken:
        return packing.pack(layout, packing.CORES_ONLY, free, count)
    return taken


def take_nearest(pools: Pools, wish: Wish, free: int, count: int, regions: Iterable[int]) -> int:
    """Use up each region in turn, and then the rest of the machine."""
    taken = 0
    for region in (*regions, free):
        candidates = free & region & ~taken
        if needed := min(count - taken.bit_count(), candidates.bit_count()):
            taken |= take(pools, wish, candidates, needed)
    return taken


def surroundings(layout: Layout, wish: Wish, cpus: int) -> Iterator[int]:
    """Ever wider regions around `cpus`."""
    if wish.smt is not Smt.SPREAD:
        yield touching(layout.cores, cpus)
    nodes = touching(layout.nodes.values(), cpus)
    yield touching(layout.l3, cpus) & nodes
    yield nodes
    yield touching(layout.sockets, cpus)
