"""Finding CPUs for one container: its tier, then its NUMA nodes, then the CPUs themselves.

`keep` is what the container already has and must not lose. Nothing here records a choice.
"""

from dataclasses import replace

from cpuwarden.core import shortages
from cpuwarden.core.alignment import Demand, align
from cpuwarden.core.holdings import Holdings
from cpuwarden.core.layout import touching
from cpuwarden.core.numa_hint import follow_hint
from cpuwarden.core.packing import CORES_ONLY, pack
from cpuwarden.core.pods import Container
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.selection import surroundings, take_nearest, tiers
from cpuwarden.core.settings import NumaPolicy, NumaScope

_ANYWHERE = -1


def choose(
    holdings: Holdings, container: Container, *, keep: int = 0, within: int = _ANYWHERE
) -> int | Refusal:
    """All the CPUs that the container asks for, or why it cannot have them."""
    if not keep and (hinted := follow_hint(holdings, container)):
        return hinted
    *preferred, last = tiers(holdings.pools, holdings.wishes[container.name])
    for tier in preferred:
        if not keep & ~tier:
            outcome = _choose_in(holdings, container, tier & within, keep)
            if not isinstance(outcome, Refusal):
                return outcome
    return _choose_in(holdings, container, last & within | keep, keep)


def shrink(holdings: Holdings, container: Container, cpus: int) -> int:
    """As many of `cpus` as the container now asks for, on as few NUMA nodes as they allow."""
    pools, wish = holdings.pools, holdings.wishes[container.name]
    demand = Demand(NumaPolicy.BEST_EFFORT, wish.count, holdings.demand(container).devices)
    regions = [align(pools, demand, cpus) or 0]
    subset = take_nearest(pools, wish, cpus, wish.count, regions)
    if subset.bit_count() < wish.count:
        subset = take_nearest(pools, replace(wish, whole_cores=False), cpus, wish.count, regions)
    return subset


def _choose_in(holdings: Holdings, container: Container, tier: int, keep: int) -> int | Refusal:
    pools, layout = holdings.pools, holdings.pools.layout
    if not holdings.wishes[container.name].whole_cores or (pools.like_kubelet and layout.even):
        return _draw(holdings, container, tier, keep)
    if layout.even:
        # The kubelet's choice stands unless it splits a core, as it can where half cores are free.
        outcome = _draw(holdings, container, tier, keep)
        if isinstance(outcome, Refusal) or layout.whole_cores(outcome) == outcome:
            return outcome
    return _choose_cores(holdings, container, layout.whole_cores(tier & holdings.open_to(container)), keep)


def _choose_cores(holdings: Holdings, container: Container, idle: int, keep: int) -> int | Refusal:
    """Where cores differ in size, a node that has enough threads may have no cores that add up."""
    layout, count = holdings.pools.layout, holdings.wishes[container.name].count
    attempts = [idle]
    if not layout.even:
        attempts += [idle & node for node in layout.nodes.values()]
        attempts.append(pack(layout, CORES_ONLY, idle & ~keep, count - keep.bit_count()))
    for attempt in attempts:
        outcome = _draw(holdings, container, attempt | keep, keep)
        if isinstance(outcome, Refusal):
            if attempt == idle:
                return outcome
        elif outcome.bit_count() == count and not holdings.flaw(container, outcome):
            return outcome
    return shortages.too_few_cores(holdings.pools, count, container.name, idle)


def _draw(holdings: Holdings, container: Container, tier: int, keep: int) -> int | Refusal:
    """The checks come in the kubelet's order, so that a refusal has the kubelet's reason."""
    pools, wish = holdings.pools, holdings.wishes[container.name]
    free = tier & holdings.open_to(container)
    inherited = 0 if keep else free & holdings.inheritance(container)
    regions = list(surroundings(pools.layout, wish, keep)) if keep else []
    if wish.numa is not NumaPolicy.NONE:
        region = _region(holdings, container, tier, free, keep, inherited)
        if isinstance(region, Refusal):
            return region
        regions = [*(near & region for near in regions), region]
    if wish.whole_cores and (refusal := _lack_of_cores(pools, container.name, wish.count, free, inherited)):
        return refusal
    if free.bit_count() < wish.count:
        return shortages.too_few(pools, wish, container.name, tier, free)
    cpus = keep | take_nearest(pools, wish, free & ~keep, wish.count - keep.bit_count(), regions)
    return holdings.crowding(container, cpus) or cpus


def _region(
    holdings: Holdings, container: Container, tier: int, free: int, keep: int, inherited: int
) -> int | Refusal:
    pools = holdings.pools
    if pools.settings.numa_scope is NumaScope.CONTAINER:
        demand = holdings.demand(container, keep | inherited)
        region = align(pools, demand, free)
    else:
        demand = holdings.demand(container, keep)
        free |= demand.tied
        region = align(pools, demand, free) if keep else holdings.pod_region(demand, tier, free)
    if region is not None:
        return region
    if holdings.wishes[container.name].whole_cores:
        # Counting lone threads would suggest a size that is refused in its turn.
        free = pools.layout.whole_cores(free)
    return shortages.misaligned(pools, demand, free, container.name)


def _lack_of_cores(pools: Pools, container: str, count: int, free: int, inherited: int) -> Refusal | None:
    layout = pools.layout
    if layout.even:
        if count % layout.threads:
            return shortages.not_whole_cores(layout, count, container)
        # Like the kubelet, this does not count what init containers would hand on.
        free &= ~inherited & ~touching(layout.cores, pools.reserved.mask)
    if free.bit_count() < count:
        return shortages.too_few_cores(pools, count, container, free, after_init=bool(inherited))
    return None
