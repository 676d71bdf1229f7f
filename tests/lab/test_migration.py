"""The steps of docs/migrating.md, there and back, with the agent as deploy/systemd runs it.

The tests are one story and run in order.
"""

import json
import shutil

import pytest

from lab.layout import CHECKOUT
from tests.lab.support.agent import STATE_DIR
from tests.lab.support.containerd import Containerd, running_containers
from tests.lab.support.guard import updated_containers
from tests.lab.support.guest import reload_systemd, sh, this_guest
from tests.lab.support.kernel import cpu_quota_us
from tests.lab.support.kubelet import CHECKPOINT, Kubelet
from tests.lab.support.node import cpus_of_all_but
from tests.lab.support.pods import (
    burstable,
    container,
    first_cpus,
    guaranteed,
    pinned_pod,
    pod,
    remove_pods,
    start_pods,
    started,
)
from tests.lab.support.waiting import wait_for, wait_for_value
from tests.lab.support.watching import nothing_moves

pytestmark = pytest.mark.lab("v2-systemd", "v1-systemd", "crun", alone=True, full=True, timeout_s=900)

UNITS = ("cpuwarden.service", "cpuwarden-prepare.service")
STATIC = {"cpuManagerPolicy": "static", "cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}
NONE = {"cpuManagerPolicy": "none", "cpuManagerPolicyOptions": None}


@pytest.fixture(scope="module")
def containerd():
    return Containerd().start()


@pytest.fixture(scope="module")
def kubelet(containerd):
    """The stock manager, with a pinned container on CPUs that nobody would choose afresh."""
    stock = Kubelet(**STATIC).start()
    start_pods(pinned_pod("gone", 2), pod("shared", container(resources=burstable())))
    start_pods(pinned_pod("old", 2))
    remove_pods("gone")
    wait_for_value(lambda: started("shared").cpus, "0-2,5-7")
    assert started("old").cpus == "3-4"
    return stock


@pytest.fixture(scope="module", autouse=True)
def stock_quota(kubelet):
    """crun 1.21 turns the kubelet's "no quota" into 1 ms, when it creates a container and at each update."""
    quota_us = started("old").quota_us
    assert quota_us is None or this_guest().runtime == "crun"
    return quota_us


def status():
    return json.loads(sh("cpuwarden", "status", "-o", "json"))


def unit_property(name):
    return sh("systemctl", "show", "--value", f"--property={name}", "cpuwarden").strip()


def restart(kubelet, settings, checkpoint):
    kubelet.stop()
    kubelet.settings |= settings
    CHECKPOINT.unlink()
    if checkpoint:
        CHECKPOINT.write_text(checkpoint)
    kubelet.start()


def mode():
    """None until the agent has looked at the node."""
    said = status()
    return said["mode"] if said["ready"] else None


def test_beside_the_static_policy_the_agent_guards_and_the_dry_run_finds_no_harm(kubelet):
    for unit in UNITS:
        shutil.copy(CHECKOUT / "deploy/systemd" / unit, "/etc/systemd/system")
    with nothing_moves(only=[started("old"), started("shared")]):
        sh("systemctl", "start", *UNITS)
        wait_for_value(mode, "guard")
        said = sh("cpuwarden", "agent", "--dry-run", "--config", "/etc/cpuwarden/conf.d")
    assert "default/old-lab/app would keep CPUs 3-4" in said
    assert cpus_of_all_but("old/app") == {"0-2,5-7"}


def test_an_edited_file_is_not_yet_a_restarted_kubelet(kubelet):
    kubelet.settings |= NONE
    kubelet.write_config()
    sh("systemctl", "restart", "cpuwarden")
    assert wait_for(mode, "the agent") == "guard"


def test_the_agent_takes_over_with_no_pinned_container_moved(kubelet):
    before = set(running_containers())
    restart(kubelet, NONE, checkpoint=None)
    wait_for_value(mode, "manage")
    assert status()["shared"] == "0-2,5-7"
    assert json.loads((STATE_DIR / "state.json").read_text())["kubelet_options"] == ["full-pcpus-only"]
    init = container("setup", guaranteed(2), stay=False)
    start_pods(pod("new", container(resources=guaranteed(2)), initContainers=[init]))
    assert (started("old").cpus, first_cpus("new"), started("shared").cpus) == ("3-4", ["1-2"], "0,5-7")
    assert cpu_quota_us(started("old").pod_cgroup("cpu")) is None
    assert before <= set(running_containers())


def test_the_unit_feeds_its_watchdog():
    first = unit_property("WatchdogTimestampMonotonic")
    wait_for(lambda: unit_property("WatchdogTimestampMonotonic") != first, "a sign of life", interval=3)
    assert (unit_property("ActiveState"), unit_property("NRestarts")) == ("active", "0")


def test_the_kubelet_takes_back_with_no_pinned_container_moved_or_given_a_quota(
    kubelet, containerd, stock_quota
):
    # The runtime's stored spec of a container that was pinned late still has its quota.
    sh("systemctl", "stop", "cpuwarden")
    start_pods(pinned_pod("late", 1))
    late = started("late")
    assert late.quota_us == 100_000
    sh("systemctl", "start", "cpuwarden")
    wait_for_value(lambda: (mode(), late.cpus, late.quota_us), ("manage", "5", None))

    before = set(running_containers())
    with nothing_moves(only=[started("old"), started("new"), late]):
        restart(kubelet, STATIC, sh("cpuwarden", "status", "-o", "checkpoint"))
        wait_for_value(mode, "guard")
        wait_for(lambda: late.id in updated_containers(containerd), "the kubelet's update", interval=1)
        sh("systemctl", "stop", "cpuwarden")
        assert "left the containers' cpusets" in sh("cpuwarden", "release")

        start_pods(pinned_pod("last", 1))
        wait_for_value(lambda: started("shared").cpus, "0,7")
    assert first_cpus("last") == ["6"]
    assert started("new").quota_us is None
    assert {started(name).quota_us for name in ("old", "late")} <= {None, stock_quota}
    assert cpu_quota_us(late.pod_cgroup("cpu")) is None
    assert before <= set(running_containers())


def test_no_fence_is_left_to_keep_the_kubelets_pool_from_growing():
    remove_pods("old", "new")
    wait_for_value(lambda: started("shared").cpus, "0-4,7")
    reload_systemd()
    assert started("shared").cpus == "0-4,7"
