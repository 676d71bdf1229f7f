"""Fitting running pods to a machine, settings or requests that may have changed.

Three passes: every container keeps what it still may, the shared pool gets its minimum back, and then
whoever is short is made whole from what is left. Nobody loses a CPU for the sake of another container.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from cpuwarden.core import shortages
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.holdings import Holdings
from cpuwarden.core.layout import single_cpus, touching, union
from cpuwarden.core.ledger import Ledger, Tenant
from cpuwarden.core.placement import choose, shrink
from cpuwarden.core.pods import Container, Pod
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.topology import Topology
from cpuwarden.core.wishes import why_shared


@dataclass(frozen=True, slots=True)
class Move:
    pod: Pod
    container: str
    before: CpuSet
    after: CpuSet
    """Either is empty for the shared pool."""
    cause: str


@dataclass(frozen=True, slots=True)
class Refit:
    ledger: Ledger
    moves: tuple[Move, ...]


def refit(pools: Pools, tenants: Iterable[Tenant], *, earlier: Topology | None = None) -> Refit:
    """The tenants' grants are only hints. Where two claim a CPU, the one that came first keeps it.

    `earlier` is the machine before a change, and tells where CPUs were that are now offline.
    """
    by_uid = {tenant.pod.uid: tenant for tenant in tenants}
    fittings = [_Fitting(pools, tenant, earlier or pools.topology) for tenant in by_uid.values()]
    held = 0
    for fitting in fittings:
        held |= fitting.keep(held)

    # Critical pods are served first and give way last; otherwise the order is that of arrival.
    ranked = sorted(fittings, key=lambda fitting: not fitting.tenant.pod.critical)
    for fitting in reversed(ranked):
        lacking = pools.min_shared - (pools.shareable.mask & ~held).bit_count()
        if lacking <= 0:
            break
        held &= ~fitting.give_back(lacking)

    # A container that moves can free just what an earlier one lacks, so go round until nothing changes.
    ranked.sort(
        key=lambda fitting: (not fitting.tenant.lost, not fitting.tenant.pod.critical, not fitting.held)
    )
    changed = True
    while changed:
        changed = False
        for fitting in ranked:
            others = held & ~fitting.held
            changed |= fitting.mend(others)
            held = others | fitting.held

    ledger = Ledger(pools, {fitting.tenant.pod.uid: fitting.result() for fitting in fittings})
    return Refit(ledger, tuple(move for fitting in fittings for move in fitting.moves()))


class _Fitting:
    """One tenant on its way through the passes."""

    def __init__(self, pools: Pools, tenant: Tenant, earlier: Topology) -> None:
        self.earlier = earlier
        self.pools = pools
        self.tenant = tenant
        self.holdings = Holdings(pools, tenant, others=0)
        self.causes: dict[str, str] = {}
        self.shortfalls: dict[str, Refusal] = {}
        self.lost: dict[str, int] = {}

    @property
    def held(self) -> int:
        return self.holdings.held

    def keep(self, others: int) -> int:
        holdings = self.holdings
        holdings.beside(others)
        for container in holdings.containers:
            name, wish = container.name, holdings.wishes[container.name]
            before = self.tenant.grants.get(name, NO_CPUS).mask
            if not wish.count:
                if before:
                    self.causes[name] = why_shared(self.pools, self.tenant.pod, container)
                continue
            kept = before & holdings.open_to(container)
            if not wish.isolated:
                kept &= ~self.pools.isolated.mask
            if kept != before:
                self.causes[name] = _why_lost(self.pools, CpuSet(before & ~kept))
            if kept.bit_count() > wish.count:
                self.causes.setdefault(name, f"it now asks for {shortages.cpus(wish.count)}")
                kept = shrink(holdings, container, kept)
            holdings.masks[name] = kept
            if not wish.may_move:
                self.lost[name] = (self.tenant.lost.get(name, NO_CPUS).mask | before) & ~kept
        return self.held

    def give_back(self, count: int) -> int:
        """Return up to `count` CPUs to the shared pool, highest first."""
        masks = self.holdings.masks
        returned = union(list(single_cpus(self.held & self.pools.shareable.mask))[-count:])
        for name, mask in masks.items():
            if mask & returned:
                masks[name] = mask & ~returned
                self.causes[name] = f"the shared pool must keep {shortages.cpus(self.pools.min_shared)}"
                if name in self.lost:
                    self.lost[name] |= mask & returned
        return returned

    def mend(self, others: int) -> bool:
        """Make each container whole, or record why not. Returns whether any CPUs changed hands."""
        holdings = self.holdings
        holdings.beside(others)
        before = dict(holdings.masks)
        self.shortfalls = {}
        for container in holdings.containers:
            name, wish = container.name, holdings.wishes[container.name]
            outcome = self._mended(container) if wish.count else 0
            if isinstance(outcome, Refusal):
                self.shortfalls[name] = outcome
            elif outcome:
                holdings.masks[name] = outcome
            if wish.fault:
                self.shortfalls[name] = wish.fault
        return holdings.masks != before

    def result(self) -> Tenant:
        masks, wishes = self.holdings.masks, self.holdings.wishes
        lost = {
            name: CpuSet(cpus & ~masks[name])
            for name, cpus in self.lost.items()
            if cpus & ~masks[name] and masks[name].bit_count() < wishes[name].count
        }
        return Tenant(self.tenant.pod, self.holdings.grants, self.tenant.finished, self.shortfalls, lost)

    def moves(self) -> Iterable[Move]:
        for container in self.holdings.containers:
            name, wish = container.name, self.holdings.wishes[container.name]
            before, after = self.tenant.grants.get(name, NO_CPUS), CpuSet(self.holdings.masks.get(name, 0))
            if before != after:
                waited = name in self.tenant.shortfalls or name in self.tenant.lost
                usual = f"it asks for {shortages.cpus(wish.count)} and had {len(before) or 'none'} of its own"
                cause = self.causes.get(name, "the CPUs that it lacked are free now" if waited else usual)
                yield Move(self.tenant.pod, name, before, after, cause)

    def _mended(self, container: Container) -> int | Refusal:
        holdings, name = self.holdings, container.name
        wish, kept = holdings.wishes[name], holdings.masks[name]
        if self.lost.get(name, 0) & ~kept and kept.bit_count() < wish.count:
            return self._regained(container)
        # The kubelet looks at a placement only when it makes it.
        flaw = holdings.flaw(container, kept) if kept and not self.pools.like_kubelet else None
        if kept.bit_count() == wish.count and not flaw:
            return kept
        before = self.tenant.grants.get(name, NO_CPUS)
        if wish.fault and not before:
            return wish.fault
        if before and not kept:
            home = touching((node.mask for node in self.earlier.numa.values()), before.mask)
            if not isinstance(nearby := choose(holdings, container, within=home), Refusal):
                return nearby
        if flaw and not wish.may_move:
            problem = f"{flaw}, and cpuwarden/moves: never keeps it there"
            return Refusal(Reason.UNEXPECTED, problem, "recreate the pod", name, wish.count)
        outcome = choose(holdings, container, keep=kept)
        if flaw and (isinstance(outcome, Refusal) or holdings.flaw(container, outcome)):
            return self._relocated(container, flaw)
        return outcome

    def _regained(self, container: Container) -> int | Refusal:
        """A container that may not move gets back the CPUs that it lost, and no others."""
        holdings, name = self.holdings, container.name
        count, kept = holdings.wishes[name].count, holdings.masks[name]
        for cpu in single_cpus(self.lost[name] & holdings.open_to(container) & ~kept):
            if kept.bit_count() < count and holdings.may_hold(container, kept | cpu):
                kept = holdings.masks[name] = kept | cpu
        if kept.bit_count() == count:
            return kept
        if not (away := CpuSet(self.lost[name] & ~kept)):
            return choose(holdings, container, keep=kept)
        problem = (
            f"container {name} has lost {_named(away)}, and cpuwarden/moves: never forbids a replacement"
        )
        remedy = "bring back what it lost, or recreate the pod"
        return Refusal(Reason.UNEXPECTED, problem, remedy, name, count, kept.bit_count())

    def _relocated(self, container: Container, flaw: str) -> int | Refusal:
        """Replace CPUs that no longer meet its wishes, keeping as many as will do."""
        holdings, layout, name = self.holdings, self.pools.layout, container.name
        wish, kept = holdings.wishes[name], holdings.masks[name]
        parts = [layout.whole_cores(kept), *(kept & node for node in layout.nodes.values())]
        parts.append(kept & -kept)
        outcome: int | Refusal = 0
        for part in (*sorted(set(parts) - {0, kept}, key=lambda part: (-part.bit_count(), part)), 0):
            outcome = choose(holdings, container, keep=part)
            if not isinstance(outcome, Refusal) and not holdings.flaw(container, outcome):
                self.causes.setdefault(name, flaw)
                return outcome
        if isinstance(outcome, Refusal):
            return replace(outcome, problem=f"{flaw}, and {outcome.problem}")
        return Refusal(Reason.TOPOLOGY_AFFINITY, flaw, "recreate the pod", name, wish.count)


def _named(cpus: CpuSet) -> str:
    return f"CPU {cpus}" if len(cpus) == 1 else f"CPUs {cpus}"


def _why_lost(pools: Pools, lost: CpuSet) -> str:
    allowed = pools.settings.allowed_cpus
    reasons = (
        (pools.topology.offline, "offline"),
        (lost - pools.topology.online, "offline or not on this machine"),
        (NO_CPUS if allowed is None else lost - allowed, "outside allowedCPUs"),
        (lost - pools.usable, "outside the root cgroup's cpuset"),
        (pools.reserved, "reserved"),
        (pools.isolated, "isolated"),
        (lost, "held by another container"),
    )
    causes = []
    for cpus, state in reasons:
        if part := lost & cpus:
            causes.append(f"{_named(part)} {'is' if len(part) == 1 else 'are'} {state}")
            lost -= part
    return ", and ".join(causes)
