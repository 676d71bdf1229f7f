"""Guarding a static kubelet: its grants are taken as they are, and only those that cannot hold are corrected.

A grant that holds is never moved, since the pod resources API reports it. Whoever already has a CPU keeps it,
so of two that collide the newcomer moves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cpuwarden.core.allocator import shortages
from cpuwarden.core.assignments import (
    DEGRADED,
    PINNED,
    SHARED,
    WAITING,
    Assignments,
    ContainerAssignment,
    PodAssignment,
)
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Pod
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.reallocate import Move, why_lost
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.request import CpuRequest, granted_request, may_run_shared
from cpuwarden.core.settings import NumaPolicy, PolicyOption, Settings
from cpuwarden.core.topology import Topology

_SHARED = ContainerAssignment(CpuRequest(), SHARED)


@dataclass(frozen=True, slots=True)
class GuardedPod:
    pod: Pod
    grants: Mapping[str, CpuSet] = field(default_factory=dict)
    """The kubelet's. They may name containers that the pod's description still lacks."""
    concurrent: frozenset[str] = frozenset()
    """The containers known to run side by side. Any other may share CPUs within its pod, as an init does."""
    started: frozenset[str] = frozenset()
    corrections: Mapping[str, CpuSet] = field(default_factory=dict)
    """What an earlier process put in place of these same grants."""
    found: Mapping[str, CpuSet] = field(default_factory=dict)
    """Where the kernel shows its containers, which is the first choice for a correction."""


def guarded_pools(topology: Topology, settings: Settings, root_cpus: CpuSet | None, known: CpuSet) -> Pools:
    """`known` is what the kubelet's checkpoint accounts for: its shared pool and its grants."""
    # The kubelet takes no notice of isolcpus, nor of any limit when it chooses CPUs to reserve.
    plain = replace(topology, isolated=NO_CPUS)
    pools = derive_pools(plain, settings, root_cpus)
    reserved = derive_pools(plain, replace(settings, allowed_cpus=None)).reserved & pools.usable
    strict = PolicyOption.STRICT_RESERVATION in settings.options
    if not settings.reserved_cpus and strict:
        reserved = reserved - known or reserved
    listed = settings.reserved_cpus & pools.usable
    shareable = (known & pools.usable) - listed if strict else (known | listed) & pools.usable
    shareable = shareable or pools.usable
    return pools._replace(
        topology=topology,
        reserved=reserved,
        shareable=shareable,
        # A reservation by amount is only predicted, which is too little to move a grant for.
        grantable=pools.usable - listed,
        min_shared=min(pools.min_shared, len(shareable)),
        last_resort=reserved - shareable,
    )


@dataclass
class _Grant:
    """One of the kubelet's grants on its way to a record."""

    report: GuardedPod
    name: str
    before: ContainerAssignment | None
    kept: CpuSet = NO_CPUS
    cause: str = ""
    shortfall: Refusal | None = None

    @property
    def cpus(self) -> CpuSet:
        return self.report.grants[self.name]

    @property
    def incumbent(self) -> bool:
        return self.before is not None and self.before.kubelet_cpus == self.cpus and bool(self.before.cpus)

    @property
    def claim(self) -> CpuSet:
        if self.before and self.incumbent:
            return self.before.cpus
        return self.report.corrections.get(self.name) or self.cpus

    @property
    def rank(self) -> tuple[bool, ...]:
        report = self.report
        return not self.incumbent, self.name not in report.corrections, self.name not in report.started

    @property
    def may_wait(self) -> bool:
        admitted = self.name in self.report.started or bool(self.before and self.before.cpus)
        return not admitted and not may_run_shared(self.report.pod, self.name)


