"""A kubelet and its runtime in one object, serving NRI and CRI on sockets in a folder of the caller's.

It does to a kernel's cgroups what runc does. It shares the product's message definitions, so only the
lab can show that their field numbers are right.
"""

import asyncio
import itertools
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace

from grpclib.server import Server

from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.linux.cgroups.limits import quota_for, shares_for, write_quota
from cpuwarden.runtimes.cri.proto import nri_pb2
from tests.support.fake_grpc import CriService, PodResourcesService
from tests.support.fake_nri import PluginConnection, PluginError

PERIOD_US = 100_000
NRI_STATES = {
    "created": nri_pb2.CONTAINER_CREATED,
    "running": nri_pb2.CONTAINER_RUNNING,
    "exited": nri_pb2.CONTAINER_STOPPED,
}
EVENTS = {
    "RunPodSandbox": 1,
    "StopPodSandbox": 2,
    "RemovePodSandbox": 3,
    "CreateContainer": 4,
    "PostCreateContainer": 5,
    "StartContainer": 6,
    "PostStartContainer": 7,
    "UpdateContainer": 8,
    "PostUpdateContainer": 9,
    "StopContainer": 10,
    "RemoveContainer": 11,
}
ANSWERED = ("CreateContainer", "UpdateContainer", "StopContainer")


@dataclass
class FakePod:
    serial: int
    name: str
    uid: str
    qos: Qos
    shares: int
    cgroup: str = ""
    cgroup_parent: str = ""
    namespace: str = "default"
    annotations: dict = field(default_factory=dict)
    device_nodes: tuple = ()
    memory_nodes: tuple = ()
    runtime_handler: str = ""
    ready: bool = True
    has_pause: bool = True

    @property
    def id(self):
        return f"{self.serial:064x}"

    def message(self):
        linux = {
            "cgroup_parent": self.cgroup_parent,
            "pod_resources": {"cpu": {"shares": {"value": self.shares}}},
        }
        return nri_pb2.PodSandbox(
            id=self.id,
            name=self.name,
            uid=self.uid,
            namespace=self.namespace,
            annotations=self.annotations,
            runtime_handler=self.runtime_handler,
            linux=linux,
            pid=self.serial if self.ready and self.has_pause else 0,
        )


@dataclass
class FakeContainer:
    serial: int
    pod: FakePod
    name: str
    shares: int
    quota: int
    memory: int
    cgroup: str = ""
    cgroups_path: str = ""
    home: str = ""
    """Where its process runs: the cgroup itself, or crun's child of it."""
    cpus: str = ""
    """As in the stored spec, which direct writes to the cgroup do not change."""
    env: dict = field(default_factory=dict)
    mounts: list = field(default_factory=list)
    state: str = "created"
    exit_code: int = 0
    period: int = PERIOD_US

    @property
    def id(self):
        return f"{self.serial:064x}"

    @property
    def pid(self):
        return self.serial if self.state == "running" else 0

    def message(self):
        resources = _resources(self.shares, self.quota, self.memory, self.cpus, self.period)
        return nri_pb2.Container(
            id=self.id,
            pod_sandbox_id=self.pod.id,
            name=self.name,
            state=NRI_STATES[self.state],
            linux={"cgroups_path": self.cgroups_path, "resources": resources},
            pid=self.pid,
        )

    def adjust(self, cpu):
        self.cpus = cpu.cpus or self.cpus
        self.quota = cpu.quota.value or self.quota
        self.period = cpu.period.value if cpu.HasField("period") else self.period


def _resources(shares, quota, memory, cpus="", period=PERIOD_US):
    cpu = {
        "shares": {"value": shares},
        "quota": {"value": quota},
        "period": {"value": period},
        "cpus": cpus,
    }
    return nri_pb2.LinuxResources(cpu=cpu, memory={"limit": {"value": memory}})


