"""Tells the cluster about this node: at once when something changes, and with a heartbeat otherwise.

Beside the NodeCPUReport, a managed node exports a NodeResourceTopology for other schedulers. Elsewhere the
kubelet's pod resources API is right, and that object is left to the exporters that read it.
"""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus

import msgspec

from cpuwarden.cluster.client import FIELD_MANAGER, Api, ApiError, decode, if_found
from cpuwarden.cluster.objects import NODES, Node, owned_by
from cpuwarden.cluster.report import (
    HEARTBEAT_S,
    OBSERVERS_PACE,
    REPORTS,
    Examination,
    Report,
    describe_node,
    report_object,
)
from cpuwarden.cluster.retry import Retry, wait_for_event
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.notices import Condition, Mode

_TOPOLOGY_VERSION = "topology.node.k8s.io/v1alpha2"
TOPOLOGIES = f"/apis/{_TOPOLOGY_VERSION}/noderesourcetopologies"

# A burst of pods becomes a few writes. The extender counts the pods that a report does not show yet.
_PAUSE_S = 0.5
_EXPORT_REFRESH_S = 600.0


class _Writer(msgspec.Struct):
    manager: str = ""


class _Writers(msgspec.Struct, rename="camel"):
    uid: str
    managed_fields: list[_Writer] = []


class _Exported(msgspec.Struct):
    metadata: _Writers


class Publisher:
    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._examination: Examination | None = None
        self._conditions: Sequence[Condition] = ()
        self._assignments: Assignments | None = None
        self._degraded: Mapping[str, str] = {}
        self._mode: Mode | None = Mode.MANAGE
        """None once withdrawn."""
        self._group = ""
        self._changed = asyncio.Event()
        self._node: Node | None = None
        self._node_replaced = asyncio.Event()

        self._sent: Report | None = None
        self._last_heartbeat = -math.inf

        self._exported: dict[str, object] | None = None
        self._export_due = 0.0
        self._export_works = True
        self._export_retry = Retry("keep this node's NodeResourceTopology")

    def publish(self, assignments: Assignments, degraded: Mapping[str, str], mode: Mode) -> None:
        if assignments is not self._assignments or (degraded, mode) != (self._degraded, self._mode):
            self._assignments, self._degraded, self._mode = assignments, dict(degraded), mode
            self._changed.set()

    def name_group(self, group: str) -> None:
        changed, self._group = group != self._group, group
        # Before the first assignments there is nothing to write, and waking would delete the report.
        if changed and self._assignments is not None:
            self._changed.set()

    def publish_conditions(self, conditions: Sequence[Condition]) -> None:
        """A message may hold a figure that keeps changing, so only another kind of trouble causes a write."""
        if {it.id for it in conditions} != {it.id for it in self._conditions} and self._assignments:
            self._changed.set()
        self._conditions = conditions

    def publish_examination(self, examination: Examination) -> None:
        """It goes with the next write, which only an observer's other kinds of finding bring forward."""
        self._examination = examination
        if self._mode is Mode.OBSERVE:
            self._changed.set()

    def withdraw(self) -> None:
        """The agent has nothing to say, so the scheduler should take this for a node without one."""
        if self._mode:
            self._assignments = self._mode = None
            self._changed.set()

    async def wait_for_new_node(self) -> None:
        """Until a heartbeat finds that the Node was deleted and has registered again."""
        await self._node_replaced.wait()
        self._node_replaced.clear()

    async def run(self, api: Api) -> None:
        retry = Retry("publish this node's NodeCPUReport, which the scheduler and `status --cluster` read")
        if self._assignments is None and self._mode:
            await self._changed.wait()
        while True:
            self._changed.clear()
            try:
                await self._write(api, self._assignments, self._mode)
            except ApiError as error:
                self._sent = None
                await retry.wait_after(error)
                continue
            retry.succeeded()
            await asyncio.sleep(_PAUSE_S)
            due = min(self._heartbeat_due if self._sent else math.inf, self._export_due)
            await wait_for_event(self._changed, due - time.monotonic())

    @property
    def _heartbeat_due(self) -> float:
        return self._last_heartbeat + HEARTBEAT_S * (OBSERVERS_PACE if self._mode is Mode.OBSERVE else 1)

    async def _write(self, api: Api, assignments: Assignments | None, mode: Mode | None) -> None:
        if assignments is None or mode is None:
            self._sent = None
            await delete_report(api, self._node_name)
            await self._export(api, None)
            return
        report = describe_node(assignments, self._degraded, mode, self._conditions, self._examination)
        report = msgspec.structs.replace(report, group=self._group)
        if self._node is None or time.monotonic() >= self._heartbeat_due:
            # A Node that registers again has a new UID, and what the old one owned is collected.
            node = await read_node(api, self._node_name)
            if self._node and self._node.metadata.uid != node.metadata.uid:
                self._node_replaced.set()
            self._node, self._sent, self._last_heartbeat = node, None, time.monotonic()
        metadata = {"name": self._node_name} | owned_by(
            "v1", "Node", self._node_name, self._node.metadata.uid
        )
        if self._sent is None or _essence(report) != _essence(self._sent):
            body = report_object(metadata, report, time.time())
            await api.apply(f"{REPORTS}/{self._node_name}", body, force=True)
            self._sent = report
        await self._export(api, _topology(metadata, assignments, self._node) if mode is Mode.MANAGE else None)

    async def _export(self, api: Api, body: dict[str, object] | None) -> None:
        """Another exporter's object is left as it is, and a cluster without the kind is seldom asked."""
        if time.monotonic() < self._export_due and (body == self._exported or not self._export_works):
            return
        wait_s = _EXPORT_REFRESH_S if body else math.inf
        try:
            if body:
                await api.apply(f"{TOPOLOGIES}/{self._node_name}", body, force=False)
            else:
                await delete_topology(api, self._node_name)
            self._exported, self._export_works = body, True
            self._export_retry.succeeded()
        except ApiError as error:
            self._export_works = False
            wait_s = _EXPORT_REFRESH_S if error.lasting else self._export_retry.next_delay_s(error)
            if error.status != HTTPStatus.NOT_FOUND:
                self._export_retry.log_once(error)
        self._export_due = time.monotonic() + wait_s


