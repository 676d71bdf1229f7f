"""One pod's CPUs while they are being decided, and what limits each of its containers."""

from collections.abc import Mapping
from itertools import takewhile

from cpuwarden.core import shortages
from cpuwarden.core.alignment import Demand, align, is_aligned
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.layout import union
from cpuwarden.core.ledger import Tenant
from cpuwarden.core.pods import Container, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.selection import tiers
from cpuwarden.core.settings import NumaPolicy, NumaScope
from cpuwarden.core.wishes import wish_of


class Holdings:
    """A scratch pad. It starts empty, and its user records each container's CPUs in `masks`."""

    def __init__(self, pools: Pools, tenant: Tenant, others: int, *, guard_pool: bool = True) -> None:
        self.pools = pools
        self.pod = pod = tenant.pod
        self.containers = [container for container in pod.containers if container.name not in tenant.finished]
        self.wishes = {container.name: wish_of(pools, pod, container) for container in pod.containers}
        self.masks: dict[str, int] = {}
        self._others = others
        self._guard_pool = guard_pool
        self._finished = tenant.finished
        self._pod_regions: dict[tuple[NumaPolicy, int, int], int | None] = {}

    @property
    def grants(self) -> Mapping[str, CpuSet]:
        return {name: CpuSet(mask) for name, mask in self.masks.items() if mask}

    @property
    def held(self) -> int:
        return union(self.masks.values())

    def beside(self, others: int) -> None:
        """Say what the other pods now hold."""
        self._others = others
        self._pod_regions.clear()

    def open_to(self, container: Container) -> int:
        """The CPUs that neither another pod holds, nor a container that runs at the same time as this one."""
        unclaimed = self.pools.grantable.mask & ~self._others
        if not self.masks:
            return unclaimed
        # An init container ends before any later container starts.
        earlier = self._before(container)
        if container.role is Role.INIT:
            rivals = {other.name for other in earlier if other.role is not Role.INIT}
        else:
            rivals = self.masks.keys() - {other.name for other in earlier if other.role is Role.INIT}
        return unclaimed & ~union(self.masks.get(name, 0) for name in rivals - {container.name})

    def inheritance(self, container: Container) -> int:
        """The CPUs of the init containers that come before this one."""
        inits = (other for other in self._before(container) if other.role is Role.INIT)
        return union(self.masks.get(other.name, 0) for other in inits)

    def demand(self, container: Container, held: int = 0) -> Demand:
        """Under the pod scope, the containers that want CPUs of the same sort are aligned as one."""
        wish, nodes = self.wishes[container.name], self.pools.layout.nodes
        count, peak, devices = wish.count, 0, container.device_nodes
        if self.pools.settings.numa_scope is NumaScope.POD:
            running = 0
            for member in self.pod.containers:
                theirs = self.wishes[member.name]
                devices |= member.device_nodes
                if (theirs.numa, theirs.isolated, theirs.kind) != (wish.numa, wish.isolated, wish.kind):
                    continue
                peak = max(peak, running + theirs.count)
                if member.name not in self._finished:
                    count = max(count, running + theirs.count)
                    running += 0 if member.role is Role.INIT else theirs.count
                    held |= 0 if member is container else self.masks.get(member.name, 0)
        return Demand(wish.numa, count, devices.intersection(nodes) if devices else devices, held, peak)

    def pod_region(self, demand: Demand, tier: int, free: int) -> int | None:
        """The nodes chosen for the first container stand while they have room, as the kubelet's do."""
        key = (demand.policy, demand.count, tier)
        region = self._pod_regions.get(key)
        if region is None or (region & free).bit_count() < demand.count or demand.tied & ~region:
            region = self._pod_regions[key] = align(self.pools, demand, free)
        return region

    def crowding(self, container: Container, cpus: int) -> Refusal | None:
        """The refusal if the shared pool cannot spare these CPUs."""
        held = union(mask for name, mask in self.masks.items() if name != container.name)
        left = (self.pools.shareable.mask & ~(self._others | held | cpus)).bit_count()
        if left >= self.pools.min_shared or not self._guard_pool:
            return None
        return shortages.pool_too_small(self.pools, cpus.bit_count(), container.name, left)

    def may_hold(self, container: Container, cpus: int) -> bool:
        """Whether the container could take these CPUs without harm to others."""
        closed = 0 if self.wishes[container.name].isolated else self.pools.isolated.mask
        return not cpus & (closed | ~self.open_to(container)) and not self.crowding(container, cpus)

    def flaw(self, container: Container, cpus: int) -> str | None:
        """Which of its binding wishes these CPUs would not meet."""
        wish = self.wishes[container.name]
        if cpus & ~union(tiers(self.pools, wish)):
            return "its CPUs are not of the kind that it asks for"
        if wish.whole_cores and self.pools.layout.whole_cores(cpus) != cpus:
            return "its CPUs are not whole cores"
        if wish.numa.binding and not is_aligned(self.pools, self.demand(container, cpus)):
            return f"its NUMA nodes do not meet the {wish.numa} policy"
        return None

    def _before(self, container: Container) -> list[Container]:
        return list(takewhile(lambda other: other is not container, self.containers))
