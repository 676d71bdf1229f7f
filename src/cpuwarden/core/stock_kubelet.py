"""The settings and state files on which kubelet 1.34 will not start, and where it goes wrong if it does."""

from collections.abc import Mapping

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CpuPolicy, NumaPolicy, PolicyOption, Settings
from cpuwarden.core.topology import Topology


def idle_options(topology: Topology, settings: Settings) -> Mapping[PolicyOption, str]:
    """The options that cannot apply, each with the reason. A node ignores them; the kubelet refuses."""
    if settings.policy is CpuPolicy.NONE:
        return dict.fromkeys(sorted(settings.options), "the none policy takes no options")
    nodes = sum(1 for cpus in topology.numa.values() if cpus)
    if PolicyOption.ALIGN_BY_SOCKET in settings.options and len(topology.sockets) > nodes:
        return {PolicyOption.ALIGN_BY_SOCKET: "the machine has more sockets than NUMA nodes"}
    return {}


def check_settings(topology: Topology, settings: Settings) -> None:
    """Raise InputError if the kubelet would not start on this machine with these settings."""
    for option, problem in idle_options(topology, settings).items():
        raise _refused(problem, f"remove {option}")
    _check_reservation(topology, settings)
    nodes, limit = len(topology.numa), settings.max_numa_nodes
    if settings.numa_policy is not NumaPolicy.NONE and nodes > limit:
        raise _refused(
            f"the machine has {nodes} NUMA nodes and a topology policy allows {limit}",
            f"set the topology option max-allowable-numa-nodes to {nodes}",
        )


def kubelet_hazards(topology: Topology, settings: Settings, root_cpus: CpuSet | None) -> list[str]:
    """Warnings about harm that the kubelet would do on this machine."""
    if settings.policy is CpuPolicy.NONE:
        return []
    hazards = []
    for name, parts in (("cores", topology.cores), ("sockets", topology.sockets)):
        if len({len(part) for part in parts}) > 1:
            hazards.append(
                f"this machine's {name} differ in their number of threads, so the kubelet can grant a CPU "
                "twice or grant a reserved one; this prediction does neither, and may differ from it"
            )
            break
    if root_cpus is not None and (outside := topology.online - root_cpus):
        hazards.append(f"the kubelet hands out CPUs {outside}, which are outside its root cgroup's cpuset")
    if topology.isolated:
        hazards.append(f"the kubelet treats the isolated CPUs {topology.isolated} like any others")
    return hazards


def checkpoint_objection(
    *,
    settings: Settings,
    online: CpuSet,
    reserved: CpuSet,
    policy: str,
    shared: CpuSet,
    entries: Mapping[str, Mapping[str, CpuSet]],
    checksum_ok: bool = True,
) -> str | None:
    """Why the kubelet would not start on a `cpu_manager_state` with this content, if it would not."""
    if not checksum_ok:
        return "its checksum is wrong"
    if policy != settings.policy:
        return f"it was written under the {policy!r} policy and the settings say {settings.policy.value!r}"
    if settings.policy is CpuPolicy.NONE:
        return None
    if not shared:
        return "its shared pool is empty while containers hold CPUs" if entries else None
    strict = PolicyOption.STRICT_RESERVATION in settings.options
    if strict and reserved & shared:
        return (
            f"reserved CPUs {reserved & shared} are in its shared pool, which strict-cpu-reservation forbids"
        )
    if not strict and reserved - shared:
        return f"reserved CPUs {reserved - shared} are missing from its shared pool"
    held = CpuSet.union(cpus for containers in entries.values() for cpus in containers.values())
    if held & shared:
        return f"CPUs {held & shared} are both held by a container and in its shared pool"
    expected = online - reserved if strict else online
    if held | shared != expected:
        return f"it accounts for CPUs {held | shared} and the machine offers {expected}"
    return None


def _check_reservation(topology: Topology, settings: Settings) -> None:
    online = topology.online
    if settings.reserved_cpus:
        if missing := settings.reserved_cpus - online:
            raise _refused(
                f"reserved CPUs {missing} are not online", f"choose reservedSystemCPUs from {online}"
            )
        return
    millicpu = settings.kube_reserved.millicpu + settings.system_reserved.millicpu
    if millicpu > len(online) * 1000:
        raise _refused(
            f"{millicpu}m of CPU is reserved and the machine has {len(online)} CPUs", "reserve less"
        )
    if not millicpu and settings.policy is CpuPolicy.STATIC:
        raise _refused(
            "the static policy needs a CPU reservation",
            "set reservedSystemCPUs, or cpu in kubeReserved or systemReserved",
        )


def _refused(problem: str, remedy: str) -> InputError:
    return InputError(f"the kubelet would not start: {problem}", remedy=remedy)
