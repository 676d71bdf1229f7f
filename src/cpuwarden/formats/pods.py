"""One Pod object: a manifest, checked as the API server would, or what that server sends, taken as it is."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import (
    ANNOTATION_PREFIX,
    NO_RESOURCES,
    NOTHING,
    SYSTEM_CRITICAL_PRIORITY,
    Amount,
    Container,
    Pod,
    Qos,
    Resources,
    Role,
    is_sandboxing,
    is_static,
)
from cpuwarden.formats.units import fnv1a, parse_bytes, parse_millicpu
from cpuwarden.formats.values import convert, entry, shown, within

PODS = "/api/v1/pods"
MAX_CONTAINERS = 1000
SYSTEM_PRIORITY_CLASSES: Mapping[str, int] = {
    "system-cluster-critical": SYSTEM_CRITICAL_PRIORITY,
    "system-node-critical": SYSTEM_CRITICAL_PRIORITY + 1000,
}

# The API server knows a static pod by its mirror, whose UID is not the one that the node uses.
_MIRROR = "kubernetes.io/config.mirror"
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_NAMES = {63: re.compile(_LABEL), 253: re.compile(rf"{_LABEL}(?:\.{_LABEL})*")}
# A UID becomes part of cgroup and file names.
_UID = re.compile(r"[A-Za-z0-9][-A-Za-z0-9]{0,127}")
_ORDINARY = ("cpu", "memory", "ephemeral-storage")

Amounts = dict[str, Any]


class Part(msgspec.Struct, rename="camel", frozen=True):
    """Of a Kubernetes object, whose other fields are ignored."""


class Metadata(Part, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    annotations: dict[str, Any] = {}
    owner_references: list["Metadata"] = []


class _Resources(Part, frozen=True):
    requests: Amounts = {}
    limits: Amounts = {}


class _Container(Part, frozen=True):
    name: str = ""
    resources: _Resources = _Resources()
    restart_policy: str = ""


class Spec(Part, frozen=True):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    node_name: str = ""
    priority: int | None = None
    priority_class_name: str = ""
    runtime_class_name: str = ""
    overhead: Amounts = {}
    resources: _Resources = _Resources()
    resource_claims: list[Any] = []


class _ContainerStatus(Part, frozen=True):
    name: str = ""
    allocated_resources: Amounts = {}
    resources: _Resources = _Resources()


class _Condition(Part, frozen=True):
    type: str = ""
    status: str = ""


class Status(Part, frozen=True):
    phase: str = ""
    reason: str = ""
    qos_class: str = ""
    resize: str = ""
    observed_generation: int = 0
    conditions: list[_Condition] = []
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class PodObject(Part, frozen=True):
    kind: str = ""
    metadata: Metadata = Metadata()
    spec: Spec = Spec()
    status: Status = Status()


def read_amount(listed: Mapping[str, object], place: str = "") -> Amount:
    cpu, memory = entry(listed, "cpu", parse_millicpu, place), entry(listed, "memory", parse_bytes, place)
    return Amount(cpu or 0, memory or 0)


def derived_uid(namespace: str, name: str) -> str:
    return str(uuid.UUID(int=fnv1a(f"{namespace}/{name}", 128)))


def other_resources(spec: Spec) -> tuple[str, ...]:
    """The devices and huge pages that a pod asks for."""
    asked = (each.resources for each in spec.init_containers + spec.containers)
    amounts = (item for each in (spec.resources, *asked) for item in (each.requests | each.limits).items())
    names = (name for name, amount in amounts if name not in _ORDINARY and amount not in (0, "0", None))
    return (*dict.fromkeys(names), *(["resourceClaims"] if spec.resource_claims else []))


def _build(metadata: Metadata, sent: PodObject) -> Pod:
    spec, annotations = sent.spec, sent.metadata.annotations
    containers = []
    for key, listed in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for index, each in enumerate(listed):
            init_role = Role.SIDECAR if each.restart_policy == "Always" else Role.INIT
            resources = _defaulted(each.resources, f"spec.{key}[{index}].resources")
            containers.append(Container(each.name, resources, Role.APP if key == "containers" else init_role))
    by_class = SYSTEM_PRIORITY_CLASSES.get(spec.priority_class_name, 0)
    pod = Pod(
        uid=metadata.uid or derived_uid(metadata.namespace, metadata.name),
        namespace=metadata.namespace,
        name=metadata.name,
        containers=tuple(containers),
        priority=by_class if spec.priority is None else spec.priority,
        static=is_static(annotations),
        annotations=annotations,
        sandboxed=is_sandboxing(spec.runtime_class_name),
    )
    if {"cpu", "memory"} & {*spec.resources.requests, *spec.resources.limits}:
        pod = replace(pod, pod_resources=_defaulted(spec.resources, "spec.resources", pod.requests))
    return replace(pod, overhead=read_amount(spec.overhead, "spec.overhead.")) if spec.overhead else pod


def _defaulted(written: _Resources, place: str, needed: Amount = NOTHING) -> Resources:
    """An absent request is what a pod's containers need, or else the limit. One written as 0 stays 0."""
    limit = read_amount(written.limits, f"{place}.limits.")
    request = read_amount(written.requests, f"{place}.requests.")
    if not written.limits:
        return Resources(request, limit)
    cpu = request.millicpu if "cpu" in written.requests else needed.millicpu or limit.millicpu
    memory = needed.memory_bytes or limit.memory_bytes
    return Resources(Amount(cpu, request.memory_bytes if "memory" in written.requests else memory), limit)


