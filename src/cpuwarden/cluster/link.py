"""The agent's side of the cluster. Nothing here makes the agent wait for the API server."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path

import msgspec
from lightkube.types import PatchType

from cpuwarden.cluster.client import Api, ApiError, Remedies
from cpuwarden.cluster.credentials import Credentials, find_credentials
from cpuwarden.cluster.events import EventRecorder
from cpuwarden.cluster.informer import Informer
from cpuwarden.cluster.objects import NODE_NAME, NODES, ApiObject
from cpuwarden.cluster.publisher import Publisher, delete_report, delete_topology, read_node
from cpuwarden.cluster.retry import Retry, outlive_faults, retried, wait_for_event
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import Mode, NodeNotice, Notice
from cpuwarden.core.pods import Pod
from cpuwarden.formats.pods import PODS, read_pod

_log = logging.getLogger(__name__)

STARTUP_TAINT = "cpuwarden/not-ready"

_NAME_REMEDY = "set --node-name or NODE_NAME to this node's name in `kubectl get nodes`"


class ClusterLink:
    def __init__(self, node_name: str, credentials: Credentials, *, pods_only: bool = False) -> None:
        self.listed = asyncio.Event()
        """Set once the first list of this node's pods has arrived."""
        self.labels: Mapping[str, str] | None = None
        """The Node's last known ones, once `watch_labels` has asked for them."""
        self.publisher = Publisher(node_name)
        self._labelled = asyncio.Event()
        self._labels_wanted = asyncio.Event()
        self._node_name = node_name
        self._credentials = credentials
        self._pods_only = pods_only
        self._pods: dict[str, Pod] = {}
        self._events = EventRecorder(node_name)
        self._ready = asyncio.Event()

    def pod(self, uid: str) -> Pod | None:
        """By the UID that the runtime knows, which for a static pod is not its mirror's.

        The last answers are kept for as long as the API server is away.
        """
        # Anyone who may create a pod can call it a mirror of any UID, so a pod's own UID comes first.
        pod = self._pods.get(uid)
        if pod is not None and not pod.static:
            return pod
        return next((mirror for mirror in self._pods.values() if mirror.uid == uid), None)

    def watch_labels(self) -> None:
        """The Node is watched only where its labels are of use."""
        self._labels_wanted.set()

    async def wait_for_labels(self, at_most_s: float) -> None:
        await wait_for_event(self._labelled, at_most_s)

    async def wait_for_pods(self, at_most_s: float) -> None:
        await wait_for_event(self.listed, at_most_s)

    def record(self, notice: Notice | NodeNotice) -> None:
        self._events.record(notice)

    def publish(
        self, assignments: Assignments, degraded: Mapping[str, str], mode: Mode = Mode.MANAGE
    ) -> None:
        """Cheap enough for every pass. `degraded` maps `namespace/pod/container` to the cause."""
        self.publisher.publish(assignments, degraded, mode)

    def mark_ready(self) -> None:
        self._ready.set()

    async def run(
        self, on_pod_changed: Callable[[str], None], on_labels: Callable[[], None] = lambda: None
    ) -> None:
        """Until cancelled. A link that is only asked for pods writes nothing."""
        async with Api(self._credentials) as api, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_pods(api, on_pod_changed))
            tasks.create_task(self._follow_labels(api, on_labels))
            if not self._pods_only:
                tasks.create_task(outlive_faults("record Events", lambda: self._events.run(api)))
                tasks.create_task(outlive_faults("publish", lambda: self.publisher.run(api)))
                tasks.create_task(outlive_faults("lift the taint", lambda: self._keep_untainted(api)))

    async def _follow_pods(self, api: Api, on_changed: Callable[[str], None]) -> None:
        def put(api_uid: str, body: msgspec.Raw) -> None:
            pod = read_pod(body, self._pods.get(api_uid)).pod
            if self._pods.get(api_uid) != pod:
                self._pods[api_uid] = pod
                on_changed(pod.uid)

        def forget(api_uid: str) -> None:
            self._pods.pop(api_uid, None)

        name = self._node_name or await self._name_in_credentials()
        subject, selector = f"the pods of node {name}", f"spec.nodeName={name}"
        await Informer(api, subject, PODS, put, forget, selector, from_cache=True, listed=self.listed).run()

    async def _follow_labels(self, api: Api, on_changed: Callable[[], None]) -> None:
        def put(uid: str, body: msgspec.Raw) -> None:
            labels = msgspec.json.decode(body, type=ApiObject).metadata.labels
            if labels != self.labels:
                self.labels = labels
                self._labelled.set()
                on_changed()

        await self._labels_wanted.wait()
        name = self._node_name or await self._name_in_credentials()
        remedies: Remedies = {HTTPStatus.FORBIDDEN: "let the agent list and watch nodes"}
        subject, selector = f"node {name}", f"metadata.name={name}"
        # A Node that is deleted leaves its labels in force, since its pods still run.
        await Informer(api, subject, NODES, put, lambda uid: None, selector, remedies=remedies).run()

    async def _name_in_credentials(self) -> str:
        """On a new node the certificate appears only once the kubelet has joined the cluster."""
        retry = Retry("tell this node's name")
        while True:
            try:
                return _checked(self._credentials.node_name())
            except (OSError, ValueError, InputError) as error:
                await retry.wait_after(ApiError(str(error)))

    async def _keep_untainted(self, api: Api) -> None:
        await self._ready.wait()
        while True:
            await lift_taint(api, self._node_name)
            # The kubelet sets the taint whenever it creates the Node.
            await self.publisher.wait_for_new_node()


