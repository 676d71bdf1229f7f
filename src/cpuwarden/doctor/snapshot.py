"""A node as the checks see it: its facts, and its grants joined to the containers that the kernel shows.

Asking for something that could not be read raises `UnknownError`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from cpuwarden.core.cgroups.names import CgroupNames, ancestors
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import Mode
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import CgroupDriver, CpuPolicy, ModeSetting, Settings
from cpuwarden.core.topology import Topology
from cpuwarden.doctor.facts import (
    SHORT_ID_LENGTH,
    Cgroups,
    Config,
    Container,
    Facts,
    Pod,
    Process,
    Runtime,
    Source,
    UnknownError,
    kubelet_settings,
    warden_settings,
)
from cpuwarden.formats.state import SavedPod
from cpuwarden.formats.status import Status
from cpuwarden.kubelet.checkpoint import Checkpoint
from cpuwarden.machine.load import Machine

_NO_KUBELET = "no kubelet was found; give its settings with --config"

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class RunningContainer:
    pod: Pod
    container: Container
    label: str
    granted: CpuSet
    """Empty for a shared container."""
    mixed: bool
    processes: Sequence[Process]

    @property
    def runs_on(self) -> CpuSet:
        return self.container.effective


@dataclass(frozen=True)
class Placement:
    containers: Sequence[RunningContainer]
    host_processes: Sequence[Process]

    @cached_property
    def pinned(self) -> list[RunningContainer]:
        return [each for each in self.containers if each.granted]

    @cached_property
    def exclusive(self) -> CpuSet:
        """What running containers hold. The CPUs of one that has ended harm nobody."""
        return CpuSet.union(each.granted for each in self.containers)


def granted_cpus(checkpoint: Checkpoint) -> CpuSet:
    return CpuSet.union(cpus for containers in checkpoint.grants.values() for cpus in containers.values())


def kubelet_placement(
    pods: Sequence[Pod], processes: Sequence[Process], checkpoint: Checkpoint, guards: Mapping[str, SavedPod]
) -> Placement:
    """`guards` is a guarding agent's state, whose corrections stand in for the grants that they correct."""
    saved = {}
    for pod in pods:
        grants = dict(checkpoint.entries.get(pod.uid, {}))
        for container in pod.containers if checkpoint.by_container_id else ():
            grants |= checkpoint.entries.get(container.id, {})
        if guard := guards.get(pod.uid):
            current = [name for name, cpus in grants.items() if guard.kubelet.get(name, cpus) == cpus]
            grants |= {
                name: guard.cpus.get(name, NO_CPUS) for name in current if name in guard.cpus | guard.kubelet
            }
        saved[pod.uid] = SavedPod(pod.name or f"pod {pod.uid}", grants)
    return warden_placement(pods, processes, saved)


def warden_placement(
    pods: Sequence[Pod], processes: Sequence[Process], saved: Mapping[str, SavedPod]
) -> Placement:
    members = _by_cgroup(processes)
    containers = []
    for pod in pods:
        record = saved.get(pod.uid) or SavedPod(pod.name or f"pod {pod.uid}", {})
        for container in pod.containers:
            name = _name(pod, container, record)
            label = f"{record.name}/{name or container.id[:SHORT_ID_LENGTH]}"
            granted = record.cpus.get(name or "") or record.cpus.get(container.id, NO_CPUS)
            mixed = name in record.mixed
            containers.append(
                RunningContainer(pod, container, label, granted, mixed, members[container.cgroup])
            )
    in_pods = {process.pid for pod in pods for process in members[pod.cgroup]}
    return Placement(containers, [process for process in processes if process.pid not in in_pods])


def _by_cgroup(processes: Sequence[Process]) -> dict[str, list[Process]]:
    """Each process under its cgroup and under all above that."""
    members = defaultdict(list)
    for process in processes:
        cgroup = "/" + process.cgroup.lstrip("/")
        for path in (cgroup, *ancestors(cgroup)):
            members[path].append(process)
    return members


def _name(pod: Pod, container: Container, record: SavedPod) -> str | None:
    by_cgroup = {cgroup: name for name, cgroup in record.cgroups.items()}
    if name := container.name or by_cgroup.get(container.cgroup):
        return name
    if record.cgroups:
        return None
    # Where nothing names the container, what was written to its cgroup may, or its being the only one.
    by_cpus = {cpus: name for name, cpus in record.cpus.items()}
    workloads = [each for each in pod.containers if not each.is_pause]
    if container.cpus not in by_cpus and workloads == [container] and len(record.cpus) == 1:
        return next(iter(record.cpus))
    return by_cpus.get(container.cpus)


