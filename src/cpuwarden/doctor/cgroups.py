"""The pods and containers in the cgroup tree. No runtime is asked: on a sick node it may not answer."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cpuwarden.config.checks import RESERVED_CGROUPS
from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.doctor.facts import (
    PAUSE,
    SHORT_ID_LENGTH,
    VALID_PARTITIONS,
    Cgroups,
    ChildCgroup,
    Container,
    Kubelet,
    Pod,
    Process,
    Quota,
    UnknownError,
    Warden,
    kubelet_settings,
)
from cpuwarden.linux.cgroups.mounts import CgroupMount, effective_cpus, read_mounts
from cpuwarden.linux.filetree import FileTree
from cpuwarden.linux.sysfs import read_cpu_list
from cpuwarden.machine.load import cpus_with_partitions

_CGROUP_SETTINGS = ("systemCgroups", *RESERVED_CGROUPS)

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_NUMBER = re.compile(r"[0-9]{1,18}")
_THROTTLED = re.compile(r"^nr_throttled ([0-9]{1,18})$", re.MULTILINE)
# The kubelet links each container's log as POD_NAMESPACE_CONTAINER-ID.log, cut to 255 characters.
_LOG_LINKS = "/var/log/containers"
_LOG_LINK = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{12,64})\.log")
_MOST_LEVELS = 8


def read_cgroups(
    tree: FileTree, kubelet: Kubelet | None, warden: Warden | None, processes: Sequence[Process]
) -> Cgroups:
    mounts = read_mounts(tree)
    cpuset = mounts.get("cpuset")
    if cpuset is None or not tree.exists(cpuset.point):
        raise UnknownError("no cpuset cgroup controller is mounted")
    pause_cgroups = frozenset(process.cgroup for process in processes if process.name == PAUSE)
    reader = _Reader(tree, cpuset, mounts.get("cpu", cpuset), _container_names(tree), pause_cgroups)
    trees = [names for names in candidate_roots(kubelet, warden) if reader.exists(names.kubepods)]
    return Cgroups(
        version=cpuset.version,
        kubepods={
            path: cpus_with_partitions(tree, cpuset, path, [path]) or NO_CPUS
            for path in (names.kubepods for names in trees)
        },
        pods=[pod for names in trees for pod in reader.pods(names)],
        lacking={path: _lacking(tree, mounts, name, path) for name, path in _named_cgroups(kubelet, warden)},
    )


def candidate_roots(kubelet: Kubelet | None, warden: Warden | None) -> list[CgroupNames]:
    """Under both drivers, because a runtime can overrule the kubelet's."""
    cgroup_root = kubelet_settings(kubelet).cgroup_root if kubelet else None
    candidates = [CgroupNames.for_setting(driver, cgroup_root) for driver in CgroupDriver]
    if warden and warden.state and (saved := warden.state.tree):
        candidates.append(CgroupNames(saved.driver, posixpath.normpath("/" + saved.root.lstrip("/"))))
    return list(dict.fromkeys(candidates))


def _named_cgroups(kubelet: Kubelet | None, warden: Warden | None) -> Iterator[tuple[str, str]]:
    for config in (manager.config for manager in (kubelet, warden) if manager and manager.config):
        yield from ((name, str(config.fields[name])) for name in _CGROUP_SETTINGS if config.fields.get(name))


def _lacking(tree: FileTree, mounts: Mapping[str, CgroupMount], setting: str, cgroup: str) -> list[str]:
    """`/system.slice/kubelet.service` is a path as written, but a reserved `/runtime` can be a slice."""

    def lacking_at(path: str) -> list[str]:
        folders = {name: mount.folder(path) for name, mount in mounts.items() if "=" not in name}
        return sorted(name for name, folder in folders.items() if not (folder and tree.exists(folder)))

    as_written = lacking_at("/" + cgroup.lstrip("/"))
    if setting == "systemCgroups":
        return as_written
    return min(as_written, lacking_at(CgroupNames.for_setting(CgroupDriver.SYSTEMD, cgroup).root), key=len)


def _container_names(tree: FileTree) -> dict[str, tuple[str, str]]:
    """The pod and the name, by the start of the container's id."""
    links = filter(None, map(_LOG_LINK.fullmatch, tree.names(_LOG_LINKS)))
    return {link[4][:SHORT_ID_LENGTH]: (f"{link[2]}/{link[1]}", link[3]) for link in links}


