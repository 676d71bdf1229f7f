"""`isolateHost` in the top cgroup, which has no cpuset to narrow: kernel threads leave by their affinity.

The kernel changes these masks too. Before Linux 7.0, each change of a partition gives a thread every CPU
outside the partitions, within the affinity that it was last given. None of that is somebody's choice.
"""

import errno
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from cpuwarden.core.cgroups.names import CgroupNames, ancestors
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId
from cpuwarden.core.settings import Settings
from cpuwarden.core.topology import Topology
from cpuwarden.linux.cgroups.cpuset import effective_cpus
from cpuwarden.linux.cgroups.fs import Cgroups, processes_in
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.procfs import ProcessStat
from cpuwarden.linux.sysfs import listed_cpus
from cpuwarden.linux.threads import Threads
from cpuwarden.node.enforce.controller import Release
from cpuwarden.node.enforce.host import whole_machine
from cpuwarden.node.enforce.journal import Journal, MaskController, SavedMask, UndoJournal

_KTHREADD = 2
_MOST_NAMES = 40
# Workers and interrupts' threads come and go, and a worker's name changes with its work.
_FAMILY = re.compile(r"kworker/[uR]|irq/")

_Affinities = Mapping[ProcessStat, CpuSet]


class KernelThreads(MaskController):
    setting, subject, condition = "isolateHost", "kernel threads", ConditionId.HOST_NOT_ISOLATED

    def __init__(
        self,
        journal: UndoJournal,
        cgroups: Cgroups,
        names: CgroupNames | None,
        threads: Threads,
        root: Path = Path("/"),
    ) -> None:
        self._journal = Journal(journal, "threads")
        self._cgroups = cgroups
        self._above_pods = ancestors(names.kubepods) if names else ["/"]
        self._threads = threads
        self._root = root
        self._known: dict[int, ProcessStat] = {}
        self._per_cpu: set[int] = set()
        self._usual_masks: list[CpuSet] = []
        self._intruders: set[ProcessStat] = set()

    def is_on(self, settings: Settings) -> bool:
        return settings.isolate_host

    def isolate(self, settings: Settings, topology: Topology, exclusive: CpuSet) -> list[str]:
        """It runs with no CPU exclusive too, to see the originals before a partition wipes them."""
        self._journal.load()
        self._usual_masks = [topology.online - topology.isolated, *topology.numa.values()]
        found, reachable = self._look()
        failures = self._converge(found, reachable, exclusive, topology.isolated)
        left = {it: cpus for it, cpus in found.items() if not cpus.isdisjoint(exclusive)}
        bound = [it for it, cpus in left.items() if it.kernel_thread and it.bound and len(cpus) > 1]
        self.limits = [_bound(bound, settings)] if bound else []
        return failures + self._loose_processes({it for it in left if not it.kernel_thread})

    def restore(self) -> list[str]:
        self._journal.load()
        if self._journal.is_empty:
            return []
        failures = self._converge(*self._look(), NO_CPUS, NO_CPUS)
        # From Linux 7.0 on, a kernel thread gets nothing back when a partition ends, so that is awaited.
        if not failures and whole_machine(self._cgroups) <= self._reachable():
            self._forget()
        return failures

    def release(self, run: Release) -> None:
        failures_before = len(run.failures)
        super().release(run)
        if len(run.failures) == failures_before and not self._journal.is_empty:
            # Only somebody else's partitions are left, and nobody stays to see them end.
            with suppress(OSError):
                self._forget()

    def _forget(self) -> None:
        self._journal.masks.clear()
        self._journal.save()

    def _reachable(self) -> CpuSet:
        return effective_cpus(self._cgroups, "/") or NO_CPUS

    def _look(self) -> tuple[_Affinities, CpuSet]:
        """The processes that no host cpuset holds, and the top cgroup's CPUs at that same moment."""
        pids = set().union(*(processes_in(self._cgroups.cpuset, path) for path in self._above_pods)) - {0}
        self._per_cpu &= pids
        # What makes a kernel thread is settled at its birth, so only new ones are looked up.
        stats = (self._known.get(pid) or self._threads.stat(pid) for pid in sorted(pids - self._per_cpu))
        alive = [stat for stat in stats if stat is not None and not stat.zombie]
        self._known = {stat.pid: stat for stat in alive if stat.kernel_thread}
        reachable = self._reachable()
        while True:
            found = {}
            for stat in alive:
                with suppress(ProcessLookupError):
                    found[stat] = self._threads.affinity(stat.pid)
            before, reachable = reachable, self._reachable()
            if before == reachable:
                break
        # They are most of a large machine's threads.
        self._per_cpu |= {it.pid for it, cpus in found.items() if _is_per_cpu(it, cpus)}
        return found, reachable

    def _converge(
        self, found: _Affinities, reachable: CpuSet, exclusive: CpuSet, isolated: CpuSet
    ) -> list[str]:
        masks = self._journal.masks
        movable = {it: cpus for it, cpus in found.items() if it.kernel_thread and not it.bound}
        for gone in masks.keys() - map(_key, movable):
            del masks[gone]
        kthreadd = next((masks.get(_key(it)) for it in movable if it.pid == _KTHREADD), None)
        moves = {}
        for thread, current in movable.items():
            saved = masks.get(_key(thread))
            if saved is None or not _is_ours_or_the_kernels(saved, current, reachable):
                saved = self._remember(current, reachable, kthreadd)
            target = _target(saved.original, reachable, exclusive, isolated)
            # A partition may have moved it already, but only an affinity keeps it so through the next one.
            is_there = target in saved.expected and target & reachable <= current <= target
            if not is_there and target & reachable:
                moves[thread] = target
            if not is_there or current not in saved.expected:
                saved = replace(saved, expected=saved.expected | {current, target})
            masks[_key(thread)] = saved
        self._journal.save()
        failures = [it for thread, cpus in moves.items() if (it := self._move(thread, cpus))]
        # What is on disk already covers these moves.
        with suppress(OSError):
            self._journal.save()
        return failures[:1]

    def _remember(self, found: CpuSet, reachable: CpuSet, kthreadd: SavedMask | None) -> SavedMask:
        """A mask can lack CPUs that are offline or in a partition, or that it inherited the lack of."""
        usual, hidden = [listed_cpus(FolderTree(self._root), "possible"), *self._usual_masks], NO_CPUS
        if kthreadd is not None:
            usual.insert(0, kthreadd.original)
            hidden = CpuSet.union(kthreadd.original - cpus for cpus in kthreadd.expected)
        visible = reachable - hidden
        fitting = (cpus for cpus in usual if cpus & visible and cpus & visible <= found <= cpus)
        original = next(fitting, found)
        expected = {found, original} if original & reachable <= found else {found}
        return SavedMask(original, original, frozenset(expected))

    def _move(self, thread: ProcessStat, cpus: CpuSet) -> str | None:
        now = self._threads.stat(thread.pid)
        # The kernel binds a thread just after its birth, and a pid is given out again.
        if now is None or now.bound or now.start_ticks != thread.start_ticks:
            self._known.pop(thread.pid, None)
            return None
        try:
            self._threads.set_affinity(thread.pid, cpus)
            expected = frozenset([cpus, self._threads.affinity(thread.pid)])
        except OSError as error:
            if error.errno == errno.ESRCH:
                return None
            return f"cannot give kernel threads such as {thread.name} the CPUs {cpus}: {error.strerror}"
        masks = self._journal.masks
        masks[_key(thread)] = replace(masks[_key(thread)], expected=expected)
        return None

    def _loose_processes(self, intruders: set[ProcessStat]) -> list[str]:
        """They get no affinity, since their children would keep it, containers too."""
        # The kernel's helpers, such as modprobe, are gone by the next pass.
        lasting, self._intruders = intruders & self._intruders, intruders
        if not lasting:
            return []
        return [
            f"isolateHost cannot move {_counted(it.name for it in lasting)} off exclusive CPUs: they are in "
            "a cgroup that holds the pods; start them in another, or with an affinity for reserved CPUs"
        ]


