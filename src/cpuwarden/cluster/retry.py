"""Waiting and trying again, for work that must outlast the API server's faults and our own."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from cpuwarden.cluster.client import ApiError

_log = logging.getLogger(__name__)

_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0

_Answer = TypeVar("_Answer")


class Retry:
    """Trying again for ever, more and more slowly, while saying so only once."""

    def __init__(self, task: str) -> None:
        """`task` completes the words "cannot ..."."""
        self._task = task
        self._delay_s = _FIRST_DELAY_S
        self._logged: set[int | None] = set()

    def log_once(self, error: ApiError, remedy: str = "") -> None:
        # A message may hold a port or a name that varies, so faults are told apart by status.
        if error.status not in self._logged:
            self._logged.add(error.status)
            _log.warning("cannot %s: %s%s", self._task, error, remedy and f"; {remedy}")

    def next_delay_s(self, error: ApiError | None = None) -> float:
        # The jitter keeps a cluster's agents from coming back to a restarted server all at once.
        delay_s = self._delay_s * random.uniform(0.5, 1)
        self._delay_s = min(self._delay_s * 2, _LONGEST_DELAY_S)
        return delay_s + (error.retry_after_s if error else 0)

    async def wait_after(self, error: ApiError) -> None:
        self.log_once(error)
        await asyncio.sleep(self.next_delay_s(error))

    def succeeded(self) -> None:
        if self._logged:
            _log.info("can %s again", self._task)
        self._logged.clear()
        self._delay_s = _FIRST_DELAY_S


async def retried(task: str, call: Callable[[], Awaitable[_Answer]]) -> _Answer:
    """Until the call succeeds. Even a refusal is tried again, since a role may be bound at any time."""
    retry = Retry(task)
    while True:
        try:
            return await call()
        except ApiError as error:
            await retry.wait_after(error)


async def outlive_faults(task: str, work: Callable[[], Awaitable[None]]) -> None:
    """For work that handles the API server's faults itself: start it again after one of our own."""
    retry, logged = Retry(task), set()
    while True:
        try:
            return await work()
        except Exception as error:
            if type(error) not in logged:
                _log.exception("cannot %s", task)
            logged.add(type(error))
            await asyncio.sleep(retry.next_delay_s())


async def wait_for_event(event: asyncio.Event, at_most_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most_s):
            await event.wait()
