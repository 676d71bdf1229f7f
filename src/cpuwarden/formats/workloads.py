"""Manifest files, directories and watch streams as the arrivals and departures that one node would see."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from cpuwarden.core.annotations import KEYS
from cpuwarden.core.errors import InputError
from cpuwarden.core.plan import Arrival, Change, Departure
from cpuwarden.core.pods import Amount, Pod, is_sandboxing
from cpuwarden.core.refusal import Reason
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import (
    MANIFEST_SUFFIXES,
    STANDARD_INPUT,
    list_directory,
    read_input,
    source_name,
)
from cpuwarden.formats.pods import (
    SYSTEM_PRIORITY_CLASSES,
    Metadata,
    Part,
    PodObject,
    checked_names,
    checked_pod,
    derived_uid,
    other_resources,
    read_amount,
)
from cpuwarden.formats.values import Count, convert, dig, shown, within

MAX_REPLICAS = 10_000
MAX_PLANNED_CONTAINERS = 100_000

_REPLICATED = ("Deployment", "ReplicaSet", "StatefulSet", "ReplicationController")
_POD_KINDS = ("Pod", *_REPLICATED, "DaemonSet", "Job", "CronJob")
_KINDS_IN_LOWER_CASE = {kind.lower(): kind for kind in (*_POD_KINDS, "List")}
# Other groups reuse these kinds for other layouts, as Volcano does with Job.
_BUILT_IN_GROUPS = ("", "apps", "batch", "extensions")
_SETTINGS_KINDS = frozenset({"KubeletConfiguration", "WardenConfiguration", "KubeletConfig"})
_FINAL_PHASES = ("Succeeded", "Failed")
_HIGHEST_USER_PRIORITY = 1_000_000_000
_OPTIONAL_KEYS = (
    *("annotations", "namespace", "replicas", "parallelism", "completions"),
    *("initContainers", "overhead", "priority", "priorityClassName", "restartPolicy", "runtimeClassName"),
)
_KEYS_IN_LOWER_CASE = {key.lower(): key for key in _OPTIONAL_KEYS}
_GET_PODS = "`kubectl get pod NAME -o yaml`"


class PodStream(NamedTuple):
    changes: list[Change]
    warnings: list[str]
    finished: set[str]
    """The UIDs of pods that had already finished when they were listed."""
    other_resources: dict[str, tuple[str, ...]]
    """By UID, the devices and huge pages that a pod asks for."""


def read_pod_stream(paths: Iterable[str]) -> PodStream:
    objects = _Objects()
    without_pods = []
    for path in paths:
        before = len(objects.entries)
        for file in _files(path):
            objects.read(read_input(file), source_name(file))
        if len(objects.entries) == before:
            without_pods.append(source_name(path))
    if without_pods and not objects.entries:
        raise _no_pods(", ".join(without_pods), objects.skipped)
    sequence = _Sequence(objects)
    for entry in objects.entries:
        sequence.take(entry)
    if len(nodes := {entry.template.spec.node_name for entry in objects.entries} - {""}) > 1:
        sequence.warnings.append(
            f"the pods are on {len(nodes)} nodes, but are planned on one; "
            "pick a node with `kubectl get pods --field-selector spec.nodeName=NODE`"
        )
    warnings = [*objects.warnings, *(f"{name} holds no pods" for name in without_pods), *sequence.warnings]
    finished = {entry.pod.uid for entry in objects.entries if entry.finished}
    return PodStream(sequence.changes, list(dict.fromkeys(warnings)), finished, sequence.other_resources)


def _files(path: str) -> Iterable[Path | str]:
    """Like `kubectl apply -f`, this does not look into a directory's directories."""
    if path == STANDARD_INPUT or not os.path.isdir(path):
        return [path]
    return [file for file in list_directory(Path(path)) if file.suffix.lower() in MANIFEST_SUFFIXES]


def _no_pods(source: str, skipped: Counter[str]) -> InputError:
    del skipped["no kind"]
    remedy = f"give Pods or workloads, as {_GET_PODS} or `helm template` prints them"
    if skipped.keys() & _SETTINGS_KINDS:
        remedy += "; for settings, give them with --config"
    elif skipped:
        remedy = f"give the pods that it makes or stands for, as {_GET_PODS} prints them"
    return InputError(f"holds no pods{_counts(', only ', skipped)}", remedy=remedy, source=source)


def _counts(heading: str, kinds: Counter[str]) -> str:
    counts = [f"{kind[:80]} ({count})" for kind, count in kinds.most_common(20)]
    return heading + ", ".join(counts) if counts else ""


class _Event(StrEnum):
    ADDED = "ADDED"
    MODIFIED = "MODIFIED"
    DELETED = "DELETED"