def _key(thread: ProcessStat) -> str:
    return f"{thread.pid}@{thread.start_ticks}"


def _is_per_cpu(thread: ProcessStat, cpus: CpuSet) -> bool:
    # A rescuer or an unbound worker can have one CPU for a while.
    return thread.kernel_thread and thread.bound and len(cpus) == 1 and not _FAMILY.match(thread.name)


def _is_ours_or_the_kernels(saved: SavedMask, current: CpuSet, reachable: CpuSet) -> bool:
    return reachable <= current or any(current & reachable == cpus & reachable for cpus in saved.expected)


def _target(original: CpuSet, reachable: CpuSet, exclusive: CpuSet, isolated: CpuSet) -> CpuSet:
    # A thread on one CPU serves that CPU, or was put there on purpose.
    if len(original) == 1 or original.isdisjoint(exclusive):
        return original
    if (original - exclusive) & reachable:
        return original - exclusive
    return reachable - exclusive - isolated or reachable - exclusive


def _bound(threads: Collection[ProcessStat], settings: Settings) -> str:
    names = (f"{family[0]}*" if (family := _FAMILY.match(it.name)) else it.name for it in threads)
    remedy = "" if settings.isolate_irqs else "; isolateIRQs moves those of workqueues and interrupts"
    return f"the kernel lets nobody move these threads off exclusive CPUs: {_counted(names)}{remedy}"


def _counted(names: Iterable[str]) -> str:
    counts = [name if count == 1 else f"{name} ({count})" for name, count in sorted(Counter(names).items())]
    more = len(counts) - _MOST_NAMES
    return ", ".join(counts[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
