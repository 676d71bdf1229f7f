"""What `doctor` says."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    """The ids that scripts match on. A node and a log give the same id for the same cause."""

    ROOT_CPUSET_IGNORED = "root-cpuset-ignored"
    CHILD_CGROUP_BLOCKS_UPDATE = "child-cgroup-blocks-update"
    SYSTEM_CGROUP = "system-cgroup"
    RESERVED_CGROUP = "reserved-cgroup"
    NO_ALLOCATABLE_CPU = "no-allocatable-cpu"
    STALE_CHECKPOINT = "stale-checkpoint"
    UNEVEN_CORES = "uneven-cores"
    UNEVEN_SOCKETS = "uneven-sockets"
    GRANT_NOT_ENFORCED = "grant-not-enforced"
    EXCLUSIVE_CPU_SHARED = "exclusive-cpu-shared"
    PINNED_THROTTLED = "pinned-throttled"
    EMPTY_SHARED_POOL = "empty-shared-pool"
    ISOLCPUS_IN_POOL = "isolcpus-in-pool"
    DRIVER_MISMATCH = "driver-mismatch"
    TWO_MANAGERS = "two-managers"
    MANAGER_DOWN = "manager-down"
    NRI_DISABLED = "nri-disabled"
    ALLOCATABLE_MISMATCH = "allocatable-mismatch"
    INHERITED_AFFINITY = "inherited-affinity"
    UNKNOWN_SETTING = "unknown-setting"
    SETTINGS_REFUSED = "settings-refused"
    POD_REFUSED = "pod-refused"


class Severity(StrEnum):
    """Gravest first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


@dataclass(frozen=True)
class Finding:
    id: Cause
    severity: Severity
    message: str
    evidence: Sequence[str]
    remedy: str
    """Lines after the first are settings or commands, to be used as they stand."""


@dataclass(frozen=True)
class Skipped:
    id: Cause
    reason: str


@dataclass(frozen=True)
class Report:
    findings: Sequence[Finding]
    skipped: Sequence[Skipped] = ()

    @property
    def has_error(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity.rank)