def _with_class(pod: Pod, status: Status) -> Pod:
    differs = status.qos_class in list(Qos) and status.qos_class != pod.qos
    return replace(pod, reported_qos=Qos(status.qos_class)) if differs else pod


# From the API server


@dataclass(frozen=True, slots=True)
class ApiPod:
    pod: Pod
    """A mirror pod has the UID that the kubelet gave its static pod, as the runtime and the node do."""
    node: str
    """Empty until it is bound."""


def read_pod(body: bytes | bytearray | msgspec.Raw, earlier: Pod | None = None) -> ApiPod:
    """The pod as its kubelet has allocated it. `earlier` is the last answer for the same pod.

    A resize is in the spec at once, but the kubelet may defer it or refuse it for good. It tells what it has
    allocated only for containers that the runtime has created. While a resize is open, any other keeps its
    earlier size, or has none until the runtime tells it.
    """
    sent = msgspec.json.decode(body, type=PodObject)
    metadata, status = sent.metadata, sent.status
    if not (metadata.uid and sent.spec.containers):
        raise msgspec.ValidationError("a Pod has a UID and containers")
    annotations = msgspec.convert(metadata.annotations, dict[str, str])
    with within("", f"pod {metadata.namespace}/{metadata.name}"):
        pod = _build(metadata, sent)
    statuses = {each.name: each for each in status.init_container_statuses + status.container_statuses}
    # Before Kubernetes 1.33 the condition was a field.
    pending = status.resize in ("Proposed", "Deferred", "Infeasible") or any(
        (each.type, each.status) == ("PodResizePending", "True") for each in status.conditions
    )
    unseen = 0 < status.observed_generation < metadata.generation

    def allocated(container: Container) -> Container:
        if (told := statuses.get(container.name)) and told.allocated_resources:
            return replace(container, resources=_allocated(container.resources, told))
        if (pending or unseen) and (known := earlier and earlier.container(container.name)):
            return known
        return replace(container, resources=NO_RESOURCES) if pending else container

    static_uid = annotations.get(_MIRROR)
    pod = replace(
        pod,
        uid=static_uid or pod.uid,
        static=bool(static_uid),
        containers=tuple(map(allocated, pod.containers)),
        annotations={key: text for key, text in annotations.items() if key.startswith(ANNOTATION_PREFIX)},
    )
    return ApiPod(_with_class(pod, status), sent.spec.node_name)


def _allocated(wanted: Resources, status: _ContainerStatus) -> Resources:
    def request_and_limit(name: str, request: int, limit: int) -> tuple[int, int]:
        parse = parse_millicpu if name == "cpu" else parse_bytes
        given = entry(status.allocated_resources, name, parse)
        if given is None or given == request:
            return request, limit
        applied = entry(status.resources.limits, name, parse)
        return given, limit and max(given, applied or (given if limit == request else limit))

    cpu = request_and_limit("cpu", wanted.requests.millicpu, wanted.limits.millicpu)
    memory = request_and_limit("memory", wanted.requests.memory_bytes, wanted.limits.memory_bytes)
    return Resources(*map(Amount, cpu, memory))


# From files


def pod_from_object(obj: object, source: str, *, static: bool = False) -> Pod:
    """A pod with no UID gets one that follows from its name."""
    with within("", source):
        sent = convert(obj, PodObject)
        if sent.kind not in ("", "Pod"):
            raise _error("kind", f"expected a Pod, found {shown(sent.kind)}", "give a Pod manifest")
        pod = checked_pod(checked_names(sent.metadata), sent)
    return replace(pod, static=True) if static else pod


