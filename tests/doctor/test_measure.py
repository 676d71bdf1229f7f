"""`doctor --measure` on made-up nodes and records. tests/lab/test_measure.py holds it to real kernels."""

import errno
import mmap
import os
import struct
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.doctor.measure import watch
from cpuwarden.linux import cputime
from cpuwarden.linux.switches import Switches
from tests.support.nodes import Node, busy_node, doctor, managed_node

KTHREAD, BOUND = 0x00200000, 0x04000000
MS = 10**6


class Ring:
    """The kernel's side, as perf_event_open(2) describes it: a record that does not fit is dropped."""

    def __init__(self, size=mmap.PAGESIZE):
        self.memory, self.size = mmap.mmap(-1, mmap.PAGESIZE + size), size

    def leaves(self, at_ns, pid, cgroup_id=None):
        body = struct.pack("=iiQ", pid, pid, at_ns) + (
            b"" if cgroup_id is None else struct.pack("=Q", cgroup_id)
        )
        record = struct.pack("=IHH", 9, 0, 8 + len(body)) + body
        head, tail = struct.unpack_from("=QQ", self.memory, 1024)
        if head + len(record) - tail < self.size:
            for offset, byte in enumerate(record, head):
                self.memory[mmap.PAGESIZE + offset % self.size] = byte
            struct.pack_into("=Q", self.memory, 1024, head + len(record))


class Scene:
    """Ten seconds on a node whose pod db has CPUs 1-2."""

    def __init__(self, root, monkeypatch):
        self.root, self.now_ns, self.runs, self.refusal = root, 0, defaultdict(list), None
        self.counted = {"own": 0, "busy": 0, "irq": 0, "softirq": 0, "steal": 0, "device": 0, "throttled": 0}
        clock = SimpleNamespace(
            monotonic_ns=lambda: self.now_ns, monotonic=lambda: self.now_ns / 1e9, sleep=self._pass_time
        )
        for module in (watch, cputime):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(watch, "watch_switches", self._open)
        monkeypatch.setattr(watch, "is_live", lambda tree: True)
        monkeypatch.setattr(watch, "_HOSTS_PID_NAMESPACE", os.stat("/proc/self/ns/pid").st_ino)

    def on(self, node):
        self.node, self.db = node, node.cgroup_of["db"]
        self.web = next(
            path for path in node.files if "besteffort" in path and path.endswith(".scope/cpu.stat")
        )
        self.web = "/kubepods" + self.web.partition("/kubepods")[2].removesuffix("/cpu.stat")
        node.cgroup("/system.slice/backup.service", "")
        node.files[f"{node.folder(self.db)}/cpuset.cpus.exclusive"] = ""
        node.files[f"{node.folder(self.db)}/{'tasks' if node.version == 1 else 'cgroup.threads'}"] = "77"
        return self

    def task(self, name, cgroup="/", flags=0, *, running_on=None):
        pid = self.node.process(name, cgroup)
        fields = ["S" if running_on is None else "R", *"00000", flags, *"0" * 29, running_on or 0]
        for folder in (f"/proc/{pid}", f"/proc/{pid}/task/{pid}"):
            self.node.files[f"{folder}/stat"] = f"{pid} ({name}) {' '.join(map(str, fields))}"
        if flags:
            self.node.files[f"/proc/{pid}/status"] += "\nKthread:\t1"
        return pid

    def run(self, cpu, milliseconds, pid=-1, cgroup="/"):
        self.runs[cpu].append((int(milliseconds * MS), pid, cgroup))

    def report(self):
        self._start()
        return doctor("--machine", self.root, "--measure", 10)

    def text(self):
        self._start()
        return (
            CliRunner().invoke(cpuwarden, ["doctor", "--machine", str(self.root), "--measure", "10"]).output
        )

    def others(self):
        (container,) = self.report()["measurement"]["containers"]
        return {it["name"]: it for it in container["others"] if it["kind"] != "interrupts"}

    def _start(self):
        self.now_ns, self.rings = 0, {}
        self._count(dict.fromkeys(self.counted, 0) | {"irq": self.counted["irq"]})
        self.node.save(self.root)

    def _open(self, cpu):
        if self.refusal:
            raise OSError(self.refusal, os.strerror(self.refusal))
        self.rings[cpu] = Ring()
        return nullcontext(Switches(self.rings[cpu].memory))

    def _pass_time(self, seconds):
        if self.now_ns:
            return
        self.now_ns = 10_000 * MS
        for cpu, ring in self.rings.items():
            at = 0
            for length, pid, cgroup in self.runs[cpu]:
                at += length
                ring.leaves(at, pid, (self.root / self.node.folder(cgroup)[1:]).stat().st_ino)
        for path, text in self._count(self.counted).items():
            (self.root / path[1:]).write_text(text)

    def _count(self, it):
        idle, elapsed = round((self.now_ns / 1e9 - it["busy"] / 2 - it["steal"] / 2) * 100), self.now_ns // MS
        columns = f"0 0 0 {idle} 0 {it['irq'] * 50:.0f} {it['softirq'] * 50:.0f} {it['steal'] * 50:.0f} 0 0"
        files = {
            "/proc/stat": "\n".join(f"cpu{cpu} {columns}" for cpu in range(8)),
            "/proc/interrupts": f"CPU0 CPU1 CPU2\n 24: 9 {it['device']} 0 PCI-MSI 1-edge eth0\n"
            f"LOC: 0 0 {elapsed} Local timer interrupts\nERR: 0",
            f"{self.node.folder(self.db, 'cpu')}/cpu.stat": f"usage_usec {it['own'] * 1e6:.0f}\n"
            f"nr_throttled {it['throttled']}\nthrottled_usec {it['throttled'] * 1000}",
            "/proc/77/status": f"State:\tZ\nnonvoluntary_ctxt_switches:\t{5 + elapsed // 1000}",
            "/proc/77/schedstat": f"1 {(5 + elapsed // 100) * MS} 1",
        }
        self.node.files |= files
        return files


