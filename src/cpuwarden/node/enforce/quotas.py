"""Keeps pinned containers and their pods free of CFS quotas, and gives the quotas back afterwards."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from cpuwarden.core.assignments import PodAssignment
from cpuwarden.core.cgroups.names import CRUN_CHILD, CgroupNames, is_within
from cpuwarden.core.cpuset import NO_CPUS
from cpuwarden.core.pods import Role
from cpuwarden.core.settings import Settings
from cpuwarden.formats.state import SavedQuota
from cpuwarden.linux.cgroups.fs import VANISHED, Cgroups, processes_in
from cpuwarden.linux.cgroups.limits import container_limits, pod_limits, quota_for, read_quota, write_quota
from cpuwarden.node.enforce.controller import Change, Desired, Fault, Pass, Release, Steps
from cpuwarden.node.enforce.systemd import SystemdSync
from cpuwarden.runtimes.contract import Instance, LivePod, Phase

# In a saved quota, for a container that had none before it was given its share of its pod's.
_NO_QUOTA = -1

EMPTY_FOR_S = 5.0
"""A container that has just exited has an empty cgroup too, but its runtime soon says so."""


def container_quotas(assignment: PodAssignment, settings: Settings) -> dict[str, int | None]:
    """By container, each quota that differs from the kubelet's because the pod holds CPUs.

    Such a pod's own quota is lifted, or it would throttle the pinned containers. A pod-level limit must
    hold all the same, so what the exclusive CPUs leave of it is divided among the others.
    """
    pod = assignment.pod
    quotas: dict[str, int | None] = dict.fromkeys(assignment.grants)
    limit = pod.pod_resources.limits.millicpu if pod.pod_resources else 0
    if not (quotas and limit and settings.cfs_quota):
        return quotas
    lasting = [container for container in pod.containers if container.role is not Role.INIT]
    left = limit - 1000 * sum(len(assignment.grants.get(it.name, NO_CPUS)) for it in lasting)
    limits = {it.name: it.resources.limits.millicpu or limit for it in lasting if it.name not in quotas}
    if (total := sum(limits.values())) > left:
        for name, millicpu in limits.items():
            quotas[name] = quota_for(max(left * millicpu // total, 1), settings.cfs_period_us)
    return quotas


class Quotas:
    def __init__(
        self, cgroups: Cgroups, names: CgroupNames, systemd: SystemdSync, saved: Mapping[str, SavedQuota]
    ) -> None:
        self._cgroups = cgroups
        self._names = names
        self._systemd = systemd
        self._inhabited: set[str] = set()
        self._empty_since: dict[str, float] = {}
        self.originals = dict(saved)
        """The quota that each cgroup would have without us."""

    def apply(self, run: Pass) -> Steps:
        wanted, usual = self._wanted(run)
        wrong = self._differing(wanted)
        # A container that was created without a quota never shows the one that it would have had.
        found = {path: now for path, now in wrong.items() if now.quota_us != _NO_QUOTA and not wanted[path]}
        self.originals = {**self.originals, **usual, **found}
        if wrong:
            run.save()
        for path, now in wrong.items():
            run.faults += self._write(path, wanted[path], now.period_us)
            run.writes += 1
            yield
        if run.focus is None and (ended := self.originals.keys() - wanted.keys()):
            # A resize can be what ended the pinning, so the saved quota may be out of date.
            due = {
                path: quota
                for live in run.desired.pods.values()
                if live.cgroup in ended or any(instance.cgroup in ended for instance in live.instances)
                for path, quota in self._usual(run.desired, live).items()
            }
            writes, faults = self._restore({path: due.get(path, self.originals[path]) for path in ended})
            run.writes += writes
            run.faults += faults

    def preview(self, run: Pass) -> Steps:
        wanted, _ = self._wanted(run)
        for path in self._differing(wanted):
            run.changes.append(Change(path, "a smaller CPU quota" if wanted[path] else "no CPU quota"))
        yield

    def release(self, run: Release) -> None:
        if run.kubelet_pins:
            return
        pinned_scopes = self._systemd.in_use and any(path.endswith(".scope") for path in self.originals)
        writes, faults = self._restore(dict(self.originals))
        run.failures += [fault.message for fault in faults]
        run.lines.append(f"put back {writes} CPU quotas")
        if pinned_scopes:
            run.lines.append(
                "containers that were created pinned keep those CPUs and no quota in their scope units, "
                "which systemd applies again at a daemon-reload; restart them to be rid of that"
            )

    def _wanted(self, run: Pass) -> tuple[dict[str, int | None], dict[str, SavedQuota]]:
        """By cgroup: the quotas that are ours to set, and what those cgroups would have otherwise."""
        desired = run.desired
        wanted: dict[str, int | None] = {}
        usual: dict[str, SavedQuota] = {}
        for uid in self._find_inhabited(run):
            live = desired.pods[uid]
            # Quotas are a static kubelet's affair, except that it would put back one lifted before its time.
            if desired.follows_kubelet and live.cgroup not in self.originals:
                continue
            quotas = container_quotas(desired.holders[uid], desired.assignments.pools.settings)
            wanted[live.cgroup] = None
            for instance in live.instances:
                if instance.name in quotas:
                    wanted |= dict.fromkeys(self._cgroups_of(instance), quotas[instance.name])
            usual |= self._usual(desired, live)
        wanted = {path: quota for path, quota in wanted.items() if is_within(path, self._names.kubepods)}
        return wanted, {
            path: replace(usual[path], shared_out=bool(wanted[path])) for path in wanted.keys() & usual
        }

    def _find_inhabited(self, run: Pass) -> list[str]:
        """The pods whose quota can go. Where a sandbox runs everything, the pod's is the only limit."""
        uids, seen, empty = [], set(), []
        for uid in filter(run.desired.pods.__contains__, run.holders):
            pinned = run.desired.pinned_instances(uid)
            inhabited = {it.id for it in pinned if it.id in self._inhabited or self._has_processes(it)}
            empty += [it for it in pinned if it.phase is Phase.RUNNING and it.id not in inhabited]
            if inhabited or run.desired.pods[uid].cgroup in self.originals:
                uids.append(uid)
            seen |= inhabited
        self._inhabited = seen if run.focus is None else seen | self._inhabited
        if run.focus is None:
            now = time.monotonic()
            self._empty_since = {it.id: self._empty_since.get(it.id, now) for it in empty}
            run.uninhabited = [it for it in empty if now - self._empty_since[it.id] >= EMPTY_FOR_S]
        return uids

    def _has_processes(self, instance: Instance) -> bool:
        tree, path = self._cgroups.cpuset, instance.cgroup
        try:
            return tree.exists(path) and bool(processes_in(tree, path) or tree.count_children(path))
        except OSError:
            return False

    def _cgroups_of(self, instance: Instance) -> list[str]:
        child = instance.cgroup + CRUN_CHILD
        has_child = instance.cgroup.endswith(".scope") and self._cgroups.cpuset.exists(child)
        return [child, instance.cgroup] if has_child else [instance.cgroup]

    def _usual(self, desired: Desired, live: LivePod) -> dict[str, SavedQuota]:
        """What a pod and its containers would be given if nothing were pinned, by cgroup."""
        settings = desired.assignments.pools.settings
        limits = {live.cgroup: pod_limits(live.pod, settings)}
        for instance in live.instances:
            if container := live.pod.container(instance.name):
                limits |= dict.fromkeys(self._cgroups_of(instance), container_limits(container, settings))
        return {path: SavedQuota(it.quota_us or _NO_QUOTA, it.period_us) for path, it in limits.items()}

    def _differing(self, wanted: Mapping[str, int | None]) -> dict[str, SavedQuota]:
        present = self._present(wanted)
        return {path: now for path, now in present.items() if now.quota_us != (wanted[path] or _NO_QUOTA)}

    def _present(self, paths: Iterable[str]) -> dict[str, SavedQuota]:
        quotas = {}
        for path in paths if "cpu" in self._cgroups.hierarchies else ():
            with suppress(OSError):
                quota_us, period_us = read_quota(self._cgroups, path)
                quotas[path] = SavedQuota(quota_us or _NO_QUOTA, period_us)
        return quotas

    def _restore(self, due: Mapping[str, SavedQuota]) -> tuple[int, list[Fault]]:
        """A cgroup keeps a quota that someone has given it meanwhile, unless that is our share of a pod's."""
        present, writes, faults = self._present(due), 0, []
        # v1 refuses a quota above the parent's, so parents go first.
        for path, quota in sorted(due.items()):
            now = present.get(path, quota).quota_us
            if now != quota.quota_us and (now == _NO_QUOTA or self.originals[path].shared_out):
                if failed := self._write(path, max(quota.quota_us, 0) or None, quota.period_us):
                    faults += failed
                    continue
                writes += 1
            del self.originals[path]
        return writes, faults

    def _write(self, path: str, quota_us: int | None, period_us: int) -> list[Fault]:
        try:
            write_quota(self._cgroups, path, quota_us, period_us)
        except OSError as error:
            if error.errno not in VANISHED:
                return [Fault(path, NO_CPUS, f"the CPU quota of {path} is wrong: {error.strerror}")]
        self._systemd.set_quota(path, quota_us, period_us)
        return []
