"""Brings the cpusets beneath `kubepods` to their targets."""

import posixpath
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from urllib.parse import quote, unquote

from cpuwarden.core.cgroups.desired import (
    Cgroup,
    Choice,
    Fences,
    Level,
    Method,
    Needs,
    PinnedPod,
    Target,
    desired_tree,
)
from cpuwarden.core.cgroups.names import CgroupNames, ancestors, is_within
from cpuwarden.core.cgroups.writes import Write, choices_after, order_writes
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId
from cpuwarden.core.pods import Qos
from cpuwarden.formats.state import SavedChoice, SavedTree
from cpuwarden.linux.cgroups.cpuset import (
    effective_cpus,
    partitioned_cpus,
    read_cgroup,
    return_stray_tasks,
    walk_tree,
    write_cpus,
)
from cpuwarden.linux.cgroups.fs import VANISHED, Cgroups, make_cgroup
from cpuwarden.linux.cgroups.partition import cpus_with_partitions
from cpuwarden.node.enforce.controller import Change, Desired, Fault, Pass, Reach, Release, Steps, finish
from cpuwarden.node.enforce.systemd import SystemdSync
from cpuwarden.runtimes.contract import Instance

# A cgroup that appears between the reading and the writing can make a v1 write fail, so look again.
_ROUNDS = 3
_POOLS_KEPT = 8
# A workload names its own cgroups, with bytes that need not be UTF-8.
_ANY_BYTES = "surrogateescape"
_BURSTABLE_OPEN = (
    "a Burstable pod holds exclusive CPUs, so Burstable pods that start while cpuwarden is down are not "
    "kept off them"
)


