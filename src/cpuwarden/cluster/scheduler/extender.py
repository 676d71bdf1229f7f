"""The scheduler extender's four verbs: whether a node can take a pod, and how well it suits it."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from cpuwarden.cluster.client import Api, ApiError, UnreachableError, if_found
from cpuwarden.cluster.scheduler.fleet import AgentNode, Fleet, with_pod
from cpuwarden.core.annotations import NUMA_HINT, format_hint
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.decide import PodRemoved, decide
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.fit import Checker, check
from cpuwarden.core.notices import Mode
from cpuwarden.core.pods import Pod, Role
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.request import cpu_request, exclusive_count, may_want_cpus
from cpuwarden.formats.pods import ApiPod, read_pod

_log = logging.getLogger(__name__)

# By then the API server has finished with a binding, one way or the other: its own limit is 60 s.
SETTLE_AFTER_S = 90.0
_SETTLE_PERIOD_S = 30.0
_UNSETTLED = "cpuwarden: an earlier binding to another node may still arrive"

# The scheduler counts nodes by reason, so a reason has nothing in it that differs between nodes.
SILENT = "cpuwarden: the node's agent has stopped reporting"
UNREADABLE = "cpuwarden: the node's report cannot be read"
_SHORTAGES = {
    Reason.TOPOLOGY_AFFINITY: "the free CPUs are not on as few NUMA nodes as the topology policy requires",
    Reason.SMT_ALIGNMENT: "too few whole cores are free",
}
_ANY_SHORTAGE = "too few CPUs are free for exclusive use"

_TIGHTEST_SCORE, _LOOSEST_SCORE, _SPREAD_SCORE = 10, 5, 2


class BindError(WardenError):
    """The scheduler tries the pod again after a short back-off."""


class Extender:
    def __init__(self, api: Api, fleet: Fleet) -> None:
        self._api = api
        self._fleet = fleet
        self._last_pod: Pod | None = None
        self._checker: Checker | None = None

    def filter(self, pod: Pod, names: Sequence[str]) -> dict[str, str]:
        """The nodes that must not have the pod, each with the reason."""
        if not may_want_cpus(pod):
            return {}
        if reservation := self._fleet.reservations.get(pod.uid):
            return {name: _UNSETTLED for name in names if name != reservation.node}
        pod = with_hint(pod, "")
        return {name: reason for name in names if (reason := self._objection(pod, name))}

    def prioritize(self, pod: Pod, names: Sequence[str]) -> dict[str, int]:
        fleet, scores = self._fleet, {}
        for name in names if may_want_cpus(pod) else ():
            node = fleet.node(name)
            if node and fleet.clock() <= node.fresh_until and (expected := fleet.expected(name)):
                scores[name] = _score(expected, pod)
        return scores

    def preempt(self, pod: Pod, victims: Mapping[str, Sequence[str]]) -> list[str]:
        """The nodes where evicting these victims lets the pod in. Elsewhere they would die for nothing."""
        if not may_want_cpus(pod):
            return list(victims)
        pod = with_hint(pod, "")
        return [name for name, uids in victims.items() if not self._objection(pod, name, uids)]

    async def bind(self, pod: Pod, node: str) -> None:
        """The CPUs are reserved before anything is awaited, so two pods cannot both take the last of them."""
        retried = pod.uid in self._fleet.reservations
        hint = self._reserve(pod, node) if may_want_cpus(pod) else ""
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            # The API server checks the UID, and copies the annotations to the pod in the same write.
            "metadata": {"name": pod.name, "uid": pod.uid, "annotations": {NUMA_HINT: hint} if hint else {}},
            "target": {"apiVersion": "v1", "kind": "Node", "name": node},
        }
        try:
            await self._api.send("POST", f"{_path(pod.namespace, pod.name)}/binding", binding)
        except ApiError as error:
            # A try that got no answer may yet arrive. The watch or `settle` will tell.
            if (error.refused or isinstance(error, UnreachableError)) and not retried:
                self._fleet.release(pod.uid)
            raise BindError(str(error)) from error

    async def find_pod(self, namespace: str, name: str, uid: str) -> Pod:
        """The scheduler's request to bind does not carry the pod."""
        if pod := self._fleet.waiting.get(uid):
            return pod
        try:
            found = await self._fetch(namespace, name, uid)
        except ApiError as error:
            raise BindError(str(error)) from error
        if found is None:
            raise BindError(f"pod {namespace}/{name} no longer exists")
        return found.pod

    async def keep_settling(self) -> None:
        while True:
            await asyncio.sleep(_SETTLE_PERIOD_S)
            await self.settle()

    async def settle(self) -> None:
        """Give back what was reserved for a binding that got no answer, once it is known to have failed."""
        for uid, reservation in list(self._fleet.reservations.items()):
            if self._fleet.clock() - reservation.made_at < SETTLE_AFTER_S:
                continue
            try:
                found = await self._fetch(reservation.pod.namespace, reservation.pod.name, uid)
            except ApiError:
                return
            if (found is None or not found.node) and self._fleet.reservations.get(uid) is reservation:
                self._fleet.release(uid)

    def _objection(self, pod: Pod, name: str, evicted: Sequence[str] = ()) -> str | None:
        """Why the pod must not go to this node, even once the evicted pods have ended."""
        if (node := self._fleet.node(name)) is None:
            return None
        assignments = self._fleet.expected(name)
        if assignments is None or node.reported is None:
            return None if pod.critical else UNREADABLE
        if self._fleet.clock() > node.fresh_until and _insists(assignments, pod):
            return SILENT
        if evicted:
            pods = assignments.pods
            # Only the last removal looks for degraded containers to mend, which come before a newcomer.
            *others, last = sorted(set(evicted), key=lambda uid: bool(uid in pods and pods[uid].held))
            assignments = decide(assignments.changed(drop=others), PodRemoved(last)).assignments
        if refusal := check(assignments, pod) if evicted else self._check(node, assignments, pod):
            return _reason(refusal)
        most = node.reported.most_exclusive
        overstated = node.reported.corrected or most < len(assignments.pools.grantable)
        if overstated and len(with_pod(assignments, pod).exclusive) > most:
            return f"cpuwarden: {Reason.UNEXPECTED}: {_ANY_SHORTAGE}"
        return None

    def _check(self, node: AgentNode, expected: Assignments, pod: Pod) -> Refusal | None:
        """Replicas come in bursts and a pending pod comes again, while most nodes stay as they are."""
        if pod.uid in expected.pods:
            return check(expected, pod)
        if self._checker is None or pod is not self._last_pod:
            self._last_pod, nameless = pod, replace(pod, uid="", name="")
            if self._checker is None or nameless != self._checker.pod:
                self._checker = Checker(nameless)
        if node.verdict is None or node.verdict[0] is not self._checker.pod:
            node.verdict = self._checker.pod, self._checker(expected)
        return node.verdict[1]

    def _reserve(self, pod: Pod, name: str) -> str:
        fleet = self._fleet
        if fleet.is_bound(pod.uid):
            raise BindError(f"pod {pod.full_name} is already bound")
        if earlier := fleet.reservations.get(pod.uid):
            if earlier.node != name:
                raise BindError(_UNSETTLED)
            fleet.reserve(earlier.pod, name)
            return earlier.pod.choices.get(NUMA_HINT, "")
        if (node := fleet.node(name)) is None:
            return ""
        pod, hint = with_hint(pod, ""), ""
        if reason := self._objection(pod, name):
            raise BindError(reason)
        if node.mode == Mode.MANAGE and (expected := fleet.expected(name)):
            placed = with_pod(expected, pod).pods[pod.uid]
            # The verdict may be another node's, and on this one the bounded search can end too soon.
            if placed.refusal:
                raise BindError(_reason(placed.refusal))
            hint = format_hint(placed.grants)
        fleet.reserve(with_hint(pod, hint), name)
        if hint:
            _log.info("binding %s to %s with CPUs %s", pod.full_name, name, hint)
        return hint

    async def _fetch(self, namespace: str, name: str, uid: str) -> ApiPod | None:
        if (body := await if_found(self._api.get(_path(namespace, name)))) is None:
            return None
        try:
            found = read_pod(body)
        except (msgspec.DecodeError, InputError) as error:
            raise ApiError(f"the answer is not a Pod: {error}") from error
        return found if found.pod.uid == uid else None


