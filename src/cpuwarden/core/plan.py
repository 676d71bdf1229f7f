"""What a node would do with pods that come and go."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cpuwarden.core import capacity
from cpuwarden.core.annotations import idle_annotations
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import Decision, Event, NodeReported, PodOffered, PodRemoved, PodReported, decide
from cpuwarden.core.pods import Pod, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.request import why_shared


class Arrival(NamedTuple):
    pod: Pod


class Departure(NamedTuple):
    uid: str
    name: str


Change = Arrival | Departure


class Step(NamedTuple):
    name: str
    shared: CpuSet
    """The shared pool once the step has settled."""
    pod: Pod | None = None
    """None for a departure."""
    refusal: Refusal | None = None
    granted: Mapping[str, CpuSet] = {}
    unpinned: Mapping[str, str] = {}
    """For each container of an admitted pod that lacks CPUs of its own: why, and what would change that."""
    preempted: tuple[str, ...] = ()


class Plan(NamedTuple):
    assignments: Assignments
    steps: Sequence[Step]
    warnings: Sequence[str]

    @property
    def refused(self) -> int:
        return sum(step.refusal is not None for step in self.steps)

    @property
    def grants(self) -> dict[str, Mapping[str, CpuSet]]:
        pods = self.assignments.pods.values()
        return {pod_label(assignment.pod): assignment.grants for assignment in pods if assignment.grants}


def make_plan(
    pools: Pools,
    changes: Sequence[Change],
    saved: Mapping[str, Mapping[str, CpuSet]],
    beside_kubelet: Assignments | None = None,
) -> Plan:
    """`saved` is what pods already hold, by UID and container. A refused pod is not tried again.

    `beside_kubelet` is a node to start from, whose kubelet admits the pods.
    """
    arriving = {change.pod.uid: change.pod for change in reversed(changes) if isinstance(change, Arrival)}
    state, steps = beside_kubelet or Assignments(pools), []
    warnings: list[str] = []

    def apply(event: Event) -> Decision:
        nonlocal state
        decision = decide(state, event)
        state = decision.assignments
        warnings.extend(
            f"{pod_label(move.pod)}: container {move.container} moves "
            f"from {move.before or 'the shared pool'} to {move.after or 'the shared pool'}: {move.cause}"
            for move in decision.moves
        )
        return decision

    apply(NodeReported(pools, [_running(pools, uid, held, arriving.get(uid)) for uid, held in saved.items()]))
    for found in state.pods.values():
        warnings += [f"{pod_label(found.pod)}: {cause.message}" for cause in found.shortfalls.values()]
    for change in changes:
        if isinstance(change, Departure):
            apply(PodRemoved(change.uid))
            steps.append(Step(change.name, state.shared))
            continue
        pod, present = change.pod, change.pod.uid in state.pods
        # `run` preempts for a critical pod's CPUs. An agent evicts nobody, and lets it run shared.
        by_agent = (
            beside_kubelet and pools.rules.plans_pods and pod.critical and not capacity.deficit(state, pod)
        )
        decision = Decision(state) if present else apply(PodReported(pod) if by_agent else PodOffered(pod))
        if refusal := decision.refusal:
            warnings += [f"{pod.full_name}: {refusal.warning}"] if refusal.warning else []
            steps.append(Step(pod.full_name, state.shared, pod, refusal))
            continue
        admitted = state.pods[pod.uid]
        if not present and pools.rules.plans_pods and (inits := _names(pod, Role.INIT)):
            apply(PodReported(pod, inits, _names(pod, *Role)))
        preempted = tuple(map(pod_label, decision.preempted))
        steps.append(
            Step(
                pod.full_name, state.shared, pod, None, admitted.grants, _unpinned(pools, admitted), preempted
            )
        )
    idle = _idle_annotations(step.pod for step in steps if step.pod and pools.rules.heeds_pods)
    return Plan(state, steps, idle + warnings)


def pod_label(pod: Pod) -> str:
    """A pod that is known only from saved state has no name but its UID."""
    return pod.full_name if pod.namespace else pod.uid


def _idle_annotations(pods: Iterable[Pod]) -> list[str]:
    """Replicas share their mistakes, so each is told once."""
    names: dict[str, list[str]] = {}
    for pod in pods:
        for warning in idle_annotations(pod):
            names.setdefault(warning, []).append(pod.full_name)
    return [
        f"{first} and {len(others)} more: {warning}" if others else f"{first}: {warning}"
        for warning, (first, *others) in names.items()
    ]


def _names(pod: Pod, *roles: Role) -> frozenset[str]:
    return frozenset(container.name for container in pod.containers if container.role in roles)


def _running(pools: Pools, uid: str, held: Mapping[str, CpuSet], pod: Pod | None) -> PodReported:
    if pod is None:
        return PodReported(PodAssignment.from_grants(uid, held).pod, started=frozenset(held), claims=held)
    # The pod is running, so its init containers have finished. Only the kubelet lets them keep CPUs.
    finished = _names(pod, Role.INIT).difference(() if pools.rules.plans_pods else held)
    return PodReported(pod, finished, _names(pod, *Role), held)


def _unpinned(pools: Pools, assignment: PodAssignment) -> dict[str, str]:
    reasons = {name: shortfall.message for name, shortfall in assignment.shortfalls.items()}
    for container in assignment.pod.containers:
        if container.name not in assignment.grants and container.name not in reasons:
            reasons[container.name] = why_shared(pools, assignment.pod, container) or "it has finished"
    return reasons
