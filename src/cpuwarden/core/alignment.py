"""The topology policies: on which NUMA nodes a request may be met."""

from dataclasses import dataclass

from cpuwarden.core.layout import touching
from cpuwarden.core.numa import Nodes, NodeSearch, fewest_nodes
from cpuwarden.core.pools import Pools
from cpuwarden.core.settings import NumaPolicy, PolicyOption


@dataclass(frozen=True, slots=True)
class Demand:
    """CPUs to be aligned together: a container's, or under the pod scope a pod's."""

    policy: NumaPolicy
    count: int
    devices: Nodes
    tied: int = 0
    """CPUs that are already held, whose nodes must be among those chosen."""
    peak: int = 0
    """What it was while init containers ran. The nodes that were right then stay right."""


def align(pools: Pools, demand: Demand, free: int) -> int | None:
    """The CPUs of the nodes to draw on first, or None if the policy cannot be met."""
    layout = pools.layout
    single = demand.policy is NumaPolicy.SINGLE_NUMA_NODE
    search = NodeSearch(
        layout,
        room={node: (cpus & free).bit_count() for node, cpus in layout.nodes.items()},
        wanted=demand.count,
        required=layout.nodes_of(demand.tied) if demand.tied else frozenset(),
        closest=pools.settings.prefer_closest_numa_nodes and not single,
    )
    nodes = _near_devices(pools, demand, search) if demand.devices else search.narrowest()
    if nodes is None:
        return layout.online if demand.policy is NumaPolicy.BEST_EFFORT else None
    if not _is_ideal(pools, demand, nodes):
        by_socket = (
            search.within_sockets(_fewest_sockets(pools, demand)) if _by_socket(pools, demand) else None
        )
        if by_socket and _is_ideal(pools, demand, by_socket):
            nodes = by_socket
        elif demand.policy is not NumaPolicy.BEST_EFFORT:
            return None
    cpus = layout.cpus_of(nodes)
    whole_sockets = _by_socket(pools, demand) and not demand.devices
    return touching(layout.sockets, cpus) if whole_sockets else cpus


def is_aligned(pools: Pools, demand: Demand) -> bool:
    """Whether the CPUs that are held could have come from a choice that `align` allows."""
    if _is_ideal(pools, demand, pools.layout.nodes_of(demand.tied)):
        return True
    # Each chosen node opens its whole socket.
    opened = _by_socket(pools, demand) and not demand.devices
    return opened and _sockets_spanned(pools, demand.tied) <= ideal_width(pools, demand)


def _is_ideal(pools: Pools, demand: Demand, nodes: Nodes) -> bool:
    """Whether these nodes are as good as an empty machine could offer."""
    devices = demand.devices
    if demand.policy is NumaPolicy.SINGLE_NUMA_NODE:
        return len(nodes) == 1 and (not devices or nodes <= devices)
    if devices and nodes <= devices:
        return True
    if len(nodes | devices) <= ideal_width(pools, demand):
        return True
    sockets = _sockets_spanned(pools, pools.layout.cpus_of(nodes | devices))
    return _by_socket(pools, demand) and sockets <= _fewest_sockets(pools, demand)


def _near_devices(pools: Pools, demand: Demand, search: NodeSearch) -> Nodes | None:
    """The devices' own nodes if they have room. Otherwise as few nodes as possible, and near them."""
    if local := search.narrowest(among=demand.devices):
        return local
    best = search.narrowest()
    if best is None:
        return None
    layout = pools.layout
    around = search._replace(required=search.required | demand.devices)
    options = [best, around.narrowest() or best]
    if len(best) == 1 and not search.required:
        options += [frozenset([node]) for node, free in search.room.items() if free >= demand.count]

    def remoteness(nodes: Nodes) -> tuple[int, int]:
        return len(nodes), sum(layout.distance(device, node) for device in demand.devices for node in nodes)

    return min(options, key=remoteness)


def ideal_width(pools: Pools, demand: Demand) -> int:
    """How many nodes the demand would need with nothing held or reserved."""
    if demand.policy is NumaPolicy.SINGLE_NUMA_NODE:
        return 1
    sizes = [(cpus & pools.usable.mask).bit_count() for cpus in pools.layout.nodes.values()]
    return fewest_nodes(sizes, max(demand.count, demand.peak)) or len(sizes)


def _by_socket(pools: Pools, demand: Demand) -> bool:
    return (
        PolicyOption.ALIGN_BY_SOCKET in pools.settings.options
        and demand.policy is not NumaPolicy.SINGLE_NUMA_NODE
        and len(pools.layout.nodes) >= len(pools.layout.sockets)
    )


def _sockets_spanned(pools: Pools, cpus: int) -> int:
    return sum(1 for socket in pools.layout.sockets if socket & cpus)


def _fewest_sockets(pools: Pools, demand: Demand) -> int:
    nodes_per_socket = len(pools.layout.nodes) // len(pools.layout.sockets)
    return -(-ideal_width(pools, demand) // nodes_per_socket)
