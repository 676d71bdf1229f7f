"""What each node will hold: what it reports, plus the pods that are on their way to it.

Nothing here is saved. The reports and the hints on bound pods are enough to build it again.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from cpuwarden.cluster.report import STALE_AFTER_S, Header, ReportedNode, ReportObject, read_report
from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.decide import PodReported, decide
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import Mode
from cpuwarden.core.pods import Pod
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.request import exclusive_count, may_want_cpus
from cpuwarden.formats.pods import read_pod

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class AgentNode:
    report_uid: str
    heartbeat: float = 0.0
    """By the node's clock."""
    fresh_until: float = 0.0
    """By ours."""
    digest: bytes = b""
    """Of the report, most of whose bytes are findings that are of no use here."""
    mode: str = Mode.MANAGE
    reported: ReportedNode | None = None
    """None if the report cannot be read."""
    expected: Assignments | None = None
    """A cache for `Fleet.expected`."""
    verdict: tuple[Pod | None, Refusal | None] | None = None
    """The last pod that was checked against `expected`, without its name, and the answer."""


@dataclass(frozen=True, slots=True)
class Reservation:
    node: str
    pod: Pod
    made_at: float


@dataclass
class Fleet:
    clock: Callable[[], float]
    """Seconds since the epoch."""
    nodes: dict[str, AgentNode] = field(default_factory=dict)
    waiting: dict[str, Pod] = field(default_factory=dict)
    """Unbound pods that may want CPUs, by UID."""
    reservations: dict[str, Reservation] = field(default_factory=dict)
    """Pods that this process is binding, or has bound, and that the watch has not yet shown bound."""
    _node_of_report: dict[str, str] = field(default_factory=dict)
    _node_of_pod: dict[str, str] = field(default_factory=dict)
    _pods_on: dict[str, dict[str, Pod]] = field(default_factory=dict)

    def put_report(self, uid: str, body: msgspec.Raw) -> None:
        sent = msgspec.json.decode(body, type=ReportObject)
        name, heartbeat = sent.metadata.name, sent.sent_at()
        node = self.nodes.setdefault(name, AgentNode(uid))
        self._node_of_report[uid], node.report_uid = name, uid
        if heartbeat != node.heartbeat:
            # A beat that we see happen is fresh, however wrong the node's clock is.
            heard_at = self.clock() if node.heartbeat else min(heartbeat, self.clock())
            node.heartbeat, node.fresh_until = heartbeat, heard_at + STALE_AFTER_S
        if (digest := hashlib.sha256(sent.report).digest()) == node.digest:
            return
        node.mode = Mode.MANAGE
        try:
            with suppress(msgspec.DecodeError):
                node.mode = msgspec.json.decode(sent.report, type=Header).mode
            node.reported = read_report(sent.report)
        except InputError as error:
            if node.reported or not node.digest:
                _log.warning("cannot place pods that want exclusive CPUs on node %s: %s", name, error)
            node.reported = None
        node.digest = digest
        self._outdate(name)

    def drop_report(self, uid: str) -> None:
        name = self._node_of_report.pop(uid, "")
        # After a gap in the watch, a report's replacement arrives before word that it is gone.
        if name in self.nodes and self.nodes[name].report_uid == uid:
            del self.nodes[name]

    def put_pod(self, uid: str, body: msgspec.Raw) -> None:
        seen = read_pod(body, self._pods_on.get(self._node_of_pod.get(uid, ""), {}).get(uid))
        if not may_want_cpus(seen.pod):
            self.drop_pod(uid)
        elif seen.node:
            self.waiting.pop(uid, None)
            self.reservations.pop(uid, None)
            self._assign(uid, seen.pod, seen.node)
        else:
            self.waiting[uid] = seen.pod

    def drop_pod(self, uid: str) -> None:
        """Its CPUs stay taken for as long as the node's report shows them."""
        self.waiting.pop(uid, None)
        self.reservations.pop(uid, None)
        self._unassign(uid)

    def reserve(self, pod: Pod, node: str) -> None:
        self.reservations[pod.uid] = Reservation(node, pod, self.clock())
        self._assign(pod.uid, pod, node)

    def release(self, uid: str) -> None:
        """Does nothing once the watch has shown the pod bound."""
        if self.reservations.pop(uid, None):
            self._unassign(uid)

    def is_bound(self, uid: str) -> bool:
        return uid in self._node_of_pod and uid not in self.reservations

    def node(self, name: str) -> AgentNode | None:
        """None for a node that we have no say on. Without its agent, a guarded node is a stock one."""
        node = self.nodes.get(name)
        if node is None or node.mode == Mode.OBSERVE:
            return None
        if node.mode == Mode.GUARD and (node.reported is None or self.clock() > node.fresh_until):
            return None
        return node

    def expected(self, name: str) -> Assignments | None:
        """Worked out only when it is asked for, so that a watch event costs no placement."""
        node = self.nodes[name]
        if node.expected is None and node.reported:
            pods, assignments = list(self._pods_on.get(name, {}).values()), node.reported.assignments
            if node.mode == Mode.MANAGE:
                # A pod that came round the extender must not be given the CPUs that another's hint names.
                pods.sort(key=lambda pod: NUMA_HINT not in pod.choices)
            for pod in pods:
                assignments = with_pod(assignments, pod)
            node.expected = assignments
        return node.expected

    def _assign(self, uid: str, pod: Pod, name: str) -> None:
        if self._node_of_pod.get(uid, name) != name:
            self._unassign(uid)
        pods = self._pods_on.setdefault(name, {})
        before, pods[uid] = pods.get(uid), pod
        self._node_of_pod[uid] = name
        if before != pod:
            self._outdate(name)

    def _unassign(self, uid: str) -> None:
        if name := self._node_of_pod.pop(uid, ""):
            del self._pods_on[name][uid]
            if not self._pods_on[name]:
                del self._pods_on[name]
            self._outdate(name)

    def _outdate(self, name: str) -> None:
        if node := self.nodes.get(name):
            node.expected = node.verdict = None


def with_pod(assignments: Assignments, pod: Pod) -> Assignments:
    """A pod that the report already shows keeps its CPUs, and one that does not fit holds none."""
    known = assignments.pods.get(pod.uid)
    if known is None:
        return decide(assignments, PodReported(pod)).assignments
    unfinished = (container for container in pod.containers if container.name not in known.finished)
    pools = assignments.pools
    if all(exclusive_count(pools, pod, it) == len(known.grants.get(it.name, ())) for it in unfinished):
        return assignments
    return decide(assignments, PodReported(pod, known.finished, frozenset(known.grants))).assignments