@pytest.fixture
def scene(tmp_path, monkeypatch):
    return Scene(tmp_path, monkeypatch)


def taken(report):
    return [(it["severity"], it["evidence"]) for it in report["findings"] if it["id"] == "cpu-time-taken"]


def test_each_party_gets_its_time_on_the_containers_cpus_and_the_owner_is_none(scene):
    scene.on(busy_node()).counted |= {"own": 3, "throttled": 4}
    for cpu in (1, 2, 3):
        scene.run(cpu, 1500, 77, scene.db)
        scene.run(cpu, 200 * cpu, -1, scene.web)
        scene.run(cpu, 4000, 0)
    scene.run(1, 30, 12345, "/system.slice/backup.service")
    scene.run(2, 5, scene.task("kswapd0", flags=KTHREAD))
    (db,) = scene.report()["measurement"]["containers"]
    keys = ("kind", "name", "seconds", "times", "longest_seconds", "setting")
    assert [tuple(map(it.get, keys)) for it in db["others"]] == [
        ("pod", "default/web/app", 0.6, 2, 0.4, "mode"),
        ("host", "/system.slice/backup.service", 0.03, 1, 0.03, "isolateHost"),
        ("kernel", "kswapd0", 0.005, 1, 0.005, "isolateHost"),
        ("interrupts", "Local timer (10000)", 0, 10000, None, None),
    ]
    assert (db["container"], db["own_seconds"], db["others_seconds"]) == ("default/db/app", 3, 0.635)
    assert (db["preemptions"], db["waited_seconds"], db["throttled_periods"]) == (10, 0.1, 4)
    text = scene.text()
    assert "default/db/app on CPUs 1-2, for 10 s: others had 635 ms, or 3.17% of them" in text
    assert "Resolution: 1.0 ms for tasks, 40 ms for interrupts" in text


def test_nothing_below_the_resolution_is_a_finding(scene):
    scene.on(busy_node()).counted |= {"softirq": 0.04, "steal": 0.04, "device": 3}
    scene.run(1, 0.9, -1, scene.web)
    report = scene.report()
    assert (report["findings"], report["measurement"]["containers"][0]["others_seconds"]) == ([], 0)


def test_only_what_a_setting_could_remove_is_a_warning(scene):
    scene.on(busy_node()).counted |= {"softirq": 0.5, "steal": 2, "device": 70}
    scene.run(1, 8, scene.task("ksoftirqd/1", flags=KTHREAD | BOUND))
    assert [(severity, line.partition(" on CPUs")[0]) for severity, (line,) in taken(scene.report())] == [
        ("warning", "IRQ 24 eth0 (70), Local timer (10000) (interrupts) had 492 ms"),
        ("info", "steal time (hypervisor) had 2.00 s"),
        ("info", "ksoftirqd/1 (kernel) had 8.0 ms"),
    ]


