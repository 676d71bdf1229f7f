"""The root cgroup of `run`: locking it, making it fit for pods, and undoing that afterwards.

All of this happens before and after the event loop, so it may block.
"""

import logging
import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cpuwarden.core.cgroups.names import CgroupNames, from_the_top
from cpuwarden.core.errors import WardenError
from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CgroupDriver, Settings
from cpuwarden.linux.cgroups.cpuset import read_cpus
from cpuwarden.linux.cgroups.fs import (
    Cgroups,
    lock_root_cgroup,
    make_cgroup,
    missing_controllers,
    processes_in,
    set_controllers,
)
from cpuwarden.linux.cgroups.mounts import find_cgroups, own_cgroup
from cpuwarden.linux.files import require_root_only
from cpuwarden.linux.procfs import membership
from cpuwarden.linux.systemd import Systemd, SystemdError, booted_with_systemd
from cpuwarden.runtimes.process import records
from cpuwarden.runtimes.process.cgroups.paths import (
    OWN_SCOPE,
    NoCgroups,
    RootPaths,
    choose_paths,
    directory_of,
)
from cpuwarden.runtimes.process.cgroups.pods import CgroupManager
from cpuwarden.runtimes.process.records import Records
from cpuwarden.runtimes.process.supervision import find_supervisors

log = logging.getLogger(__name__)

_MANAGER_LEAF = "cpuwarden-manager"
# Nothing here has a runtime's deadline to meet, and systemd answers no call during a reload.
_SYSTEMD_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class CgroupRoot:
    cgroups: Cgroups | None = None
    """None means that CPUs are enforced by affinity."""
    names: CgroupNames | None = None
    systemd: Systemd | None = None
    """Set only where the cgroups are systemd's units. `pods` does not use this connection."""
    notes: tuple[str, ...] = ()
    pods: CgroupManager = field(default_factory=CgroupManager)


@dataclass(frozen=True)
class Change:
    """Something done at or above the root cgroup."""

    kind: Literal["cgroup", "slice", "controllers"]
    path: str
    controllers: tuple[str, ...]


@dataclass(frozen=True)
class SavedRoot:
    """The content of `site.json`."""

    layout: RootPaths
    changes: list[Change]


@contextmanager
def claim_cgroup_root(settings: Settings, state_dir: Path) -> Iterator[CgroupRoot]:
    """The state directory must exist. On exit what was made is removed, unless pods still run in it."""
    # The records name commands to run.
    require_root_only(state_dir)
    saved = Records(state_dir)
    saved.refuse_newer_formats()
    earlier = records.load(saved.root_file, SavedRoot)
    with ExitStack() as stack:
        try:
            root = stack.enter_context(_claim(settings, saved, earlier))
        except (NoCgroups, OSError) as cause:
            _require_that_affinity_will_do(settings, saved, cause)
            root = CgroupRoot(notes=(f"cgroups cannot be used: {cause}",))
        for note in root.notes:
            log.warning("%s", note)
        yield root


def _require_that_affinity_will_do(settings: Settings, saved: Records, cause: Exception) -> None:
    survivors = find_supervisors(saved.pods_dir)
    if any(attempt.instance_id in membership(process.pid) for attempt, process in survivors.items()):
        problem = f"pods of an earlier run are in cgroups, which cannot be managed now: {cause}"
        raise WardenError(problem, remedy="put that right and start again; they keep running") from cause
    if isinstance(cause, SystemdError) and settings.cgroup_root:
        problem = f"the slices of cgroupRoot {settings.cgroup_root} cannot be started: {cause}"
        raise WardenError(problem, remedy="check systemd and D-Bus, or use cgroupDriver cgroupfs") from cause


