"""Seeded operations on a real kubelet, containerd and agent, with the node judged after each.

`soak.log` among the boot's logs lists each operation, where it left the pinned pods, and the counts by kind.
"""

import errno
import os
import pickle
import random
import signal
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from lab.layout import OUT
from tests.lab.support import kernel
from tests.lab.support.agent import STATE_DIR, Agent
from tests.lab.support.agent_judge import NodePod, exclusive_cpus, faults_of_start, needless_moves
from tests.lab.support.containerd import PAUSE, Containerd, find_container
from tests.lab.support.guard import agent_errors, condition_ids, reported_cpus
from tests.lab.support.guest import reload_systemd, sh
from tests.lab.support.kernel import cpu_ids
from tests.lab.support.kubelet import Kubelet, make_narrow_root
from tests.lab.support.node import Node
from tests.lab.support.pods import (
    MANIFESTS,
    RECORDS,
    add_pods,
    burstable,
    container,
    first_cpus,
    guaranteed,
    pod,
    started,
)
from tests.lab.support.soak_judge import cpus_of
from tests.lab.support.waiting import NOT_YET, wait_for, wait_for_value
from tests.lab.support.watching import CpusetTraffic, nothing_moves

# Under emulation a container takes 5 s to start and a daemon up to 15 s, so there are few of those.
FAULTS = {
    "restart_agent": 4,
    "cut_state": 1,
    "lose_state": 1,
    "restart_kubelet": 3,
    "restart_containerd": 3,
    "reload_systemd": 6,
    "drift": 150,
    "child_cgroup": 90,
    "hotplug": 90,
}
OPERATIONS_BY_MODE = {
    "guard": {"start_pod": 15, "stop_pod": 13, "kill_container": 10}
    | {"set_allowed_cpus": 60, "set_root_cpuset": 54, **FAULTS},
    "manage": {"start_pod": 22, "stop_pod": 20, "kill_container": 16}
    | {"set_allowed_cpus": 92, "set_reserved_cpus": 2, **FAULTS},
}

PERIOD_S = 5
PATIENCE_S = 60
ALL = "0-7"
NARROWED = (ALL, ALL, ALL, "0-5", "0-1,4-7", "0,2-7", "0-3,5-7")
RESERVED = ("0", "0,3", "0,7")
RESIDENTS = 2
MOST_PODS = 6
MOST_OFFLINE = 2
# Beside two reserved CPUs and the shared pods' requests, the kubelet admits no more.
MOST_PINNED_CPUS = 5
# By the quota that each must keep.
SHARED_RESOURCES = (({}, None), (burstable("50m"), None), (guaranteed("200m"), 20_000))
EXPECTED_CONDITIONS = {"grant-corrected", "container-degraded", "pinned-late"}

