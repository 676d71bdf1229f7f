"""The cpuset that each cgroup beneath `kubepods` should have: what its descendants need."""

from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from cpuwarden.core.cgroups.names import CgroupNames, is_within
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Qos


@dataclass(slots=True)
class Cgroup:
    """A cgroup as the kernel shows it."""

    path: str
    configured: CpuSet
    """`cpuset.cpus`. Empty means "inherit" on v2, and "cannot hold a task" on v1."""
    effective: CpuSet
    children: list["Cgroup"]


@dataclass(frozen=True, slots=True)
class PinnedPod:
    """A pod that holds exclusive CPUs."""

    cpus: CpuSet
    """What its containers need, whether or not their cgroups exist yet."""
    leaves: Mapping[str, CpuSet]
    """The cpusets of its containers, by cgroup."""
    by_cpuset: Mapping[CpuSet, CpuSet] = field(default_factory=dict)
    """The same for a cgroup that is not in `leaves`, by the cpuset that it is found with."""
    sandboxed: bool = False
    """Whether its containers run in its sandbox's cgroup, as under gVisor or Kata."""
    known_ids: Collection[str] = ()
    """Those of its sandbox and containers. Runtimes name the cgroups of pause and conmon after them."""

    def cpus_of(self, leaf: Cgroup, shared: CpuSet, pools_seen: Collection[CpuSet]) -> CpuSet:
        """What a cgroup directly beneath the pod's should have."""
        # A pause process that still has an earlier pool must not pass for the container that got those CPUs.
        found = NO_CPUS if leaf.configured in pools_seen else leaf.configured
        if self.sandboxed and leaf.path not in self.leaves:
            # Kata narrows its sandbox to the containers' CPUs by itself.
            return found if found and found <= self.cpus - shared else self.cpus | shared
        if own := self.leaves.get(leaf.path):
            return own
        if found in self.by_cpuset and self._may_be_new(leaf.path):
            return self.by_cpuset[found]
        return shared

    def _may_be_new(self, leaf: str) -> bool:
        """Whether a cgroup can be that of a container of which the runtime has yet to tell."""
        name = leaf.removesuffix(".scope")
        return not any(name.endswith((f"/{known}", f"-{known}")) for known in self.known_ids)


class Fences(Enum):
    """What becomes of the cpusets of the QoS and pod cgroups."""

    CLOSED = auto()
    """They keep what is beneath them off exclusive CPUs, also while we are down."""
    OPEN = auto()
    """They are not narrowed: a static kubelet widens leaves, which that would defeat once we are gone."""
    OPENING = auto()
    """The same, and they were closed before."""


@dataclass(frozen=True)
class Needs:
    names: CgroupNames
    version: Literal[1, 2]
    usable: CpuSet
    shared: CpuSet
    pinned_pods: Mapping[str, PinnedPod]
    """By the pod's cgroup. Every other pod, known or not, is shared."""
    owns_kubepods: bool = False
    """False beside a kubelet, which rewrites `kubepods` at each start."""
    fences: Fences = Fences.CLOSED
    everything: CpuSet = NO_CPUS
    """What an open cgroup must have."""
    reserved: CpuSet = NO_CPUS
    pools_seen: Collection[CpuSet] = ()
    """A leaf that shows one of these shared pools was following it, and chose nothing."""
    verified: Container[str] = ()
    """The cgroups that were right before. One of these that differs has drifted, and chose nothing."""
    chosen: Mapping[str, CpuSet] = field(default_factory=dict)
    """The cpusets that new containers came with, by cgroup."""


@dataclass(frozen=True, slots=True)
class Choice:
    """What a workload wanted for a child cgroup, or a runtime for a leaf, which our writes would hide."""

    cpus: CpuSet | None
    """None when it was only following its parent."""
    expected: frozenset[CpuSet]
    """The values that we saw or wrote. Any other one is a new choice."""


