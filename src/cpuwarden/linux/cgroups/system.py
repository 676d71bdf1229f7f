"""`systemCgroups`: gather the processes that sit loose in the top cgroup into a cgroup of their own."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cpuwarden.core.cgroups.names import from_the_top
from cpuwarden.linux.cgroups.fs import Cgroups, Hierarchy, make_cgroup, processes_in
from cpuwarden.linux.procfs import PROC, ProcessStat, read_stat

SYSTEMD_NOTE = "systemCgroups is ignored: systemd already keeps every process in a cgroup of its own"

_CONTROLLERS = ("cpuset", "cpu", "cpuacct", "memory")
# A process can fork between the listing and its move.
_ROUNDS = 5


def _is_daemon(process: ProcessStat) -> bool:
    return process.pid not in (1, os.getpid())


class SystemCgroup:
    """The path is used as given, under either driver. A controller that is not mounted is left out."""

    def __init__(
        self,
        cgroups: Cgroups,
        path: str,
        proc: Path = PROC,
        belongs: Callable[[ProcessStat], bool] = _is_daemon,
    ) -> None:
        self._cgroups = cgroups
        self._path = "/" + path.strip("/")
        self._proc = proc
        self._belongs = belongs
        self._kernel_threads: set[int] = set()
        mounted = (cgroups.hierarchies[name] for name in _CONTROLLERS if name in cgroups.hierarchies)
        self._hierarchies = list(dict.fromkeys(mounted))
        self._made: list[tuple[Hierarchy, str]] = []

    @property
    def created(self) -> bool:
        """Whether `sweep` made the cgroup, in every hierarchy."""
        return all((hierarchy, self._path) in self._made for hierarchy in self._hierarchies)

    def sweep(self) -> list[str]:
        """Move what has turned up since the last sweep, and return what went wrong."""
        if self._path == "/":
            return ["systemCgroups is the top cgroup, so there is nowhere to move its processes"]
        troubles: dict[int, str] = {}
        try:
            self._create()
            for _ in range(_ROUNDS):
                loose = self._loose() - troubles.keys()
                if not loose:
                    break
                troubles |= {pid: trouble for pid in sorted(loose) if (trouble := self._move(pid))}
        except OSError as error:
            return [f"cannot keep up the system cgroup {self._path}: {error}"]
        return list(troubles.values())

    def undo(self) -> list[str]:
        """Return its processes to the top and remove it, whoever made it; see `created`."""
        troubles = []
        for hierarchy in self._hierarchies:
            try:
                self._dissolve(hierarchy)
            except OSError as error:
                troubles.append(f"cannot remove the system cgroup {self._path}: {error}")
        while self._made:
            hierarchy, path = self._made.pop()
            with suppress(OSError):
                hierarchy.remove(path)
        return troubles

    def _dissolve(self, hierarchy: Hierarchy) -> None:
        if self._path == "/" or not hierarchy.exists(self._path):
            return
        for _ in range(_ROUNDS):
            for pid in processes_in(hierarchy, self._path) - {0}:
                with suppress(ProcessLookupError):
                    hierarchy.write("/", "cgroup.procs", str(pid))
        hierarchy.remove(self._path)

    def _create(self) -> None:
        for hierarchy in self._hierarchies:
            for path in from_the_top(self._path):
                if not hierarchy.exists(path) and (hierarchy, path) not in self._made:
                    self._made.append((hierarchy, path))
                make_cgroup(self._cgroups, hierarchy, path)

    def _loose(self) -> set[int]:
        """A process that somebody has put in a cgroup, in any of these hierarchies, stays there."""
        at_the_top = set.intersection(*(processes_in(hierarchy, "/") for hierarchy in self._hierarchies))
        # They are nearly all that is ever there, and reading each again would be the cost of every pass.
        self._kernel_threads &= at_the_top
        return {pid for pid in at_the_top - self._kernel_threads - {0} if self._is_movable(pid)}

    def _is_movable(self, pid: int) -> bool:
        stat = read_stat(pid, self._proc)
        if stat is not None and stat.kernel_thread:
            self._kernel_threads.add(pid)
            return False
        # The manager's children are containers on their way to their own cgroups.
        return stat is not None and not stat.zombie and stat.parent != os.getpid() and self._belongs(stat)

    def _move(self, pid: int) -> str | None:
        try:
            for hierarchy in self._hierarchies:
                hierarchy.write(self._path, "cgroup.procs", str(pid))
        except ProcessLookupError:
            return None
        except OSError as error:
            return f"cannot move process {pid} to {self._path}: {error.strerror}"
        return None
