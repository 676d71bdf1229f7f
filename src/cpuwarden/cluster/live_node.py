"""A node of the cluster as a plan starts from it: its pools, what its pods hold, and what is guessed."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import TypeVar

from cpuwarden.cluster.objects import NodeStatus, timestamp
from cpuwarden.cluster.queries import NoReportError, Queries, QueryError
from cpuwarden.cluster.report import ReportedNode, read_report
from cpuwarden.config import LoadedSettings, settings_from_fields
from cpuwarden.config.table import go_integer
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.decide import PodReported, decide
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.notices import ConditionId, Mode
from cpuwarden.core.pods import Pod
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import CpuPolicy
from cpuwarden.formats.pods import read_amount
from cpuwarden.machine.load import Machine

_PREDICTED_KUBELET = "v1.34."
_MOST_NAMED = 3
# With any of these, the agent itself may not know who holds what.
_OUT_OF_TOUCH = (ConditionId.CHECKPOINT_UNREADABLE, ConditionId.RUNTIME_UNREACHABLE, ConditionId.POOLS_STALE)

_Answer = TypeVar("_Answer")


@dataclass
class Remarks:
    warnings: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LiveNode:
    assignments: Assignments
    memory_policy: str
    contested: CpuSet
    """What the kubelet may grant and a guarding agent would then replace."""
    remarks: Remarks


def read_live_node(
    queries: Queries, name: str, machine: Machine | None, given: LoadedSettings | None
) -> LiveNode:
    """`machine` serves where no agent reports, and the `given` settings stand in for /configz."""
    remarks = Remarks()
    denials: list[QueryError] = []

    def ask(query: Callable[[], _Answer]) -> _Answer | None:
        """Whoever lacks several rights should learn of all at once."""
        try:
            return query()
        except QueryError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            denials.append(error)
            return None

    status, pods = ask(lambda: queries.node(name)), ask(lambda: queries.pods(name))
    reported = ask(lambda: _report(queries, name, machine, remarks))
    if denials or status is None or pods is None:
        raise WardenError(". Also, ".join(map(str, denials)))
    kubelet = _kubelet(queries, name, reported, given, remarks)
    try:
        pools = _with_allocatable(_pools(reported, machine, kubelet, status), status)
    except InputError as error:
        raise error.located(f"node {name}") from error
    remarks.warnings += pools.warnings if pools.like_kubelet else ()
    version = status.node_info.kubelet_version
    if pools.like_kubelet and pools.grantable and not version.startswith(_PREDICTED_KUBELET):
        remarks.guesses.append(f"the kubelet is {version}, and may choose otherwise than 1.34 does")
    contested = NO_CPUS
    if reported and reported.mode is Mode.GUARD:
        contested = (pools.usable - reported.usable) | reported.replacements
    assignments = _with_pods(pools, pods, reported, remarks)
    return LiveNode(assignments, kubelet.memory_policy if kubelet else "None", contested, remarks)


def _report(queries: Queries, name: str, machine: Machine | None, remarks: Remarks) -> ReportedNode | None:
    try:
        sent = queries.report(name)
        reported, stale = read_report(sent.report), sent.is_stale(time.time())
    except (NoReportError, InputError) as error:
        if machine is None:
            remedy = (
                f"{error.remedy}. To plan without an agent, give the node's `lscpu -e --all` as --machine"
            )
            raise WardenError(error.problem, remedy=remedy) from error
        remarks.warnings += machine.warnings
        if isinstance(error, InputError):
            remarks.guesses.append(f"{error.problem}, so the node is taken to have no agent")
        return None
    if machine:
        remarks.warnings.append("--machine is passed over, since the node's agent describes the machine")
    if stale:
        since = timestamp(sent.sent_at())
        effect = (
            "pins no new pod until it is back" if reported.mode is Mode.MANAGE else "may have missed pods"
        )
        remarks.guesses.append(f"the agent last reported at {since}, and {effect}")
    troubles = (it.message for it in reported.conditions if it.id in _OUT_OF_TOUCH)
    remarks.guesses += [f"the agent's report may be behind: {message}" for message in troubles]
    return reported


def _kubelet(
    queries: Queries, name: str, reported: ReportedNode | None, given: LoadedSettings | None, remarks: Remarks
) -> LoadedSettings | None:
    """The right to read /configz lets its holder run commands in pods, so do without it where possible."""
    report_has_settings = reported is not None and reported.mode is not Mode.OBSERVE
    if given and report_has_settings:
        raise WardenError(f"the agent of node {name} reports its settings", remedy="leave out --config")
    try:
        loaded = given or settings_from_fields(queries.kubelet_settings(name), f"the /configz of node {name}")
    except QueryError as error:
        if not report_has_settings:
            remedy = f"{error.remedy}. Or give the kubelet's settings with --config"
            raise WardenError(error.problem, remedy=remedy) from error
        remarks.warnings.append(f"the settings are those in the agent's report: {error}")
        return None
    remarks.warnings += loaded.warnings
    if reported and reported.mode is (
        Mode.MANAGE if loaded.settings.policy is CpuPolicy.STATIC else Mode.GUARD
    ):
        remarks.guesses.append(f"the agent has yet to follow the kubelet's policy, {loaded.settings.policy}")
    return loaded


def _pools(
    reported: ReportedNode | None, machine: Machine | None, kubelet: LoadedSettings | None, status: NodeStatus
) -> Pools:
    if reported is None:
        assert machine and kubelet
        machine.require_for(kubelet.settings)
        described, online = len(machine.topology.online), read_amount(status.capacity).millicpu // 1000
        if described != online:
            remedy = "give the output of `lscpu -e --all` from this node, or from one of its type"
            raise InputError(f"it has {online} CPUs, and --machine describes {described}", remedy=remedy)
        return derive_pools(machine.topology, kubelet.settings, machine.cgroup_cpus("/"), like_kubelet=True)
    pools = reported.assignments.pools
    if kubelet is None or (reported.mode is Mode.MANAGE and kubelet.settings.policy is CpuPolicy.NONE):
        return pools
    return derive_pools(pools.topology, kubelet.settings, reported.usable, like_kubelet=True)


def _with_allocatable(pools: Pools, status: NodeStatus) -> Pools:
    """In every mode it is the kubelet that admits by amounts, and its Node says what it counts against."""
    max_pods = go_integer(status.allocatable.get("pods", pools.settings.max_pods))
    return pools._replace(
        topology=replace(pools.topology, memory_bytes=read_amount(status.capacity).memory_bytes or None),
        settings=replace(pools.settings, max_pods=max_pods),
        allocatable=read_amount(status.allocatable),
    )


def _with_pods(
    pools: Pools, pods: Sequence[Pod], reported: ReportedNode | None, remarks: Remarks
) -> Assignments:
    listed = {pod.uid: pod for pod in pods}
    holders = reported.holders(kubelets=pools.like_kubelet) if reported and pools.grantable else {}
    # A pod that has ended gives its CPUs back before the next is admitted. But a static pod, whose UID is a
    # bare digest, is listed only if it has a mirror.
    known = {
        uid: PodAssignment(listed.get(uid, holder.pod), holder.containers)
        for uid, holder in holders.items()
        if uid in listed or "-" not in uid
    }
    state, guessed = Assignments(pools, known), []
    for pod in (pod for pod in pods if pod.uid not in known):
        state = decide(state, PodReported(pod)).assignments
        if state.pods[pod.uid].held or (reported is None and state.pods[pod.uid].refusal):
            guessed.append(pod.full_name)
    if guessed:
        more = f" and {len(guessed) - _MOST_NAMED} more" if len(guessed) > _MOST_NAMED else ""
        cause = "the agent has not reported" if reported else "there is no agent to report"
        remarks.guesses.append(
            f"{cause} the CPUs of {', '.join(guessed[:_MOST_NAMED])}{more}, "
            "so they are worked out from the order in which the pods were created"
        )
    return state
