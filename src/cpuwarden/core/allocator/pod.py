"""Finding CPUs for one pod: for each container its tier, then its NUMA nodes, then the CPUs themselves.

Apps and sidecars are placed first, and init containers borrow from them. Where that order gets stuck,
`search` tries the others. `KubeletAllocator` goes through the pod once, in start order, as the kubelet does.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from cpuwarden.core.allocator import packing, shortages
from cpuwarden.core.allocator.index import spanned, touching, union
from cpuwarden.core.allocator.numa import NumaRequest, align, by_socket, is_aligned
from cpuwarden.core.allocator.search import Search
from cpuwarden.core.annotations import CoreKind, Isolated, Smt
from cpuwarden.core.pods import Container, Pod, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.request import CpuRequest
from cpuwarden.core.settings import IsolatedCpus, NumaPolicy, NumaScope, PolicyOption

_ANYWHERE = -1
_SMT_OPTIONS = frozenset({PolicyOption.FULL_PCPUS_ONLY, PolicyOption.DISTRIBUTE_ACROSS_CORES})


class PodAllocator:
    """Works on `masks`, the CPUs of each container, beside `others`, the CPUs of all other pods."""

    def __init__(
        self,
        pools: Pools,
        pod: Pod,
        requests: Mapping[str, CpuRequest],
        finished: frozenset[str],
        guard_pool: bool,
    ) -> None:
        self.pools = pools
        self.layout = pools.layout
        self.pod = pod
        self.requests = requests
        self.containers = [container for container in pod.containers if container.name not in finished]
        self.masks: dict[str, int] = {}
        self.others = 0
        self.min_shared = pools.min_shared if guard_pool else 0
        self._finished = finished
        self._pod_regions: dict[tuple[NumaPolicy, int, int], int | None] = {}

    @property
    def held(self) -> int:
        return union(self.masks.values())

    @property
    def budget(self) -> int:
        """The most CPUs that the pod may hold at once: its effective request."""
        if not self.pod.namespace:
            # Only its grants are known, and not what it requests.
            return len(self.pools.usable)
        return (self.pod.requests.millicpu - self.pod.overhead.millicpu) // 1000

    def beside(self, others: int) -> None:
        self.others = others
        self._pod_regions.clear()

    def in_order(self, containers: Iterable[Container]) -> list[Container]:
        """Init containers last, and of those first the one at which the pod is largest."""
        peaks = self.peaks(self.containers)
        return sorted(containers, key=lambda it: (1, -peaks[it.name]) if it.role is Role.INIT else (0, 0))

    def peaks(self, containers: Iterable[Container]) -> dict[str, int]:
        """How many CPUs these containers use between them once each has started."""
        running, peaks = 0, {}
        for container in containers:
            peaks[container.name] = running + self.requests[container.name].count
            running = running if container.role is Role.INIT else peaks[container.name]
        return peaks

    def allocate(self, containers: Sequence[Container]) -> dict[str, Refusal]:
        """Give CPUs to containers that have none. Returns why not, for those that cannot have them."""
        requests, before = self.requests, dict(self.masks)
        faults = {it.name: fault for it in containers if (fault := requests[it.name].fault)}
        wanting = self.in_order(it for it in containers if requests[it.name].count and it.name not in faults)
        needing = [it for it in wanting if not requests[it.name].may_run_shared]
        shortfalls = self._plan(wanting)
        if len(needing) < len(wanting) and any(it.name in shortfalls for it in needing):
            self.masks = dict(before)
            shortfalls = self._plan(needing)
            shortfalls |= self._in_turn(it for it in wanting if requests[it.name].may_run_shared)
        unmet = [it.name for it in needing if it.name in shortfalls and not shortfalls[it.name].permanent]
        if unmet and self._never_fits(needing):
            shortfalls |= {name: shortages.never_fits(shortfalls[name]) for name in unmet}
        return shortfalls | faults

    def _plan(self, containers: Sequence[Container]) -> dict[str, Refusal]:
        before = dict(self.masks)
        shortfalls = self._own_plan(containers)
        hints = {container.name: self.requests[container.name].hint.mask for container in containers}
        # A hint that is our own plan stands, though its parts, judged one by one, might not.
        if any(hints.values()) and not hints.items() <= self.masks.items():
            own, self.masks = self.masks, before
            if not self._in_turn(containers, hinted=True):
                return {}
            self.masks = own
        return shortfalls

    def _own_plan(self, containers: Sequence[Container]) -> dict[str, Refusal]:
        before = dict(self.masks)
        if not (shortfalls := self._in_turn(containers)):
            return {}
        partial, self.masks = self.masks, before
        if Search(self, containers).run():
            return {}
        self.masks = partial
        return shortfalls

    def _in_turn(self, containers: Iterable[Container], *, hinted: bool = False) -> dict[str, Refusal]:
        self._pod_regions.clear()
        shortfalls = {}
        for container in containers:
            outcome = self.choose(container)
            if isinstance(outcome, Refusal):
                shortfalls[container.name] = outcome
            else:
                self.masks[container.name] = self._hinted(container, outcome) if hinted else outcome
        return shortfalls

    def _never_fits(self, containers: Sequence[Container]) -> bool:
        """Whether an empty node would refuse the pod too. A search that is cut short proves nothing."""
        empty = PodAllocator(self.pools, self.pod, self.requests, self._finished, bool(self.min_shared))
        placed = [it for it in self.containers if self.masks.get(it.name) and it not in containers]
        required = [it for it in placed if not self.requests[it.name].may_run_shared]
        return Search(empty, [*required, *containers]).run(any_will_do=True) is False

    def choose(self, container: Container, *, keep: int = 0, within: int = _ANYWHERE) -> int | Refusal:
        """All the CPUs that the container asks for, `keep` among them, or why it cannot have them."""
        count = self.requests[container.name].count
        tiers = [tier & within for tier in self.tiers(container, keep)]
        # The pod's own CPUs come first, so that it holds no more than it ever uses at once.
        if spare := self._spare(container, union(tiers)) & ~keep:
            enough = (spare | keep).bit_count() >= count
            for tier in [spare] if enough else tiers:
                outcome = self._choose_in(container, tier | spare | keep, keep if enough else spare | keep)
                if not isinstance(outcome, Refusal):
                    return outcome
        tried = 0
        for tier in [tier for tier in tiers if not keep & ~tier] or [tiers[-1] | keep]:
            outcome = self._choose_in(container, tier, keep)
            if not isinstance(outcome, Refusal):
                return outcome
            if not tried or tier & ~tried:
                refusal, tried = outcome, tier
        return refusal

    def shrink(self, container: Container, cpus: int) -> int:
        """As many of `cpus` as the container now asks for, on as few NUMA nodes as they allow."""
        request = self.requests[container.name]
        demand = NumaRequest(
            NumaPolicy.BEST_EFFORT, request.count, self.demand(container, cpus).devices, cpus
        )
        regions = [align(self.pools, demand, cpus) or 0]
        subset = self._take_nearest(request, cpus, request.count, regions)
        if subset.bit_count() < request.count:
            subset = self._take_nearest(replace(request, whole_cores=False), cpus, request.count, regions)
        return subset

    def tiers(self, container: Container, keep: int = 0) -> list[int]:
        """The sets that a grant may come from, the most wanted first. A grant lies within one of them."""
        pools, request = self.pools, self.requests[container.name]
        every, slow = pools.grantable.mask, pools.efficiency.mask
        found = [every]
        if request.isolated is Isolated.REQUIRE:
            found = [every & pools.isolated.mask]
        elif isolated := every & pools.isolated.mask:
            on_request = pools.isolated_cpus is IsolatedCpus.ON_REQUEST
            # Isolated CPUs cost the shared pool nothing, so they can serve where a mix cannot.
            found = [every & ~isolated] if on_request else [every, isolated]
            if request.isolated or keep & isolated:
                found.insert(0, isolated)
            if on_request and container.role is Role.INIT and (self._isolating or self.held & isolated):
                found.append(every)
        if not slow:
            return found
        if request.kind:
            return [tier & self._of_kind(request) for tier in found]
        return [choice for tier in found for choice in (tier & ~slow, tier)]

    def open_to(self, container: Container) -> int:
        """The CPUs that neither another pod holds, nor a container that runs at the same time as this one."""
        members, place = self.pod.containers, self.pod.places
        taken = self.others
        for name, mask in self.masks.items():
            # An init container ends before any later container starts.
            earlier = members[min(place[name], place[container.name])]
            if name != container.name and earlier.role is not Role.INIT:
                taken |= mask
        return self.pools.grantable.mask & ~taken

    def demand(self, container: Container, tier: int, held: int = 0) -> NumaRequest:
        """Under the pod scope, the containers that want CPUs of the same sort are aligned as one."""
        request = self.requests[container.name]
        count, peak, devices, whole = request.count, 0, container.device_nodes, request.whole_cores
        if self.pools.settings.numa_scope is NumaScope.POD:
            group = [it for it in self._wanting if self.requests[it.name].sort == request.sort]
            peak = max(self.peaks(group).values())
            count = max(self.peaks(it for it in group if it.name not in self._finished).values())
            devices = self._devices
            whole = any(self.requests[it.name].whole_cores for it in group)
            held |= union(self.masks.get(it.name, 0) for it in group if it is not container)
        ever = self._ever(request, tier | held, whole)
        return NumaRequest(request.numa, count, devices.intersection(self.layout.nodes), ever, held, peak)

    def excess(self, container: Container, cpus: int) -> Refusal | None:
        """The refusal if the shared pool or the pod's effective request cannot spare these CPUs."""
        held = self._held_beside(container) | cpus
        left = (self.pools.shareable.mask & ~(self.others | held)).bit_count()
        if left < self.min_shared:
            return shortages.pool_too_small(self.pools, cpus.bit_count(), container.name, left)
        if held.bit_count() > self.budget:
            return shortages.over_request(container.name, cpus.bit_count(), held.bit_count(), self.budget)
        return None

    def flaw(self, container: Container, cpus: int) -> str | None:
        """Which of its binding requests these CPUs would not meet. Isolated ones are no flaw, once held."""
        request = self.requests[container.name]
        required = self.pools.isolated.mask if request.isolated is Isolated.REQUIRE else _ANYWHERE
        if cpus & ~(required & self._of_kind(request)):
            return "its CPUs are not of the kind that it asks for"
        if request.whole_cores and self.layout.whole_cores(cpus) != cpus:
            return "its CPUs are not whole cores"
        if request.numa.binding and not is_aligned(self.pools, self.demand(container, cpus, cpus)):
            return f"its NUMA nodes do not meet the {request.numa} policy"
        return None

    def reason_to_move(self, container: Container, cpus: int) -> str | None:
        """Why a container may not stay on the CPUs that it has. A wrong annotation is no reason."""
        return None if self.requests[container.name].fault else self.flaw(container, cpus)

    def spreads(self, request: CpuRequest) -> bool:
        """Whether the container wants its CPUs on different cores."""
        if request.smt or request.whole_cores:
            return request.smt is Smt.SPREAD
        return PolicyOption.DISTRIBUTE_ACROSS_CORES in self.pools.settings.options

    @cached_property
    def _wanting(self) -> list[Container]:
        return [container for container in self.pod.containers if self.requests[container.name].count]

    @cached_property
    def _devices(self) -> frozenset[int]:
        return frozenset().union(*(container.device_nodes for container in self.pod.containers))

    @cached_property
    def _isolating(self) -> bool:
        """An init container must be able to borrow from an app on isolated CPUs."""
        return any(self.requests[container.name].isolated for container in self._wanting)

    def _held_beside(self, container: Container) -> int:
        return union(mask for name, mask in self.masks.items() if name != container.name)

    def _of_kind(self, request: CpuRequest) -> int:
        slow = self.pools.efficiency.mask
        if not slow or not request.kind:
            return _ANYWHERE
        return slow if request.kind is CoreKind.EFFICIENCY else ~slow

    def _ever(self, request: CpuRequest, cpus: int, whole_cores: bool) -> int:
        """What an empty node could grant a request that draws on `cpus`."""
        ever, isolated = self.pools.grantable.mask & self._of_kind(request), self.pools.isolated.mask
        if request.isolated and not cpus & ~isolated:
            ever &= isolated
        elif self.pools.isolated_cpus is IsolatedCpus.ON_REQUEST:
            ever &= next((side for side in (~isolated, isolated) if not cpus & ~side), _ANYWHERE)
        return self.layout.whole_cores(ever) if whole_cores else ever

    def _spare(self, container: Container, allowed: int) -> int:
        """What the container can borrow from those of its pod that never run beside it."""
        spare = self.masks and self._held_beside(container) & self.open_to(container) & allowed
        if not spare:
            return 0
        return self.layout.whole_cores(spare) if self.requests[container.name].whole_cores else spare

    def _choose_in(self, container: Container, tier: int, keep: int) -> int | Refusal:
        layout, request = self.layout, self.requests[container.name]
        free = tier & self.open_to(container)
        if not request.whole_cores or layout.even:
            # The kubelet's choice stands unless it splits a core, as it can where half cores are free.
            outcome = self._draw(container, tier, free, keep)
            if isinstance(outcome, Refusal) or self._cores_will_do(request, outcome):
                return outcome
        idle = layout.whole_cores(free)
        attempts = [idle]
        if not layout.even:
            # Where cores differ in size, a node that has enough threads may have no cores that add up.
            attempts += [idle & node for node in layout.nodes.values()]
            missing = request.count - keep.bit_count()
            attempts.append(packing.pack(layout, packing.CORES_ONLY, idle & ~keep, missing))
        for attempt in attempts:
            outcome = self._draw(container, tier, attempt | keep, keep)
            if isinstance(outcome, Refusal):
                if attempt == idle:
                    return outcome
            elif outcome.bit_count() == request.count and not self.flaw(container, outcome):
                return outcome
        return shortages.too_few_cores(self.pools, request.count, container.name, idle)

    def _cores_will_do(self, request: CpuRequest, cpus: int) -> bool:
        return not request.whole_cores or self.layout.whole_cores(cpus) == cpus

    def _inherited(self, container: Container) -> int:
        """The CPUs of earlier init containers, where these bind the container."""
        return 0

    def _draw(self, container: Container, tier: int, free: int, keep: int) -> int | Refusal:
        """The checks come in the kubelet's order, so that a refusal has the kubelet's reason."""
        pools, layout, request = self.pools, self.layout, self.requests[container.name]
        inherited = 0 if keep else free & self._inherited(container)
        region = _ANYWHERE
        # Where a whole sort of CPU is too scarce, NUMA nodes are beside the point.
        scarce = (request.isolated or request.kind or pools.isolated) and free.bit_count() < request.count
        if request.numa is not NumaPolicy.NONE and not scarce:
            aligned = self._region(container, tier, free, keep, inherited)
            if isinstance(aligned, Refusal):
                return aligned
            region = aligned
        if request.whole_cores:
            if layout.even and request.count % layout.threads:
                return shortages.not_whole_cores(layout, request.count, container.name)
            counted = (
                free & ~inherited & ~touching(layout.cores, pools.reserved.mask) if layout.even else free
            )
            if counted.bit_count() < request.count:
                return shortages.too_few_cores(
                    pools, request.count, container.name, counted, after_init=bool(inherited)
                )
        if free.bit_count() < request.count:
            return shortages.too_few(pools, request, container.name, tier, free)
        regions = [*(near & region for near in self._surroundings(request, keep)), region]
        cpus = keep | self._take_nearest(request, free & ~keep, request.count - keep.bit_count(), regions)
        return self.excess(container, cpus) or cpus

    def _region(self, container: Container, tier: int, free: int, keep: int, inherited: int) -> int | Refusal:
        """The CPUs of the NUMA nodes to draw on."""
        if self.pools.settings.numa_scope is NumaScope.CONTAINER:
            demand = self.demand(container, tier, keep | inherited)
            region = self._align(demand, free)
        else:
            demand = self.demand(container, tier, keep)
            free |= demand.tied
            # The nodes chosen for the first container stand while they have room.
            key = (demand.policy, demand.count, tier)
            region = self._pod_regions.get(key)
            if keep or not region or (region & free).bit_count() < demand.count or demand.tied & ~region:
                region = self._pod_regions[key] = self._align(demand, free)
        if region is not None:
            return region
        if self.requests[container.name].whole_cores:
            # Counting lone threads would suggest a size that is refused in its turn.
            free = self.layout.whole_cores(free)
        return shortages.misaligned(self.pools, demand, free, container.name)

    def _align(self, demand: NumaRequest, free: int) -> int | None:
        pools, nodes = self.pools, self.layout.nodes.values()
        region = align(pools, demand, free, fewest_sockets=True)
        if region is None or PolicyOption.PREFER_UNCORE_CACHE not in pools.settings.options:
            return region
        # Of equally good nodes, those where one cache has room.
        caches = packing.with_room(self.layout.l3, free, demand.count)
        if not caches or packing.with_room(self.layout.l3, free & region, demand.count):
            return region
        other = align(pools, demand, free & caches | demand.tied, fewest_sockets=True) or 0
        local = not demand.devices or not other & ~self.layout.cpus_of(demand.devices)
        roomy = packing.with_room(self.layout.l3, free & other, demand.count)
        return other if local and roomy and spanned(nodes, other) <= spanned(nodes, region) else region

    def _surroundings(self, request: CpuRequest, cpus: int) -> list[int]:
        """Ever wider regions around `cpus`."""
        if not cpus:
            return []
        layout = self.layout
        cores, nodes = touching(layout.cores, cpus), touching(layout.nodes.values(), cpus)
        regions = [cores, touching(layout.l3, cpus) & nodes, nodes, touching(layout.sockets, cpus)]
        return [region & ~cores for region in (*regions, _ANYWHERE)] if self.spreads(request) else regions

    def _take(self, request: CpuRequest, free: int, count: int) -> int:
        """At most `count` of the free CPUs, as the node's options and the request call for."""
        layout, options = self.layout, self.pools.settings.options
        if request.smt is Smt.SPREAD:
            return packing.pack(layout, packing.SPREAD, free, count)
        if request.smt:
            options -= _SMT_OPTIONS
            if request.whole_cores:
                options |= {PolicyOption.FULL_PCPUS_ONLY}
        taken = self.pools.rules.take(layout, options, free, count)
        if request.whole_cores and not layout.even and layout.whole_cores(taken) != taken:
            return packing.pack(layout, packing.CORES_ONLY, free, count)
        return taken

    def _take_nearest(self, request: CpuRequest, free: int, count: int, regions: Iterable[int]) -> int:
        """Use up each region in turn, and then the rest of the machine."""
        taken = 0
        for region in (*regions, free):
            candidates = free & region & ~taken
            if needed := min(count - taken.bit_count(), candidates.bit_count()):
                taken |= self._take(request, candidates, needed)
        return taken

    def _hinted(self, container: Container, own: int) -> int:
        """The scheduler's very CPUs, or else as many from each of its NUMA nodes, or else our own choice.

        Anyone who can write a pod can write a hint, so it must cost the node no more than `own` does.
        """
        layout, request = self.layout, self.requests[container.name]
        hint, nodes = request.hint.mask, layout.nodes.values()
        if hint == own or hint.bit_count() != request.count or spanned(nodes, hint) > spanned(nodes, own):
            return own
        # The scheduler chose before the kubelet picked devices.
        devices = self.demand(container, hint).devices
        if devices and request.numa is not NumaPolicy.NONE and hint & ~layout.cpus_of(devices):
            return own
        tier = next((it for it in self.tiers(container) if not hint & self.pools.grantable.mask & ~it), 0)
        free, held = tier & self.open_to(container), self.held
        free = layout.whole_cores(free) if request.whole_cores else free
        idle = layout.whole_cores(self.pools.grantable.mask & ~self.others & ~held)

        def cores_split(cpus: int) -> int:
            return sum(1 for core in layout.cores if core & idle & cpus and core & ~cpus)

        shares = ((node & free, (node & hint).bit_count()) for node in nodes)
        nearby = union(self._take(request, cpus, count) for cpus, count in shares if count)
        exact = not hint & ~free and cores_split(hint) <= cores_split(own)
        for cpus in (hint, nearby) if exact else (nearby,):
            thrifty = (
                cpus.bit_count() == request.count and (cpus & ~held).bit_count() <= (own & ~held).bit_count()
            )
            if thrifty and not self.excess(container, cpus) and not self.flaw(container, cpus):
                return cpus
        return own