def connect(node_name: str | None, kubeconfig: Path | None, *, pods_only: bool = False) -> ClusterLink | None:
    """None where there are no credentials. Nothing is sent before `run`.

    With `pods_only` the link never writes, so the kubelet's own kubeconfig will do, and can name the node.
    """
    credentials = find_credentials(kubeconfig)
    if credentials is None:
        return None
    name = "" if pods_only and not node_name else _checked(node_name)
    return ClusterLink(name, credentials, pods_only=pods_only)


async def remove_reports(node_name: str | None, kubeconfig: Path | None) -> list[str]:
    """Delete what an agent published about this node. Returns lines for the user, failures included."""
    try:
        if (credentials := find_credentials(kubeconfig)) is None:
            return []
        name = _checked(node_name)
    except InputError as error:
        return [f"left this node's NodeCPUReport, if it has one: {error}"]
    lines = []
    async with Api(credentials) as api:
        for kind, delete in (("NodeCPUReport", delete_report), ("NodeResourceTopology", delete_topology)):
            try:
                if await delete(api, name):
                    lines.append(f"deleted the {kind} {name}")
            except ApiError as error:
                remedy = f"if the agent left one, run `kubectl delete {kind.lower()} {name}`"
                lines.append(f"cannot delete the {kind} {name}: {error}; {remedy}")
    return lines


async def lift_taint(api: Api, name: str) -> None:
    """Return once the Node exists and is free of the taint."""

    async def lift() -> None:
        patch = []
        for index, taint in reversed(list(enumerate((await read_node(api, name)).spec.taints))):
            if taint.key == STARTUP_TAINT:
                # Controllers edit the same list, so each removal tests that the entry is still ours.
                patch.append({"op": "test", "path": f"/spec/taints/{index}/key", "value": STARTUP_TAINT})
                patch.append({"op": "remove", "path": f"/spec/taints/{index}"})
        if patch:
            await api.send("PATCH", f"{NODES}/{name}", patch, patch=PatchType.JSON)
            _log.info("lifted the taint %s", STARTUP_TAINT)

    await retried(f"check node {name} for the taint {STARTUP_TAINT} and lift it", lift)


def _checked(node_name: str | None) -> str:
    if not node_name:
        raise InputError("there are credentials for an API server, but no node name", remedy=_NAME_REMEDY)
    if not NODE_NAME.fullmatch(node_name):
        raise InputError(f"{node_name!r} is not a node name", remedy=_NAME_REMEDY)
    return node_name
