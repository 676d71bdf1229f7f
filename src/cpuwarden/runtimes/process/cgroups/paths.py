"""Where the root cgroup of `run` is: at `cgroupRoot`, or else in the one that this process started in."""

import errno
import hashlib
import os
import posixpath
from dataclasses import dataclass, field
from itertools import takewhile

from cpuwarden.core.cgroups.names import CgroupNames, ancestors, is_within
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.settings import CgroupDriver, Settings
from cpuwarden.linux.cgroups.cpuset import read_cpus
from cpuwarden.linux.cgroups.fs import (
    Cgroups,
    MountedHierarchy,
    processes_in,
)
from cpuwarden.linux.cgroups.limits import DEFAULT_PERIOD_US, Limits, read_memory_limit, read_quota
from cpuwarden.linux.cgroups.mounts import own_cgroup
from cpuwarden.linux.systemd import Systemd, SystemdError

_CONTROLLERS = ("cpuset", "cpu", "memory")
OWN_SCOPE = "cpuwarden-run.scope"
_DEFAULT_SHARES = 1024
_SHARES_OF_DEFAULT_WEIGHT = 2598


class NoCgroups(Exception):
    """Why this process cannot manage cgroups here."""


@dataclass(frozen=True)
class RootPaths:
    driver: CgroupDriver
    """The style of the names."""
    roots: dict[str, str] = field(default_factory=dict)
    """The root cgroup under each controller. On v1 a process can be somewhere else in each hierarchy."""
    setting: str | None = None
    """The `cgroupRoot` that it came from."""
    uses_units: bool = False
    in_own_scope: bool = False

    @property
    def names(self) -> CgroupNames:
        return CgroupNames(self.driver, self.roots["cpuset"])

    def view(self, mounts: Cgroups) -> Cgroups:
        """The hierarchies in use, each shifted so that one path names a pod's cgroup in them all."""
        hierarchies = {}
        for controller, root in self.roots.items():
            hierarchy = mounts.hierarchies[controller]
            if root != self.names.root:
                hierarchy = MountedHierarchy(directory_of(mounts, controller, root), self.names.root)
            hierarchies[controller] = hierarchy
        return Cgroups(mounts.version, hierarchies, mounts.linux)


def choose_paths(mounts: Cgroups, settings: Settings, systemd: Systemd | None) -> RootPaths:
    """Under systemd and without `cgroupRoot`, this moves the process into a scope of its own."""
    if settings.cgroup_root:
        return _under_setting(mounts, settings, systemd)
    homes = {name: own_cgroup(name) for name in _CONTROLLERS if name in mounts.hierarchies}
    # In a cgroup namespace that the mounts do not match, those paths name somebody else's cgroups.
    homes = {
        name: home
        for name, home in homes.items()
        if os.getpid() in processes_in(mounts.hierarchies[name], home)
    }
    if "cpuset" not in homes:
        raise NoCgroups("this process's own cgroup is not mounted")
    in_own_scope = False
    if systemd and os.geteuid() == 0 and not _is_delegated_to_us(mounts, systemd):
        scope = _start_own_scope(mounts, systemd, homes)
        # systemd leaves the v1 cpuset hierarchy alone.
        homes = {
            name: home if (name, mounts.version) == ("cpuset", 1) else scope for name, home in homes.items()
        }
        in_own_scope = True
    if mounts.version == 2:
        delegated = mounts.cpuset.read(homes["cpuset"], "cgroup.controllers").split()
        if "cpuset" not in delegated:
            raise NoCgroups(f"the cpuset controller is not delegated to cgroup {homes['cpuset']}")
        homes = {name: home for name, home in homes.items() if name in delegated}
    # Managers with different cpusets can share a v1 memory or cpu cgroup, so each needs its own there.
    own_part = "cpuwarden-" + hashlib.sha256(os.fsencode(homes["cpuset"])).hexdigest()[:8]
    roots = {
        name: home if home == homes["cpuset"] else posixpath.join(home, own_part)
        for name, home in homes.items()
    }
    return RootPaths(CgroupDriver.CGROUPFS, _writable(mounts, roots), in_own_scope=in_own_scope)