class _Corrector:
    def __init__(self, pools: Pools, held: CpuSet) -> None:
        self._pools = pools
        self._held = held
        self._by_pod: dict[str, list[_Grant]] = {}

    def keep(self, grant: _Grant) -> None:
        if grant.incumbent and grant.before:
            grant.cause = grant.before.correction
        self._by_pod.setdefault(grant.report.pod.uid, []).append(grant)
        self.keep_part_of(grant, grant.claim)

    def keep_part_of(self, grant: _Grant, claim: CpuSet) -> None:
        pools = self._pools
        kept = claim & self._open_to(grant)
        if lost := claim - kept:
            grant.cause = why_lost(pools, lost)
        if kept and not (pools.shareable | pools.last_resort) - self._held - kept:
            kept -= CpuSet.of([max(kept & pools.shareable or kept)])
            grant.cause = "the shared pool would be empty"
        self._take(grant, kept)

    def replace_rest(self, grant: _Grant, granted: CpuSet) -> None:
        """`granted` is all that the kubelet believes taken, and so would not hand out."""
        pools, wanted = self._pools, len(grant.cpus)
        grant.shortfall = None
        lacking = wanted - len(grant.kept)
        if lacking <= 0:
            return
        free = self._open_to(grant) - grant.kept - (pools.reserved - grant.cpus)
        spare = len(pools.shareable - self._held) - pools.min_shared
        chosen = []
        for cpu in self._in_order(grant, free, granted):
            if cpu in pools.shareable and cpu not in self._held:
                spare -= 1
                if spare < 0:
                    continue
            chosen.append(cpu)
            if len(chosen) == lacking:
                self._take(grant, grant.kept | CpuSet.of(chosen))
                return
        problem = (
            f"the kubelet granted container {grant.name} CPUs {grant.cpus}, but "
            f"{grant.cause or why_lost(pools, grant.cpus - grant.kept)}, and "
            f"{shortages.cpus(len(chosen))} can be had in place of {lacking}"
        )
        remedy = "wait for a pod to end, or reserve the unusable CPUs so that the node does not offer them"
        available = len(grant.kept) + len(chosen)
        grant.shortfall = Refusal(Reason.UNEXPECTED, problem, remedy, grant.name, wanted, available)

    def give_back(self, own: Sequence[_Grant]) -> list[_Grant]:
        """Of one pod's grants, all that may wait do so if one must. Returns those."""
        refused = any(grant.shortfall and grant.may_wait for grant in own)
        waiting = [grant for grant in own if refused and grant.may_wait]
        for grant in waiting:
            kept, grant.kept = grant.kept, NO_CPUS
            self._held -= kept - CpuSet.union(mate.kept for mate in self._by_pod[grant.report.pod.uid])
        return waiting

    def _take(self, grant: _Grant, cpus: CpuSet) -> None:
        grant.kept = cpus
        self._held |= cpus

    def _open_to(self, grant: _Grant) -> CpuSet:
        concurrent = grant.report.concurrent
        mates = self._by_pod.get(grant.report.pod.uid, ())
        own = CpuSet.union(mate.kept for mate in mates)
        rivals = (it.kept for it in mates if it is not grant and {it.name, grant.name} <= concurrent)
        return self._pools.grantable - (self._held - own) - CpuSet.union(rivals)

    def _in_order(self, grant: _Grant, free: CpuSet, granted: CpuSet) -> list[int]:
        """The kubelet hands out split cores first and then the lowest whole ones, so go the other way."""
        topology = self._pools.topology
        found = grant.report.found.get(grant.name, NO_CPUS)
        # An init container's replacements are handed on just as the CPUs that they replace were.
        mates = self._by_pod[grant.report.pod.uid]
        handed_on = CpuSet.union(it.kept - it.cpus for it in mates if not it.cpus.isdisjoint(grant.cpus))
        home = self._home(grant, free)
        cores = {cpu: core for core in topology.cores for cpu in core & free}

        def rank(cpu: int) -> tuple[int, ...]:
            core = cores[cpu]
            first = (cpu in found, cpu in handed_on, cpu in grant.cpus, cpu not in self._held)
            return (*first, cpu in home, cpu in granted, core <= free | grant.kept, core.lowest, cpu)

        return sorted(free, key=rank, reverse=True)

    def _home(self, grant: _Grant, free: CpuSet) -> CpuSet:
        """The grant's NUMA nodes, unless they lack room and no CPU, memory or device ties it to them."""
        nodes = list(self._pools.topology.numa.values())
        home = CpuSet.union(cpus for cpus in nodes if cpus & (grant.kept or grant.cpus))
        aligned = self._pools.settings.numa_policy is not NumaPolicy.NONE
        if grant.kept or aligned or grant.name in grant.report.started:
            return home
        return next((cpus for cpus in (home, *reversed(nodes)) if len(cpus & free) >= len(grant.cpus)), home)


def follow_kubelet(
    state: Assignments, pools: Pools, reports: Sequence[GuardedPod]
) -> tuple[list[PodAssignment], tuple[Move, ...]]:
    """The reported pods' new assignments. Pods that are not reported keep what they hold."""
    known = (state.pods[it.pod.uid].held for it in reports if it.pod.uid in state.pods)
    corrector = _Corrector(pools, state.exclusive - CpuSet.union(known))
    by_pod = [[_Grant(it, name, state.record(it.pod.uid, name)) for name in it.grants] for it in reports]
    grants = sorted((grant for own in by_pod for grant in own), key=lambda grant: grant.rank)
    for grant in grants:
        corrector.keep(grant)
    granted = CpuSet.union(grant.cpus for grant in grants)
    for grant in grants:
        corrector.replace_rest(grant, granted)
    # Those that must wait hold nothing, or two could each sit on a part of what the other lacks.
    refused = [waiting for own in by_pod if (waiting := corrector.give_back(own))]
    degraded = [[grant] for grant in grants if refused and grant.shortfall and not grant.may_wait]
    for own in (*degraded, *refused):
        for grant in own:
            corrector.replace_rest(grant, granted)
        corrector.give_back(own)
    for grant in grants:
        # It has lost all of its correction, but a part of the kubelet's grant may hold again.
        if not grant.kept and not grant.may_wait and grant.claim != grant.cpus:
            corrector.keep_part_of(grant, grant.cpus)
            corrector.replace_rest(grant, granted)

    results = [_assignment(pools, report, own) for report, own in zip(reports, by_pod, strict=True)]
    moves = tuple(
        Move(it.report.pod, it.name, it.before.cpus, it.kept, it.cause or "the kubelet has changed its grant")
        for it in grants
        if it.before and it.before.cpus and it.before.cpus != it.kept and it.name in it.report.started
    )
    return results, moves


def _assignment(pools: Pools, report: GuardedPod, grants: Sequence[_Grant]) -> PodAssignment:
    refusal = next((grant.shortfall for grant in grants if grant.shortfall and grant.may_wait), None)
    records = dict.fromkeys((container.name for container in report.pod.containers), _SHARED)
    for grant in grants:
        cpus = grant.cpus
        request = granted_request(pools.settings, report.pod, grant.name, len(cpus))
        if refusal and grant.may_wait:
            records[grant.name] = ContainerAssignment(request, WAITING, shortfall=refusal, kubelet_cpus=cpus)
            continue
        cause = "" if grant.kept == cpus else grant.cause or "they could not all be had when it started"
        state = DEGRADED if grant.shortfall else PINNED
        records[grant.name] = ContainerAssignment(
            request, state, grant.kept, grant.shortfall, kubelet_cpus=cpus, correction=cause
        )
    return PodAssignment(report.pod, records)
