"""With all isolation on, no movable thread shares exclusive CPUs, and `release` undoes it all."""

import os
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from cpuwarden.linux.idle import ResumeLatencies
from cpuwarden.linux.threads import Threads
from tests.lab.support.daemon import DAEMONS_CGROUP
from tests.lab.support.guard import guarded_node
from tests.lab.support.guest import new_log, reload_systemd, sh
from tests.lab.support.host_masks import irq_masks, irqbalance, irqs_on, unit_cpus
from tests.lab.support.kernel import CGROUPS, allowed_cpus, cgroup_folder, cgroup_of, cpu_ids, read_cgroup
from tests.lab.support.live_node import running
from tests.lab.support.pods import pinned_pod, start_pods, started
from tests.lab.support.threads import all_threads, movable_kernel_threads, strangers_on
from tests.lab.support.waiting import wait_for_value
from tests.support import host_contract

pytestmark = pytest.mark.lab("v2-systemd", "v2-next", "v1-systemd", full=True, alone=True)

ISOLATION = {"isolateHost": True, "isolateIRQs": True, "allowLowLatency": True}
LATENCY = "cpuwarden/max-wake-latency-us"


def latency_file(cpu):
    return Path(f"/sys/devices/system/cpu/cpu{cpu}/power/pm_qos_resume_latency_us")


def latency_limits():
    return {cpu: value for cpu in range(8) if (value := latency_file(cpu).read_text().strip()) != "0"}


@contextmanager
def services(guest):
    """One in a slice of its own, as on EKS, and one in a cgroup that systemd does not know, as on Talos."""
    sh("systemd-run", "--unit=late", "--slice=runtime.slice", "sleep", "infinity")
    folder = cgroup_folder("/podruntime")
    folder.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems") if guest.cgroup == "v1" else ():
        (folder / name).write_text(read_cgroup("/", name))
    with subprocess.Popen(["sleep", "infinity"]) as stray:
        try:
            (folder / "cgroup.procs").write_text(str(stray.pid))
            yield
        finally:
            stray.kill()
    folder.rmdir()
    sh("systemctl", "stop", "runtime.slice")


def assert_alone(cpus, owner, notes):
    """Whatever else remains is bound by the kernel, and `status` names it."""

    def unexplained():
        listed = "".join(note for note in notes() if "lets nobody move" in note)
        return [it for it in strangers_on(cpu_ids(cpus), owner) if not (it.bound and family(it) in listed)]

    wait_for_value(unexplained, [])
    remaining = Counter(map(family, strangers_on(cpu_ids(cpus), owner)))
    new_log("threads").write_text(f"of {len(all_threads())} threads, these remain on {cpus}: {remaining}\n")


def assert_only_fixed_interrupts_remain(conditions):
    """A guest's disks have a managed interrupt on each CPU."""
    assert list(conditions) == []
    assert irqs_on({1, 2}) == []


def family(thread):
    return re.match(r"kworker/[uR]|irq/|.*", thread.name)[0]


@contextmanager
def everything_restored():
    threads, irqs, limits = movable_kernel_threads(), irq_masks(), latency_limits()
    homes = cgroup_of(1), cgroup_of(os.getpid())
    yield
    now = movable_kernel_threads()
    assert now == {thread: threads.get(thread, "0-7") for thread in now}
    assert (irq_masks(), latency_limits()) == (irqs, limits)
    assert (cgroup_of(1), cgroup_of(os.getpid())) == homes
    host = (it for it in all_threads() if it.cgroup != DAEMONS_CGROUP and "kubepods" not in it.cgroup)
    assert [it for it in host if not it.kernel and it.cpus != "0-7"] == []
    assert {unit_cpus(unit) for unit in ("runtime.slice", "system.slice", "init.scope")} == {""}


def test_the_real_kernel_keeps_the_fakes_rules():
    tids = {it.name: it.tid for it in all_threads()}
    host_contract.check_kernel_threads(Threads(), movable=tids["oom_reaper"], bound=tids["ksoftirqd/2"])
    host_contract.check_resume_latencies(ResumeLatencies())


@pytest.mark.parametrize("partitions", [False, True])
def test_under_run_with_later_services_a_move_and_a_crash(tmp_path, guest, partitions):
    if partitions and guest.cgroup == "v1":
        pytest.skip("cgroup v1 has no partitions")
    latency_file(2).write_text("100")
    # It stands for a thread that is tied to a NUMA node, or that an administrator has placed.
    kcompactd = next(it.tid for it in all_threads() if it.name == "kcompactd0")
    os.sched_setaffinity(kcompactd, range(5))

    with running(tmp_path, kernelPartitions=partitions, **ISOLATION) as run, everything_restored():
        assert any(it.name == "kswapd0" for it in strangers_on({1, 2}, None))
        pinned = run.start_pod("pinned", 2, {LATENCY: "0"})
        assert (pinned.cpus, latency_limits()) == ("1-2", {1: "n/a", 2: "n/a"})
        owner = cgroup_of(pinned.pid)
        if guest.cgroup == "v2":
            assert (CGROUPS / "cpuset.cpus.effective").read_text() == ("0,3-7\n" if partitions else "0-7\n")
        with services(guest):
            assert_alone("1-2", owner, lambda: run.status().notes)
            assert allowed_cpus(kcompactd) == "0,3-4"
            reload_systemd()
            assert [it for it in strangers_on({1, 2}, owner) if not it.bound] == []
            assert_only_fixed_interrupts_remain(it.message for it in run.status().conditions)

            second = run.start_pod("second", 1, {LATENCY: "20"})
            assert (second.cpus, latency_limits()) == ("3", {1: "n/a", 2: "n/a", 3: "20"})
            run.kill()
            run.start()
            run.remove_pod("pinned")
            wait_for_value(latency_limits, {2: "100", 3: "20"})
            wait_for_value(lambda: allowed_cpus(kcompactd), "0-2,4")
            assert_alone("3", cgroup_of(second.pid), lambda: run.status().notes)

            run.kill()
            print(run.release())
            assert {it.cpus for it in all_threads() if it.name == "sleep"} == {"0-7"}
            assert not (run.state_dir / "undo.json").exists()
    latency_file(2).write_text("0")
    os.sched_setaffinity(kcompactd, range(8))


def test_beside_a_static_kubelet_and_from_a_container_beside_irqbalance(guest):
    node = guarded_node()
    node.agent.settings |= ISOLATION
    with everything_restored(), services(guest):
        node.start()
        start_pods(pinned_pod("pinned", 2, annotations={LATENCY: "20"}))
        pinned = started("pinned")
        assert (pinned.cpus, latency_limits()) == ("1-2", {1: "20", 2: "20"})
        assert_alone("1-2", pinned.cgroup(), lambda: node.agent.status()["notes"])
        assert_only_fixed_interrupts_remain(it["message"] for it in node.agent.status()["conditions"])

        node.agent.kill()
        print(sh("cpuwarden", "release"))
        assert pinned.cpus == "1-2"

    # As in the DaemonSet, irqbalance's socket is only beneath --host-root.
    Path("/host").mkdir()
    hide = 'mount --rbind / /host && mount -t tmpfs none /run/irqbalance && exec "$@" --host-root=/host'
    contained = ["unshare", "--mount", "sh", "-c", hide, "sh"]
    node.agent.command = [*contained, *node.agent.command]
    with irqbalance(banned="7") as banned:
        node.agent.start()
        wait_for_value(banned, "86")
        node.agent.kill()
        sh(*contained, "cpuwarden", "release")
        wait_for_value(banned, "80")