def _under_setting(mounts: Cgroups, settings: Settings, systemd: Systemd | None) -> RootPaths:
    setting = (settings.cgroup_root or "").rstrip("/")
    # A service or a scope cannot hold slices, so its path is used as given.
    driver = CgroupDriver.CGROUPFS if setting.endswith((".service", ".scope")) else settings.cgroup_driver
    root = CgroupNames.for_setting(driver, setting).root
    roots = {name: root for name in _CONTROLLERS if name in mounts.hierarchies}
    uses_units = driver is CgroupDriver.SYSTEMD and systemd is not None
    return RootPaths(driver, _writable(mounts, roots), settings.cgroup_root, uses_units)


def _writable(mounts: Cgroups, roots: dict[str, str]) -> dict[str, str]:
    kept = {}
    for controller, root in roots.items():
        existing = filter(mounts.hierarchies[controller].exists, (root, *ancestors(root)))
        nearest = next(existing, None)
        if nearest is not None and os.access(directory_of(mounts, controller, nearest), os.W_OK):
            kept[controller] = root
    if "cpuset" not in kept:
        raise NoCgroups(f"cgroup {roots['cpuset']} is not writable")
    return kept


def _is_delegated_to_us(mounts: Cgroups, systemd: Systemd) -> bool:
    """Whether this process has a unit with `Delegate=yes` to itself."""
    home = own_cgroup("name=systemd")
    unit = posixpath.basename(home)
    is_unit = unit.endswith((".service", ".scope")) and posixpath.dirname(home) == _slice_of(home)
    if not is_unit or unit == OWN_SCOPE or not systemd.is_delegated(unit):
        return False
    return processes_in(mounts.hierarchies.get("name=systemd", mounts.cpuset), home) == {os.getpid()}


def _start_own_scope(mounts: Cgroups, systemd: Systemd, homes: dict[str, str]) -> str:
    """The scope joins the caller's slice, and takes over the limits of the cgroups that it leaves."""
    slice_cgroup = _slice_of(own_cgroup("name=systemd"))
    left = {
        controller: [path for path in (home, *ancestors(home)) if not is_within(slice_cgroup, path)]
        for controller, home in homes.items()
    }
    limits, cpus = _tightest_limits(mounts, left), _narrowed_cpus(mounts, left["cpuset"])
    try:
        systemd.start_scope(
            OWN_SCOPE, posixpath.basename(slice_cgroup) or "-.slice", os.getpid(), limits, cpus
        )
    except SystemdError as error:
        # Another manager, or the pods of one that died: the lock on the scope's cgroup tells which.
        if error.errno != errno.EEXIST:
            raise
    return systemd.cgroup_of(OWN_SCOPE)


def _slice_of(path: str) -> str:
    return "/" + "/".join(takewhile(lambda part: part.endswith(".slice"), path.strip("/").split("/")))


def _tightest_limits(mounts: Cgroups, left: dict[str, list[str]]) -> Limits:
    quotas = [read_quota(mounts, path) for path in left.get("cpu", ())]
    rescaled = [quota_us * DEFAULT_PERIOD_US // period_us for quota_us, period_us in quotas if quota_us]
    memory = filter(None, (read_memory_limit(mounts, path) for path in left.get("memory", ())))
    return Limits(
        cpu_shares=_DEFAULT_SHARES if mounts.version == 1 else _SHARES_OF_DEFAULT_WEIGHT,
        quota_us=min(rescaled, default=None),
        memory_bytes=min(memory, default=None),
    )


def _narrowed_cpus(mounts: Cgroups, left: list[str]) -> CpuSet:
    if mounts.version == 2:
        for path in left:
            if read_cpus(mounts, path):
                return read_cpus(mounts, path, mounts.effective_cpus_file)
    return NO_CPUS


def directory_of(mounts: Cgroups, controller: str, path: str) -> str:
    hierarchy = mounts.hierarchies[controller]
    if not isinstance(hierarchy, MountedHierarchy):
        raise NoCgroups(f"the {controller} hierarchy is not mounted")
    return hierarchy.folder(path)
