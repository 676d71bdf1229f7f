"""What `doctor` says, and the remedies that several causes share."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from cpuwarden.config import LookAlike

ASK_STATUS = "cpuwarden repairs this in its next pass. If it stays, `cpuwarden status` gives the cause."
GUARD = "Install cpuwarden's agent in guard mode, which needs no change to the kubelet"
RESTART = "systemctl stop kubelet; cpuwarden agent --prepare; systemctl start kubelet"
MANAGE = "set cpuManagerPolicy: none in the kubelet and let cpuwarden's agent manage the node"
CHILD_CGROUP = (
    f"{GUARD}: it shrinks children first. Or stop the workload from making a cpuset cgroup of its own (old "
    'kube-proxy: --resource-container=""), or move the node to cgroup v2.'
)
SYSTEM_CGROUP_UNDER_SYSTEMD = "Under systemd, remove systemCgroups: system.slice holds the daemons already."
SYSTEM_CGROUP_MISSING = (
    "Without systemd, set cgroupRoot: / beside it and use a current kubelet, which makes the cgroup at start."
)
MANAGED_IRQS = "The kernel moves some by itself only: boot with isolcpus=managed_irq,CPUS."
SAME_DRIVER = (
    "Give the kubelet and the runtime the same driver, systemd on a systemd host: cgroupDriver in the "
    "kubelet, and SystemdCgroup in containerd or cgroup_manager in CRI-O. Drain the node and restart both."
)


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
    PARTITION_INVALID = "partition-invalid"
    EXCLUSIVE_CPU_SHARED = "exclusive-cpu-shared"
    CPU_TIME_TAKEN = "cpu-time-taken"
    PINNED_THROTTLED = "pinned-throttled"
    EMPTY_SHARED_POOL = "empty-shared-pool"
    ISOLCPUS_IN_POOL = "isolcpus-in-pool"
    DRIVER_MISMATCH = "driver-mismatch"
    TWO_MANAGERS = "two-managers"
    MANAGER_DOWN = "manager-down"
    CONTAINER_DEGRADED = "container-degraded"
    AGENT_CONDITION = "agent-condition"
    NRI_DISABLED = "nri-disabled"
    ALLOCATABLE_MISMATCH = "allocatable-mismatch"
    INHERITED_AFFINITY = "inherited-affinity"
    UNKNOWN_SETTING = "unknown-setting"
    SETTINGS_REFUSED = "settings-refused"
    POD_REFUSED = "pod-refused"
    RESIZE_REFUSED = "resize-refused"
    MISSING_CONTROLLER = "missing-controller"
    EMPTY_CPUSET = "empty-cpuset"
    GUEST_CPUSET = "guest-cpuset"
    LOG_CUT = "log-cut"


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


def misspelt_setting(lookalike: LookAlike, evidence: str) -> Finding:
    message = f"{lookalike.key} is not a kubelet setting, and has no effect."
    remedy = f"Correct or remove it; {lookalike.remedy}"
    return Finding(Cause.UNKNOWN_SETTING, Severity.WARNING, message, [evidence], remedy)


def repair_checkpoint(path: str) -> str:
    return (
        "Run `cpuwarden agent --prepare` while the kubelet is stopped: it repairs the file, and running "
        "containers keep the CPUs that still hold. The drop-in in deploy/systemd does so before each start. "
        f"Without it, undo the change, or drain the node and run `rm {shlex.quote(path)}`.\n{RESTART}"
    )