class Cpusets:
    def __init__(
        self, cgroups: Cgroups, names: CgroupNames, systemd: SystemdSync, saved: SavedTree, *, owner: bool
    ) -> None:
        """`owner` is false beside a kubelet, whose `kubepods` it is."""
        self._cgroups = cgroups
        self._names = names
        self._systemd = systemd
        self._owner = owner
        self._classes = (names.qos(Qos.BURSTABLE), names.qos(Qos.BEST_EFFORT))
        self._choices = {
            unquote(key, errors=_ANY_BYTES): Choice(choice.cpus, frozenset(choice.expected))
            for key, choice in saved.choices.items()
        }
        self.saved_choices = saved.choices
        self.fenced = saved.fenced
        """Whether QoS and pod cgroups may have been narrowed by us."""
        self.pools_seen = list(saved.pools)
        """The shared pools that cpusets may still show, oldest first."""
        with suppress(OSError):
            # Should the state be lost, this is where the last pool still shows.
            self._see(effective_cpus(cgroups, names.qos(Qos.BEST_EFFORT)) or NO_CPUS)
        self._verified: dict[str, CpuSet] = {}
        self._followers: dict[str, int] = {}
        """The masks of those verified cgroups whose cpusets we write, and whose value nobody chose."""
        self._listings: dict[str, list[str]] = {}
        self._known_pods: set[str] = set()
        self._first = True

    @property
    def kind(self) -> str:
        return f"cgroup-v{self._cgroups.version}"

    def shared_cgroups(self) -> list[str]:
        """Those that must be written when the shared pool changes."""
        pool = self.pools_seen[-1].mask if self.pools_seen else 0
        return [path for path, mask in self._followers.items() if mask & pool]

    def root_cpus(self, follows_kubelet: bool) -> CpuSet | None:
        # A static kubelet never writes that of `kubepods`, so on v2 a narrow one is the administrator's.
        theirs = follows_kubelet and self._cgroups.version == 2 and not self.fenced
        names = self._names
        return cpus_with_partitions(self._cgroups, names.kubepods if theirs else names.root, names.kubepods)

    def make_leaf(self, instance: Instance, cpus: CpuSet) -> bool:
        """The pool can shrink before runc writes it, and v1 would then fail the container's start.

        runc leaves a cpuset that it finds alone, so we make the cgroup and keep it current.
        """
        if self._cgroups.version == 2 or self._owner or not is_within(instance.cgroup, self._names.kubepods):
            return False
        try:
            make_cgroup(self._cgroups, self._cgroups.cpuset, instance.cgroup, cpus)
        except OSError:
            return False
        return True

    def effective(self, instance: Instance) -> CpuSet | None:
        exists = instance.cgroup and self._cgroups.cpuset.exists(instance.cgroup)
        return effective_cpus(self._cgroups, instance.cgroup) if exists else None

    def pinned_to(self, instance: Instance) -> CpuSet | None:
        cgroup = read_cgroup(self._cgroups, instance.cgroup) if instance.cgroup else None
        if cgroup is None or cgroup.configured != cgroup.effective:
            return None
        # One that is shared or mixed has the pool, and may so by chance have as many CPUs as it asks for.
        pool = effective_cpus(self._cgroups, self._names.qos(Qos.BEST_EFFORT))
        return None if pool and pool <= cgroup.effective else cgroup.effective

    def apply(self, run: Pass) -> Steps:
        desired = run.desired
        self.fenced = self.fenced or not desired.follows_kubelet
        self._see(desired.assignments.shared)
        live = desired.pods[run.focus] if run.focus and run.reach is Reach.POD else None
        top = live.cgroup if live else self._names.kubepods
        if not is_within(top, self._names.kubepods):
            return
        try:
            needs = self._needs(run)
            if run.reach is Reach.GRANT:
                yield from self._vacate(run, needs)
            yield from self._converge(run, needs, top)
        except OSError as error:
            message = f"cannot read the cgroups: {error}"
            run.faults.append(
                Fault(top, desired.assignments.exclusive, message, ConditionId.CGROUPS_UNREADABLE)
            )
        if run.focus is None:
            self._add_limitations(run)

    def preview(self, run: Pass) -> Steps:
        needs = self._needs(run)
        tree = yield from self._observe(needs, self._names.kubepods, Reach.EVERYTHING)
        partitioned = partitioned_cpus(self._cgroups, self._names.kubepods)
        for target in tree.walk() if tree else ():
            cgroup = target.cgroup
            if cgroup.effective != target.cpus and not _only_lacks(target, partitioned):
                change = f"from CPUs {cgroup.effective or 'none'} to {target.cpus}"
                run.changes.append(Change(cgroup.path, change, cgroup.effective - target.cpus))

    def release(self, run: Release) -> None:
        names = self._names
        everything = self.root_cpus(follows_kubelet=False) or NO_CPUS
        if not self._cgroups.cpuset.exists(names.kubepods):
            run.lines.append(f"no cgroups to release: {names.kubepods} is gone")
        elif self.fenced or not run.kubelet_pins:
            finish(self._open(run, Needs(names, self._cgroups.version, everything, everything, {})))
        if run.kubelet_pins:
            run.lines.append("left the containers' cpusets to the kubelet, whose policy is static")

    def _see(self, pool: CpuSet) -> None:
        if pool not in self.pools_seen:
            self.pools_seen = [*self.pools_seen[-_POOLS_KEPT:], pool]

    def _needs(self, run: Pass) -> Needs:
        desired = run.desired
        assignments, pools = desired.assignments, desired.assignments.pools
        pinned_pods = {}
        for uid in run.holders if run.reach is Reach.POD else desired.holders:
            live = desired.pods.get(uid)
            # The kubelet grants CPUs before the runtime hears of a pod.
            path = live.cgroup if live else self._names.pod(Qos.GUARANTEED, uid)
            pinned_pods[path] = _pinned_pod(desired, uid)
        fences = Fences.CLOSED
        if desired.follows_kubelet:
            fences = Fences.OPENING if self.fenced else Fences.OPEN
        concerned = [desired.pods[run.focus]] if run.focus else desired.pods.values()
        return Needs(
            self._names,
            self._cgroups.version,
            pools.usable,
            assignments.shared,
            pinned_pods,
            owns_kubepods=self._owner,
            fences=fences,
            everything=self._everything(desired) if fences is Fences.OPENING else pools.usable,
            reserved=pools.reserved,
            pools_seen=self.pools_seen,
            verified=self._verified,
            chosen={it.cgroup: it.cpus for live in concerned for it in live.instances if it.cpus},
        )

    def _everything(self, desired: Desired) -> CpuSet:
        """v2 cannot empty a cpuset that has tasks, but lets it be wider than its parent."""
        if self._cgroups.version == 2:
            return desired.assignments.pools.topology.online
        return effective_cpus(self._cgroups, self._names.root) or NO_CPUS

    def _observe(self, needs: Needs, top: str, reach: Reach) -> Generator[None, None, Target | None]:
        leaves = {path: cpus for pod in needs.pinned_pods.values() for path, cpus in pod.leaves.items()}
        opened = {self._names.kubepods, *needs.pinned_pods, *map(posixpath.dirname, needs.pinned_pods), top}
        parents = {self._names.kubepods, *self._classes} if needs.fences is not Fences.CLOSED else set()

        def descend(cgroup: Cgroup) -> bool:
            """Nothing can be wider than its parent, so beneath one that is right there is no harm to find."""
            path = cgroup.path
            if reach is Reach.EVERYTHING or path in opened:
                return True
            if path.rpartition("/")[0] in parents:
                known = self._listings.get(path) if reach is Reach.GRANT else None
                return not known or any(self._followers.get(leaf) != needs.shared.mask for leaf in known)
            # On v1 a cpuset moves only together with all that is beneath it.
            return needs.version == 1 and cgroup.configured != leaves.get(path, needs.shared)

        tree = yield from walk_tree(self._cgroups, top, descend, self._listings)
        return desired_tree(tree, needs, self._choices) if tree else None

    def _vacate(self, run: Pass, needs: Needs) -> Steps:
        """Take a new grant out of the cpusets that are known to have it, without reading them first.

        That is half the work of a grant on a full node. `_converge` then reads back, and does what is left.
        """
        holder, own = run.desired.holders.get(run.focus or ""), run.desired.pods[run.focus or ""].cgroup
        if holder is None:
            return
        rest = {mask: CpuSet(mask) - holder.held for mask in set(self._followers.values())}
        rest = {mask: left for mask, left in rest.items() if left.mask != mask and needs.shared <= left}
        above = ancestors(own)
        writes = [
            Write(path, rest[mask])
            for path, mask in (sorted(self._followers.items(), reverse=True) if rest else ())
            if mask in rest and not path.startswith(own) and path not in above
        ]
        if writes:
            run.save()
            errors: dict[str, OSError] = {}
            yield from self._write(writes, errors, needs)
            run.writes += len(writes) - len(errors)

    def _converge(self, run: Pass, needs: Needs, top: str) -> Steps:
        reach, whole = run.reach, run.reach is Reach.EVERYTHING
        # An inheriting cpuset is widened only once the whole tree is known to be right above it.
        widest = needs.usable if top == self._names.kubepods else NO_CPUS
        tree = yield from self._observe(needs, top, reach)
        if tree is None:
            return
        yield
        writes = order_writes(tree, widest)
        own = run.desired.pods[run.focus].cgroup if run.focus else None
        if own and writes and posixpath.dirname(own) == top and all(is_within(it.path, own) for it in writes):
            # All other pods are right already, and need not be read a second time.
            tree.children = [child for child in tree.children if child.cgroup.path != own]
            self._read_back(run, tree, {}, needs)
            yield from self._converge(run, needs, own)
            return
        drifted = self._drifted(tree) if writes else []
        emptied = self._emptied(tree) if whole and (writes or self._first) else []
        errors: dict[str, OSError] = {}
        tried: list[Write] = []
        for _ in range(_ROUNDS):
            yield
            choices = choices_after(tree, writes)
            self._remember(choices, whole=whole)
            if not writes or writes == tried:
                break
            if choices or needs.pinned_pods or run.reach is not Reach.POD:
                run.save()
            tried, errors = writes, {}
            yield from self._write(writes, errors, needs)
            run.writes += len(writes) - len(errors)
            reach = Reach.EVERYTHING if errors else reach
            tree = (yield from self._observe(needs, top, reach)) or tree
            yield
            writes = order_writes(tree, widest)

        self._read_back(run, tree, errors, needs)
        run.drifted += self._of_lasting_cgroups([it for it in drifted if it in self._verified], run.desired)
        run.writes += return_stray_tasks(self._cgroups, emptied)
        if whole and not writes:
            self._settled(tree, needs)

    def _settled(self, tree: Target, needs: Needs) -> None:
        """The whole tree is right."""
        if needs.fences is Fences.OPENING:
            for target in tree.walk():
                if target.level in (Level.QOS, Level.POD):
                    self._systemd.set_cpus(target.cgroup.path, NO_CPUS, if_different=True)
        elif self._first and needs.fences is Fences.CLOSED:
            # An earlier process may have died between a write and telling systemd of it.
            for target in tree.walk():
                if target.method is Method.SET:
                    self._systemd.set_cpus(target.cgroup.path, target.cpus, if_different=True)
        self.fenced = needs.fences is Fences.CLOSED
        self.pools_seen, self._first = [needs.shared], False

    def _write(self, writes: list[Write], errors: dict[str, OSError], needs: Needs) -> Steps:
        """Go on past a failure: the other cgroups must still leave the exclusive CPUs."""
        for write in writes:
            try:
                write_cpus(self._cgroups, write.path, write.cpus, top=self._names.kubepods)
            except OSError as error:
                if error.errno not in VANISHED or self._cgroups.cpuset.exists(write.path):
                    errors[write.path] = error
            else:
                self._systemd.set_cpus(write.path, write.cpus if needs.fences is Fences.CLOSED else NO_CPUS)
                if write.path in self._verified:
                    self._verified[write.path] = write.cpus
                if write.path in self._followers:
                    self._followers[write.path] = write.cpus.mask
            yield

    def _remember(self, choices: Mapping[str, Choice], *, whole: bool) -> None:
        merged = dict(choices) if whole else {**self._choices, **choices} if choices else self._choices
        if merged != self._choices:
            self._choices = merged
            self.saved_choices = {
                quote(path, errors=_ANY_BYTES): SavedChoice(choice.cpus, sorted(choice.expected, key=str))
                for path, choice in merged.items()
            }

    def _drifted(self, tree: Target) -> list[str]:
        return [
            target.cgroup.path
            for target in tree.walk()
            if target.method is Method.SET
            and target.cgroup.configured != target.cpus == self._verified.get(target.cgroup.path)
        ]

    def _of_lasting_cgroups(self, paths: list[str], desired: Desired) -> list[str]:
        """A static pod that comes back gets a new cgroup under its old path, and that is no drift."""
        pods = self._known_pods & {live.cgroup for live in desired.pods.values()} if paths else set()
        classes = {self._names.kubepods, *self._classes}
        return [path for path in paths if path in classes or {path, posixpath.dirname(path)} & pods]

    def _emptied(self, tree: Target) -> list[str]:
        """The cgroups that hotplug may have thrown tasks out of. At the start any container may be one."""
        if self._cgroups.version == 2:
            return []
        return [
            target.cgroup.path
            for target in tree.walk()
            if target.method is Method.SET
            and target.level in (Level.CONTAINER, Level.WORKLOAD)
            and (not target.cgroup.configured or (self._first and target.level is Level.CONTAINER))
        ]

    def _read_back(self, run: Pass, tree: Target, errors: Mapping[str, OSError], needs: Needs) -> None:
        if run.reach is Reach.EVERYTHING:
            self._verified.clear()
            self._followers.clear()
            # A pod that came and went between two of these passes was in no listing of its parent's.
            present = (target.cgroup.path for target in tree.walk())
            self._listings = {path: self._listings[path] for path in present if path in self._listings}
        partitioned = cache(lambda: partitioned_cpus(self._cgroups, self._names.kubepods))
        closed = needs.fences is Fences.CLOSED
        for target in tree.walk():
            cgroup = target.cgroup
            if target.level is Level.WORKLOAD or not (closed or target.level is Level.CONTAINER):
                continue
            self._followers.pop(cgroup.path, None)
            # Beside a static kubelet, others may narrow the shared pods further.
            narrowed = not closed and cgroup.effective and cgroup.effective <= target.cpus == needs.shared
            if cgroup.effective == target.cpus or narrowed or _only_lacks(target, partitioned()):
                self._verified[cgroup.path] = target.cpus
                if target.method is Method.SET and target.choice is None:
                    self._followers[cgroup.path] = target.cpus.mask
                continue
            self._verified.pop(cgroup.path, None)
            message = f"{cgroup.path} has CPUs {cgroup.effective or 'none'} instead of {target.cpus}"
            run.faults.append(
                Fault(cgroup.path, cgroup.effective - target.cpus, message + _cause(target, errors))
            )

    def _add_limitations(self, run: Pass) -> None:
        desired, kubepods = run.desired, self._names.kubepods
        self._known_pods = {live.cgroup for live in desired.pods.values()}
        for path in sorted(path for path in self._known_pods if not path.startswith(f"{kubepods}/")):
            message = (
                f"the pod cgroup {path!r} is outside {kubepods}, so it is not kept off exclusive CPUs; "
                "check cgroupRoot, cgroupDriver and cgroupsPerQOS"
            )
            run.faults.append(Fault(path, NO_CPUS, message))
        pinned = (desired.pods[uid].cgroup for uid in desired.holders if uid in desired.pods)
        if any(is_within(path, self._names.qos(Qos.BURSTABLE)) for path in pinned):
            run.report(ConditionId.BURSTABLE_OPEN, [_BURSTABLE_OPEN])

    def _open(self, run: Release, needs: Needs) -> Steps:
        tree = yield from self._observe(needs, self._names.kubepods, Reach.EVERYTHING)
        if tree is None:
            return
        ours = [Level.QOS, Level.POD] if run.kubelet_pins else [Level.QOS, Level.POD, Level.CONTAINER]
        for target in tree.walk():
            if run.kubelet_pins and target.level in (Level.CONTAINER, Level.WORKLOAD):
                target.method = Method.LEAVE
            elif target.level is Level.POD and partitioned_cpus(self._cgroups, target.cgroup.path):
                # What is left is the runtime's partition, which its siblings must stay off.
                target.children = []
        errors: dict[str, OSError] = {}
        yield from self._write(order_writes(tree, needs.usable), errors, replace(needs, fences=Fences.OPEN))
        run.failures += map(str, errors.values())
        run.lines.append(f"opened the cgroups beneath {self._names.kubepods} to CPUs {needs.usable}")
        if self._cgroups.version == 2:
            targets = [it for it in tree.walk() if it.level in ours and not it.choice]
            run.lines += self._clear(targets, needs.usable)

    def _clear(self, targets: list[Target], everything: CpuSet) -> list[str]:
        """On v2 the default is an empty cpuset, which the kernel refuses a cgroup that has tasks."""
        explicit = []
        for target in reversed(targets):
            path = target.cgroup.path
            if not target.cgroup.configured and target.method is not Method.SET:
                continue
            self._systemd.set_cpus(path, NO_CPUS)
            with suppress(OSError):
                self._cgroups.cpuset.write(path, "cpuset.cpus", "")
            with suppress(OSError):
                if self._cgroups.cpuset.read(path, "cpuset.cpus"):
                    explicit.append(f"{path} has tasks, so its cpuset must stay explicit, as {everything}")
        return explicit[::-1]


