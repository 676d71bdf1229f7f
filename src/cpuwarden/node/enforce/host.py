"""`isolateHost`: every cgroup beside the pods' leaves exclusive CPUs, and loose processes get one."""

import errno
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from cpuwarden.core.cgroups.names import CgroupNames, ancestors, is_within, slice_path
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId
from cpuwarden.core.settings import Settings
from cpuwarden.core.topology import Topology
from cpuwarden.linux.cgroups.cpuset import effective_cpus, partitioned_cpus, read_cpus, read_tree, write_cpus
from cpuwarden.linux.cgroups.fs import VANISHED, Cgroups, children_of, processes_in
from cpuwarden.linux.cgroups.mounts import cgroup_of
from cpuwarden.linux.cgroups.partition import PartitionType, read_partition
from cpuwarden.linux.cgroups.system import SystemCgroup
from cpuwarden.linux.filetree import FileTree, FolderTree
from cpuwarden.linux.hotplug import Replugs
from cpuwarden.linux.sysfs import listed_cpus
from cpuwarden.linux.systemd import Systemd, SystemdError
from cpuwarden.node.enforce.journal import (
    Journal,
    Mask,
    MaskController,
    Reading,
    SavedMask,
    UndoJournal,
    excuse_loss,
    observe,
    restore_all,
    write_all,
)

# From this version on, an affinity that was set on purpose outlasts a change of cpuset.
_KEEPS_AFFINITY = (6, 2)


def open_room(cgroups: Cgroups, settings: Settings, topology: Topology, root: Path) -> CpuSet:
    """The CPUs that host services use where no cpuset holds them back.

    Writing a cpuset hands all of its CPUs to every task in it. One that merely left out the exclusive
    CPUs would therefore spread services over CPUs that their inherited affinity had kept them off.
    """
    tree = FolderTree(root)
    possible = listed_cpus(tree, "possible") or topology.online
    affinity = _affinity_of_init(tree)
    # A partition at the top turns invalid as soon as a sibling's cpuset names one of its CPUs.
    shunned = (isolated_pool(settings, topology) - affinity) | _top_partitions(cgroups)
    if affinity and _forgets_affinity(tree):
        # This covers systemd's `CPUAffinity=`.
        cpuset = effective_cpus(cgroups, cgroup_of(tree.read("/proc/1/cgroup") or "", "cpuset") or "/")
        shunned |= (cpuset or NO_CPUS) - affinity - topology.isolated
    return possible - shunned if topology.online - shunned else possible


def whole_machine(cgroups: Cgroups) -> CpuSet:
    """The top cgroup's CPUs, with those that containers' partitions have taken from it for now."""
    lent = CpuSet.union(partitioned_cpus(cgroups, path) for path in children_of(cgroups.cpuset, "/"))
    return (effective_cpus(cgroups, "/") or NO_CPUS) | (lent - _top_partitions(cgroups))


def _top_partitions(cgroups: Cgroups) -> CpuSet:
    cpus = NO_CPUS
    for path in children_of(cgroups.cpuset, "/") if cgroups.version == 2 else ():
        with suppress(OSError):
            found = read_partition(cgroups, path)
            if found.type != PartitionType.MEMBER and not found.invalid:
                cpus |= read_cpus(cgroups, path)
    return cpus


def isolated_pool(settings: Settings, topology: Topology) -> CpuSet:
    """Isolated CPUs that are left to others may well be running a host service on purpose."""
    return topology.isolated if settings.allowed_cpus is None else topology.isolated & settings.allowed_cpus


def _affinity_of_init(tree: FileTree) -> CpuSet:
    found = re.search(r"^Cpus_allowed_list:\s*([0-9,-]+)$", tree.read("/proc/1/status") or "", re.MULTILINE)
    return CpuSet.parse(found[1]) if found else NO_CPUS


def _forgets_affinity(tree: FileTree) -> bool:
    release = re.match(r"(\d+)\.(\d+)", tree.read("/proc/sys/kernel/osrelease") or "")
    return release is not None and (int(release[1]), int(release[2])) < _KEEPS_AFFINITY


