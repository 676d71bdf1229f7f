"""What a machine and its settings leave to hand out."""

from typing import NamedTuple

from cpuwarden.core.allocator import packing
from cpuwarden.core.allocator.index import TopologyIndex
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Amount
from cpuwarden.core.rules import KUBELET_RULES, OWN_RULES, Rules, take_like_kubelet
from cpuwarden.core.settings import CpuPolicy, IsolatedCpus, PolicyOption, Settings
from cpuwarden.core.stock_kubelet import check_settings, idle_options, kubelet_hazards
from cpuwarden.core.topology import Topology


class Pools(NamedTuple):
    topology: Topology
    settings: Settings
    rules: Rules
    usable: CpuSet
    reserved: CpuSet
    """Never granted."""
    isolated: CpuSet
    """Never shared."""
    isolated_cpus: IsolatedCpus
    """To whom they are granted: the setting, or its default on this machine."""
    efficiency: CpuSet
    """The slower CPUs, which are granted last."""
    allocatable: Amount
    """Its memory means nothing where the topology gives none."""
    warnings: tuple[str, ...]
    shareable: CpuSet
    """The shared pool while nothing is granted."""
    grantable: CpuSet
    """All that can be exclusive, isolated CPUs included."""
    min_shared: int
    layout: TopologyIndex
    last_resort: CpuSet = NO_CPUS
    """Where shared containers go when a guarded kubelet has granted its whole shared pool."""

    @property
    def like_kubelet(self) -> bool:
        return self.rules is KUBELET_RULES


def derive_pools(
    topology: Topology, settings: Settings, root_cpus: CpuSet | None = None, *, like_kubelet: bool = False
) -> Pools:
    """Only a machine with nothing usable is refused, unless the stock kubelet is being predicted."""
    warnings: list[str] = []
    if like_kubelet:
        check_settings(topology, settings)
        warnings += kubelet_hazards(topology, settings, root_cpus)
        usable, isolated = topology.online, NO_CPUS
    else:
        idle = idle_options(topology, settings)
        warnings += [f"{problem}, so {option} is ignored" for option, problem in idle.items()]
        usable = _usable(topology, settings, root_cpus)
        isolated = _isolated(topology, usable, warnings)

    layout = TopologyIndex(topology)
    static = settings.policy is CpuPolicy.STATIC
    ordinary = usable - isolated
    reserved, reserved_millicpu = _reservation(layout, settings, usable, ordinary, warnings)
    shareable = ordinary
    if static and reserved_millicpu and PolicyOption.STRICT_RESERVATION in settings.options:
        shareable = ordinary - reserved or _keep_shared(ordinary, warnings)
    if static and not like_kubelet and settings.min_shared_cpus > len(shareable):
        warnings.append(f"minSharedCPUs is more than the {len(shareable)} CPUs that can be shared; lower it")
    min_shared = 1 if like_kubelet else min(max(settings.min_shared_cpus, 1), len(shareable))
    only_isolated = isolated and (ordinary <= reserved or len(shareable) <= min_shared)
    default = IsolatedCpus.ORDINARY if only_isolated else IsolatedCpus.ON_REQUEST
    return Pools(
        topology=topology,
        settings=settings,
        rules=KUBELET_RULES if like_kubelet else OWN_RULES,
        usable=usable,
        reserved=reserved if static else NO_CPUS,
        isolated=isolated,
        isolated_cpus=settings.isolated_cpus or default,
        efficiency=NO_CPUS if like_kubelet else topology.efficiency,
        allocatable=Amount(max(len(usable) * 1000 - reserved_millicpu, 0), _memory(topology, settings)),
        warnings=tuple(warnings),
        shareable=shareable,
        grantable=usable - reserved if static else NO_CPUS,
        min_shared=min_shared,
        layout=layout,
    )


def _usable(topology: Topology, settings: Settings, root_cpus: CpuSet | None) -> CpuSet:
    usable = topology.online
    limits = [f"the online CPUs are {usable or 'none'}"]
    for name, limit in (("the root cgroup's cpuset", root_cpus), ("allowedCPUs", settings.allowed_cpus)):
        if limit is not None:
            usable &= limit
            limits.append(f"{name} is {limit or 'empty'}")
    if not usable:
        raise InputError(f"no CPU is usable: {', '.join(limits)}", remedy="give these a CPU in common")
    return usable


def _isolated(topology: Topology, usable: CpuSet, warnings: list[str]) -> CpuSet:
    if usable <= topology.isolated:
        warnings.append(f"all usable CPUs ({usable}) are in isolcpus, so they are treated as ordinary ones")
        return NO_CPUS
    return topology.isolated & usable


def _reservation(
    layout: TopologyIndex, settings: Settings, usable: CpuSet, ordinary: CpuSet, warnings: list[str]
) -> tuple[CpuSet, int]:
    """The CPUs that are kept from exclusive use, and what comes off the allocatable amount."""
    if settings.reserved_cpus:
        warnings += _unusable_reserved(settings.reserved_cpus - usable, usable)
        if listed := settings.reserved_cpus & usable:
            return listed, len(listed) * 1000
        millicpu = 0
    else:
        millicpu = settings.kube_reserved.millicpu + settings.system_reserved.millicpu

    count = max(-(-millicpu // 1000), 1)
    if count > len(ordinary):
        warnings.append(f"{millicpu}m of CPU is reserved but only {len(ordinary)} CPUs can be; reserve less")
    count = min(count, len(ordinary))
    if layout.even:
        # The kubelet's very CPUs, or a node that leaves its static policy would have pods on them.
        reserved = CpuSet(take_like_kubelet(layout, settings.options, ordinary.mask, count))
    else:
        reserved = CpuSet(packing.lowest_cores(layout, ordinary.mask, count))
    if not millicpu and settings.policy is CpuPolicy.STATIC and (settings.given or settings.reserved_cpus):
        warnings.append(
            f"the settings reserve no usable CPU, so CPU {reserved} is kept from exclusive use; "
            "set reservedSystemCPUs to choose"
        )
    return reserved, millicpu


def _unusable_reserved(unusable: CpuSet, usable: CpuSet) -> list[str]:
    if not unusable:
        return []
    subject = f"CPU {unusable} is" if len(unusable) == 1 else f"CPUs {unusable} are"
    return [f"reserved {subject} not usable; choose reservedSystemCPUs from {usable}"]


def _keep_shared(ordinary: CpuSet, warnings: list[str]) -> CpuSet:
    warnings.append(
        f"strict-cpu-reservation would leave the shared pool empty, so the reserved CPUs {ordinary} "
        "stay in it; reserve fewer"
    )
    return ordinary


def _memory(topology: Topology, settings: Settings) -> int:
    total = topology.memory_bytes or 0
    threshold = settings.eviction_memory
    kept_free = threshold if isinstance(threshold, int) else int(total * threshold)
    return max(total - kept_free - (settings.kube_reserved + settings.system_reserved).memory_bytes, 0)