# On the guest's own disk, like all else that must outlast the reboot.
SAVED = Path("/var/lib/campaign.pickle")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Campaign:
    """An operation returns what it did, or None if it is not possible now and must come later.

    It starts only pods that fit. Hotplug, the root's cpuset and settings then cause the shortages.
    """

    def __init__(self, mode, seed):
        self.mode, self.guards = mode, mode == "guard"
        self.dice = random.Random(seed)
        self.to_do = list(Counter(OPERATIONS_BY_MODE[mode]).elements())
        self.dice.shuffle(self.to_do)
        self.done, self.seconds = Counter(), Counter()
        self.breaches = []
        """Those that leave the node right afterwards, so that the campaign can go on."""
        self.pods = []
        self.offline, self.root, self.allowed, self.reserved = set(), ALL, ALL, "0"
        self.boot_id = BOOT_ID.read_text()
        self.node = None
        self._pod_is_leaving = False

    def begin(self):
        self._start_node()
        self._add(NodePod("web"), {})
        self._settle("a shared pod that stays")
        self._add(NodePod("db", 2), guaranteed(2))
        self._settle("a pinned pod that stays")
        return self

    def run(self, share):
        """Does this share of the operations that are left."""
        rest = len(self.to_do) * (1 - share)
        while len(self.to_do) > rest:
            kind, began = self.to_do.pop(), time.monotonic()
            if what := getattr(self, kind)():
                self.done[kind] += 1
                agent_saw_starts = kind not in ("restart_agent", "restart_containerd")
                self._settle(f"{self.done.total()}: {what}", agent_saw_starts=agent_saw_starts)
            else:
                self.to_do.insert(self.dice.randint(0, len(self.to_do)), kind)
            self.seconds[kind] += time.monotonic() - began

    def go_down(self):
        """Leaves the pods running, and the daemons no more time than a power cut would."""
        # A choice made afresh would begin with CPU 1, so only saved state can keep the pods off it.
        self._mend(allowed="0,2-7")
        self._mend()
        for daemon in (self.node.agent, self.node.kubelet, self.node.containerd):
            daemon.kill()
        self.node = None
        SAVED.write_bytes(pickle.dumps(self))

    @staticmethod
    def resume():
        return pickle.loads(SAVED.read_bytes())

    def come_back(self):
        """The agent starts last, as from a DaemonSet, so the first containers are there before it."""
        assert BOOT_ID.read_text() != self.boot_id
        before = self._placement()
        for each in self.pods:
            each.starts, each.app, each.pause, each.child = 1, None, None, None
        RECORDS.mkdir()
        self._start_node()
        self._settle("reboot", agent_saw_starts=False)
        return before, self._placement()

    def finish(self):
        self._mend()
        for kind, count in self.done.most_common():
            _write(f"{count:4} {kind}, {self.seconds[kind] / count:.1f} s each")
        _write(f"{self.done.total()} operations in {self.seconds.total():.0f} s")
        _write(f"{len(self.breaches)} broken guarantees", *self.breaches)
        assert self.breaches == []
        assert self.done == OPERATIONS_BY_MODE[self.mode]
        assert agent_errors() == []
        wait_for_value(lambda: condition_ids(self.node.agent) - EXPECTED_CONDITIONS, set(), interval=1)

    @property
    def usable(self):
        return (cpu_ids(self.root) & cpu_ids(self.allowed)) - self.offline

    @property
    def grantable(self):
        return self.usable - cpu_ids(self.reserved)

    def start_pod(self):
        if len(self.pods) == MOST_PODS:
            return None
        self._let_pods_leave()
        room = min(MOST_PINNED_CPUS, len(self.grantable)) - sum(each.wanted for each in self.pods)
        cpus = max(min(self.dice.choice([0, 1, 1, 1, 2, 3]), room), 0)
        resources, quota_us = (guaranteed(cpus), None) if cpus else self.dice.choice(SHARED_RESOURCES)
        # The kubelet grants nothing to a static pod that returns while it is ending, so no name does.
        return self._add(NodePod(f"pod{self.done['start_pod']}", cpus, quota_us), resources)

    def stop_pod(self):
        if len(self.pods) == RESIDENTS:
            return None
        name = self.pods.pop(self.dice.randrange(RESIDENTS, len(self.pods))).name
        (MANIFESTS / f"{name}.json").unlink()
        self._pod_is_leaving = True
        return f"stop {name}"

    def kill_container(self):
        victim = self.dice.choice(self.pods)
        os.kill(victim.app.pid, signal.SIGKILL)
        victim.starts, victim.app, victim.child = len(first_cpus(victim.name)) + 1, None, None
        return f"kill the container of {victim.name}"

    def restart_agent(self):
        return self._restart(self.node.agent, "start_pod", "stop_pod", "kill_container", "hotplug")

    def restart_containerd(self):
        return self._restart(self.node.containerd, "kill_container", "hotplug")

    def restart_kubelet(self):
        # With CPUs offline a static kubelet exits, and any kubelet may turn its pods away.
        if self.offline:
            self._mend()
        return self._restart(self.node.kubelet, "start_pod", "stop_pod", "kill_container")

    def cut_state(self):
        def cut(file):
            os.truncate(file, int(file.stat().st_size * self.dice.random()))

        return self._restart_agent_after(cut, "cut its state off")

    def lose_state(self):
        return self._restart_agent_after(Path.unlink, "delete its state")

    def reload_systemd(self):
        reload_systemd()
        return "daemon-reload"

    def drift(self):
        victim = self.dice.choice(self.pods)
        target = self.dice.choice([victim.app, victim.app, victim.pause])
        cgroup, before = target.cgroup(), cpus_of(target.pid)
        if self.guards:
            cpus, room = (
                self.dice.choice([ALL, str(self.dice.randint(1, 7))]),
                cpu_ids(self.root) - self.offline,
            )
            if (cpu_ids(cpus) & room or room) == before:
                return None
        elif target == victim.app and victim.own:
            cpus = ALL
        elif before & self.grantable:
            # The kernel keeps it out of the partitions, so it can only be narrowed.
            cpus = self.dice.choice(sorted(before & self.grantable))
        else:
            return None
        # Stopped, or it could repair the drift before it is seen.
        self.node.agent.process.send_signal(signal.SIGSTOP)
        try:
            kernel.write_cgroup(cgroup, "cpuset.cpus.partition", "member")
            kernel.write_cgroup(cgroup, "cpuset.cpus", cpus)
            has_moved = cpus_of(target.pid) != before
        finally:
            self.node.agent.process.send_signal(signal.SIGCONT)
        self._have_it_look()
        return f"write {cpus} to the cpuset of {victim.name}/{target.name}" if has_moved else None

    def child_cgroup(self):
        """Gives a container's second process a cgroup of its own, in place of any that it had."""
        owner = self.dice.choice(self.pods)
        main, child = f"{owner.cgroup}/main", f"{owner.cgroup}/child"
        if owner.child:
            kernel.write_cgroup(main, "cgroup.procs", owner.child_pid)
            kernel.cgroup_folder(child).rmdir()
        else:
            # A cgroup that hands controllers down may hold no process itself.
            kernel.cgroup_folder(main).mkdir()
            pids = set(map(int, kernel.read_cgroup(owner.cgroup, "cgroup.procs").split()))
            (owner.child_pid,) = pids - {owner.app.pid}
            for pid in pids:
                kernel.write_cgroup(main, "cgroup.procs", pid)
            kernel.write_cgroup(owner.cgroup, "cgroup.subtree_control", "+cpuset")
        owner.child = self.dice.choice(["following", "following", "choosy"])
        cpus = kernel.allowed_cpus(owner.app.pid)
        kernel.cgroup_folder(child).mkdir()
        kernel.write_cgroup(child, "cpuset.cpus", cpus if owner.child == "following" else max(cpu_ids(cpus)))
        kernel.write_cgroup(child, "cgroup.procs", owner.child_pid)
        # Whether a child follows can be told only while its parent is as it was.
        with CpusetTraffic(child) as traffic:
            self._have_it_look()
            wait_for(lambda: traffic.opens(child, "cpuset.cpus"), "a look at the child", interval=0.1)
        return f"give {owner.name} a {owner.child} child cgroup"

    def hotplug(self):
        comes_back = self.dice.random() < len(self.offline) / MOST_OFFLINE
        cpu = self.dice.choice(sorted(self.offline if comes_back else cpu_ids("1-7") - self.offline))
        try:
            kernel.set_cpu_online(cpu, comes_back)
        except OSError as error:
            # The kernel does not give up the last CPU of a partition.
            if error.errno != errno.EBUSY or self.guards:
                raise
            return None
        self.offline ^= {cpu}
        return f"CPU {cpu} goes {'online' if comes_back else 'offline'}"

    def set_allowed_cpus(self, cpus=None):
        self.allowed = self.node.agent.settings["allowedCPUs"] = cpus or self._other(NARROWED, self.allowed)
        self.node.agent.write_config()
        self._have_it_look()
        return f"set allowedCPUs to {self.allowed}"

    def set_root_cpuset(self, cpus=None):
        self.root = cpus or self._other(NARROWED, self.root)
        sh("systemctl", "set-property", "--runtime", "pods.slice", f"AllowedCPUs={self.root}")
        self._have_it_look()
        return f"set the root's cpuset to {self.root}"

    def set_reserved_cpus(self):
        if self.offline:
            self._mend()
        self._let_pods_leave()
        self.node.kubelet.stop()
        self.reserved = self.node.kubelet.settings["reservedSystemCPUs"] = self._other(
            RESERVED, self.reserved
        )
        self.node.kubelet.start()
        return f"restart the kubelet with reservedSystemCPUs {self.reserved}"

    def _other(self, choices, present):
        return self.dice.choice([each for each in choices if each != present])

    def _start_node(self):
        settings = {
            "reservedSystemCPUs": self.reserved,
            "cpuManagerReconcilePeriod": f"{PERIOD_S}s",
            "featureGates": {"KubeletCrashLoopBackOffMax": True},
            "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
        }
        if self.guards:
            make_narrow_root(self.root)
            settings |= {"cpuManagerPolicy": "static", "cgroupRoot": "/pods"}
        self.node = Node(Containerd(), Kubelet(**settings), Agent(allowedCPUs=self.allowed)).start()

    def _add(self, new, resources):
        add_pods(pod(new.name, container(resources=resources, watch_neighbours=bool(new.wanted))))
        self.pods.append(new)
        return f"start {new.name} with {resources}"

    def _let_pods_leave(self):
        """The kubelet rejects a pod for good if the CPUs of one that is leaving are not yet free."""
        if self._pod_is_leaving:
            wait_for_value(lambda: set(reported_cpus()), {f"{each.name}/app" for each in self.pods})
            self._pod_is_leaving = False

    def _restart(self, daemon, *kinds):
        """While it is down, one operation of these kinds is done ahead of its turn."""
        self._let_pods_leave()
        how, kind = (
            self.dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]),
            self.dice.choice(kinds),
        )
        daemon.stop(how)
        meanwhile = kind in self.to_do and getattr(self, kind)()
        if meanwhile:
            self.to_do.remove(kind)
            self.done[kind] += 1
        with self._pinned_stay():
            if daemon is self.node.agent:
                self._await_starts()
            daemon.start()
        return f"{how.name} to the {daemon.name}, and while it is down: {meanwhile or 'nothing'}"

    def _restart_agent_after(self, damage, what):
        # Only the state can tell a part of a grant from a small pool, or a correction from drift.
        if any(len(each.own) < each.wanted for each in self.pods):
            self._mend()
        for each in self.pods:
            if self.guards and each.own != each.granted:
                each.own = set()
            if self.guards and each.child:
                # If the kubelet widens a container meanwhile, a child that followed it looks like a choice.
                each.child = "choosy"
        with self._pinned_stay():
            self.node.agent.kill()
            damage(STATE_DIR / "state.json")
            self.node.agent.start()
        return f"kill the agent and {what}"

    def _pinned_stay(self):
        """Not corrected ones: without the agent, the kubelet may put those back on its own grant."""
        whole = [each for each in self.pods if each.app and len(each.own & self.grantable) == each.wanted > 0]
        watched = [each.app for each in whole if not self.guards or each.own == each.granted]
        return nothing_moves(only=watched) if watched else nullcontext()

    def _mend(self, allowed=ALL):
        for cpu in sorted(self.offline):
            kernel.set_cpu_online(cpu, True)
            self.offline.remove(cpu)
            self._settle(f"CPU {cpu} goes online")
        if self.root != ALL:
            self._settle(self.set_root_cpuset(ALL))
        if self.allowed != allowed:
            self._settle(self.set_allowed_cpus(allowed))

    def _have_it_look(self):
        """SIGHUP brings the next periodic pass forward."""
        self.node.agent.process.send_signal(signal.SIGHUP)

    def _placement(self):
        return {each.name: (sorted(each.own), sorted(each.granted)) for each in self.pods if each.wanted}

    def _await_starts(self):
        for each in self.pods:
            if each.app is None:
                started(each.name, times=each.starts)

    def _settle(self, what, *, agent_saw_starts=True):
        _write(what)
        self._await_starts()
        newcomers = [each for each in self.pods if each.app is None]
        for each in newcomers:
            each.app, each.pause = started(each.name), each.pause or find_container(each.name, PAUSE)
            each.cgroup = each.app.cgroup()
            if self.guards and each.wanted:
                each.granted = reported_cpus()[f"{each.name}/app"]
        began = time.monotonic()
        owned = self._await_a_right_node(what)
        faults = list(needless_moves(self.pods, owned, self.grantable))
        for each in self.pods:
            each.own = owned[each.name]
        for each in newcomers if agent_saw_starts else ():
            faults += faults_of_start(each, self.pods)
        self.breaches += [f"{what}: {fault}" for fault in faults]
        held = {each.name: (each.wanted, *sorted(each.own)) for each in self.pods if each.wanted}
        _write(f"    right after {time.monotonic() - began:.1f} s; wanted and held: {held}", *faults)

    def _await_a_right_node(self, what):
        began = time.monotonic()
        while True:
            # The judge takes its time from the same core as the daemons.
            time.sleep(0.15 if time.monotonic() < began + 1 else 0.5)
            try:
                return self._judge()
            except (AssertionError, *NOT_YET) as error:
                if time.monotonic() > began + PATIENCE_S:
                    raise AssertionError(
                        f"{PATIENCE_S} s after {what}: {self.node.agent.status()}"
                    ) from error

    def _judge(self):
        reserved = cpu_ids(self.reserved)
        owned = exclusive_cpus(self.pods, self.usable, reserved, partitions=not self.guards)

        # The kernel has decided the verdict. This shows that the agent has caught up, and agrees.
        status = self.node.agent.status()
        assert (status["mode"], status["runtime"]) == (self.mode, "nri")
        assert cpu_ids(status["shared"]) == self.usable.difference(*owned.values())
        assert (cpu_ids(status["usable"]), cpu_ids(status["reserved"])) == (
            self.usable,
            reserved & self.usable,
        )
        conditions = {each["id"] for each in status["conditions"]}
        assert "runtime-unreachable" not in conditions
        is_short = any(len(owned[each.name]) < each.wanted for each in self.pods)
        assert ("container-degraded" in conditions) == is_short
        return owned


def _write(*lines):
    with (OUT / "soak.log").open("a") as diary:
        print(*lines, sep="\n", file=diary)