class CgroupMask(Mask):
    def __init__(
        self, cgroups: Cgroups, path: str, open_room: Callable[[], CpuSet], parent: SavedMask | None = None
    ) -> None:
        """`open_room` gives the CPUs that host services use where no cpuset holds them back.

        `parent` is the record of the v1 cpuset that this one may have been copied from.
        """
        self.name = self._path = path
        self._cgroups = cgroups
        self._open_room = open_room
        self._parent = parent

    def read(self) -> CpuSet:
        try:
            return CpuSet.parse(self._cgroups.cpuset.read(self._path, "cpuset.cpus"))
        except FileNotFoundError:
            if not self._cgroups.cpuset.exists(self._path):
                raise
            # Its parent does not hand the controller down yet.
            return NO_CPUS

    def write(self, cpus: CpuSet) -> None:
        write_cpus(self._cgroups, self._path, cpus, top="/")

    def remember(self, found: CpuSet, earlier: SavedMask | None) -> SavedMask:
        if earlier is None and self._parent is not None and found in self._parent.expected:
            return replace(self._parent, expected=frozenset([found]))
        room = found
        if not found or self._machine() <= found:
            # On v1 "every CPU" can only be written as those that are online.
            room = self._open_room() & found if found and self._cgroups.version == 2 else self._open_room()
        return SavedMask(found, room, frozenset([found]))

    def as_stored(self, cpus: CpuSet) -> CpuSet:
        # v1 takes a CPU that goes offline out of every cpuset.
        return cpus & self._machine() if self._cgroups.version == 1 else cpus

    def restore(self, saved: SavedMask, current: CpuSet) -> str | None:
        if saved.room and not self.as_stored(saved.room):
            # All of its CPUs are offline, and v1 has emptied it.
            return None
        earlier_effect = self.as_stored(saved.room) or self._machine()
        if current == saved.original and (not current or earlier_effect <= current):
            return None
        if current != earlier_effect:
            self.write(earlier_effect)
        if not saved.original and not self._clearing_spreads(saved):
            try:
                self.write(NO_CPUS)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        return self._left_explicit(saved)

    def _clearing_spreads(self, saved: SavedMask) -> bool:
        """From Linux 7.0 on a cpuset in use can be emptied, and its tasks then get the isolcpus CPUs too."""
        return self._cgroups.linux >= 7 and not saved.original and not self._machine() <= saved.room

    def _left_explicit(self, saved: SavedMask) -> str | None:
        now = self.read()
        if self._clearing_spreads(saved):
            return f"{self.name} keeps the cpuset {now}: without one, host services would get isolated CPUs"
        if not saved.original and now:
            return f"{self.name} keeps an explicit cpuset, {now}: the kernel cannot empty one that is in use"
        if not self.as_stored(saved.original) <= now:
            return (
                f"{self.name} keeps the cpuset {now}, not {saved.original}: "
                "a wider one would spread host services over CPUs that they were kept off"
            )
        return None

    def _machine(self) -> CpuSet:
        if self._cgroups.version == 1:
            return effective_cpus(self._cgroups, "/") or NO_CPUS
        return whole_machine(self._cgroups)


class UnitMask(CgroupMask):
    """Read from the kernel, which spares a D-Bus call on each pass; written through systemd, to last."""

    def __init__(
        self, cgroups: Cgroups, path: str, open_room: Callable[[], CpuSet], systemd: Systemd
    ) -> None:
        super().__init__(cgroups, path, open_room)
        self._unit = posixpath.basename(path)
        self._systemd = systemd

    def write(self, cpus: CpuSet) -> None:
        try:
            self._systemd.set_allowed_cpus(self._unit, cpus)
        except SystemdError as error:
            # The CPUs' owner is about to start, and cannot wait for systemd.
            super().write(cpus)
            problem = f"{error.strerror}; its cpuset is set, but a reload can undo that until systemd is told"
            raise OSError(error.errno, problem) from error
        if self.read() != cpus:
            # A cgroup can have a slice's name although systemd never started it.
            super().write(cpus)

    def remember(self, found: CpuSet, earlier: SavedMask | None) -> SavedMask:
        try:
            unit_property = self._systemd.allowed_cpus(self._unit)
        except SystemdError:
            # A narrow cpuset nearly always comes from the property, and an open one has the effect of none.
            unit_property = NO_CPUS if self._machine() <= found else found
        if earlier is not None and unit_property in earlier.expected:
            # Somebody wrote the file behind systemd's back, and the property is still ours.
            unit_property = earlier.unit_property
        return replace(super().remember(found, earlier), unit_property=unit_property)

    def restore(self, saved: SavedMask, current: CpuSet) -> str | None:
        # Clearing the property leaves a populated cgroup as narrow as it was, so it is widened first.
        if current not in (saved.original, saved.room):
            self._systemd.set_allowed_cpus(self._unit, saved.room)
        if not (current and self._clearing_spreads(saved)):
            self._restore_property(saved)
        return CgroupMask(self._cgroups, self._path, self._open_room).restore(saved, self.read())

    def forget(self, saved: SavedMask) -> None:
        # A slice keeps its properties while it is stopped.
        if self._systemd.allowed_cpus(self._unit) in saved.expected:
            self._restore_property(saved)

    def _restore_property(self, saved: SavedMask) -> None:
        if self._systemd.allowed_cpus(self._unit) != saved.unit_property:
            self._systemd.set_allowed_cpus(self._unit, saved.unit_property)


