"""What a person's command asks of the API server, with a remedy for each way that it can fail."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, Self, TypeVar

import msgspec

from cpuwarden.cluster.client import PAGE_SIZE, Api, ApiError, Remedies, decode, rule_to_add
from cpuwarden.cluster.credentials import Credentials
from cpuwarden.cluster.objects import NODE_NAME, NODES, UNFINISHED_PODS, ApiObject, Node, NodeStatus, Page
from cpuwarden.cluster.report import READ_REMEDIES, REPORTS, ReportObject
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.pods import Pod
from cpuwarden.formats.pods import PODS, read_pod
from cpuwarden.formats.values import shown

# As the chart has it by default.
_MAY_HAVE_AGENTS = "kubernetes.io/os=linux,eks.amazonaws.com/compute-type!=fargate,type!=virtual-kubelet"
# Most of a Node is its list of images.
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_MOST_TRIES = 10

_Answer = TypeVar("_Answer")


class QueryError(WardenError):
    def __init__(self, problem: str, *, remedy: str, status: int | None) -> None:
        super().__init__(problem, remedy=remedy)
        self.status = status


class NoReportError(WardenError):
    """No agent speaks for the node."""


class _Configz(msgspec.Struct):
    kubeletconfig: dict[str, Any]


def node_name(text: str) -> str:
    """It becomes part of a path and of a selector. `kubectl get -o name` writes node/NAME."""
    if not NODE_NAME.fullmatch(name := text.removeprefix("node/")):
        remedy = "`kubectl get nodes` lists them"
        raise InputError(f"{shown(text)} is not a node's name", remedy=remedy, source="--node")
    return name


class Queries:
    """Each call waits for its answer. They share one connection."""

    def __init__(self, credentials: Credentials) -> None:
        self._api = Api(credentials)
        self._runner = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            self._runner.run(self._api.close())

    def reports(self, selector: str = "") -> Iterator[ReportObject]:
        query = {"fieldSelector": selector} if selector else {}
        for body in self._items("NodeCPUReports", REPORTS, query, READ_REMEDIES):
            try:
                yield msgspec.json.decode(body, type=ReportObject)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise WardenError(f"a NodeCPUReport is malformed: {error}", remedy="delete it") from error

    def report(self, name: str) -> ReportObject:
        """By a list, which needs no other right than `status --cluster`, and is absent only with its kind."""
        try:
            for found in self.reports(f"metadata.name={name}"):
                return found
            absence = NoReportError(
                f"no agent reports on node {name}",
                remedy="if it should have one, find that pod with `kubectl get pods -A -l "
                f"app.kubernetes.io/name=cpuwarden-agent --field-selector spec.nodeName={name}` "
                "and read its log",
            )
        except QueryError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            absence = NoReportError(error.problem, remedy=error.remedy)
        try:
            self.node(name)
        except QueryError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise
        raise absence

    def node_names(self) -> set[str]:
        """Of the nodes on which an agent can run."""
        remedies: Remedies = {HTTPStatus.FORBIDDEN: rule_to_add("list", "nodes")}
        bodies = self._items(
            "the nodes", NODES, {"labelSelector": _MAY_HAVE_AGENTS}, remedies, _ONLY_METADATA
        )
        try:
            return {decode(body, ApiObject).metadata.name for body in bodies}
        except ApiError as error:
            raise WardenError(f"a Node cannot be read: {error}") from error

    def node(self, name: str) -> NodeStatus:
        remedies: Remedies = {
            HTTPStatus.FORBIDDEN: rule_to_add("get", "nodes"),
            HTTPStatus.NOT_FOUND: "check the name and the context with `kubectl get nodes`",
        }
        return self._get(f"read node {name}", f"{NODES}/{name}", Node, remedies).status

    def kubelet_settings(self, name: str) -> Mapping[str, object]:
        remedies: dict[int | None, str] = dict.fromkeys(
            (status for status in HTTPStatus if status != HTTPStatus.UNAUTHORIZED),
            "check that the API server reaches the kubelet, and that enableDebuggingHandlers is on",
        )
        caution = "nodes/proxy also lets its holder run commands in pods, so give it only to administrators"
        remedies[HTTPStatus.FORBIDDEN] = f"{rule_to_add('get', 'nodes/proxy')}; {caution}"
        path = f"{NODES}/{name}/proxy/configz"
        return self._get("read the kubelet's /configz", path, _Configz, remedies).kubeletconfig

    def pods(self, name: str) -> list[Pod]:
        """Those that the node has and that have not finished, oldest first."""
        remedies: Remedies = {HTTPStatus.FORBIDDEN: rule_to_add("list", "pods")}
        query = {"fieldSelector": f"spec.nodeName={name},{UNFINISHED_PODS}"}
        bodies = list(self._items("the node's pods", PODS, query, remedies))
        try:
            bodies.sort(key=lambda body: decode(body, ApiObject).metadata.creation_timestamp or "")
            return [read_pod(body).pod for body in bodies]
        except (ApiError, msgspec.DecodeError) as error:
            raise WardenError(f"a pod of node {name} cannot be read: {error}") from error

    def _items(
        self,
        what: str,
        path: str,
        selectors: Mapping[str, str],
        remedies: Remedies,
        accept: str = "*/*",
    ) -> Iterator[msgspec.Raw]:
        """A page at a time, since a large cluster's reports come to tens of megabytes."""
        query = {"limit": str(PAGE_SIZE), **selectors}
        while True:
            page = self._get(f"list {what}", path, Page, remedies, query, accept)
            yield from page.items or ()
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    def _get(
        self,
        task: str,
        path: str,
        kind: type[_Answer],
        remedies: Remedies,
        query: Mapping[str, str] | None = None,
        accept: str = "*/*",
    ) -> _Answer:
        """A server that is busy, or has yet to fill its cache of a kind, says when to ask again."""
        tries_left = _MOST_TRIES
        while True:
            try:
                return decode(self._runner.run(self._api.get(path, query, accept)), kind)
            except ApiError as error:
                if error.retry_after_s and (tries_left := tries_left - 1):
                    time.sleep(error.retry_after_s)
                    continue
                remedy = remedies.get(error.status, "check that kubectl works with the same context")
                raise QueryError(f"cannot {task}: {error}", remedy=remedy, status=error.status) from error
