"""How busy each CPU has been, from `/proc/stat`."""

import re

from cpuwarden.linux.filetree import FileTree

_CPU_LINE = re.compile(r"^cpu(\d+) +([\d ]+)$", re.MULTILINE)


class CpuLoad:
    def __init__(self, tree: FileTree) -> None:
        self._tree = tree
        self._last = self._ticks()

    def since_last(self) -> dict[int, float]:
        """Each CPU's busy share, from 0 to 1, since the previous call."""
        before, self._last = self._last, self._ticks()
        load = {}
        for cpu in before.keys() & self._last.keys():
            busy, total = (now - then for now, then in zip(self._last[cpu], before[cpu], strict=True))
            load[cpu] = min(max(busy / total, 0.0), 1.0) if total > 0 else 0.0
        return load

    def _ticks(self) -> dict[int, tuple[int, int]]:
        ticks = {}
        for cpu, counters in _CPU_LINE.findall(self._tree.read("/proc/stat") or ""):
            # The columns after `steal` count guest time, which `user` and `nice` already include.
            user, nice, system, idle, iowait, irq, softirq, steal, *_ = map(int, counters.split())
            busy = user + nice + system + irq + softirq
            ticks[int(cpu)] = busy, busy + idle + iowait + steal
        return ticks
