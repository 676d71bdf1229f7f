"""A static pod, with all that is needed to run it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Pod
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.fields import Fields, as_count, shown
from cpuwarden.formats.manifests import pod_from_object
from cpuwarden.runtimes.process.command import Command, read_command
from cpuwarden.runtimes.process.fields import check_fields

_DEFAULT_GRACE_S = 30


class RestartPolicy(StrEnum):
    ALWAYS = "Always"
    ON_FAILURE = "OnFailure"
    NEVER = "Never"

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


def read_manifest(value: object, source: str) -> Manifest:
    try:
        return _read_manifest(Fields.of(value), source)
    except InputError as error:
        raise error.located(source) from error


def _read_manifest(document: Fields, source: str) -> Manifest:
    pod = pod_from_object(document.values, source, static=True)
    ignored = check_fields(document)
    fingerprint = _fingerprint(document, pod)
    if not document.child("metadata").text("uid"):
        pod = replace(pod, uid=fingerprint)
    spec = document.child("spec")
    commands = {
        container.text("name"): read_command(container, spec.child("securityContext"), pod, ignored)
        for container in (*spec.children("initContainers"), *spec.children("containers"))
    }
    grace_s = spec.get("terminationGracePeriodSeconds", as_count)
    return Manifest(
        pod,
        commands,
        _restart_policy(spec),
        _DEFAULT_GRACE_S if grace_s is None else grace_s,
        fingerprint,
        tuple(ignored),
        source,
        document.values,
    )


def _restart_policy(spec: Fields) -> RestartPolicy:
    written = spec.text("restartPolicy") or RestartPolicy.ALWAYS
    try:
        return RestartPolicy(written)
    except ValueError:
        problem = f"{shown(written)} is not a restart policy"
        raise spec.error("restartPolicy", problem, f"write one of {', '.join(RestartPolicy)}") from None


def _fingerprint(document: Fields, pod: Pod) -> str:
    spec = document.child("spec")
    kept = _without_cpu(spec)
    for key in ("initContainers", "containers"):
        kept[key] = [_without_cpu(container) for container in spec.children(key)]
    # The QoS class is part of the cgroup's path, so a pod cannot change it in place.
    canonical = json.dumps([document.child("metadata").values, kept, pod.qos], sort_keys=True, default=repr)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def _without_cpu(holder: Fields) -> dict[str, object]:
    resources = holder.child("resources")
    kept = dict(resources.values)
    for kind in ("requests", "limits"):
        kept[kind] = {name: amount for name, amount in resources.child(kind).values.items() if name != "cpu"}
    return {**holder.values, "resources": kept}
