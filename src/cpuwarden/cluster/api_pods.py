"""A Pod as the API server sends it, cut down to what the core needs."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from cpuwarden.core.pods import ANNOTATION_PREFIX, Pod
from cpuwarden.formats.manifests import pod_from_object

PODS = "/api/v1/pods"

_MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


class _Metadata(msgspec.Struct):
    uid: str
    name: str
    namespace: str
    annotations: dict[str, str] = {}


class _Container(msgspec.Struct, rename="camel", omit_defaults=True):
    name: str
    resources: dict[str, Any] = {}
    restart_policy: str | None = None


class _Spec(msgspec.Struct, rename="camel", omit_defaults=True):
    containers: list[_Container]
    init_containers: list[_Container] = []
    node_name: str = ""
    priority: int | None = None
    priority_class_name: str | None = None
    overhead: dict[str, str] | None = None
    resources: dict[str, Any] | None = None


class _ContainerStatus(msgspec.Struct, rename="camel"):
    name: str
    allocated_resources: dict[str, str] = {}


class _Status(msgspec.Struct, rename="camel"):
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class _PodObject(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)


@dataclass(frozen=True, slots=True)
class ApiPod:
    pod: Pod
    """A mirror pod has the UID that the kubelet gave its static pod, as the runtime and the node do."""
    node: str
    """Empty until it is bound."""


def read_pod(body: bytearray | msgspec.Raw) -> ApiPod:
    sent = msgspec.json.decode(body, type=_PodObject)
    _undo_pending_resize(sent)
    metadata = sent.metadata
    static_uid = metadata.annotations.get(_MIRROR_ANNOTATION)
    metadata.annotations = {
        key: value for key, value in metadata.annotations.items() if key.startswith(ANNOTATION_PREFIX)
    }
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": sent.spec}
    pod = pod_from_object(msgspec.to_builtins(manifest), f"pod {metadata.namespace}/{metadata.name}")
    if static_uid:
        pod = replace(pod, uid=static_uid, static=True)
    return ApiPod(pod, sent.spec.node_name)


def _undo_pending_resize(sent: _PodObject) -> None:
    """A resize is in the spec at once, but the kubelet may defer it or refuse it for good."""
    statuses = sent.status.init_container_statuses + sent.status.container_statuses
    accepted = {status.name: status.allocated_resources.get("cpu") for status in statuses}
    for container in sent.spec.init_containers + sent.spec.containers:
        requests, limits = container.resources.get("requests", {}), container.resources.get("limits", {})
        cpu = accepted.get(container.name)
        if cpu and "cpu" in requests:
            if limits.get("cpu") == requests["cpu"]:
                limits["cpu"] = cpu
            requests["cpu"] = cpu
