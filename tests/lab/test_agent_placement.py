"""The agent beside a real kubelet whose root cgroup lacks CPUs 2-3, as in seeds 002 and 003."""

import subprocess
from pathlib import Path

import pytest

from tests.lab.support.agent import Agent
from tests.lab.support.containerd import PAUSE, RUNC_ROOT, Containerd, find_container, running_containers
from tests.lab.support.guest import sh, this_guest
from tests.lab.support.kernel import (
    allowed_cpus,
    cgroup_folder,
    cgroup_of,
    cpu_ids,
    cpu_quota_us,
    read_cgroup,
    write_cgroup,
)
from tests.lab.support.kubelet import Kubelet, make_narrow_root
from tests.lab.support.node import Node, cpus_by_container, cpus_of_all_but
from tests.lab.support.pods import (
    burstable,
    container,
    first_cpus,
    guaranteed,
    neighbours_at_start,
    pinned_pod,
    pod,
    remove_pods,
    start_pods,
    started,
)
from tests.lab.support.waiting import wait_for, wait_for_value
from tests.lab.support.watching import CpusetTraffic

pytestmark = pytest.mark.lab(
    "v1-systemd", "v2-shell", full=["v1-shell", "v2-systemd", "containerd2", "crun"], alone=True
)

USABLE = "0-1,4-7"
PINNED = "1,4"
REST = "0,5-7"
RESIDENTS = ("best-effort", "burstable", "fraction")
RESERVED_MEMORY = 500 * 2**20


@pytest.fixture(scope="module")
def root():
    return make_narrow_root(USABLE)


@pytest.fixture(scope="module")
def node(root):
    kubelet = Kubelet(cgroupRoot="/pods", systemReserved={"memory": str(RESERVED_MEMORY)})
    sh("cpuwarden", "agent", "--prepare", "--kubelet-config", kubelet.write_config())
    node = Node(Containerd(), kubelet, Agent()).start()
    start_pods(
        pod("best-effort"),
        pod("burstable", container(resources=burstable())),
        pod("fraction", container(resources=guaranteed("200m"))),
    )
    return node


@pytest.fixture(scope="module")
def children(node):
    """Processes in child cgroups of a shared container: one follows its parent, and one chose CPU 7."""
    parent = cgroup_of(started("burstable").pid)
    if this_guest().cgroup == "v2":
        # A cgroup that hands controllers down may hold no process itself.
        cgroup_folder(f"{parent}/main").mkdir()
        for pid in read_cgroup(parent, "cgroup.procs").split():
            write_cgroup(f"{parent}/main", "cgroup.procs", pid)
        write_cgroup(parent, "cgroup.subtree_control", "+cpuset")
    pids = {}
    for name, cpus in (("following", USABLE), ("choosy", "7")):
        child = f"{parent}/{name}"
        cgroup_folder(child).mkdir()
        write_cgroup(child, "cpuset.mems", "0")
        write_cgroup(child, "cpuset.cpus", cpus)
        pids[name] = subprocess.Popen(["sleep", "infinity"]).pid
        write_cgroup(child, "cgroup.procs", pids[name])
    return pids


@pytest.fixture
def tidy(node):
    yield
    node.keep_only(RESIDENTS, USABLE)


def test_seed003_shared_pods_start_inside_the_root_cpuset(node, root):
    assert [first_cpus(name) for name in RESIDENTS] == [[USABLE]] * len(RESIDENTS)
    assert cpus_of_all_but() == {USABLE}
    status = node.agent.status()
    assert (status["usable"], status["shared"], status["reserved"]) == (USABLE, USABLE, "0")
    assert status["enforcement"] == f"cgroup-{this_guest().cgroup}"


def test_seed003_the_allocatable_memory_limit_is_set(node):
    kubepods = str(Path(started("fraction").pod_cgroup("memory")).parent)
    limit = read_cgroup(kubepods, "memory.limit_in_bytes" if this_guest().cgroup == "v1" else "memory.max")
    total = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    assert int(limit) == pytest.approx(total - RESERVED_MEMORY, abs=4096)


