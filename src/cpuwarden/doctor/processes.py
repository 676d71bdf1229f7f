"""Where processes and interrupts may run. Environments are never read."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.doctor.facts import Interrupt, Process, UnknownError
from cpuwarden.linux.cgroups.mounts import cgroup_of, effective_cpus, read_mounts
from cpuwarden.linux.filetree import FileTree
from cpuwarden.linux.sysfs import read_cpu_list, read_cpu_mask

_KTHREADD = 2
_STATUS_LINE = re.compile(r"^(Name|State|Pid|PPid|Uid|Kthread|Cpus_allowed_list):[ \t]*(.*)$", re.MULTILINE)
_ID = re.compile(r"[0-9]{1,9}")


def read_processes(tree: FileTree) -> list[Process]:
    """By pid, without kernel threads and without this process."""
    mount = read_mounts(tree).get("cpuset")

    @cache
    def cpuset_of(cgroup: str) -> CpuSet:
        return (mount and effective_cpus(tree, mount, cgroup)) or NO_CPUS

    pids = _ids(tree, "/proc")
    if not pids:
        raise UnknownError("this machine's files list no processes")
    # A dump may have only some processes. Only a live /proc has an `environ`.
    if pids[0] != 1 and tree.exists("/proc/self/environ"):
        raise UnknownError("/proc hides other users' processes; run as root")
    own_pid = read_status(tree, "/proc/self").get("Pid")
    # In a PID namespace, pid 2 is an ordinary process.
    has_kthreadd = read_status(tree, f"/proc/{_KTHREADD}").get("Name") == "kthreadd"
    found = (_read_process(tree, pid, cpuset_of) for pid in pids if str(pid) != own_pid)
    return [
        process
        for process in found
        if process and not (has_kthreadd and _KTHREADD in (process.pid, process.parent))
    ]


def read_status(tree: FileTree, folder: str) -> Mapping[str, str]:
    return dict(_STATUS_LINE.findall(tree.read(f"{folder}/status") or ""))


def command_line(tree: FileTree, process: Process) -> list[str]:
    return (tree.read(f"/proc/{process.pid}/cmdline") or "").split("\0")


def option_values(argv: Sequence[str], *names: str) -> Iterator[str]:
    for word, following in pairwise([*argv, ""]):
        name, equals, value = word.partition("=")
        if name in names:
            yield value if equals else following


def read_interrupts(tree: FileTree) -> list[Interrupt]:
    interrupts = []
    for number in _ids(tree, "/proc/irq"):
        folder = f"/proc/irq/{number}"
        cpus = read_cpu_list(tree, f"{folder}/smp_affinity_list") or read_cpu_mask(
            tree, f"{folder}/smp_affinity"
        )
        if cpus:
            interrupts.append(Interrupt(number, ", ".join(tree.folders(folder)), cpus))
    return interrupts


def _ids(tree: FileTree, folder: str) -> list[int]:
    return sorted(int(name) for name in tree.names(folder) if _ID.fullmatch(name))


def _read_process(tree: FileTree, pid: int, cpuset_of: Callable[[str], CpuSet]) -> Process | None:
    status = read_status(tree, f"/proc/{pid}")
    if not status or status.get("State", "").startswith("Z") or status.get("Kthread") == "1":
        return None
    cgroup = cgroup_of(tree.read(f"/proc/{pid}/cgroup") or "", "cpuset") or "/"
    if cgroup.startswith("/.."):
        # Nothing then tells a pod's process from the host's.
        raise UnknownError("this container has a cgroup namespace of its own; run it privileged")
    cpuset, affinity = cpuset_of(cgroup), _affinity(status)
    # No thread can have more than the cpuset, so most processes need only the one file.
    if not cpuset or not cpuset <= affinity:
        for thread in _ids(tree, f"/proc/{pid}/task"):
            affinity |= _affinity(read_status(tree, f"/proc/{pid}/task/{thread}"))
    parent = status.get("PPid", "")
    return Process(
        pid, int(parent) if _ID.fullmatch(parent) else 0, status.get("Name", ""), cgroup, affinity, cpuset
    )


def _affinity(status: Mapping[str, str]) -> CpuSet:
    try:
        return CpuSet.parse(status.get("Cpus_allowed_list", ""))
    except InputError:
        return NO_CPUS
