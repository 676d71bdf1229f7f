"""Random operations and faults against a fake node, with the guarantees checked at every write."""

import errno
import random
from contextlib import suppress
from dataclasses import replace
from unittest import mock

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Role
from cpuwarden.core.settings import CpuPolicy, NumaPolicy, PolicyOption
from cpuwarden.node import store as state
from cpuwarden.runtimes.contract import Phase
from tests.support.builders import (
    CRITICAL,
    F8,
    H28,
    N16,
    S8,
    best_effort,
    burstable,
    burstable_container,
    container,
    pod,
)
from tests.support.fake_cgroups import fail
from tests.support.fake_node import FakeNode

ANNOTATIONS = {
    "cpus": ["exclusive", "shared", "mixed"],
    "smt": ["whole-cores", "spread", "any"],
    "numa": [policy.value for policy in NumaPolicy],
    "core-kind": ["performance", "efficiency"],
    "isolated": ["prefer"],
    "when-full": ["wait", "shared"],
    "moves": ["never"],
}
OPTIONS = [PolicyOption.FULL_PCPUS_ONLY, PolicyOption.STRICT_RESERVATION, PolicyOption.DISTRIBUTE_ACROSS_NUMA]
MOST_PODS = 9


class Killed(BaseException):
    """`kill -9`: nothing in the product can catch it."""


