"""The cgroups that settings name for the host's daemons."""

from collections.abc import Iterator, Sequence

from cpuwarden.core.settings import CgroupDriver
from cpuwarden.doctor.configs import quoted
from cpuwarden.doctor.facts import UnknownError
from cpuwarden.doctor.findings import Cause, Finding, Severity
from cpuwarden.doctor.remedies import SYSTEM_CGROUP_MISSING, SYSTEM_CGROUP_UNDER_SYSTEMD
from cpuwarden.doctor.snapshot import Snapshot

_RESERVED_CGROUPS = {"kubeReservedCgroup": "kube-reserved", "systemReservedCgroup": "system-reserved"}
_NEEDED_FOR_RESERVATIONS = ("cpu", "memory")


def system_cgroup(node: Snapshot) -> Iterator[Finding]:
    path = node.config.fields.get("systemCgroups")
    if not path:
        return
    evidence = [quoted(node.config, "systemCgroups")]
    systemd = node.facts.systemd
    if systemd or (systemd is None and node.config.fields.get("cgroupDriver") == CgroupDriver.SYSTEMD):
        message = (
            "systemCgroups is set on a systemd host, where systemd alone should place the host's processes."
        )
        yield Finding(Cause.SYSTEM_CGROUP, Severity.WARNING, message, evidence, SYSTEM_CGROUP_UNDER_SYSTEMD)
    elif "cpuset" in (lacking := _lacking(node, str(path))):
        message = f"The system cgroup {path} is missing, so the host's daemons stay in the root cgroup."
        evidence.append(f"it does not exist under: {', '.join(lacking)}")
        yield Finding(Cause.SYSTEM_CGROUP, Severity.ERROR, message, evidence, SYSTEM_CGROUP_MISSING)


def reserved_cgroup(node: Snapshot) -> Iterator[Finding]:
    config = node.kubelet_config
    for setting, reservation in _RESERVED_CGROUPS.items():
        path = config.fields.get(setting)
        if not path or reservation not in str(config.fields.get("enforceNodeAllocatable")):
            continue
        if missing := [name for name in _lacking(node, str(path)) if name in _NEEDED_FOR_RESERVATIONS]:
            yield Finding(
                Cause.RESERVED_CGROUP,
                Severity.ERROR,
                f"The kubelet is to enforce {reservation} on {path}, which does not exist. It never makes "
                "it.",
                [quoted(config, setting), f"it does not exist under: {', '.join(missing)}"],
                f"Make the cgroup before the kubelet starts, or take {reservation} out of "
                "enforceNodeAllocatable.",
            )


def _lacking(node: Snapshot, path: str) -> Sequence[str]:
    if path not in node.cgroups.lacking:
        raise UnknownError(f"the capture does not say whether {path} exists")
    return node.cgroups.lacking[path]