@contextmanager
def _claim(settings: Settings, saved: Records, earlier: SavedRoot | None) -> Iterator[CgroupRoot]:
    mounts = find_cgroups()
    if mounts is None:
        raise NoCgroups("no cpuset controller is mounted")
    with ExitStack() as stack:

        def connect() -> Systemd:
            return stack.enter_context(closing(Systemd(timeout_s=_SYSTEMD_TIMEOUT_S, version=mounts.version)))

        systemd = connect() if booted_with_systemd() else None
        supervised = {attempt.status_file.parent.name for attempt in find_supervisors(saved.pods_dir)}
        uids = supervised.union(saved.uids())
        setup = None
        if earlier and "cpuset" in earlier.layout.roots:
            setup = _take_over(_Setup(mounts, earlier.layout, systemd, earlier.changes), saved, uids)
        setup = setup or _Setup(mounts, choose_paths(mounts, settings, systemd), systemd, [])
        paths, names, cgroups = setup.paths, setup.paths.names, setup.paths.view(mounts)
        pods = CgroupManager(cgroups, names, connect() if systemd and paths.uses_units else None)
        try:
            setup.create()
        except OSError:
            setup.undo()
            raise
        stack.enter_context(setup.locked())
        _refuse_foreign_pods(pods, names, uids)
        stack.callback(setup.vacate, saved, pods)
        setup.open_for_pods()
        records.save(saved.root_file, SavedRoot(paths, setup.changes))
        pods.create_kubepods(settings.allowed_cpus)
        yield CgroupRoot(cgroups, names, setup.units, tuple(_notes(paths, settings)), pods)


def _take_over(setup: "_Setup", saved: Records, uids: Collection[str]) -> "_Setup | None":
    """The root of a manager that died. Its pods are adopted where they are; with none, it is cleared."""
    if uids and setup.exists():
        return setup
    with suppress(OSError, KeyError, WardenError), setup.locked():
        setup.vacate(saved, CgroupManager(setup.paths.view(setup.mounts), setup.paths.names, setup.units))
    return None


def _refuse_foreign_pods(pods: CgroupManager, names: CgroupNames, uids: Collection[str]) -> None:
    own = {names.pod(qos, uid) for qos in Qos for uid in uids}
    for path in pods.pod_paths():
        if path not in own and pods.members(path):
            raise WardenError(
                f"{path} holds a pod of a kubelet, or of a run with another state directory",
                remedy="use that --state-dir to adopt it, or choose another cgroupRoot",
            )


def _notes(paths: RootPaths, settings: Settings) -> Iterator[str]:
    if paths.setting != (settings.cgroup_root or None):
        yield f"pods stay beneath {paths.names.root}, where they were adopted, until the next clean start"
    if paths.driver is CgroupDriver.SYSTEMD and not paths.uses_units:
        yield "systemd is not running, so cgroups with its slices' names are made directly"
    for controller, loss in (("cpu", "weights and quotas"), ("memory", "memory limits")):
        if controller not in paths.roots:
            yield f"the {controller} controller cannot be used here, so {loss} do not apply"