class Level(Enum):
    KUBEPODS = auto()
    QOS = auto()
    POD = auto()
    CONTAINER = auto()
    WORKLOAD = auto()
    """Made by a container inside its own cgroup."""


class Method(Enum):
    SET = auto()
    """`cpuset.cpus` must equal the target."""
    INHERIT = auto()
    """The parent does the narrowing, and `cpuset.cpus` must only stay out of the way (v2)."""
    LEAVE = auto()
    """Not ours to write, and right as it is."""


@dataclass(slots=True)
class Target:
    cgroup: Cgroup
    level: Level
    cpus: CpuSet
    method: Method
    children: list["Target"] = field(default_factory=list)
    choice: Choice | None = None

    def walk(self) -> Iterator["Target"]:
        """Parents before their children."""
        pending = [self]
        while pending:
            target = pending.pop()
            yield target
            pending.extend(reversed(target.children))


def desired_tree(top: Cgroup, needs: Needs, choices: Mapping[str, Choice]) -> Target:
    """`top` is `kubepods`, or one pod's cgroup."""
    targets, names = _Targets(needs, choices), needs.names
    if top.path == names.kubepods:
        return targets.kubepods(top)
    # Its class may be open for another pod's sake, so only a pod that is right already may inherit.
    in_class = top.path.rpartition("/")[0] != names.kubepods
    return targets.pod(top, fenced=in_class and top.effective <= needs.shared)


