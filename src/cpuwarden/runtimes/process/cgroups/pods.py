"""Making, limiting, emptying and removing the cgroups of pods, in every hierarchy at once."""

import asyncio
import logging
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from cpuwarden.core.cgroups.names import CgroupNames, is_within
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Pod, Qos
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.linux import procfs
from cpuwarden.linux.cgroups.cpuset import read_cpus
from cpuwarden.linux.cgroups.fs import (
    Cgroups,
    Hierarchy,
    children_of,
    make_cgroup,
    missing_controllers,
    processes_in,
    set_controllers,
)
from cpuwarden.linux.cgroups.limits import Limits, qos_limits, read_quota, write_limits
from cpuwarden.linux.cgroups.mounts import cgroup_of
from cpuwarden.linux.systemd import Systemd

log = logging.getLogger(__name__)

_FIRST_PAUSE_S = 0.005
_REMOVAL_ATTEMPTS = 11
"""With a pause that doubles each time, about ten seconds."""


class CgroupManager:
    """Without `cgroups`, every path is empty and every call does nothing.

    With `systemd`, each cgroup is a unit: systemd is told first, and then the files are written. Its jobs
    can take many seconds, so they wait on a thread that has the connection to itself. The files are written
    on the event loop, as the CPU manager writes them too.
    """

    def __init__(
        self, cgroups: Cgroups | None = None, names: CgroupNames | None = None, systemd: Systemd | None = None
    ) -> None:
        self._cgroups = cgroups or Cgroups(1, {})
        self._hierarchies = list(dict.fromkeys(self._cgroups.hierarchies.values()))
        self._names = names
        self._qos_paths = [names.qos(qos) for qos in Qos] if names else []
        self._systemd = systemd
        self.uses_units = systemd is not None
        self._worker = ThreadPoolExecutor(max_workers=1)
        # The lock is fair, so of two sets of limits the one that was worked out last is written last.
        self._turn = asyncio.Lock()
        self._applied: dict[str, Limits] = {}
        self.problems: dict[str, str] = {}

    def create_kubepods(self, allowed: CpuSet | None) -> None:
        """Blocks, so it is for before the event loop. What exists keeps its cpuset and its limits."""
        for path in self._qos_paths:
            if self._systemd:
                self._start_slice(self._systemd, path, None)
            self._make_parent(path, allowed)

    def remove_kubepods(self, path: str) -> None:
        """Blocks, so it is for after the event loop."""
        self._worker.shutdown(cancel_futures=True)
        if self._systemd:
            self._systemd.stop_unit(posixpath.basename(path))
        self._remove(path)

    def pod_path(self, pod: Pod) -> str:
        return self._names.pod(pod.qos, pod.uid) if self._names else ""

    def container_path(self, pod: Pod, instance_id: str) -> str:
        if self._names is None:
            return ""
        is_unit = self._names.driver is CgroupDriver.SYSTEMD
        return posixpath.join(
            self.pod_path(pod), f"cpuwarden-{instance_id}.scope" if is_unit else instance_id
        )

    def pod_paths(self) -> list[str]:
        """The cgroups of all pods, whoever made them."""
        return sorted(self._children(self._qos_paths).difference(self._qos_paths))

    def leftovers(self, pods: Collection[Pod], containers: Collection[str]) -> list[str]:
        """The pod and container cgroups other than these."""
        kept = {self.pod_path(pod) for pod in pods}
        return sorted({*self.pod_paths(), *self._children(kept)} - kept - set(containers))

    def members(self, path: str) -> set[int]:
        """The processes in a cgroup or beneath it."""
        return {
            pid
            for hierarchy in self._hierarchies
            for cgroup in _leaves_first(hierarchy, path)
            for pid in processes_in(hierarchy, cgroup)
        }

    def is_in_place(self, pod: Pod, pid: int) -> bool:
        """Whether a survivor is beneath `kubepods`; on v1 hotplug can lift it out of its own cgroup."""
        if self._names is None:
            return True
        home = cgroup_of(procfs.membership(pid), "cpuset") or "/"
        return is_within(home, self._names.kubepods) or pid in self.members(self.pod_path(pod))

    async def create_pod(self, pod: Pod, limits: Limits) -> None:
        path = self.pod_path(pod)
        async with self._turn:
            if path and not (path in self._applied and self._cgroups.cpuset.exists(path)):
                await self._tell(lambda systemd: self._start_slice(systemd, path, limits))
                self._make_parent(path, None)
                write_limits(self._cgroups, path, limits)
                self._applied[path] = limits

    async def start_scope(self, path: str, limits: Limits, pid: int) -> None:
        """Where cgroups are units, this comes before `create_container`."""
        parent, unit = posixpath.split(path)
        await self._tell(lambda systemd: systemd.start_scope(unit, posixpath.basename(parent), pid, limits))

    def create_container(self, path: str, limits: Limits, cpus: CpuSet | None, pid: int) -> None:
        """A container's cgroup, with the process in it."""
        if not path:
            return
        self._make(path, cpus)
        if cpus and read_cpus(self._cgroups, path) != cpus:
            self._cgroups.cpuset.write(path, "cpuset.cpus", str(cpus))
        write_limits(self._cgroups, path, limits)
        for hierarchy in self._hierarchies:
            hierarchy.write(path, "cgroup.procs", str(pid))
        procfs.forget_affinity(pid)
        self._applied[path] = limits

    async def limit_node(self, limits: Limits, pods: Collection[Pod]) -> None:
        if self._names:
            async with self._turn:
                await self._limit(self._names.kubepods, limits)
                for qos in (Qos.BURSTABLE, Qos.BEST_EFFORT):
                    await self._limit(self._names.qos(qos), qos_limits(qos, pods))

    async def limit_pod(self, pod: Pod, limits: Limits, containers: Mapping[str, Limits]) -> bool:
        """Returns whether systemd was given new limits for any of the containers."""
        path = self.pod_path(pod)
        async with self._turn:
            changed = {leaf: each for leaf, each in containers.items() if self._applied.get(leaf) != each}
            if path in self._applied and any(self._changes_v1_quota(*it) for it in changed.items()):
                # v1 refuses a container's quota above its pod's, and a pod's below a container's.
                await self._limit(path, replace(limits, quota_us=None))
            for leaf, wanted in changed.items():
                await self._limit(leaf, wanted)
            await self._limit(path, limits)
        return self.uses_units and bool(changed)

    def _changes_v1_quota(self, leaf: str, wanted: Limits) -> bool:
        """A container that is only just starting has none yet, and is no reason to lift its pod's."""
        with suppress(OSError):
            if self._cgroups.version == 1 and "cpu" in self._cgroups.hierarchies:
                return read_quota(self._cgroups, leaf)[0] not in (None, wanted.quota_us)
        return False

    async def destroy(self, path: str) -> None:
        """Kill what is in a cgroup, and remove it."""
        cause: object = "its processes do not end"
        for attempt in range(_REMOVAL_ATTEMPTS):
            try:
                if not procfs.kill_listed(lambda: self.members(path) - {os.getpid()}):
                    async with self._turn:
                        await self._tell(lambda systemd: systemd.stop_unit(posixpath.basename(path)))
                        self._remove(path)
                    break
            except OSError as error:
                cause = error
            await asyncio.sleep(_FIRST_PAUSE_S * 2**attempt)
        else:
            log.warning("cannot remove cgroup %s: %s", path, cause)
        self._applied.pop(path, None)
        self.problems.pop(path, None)

    async def _tell(self, call: Callable[[Systemd], None]) -> None:
        if self._systemd:
            await asyncio.get_running_loop().run_in_executor(self._worker, call, self._systemd)

    async def _limit(self, path: str, limits: Limits) -> None:
        """A failure is said once, and tried again at the next call."""
        if not path or self._applied.get(path) == limits:
            return
        try:
            if self._cgroups.cpuset.exists(path):
                await self._tell(lambda systemd: systemd.set_limits(posixpath.basename(path), limits))
                write_limits(self._cgroups, path, limits)
                self._applied[path] = limits
            self.problems.pop(path, None)
        except OSError as error:
            if path not in self.problems:
                log.warning("cannot set the limits of %s: %s", path, error)
            self.problems[path] = f"cannot set the limits of {path}: {error}"

    def _start_slice(self, systemd: Systemd, path: str, limits: Limits | None) -> None:
        # On v2 a slice gets the cpuset controller only with a cpuset property; this one narrows nothing.
        memory_nodes = NO_CPUS
        if self._cgroups.version == 2:
            memory_nodes = CpuSet.parse(self._cgroups.cpuset.read("/", "cpuset.mems.effective"))
        systemd.start_slice(posixpath.basename(path), limits, memory_nodes)

    def _make_parent(self, path: str, within: CpuSet | None) -> None:
        self._make(path, within)
        if self._cgroups.version == 2 and not self._systemd:
            missing = missing_controllers(self._cgroups, path)
            set_controllers(self._cgroups.cpuset, path, missing, enabled=True)

    def _make(self, path: str, within: CpuSet | None) -> None:
        for hierarchy in self._hierarchies:
            make_cgroup(self._cgroups, hierarchy, path, within)

    def _remove(self, path: str) -> None:
        """Remove an empty cgroup and all beneath it, such as those that a workload made."""
        for hierarchy in self._hierarchies:
            for cgroup in _leaves_first(hierarchy, path):
                with suppress(FileNotFoundError):
                    hierarchy.remove(cgroup)

    def _children(self, paths: Collection[str]) -> set[str]:
        return {child for each in self._hierarchies for path in paths for child in children_of(each, path)}


def _leaves_first(hierarchy: Hierarchy, top: str) -> Iterator[str]:
    found = [top]
    for path in found:
        found.extend(children_of(hierarchy, path))
    return reversed(found)