def _essence(report: Report) -> object:
    """What cannot wait for the next heartbeat."""
    found = report.doctor if report.mode is Mode.OBSERVE else None
    kinds = {it.id for it in report.conditions}, found and {it.id for it in found.findings}
    return msgspec.structs.replace(report, conditions=(), doctor=None), kinds


async def read_node(api: Api, name: str) -> Node:
    return decode(await api.get(f"{NODES}/{name}"), Node)


async def delete_report(api: Api, name: str) -> bool:
    """Whether there was one."""
    return await if_found(api.send("DELETE", f"{REPORTS}/{name}")) is not None


async def delete_topology(api: Api, name: str) -> bool:
    """Whether there was one that nobody else had written to."""
    if (found := await if_found(api.get(f"{TOPOLOGIES}/{name}"))) is None:
        return False
    metadata = decode(found, _Exported).metadata
    if {writer.manager for writer in metadata.managed_fields} != {FIELD_MANAGER}:
        return False
    options = {"preconditions": {"uid": metadata.uid}}
    return await if_found(api.send("DELETE", f"{TOPOLOGIES}/{name}", options)) is not None


def _topology(metadata: Mapping[str, object], assignments: Assignments, node: Node) -> dict[str, object]:
    pools = assignments.pools
    # scheduler-plugins drops a node whose zones lack memory or huge pages that a pod asks for. We tie
    # neither to a NUMA node, so a pod in any zone can draw on all that the node has.
    memory = [
        {"name": name, "capacity": amount, "allocatable": amount, "available": amount}
        for name, amount in sorted(node.status.allocatable.items())
        if name == "memory" or name.startswith("hugepages-")
    ]
    zones = []
    for number, cpus in sorted(pools.topology.numa.items()):
        allocatable = (cpus & pools.grantable) - pools.isolated
        counts = {
            "capacity": cpus,
            "allocatable": allocatable,
            "available": allocatable - assignments.exclusive,
        }
        cpu = {"name": "cpu"} | {key: str(len(members)) for key, members in counts.items()}
        distances = pools.topology.distances.get(number, {})
        costs = [{"name": f"node-{other}", "value": distance} for other, distance in distances.items()]
        zones.append({"name": f"node-{number}", "type": "Node", "costs": costs, "resources": [cpu, *memory]})
    return {
        "apiVersion": _TOPOLOGY_VERSION,
        "kind": "NodeResourceTopology",
        "metadata": metadata,
        "attributes": [
            {"name": "topologyManagerPolicy", "value": pools.settings.numa_policy},
            {"name": "topologyManagerScope", "value": pools.settings.numa_scope},
        ],
        "zones": zones,
    }
