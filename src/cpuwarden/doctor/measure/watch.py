"""Watches the pinned containers' CPUs. Nothing here writes or judges."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.doctor.measure.consumers import Consumer, Consumers, running_on
from cpuwarden.doctor.measure.results import Kind
from cpuwarden.doctor.snapshot import Placement, RunningContainer
from cpuwarden.linux.cgroups.mounts import CgroupMount, effective_cpus, read_mounts
from cpuwarden.linux.cputime import Usage, read_cpu_times, read_usage
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.switches import Runs, Switches, watch_switches

# A ring holds 16,000 switches.
_DRAIN_EVERY_S = 0.05
# A task that is just waking, or is throttled, looks as if it ran. Once it does, the idle task gets a record.
_TO_GET_ON_S = 0.2
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC
_PREEMPTIONS = re.compile(r"^nonvoluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)
_MOST_CGROUPS = 1000


@dataclass
class Trace:
    """One CPU's."""

    runs: dict[Consumer, Runs] = field(default_factory=lambda: defaultdict(Runs))
    missed_ns: int = 0


@dataclass(frozen=True)
class Reading:
    """The kernel's counters at one moment. Containers are known by their cgroups."""

    usage: Mapping[str, Usage | None]
    effective: Mapping[str, CpuSet | None]
    interrupts: Mapping[int, Counter[str]]
    """By CPU and name. Only a device's name starts with `IRQ`."""


@dataclass(frozen=True)
class Watched:
    seconds: float
    before: Reading
    after: Reading
    waits: Mapping[str, tuple[int, float]]
    """How often each container's threads were preempted, and how long they waited for a CPU."""
    traces: Mapping[int, Trace]
    why_untraced: str = ""


def is_live(tree: FolderTree) -> bool:
    """Whether these are the running kernel's files, be it under another root, and not copies."""
    try:
        return os.path.samefile(tree.root / "proc/self/ns/pid", "/proc/self/ns/pid")
    except OSError:
        return False


def watch(tree: FolderTree, placement: Placement, seconds: float) -> Watched:
    mounts, pinned = read_mounts(tree), placement.pinned
    with _keeping_off(placement.exclusive), ExitStack() as stack:
        consumers = Consumers(tree, mounts, placement)
        threads = {
            it.container.cgroup: _threads(tree, mounts["cpuset"], it.container.cgroup) for it in pinned
        }
        rings, why_untraced = _open_rings(stack, placement.exclusive)
        traces = {cpu: Trace() for cpu in rings}
        before = _read(tree, mounts, pinned)
        start_ns = time.monotonic_ns()
        end_ns = start_ns + int(seconds * 1e9)

        def drain() -> None:
            # All rings first, since identifying takes longer.
            for cpu, found in {cpu: ring.drain(end_ns) for cpu, ring in rings.items()}.items():
                for runner, runs in found.items():
                    traces[cpu].runs[consumers.of(runner)].add(runs)

        for ring in rings.values():
            ring.seen_until_ns = start_ns
        while (left_ns := end_ns - time.monotonic_ns()) > 0:
            drain()
            time.sleep(min(_DRAIN_EVERY_S, left_ns / 1e9))
        after = _read(tree, mounts, pinned)
        drain()
        # A task that has not left its CPU since has no record. If it leaves during this look, it gets one.
        unfinished = CpuSet.of(cpu for cpu, ring in rings.items() if ring.seen_until_ns < end_ns)
        running = list(running_on(tree, unfinished)) if unfinished else []
        if running:
            time.sleep(_TO_GET_ON_S)
        drain()
        for cpu, ring in rings.items():
            rest, candidates = (
                ring.finish(end_ns),
                [consumers.of((pid, 0)) for on, pid in running if on == cpu],
            )
            traces[cpu].missed_ns = ring.missed_ns
            if rest and candidates:
                traces[cpu].runs[_likeliest(candidates, cpu, pinned)].add(Runs(rest, 1, rest))
        stack.close()
        waits = {path: _waits(then, _threads(tree, mounts["cpuset"], path)) for path, then in threads.items()}
    return Watched(seconds, before, after, waits, traces, why_untraced)


