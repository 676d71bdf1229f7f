"""The agent's two uses of its Node: to lift the start-up taint, and as the owner of what it publishes."""

import logging
from typing import Any

import msgspec

from cpuwarden.cluster.api import JSON_PATCH, Api, ApiError
from cpuwarden.cluster.retry import Retry

_log = logging.getLogger(__name__)

STARTUP_TAINT = "cpuwarden/not-ready"


class _Metadata(msgspec.Struct):
    uid: str


class _Spec(msgspec.Struct):
    taints: list[dict[str, Any]] = []


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


async def _read_node(api: Api, name: str) -> _Node:
    try:
        return msgspec.json.decode(await api.get(f"/api/v1/nodes/{name}"), type=_Node)
    except msgspec.DecodeError as error:
        raise ApiError(f"the answer is not a Node: {error}") from error


async def owner_reference(api: Api, name: str) -> dict[str, str]:
    node = await _read_node(api, name)
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid}


async def lift_taint(api: Api, name: str) -> None:
    """Return once the Node exists and is free of the taint."""
    retry = Retry(f"check node {name} for the taint {STARTUP_TAINT} and lift it")
    while True:
        try:
            patch = _removal((await _read_node(api, name)).spec.taints)
            if patch:
                await api.send("PATCH", f"/api/v1/nodes/{name}", patch, content_type=JSON_PATCH)
                _log.info("lifted the taint %s", STARTUP_TAINT)
            return
        except ApiError as error:
            await retry.wait_after(error)


def _removal(taints: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Controllers edit the same list, so each removal first tests that the entry is still ours."""
    patch = []
    for index in reversed(range(len(taints))):
        if taints[index].get("key") == STARTUP_TAINT:
            patch.append({"op": "test", "path": f"/spec/taints/{index}/key", "value": STARTUP_TAINT})
            patch.append({"op": "remove", "path": f"/spec/taints/{index}"})
    return patch