def _path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def with_hint(pod: Pod, hint: str) -> Pod:
    """A hint that came with a copied manifest is about some other node, so it is always replaced."""
    if not hint and NUMA_HINT not in pod.annotations:
        return pod
    annotations = {key: value for key, value in pod.annotations.items() if key != NUMA_HINT}
    return replace(pod, annotations=annotations | ({NUMA_HINT: hint} if hint else {}))


def _score(assignments: Assignments, pod: Pod) -> int:
    """0 to 10. The tightest NUMA node that holds the whole pod wins, which keeps room for large pods."""
    wanted = sum(
        exclusive_count(assignments.pools, pod, container)
        for container in pod.containers
        if container.role is not Role.INIT
    )
    free = assignments.free
    if not 0 < wanted <= len(free):
        return 0
    zones = [(len(cpus & free), len(cpus)) for cpus in assignments.pools.topology.numa.values()]
    spare_shares = [(room - wanted) / size for room, size in zones if room >= wanted]
    if not spare_shares:
        return _SPREAD_SCORE
    return _TIGHTEST_SCORE - round((_TIGHTEST_SCORE - _LOOSEST_SCORE) * min(spare_shares))


def _insists(assignments: Assignments, pod: Pod) -> bool:
    """Whether the pod would rather wait than run in the shared pool."""
    requests = (cpu_request(assignments.pools, pod, container) for container in pod.containers)
    return any(request.count and not request.may_run_shared for request in requests)


def _reason(refusal: Refusal) -> str:
    # With no count of what is available, the refusal is about the pod and would be the same on an empty node.
    detail = refusal.message if refusal.available is None else _SHORTAGES.get(refusal.reason, _ANY_SHORTAGE)
    if refusal.permanent and refusal.available is not None:
        detail = "the pod can never fit on the node, even when that is empty"
    return f"cpuwarden: {refusal.reason}: {detail}"
