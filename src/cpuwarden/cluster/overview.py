"""A node's report in a few figures."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import msgspec

from cpuwarden.cluster.objects import timestamp
from cpuwarden.cluster.report import ReportObject, read_report
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.errors import InputError
from cpuwarden.core.fit import free_exclusive, largest_request
from cpuwarden.core.notices import Condition
from cpuwarden.core.settings import NumaPolicy, PolicyOption


class NodeState(StrEnum):
    OK = "ok"
    DEGRADED = "degraded"
    STALE = "stale"
    UNREADABLE = "unreadable"
    UNREPORTED = "unreported"


class Degraded(msgspec.Struct, frozen=True):
    pod: str
    container: str
    message: str


class NodeOverview(msgspec.Struct, frozen=True):
    """The field names are the JSON keys."""

    node: str
    state: NodeState
    heartbeat: str
    mode: str = ""
    group: str = ""
    numa_policy: str = ""
    free: int = 0
    free_by_numa: Mapping[int, int] = {}
    largest: int = 0
    """The CPUs of the largest Guaranteed pod of one container that fits."""
    degraded: Sequence[Degraded] = ()
    conditions: Sequence[Condition] = ()
    message: str = ""


def summarize(sent: ReportObject, now: float) -> NodeOverview:
    name, heartbeat = sent.metadata.name, ""
    try:
        heartbeat = timestamp(sent.sent_at())
        reported = read_report(sent.report, by_pod=False)
    except InputError as error:
        return NodeOverview(name, NodeState.UNREADABLE, heartbeat, message=str(error))
    state, message = NodeState.DEGRADED if reported.degraded else NodeState.OK, ""
    if sent.is_stale(now):
        state = NodeState.STALE
        message = f"no report since {heartbeat}; start the agent, or delete nodecpureport/{name}"
    assignments = reported.assignments
    ordinary = assignments.free - assignments.pools.isolated
    room = max(reported.most_exclusive - len(assignments.exclusive), 0)
    return NodeOverview(
        node=name,
        state=state,
        heartbeat=heartbeat,
        mode=reported.mode,
        group=reported.group,
        numa_policy=assignments.pools.settings.numa_policy,
        free=min(free_exclusive(assignments), room),
        free_by_numa={
            node: len(cpus & ordinary) for node, cpus in assignments.pools.topology.numa.items() if cpus
        },
        largest=largest_request(assignments, at_most=min(reported.unrequested, room, _ceiling(assignments))),
        degraded=[Degraded(*label.rpartition("/")[::2], why) for label, why in reported.degraded.items()],
        conditions=reported.conditions,
        message=message,
    )


def _ceiling(assignments: Assignments) -> int:
    """No more than this can be granted at once. Starting here spares the costly refusals of larger pods."""
    pools, free = assignments.pools, assignments.free.mask
    if PolicyOption.FULL_PCPUS_ONLY in pools.settings.options and not pools.like_kubelet:
        free = pools.layout.whole_cores(free)
    if pools.settings.numa_policy is NumaPolicy.SINGLE_NUMA_NODE:
        return max((free & node).bit_count() for node in pools.layout.nodes.values())
    return free.bit_count()
