"""Sandboxes and containers as a runtime knows them, and the `Pod` that they and the API's word add up to."""

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cpuwarden.core.annotations import KEYS, Cpus
from cpuwarden.core.cgroups.names import slice_path
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import (
    ANNOTATION_PREFIX,
    CONFIG_SOURCE,
    KUBEVIRT_DOMAIN,
    Amount,
    Container,
    Pod,
    Qos,
    Resources,
    Role,
    is_sandboxing,
    is_static,
)
from cpuwarden.linux.cgroups.limits import DEFAULT_PERIOD_US, MIN_SHARES, quota_for, shares_for
from cpuwarden.runtimes.contract import Phase

NO_QUOTA = -1

_QOS_BY_PARENT = {"kubepods": Qos.GUARANTEED, "burstable": Qos.BURSTABLE, "besteffort": Qos.BEST_EFFORT}


@dataclass(frozen=True, slots=True)
class CgroupValues:
    """What the kubelet made of a request and its limits. Zero means not given."""

    shares: int = 0
    quota_us: int = 0
    period_us: int = 0
    memory_bytes: int = 0

    def updated(self, change: "CgroupValues") -> "CgroupValues":
        return CgroupValues(
            change.shares or self.shares,
            change.quota_us or self.quota_us,
            change.period_us or self.period_us,
            change.memory_bytes or self.memory_bytes,
        )


@dataclass(frozen=True, slots=True)
class SandboxRecord:
    id: str
    uid: str
    namespace: str
    name: str
    annotations: Mapping[str, str]
    cgroup: str
    """The pod's cgroup, which is the parent of the pause container's."""
    total_shares: int
    """For the pod's requests as a whole, without overhead; 0 where the runtime does not tell."""
    runtime_handler: str = ""

    @property
    def qos(self) -> Qos | None:
        """The class of the cgroup that the kubelet put the pod in. None for someone else's sandbox."""
        parent = posixpath.basename(posixpath.dirname(self.cgroup))
        if parent.endswith(".slice"):
            parent = parent.removesuffix(".slice").rpartition("-")[2]
        return _QOS_BY_PARENT.get(parent) if self.uid else None

    @property
    def may_be_pinned(self) -> bool:
        if 0 < self.total_shares < shares_for(1000):
            return False
        return self.qos is Qos.GUARANTEED or any(key.startswith(KEYS[Cpus]) for key in self.annotations)


@dataclass(frozen=True, slots=True)
class ContainerRecord:
    id: str
    sandbox_id: str
    name: str
    cgroup: str
    values: CgroupValues
    phase: Phase
    pid: int | None = None
    exit_code: int | None = None
    cpus: CpuSet = NO_CPUS
    """The cpuset that it was to be created with."""
    stored_cpus: CpuSet = NO_CPUS


def spec_cpus(text: str) -> CpuSet:
    """One that the kernel would not take either is the runtime's to fail."""
    with suppress(InputError):
        return CpuSet.parse(text)
    return NO_CPUS


def kept_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """The ones that we read. Others can run to 256 KiB for each pod."""
    return {
        key: annotations[key]
        for key in annotations
        if key.startswith(ANNOTATION_PREFIX) or key in (CONFIG_SOURCE, KUBEVIRT_DOMAIN)
    }


def cgroup_path(text: str) -> str:
    """A runtime's name for a cgroup as a path from the top of the hierarchy, or "" if it is not one.

    Under systemd, a container is `slice:prefix:name`, and CRI-O gives a pod as a bare slice name.
    """
    if text.startswith("/"):
        return posixpath.normpath("/" + text.lstrip("/"))
    if "/" in text:
        return ""
    match text.split(":"):
        case [unit] if unit.endswith(".slice"):
            return slice_path(unit)
        case [unit, prefix, name] if unit.endswith(".slice"):
            return posixpath.join(slice_path(unit), f"{prefix}-{name}.scope")
        case _:
            return ""


@dataclass(slots=True)
class PodFacts:
    sandbox: SandboxRecord
    """The latest one."""
    containers: dict[str, ContainerRecord] = field(default_factory=dict)
    """The latest instance of each name, in the order of the names' first appearance."""
    finished_inits: set[str] = field(default_factory=set)
    spec: Pod | None = None
    """The API's last word, which outlasts a pod that is deleted by force while it still runs."""
    device_nodes: Mapping[str, frozenset[int]] | None = None
    """By container; None until the kubelet has told."""


