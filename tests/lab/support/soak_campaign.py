"""Random operations on a real `cpuwarden run`, with the node judged after each."""

import errno
import itertools
import posixpath
import random
import signal
import time
from collections import Counter

from tests.lab.support import kernel
from tests.lab.support.guest import this_guest
from tests.lab.support.kernel import cpu_ids
from tests.lab.support.soak_judge import SoakPod, cpus_of, exclusive_cpus, moved_without_need
from tests.lab.support.waiting import NOT_YET, wait_for

PATIENCE_S = 30
POLL_S = 0.1
MOST_PODS = 7
MOST_OFFLINE = 2
GUARANTEED_MILLICPU = (500, 1000, 1000, 2000, 3000)
# CPU 0 cannot go offline, so some reserved CPU always keeps the pool from being empty.
RESERVED = ("0", "0", "0-1", "0,3", "0,7")
ALLOWED = ("0-7", "0-7", "0-5", "0-1,4-7")
WEIGHTS = {
    "add": 50,
    "remove": 18,
    "resize": 60,
    "make_child": 16,
    "drift": 16,
    "hotplug": 20,
    "reconfigure": 22,
    "fill_or_free_disk": 6,
    "crash": 4,
    "crash_and_cut_state": 2,
}


class Campaign:
    """An operation returns what it did, or None if it is not possible now.

    It asks only for what fits, so every pod must start; hotplug and settings then cause the shortages.
    """

    def __init__(self, warden, manifests, seed, diary):
        self.warden, self.manifests, self.diary = warden, manifests, diary
        self.dice = random.Random(seed)
        self.pods, self.departed = [], []
        self.offline = set()
        self.done = Counter()
        self.breaches = []
        """Those that leave the node right afterwards, so that the campaign can go on."""
        self._numbers = itertools.count()
        self._ballast = warden.state_dir / "ballast"

    def run(self, operations):
        self._settle(self._put(SoakPod("resident", "BestEffort", 0, "exec sleep infinity")))
        while self.done.total() < operations:
            (kind,) = self.dice.choices(list(WEIGHTS), WEIGHTS.values())
            if what := getattr(self, kind)():
                self.done[kind] += 1
                self._settle(f"{self.done.total()}: {what}")

    @property
    def usable(self):
        return cpu_ids(self.warden.settings["allowedCPUs"]) - self.offline

    @property
    def reserved(self):
        return cpu_ids(self.warden.settings["reservedSystemCPUs"]) & self.usable

    def add(self):
        guaranteed = ("Guaranteed", self.dice.choice(GUARANTEED_MILLICPU))
        qos, millicpu = self.dice.choice([guaranteed] * 3 + [("Burstable", 100), ("BestEffort", 0)])
        if len(self.pods) == MOST_PODS or not self._has_room_for(millicpu):
            return None
        pod = SoakPod(f"pod{next(self._numbers)}", qos, millicpu, "exec sleep infinity")
        if pod.wanted:
            others = " ".join(f"/proc/{other.pid}/status" for other in self.pods)
            pod.script = f"grep -h Cpus_allowed_list {others} > {pod.name}.saw; {pod.script}"
        return self._put(pod)

    def remove(self):
        if len(self.pods) == 1:
            return None
        pod = self.pods.pop(self.dice.randrange(1, len(self.pods)))
        self.departed.append(pod)
        self.manifests.remove(pod.name)
        return f"remove {pod.name}"

    def resize(self):
        pod, millicpu = self.dice.choice(self.pods), self.dice.choice(GUARANTEED_MILLICPU)
        growth = millicpu - pod.millicpu
        if pod.qos != "Guaranteed" or growth == 0 or (growth > 0 and not self._has_room_for(growth)):
            return None
        pod.millicpu = millicpu
        return self._put(pod)

    def make_child(self):
        pod = self.dice.choice(self.pods)
        if pod.child:
            return None
        pod.child = self.dice.choice(["following", "choosy"])
        container, cpus = kernel.cgroup_of(pod.supervisor), kernel.allowed_cpus(pod.supervisor)
        child = f"{container}/child"
        kernel.cgroup_folder(child).mkdir()
        if this_guest().cgroup == "v1":
            kernel.write_cgroup(child, "cpuset.mems", "0")
        else:
            # A cgroup that hands controllers down may hold no process itself.
            kernel.cgroup_folder(f"{container}/main").mkdir()
            for pid in (pod.supervisor, pod.pid):
                kernel.write_cgroup(f"{container}/main", "cgroup.procs", pid)
            kernel.write_cgroup(container, "cgroup.subtree_control", "+cpuset")
        kernel.write_cgroup(child, "cpuset.cpus", cpus if pod.child == "following" else max(cpu_ids(cpus)))
        kernel.write_cgroup(child, "cgroup.procs", pod.pid)
        # Whether a child follows can be told only while its parent is as it was.
        self._have_it_look()
        return f"give {pod.name} a {pod.child} child cgroup"

    def drift(self):
        pod, narrow = self.dice.choice(self.pods), self.dice.random() < 0.3
        container = kernel.cgroup_of(pod.supervisor).removesuffix("/main")
        # Stopped, or it could narrow a parent between two of these writes, and v1 would refuse the second.
        self.warden.process.send_signal(signal.SIGSTOP)
        try:
            if narrow and not pod.child:
                kernel.write_cgroup(container, "cpuset.cpus", min(cpus_of(pod.supervisor)))
                return f"narrow {pod.name}"
            kubepods, _, beneath = container.partition("/kubepods/")
            path = f"{kubepods}/kubepods"
            for name in beneath.split("/"):
                path = posixpath.join(path, name)
                kernel.write_cgroup(path, "cpuset.cpus", ",".join(map(str, self.usable)))
            return f"widen {pod.name} and its parents"
        finally:
            self.warden.process.send_signal(signal.SIGCONT)

    def hotplug(self):
        comes_back = self.dice.random() < len(self.offline) / MOST_OFFLINE
        cpu = self.dice.choice(sorted(self.offline if comes_back else cpu_ids("1-7") - self.offline))
        kernel.set_cpu_online(cpu, comes_back)
        self.offline ^= {cpu}
        return f"CPU {cpu} goes {'online' if comes_back else 'offline'}"

    def reconfigure(self):
        settings = {
            "reservedSystemCPUs": self.dice.choice(RESERVED),
            "allowedCPUs": self.dice.choice(ALLOWED),
        }
        if settings.items() <= self.warden.settings.items():
            return None
        self.warden.configure(**settings)
        self._have_it_look()
        return f"set {settings}"

    def fill_or_free_disk(self):
        if self._ballast.exists():
            self._ballast.unlink()
            self._have_it_look()
            return "free the state disk"
        with self._ballast.open("wb", buffering=0) as ballast:
            try:
                while ballast.write(bytes(2**16)):
                    pass
            except OSError as error:
                assert error.errno == errno.ENOSPC
        return "fill the state disk"

    def crash(self):
        self.warden.kill()
        meanwhile = self.dice.choice([self.add, self.remove, self.resize, self.drift, self.hotplug])
        if self._ballast.exists():
            # With nothing saved, a change during the outage would leave no trace of the earlier placement.
            self._excuse_partial_grants()
            what = "the disk is full"
        else:
            what = meanwhile() or "nothing"
        self._start_again()
        return f"kill -9, and meanwhile: {what}"

    def crash_and_cut_state(self):
        self.warden.kill()
        state, share = self.warden.state_dir / "state.json", self.dice.random()
        # It is missing when an earlier one was set aside on a full disk.
        with state.open("ab") as file:
            file.truncate(int(file.tell() * share))
        self._excuse_partial_grants()
        self._start_again()
        return "kill -9, and cut the state file off"

    def _has_room_for(self, millicpu):
        return sum(pod.millicpu for pod in self.pods) + millicpu <= 1000 * len(self.usable - self.reserved)

    def _put(self, pod):
        amount = {"Guaranteed": "cpu", "Burstable": "request"}.get(pod.qos)
        self.manifests.add(pod.name, pod.script, **{amount: f"{pod.millicpu}m"} if amount else {})
        if pod not in self.pods:
            self.pods.append(pod)
        return f"put {pod.name}, {pod.qos} with {pod.millicpu}m"

    def _excuse_partial_grants(self):
        """Only the state file can tell a part of a grant from a small pool, so that part may be lost."""
        for pod in self.pods:
            if len(pod.own) < pod.wanted:
                pod.own = set()

    def _start_again(self):
        self.warden.launch()
        wait_for(self.warden.is_ready, "the manager to answer", PATIENCE_S, POLL_S)

    def _have_it_look(self):
        """A reload is followed at once by a pass over the whole tree."""

        def reloads():
            return self.warden.log().count("reloaded the settings")

        before = reloads()
        self.warden.process.send_signal(signal.SIGHUP)
        wait_for(lambda: reloads() > before, "the reload", PATIENCE_S, POLL_S)

    def _settle(self, what):
        started = time.monotonic()
        print(what, end=": ", file=self.diary, flush=True)
        newcomers = [pod for pod in self.pods if not pod.pid]
        while True:
            try:
                owned = self._judge()
                break
            except (AssertionError, *NOT_YET) as error:
                if time.monotonic() > started + PATIENCE_S:
                    raise AssertionError(f"{PATIENCE_S} s after {what}") from error
                time.sleep(POLL_S)
        for pod in newcomers:
            self._judge_start(pod, what)
        for pod in self.pods:
            if moved_without_need(pod, owned[pod.name], self.usable - self.reserved):
                self.breaches.append(f"{what}: {pod.name} moved from {pod.own} to {owned[pod.name]}")
            pod.own = owned[pod.name]
        self.departed.clear()
        held = {pod.name: (pod.wanted, *sorted(pod.own)) for pod in self.pods if pod.wanted}
        print(f"right after {time.monotonic() - started:.1f} s; wanted and held: {held}", file=self.diary)

    def _judge(self):
        """A workload that was restarted or killed fails this too, since each is known by its first pid."""
        for pod in self.pods:
            if not pod.pid:
                assert self.manifests.pid(pod.name), f"{pod.name} has not started"
                pod.runs_as(self.manifests.pid(pod.name))
        assert not any(kernel.is_running(pod.pid) for pod in self.departed), "a removed pod still runs"
        owned = exclusive_cpus(self.pods, self.usable, self.reserved)

        # The kernel has decided the verdict. This shows that the manager has caught up, and agrees.
        status = self.warden.status()
        assert (set(status.usable), set(status.reserved)) == (self.usable, self.reserved), status
        claimed = {row.container: set(row.cpus) if row.exclusive else set() for row in status.containers}
        assert claimed == owned, f"the kernel shows {owned}, but the status is {status}"
        return owned

    def _judge_start(self, pod, what):
        ((_, first),) = self.manifests.starts(pod.name)
        if cpu_ids(first) != cpus_of(pod.pid):
            self.breaches.append(f"{what}: {pod.name} began on {first}, and is now on {cpus_of(pod.pid)}")
        if pod.wanted:
            saw = wait_for(lambda: self.manifests.read(f"{pod.name}.saw"), "its record", PATIENCE_S, POLL_S)
            others = cpu_ids(",".join(line.split()[-1] for line in saw.splitlines()))
            if others & cpu_ids(first):
                self.breaches.append(f"{what}: {pod.name} began on {first} with others on {others}")
