"""Processes as `/proc` shows them. One that ends while it is being read counts as absent."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc")

_PF_KTHREAD = 0x00200000


@dataclass(frozen=True, slots=True)
class ProcessStat:
    pid: int
    parent: int
    session: int
    zombie: bool
    kernel_thread: bool
    start_ticks: int
    """Clock ticks from boot to its start."""


@dataclass(frozen=True, slots=True)
class ProcessId:
    """Names one process for ever, where a pid alone is given out again."""

    pid: int
    start_ticks: int
    boot_id: str


def read_stat(pid: int, proc: Path = PROC) -> ProcessStat | None:
    try:
        with open(f"{proc}/{pid}/stat", "rb", buffering=0) as file:
            line = file.read()
    except OSError:
        return None
    # The command name may hold spaces and brackets, so fields are counted from its last bracket.
    fields = line.rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    return ProcessStat(
        pid,
        parent=int(fields[1]),
        session=int(fields[3]),
        zombie=fields[0] in (b"Z", b"X"),
        kernel_thread=bool(int(fields[6]) & _PF_KTHREAD),
        start_ticks=int(fields[19]),
    )


def all_processes(proc: Path = PROC) -> list[ProcessStat]:
    stats = (read_stat(pid, proc) for pid in _numbered(proc))
    return [stat for stat in stats if stat is not None]


def descendants(pid: int, proc: Path = PROC) -> list[int]:
    """The process and all below it, parents first; empty if it has ended."""
    return process_trees([pid], proc)[pid]


def process_trees(tops: Iterable[int], proc: Path = PROC) -> dict[int, list[int]]:
    """`descendants` of several processes, for the price of one walk through `/proc`."""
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


def _numbered(folder: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