OWN_SYSTEM_CGROUP: Final = "/system"
# runc puts containers beneath PID 1's v1 cgroup, unless that has this name.
INIT_SCOPE: Final = "/init.scope"

_MADE = {INIT_SCOPE: "made a cgroup for PID 1", OWN_SYSTEM_CGROUP: "made the system cgroup"}


class HostIsolation(MaskController):
    setting, subject, condition = "isolateHost", "host services", ConditionId.HOST_NOT_ISOLATED

    def __init__(
        self,
        journal: UndoJournal,
        cgroups: Cgroups,
        names: CgroupNames | None,
        systemd: Systemd | None,
        root: Path = Path("/"),
    ) -> None:
        """`systemd` is None on a host that was not booted with it."""
        self._journal = Journal(journal, "host")
        self._cgroups = cgroups
        self._names = names
        self._systemd = systemd
        self._root = root
        self._replugs = Replugs(root)
        # systemd leaves v1's cpuset hierarchy alone, so using it takes no process away from its unit.
        self._uses_units = systemd is not None and cgroups.version == 2
        cpuset_only, proc = Cgroups(cgroups.version, {"cpuset": cgroups.cpuset}), root / "proc"
        self._own = {
            INIT_SCOPE: SystemCgroup(cpuset_only, INIT_SCOPE, proc, lambda process: process.pid == 1),
            OWN_SYSTEM_CGROUP: SystemCgroup(
                cpuset_only, OWN_SYSTEM_CGROUP, proc, lambda process: process.pid != 1
            ),
        }

    def is_on(self, settings: Settings) -> bool:
        return settings.isolate_host

    def isolate(self, settings: Settings, topology: Topology, exclusive: CpuSet) -> list[str]:
        self._journal.load()
        if not exclusive and self._journal.is_empty:
            return []
        # A configured system cgroup is swept by whoever keeps it: the loop, or the kubelet.
        sweeps = not self._uses_units and not (self._systemd is None and settings.system_cgroups)
        own = [path for path in _MADE if sweeps and not self._holds_pods(path)]
        notes = self._dissolve(keep=own)
        if OWN_SYSTEM_CGROUP in own:
            notes += self._sweep(own)
        elif sweeps:
            notes.append(_holds_pods(OWN_SYSTEM_CGROUP))
        paths = self._beside_the_pods()
        notes += self._restore(keep=paths)
        if self._cgroups.version == 1 and (replugged := self._replugs.since_last_call(topology.online)):
            excuse_loss(self._journal, replugged)
        room = cache(partial(open_room, self._cgroups, settings, topology, self._root))
        readings = []
        for path in paths:
            try:
                readings.append(observe(self._journal, self._mask(path, room)))
            except OSError as error:
                if error.errno not in VANISHED:
                    notes.append(_failed(path, error))
        return notes + self._narrow(readings, topology, exclusive, isolated_pool(settings, topology))

    def restore(self) -> list[str]:
        self._journal.load()
        if self._journal.is_empty:
            return []
        notes = self._dissolve(keep=())
        # A v1 cpuset that was copied from a narrowed one since the last pass is owed its CPUs too.
        for path in self._beside_the_pods() if self._cgroups.version == 1 else ():
            if path not in self._journal.masks and posixpath.dirname(path) in self._journal.masks:
                with suppress(OSError):
                    observe(self._journal, self._mask(path, self._whole_machine))
        return notes + self._restore(keep=())

    def _holds_pods(self, path: str) -> bool:
        return self._names is not None and is_within(self._names.kubepods, path)

    def _sweep(self, own: list[str]) -> list[str]:
        if INIT_SCOPE in own and _MADE[INIT_SCOPE] not in self._journal.deeds and not self._may_move_init():
            own = [OWN_SYSTEM_CGROUP]
        self._journal.deeds.update(_MADE[path] for path in own if not self._cgroups.cpuset.exists(path))
        self._journal.save()
        return [note for path in own for note in self._own[path].sweep()]

    def _may_move_init(self) -> bool:
        """A move would cost PID 1 an affinity of its own, which every later service inherits."""
        everywhere = effective_cpus(self._cgroups, "/") or NO_CPUS
        return (
            1 in processes_in(self._cgroups.cpuset, "/")
            and everywhere <= _affinity_of_init(FolderTree(self._root))
            and not self._cgroups.cpuset.exists(INIT_SCOPE)
        )

    def _beside_the_pods(self) -> list[str]:
        """The siblings of `kubepods` and of each cgroup above it, parents first."""
        above = ancestors(self._names.kubepods) if self._names else ["/"]
        beside = (path for parent in above for path in children_of(self._cgroups.cpuset, parent))
        homes = [path for path in beside if not self._holds_pods(path)]
        if self._cgroups.version == 2:
            return homes
        # v1 narrows no child by itself, and refuses to narrow its parent past it.
        found = [tree for home in homes if (tree := read_tree(self._cgroups, home)) and tree.configured]
        for cgroup in found:
            found.extend(child for child in cgroup.children if child.configured)
        return [cgroup.path for cgroup in found]

    def _mask(self, path: str, room: Callable[[], CpuSet]) -> Mask:
        # A property on any other unit would rewrite its device rules, which can take a container's GPU.
        is_slice = path.endswith(".slice") and path == slice_path(posixpath.basename(path))
        if self._systemd is not None and self._uses_units and (is_slice or path == INIT_SCOPE):
            return UnitMask(self._cgroups, path, room, self._systemd)
        parent = self._journal.masks.get(posixpath.dirname(path)) if self._cgroups.version == 1 else None
        return CgroupMask(self._cgroups, path, room, parent)

    def _narrow(
        self, readings: list[Reading], topology: Topology, exclusive: CpuSet, isolated: CpuSet
    ) -> list[str]:
        notes = []
        wrong = []
        for reading in readings:
            room = reading.mask.as_stored(reading.saved.room)
            cpus = room - exclusive
            # Only a cpuset that somebody narrowed on purpose keeps its isolated CPUs.
            if topology.online <= room and (cpus - isolated) & topology.online:
                cpus -= isolated
            if not cpus & topology.online:
                notes.append(_no_room(reading.mask.name, room))
                cpus = room
            # Several values stay expected until systemd has confirmed one.
            untold = isinstance(reading.mask, UnitMask) and len(reading.saved.expected) > 1
            if cpus and (cpus != reading.current or untold):
                wrong.append((reading, cpus))
        changes = [(reading.mask, cpus) for reading, cpus in wrong]
        if self._cgroups.version == 1 and len(readings) > 1:
            changes = _nested_order(wrong)
        failures = write_all(self._journal, changes)
        return notes + [_failed(name, error) for name, error in failures.items()]

    def _restore(self, keep: Collection[str]) -> list[str]:
        dropped = sorted(self._journal.masks.keys() - keep)
        notes = restore_all(self._journal, [self._mask(path, self._whole_machine) for path in dropped])
        self._journal.save()
        return notes

    def _dissolve(self, keep: Collection[str]) -> list[str]:
        """Return the processes to the top cgroup, where they came from, and remove the cgroups we made."""
        notes = []
        for path, deed in _MADE.items():
            if deed not in self._journal.deeds or path in keep:
                continue
            self._journal.deeds.remove(deed)
            saved = self._journal.masks.get(path)
            if saved is None or self._whole_machine() <= saved.room:
                notes += self._own[path].undo()
            else:
                notes.append(
                    f"the cgroup {path} stays: in the top cgroup its processes would spread "
                    "over CPUs that they were kept off"
                )
        return notes

    def _whole_machine(self) -> CpuSet:
        return whole_machine(self._cgroups)