class _Setup:
    """What is done at and above the root cgroup, so that it can be undone."""

    def __init__(
        self, mounts: Cgroups, paths: RootPaths, systemd: Systemd | None, changes: list[Change]
    ) -> None:
        self.paths = paths
        self.changes = changes
        self.mounts = mounts
        self._systemd = systemd
        self.units = systemd if paths.uses_units else None
        self._path = paths.names.root

    def exists(self) -> bool:
        hierarchies = self.mounts.hierarchies
        return all(
            name in hierarchies and hierarchies[name].exists(root) for name, root in self.paths.roots.items()
        )

    def create(self) -> None:
        if self.units:
            self._start_slices(self.units)
        for controller, root in self.paths.roots.items():
            hierarchy = self.mounts.hierarchies[controller]
            missing = [path for path in from_the_top(root) if not hierarchy.exists(path)]
            for path in missing:
                self.changes.append(Change("cgroup", path, (controller,)))
                make_cgroup(self.mounts, hierarchy, path)

    def locked(self) -> AbstractContextManager[None]:
        return lock_root_cgroup(directory_of(self.mounts, "cpuset", self._path), self._path)

    def open_for_pods(self) -> None:
        if self.mounts.version == 1:
            self._require_cpuset()
        elif not self.paths.uses_units:
            in_use = self.paths.view(self.mounts)
            for path in ["/", *from_the_top(self._path)] if self.paths.setting else [self._path]:
                self._hand_down(path, missing_controllers(in_use, path))
        if self.paths.in_own_scope and self._systemd and OWN_SCOPE not in own_cgroup("name=systemd"):
            # Without the manager in it, the scope would end with its last pod.
            leaf = f"/{_MANAGER_LEAF}" if self.mounts.version == 2 else ""
            self._systemd.attach(OWN_SCOPE, leaf, os.getpid())

    def vacate(self, saved: Records, pods: CgroupManager) -> None:
        kubepods = self.paths.names.kubepods
        try:
            if not pods.members(kubepods):
                pods.remove_kubepods(kubepods)
                self.undo()
                saved.root_file.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot remove cgroup %s: %s", kubepods, error)

    def undo(self) -> None:
        """Whatever somebody else has come to use in the meantime stays."""
        # A root that differs from the cpuset's has a name of our own making, whether recorded or not.
        self.changes += [
            Change("cgroup", root, (name,)) for name, root in self.paths.roots.items() if root != self._path
        ]
        while self.changes:
            change = self.changes.pop()
            try:
                self._undo(change)
            except OSError as error:
                log.info("%s is left in place: %s", change.path, error)

    def _start_slices(self, systemd: Systemd) -> None:
        for path in from_the_top(self._path):
            unit = posixpath.basename(path)
            # systemd would erase a cpuset that was written straight into the file.
            cpus = read_cpus(self.mounts, path)
            if self.mounts.version == 2 and cpus and cpus != systemd.allowed_cpus(unit):
                log.info("%s has the cpuset %s; telling systemd, so that it stays", unit, cpus)
                systemd.set_allowed_cpus(unit, cpus)
            if not any(self.mounts.hierarchies[name].exists(path) for name in self.paths.roots):
                self.changes.append(Change("slice", path, ("cpuset",)))
            systemd.start_unit(unit)

    def _require_cpuset(self) -> None:
        for name in ("cpuset.cpus", "cpuset.mems"):
            if not self.mounts.cpuset.read(self._path, name):
                file = f"{directory_of(self.mounts, 'cpuset', self._path)}/{name}"
                raise WardenError(f"{file} is empty, so nothing can run there", remedy="write a list into it")

    def _hand_down(self, path: str, controllers: list[str]) -> None:
        if not controllers:
            return
        unified = self.mounts.cpuset
        # Only the machine's top cgroup, which has no type, may both hold processes and hand controllers down.
        is_top = not os.path.exists(f"{directory_of(self.mounts, 'cpuset', path)}/cgroup.type")
        residents = set() if is_top else processes_in(unified, path)
        if residents - {os.getpid()}:
            raise NoCgroups(f"cgroup {path} holds other processes, so cgroup v2 gives its children no cpuset")
        if residents:
            leaf = posixpath.join(path, _MANAGER_LEAF)
            make_cgroup(self.mounts, unified, leaf)
            self.changes.append(Change("cgroup", leaf, ("cpuset",)))
            unified.write(leaf, "cgroup.procs", str(os.getpid()))
        set_controllers(unified, path, controllers, enabled=True)
        self.changes.append(Change("controllers", path, tuple(controllers)))

    def _undo(self, change: Change) -> None:
        hierarchy = self.mounts.hierarchies.get(change.controllers[0])
        exists = hierarchy is not None and hierarchy.exists(change.path)
        children = hierarchy.children(change.path) if hierarchy and exists else []
        if hierarchy is None or any(posixpath.basename(child) != _MANAGER_LEAF for child in children):
            return
        if change.kind == "slice":
            if self._systemd and not self._systemd.has_members(posixpath.basename(change.path)):
                self._systemd.stop_unit(posixpath.basename(change.path))
        elif change.kind == "controllers" and exists:
            set_controllers(hierarchy, change.path, change.controllers, enabled=False)
        elif exists:
            if posixpath.basename(change.path) == _MANAGER_LEAF and own_cgroup("cpuset") == change.path:
                hierarchy.write(posixpath.dirname(change.path), "cgroup.procs", str(os.getpid()))
            hierarchy.remove(change.path)
