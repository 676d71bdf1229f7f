"""NRI's messages as our records, and our decisions as its replies."""

import os
from contextlib import suppress
from pathlib import Path

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.pods import is_static
from cpuwarden.linux.filetree import under_root
from cpuwarden.runtimes.contract import Phase, Placement
from cpuwarden.runtimes.cri.pods import (
    NO_QUOTA,
    CgroupValues,
    ContainerRecord,
    SandboxRecord,
    cgroup_path,
    kept_annotations,
    spec_cpus,
)
from cpuwarden.runtimes.cri.proto import nri_pb2

# At the top, because a mount point cannot be made beneath a pod's own read-only volume, such as /run.
_CPUS_DIR = "/.cpuwarden"

_PHASES = {
    nri_pb2.CONTAINER_PAUSED: Phase.RUNNING,
    nri_pb2.CONTAINER_RUNNING: Phase.RUNNING,
    nri_pb2.CONTAINER_STOPPED: Phase.EXITED,
}


def sandbox_record(pod: nri_pb2.PodSandbox) -> SandboxRecord:
    return SandboxRecord(
        pod.id,
        pod.uid,
        pod.namespace,
        pod.name,
        kept_annotations(pod.annotations),
        cgroup_path(pod.linux.cgroup_parent),
        pod.linux.pod_resources.cpu.shares.value,
        pod.runtime_handler,
    )


def container_record(container: nri_pb2.Container) -> ContainerRecord:
    return ContainerRecord(
        container.id,
        container.pod_sandbox_id,
        container.name,
        cgroup_path(container.linux.cgroups_path),
        cgroup_values(container.linux.resources),
        _PHASES.get(container.state, Phase.CREATED),
        container.pid or None,
        stored_cpus=cpuset(container.linux.resources),
    )


def cpuset(resources: nri_pb2.LinuxResources) -> CpuSet:
    return spec_cpus(resources.cpu.cpus)


def may_need_cpus(request: nri_pb2.EventRequest) -> bool:
    """From the request alone, for when all else has failed. Critical pods are never held up."""
    sandbox, shares = sandbox_record(request.pod), request.container.linux.resources.cpu.shares.value
    critical = sandbox.namespace == "kube-system" or is_static(sandbox.annotations)
    return sandbox.may_be_pinned and shares % 1024 == 0 < shares and not critical


def cgroup_values(resources: nri_pb2.LinuxResources) -> CgroupValues:
    cpu = resources.cpu
    return CgroupValues(cpu.shares.value, cpu.quota.value, cpu.period.value, resources.memory.limit.value)


def creation_reply(placement: Placement, cpus_file: Path | None) -> nri_pb2.CreateContainerResponse:
    reply = nri_pb2.CreateContainerResponse()
    _set_cpu(reply.adjust.linux.resources, placement)
    env = dict(placement.env)
    if cpus_file:
        env["CPUWARDEN_CPUS_FILE"] = f"{_CPUS_DIR}/{cpus_file.name}"
        options = ["bind", "ro", "nosuid", "nodev", "noexec"]
        source = str(cpus_file.parent)
        reply.adjust.mounts.add(destination=_CPUS_DIR, type="bind", source=source, options=options)
    for key, value in env.items():
        reply.adjust.env.add(key=key, value=value)
    return reply


def update_reply(instance_id: str, placement: Placement) -> nri_pb2.UpdateContainerResponse:
    """The runtime lays these values over the kubelet's request."""
    reply = nri_pb2.UpdateContainerResponse()
    if placement.cpus or placement.lift_quota:
        _set_cpu(reply.update.add(container_id=instance_id).linux.resources, placement)
    return reply


def _set_cpu(resources: nri_pb2.LinuxResources, placement: Placement) -> None:
    if placement.cpus:
        resources.cpu.cpus = str(placement.cpus)
    if placement.lift_quota:
        resources.cpu.quota.value = NO_QUOTA
        # Given a period too, crun before 1.22 divides this by it and has systemd set 1% of a CPU.
        resources.cpu.period.value = 0


class MountCheck:
    """A runtime looks for a mount's source on the host, and fails the container if it is not there."""

    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self.missing: Path | None = None
        """The last file that failed."""

    def passes(self, file: Path) -> bool:
        """Whether the host has this very file at the same path."""
        with suppress(OSError):
            if file.is_absolute() and os.path.samefile(file, under_root(self._host_root, str(file))):
                return True
        self.missing = file
        return False
