"""The one time limit of a reply. Everything on the reply's path that can wait takes its share from it."""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, suppress


async def wait_at_most(seconds: float, awaitable: Awaitable[object]) -> None:
    # Before Python 3.12, `asyncio.wait_for` can swallow a cancellation.
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaitable


class Clock:
    """The ways in which time passes for a deadline."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, future: Future[None], seconds: float) -> None:
        wait([future], seconds)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[object]:
        return asyncio.timeout(seconds)


CLOCK = Clock()


class Deadline:
    def __init__(self, seconds: float, clock: Clock = CLOCK) -> None:
        self._clock = clock
        self._end = clock.now() + seconds

    @property
    def left_s(self) -> float:
        return max(self._end - self._clock.now(), 0.0)

    @property
    def passed(self) -> bool:
        return self._clock.now() >= self._end

    def share(self, fraction: float) -> "Deadline":
        """An earlier deadline, for one step that must leave time for the next."""
        return Deadline(self.left_s * fraction, self._clock)

    def wait(self, future: Future[None]) -> None:
        """Block until another thread's work is done, or the time is up."""
        self._clock.wait(future, self.left_s)

    def timeout(self) -> AbstractAsyncContextManager[object]:
        return self._clock.timeout(self.left_s)


class Backoff:
    """Waits for a thread's jobs, but not while it is stuck in one that has already outlasted a wait."""

    def __init__(self) -> None:
        self._awaited: Future[None] | None = None

    def wait(self, job: Future[None] | None, deadline: Deadline) -> None:
        stuck = self._awaited is not None and not self._awaited.done()
        if job and not (job.done() or stuck or deadline.passed):
            self._awaited = job
            deadline.wait(job)
