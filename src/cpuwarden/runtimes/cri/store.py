"""The one store of the node's live pods and their latest containers.

A runtime speaks of sandboxes and container instances, and its events can be late, doubled or lost. The
manager speaks of pods. A pod lives while one of its sandboxes is ready or one of its containers has not
exited, and an event about an instance that has a successor is ignored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.pods import Pod, Qos
from cpuwarden.core.refusal import Refusal
from cpuwarden.linux.cgroups.limits import MIN_SHARES, shares_for
from cpuwarden.runtimes.contract import Instance, LivePod, Manager, Phase, Placement
from cpuwarden.runtimes.cri.pods import (
    CgroupValues,
    ContainerRecord,
    PodFacts,
    SandboxRecord,
    describe,
    find_finished_inits,
    millicpu_for,
)
from cpuwarden.runtimes.deadline import Deadline


class ApiPods(Protocol):
    """What the API server has said of this node's pods, if anything."""

    def pod(self, uid: str) -> Pod | None: ...

    @property
    def due(self) -> bool:
        """Whether its first list is still expected."""


@dataclass(slots=True)
class TrackedPod(PodFacts):
    ready_sandboxes: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)
    """Containers whose latest instance was refused or removed. They stay in the pod's description."""
    reported: LivePod | None = None

    @property
    def present(self) -> list[ContainerRecord]:
        return [record for name, record in self.containers.items() if name not in self.absent]

    @property
    def alive(self) -> bool:
        return bool(self.ready_sandboxes) or any(record.phase is not Phase.EXITED for record in self.present)

    def instance(self, record: ContainerRecord) -> Instance:
        uid, cgroup = self.sandbox.uid, record.cgroup
        if not cgroup.startswith(f"{self.sandbox.cgroup}/"):
            # The manager writes to whatever it is given, so it is never given a cgroup outside the pod.
            cgroup = f"{self.sandbox.cgroup}/{record.id}"
        return Instance(
            record.id,
            uid,
            record.name,
            cgroup,
            record.phase,
            record.pid,
            record.exit_code,
            cpus=record.cpus,
            stored_cpus=record.stored_cpus,
        )

    def forget_instances(self) -> None:
        self.ready_sandboxes.clear()
        for record in self.present:
            self.containers[record.name] = replace(record, phase=Phase.EXITED, pid=None)
            self.absent.add(record.name)

    def put(self, record: ContainerRecord) -> None:
        earlier = self.containers.get(record.name)
        if earlier and earlier.values.shares != record.values.shares and self.sandbox.total_shares:
            # A sandbox keeps the total that it was created with, whatever is resized since.
            growth = millicpu_for(record.values.shares) - millicpu_for(earlier.values.shares)
            total = millicpu_for(self.sandbox.total_shares) + growth
            self.sandbox = replace(self.sandbox, total_shares=shares_for(total))
        if earlier and earlier.id != record.id and earlier.sandbox_id == record.sandbox_id:
            # An init container that has finished is never run again in the same sandbox.
            self.finished_inits.discard(record.name)
        self.containers[record.name] = record
        self.absent.discard(record.name)


@dataclass
class RuntimeState:
    """All that a runtime has, oldest first."""

    sandboxes: list[SandboxRecord]
    ready: set[str]
    """The ids of those sandboxes that have not been stopped."""
    containers: list[ContainerRecord]
    left_alone: frozenset[str] = frozenset()
    """The UIDs of pods that it says nothing about."""


