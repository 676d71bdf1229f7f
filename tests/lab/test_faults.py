"""What a static kubelet does in each known fault, alone and guarded. `benchmarks/faults.py` reports it.

A cell is written down before anything is asserted of it, and nothing is asserted of the stock kubelet.
"""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from lab.guests import Guest
from lab.layout import OUT
from tests.lab.support.agent import STATE_DIR, Agent
from tests.lab.support.containerd import Containerd, find_container, running_containers
from tests.lab.support.guard import guarded_node, updated_containers
from tests.lab.support.guest import sh, this_guest
from tests.lab.support.kernel import (
    CGROUPS,
    allowed_cpus,
    cgroup_folder,
    cgroup_of,
    cpu_ids,
    read_cgroup,
    set_cpu_online,
    write_cgroup,
)
from tests.lab.support.kubelet import CHECKPOINT, Kubelet, make_narrow_root
from tests.lab.support.pods import (
    MANIFESTS,
    add_pods,
    burstable,
    container,
    first_cpus,
    pinned_pod,
    pod,
    remove_pods,
    start_pods,
    started,
)
from tests.lab.support.waiting import wait_for

# `numa`, but with cgroup v1 and no systemd.
OLD_NODE = Guest("v1", "shell", sockets=2, cores=2, threads=2)
on_v1 = pytest.mark.lab(OLD_NODE, alone=True)
on_v2 = pytest.mark.lab("numa", alone=True)
on_both = pytest.mark.lab(OLD_NODE, "numa", alone=True)
each_side = pytest.mark.parametrize("side", ["stock", "guarded"])

SMT = Path("/sys/devices/system/cpu/smt/control")
USABLE = "0-1,4-7"
PERIOD_S = 2
# The kubelet grants nothing to a static pod that returns while it is ending.
NUMBERS = count()


def record(table, case, side, seen):
    with (OUT / "cells.jsonl").open("a") as cells:
        print(json.dumps([table, case, side, seen]), file=cells)


@pytest.fixture(scope="module")
def containerd():
    return Containerd().start()


@pytest.fixture(scope="module")
def narrow_root():
    make_narrow_root(USABLE)


@contextmanager
def fresh_node(side, **settings):
    kubelet = Kubelet(cpuManagerPolicy="static", cpuManagerReconcilePeriod=f"{PERIOD_S}s", **settings)
    agent = Agent(mode="guard")
    try:
        with kubelet:
            if side == "guarded":
                agent.start()
            try:
                yield kubelet
            finally:
                remove_pods(*(manifest.stem for manifest in MANIFESTS.glob("*.json")))
    finally:
        if agent.is_alive():
            agent.stop()
        CHECKPOINT.unlink(missing_ok=True)
        shutil.rmtree(STATE_DIR, ignore_errors=True)


def cpuset_error(kubelet, failure, name):
    """The kernel's reason, if the kubelet has logged this failure for the pod."""
    # An entry's further lines are indented.
    for entry in re.split(r"\n(?=\S)", kubelet.log()):
        found = re.search(r"cpuset\.cpus: ([a-z ]+)", entry)
        if found and failure in entry and f"{name}-lab" in entry:
            return found[1]
    return None


def try_to_start(kubelet, manifest):
    """The running container or None, and the same in words."""
    name = manifest["metadata"]["name"]
    add_pods(manifest)
    wait_for(lambda: first_cpus(name) or cpuset_error(kubelet, "StartContainer", name), f"a try of {name}")
    if not first_cpus(name):
        return None, f"fails to start: `{cpuset_error(kubelet, 'StartContainer', name)}`"
    return started(name), f"starts on {first_cpus(name)[0]}"


def let_the_kubelet_reconcile():
    time.sleep(4 * PERIOD_S)


@on_v1
@each_side
def test_a_shared_container_has_a_child_cgroup(containerd, side):
    proxy, db = f"proxy{next(NUMBERS)}", f"db{next(NUMBERS)}"
    with fresh_node(side) as kubelet:
        start_pods(pod(proxy))
        shared = started(proxy)
        child = f"{shared.cgroup()}/child"
        (helper,) = set(map(int, read_cgroup(shared.cgroup(), "cgroup.procs").split())) - {shared.pid}
        cgroup_folder(child).mkdir()
        for file in ("cpuset.mems", "cpuset.cpus"):
            write_cgroup(child, file, read_cgroup(shared.cgroup(), file))
        write_cgroup(child, "cgroup.procs", helper)
        start_pods(pinned_pod(db, 2))
        let_the_kubelet_reconcile()

        own, parents, childs = started(db).cpus, shared.cpus, allowed_cpus(helper)
        error = cpuset_error(kubelet, "failed to update container", proxy)
        seen = f"The pinned pod runs on {own}, the shared one on {parents} and its child on {childs}"
        seen += f"; the kubelet logs `{error}`" if error else ""
        record("faults", "A shared container has a child cgroup, on cgroup v1", side, seen)
    if side == "guarded":
        assert (cpu_ids(own) & (cpu_ids(parents) | cpu_ids(childs)), error) == (set(), None)


@on_both
@each_side
def test_the_root_cgroup_lacks_cpus(containerd, narrow_root, side):
    web, db = f"web{next(NUMBERS)}", f"db{next(NUMBERS)}"
    root = f"`cgroupRoot` has only CPUs {USABLE}, on cgroup {this_guest().cgroup}"
    with fresh_node(side, cgroupRoot="/pods") as kubelet:
        shared, seen = try_to_start(kubelet, pod(web))
        record("faults", f"{root}: a shared pod", side, f"It {seen}")

        pinned, seen = try_to_start(kubelet, pinned_pod(db, 2))
        (grant,) = (each["app"] for each in json.loads(CHECKPOINT.read_text())["entries"].values())
        if pinned and shared:
            let_the_kubelet_reconcile()
            seen += f"; later it is on {pinned.cpus} and the shared pod on {shared.cpus}"
        record("faults", f"{root}: a pinned pod (#87522)", side, f"It is granted {grant} and {seen}")
        if side == "guarded":
            own, pool = cpu_ids(pinned.cpus), cpu_ids(shared.cpus)
            assert (len(own), own & pool, own | pool) == (2, set(), cpu_ids(USABLE))