@dataclass(frozen=True)
class _Reader:
    tree: FileTree
    cpuset: CgroupMount
    cpu: CgroupMount
    names: Mapping[str, tuple[str, str]]
    pause_cgroups: frozenset[str]

    @cached_property
    def _logs_are_listed(self) -> bool:
        """The folder is empty where no container has ever started, and pause containers run even there."""
        return self.tree.exists(_LOG_LINKS) and not self.tree.forbidden(_LOG_LINKS)

    def exists(self, cgroup: str) -> bool:
        return any(
            self.tree.exists(folder) for mount in (self.cpuset, self.cpu) if (folder := mount.folder(cgroup))
        )

    def effective(self, cgroup: str) -> CpuSet:
        return effective_cpus(self.tree, self.cpuset, cgroup) or NO_CPUS

    def pods(self, names: CgroupNames) -> Iterator[Pod]:
        for qos in Qos:
            before, _, after = names.pod(qos, "\0").partition("\0")
            # A pod that is missing from the cpuset hierarchy is a finding in itself.
            for path in sorted({*self._children(names.qos(qos)), *self._children(names.qos(qos), self.cpu)}):
                if path.startswith(before) and path.endswith(after):
                    uid = path.removeprefix(before).removesuffix(after)
                    yield self._pod(path, uid.replace("_", "-") if after else uid)

    def _pod(self, path: str, uid: str) -> Pod:
        containers = [self._container(child) for child in self._children(path)]
        known = (self.names[each.id[:SHORT_ID_LENGTH]][0] for each in containers if each.name)
        return Pod(
            uid, next(known, None), path, self._written(path) is not None, containers, self._quota(path)
        )

    def _container(self, path: str) -> Container:
        leaf = posixpath.basename(path)
        match = None if "conmon" in leaf else _CONTAINER_ID.search(leaf)
        container_id = match[0] if match else leaf.removesuffix(".scope")
        _, name = self.names.get(container_id[:SHORT_ID_LENGTH], (None, None))
        has_no_log = bool(match) and name is None and self._logs_are_listed
        # CRI-O gives a container that also shares CPUs its own in a child, which takes them from it.
        partitions = self._partitions(path)
        taken = (self.effective(each) for each, state in partitions.items() if state in VALID_PARTITIONS)
        return Container(
            id=container_id,
            cgroup=path,
            name=name,
            is_pause=has_no_log or "conmon" in leaf or (name is None and path in self.pause_cgroups),
            cpus=self._written(path) or NO_CPUS,
            effective=self.effective(path) | CpuSet.union(taken),
            # Only on v1 can a child hold its parent back.
            children=list(self._descendants(path, _MOST_LEVELS)) if self.cpuset.version == 1 else [],
            quota=self._quota(path),
            partitions=partitions,
        )

    def _partitions(self, cgroup: str) -> dict[str, str]:
        paths = [cgroup, *self._children(cgroup)] if self.cpuset.version == 2 else []
        states = {path: self.tree.read(f"{self.cpuset.folder(path)}/cpuset.cpus.partition") for path in paths}
        return {path: state for path, state in states.items() if state and state != "member"}

    def _descendants(self, cgroup: str, levels: int) -> Iterator[ChildCgroup]:
        for child in self._children(cgroup) if levels else ():
            yield ChildCgroup(child, self._written(child) or NO_CPUS)
            yield from self._descendants(child, levels - 1)

    def _children(self, cgroup: str, mount: CgroupMount | None = None) -> list[str]:
        folder = (mount or self.cpuset).folder(cgroup)
        return [f"{cgroup}/{name}" for name in self.tree.folders(folder)] if folder else []

    def _written(self, cgroup: str) -> CpuSet | None:
        return read_cpu_list(self.tree, f"{self.cpuset.folder(cgroup)}/{self.cpuset.cpus_file}")

    def _quota(self, cgroup: str) -> Quota | None:
        folder = self.cpu.folder(cgroup)
        files = ["cpu.max"] if self.cpu.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = " ".join(self.tree.read(f"{folder}/{name}") or "" for name in files).split()
        if len(words) != 2 or not all(map(_NUMBER.fullmatch, words)):
            return None
        throttled = _THROTTLED.search(self.tree.read(f"{folder}/cpu.stat") or "")
        return Quota(int(words[0]), int(words[1]), int(throttled[1]) if throttled else 0)
