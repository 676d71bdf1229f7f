"""Finding CPUs for the containers of one pod."""

from collections.abc import Mapping

from cpuwarden.core import shortages
from cpuwarden.core.alignment import Demand, align, is_aligned, misaligned
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.layout import touching, union
from cpuwarden.core.ledger import Tenant
from cpuwarden.core.numa_hint import hinted_cpus
from cpuwarden.core.pods import Container, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.selection import surroundings, take, take_nearest, tiers
from cpuwarden.core.settings import NumaPolicy, NumaScope
from cpuwarden.core.wishes import Wish, wish_of

_BINDING = (NumaPolicy.RESTRICTED, NumaPolicy.SINGLE_NUMA_NODE)


class PodPlacer:
    """A scratch pad for one pod's grants, beside the CPUs that other pods hold."""

    def __init__(self, pools: Pools, tenant: Tenant, others: int) -> None:
        self.pools = pools
        self.pod = pod = tenant.pod
        self.others = others
        self.containers = [container for container in pod.containers if container.name not in tenant.finished]
        self.wishes = {container.name: wish_of(pools, pod, container) for container in self.containers}
        self.masks: dict[str, int] = {}
        self._pod_regions: dict[tuple[NumaPolicy, int], int | None] = {}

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

    def choose(self, container: Container, keep: int = 0) -> int | Refusal:
        """All the CPUs for a container, `keep` among them. Nothing is recorded."""
        if not keep and self.pod.choices and (hinted := self._follow_hint(container)):
            return hinted
        *preferred, last = tiers(self.pools, self.wishes[container.name])
        for tier in preferred:
            if not keep & ~tier:
                outcome = self._choose_in(container, tier, keep)
                if not isinstance(outcome, Refusal):
                    return outcome
        return self._choose_in(container, last | keep, keep)

    def may_hold(self, container: Container, cpus: int) -> bool:
        """Whether the container could take these CPUs without harm to others."""
        closed = 0 if self.wishes[container.name].isolated else self.pools.isolated.mask
        return not cpus & (closed | ~self.open_to(container)) and not self._crowding(container, cpus)

    def flaw(self, container: Container, cpus: int) -> str | None:
        """Which of its binding wishes these CPUs would not meet."""
        wish, layout = self.wishes[container.name], self.pools.layout
        if all(cpus & ~tier for tier in tiers(self.pools, wish)):
            return "its CPUs are not of the kind that it asks for"
        if wish.whole_cores and layout.whole_cores(cpus) != cpus:
            return "its CPUs are not whole cores"
        if wish.numa in _BINDING:
            demand = self._demand(container, cpus)
            if not is_aligned(self.pools, demand, layout.nodes_of(demand.tied)):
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
        idle = layout.whole_cores(tier & self.open_to(container))
        outcome = self._draw(container, idle | keep, keep)
        if isinstance(outcome, Refusal):
            return outcome
        if outcome.bit_count() == wish.count and layout.whole_cores(outcome) == outcome:
            return outcome
        return shortages.too_few_cores(layout, wish.count, container.name, idle)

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
            free = tier & ~self.others | demand.tied
            key = (demand.policy, tier)
            if keep or key not in self._pod_regions:
                self._pod_regions[key] = align(self.pools, demand, free)
            region = self._pod_regions[key]
        return misaligned(self.pools, demand, free, container.name) if region is None else region

    def _demand(self, container: Container, held: int) -> Demand:
        """Under the pod scope, the containers that have the same policy are aligned as one."""
        wish, nodes = self.wishes[container.name], self.pools.layout.nodes
        count, devices = wish.count, container.device_nodes
        if self.pools.settings.numa_scope is NumaScope.POD:
            running = 0
            for member in self.containers:
                its_wish = self.wishes[member.name]
                if its_wish.count and its_wish.numa is wish.numa:
                    count = max(count, running + its_wish.count)
                    running += 0 if member.role is Role.INIT else its_wish.count
                    held |= 0 if member is container else self.masks.get(member.name, 0)
                devices |= member.device_nodes
        return Demand(wish.numa, count, devices.intersection(nodes) if devices else devices, held)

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
        """The kubelet has no such check, so when it is predicted admission makes it last of all."""
        pools = self.pools
        held = union(mask for name, mask in self.masks.items() if name != container.name)
        left = (pools.shareable.mask & ~(self.others | held | cpus)).bit_count()
        if left >= pools.min_shared or pools.like_kubelet:
            return None
        return shortages.pool_too_small(pools, cpus.bit_count(), container.name, left)

    def _follow_hint(self, container: Container) -> int:
        """The scheduler's very CPUs, or else as many from each of its NUMA nodes; none if neither will do."""
        pools, wish = self.pools, self.wishes[container.name]
        hinted = hinted_cpus(self.pod, container.name).mask
        if pools.like_kubelet or hinted.bit_count() != wish.count:
            return 0
        tier = next((tier for tier in tiers(pools, wish) if not hinted & ~tier), 0)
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