@on_v1
@each_side
def test_smt_is_off_and_the_hosts_processes_are_to_be_gathered(containerd, side):
    """One start of the kubelet serves both. It comes last, for cgroup v1 gives no CPU back to a cpuset."""
    SMT.write_text("off")
    with subprocess.Popen(["sleep", "infinity"]) as loose:
        try:
            assert cgroup_of(loose.pid) == "/"
            with fresh_node(side, cgroupRoot="/", systemCgroups="/system") as kubelet:
                manifest = pod(f"static{next(NUMBERS)}", container(resources=burstable("150m")))
                running, seen = try_to_start(kubelet, manifest)
                record("faults", "SMT is off: a static pod that requests CPU (#91795)", side, f"It {seen}")
                home = cgroup_of(loose.pid)
                seen = f"A process of the top cgroup ends up in `{home}`"
                record("faults", "`systemCgroups: /system`, without systemd (#35214)", side, seen)
        finally:
            loose.kill()
    wait_for(remove_system_cgroups, "the system cgroups to empty")
    if side == "guarded":
        assert (bool(running), home) == (True, "/system")


def remove_system_cgroups():
    """So that the next kubelet must make them again."""
    for hierarchy in CGROUPS.iterdir():
        if (system := hierarchy / "system").exists():
            for pid in (system / "cgroup.procs").read_text().split():
                (hierarchy / "cgroup.procs").write_text(pid)
            # A process can fork, or be on its way out, between the listing and this.
            with suppress(OSError):
                system.rmdir()
    return not any(CGROUPS.glob("*/system"))


@pytest.fixture(scope="module")
def node(containerd):
    node = guarded_node(cpuManagerReconcilePeriod=f"{PERIOD_S}s")
    node.containerd = containerd
    node.start()
    start_pods(pinned_pod("db", 2), pod("web"))
    return node


def reserve_a_granted_cpu(settings):
    settings["reservedSystemCPUs"] = f"0,{max(cpu_ids(started('db').cpus))}"


STRICT = {"strict-cpu-reservation": "true"}
# Each builds on those before it.
CHANGES = {
    "A CPU goes offline": lambda _: set_cpu_online(7, False),
    "SMT is switched off": lambda _: SMT.write_text("off"),
    "SMT is switched on": lambda _: SMT.write_text("on"),
    "`reservedSystemCPUs` grows onto a granted CPU": reserve_a_granted_cpu,
    "The checkpoint is zeroed": lambda _: CHECKPOINT.write_bytes(bytes(200)),
    "The policy becomes `none`": lambda settings: settings.update(cpuManagerPolicy="none"),
    "The policy becomes `static`": lambda settings: settings.update(cpuManagerPolicy="static"),
    "`strict-cpu-reservation` is switched on": lambda it: it.update(cpuManagerPolicyOptions=STRICT),
}


def try_kubelet(kubelet):
    kubelet.launch()
    wait_for(lambda: not kubelet.is_alive() or kubelet.is_ready(), "the kubelet", 180, interval=0.5)
    if kubelet.is_alive():
        return "Starts"
    return f"Exits with {kubelet.process.returncode}" + (", asks for a drain" * ("drain" in kubelet.log()))


def running_pods():
    listed = json.loads(sh("curl", "--silent", "http://127.0.0.1:10255/pods", check=False) or "{}")
    return sum(each["status"].get("phase") == "Running" for each in listed.get("items") or ())


@on_v2
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: "-".join(re.findall(r"\w+", change)))
def test_the_kubelet_restarts_after_a_change(node, change):
    """The agent runs throughout. The first start is a stock one, for the agent has not touched its file."""
    kubelet, before = node.kubelet, set(running_containers())
    workloads = [started("db"), started("web")]
    was = workloads[0].cpus
    kubelet.stop()
    CHANGES[change](kubelet.settings)
    checkpoint = CHECKPOINT.read_bytes()
    record("drains", change, "stock", try_kubelet(kubelet))
    if kubelet.is_alive():
        kubelet.stop()
    else:
        assert CHECKPOINT.read_bytes() == checkpoint

    print(sh("cpuwarden", "agent", "--prepare"))
    earlier = len(updated_containers(node.containerd))
    seen = try_kubelet(kubelet)
    is_static = kubelet.settings["cpuManagerPolicy"] == "static"
    if kubelet.is_alive():
        wait_for(lambda: running_pods() == len(workloads), "the pods to be admitted again")
        if is_static:
            ids = {each.id for each in workloads}
            wait_for(lambda: ids <= set(updated_containers(node.containerd)[earlier:]), "its updates")
    node.agent.finish_pass()
    ended = before - set(running_containers())
    own, pool = (find_container(name).cpus for name in ("db", "web"))
    record("drains", change, "guarded", seen)
    record("drains", change, "ended", len(ended))
    record("drains", change, "pinned", f"{was} → {own}")
    record("drains", change, "shared", pool)

    assert (kubelet.is_alive(), ended) == (True, set())
    if is_static:
        assert (len(cpu_ids(own)), cpu_ids(own) & cpu_ids(pool)) == (2, set())