class TestWhileAContainerIsPinned:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def pair(cls, node, children):
        # The kubelet starts containers in order, so the helper runs before the agent hears of the app.
        helper = container("helper", guaranteed("500m"))
        start_pods(pod("pair", helper, container("app", guaranteed(2), watch_neighbours=True)))
        # The runtime tells of a start some time after the first instruction.
        wait_for_value(lambda: node.agent.container_status("pair")["state"], "running")
        yield
        node.keep_only(RESIDENTS, USABLE)

    def test_its_first_instruction_has_its_final_cpus(self):
        assert first_cpus("pair") == [PINNED]
        assert started("pair").cpus == PINNED

    def test_all_others_had_left_before_its_first_command(self, children):
        seen = neighbours_at_start("pair")
        others = [each for each in running_containers() if each != started("pair")]
        assert len(others) == 2 * len(RESIDENTS) + 2
        assert {each: seen[each.pid] for each in others} == dict.fromkeys(others, REST)
        assert seen[children["following"]] == REST

    def test_no_pause_container_may_run_on_its_cpus(self):
        pauses = {name: find_container(name, PAUSE).cpus for name in (*RESIDENTS, "pair")}
        assert pauses == dict.fromkeys(pauses, REST)

    def test_seed000_r33_child_cgroups_shrink_with_their_container(self, node, children):
        assert started("burstable").cpus == REST
        assert allowed_cpus(children["following"]) == REST
        assert allowed_cpus(children["choosy"]) == "7"
        assert "busy" not in node.agent.log()

    def test_seed003_no_cpuset_names_a_cpu_outside_the_root(self, root):
        assert read_cgroup(root, "cpuset.cpus") == USABLE
        # The kubelet itself writes every CPU to kubepods, the one cgroup directly under the root.
        beneath = list(cgroup_folder(root).glob("*/*/**/cpuset.cpus"))
        assert len(beneath) > 2 * len(RESIDENTS)
        assert [file for file in beneath if cpu_ids(file.read_text().strip()) - cpu_ids(USABLE)] == []

    def test_only_the_pinned_container_and_its_pod_lose_their_quota(self):
        app = started("pair")
        assert app.quota_us is None
        wait_for_value(lambda: cpu_quota_us(app.pod_cgroup("cpu")), None)
        assert started("pair", "helper").quota_us == 50_000
        assert cpu_quota_us(started("fraction").pod_cgroup("cpu")) == 20_000

    def test_it_has_never_had_a_quota(self):
        # The kernel counts periods only while there is one.
        assert "nr_periods 0" in read_cgroup(started("pair").cgroup("cpu"), "cpu.stat").splitlines()

    def test_it_is_told_its_cpus(self):
        assert started("pair").shell("echo $CPUWARDEN_CPUS; cat $CPUWARDEN_CPUS_FILE").split() == [PINNED] * 2

    def test_status_agrees_with_the_kernel(self, node):
        real = {name: cpus for name, cpus in cpus_by_container().items() if not name.endswith(PAUSE)}
        rows = {name: node.agent.container_status(*name.split("/")) for name in real}
        assert {name: row["effective"] for name, row in rows.items()} == real
        assert {name: row["cpus"] for name, row in rows.items()} == real
        assert [name for name, row in rows.items() if row["exclusive"]] == ["pair/app"]
        assert node.agent.metric("cpuwarden_degraded_containers") == 0

    def test_a_widened_cpuset_is_put_back(self, node):
        app = started("pair")
        write_cgroup(app.cgroup(), "cpuset.cpus", USABLE)
        wait_for_value(lambda: node.agent.metric("cpuwarden_drift_repairs_total"), 1)
        assert app.cpus == PINNED