class _WorkloadSpec(Part, frozen=True):
    template: PodObject = PodObject()
    replicas: Count = 1
    parallelism: Count = 1
    completions: Count | None = None
    job_template: "_Workload | None" = None


class _Workload(Part, frozen=True):
    metadata: Metadata = Metadata()
    spec: _WorkloadSpec = _WorkloadSpec()


class _Class(Part, frozen=True):
    metadata: Metadata = Metadata()
    value: int = 0
    global_default: bool = False
    handler: str = ""


class _Entry(NamedTuple):
    """One Pod or workload, as a document or a watch event describes it."""

    pod: Pod
    origin: str
    event: _Event | None
    template: PodObject = PodObject()
    replicas: int = 1
    name_prefix: str = ""
    """Set when the pods' names are generated."""

    @property
    def finished(self) -> bool:
        """A pod that the kubelet refused is Failed too, but whoever gives it to `plan` wants to know why."""
        status = self.template.status
        return status.phase in _FINAL_PHASES and status.reason not in list(Reason)


class _Objects:
    """What has been read so far. Classes may come after the pods that name them."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.priorities = {"": 0, **SYSTEM_PRIORITY_CLASSES}
        self.overheads: dict[str, Amount] = {}
        self.handlers: dict[str, str] = {}
        self.owners: set[str] = set()
        """The UIDs of workloads whose children were read too."""
        self.skipped: Counter[str] = Counter()
        self.warnings: list[str] = []
        self._containers = 0

    def read(self, text: str, source: str) -> None:
        try:
            documents = load_documents(text, source)
        except InputError as error:
            # Such as what `kubectl describe` prints, which is not YAML although it looks so.
            if error.place and not re.search(r"apiVersion|^\W{0,9}kind\W?:", text, re.MULTILINE):
                error.remedy = f"give manifests, as {_GET_PODS} prints them"
            raise
        skipped: Counter[str] = Counter()
        for number, document in enumerate(documents, start=1):
            origin = f"{source}, document {number}" if len(documents) > 1 else source
            with within("", origin):
                for event, kind, item, path in _items(document):
                    with within(path):
                        if not self._take(event, kind, item, origin, path):
                            skipped[kind or "no kind"] += 1
        self.skipped += skipped
        if skipped:
            self.warnings.append(
                _counts(f"{source}: skipped documents that are not pods or workloads: ", skipped)
            )
        if skipped.keys() & _SETTINGS_KINDS:
            self.warnings.append(f"{source}: its settings are not applied; give them with --config")

    def _take(self, event: _Event | None, kind: str, item: dict[str, Any], origin: str, path: str) -> bool:
        # Skipping a pod over a typo in its kind would answer another question than the one asked.
        if not kind and ("spec" in item or "metadata" in item):
            raise InputError("the kind is missing", remedy="add it, such as `kind: Pod`", place="kind")
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", kind[:80]))).lower()
        if (meant := _KINDS_IN_LOWER_CASE.get(letters, kind)) != kind:
            raise InputError(f"{shown(kind)} is not known", remedy=f"write {meant}", place="kind")
        built_in = str(item.get("apiVersion")).rpartition("/")[0] in _BUILT_IN_GROUPS
        if kind == "PriorityClass":
            self._take_priority_class(convert(item, _Class))
        elif kind == "RuntimeClass":
            overhead = read_amount(dig(item, "overhead", "podFixed"), "overhead.podFixed.")
            found = convert(item, _Class)
            self.overheads[found.metadata.name], self.handlers[found.metadata.name] = overhead, found.handler
        elif kind == "Pod" and event in (_Event.MODIFIED, _Event.DELETED):
            sent = convert(item, PodObject)
            names = checked_names(sent.metadata, as_kubelet=True)
            if event is _Event.DELETED or sent.status.phase in _FINAL_PHASES:
                leaving = Pod(names.uid, names.namespace, names.name, containers=())
                self.entries.append(_Entry(leaving, origin, _Event.DELETED))
            elif sent.spec.containers:
                self.entries.append(_Entry(checked_pod(names, sent), origin, event))
        elif kind in _POD_KINDS and built_in and (kind == "Pod" or event is None):
            self._take_pods(event, kind, item, origin, path)
        else:
            return False
        return True

    def _take_priority_class(self, found: _Class) -> None:
        if found.metadata.name in SYSTEM_PRIORITY_CLASSES:
            return
        if not -(2**31) <= found.value <= _HIGHEST_USER_PRIORITY:
            remedy = f"stay at or under {_HIGHEST_USER_PRIORITY}, or use system-node-critical"
            raise InputError("this is out of range for a priority class", remedy=remedy, place="value")
        self.priorities[found.metadata.name] = found.value
        if found.global_default:
            self.priorities[""] = found.value

    def _take_pods(
        self, event: _Event | None, kind: str, item: dict[str, Any], origin: str, path: str
    ) -> None:
        metadata, template, replicas, keys = _template(kind, item)
        names = checked_names(metadata, as_kubelet=True)
        with within(".".join(keys)):
            pod = checked_pod(names, template)
        self._containers += len(pod.containers) * max(replicas, 1)
        if self._containers > MAX_PLANNED_CONTAINERS:
            problem = f"the pods have more than {MAX_PLANNED_CONTAINERS:,} containers in all"
            raise InputError(problem, remedy="give the pods of one node")
        self.owners.update(owner.uid for owner in metadata.owner_references)
        self.warnings += [f"{origin}: {path and path + '.'}{typo}" for typo in _typos(item, keys, pod)]
        name_prefix = ("" if kind == "Pod" else f"{pod.name}-") if metadata.name else metadata.generate_name
        self.entries.append(_Entry(pod, origin, event, template, replicas, name_prefix))


def _items(
    document: object, path: str = "", listed_kind: str = "", event: _Event | None = None
) -> Iterator[tuple[_Event | None, str, dict[str, Any], str]]:
    """The objects in a document, out of any lists and watch events around them, with their paths."""
    if isinstance(document, list):
        for index, value in enumerate(document):
            if value is not None:
                yield from _items(value, f"{path}[{index}]", listed_kind, event)
        return
    if not isinstance(document, dict):
        problem = f"expected a Kubernetes object, found {shown(document)}"
        raise InputError(problem, remedy=f"give manifests, as {_GET_PODS} prints them", place=path)
    inside = path and f"{path}."
    kind = convert(document.get("kind") or listed_kind, str, f"{inside}kind")
    if not kind and "type" in document and "object" in document:
        if (name := document["type"]) in list(_Event):
            yield from _items(document["object"], f"{inside}object", "Pod", _Event(name))
        elif name == "ERROR":
            problem = f"the watch failed here: {shown(dig(document, 'object').get('message'))}"
            raise InputError(
                problem, remedy="cut the stream before this event, or record it again", place=path
            )
        elif name != "BOOKMARK":
            remedy = f"write one of {', '.join(_Event)}"
            raise InputError(f"{shown(name)} is not a watch event", remedy=remedy, place=f"{inside}type")
    elif kind.endswith("List") and isinstance(document.get("items"), list):
        yield from _items(document["items"], f"{inside}items", kind.removesuffix("List"), event)
    else:
        yield event, kind, document, path


def _template(kind: str, item: dict[str, Any]) -> tuple[Metadata, PodObject, int, list[str]]:
    """The owner's metadata, the pod template, how many such pods run at one time, and the template's path."""
    if kind == "Pod":
        sent = convert(item, PodObject)
        return sent.metadata, sent, 1, []
    workload = convert(item, _Workload)
    spec, keys = workload.spec, ["spec"]
    if kind == "CronJob":
        spec, keys = (spec.job_template or _Workload()).spec, ["spec", "jobTemplate", "spec"]
    key = "replicas" if kind in _REPLICATED else "parallelism"
    replicas = 1 if kind == "DaemonSet" else getattr(spec, key)
    if spec.completions is not None:
        replicas = min(replicas, spec.completions)
    if replicas > MAX_REPLICAS:
        problem = f"{replicas:,} is more than {MAX_REPLICAS:,} pods"
        raise InputError(problem, remedy="give one node's share", place=".".join([*keys, key]))
    return workload.metadata, spec.template, replicas, [*keys, "template"]


def _typos(item: dict[str, Any], keys: list[str], pod: Pod) -> Iterator[str]:
    """Keys that have no effect, but were meant to. Like any unknown field, they are ignored."""
    template, inside = dig(item, *keys), "".join(f"{key}." for key in keys)
    holders = {name: dig(item, name) for name in ("metadata", "spec")}
    holders |= {inside + name: dig(template, name) for name in ("metadata", "spec")}
    for key in ("initContainers", "containers"):
        for index, container in enumerate(dig(template, "spec").get(key) or ()):
            place = f"{inside}spec.{key}[{index}]"
            holders[place] = container
            stray = [key for key in container if key in ("resource", "Resources", "requests", "limits")]
            others = dig(container, "resources").keys() - {"requests", "limits", "claims"}
            if stray := stray + [f"resources.{key[:80]}" for key in sorted(others)]:
                remedy = "amounts go under resources.requests and resources.limits"
                yield f"{place}.{stray[0]} has no effect; {remedy}"
    for place, holder in holders.items():
        for key in holder:
            if (meant := _KEYS_IN_LOWER_CASE.get(key.lower(), key)) != key:
                yield f"{place}.{key} has no effect; write {meant}"
    # Our annotations among labels, or on a workload instead of its pods.
    for path in ([*keys, "metadata", "labels"], ["metadata", "annotations"]):
        for key in dig(item, *path):
            if key.partition(".")[0] in KEYS.values() and key not in pod.annotations:
                yield f"{'.'.join(path)}.{key[:80]} has no effect; move it to {inside}metadata.annotations"


class _Sequence:
    """Keeps names and UIDs unique among the pods that exist at one time, as the API server does."""

    def __init__(self, objects: _Objects) -> None:
        self.changes: list[Change] = []
        self.warnings: list[str] = []
        self.other_resources: dict[str, tuple[str, ...]] = {}
        self._objects = objects
        self._by_name: dict[str, tuple[Pod, str]] = {}
        self._by_uid: dict[str, Pod] = {}
        self._gone: set[str] = set()
        self._generated: Counter[str] = Counter()

    def take(self, entry: _Entry) -> None:
        pod = entry.pod
        if entry.event is _Event.DELETED:
            self._depart(pod)
        elif entry.event is _Event.MODIFIED:
            self._note_resize(pod)
        elif entry.finished:
            self.warnings.append(f"{entry.origin}: skipped {pod.full_name}, which has finished")
            self._gone.add(pod.uid)
        elif not entry.name_prefix:
            self._arrive(self._with_classes(entry), entry)
        # `kubectl get all` lists a Deployment, its ReplicaSet and their pods, which must count once.
        elif pod.uid not in self._objects.owners:
            if not entry.replicas:
                self.warnings.append(f"{entry.origin}: {pod.full_name} is scaled to 0, so it makes no pod")
            for replica in self._replicas(self._with_classes(entry), entry):
                self._arrive(replica, entry)

    def _note_resize(self, pod: Pod) -> None:
        known = self._by_uid.get(pod.uid)
        if known and known.containers != pod.containers:
            self.warnings.append(
                f"{pod.full_name} was resized, but is planned at its first size; "
                "to predict a resize, give the resized pod with --state"
            )

    def _with_classes(self, entry: _Entry) -> Pod:
        pod, spec = entry.pod, entry.template.spec
        if spec.priority is None:
            priority = self._objects.priorities.get(spec.priority_class_name)
            if priority is None:
                self.warnings.append(
                    f"priority class {shown(spec.priority_class_name)} is not among the files, "
                    "so it counts as 0"
                )
            elif priority != pod.priority and not pod.static:
                pod = replace(pod, priority=priority)
        if not spec.overhead and (overhead := self._objects.overheads.get(spec.runtime_class_name)):
            pod = replace(pod, overhead=overhead)
        if is_sandboxing(self._objects.handlers.get(spec.runtime_class_name, "")):
            pod = replace(pod, sandboxed=True)
        return pod

    def _replicas(self, pod: Pod, entry: _Entry) -> Iterator[Pod]:
        prefix = f"{pod.namespace}/{entry.name_prefix}"
        for _ in range(entry.replicas):
            while f"{prefix}{self._generated[prefix]}" in self._by_name:
                self._generated[prefix] += 1
            name = f"{entry.name_prefix}{self._generated[prefix]}"
            yield replace(pod, name=name, uid=derived_uid(pod.namespace, name))

    def _arrive(self, pod: Pod, entry: _Entry) -> None:
        if pod.full_name in self._by_name:
            namesake, origin = self._by_name[pod.full_name]
            if entry.event is None:
                problem = f"pod {pod.full_name} is already in {origin}"
                same_object = namesake.uid == pod.uid != derived_uid(pod.namespace, pod.name)
                remedy = "give it once, or watch with --output-watch-events" if same_object else "rename one"
                raise InputError(problem, remedy=remedy, source=entry.origin, place="metadata.name")
            if namesake.uid == pod.uid:
                # A watch that starts again announces every pod again.
                return
            self._depart(namesake)
        if twin := self._by_uid.get(pod.uid):
            problem = f"pods {twin.full_name} and {pod.full_name} have the same UID"
            raise InputError(problem, remedy="remove it from one", source=entry.origin, place="metadata.uid")
        self._by_name[pod.full_name] = pod, entry.origin
        self._by_uid[pod.uid] = pod
        self._gone.discard(pod.uid)
        self.other_resources[pod.uid] = other_resources(entry.template.spec)
        self.changes.append(Arrival(pod))

    def _depart(self, pod: Pod) -> None:
        # An event that gives no UID means whichever pod has that name.
        if pod.full_name in self._by_name and pod.uid == derived_uid(pod.namespace, pod.name):
            pod = self._by_name[pod.full_name][0]
        if pod.uid in self._gone:
            return
        if known := self._by_uid.pop(pod.uid, None):
            del self._by_name[known.full_name]
        self._gone.add(pod.uid)
        self.changes.append(Departure(pod.uid, pod.full_name))