def _pinned_pod(desired: Desired, uid: str) -> PinnedPod:
    assignments, live = desired.assignments, desired.pods.get(uid)
    assignment = desired.holders[uid]
    allowed = {name: assignments.allowed(uid, name) for name in assignment.containers}
    unfinished = (cpus for name, cpus in allowed.items() if name not in assignment.finished)
    leaves = {it.cgroup: allowed.get(it.name, assignments.shared) for it in live.instances} if live else {}
    # The kubelet can start a container before the runtime has told of it, and its cpuset then says which.
    by_cpuset = {
        cpus: allowed[name]
        for name, granted in assignment.kubelet_grants.items()
        for cpus in (granted, allowed[name])
    }
    ids = [live.sandbox_id, *(it.id for it in live.instances)] if live else []
    return PinnedPod(CpuSet.union(unfinished), leaves, by_cpuset, assignment.pod.sandboxed, ids)


def _only_lacks(target: Target, partitioned: CpuSet) -> bool:
    """Whether it differs from its target only by what partitions have taken from it."""
    cgroup = target.cgroup
    if target.level is Level.POD and cgroup.configured == target.cpus <= partitioned:
        # With nothing left of its own it shows its parent's CPUs, but no task runs in it.
        return True
    return bool(cgroup.effective) and target.cpus - partitioned <= cgroup.effective <= target.cpus


def _cause(target: Target, errors: Mapping[str, OSError]) -> str:
    """The deepest failed write at or beneath a cgroup, since it is the one that blocks the others."""
    failed = [errors[below.cgroup.path] for below in target.walk() if below.cgroup.path in errors]
    return f" ({failed[-1].filename!r}: {failed[-1].strerror})" if failed else ""
