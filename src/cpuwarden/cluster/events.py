"""Notices become Events on their pods or on the Node, so that `kubectl describe` explains them."""

import asyncio
import time
from dataclasses import dataclass
from http import HTTPStatus

from lightkube.types import PatchType

from cpuwarden.cluster.client import Api, ApiError, if_found
from cpuwarden.cluster.objects import timestamp
from cpuwarden.cluster.retry import Retry, wait_for_event
from cpuwarden.core.notices import NodeNotice, Notice
from cpuwarden.core.pods import Role

MAX_SERIES = 512
REPEAT_PERIOD_S = 60.0
_PAUSE_S = 0.1
_MAX_MESSAGE = 1024
_MAX_NAME_PREFIX = 200


@dataclass(slots=True)
class _Series:
    """All the times that one thing was said about one container, or about the node."""

    notice: Notice | NodeNotice
    subject: dict[str, str]
    name: str
    first_at: float
    last_at: float
    count: int = 0
    sent_count: int = 0
    next_send_at: float = 0.0


class EventRecorder:
    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._series: dict[tuple[str, ...], _Series] = {}
        self._wake = asyncio.Event()
        self._retry = Retry("record Events")

    def record(self, notice: Notice | NodeNotice) -> None:
        subject = self._subject(notice)
        key = (*subject.values(), notice.kind, notice.message)
        now = time.time()
        series = self._series.pop(key, None) or _Series(
            notice, subject, _event_name(subject["name"]), now, now
        )
        series.count += 1
        series.last_at = now
        self._series[key] = series
        if len(self._series) > MAX_SERIES:
            del self._series[next(iter(self._series))]
        self._wake.set()

    async def run(self, api: Api) -> None:
        while True:
            self._wake.clear()
            unsent = [series for series in self._series.values() if series.count > series.sent_count]
            series = min(unsent, key=lambda series: series.next_send_at, default=None)
            if series is None:
                await self._wake.wait()
            elif (wait_s := series.next_send_at - time.monotonic()) > 0:
                await wait_for_event(self._wake, wait_s)
            else:
                await self._deliver(api, series)

    async def _deliver(self, api: Api, series: _Series) -> None:
        count = series.count
        try:
            await self._write(api, series)
            self._retry.succeeded()
        except ApiError as error:
            if not error.lasting:
                await self._retry.wait_after(error)
                return
            # Such as a namespace that is being deleted: this one is given up, and must not block the rest.
            self._retry.log_once(error)
        series.sent_count, series.next_send_at = count, time.monotonic() + REPEAT_PERIOD_S
        await asyncio.sleep(_PAUSE_S)

    async def _write(self, api: Api, series: _Series) -> None:
        events = f"/api/v1/namespaces/{series.subject.get('namespace', 'default')}/events"
        if series.sent_count:
            repeat = {"count": series.count, "lastTimestamp": timestamp(series.last_at)}
            update = api.send("PATCH", f"{events}/{series.name}", repeat, patch=PatchType.MERGE)
            # The API server drops an Event after an hour.
            if await if_found(update) is not None:
                return
        try:
            await api.send("POST", events, self._event(series))
        except ApiError as error:
            # An earlier try arrived, though its answer did not.
            if error.status != HTTPStatus.CONFLICT:
                raise

    def _subject(self, notice: Notice | NodeNotice) -> dict[str, str]:
        if isinstance(notice, NodeNotice):
            # As in the kubelet's Events, the name stands for the UID, and kubectl looks for that.
            return {"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": self._node_name}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": notice.pod.namespace,
            "name": notice.pod.name,
            # For a mirror pod too: kubectl looks its Events up by the static pod's UID.
            "uid": notice.pod.uid,
            "fieldPath": _field_path(notice),
        }

    def _event(self, series: _Series) -> dict[str, object]:
        notice = series.notice
        return {
            "metadata": {"name": series.name},
            "involvedObject": series.subject,
            "type": "Warning" if isinstance(notice, NodeNotice) or notice.warning else "Normal",
            "reason": notice.kind,
            "message": notice.message[:_MAX_MESSAGE],
            "count": series.count,
            "firstTimestamp": timestamp(series.first_at),
            "lastTimestamp": timestamp(series.last_at),
            "source": {"component": "cpuwarden", "host": self._node_name},
        }


def _event_name(subject: str) -> str:
    return f"{subject[:_MAX_NAME_PREFIX].rstrip('.-')}.{time.time_ns():x}"


def _field_path(notice: Notice) -> str:
    if notice.container is None:
        return ""
    container = notice.pod.container(notice.container)
    field = "initContainers" if container and container.role is not Role.APP else "containers"
    return f"spec.{field}{{{notice.container}}}"
