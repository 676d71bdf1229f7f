"""Makes each pinned container a cpuset partition, so that the kernel keeps others off while we are down too.

A partition ignores its `cpuset.cpus`, and Linux 6.12 breaks one when a sibling's cpuset is written onto it.
So those that no longer fit are dissolved before a pass writes cpusets, and new ones are made after that.
"""

import errno
import posixpath
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress

from cpuwarden.core.assignments import ContainerAssignment
from cpuwarden.core.cgroups.names import CgroupNames, from_the_top, is_within
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId, Mode
from cpuwarden.core.pods import KUBEVIRT_DOMAIN, Qos
from cpuwarden.formats.state import SavedTree
from cpuwarden.linux.cgroups.cpuset import read_cgroup
from cpuwarden.linux.cgroups.fs import VANISHED, Cgroups, unless_vanished
from cpuwarden.linux.cgroups.partition import (
    Partition,
    PartitionType,
    read_exclusive,
    read_partition,
    why_no_partitions,
    write_exclusive,
    write_type,
)
from cpuwarden.node.enforce.controller import (
    Change,
    Desired,
    Partitioning,
    Pass,
    Reach,
    Release,
    Steps,
    finish,
)
from cpuwarden.runtimes.contract import Instance, LivePod, Phase

MEMBER, ROOT, ISOLATED = PartitionType
_SOON = "the host's masks, which it would reset, have yet to be saved"
_HELD_BACK = (
    "a cpuset partition would let host processes onto isolcpus CPUs; set isolateHost or kernelPartitions"
)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)


class _Plan:
    """By leaf cgroup, the partitions that a pass should leave."""

    def __init__(self, run: Pass, kubepods: str, linux: int) -> None:
        desired, pools = run.desired, run.desired.assignments.pools
        settings, self._fragile = pools.settings, linux < 7
        by_mode = desired.mode is Mode.MANAGE and settings.kernel_partitions is None
        # A new partition resets host processes' affinity, which is all that keeps them off isolcpus CPUs.
        self.held_back = by_mode and bool(pools.topology.isolated) and not settings.isolate_host
        by_default = (by_mode and not self.held_back) or settings.isolate_host
        self.switched_on = by_default if settings.kernel_partitions is None else settings.kernel_partitions
        self.wanted: dict[str, Partition] = {}
        self.exempt: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        self.unstarted: set[str] = set()
        """Those whose cgroups may still be in the making, so that a failure says nothing yet."""
        self.unbalanced: set[str] = set()
        """Those whose pods have asked for that, and so are owed a condition if they cannot have it."""
        if not (self.switched_on or settings.allow_low_latency):
            return
        for uid in run.holders if run.reach is Reach.POD else desired.holders:
            live = desired.pods.get(uid)
            if live and is_within(live.cgroup, kubepods):
                self._add_pod(desired, live)

    def _add_pod(self, desired: Desired, live: LivePod) -> None:
        pools, holder = desired.assignments.pools, desired.holders[live.pod.uid]
        taken = NO_CPUS
        # An init container's end can be reported after its successor's start, so the later one goes first.
        for name, record in reversed(list(holder.containers.items())):
            instance = live.instance(name)
            if not (instance and record.cpus and record.cpus.isdisjoint(taken) and _is_up(instance, live)):
                continue
            taken |= record.cpus
            leaf, balanced = instance.cgroup, record.request.load_balanced
            self.labels[leaf] = f"{live.pod.full_name}/{name}"
            if not balanced:
                self.unbalanced.add(leaf)
            if instance.phase is Phase.CREATED:
                self.unstarted.add(leaf)
            if balanced and not self.switched_on:
                continue
            if pools.settings.kernel_partitions is False:
                self.exempt[leaf] = "kernelPartitions is false"
            elif cause := _exemption(live, record, pools.topology.isolated):
                self.exempt[leaf] = cause
            elif self._fragile and (sibling := _remembered_on(live, instance, record.cpus)):
                self.exempt[leaf] = (
                    f"until {sibling} restarts, a reload of systemd would put it on these CPUs"
                )
            else:
                kind = ROOT if balanced and record.cpus.isdisjoint(pools.topology.isolated) else ISOLATED
                self.wanted[leaf] = Partition(kind, record.cpus)


def _is_up(instance: Instance, live: LivePod) -> bool:
    return instance.phase is not Phase.EXITED and instance.cgroup.rpartition("/")[0] == live.cgroup


def _remembered_on(live: LivePod, instance: Instance, cpus: CpuSet) -> str | None:
    """Before Linux 7.0, such a write can cost the host the partition's CPUs until it reboots."""
    siblings = (it for it in live.instances if it is not instance and it.phase is not Phase.EXITED)
    return next((it.name for it in siblings if it.stored_cpus & cpus), None)


