"""Where `cpuwarden run` puts its pods when no `cgroupRoot` says so, and what it leaves behind."""

import subprocess
import sys

import pytest

from tests.lab.support import kernel
from tests.lab.support.guest import reload_systemd, sh
from tests.lab.support.run import administrators_cgroup, expect_cpus, folders_of, new_warden, refusal_of
from tests.lab.support.waiting import wait_for
from tests.support.warden import NOBODY

SCOPE = "/system.slice/cpuwarden-run.scope"


def start_web_and_db(warden):
    warden.pods.add("web")
    warden.pods.add("db", cpu=2)
    warden.start()
    return warden.started("web")[0], *warden.started("db")


@pytest.mark.lab("v1-shell", "v2-shell")
def test_it_stays_beneath_the_cgroup_that_it_was_started_in(guest):
    with administrators_cgroup("/caller", "4-7"), new_warden(enter=folders_of("/caller")) as warden:
        web, db, first_cpus = start_web_and_db(warden)
        assert (first_cpus, kernel.allowed_cpus(web)) == ("5-6", "4,7")
        for controller in ("cpuset", "cpu", "memory"):
            assert kernel.cgroup_of(db, controller).startswith("/caller/kubepods/pod")
        assert warden.stop() == 0
        assert guest.cgroup == "v1" or kernel.read_cgroup("/caller", "cgroup.subtree_control") == ""


@pytest.mark.lab("v2-shell", full=True)
def test_on_v2_it_moves_no_other_process_out_of_its_cgroup_and_uses_affinity_instead():
    with administrators_cgroup("/caller", "4-7"), subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        kernel.write_cgroup("/caller", "cgroup.procs", other.pid)
        with new_warden(enter=folders_of("/caller")) as warden:
            web, _, first_cpus = start_web_and_db(warden)
            assert (first_cpus, kernel.allowed_cpus(web)) == ("5-6", "4,7")
            status = warden.status()
            assert status["enforcement"] == "affinity"
            assert any("holds other processes" in note for note in status["notes"])
            assert kernel.cgroup_of(other.pid) == kernel.cgroup_of(web) == "/caller"


@pytest.mark.lab("v1-systemd", "v2-systemd", full=True)
def test_under_systemd_it_has_a_scope_of_its_own_which_a_restart_takes_over(guest):
    with new_warden() as warden:
        web, db, first_cpus = start_web_and_db(warden)
        assert first_cpus == "1-2"
        assert kernel.cgroup_of(db, "memory").startswith(f"{SCOPE}/")
        warden.kill()
        reload_systemd()
        assert (kernel.allowed_cpus(db), kernel.allowed_cpus(web)) == ("1-2", "0,3-7")

        with new_warden() as stranger:
            assert stranger.start().wait() == 2
            assert "another state directory" in stranger.output

        warden.pods.remove("db")
        warden.pods.remove("web")
        warden.start()
        wait_for(lambda: not list(warden.pods.state_dir.glob("pods/*")), "the adopted pods to end")
        assert not any(map(kernel.is_running, (web, db)))
        warden.pods.add("next", cpu=1)
        assert warden.started("next")[1] == "1"
        assert warden.stop() == 0
        wait_for(lambda: not folders_of(SCOPE), "the scope to go")
        assert not folders_of("/kubepods")


@pytest.mark.lab("v2-systemd", full=True)
@pytest.mark.parametrize(("delegate", "home"), [("no", SCOPE), ("yes", "/system.slice/caller.service")])
def test_as_a_service_it_keeps_within_the_units_limits(delegate, home):
    with new_warden() as warden:
        pods = warden.pods
        pods.add("db", cpu=2)
        limits = (f"Delegate={delegate}", "AllowedCPUs=4-7", "MemoryMax=512M", "CPUQuota=300%")
        command = (sys.executable, "-m", "cpuwarden", "run", pods.folder, "--state-dir", pods.state_dir)
        sh("systemd-run", "--collect", "--unit=caller", *(f"--property={each}" for each in limits), *command)
        try:
            ((db, first_cpus),) = wait_for(lambda: pods.starts("db"), "the pod")
            assert first_cpus == "5-6"
            assert kernel.cgroup_of(db).startswith(f"{home}/kubepods/")
            assert (kernel.read_cgroup(home, "memory.max"), kernel.cpu_quota_us(home)) == (
                "536870912",
                300_000,
            )
        finally:
            sh("systemctl", "stop", "caller", check=False)
            print(sh("journalctl", "--unit=caller", f"--unit={SCOPE.rpartition('/')[2]}", check=False))
        wait_for(lambda: not folders_of(home), "its cgroup to go")


@pytest.mark.lab("v2-systemd", full=True)
def test_an_ordinary_user_gets_exclusive_cpus_by_affinity():
    with new_warden(user=NOBODY) as warden:
        sh("chown", NOBODY, warden.pods.state_dir)
        web, _, first_cpus = start_web_and_db(warden)
        assert (first_cpus, kernel.allowed_cpus(web)) == ("1-2", "0,3-7")
        warden.pods.remove("db")
        expect_cpus(web, "0-7")
        assert warden.stop() == 0


@pytest.mark.lab("v1-systemd", full=True)
def test_a_service_path_is_used_as_given_where_some_hierarchies_lack_it(guest):
    root = "/given.slice/kubelet.service"
    made = [kernel.cgroup_folder(path, "memory") for path in ("/given.slice", root)]
    for folder in made:
        folder.mkdir()
    with new_warden() as warden:
        warden.configure(cgroupRoot=root, cgroupDriver="systemd", reservedSystemCPUs="0")
        _, db, first_cpus = start_web_and_db(warden)
        assert first_cpus == "1-2"
        assert kernel.cgroup_of(db).startswith(f"{root}/kubepods/pod")
        assert warden.stop() == 0
        assert folders_of(root) == [made[1].resolve()]
    for folder in reversed(made):
        folder.rmdir()


@pytest.mark.lab("numa", full=True)
def test_one_numa_node_and_whole_cores():
    """Node 0 has the cores 0-1 and 2-3, and node 1 has 4-5 and 6-7."""
    with new_warden() as warden:
        pods = warden.pods
        pods.add("first", cpu=2)
        warden.start(
            reservedSystemCPUs="0",
            topologyManagerPolicy="single-numa-node",
            cpuManagerPolicyOptions={"full-pcpus-only": "true"},
        )
        assert warden.started("first")[1] == "2-3"
        pods.add("second", cpu=2)
        assert warden.started("second")[1] == "4-5"
        pods.remove("first")
        wait_for(lambda: len(list(pods.state_dir.glob("pods/*"))) == 1, "the first pod to end")
        pods.add("spanning", cpu=4)
        pods.add("odd", cpu=1)
        assert "TopologyAffinityError" in refusal_of(warden, "spanning")
        assert "SMTAlignmentError" in refusal_of(warden, "odd")
        pods.remove("second")
        assert warden.started("spanning")[1] == "4-7"
        assert not pods.starts("odd")
