"""Pods, as far as CPUs and admission care about them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

SYSTEM_CRITICAL_PRIORITY = 2_000_000_000
ANNOTATION_PREFIX = "cpuwarden/"
CONFIG_SOURCE = "kubernetes.io/config.source"
KUBEVIRT_DOMAIN = "kubevirt.io/domain"
"""An annotation that every pod with one of KubeVirt's VMs has."""


class Qos(StrEnum):
    GUARANTEED = "Guaranteed"
    BURSTABLE = "Burstable"
    BEST_EFFORT = "BestEffort"


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"
    EPHEMERAL = "ephemeral"
    """Added by `kubectl debug`. It is always shared, and counts in no request or QoS class."""


@dataclass(frozen=True, slots=True)
class Amount:
    """CPU and memory. Zero means not given, as it does to the kubelet."""

    millicpu: int = 0
    memory_bytes: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.millicpu + other.millicpu, self.memory_bytes + other.memory_bytes)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.millicpu - other.millicpu, self.memory_bytes - other.memory_bytes)

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.millicpu, other.millicpu), max(self.memory_bytes, other.memory_bytes))


NOTHING = Amount()


class Resources(NamedTuple):
    """Requests are already defaulted to limits, as the API server does."""

    requests: Amount = NOTHING
    limits: Amount = NOTHING

    @property
    def guaranteed(self) -> bool:
        return self.requests == self.limits and self.limits.millicpu > 0 and self.limits.memory_bytes > 0


NO_RESOURCES = Resources()


@dataclass(frozen=True, slots=True)
class Container:
    """An init container, a sidecar or an ordinary one."""

    name: str
    resources: Resources = NO_RESOURCES
    role: Role = Role.APP
    device_nodes: frozenset[int] = frozenset()
    """The NUMA nodes of the devices and pinned memory that the kubelet gave it."""


@dataclass(frozen=True)
class Pod:
    """What a manifest, the API server or a runtime says of a pod."""

    uid: str
    namespace: str
    name: str
    containers: tuple[Container, ...]
    """In start order: init containers and sidecars as listed, then the rest."""
    priority: int | None = 0
    """None when only a runtime has described the pod."""
    static: bool = False
    annotations: Mapping[str, str] = field(default_factory=dict)
    overhead: Amount = NOTHING
    pod_resources: Resources | None = None
    """`spec.resources`, where the pod sets CPU or memory as a whole."""
    reported_qos: Qos | None = None
    """The kubelet's verdict, for a pod whose containers are not all known."""
    sandboxed: bool = False
    """Whether it runs under gVisor or in a VM, where a container's cpuset reaches none of its threads."""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def critical(self) -> bool:
        if self.priority is None:
            return self.static or self.namespace == "kube-system"
        return self.priority >= SYSTEM_CRITICAL_PRIORITY

    @cached_property
    def choices(self) -> Mapping[str, str]:
        """The annotations that are addressed to cpuwarden."""
        return {key: value for key, value in self.annotations.items() if key.startswith(ANNOTATION_PREFIX)}

    @cached_property
    def members(self) -> tuple[Container, ...]:
        """The containers that count in its requests and QoS class."""
        return tuple(container for container in self.containers if container.role is not Role.EPHEMERAL)

    @cached_property
    def places(self) -> Mapping[str, int]:
        """Where each container is in the start order."""
        return {container.name: place for place, container in enumerate(self.containers)}

    @cached_property
    def unguaranteed(self) -> Container | None:
        """The first container that keeps the pod from being Guaranteed."""
        return next((container for container in self.members if not container.resources.guaranteed), None)

    @cached_property
    def qos(self) -> Qos:
        if self.reported_qos is not None:
            return self.reported_qos
        judged = [self.pod_resources] if self.pod_resources else [it.resources for it in self.members]
        if all(resources == NO_RESOURCES for resources in judged):
            return Qos.BEST_EFFORT
        return Qos.GUARANTEED if all(resources.guaranteed for resources in judged) else Qos.BURSTABLE

    @cached_property
    def requests(self) -> Amount:
        """What admission charges: the most that is ever requested at one time, plus overhead."""
        running = peak = NOTHING
        for container in self.members:
            if container.role is Role.INIT:
                peak = peak.at_least(running + container.resources.requests)
            else:
                running += container.resources.requests
        peak = peak.at_least(running)
        if self.pod_resources:
            whole = self.pod_resources.requests
            peak = Amount(whole.millicpu or peak.millicpu, whole.memory_bytes or peak.memory_bytes)
        return peak + self.overhead

    def container(self, name: str) -> Container | None:
        return self.containers[self.places[name]] if name in self.places else None


def is_static(annotations: Mapping[str, str]) -> bool:
    """Whether the kubelet has the pod from a file or a URL."""
    return annotations.get(CONFIG_SOURCE) in ("file", "http")


def is_sandboxing(runtime: str) -> bool:
    """By the usual names of a runtime class or handler. Under any other, a pod's empty cgroups tell later."""
    return any(word in runtime.lower() for word in ("kata", "gvisor", "runsc"))
