"""Each check is a function from a snapshot to findings, and is named after the id that it reports."""

from collections.abc import Callable, Iterable, Mapping

from cpuwarden.doctor.checks import (
    affinity,
    checkpoint,
    intruders,
    named_cgroups,
    placement,
    pools,
    root_cpuset,
    software,
    uneven,
)
from cpuwarden.doctor.facts import UnknownError
from cpuwarden.doctor.findings import Cause, Finding, Report, Skipped, gravest_first
from cpuwarden.doctor.snapshot import Snapshot

# Causes come before their effects, and findings of one severity keep this order.
CHECKS: Mapping[Cause, Callable[[Snapshot], Iterable[Finding]]] = {
    Cause.SETTINGS_REFUSED: software.settings_refused,
    Cause.UNKNOWN_SETTING: software.unknown_setting,
    Cause.DRIVER_MISMATCH: software.driver_mismatch,
    Cause.TWO_MANAGERS: software.two_managers,
    Cause.MANAGER_DOWN: software.manager_down,
    Cause.NRI_DISABLED: software.nri_disabled,
    Cause.ROOT_CPUSET_IGNORED: root_cpuset.root_cpuset_ignored,
    Cause.NO_ALLOCATABLE_CPU: pools.no_allocatable_cpu,
    Cause.UNEVEN_CORES: uneven.uneven_cores,
    Cause.UNEVEN_SOCKETS: uneven.uneven_sockets,
    Cause.EMPTY_SHARED_POOL: pools.empty_shared_pool,
    Cause.ISOLCPUS_IN_POOL: pools.isolcpus_in_pool,
    Cause.ALLOCATABLE_MISMATCH: pools.allocatable_mismatch,
    Cause.STALE_CHECKPOINT: checkpoint.stale_checkpoint,
    Cause.SYSTEM_CGROUP: named_cgroups.system_cgroup,
    Cause.RESERVED_CGROUP: named_cgroups.reserved_cgroup,
    Cause.CHILD_CGROUP_BLOCKS_UPDATE: placement.child_cgroup_blocks_update,
    Cause.GRANT_NOT_ENFORCED: placement.grant_not_enforced,
    Cause.EXCLUSIVE_CPU_SHARED: intruders.exclusive_cpu_shared,
    Cause.PINNED_THROTTLED: placement.pinned_throttled,
    Cause.INHERITED_AFFINITY: affinity.inherited_affinity,
}


def examine(node: Snapshot) -> Report:
    """A check that runs into something unknown keeps what it had found by then, and is listed as skipped."""
    findings: list[Finding] = []
    skipped = []
    for cause, check in CHECKS.items():
        try:
            findings.extend(check(node))
        except UnknownError as error:
            skipped.append(Skipped(cause, str(error)))
    return Report(gravest_first(findings), skipped)
