"""Whose a task is: a container's, a host service's or the kernel's."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from cpuwarden.core.cgroups.names import ancestors
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.doctor.measure.results import Kind
from cpuwarden.doctor.snapshot import Placement
from cpuwarden.linux.cgroups.mounts import CgroupMount, cgroup_of
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.switches import Runner

_PF_EXITING = 0x00000004
_PF_KTHREAD = 0x00200000
_PF_NO_SETAFFINITY = 0x04000000
# A worker's name ends in whatever it did last.
_WORKER = re.compile(r"kworker/(u?\d+):.*")


class PlacedBy(Enum):
    """What decides where something runs."""

    POD_CPUSET = auto()
    HOST_CPUSET = auto()
    WORKQUEUE_MASK = auto()
    IRQ_MASK = auto()
    NOTHING = auto()
    """It belongs to its CPU."""
    HYPERVISOR = auto()
    UNKNOWN = auto()


class Consumer(NamedTuple):
    kind: Kind
    name: str
    placed_by: PlacedBy
    cgroup: str = ""
    """A container's."""


ENDED = Consumer(Kind.UNKNOWN, "processes that ended before they were identified", PlacedBy.UNKNOWN)


class Task(NamedTuple):
    name: str
    running: bool
    flags: int
    cpu: int


def read_task(tree: FolderTree, folder: str) -> Task | None:
    # The name may hold spaces and brackets, so fields are counted from its last bracket.
    before, _, after = (tree.read(f"{folder}/stat") or "").rpartition(")")
    fields = after.split()
    if len(fields) < 37:
        return None
    return Task(before.partition("(")[2], fields[0] == "R", int(fields[6]), int(fields[36]))


def running_on(tree: FolderTree, cpus: CpuSet) -> Iterator[tuple[int, int]]:
    """The CPU and the pid of each thread that runs on one of these, or waits to."""
    for pid in filter(str.isdigit, tree.names("/proc")):
        for thread in tree.names(f"/proc/{pid}/task"):
            task = read_task(tree, f"/proc/{pid}/task/{thread}")
            if task and task.running and task.cpu in cpus:
                yield task.cpu, int(pid)


class Consumers:
    def __init__(self, tree: FolderTree, mounts: Mapping[str, CgroupMount], placement: Placement) -> None:
        self._tree = tree
        self._unified = mounts["cpuset"].version == 2
        self._ids_mount = mounts["cpuset"] if self._unified else mounts.get("perf_event")
        self._paths = self._cgroup_ids()
        self._known: dict[Runner, Consumer] = {}
        self._in_pods = {}
        for each in placement.containers:
            pod, cgroup = each.label.rpartition("/")[0], each.container.cgroup
            name = f"the pause process of {pod}" if each.container.is_pause else each.label
            self._in_pods[cgroup] = Consumer(Kind.POD, name, PlacedBy.POD_CPUSET, cgroup)
            self._in_pods[each.pod.cgroup] = Consumer(Kind.POD, pod, PlacedBy.POD_CPUSET)

    def of(self, runner: Runner) -> Consumer:
        if runner not in self._known:
            self._known[runner] = self._identify(*runner)
        return self._known[runner]

    def _identify(self, pid: int, cgroup_id: int) -> Consumer:
        """The id holds for a process that has ended. But on v1, only runtimes use that hierarchy."""
        if cgroup_id and self._ids_mount and cgroup_id not in self._paths:
            self._paths = {cgroup_id: "/", **self._paths, **self._cgroup_ids()}
        recorded = self._paths.get(cgroup_id, "/")
        if consumer := self._in_pod(recorded):
            return consumer
        if self._unified and recorded != "/":
            return Consumer(Kind.HOST, recorded, PlacedBy.HOST_CPUSET)
        task, membership = read_task(self._tree, f"/proc/{pid}"), self._tree.read(f"/proc/{pid}/cgroup")
        if task is None or not membership:
            return ENDED
        if task.flags & _PF_KTHREAD:
            return _kernel_thread(task)
        cpuset, unit = (cgroup_of(membership, name) or "/" for name in ("cpuset", "name=systemd"))
        if consumer := self._in_pod(cpuset):
            return consumer
        # On v1 an exiting process is shown in the top cgroups, whoever it belonged to.
        if not self._unified and task.flags & _PF_EXITING:
            return ENDED
        return Consumer(
            Kind.HOST, next((it for it in (unit, cpuset) if it != "/"), task.name), PlacedBy.HOST_CPUSET
        )

    def _in_pod(self, cgroup: str) -> Consumer | None:
        known = next(filter(None, map(self._in_pods.get, (cgroup, *ancestors(cgroup)))), None)
        # A pod that has started since is known only by its cgroup.
        return known or (Consumer(Kind.POD, cgroup, PlacedBy.POD_CPUSET) if "kubepods" in cgroup else None)

    def _cgroup_ids(self) -> dict[int, str]:
        """A cgroup's id is the inode number of its folder."""
        paths = {}
        if mount := self._ids_mount:
            top = self._tree.root / mount.point.lstrip("/")
            for folder, _, _ in os.walk(top):
                with suppress(OSError):
                    paths[os.stat(folder).st_ino] = str(mount.top / Path(folder).relative_to(top))
        return paths


def _kernel_thread(task: Task) -> Consumer:
    name = _WORKER.sub(r"kworker/\1", task.name)
    if name.startswith("kworker/u"):
        return Consumer(Kind.KERNEL, name, PlacedBy.WORKQUEUE_MASK)
    if name.startswith("irq/"):
        return Consumer(Kind.KERNEL, name, PlacedBy.IRQ_MASK)
    return Consumer(
        Kind.KERNEL, name, PlacedBy.NOTHING if task.flags & _PF_NO_SETAFFINITY else PlacedBy.HOST_CPUSET
    )