class KubeletAllocator(PodAllocator):
    """Kubelet 1.34's choices, with the faults that its users report."""

    @property
    def budget(self) -> int:
        return len(self.pools.usable)

    def in_order(self, containers: Iterable[Container]) -> list[Container]:
        return list(containers)

    def reason_to_move(self, container: Container, cpus: int) -> str | None:
        """It looks at a placement only when it makes it."""
        return None

    def _plan(self, containers: Sequence[Container]) -> dict[str, Refusal]:
        return self._in_turn(containers)

    def _never_fits(self, containers: Sequence[Container]) -> bool:
        """Its choices depend on what other pods hold, so a refusal on an empty node proves nothing."""
        return False

    def _spare(self, container: Container, allowed: int) -> int:
        return 0

    def _inherited(self, container: Container) -> int:
        """They tie it to their NUMA nodes, and do not count as free cores."""
        earlier = self.pod.containers[: self.pod.places[container.name]]
        return union(self.masks.get(other.name, 0) for other in earlier if other.role is Role.INIT)

    def _cores_will_do(self, request: CpuRequest, cpus: int) -> bool:
        return True

    def _ever(self, request: CpuRequest, cpus: int, whole_cores: bool) -> int:
        """Reserved CPUs count, so `restricted` can ask for fewer nodes than could ever do."""
        return self.pools.usable.mask

    def _align(self, demand: NumaRequest, free: int) -> int | None:
        """Under `align-by-socket` each chosen node opens its whole socket."""
        region = align(self.pools, demand, free)
        opens = region and by_socket(self.pools, demand) and not demand.devices
        return touching(self.layout.sockets, region) if region and opens else region
