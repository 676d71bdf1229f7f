"""Chooses checkpoint entries on which a static kubelet starts, and keeps its running pods.

A kubelet that starts admits each pod again. It finds CPUs for a container that has no entry, even a finished
init container, and ends the pod if it cannot. It takes any entry as it is, except that `restricted` and
`single-numa-node` end a pod whose entry has the wrong size or lies on more NUMA nodes than it needs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, islice

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.settings import NumaPolicy, NumaScope, PolicyOption, Settings
from cpuwarden.core.topology import Topology

_MOST_NODE_SETS = 256

_Held = dict[str, CpuSet]


@dataclass(frozen=True)
class Claim:
    """A container that is to have an entry."""

    name: str
    size: int
    cpus: CpuSet
    """What it has now, and keeps as far as possible."""
    sharers: frozenset[str] = frozenset()
    """The containers of its pod with which it may have CPUs in common."""
    device_nodes: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Fitted:
    shared: CpuSet
    grants: Mapping[str, Mapping[str, CpuSet]]
    refused: Mapping[str, str]
    """By UID, why the kubelet would not admit the pod again."""


def fit_entries(
    topology: Topology,
    settings: Settings,
    reserved: CpuSet,
    pods: Mapping[str, Sequence[Claim]],
    usable: CpuSet,
) -> Fitted:
    """Earlier pods and claims have the first choice. CPUs that are not `usable` are the last."""
    strict = PolicyOption.STRICT_RESERVATION in settings.options
    free = topology.online - reserved
    if strict and free:
        # The kubelet does not start with an empty shared pool, so one CPU is kept from the pods.
        claimed = CpuSet.union(claim.cpus for claims in pods.values() for claim in claims)
        free -= CpuSet.of([max((free - claimed) & usable or free - claimed or free)])
    grants: dict[str, _Held] = {}
    for uid, claims in pods.items():
        grants[uid] = {claim.name: CpuSet.of(islice(claim.cpus & free, claim.size)) for claim in claims}
        free -= CpuSet.union(grants[uid].values())
    chooser = _Chooser(topology, settings, usable)
    refused: dict[str, str] = {}
    # A short entry can keep a pod running and a missing one cannot, so pods with nothing go first.
    for uid in sorted(pods, key=lambda uid: any(grants[uid].values())):
        free |= CpuSet.union(grants[uid].values())
        whole_pod = settings.numa_scope is NumaScope.POD
        for group in [pods[uid]] if whole_pod and pods[uid] else [[claim] for claim in pods[uid]]:
            grants[uid], cause = chooser.complete(group, grants[uid], free)
            if cause:
                refused.setdefault(uid, cause)
        free -= CpuSet.union(grants[uid].values())
    held = CpuSet.union(cpus for containers in grants.values() for cpus in containers.values())
    # The file must account for every online CPU, usable or not.
    return Fitted(topology.online - held - (reserved if strict else NO_CPUS), grants, refused)


class _Chooser:
    def __init__(self, topology: Topology, settings: Settings, usable: CpuSet) -> None:
        self._topology, self._settings, self._usable = topology, settings, usable
        self._core_of = {cpu: core for core in topology.cores for cpu in core}

    def complete(self, group: Sequence[Claim], held: _Held, room: CpuSet) -> tuple[_Held, str]:
        """The pod's entries with those of `group` made whole, and why the kubelet would refuse them."""
        best = self._fill(group, held, room)
        policy = self._settings.numa_policy
        for claim in group:
            if len(best[claim.name]) < claim.size and (policy.binding or not best[claim.name]):
                return best, f"{claim.name} needs {claim.size} CPUs and can have {len(best[claim.name])}"
        if not policy.binding or not any(claim.size for claim in group):
            return best, ""
        for area in self._areas(group, best, held, room):
            moved = self._fill(
                group, {**held, **{it.name: held[it.name] & area for it in group}}, room & area
            )
            if all(len(moved[claim.name]) == claim.size for claim in group):
                return moved, ""
        return best, f"the CPUs of {group[0].name} cannot be aligned as {policy} demands"

    def _areas(self, group: Sequence[Claim], whole: _Held, held: _Held, room: CpuSet) -> Iterator[CpuSet]:
        """The sets of NUMA nodes that the policy accepts, those with most of the present CPUs first."""
        numa = self._topology.numa
        count = len(CpuSet.union(whole[claim.name] for claim in group))
        present = CpuSet.union(held[claim.name] for claim in group)
        pods = CpuSet.union(held.values())
        devices = CpuSet.union(numa.get(node, NO_CPUS) for claim in group for node in claim.device_nodes)
        capacities = accumulate(sorted(map(len, numa.values()), reverse=True))
        single = self._settings.numa_policy is NumaPolicy.SINGLE_NUMA_NODE
        width = 1 if single else 1 + sum(capacity < count for capacity in capacities)

        def rank(cpus: CpuSet) -> tuple[int, int, int]:
            return -len(cpus & present), -len(cpus & pods), -len(cpus & room)

        sets = islice(combinations(sorted(numa.values(), key=rank), width), _MOST_NODE_SETS)
        areas = [CpuSet.union(nodes) for nodes in sets]
        if PolicyOption.ALIGN_BY_SOCKET in self._settings.options and not single:
            areas += self._topology.sockets
        return (area for area in sorted(areas, key=rank) if devices <= area)

    def _fill(self, group: Sequence[Claim], held: _Held, room: CpuSet) -> _Held:
        held = dict(held)
        for claim in group:
            if (missing := claim.size - len(held[claim.name])) > 0:
                barred = [
                    cpus for name, cpus in held.items() if name not in claim.sharers or name == claim.name
                ]
                ranked = self._ranked(room - CpuSet.union(barred), held[claim.name], claim.cpus, held)
                held[claim.name] |= CpuSet.of(ranked[:missing])
        return held

    def _ranked(self, candidates: CpuSet, kept: CpuSet, former: CpuSet, held: _Held) -> list[int]:
        """The pod's own CPUs first; then those near them, on as few cores as possible."""
        pods, isolated = CpuSet.union(held.values()), self._topology.isolated
        near = CpuSet.union(cpus for cpus in self._topology.numa.values() if cpus & (pods | former))

        def merits(cpu: int) -> tuple[int, ...]:
            core = self._core_of[cpu]
            same_kind = (cpu in isolated) == bool((pods | former) & isolated)
            nearness = cpu in near, bool(core & kept), core <= candidates
            return cpu in pods, cpu in self._usable, same_kind, *nearness, -core.lowest

        return sorted(candidates, key=merits, reverse=True)
