"""The one decision: from a node's assignments and an event to new assignments, a verdict and moves.

`plan`, `run`, `agent` and `scheduler` change assignments through `decide` alone, so they cannot disagree.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cpuwarden.core import capacity
from cpuwarden.core.allocator import shortages
from cpuwarden.core.assignments import (
    FINISHED,
    SHARED,
    TRANSITIONS,
    Assignments,
    ContainerAssignment,
    PodAssignment,
)
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.guard import GuardedPod, follow_kubelet
from cpuwarden.core.pods import Pod, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.reallocate import Draft, Move, reallocate
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.request import CpuRequest, cpu_requests


@dataclass(frozen=True, slots=True)
class PodOffered:
    """A pod for the node's own admission, by capacity too. For a pod that is present, a resize."""

    pod: Pod
    claims: Mapping[str, CpuSet] = field(default_factory=dict)
    """CPUs saved before a reboot, used if they all still hold."""


@dataclass(frozen=True, slots=True)
class PodReported:
    """A pod that someone else admitted is new, or its description or progress has changed.

    Its containers that have not started are admitted or refused whole.
    """

    pod: Pod
    finished: frozenset[str] = frozenset()
    """All its init containers that are done."""
    started: frozenset[str] = frozenset()
    """All its containers that run or have run. These are never refused, only degraded."""
    claims: Mapping[str, CpuSet] = field(default_factory=dict)
    """What the kernel or the saved state shows. Like `lost`, it counts only for a container with no CPUs."""
    lost: Mapping[str, CpuSet] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PodRemoved:
    uid: str


@dataclass(frozen=True, slots=True)
class NodeReported:
    """New pools, or many pods at once. Every claim is honoured before anything new is granted."""

    pools: Pools
    pods: Sequence[PodReported] = ()
    """Those that are not listed stay. The verdict on each is in its records."""


@dataclass(frozen=True, slots=True)
class KubeletReported:
    """On a guarded node, what `NodeReported` is on a managed one.

    Whenever the pools or a grant have changed, it lists every pod that has or had a grant.
    """

    pools: Pools
    pods: Sequence[GuardedPod]
    gone: Sequence[str] = ()


Event = PodOffered | PodReported | PodRemoved | NodeReported | KubeletReported


@dataclass(frozen=True, slots=True)
class Decision:
    assignments: Assignments
    """The very same object if the event changed nothing."""
    refusal: Refusal | None = None
    moves: tuple[Move, ...] = ()
    """Changes of CPUs, except for a first grant to a container that has not started."""
    preempted: tuple[Pod, ...] = ()
    """In the order of eviction. They are already gone from the assignments."""


def decide(state: Assignments, event: Event) -> Decision:
    match event:
        case PodOffered(pod) if pod.uid in state.pods:
            return _resize(state, pod)
        case PodOffered(pod, claims):
            return _admit(state, pod, claims)
        case PodReported():
            return _report(state, event)
        case PodRemoved(uid):
            return _settle(state.changed(drop=[uid]), freed=bool(uid in state.pods and state.pods[uid].held))
        case NodeReported(pools, reports):
            pools = state.pools if pools == state.pools else pools
            drafts = {report.pod.uid: _draft(state, pools, report) for report in reports}
            return _settle(state, list(drafts.values()), pools=pools)
        case KubeletReported(pools, guarded, gone):
            rest = state.changed(drop=gone)
            results, moves = follow_kubelet(rest, pools, guarded)
            rest = rest if pools is state.pools else Assignments(pools, rest.pods)
            return Decision(
                rest.changed(_checked(rest.pods.get(it.pod.uid), it) for it in results), None, moves
            )


def _settle(
    state: Assignments, drafts: Sequence[Draft] = (), *, pools: Pools | None = None, freed: bool = False
) -> Decision:
    pools = pools or state.pools
    if not drafts and not (freed and state.degraded) and pools is state.pools:
        return Decision(state)
    results, moves = reallocate(state, pools, drafts, freed=freed)
    results = [_checked(state.pods.get(result.pod.uid), result) for result in results]
    if pools is state.pools:
        return Decision(state.changed(results), moves=moves)
    pods = {**state.pods, **{result.pod.uid: result for result in results}}
    return Decision(Assignments(pools, pods), moves=moves)


