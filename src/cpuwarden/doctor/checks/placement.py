"""Where containers, processes and interrupts really run, against what was granted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from cpuwarden.core.cgroups.names import CRUN_CHILD
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.notices import Mode
from cpuwarden.doctor.facts import VALID_PARTITIONS, Process, Quota, Source
from cpuwarden.doctor.findings import ASK_STATUS, CHILD_CGROUP, GUARD, MANAGED_IRQS, Cause, Finding, Severity
from cpuwarden.doctor.snapshot import RunningContainer, Snapshot

# crun updates this child itself.
_CRUNS_OWN_CHILD = f".scope{CRUN_CHILD}"
_RUNTIMES = ("containerd", "crio")


def child_cgroup_blocks_update(node: Snapshot) -> Iterator[Finding]:
    containers = node.placement.containers
    if not node.stock:
        return
    pool = node.checkpoint.shared if node.checkpoint else node.stock_pools.shareable
    blocked, at_risk = [], []
    for running in containers:
        wanted = running.granted or pool
        for child in running.container.children:
            if child.path.endswith(_CRUNS_OWN_CHILD):
                continue
            line = f"{running.label} has the child cgroup {child.path} on CPUs {child.cpus}"
            if not child.cpus <= wanted:
                blocked.append(f"{line}, so it stays on {running.runs_on} and cannot move to {wanted}")
            elif not running.granted and child.cpus & node.stock_pools.grantable:
                at_risk.append(line)
    if blocked or at_risk:
        effect = (
            "The kubelet's updates fail" if blocked else "When such a CPU is granted, the update will fail"
        )
        yield Finding(
            Cause.CHILD_CGROUP_BLOCKS_UPDATE,
            Severity.ERROR if blocked else Severity.WARNING,
            "A container has a child cgroup, and cgroup v1 does not let a parent drop a CPU that its child "
            f"has. {effect} with `device or resource busy`.",
            blocked or at_risk,
            CHILD_CGROUP,
        )


def partition_invalid(node: Snapshot) -> Iterator[Finding]:
    evidence = [
        f"{each.label}: {state}, in {path}"
        for each in node.placement.containers
        for path, state in each.container.partitions.items()
        if state not in VALID_PARTITIONS
    ]
    if evidence:
        remedy = (
            "Its CPUs must be online, in cpuset.cpus.exclusive of every cgroup above it, and in no other "
            "partition. Remove the cause that the kernel gives, and recreate the pod."
        )
        if node.mode in (Mode.GUARD, Mode.MANAGE):
            remedy = f"cpuwarden repairs its own; see `cpuwarden status`. For one of the runtime's: {remedy}"
        yield Finding(
            Cause.PARTITION_INVALID,
            Severity.WARNING,
            "A container's cpuset partition is invalid, so the kernel keeps nobody off its CPUs and "
            "balances load on them.",
            evidence,
            remedy,
        )


def grant_not_enforced(node: Snapshot) -> Iterator[Finding]:
    wrong = [
        f"{each.label} was granted {each.granted} and runs on {each.runs_on}"
        for each in node.placement.pinned
        if not (each.granted <= each.runs_on if each.mixed else each.granted == each.runs_on)
    ]
    if wrong:
        remedy = (
            f"{GUARD}: it repairs the cpuset, and replaces CPUs that cannot be had. Or bring the CPUs online "
            "and into every cgroup above the container, and recreate the pod."
        )
        message = "A container does not run on the CPUs that it was granted."
        yield Finding(
            Cause.GRANT_NOT_ENFORCED,
            Severity.ERROR,
            message,
            wrong,
            remedy if node.stock else ASK_STATUS,
        )


def pinned_throttled(node: Snapshot) -> Iterator[Finding]:
    quotas: dict[str, Quota] = {}
    for each in node.placement.pinned:
        limits = {each.label: each.container.quota, f"the pod of {each.label}": each.pod.quota}
        quotas |= {label: quota for label, quota in limits.items() if quota}
    if not quotas:
        return
    throttled = any(quota.throttled_periods for quota in quotas.values())
    evidence = [
        f"{label} may use {quota.quota_us} of every {quota.period_us} microseconds, "
        f"and was throttled in {quota.throttled_periods} periods"
        for label, quota in quotas.items()
    ]
    remedy = "Use kubelet 1.33 or later, which gives pinned containers no quota, and recreate the pod."
    # No limit of a whole CPU comes to less than one.
    if any(quota.quota_us * 100 == quota.period_us for quota in quotas.values()):
        remedy = (
            'Use crun 1.22 or later, and recreate the pod. Earlier ones turn "no quota" into 1% of a CPU.'
        )
    yield Finding(
        Cause.PINNED_THROTTLED,
        Severity.WARNING if throttled else Severity.INFO,
        f"A container with its own CPUs has a CFS quota, which {'has paused' if throttled else 'can pause'} "
        "it.",
        evidence,
        remedy if node.kubelet_pins else ASK_STATUS,
    )


def exclusive_cpu_shared(node: Snapshot) -> Iterator[Finding]:
    if node.placement.exclusive:
        yield from _containers_on_exclusive(node)
        yield from _interrupts_on_exclusive(node)
        yield from _host_on_exclusive(node)


def _containers_on_exclusive(node: Snapshot) -> Iterator[Finding]:
    pinned = node.placement.pinned
    workloads, pauses = [], []
    for each in node.placement.containers:
        owners = [
            other for other in pinned if other.granted & each.runs_on and not _shares_by_right(each, other)
        ]
        if owners and not each.container.is_pause:
            workloads += [
                f"{each.label} may run on {other.granted & each.runs_on} of {other.label}" for other in owners
            ]
        elif owners:
            overlap = CpuSet.union(other.granted for other in owners) & each.runs_on
            pauses.append(f"the pause process of {each.label.rpartition('/')[0]} may run on {overlap}")
    if workloads:
        remedy = (
            f"{GUARD}: it moves the others before a pinned container starts. The kubelet does so only every "
            "cpuManagerReconcilePeriod (10 s); if this stays, see the other findings."
        )
        message = "Other containers may run on exclusive CPUs."
        yield _shared(Severity.ERROR, message, workloads, remedy if node.stock else ASK_STATUS)
    if pauses:
        remedy = f"They sleep, so this rarely matters. {GUARD}: it moves them."
        message = "Pause processes may run on exclusive CPUs."
        yield _shared(Severity.INFO, message, pauses, remedy if node.stock else ASK_STATUS)


def _shares_by_right(running: RunningContainer, owner: RunningContainer) -> bool:
    """An init container has the CPUs that its successors take over."""
    return running is owner or (running.pod is owner.pod and bool(running.granted & owner.granted))


def _interrupts_on_exclusive(node: Snapshot) -> Iterator[Finding]:
    exclusive = node.placement.exclusive
    evidence = [
        f"IRQ {irq.number}{f' ({irq.name})' if irq.name else ''} may run on {irq.cpus & exclusive}"
        # Those without a driver never fire, so they come last.
        for irq in sorted(node.facts.interrupts, key=lambda irq: not irq.name)
        if irq.cpus & exclusive
    ]
    if not evidence:
        return
    if node.warden and node.warden.isolate_irqs:
        severity, remedy = Severity.INFO, MANAGED_IRQS
    else:
        severity = Severity.WARNING
        remedy = (
            "Set isolateIRQs: true in cpuwarden, or keep them on reserved CPUs with irqaffinity= at boot."
        )
    yield _shared(severity, "Interrupts may run on exclusive CPUs.", evidence, remedy)


def _host_on_exclusive(node: Snapshot) -> Iterator[Finding]:
    node.require(Source.PROCESSES)
    exclusive = node.placement.exclusive
    counts = Counter(
        (each.name, each.cgroup, each.affinity & exclusive)
        for each in node.placement.host_processes
        if each.affinity & exclusive
    )
    evidence = [
        f"{name}{f' ({count} processes)' if count > 1 else ''} in {cgroup} may run on {cpus}"
        for (name, cgroup, cpus), count in counts.items()
    ]
    if not evidence:
        return
    if node.warden and node.warden.isolate_host:
        remedy = "isolateHost is on, and `cpuwarden status` says what keeps it from moving them."
    else:
        remedy = (
            "Set isolateHost: true in cpuwarden, or give each slice beside the pods', and init.scope, the "
            "reserved CPUs with systemd's AllowedCPUs=."
        )
    yield _shared(Severity.WARNING, "Host processes may run on exclusive CPUs.", evidence, remedy)


def _shared(severity: Severity, message: str, evidence: Sequence[str], remedy: str) -> Finding:
    return Finding(Cause.EXCLUSIVE_CPU_SHARED, severity, message, evidence, remedy)


def inherited_affinity(node: Snapshot) -> Iterator[Finding]:
    by_pid = {process.pid: process for process in node.processes}
    evidence = [line for each in node.placement.containers if (line := _inheritance(node, each, by_pid))]
    if evidence:
        yield Finding(
            Cause.INHERITED_AFFINITY,
            Severity.WARNING,
            "Containers use only part of their cpuset, because they inherited a CPU affinity from the "
            "runtime. Since Linux 6.2 a process keeps its affinity when it joins a cpuset.",
            evidence,
            "Use runc 1.3.1 or crun 1.9.2 or later, which reset it. Or confine the runtime with systemd's "
            "AllowedCPUs= in place of CPUAffinity= or taskset. Then recreate the pods.",
        )


def _inheritance(node: Snapshot, running: RunningContainer, by_pid: Mapping[int, Process]) -> str | None:
    """A mask is inherited if what started the container has the same. Any other is the workload's choice."""
    members = {process.pid for process in running.processes}
    first = next((process for process in running.processes if process.parent not in members), None)
    if first is None or running.container.is_pause or first.cpuset <= first.affinity:
        return None
    runtimes = (process for process in node.placement.host_processes if process.name in _RUNTIMES)
    starter = by_pid.get(first.parent) or next(runtimes, None) or by_pid.get(1)
    if (
        starter is None
        or starter.cpuset <= starter.affinity
        or first.affinity != starter.affinity & first.cpuset
    ):
        return None
    return (
        f"{running.label} has the cpuset {first.cpuset}, and its threads only {first.affinity}, "
        f"from {starter.name} (affinity {starter.affinity})"
    )
