"""A static pod, with all that is needed to run it.

A field that promises isolation which a host process does not have is refused. Any other that has no
effect here is named in a warning.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Pod, Role
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.pods import Part, pod_from_object
from cpuwarden.formats.values import Count, convert, dig, shown, within
from cpuwarden.runtimes.process.command import Command, ContainerSpec, Security, read_command

HOST_IMAGE = "host"

_POD_FIELDS = frozenset(
    {"containers", "initContainers", "restartPolicy", "terminationGracePeriodSeconds", "securityContext"}
    | {"priority", "priorityClassName", "overhead", "resources"}
)
_HOST_NAMESPACES = ("hostNetwork", "hostPID", "hostIPC", "hostUsers")
_CONTAINER_FIELDS = frozenset(
    {"name", "image", "command", "args", "env", "workingDir", "resources", "securityContext"}
)
_USER_FIELDS = frozenset({"runAsUser", "runAsGroup", "runAsNonRoot"})
_POD_SECURITY = _USER_FIELDS | {"supplementalGroups", "supplementalGroupsPolicy", "fsGroup"}
_CONTAINER_SECURITY = _USER_FIELDS | {"allowPrivilegeEscalation", "privileged"}
_HARMLESS_SECURITY = frozenset({"fsGroupChangePolicy", "seLinuxChangePolicy", "windowsOptions"})
_NO_PROMISE: tuple[object, ...] = (None, False, {}, [], "", "Unmasked", {"type": "Unconfined"})
_PROFILE_ANNOTATIONS = ("container.apparmor.security.", "seccomp.security.", "container.seccomp.security.")


class RestartPolicy(StrEnum):
    ALWAYS = "Always"
    ON_FAILURE = "OnFailure"
    NEVER = "Never"

    def for_role(self, role: Role) -> "RestartPolicy":
        """A container's policy in a pod that has this one."""
        if role is Role.SIDECAR:
            return RestartPolicy.ALWAYS
        return RestartPolicy.ON_FAILURE if role is Role.INIT and self is RestartPolicy.ALWAYS else self

    def restarts_after(self, exit_code: int) -> bool:
        return self is RestartPolicy.ALWAYS or (self is RestartPolicy.ON_FAILURE and exit_code != 0)


@dataclass(frozen=True)
class Manifest:
    pod: Pod
    commands: Mapping[str, Command]
    restart_policy: RestartPolicy
    grace_s: int
    fingerprint: str
    """The same for two manifests that differ only in CPU amounts, within one QoS class."""
    ignored: tuple[str, ...]
    source: str
    document: Mapping[str, object]

    def describes_same_run(self, other: "Manifest") -> bool:
        return (self.fingerprint, self.pod) == (other.fingerprint, other.pod)


def read_manifests(text: str, source: str) -> list[Manifest]:
    documents: list[object] = []
    for document in load_documents(text, source):
        is_list = isinstance(document, dict) and document.get("kind") in ("List", "PodList")
        items = document.get("items") if isinstance(document, dict) and is_list else None
        documents += items if isinstance(items, list) else [document]
    if not documents:
        raise InputError(
            "holds no pod", remedy="write one, or remove the file to stop its pods", source=source
        )
    return [read_manifest(document, source) for document in documents]


class _Spec(Part, frozen=True):
    security_context: Security = Security()
    restart_policy: str = ""
    termination_grace_period_seconds: Count = 30


def read_manifest(value: object, source: str) -> Manifest:
    pod = pod_from_object(value, source, static=True)
    document, written = dig(value), dig(value, "spec")
    fingerprint = _fingerprint(document, pod)
    if not dig(document, "metadata").get("uid"):
        pod = replace(pod, uid=fingerprint)
    with within("", source):
        ignored = list(_check_pod(written, pod))
        spec = convert(written, _Spec, "spec")
        commands = {}
        for key in ("initContainers", "containers"):
            for index, container in enumerate(written.get(key) or ()):
                place = f"spec.{key}[{index}]"
                ignored += _check_container(container, place, is_init=key == "initContainers")
                own = convert(container, ContainerSpec, place)
                commands[own.name] = read_command(own, place, spec.security_context, pod, ignored)
        if spec.restart_policy not in ("", *RestartPolicy):
            problem, remedy = "is not a restart policy", f"write one of {', '.join(RestartPolicy)}"
            raise InputError(
                f"{shown(spec.restart_policy)} {problem}", remedy=remedy, place="spec.restartPolicy"
            )
    policy, grace_s = RestartPolicy(spec.restart_policy or "Always"), spec.termination_grace_period_seconds
    return Manifest(pod, commands, policy, grace_s, fingerprint, tuple(ignored), source, document)


