"""Since Linux 6.2, a process keeps its CPU affinity when it joins a cpuset."""

from collections.abc import Iterator, Mapping

from cpuwarden.doctor.facts import Process
from cpuwarden.doctor.findings import Cause, Finding, Severity
from cpuwarden.doctor.occupancy import Occupant
from cpuwarden.doctor.snapshot import Snapshot

_RUNTIMES = ("containerd", "crio")


def inherited_affinity(node: Snapshot) -> Iterator[Finding]:
    by_pid = {process.pid: process for process in node.processes}
    evidence = [line for each in node.occupancy.occupants if (line := _inheritance(node, each, by_pid))]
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


def _inheritance(node: Snapshot, occupant: Occupant, by_pid: Mapping[int, Process]) -> str | None:
    """A mask is inherited if what started the container has the same. Any other is the workload's choice."""
    members = {process.pid for process in occupant.processes}
    first = next((process for process in occupant.processes if process.parent not in members), None)
    if first is None or occupant.container.is_pause or first.cpuset <= first.affinity:
        return None
    runtimes = (process for process in node.occupancy.host_processes if process.name in _RUNTIMES)
    starter = by_pid.get(first.parent) or next(runtimes, None) or by_pid.get(1)
    if (
        starter is None
        or starter.cpuset <= starter.affinity
        or first.affinity != starter.affinity & first.cpuset
    ):
        return None
    return (
        f"{occupant.label} has the cpuset {first.cpuset}, and its threads only {first.affinity}, "
        f"from {starter.name} (affinity {starter.affinity})"
    )
