"""Keeps a cache in step with a collection: list, watch from there, and list again when the watch expires."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from http import HTTPStatus

import msgspec

from cpuwarden.cluster.api import Api, ApiError, Status
from cpuwarden.cluster.retry import Retry
from cpuwarden.core.errors import InputError

_log = logging.getLogger(__name__)

_PAGE_SIZE = 500
_HEALTHY_WATCH_S = 1.0
_ANY_VERSION = "0"
# A list's answers to a version that is too old, and to one that is too new, as after a restore of etcd.
_VERSION_UNAVAILABLE = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Object(msgspec.Struct):
    metadata: _Metadata


class _Page(msgspec.Struct):
    metadata: _Metadata
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


async def _pages(api: Api, path: str, params: Mapping[str, str]) -> AsyncIterator[_Page]:
    # With a version, a limit would mean exactly that version, and would bypass the server's cache.
    query = dict(params) if "resourceVersion" in params else {**params, "limit": str(_PAGE_SIZE)}
    while True:
        try:
            page = msgspec.json.decode(await api.get(path, query), type=_Page)
        except msgspec.DecodeError as error:
            raise ApiError(f"the answer to {path} is not a Kubernetes list: {error}") from error
        yield page
        if not page.metadata.next_page:
            return
        query["continue"] = page.metadata.next_page


async def list_objects(api: Api, path: str) -> list[msgspec.Raw]:
    return [item async for page in _pages(api, path, {}) for item in page.items or ()]


@dataclass
class Watcher:
    """Calls `on_object` with the UID and JSON of what is new or changed, and `on_gone` with a UID."""

    api: Api
    subject: str
    path: str
    on_object: Callable[[str, msgspec.Raw], None]
    on_gone: Callable[[str], None]
    selector: str = ""
    from_cache: bool = False
    """Accept a slightly old list, as the kubelet does. It spares etcd a scan, and the watch catches up."""
    remedies: Mapping[int | None, str] = field(default_factory=dict)
    """For the log, by HTTP status."""
    current: bool = field(default=False, init=False)
    """The last list is whole, and nothing has failed since."""

    def __post_init__(self) -> None:
        self._version = _ANY_VERSION
        self._known: set[str] = set()
        self._unreadable: set[str] = set()
        self._retry = Retry(f"watch {self.subject}")
        self._params = {"fieldSelector": self.selector} if self.selector else {}

    async def run(self) -> None:
        while True:
            try:
                if not self.current:
                    await self._list()
                await self._watch()
            except msgspec.DecodeError as error:
                await self._recover(ApiError(f"the answer is not a Kubernetes object: {error}"))
            except ApiError as error:
                await self._recover(error)

    async def _recover(self, error: ApiError) -> None:
        """Any failure ends in a new list: after a restore of etcd, a version may never come again."""
        if not self.current and error.status in _VERSION_UNAVAILABLE:
            self._version = ""
        self.current = False
        if remedy := self.remedies.get(error.status):
            error = ApiError(f"{error}; {remedy}", error.status)
        if error.status != HTTPStatus.GONE:
            self._retry.log_once(error)
        await self._retry.wait()

    async def _list(self) -> None:
        params = dict(self._params)
        if self.from_cache and self._version:
            # No older than what was seen: a server that lags would take known pods away again.
            params["resourceVersion"] = self._version
        missing = set(self._known)
        async for page in _pages(self.api, self.path, params):
            for item in page.items or ():
                metadata = msgspec.json.decode(item, type=_Object).metadata
                missing.discard(metadata.uid)
                self._put(metadata, item)
                # The same loop answers the runtime, which must not wait for a long list.
                await asyncio.sleep(0)
            version = page.metadata.resource_version
        for uid in missing:
            self._remove(uid)
        self._version, self.current = version, True

    async def _watch(self) -> None:
        started = time.monotonic()
        lines = self.api.watch(self.path, self._params | {"resourceVersion": self._version})
        async with aclosing(lines):
            async for line in lines:
                self._handle(line)
                self._retry.succeeded()
                await asyncio.sleep(0)
        if time.monotonic() - started < _HEALTHY_WATCH_S:
            await self._retry.wait()
        else:
            self._retry.succeeded()

    def _handle(self, line: bytes) -> None:
        event = msgspec.json.decode(line, type=_Event)
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Status)
            raise ApiError(status.message, status.code)
        metadata = msgspec.json.decode(event.object, type=_Object).metadata
        self._version = metadata.resource_version
        if event.type == "DELETED":
            self._remove(metadata.uid)
        elif event.type != "BOOKMARK":
            self._put(metadata, event.object)

    def _put(self, metadata: _Metadata, body: msgspec.Raw) -> None:
        self._known.add(metadata.uid)
        try:
            self.on_object(metadata.uid, body)
        except Exception as error:
            # One object must not end the watch on all others, even if the fault is our own.
            if metadata.uid not in self._unreadable:
                self._unreadable.add(metadata.uid)
                ours = not isinstance(error, InputError | msgspec.DecodeError)
                _log.warning("ignoring %r among %s: %s", metadata.name, self.subject, error, exc_info=ours)

    def _remove(self, uid: str) -> None:
        self._known.discard(uid)
        self._unreadable.discard(uid)
        self.on_gone(uid)
