"""Keep pinned containers and their pods free of CFS quotas, and give the quotas back afterwards."""

import posixpath
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from cpuwarden.core.cpuset import NO_CPUS
from cpuwarden.formats.state import SavedQuota
from cpuwarden.linux.cgroup_limits import Limits, read_quota, write_quota
from cpuwarden.linux.cgroupfs import Cgroups
from cpuwarden.linux.cpusets import VANISHED
from cpuwarden.linux.systemd import Systemd
from cpuwarden.node.enforcement import Fault, Outcome


class Quotas:
    def __init__(self, cgroups: Cgroups, systemd: Systemd | None, saved: Mapping[str, SavedQuota]) -> None:
        self._cgroups = cgroups
        self._systemd = systemd
        self.lifted = dict(saved)
        """The quota that each cgroup would have without us."""
        self._untold: dict[str, tuple[int | None, int]] = {}

    def present(self, paths: Iterable[str]) -> dict[str, SavedQuota]:
        """The quotas that these cgroups have now."""
        quotas = {}
        for path in paths:
            with suppress(OSError):
                quota_us, period_us = read_quota(self._cgroups, path)
                if quota_us is not None:
                    quotas[path] = SavedQuota(quota_us, period_us)
        return quotas

    def enforce(self, limits: Mapping[str, Limits], save: Callable[[], None], outcome: Outcome) -> None:
        """`limits` names the cgroups that must have no quota, with the limits that they would have."""
        throttled = self.present(limits)
        # A container that was created without a quota never shows the one that it would have had.
        usual = {path: SavedQuota(it.quota_us, it.period_us) for path, it in limits.items() if it.quota_us}
        originals = {**self.lifted, **usual, **throttled}
        if originals != self.lifted:
            self.lifted = originals
            save()
        for path, quota in list(self._untold.items()):
            self._tell_systemd(path, *quota)
        # v1 refuses a quota above the parent's, so parents go first both ways.
        for path in sorted(throttled):
            self._write(path, None, throttled[path].period_us, outcome)
        for path in sorted(self.lifted.keys() - limits.keys()):
            if self._write(path, self.lifted[path].quota_us, self.lifted[path].period_us, outcome):
                del self.lifted[path]

    def _write(self, path: str, quota_us: int | None, period_us: int, outcome: Outcome) -> bool:
        cpu = self._cgroups.hierarchies.get("cpu")
        if cpu is None or not cpu.exists(path):
            return True
        self._tell_systemd(path, quota_us, period_us)
        try:
            write_quota(self._cgroups, path, quota_us, period_us)
        except OSError as error:
            if error.errno not in VANISHED:
                outcome.faults.append(
                    Fault(path, NO_CPUS, f"the CPU quota of {path} is wrong: {error.strerror}")
                )
                return False
        outcome.writes += 1
        return True

    def _tell_systemd(self, path: str, quota_us: int | None, period_us: int) -> None:
        """Without the property on a pod's slice, a reload would undo the write."""
        self._untold.pop(path, None)
        if self._systemd and path.endswith(".slice") and self._cgroups.hierarchies["cpu"].exists(path):
            try:
                self._systemd.set_cpu_quota(posixpath.basename(path), quota_us, period_us)
            except OSError:
                self._untold[path] = quota_us, period_us