def test_seed000_r33_child_cgroups_follow_their_container_down_and_up(node, children, tidy):
    start_pods(pinned_pod("guest", 2))
    assert allowed_cpus(children["following"]) == REST
    remove_pods("guest")

    wait_for_value(cpus_of_all_but, {USABLE})
    wait_for_value(lambda: allowed_cpus(children["following"]), USABLE)
    assert allowed_cpus(children["choosy"]) == "7"


def test_a_static_pod_that_does_not_fit_runs_shared_until_there_is_room(node, tidy):
    start_pods(pinned_pod("first", 2))
    # The kubelet counts CPUs 2-3 as its own, so it admits this pod.
    start_pods(pinned_pod("second", 4))
    second = started("second")
    assert first_cpus("second") == [REST]
    wait_for_value(lambda: node.agent.container_status("second")["state"], "degraded")

    remove_pods("first")
    wait_for_value(lambda: second.cpus, "1,4-6")
    assert cpus_of_all_but("second/app") == {"0,7"}


def test_an_init_containers_spare_cpus_go_back(node, tidy):
    setup = container("setup", guaranteed(4), stay=False)
    sidecar = container("sidecar", guaranteed(1), restartPolicy="Always")
    start_pods(pinned_pod("staged", 2, initContainers=[setup, sidecar]))

    assert [first_cpus("staged", name) for name in ("setup", "sidecar", "app")] == [["1,4-6"], ["1"], ["4-5"]]
    wait_for_value(lambda: cpus_of_all_but("staged/sidecar", "staged/app"), {"0,6-7"})


# Not crun, which keeps no record of updates.
@pytest.mark.lab("v1-systemd", "v2-shell", full=["v1-shell", "v2-systemd", "containerd2"], alone=True)
def test_a_shared_container_keeps_its_device_and_idle_passes_write_nothing(node, tidy):
    gpu = started("best-effort")
    open_device = "[ -e /dev/gpu ] || mknod /dev/gpu c 1 11; (: >/dev/gpu) && echo opened || echo denied"
    if this_guest().cgroup == "v1":
        # As a GPU's hook does, behind runc's back. On v2 the rules are a BPF program that runc replaces.
        assert gpu.shell(open_device) == "denied"
        write_cgroup(gpu.cgroup("devices"), "devices.allow", "c 1:11 rw")
    # runc saves this file whenever it updates a container, which is when it rewrites device rules.
    runc_state = RUNC_ROOT / gpu.id / "state.json"
    saved_at = runc_state.stat().st_mtime_ns
    qos = str(Path(gpu.pod_cgroup()).parent)
    fence = gpu.cgroup() if this_guest().cgroup == "v1" else qos
    # On v2 systemd writes a slice's cpuset again whenever it touches the unit, and inotify names no writer.
    sole_writer = (this_guest().cgroup, this_guest().init) != ("v2", "systemd")

    with CpusetTraffic(qos, gpu.pod_cgroup(), gpu.cgroup()) as traffic:
        start_pods(pinned_pod("visitor", 2))
        assert gpu.cpus == REST
        remove_pods("visitor")
        wait_for_value(lambda: gpu.cpus, USABLE)
        node.agent.finish_pass()
        writes = traffic.writes()
        if sole_writer:
            assert writes[fence, "cpuset.cpus"] == 2

        node.agent.stop()
        with Agent(cpuManagerReconcilePeriod="50ms") as hasty:
            earlier = traffic.opens(qos, "cpuset.cpus")
            wait_for(lambda: traffic.opens(qos, "cpuset.cpus") >= earlier + 100, "100 passes", 300)
            assert hasty.metric("cpuwarden_kernel_writes_total") == 0
        if sole_writer:
            assert traffic.writes() == writes

    assert runc_state.stat().st_mtime_ns == saved_at
    if this_guest().cgroup == "v1":
        assert gpu.shell(open_device) == "opened"
