"""Who holds which CPUs: one record for each container, in a value that every change makes anew.

A container is in one of five states, and only `decide` takes it from one to another:

    SHARED    It asks for no CPUs of its own, and runs in the shared pool.
    PINNED    It holds all the CPUs that it asks for.
    DEGRADED  It may run, with less than it asks for: on the CPUs that are left to it, or with none in
              the shared pool. It is mended as soon as CPUs come free.
    WAITING   Its pod was refused. It holds nothing and may not start until the pod is reported again.
    FINISHED  It is an init container that has done its work, and holds nothing.

A new container may begin in any of them. A resize, an annotation or a change of the machine moves it among
the first three. It waits only if it has not started and holds nothing, so a grant is never withdrawn by a
refusal. An init container leaves FINISHED when its pod's sandbox is made again.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import NOTHING, Amount, Container, Pod, Resources, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.request import CpuRequest


class ContainerState(StrEnum):
    SHARED = "shared"
    PINNED = "pinned"
    DEGRADED = "degraded"
    WAITING = "waiting"
    FINISHED = "finished"


SHARED, PINNED, DEGRADED, WAITING, FINISHED = ContainerState

TRANSITIONS: Mapping[ContainerState, set[ContainerState]] = {
    SHARED: {PINNED, DEGRADED, WAITING, FINISHED},
    PINNED: {SHARED, DEGRADED, FINISHED},
    DEGRADED: {SHARED, PINNED, WAITING, FINISHED},
    WAITING: {SHARED, PINNED, DEGRADED, FINISHED},
    FINISHED: {SHARED, PINNED, DEGRADED, WAITING},
}


@dataclass(frozen=True, slots=True)
class ContainerAssignment:
    request: CpuRequest
    state: ContainerState
    cpus: CpuSet = NO_CPUS
    """Its own. An unfinished init container may share them with containers that start after it."""
    shortfall: Refusal | None = None
    """Why it is degraded or waiting."""
    lost: CpuSet = NO_CPUS
    """CPUs taken from a container that may not move. Only these may fill the gap."""
    kubelet_cpus: CpuSet = NO_CPUS
    """In guard mode, what the kubelet granted it."""
    correction: str = ""
    """Why it does not run on just those, if it does not."""


@dataclass(frozen=True)
class PodAssignment:
    pod: Pod
    containers: Mapping[str, ContainerAssignment]
    """Every container of the pod, in start order."""
    last_judged: list[object] = field(default_factory=list, compare=False, repr=False)
    """A cache for `decide`: what the last verdict rested on, so that the kubelet's retries cost nothing."""

    @cached_property
    def grants(self) -> Mapping[str, CpuSet]:
        return {name: record.cpus for name, record in self.containers.items() if record.cpus}

    @cached_property
    def kubelet_grants(self) -> Mapping[str, CpuSet]:
        return {name: it.kubelet_cpus for name, it in self.containers.items() if it.kubelet_cpus}

    @cached_property
    def held(self) -> CpuSet:
        return CpuSet.union(self.grants.values())

    @cached_property
    def finished(self) -> frozenset[str]:
        return frozenset(name for name, record in self.containers.items() if record.state is FINISHED)

    @cached_property
    def lost(self) -> Mapping[str, CpuSet]:
        return {name: record.lost for name, record in self.containers.items() if record.lost}

    @cached_property
    def shortfalls(self) -> Mapping[str, Refusal]:
        """Of the degraded containers."""
        records = self.containers.items()
        return {name: it.shortfall for name, it in records if it.shortfall and it.state is DEGRADED}

    @cached_property
    def refusal(self) -> Refusal | None:
        """Why its containers wait, if any does."""
        return next((it.shortfall for it in self.containers.values() if it.state is WAITING), None)

    @staticmethod
    def from_grants(
        uid: str, grants: Mapping[str, CpuSet], finished: Collection[str] = ()
    ) -> "PodAssignment":
        """A pod of which only the grants are known, as in the kubelet's state file or a node's report.

        Containers that share CPUs cannot both be running, so the larger is taken for an init container.
        """
        least = Amount(1, memory_bytes=1)
        inits = [Container(name, Resources(least, least), Role.INIT) for name in finished]
        records = dict.fromkeys(finished, ContainerAssignment(CpuRequest(), FINISHED))
        apps: list[Container] = []
        running = NO_CPUS
        for name, cpus in sorted(grants.items(), key=lambda grant: len(grant[1])):
            if not cpus or name in records:
                continue
            amount = Amount(len(cpus) * 1000, memory_bytes=1)
            records[name] = ContainerAssignment(CpuRequest(len(cpus)), PINNED, cpus)
            if cpus.isdisjoint(running):
                apps.append(Container(name, Resources(amount, amount)))
                running |= cpus
            else:
                inits.append(Container(name, Resources(amount, amount), Role.INIT))
        pod = Pod(uid, "", uid, (*inits, *apps))
        return PodAssignment(pod, {member.name: records[member.name] for member in pod.containers})