@dataclass(frozen=True)
class Snapshot:
    machine: Machine
    facts: Facts

    @property
    def topology(self) -> Topology:
        return self.machine.topology

    @property
    def cgroups(self) -> Cgroups:
        return self._known(self.facts.cgroups, Source.CGROUPS)

    @property
    def processes(self) -> Sequence[Process]:
        return self._known(self.facts.processes, Source.PROCESSES)

    @property
    def runtime(self) -> Runtime:
        return self._known(self.facts.runtime, Source.RUNTIME)

    @property
    def kubelet_config(self) -> Config:
        return self._known(self.facts.kubelet, Source.KUBELET).config

    @cached_property
    def kubelet(self) -> Settings:
        return kubelet_settings(self._known(self.facts.kubelet, Source.KUBELET))

    @cached_property
    def warden(self) -> Settings | None:
        """cpuwarden's settings, where it is on the node. Those that cannot be read count as defaults."""
        if self.facts.warden is None:
            return None
        return warden_settings(self.facts.warden.config) if self.facts.warden.config else Settings()

    @property
    def config(self) -> Config:
        """What says how the node is laid out: the kubelet's settings, or without one those of `run`."""
        if self.facts.kubelet is None and self.facts.warden and self.facts.warden.config:
            return self.facts.warden.config
        return self.kubelet_config

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.facts.checkpoint.content if self.facts.checkpoint else None

    @property
    def kubelet_pins(self) -> bool:
        """A running kubelet has the policy of its state file, whatever its settings say by now."""
        if self.checkpoint and self.checkpoint.policy == CpuPolicy.STATIC:
            return True
        return self.facts.kubelet is not None and self.kubelet.policy is CpuPolicy.STATIC

    @property
    def mode(self) -> Mode | None:
        """What cpuwarden does, or would with the settings given. None if it is absent or has stopped."""
        warden = self.facts.warden
        if warden is None or self.warden is None or (warden.state and not warden.running):
            return None
        if warden.status or warden.runs_pods:
            return warden.status.mode if warden.status else Mode.MANAGE
        if self.warden.mode is ModeSetting.OBSERVE:
            return Mode.OBSERVE
        if self.kubelet_pins:
            return Mode.GUARD
        manages = self.warden.mode is ModeSetting.AUTO or (warden.state and warden.state.pods)
        return Mode.MANAGE if manages else Mode.OBSERVE

    @property
    def guarded(self) -> bool:
        return self.kubelet_pins and self.mode is Mode.GUARD

    @property
    def stock(self) -> bool:
        """Whether the static policy is on its own, with all its faults."""
        return self.kubelet_pins and not self.guarded

    @property
    def status(self) -> Status | None:
        self.require(Source.WARDEN)
        if self.facts.warden and self.facts.warden.silence:
            raise UnknownError(self.facts.warden.silence)
        return self.facts.warden.status if self.facts.warden else None

    @cached_property
    def names(self) -> CgroupNames:
        """The kubelet's cgroups, under the driver that it uses: since 1.31 the runtime may choose that."""
        by_driver = [CgroupNames.for_setting(driver, self.kubelet.cgroup_root) for driver in CgroupDriver]
        existing = self.facts.cgroups.kubepods if self.facts.cgroups else {}
        in_use = [names for names in by_driver if names.kubepods in existing]
        if len(in_use) == 1:
            return in_use[0]
        return CgroupNames.for_setting(self.kubelet.cgroup_driver, self.kubelet.cgroup_root)

    @cached_property
    def root_cpus(self) -> CpuSet | None:
        return self.machine.cgroup_cpus(self.names.root)

    @cached_property
    def stock_pools(self) -> Pools:
        """What the kubelet works with, by the rules that `plan --like-kubelet` follows."""
        try:
            return derive_pools(self.topology, self.kubelet, like_kubelet=True)
        except InputError as error:
            raise UnknownError("the kubelet refuses its settings") from error

    @cached_property
    def true_pools(self) -> Pools:
        """What pods can really have. Raises `InputError` if that is nothing."""
        if self.facts.kubelet is None and self.warden:
            return derive_pools(self.topology, self.warden, self.machine.root_cpus(self.warden))
        allowed = self.warden.allowed_cpus if self.warden else None
        return derive_pools(self.topology, replace(self.kubelet, allowed_cpus=allowed), self.root_cpus)

    @cached_property
    def placement(self) -> Placement:
        """The containers, beside the grants of whoever manages the CPUs."""
        pods, processes = self.cgroups.pods, self.facts.processes or []
        self.require(Source.CHECKPOINT)
        state = self.facts.warden.state if self.facts.warden else None
        if self.checkpoint and self.checkpoint.policy == CpuPolicy.STATIC:
            return kubelet_placement(
                pods, processes, self.checkpoint, state.pods if state and self.guarded else {}
            )
        self.require(Source.WARDEN)
        if state and state.pods and state.tree is None:
            raise UnknownError("cpuwarden enforces by affinity here; see `cpuwarden status`")
        return warden_placement(pods, processes, state.pods if state else {})

    def require(self, source: Source) -> None:
        """For a fact whose absence means something, provided that it could have been seen."""
        if source in self.facts.gaps:
            raise UnknownError(self.facts.gaps[source])

    def is_running(self, program: str) -> bool | None:
        if self.facts.processes is None:
            return None
        return any(each.name == program and not each.in_pod for each in self.facts.processes)

    def _known(self, fact: _Fact | None, source: Source) -> _Fact:
        if fact is None:
            raise UnknownError(self.facts.gaps.get(source, _NO_KUBELET))
        return fact