class Campaign:
    def __init__(self, state_dir, seed):
        self.random = draw = random.Random(seed)
        # Partitions are drawn apart, so that a seed that once found a fault keeps its operations.
        self.aside = random.Random(seed + 0.5)
        self.node = FakeNode(
            state_dir,
            version=1 + seed % 2,
            topology=draw.choice([F8, S8, N16, H28]),
            agent=seed // 2 % 2 == 1,
            systemd=seed // 4 % 2 == 1,
            linux=self.aside.choice(["6.12", "6.12", "7.2", None]),
            allow_low_latency=True,
            allow_mixed=True,
            allow_burstable_exclusive=True,
        )
        self.node.kernel.before_write, self.node.kernel.after_write = self._before_write, self._after_write
        self.pods_made = 0
        self.writes_to_live = self.vanishing = None
        self.history = []
        # These change nothing that a placement rests on, so none may move.
        self.harmless = {
            self.add_pod: 8,
            self.remove_pod: 5,
            self.restart_container: 2,
            self.make_child: 2,
            self.restart: 2,
            self.kill_at_a_write: 3,
            self.drift: 1,
            self.reload_systemd: 1,
            self.hang_systemd: 1,
            self.fill_disk: 1,
            self.garble_events: 2,
            self.vanish_in_mid_pass: 1,
        }
        self.upheavals = {
            self.hotplug: 2,
            self.change_root: 2,
            self.change_settings: 2,
            self.resize: 2,
            self.damage_state: 1,
        }

    def run(self, operations):
        weights = self.harmless | self.upheavals
        for operation in self.random.choices(list(weights), list(weights.values()), k=operations):
            self.history.append(operation.__name__)
            assignments, pods = self.node.assignments, set(self.node.pod_lives.items())
            operation()
            if self.aside.random() < 0.05:
                self.break_partition()
            self.node.check()
            self._check_nothing_moved(assignments, pods, harmless=operation in self.harmless)

    def add_pod(self):
        if len(self.node.sandboxes) + len(self.node.offers) < MOST_PODS:
            self.node.add(self._draw_pod())

    def remove_pod(self):
        if uids := [*self.node.sandboxes, *self.node.offers]:
            self.node.remove(self.random.choice(uids))

    def restart_container(self):
        if instance := self._draw_running():
            dead = self.node.exit(instance.pod_uid, instance.name, code=1)
            if self.node.start(instance.pod_uid, instance.name) is None:
                self.node.forget(dead)

    def make_child(self):
        if instance := self._draw_running():
            allowed = self.node.kernel.effective(instance.cgroup)
            own = self._draw_subset(allowed) if self.random.random() < 0.5 else None
            self.node.make_child(instance.pod_uid, instance.name, f"child{len(self.history)}", own)

    def restart(self):
        self.node.restart(reverse=self.random.random() < 0.5)

    def kill_at_a_write(self):
        self.writes_to_live = self.random.randrange(8)
        with suppress(Killed):
            self.random.choice([self.add_pod, self.remove_pod])()
        self.writes_to_live = None
        for instance in list(self.node.instances.values()):
            if instance.phase is Phase.CREATED:
                self.node.kernel.destroy(instance.cgroup)
                del self.node.instances[instance.id]
        self.restart()

    def drift(self):
        if instance := self._draw_running():
            with suppress(OSError):
                self.node.kernel.set_cpus(instance.cgroup, self._draw_subset(self.node.topology.online))

    def break_partition(self):
        if lists := sorted(self.node.kernel.exclusive_lists()):
            name, value = self.aside.choice([("exclusive", ""), ("partition", "member")])
            self.node.kernel.cpuset.store(self.aside.choice(lists), f"cpuset.cpus.{name}", value)

    def reload_systemd(self):
        if self.node.systemd:
            self.node.kernel.collisions.clear()
            self.node.systemd.reload()
            assert self.node.kernel.collisions == []

    def hang_systemd(self):
        if self.node.systemd:
            self.node.systemd.hangs = True
            self.add_pod()
            self.node.systemd.hangs = False

    def fill_disk(self):
        error = fail(self.random.choice([errno.ENOSPC, errno.EROFS]), "state.json")
        with mock.patch.object(state, self.aside.choice(["write_draft", "sync"]), side_effect=error):
            self.add_pod()
            self.node.check()

    def garble_events(self):
        """Events are lost, doubled and reordered, or the runtime restarts; then it lists everything."""
        node = self.node
        if node.agent and len(self.history) % 2:
            node.manager.disconnected()
            node.reconcile()
        stale = list(node.instances.values())
        if node.agent and len(node.sandboxes) < MOST_PODS:
            node.add_unseen(self._draw_pod())
        if node.sandboxes and self.random.random() < 0.5:
            uid = self.random.choice(list(node.sandboxes))
            node.drop(uid)
            for _ in range(self.random.randrange(3)):
                node.manager.remove_pod(uid)
        for instance in self.random.sample(stale, min(len(stale), 3)):
            if instance.pod_uid in node.sandboxes:
                node.manager.update_pod(node.live(instance.pod_uid, instance))
        node.synchronize(reverse=True)

    def vanish_in_mid_pass(self):
        if self.node.agent and self.node.sandboxes:
            self.vanishing = self.random.choice(list(self.node.sandboxes))
            self.add_pod()
            self.vanishing = None
            self.node.synchronize()

    def hotplug(self):
        node = self.node
        # CPU 0 stays online and in every root and allowedCPUs, so that something is always usable.
        node.set_offline(str(self._draw_subset(node.machine.online, 0.2) - CpuSet.of([0])))

    def change_root(self):
        self.node.set_root(str(self._draw_subset(self.node.topology.online, 0.8) | CpuSet.of([0])))

    def change_settings(self):
        draw, everything = self.random, self.node.machine.online
        with suppress(InputError):
            self.node.reconfigure(
                policy=CpuPolicy.NONE if draw.random() < 0.1 else CpuPolicy.STATIC,
                reserved=str(self._draw_subset(everything, 0.15)),
                options=draw.sample(OPTIONS, draw.randrange(2)),
                numa_policy=draw.choice(list(NumaPolicy)),
                allowed_cpus=draw.choice([None, self._draw_subset(everything, 0.8) | CpuSet.of([0])]),
                min_shared_cpus=draw.choice([1, 1, 3]),
                kernel_partitions=self.aside.choice([None, None, None, False]),
                allow_low_latency=self.aside.random() < 0.9,
                allow_mixed=draw.random() < 0.9,
                allow_burstable_exclusive=draw.random() < 0.9,
            )

    def resize(self):
        pods = [it.pod for it in self.node.sandboxes.values() if it.pod.containers[-1].resources.guaranteed]
        if pods:
            old = self.random.choice(pods)
            resized = container(self.random.choice([0.5, 1, 2, 3, 4]), old.containers[-1].name)
            new = replace(old, containers=(*old.containers[:-1], resized))
            if self.node.agent or old.uid in self.node.assignments.pods:
                self.node.resize(new)
            else:
                # A kill came before its first container. `run` does not adopt such a pod, but offers it anew.
                self.node.remove(old.uid)
                self.node.add(new)

    def damage_state(self):
        path = self.node.state_dir / "state.json"
        data = path.read_bytes()
        path.write_bytes(self.random.choice([data[: self.random.randrange(len(data))], b"\xff" + data]))
        self.restart()
        (self.node.state_dir / "state.json.corrupt").unlink(missing_ok=True)

    def _draw_pod(self):
        draw = self.random
        self.pods_made += 1
        name = f"p{self.pods_made}"
        kind = draw.random()
        if kind < 0.25:
            return draw.choice([best_effort, burstable])(name)
        roles = [*draw.choices([Role.INIT, Role.SIDECAR], k=draw.choice([0, 0, 1, 2])), Role.APP]
        containers = [
            container(draw.choice([0.5, 1, 1, 2, 2, 3]), f"c{it}", role) for it, role in enumerate(roles)
        ]
        if kind < 0.35:
            containers.insert(-1, burstable_container(name="side", role=Role.SIDECAR))
        keys = draw.sample(list(ANNOTATIONS), draw.choice([0, 0, 1, 2]))
        choices = {key: draw.choice(ANNOTATIONS[key]) for key in keys}
        choices |= {"load-balancing": "disabled"} if self.aside.random() < 0.15 else {}
        return pod(name, *containers, choices=choices, priority=CRITICAL if draw.random() < 0.1 else 0)

    def _draw_running(self):
        running = [instance for instance in self.node.instances.values() if instance.phase is Phase.RUNNING]
        return self.random.choice(running) if running else None

    def _draw_subset(self, cpus, share=0.5):
        return CpuSet.of(cpu for cpu in cpus if self.random.random() < share) or CpuSet.of([cpus.lowest])

    def _trespasses(self):
        """Each task's CPUs that are unusable, or exclusive to another."""
        assignments, kernel = self.node.assignments, self.node.kernel
        return {
            task: kernel.allowed(task)
            & (assignments.exclusive - assignments.held(*owner) | kernel.possible - assignments.pools.usable)
            for task, owner in self.node.owners().items()
            # A task that v1 hotplug threw out of its cgroup is wherever the kernel put it.
            if kernel.cpuset.home[task] == kernel.cgroups.hierarchies["cpu"].home[task]
        }

    def _before_write(self, cgroup, name, value):
        if self.vanishing in self.node.sandboxes:
            self.node.drop(self.vanishing)
        listed_above = name == "cpuset.cpus.exclusive" and cgroup == self.node.names.root
        assert cgroup.startswith(self.node.names.kubepods) or listed_above, f"{cgroup} is not ours"
        self.node.kernel.collisions.clear()
        assert name in (
            "cpuset.cpus",
            "cpuset.cpus.exclusive",
            "cpuset.cpus.partition",
            "cpuset.mems",
            "cpuset.sched_load_balance",
            "cpu.max",
            "cpu.cfs_quota_us",
            "tasks",
            "cgroup.subtree_control",
        )
        self._before = self._trespasses()

    def _after_write(self, cgroup, name, value):
        assert self.node.kernel.collisions == []
        # Dissolving a partition leaves the cpusets as they were, and the same pass then puts those right.
        dissolved = (name, value) == ("cpuset.cpus.partition", "member")
        for task, cpus in self._trespasses().items() if not dissolved else ():
            before = self._before.get(task, NO_CPUS)
            assert cpus <= before, f"writing {value} to {cgroup} let task {task} onto {cpus}"
        if self.writes_to_live is not None:
            self.writes_to_live -= 1
            if self.writes_to_live < 0:
                raise Killed

    def _check_nothing_moved(self, before, lives, *, harmless):
        """After an upheaval, the CPUs that are still valid must stay unless the request itself changed."""
        after = self.node.assignments
        for uid, _ in lives & set(self.node.pod_lives.items()):
            old, new = before.pods.get(uid), after.pods.get(uid)
            if old is None or new is None or old.shortfalls or old.pod != new.pod:
                continue
            same_rules = (
                before.pools.settings == after.pools.settings
                and before.pools.topology == after.pools.topology
            )
            # The kernel cannot tell a mixed container's own CPUs from the pool, so those need the state.
            if self.history[-1] == "damage_state" and "mixed" in old.pod.annotations.values():
                continue
            for name, cpus in old.grants.items():
                still_valid = (
                    same_rules
                    and cpus <= after.pools.grantable
                    and len(after.shared) > after.pools.min_shared
                )
                if self.node.running(uid, name) and (harmless or still_valid):
                    assert after.held(uid, name) == cpus, f"{uid}/{name} moved from {cpus}"