def _exemption(live: LivePod, record: ContainerAssignment, isolcpus: CpuSet) -> str:
    if KUBEVIRT_DOMAIN in live.pod.annotations:
        return "KubeVirt pins a kernel thread to a VM's CPU, which a partition would refuse"
    if live.pod.sandboxed:
        return "its threads run outside its cgroup"
    if record.request.mixed:
        return "it also runs on the shared pool"
    if record.correction:
        # Once we are gone, the kubelet would hand out CPUs that the kernel then withholds.
        return "its CPUs are not the ones that the kubelet granted"
    if record.request.load_balanced and record.cpus & isolcpus and not record.cpus <= isolcpus:
        return "only some of its CPUs are in isolcpus, and the others would lose load balancing"
    return ""


class Partitions:
    def __init__(
        self, cgroups: Cgroups, names: CgroupNames, saved: SavedTree, host_is_saved: Callable[[], bool]
    ) -> None:
        self._host_is_saved = host_is_saved
        self._was_managed = saved.fenced
        self._cgroups = cgroups
        self._kubepods = names.kubepods
        self._classes = (names.qos(Qos.BURSTABLE), names.qos(Qos.BEST_EFFORT))
        self.listed = saved.exclusive
        """The CPUs that we may have put in exclusive lists. Any others there are somebody else's."""
        self.isolated = set(saved.isolated_partitions)
        """The leaves that we made isolated. CRI-O makes such partitions too, but never a `root` one."""
        self._found: dict[str, Partition] = {}
        self._lists: dict[str, CpuSet] = {}
        """Those that are not empty, from `kubepods` down."""
        self._planned: tuple[Pass, _Plan] | None = None
        self._has_looked = False
        self._tidy = False
        """Whether no list is known to have CPUs of ours that no partition beneath it has."""
        self._forbidden = ""

    @property
    def to_save(self) -> tuple[CpuSet, list[str]]:
        """`listed` and `isolated`, with what this pass is about to add, so that one save serves all of it."""
        wanted = self._planned[1].wanted if self._planned and self._cgroups.version == 2 else {}
        new = {leaf for leaf, it in wanted.items() if it.type == ISOLATED and leaf not in self._found}
        return self.listed | CpuSet.union(it.cpus for it in wanted.values()), sorted(self.isolated | new)

    def apply(self, run: Pass) -> Steps:
        if run.reach is Reach.POD and run.focus not in run.desired.holders:
            return
        plan, failures = self._plan(run), {}
        obstacle = (
            self._obstacle()
            if plan.wanted or ((plan.switched_on or plan.held_back) and not run.focus)
            else ""
        )
        for leaf, wanted in plan.wanted.items() if not obstacle else ():
            concerned = not run.focus or is_within(leaf, run.desired.pods[run.focus].cgroup)
            if concerned and (cause := (yield from self._ensure(run, leaf, wanted))):
                failures[leaf] = cause
        if run.focus is None:
            self._report(run, plan, obstacle or self._forbidden, failures)

    def preview(self, run: Pass) -> Steps:
        plan = self._plan(run)
        for leaf, wanted in plan.wanted.items() if plan.wanted and not self._obstacle() else ():
            with suppress(OSError):
                if not self._serves(leaf, read_partition(self._cgroups, leaf), wanted):
                    run.changes.append(Change(plan.labels[leaf], f"a cpuset partition of type {wanted.type}"))
            yield

    def release(self, run: Release) -> None:
        """`StalePartitions` has seen to it, ahead of the cpusets."""

    def dissolve_stale(self, run: Pass) -> Steps:
        scope = run.desired.pods[run.focus].cgroup if run.focus and run.reach is Reach.POD else None
        if scope and self._has_looked and scope not in self._lists and run.focus not in run.desired.holders:
            return
        if not self._has_looked or (run.reach is Reach.EVERYTHING and (self.listed or self._found)):
            yield from self._look()
        plan = self._plan(run)
        if self.listed or self._found:
            self._take_over(run.desired, plan)
            for _ in self._dissolve(plan.wanted, scope):
                run.writes += 1
                yield

    def dissolve_all(self) -> int:
        """Returns the number of writes."""
        self._planned = None
        if not (self.listed or self._was_managed):
            return 0
        finish(self._look())
        if self._was_managed:
            self._adopt_roots()
        return sum(1 for _ in self._dissolve({}, None))

    def _plan(self, run: Pass) -> _Plan:
        """Both halves of a pass use one."""
        if self._planned is None or self._planned[0] is not run:
            self._planned = run, _Plan(run, self._kubepods, self._cgroups.linux)
        return self._planned[1]

    def _obstacle(self) -> str:
        try:
            return self._forbidden or why_no_partitions(self._cgroups, self._kubepods)
        except OSError as error:
            return f"{error.filename}: {error.strerror}"

    def _is_ours(self, leaf: str, found: Partition) -> bool:
        if found.type == ISOLATED:
            return leaf in self.isolated
        return bool(self.listed) and self._lists.get(leaf, NO_CPUS) <= self.listed

    def _adopt_roots(self) -> None:
        """For a lost state. Where we make partitions, nobody else's of this type are to be expected."""
        roots = (leaf for leaf, it in self._found.items() if it.type == ROOT)
        self.listed |= CpuSet.union(self._lists.get(leaf, NO_CPUS) for leaf in roots)

    def _serves(self, leaf: str, found: Partition, wanted: Partition) -> bool:
        theirs = found.type == ISOLATED and not self._is_ours(leaf, found)
        return found == wanted or (theirs and found.cpus == wanted.cpus and not found.invalid)

    def _take_over(self, desired: Desired, plan: _Plan) -> None:
        """An isolated partition is ours to change if its pod asked us for one, or its container moves."""
        if plan.switched_on and not self._tidy:
            self._adopt_roots()
        theirs = {leaf for leaf, it in self._found.items() if it.type == ISOLATED} - self.isolated
        instances = (it for live in desired.pods.values() for it in live.instances) if theirs else ()
        for instance in (it for it in instances if it.cgroup in theirs):
            leaf, cpus = instance.cgroup, self._found[instance.cgroup].cpus
            moves = cpus != desired.assignments.allowed(instance.pod_uid, instance.name)
            if leaf in plan.unbalanced or (moves and plan.switched_on):
                self.isolated.add(leaf)
                self.listed |= cpus

    def _look(self) -> Steps:
        """Follow the exclusive lists down. The saved state only says whose they are."""
        lists, found = {}, {}
        pending = [self._kubepods] if self._cgroups.version == 2 else []
        while pending:
            path = pending.pop()
            above = posixpath.dirname(path)
            with unless_vanished():
                if cpus := read_exclusive(self._cgroups, path):
                    lists[path] = cpus
                if path == self._kubepods or above in (self._kubepods, *self._classes):
                    # Somebody may have cleared a list that we knew, and left those beneath it.
                    pending += self._cgroups.cpuset.children(path) if cpus or path in self._lists else ()
                elif cpus or path in self._found:
                    found[path] = read_partition(self._cgroups, path)
            yield
        self._lists, self._found, self._has_looked, self._tidy = lists, found, True, False
        self.isolated &= {leaf for leaf, it in found.items() if it.type == ISOLATED}

    def _dissolve(self, wanted: Mapping[str, Partition], scope: str | None) -> Steps:
        """Yields after each write. With `scope`, `wanted` speaks only for that pod."""
        # The usual case, and on a reply's path.
        settled = all(wanted.get(leaf) == found for leaf, found in self._found.items())
        if settled and self.listed == CpuSet.union(it.cpus for it in self._found.values()) and self._tidy:
            return
        self._tidy = False
        kept: dict[str, CpuSet] = {}
        for leaf in list(self._found):
            ours = self._found[leaf].type == MEMBER or self._is_ours(leaf, self._found[leaf])
            fits = leaf in wanted and self._lists.get(leaf) == wanted[leaf].cpus
            if ours and not fits and (scope is None or is_within(leaf, scope)):
                ours = yield from self._make_member(leaf)
                if ours:
                    del self._found[leaf]
                    continue
            for path in from_the_top(leaf):
                kept[path] = kept.get(path, NO_CPUS) | self._lists.get(leaf, NO_CPUS)
        stale = [path for path, cpus in self._lists.items() if cpus & self.listed - kept.get(path, NO_CPUS)]
        left = self.listed & kept.get(self._kubepods, NO_CPUS)
        if stale or left != self.listed:
            for path in sorted({*stale, *from_the_top(self._kubepods)}, reverse=True):
                yield from self._unlist(path, self.listed - kept.get(path, NO_CPUS))
        self.listed, self._tidy = left, True

    def _make_member(self, leaf: str) -> Generator[None, None, bool]:
        """False if the partition turns out to be the runtime's."""
        with unless_vanished():
            found = self._found[leaf] = read_partition(self._cgroups, leaf)
            if found.type != MEMBER and not self._is_ours(leaf, found):
                return False
            if found.type != MEMBER:
                write_type(self._cgroups, leaf, MEMBER)
                yield
        self.isolated.discard(leaf)
        return True

    def _unlist(self, path: str, cpus: CpuSet) -> Steps:
        now = read_exclusive(self._cgroups, path)
        if now & cpus:
            with unless_vanished():
                write_exclusive(self._cgroups, path, now - cpus)
        self._note_list(path, now - cpus)
        if now & cpus:
            yield

    def _note_list(self, path: str, cpus: CpuSet) -> None:
        if cpus and is_within(path, self._kubepods):
            self._lists[path] = cpus
        else:
            self._lists.pop(path, None)

    def _ensure(self, run: Pass, leaf: str, wanted: Partition) -> Generator[None, None, str]:
        """Returns why it is no partition, unless it is one or has no cgroup."""
        try:
            found = read_partition(self._cgroups, leaf)
            if not self._serves(leaf, found, wanted):
                return (yield from self._make(run, leaf, found, wanted))
        except OSError as error:
            if error.errno in _FORBIDDEN and not self._lists:
                self._forbidden = f"a partition needs {error.filename}, which may not be written"
            clash = "; a cgroup beside that one lists those CPUs, or has no others" * (
                error.errno == errno.EINVAL
            )
            return "" if error.errno in VANISHED else f"{error.filename}: {error.strerror}{clash}"
        return ""

    def _make(self, run: Pass, leaf: str, found: Partition, wanted: Partition) -> Generator[None, None, str]:
        # The kernel looks at an invalid partition afresh only once it has been a member.
        if found.type != MEMBER:
            write_type(self._cgroups, leaf, MEMBER)
            run.writes += 1
        if run.desired.assignments.pools.settings.isolate_host and not self._host_is_saved():
            return _SOON
        if cause := self._why_not_yet(leaf, wanted.cpus):
            return cause
        self.listed |= wanted.cpus
        self.isolated = self.isolated | {leaf} if wanted.type == ISOLATED else self.isolated - {leaf}
        run.save()
        self._found[leaf] = Partition(MEMBER, wanted.cpus)
        # No yield until the end: another pass must not take half-written lists for left-overs.
        for path in from_the_top(leaf):
            now = read_exclusive(self._cgroups, path)
            cpus = wanted.cpus if path == leaf else now | wanted.cpus
            if cpus != now:
                write_exclusive(self._cgroups, path, cpus)
                run.writes += 1
            self._note_list(path, cpus)
        write_type(self._cgroups, leaf, PartitionType(wanted.type))
        run.writes += 1
        found = read_partition(self._cgroups, leaf)
        if found == wanted:
            self._found[leaf] = found
        else:
            write_type(self._cgroups, leaf, MEMBER)
        yield
        return "" if found == wanted else f"the kernel says: {found.invalid or f'CPUs {found.cpus} only'}"

    def _why_not_yet(self, leaf: str, cpus: CpuSet) -> str:
        """A partition must only confirm what the cpusets say, or it would override somebody's limit."""
        for path in self._cgroups.cpuset.children(posixpath.dirname(leaf)):
            cgroup = read_cgroup(self._cgroups, path)
            if cgroup and path == leaf and not cgroup.configured == cgroup.effective == cpus:
                return f"its cpuset does not give it just CPUs {cpus}"
            if cgroup and path != leaf and cgroup.configured & cpus:
                return f"{path} still has CPUs {cgroup.configured & cpus}"
        return ""

    def _report(self, run: Pass, plan: _Plan, obstacle: str, failures: Mapping[str, str]) -> None:
        missing = {**plan.exempt, **(dict.fromkeys(plan.wanted, obstacle) if obstacle else failures)}
        messages = [
            f"{plan.labels[leaf]} is no cpuset partition"
            f"{', so its load is still balanced' if leaf in plan.unbalanced else ''}: {cause}"
            for leaf, cause in missing.items()
            if cause != _SOON and leaf not in plan.unstarted
            if leaf in plan.unbalanced or not (obstacle or leaf in plan.exempt)
        ]
        run.report(ConditionId.NOT_PARTITIONED, messages)
        run.partitioning = Partitioning(
            in_force=plan.switched_on and not obstacle,
            obstacle=obstacle if plan.switched_on else (obstacle or _HELD_BACK) * plan.held_back,
            types={leaf: it.type for leaf, it in plan.wanted.items() if leaf not in missing},
            exempt={} if obstacle else plan.exempt,
        )


class StalePartitions:
    """The part of `Partitions` that goes ahead of the cpusets."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions

    def apply(self, run: Pass) -> Steps:
        try:
            yield from self._partitions.dissolve_stale(run)
        except OSError as error:
            message = f"a cpuset partition that no longer fits remains: {error.filename}: {error.strerror}"
            run.report(ConditionId.NOT_PARTITIONED, [message])

    def preview(self, run: Pass) -> Steps:
        """The moves that would dissolve them are the cpusets' to tell."""
        yield

    def release(self, run: Release) -> None:
        try:
            if self._partitions.dissolve_all():
                run.lines.append("dissolved the cpuset partitions")
        except OSError as error:
            run.failures.append(f"{error.filename}: {error.strerror}")