def millicpu_for(shares: int) -> int:
    """Undo the kubelet's rounding down. Exact from 3m to 256 CPUs; the minimum stands for no request."""
    return -(-shares * 1000 // 1024) if shares > MIN_SHARES else 0


def describe(facts: PodFacts) -> Pod:
    pod = _estimate(facts) if facts.spec is None else _as_applied(facts, facts.spec)
    if facts.device_nodes:
        containers = tuple(
            replace(container, device_nodes=facts.device_nodes.get(container.name, frozenset()))
            for container in pod.containers
        )
        pod = replace(pod, containers=containers)
    if is_sandboxing(facts.sandbox.runtime_handler):
        pod = replace(pod, sandboxed=True)
    # The cgroup shows the class that the kubelet gave it.
    return pod if pod.qos is facts.sandbox.qos else replace(pod, reported_qos=facts.sandbox.qos)


def awaits_resize(facts: PodFacts, record: ContainerRecord) -> bool:
    """Whether the API asks for another amount of CPU than the kubelet has given the runtime."""
    # A pod's own limit stands in for a container's, so the two never compare.
    if facts.spec is None or facts.spec.pod_resources or not record.values.shares:
        return False
    container = facts.spec.container(record.name)
    if container is None:
        return False
    wanted, values = container.resources, record.values
    quota_us = quota_for(wanted.limits.millicpu, values.period_us or DEFAULT_PERIOD_US)
    other_limit = values.quota_us > 0 and values.quota_us != quota_us
    return other_limit or values.shares != shares_for(wanted.requests.millicpu)


def find_finished_inits(facts: PodFacts) -> set[str]:
    """A runtime does not mark init containers, so they are told by what they do to the sum.

    The sandbox's total is the most that the pod requests at one time. Once the containers seen so far
    exceed it, the earliest that has exited must be an init container. Without a total, one that has
    succeeded and has a successor is taken for one.
    """
    finished = set(facts.finished_inits)
    records = [record for record in facts.containers.values() if record.name not in finished]
    total = facts.sandbox.total_shares
    excess = sum(millicpu_for(record.values.shares) for record in records) - millicpu_for(total)
    for record in records[:-1]:
        if record.phase is not Phase.EXITED or record.exit_code:
            continue
        if excess > 0 if total else record.exit_code == 0:
            finished.add(record.name)
            excess -= millicpu_for(record.values.shares)
    return finished


def _estimate(facts: PodFacts) -> Pod:
    sandbox = facts.sandbox
    containers = tuple(
        Container(
            name,
            _estimate_resources(record.values, sandbox.qos),
            Role.INIT if name in facts.finished_inits else Role.APP,
        )
        for name, record in facts.containers.items()
    )
    return Pod(
        sandbox.uid,
        sandbox.namespace,
        sandbox.name,
        containers,
        priority=None,
        static=is_static(sandbox.annotations),
        annotations=sandbox.annotations,
        reported_qos=sandbox.qos,
    )


def _estimate_resources(values: CgroupValues, qos: Qos | None) -> Resources:
    request = millicpu_for(values.shares)
    memory_bytes = max(values.memory_bytes, 0)
    if qos is Qos.GUARANTEED:
        return Resources(Amount(request, memory_bytes), Amount(request, memory_bytes))
    # A quota is lifted only where the limit equals the request; with no limit the kubelet sends 0.
    if values.quota_us == NO_QUOTA:
        limit = request
    else:
        limit = max(values.quota_us, 0) * 1000 // (values.period_us or DEFAULT_PERIOD_US)
    return Resources(Amount(request), Amount(limit, memory_bytes))


def _as_applied(facts: PodFacts, spec: Pod) -> Pod:
    """The API's pod, except that a resize counts only once the kubelet has applied it."""
    containers = {container.name: container for container in spec.containers}
    for name, record in facts.containers.items():
        if name not in containers:
            # The runtime shows it with the pod's own limit, though it has asked for nothing.
            containers[name] = Container(name, role=Role.EPHEMERAL)
        elif awaits_resize(facts, record):
            applied = _estimate_resources(record.values, facts.sandbox.qos)
            containers[name] = replace(containers[name], resources=applied)
    return replace(spec, containers=tuple(containers.values()))