def checked_names(metadata: Metadata, *, as_kubelet: bool = False) -> Metadata:
    """`generateName` gets a fixed suffix, so that answers repeat."""
    name = metadata.name or (metadata.generate_name and metadata.generate_name + "0")
    namespace = metadata.namespace or "default"
    _check_name("metadata.name", name, 253)
    _check_name("metadata.namespace", namespace, 63)
    uid = (as_kubelet and metadata.annotations.get(_MIRROR)) or metadata.uid or derived_uid(namespace, name)
    if not isinstance(uid, str) or not _UID.fullmatch(uid):
        raise _error(
            "metadata.uid", f"{shown(uid)} is not a UID", "remove it, or use letters, digits and '-'"
        )
    return Metadata(name=name, namespace=namespace, uid=uid)


def checked_pod(names: Metadata, template: PodObject) -> Pod:
    """`names` are the template's own for a Pod, and the owner's for a workload."""
    spec, annotations = template.spec, template.metadata.annotations
    for key, text in annotations.items():
        if not isinstance(text, str):
            annotations[key] = "" if text is None else convert(text, str, f"metadata.annotations.{key[:80]}")
    if sum(len(key) + len(text) for key, text in annotations.items()) > 2**18:
        raise _error("metadata.annotations", "the API server allows 256 KiB of annotations", "shorten them")
    if not spec.containers:
        raise _error("spec.containers", "a pod needs a container", "add one, and check its indentation")
    if len(spec.init_containers) + len(spec.containers) > MAX_CONTAINERS:
        raise _error("spec.containers", f"there are more than {MAX_CONTAINERS:,} containers", "split the pod")
    if not -(2**31) <= (spec.priority or 0) < 2**31:
        raise _error("spec.priority", "this is out of range", "name a priorityClassName instead")
    pod = _build(names, template)
    places = [f"spec.initContainers[{index}]" for index in range(len(spec.init_containers))]
    places += [f"spec.containers[{index}]" for index in range(len(spec.containers))]
    seen = set()
    for place, written, each in zip(
        places, spec.init_containers + spec.containers, pod.containers, strict=True
    ):
        _check_name(f"{place}.name", each.name, 63)
        if each.name in seen:
            raise _error(f"{place}.name", f"two containers are named {each.name}", "rename one")
        seen.add(each.name)
        if each.role is Role.INIT and written.restart_policy not in ("", "OnFailure", "Never"):
            problem = f"{shown(written.restart_policy)} is not a restart policy"
            raise _error(f"{place}.restartPolicy", problem, "write Always for a sidecar, or leave it out")
        _check_resources(f"{place}.resources", written.resources, each.resources)
    _check_pod_resources(spec.resources, pod)
    # Releases differ in how they default a pod's own amounts, so the class that one has stated wins.
    return _with_class(pod, template.status) if pod.pod_resources else pod


def _check_pod_resources(written: _Resources, pod: Pod) -> None:
    if pod.pod_resources:
        if name := _above(replace(pod, pod_resources=None).requests - pod.overhead, written.requests):
            problem = f"the containers request more {name} than the pod"
            raise _error(f"spec.resources.requests.{name}", problem, "raise the pod's request")
        for each in pod.containers:
            if name := _above(each.resources.limits, written.limits):
                problem = f"container {each.name} has a higher {name} limit than the pod"
                raise _error(f"spec.resources.limits.{name}", problem, "raise the pod's limit")
    _check_resources("spec.resources", written, pod.pod_resources or NO_RESOURCES)


def _check_name(place: str, name: str, longest: int) -> None:
    if not name:
        raise _error(place, "a name is required", "add one, and check its indentation")
    if len(name) > longest or not _NAMES[longest].fullmatch(name):
        rule = (
            f"use lower-case letters, digits and '-', with a letter or digit at each end, {longest} at most"
        )
        raise _error(place, f"{shown(name)} is not a valid name", rule)


def _check_resources(place: str, written: _Resources, resources: Resources) -> None:
    for key, listed in (("limits", written.limits), ("requests", written.requests)):
        for name in listed:
            if name not in _ORDINARY and not name.startswith("hugepages-") and "/" not in name:
                remedy = "use cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME"
                raise _error(f"{place}.{key}.{name[:80]}", f"{shown(name)} is not a resource", remedy)
    if above := _above(resources.requests, written.limits):
        problem = f"the {above} request is above the limit of {shown(written.limits[above])}"
        raise _error(f"{place}.requests.{above}", problem, "lower the request or raise the limit")


def _above(amount: Amount, bounds: Amounts) -> str | None:
    """The resource in which an amount exceeds a bound, counting only the bounds that are written."""
    bound = read_amount(bounds)
    if "cpu" in bounds and amount.millicpu > bound.millicpu:
        return "cpu"
    return "memory" if "memory" in bounds and amount.memory_bytes > bound.memory_bytes else None


def _error(place: str, problem: str, remedy: str) -> InputError:
    return InputError(problem, remedy=remedy, place=place)
