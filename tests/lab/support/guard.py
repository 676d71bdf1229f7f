"""A stock kubelet with the static policy, and what it says of itself, read without the product's code."""

import asyncio
import re
from contextlib import closing

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from grpclib.client import Channel, UnaryUnaryMethod

from lab.layout import OUT
from tests.lab.support.agent import Agent
from tests.lab.support.containerd import Containerd
from tests.lab.support.device_plugin import Verbatim
from tests.lab.support.kernel import cgroup_folder
from tests.lab.support.kubelet import Kubelet
from tests.lab.support.node import Node

POD_RESOURCES = "/var/lib/kubelet/pod-resources/kubelet.sock"


def guarded_node(**kubelet_settings):
    """Not yet started."""
    return Node(Containerd(), Kubelet(cpuManagerPolicy="static", **kubelet_settings), Agent(mode="guard"))


def reported_cpus():
    """The exclusive CPUs in the pod resources API, by "pod/name". A shared container has an empty set."""
    reported = {}
    for pod in _fields(asyncio.run(_list_pod_resources()), 1):
        pod_name = _fields(pod, 1)[0].decode().removesuffix("-lab")
        for container in _fields(pod, 3):
            # The ids are packed, and one below 128 is one byte.
            reported[f"{pod_name}/{_fields(container, 1)[0].decode()}"] = set(b"".join(_fields(container, 3)))
    return reported


async def _list_pod_resources():
    with closing(Channel(path=POD_RESOURCES, codec=Verbatim())) as channel:
        return await UnaryUnaryMethod(channel, "/v1.PodResourcesLister/List", bytes, bytes)(b"", timeout=60)


def _fields(message, number):
    """The field numbers are those of the kubelet's podresources/v1."""
    parsed = Empty.FromString(message)
    return [field.data for field in UnknownFieldSet(parsed) if field.field_number == number]


def logged(daemon_name, pattern):
    """The matching lines from every start of a daemon."""
    logs = sorted(OUT.glob(f"{daemon_name}-[0-9]*.log"))
    lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
    return [line for line in lines if re.search(pattern, line)]


def cpuset_errors():
    return logged("kubelet", r"^E.*cpuset\.(cpus|mems)")


def agent_errors():
    return logged("agent", "Traceback|internal error")


def updated_containers(containerd):
    """The container's id for each of the kubelet's updates that has succeeded."""
    return re.findall(r'UpdateContainerResources for \\"(\w+)\\" returns successfully', containerd.log())


def last_update(containerd, container):
    """The CPUs in the kubelet's latest update of the container, once that has succeeded."""
    lines = [line for line in containerd.log().splitlines() if f'Resources for \\"{container.id}' in line]
    if lines and "returns successfully" in lines[-1]:
        return re.search(r"CpusetCpus:(.*?),CpusetMems", lines[-2])[1]
    return None


def condition_ids(agent):
    return {each["id"] for each in agent.status()["conditions"]}


def cgroups_beneath(path):
    top = cgroup_folder()
    return [f"/{file.parent.relative_to(top)}" for file in cgroup_folder(path).rglob("cgroup.procs")]