class PodStore:
    def __init__(self, manager: Manager, api: ApiPods) -> None:
        self.manager = manager
        self._api = api
        self._pods: dict[str, TrackedPod] = {}
        self._uid_by_instance: dict[str, str] = {}

    def __iter__(self) -> Iterator[TrackedPod]:
        return iter(self._pods.values())

    def pod(self, uid: str) -> TrackedPod | None:
        return self._pods.get(uid)

    def find(self, instance_id: str) -> tuple[TrackedPod, ContainerRecord] | None:
        """The instance and its pod, unless it is gone or has a successor."""
        pod = self._pods.get(self._uid_by_instance.get(instance_id, ""))
        if pod is None:
            return None
        return next(((pod, record) for record in pod.present if record.id == instance_id), None)

    def replace_all(self, state: RuntimeState) -> None:
        """Take a whole listing for the truth. Nothing is reported until `synchronize`."""
        for pod in self:
            if pod.sandbox.uid not in state.left_alone:
                pod.forget_instances()
        owners = {sandbox.id: self.track(sandbox, sandbox.id in state.ready) for sandbox in state.sandboxes}
        for record in state.containers:
            if owner := owners.get(record.sandbox_id):
                owner.put(record)
        self._pods = {uid: pod for uid, pod in self._pods.items() if pod.alive}
        self._uid_by_instance = {record.id: uid for uid, pod in self._pods.items() for record in pod.present}

    def synchronize(self, deadline: Deadline | None) -> None:
        self.manager.synchronize([self._describe(pod) for pod in self], deadline)

    def track(self, sandbox: SandboxRecord, ready: bool = True) -> TrackedPod | None:
        """Note a sandbox, without reporting it. None if it is not one of the kubelet's."""
        if sandbox.qos is None:
            return None
        pod = self._pods.setdefault(sandbox.uid, TrackedPod(sandbox))
        if ready:
            pod.ready_sandboxes.add(sandbox.id)
            if pod.sandbox.id != sandbox.id:
                pod.sandbox = sandbox
        return pod

    def report(self, pod: TrackedPod, deadline: Deadline | None = None) -> None:
        """With a deadline, the pod's cgroups are put right by then."""
        before, live = pod.reported, self._describe(pod)
        if live != before or deadline:
            self.manager.update_pod(live, deadline)

    def sandbox_stopped(self, uid: str, sandbox_id: str) -> None:
        pod = self._pods.get(uid)
        if pod is None:
            return
        pod.ready_sandboxes.discard(sandbox_id)
        # A runtime stops a sandbox's containers first, but may tell of that later.
        for record in pod.present:
            if record.sandbox_id == sandbox_id:
                self.advance(record.id, Phase.EXITED)
        self._drop_if_dead(pod)

    def create(self, pod: TrackedPod, record: ContainerRecord, deadline: Deadline) -> Placement | Refusal:
        if earlier := pod.containers.get(record.name):
            self._uid_by_instance.pop(earlier.id, None)
        pod.put(record)
        self._uid_by_instance[record.id] = pod.sandbox.uid
        outcome = self.manager.place(self._describe(pod), pod.instance(record), deadline)
        if isinstance(outcome, Refusal):
            self.discard(record.id)
        elif outcome.cpus:
            pod.put(replace(record, stored_cpus=outcome.cpus))
        return outcome

    def confirm(self, pod: TrackedPod, record: ContainerRecord, deadline: Deadline) -> Refusal | None:
        return self.manager.confirm(self._describe(pod), pod.instance(record), deadline)

    def advance(
        self, instance_id: str, phase: Phase, pid: int | None = None, exit_code: int | None = None
    ) -> None:
        """An instance runs or has exited. An exit is final, whatever a slower message says."""
        found = self.find(instance_id)
        if found is None or found[1].phase is Phase.EXITED:
            return
        pod, record = found
        record = replace(record, phase=phase, pid=pid, exit_code=exit_code)
        pod.put(record)
        if not self._drop_if_dead(pod):
            self.report(pod)

    def resize(
        self, pod: TrackedPod, record: ContainerRecord, change: CgroupValues, cpus: CpuSet, deadline: Deadline
    ) -> Placement:
        if pod.sandbox.qos is Qos.GUARANTEED and change.shares == MIN_SHARES and not change.quota_us:
            # No resize can take a Guaranteed container's request away. Kubelet 1.34 sends this, and then
            # the true values, when it has forgotten what it applied, as after a deletion by force.
            change = replace(change, shares=0)
        pod.put(record := replace(record, values=record.values.updated(change)))
        placement = self.manager.resize(self._describe(pod), pod.instance(record), cpus, deadline)
        pod.put(replace(record, stored_cpus=placement.cpus or cpus))
        return placement

    def remove(self, instance_id: str) -> None:
        self.advance(instance_id, Phase.EXITED)
        if pod := self.discard(instance_id):
            self.report(pod)

    def discard(self, instance_id: str) -> TrackedPod | None:
        pod, record = self.find(instance_id) or (None, None)
        if pod and record:
            pod.absent.add(record.name)
            del self._uid_by_instance[instance_id]
        return pod

    def _describe(self, pod: TrackedPod) -> LivePod:
        spec, sandbox = self._api.pod(pod.sandbox.uid), pod.sandbox
        # A mirror pod names the UID that it stands for, and could name another's.
        if spec and (spec.namespace, spec.name) == (sandbox.namespace, sandbox.name):
            pod.spec = spec
        pod.finished_inits = find_finished_inits(pod)
        described = describe(pod)
        if pod.reported and pod.reported.pod == described:
            # What has been worked out about it is kept with the object.
            described = pod.reported.pod
        guessed = pod.spec is None and not described.static and self._api.due
        instances = tuple(map(pod.instance, pod.present))
        pod.reported = LivePod(described, sandbox.cgroup, instances, guessed, sandbox.id)
        return pod.reported

    def _drop_if_dead(self, pod: TrackedPod) -> bool:
        if pod.alive:
            return False
        if self._pods.pop(pod.sandbox.uid, None):
            for record in pod.containers.values():
                self._uid_by_instance.pop(record.id, None)
            self.manager.remove_pod(pod.sandbox.uid)
        return True
