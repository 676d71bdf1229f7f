"""Enforcement by cgroups: fences for the cpusets, and no quota on what is pinned."""

import posixpath
from collections.abc import Callable

from cpuwarden.core.cgroup_names import CgroupNames, is_within
from cpuwarden.core.cgroup_tree import Needs, PinnedPod
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.formats.state import SavedTree
from cpuwarden.linux.cgroup_limits import Limits
from cpuwarden.linux.cgroupfs import Cgroups
from cpuwarden.linux.cpusets import effective_cpus, read_cgroup
from cpuwarden.linux.systemd import Systemd
from cpuwarden.node.book import Book
from cpuwarden.node.enforcement import Fault, Outcome
from cpuwarden.node.fences import Fences
from cpuwarden.node.quotas import Quotas
from cpuwarden.runtimes.contract import Instance
from cpuwarden.runtimes.process.limits import container_limits, pod_limits


class CgroupEnforcer:
    def __init__(
        self,
        cgroups: Cgroups,
        names: CgroupNames,
        systemd: Systemd | None,
        saved: SavedTree | None,
        *,
        owns_kubepods: bool,
    ) -> None:
        if saved is None or (saved.root, saved.driver) != (names.root, names.driver):
            saved = SavedTree(names.root, names.driver)
        self._cgroups = cgroups
        self._names = names
        self._owns_kubepods = owns_kubepods
        self._fences = Fences(cgroups, names, systemd, saved.choices)
        self._quotas = Quotas(
            cgroups, systemd if names.driver is CgroupDriver.SYSTEMD else None, saved.lifted_quotas
        )
        self._burstable_fence_open = False
        self._known_pods: set[str] = set()

    @property
    def kind(self) -> str:
        return f"cgroup-v{self._cgroups.version}"

    @property
    def caveats(self) -> list[str]:
        caveats = [self._fences.systemd_trouble] if self._fences.systemd_trouble else []
        if self._burstable_fence_open:
            caveats.append(
                "a Burstable pod holds exclusive CPUs, so Burstable pods that start while cpuwarden "
                "is down are not kept off them"
            )
        return caveats

    @property
    def saved(self) -> SavedTree:
        names = self._names
        return SavedTree(names.root, names.driver, self._fences.saved_choices, dict(self._quotas.lifted))

    def root_cpus(self) -> CpuSet | None:
        return effective_cpus(self._cgroups, self._names.root)

    def effective(self, instance: Instance) -> CpuSet | None:
        exists = instance.cgroup and self._cgroups.cpuset.exists(instance.cgroup)
        return effective_cpus(self._cgroups, instance.cgroup) if exists else None

    def pinned_to(self, instance: Instance) -> CpuSet | None:
        cgroup = read_cgroup(self._cgroups, instance.cgroup) if instance.cgroup else None
        return cgroup.effective if cgroup and cgroup.configured == cgroup.effective else None

    def preview(self, book: Book) -> dict[str, CpuSet]:
        """The cpusets that a pass would change, and to what."""
        return {write.path: write.cpus for write in self._fences.preview(self._needs(book))}

    def throttled(self, book: Book) -> list[str]:
        """The cgroups whose quotas a pass would lift."""
        return sorted(self._quotas.present(self._unthrottled(book)))

    def enforce(self, book: Book, save: Callable[[], None], *, thorough: bool) -> Outcome:
        needs = self._needs(book)
        burstable = self._names.qos(Qos.BURSTABLE)
        self._burstable_fence_open = any(is_within(path, burstable) for path in needs.pinned_pods)
        try:
            outcome = self._fences.enforce(needs, save, thorough=thorough)
        except OSError as error:
            message = f"cannot read the cgroups: {error}"
            outcome = Outcome([Fault(self._names.kubepods, book.ledger.exclusive, message)])
        outcome.drifted = self._of_lasting_cgroups(outcome.drifted, book)
        self._quotas.enforce(self._unthrottled(book), save, outcome)
        outcome.faults += [
            Fault(sandbox.cgroup, NO_CPUS, self._outside_message(sandbox.cgroup))
            for sandbox in book.sandboxes.values()
            if not self._manages(sandbox.cgroup)
        ]
        return outcome

    def _of_lasting_cgroups(self, paths: list[str], book: Book) -> list[str]:
        """A static pod that comes back gets a new cgroup under its old path, and that is no drift."""
        before, self._known_pods = self._known_pods, {sandbox.cgroup for sandbox in book.sandboxes.values()}
        pods = before & self._known_pods
        classes = {self._names.qos(qos) for qos in Qos}
        return [path for path in paths if path in classes or {path, posixpath.dirname(path)} & pods]

    def _manages(self, path: str) -> bool:
        return is_within(path, self._names.kubepods)

    def _outside_message(self, path: str) -> str:
        return (
            f"the pod cgroup {path!r} is outside {self._names.kubepods}, so it is not fenced; "
            "check cgroupRoot, cgroupDriver and cgroupsPerQOS"
        )

    def _needs(self, book: Book) -> Needs:
        ledger = book.ledger
        pinned_pods = {}
        for uid, tenant in book.holders():
            unfinished = (it.name for it in tenant.pod.containers if it.name not in tenant.finished)
            cpus = CpuSet.union(ledger.allowed(uid, name) for name in unfinished)
            leaves = {it.cgroup: ledger.allowed(uid, it.name) for it in book.instances_of(uid)}
            pinned_pods[book.sandboxes[uid].cgroup] = PinnedPod(cpus, leaves)
        version, usable = self._cgroups.version, ledger.pools.usable
        return Needs(self._names, version, usable, ledger.shared, pinned_pods, self._owns_kubepods)

    def _unthrottled(self, book: Book) -> dict[str, Limits]:
        """The cgroups that must have no quota, with the limits that each would have otherwise."""
        settings = book.ledger.pools.settings
        limits = {}
        for uid, tenant in book.holders():
            limits[book.sandboxes[uid].cgroup] = pod_limits(tenant.pod, settings, lift_quota=False)
            for instance in book.instances_of(uid):
                container = tenant.pod.container(instance.name)
                if container and instance.name in tenant.grants:
                    limits[instance.cgroup] = container_limits(container, settings, lift_quota=False)
        return {path: usual for path, usual in limits.items() if self._manages(path)}