def _checked(old: PodAssignment | None, new: PodAssignment) -> PodAssignment:
    """The old object if nothing differs, so that readers can tell a change by identity."""
    if old is None or old == new:
        return old or new
    for name, record in new.containers.items():
        before = old.containers.get(name, record).state
        if record.state is not before and record.state not in TRANSITIONS[before]:
            raise RuntimeError(f"{new.pod.full_name}: {name} cannot go from {before} to {record.state}")
    return new


def _requests(state: Assignments, pools: Pools, pod: Pod) -> Mapping[str, CpuRequest]:
    known = state.pods.get(pod.uid)
    if known and pools is state.pools and known.pod == pod:
        return {name: record.request for name, record in known.containers.items()}
    return cpu_requests(pools, pod)


def _draft(state: Assignments, pools: Pools, report: PodReported) -> Draft:
    pod, known = report.pod, state.pods.get(report.pod.uid)
    requests = _requests(state, pools, pod)
    grants, lost = (known.grants, known.lost) if known else ({}, {})
    finished = frozenset(
        it.name for it in pod.containers if it.role is Role.INIT and it.name in report.finished
    )
    return Draft(
        pod,
        requests,
        finished,
        cpus={**report.claims, **grants},
        lost={**{name: cpus for name, cpus in report.lost.items() if name not in grants}, **lost},
        applicants=frozenset(requests.keys() - report.started - finished - grants.keys()),
        begun=bool(report.started or finished),
    )


def _report(state: Assignments, report: PodReported) -> Decision:
    uid, known = report.pod.uid, state.pods.get(report.pod.uid)
    if known and known.last_judged == [report, state.exclusive, state.pools]:
        return Decision(state, known.refusal)
    draft = _draft(state, state.pools, report)
    if not (known and known.held) and not any(it.count or it.fault for it in draft.requests.values()):
        # Most pods are shared, and have nothing to do with the allocator.
        records = {
            name: ContainerAssignment(request, FINISHED if name in draft.finished else SHARED)
            for name, request in draft.requests.items()
        }
        return Decision(state.changed([_checked(known, PodAssignment(report.pod, records))]))
    decision = _settle(state, [draft])
    after = decision.assignments
    after.pods[uid].last_judged[:] = [report, after.exclusive, after.pools]
    return Decision(after, after.pods[uid].refusal, decision.moves)


def _resize(state: Assignments, pod: Pod) -> Decision:
    known = state.pods[pod.uid]
    decision = _report(state, PodReported(pod, known.finished, frozenset(it.name for it in pod.containers)))
    if pod.requests.at_least(known.pod.requests) != known.pod.requests:
        rest = state.changed(drop=[pod.uid])
        if missing := capacity.deficit(rest, pod):
            return Decision(state, capacity.over_capacity(rest, pod, missing))
    for name, record in decision.assignments.pods[pod.uid].containers.items():
        before = known.containers.get(name)
        grows = record.request.count > (before.request.count if before else 0)
        if grows and record.shortfall and (record.cpus or not record.request.may_run_shared):
            return Decision(state, record.shortfall)
    return decision


