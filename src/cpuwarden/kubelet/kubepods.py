"""Makes `kubepods` for a kubelet that would fail to, beneath a narrow root cgroup on cgroup v1."""

from cpuwarden.config import KubeletSettings
from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import WardenError
from cpuwarden.core.settings import CpuPolicy, Settings
from cpuwarden.core.topology import Topology
from cpuwarden.kubelet.discovery import kubelet_names
from cpuwarden.linux.cgroups.fs import Cgroups
from cpuwarden.linux.cgroups.limits import Limits, shares_for, write_limits


def prepare_kubepods(kubelet: KubeletSettings, topology: Topology, cgroups: Cgroups) -> list[str]:
    """At each start, a kubelet with policy `none` writes every CPU to `kubepods`.

    Under a narrower root, cgroup v1 refuses that, and if the kubelet was creating `kubepods` it exits. If
    `kubepods` exists it carries on, but the same failed write keeps it from setting the node's allocatable
    limits there. So both are done for it.
    """
    settings = kubelet.settings
    names = kubelet_names(kubelet)
    if cgroups.version == 2 or settings.policy is CpuPolicy.STATIC:
        return []
    if not cgroups.cpuset.exists(names.root):
        raise WardenError(
            f"the kubelet's cgroupRoot, {names.root}, is not in the cpuset hierarchy",
            remedy="order this command after the unit that creates it",
        )
    try:
        root_cpus = CpuSet.parse(cgroups.cpuset.read(names.root, "cpuset.cpus"))
        if topology.online <= root_cpus:
            return []
        if not root_cpus:
            raise WardenError(f"{names.root} has no CPUs", remedy="write its cpuset.cpus and cpuset.mems")
        _make_kubepods(cgroups, names)
        enforced = "pods" in str(kubelet.fields.get("enforceNodeAllocatable", "pods"))
        limits = _allocatable_limits(settings if enforced else Settings(), topology, root_cpus)
        write_limits(cgroups, names.kubepods, limits)
    except OSError as error:
        remedy = "run this as root, with the kubelet's cgroupRoot present in every hierarchy"
        raise WardenError(f"cannot prepare {names.kubepods}: {error}", remedy=remedy) from error
    return [f"{names.kubepods} is ready for the kubelet, on CPUs {root_cpus}"]


def _make_kubepods(cgroups: Cgroups, names: CgroupNames) -> None:
    # The kubelet takes a cgroup for absent unless each of its hierarchies has it.
    for hierarchy in cgroups.hierarchies.values():
        if hierarchy.exists(names.root) and not hierarchy.exists(names.kubepods):
            hierarchy.make(names.kubepods)
    for name in ("cpuset.mems", "cpuset.cpus"):
        if not cgroups.cpuset.read(names.kubepods, name):
            cgroups.cpuset.write(names.kubepods, name, cgroups.cpuset.read(names.root, name))


def _allocatable_limits(settings: Settings, topology: Topology, root_cpus: CpuSet) -> Limits:
    """Capacity less the reservations, but not less the eviction threshold: eviction must come first."""
    reserved = settings.kube_reserved + settings.system_reserved
    if settings.reserved_cpus:
        millicpu = 1000 * len(root_cpus - settings.reserved_cpus)
    else:
        millicpu = 1000 * len(root_cpus) - reserved.millicpu
    memory_bytes = (topology.memory_bytes or 0) - reserved.memory_bytes
    return Limits(shares_for(millicpu), memory_bytes=memory_bytes if memory_bytes > 0 else None)
