"""Processes as `/proc` shows them. A process that ends while it is read counts as absent."""

import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cpuwarden.core.cpuset import MAX_CPU_ID

PROC = Path("/proc")

_PF_KTHREAD = 0x00200000
_PF_NO_SETAFFINITY = 0x04000000
_PIDFDS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class ProcessStat:
    pid: int
    parent: int
    session: int
    zombie: bool
    kernel_thread: bool
    start_ticks: int
    """Clock ticks from boot to its start."""
    name: str = ""
    bound: bool = False
    """Only the kernel can change its affinity."""


@dataclass(frozen=True, slots=True)
class ProcessId:
    """Names one process for ever, where a pid alone is given out again."""

    pid: int
    start_ticks: int
    boot_id: str


def read_stat(pid: int, proc: Path = PROC) -> ProcessStat | None:
    # The command name may hold spaces and brackets, so fields are counted from its last bracket.
    head, _, tail = _read(pid, "stat", proc).rpartition(b")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return ProcessStat(
        pid,
        parent=int(fields[1]),
        session=int(fields[3]),
        zombie=fields[0] in (b"Z", b"X"),
        kernel_thread=bool(int(fields[6]) & _PF_KTHREAD),
        start_ticks=int(fields[19]),
        name=head.partition(b"(")[2].decode(errors="replace"),
        bound=bool(int(fields[6]) & _PF_NO_SETAFFINITY),
    )


def all_processes(proc: Path = PROC) -> list[ProcessStat]:
    stats = (read_stat(pid, proc) for pid in _numbered(proc))
    return [stat for stat in stats if stat is not None]


def process_trees(tops: Iterable[int], proc: Path = PROC) -> dict[int, list[int]]:
    """Each process and all below it, parents first; empty for one that has ended."""
    # The `children` files would be cheaper, but many kernels are built without them.
    parents = {stat.pid: stat.parent for stat in all_processes(proc)}
    children = defaultdict(list)
    for pid, parent in parents.items():
        children[parent].append(pid)
    trees = {}
    for top in tops:
        tree = [top] if top in parents else []
        for pid in tree:
            tree.extend(child for child in children[pid] if child != top)
        trees[top] = tree
    return trees


def threads(pid: int, proc: Path = PROC) -> list[int]:
    return _numbered(proc / str(pid) / "task")


def command_line(pid: int) -> list[str]:
    return [os.fsdecode(word) for word in _read(pid, "cmdline").split(b"\0")[:-1]]


def membership(pid: int) -> str:
    """The text of its `cgroup` file."""
    return os.fsdecode(_read(pid, "cgroup"))


def real_uid(pid: int) -> int | None:
    uids = _read(pid, "status").partition(b"\nUid:")[2].split(maxsplit=1)
    return int(uids[0]) if uids else None


def forget_affinity(pid: int) -> None:
    """Let a process use its whole cpuset. Since Linux 6.2 an inherited mask outlasts a change of cgroup."""
    os.sched_setaffinity(pid, range(MAX_CPU_ID + 1))


def boot_id(proc: Path = PROC) -> str:
    try:
        return (proc / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def identify(pid: int) -> ProcessId | None:
    stat = read_stat(pid)
    return None if stat is None else ProcessId(pid, stat.start_ticks, boot_id())


def open_pidfd(process: ProcessId) -> int | None:
    """A descriptor for that very process, or None if it is gone, whoever has its pid now."""
    try:
        descriptor = os.pidfd_open(process.pid)
    except (ProcessLookupError, FileNotFoundError):
        return None
    except OSError:
        # A pid that has become a thread's id is refused with EINVAL.
        if identify(process.pid) != process:
            return None
        raise
    # Checked after opening: from here on the descriptor cannot come to mean another process.
    if identify(process.pid) != process:
        os.close(descriptor)
        return None
    return descriptor


def kill_listed(list_pids: Callable[[], set[int]]) -> bool:
    """Send SIGKILL to the processes that are listed, and say whether there were any.

    Each is opened and then looked up again, so a pid that passes to a stranger meanwhile is spared.
    """
    pids = sorted(list_pids() - {0})
    for start in range(0, len(pids), _PIDFDS_AT_ONCE):
        opened = {}
        try:
            for pid in pids[start : start + _PIDFDS_AT_ONCE]:
                with suppress(ProcessLookupError, FileNotFoundError):
                    opened[pid] = os.pidfd_open(pid)
            for pid in list_pids() & opened.keys():
                with suppress(ProcessLookupError, PermissionError):
                    signal.pidfd_send_signal(opened[pid], signal.SIGKILL)
        finally:
            for descriptor in opened.values():
                os.close(descriptor)
    return bool(pids)


def kill_session(leader: ProcessId) -> None:
    """End what is left of the session of a process that has just ended."""
    # A session's id is not given out again while it has members; if the pid is in use, it had none.
    if identify(leader.pid) in (None, leader):
        kill_listed(
            lambda: {each.pid for each in all_processes() if each.session == leader.pid and not each.zombie}
        )


def _read(pid: int, name: str, proc: Path = PROC) -> bytes:
    try:
        with open(f"{proc}/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _numbered(folder: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
