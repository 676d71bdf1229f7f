"""Finding CPUs for the containers of one pod."""

from collections.abc import Mapping
from dataclasses import replace

from cpuwarden.core import shortages
from cpuwarden.core.alignment import Demand, align, is_aligned
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.layout import touching, union
from cpuwarden.core.ledger import Tenant
from cpuwarden.core.numa_hint import hinted_cpus
from cpuwarden.core.packing import CORES_ONLY, pack
from cpuwarden.core.pods import Container, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.selection import surroundings, take, take_nearest, tiers
from cpuwarden.core.settings import NumaPolicy, NumaScope
from cpuwarden.core.wishes import Wish, wish_of

_ANYWHERE = -1


class PodPlacer:
    """A scratch pad for one pod's grants, beside the CPUs that other pods hold."""

    def __init__(self, pools: Pools, tenant: Tenant, others: int, *, guard_pool: bool = True) -> None:
        self._guard_pool = guard_pool
        self.pools = pools
        self.pod = pod = tenant.pod
        self.others = others
        self.containers = [container for container in pod.containers if container.name not in tenant.finished]
        self.wishes = {container.name: wish_of(pools, pod, container) for container in pod.containers}
        self._finished = tenant.finished
        self.masks: dict[str, int] = {}
        self._pod_regions: dict[tuple[NumaPolicy, int, int], int | None] = {}

    @property
    def grants(self) -> Mapping[str, CpuSet]:
        return {name: CpuSet(mask) for name, mask in self.masks.items() if mask}

    @property
    def held(self) -> int:
        return union(self.masks.values())

    def open_to(self, container: Container) -> int:
        """The CPUs that neither another pod holds, nor a container that runs at the same time as this one."""
        busy = self.others
        if self.masks:
            # An init container ends before any later container starts.
            over = {container.name}
            for other in self.containers:
                if other is container:
                    break
                if other.role is Role.INIT:
                    over.add(other.name)
                elif container.role is Role.INIT:
                    busy |= self.masks.get(other.name, 0)
            if container.role is not Role.INIT:
                busy |= union(mask for name, mask in self.masks.items() if name not in over)
        return self.pools.grantable.mask & ~busy

    def beside(self, others: int) -> None:
        """What other pods hold has changed."""
        self.others = others
        self._pod_regions.clear()

    def choose(self, container: Container, *, keep: int = 0, within: int = _ANYWHERE) -> int | Refusal:
        """All the CPUs for a container, `keep` among them. Nothing is recorded."""
        if not keep and self.pod.choices and (hinted := self._follow_hint(container)):
            return hinted
        *preferred, last = tiers(self.pools, self.wishes[container.name])
        for tier in preferred:
            if not keep & ~tier:
                outcome = self._choose_in(container, tier & within, keep)
                if not isinstance(outcome, Refusal):
                    return outcome
        return self._choose_in(container, last & within | keep, keep)

    def shrink(self, container: Container, cpus: int) -> int:
        """As many of `cpus` as the container now asks for, on as few NUMA nodes as they allow."""
        pools, wish = self.pools, self.wishes[container.name]
        demand = Demand(NumaPolicy.BEST_EFFORT, wish.count, self._demand(container, 0).devices)
        nodes = align(pools, demand, cpus) or 0
        subset = take_nearest(pools, wish, cpus, wish.count, [nodes])
        if subset.bit_count() < wish.count:
            subset = take_nearest(pools, replace(wish, whole_cores=False), cpus, wish.count, [nodes])
        return subset

    def may_hold(self, container: Container, cpus: int) -> bool:
        """Whether the container could take these CPUs without harm to others."""
        closed = 0 if self.wishes[container.name].isolated else self.pools.isolated.mask
        return not cpus & (closed | ~self.open_to(container)) and not self._crowding(container, cpus)

    def flaw(self, container: Container, cpus: int) -> str | None:
        """Which of its binding wishes these CPUs would not meet."""
        wish, layout = self.wishes[container.name], self.pools.layout
        if cpus & ~union(tiers(self.pools, wish)):
            return "its CPUs are not of the kind that it asks for"
        if wish.whole_cores and layout.whole_cores(cpus) != cpus:
            return "its CPUs are not whole cores"
        if wish.numa.binding and not is_aligned(self.pools, self._demand(container, cpus)):
            return f"its NUMA nodes do not meet the {wish.numa} policy"
        return None

    def _choose_in(self, container: Container, tier: int, keep: int) -> int | Refusal:
        wish, layout = self.wishes[container.name], self.pools.layout
        if not wish.whole_cores or (self.pools.like_kubelet and layout.even):
            return self._draw(container, tier, keep)
        if layout.even:
            # The kubelet's choice stands unless it splits a core, as it can where half cores are free.
            outcome = self._draw(container, tier, keep)
            if isinstance(outcome, Refusal) or layout.whole_cores(outcome) == outcome:
                return outcome
        return self._choose_cores(container, layout.whole_cores(tier & self.open_to(container)), keep)

    def _choose_cores(self, container: Container, idle: int, keep: int) -> int | Refusal:
        """Where cores differ in size, a node that has enough threads may have no cores that add up."""
        layout, count = self.pools.layout, self.wishes[container.name].count
        attempts = [idle]
        if not layout.even:
            attempts += [idle & node for node in layout.nodes.values()]
            attempts.append(pack(layout, CORES_ONLY, idle & ~keep, count - keep.bit_count()))
        for attempt in attempts:
            outcome = self._draw(container, attempt | keep, keep)
            if isinstance(outcome, Refusal):
                if attempt == idle:
                    return outcome
            elif outcome.bit_count() == count and not self.flaw(container, outcome):
                return outcome
        return shortages.too_few_cores(layout, count, container.name, idle)

    def _draw(self, container: Container, tier: int, keep: int) -> int | Refusal:
        """The checks come in the kubelet's order, so that a refusal has the kubelet's reason."""
        pools, wish = self.pools, self.wishes[container.name]
        free = tier & self.open_to(container)
        inherited = 0 if keep else free & self._held_by_earlier_inits(container)
        regions = list(surroundings(pools.layout, wish, keep)) if keep else []
        if wish.numa is not NumaPolicy.NONE:
            region = self._region(container, tier, free, keep, inherited)
            if isinstance(region, Refusal):
                return region
            regions = [*(near & region for near in regions), region]
        if wish.whole_cores and (refusal := self._lack_of_cores(container, free, inherited)):
            return refusal
        if free.bit_count() < wish.count:
            return shortages.too_few(pools, wish, container.name, tier, free.bit_count())
        cpus = keep | take_nearest(pools, wish, free & ~keep, wish.count - keep.bit_count(), regions)
        return self._crowding(container, cpus) or cpus

    def _region(self, container: Container, tier: int, free: int, keep: int, inherited: int) -> int | Refusal:
        if self.pools.settings.numa_scope is NumaScope.CONTAINER:
            demand = self._demand(container, keep | inherited)
            region = align(self.pools, demand, free)
        else:
            demand = self._demand(container, keep)
            free |= demand.tied
            region = align(self.pools, demand, free) if keep else self._pod_region(demand, tier, free)
        return shortages.misaligned(self.pools, demand, free, container.name) if region is None else region

    def _pod_region(self, demand: Demand, tier: int, free: int) -> int | None:
        """The first container's choice stands for as long as it has room, as the kubelet's does."""
        key = (demand.policy, demand.count, tier)
        region = self._pod_regions.get(key)
        if region is None or (region & free).bit_count() < demand.count or demand.tied & ~region:
            region = self._pod_regions[key] = align(self.pools, demand, free)
        return region

    def _demand(self, container: Container, held: int) -> Demand:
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

    def _held_by_earlier_inits(self, container: Container) -> int:
        held = 0
        for earlier in self.containers:
            if earlier is container:
                break
            if earlier.role is Role.INIT:
                held |= self.masks.get(earlier.name, 0)
        return held

    def _lack_of_cores(self, container: Container, free: int, inherited: int) -> Refusal | None:
        layout, count = self.pools.layout, self.wishes[container.name].count
        if layout.even:
            if count % layout.threads:
                return shortages.not_whole_cores(layout, count, container.name)
            # Like the kubelet, this does not count what init containers would hand on.
            free &= ~inherited & ~touching(layout.cores, self.pools.reserved.mask)
        if free.bit_count() < count:
            return shortages.too_few_cores(layout, count, container.name, free, after_init=bool(inherited))
        return None

    def _crowding(self, container: Container, cpus: int) -> Refusal | None:
        pools = self.pools
        held = union(mask for name, mask in self.masks.items() if name != container.name)
        left = (pools.shareable.mask & ~(self.others | held | cpus)).bit_count()
        if left >= pools.min_shared or not self._guard_pool:
            return None
        return shortages.pool_too_small(pools, cpus.bit_count(), container.name, left)

    def _follow_hint(self, container: Container) -> int:
        """The scheduler's very CPUs, or else as many from each of its NUMA nodes; none if neither will do."""
        pools, wish = self.pools, self.wishes[container.name]
        hinted = hinted_cpus(self.pod, container.name).mask
        if pools.like_kubelet or hinted.bit_count() != wish.count:
            return 0
        # The scheduler chose before the kubelet picked devices.
        devices = self._demand(container, 0).devices if wish.numa is not NumaPolicy.NONE else ()
        if devices and hinted & ~pools.layout.cpus_of(devices):
            return 0
        tier = next((tier for tier in tiers(pools, wish) if not hinted & pools.grantable.mask & ~tier), 0)
        free = tier & self.open_to(container)
        cpus = hinted if not hinted & ~free else self._same_nodes(wish, hinted, free)
        fits = cpus.bit_count() == wish.count and self.may_hold(container, cpus)
        return cpus if fits and not self.flaw(container, cpus) else 0

    def _same_nodes(self, wish: Wish, hinted: int, free: int) -> int:
        layout = self.pools.layout
        if wish.whole_cores:
            free = layout.whole_cores(free)
        shares = ((node & free, (node & hinted).bit_count()) for node in layout.nodes.values())
        return union(take(self.pools, wish, cpus, count) for cpus, count in shares if count)