class NoHostIsolation(MaskController):
    """Stands in where cgroups cannot be written, to say so."""

    setting, subject, condition = "isolateHost", "host services", ConditionId.HOST_NOT_ISOLATED

    def __init__(self, journal: UndoJournal) -> None:
        self._journal = Journal(journal, "host")

    def is_on(self, settings: Settings) -> bool:
        return settings.isolate_host

    def isolate(self, settings: Settings, topology: Topology, exclusive: CpuSet) -> list[str]:
        return ["isolateHost is not in force, because cgroups cannot be written here; run as root"]

    def restore(self) -> list[str]:
        return []


def _nested_order(wrong: list[tuple[Reading, CpuSet]]) -> list[tuple[Mask, CpuSet]]:
    """Grow parents first, then shrink children first."""
    grown = [(reading.mask, reading.current | cpus) for reading, cpus in wrong if cpus - reading.current]
    shrunk = [(reading.mask, cpus) for reading, cpus in reversed(wrong) if reading.current - cpus]
    return grown + shrunk


def _holds_pods(path: str) -> str:
    return (
        f"isolateHost cannot gather the host's processes in {path}, because the pods' cgroups are inside it; "
        "set cgroupRoot to a cgroup outside it, such as /pods"
    )


def _no_room(path: str, room: CpuSet) -> str:
    return (
        f"isolateHost leaves {path} as it is, because its own cpuset ({room}) has no other CPU online; "
        "widen it, or put those CPUs in reservedSystemCPUs"
    )


def _failed(path: str, error: OSError) -> str:
    return f"isolateHost is incomplete for {path}: {error.strerror}"
