"""Whether a pod would fit on a node, and how much room a node has left. Nothing here changes a state."""

from operator import le

from cpuwarden.core.assignments import (
    Assignments,
)
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import try_pod
from cpuwarden.core.pods import Amount, Container, Pod, Resources
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.request import cpu_requests
from cpuwarden.core.settings import IsolatedCpus, PolicyOption


def check(state: Assignments, pod: Pod) -> Refusal | None:
    return try_pod(state, pod).refusal


class Checker:
    """`check` for one pod on many nodes, where most need no placement of their own.

    The pod fits wherever there is room for a placement that it was given on a node with the same pools, and
    does not where there is no more room than on one that refused it. A refusal's figures may be that node's.
    """

    def __init__(self, pod: Pod) -> None:
        self.pod = pod
        self._seen: dict[int, _Precedents] = {}

    def __call__(self, state: Assignments) -> Refusal | None:
        pools, pod = state.pools, self.pod
        seen = self._seen.get(id(pools)) or self._seen.setdefault(id(pools), _Precedents(pools, pod))
        if not seen.apply or pod.uid in state.pods:
            return check(state, pod)
        room = seen.measure(state.free, len(state.shared) - pools.min_shared)
        if any(all(map(le, needs, room)) for needs in seen.fits):
            return None
        if refusal := next((it for other, it in seen.refusals if all(map(le, room, other))), None):
            return refusal
        placed = try_pod(state, pod)
        if placed.refusal:
            seen.refusals.insert(0, (room, placed.refusal))
        else:
            seen.fits.append(seen.measure(placed.held, len(placed.held & pools.shareable)))
        return placed.refusal


class _Precedents:
    def __init__(self, pools: Pools, pod: Pod) -> None:
        requests = [request for request in cpu_requests(pools, pod).values() if request.count]
        self._pools = pools
        self._cores = any(request.whole_cores for request in requests)
        alike = not (pools.isolated or pools.efficiency) and (pools.layout.even or not self._cores)
        # The kubelet's order can get stuck on a node that has more room than one where it does not.
        self.apply = alike and (pools.rules.plans_pods or (len(requests) <= 1 and not self._cores))
        self.fits: list[list[int]] = []
        self.refusals: list[tuple[list[int], Refusal]] = []

    def measure(self, cpus: CpuSet, from_the_pool: int) -> list[int]:
        layout = self._pools.layout
        masks = (cpus.mask, layout.whole_cores(cpus.mask)) if self._cores else (cpus.mask,)
        return [
            from_the_pool,
            *[(mask & node).bit_count() for mask in masks for node in layout.nodes.values()],
        ]


def free_exclusive(state: Assignments) -> int:
    """How many more CPUs pods with no annotations could be granted between them."""
    pools = state.pools
    isolated = len(state.free & pools.isolated) if pools.isolated_cpus is IsolatedCpus.ORDINARY else 0
    return isolated + max(min(len(state.free - pools.isolated), len(state.shared) - pools.min_shared), 0)


def largest_request(state: Assignments, *, at_most: int | None = None) -> int:
    """The most CPUs that one container with no annotations could be granted. Capacity is not checked."""
    count = free_exclusive(state) if at_most is None else max(min(free_exclusive(state), at_most), 0)
    # A refusal's figure is the most that could be had, except that sockets can offer more than nodes do.
    trusted = PolicyOption.ALIGN_BY_SOCKET not in state.pools.settings.options
    while count:
        amount = Amount(count * 1000, memory_bytes=1)
        if not (refusal := check(state, Pod("", "", "", (Container("", Resources(amount, amount)),)))):
            break
        count = min(count - 1, refusal.available if trusted and refusal.available is not None else count)
    return count
