"""What the machine and the settings leave to pods."""

from collections.abc import Iterator

from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CpuPolicy, PolicyOption
from cpuwarden.doctor.configs import quoted
from cpuwarden.doctor.facts import Source
from cpuwarden.doctor.findings import Cause, Finding, Severity
from cpuwarden.doctor.remedies import SWITCH
from cpuwarden.doctor.snapshot import Snapshot

_RESERVATIONS = ("reservedSystemCPUs", "kubeReserved", "systemReserved")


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
        f"{remedy} To rule it out, switch strict-cpu-reservation off, or {SWITCH}, which keeps "
        "minSharedCPUs.",
    )


def isolcpus_in_pool(node: Snapshot) -> Iterator[Finding]:
    isolated = node.topology.isolated
    if not isolated or (node.warden and not node.kubelet_pins):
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
            f"Remove isolcpus from the kernel's command line, or {SWITCH}, which grants these CPUs only to "
            "pods that ask for them. Or keep pods off them with the static policy and:\n"
            f'reservedSystemCPUs: "{pools.reserved | node.topology.isolated}"\n'
            'cpuManagerPolicyOptions: {strict-cpu-reservation: "true"}',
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
    yield Finding(
        Cause.ALLOCATABLE_MISMATCH,
        Severity.WARNING,
        f"The node offers the scheduler {stock.allocatable.millicpu}m of CPU, but pods can use "
        f"{true.allocatable.millicpu}m, so it will be overfilled.",
        [f"CPUs {unusable} are outside the root cgroup's cpuset or allowedCPUs, and are not all reserved"],
        "Reserve them in the kubelet:\n"
        f'reservedSystemCPUs: "{unusable | (true.reserved or node.kubelet.reserved_cpus)}"',
    )


def _sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."