class FakeRuntime:
    """By default containerd 1.7. `per_event` is NRI 0.12's style, and `chunk` splits `Synchronize`.

    `crio` is CRI-O with crun: no pause process, and a cgroup for each container's conmon.
    """

    def __init__(self, root, kernel, names, *, per_event=False, chunk=None, crio=False, ballast_bytes=0):
        self.kernel, self.names = kernel, names
        self.per_event, self.chunk, self.crio = per_event, chunk, crio
        # Field 1000, with a two-byte length.
        length = bytes([ballast_bytes & 0x7F | 0x80, ballast_bytes >> 7])
        self.ballast = b"\xc2\x3e" + length + b"x" * ballast_bytes
        self.nri_socket = root / "var/run/nri/nri.sock"
        self.cri_socket = root / "run/containerd/containerd.sock"
        self.pod_resources_socket = root / "var/lib/kubelet/pod-resources/kubelet.sock"
        self.pods, self.containers = {}, {}
        self.cri, self.pod_resources = CriService(self), PodResourcesService(self)
        self.plugin = None
        """Set from the end of its synchronisation."""
        self.connections = []
        self.during_synchronize = None
        self.after_event = None
        self.before_first_instruction = lambda container: None
        self.silent = False
        """While true, events are lost."""
        self._events = 0
        # They serve as pids too, so they start above any that Linux gives out.
        self._serials = itertools.count(2**22 + 1)
        self._servers = {}
        for qos in Qos:
            kernel.create(names.qos(qos))

    async def serve(self, *services):
        for service in services or ("nri", "cri", "pod_resources"):
            socket = getattr(self, f"{service}_socket")
            socket.parent.mkdir(parents=True, exist_ok=True)
            if service == "nri":
                self._servers[service] = await asyncio.start_unix_server(self._accept, socket)
            else:
                if service == "cri":
                    self.cri.refuses.clear()
                self._servers[service] = server = Server([getattr(self, service)])
                await server.start(path=str(socket))

    def shut(self, *services):
        for service in services or list(self._servers):
            self._servers.pop(service).close()
            if service == "nri":
                self.drop_plugin()
            elif service == "cri":
                # grpclib goes on serving the connections that it has.
                self.cri.refuses.add("ListContainers")

    def drop_plugin(self):
        self.plugin = None
        for connection in self.connections:
            connection.writer.close()

    async def run_pod(self, name, qos=Qos.GUARANTEED, cpu=0.0, *, uid=None, **fields):
        pod = FakePod(
            next(self._serials), name, uid or f"uid-{name}", qos, shares_for(round(cpu * 1000)), **fields
        )
        pod.cgroup = pod.cgroup or self.names.pod(qos, pod.uid)
        pod.has_pause = not self.crio
        bare_slice = self.crio and pod.cgroup.endswith(".slice")
        pod.cgroup_parent = posixpath.basename(pod.cgroup) if bare_slice else pod.cgroup
        self.kernel.create(self._leaf(pod, pod.id)[0])
        if qos is Qos.GUARANTEED:
            write_quota(self.kernel.cgroups, pod.cgroup, quota_for(round(cpu * 1000), PERIOD_US), PERIOD_US)
        self.pods[pod.id] = pod
        await self.send("RunPodSandbox", pod)
        return pod

    async def create(self, pod, name="app", cpu=0.0, limit=None, *, cpus="", quota=None):
        guaranteed = pod.qos is Qos.GUARANTEED
        quota = quota or quota_for(round((cpu if guaranteed else limit or 0) * 1000), PERIOD_US) or 0
        memory = 2**26 if guaranteed else 0
        container = FakeContainer(
            next(self._serials), pod, name, shares_for(round(cpu * 1000)), quota, memory, cpus=cpus
        )
        container.cgroup, container.cgroups_path = self._leaf(pod, container.id)
        has_subgroup = self.crio and container.cgroup.endswith(".scope")
        container.home = f"{container.cgroup}/container" if has_subgroup else container.cgroup
        try:
            reply = nri_pb2.CreateContainerResponse.FromString(
                await self.send("CreateContainer", pod, container)
            )
        except PluginError:
            await self.send("StopContainer", pod, container)
            await self.send("RemoveContainer", pod, container)
            raise
        container.adjust(reply.adjust.linux.resources.cpu)
        container.env = {pair.key: pair.value for pair in reply.adjust.env}
        container.mounts = list(reply.adjust.mounts)
        self.containers[container.id] = container
        await self.send("PostCreateContainer", pod, container)
        return container

    async def start(self, container):
        if self.crio:
            self.kernel.create(self.conmon_cgroup(container))
        self.kernel.create(container.home)
        try:
            self._apply_spec(container)
        except OSError:
            self.kernel.destroy(container.cgroup)
            await self.exit(container, 128)
            raise
        self.kernel.start_task(container.home, container.serial)
        try:
            await self.send("StartContainer", container.pod, container)
        except PluginError:
            # CRI-O only logs it.
            if not self.crio:
                raise
        self.before_first_instruction(container)
        container.state = "running"
        await self.send("PostStartContainer", container.pod, container)
        return container

    async def run(self, pod, name="app", cpu=0.0, limit=None):
        return await self.start(await self.create(pod, name, cpu, limit))

    async def launch(self, name, qos=Qos.GUARANTEED, cpu=0.0, **fields):
        """A pod with one container, `app`."""
        return await self.run(await self.run_pod(name, qos, cpu, **fields), cpu=cpu)

    async def resize(self, container, cpu):
        """Of a Guaranteed container. Like containerd, it applies the whole stored spec again."""
        millicpu = round(cpu * 1000)
        shares, quota = shares_for(millicpu), quota_for(millicpu, PERIOD_US)
        wanted = _resources(shares, quota, container.memory)
        payload = await self.send("UpdateContainer", container.pod, container, linux_resources=wanted)
        stored_period = container.period
        container.shares, container.quota, container.period = shares, quota, PERIOD_US
        for update in nri_pb2.UpdateContainerResponse.FromString(payload).update:
            assert update.container_id == container.id
            container.adjust(update.linux.resources.cpu)
        # In an update, containerd takes a zero to mean no change.
        container.period = container.period or stored_period
        self._apply_spec(container)
        await self.send("PostUpdateContainer", container.pod, container)

    async def update_cpus(self, container, cpus):
        """As a static kubelet asks. The reply takes the request's place, and a failure changes no spec."""
        wanted = nri_pb2.LinuxResources(cpu={"shares": {}, "quota": {}, "period": {}, "cpus": cpus})
        payload = await self.send("UpdateContainer", container.pod, container, linux_resources=wanted)
        updated = replace(container, cpus=cpus)
        for update in nri_pb2.UpdateContainerResponse.FromString(payload).update:
            assert update.container_id == container.id
            updated.adjust(update.linux.resources.cpu)
        self._apply_spec(updated)
        container.cpus, container.quota = updated.cpus, updated.quota
        await self.send("PostUpdateContainer", container.pod, container)

    async def exit(self, container, code=0):
        if container.state == "running":
            self.kernel.destroy(container.cgroup)
            if self.crio:
                self.kernel.destroy(self.conmon_cgroup(container))
        container.state, container.exit_code = "exited", code
        await self.send("StopContainer", container.pod, container)

    async def remove(self, container):
        del self.containers[container.id]
        await self.send("RemoveContainer", container.pod, container)

    async def stop_pod(self, pod):
        for container in self._containers_of(pod):
            if container.state != "exited":
                await self.exit(container)
        pod.ready = False
        self.kernel.destroy(self._leaf(pod, pod.id)[0])
        await self.send("StopPodSandbox", pod)
        if not any(other.ready and other.uid == pod.uid for other in self.pods.values()):
            self.kernel.destroy(pod.cgroup)

    async def remove_pod(self, pod):
        for container in self._containers_of(pod):
            await self.remove(container)
        del self.pods[pod.id]
        await self.send("RemovePodSandbox", pod)

    async def send(self, method, pod, container=None, **more):
        if self.plugin is None or self.silent or not self._events >> EVENTS[method] - 1 & 1:
            return b""
        parts = {"pod": pod.message(), "container": container and container.message()}
        if self.per_event or method in ANSWERED:
            reply = await self.plugin.call(method, nri_pb2.EventRequest(**parts, **more))
        else:
            reply = await self.plugin.call(
                "StateChange", nri_pb2.StateChangeEvent(event=EVENTS[method], **parts)
            )
        # What a container's start depends on gets no time beyond the reply.
        if self.after_event and method not in ("RunPodSandbox", "CreateContainer", "StartContainer"):
            await self.after_event()
        return reply

    def pause_cgroup(self, pod):
        return self._leaf(pod, pod.id)[0]

    def conmon_cgroup(self, container):
        return self._leaf(container.pod, f"conmon-{container.id}")[0]

    def _containers_of(self, pod):
        return [container for container in self.containers.values() if container.pod is pod]

    def _leaf(self, pod, leaf_id):
        """The cgroup's path, and the runtime's name for it."""
        if self.names.driver is CgroupDriver.CGROUPFS:
            return f"{pod.cgroup}/{leaf_id}", f"{pod.cgroup}/{leaf_id}"
        prefix = "crio" if self.crio else "cri-containerd"
        return (
            f"{pod.cgroup}/{prefix}-{leaf_id}.scope",
            f"{posixpath.basename(pod.cgroup)}:{prefix}:{leaf_id}",
        )

    def _apply_spec(self, container):
        quota = container.quota if container.quota > 0 else None
        for cgroup in dict.fromkeys([container.home, container.cgroup]):
            if container.cpus:
                self.kernel.set_cpus(cgroup, container.cpus)
            write_quota(self.kernel.cgroups, cgroup, quota, PERIOD_US)

    async def _accept(self, reader, writer):
        connection = PluginConnection(reader, writer)
        self.connections.append(connection)
        greeting = asyncio.create_task(self._greet(connection))
        with suppress(ConnectionError, asyncio.CancelledError):
            await connection.read_until_closed()
        greeting.cancel()
        if self.plugin is connection:
            self.plugin = None
        with suppress(TimeoutError, asyncio.CancelledError):
            await greeting

    async def _greet(self, connection):
        await connection.registered.wait()
        await self.attach(connection)

    async def attach(self, connection):
        """Configure and synchronise a plugin: anything that has a `call`."""
        configure = nri_pb2.ConfigureRequest(runtime_name="fake", runtime_version="1")
        self._events = nri_pb2.ConfigureResponse.FromString(
            await connection.call("Configure", configure)
        ).events
        requests = self._synchronize_requests()
        if self.during_synchronize:
            await self.during_synchronize()
        for request in requests:
            reply = nri_pb2.SynchronizeResponse.FromString(await connection.call("Synchronize", request))
            assert reply.more == request.more
        self.plugin = connection

    def _synchronize_requests(self):
        """Finished pods are listed like live ones, exited containers are not, and there is no order."""
        pods = [pod.message() for pod in reversed(self.pods.values())]
        live = [container for container in reversed(self.containers.values()) if container.state != "exited"]
        containers = [container.message() for container in live]
        for message in (*pods, *containers):
            message.MergeFromString(self.ballast * 4)
        count = max(len(pods), len(containers), 1)
        size = self.chunk or count
        return [
            nri_pb2.SynchronizeRequest(
                pods=pods[start : start + size],
                containers=containers[start : start + size],
                more=start + size < count,
            )
            for start in range(0, count, size)
        ]
