"""Who holds which CPUs. A ledger is a value: every change makes a new one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import NOTHING, Amount, Container, Pod, Resources, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.wishes import wish_of

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Tenant:
    """A pod on the node, and what it holds."""

    pod: Pod
    grants: Mapping[str, CpuSet] = field(default_factory=dict)
    """By container. An unfinished init container may share its CPUs with those that start after it."""
    finished: frozenset[str] = frozenset()
    """Init containers that have run, and need no CPUs any more."""
    shortfalls: Mapping[str, Refusal] = field(default_factory=dict)
    """Containers that run with less than they ask for."""
    lost: Mapping[str, CpuSet] = field(default_factory=dict)
    """CPUs taken from containers that may not move. Only these may fill the gap."""

    @property
    def held(self) -> CpuSet:
        return CpuSet.union(self.grants.values())

    @staticmethod
    def from_grants(uid: str, grants: Mapping[str, CpuSet]) -> "Tenant":
        """A pod of which only the grants are known, as in the kubelet's state file.

        Containers that share CPUs cannot both be running, so the larger is taken for an init container.
        """
        inits: list[Container] = []
        apps: list[Container] = []
        running = NO_CPUS
        for name, cpus in sorted(grants.items(), key=lambda grant: len(grant[1])):
            amount = Amount(len(cpus) * 1000, memory_bytes=1)
            if cpus.isdisjoint(running):
                apps.append(Container(name, Resources(amount, amount)))
                running |= cpus
            else:
                inits.append(Container(name, Resources(amount, amount), Role.INIT))
        return Tenant(Pod(uid, "", uid, (*inits, *apps)), grants)


@dataclass(frozen=True)
class Ledger:
    """The pools, and the pods that draw on them."""

    pools: Pools
    tenants: Mapping[str, Tenant] = field(default_factory=dict)
    """By pod UID, in order of arrival."""

    @cached_property
    def exclusive(self) -> CpuSet:
        return CpuSet.union(cpus for tenant in self.tenants.values() for cpus in tenant.grants.values())

    @cached_property
    def requested(self) -> Amount:
        """What all tenants count against the allocatable amount."""
        return sum((tenant.pod.requests for tenant in self.tenants.values()), NOTHING)

    @property
    def shared(self) -> CpuSet:
        return self.pools.shareable - self.exclusive

    @property
    def free(self) -> CpuSet:
        """The CPUs that could still be granted, if the shared pool can spare them."""
        return self.pools.grantable - self.exclusive

    def held(self, uid: str, name: str) -> CpuSet:
        tenant = self.tenants.get(uid)
        return tenant.grants.get(name, NO_CPUS) if tenant else NO_CPUS

    def allowed(self, uid: str, name: str) -> CpuSet:
        """What the container may run on: its own CPUs, the shared pool, or both if it is mixed."""
        own = self.held(uid, name)
        if not own:
            return self.shared
        pod = self.tenants[uid].pod
        container = pod.container(name)
        return own | self.shared if container and wish_of(self.pools, pod, container).mixed else own

    def remote(self, uid: str, name: str) -> CpuSet:
        """The container's CPUs that are on other NUMA nodes than its devices."""
        own = self.held(uid, name)
        container = self.tenants[uid].pod.container(name) if own else None
        local = self.pools.layout.cpus_of(container.device_nodes) if container else 0
        return own - CpuSet(local) if local else NO_CPUS

    def with_tenant(self, tenant: Tenant) -> "Ledger":
        """Add a tenant, or replace one in its place. Nothing is checked."""
        uid = tenant.pod.uid
        return self._changed({**self.tenants, uid: tenant}, self.tenants.get(uid), tenant)

    def without(self, uid: str) -> "Ledger":
        if uid not in self.tenants:
            return self
        tenants = dict(self.tenants)
        return self._changed(tenants, tenants.pop(uid), None)

    def finish_init(self, uid: str, name: str) -> "Ledger":
        """The CPUs that no later container has taken over go back."""
        tenant = self.tenants.get(uid)
        if tenant is None or name in tenant.finished:
            return self
        return self.with_tenant(
            Tenant(
                tenant.pod,
                grants=_except(name, tenant.grants),
                finished=tenant.finished | {name},
                shortfalls=_except(name, tenant.shortfalls),
                lost=_except(name, tenant.lost),
            )
        )

    def _changed(self, tenants: Mapping[str, Tenant], old: Tenant | None, new: Tenant | None) -> "Ledger":
        exclusive, requested = self.exclusive, self.requested
        if old:
            exclusive, requested = exclusive - old.held, requested - old.pod.requests
        if new:
            exclusive, requested = exclusive | new.held, requested + new.pod.requests
        ledger = Ledger(self.pools, tenants)
        # Carrying the totals over keeps a change from costing a walk over all tenants.
        vars(ledger).update(exclusive=exclusive, requested=requested)
        return ledger


def _except(name: str, by_container: Mapping[str, _Value]) -> Mapping[str, _Value]:
    return {other: value for other, value in by_container.items() if other != name}