def test_a_stray_device_interrupt_is_not_blamed_for_the_containers_own_soft_interrupts(scene):
    scene.on(busy_node()).counted |= {"own": 8, "busy": 8, "softirq": 3, "device": 1}
    report = scene.report()
    (row,) = report["measurement"]["containers"][0]["others"]
    assert (row["name"], row["setting"]) == ("Local timer (10000), IRQ 24 eth0 (1)", None)
    assert ("own network traffic" in row["remedy"], taken(report)[0][0]) == (True, "info")


def test_ksoftirqds_time_counts_once(scene):
    scene.on(busy_node()).counted |= {"busy": 2, "softirq": 2}
    scene.run(1, 2000, scene.task("ksoftirqd/1", flags=KTHREAD | BOUND))
    assert scene.report()["measurement"]["containers"][0]["others_seconds"] == 2


@pytest.mark.parametrize(("own_ms", "total"), [(0, 4), (4000, 5)])
def test_time_that_is_stolen_during_an_intruders_run_counts_once(scene, own_ms, total):
    scene.on(busy_node()).counted["steal"] = 2
    scene.run(1, 4000, -1, scene.web)
    scene.run(2, own_ms, 77, scene.db)
    assert scene.report()["measurement"]["containers"][0]["others_seconds"] == total


@pytest.mark.parametrize(("irq", "own"), [(0, 8), (1, 5)], ids=["charged to the task", "timed apart"])
def test_untraced_an_intruder_shows_beside_the_containers_own_soft_interrupts(scene, irq, own):
    scene.on(busy_node()).refusal = errno.EACCES
    scene.counted |= {"own": own, "busy": 10, "softirq": 3, "irq": irq}
    assert scene.others()["other tasks"]["seconds"] == 2


def guarded(**settings):
    node = busy_node()
    node.guard(**settings)
    return node


ISOLATED = {"isolateHost": True, "isolateIRQs": True}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (busy_node(), "mode isolateHost isolateIRQs"),
        (guarded(mode="observe", **ISOLATED), "mode mode mode"),
        (guarded(), "kernelPartitions isolateHost isolateIRQs"),
        (guarded(**ISOLATED), "None None None"),
        (guarded(kernelPartitions=False, **ISOLATED), "kernelPartitions kernelPartitions None"),
        (managed_node(isolateIRQs=True), "None isolateHost None"),
    ],
)
def test_the_setting_that_is_advised_is_never_one_that_is_on(scene, node, expected):
    scene.on(node).run(1, 30, -1, scene.web)
    scene.run(1, 20, -1, "/system.slice/backup.service")
    scene.run(1, 10, scene.task("kworker/u16:2-flush-8:0", flags=KTHREAD | BOUND))
    assert [str(it["setting"]) for it in scene.others().values()] == expected.split()


@pytest.mark.parametrize("make", [guarded, managed_node])
def test_with_isolcpus_partitions_are_advised_only_by_way_of_isolating_the_host(scene, make):
    scene.on(make()).run(1, 30, -1, scene.web)
    scene.node.files["/sys/devices/system/cpu/isolated"] = "7"
    assert scene.others()["default/web/app"]["setting"] == "isolateHost"


def test_partitions_are_not_advised_where_the_kernel_has_none(scene):
    scene.on(guarded()).run(1, 30, -1, scene.web)
    del scene.node.files[f"{scene.node.folder(scene.db)}/cpuset.cpus.exclusive"]
    assert scene.others()["default/web/app"]["setting"] is None


@pytest.mark.parametrize(("tickless", "advice"), [("(null)", "Only the boot"), ("1-7", "on already")])
def test_a_cpus_own_threads_need_a_boot_argument_unless_it_is_there(scene, tickless, advice):
    scene.on(guarded(**ISOLATED)).run(1, 8, scene.task("kworker/1:0-events", flags=KTHREAD | BOUND))
    scene.node.files["/sys/devices/system/cpu/nohz_full"] = tickless
    assert advice in scene.others()["kworker/1"]["remedy"]


def test_a_task_that_never_leaves_its_cpu_is_found(scene):
    scene.on(busy_node()).run(1, 2500, 0)
    scene.task("spin", "/system.slice/backup.service", running_on=1)
    assert scene.others()["/system.slice/backup.service"]["seconds"] == 7.5