def _admit(state: Assignments, pod: Pod, claims: Mapping[str, CpuSet]) -> Decision:
    """CPUs first, then capacity, as the kubelet has it. A critical pod preempts for either."""
    draft = _draft(state, state.pools, PodReported(pod))
    placed = _trial(state, draft._replace(guard_pool=state.pools.rules.guards_pool))
    if claims:
        restored = _trial(state, draft._replace(cpus=claims))
        wanted = {name: cpus for name, cpus in claims.items() if name in draft.requests}
        if not restored.refusal and not restored.shortfalls and wanted.items() <= restored.grants.items():
            placed = restored
    if placed.refusal:
        return Decision(state, _in_the_kubelets_words(state, draft, placed.refusal))
    victims = _victims_for_cpus(state, draft) if placed.shortfalls and pod.critical else []
    rest = _evict(state, victims)
    if victims:
        placed = _trial(rest, draft)

    if missing := capacity.deficit(rest, pod):
        refusal = capacity.over_capacity(rest, pod, missing)
        if not capacity.is_critical(rest, pod):
            return Decision(state, refusal)
        more = capacity.choose_victims(capacity.preemptible(rest, pod), missing)
        if more is None:
            problem = f"{refusal.problem}, and preempting all lower-priority pods would not be enough"
            return Decision(state, replace(refusal, reason=Reason.UNEXPECTED, problem=problem))
        rest, victims = _evict(rest, more), victims + more

    after = rest.changed([placed])
    if not after.shared:
        refusal = shortages.pool_too_small(state.pools, len(placed.held), None, left=0)
        warning = "the kubelet would admit this pod and leave the shared pool empty"
        return Decision(state, replace(refusal, warning=warning))
    decision = _settle(after, freed=bool(victims))
    return Decision(decision.assignments, None, decision.moves, tuple(victims))


def _trial(state: Assignments, draft: Draft) -> PodAssignment:
    """What a new pod would get."""
    return reallocate(state, state.pools, [draft])[0][0]


def _in_the_kubelets_words(state: Assignments, draft: Draft, refusal: Refusal) -> Refusal:
    """The kubelet does not guard the shared pool. If it would refuse all the same, its reason leads."""
    surely_shared = max(
        len(state.shared - state.free), len(state.shared) - draft.pod.requests.millicpu // 1000
    )
    if surely_shared >= state.pools.min_shared:
        return refusal
    missing = capacity.deficit(state, draft.pod)
    unguarded = _trial(state, draft._replace(guard_pool=False)).refusal
    # A pod within the node's capacity also reaches the agent, which must give the same reason.
    if unguarded and (missing or unguarded.reason is refusal.reason):
        return unguarded
    if not missing:
        return refusal
    lacking = capacity.over_capacity(state, draft.pod, missing)
    return replace(
        refusal if refusal.permanent else lacking,
        reason=lacking.reason,
        problem=f"{lacking.problem}, and {refusal.problem}",
    )


def _victims_for_cpus(state: Assignments, draft: Draft) -> list[Pod]:
    """Pods whose CPUs would end the shortfall, none of them needlessly; none at all if nothing would."""
    holders = [pod for pod in capacity.preemptible(state, draft.pod) if state.pods[pod.uid].held]

    def suffices(freed: CpuSet) -> bool:
        # Only the CPUs that are taken matter here, so one pod stands in for all that stay.
        rest = PodAssignment.from_grants("", {"": state.exclusive - freed})
        return not _trial(Assignments(state.pools, {"": rest}), draft).shortfalls

    freed = CpuSet.union(state.pods[pod.uid].held for pod in holders)
    if not suffices(freed):
        return []
    # Spare the most important first, then the largest, then the oldest.
    holders.sort(key=lambda pod: (-(pod.priority or 0), -len(state.pods[pod.uid].held)))

    def victims_among(pods: Sequence[Pod]) -> list[Pod]:
        """Halving spares a long run of pods with one trial."""
        nonlocal freed
        if suffices(fewer := freed - CpuSet.union(state.pods[pod.uid].held for pod in pods)):
            freed = fewer
            return []
        half = len(pods) // 2
        return victims_among(pods[:half]) + victims_among(pods[half:]) if half else list(pods)

    return victims_among(holders)[::-1]


def _evict(state: Assignments, victims: Iterable[Pod]) -> Assignments:
    return state.changed(drop=[victim.uid for victim in victims])


def try_pod(state: Assignments, pod: Pod) -> PodAssignment:
    """What `PodReported` gives a new pod, without building the state that would follow."""
    state = state.changed(drop=[pod.uid])
    return _trial(state, _draft(state, state.pools, PodReported(pod)))
