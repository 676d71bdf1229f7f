"""Turns what was watched into figures for each container, and those above the resolution into findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cpuwarden.core.errors import InputError
from cpuwarden.doctor.facts import VALID_PARTITIONS, UnknownError
from cpuwarden.doctor.findings import Cause, Finding, Report, Severity, Skipped, gravest_first
from cpuwarden.doctor.measure import watch
from cpuwarden.doctor.measure.consumers import ENDED, Consumer, PlacedBy
from cpuwarden.doctor.measure.remedies import Remedies, Remedy
from cpuwarden.doctor.measure.results import ContainerMeasurement, Kind, Measurement, Other, duration
from cpuwarden.doctor.measure.watch import Watched
from cpuwarden.doctor.snapshot import RunningContainer, Snapshot
from cpuwarden.linux.cgroups.mounts import read_mounts
from cpuwarden.linux.cputime import STAT_UNIT_S, Usage, resolution, times_interrupts
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.switches import Runs
from cpuwarden.linux.sysfs import listed_cpus

# Each run is timed to about a microsecond, with the cost of its switch and any interrupts in it.
_TRACE_RESOLUTION_S = 0.001
_MOST_INTERRUPTS_NAMED = 3
_NOT_TASKS = (Kind.HYPERVISOR, Kind.INTERRUPTS)
# The kernel ends the soft interrupts that follow a hard one after 2 ms, rounded up to a tick.
_LONGEST_INTERRUPT_S = 0.01
_OWN_TRAFFIC = "It may be the container's own network traffic."


def with_measurement(report: Report, node: Snapshot, seconds: float) -> tuple[Report, Measurement | None]:
    """The report with what the measurement adds, and its figures."""
    tree = node.machine.tree
    if not (isinstance(tree, FolderTree) and watch.is_live(tree)):
        advice = "run it on the node itself, without --machine, or in the agent's pod there"
        raise InputError("--measure needs a running machine, and this only describes one", remedy=advice)
    try:
        if not node.placement.pinned:
            raise UnknownError("no running container has exclusive CPUs, so there is nothing to measure")
    except UnknownError as error:
        return replace(report, skipped=[*report.skipped, Skipped(Cause.CPU_TIME_TAKEN, str(error))]), None
    watched = watch.watch(tree, node.placement, seconds)
    containers, notes = [], []
    faults: dict[Remedy, list[str]] = defaultdict(list)
    if watched.why_untraced:
        notes.append(f"Tasks are not told apart, because {watched.why_untraced}.")
    for each in node.placement.pinned:
        path = each.container.cgroup
        before, after = watched.before.usage[path], watched.after.usage[path]
        if not (before and after) or watched.before.effective[path] != watched.after.effective[path]:
            notes.append(f"{each.label} is left out: it ended or moved meanwhile, or has an offline CPU.")
            continue
        figures = _Figures(node, tree, each, watched, before, after)
        containers.append(figures.measurement())
        for other, remedy in figures.above_resolution:
            line = f"{other.name} ({other.kind}) had {duration(other.seconds)} on CPUs {each.granted}"
            faults[remedy].append(f"{line} of {each.label}")
    findings = [
        Finding(
            Cause.CPU_TIME_TAKEN,
            Severity.WARNING if remedy.avoidable else Severity.INFO,
            f"Others ran on exclusive CPUs during the {seconds:g} s that were measured.",
            evidence,
            remedy.text,
        )
        for remedy, evidence in faults.items()
    ]
    measurement = Measurement(seconds, "counters" if watched.why_untraced else "trace", containers, notes)
    return replace(report, findings=gravest_first([*report.findings, *findings])), measurement


class _Figures:
    def __init__(
        self,
        node: Snapshot,
        tree: FolderTree,
        owner: RunningContainer,
        watched: Watched,
        before: Usage,
        after: Usage,
    ) -> None:
        self._owner, self._watched, self._before, self._after = owner, watched, before, after
        cpus, tickless = owner.granted, listed_cpus(tree, "nohz_full")
        folder = read_mounts(tree)["cpuset"].folder(owner.container.cgroup)
        is_partition = any(state in VALID_PARTITIONS for state in owner.container.partitions.values())
        may_be_partition = tree.exists(f"{folder}/cpuset.cpus.exclusive") and not is_partition
        self._remedies = Remedies(node, cpus, may_be_partition, tickless, tree.read("/proc/cmdline") or "")
        self._counted = resolution(cpus, tickless) + max(before.skew, after.skew)
        self._resolution = self._counted if watched.why_untraced else _TRACE_RESOLUTION_S
        self._interrupt_resolution = 2 * STAT_UNIT_S * len(cpus)
        self._own = _difference(before.own, after.own)
        # Its own time is not counted by CPU, so counters serve only if it has no others to run on.
        self._all_others = _difference(before.others, after.others) if owner.runs_on <= cpus else None
        missed_s = sum(watched.traces[cpu].missed_ns for cpu in cpus if watched.traces) / 1e9
        self._coverage = 1 - missed_s / (watched.seconds * len(cpus)) if watched.traces else 0.0
        self._interrupts_apart = bool(watched.why_untraced) and times_interrupts(tree)
        """Otherwise a task's time includes the interrupts that came during it."""
        self._own_seen_s = 0.0
        tasks = list(self._untraced() if watched.why_untraced else self._traced())
        ksoftirqd_s = sum(
            it.seconds for it, _ in tasks if it.kind is Kind.KERNEL and it.name.startswith("ksoftirqd/")
        )
        self._rows = sorted([*tasks, *self._not_tasks(ksoftirqd_s)], key=lambda row: -row[0].seconds)

    @property
    def above_resolution(self) -> Sequence[tuple[Other, Remedy]]:
        return [(other, remedy) for other, remedy in self._rows if other.seconds]

    def measurement(self) -> ContainerMeasurement:
        others = [other for other, _ in self._rows]
        has_total = not self._watched.why_untraced or self._all_others is not None
        preemptions, waited = self._watched.waits[self._owner.container.cgroup]
        return ContainerMeasurement(
            container=self._owner.label,
            cpus=str(self._owner.granted),
            own_seconds=self._own and round(self._own, 6),
            others_seconds=round(self._total(others), 6) if has_total else None,
            others=others,
            resolution_seconds=round(self._resolution, 6),
            interrupt_resolution_seconds=round(self._interrupt_resolution, 6),
            coverage=round(self._coverage, 3),
            preemptions=preemptions,
            waited_seconds=round(waited, 6),
            throttled_periods=self._after.throttled_periods - self._before.throttled_periods,
            throttled_seconds=round(self._after.throttled - self._before.throttled, 6),
        )

    def _total(self, others: Sequence[Other]) -> float:
        """What fell into other tasks' runs counts once. It is taken to be spread evenly."""
        stolen, interrupts = (sum(it.seconds for it in others if it.kind is kind) for kind in _NOT_TASKS)
        tasks = sum(it.seconds for it in others if it.kind not in _NOT_TASKS)
        overlap = 0.0
        if tasks and not self._watched.why_untraced:
            # Nothing is stolen from an idle CPU.
            overlap += stolen * tasks / (tasks + self._own_seen_s)
        if not self._interrupts_apart:
            overlap += interrupts * tasks / (self._watched.seconds * len(self._owner.granted))
        return tasks + stolen + interrupts - min(overlap, tasks)

    def _traced(self) -> Iterator[tuple[Other, Remedy]]:
        totals: dict[Consumer, Runs] = defaultdict(Runs)
        for trace in (self._watched.traces[cpu] for cpu in self._owner.granted):
            scale = self._watched.seconds / max(self._watched.seconds - trace.missed_ns / 1e9, 1e-9)
            for consumer, runs in trace.runs.items():
                totals[consumer].add(
                    Runs(int(runs.total_ns * scale), round(runs.count * scale), runs.longest_ns)
                )
        own = [consumer for consumer in totals if consumer.cgroup == self._owner.container.cgroup]
        self._own_seen_s = sum(totals.pop(consumer).total_ns for consumer in own) / 1e9
        for consumer, runs in totals.items():
            seconds, least = runs.total_ns / 1e9, self._resolution
            if consumer == ENDED:
                # They may have been the container's own, as far as its cgroup counted more than was seen.
                seconds -= seconds if self._own is None else max(self._own - self._own_seen_s, 0)
                least = self._counted
            if seconds > least:
                yield self._row(consumer, seconds, runs.count, runs.longest_ns / 1e9)

    def _untraced(self) -> Iterator[tuple[Other, Remedy]]:
        seconds = self._all_others or 0
        if self._interrupts_apart:
            seconds -= self._after.interrupts - self._before.interrupts
        if seconds > self._resolution:
            yield self._row(Consumer(Kind.UNKNOWN, "other tasks", PlacedBy.UNKNOWN), seconds)

    def _not_tasks(self, ksoftirqd_s: float) -> Iterator[tuple[Other, Remedy]]:
        if self._exceeds_rounding(stolen := self._after.stolen - self._before.stolen):
            yield self._row(Consumer(Kind.HYPERVISOR, "steal time", PlacedBy.HYPERVISOR), stolen)
        before, after = self._watched.before.interrupts, self._watched.after.interrupts
        counts = sum((after[cpu] - before[cpu] for cpu in self._owner.granted), Counter[str]())
        devices = Counter({name: count for name, count in counts.items() if name.startswith("IRQ ")})
        if counts:
            # The kernel counts ksoftirqd's time among them, and that has a row of its own.
            seconds = self._after.interrupts - self._before.interrupts - ksoftirqd_s
            seconds = seconds if self._exceeds_rounding(seconds) else 0.0
            # Their time is one sum. Devices can be moved, so they come first if it can be theirs.
            movable = devices if devices.total() * _LONGEST_INTERRUPT_S >= seconds else Counter[str]()
            named = [*movable.most_common(), *(counts - movable).most_common()][:_MOST_INTERRUPTS_NAMED]
            name = ", ".join(f"{name} ({count})" for name, count in named)
            consumer = Consumer(Kind.INTERRUPTS, name, PlacedBy.IRQ_MASK if movable else PlacedBy.NOTHING)
            yield self._row(consumer, seconds, counts.total())

    def _exceeds_rounding(self, seconds: float) -> bool:
        return seconds > self._interrupt_resolution + STAT_UNIT_S / 2

    def _row(
        self, consumer: Consumer, seconds: float, times: int | None = None, longest: float | None = None
    ) -> tuple[Other, Remedy]:
        remedy = self._remedies.against(consumer.placed_by)
        if consumer.kind is Kind.INTERRUPTS and consumer.placed_by is PlacedBy.NOTHING and seconds:
            remedy = remedy._replace(text=f"{_OWN_TRAFFIC} {remedy.text}")
        longest = longest and round(longest, 6)
        other = Other(
            consumer.kind, consumer.name, round(seconds, 6), times, longest, remedy.setting, remedy.text
        )
        return other, remedy


def _difference(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else after - before
