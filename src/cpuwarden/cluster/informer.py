"""Follows a collection on the API server, as client-go's informer does."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

import msgspec

from cpuwarden.cluster.client import Api, ApiError, Remedies, decode
from cpuwarden.cluster.objects import ApiObject, Metadata, Status
from cpuwarden.cluster.retry import Retry, outlive_faults
from cpuwarden.core.errors import InputError

_log = logging.getLogger(__name__)

_HEALTHY_WATCH_S = 1.0
# The answers to a version that is too old, and to one that is too new.
_VERSION_UNAVAILABLE = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
# A long outage may be a restore of etcd, after which a watch would wait for a version that never comes.
_MOST_RESUMES = 5


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


@dataclass
class Informer:
    """Keeps a cache in step with a collection: list, watch from there, and list again only if it must.

    Calls `on_object` with the UID and JSON of what is new or changed, and `on_gone` with a UID.
    """

    api: Api
    subject: str
    path: str
    on_object: Callable[[str, msgspec.Raw], None]
    on_gone: Callable[[str], None]
    selector: str = ""
    from_cache: bool = False
    """Accept a slightly old list, as the kubelet does. It spares etcd a scan, and the watch catches up."""
    remedies: Remedies = field(default_factory=dict)
    listed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the first list is whole."""
    current: bool = field(default=False, init=False)
    """The cache is whole, and in touch with the server."""

    def __post_init__(self) -> None:
        self._version = "0"
        self._known: set[str] = set()
        self._unreadable: set[str] = set()
        self._retry = Retry(f"watch {self.subject}")
        self._params = {"fieldSelector": self.selector} if self.selector else {}

    async def run(self) -> None:
        await outlive_faults(f"watch {self.subject}", self._follow)

    async def _follow(self) -> None:
        self.current, self._resumes_left = False, 0
        while True:
            listing = not self._resumes_left
            try:
                await (self._list() if listing else self._watch())
            except ApiError as error:
                self.current = False
                if error.status in _VERSION_UNAVAILABLE:
                    self._version, self._resumes_left = "" if listing else self._version, 0
                elif not listing and error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    self._resumes_left -= 1
                if error.status != HTTPStatus.GONE:
                    self._retry.log_once(error, self.remedies.get(error.status, ""))
                await asyncio.sleep(self._retry.next_delay_s(error))

    async def _list(self) -> None:
        params = dict(self._params)
        if self.from_cache and self._version:
            # No older than what was seen: a server that lags would take known pods away again.
            params["resourceVersion"] = self._version
        missing = set(self._known)
        async for page in self.api.pages(self.path, params):
            for item in page.items or ():
                metadata = decode(item, ApiObject).metadata
                missing.discard(metadata.uid)
                self._put(metadata, item)
                # The same loop answers the runtime, which must not wait for a long list.
                await asyncio.sleep(0)
            version = page.metadata.resource_version
        for uid in missing:
            self._remove(uid)
        self._version, self._resumes_left, self.current = version, _MOST_RESUMES, True
        self.listed.set()

    async def _watch(self) -> None:
        started, partial = time.monotonic(), b""
        async with self.api.watch(self.path, self._params | {"resourceVersion": self._version}) as chunks:
            self.current = True
            # The library's own lines would also end at a Unicode line break inside an annotation.
            async for chunk in chunks:
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    self._handle(line)
                    self._went_well()
                    await asyncio.sleep(0)
        if time.monotonic() - started < _HEALTHY_WATCH_S:
            await asyncio.sleep(self._retry.next_delay_s())
        else:
            self._went_well()

    def _went_well(self) -> None:
        self._resumes_left = _MOST_RESUMES
        self._retry.succeeded()

    def _handle(self, line: bytes) -> None:
        event = decode(line, _Event)
        if event.type == "ERROR":
            status = decode(event.object, Status)
            raise ApiError(status.message, status.code)
        metadata = decode(event.object, ApiObject).metadata
        self._version = metadata.resource_version
        if event.type == "DELETED":
            self._remove(metadata.uid)
        elif event.type != "BOOKMARK":
            self._put(metadata, event.object)

    def _put(self, metadata: Metadata, body: msgspec.Raw) -> None:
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