@pytest.mark.parametrize(("own", "unknown"), [(1.0, []), (0.2, [0.8])])
def test_on_v1_ended_processes_are_the_containers_own_as_far_as_it_counted_them(scene, own, unknown):
    scene.on(busy_node(version=1)).counted["own"] = own
    scene.run(1, 1000, 4242)
    scene.run(2, 50, scene.task("web", scene.web))
    found = scene.others()
    assert found.pop("default/web/app")["seconds"] == 0.05
    assert [it["seconds"] for it in found.values()] == unknown


def test_what_a_full_ring_missed_is_estimated_and_said(scene):
    scene.on(busy_node())
    for _ in range(mmap.PAGESIZE // 16):
        scene.run(1, 10_000 * 16 / mmap.PAGESIZE * 0.25, -1, scene.web)
        scene.run(1, 10_000 * 16 / mmap.PAGESIZE * 0.75, 77, scene.db)
    assert scene.others()["default/web/app"]["seconds"] == pytest.approx(2.5, rel=0.02)
    assert "estimated from 62." in scene.text()


@pytest.mark.parametrize("cgroup_id", [None, 7])
def test_records_are_read_across_the_end_of_the_ring(cgroup_id):
    ring, total = Ring(), 0
    switches = Switches(ring.memory)
    for start in range(0, 1000, 50):
        for at in range(start + 1, start + 51):
            ring.leaves(at * 10, at % 2 * 5, cgroup_id)
        total += switches.drain(9000).get((5, cgroup_id or 0), SimpleNamespace(total_ns=0)).total_ns
    assert (total, switches.missed_ns, switches.finish(9000)) == (4500, 0, 0)


def test_without_the_right_to_trace_the_total_is_still_given(scene):
    scene.on(busy_node()).refusal = errno.EACCES
    scene.counted |= {"own": 5, "busy": 7}
    measurement = scene.report()["measurement"]
    (db,) = measurement["containers"]
    assert (measurement["method"], db["others_seconds"], db["resolution_seconds"]) == ("counters", 2, 0.08)
    assert "run as root" in measurement["notes"][0]


def test_a_container_that_ends_meanwhile_is_left_out(scene, monkeypatch):
    stat = scene.root / scene.on(busy_node()).node.folder(scene.db)[1:] / "cpu.stat"
    pass_time = watch.time.sleep
    monkeypatch.setattr(watch.time, "sleep", lambda seconds: (pass_time(seconds), stat.unlink()))
    measurement = scene.report()["measurement"]
    assert (measurement["containers"], len(measurement["notes"])) == ([], 1)


def test_a_node_without_pinned_containers_is_not_watched(scene):
    report = doctor("--machine", Node().save(scene.root), "--measure", 600)
    assert (report["measurement"], scene.now_ns) == (None, 0)
    assert [it["id"] for it in report["skipped"]] == ["cpu-time-taken"]


def test_a_name_cannot_drive_the_terminal(scene):
    scene.on(busy_node()).run(1, 30, scene.task("\x1b[2J) [red]"))
    assert "\\x1b[2J) [red]" in scene.text()


def test_an_arm_cpus_own_timer_is_not_taken_for_a_device():
    table = "CPU0 CPU4\n 11: 1 5 GICv3 27 Level arch_timer\n 60: 0 2 ITS-MSI 1 Edge nvme0q1\nErr: 0"
    assert watch.count_interrupts(table, CpuSet.parse("4")) == {4: {"arch_timer": 5, "IRQ 60 nvme0q1": 2}}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        *(([value], "a number of seconds from 1 to 600") for value in ("0", "-1", "601", "nan", "10s", "")),
        (["5", "--log", "-"], "--log"),
        (["5", "--node", "worker"], "--node"),
        (["5", "--machine", "cores=8"], "a running machine"),
        (["5", "--machine", "FOLDER"], "a running machine"),
        (["5", "--machine", "CAPTURE"], "a running machine"),
    ],
)
def test_what_cannot_be_measured_is_refused(tmp_path, arguments, problem):
    places = {"FOLDER": str(tmp_path / "node"), "CAPTURE": str(tmp_path / "node.tar.gz")}
    if places.keys() & set(arguments):
        busy_node().save(tmp_path / "node")
        CliRunner().invoke(cpuwarden, ["capture", "--machine", *places.values()])
    result = CliRunner().invoke(cpuwarden, ["doctor", "--measure", *(places.get(it, it) for it in arguments)])
    assert result.exit_code == 2
    assert problem in result.stderr