def _fingerprint(document: dict[str, Any], pod: Pod) -> str:
    spec = dig(document, "spec")
    kept = _without_cpu(spec)
    for key in ("initContainers", "containers"):
        kept[key] = [_without_cpu(container) for container in spec.get(key) or ()]
    # The QoS class is part of the cgroup's path, so a pod cannot change it in place.
    canonical = json.dumps([dig(document, "metadata"), kept, pod.qos], sort_keys=True, default=repr)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def _without_cpu(holder: dict[str, Any]) -> dict[str, object]:
    kept = dict(dig(holder, "resources"))
    for kind in ("requests", "limits"):
        kept[kind] = {name: amount for name, amount in dig(kept, kind).items() if name != "cpu"}
    return {**holder, "resources": kept}


def _check_pod(spec: dict[str, Any], pod: Pod) -> Iterator[str]:
    """Like the next two, this raises for a refused field and yields the paths of the ignored ones."""
    for key, profile in pod.annotations.items():
        if key.startswith(_PROFILE_ANNOTATIONS) and profile != "unconfined":
            raise _refusal("metadata.annotations", key)
    for key in _HOST_NAMESPACES:
        if spec.get(key) is not None and not convert(spec[key], bool, f"spec.{key}"):
            raise _refusal("spec", key)
    if spec.get("runtimeClassName"):
        raise _refusal("spec", "runtimeClassName")
    yield from _others(spec, "spec", {*_POD_FIELDS, *_HOST_NAMESPACES})
    yield from _check_security(spec, "spec", _POD_SECURITY)


def _check_container(container: dict[str, Any], place: str, *, is_init: bool) -> Iterator[str]:
    if (image := container.get("image", "")) != HOST_IMAGE:
        problem = (
            f"{shown(image)} is not run: there are no images here, and the command would run on the host"
        )
        remedy = f"write `image: {HOST_IMAGE}` if that is what you want"
        raise InputError(problem, remedy=remedy, place=f"{place}.image")
    # Without its mounts a container would read and write the host's own files at those paths.
    for key in ("volumeMounts", "volumeDevices"):
        if container.get(key):
            raise _refusal(place, key)
    is_sidecar = is_init and container.get("restartPolicy") == "Always"
    yield from _others(container, place, _CONTAINER_FIELDS | ({"restartPolicy"} if is_sidecar else set()))
    yield from _check_security(container, place, _CONTAINER_SECURITY)
    yield from _others(dig(container, "resources"), f"{place}.resources", ("requests", "limits"))
    for kind in ("requests", "limits"):
        yield from _others(dig(container, "resources", kind), f"{place}.resources.{kind}", ("cpu", "memory"))


def _check_security(holder: dict[str, Any], place: str, honoured: Collection[str]) -> Iterator[str]:
    """Unknown keys are refused too: a misspelt `runAsUser` must not run as root."""
    for key, value in dig(holder, "securityContext").items():
        only_adds = key == "capabilities" and isinstance(value, dict) and not value.get("drop")
        # In Python 0 equals False, but a user id of 0 is a value.
        if key in honoured or (value in _NO_PROMISE and type(value) is not int):
            continue
        if key not in _HARMLESS_SECURITY and not only_adds:
            raise _refusal(f"{place}.securityContext", key)
        yield f"{place}.securityContext.{key}"


def _others(holder: dict[str, Any], place: str, honoured: Collection[str]) -> list[str]:
    return [
        f"{place}.{key[:80]}" for key in holder if key not in honoured and holder[key] not in (None, {}, [])
    ]


def _refusal(place: str, key: str) -> InputError:
    return InputError(
        "this asks for isolation that a host process does not have",
        remedy="remove the field, or run the pod under a kubelet with `cpuwarden agent`",
        place=f"{place}.{key[:80]}",
    )
