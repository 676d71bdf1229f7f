"""The agent guards a stock static kubelet. The tests share one node and build on each other.

The root cgroup lacks CPUs 2-3 at first, as in seeds 002 and 003, and is then widened to make a sound node.
"""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.lab.support.agent import STATE_DIR
from tests.lab.support.containerd import PAUSE, find_container, running_containers
from tests.lab.support.guard import (
    agent_errors,
    cgroups_beneath,
    condition_ids,
    cpuset_errors,
    guarded_node,
    last_update,
    logged,
    reported_cpus,
    updated_containers,
)
from tests.lab.support.guest import reload_systemd, sh, this_guest
from tests.lab.support.host_masks import DEFAULT_MASK, irq_masks, irqs_on
from tests.lab.support.kernel import (
    allowed_cpus,
    cgroup_folder,
    cpu_ids,
    read_cgroup,
    set_cpu_online,
    write_cgroup,
)
from tests.lab.support.kubelet import make_narrow_root
from tests.lab.support.node import cpus_by_container, cpus_of_all_but
from tests.lab.support.pods import (
    RECORDS,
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
from tests.lab.support.watching import CpusetTraffic, nothing_moves

pytestmark = pytest.mark.lab("v2-systemd", full=["v1-systemd", "v1-shell", "v2-shell"], alone=True)
on_each_version = pytest.mark.lab("v2-systemd", "v1-shell", full=True, alone=True)

USABLE = "0-1,4-7"
PINNED = {"db/sound": "1", "db/corrected": "6-7"}
POOL = "0,4-5"
PERIOD_S = 3
RECORD_VARIABLE = 'echo "$CPUWARDEN_CPUS" >$record.told'


@pytest.fixture(scope="module")
def root():
    return make_narrow_root(USABLE)


@pytest.fixture(scope="module")
def node(root):
    node = guarded_node(cgroupRoot="/pods", cpuManagerReconcilePeriod="120s").start()
    start_pods(pod("web"), pod("fraction", container(resources=guaranteed("200m"))))
    return node


@pytest.fixture(scope="module")
def children(node):
    """Processes in child cgroups of a shared container: one follows its parent, and one chose two CPUs."""
    parent = started("web").cgroup()
    if this_guest().cgroup == "v2":
        # A cgroup that hands controllers down may hold no process itself.
        cgroup_folder(f"{parent}/main").mkdir()
        for pid in read_cgroup(parent, "cgroup.procs").split():
            write_cgroup(f"{parent}/main", "cgroup.procs", pid)
        write_cgroup(parent, "cgroup.subtree_control", "+cpuset")
    processes = {}
    for name, cpus in (("following", USABLE), ("choosy", "1,5")):
        child = f"{parent}/{name}"
        cgroup_folder(child).mkdir()
        write_cgroup(child, "cpuset.mems", "0")
        write_cgroup(child, "cpuset.cpus", cpus)
        processes[name] = subprocess.Popen(["sleep", "infinity"])
        write_cgroup(child, "cgroup.procs", processes[name].pid)
    return processes


def cpus_of(processes):
    return {name: allowed_cpus(process.pid) for name, process in processes.items()}


def watchful(name, cpus):
    return container(name, guaranteed(cpus), watch_neighbours=True, script=RECORD_VARIABLE)


def told(pod_name, name="app"):
    return (RECORDS / f"{pod_name}.{name}.told").read_text().strip()


def intruders_at_start(pod_name, name, processes=()):
    """Who else was allowed on its CPUs when its first command ran."""
    masks, owner = neighbours_at_start(pod_name, name), started(pod_name, name)
    others = {each.pid: f"{each.pod}/{each.name}" for each in running_containers() if each != owner}
    others |= {process.pid: "a child cgroup" for process in processes}
    assert {started("web").pid, find_container(pod_name, PAUSE).pid} <= masks.keys()
    own = cpu_ids(masks[owner.pid])
    return {who: masks[pid] for pid, who in others.items() if own & cpu_ids(masks.get(pid, ""))}


def workloads():
    """Without the pause processes, which a stock kubelet does not move."""
    return {name: cpus for name, cpus in cpus_by_container().items() if PAUSE not in name}


def set_root(root, cpus):
    if this_guest().systemd and this_guest().cgroup == "v2":
        sh("systemctl", "set-property", "--runtime", "pods.slice", f"AllowedCPUs={cpus}")
    else:
        write_cgroup(root, "cpuset.cpus", cpus)


def test_seed003_shared_pods_start_inside_the_root_cpuset(node):
    assert [first_cpus("web"), first_cpus("fraction")] == [[USABLE]] * 2
    assert cpus_of_all_but() == {USABLE}
    assert (node.agent.status()["mode"], condition_ids(node.agent)) == ("guard", set())


def test_seed002_a_grant_outside_the_root_is_corrected_and_one_that_holds_is_kept(node, children):
    start_pods(pod("db", watchful("sound", 1), watchful("corrected", 2)))
    reported = reported_cpus()
    assert (reported["db/sound"], reported["db/corrected"]) == ({1}, {2, 3})
    assert {name: first_cpus(*name.split("/")) for name in PINNED} == {k: [v] for k, v in PINNED.items()}
    assert cpus_of_all_but(*PINNED) == {POOL}
    (message,) = wait_for(lambda: node.agent.conditions("grant-corrected"), "the condition")
    assert "corrected: the kubelet granted CPUs 2-3" in message
    assert len(logged("agent", "event=CPUsCorrected")) == 1


@pytest.mark.parametrize("name", ["sound", "corrected"])
def test_a_first_command_finds_nobody_else_on_its_cpus_and_is_told_which_they_are(children, name):
    assert intruders_at_start("db", name, children.values()) == {}
    assert told("db", name) == PINNED[f"db/{name}"]


def test_seed000_child_cgroups_leave_and_the_kubelets_own_updates_succeed(node, children):
    assert cpus_of(children) == {"following": POOL, "choosy": "5"}
    expected = {each.id for each in running_containers() if each.name != PAUSE}
    with nothing_moves():
        node.kubelet.stop()
        earlier = len(updated_containers(node.containerd))
        node.kubelet.settings["cpuManagerReconcilePeriod"] = f"{PERIOD_S}s"
        node.kubelet.start()
        wait_for_value(lambda: set(updated_containers(node.containerd)[earlier:]), expected)
    assert cpus_of(children) == {"following": POOL, "choosy": "5"}
    assert logged("kubelet", "failed to update container") == []
    assert cpuset_errors() == []


def test_neither_a_new_agent_nor_the_kubelet_nor_systemd_undoes_a_correction(node, guest):
    leaves = [path for each in running_containers() for path in cgroups_beneath(each.cgroup())]
    with nothing_moves():
        with CpusetTraffic(*leaves) as traffic:
            node.agent.kill()
            node.agent.start()
            time.sleep(2 * PERIOD_S)
            assert traffic.writes() == {}
        if guest.systemd:
            reload_systemd()


def test_drift_is_repaired(node):
    for victim in (started("fraction"), find_container("web", PAUSE), started("db", "corrected")):
        write_cgroup(victim.cgroup(), "cpuset.cpus", USABLE)
    wait_for_value(lambda: cpus_of_all_but(*PINNED), {POOL})
    wait_for_value(lambda: started("db", "corrected").cpus, "6-7")
    wait_for_value(lambda: node.agent.metric("cpuwarden_drift_repairs_total"), 3)


def test_the_pool_grows_back_with_its_child_cgroups_and_follows_the_root(node, root, children):
    remove_pods("db")
    wait_for_value(cpus_of_all_but, {USABLE})
    wait_for_value(lambda: cpus_of(children), {"following": USABLE, "choosy": "1,5"})
    set_root(root, "0-7")
    wait_for_value(cpus_of_all_but, {"0-7"})
    wait_for_value(lambda: cpus_of(children), {"following": "0-7", "choosy": "1,5"})
    assert (cpuset_errors(), agent_errors()) == ([], [])

    # They would defeat the stock kubelet, which later tests leave to itself.
    for name, process in children.items():
        process.kill()
        process.wait()
        cgroup_folder(f"{started('web').cgroup()}/{name}").rmdir()


def pods_come_and_go_as_on_a_stock_node(earlier, new):
    """The earlier pod was pinned, and `web` and `fraction` were narrowed, while the agent ran."""
    remove_pods(earlier)
    wait_for_value(workloads, {"web/app": "0-7", "fraction/app": "0-7"})
    start_pods(pod(new, container("pinned", guaranteed(3)), container("shared", guaranteed("100m"))))
    assert (first_cpus(new, "pinned"), first_cpus(new, "shared")) == (["1-3"], ["0,4-7"])
    wait_for_value(lambda: (started("web").cpus, started("fraction").cpus), ("0,4-7", "0,4-7"))
    remove_pods(new)
    wait_for_value(workloads, {"web/app": "0-7", "fraction/app": "0-7"})
    assert cpuset_errors() == []


def pin(node, name):
    """Each needs a new name: the kubelet grants nothing to a static pod that returns while it is ending."""
    node.start()
    start_pods(pinned_pod(name, 2))
    wait_for_value(lambda: cpus_of_all_but(f"{name}/app"), {"0,3-7"})
    assert first_cpus(name) == ["1-2"]


def test_after_the_agent_is_killed_pods_come_and_go_and_the_pool_grows_back(node):
    pin(node, "orphan")
    # The kubelet sends only changes, so it would not widen a container that it had never narrowed.
    shared = [started("web"), started("fraction")]
    wait_for_value(lambda: {last_update(node.containerd, each) for each in shared}, {"0,3-7"})
    node.agent.kill()
    pods_come_and_go_as_on_a_stock_node("orphan", "after-kill")


@on_each_version
def test_a_cpu_goes_offline_under_a_running_kubelet(node, root):
    pin(node, "unplugged")
    set_cpu_online(2, False)
    wait_for_value(lambda: (started("unplugged").cpus, cpus_of_all_but("unplugged/app")), ("1,7", {"0,3-6"}))
    assert reported_cpus()["unplugged/app"] == {1, 2}

    set_cpu_online(3, False)
    os.kill(started("fraction").pid, signal.SIGKILL)
    started("fraction", times=2)
    assert first_cpus("fraction")[-1] == "0,4-6"

    for cpu in (2, 3):
        set_cpu_online(cpu, True)
    # Cgroup v1 does not give them back, and the root is the administrator's.
    set_root(root, "0-7")
    wait_for_value(lambda: (started("unplugged").cpus, cpus_of_all_but("unplugged/app")), ("1,7", {"0,2-6"}))
    remove_pods("unplugged")
    wait_for_value(cpus_of_all_but, {"0-7"})
    assert cpuset_errors() == []


@on_each_version
def test_the_host_and_interrupts_leave_and_release_brings_them_back_and_moves_no_container(node):
    originals = irq_masks()
    node.agent.settings |= {"isolateHost": True, "isolateIRQs": True}
    node.agent.write_config()
    pin(node, "isolated")
    wait_for_value(lambda: (allowed_cpus(os.getpid()), DEFAULT_MASK.read_text()), ("0,3-7", "f9\n"))
    wait_for_value(lambda: irqs_on({1, 2}), [])

    before = workloads()
    node.agent.stop()
    print(sh("cpuwarden", "release"))
    assert (allowed_cpus(os.getpid()), irq_masks()) == ("0-7", originals)
    assert workloads() == before
    node.agent.settings |= {"isolateHost": False, "isolateIRQs": False}


@on_each_version
def test_after_the_agent_is_deleted_with_no_release_pods_come_and_go_and_the_pool_grows_back(node):
    node.start()
    wait_for_value(lambda: cpus_of_all_but("isolated/app"), {"0,3-7"})
    node.agent.stop()
    shutil.rmtree(STATE_DIR)
    pods_come_and_go_as_on_a_stock_node("isolated", "after-deletion")


@on_each_version
def test_an_observer_writes_nothing_and_names_what_guarding_would_move(node):
    node.agent.settings["mode"] = "observe"
    pauses = [each for each in running_containers() if each.name == PAUSE]
    above = {str(path) for each in pauses for path in Path(each.cgroup()).parents[:2]}
    with CpusetTraffic(*(each.cgroup() for each in pauses)) as traffic:
        before = {path: read_cgroup(path, "cpuset.cpus") for path in above}
        node.start()
        start_pods(pod("watched", watchful("app", 3)))
        wait_for_value(lambda: len(node.agent.conditions("not-guarded")), 3)
        assert traffic.writes() == {}
    assert {path: read_cgroup(path, "cpuset.cpus") for path in above} == before
    wait_for(
        lambda: all("the pause process of" in each for each in node.agent.conditions("not-guarded")),
        "the kubelet to move the containers",
    )
    assert (find_container("watched", PAUSE).cpus, told("watched")) == ("0-7", "")
    assert (node.agent.status()["mode"], node.agent.metric("cpuwarden_kernel_writes_total")) == ("observe", 0)


@on_each_version
def test_without_nri_it_guards_through_cri_and_says_what_it_cannot_do(node):
    node.containerd.stop()
    node.containerd.nri = False
    node.containerd.start()
    node.agent.settings["mode"] = "guard"
    node.agent.write_config()
    wait_for_value(lambda: cpus_of_all_but("watched/app"), {"0,4-7"})

    start_pods(pinned_pod("unannounced", 1))
    wait_for_value(lambda: cpus_of_all_but("watched/app", "unannounced/app"), {"0,5-7"})
    assert (started("watched").cpus, started("unannounced").cpus) == ("1-3", "4")
    assert (node.agent.status()["runtime"], condition_ids(node.agent)) == ("cri", {"nri-off"})
    assert (cpuset_errors(), agent_errors()) == ([], [])
