"""Letting a pod onto a node."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from cpuwarden.core import capacity, shortages
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.holdings import Holdings
from cpuwarden.core.ledger import Ledger, Tenant
from cpuwarden.core.placement import choose
from cpuwarden.core.pods import Pod, Role
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.settings import PolicyOption
from cpuwarden.core.wishes import exclusive_count


class Admission(NamedTuple):
    ledger: Ledger
    granted: Mapping[str, CpuSet]
    preempted: tuple[Pod, ...] = ()
    """In the order of eviction. They are already gone from the ledger."""


def admit(ledger: Ledger, pod: Pod) -> Admission | Refusal:
    """A node's own admission: CPUs first, then capacity, with preemption for a critical pod."""
    ledger = ledger.without(pod.uid)
    tenant = _grant(ledger, Tenant(pod), guard_pool=not ledger.pools.like_kubelet)
    if isinstance(tenant, Refusal):
        return _in_the_kubelets_words(ledger, pod, tenant)
    victims: list[Pod] = []
    if tenant.shortfalls and pod.critical and (victims := _victims_for_cpus(ledger, tenant)):
        ledger = _evict(ledger, victims)
        tenant = _grant_to_critical(ledger, pod)

    if missing := capacity.deficit(ledger, pod):
        refusal = capacity.over_capacity(ledger, pod, missing)
        if not capacity.is_critical(ledger, pod):
            return refusal
        more = capacity.choose_victims(capacity.preemptible(ledger, pod), missing)
        if more is None:
            problem = f"{refusal.problem}, and preempting all lower-priority pods would not be enough"
            return replace(refusal, reason=Reason.UNEXPECTED, problem=problem)
        ledger = _evict(ledger, more)
        victims += more

    after = ledger.with_tenant(tenant)
    if not after.shared:
        refusal = shortages.pool_too_small(ledger.pools, len(tenant.held), None, left=0)
        return replace(refusal, warning="the kubelet would admit this pod and leave the shared pool empty")
    return Admission(after, tenant.grants, tuple(victims))


def place(ledger: Ledger, pod: Pod) -> Ledger | Refusal:
    """Grant what is missing to a pod that someone else has admitted.

    What the pod holds stays as it is, whatever it now asks for: changing that is `refit`'s job.
    """
    known = ledger.tenants.get(pod.uid)
    tenant = _grant(ledger, replace(known, pod=pod) if known else Tenant(pod))
    if isinstance(tenant, Refusal):
        return tenant
    return ledger if tenant == known else ledger.with_tenant(tenant)


def check(ledger: Ledger, pod: Pod) -> Refusal | None:
    """The verdict of `place` on a new pod, without choosing CPUs where counting them is enough."""
    if _surely_fits(ledger, pod):
        return None
    outcome = _grant(ledger, Tenant(pod))
    return outcome if isinstance(outcome, Refusal) else None


def _surely_fits(ledger: Ledger, pod: Pod) -> bool:
    """A pod with no special wishes fits wherever all its CPUs at once would."""
    pools, layout = ledger.pools, ledger.pools.layout
    if pod.choices or not layout.even or any(container.device_nodes for container in pod.containers):
        return False
    counts = [exclusive_count(pools, pod, container) for container in pod.containers]
    total = sum(counts)
    shared = pools.shareable.mask & ~ledger.exclusive.mask
    free = shared & pools.grantable.mask
    if PolicyOption.FULL_PCPUS_ONLY in pools.settings.options:
        if any(count % layout.threads for count in counts):
            return False
        free = layout.whole_cores(free)
    if shared.bit_count() - total < pools.min_shared:
        return False
    if not pools.settings.numa_policy.binding:
        return total <= free.bit_count()
    # An init container can tie the rest of its pod to a node that is too small.
    ties = any(container.role is Role.INIT for container in pod.containers)
    return not ties and any(total <= (node & free).bit_count() for node in layout.nodes.values())


def _in_the_kubelets_words(ledger: Ledger, pod: Pod, refusal: Refusal) -> Refusal:
    """The kubelet does not guard the shared pool. If it would refuse all the same, its reason leads."""
    unguarded = _grant(ledger, Tenant(pod), guard_pool=False)
    if isinstance(unguarded, Refusal):
        return unguarded
    if not (missing := capacity.deficit(ledger, pod)):
        return refusal
    lacking = capacity.over_capacity(ledger, pod, missing)
    return replace(lacking, problem=f"{lacking.problem}, and {refusal.problem}")


def _grant(ledger: Ledger, tenant: Tenant, *, guard_pool: bool = True) -> Tenant | Refusal:
    pools, pod = ledger.pools, tenant.pod
    holdings = Holdings(
        pools, tenant, others=ledger.exclusive.mask & ~tenant.held.mask, guard_pool=guard_pool
    )
    holdings.masks = {name: cpus.mask for name, cpus in tenant.grants.items()}
    shortfalls = dict(tenant.shortfalls)
    for container in holdings.containers:
        name, wish = container.name, holdings.wishes[container.name]
        if name in tenant.grants or name in tenant.lost:
            continue
        outcome = wish.fault or (choose(holdings, container) if wish.count else 0)
        if not isinstance(outcome, Refusal):
            holdings.masks[name] = outcome
            shortfalls.pop(name, None)
        elif name in shortfalls or wish.shared_when_full or (pod.critical and not pools.like_kubelet):
            # One that already has a shortfall was found running, and a restart must not end it.
            shortfalls[name] = outcome
        else:
            return outcome
    return Tenant(pod, holdings.grants, tenant.finished, shortfalls, tenant.lost)


def _grant_to_critical(ledger: Ledger, pod: Pod) -> Tenant:
    tenant = _grant(ledger, Tenant(pod))
    assert isinstance(tenant, Tenant), "a critical pod runs shared instead of being refused"
    return tenant


def _victims_for_cpus(ledger: Ledger, short: Tenant) -> list[Pod]:
    """Pods whose CPUs would end the shortfall, none of them needlessly; none at all if nothing would."""
    holders = [pod for pod in capacity.preemptible(ledger, short.pod) if ledger.tenants[pod.uid].grants]

    def suffices(victims: Iterable[Pod]) -> bool:
        return not _grant_to_critical(_evict(ledger, victims), short.pod).shortfalls

    if not suffices(holders):
        return []
    # Spare the most important first, then the largest, then the oldest.
    holders.sort(key=lambda pod: (-(pod.priority or 0), -len(ledger.tenants[pod.uid].held)))
    victims = holders
    for spared in holders:
        rest = [pod for pod in victims if pod is not spared]
        if suffices(rest):
            victims = rest
    return victims[::-1]


def _evict(ledger: Ledger, victims: Iterable[Pod]) -> Ledger:
    for victim in victims:
        ledger = ledger.without(victim.uid)
    return ledger
