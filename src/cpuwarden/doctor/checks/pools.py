"""What the machine and the settings leave to pods, against what the kubelet counts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cpuwarden.config import settings_from_fields
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import Mode
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import CpuPolicy, PolicyOption
from cpuwarden.doctor.facts import Source, UnknownError, quoted
from cpuwarden.doctor.findings import GUARD, MANAGE, RESTART, Cause, Finding, Severity
from cpuwarden.doctor.snapshot import Snapshot, granted_cpus
from cpuwarden.kubelet.checkpoint import Checkpoint

_RESERVATIONS = ("reservedSystemCPUs", "kubeReserved", "systemReserved")
_OPTIONS = "cpuManagerPolicyOptions"


def no_allocatable_cpu(node: Snapshot) -> Iterator[Finding]:
    config, topology = node.config, node.topology
    evidence = [
        f"online CPUs: {topology.online}" + (f"; offline: {topology.offline}" if topology.offline else "")
    ]
    evidence += [quoted(config, name) for name in _RESERVATIONS if name in config.fields]
    try:
        pools = node.true_pools
    except InputError as error:
        message = "No CPU is left for pods to run on."
        yield Finding(
            Cause.NO_ALLOCATABLE_CPU, Severity.ERROR, message, [error.problem], _sentence(error.remedy)
        )
        return
    if not pools.allocatable.millicpu:
        yield Finding(
            Cause.NO_ALLOCATABLE_CPU,
            Severity.ERROR,
            f"The reservation takes all that pods could use (CPUs {pools.usable}), so none that asks for "
            "CPU fits.",
            evidence,
            "Reserve less. On a very small node, replace reservedSystemCPUs by part of a CPU:\n"
            "kubeReserved: {cpu: 100m}",
        )


def empty_shared_pool(node: Snapshot) -> Iterator[Finding]:
    checkpoint = node.checkpoint
    if node.guarded:
        return
    if checkpoint and checkpoint.policy == CpuPolicy.STATIC and checkpoint.entries and not checkpoint.shared:
        evidence = ['the state file has "defaultCpuSet":""']
        remedy = "Remove a pod that has exclusive CPUs, before the kubelet restarts."
    elif PolicyOption.STRICT_RESERVATION in node.kubelet.options and not node.stock_pools.grantable:
        evidence = [f"CPUs {node.stock_pools.reserved} are all reserved, and strict-cpu-reservation is on"]
        remedy = "Reserve fewer CPUs."
    else:
        node.require(Source.CHECKPOINT)
        return
    yield Finding(
        Cause.EMPTY_SHARED_POOL,
        Severity.ERROR,
        "The shared pool is empty: running containers stay on exclusive CPUs, and new ones get no cpuset.",
        evidence,
        f"{GUARD}: it never lets the pool be empty. Or switch strict-cpu-reservation off. {remedy}",
    )


def isolcpus_in_pool(node: Snapshot) -> Iterator[Finding]:
    isolated = node.topology.isolated
    if not isolated or (node.warden and not node.kubelet_pins and node.mode is not Mode.OBSERVE):
        return
    if not node.kubelet_pins:
        node.require(Source.WARDEN)
        isolated &= node.root_cpus or isolated
    pools = node.stock_pools
    if in_pool := isolated & (pools.shareable | pools.grantable):
        yield Finding(
            Cause.ISOLCPUS_IN_POOL,
            Severity.WARNING,
            f"The kubelet gives pods the isolated CPUs {in_pool} like any others. The kernel does not "
            "balance load there, so a container's threads can pile up on one CPU while the rest idle.",
            [f"isolcpus: {node.topology.isolated}", f"the kubelet's pool: {pools.shareable}"],
            _isolcpus_remedy(node),
        )


def _isolcpus_remedy(node: Snapshot) -> str:
    isolated = node.topology.isolated
    advice = (
        f"To keep shared containers off them and still grant them, {MANAGE}, with isolatedCPUs: ordinary in "
        "its settings; running pods stay where they are. Or remove isolcpus from the kernel's command line."
    )
    # Reserving them would take them from the pods that they were isolated for.
    in_use = node.checkpoint and granted_cpus(node.checkpoint) & isolated
    lines = None if in_use else _reserving(node, isolated, strictly=True)
    return (
        "\n".join([f"{advice} Or keep all pods off them (kubelet 1.33 or later):", *lines])
        if lines
        else advice
    )


def allocatable_mismatch(node: Snapshot) -> Iterator[Finding]:
    stock = node.stock_pools
    try:
        true = node.true_pools
    except InputError:
        return
    if stock.allocatable.millicpu <= true.allocatable.millicpu:
        return
    unusable = node.topology.online - true.usable
    lines = _reserving(node, unusable, strictly=False)
    yield Finding(
        Cause.ALLOCATABLE_MISMATCH,
        Severity.WARNING,
        f"The node offers the scheduler {stock.allocatable.millicpu}m of CPU, but pods can use "
        f"{true.allocatable.millicpu}m, so it will be overfilled.",
        [f"CPUs {unusable} are outside the root cgroup's cpuset or allowedCPUs, and are not all reserved"],
        "\n".join(["Reserve them in the kubelet:", *lines]) if lines else "Give the pods more CPUs.",
    )


def _sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def root_cpuset_ignored(node: Snapshot) -> Iterator[Finding]:
    if node.root_cpus is None:
        raise UnknownError("the root cgroup's cpuset is not among this machine's files")
    root_cpus = node.root_cpus & node.topology.online
    evidence = [
        f"the root cgroup {node.names.root} has CPUs {root_cpus}; the machine has {node.topology.online}",
        quoted(node.kubelet_config, "cgroupRoot"),
    ]
    if node.stock:
        yield from _pool_too_wide(node, root_cpus, evidence)
    elif root_cpus != node.topology.online and node.warden is None:
        node.require(Source.WARDEN)
        yield _kubepods_write_too_wide(node, root_cpus, evidence)


def _pool_too_wide(node: Snapshot, root_cpus: CpuSet, evidence: list[str]) -> Iterator[Finding]:
    is_static = node.kubelet.policy is CpuPolicy.STATIC
    offered = node.stock_pools.shareable | node.stock_pools.grantable if is_static else NO_CPUS
    if node.checkpoint:
        offered |= granted_cpus(node.checkpoint) | node.checkpoint.shared
    offered &= node.topology.online
    kubepods = node.cgroups.kubepods.get(node.names.kubepods)
    if outside := offered - root_cpus:
        effect = (
            "containers fail with `permission denied`"
            if node.cgroups.version == 1
            else "a pod silently gets fewer CPUs than it was granted, or other pods' CPUs"
        )
        message = f"The kubelet hands out CPUs {outside}, which its root cgroup does not have, so {effect}."
        evidence = [*evidence, f"the kubelet's pool and grants cover {offered}"]
        yield Finding(Cause.ROOT_CPUSET_IGNORED, Severity.ERROR, message, evidence, _remedy(node, root_cpus))
    elif kubepods and (outside := offered - kubepods):
        yield Finding(
            Cause.ROOT_CPUSET_IGNORED,
            Severity.ERROR,
            f"The kubelet hands out CPUs {outside}, which {node.names.kubepods} does not have.",
            [f"{node.names.kubepods} has CPUs {kubepods}", f"the kubelet's pool and grants cover {offered}"],
            f"{GUARD}. Or write {root_cpus} to cpuset.cpus of that cgroup and then of the QoS and pod "
            "cgroups in it, or reboot: on cgroup v1 a CPU that was offline does not return to them.",
        )


def _kubepods_write_too_wide(node: Snapshot, root_cpus: CpuSet, evidence: list[str]) -> Finding:
    """Under the none policy, current kubelets write every CPU to `kubepods` at each start."""
    write = f"The kubelet writes CPUs {node.topology.online} to {node.names.kubepods} at each start"
    if node.cgroups.version == 2:
        severity, effect = Severity.WARNING, f"and the kernel silently narrows that to {root_cpus}"
    else:
        severity, effect = (
            Severity.ERROR,
            "which cgroup v1 refuses: it exits unless that cgroup exists already",
        )
    return Finding(
        Cause.ROOT_CPUSET_IGNORED, severity, f"{write}, {effect}.", evidence, _remedy(node, root_cpus)
    )


def _remedy(node: Snapshot, root_cpus: CpuSet) -> str:
    advice = f"{GUARD}: it keeps every container on the root cgroup's CPUs."
    if not node.kubelet_pins:
        advice = (
            "Run `cpuwarden agent --prepare` before each start of the kubelet, and then `cpuwarden agent`."
        )
    lines = _reserving(node, node.topology.online - root_cpus, strictly=True)
    if not lines:
        return f"{advice} No settings make a stock kubelet safe here, so otherwise widen the root cgroup."
    stock = "Or give a stock kubelet (1.33 or later) these settings, which hold while one CPU stays shared:"
    return "\n".join([f"{advice} {stock}", *lines])


def _reserving(node: Snapshot, cpus: CpuSet, *, strictly: bool) -> list[str] | None:
    """Settings that reserve these CPUs too, or None if that would be another fault.

    `strictly` keeps shared containers off them as well.
    """
    fields = node.kubelet_config.fields
    reserved = cpus | node.kubelet.reserved_cpus | node.stock_pools.reserved
    changes: dict[str, object] = {"reservedSystemCPUs": str(reserved)}
    lines = [f'reservedSystemCPUs: "{reserved}"']
    if strictly:
        options = {**dict(fields.get(_OPTIONS) or {}), PolicyOption.STRICT_RESERVATION.value: "true"}
        changes |= {"cpuManagerPolicy": CpuPolicy.STATIC.value, _OPTIONS: options}
        lines = ["cpuManagerPolicy: static", *lines, f"{_OPTIONS}:"]
        lines += [f'  {option}: "{str(value).lower()}"' for option, value in options.items()]
    try:
        changed = settings_from_fields({**fields, **changes}, "then")
        pools = derive_pools(node.topology, changed.settings, like_kubelet=True)
    except InputError:
        return None
    # On cores of unequal size the kubelet grants reserved CPUs too.
    if not pools.allocatable.millicpu or (strictly and _unevenness("cores", node.topology.cores)):
        return None
    lines += [f"# {each.place}: {each.problem}; {each.remedy}" for each in changed.objections]
    return [*lines, f"# then: {RESTART}"]


def uneven_cores(node: Snapshot) -> Iterator[Finding]:
    evidence = _unevenness("cores", node.topology.cores)
    has_manager = node.facts.kubelet or node.facts.warden
    if not evidence or (has_manager and not node.stock):
        return
    if node.checkpoint and (twice := _held_twice(node.checkpoint)):
        evidence.append(f"the state file already gives CPUs {twice} to two pods")
    offline = node.topology.offline
    even_out = f"bring CPUs {offline} online" if offline else "switch SMT off for all cores"
    yield Finding(
        Cause.UNEVEN_CORES,
        Severity.ERROR if node.kubelet_pins else Severity.INFO,
        "The cores differ in their number of threads. On such a machine the kubelet's static "
        "policy gives one CPU to two pods, or a reserved CPU to a pod.",
        evidence,
        f"{GUARD}: it corrects such grants. Or {even_out}.",
    )


def uneven_sockets(node: Snapshot) -> Iterator[Finding]:
    evidence = _unevenness("sockets", node.topology.sockets)
    if evidence and node.stock:
        yield Finding(
            Cause.UNEVEN_SOCKETS,
            Severity.WARNING,
            "The sockets differ in size, so the kubelet can give a large pod a socket that is partly in use.",
            evidence,
            f"{GUARD}: it corrects such grants. Or keep exclusive requests smaller than the larger sockets.",
        )


def _unevenness(kind: str, parts: Sequence[CpuSet]) -> list[str]:
    """The kubelet takes a core or socket with the average number of free CPUs to be wholly free."""
    by_size: dict[int, CpuSet] = defaultdict(CpuSet)
    for part in parts:
        by_size[len(part)] |= part
    lines = [f"{kind} with {size} online thread(s): CPUs {cpus}" for size, cpus in by_size.items()]
    return lines if len(lines) > 1 else []


def _held_twice(checkpoint: Checkpoint) -> CpuSet:
    held = twice = NO_CPUS
    for containers in checkpoint.grants.values():
        # Within a pod, containers take over the CPUs of its init containers.
        of_pod = CpuSet.union(containers.values())
        twice |= held & of_pod
        held |= of_pod
    return twice
