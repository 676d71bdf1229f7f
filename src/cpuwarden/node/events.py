"""Tells the log, the counters and the cluster what has changed since the last snapshot, each thing once."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cpuwarden.core.annotations import KEYS, LoadBalancing, WhenFull, idle_annotations
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.notices import Condition, Mode, Notice, NoticeKind
from cpuwarden.core.pods import Pod
from cpuwarden.core.reallocate import Move
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.topology import Topology
from cpuwarden.formats.state import SavedState
from cpuwarden.logs import fields
from cpuwarden.node.enforce.controller import Pass
from cpuwarden.node.snapshot import ABOUT_CONTAINERS, LATE, Key, Snapshot

log = logging.getLogger(__name__)

# The kubelet's names for the boundaries.
BOUNDARIES = WHOLE_CORES, ONE_NUMA_NODE, ONE_CACHE = "physical_cpu", "numa_node", "uncore_cache"
_MISSED_BOUNDARY = {Reason.SMT_ALIGNMENT: WHOLE_CORES, Reason.TOPOLOGY_AFFINITY: ONE_NUMA_NODE}
_CHOOSING = set(KEYS.values()) - {KEYS[WhenFull], KEYS[LoadBalancing]}


@dataclass
class Counters:
    """Totals since the start, kept whether or not anything scrapes them."""

    grants: int = 0
    refusals: int = 0
    drift_repairs: int = 0
    writes: int = 0
    internal_errors: int = 0
    aligned: Counter[str] = field(default_factory=Counter)
    alignment_failures: Counter[str] = field(default_factory=Counter)

    def count_grant(self, topology: Topology, cpus: CpuSet) -> None:
        self.grants += 1
        self.aligned[WHOLE_CORES] += all(core <= cpus or core.isdisjoint(cpus) for core in topology.cores)
        self.aligned[ONE_NUMA_NODE] += any(cpus <= node for node in topology.numa.values())
        self.aligned[ONE_CACHE] += any(cpus <= cache for cache in topology.l3)

    def count_refusal(self, refusal: Refusal) -> None:
        self.refusals += 1
        if boundary := _MISSED_BOUNDARY.get(refusal.reason):
            self.alignment_failures[boundary] += 1


class Listener(Protocol):
    """Every call returns at once."""

    def record(self, notice: Notice) -> None: ...

    def publish(self, assignments: Assignments, degraded: Mapping[str, str], mode: Mode) -> None: ...

    def mark_ready(self) -> None: ...


class Announcer:
    def __init__(self, counters: Counters, listener: Listener | None, saved: SavedState) -> None:
        self._counters = counters
        self._listener = listener
        self._moves: list[Move] = []
        self._refused: dict[str, Refusal] = {}
        self._last: Snapshot | None = None
        self._logged: Collection[Condition | str] = ()
        self._annotated: Collection[str] = ()
        # What merely survived a restart is no news.
        pods = saved.pods.items()
        self._told: dict[NoticeKind, Collection[Key]] = {
            NoticeKind.GRANTED: {(uid, name) for uid, pod in pods for name in pod.cpus},
            NoticeKind.LATE: {(uid, name) for uid, pod in pods for name in pod.late},
            NoticeKind.CORRECTED: {
                (uid, name)
                for uid, pod in pods
                for name, cpus in pod.kubelet.items()
                if pod.cpus.get(name) != cpus
            },
        }

    def refused(self, pod: Pod, refusal: Refusal) -> None:
        """The numbers in a waiting pod's refusal change with every neighbour; only a new reason is news."""
        earlier = self._refused.get(pod.uid)
        self._refused[pod.uid] = refusal
        if earlier is None or earlier.reason is not refusal.reason:
            self._counters.count_refusal(refusal)
            self._tell(NoticeKind.REFUSED, pod, refusal.container, f"{refusal.reason}: {refusal.message}")

    def forget(self, uid: str) -> None:
        self._refused.pop(uid, None)

    def moved(self, moves: Iterable[Move]) -> None:
        self._moves += [move for move in moves if move.before]

    def count(self, run: Pass) -> None:
        self._counters.writes += run.writes
        self._counters.drift_repairs += len(run.drifted)
        for path in run.drifted:
            log.warning("put back a cpuset that was changed", extra=fields(event="Drift", cgroup=path))

    def announce(self, snapshot: Snapshot) -> None:
        moves, self._moves = self._moves, []
        last, self._last = self._last, snapshot
        self._log_conditions(snapshot)
        if snapshot.mode is not Mode.OBSERVE:
            self._tell_of_containers(snapshot, moves)
            self._tell_of_annotations(snapshot)
        if self._listener and snapshot.has_looked:
            same = last and last.has_looked and last.assignments is snapshot.assignments
            if not (last and same and (last.mode, last.degraded) == (snapshot.mode, snapshot.degraded)):
                degraded = {snapshot.label(key): cause for key, cause in snapshot.degraded.items()}
                self._listener.publish(snapshot.assignments, degraded, snapshot.mode)
            if snapshot.ready:
                self._listener.mark_ready()

    def _log_conditions(self, snapshot: Snapshot) -> None:
        """Each when it appears, and not again while it lasts."""
        conditions = [it for it in snapshot.conditions if it.id not in ABOUT_CONTAINERS]
        for condition in (it for it in conditions if it not in self._logged):
            log.warning("%s", condition.message, extra=fields(condition=condition.id))
        warnings = snapshot.assignments.pools.warnings
        for warning in (it for it in warnings if it not in self._logged):
            log.warning("%s", warning)
        self._logged = {*conditions, *warnings}

    def _tell_of_containers(self, snapshot: Snapshot, moves: Iterable[Move]) -> None:
        pods, assignments = snapshot.desired.pods, snapshot.assignments
        for move in moves:
            key = move.pod.uid, move.container
            if key not in snapshot.corrected or key in self._told[NoticeKind.CORRECTED]:
                after = f"CPUs {move.after}" if move.after else "the shared pool"
                message = f"moved from CPUs {move.before} to {after}: {move.cause}"
                self._tell(NoticeKind.MOVED, move.pod, move.container, message)
        granted = {key: f"granted exclusive CPUs {assignments.held(*key)}" for key in snapshot.pinned}
        for kind, messages in (
            (NoticeKind.GRANTED, granted),
            (NoticeKind.CORRECTED, snapshot.corrected),
            (NoticeKind.LATE, dict.fromkeys(snapshot.pinned_late, LATE)),
            (NoticeKind.DEGRADED, snapshot.degraded),
        ):
            told = self._told.get(kind, ())
            for (uid, name), message in messages.items():
                if (uid, name) not in told:
                    self._tell(kind, pods[uid].pod, name, message)
                    if kind is NoticeKind.GRANTED:
                        self._counters.count_grant(assignments.pools.topology, assignments.held(uid, name))
                        self.forget(uid)
            self._told[kind] = messages.keys()

    def _tell_of_annotations(self, snapshot: Snapshot) -> None:
        pods = (live.pod for live in snapshot.desired.pods.values() if live.pod.annotations)
        # A runtime tells of a pod's containers one by one, and the annotations may name a later one.
        annotated = {it.uid: it for it in pods if snapshot.mode is Mode.GUARD or it.priority is not None}
        for pod in (pod for uid, pod in annotated.items() if uid not in self._annotated):
            if snapshot.mode is Mode.MANAGE:
                for warning in idle_annotations(pod):
                    log.warning("%s", warning, extra=fields(pod=pod.full_name))
            elif keys := sorted({key.partition(".")[0] for key in pod.choices} & _CHOOSING):
                message = f"the kubelet chooses this node's CPUs, so {', '.join(keys)} would need manage mode"
                self._tell(NoticeKind.IGNORED, pod, None, message)
        self._annotated = annotated.keys()

    def _tell(self, kind: NoticeKind, pod: Pod, container: str | None, message: str) -> None:
        notice = Notice(kind, pod, container, message)
        level = logging.WARNING if notice.warning else logging.INFO
        log.log(level, "%s", message, extra=fields(event=kind, pod=pod.full_name, container=container))
        if self._listener:
            self._listener.record(notice)
