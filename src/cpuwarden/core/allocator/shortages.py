"""The refusals for too few CPUs, each with its numbers and what would help."""

from dataclasses import replace

from cpuwarden.core.allocator.index import TopologyIndex
from cpuwarden.core.allocator.numa import NumaRequest, ideal_width
from cpuwarden.core.allocator.packing import core_totals
from cpuwarden.core.annotations import Isolated
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.request import CpuRequest
from cpuwarden.core.settings import IsolatedCpus, PolicyOption

_NODES_LISTED = 8
_WAIT = "wait for a pod to end"


def cpus(count: int, kind: str = "") -> str:
    return f"{count} {kind}CPU{'' if count == 1 else 's'}"


def too_few(pools: Pools, request: CpuRequest, container: str, tier: int, free: int) -> Refusal:
    # What the shared pool's minimum takes of this tier.
    withheld = max(pools.min_shared - (pools.shareable.mask & ~tier).bit_count(), 0)
    available, most = max(free.bit_count() - withheld, 0), tier.bit_count() - withheld
    kind = "isolated " if request.isolated is Isolated.REQUIRE else ""
    if request.kind and pools.efficiency:
        kind += f"{request.kind} "
    problem = (
        f"container {container} needs {cpus(request.count, kind or 'exclusive ')} and {available} can be had"
    )
    remedy = _remedy(request.count, available, most)
    if request.isolated is Isolated.REQUIRE and not tier:
        remedy = "boot the node with isolcpus, or set cpuwarden/isolated to prefer"
    elif (
        request.count > most
        and not request.isolated
        and (isolated := pools.grantable & pools.isolated - CpuSet(tier))
    ):
        remedy += f"; CPUs {isolated} are in isolcpus, and need cpuwarden/isolated or isolatedCPUs: ordinary"
    return Refusal(
        Reason.UNEXPECTED,
        problem,
        remedy,
        container,
        request.count,
        available,
        permanent=request.count > most,
    )


def not_whole_cores(layout: TopologyIndex, count: int, container: str) -> Refusal:
    below = count - count % layout.threads
    remedy = f"ask for {f'{below} or ' if below else ''}{below + layout.threads}"
    problem = f"{cpus(count)} is not whole cores"
    return Refusal(Reason.SMT_ALIGNMENT, problem, remedy, container, count, permanent=True)


def too_few_cores(
    pools: Pools, count: int, container: str, free: int, *, after_init: bool = False
) -> Refusal:
    most = pools.layout.whole_cores(pools.grantable.mask).bit_count()
    idle = [core for core in pools.layout.cores if core & free == core]
    available = sum(core.bit_count() for core in idle)
    problem = f"container {container} needs {cpus(count)} in whole cores and the free cores have {available}"
    remedy = _remedy(count, available, most, " in whole cores")
    if available > count:
        totals = core_totals(idle)
        below = (totals & (1 << count) - 1).bit_length() - 1
        above = next(total for total in range(count + 1, available + 1) if totals >> total & 1)
        problem = f"no free whole cores add up to {cpus(count)} for container {container}"
        remedy = f"ask for {f'{below} or ' if below else ''}{above}"
    elif after_init:
        problem += ", not counting those of the pod's init containers"
        remedy = f"give the init containers fewer CPUs, or {_WAIT}"
    return Refusal(Reason.SMT_ALIGNMENT, problem, remedy, container, count, available, permanent=count > most)


def misaligned(pools: Pools, demand: NumaRequest, free: int, container: str) -> Refusal:
    layout = pools.layout
    room = {node: (members & free).bit_count() for node, members in layout.nodes.items()}
    roomiest = sorted(room, key=room.__getitem__, reverse=True)
    width = ideal_width(pools, demand)
    available = sum(room[node] for node in roomiest[:width])
    place = "one NUMA node" if width == 1 else f"{width} NUMA nodes"
    most = _most_aligned(pools, width)
    remedy = _remedy(demand.count, available, most, f" from {place}")
    if demand.devices:
        place = f"NUMA node {CpuSet.of(demand.devices)}, where the kubelet put its memory or devices,"
        available = sum(room[node] for node in demand.devices)
        if demand.count <= most:
            remedy = f"the kubelet's choice of node is final, so {_wait_or_ask(available)}"
    elif demand.tied and demand.count <= most:
        place += f", including node {CpuSet.of(layout.nodes_of(demand.tied))} where the pod holds CPUs,"
        remedy = f"ask for less, or {_WAIT}"
    if free.bit_count() >= demand.count:
        remedy += "; the best-effort policy would admit it"
    counts = ", ".join(f"node {node} has {room[node]} free" for node in sorted(roomiest[:_NODES_LISTED]))
    if len(room) > _NODES_LISTED:
        counts += ", and no other has more"
    problem = f"{cpus(demand.count)} must come from {place} under the {demand.policy} policy, but {counts}"
    return Refusal(
        Reason.TOPOLOGY_AFFINITY,
        problem,
        remedy,
        container,
        demand.count,
        available,
        permanent=demand.count > most,
    )


def pool_too_small(pools: Pools, count: int, container: str | None, left: int) -> Refusal:
    available = max(count + left - pools.min_shared, 0)
    outcome = f"with {cpus(left)}, below minSharedCPUs ({pools.min_shared})" if left > 0 else "empty"
    problem = f"granting {cpus(count)} would leave the shared pool {outcome}"
    most = len(pools.shareable) - pools.min_shared
    if pools.isolated_cpus is IsolatedCpus.ORDINARY:
        most += len(pools.isolated & pools.grantable)
    remedy = _remedy(count, available, most)
    return Refusal(Reason.UNEXPECTED, problem, remedy, container, count, available, permanent=count > most)


def over_request(container: str, count: int, held: int, budget: int) -> Refusal:
    problem = (
        f"with {cpus(count)} for container {container} the pod would hold {held}, and it requests {budget}"
    )
    remedy = "let its init containers use the CPUs of its apps, with the same annotations, or request more"
    return Refusal(Reason.UNEXPECTED, problem, remedy, container, count)


def never_fits(refusal: Refusal) -> Refusal:
    """For a pod that an empty node would refuse too."""
    remedy = refusal.remedy
    if _WAIT in remedy:
        remedy = "this pod can never fit on this node, so ask for less or use a larger one"
    return replace(refusal, remedy=remedy, permanent=True)


def _most_aligned(pools: Pools, width: int) -> int:
    """An upper bound on what an empty machine could grant from that many NUMA nodes."""
    if PolicyOption.ALIGN_BY_SOCKET in pools.settings.options:
        return len(pools.grantable)
    sizes = sorted((members & pools.grantable.mask).bit_count() for members in pools.layout.nodes.values())
    return sum(sizes[-width:])


def _remedy(count: int, available: int, most: int, manner: str = "") -> str:
    """`most` is what an empty node could grant. Beyond it, waiting is no help."""
    if count <= most:
        return _wait_or_ask(available)
    if most > 0:
        return f"this node can never grant more than {most}{manner}, so ask for less or use a larger one"
    return f"this node has none to grant{manner}, so reserve fewer or use a larger one"


def _wait_or_ask(available: int) -> str:
    return f"ask for at most {available}, or {_WAIT}" if available else _WAIT
