"""The kubelet's cgroup names under each driver. A path runs from the top of the hierarchy."""

import posixpath
from dataclasses import dataclass
from functools import cached_property

from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CgroupDriver

# Under systemd, crun keeps a container's processes and its quota in this child of its scope.
CRUN_CHILD = "/container"


def slice_path(unit: str) -> str:
    """Where systemd puts a slice: `a-b.slice` is `/a.slice/a-b.slice`."""
    if unit == "-.slice":
        return "/"
    parts = unit.removesuffix(".slice").split("-")
    return "".join(f"/{'-'.join(parts[: end + 1])}.slice" for end in range(len(parts)))


def ancestors(path: str) -> list[str]:
    """The cgroups above `path`, nearest first."""
    found = []
    while path != "/":
        path = posixpath.dirname(path) or "/"
        found.append(path)
    return found


def from_the_top(path: str) -> list[str]:
    """`path` and its ancestors, parents first, but for the top cgroup, which has no cpuset to write."""
    return [*reversed(ancestors(path)), path][1:]


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(top.rstrip("/") + "/")


@dataclass(frozen=True)
class CgroupNames:
    driver: CgroupDriver
    root: str
    """The path of the cgroup that holds `kubepods`."""

    @staticmethod
    def for_setting(driver: CgroupDriver, cgroup_root: str | None) -> "CgroupNames":
        """Turn `cgroupRoot` into a path: under systemd, `/pods` is `/pods.slice`."""
        names = CgroupNames(driver, "/")
        path = "/"
        for part in filter(None, (cgroup_root or "").split("/")):
            is_unit = driver is CgroupDriver.SYSTEMD and part.endswith(".slice")
            path = slice_path(part) if is_unit else names._child(path, part)
        return CgroupNames(driver, path)

    @cached_property
    def kubepods(self) -> str:
        return self._child(self.root, "kubepods")

    def qos(self, qos: Qos) -> str:
        """The parent of a class's pods. Guaranteed pods sit directly in `kubepods`."""
        return self.kubepods if qos is Qos.GUARANTEED else self._child(self.kubepods, qos.lower())

    def pod(self, qos: Qos, uid: str) -> str:
        return self._child(self.qos(qos), f"pod{uid}")

    def _child(self, parent: str, name: str) -> str:
        if self.driver is CgroupDriver.SYSTEMD:
            # A dash separates the levels of a slice's name, so one inside a level is replaced.
            stem = posixpath.basename(parent).removesuffix(".slice")
            name = f"{stem}{'-' if stem else ''}{name.replace('-', '_')}.slice"
        return posixpath.join(parent, name)
