"""The NodeCPUReport: all that the core needs to decide for a node somewhere else, and what is wrong there.

Agents and the extender are upgraded at different times. Add fields with defaults, and raise
`VERSION` only for a change that an older reader must not overlook. New fields go inside `report`, which
an older definition of the kind lets through.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from http import HTTPStatus
from itertools import islice
from typing import Annotated, TypeVar

import msgspec
from msgspec.structs import replace

from cpuwarden.cluster.client import Remedies, rule_to_add
from cpuwarden.cluster.objects import ApiObject, timestamp
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import Condition, Mode
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import CpuPolicy, IsolatedCpus, NumaPolicy, NumaScope, PolicyOption, Settings
from cpuwarden.core.topology import Topology

REPORTS = "/apis/cpuwarden.io/v1/nodecpureports"
VERSION = 1
HEARTBEAT_S = 60.0
STALE_AFTER_S = 3 * HEARTBEAT_S
OBSERVERS_PACE = 10
"""Both of those are so many times longer for an observer, on whose report no pod's placement rests."""
READ_REMEDIES: Remedies = {
    HTTPStatus.NOT_FOUND: "that kind is missing; install the chart, or `kubectl apply -k deploy/reports`",
    HTTPStatus.FORBIDDEN: rule_to_add("list", "nodecpureports", "cpuwarden.io"),
}

# An object must stay far below etcd's limit of 1.5 MiB, however much is wrong with the node.
_MAX_DEGRADED = 100
_MAX_CAUSE = 300
_MAX_CONDITIONS_OF_A_KIND = 5
_MAX_EVIDENCE = 8
_MAX_ADVICE = 1000
MAX_FINDINGS_BYTES = 16 * 1024