@dataclass(frozen=True)
class _Targets:
    needs: Needs
    choices: Mapping[str, Choice]

    def kubepods(self, cgroup: Cgroup) -> Target:
        names, usable = self.needs.names, self.needs.usable
        classes = (names.qos(Qos.BURSTABLE), names.qos(Qos.BEST_EFFORT))
        children = [
            self._qos(child) if child.path in classes else self.pod(child, fenced=False)
            for child in cgroup.children
        ]
        if self.needs.fences is not Fences.CLOSED:
            return self._open(cgroup, Level.KUBEPODS, children)
        if self.needs.owns_kubepods:
            return Target(cgroup, Level.KUBEPODS, usable, Method.SET, children)
        # Partitions take CPUs from the effective cpuset, so it is the configured one that tells.
        inherits = self.needs.version == 2 and not cgroup.configured
        method = Method.LEAVE if inherits or usable <= cgroup.configured else Method.SET
        return Target(cgroup, Level.KUBEPODS, cgroup.effective | usable, method, children)

    def pod(self, cgroup: Cgroup, *, fenced: bool) -> Target:
        needs, shared = self.needs, self.needs.shared
        pinned = needs.pinned_pods.get(cgroup.path)
        closed = needs.fences is Fences.CLOSED
        inherit = Method.INHERIT if needs.version == 2 and closed and not pinned else Method.SET
        leaves = [self._leaf(child, cgroup, pinned, inherit) for child in cgroup.children]
        if not closed:
            return self._open(cgroup, Level.POD, leaves)
        if pinned is None:
            return Target(cgroup, Level.POD, shared, inherit if fenced else Method.SET, leaves)
        cpus = pinned.cpus | CpuSet.union(leaf.cpus for leaf in leaves)
        return Target(cgroup, Level.POD, cpus, Method.SET, leaves)

    def _qos(self, cgroup: Cgroup) -> Target:
        pinned = (pod.cpus for path, pod in self.needs.pinned_pods.items() if is_within(path, cgroup.path))
        cpus = self.needs.shared | CpuSet.union(pinned)
        fenced = cpus == self.needs.shared
        pods = [self.pod(child, fenced=fenced) for child in cgroup.children]
        if self.needs.fences is not Fences.CLOSED:
            return self._open(cgroup, Level.QOS, pods)
        return Target(cgroup, Level.QOS, cpus, Method.SET, pods)

    def _open(self, cgroup: Cgroup, level: Level, children: list[Target]) -> Target:
        """On v1, hotplug narrows these for good. On v2 a narrow one that is not ours is somebody's choice."""
        needs = self.needs
        may_widen = needs.version == 1 or (needs.fences is Fences.OPENING and cgroup.configured)
        if may_widen and not needs.everything <= cgroup.configured:
            return Target(cgroup, level, cgroup.configured | needs.everything, Method.SET, children)
        return Target(cgroup, level, cgroup.effective, Method.LEAVE, children)

    def _leaf(self, cgroup: Cgroup, pod: Cgroup, pinned: PinnedPod | None, method: Method) -> Target:
        needs = self.needs
        cpus = pinned.cpus_of(cgroup, needs.shared, needs.pools_seen) if pinned else needs.shared
        choice = self._runtimes_choice(cgroup, pod) if cpus == needs.shared else None
        if choice is None or choice.cpus is None:
            return self._container(cgroup, cpus, method)
        room = cpus if needs.fences is Fences.CLOSED else cpus | needs.reserved
        target = self._container(cgroup, choice.cpus & room or cpus, Method.SET)
        target.choice = choice
        return target

    def _runtimes_choice(self, cgroup: Cgroup, pod: Cgroup) -> Choice | None:
        """CRI-O can put a shared container or a pause process on few CPUs, as a rule the reserved ones."""
        needs, found = self.needs, cgroup.configured
        earlier = self.choices.get(cgroup.path)
        if earlier is not None and found in earlier.expected:
            return Choice(earlier.cpus, frozenset([found]))
        if not found or needs.owns_kubepods or cgroup.path in needs.verified:
            return None
        if needs.fences is Fences.CLOSED and cgroup.path in needs.chosen:
            return Choice(needs.chosen[cgroup.path], frozenset([found]))
        if not found <= needs.reserved or found == pod.configured:
            return None
        pools = needs.pools_seen
        follows = any(found == one & other for one in pools for other in pools)
        return None if follows else Choice(found, frozenset([found]))

    def _container(self, cgroup: Cgroup, cpus: CpuSet, method: Method) -> Target:
        target = Target(cgroup, Level.CONTAINER, cpus, method)
        # A workload decides how deep its tree goes, so this does not recurse.
        pending = [target] if cgroup.children else []
        while pending:
            parent = pending.pop()
            parent.children = [self._workload(child, parent) for child in parent.cgroup.children]
            pending.extend(parent.children)
        return target

    def _workload(self, cgroup: Cgroup, parent: Target) -> Target:
        choice = self._choice(cgroup, parent.cgroup)
        if choice is None:
            inherited = parent.cpus if self.needs.version == 2 else cgroup.configured
            return Target(cgroup, Level.WORKLOAD, inherited, Method.LEAVE)
        cpus = parent.cpus if choice.cpus is None else (choice.cpus & parent.cpus or parent.cpus)
        # v2 narrows a child by itself, so only a follower that has fallen behind needs a write.
        kernel_narrows = self.needs.version == 2 and (choice.cpus is not None or cpus <= cgroup.configured)
        method = Method.LEAVE if kernel_narrows or not cpus else Method.SET
        return Target(cgroup, Level.WORKLOAD, cpus, method, choice=choice)

    def _choice(self, cgroup: Cgroup, parent: Cgroup) -> Choice | None:
        """None for a cgroup whose cpuset nobody has set."""
        seen = frozenset([cgroup.configured])
        earlier = self.choices.get(cgroup.path)
        if earlier is not None:
            # On v1 the kernel itself takes a CPU that goes offline out of parent and child.
            trimmed = {cpus & parent.effective for cpus in earlier.expected if self.needs.version == 1}
            if cgroup.configured in earlier.expected | trimmed:
                return Choice(earlier.cpus, seen)
        if not cgroup.configured:
            return None
        return Choice(None if parent.effective <= cgroup.configured else cgroup.configured, seen)
