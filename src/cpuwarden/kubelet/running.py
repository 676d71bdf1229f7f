"""The Guaranteed containers that run while the kubelet is stopped, from their cgroups and OCI bundles."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cpuwarden.config import KubeletSettings
from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Qos
from cpuwarden.kubelet.discovery import kubelet_names
from cpuwarden.kubelet.sockets import find_cri_socket
from cpuwarden.linux.cgroups.cpuset import read_tree
from cpuwarden.linux.cgroups.fs import Cgroups
from cpuwarden.linux.filetree import under_root

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_SHARES_PER_CPU = 1024


@dataclass(frozen=True)
class RunningContainer:
    request: int
    """In whole CPUs; 0 for a fraction."""
    cpus: CpuSet
    """Empty unless they are its own."""
    pod_request: int


class _Cpu(msgspec.Struct):
    shares: int = 0


class _Resources(msgspec.Struct):
    cpu: _Cpu = msgspec.field(default_factory=_Cpu)


class _Linux(msgspec.Struct):
    resources: _Resources


class _Bundle(msgspec.Struct):
    """A container's OCI `config.json`."""

    annotations: dict[str, str]
    linux: _Linux


def running_containers(
    kubelet: KubeletSettings, cgroups: Cgroups, root: Path
) -> dict[str, dict[str, RunningContainer]]:
    """By pod UID and name. No runtime is asked, since it may be down too."""
    names = kubelet_names(kubelet)
    socket = find_cri_socket(kubelet.settings.runtime_endpoint, root)
    leaves = list(_container_cgroups(cgroups, names))
    pods_on = defaultdict(set)
    for pod_cgroup, _, cpus in leaves:
        pods_on[cpus].add(pod_cgroup)
    found: dict[str, dict[str, RunningContainer]] = {}
    bundles = [
        (pod, cpus, bundle) for pod, id_, cpus in leaves if (bundle := _read_bundle(id_, socket, root))
    ]
    pod_shares = {
        pod: int(shares)
        for pod, _, bundle in bundles
        if (shares := bundle.annotations.get("io.kubernetes.cri.sandbox-cpu-shares", "")).isdecimal()
    }
    for pod_cgroup, cpus, bundle in bundles:
        said = bundle.annotations
        uid = said.get("io.kubernetes.cri.sandbox-uid") or said.get("io.kubernetes.pod.uid")
        name = said.get("io.kubernetes.cri.container-name") or said.get("io.kubernetes.container.name")
        if uid and name and name != "POD" and pod_cgroup == names.pod(Qos.GUARANTEED, uid):
            whole, fraction = divmod(bundle.linux.resources.cpu.shares, _SHARES_PER_CPU)
            request = 0 if fraction else whole
            # The shared pool can happen to have the size of a request.
            own = len(cpus) <= request and len(pods_on[cpus]) == 1
            pod_request = pod_shares.get(pod_cgroup, 0) // _SHARES_PER_CPU
            found.setdefault(uid, {})[name] = RunningContainer(request, cpus if own else NO_CPUS, pod_request)
    return found


def _container_cgroups(cgroups: Cgroups, names: CgroupNames) -> Iterator[tuple[str, str, CpuSet]]:
    """The pod's cgroup, the id, and the CPUs that were written for it."""
    tree = read_tree(cgroups, names.kubepods, lambda path: not _CONTAINER_ID.search(path))
    pending = [tree] if tree else []
    while pending:
        cgroup = pending.pop()
        pending += cgroup.children
        if (match := _CONTAINER_ID.search(cgroup.path)) and "conmon" not in cgroup.path:
            yield posixpath.dirname(cgroup.path), match[0], cgroup.configured


def _read_bundle(container_id: str, cri_socket: Path, root: Path) -> _Bundle | None:
    containerd = f"io.containerd.runtime.v2.task/k8s.io/{container_id}/config.json"
    for path in (
        cri_socket.parent / containerd,
        under_root(root, f"/run/containerd/{containerd}"),
        under_root(root, f"/run/containers/storage/overlay-containers/{container_id}/userdata/config.json"),
    ):
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=_Bundle)
    return None
