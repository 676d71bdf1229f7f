"""Remedies that both a node's check and a log's line can lead to."""

import shlex

from cpuwarden.formats.settings import LookAlike

CHECKPOINT = "/var/lib/kubelet/cpu_manager_state"

SWITCH = "set cpuManagerPolicy: none in the kubelet and run `cpuwarden agent`"
CHILD_CGROUP = (
    'Stop the workload from making a cpuset cgroup of its own (old kube-proxy: --resource-container=""), '
    f"or move the node to cgroup v2. Or {SWITCH}, which shrinks children first."
)
SYSTEM_CGROUP_UNDER_SYSTEMD = "Under systemd, remove systemCgroups: system.slice holds the daemons already."
SYSTEM_CGROUP_MISSING = (
    "Without systemd, set cgroupRoot: / beside it and use a current kubelet, which makes the cgroup at start."
)
SAME_DRIVER = (
    "Give the kubelet and the runtime the same driver, systemd on a systemd host: cgroupDriver in the "
    "kubelet, and SystemdCgroup in containerd or cgroup_manager in CRI-O. Drain the node and restart both."
)


def fix_lookalike(lookalike: LookAlike) -> str:
    return f"Correct or remove it; {lookalike.remedy}"


def remove_checkpoint(path: str = CHECKPOINT) -> str:
    return f"systemctl stop kubelet && rm {shlex.quote(path)} && systemctl start kubelet"
