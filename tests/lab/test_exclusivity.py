"""How exclusive a new grant is in each mode, and at what cost. `benchmarks/exclusivity.py` reports it."""

import json
import os
import re
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lab.layout import OUT
from tests.lab.support.agent import Agent
from tests.lab.support.containerd import PAUSE, Containerd, find_container
from tests.lab.support.guard import agent_errors
from tests.lab.support.guest import sh
from tests.lab.support.kernel import cpu_ids, read_cgroup
from tests.lab.support.kubelet import CHECKPOINT, Kubelet
from tests.lab.support.pods import (
    RECORDS,
    add_pods,
    burstable,
    container,
    first_cpus,
    guaranteed,
    pod,
    remove_pods,
    start_pods,
    started,
)
from tests.lab.support.waiting import wait_for, wait_for_value

pytestmark = pytest.mark.lab("v2-systemd", alone=True, timeout_s=1500)

STOCK, GUARD, ISOLATED, MANAGE = MODES = ("Stock kubelet", "Guard", "Guard with isolation", "Manage")
# There and back, so that a steady drift in the host's speed falls on all modes alike.
ROUNDS = (MODES, MODES[::-1])
PODS_PER_ROUND = 3
KUBELET_PERIOD_S = 10
POLL_S = 0.05
BALANCING_S, NOISE_S = 0.5, 1.5
ALL_CPUS = set(range(8))

STOPPED_LOOP = "while :; do :; done & kill -STOP $!\n"
RECORD_UPTIME = "read -r uptime idle </proc/uptime; echo $uptime >$record.uptime"


def stopped_loops(cgroup, count):
    def found():
        pids = read_cgroup(cgroup, "cgroup.procs").split()
        stopped = [int(pid) for pid in pids if "State:\tT" in Path(f"/proc/{pid}/status").read_text()]
        return len(stopped) == count and stopped

    return wait_for(found, f"{count} busy loops in {cgroup}", timeout=30)


def schedstat(task):
    """Seconds on a CPU, and seconds spent waiting for one."""
    return [int(field) / 1e9 for field in Path(f"/proc/{task}/schedstat").read_text().split()[:2]]


def cpu_time(tasks):
    seconds = Counter()
    for task in tasks:
        with suppress(FileNotFoundError, ProcessLookupError):
            seconds[task] = schedstat(task)[0]
    return seconds


def time_of_all_tasks(cpu):
    """The seventh figure of the CPU's line, in seconds."""
    return int(re.search(rf"^cpu{cpu} .*", Path("/proc/schedstat").read_text(), re.M)[0].split()[7]) / 1e9


