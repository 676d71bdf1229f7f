"""The manager's end of a supervisor: starting one, finding those that survived, and watching them."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cpuwarden.linux import procfs
from cpuwarden.linux.procfs import ProcessId
from cpuwarden.runtimes.deadline import wait_at_most
from cpuwarden.runtimes.process import supervisor as script

KILLED = 128 + signal.SIGKILL

_KILL_PATIENCE_S = 5.0
_INTERPRETER_FLAGS = ["-I", "-S"]
_SCRIPT = Path(script.__file__)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a container, as its supervisor's command line gives it."""

    status_file: Path
    instance_id: str
    restarts: int


@dataclass(frozen=True, slots=True)
class Outcome:
    attempt: Attempt
    exit_code: int
    message: str = ""


class Supervisor:
    def __init__(self, attempt: Attempt, process: ProcessId, pidfd: int) -> None:
        self.attempt = attempt
        self.process = process
        self._pidfd: int | None = pidfd
        self._ended = asyncio.Event()
        asyncio.get_running_loop().add_reader(pidfd, self._on_end)

    @staticmethod
    def adopt(attempt: Attempt, process: ProcessId) -> "Supervisor | None":
        pidfd = procfs.open_pidfd(process)
        return None if pidfd is None else Supervisor(attempt, process, pidfd)

    def send(self, number: int) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    async def ended(self) -> None:
        await self._ended.wait()

    async def stop(self, deadline: float) -> None:
        """SIGTERM now, and SIGKILL at `deadline` on the event loop's clock."""
        self.send(script.STOP)
        await wait_at_most(deadline - asyncio.get_running_loop().time(), self.ended())
        self.send(script.KILL)
        await wait_at_most(_KILL_PATIENCE_S, self.ended())
        self.send(signal.SIGKILL)

    def finish(self) -> Outcome:
        """Call once it has ended."""
        outcome = read_outcome(self.attempt.status_file)
        if outcome is None or outcome.attempt != self.attempt:
            outcome = _lost(self.attempt)
        if outcome == _lost(self.attempt):
            procfs.kill_session(self.process)
        return outcome

    def _on_end(self) -> None:
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None
        self._ended.set()


class HeldSupervisor(Supervisor):
    """A child of this process, which starts nothing before `release`."""

    def __init__(self, attempt: Attempt) -> None:
        arguments = [str(attempt.status_file), attempt.instance_id, str(attempt.restarts)]
        self._socket, theirs = socket.socketpair()
        try:
            with theirs:
                # A session of its own keeps Ctrl-C, which is meant for the manager, away from it.
                self._child = subprocess.Popen(
                    [sys.executable, *_INTERPRETER_FLAGS, str(_SCRIPT), *arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            pidfd = os.pidfd_open(self._child.pid)
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        # Until it is reaped, a child is in /proc.
        process = procfs.identify(self._child.pid) or ProcessId(self._child.pid, 0, "")
        super().__init__(attempt, process, pidfd)

    async def ready(self) -> None:
        if await asyncio.get_running_loop().sock_recv(self._socket, 1) != script.READY:
            raise ChildProcessError(f"{sys.executable} could not run {_SCRIPT}")

    async def release(self, orders: Mapping[str, object]) -> bool:
        """Start the workload, and say whether its program is now running."""
        loop = asyncio.get_running_loop()
        with self._socket:
            try:
                await loop.sock_sendall(self._socket, marshal.dumps(dict(orders)))
                self._socket.shutdown(socket.SHUT_WR)
                return not await loop.sock_recv(self._socket, 4096)
            except ConnectionError:
                return False

    def dismiss(self) -> None:
        self._socket.close()
        self.send(signal.SIGKILL)

    def finish(self) -> Outcome:
        outcome = super().finish()
        exit_code = self._child.wait()
        # On a full disk the exit status is the only record.
        return (
            outcome if exit_code < 0 or exit_code == outcome.exit_code else Outcome(self.attempt, exit_code)
        )


def read_outcome(status_file: Path) -> Outcome | None:
    """How a container's last run ended, given that its supervisor is gone."""
    try:
        line = status_file.read_text(encoding="utf-8", errors="replace")
        version, instance_id, restarts, exit_code, message = line.split(" ", 4)
        if int(version) != script.STATUS_VERSION or not instance_id.replace("-", "").isalnum():
            return None
        attempt = Attempt(status_file, instance_id, int(restarts))
        if exit_code == script.STILL_RUNNING:
            return _lost(attempt)
        return Outcome(attempt, int(exit_code), message.strip())
    except (OSError, ValueError):
        return None


def find_supervisors(pods_dir: Path) -> dict[Attempt, ProcessId]:
    """The live supervisors of a state directory.

    They are known by their command lines, not by saved pids, so neither a reused pid nor a lost or
    unwritten record can mislead.
    """
    found = {}
    boot_id = procfs.boot_id()
    for stat in procfs.all_processes():
        # A workload that has not yet executed its program has the same command line, but leads no session.
        if stat.session == stat.pid and not stat.zombie:
            attempt = _attempt_of(procfs.command_line(stat.pid))
            is_here = attempt is not None and attempt.status_file.parent.parent == pods_dir
            if attempt and is_here and procfs.real_uid(stat.pid) == os.getuid():
                found[attempt] = ProcessId(stat.pid, stat.start_ticks, boot_id)
    return found


def _attempt_of(argv: list[str]) -> Attempt | None:
    match argv:
        case [_, *flags, program, status_file, instance_id, restarts] if flags == _INTERPRETER_FLAGS:
            if Path(program).name == _SCRIPT.name and restarts.isdecimal():
                return Attempt(Path(status_file), instance_id, int(restarts))
    return None


def _lost(attempt: Attempt) -> Outcome:
    return Outcome(attempt, KILLED, "its supervisor ended without leaving an exit status")
