"""What the manager decides from, other than pods: the machine, the settings, and a kubelet's checkpoint."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cpuwarden.config import LabelsUnknownError, LoadedSettings
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.guard import guarded_pools
from cpuwarden.core.notices import Condition, ConditionId, Mode
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import CpuPolicy, ModeSetting, Settings
from cpuwarden.core.topology import Topology
from cpuwarden.kubelet.checkpoint import Checkpoint, parse_checkpoint
from cpuwarden.linux.filetree import FileTree
from cpuwarden.linux.sysfs import read_topology
from cpuwarden.logs import fields

log = logging.getLogger(__name__)

Grants = Mapping[str, Mapping[str, CpuSet]]
_Stamp = tuple[int, int, int] | None


def _stamp(path: Path) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class LiveTopology:
    """Reads the whole machine again only when the list of online CPUs has changed."""

    def __init__(self, tree: FileTree) -> None:
        self._tree = tree
        self._online = self._read_online()
        self._topology = read_topology(tree)

    def __call__(self) -> Topology:
        online = self._read_online()
        if online != self._online:
            self._topology = read_topology(self._tree)
            self._online = online
        return self._topology

    def _read_online(self) -> str | None:
        return self._tree.read("/sys/devices/system/cpu/online")


class SettingsWatch:
    """Notices changed settings. Invalid ones are reported, and the old ones stay in force."""

    def __init__(
        self,
        load: Callable[[], LoadedSettings],
        paths: Iterable[Path],
        load_last: Callable[[], LoadedSettings | None] = lambda: None,
        check: Callable[[Settings], object] = lambda settings: None,
    ) -> None:
        """`load_last` stands in when `load` fails, or when `check` refuses the first settings by raising."""
        self.on_reload: Callable[[], None] = lambda: None
        self.conditions: list[Condition] = []
        self._load, self._load_last = load, load_last
        self._paths = tuple(paths)
        self._last_read = self._last_seen = self._stamps(())
        try:
            check((loaded := load()).settings)
        except WardenError as error:
            if (last := self._fall_back(check)) is None:
                raise
            self._refuse(error)
            loaded = last
        self._accept(loaded)

    def poll(self, apply: Callable[[Settings], None]) -> bool:
        stamps = self._stamps(self.loaded.files)
        # A file that is still being written can be valid, so it must first be the same at two polls.
        steady, self._last_seen = stamps == self._last_seen, stamps
        return steady and stamps != self._last_read and self.reload(apply)

    def reload(self, apply: Callable[[Settings], None]) -> bool:
        """Pass the settings to `apply`, which may refuse them by raising. True if it took them."""
        self._last_read = self._stamps(self.loaded.files)
        try:
            loaded = self._load()
            apply(loaded.settings)
        except WardenError as error:
            self._refuse(error)
            # What comes from the kubelet may have changed meanwhile.
            if (last := self._fall_back(apply)) and last.settings != self.loaded.settings:
                self._accept(last)
        else:
            log.info("reloaded the settings", extra=fields(group=loaded.group))
            self.conditions = []
            self._accept(loaded)
        self.on_reload()
        return not self.conditions

    def _fall_back(self, apply: Callable[[Settings], object]) -> LoadedSettings | None:
        with suppress(WardenError):
            if last := self._load_last():
                apply(last.settings)
                return last
        return None

    def _refuse(self, error: WardenError) -> None:
        condition = settings_condition(error)
        if [condition] != self.conditions:
            log.error("%s", condition.message)
        self.conditions = [condition]

    def _accept(self, loaded: LoadedSettings) -> None:
        self.loaded = loaded
        self._last_seen = self._stamps(loaded.files)
        # The stamps from before the load count, or a change made during it would never be read.
        self._last_read = {
            path: self._last_read.get(path, stamp if path in loaded.files else None)
            for path, stamp in self._last_seen.items()
        }
        for warning in loaded.warnings:
            log.warning("%s", warning)

    def _stamps(self, files: Iterable[Path]) -> dict[Path, _Stamp]:
        # A drop-in that was refused is not among the files that were read.
        patterns = (f"{glob.escape(str(path))}/**/*.conf" for path in self._paths)
        drop_ins = (Path(name) for it in patterns for name in glob.glob(it, recursive=True))
        return {path: _stamp(path) for path in (*self._paths, *drop_ins, *files)}


def settings_condition(error: WardenError) -> Condition:
    unknown = isinstance(error, LabelsUnknownError)
    kind = ConditionId.LABELS_UNKNOWN if unknown else ConditionId.SETTINGS_INVALID
    return Condition(kind, f"the new settings are not in force: {error}")


class Kubelet:
    """The kubelet beside the agent: its settings, and its checkpoint as it now stands."""

    def __init__(self, settings: Settings, checkpoint_file: Path) -> None:
        self.settings = settings
        self.checkpoint: Checkpoint | None = None
        self.grants: Grants = {}
        """The same object for as long as they stay the same. They outlast a file that cannot be read."""
        self.known = NO_CPUS
        """The CPUs that the file accounts for."""
        self.trouble = ""
        self._path = checkpoint_file
        self._data: bytes | None = None

    @property
    def is_static(self) -> bool:
        """Either sign is enough: to choose CPUs beside a kubelet that does so too is the worse mistake."""
        in_file = self.checkpoint is not None and self.checkpoint.policy == CpuPolicy.STATIC
        return in_file or self.settings.policy is CpuPolicy.STATIC

    def read(self) -> bool:
        """True if the file has changed. Its times and inode are too coarse to tell, and it is small."""
        try:
            data = self._path.read_bytes()
        except OSError as error:
            changed, self._data, self.checkpoint = self._data is not None, None, None
            self.trouble = f"{self._path}: {error.strerror}"
            return changed
        if data == self._data:
            return False
        self._data, self.checkpoint = data, None
        try:
            self.checkpoint = checkpoint = parse_checkpoint(data.decode(errors="replace"), str(self._path))
        except InputError as error:
            self.trouble = f"{error.source}: {error.problem}"
            return True
        self.trouble = _objection(checkpoint) and f"{self._path}: {_objection(checkpoint)}"
        if not self.trouble:
            grants = checkpoint.grants
            self.grants = self.grants if grants == self.grants else grants
            self.known = checkpoint.shared | CpuSet.union(
                cpus for own in grants.values() for cpus in own.values()
            )
        return True

    def witness(self, uid: str, name: str, cpus: CpuSet) -> None:
        """A container comes with a grant. A kubelet that cannot write its file goes on from memory."""
        if self.checkpoint is None or cpus in (self.checkpoint.shared, self.grants.get(uid, {}).get(name)):
            return
        held = {other: CpuSet.union(own.values()) for other, own in self.grants.items()}
        rest = {other: own for other, own in self.grants.items() if held[other].isdisjoint(cpus)}
        self.grants = {**rest, uid: {**self.grants.get(uid, {}), name: cpus}}


def _objection(checkpoint: Checkpoint) -> str:
    if checkpoint.policy != CpuPolicy.STATIC:
        return f"it has the policy {checkpoint.policy!r}, and the kubelet's settings say static"
    if not checkpoint.checksum_ok:
        return "its checksum is wrong"
    if checkpoint.by_container_id:
        return "it is from a kubelet older than 1.18"
    return "" if checkpoint.shared or checkpoint.entries else "the kubelet has yet to fill it in"


class Inputs:
    """`refresh` is cheap enough for every reply. `pools` is the same object until something changes."""

    def __init__(
        self,
        settings: Settings,
        topology: Callable[[], Topology],
        root_cpus: Callable[[bool], CpuSet | None],
        kubelet: Kubelet | None = None,
        is_managed: Callable[[], bool] = lambda: False,
    ) -> None:
        """`root_cpus` is told whether the kubelet is static. `is_managed` is for `mode: guard`."""
        self.kubelet = kubelet
        self.settings = settings
        self.mode, self.follows_kubelet = Mode.MANAGE, False
        self._topology = topology
        self._root_cpus = root_cpus
        self._is_managed = is_managed
        self._sources: tuple[object, ...] = ()
        self._ever_in_root = self._unplugged = NO_CPUS
        self._trouble: list[str] = []
        self._derive(settings)

    @property
    def blind(self) -> bool:
        """Whether the kubelet's grants cannot be known for now."""
        return self.follows_kubelet and self.kubelet is not None and bool(self.kubelet.trouble)

    @property
    def conditions(self) -> list[Condition]:
        conditions = [Condition(ConditionId.POOLS_STALE, trouble) for trouble in self._trouble]
        if self.blind and self.kubelet:
            message = f"no cpuset is written while the kubelet's grants are unknown: {self.kubelet.trouble}"
            conditions.append(Condition(ConditionId.CHECKPOINT_UNREADABLE, message))
        return conditions

    def checkpoint_changed(self) -> bool:
        return self.kubelet is not None and self.kubelet.read()

    def reconfigure(self, settings: Settings) -> None:
        """Raises `WardenError`, and changes nothing, if the settings do not fit the machine."""
        self._derive(settings)

    def refresh(self) -> None:
        """If no pools can be made, the last ones stay."""
        try:
            self._derive(self.settings)
        except (WardenError, OSError) as error:
            self._trouble = [f"keeping the earlier CPU pools: {error}"]

    def _derive(self, settings: Settings) -> None:
        kubelet, topology = self.kubelet, self._topology()
        if kubelet:
            kubelet.read()
        static = kubelet is not None and kubelet.is_static
        mode, root = self._mode(settings.mode, static), self._root_cpus(static)
        sources = (topology, root, settings, mode, static and kubelet and (kubelet.known, kubelet.settings))
        if sources != self._sources:
            if kubelet and static:
                known = kubelet.known or topology.online
                self.pools: Pools = guarded_pools(
                    topology, _as_guarded(settings, kubelet.settings), root, known
                )
            else:
                in_force = settings if mode is Mode.MANAGE else _as_unmanaged(settings)
                self.pools = derive_pools(topology, in_force, root)
        self._sources, self.settings, self.mode, self.follows_kubelet = sources, settings, mode, static
        self._trouble = self._follow_hotplug(topology, root)

    def _mode(self, setting: ModeSetting, static: bool) -> Mode:
        if self.kubelet is None:
            return Mode.MANAGE
        if setting is ModeSetting.OBSERVE:
            return Mode.OBSERVE
        if static:
            return Mode.GUARD
        # An agent never abandons its grants.
        return Mode.MANAGE if setting is ModeSetting.AUTO or self._is_managed() else Mode.OBSERVE

    def _follow_hotplug(self, topology: Topology, root: CpuSet | None) -> list[str]:
        self._unplugged = (self._unplugged | self._ever_in_root - topology.online) - (root or NO_CPUS)
        self._ever_in_root |= root or NO_CPUS
        if root is None or not (missing := self._unplugged & topology.online):
            return []
        return [
            f"CPUs {missing} are online again, but cgroup v1 did not give them back to the root cgroup; "
            "add them to its cpuset.cpus and to its ancestors', from the top down"
        ]


def _as_guarded(ours: Settings, kubelets: Settings) -> Settings:
    """It is the kubelet that chooses, so its ways count and ours do not."""
    return replace(
        ours,
        policy=CpuPolicy.STATIC,
        options=kubelets.options,
        numa_policy=kubelets.numa_policy,
        numa_scope=kubelets.numa_scope,
        prefer_closest_numa_nodes=kubelets.prefer_closest_numa_nodes,
    )


def _as_unmanaged(ours: Settings) -> Settings:
    return replace(ours, policy=CpuPolicy.NONE, options=frozenset())
