"""Trying again for ever, more and more slowly, while saying so only once."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cpuwarden.cluster.api import ApiError

_log = logging.getLogger(__name__)

_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0


class Retry:
    def __init__(self, task: str) -> None:
        """`task` completes the words "cannot ..."."""
        self._task = task
        self._delay_s = _FIRST_DELAY_S
        self._logged: set[int | None] = set()

    def log_once(self, error: ApiError) -> None:
        # A message may hold a port or a name that varies, so faults are told apart by status.
        if error.status not in self._logged:
            self._logged.add(error.status)
            _log.warning("cannot %s: %s", self._task, error)

    async def wait_after(self, error: ApiError) -> None:
        self.log_once(error)
        await self.wait()

    async def wait(self) -> None:
        # The jitter keeps a cluster's agents from coming back to a restarted server all at once.
        await asyncio.sleep(self._delay_s * random.uniform(0.5, 1))
        self._delay_s = min(self._delay_s * 2, _LONGEST_DELAY_S)

    def succeeded(self) -> None:
        if self._logged:
            _log.info("can %s again", self._task)
        self._logged.clear()
        self._delay_s = _FIRST_DELAY_S


async def outlive_faults(task: str, work: Callable[[], Awaitable[None]]) -> None:
    """For work that handles the API server's faults itself: start it again after one of our own."""
    retry, logged = Retry(task), False
    while True:
        try:
            return await work()
        except Exception:
            if not logged:
                _log.exception("cannot %s", task)
            logged = True
            await retry.wait()


async def wait_for_event(event: asyncio.Event, at_most_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most_s):
            await event.wait()
