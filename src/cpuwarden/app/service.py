"""What surrounds the loop in both `run` and `agent`: the socket, HTTP, signals and systemd's watchdog."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from cpuwarden.core.errors import WardenError
from cpuwarden.core.notices import Condition, Mode
from cpuwarden.formats.address import Address
from cpuwarden.formats.status import Report, Status
from cpuwarden.kubelet.handover import kubelet_checkpoint
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.systemd import notify_systemd
from cpuwarden.node.events import Counters
from cpuwarden.node.inputs import LiveTopology
from cpuwarden.node.loop import Loop
from cpuwarden.node.serve.socket import serve_status
from cpuwarden.node.snapshot import Snapshot

log = logging.getLogger(__name__)

_WATCHDOG_S = 5.0


class Service:
    def __init__(
        self, state_dir: Path, listen: Address | None, metrics_listen: Sequence[Address] = ()
    ) -> None:
        self.state_dir = state_dir
        self.topology = LiveTopology(FolderTree())
        self.counters = Counters()
        self.loop: Loop | None = None
        self.idle_status = Status(mode=Mode.OBSERVE, enforcement="none")
        """What `status` shows while there is no loop."""
        self.observe_reply: Callable[[str, float], None] = lambda method, seconds: None
        self._listen, self._metrics_listen = listen, metrics_listen

    def status(self) -> Status:
        return self.loop.status() if self.loop else self.idle_status

    async def serve(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Until `work` returns, or has ended after SIGTERM or SIGINT. Each such signal cancels it again."""
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(serve_status(self.state_dir, self._report))
            except OSError as error:
                # A full or read-only disk must not keep the node unmanaged.
                log.error("`status` will not work: no socket in %s: %s", self.state_dir, error.strerror)
            if self._listen or self._metrics_listen:
                await self._open_http(stack)
            # A full collection would walk every imported module, for tens of milliseconds inside some reply.
            gc.freeze()
            try:
                await self._supervise(work)
            except BaseExceptionGroup as group:
                raise _only_cause(group) from None

    async def _supervise(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        async with asyncio.TaskGroup() as group:
            task, events = group.create_task(work()), asyncio.get_running_loop()
            events.add_signal_handler(signal.SIGTERM, task.cancel)
            events.add_signal_handler(signal.SIGINT, task.cancel)
            events.add_signal_handler(
                signal.SIGHUP, lambda: self.loop.reload_settings() if self.loop else None
            )
            notify_systemd("READY=1")
            while not task.done():
                await asyncio.wait([task], timeout=_WATCHDOG_S)
                if self._is_healthy():
                    notify_systemd("WATCHDOG=1")

    async def _open_http(self, stack: AsyncExitStack) -> None:
        # These two cost 15 MiB, which only a node that listens should pay.
        from cpuwarden.node.serve.http import node_routes, public_routes, serve_http
        from cpuwarden.node.serve.metrics import Metrics

        metrics = Metrics(self.counters, self._look)
        self.observe_reply = metrics.observe_reply
        public = public_routes(self._is_healthy, self._why_not_ready, metrics)
        for address, flag, routes in (
            (self._listen, "--listen", [*public, *node_routes(self.status, self.topology)]),
            *((it, "--metrics-listen", public) for it in dict.fromkeys(self._metrics_listen)),
        ):
            if address:
                await stack.enter_async_context(serve_http(address, flag, routes))

    def _look(self) -> tuple[Snapshot | None, Sequence[Condition]]:
        snapshot = self.loop.snapshot if self.loop else None
        return snapshot, snapshot.conditions if snapshot else self.idle_status.conditions

    def _is_healthy(self) -> bool:
        return self.loop is None or self.loop.healthy

    def _why_not_ready(self) -> str:
        """Ids alone, since a message can name pods."""
        snapshot, conditions = self._look()
        if snapshot and snapshot.ready:
            return ""
        return f"not ready: {', '.join(dict.fromkeys(it.id for it in conditions)) or 'still starting'}"

    def _report(self) -> Report:
        status = self.status()
        if self.loop is None or not status.ready:
            return Report(status)
        if status.mode is not Mode.MANAGE:
            problem = (
                f"the agent's mode is {status.mode}, so it has no grants of its own to hand to a kubelet"
            )
            return Report(status, checkpoint_problem=problem)
        try:
            return Report(status, kubelet_checkpoint(self.loop.manager.snapshot.assignments))
        except WardenError as error:
            return Report(status, checkpoint_problem=str(error))


def _only_cause(error: BaseException) -> BaseException:
    """Task groups wrap an error, which would then not reach the operator as a plain message."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