def kernel_threads_bound_to(cpu):
    bound = []
    for pid in map(int, Path("/proc/2/task/2/children").read_text().split()):
        with suppress(ProcessLookupError):
            bound += [pid] if os.sched_getaffinity(pid) == {cpu} else []
    return bound


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Bench:
    def __init__(self):
        Containerd().start()
        self.kubelet = Kubelet(cpuManagerPolicy="static").start()
        self.agent = Agent(isolateHost=False, isolateIRQs=False)

        # Either source alone has a loop for each CPU, so the scheduler has no idle one to prefer.
        loops = STOPPED_LOOP * len(ALL_CPUS)
        script = Path("/run/noise.sh")
        script.write_text(f"{loops}exec sleep infinity\n")
        sh("systemd-run", "--quiet", "--unit=noise", "sh", script)
        start_pods(
            pod("noisy", container(resources=burstable(), script=loops)),
            pod("fraction", container(resources=guaranteed("200m"))),
        )
        in_pod = stopped_loops(started("noisy").cgroup(), len(ALL_CPUS))
        on_host = stopped_loops("/system.slice/noise.service", len(ALL_CPUS))
        self.loops = in_pod + on_host
        self.others = {
            "containers": [started(name).pid for name in ("noisy", "fraction")],
            "pause": [find_container(name, PAUSE).pid for name in ("noisy", "fraction")],
            "host": on_host[:1],
        }

    def masks(self):
        return {kind: set().union(*map(os.sched_getaffinity, pids)) for kind, pids in self.others.items()}

    def switch_to(self, mode):
        """One agent serves all its modes, so that only its first pod finds it cold."""
        if mode == STOCK:
            if self.agent.is_alive():
                self.agent.stop()
            return
        if not self.agent.is_alive():
            self.agent.start()
        isolation = dict.fromkeys(("isolateHost", "isolateIRQs"), mode == ISOLATED)
        if not isolation.items() <= self.agent.settings.items():
            reloads = self.agent.log().count("reloaded the settings")
            self.agent.settings |= isolation
            self.agent.write_config()
            wait_for(lambda: self.agent.log().count("reloaded the settings") > reloads, "the new settings")
        policy = "none" if mode == MANAGE else "static"
        if policy != self.kubelet.settings["cpuManagerPolicy"]:
            self.kubelet.stop()
            CHECKPOINT.unlink()
            self.kubelet.settings["cpuManagerPolicy"] = policy
            self.kubelet.start()
        expected = ["manage" if mode == MANAGE else "guard", "nri", True]
        wait_for_value(lambda: list(map(self.agent.status().get, ("mode", "runtime", "ready"))), expected)

    def agent_cpu_time(self):
        return cpu_time(os.listdir(f"/proc/{self.agent.process.pid}/task") if self.agent.is_alive() else ())

    def reply_time(self):
        metrics = self.agent.get("/metrics") if self.agent.is_alive() else ""
        sums = re.findall(r'^cpuwarden_reply_duration_seconds_sum\{method="(.*)"\} (.*)', metrics, re.M)
        return Counter({method: float(seconds) for method, seconds in sums})

    def pinned_pod_arrives(self, name):
        samples = []

        def look():
            masks = self.masks()
            samples.append((now(), masks))
            return masks

        def has_started():
            look()
            return first_cpus(name)

        replies, agent_cpu = self.reply_time(), self.agent_cpu_time()
        script = f"{RECORD_UPTIME}\n{STOPPED_LOOP}"
        added_at = now()
        add_pods(pod(name, container(resources=guaranteed(1), script=script)))
        (cpu,) = cpu_ids(wait_for(has_started, f"the start of {name}", interval=POLL_S)[0])
        agent_cpu, replies = self.agent_cpu_time() - agent_cpu, self.reply_time() - replies
        wait_for(lambda: cpu not in look()["containers"], "the pool to shrink", interval=POLL_S)
        began_at = float((RECORDS / f"{name}.app.uptime").read_text())

        (owner,) = stopped_loops(started(name).cgroup(), 1)
        figures = {
            "start_s": began_at - added_at,
            "agent_cpu_s": agent_cpu.total(),
            "replies_s": replies,
            "idle": self.beside_an_idle_owner(cpu),
            "busy": self.beside_a_busy_owner(cpu, owner),
        }
        look()
        figures["stayed_s"] = {kind: stayed_s(samples, kind, cpu, began_at) for kind in self.others}
        return figures

    @contextmanager
    def noise(self, *also):
        before = cpu_time(self.loops)
        for pid in (*also, *self.loops):
            os.kill(pid, signal.SIGCONT)
        yield
        for pid in (*self.loops, *also):
            os.kill(pid, signal.SIGSTOP)
        assert (cpu_time(self.loops) - before).total() > NOISE_S

    def beside_an_idle_owner(self, cpu):
        """The kernel adds a task's time to its CPU's when it leaves, so the noise ends within the window."""
        bound = kernel_threads_bound_to(cpu)
        kernel_before, began_at, before = cpu_time(bound), now(), time_of_all_tasks(cpu)
        with self.noise():
            time.sleep(NOISE_S)
        time.sleep(POLL_S)
        return {
            "others_s": time_of_all_tasks(cpu) - before,
            "window_s": now() - began_at,
            "kernel_threads_s": (cpu_time(bound) - kernel_before).total(),
        }

    def beside_a_busy_owner(self, cpu, owner):
        """The owner never sleeps, so it waits exactly while another task has its CPU."""
        assert os.sched_getaffinity(owner) == {cpu}
        with self.noise(owner):
            time.sleep(BALANCING_S)
            before = schedstat(owner)
            time.sleep(NOISE_S)
            after = schedstat(owner)
        return {"others_s": after[1] - before[1], "window_s": sum(after) - sum(before)}


def stayed_s(samples, kind, cpu, began_at):
    """None if they never left. The leaving is seen up to one poll late, which counts against the mode."""
    last = max(index for index, (_, masks) in enumerate(samples) if cpu in masks[kind])
    return max(samples[last + 1][0] - began_at, 0) if last + 1 < len(samples) else None


def test_others_leave_a_cpu_before_its_owner_starts_and_isolation_keeps_the_host_off_it():
    bench = Bench()
    figures = {mode: [] for mode in MODES}
    for turn, modes in enumerate(ROUNDS):
        for mode in modes:
            bench.switch_to(mode)
            names = [f"pinned-{turn}-{MODES.index(mode)}-{number}" for number in range(PODS_PER_ROUND)]
            for number, name in enumerate(names):
                # These pauses spread each mode's arrivals over the kubelet's period.
                time.sleep(KUBELET_PERIOD_S * (number + turn / len(ROUNDS)) / PODS_PER_ROUND)
                figures[mode].append(bench.pinned_pod_arrives(name))
                with (OUT / "pods.log").open("a") as log:
                    print(f"at {now():.0f} s, {mode}: {figures[mode][-1]}", file=log)
            remove_pods(*names)
            wait_for_value(bench.masks, dict.fromkeys(bench.others, ALL_CPUS))
    (OUT / "figures.json").write_text(json.dumps(figures))

    def stays(mode, *kinds):
        return {arrival["stayed_s"][kind] for arrival in figures[mode] for kind in kinds}

    assert stays(STOCK, "containers") != {0}, "this method cannot see an overlap"
    assert any(arrival["idle"]["others_s"] for arrival in figures[STOCK]), "this method cannot see noise"
    assert [stays(mode, "containers", "pause") for mode in (GUARD, ISOLATED, MANAGE)] == [{0}] * 3
    assert stays(ISOLATED, "host") == {0}
    assert agent_errors() == []
