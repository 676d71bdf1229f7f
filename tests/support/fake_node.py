"""The real manager on a fake kernel, with the test as its kubelet, runtime and systemd."""

import errno
import itertools
import posixpath
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from cpuwarden.core.cgroups.names import CgroupNames, is_within, slice_path
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Qos, Role
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.linux.cgroups.limits import container_limits, pod_limits, read_quota
from cpuwarden.linux.systemd import SystemdError
from cpuwarden.node.enforce.enforcer import CgroupEnforcer
from cpuwarden.node.events import Announcer, Counters
from cpuwarden.node.inputs import Inputs
from cpuwarden.node.manager import NodeManager
from cpuwarden.node.queue import QueueingManager
from cpuwarden.node.store import StateStore
from cpuwarden.runtimes.contract import Instance, LivePod, Phase
from cpuwarden.runtimes.deadline import Deadline
from tests.support.builders import F8, cpus, settings, unplugged
from tests.support.fake_cgroups import FakeKernel
from tests.support.inline import InlineExecutor


def in_time():
    return Deadline(3600)


class Recorder:
    """Stands where the API server's link would."""

    def __init__(self):
        self.notices = []
        self.ready = False

    def record(self, notice):
        self.notices.append(notice)

    def publish(self, assignments, degraded, mode):
        self.assignments, self.degraded = assignments, degraded

    def mark_ready(self):
        self.ready = True


class FakeSystemd:
    """Keeps each unit's properties, and writes them to its cgroup when they are set and at a reload."""

    def __init__(self, node):
        self.node = node
        self.cpus, self.quotas = {}, {}
        self.units_set = []
        self.hangs = False

    def set_allowed_cpus(self, unit, cpus):
        self._answer(unit)
        self.cpus[slice_path(unit)] = cpus
        with suppress(OSError):
            self.node.kernel.set_cpus(slice_path(unit), cpus)

    def allowed_cpus(self, unit):
        if self.hangs:
            self._answer(unit)
        return self.cpus.get(slice_path(unit), NO_CPUS)

    def set_cpu_quota(self, unit, quota_us, period_us):
        self._answer(unit)
        self.quotas[slice_path(unit)] = quota_us

    def reload(self):
        kernel = self.node.kernel
        for path in filter(kernel.cpuset.exists, self.cpus if kernel.version == 2 else ()):
            with suppress(OSError):
                kernel.set_cpus(path, self.cpus[path])
        for path in filter(kernel.cpuset.exists, list(self.quotas)):
            self.node.set_quota(path, self.quotas[path])

    def _answer(self, unit):
        if self.hangs:
            raise SystemdError(errno.ETIMEDOUT, "systemd does not answer", unit)
        self.units_set.append(unit)


