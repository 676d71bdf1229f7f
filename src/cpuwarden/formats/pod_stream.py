"""Manifest files, folders and watch streams as the arrivals and departures that one node would see."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cpuwarden.core.errors import InputError
from cpuwarden.core.plan import Arrival, Change, Departure
from cpuwarden.core.pods import Pod
from cpuwarden.formats.documents import STANDARD_INPUT, list_folder, read_input, source_name
from cpuwarden.formats.fields import shown
from cpuwarden.formats.manifests import derived_uid
from cpuwarden.formats.workloads import Entry, Event, Objects

_MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")


class PodStream(NamedTuple):
    changes: list[Change]
    warnings: list[str]
    finished: set[str]
    """The UIDs of pods that had already finished when they were listed."""


def read_pod_stream(paths: Iterable[str]) -> PodStream:
    objects = Objects()
    for path in paths:
        before = len(objects.entries)
        for file in _files(path):
            objects.read(read_input(file), source_name(file))
        if len(objects.entries) == before:
            objects.warnings.append(f"{source_name(path)} holds no pods")
    sequence = _Sequence(objects)
    for entry in objects.entries:
        sequence.take(entry)
    if len(nodes := {entry.node for entry in objects.entries if entry.node}) > 1:
        sequence.warnings.append(
            f"the pods are on {len(nodes)} nodes, but are planned on one; "
            "pick a node with `kubectl get pods --field-selector spec.nodeName=NODE`"
        )
    warnings = list(dict.fromkeys(objects.warnings + sequence.warnings))
    finished = {entry.pod.uid for entry in objects.entries if entry.finished}
    return PodStream(sequence.changes, warnings, finished)


def _files(path: str) -> Iterable[Path | str]:
    """Like `kubectl apply -f`, this does not look into a folder's folders."""
    if path == STANDARD_INPUT or not os.path.isdir(path):
        return [path]
    return [file for file in list_folder(Path(path)) if file.suffix.lower() in _MANIFEST_SUFFIXES]


class _Sequence:
    """Keeps names and UIDs unique among the pods that exist at one time, as the API server does."""

    def __init__(self, objects: Objects) -> None:
        self.changes: list[Change] = []
        self.warnings: list[str] = []
        self._objects = objects
        self._by_name: dict[str, tuple[Pod, str]] = {}
        self._by_uid: dict[str, Pod] = {}
        self._gone: set[str] = set()
        self._generated: Counter[str] = Counter()

    def take(self, entry: Entry) -> None:
        pod = entry.pod
        if entry.event is Event.DELETED:
            self._depart(pod)
        elif entry.event is Event.MODIFIED:
            self._note_resize(pod)
        elif entry.finished:
            self.warnings.append(f"{entry.origin}: skipped {pod.full_name}, which has finished")
            self._gone.add(pod.uid)
        elif not entry.name_prefix:
            self._arrive(self._with_classes(entry), entry)
        # `kubectl get all` lists a Deployment, its ReplicaSet and their pods, which must count once.
        elif pod.uid not in self._objects.owners:
            for replica in self._replicas(self._with_classes(entry), entry):
                self._arrive(replica, entry)

    def _note_resize(self, pod: Pod) -> None:
        known = self._by_uid.get(pod.uid)
        if known and known.containers != pod.containers:
            self.warnings.append(
                f"{pod.full_name} was resized, but is planned at its first size; "
                "to predict a resize, give the resized pod with --state"
            )

    def _with_classes(self, entry: Entry) -> Pod:
        pod = entry.pod
        if entry.priority_class is not None:
            priority = self._objects.priorities.get(entry.priority_class)
            if priority is None:
                self.warnings.append(
                    f"priority class {shown(entry.priority_class)} is not among the files, so it counts as 0"
                )
            elif priority != pod.priority and not pod.static:
                pod = replace(pod, priority=priority)
        if overhead := self._objects.overheads.get(entry.runtime_class):
            pod = replace(pod, overhead=overhead)
        return pod

    def _replicas(self, pod: Pod, entry: Entry) -> Iterator[Pod]:
        prefix = f"{pod.namespace}/{entry.name_prefix}"
        for _ in range(entry.replicas):
            while f"{prefix}{self._generated[prefix]}" in self._by_name:
                self._generated[prefix] += 1
            name = f"{entry.name_prefix}{self._generated[prefix]}"
            yield replace(pod, name=name, uid=derived_uid(pod.namespace, name))

    def _arrive(self, pod: Pod, entry: Entry) -> None:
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