def _likeliest(candidates: Sequence[Consumer], cpu: int, pinned: Sequence[RunningContainer]) -> Consumer:
    """Several wait only behind a real-time task. In doubt, nobody is accused."""
    owners = {each.container.cgroup for each in pinned if cpu in each.granted}
    return min(candidates, key=lambda consumer: (consumer.cgroup not in owners, consumer.kind is Kind.KERNEL))


@contextmanager
def _keeping_off(cpus: CpuSet) -> Iterator[None]:
    """Else this process would disturb what it measures."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own - set(cpus) or own)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _open_rings(stack: ExitStack, cpus: CpuSet) -> tuple[dict[int, Switches], str]:
    if os.stat("/proc/self/ns/pid").st_ino != _HOSTS_PID_NAMESPACE:
        return {}, "this process is not in the host's PID namespace"
    try:
        return {cpu: stack.enter_context(watch_switches(cpu)) for cpu in cpus}, ""
    except OSError as error:
        stack.close()
        advice = "; run as root, or in a privileged pod" if isinstance(error, PermissionError) else ""
        return {}, f"perf_event_open failed: {error.strerror}{advice}"


def _read(tree: FolderTree, mounts: Mapping[str, CgroupMount], pinned: Sequence[RunningContainer]) -> Reading:
    times, by_cgroup = read_cpu_times(tree), {each.container.cgroup: each for each in pinned}
    usage = {
        path: read_usage(tree, mounts, times, it.granted, path, it.pod.cgroup)
        for path, it in by_cgroup.items()
    }
    effective = {path: effective_cpus(tree, mounts["cpuset"], path) for path in by_cgroup}
    cpus = CpuSet.union(each.granted for each in pinned)
    return Reading(usage, effective, count_interrupts(tree.read("/proc/interrupts") or "", cpus))


def count_interrupts(table: str, cpus: CpuSet) -> dict[int, Counter[str]]:
    header, *rows = table.split("\n")
    columns = [int(word.removeprefix("CPU")) for word in header.split()]
    counts: dict[int, Counter[str]] = {cpu: Counter() for cpu in cpus}
    for label, *words in filter(None, map(str.split, rows)):
        # A row with no description has one total for all CPUs.
        if not (description := words[len(columns) :]):
            continue
        number, name = label.rstrip(":"), " ".join(description).removesuffix(" interrupts")
        if number.isdigit():
            # Some architectures number their CPUs' own interrupts too.
            is_local = re.search(r"arch_timer|riscv-timer|arm-pmu|IPI", name)
            name = description[-1] if is_local else f"IRQ {number} {description[-1]}"
        for cpu, count in zip(columns, words, strict=False):
            if cpu in counts:
                counts[cpu][name] += int(count)
    return counts


def _threads(tree: FolderTree, mount: CgroupMount, cgroup: str) -> dict[str, tuple[int, int]]:
    """Each thread's preemptions, and the nanoseconds that it has waited on a run queue."""
    found, folders = {}, [mount.folder(cgroup) or ""]
    listing = "tasks" if mount.version == 1 else "cgroup.threads"
    for folder in folders:
        folders += [f"{folder}/{name}" for name in tree.folders(folder)][: _MOST_CGROUPS - len(folders)]
        for thread in (tree.read(f"{folder}/{listing}") or "").split():
            if preemptions := _PREEMPTIONS.search(tree.read(f"/proc/{thread}/status") or ""):
                _, waited, *_ = (tree.read(f"/proc/{thread}/schedstat") or "0 0").split()
                found[thread] = int(preemptions[1]), int(waited)
    return found


def _waits(before: Mapping[str, tuple[int, int]], after: Mapping[str, tuple[int, int]]) -> tuple[int, float]:
    pairs = [(before.get(thread, (0, 0)), now) for thread, now in after.items()]
    preemptions, waited_ns = (sum(max(now[at] - then[at], 0) for then, now in pairs) for at in (0, 1))
    return preemptions, waited_ns / 1e9
