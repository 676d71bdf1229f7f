"""The kernel's counters of CPU time, for CPUs and for cgroups. All times are in seconds."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cpuwarden.core.cgroups.names import CRUN_CHILD
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.linux.cgroups.mounts import CgroupMount
from cpuwarden.linux.filetree import FileTree

STAT_UNIT_S = 1 / os.sysconf("SC_CLK_TCK")

_CPU_LINE = re.compile(r"^cpu(\d+)((?: +\d+){8})", re.MULTILINE)
_COUNTER = re.compile(r"^(\w+) (\d+)$", re.MULTILINE)
# A running task's time reaches its cgroup at each tick: every 10 ms at the most, but on a `nohz_full` CPU
# only about once a second.
_TICK_S = 0.01
_REMOTE_TICK_S = 1.2


class CpuTime(NamedTuple):
    unused: float
    """Idle, waiting for I/O, or stolen. Idle time is timed, where user and system time are sampled."""
    interrupts: float
    """Sampled at the tick, unless the kernel has CONFIG_IRQ_TIME_ACCOUNTING."""
    stolen: float
    """Taken by the hypervisor."""


@dataclass(frozen=True)
class CpuTimes:
    at: float
    by_cpu: Mapping[int, CpuTime]

    def total(self, cpus: CpuSet) -> CpuTime | None:
        """None if one of them is offline."""
        if not cpus or any(cpu not in self.by_cpu for cpu in cpus):
            return None
        return CpuTime(*map(sum, zip(*(self.by_cpu[cpu] for cpu in cpus), strict=True)))

    def load_since(self, earlier: "CpuTimes") -> dict[int, float]:
        """Each CPU's busy share, from 0 to 1."""
        both, elapsed = self.by_cpu.keys() & earlier.by_cpu.keys(), self.at - earlier.at
        unused = {cpu: (self.by_cpu[cpu].unused - earlier.by_cpu[cpu].unused) / elapsed for cpu in both}
        return {cpu: min(max(1 - share, 0.0), 1.0) for cpu, share in unused.items()}


class Usage(NamedTuple):
    """A container's CPUs and its cgroups at one moment."""

    others: float | None
    """The CPUs' busy time less the container's own, from no particular start. None if that is not counted."""
    own: float | None
    interrupts: float
    stolen: float
    throttled_periods: int
    throttled: float
    skew: float
    """How far `others` may be off because its parts were not read at once."""


def read_cpu_times(tree: FileTree) -> CpuTimes:
    at, by_cpu = time.monotonic(), {}
    for cpu, columns in _CPU_LINE.findall(tree.read("/proc/stat") or ""):
        idle, iowait, irq, softirq, steal = (int(column) * STAT_UNIT_S for column in columns.split()[3:])
        by_cpu[int(cpu)] = CpuTime(idle + iowait + steal, irq + softirq, steal)
    return CpuTimes(at, by_cpu)


def times_interrupts(tree: FileTree) -> bool:
    """Whether their time is kept out of the tasks'. If it is only sampled, hard ones get none."""
    return any(int(columns.split()[5]) for _, columns in _CPU_LINE.findall(tree.read("/proc/stat") or ""))


def read_usage(
    tree: FileTree, mounts: Mapping[str, CgroupMount], times: CpuTimes, cpus: CpuSet, cgroup: str, pod: str
) -> Usage | None:
    """None if the container or one of its CPUs is gone."""
    cpu, total = mounts.get("cpu", mounts["cpuset"]), times.total(cpus)
    # Throttling is counted only in the cgroup whose quota caused it.
    stats = [_counters(tree, cpu.folder(path)) for path in (cgroup, pod, cgroup + CRUN_CHILD)]
    if total is None or not stats[0]:
        return None
    own = None
    if "usage_usec" in stats[0]:
        own = stats[0]["usage_usec"] / 1e6
    elif "cpuacct" in mounts and (text := tree.read(f"{mounts['cpuacct'].folder(cgroup)}/cpuacct.usage")):
        own = int(text) / 1e9
    return Usage(
        others=None if own is None else times.at * len(cpus) - total.unused - own,
        own=own,
        interrupts=total.interrupts,
        stolen=total.stolen,
        throttled_periods=sum(stat.get("nr_throttled", 0) for stat in stats),
        throttled=sum(it.get("throttled_usec", 0) / 1e6 + it.get("throttled_time", 0) / 1e9 for it in stats),
        skew=(time.monotonic() - times.at) * len(cpus),
    )


def resolution(cpus: CpuSet, tickless: CpuSet) -> float:
    """How far two readings of `Usage.others` can differ by rounding alone, however far apart they are."""
    return len(cpus) * (3 * STAT_UNIT_S + _TICK_S) + len(cpus & tickless) * _REMOTE_TICK_S


def _counters(tree: FileTree, folder: str | None) -> dict[str, int]:
    text = folder and tree.read(f"{folder}/cpu.stat")
    return {name: int(value) for name, value in _COUNTER.findall(text or "")}
