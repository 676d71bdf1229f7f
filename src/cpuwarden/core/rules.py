"""Where cpuwarden's choices and a stock kubelet's part ways, as one value that is chosen with the pools."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cpuwarden.core.allocator import packing
from cpuwarden.core.allocator.distribute import distribute
from cpuwarden.core.allocator.index import TopologyIndex, spanned, touching
from cpuwarden.core.settings import PolicyOption


def take_like_kubelet(layout: TopologyIndex, options: frozenset[PolicyOption], free: int, count: int) -> int:
    """`count` of the free CPUs, as kubelet 1.34 chooses them under these policy options."""
    strategies: Sequence[packing.Strategy] = packing.PACKED
    whole_cores = PolicyOption.FULL_PCPUS_ONLY in options
    if PolicyOption.DISTRIBUTE_ACROSS_NUMA in options:
        return distribute(layout, free, count, layout.threads if whole_cores else 1, swap=True)
    if PolicyOption.PREFER_UNCORE_CACHE in options:
        strategies = packing.CACHE_ALIGNED
    elif PolicyOption.DISTRIBUTE_ACROSS_CORES in options and not whole_cores:
        strategies = packing.ACROSS_CORES
    return packing.pack(layout, strategies, free, count)


def take_as_named(layout: TopologyIndex, options: frozenset[PolicyOption], free: int, count: int) -> int:
    """The kubelet's choice, except where an option would not do what its name says."""
    whole_cores = PolicyOption.FULL_PCPUS_ONLY in options
    across_nodes = PolicyOption.DISTRIBUTE_ACROSS_NUMA in options
    by_cache = PolicyOption.PREFER_UNCORE_CACHE in options and not across_nodes
    if by_cache:
        usual = packing.pack(layout, packing.CACHE_ALIGNED, free, count)
        roomy = packing.with_room(layout.l3, free, count)
        fewest = packing.fewest_groups(
            layout.l3, free & (roomy or touching(layout.nodes.values(), usual)), count
        )
        if spanned(layout.l3, fewest) < spanned(layout.l3, usual):
            usual = packing.pack(layout, packing.PACKED, free & fewest, count)
    elif across_nodes:
        usual = distribute(layout, free, count, layout.threads if whole_cores else 1)
    else:
        across_cores = PolicyOption.DISTRIBUTE_ACROSS_CORES in options and not whole_cores
        usual = packing.pack(layout, packing.SPREAD if across_cores else packing.PACKED, free, count)
    if PolicyOption.ALIGN_BY_SOCKET in options and len(layout.sockets) <= len(layout.nodes):
        sockets = packing.fewest_groups(layout.sockets, free, count)
        if spanned(layout.sockets, sockets) < spanned(layout.sockets, usual):
            if across_nodes and spanned(layout.sockets, sockets) == 1:
                # The roomiest socket leaves the nodes most even.
                sockets = max(layout.sockets, key=lambda socket: (socket & free).bit_count())
            return take_as_named(layout, options - {PolicyOption.ALIGN_BY_SOCKET}, free & sockets, count)
    return usual


class Rules(NamedTuple):
    """Whose choices are made: cpuwarden's, or in a prediction a stock kubelet's."""

    take: Callable[[TopologyIndex, frozenset[PolicyOption], int, int], int]
    plans_pods: bool
    """Whether a pod is placed as a whole, and its init containers give their CPUs back."""
    heeds_pods: bool
    """Whether a pod's annotations, priority and sandbox bear on what its containers ask for."""
    guards_pool: bool
    static_is_critical: bool


OWN_RULES = Rules(take_as_named, plans_pods=True, heeds_pods=True, guards_pool=True, static_is_critical=False)
KUBELET_RULES = Rules(
    take_like_kubelet, plans_pods=False, heeds_pods=False, guards_pool=False, static_is_critical=True
)
