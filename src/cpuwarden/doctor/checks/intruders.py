"""Who else may run on exclusive CPUs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.doctor.facts import Source
from cpuwarden.doctor.findings import Cause, Finding, Severity
from cpuwarden.doctor.occupancy import Occupant
from cpuwarden.doctor.remedies import ASK_STATUS, SWITCH
from cpuwarden.doctor.snapshot import Snapshot


def exclusive_cpu_shared(node: Snapshot) -> Iterator[Finding]:
    if node.occupancy.exclusive:
        yield from _containers_on_exclusive(node)
        yield from _interrupts_on_exclusive(node)
        yield from _host_on_exclusive(node)


def _containers_on_exclusive(node: Snapshot) -> Iterator[Finding]:
    pinned = node.occupancy.pinned
    workloads, pauses = [], []
    for each in node.occupancy.occupants:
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
            "The kubelet moves containers off new grants only every cpuManagerReconcilePeriod (10 s). If "
            f"this stays, put the other findings right, or {SWITCH}."
        )
        message = "Other containers may run on exclusive CPUs."
        yield _shared(Severity.ERROR, message, workloads, remedy if node.kubelet_pins else ASK_STATUS)
    if pauses:
        remedy = f"They sleep, so this rarely matters. To move them, {SWITCH}."
        message = "Pause processes may run on exclusive CPUs."
        yield _shared(Severity.INFO, message, pauses, remedy if node.kubelet_pins else ASK_STATUS)


def _shares_by_right(occupant: Occupant, owner: Occupant) -> bool:
    """An init container has the CPUs that its successors take over."""
    return occupant is owner or (occupant.pod is owner.pod and bool(occupant.granted & owner.granted))


def _interrupts_on_exclusive(node: Snapshot) -> Iterator[Finding]:
    exclusive = node.occupancy.exclusive
    evidence = [
        f"IRQ {irq.number}{f' ({irq.name})' if irq.name else ''} may run on {irq.cpus & exclusive}"
        # Those without a driver never fire, so they come last.
        for irq in sorted(node.facts.interrupts, key=lambda irq: not irq.name)
        if irq.cpus & exclusive
    ]
    if not evidence:
        return
    if node.warden and node.warden.isolate_irqs:
        severity, remedy = (
            Severity.INFO,
            "The kernel moves some by itself only: boot with isolcpus=managed_irq,CPUS.",
        )
    else:
        severity = Severity.WARNING
        remedy = (
            "Set isolateIRQs: true in cpuwarden, or keep them on reserved CPUs with irqaffinity= at boot."
        )
    yield _shared(severity, "Interrupts may run on exclusive CPUs.", evidence, remedy)


def _host_on_exclusive(node: Snapshot) -> Iterator[Finding]:
    node.require(Source.PROCESSES)
    exclusive = node.occupancy.exclusive
    counts = Counter(
        (each.name, each.cgroup, each.affinity & exclusive)
        for each in node.occupancy.host_processes
        if each.affinity & exclusive
    )
    evidence = [
        f"{name}{f' ({count} processes)' if count > 1 else ''} in {cgroup} may run on {cpus}"
        for (name, cgroup, cpus), count in counts.items()
    ]
    if evidence:
        remedy = (
            "Set isolateHost: true in cpuwarden, or give system.slice, user.slice and init.scope the "
            "reserved CPUs with systemd's AllowedCPUs=."
        )
        yield _shared(Severity.WARNING, "Host processes may run on exclusive CPUs.", evidence, remedy)


def _shared(severity: Severity, message: str, evidence: Sequence[str], remedy: str) -> Finding:
    return Finding(Cause.EXCLUSIVE_CPU_SHARED, severity, message, evidence, remedy)