class FakeNode:
    """With `agent`, pods have pause processes and arrive admitted; otherwise they are offered."""

    def __init__(
        self,
        state_dir,
        version=2,
        topology=F8,
        *,
        root=None,
        agent=False,
        systemd=False,
        linux="6.12",
        **fields,
    ):
        self.state_dir, self.agent = state_dir, agent
        self.machine = self.topology = topology
        self.settings = settings(**fields)
        self.kernel = FakeKernel(version, topology.online, linux)
        self.kernel.isolcpus = topology.isolated
        self.systemd = FakeSystemd(self) if systemd else None
        self.names = CgroupNames.for_setting(
            CgroupDriver.SYSTEMD if systemd else CgroupDriver.CGROUPFS, "/pods"
        )
        self.kernel.create(self.names.root, root)
        for qos in Qos:
            self.kernel.create(self.names.qos(qos))
        self.sandboxes, self.offers, self.instances, self.placements = {}, {}, {}, {}
        self.pauses = {}
        self.pod_lives = {}
        """A number for each running pod, which differs once it has been stopped and started again."""
        self._tasks = itertools.count(100)
        self.restart()

    def restart(self, *, reverse=False, listener=None):
        """A new process, as after `kill -9`: it has only the kernel and the state folder."""
        self.listener, self.counters = listener or Recorder(), Counters()
        self.admitted, self.evicted = [], []
        self.store = store = StateStore(self.state_dir, writer=InlineExecutor(), syncer=InlineExecutor())
        saved = store.load()
        enforcer = CgroupEnforcer(
            self.state_dir,
            self.kernel.cgroups,
            self.names,
            self.systemd,
            saved.tree,
            [],
            owner=not self.agent,
            executor=InlineExecutor(),
            files_writer=InlineExecutor(),
        )
        inputs = Inputs(self.settings, lambda: self.topology, enforcer.cpusets.root_cpus)
        parts = inputs, enforcer, store, saved, Announcer(self.counters, self.listener, saved)
        self.manager = NodeManager(*parts) if self.agent else QueueingManager(*parts, self)
        self.woken = False
        self.manager.wake = lambda: setattr(self, "woken", True)
        self.synchronize(reverse=reverse)
        for sandbox in self.offers.values():
            self.manager.offer_pod(sandbox)

    def live(self, uid, newcomer=None):
        """What a runtime would report: the pod, and the latest instance of each of its containers."""
        return self._live_from(uid, [*self.instances.values(), *filter(None, [newcomer])])

    def _live_from(self, uid, instances):
        latest = {it.name: it for it in instances if it.pod_uid == uid}
        return replace(self.sandboxes[uid], instances=tuple(latest.values()))

    def synchronize(self, *, reverse=False):
        # Grouped in one go, or a benchmark of a crowded node would mostly time this.
        by_pod = defaultdict(list)
        for instance in self.instances.values():
            by_pod[instance.pod_uid].append(instance)
        pods = [self._live_from(uid, by_pod[uid]) for uid in self.sandboxes]
        self.manager.synchronize(pods[::-1] if reverse else pods, in_time())

    def reconcile(self, *, thorough=True):
        """The pass that comes once a period."""
        self.woken = False
        self.manager.reconcile(thorough=thorough, deadline=in_time())

    def resize_pod(self, pod):
        self.sandboxes[pod.uid] = replace(self.sandboxes[pod.uid], pod=pod)

    def start_pod(self, uid):
        self.admitted.append(uid)

    def evict_pod(self, uid, cause):
        self.evicted.append(uid)

    def add(self, pod, *, start=True):
        sandbox = LivePod(pod, self.names.pod(pod.qos, pod.uid))
        if self.agent:
            self._make_sandbox(sandbox)
            self.manager.update_pod(sandbox, in_time())
        else:
            self.offers[pod.uid] = sandbox
            self.manager.offer_pod(sandbox)
        self.settle(start=start)
        if self.agent and start:
            self.start_containers(pod.uid)

    def add_unseen(self, pod):
        """Start a pod while the manager is down, or without the event reaching it."""
        self._make_sandbox(LivePod(pod, self.names.pod(pod.qos, pod.uid)))
        for container in pod.containers:
            if container.role is not Role.INIT:
                instance = self._create(self._new_instance(pod.uid, container.name), None, lift_quota=False)
                self.instances[instance.id] = replace(instance, phase=Phase.RUNNING)

    def settle(self, *, start=True):
        """Do what the manager asks, passes included, until it asks for nothing more."""
        while self.woken or self.admitted or self.evicted:
            if self.woken:
                self.reconcile(thorough=False)
            elif self.evicted:
                victim = self.sandboxes[self.evicted.pop(0)]
                self._destroy(victim.pod.uid)
                self.offers[victim.pod.uid] = victim
                self.manager.offer_pod(victim)
            else:
                uid = self.admitted.pop(0)
                self._make_sandbox(self.offers.pop(uid))
                if start:
                    self.start_containers(uid)

    def start_containers(self, uid):
        for container in self.sandboxes[uid].pod.containers:
            refusal = self.start(uid, container.name)
            if container.role is Role.INIT:
                if refusal:
                    break
                self.exit(uid, container.name)
        while self.woken:
            self.reconcile(thorough=False)

    def start(self, uid, name, *, meanwhile=lambda: None, cpus=NO_CPUS):
        """Returns the refusal, if there is one. `meanwhile` happens between its creation and its start."""
        instance = replace(self._new_instance(uid, name), cpus=cpus)
        placement = self.manager.place(self.live(uid, instance), instance, in_time())
        if isinstance(placement, Refusal):
            return placement
        self.placements[uid, name] = placement
        meanwhile()
        instance = self._create(instance, placement.cpus or cpus or None, lift_quota=placement.lift_quota)
        if refusal := self.manager.confirm(self.live(uid), instance, in_time()):
            self.kernel.destroy(instance.cgroup)
            self.forget(instance.id)
            return refusal
        self.on_first_instruction(instance)
        self._report(replace(instance, phase=Phase.RUNNING))
        return None

    def on_first_instruction(self, instance):
        held = self.assignments.held(instance.pod_uid, instance.name)
        if (
            self.sandboxes[instance.pod_uid].pod.critical and self.manager.snapshot.degraded
        ) or instance.cpus:
            return
        assert self.kernel.allowed(instance.pid) == self.assignments.allowed(instance.pod_uid, instance.name)
        for task, owner in self.owners().items():
            if owner != (instance.pod_uid, instance.name):
                assert held.isdisjoint(self.kernel.allowed(task)), f"{owner} is still on {held}"

    def exit(self, uid, name, code=0):
        instance = self.running(uid, name)
        self.kernel.destroy(instance.cgroup)
        self._report(replace(instance, phase=Phase.EXITED, exit_code=code))
        return instance.id

    def forget(self, instance_id):
        self.manager.update_pod(self.live(self.instances.pop(instance_id).pod_uid))

    def remove(self, uid):
        if self.offers.pop(uid, None):
            self.manager.remove_pod(uid)
        else:
            self._destroy(uid)
        self.settle()

    def resize(self, pod):
        if self.agent:
            self.resize_pod(pod)
            self.manager.update_pod(self.live(pod.uid))
        else:
            self.manager.offer_pod(replace(self.sandboxes[pod.uid], pod=pod))
        self.settle()

    def reconfigure(self, **fields):
        wanted = settings(**fields)
        self.manager.inputs.reconfigure(wanted)
        self.settings = wanted
        self.reconcile()

    def set_offline(self, offline):
        self.topology = unplugged(self.machine, offline)
        self.kernel.set_online(self.topology.online)

    def set_root(self, root):
        """As an administrator would: on v1 everything beneath must be narrowed first."""
        wanted, tree = cpus(root), self.kernel.cpuset
        if self.kernel.version == 2:
            return self.kernel.set_cpus(self.names.root, wanted)
        beneath = sorted(path for path in tree.groups if is_within(path, self.names.root))
        for path in beneath:
            now, parent = tree.groups[path].cpus, tree.groups[posixpath.dirname(path)].cpus
            tree.groups[path].cpus = wanted if path == self.names.root else now & parent or (now and parent)
        return None

    def make_child(self, uid, name, child="child", cpus=None):
        """The container makes a cgroup of its own, by default a copy of its cpuset, and runs a task in it."""
        parent = self.running(uid, name).cgroup
        path = f"{parent}/{child}"
        self.kernel.create(path, cpus or self.kernel.effective(parent))
        self.kernel.start_task(path, next(self._tasks))
        return path

    def set_quota(self, path, quota_us):
        files = self.kernel.cgroups.hierarchies["cpu"].groups[path].files
        if self.kernel.version == 1:
            files["cpu.cfs_quota_us"] = str(quota_us or -1)
        else:
            files["cpu.max"] = f"{quota_us or 'max'} 100000"

    @property
    def assignments(self):
        return self.manager.assignments

    def running(self, uid, name="app"):
        found = (it for it in self.instances.values() if (it.pod_uid, it.name) == (uid, name))
        return next((instance for instance in found if instance.phase is not Phase.EXITED), None)

    def cpus(self, uid, name="app"):
        """Where the container may run, by the kernel's word."""
        return str(self.kernel.allowed(self.running(uid, name).pid))

    def quota(self, path):
        return read_quota(self.kernel.cgroups, path)[0]

    def owners(self):
        """Each task's pod UID and container name; a pause process has no name."""
        owners = {task: (uid, None) for uid, task in self.pauses.items()}
        # Hotplug never moves a task in the cpu hierarchy.
        homes = self.kernel.cgroups.hierarchies["cpu"].home
        leaves = {it.cgroup: (it.pod_uid, it.name) for it in self.instances.values()}
        for task, path in homes.items():
            if owner := leaves.get(path) or leaves.get(posixpath.dirname(path)):
                owners[task] = owner
        return owners

    def status(self):
        return self.manager.snapshot.status("fake", [], self.manager.enforcer.cpus.effective)

    @property
    def conditions(self):
        return [condition.id for condition in self.manager.snapshot.conditions]

    def row(self, uid, name="app"):
        return next(
            it for it in self.status().containers if (it.pod, it.container) == (f"default/{uid}", name)
        )

    def check(self):
        """Make a pass; then the guarantees hold in the kernel, and a second pass writes nothing."""
        self.reconcile()
        self.settle()
        self.reconcile()
        assignments, pools = self.assignments, self.assignments.pools
        usable = self.topology.online & self.kernel.unpartitioned(self.names.root)
        assert pools.usable == usable & (self.settings.allowed_cpus or usable)
        assert assignments.shared
        assert assignments.shared | assignments.exclusive <= pools.usable
        assert assignments.exclusive.isdisjoint(pools.reserved | assignments.shared)
        assert pools.shareable <= assignments.shared | assignments.exclusive, "a CPU is lost"
        assert assignments.pods.keys() <= self.sandboxes.keys()
        mains = {it.pid for it in self.instances.values()} | set(self.pauses.values())
        in_use = {}
        for task, owner in self.owners().items():
            allowed, granted = self.kernel.allowed(task), assignments.allowed(*owner)
            assert allowed == granted if task in mains else allowed <= granted, (owner, allowed, granted)
            in_use[owner] = assignments.held(*owner)
        assert sum(map(len, in_use.values())) == len(CpuSet.union(in_use.values())), in_use
        self.kernel.check_partitions(self._due_partitions())
        writes_before = len(self.kernel.writes)
        self.reconcile()
        assert self.kernel.writes[writes_before:] == []

    def _due_partitions(self):
        if self.kernel.version == 1 or not self.kernel.partitions or self.settings.kernel_partitions is False:
            return {}
        due, isolcpus = {}, self.topology.isolated
        if isolcpus and not self.settings.kernel_partitions:
            return {}
        for it in (it for it in self.instances.values() if it.phase is not Phase.EXITED):
            held = self.assignments.held(it.pod_uid, it.name)
            annotations = self.sandboxes[it.pod_uid].pod.annotations
            whole = held == self.assignments.allowed(it.pod_uid, it.name) and (
                held <= isolcpus or not held & isolcpus
            )
            siblings = (self.running(it.pod_uid, each.name) for each in self.live(it.pod_uid).instances)
            remembered = CpuSet.union(each.stored_cpus for each in siblings if each and each.id != it.id)
            whole = whole and (self.kernel.partitions == "7.2" or held.isdisjoint(remembered))
            if whole and "kubevirt.io/domain" not in annotations:
                due[it.cgroup] = held
        return due

    def _make_sandbox(self, sandbox):
        self.sandboxes[sandbox.pod.uid] = sandbox
        self.pod_lives[sandbox.pod.uid] = next(self._tasks)
        self.kernel.create(sandbox.cgroup)
        self._limit(sandbox.cgroup, pod_limits(sandbox.pod, self.settings).quota_us)
        if self.agent:
            self.pauses[sandbox.pod.uid] = task = next(self._tasks)
            self.kernel.create(f"{sandbox.cgroup}/pause")
            self.kernel.start_task(f"{sandbox.cgroup}/pause", task)

    def _new_instance(self, uid, name):
        task = next(self._tasks)
        leaf = f"{name}-{task}{'.scope' if self.systemd else ''}"
        return Instance(str(task), uid, name, f"{self.sandboxes[uid].cgroup}/{leaf}", Phase.CREATED)

    def _create(self, instance, cpus, *, lift_quota):
        instance = self.instances[instance.id] = replace(
            instance, pid=int(instance.id), stored_cpus=cpus or NO_CPUS
        )
        self.kernel.create(instance.cgroup, cpus)
        self.kernel.start_task(instance.cgroup, instance.pid)
        container = self.sandboxes[instance.pod_uid].pod.container(instance.name)
        self._limit(
            instance.cgroup, None if lift_quota else container_limits(container, self.settings).quota_us
        )
        if self.systemd and cpus:
            self.systemd.cpus[instance.cgroup] = cpus
        return instance

    def _limit(self, path, quota_us):
        self.set_quota(path, quota_us)
        if self.systemd:
            self.systemd.quotas[path] = quota_us

    def _report(self, instance):
        self.instances[instance.id] = instance
        self.manager.update_pod(self.live(instance.pod_uid))

    def _destroy(self, uid):
        self.drop(uid)
        self.manager.remove_pod(uid)

    def drop(self, uid):
        """End a pod without telling the manager."""
        cgroup = self.sandboxes.pop(uid).cgroup
        self.kernel.destroy(cgroup)
        self.pauses.pop(uid, None)
        del self.pod_lives[uid]
        self.instances = {key: it for key, it in self.instances.items() if it.pod_uid != uid}
        for properties in (self.systemd.cpus, self.systemd.quotas) if self.systemd else ():
            for path in [path for path in properties if is_within(path, cgroup)]:
                del properties[path]
