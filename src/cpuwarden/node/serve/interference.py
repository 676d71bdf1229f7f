"""Metrics of what pinned containers lose to others and to throttling. The kernel is read only at a scrape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.notices import Mode
from cpuwarden.linux.cgroups.mounts import CgroupMount, effective_cpus, read_mounts
from cpuwarden.linux.cputime import Usage, read_cpu_times, read_usage, resolution
from cpuwarden.linux.filetree import FileTree
from cpuwarden.linux.sysfs import listed_cpus
from cpuwarden.node.snapshot import Snapshot
from cpuwarden.runtimes.contract import Instance, LivePod, Phase


@dataclass
class _Totals:
    """One container's, since the first scrape that saw it on these CPUs."""

    instance_id: str
    last: Usage
    others: float = 0.0
    throttled: float = 0.0
    throttled_periods: int = 0
    unsure: float = 0.0
    """What may still turn out to be rounding. A counter cannot take anything back."""

    def add(self, now: Usage, rounding: float) -> None:
        if now.others is not None and self.last.others is not None:
            noise = rounding + max(now.skew, self.last.skew)
            # Stolen time can be counted as idle too. Such a debt must not hide a later intruder.
            self.unsure = max(self.unsure + now.others - self.last.others, -noise)
            if self.unsure > noise:
                self.others, self.unsure = self.others + self.unsure, 0.0
        self.throttled += max(now.throttled - self.last.throttled, 0)
        self.throttled_periods += max(now.throttled_periods - self.last.throttled_periods, 0)


class Interference(Collector):
    def __init__(self, look: Callable[[], Snapshot | None], tree: FileTree) -> None:
        self._look = look
        self._tree = tree
        self._totals: dict[tuple[str, CpuSet], _Totals] = {}

    def collect(self) -> Iterator[Metric]:
        others, throttled, periods = (
            CounterMetricFamily(f"cpuwarden_pinned_{name}", meaning, labels=["uid", "cpus"])
            for name, meaning in (
                ("others_seconds", "CPU time that others had on a pinned container's CPUs."),
                ("throttled_seconds", "Time for which a quota held a pinned container back."),
                ("throttled_periods", "Periods in which a quota held a pinned container back."),
            )
        )
        self._read()
        for (uid, cpus), totals in self._totals.items():
            labels = [uid, str(cpus)]
            if totals.last.others is not None:
                others.add_metric(labels, round(totals.others, 3))
            throttled.add_metric(labels, round(totals.throttled, 6))
            periods.add_metric(labels, totals.throttled_periods)
        yield from (others, throttled, periods)

    @cached_property
    def _mounts(self) -> dict[str, CgroupMount]:
        return read_mounts(self._tree)

    @cached_property
    def _tickless(self) -> CpuSet:
        return listed_cpus(self._tree, "nohz_full")

    def _read(self) -> None:
        snapshot, before, self._totals = self._look(), self._totals, {}
        pinned = list(_pinned(snapshot)) if snapshot else []
        if not pinned or "cpuset" not in self._mounts:
            return
        times = read_cpu_times(self._tree)
        for live, instance, cpus in pinned:
            usage = read_usage(self._tree, self._mounts, times, cpus, instance.cgroup, live.cgroup)
            if usage is None:
                continue
            # Its own time is not counted by CPU, so it must have no others to run on.
            if not (effective_cpus(self._tree, self._mounts["cpuset"], instance.cgroup) or cpus) <= cpus:
                usage = usage._replace(others=None)
            key = live.pod.uid, cpus
            totals = self._totals[key] = before.get(key) or _Totals(instance.id, usage)
            if totals.instance_id == instance.id:
                totals.add(usage, resolution(cpus, self._tickless))
            totals.instance_id, totals.last = instance.id, usage


def _pinned(snapshot: Snapshot) -> Iterator[tuple[LivePod, Instance, CpuSet]]:
    for uid, assignment in snapshot.desired.holders.items():
        live = snapshot.desired.pods.get(uid)
        if live is None or not live.cgroup:
            continue
        # An observer's own grants are only what it would do.
        grants = assignment.kubelet_grants if snapshot.mode is Mode.OBSERVE else assignment.grants
        for instance in live.instances:
            if instance.phase is Phase.RUNNING and (cpus := grants.get(instance.name)):
                yield live, instance, cpus
