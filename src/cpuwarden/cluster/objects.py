"""Kubernetes' own objects, with only the fields that are read here. Pods are in `formats.pods`."""

import re
from datetime import UTC, datetime

import msgspec

NODES = "/api/v1/nodes"
NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"


class Status(msgspec.Struct):
    """The server's account of a failure."""

    message: str = ""
    code: int | None = None


class Metadata(msgspec.Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    labels: dict[str, str] = {}
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    next_page: str = msgspec.field(default="", name="continue")


class ApiObject(msgspec.Struct):
    metadata: Metadata


class Page(ApiObject):
    items: list[msgspec.Raw] | None = None


class _Taint(msgspec.Struct):
    key: str


class _NodeSpec(msgspec.Struct):
    taints: list[_Taint] = []


class _NodeInfo(msgspec.Struct, rename="camel"):
    kubelet_version: str = ""


class NodeStatus(msgspec.Struct, rename="camel"):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    node_info: _NodeInfo = msgspec.field(default_factory=_NodeInfo)


class Node(ApiObject):
    spec: _NodeSpec = msgspec.field(default_factory=_NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


def owned_by(api_version: str, kind: str, name: str, uid: str) -> dict[str, object]:
    """The metadata that has an object deleted along with its owner."""
    return {"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid}]}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