_Part = TypeVar("_Part")
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class _Machine(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    cores: tuple[CpuSet, ...]
    sockets: tuple[CpuSet, ...]
    numa: tuple[tuple[int, CpuSet], ...]
    usable: CpuSet
    l3: tuple[CpuSet, ...] = ()
    isolated: CpuSet = NO_CPUS
    efficiency: CpuSet = NO_CPUS
    distances: tuple[tuple[int, int, int], ...] = ()
    """From a node, to a node, and how far."""
    socket_ids: tuple[int, ...] = ()
    l3_ids: tuple[int, ...] = ()


class _Settings(msgspec.Struct, frozen=True, rename="camel"):
    policy: CpuPolicy
    """`none` unless the agent manages, so that a reader that knows of no modes lets every pod pass."""
    options: tuple[PolicyOption, ...]
    numa_policy: NumaPolicy
    numa_scope: NumaScope
    prefer_closest_numa_nodes: bool
    reserved: CpuSet
    min_shared: int
    allow_burstable_exclusive: bool
    allow_mixed: bool
    # The defaults are the rules of an agent that does not have these settings.
    isolated_cpus: IsolatedCpus | None = IsolatedCpus.ON_REQUEST
    allow_split_cores: bool = True
    allow_low_latency: bool = False


class _Holder(msgspec.Struct, frozen=True, omit_defaults=True):
    cpus: dict[str, CpuSet]
    """By container."""
    finished: tuple[str, ...] = ()
    kubelet: dict[str, CpuSet] = {}
    """The kubelet's grants, where the agent has corrected them."""


class Finding(msgspec.Struct, frozen=True):
    """As `doctor -o json` gives it. The id and the severity may be a later release's."""

    id: str
    severity: str
    message: str
    evidence: tuple[str, ...]
    remedy: str


class Skipped(msgspec.Struct, frozen=True):
    id: str
    reason: str


class Examination(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `doctor` last found on the node."""

    at: str = ""
    findings: tuple[Finding, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    omitted: int = 0
    """The least grave findings, for which there was no room."""
    failure: str = ""
    """Why `doctor` could not look."""


class Report(msgspec.Struct, frozen=True, rename="camel"):
    version: int
    machine: _Machine
    settings: _Settings
    pods: dict[str, _Holder]
    """By UID. Only those that hold CPUs, so that most shared pods come and go without a write."""
    unrequested: int
    """Whole CPUs of the allocatable amount that no pod requests."""
    degraded: dict[str, str]
    mode: Mode
    conditions: Sequence[Condition]
    doctor: Examination | None
    group: str = ""
    """The one of `nodeGroups` whose settings are in force."""


class _Received(msgspec.Struct):
    """A `Report`, less what most readers pass over, and with what many nodes have in common left unparsed."""

    machine: msgspec.Raw
    settings: msgspec.Raw
    pods: dict[str, _Holder]
    unrequested: int
    degraded: dict[str, str]
    mode: Mode = Mode.MANAGE
    group: str = ""
    conditions: tuple[Condition, ...] = ()


class _Examined(msgspec.Struct):
    doctor: Examination | msgspec.UnsetType | None = msgspec.UNSET


class Header(msgspec.Struct):
    """The part of `report` that every version has."""

    version: int
    mode: str = Mode.MANAGE


class ReportObject(ApiObject):
    """What every version has in common."""

    heartbeat: str
    report: msgspec.Raw

    def sent_at(self) -> float:
        """The API server accepts times that Python does not have."""
        try:
            sent: datetime = msgspec.convert(self.heartbeat, _Time)
            return datetime.fromtimestamp(sent.timestamp(), UTC).timestamp()
        except (msgspec.ValidationError, ValueError, OverflowError) as error:
            problem = f"the report's heartbeat, {_cut(self.heartbeat, 40)}, cannot be read"
            raise InputError(problem, remedy="check the node's clock") from error

    def is_stale(self, now: float) -> bool:
        if (age_s := now - self.sent_at()) <= STALE_AFTER_S:
            return False
        with suppress(InputError):
            if _decode(self.report, Header).mode == Mode.OBSERVE:
                return age_s > OBSERVERS_PACE * STALE_AFTER_S
        return True


@dataclass(frozen=True)
class ReportedNode:
    assignments: Assignments
    """Good for placing CPUs. It has no shared pods or memory.

    On a guarded node it is the kubelet that admits pods, so these are its grants, without corrections.
    """
    unrequested: int
    degraded: Mapping[str, str]
    mode: Mode
    group: str
    usable: CpuSet
    reserved: CpuSet
    conditions: Sequence[Condition]
    corrected: Mapping[str, PodAssignment]
    """By UID, the pods that run on other CPUs than the kubelet granted, with those that they run on."""

    @cached_property
    def most_exclusive(self) -> int:
        """The most that `assignments` can come to hold, if every grant is to run on CPUs of its own.

        A kubelet also hands out CPUs that are not usable, and may have handed out one twice.
        """
        held = CpuSet.union(it.held for it in self.holders(kubelets=False).values())
        uncounted = max(len(held) - len(self.assignments.exclusive), 0)
        return len(self.assignments.pools.grantable & self.usable) - uncounted

    @property
    def replacements(self) -> CpuSet:
        """The CPUs that corrections have taken, which the kubelet may count as free."""
        return CpuSet.union(
            cpus - self.assignments.held(uid, name)
            for uid, pod in self.corrected.items()
            for name, cpus in pod.grants.items()
        )

    def holders(self, *, kubelets: bool) -> Mapping[str, PodAssignment]:
        """As the kubelet has them, or with the agent's corrections."""
        return self.assignments.pods if kubelets else {**self.assignments.pods, **self.corrected}


def describe_node(
    assignments: Assignments,
    degraded: Mapping[str, str],
    mode: Mode = Mode.MANAGE,
    conditions: Iterable[Condition] = (),
    examination: Examination | None = None,
) -> Report:
    pools = assignments.pools
    return Report(
        version=VERSION,
        machine=_describe_machine(pools),
        settings=_describe_settings(pools, mode),
        pods={
            uid: _describe_holder(assignment)
            for uid, assignment in assignments.pods.items()
            if assignment.grants or assignment.finished or assignment.kubelet_grants
        },
        unrequested=max(pools.allocatable.millicpu - assignments.requested.millicpu, 0) // 1000,
        degraded={label: _cut(cause) for label, cause in islice(degraded.items(), _MAX_DEGRADED)},
        mode=mode,
        conditions=_describe_conditions(conditions),
        doctor=examination,
    )


def describe_examination(output: bytes, now: float) -> Examination:
    """From the output of `doctor -o json`, whose findings come gravest first."""
    whole = msgspec.json.decode(output, type=Examination)
    skipped = tuple(Skipped(it.id, _cut(it.reason, 120)) for it in whole.skipped)
    findings, room = [], MAX_FINDINGS_BYTES
    for it in whole.findings:
        message, remedy = _cut(it.message, _MAX_ADVICE), _cut(it.remedy, _MAX_ADVICE)
        short = replace(it, message=message, remedy=remedy, evidence=_first(it.evidence, _MAX_EVIDENCE))
        if (room := room - len(msgspec.json.encode(short))) < 0:
            break
        findings.append(short)
    return Examination(timestamp(now), tuple(findings), skipped, len(whole.findings) - len(findings))


def failed_examination(cause: str, now: float) -> Examination:
    return Examination(timestamp(now), failure=_cut(cause))


def report_object(metadata: Mapping[str, object], report: Report, now: float) -> dict[str, object]:
    return {
        "apiVersion": "cpuwarden.io/v1",
        "kind": "NodeCPUReport",
        "metadata": metadata,
        "heartbeat": timestamp(now),
        "report": msgspec.to_builtins(report, enc_hook=str),
    }


def read_report(body: msgspec.Raw, *, by_pod: bool = True) -> ReportedNode:
    """Without `by_pod` one pod stands in for all, which is much quicker and tells as well what is free."""
    version = _decode(body, Header).version
    if version != VERSION:
        remedy = "run the same release of cpuwarden as the agents"
        raise InputError(f"the report has version {version}, not {VERSION}", remedy=remedy)
    report = _decode(body, _Received)
    holders = report.pods
    if not by_pod:
        holders = {"all": _joined(holders.values())}
    pods = {
        uid: PodAssignment.from_grants(uid, it.cpus | it.kubelet, it.finished) for uid, it in holders.items()
    }
    corrected = {
        uid: PodAssignment.from_grants(uid, it.cpus, it.finished) for uid, it in holders.items() if it.kubelet
    }
    pools, usable, reserved = _pools(bytes(report.machine), bytes(report.settings), report.mode is Mode.GUARD)
    return ReportedNode(
        assignments=Assignments(pools, pods),
        unrequested=report.unrequested,
        degraded=report.degraded,
        mode=report.mode,
        group=report.group,
        usable=usable,
        reserved=reserved,
        conditions=report.conditions,
        corrected=corrected,
    )


def _joined(holders: Collection[_Holder]) -> _Holder:
    held = {"all": CpuSet.union(cpus for it in holders for cpus in it.cpus.values())}
    if not any(it.kubelet for it in holders):
        return _Holder(held)
    granted = CpuSet.union(cpus for it in holders for cpus in (it.cpus | it.kubelet).values())
    return _Holder(held, kubelet={"all": granted})


def read_examination(body: msgspec.Raw) -> Examination | None:
    """None until the agent's first."""
    examination = _decode(body, _Examined).doctor
    if examination is msgspec.UNSET:
        raise InputError("its agent is of a release that publishes no findings", remedy="upgrade it")
    return examination


def _decode(body: bytes | msgspec.Raw, kind: type[_Part]) -> _Part:
    try:
        return msgspec.json.decode(body, type=kind, dec_hook=_decode_cpus)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the report cannot be read: {error}", remedy="check the agent's release") from error


def _decode_cpus(kind: type, value: object) -> CpuSet:
    if not isinstance(value, str):
        raise TypeError("expected a CPU list")
    return CpuSet.union(map(_parse_range, value.split(",")))


# A cluster's grants are made of the same few ranges.
_parse_range = lru_cache(maxsize=4096)(CpuSet.parse)


def _cut(text: str, most: int = _MAX_CAUSE) -> str:
    """A message may name a file whose name is not UTF-8."""
    text = text[: most + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _first(lines: Sequence[str], most: int) -> tuple[str, ...]:
    rest = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return (*map(_cut, lines[:most]), *rest)


def _describe_conditions(conditions: Iterable[Condition]) -> list[Condition]:
    by_id = defaultdict(list)
    for condition in conditions:
        by_id[condition.id].append(condition.message)
    return [
        Condition(kind, message)
        for kind, messages in by_id.items()
        for message in _first(messages, _MAX_CONDITIONS_OF_A_KIND)
    ]


def _describe_holder(assignment: PodAssignment) -> _Holder:
    grants = dict(assignment.grants)
    corrected = {name: cpus for name, cpus in assignment.kubelet_grants.items() if cpus != grants.get(name)}
    return _Holder(grants, tuple(sorted(assignment.finished)), corrected)


def _describe_machine(pools: Pools) -> _Machine:
    topology = pools.topology
    nodes = pools.layout.nodes
    return _Machine(
        cores=topology.cores,
        sockets=topology.sockets,
        numa=tuple(topology.numa.items()),
        usable=pools.usable,
        l3=topology.l3,
        isolated=topology.isolated,
        efficiency=topology.efficiency,
        distances=tuple(
            (origin, target, distance)
            for origin, row in topology.distances.items()
            for target, distance in row.items()
            if origin in nodes and target in nodes
        ),
        socket_ids=topology.socket_ids,
        l3_ids=topology.l3_ids,
    )


def _describe_settings(pools: Pools, mode: Mode) -> _Settings:
    """What the settings came to, so that the reader need not work out a reservation the same way."""
    settings = pools.settings
    if mode is Mode.GUARD:
        # The kubelet reserves among all online CPUs. If it would not start now, ours is the best guess.
        with suppress(InputError):
            pools = derive_pools(pools.topology, settings, like_kubelet=True)
    options = settings.options
    if not pools.shareable.isdisjoint(pools.reserved):
        options -= {PolicyOption.STRICT_RESERVATION}
    return _Settings(
        policy=settings.policy if mode is Mode.MANAGE else CpuPolicy.NONE,
        options=tuple(sorted(options)),
        numa_policy=settings.numa_policy,
        numa_scope=settings.numa_scope,
        prefer_closest_numa_nodes=settings.prefer_closest_numa_nodes,
        reserved=pools.reserved,
        min_shared=pools.min_shared,
        allow_burstable_exclusive=settings.allow_burstable_exclusive,
        allow_mixed=settings.allow_mixed,
        isolated_cpus=settings.isolated_cpus,
        allow_split_cores=settings.allow_split_cores,
        allow_low_latency=settings.allow_low_latency,
    )


# A cluster has few kinds of node, and those of one kind can share this.
@lru_cache(maxsize=256)
def _pools(machine_json: bytes, settings_json: bytes, guarded: bool) -> tuple[Pools, CpuSet, CpuSet]:
    """With the usable and the reserved CPUs as the agent has them."""
    machine, reported = _decode(machine_json, _Machine), _decode(settings_json, _Settings)
    settings = Settings(
        policy=CpuPolicy.STATIC if guarded else reported.policy,
        options=frozenset(reported.options),
        numa_policy=reported.numa_policy,
        numa_scope=reported.numa_scope,
        prefer_closest_numa_nodes=reported.prefer_closest_numa_nodes,
        reserved_cpus=reported.reserved,
        min_shared_cpus=reported.min_shared,
        allow_burstable_exclusive=reported.allow_burstable_exclusive,
        allow_mixed=reported.allow_mixed,
        isolated_cpus=reported.isolated_cpus,
        allow_split_cores=reported.allow_split_cores,
        allow_low_latency=reported.allow_low_latency,
        max_numa_nodes=len(machine.numa),
    )
    pools = derive_pools(_topology(machine), settings, machine.usable, like_kubelet=guarded)
    return pools, machine.usable, reported.reserved


def _topology(machine: _Machine) -> Topology:
    _check_partitions(machine)
    distances: dict[int, dict[int, int]] = {}
    for origin, target, distance in machine.distances:
        distances.setdefault(origin, {})[target] = distance
    return Topology(
        online=CpuSet.union(machine.cores),
        cores=machine.cores,
        sockets=machine.sockets,
        numa=dict(machine.numa),
        l3=machine.l3,
        isolated=machine.isolated,
        efficiency=machine.efficiency,
        distances=distances,
        socket_ids=machine.socket_ids,
        l3_ids=machine.l3_ids,
    )


def _check_partitions(machine: _Machine) -> None:
    """The core relies on these, and one node's nonsense must not stop the scheduling of all others."""
    online = CpuSet.union(machine.cores)
    numa = tuple(cpus for cpus in dict(machine.numa).values() if cpus)
    for groups, ids in (
        (machine.cores, ()),
        (numa, ()),
        (machine.sockets, machine.socket_ids),
        (machine.l3 or machine.cores, machine.l3_ids),
    ):
        whole = all(groups) and CpuSet.union(groups) == online and sum(map(len, groups)) == len(online)
        if not online or not whole or len(ids) not in (0, len(groups)):
            raise InputError("the report's topology does not add up", remedy="restart the node's agent")
