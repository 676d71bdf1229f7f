"""The topology policies: on which NUMA nodes a request may be met."""

from typing import NamedTuple

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.layout import touching
from cpuwarden.core.numa import Nodes, NodeSearch, fewest_nodes
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.settings import NumaPolicy, PolicyOption


class Demand(NamedTuple):
    """CPUs to be aligned together: a container's, or under the pod scope a pod's."""

    policy: NumaPolicy
    count: int
    devices: Nodes
    tied: int = 0
    """CPUs that are already held, whose nodes must be among those chosen."""


def align(pools: Pools, demand: Demand, free: int) -> int | None:
    """The CPUs of the nodes to draw on first, or None if the policy cannot be met."""
    layout = pools.layout
    single = demand.policy is NumaPolicy.SINGLE_NUMA_NODE
    search = NodeSearch(
        layout,
        room={node: (cpus & free).bit_count() for node, cpus in layout.nodes.items()},
        count=demand.count,
        required=layout.nodes_of(demand.tied) if demand.tied else frozenset(),
        closest=pools.settings.prefer_closest_numa_nodes and not single,
    )
    nodes = _near_devices(pools, demand, search) if demand.devices else search.narrowest()
    if nodes is None:
        return layout.online if demand.policy is NumaPolicy.BEST_EFFORT else None
    if not is_aligned(pools, demand, nodes):
        by_socket = (
            search.within_sockets(_fewest_sockets(pools, demand)) if _by_socket(pools, demand) else None
        )
        if by_socket and is_aligned(pools, demand, by_socket):
            nodes = by_socket
        elif demand.policy is not NumaPolicy.BEST_EFFORT:
            return None
    cpus = layout.cpus_of(nodes)
    return touching(layout.sockets, cpus) if _by_socket(pools, demand) else cpus


def is_aligned(pools: Pools, demand: Demand, nodes: Nodes) -> bool:
    """Whether these nodes are as good as an empty machine could offer."""
    devices = demand.devices
    if demand.policy is NumaPolicy.SINGLE_NUMA_NODE:
        return len(nodes) == 1 and (not devices or nodes <= devices)
    if devices and nodes <= devices:
        return True
    if devices and (not devices <= nodes and not _by_socket(pools, demand)):
        return False
    if len(nodes | devices) <= _ideal_width(pools, demand):
        return True
    cpus = pools.layout.cpus_of(nodes | devices)
    sockets = sum(1 for socket in pools.layout.sockets if socket & cpus)
    return _by_socket(pools, demand) and sockets <= _fewest_sockets(pools, demand)


def misaligned(pools: Pools, demand: Demand, free: int, container: str) -> Refusal:
    """The refusal for a demand that `align` could not meet."""
    layout = pools.layout
    room = {node: (cpus & free).bit_count() for node, cpus in layout.nodes.items()}
    width = 1 if demand.policy is NumaPolicy.SINGLE_NUMA_NODE else _ideal_width(pools, demand)
    available = sum(sorted(room.values(), reverse=True)[:width])
    place = "one NUMA node" if width == 1 else f"{width} NUMA nodes"
    remedy = "wait for a pod to end or use the best-effort policy"
    if demand.devices:
        place = f"NUMA node {CpuSet.of(demand.devices)}, where its devices are,"
        available = sum(room[node] for node in demand.devices)
        remedy = f"the kubelet's choice of device is final, so {remedy}"
    elif demand.tied:
        held_on = CpuSet.of(layout.nodes_of(demand.tied))
        place += f", including node {held_on} where the pod already holds CPUs,"
    elif available:
        remedy = f"ask for at most {available}, {remedy}"
    counts = ", ".join(f"node {node} has {count} free" for node, count in room.items())
    problem = f"{demand.count} CPUs must come from {place} under the {demand.policy} policy, but {counts}"
    return Refusal(Reason.TOPOLOGY_AFFINITY, problem, remedy, container, demand.count, available)


def _near_devices(pools: Pools, demand: Demand, search: NodeSearch) -> Nodes | None:
    """The devices' own nodes if they have room. Otherwise as few nodes as possible, and near them."""
    if local := search.narrowest(among=demand.devices):
        return local
    best = search.narrowest()
    if best is None:
        return None
    layout = pools.layout
    around = NodeSearch(layout, search.room, search.count, search.required | demand.devices, search.closest)
    options = [best, around.narrowest() or best]
    if len(best) == 1 and not search.required:
        options += [frozenset([node]) for node, free in search.room.items() if free >= demand.count]

    def remoteness(nodes: Nodes) -> tuple[int, int]:
        return len(nodes), sum(layout.distance(device, node) for device in demand.devices for node in nodes)

    return min(options, key=remoteness)


def _ideal_width(pools: Pools, demand: Demand) -> int:
    sizes = [(cpus & pools.usable.mask).bit_count() for cpus in pools.layout.nodes.values()]
    return fewest_nodes(sizes, demand.count) or len(sizes)


def _by_socket(pools: Pools, demand: Demand) -> bool:
    return (
        PolicyOption.ALIGN_BY_SOCKET in pools.settings.options
        and demand.policy is not NumaPolicy.SINGLE_NUMA_NODE
        and len(pools.layout.nodes) >= len(pools.layout.sockets)
    )


def _fewest_sockets(pools: Pools, demand: Demand) -> int:
    nodes_per_socket = len(pools.layout.nodes) // len(pools.layout.sockets)
    return -(-_ideal_width(pools, demand) // nodes_per_socket)