@dataclass(frozen=True)
class Assignments:
    """The pools, and the pods that draw on them."""

    pools: Pools
    pods: Mapping[str, PodAssignment] = field(default_factory=dict)
    """By pod UID, in order of arrival."""

    @cached_property
    def exclusive(self) -> CpuSet:
        return CpuSet.union(assignment.held for assignment in self.pods.values())

    @cached_property
    def requested(self) -> Amount:
        """What all pods count against the allocatable amount."""
        return sum((assignment.pod.requests for assignment in self.pods.values()), NOTHING)

    @cached_property
    def degraded(self) -> frozenset[str]:
        """The UIDs of the pods that have a degraded container."""
        return frozenset(uid for uid, assignment in self.pods.items() if assignment.shortfalls)

    @cached_property
    def shared(self) -> CpuSet:
        return self.pools.shareable - self.exclusive or self.pools.last_resort

    @property
    def free(self) -> CpuSet:
        """The CPUs that could still be granted, if the shared pool can spare them."""
        return self.pools.grantable - self.exclusive

    def record(self, uid: str, name: str) -> ContainerAssignment | None:
        assignment = self.pods.get(uid)
        return assignment.containers.get(name) if assignment else None

    def held(self, uid: str, name: str) -> CpuSet:
        record = self.record(uid, name)
        return record.cpus if record else NO_CPUS

    def allowed(self, uid: str, name: str) -> CpuSet:
        """What the container may run on: its own CPUs, the shared pool, or both if it is mixed."""
        record = self.record(uid, name)
        if record is None or not record.cpus:
            return self.shared
        return record.cpus | self.shared if record.request.mixed else record.cpus

    def remote(self, uid: str, name: str) -> CpuSet:
        """The container's CPUs that are on other NUMA nodes than its devices."""
        own = self.held(uid, name)
        container = self.pods[uid].pod.container(name) if own else None
        local = self.pools.layout.cpus_of(container.device_nodes) if container else 0
        return own - CpuSet(local) if local else NO_CPUS

    def changed(self, put: Iterable[PodAssignment] = (), drop: Iterable[str] = ()) -> "Assignments":
        """With these pods added or replaced, and those gone. Nothing is checked: that is `decide`'s job."""
        new = {it.pod.uid: it for it in put if it is not self.pods.get(it.pod.uid)}
        gone = [uid for uid in drop if uid in self.pods]
        if not new and not gone:
            return self
        old = [self.pods[uid] for uid in (*new, *gone) if uid in self.pods]
        pods = {**self.pods, **new}
        for uid in gone:
            del pods[uid]
        exclusive, requested = self.exclusive, self.requested
        for assignment in old:
            exclusive, requested = exclusive - assignment.held, requested - assignment.pod.requests
        for assignment in new.values():
            exclusive, requested = exclusive | assignment.held, requested + assignment.pod.requests
        degraded = self.degraded.difference(new, gone).union(uid for uid in new if new[uid].shortfalls)
        after = Assignments(self.pools, pods)
        # Carrying the totals over keeps a change from costing a walk over all pods.
        vars(after).update(exclusive=exclusive, requested=requested, degraded=degraded)
        return after
