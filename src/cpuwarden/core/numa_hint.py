"""The scheduler's choice, which travels with the pod: `app=2-5;sidecar=6`.

It names CPUs and not only NUMA nodes. Pods that were given disjoint CPUs then fit in any order.
"""

from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.holdings import Holdings
from cpuwarden.core.layout import union
from cpuwarden.core.ledger import Ledger
from cpuwarden.core.pods import Container, Pod
from cpuwarden.core.pools import Pools
from cpuwarden.core.selection import take, tiers
from cpuwarden.core.settings import NumaPolicy
from cpuwarden.core.wishes import Wish

__all__ = ["NUMA_HINT", "describe", "follow_hint", "hinted_cpus"]


def describe(ledger: Ledger, uid: str) -> str:
    """The annotation's value for a pod that has just been placed; empty if it holds nothing."""
    return ";".join(f"{name}={cpus}" for name, cpus in ledger.tenants[uid].grants.items())


def follow_hint(holdings: Holdings, container: Container) -> int:
    """The scheduler's very CPUs, or else as many from each of its NUMA nodes; none if neither will do."""
    pools, wish = holdings.pools, holdings.wishes[container.name]
    hinted = hinted_cpus(holdings.pod, container.name).mask
    if pools.like_kubelet or hinted.bit_count() != wish.count:
        return 0
    # The scheduler chose before the kubelet picked devices.
    devices = holdings.demand(container).devices
    if devices and wish.numa is not NumaPolicy.NONE and hinted & ~pools.layout.cpus_of(devices):
        return 0
    tier = next((tier for tier in tiers(pools, wish) if not hinted & pools.grantable.mask & ~tier), 0)
    free = tier & holdings.open_to(container)
    cpus = _on_the_same_nodes(pools, wish, hinted, free) if hinted & ~free else hinted
    fits = cpus.bit_count() == wish.count and holdings.may_hold(container, cpus)
    return cpus if fits and not holdings.flaw(container, cpus) else 0


def hinted_cpus(pod: Pod, container: str) -> CpuSet:
    """Anyone who can write a pod can write the hint, so nonsense is no error."""
    for entry in pod.choices.get(NUMA_HINT, "").split(";"):
        name, separator, cpus = entry.partition("=")
        if separator and name == container:
            try:
                return CpuSet.parse(cpus)
            except InputError:
                break
    return NO_CPUS


def _on_the_same_nodes(pools: Pools, wish: Wish, hinted: int, free: int) -> int:
    if wish.whole_cores:
        free = pools.layout.whole_cores(free)
    shares = ((node & free, (node & hinted).bit_count()) for node in pools.layout.nodes.values())
    return union(take(pools, wish, cpus, count) for cpus, count in shares if count)
