"""Both migrations on a node with `isolcpus`, a topology policy, a policy option and large init containers.

Node 0 has CPUs 0-5 and node 1 has 6-11 and the device. Siblings are adjacent. One agent runs throughout, with
no settings and no credentials of its own. The tests are one story and run in order.
"""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from lab.guests import Guest
from tests.lab.support import device_plugin
from tests.lab.support.agent import Agent
from tests.lab.support.api_server import PODS, ApiServer
from tests.lab.support.containerd import Containerd, running_containers
from tests.lab.support.daemon import Daemon
from tests.lab.support.guest import sh
from tests.lab.support.kubelet import CHECKPOINT, Kubelet
from tests.lab.support.node import Node, cpus_of_all_but
from tests.lab.support.pods import container, first_cpus, guaranteed, pinned_pod, pod, started
from tests.lab.support.waiting import wait_for, wait_for_value
from tests.lab.support.watching import nothing_moves

ISOLATED = Guest("v2", "systemd", sockets=2, cores=3, threads=2, kernel_args=("isolcpus=2-11",))

pytestmark = pytest.mark.lab(ISOLATED, alone=True, full=True, timeout_s=900)

STATIC = {"cpuManagerPolicy": "static", "cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}
NONE = {"cpuManagerPolicy": "none", "cpuManagerPolicyOptions": None}

plugin = Daemon("device-plugin", sys.executable, device_plugin.__file__)


@pytest.fixture(scope="module")
def api():
    return ApiServer().start()


@pytest.fixture(scope="module")
def node(api):
    settings = {"reservedSystemCPUs": "0-1", "topologyManagerPolicy": "restricted", **STATIC}
    node = Node(Containerd(), Kubelet(f"--kubeconfig={api.kubeconfig}", **settings), Agent()).start()
    register_device()
    api.create_pod(pod("shared"))
    api.create_pod(staged_pod("old"))
    assert started("old").cpus == "2-3"
    started("shared")
    return node


def register_device():
    """A kubelet forgets its plugins when it starts."""
    if plugin.is_alive():
        plugin.kill()
    plugin.launch()
    wait_for(lambda: device_plugin.LISTED in plugin.log(), "the kubelet to list the device")


def staged_pod(name):
    return pinned_pod(name, 2, initContainers=[container("setup", guaranteed(4), stay=False)])


def nic_pod(name):
    limits = {**guaranteed(2)["limits"], device_plugin.RESOURCE: "1"}
    return pod(name, container(resources={"limits": limits}))


@contextmanager
def nothing_restarts_and_these_stay(api, *pinned):
    before = set(running_containers())
    with nothing_moves(only=[started(name) for name in pinned]):
        yield
    assert before <= set(running_containers())
    assert "Failed" not in [each["status"]["phase"] for each in api.request("GET", PODS)["items"]]


def migrate(node, api, settings, mode, checkpoint=None):
    node.kubelet.stop()
    node.kubelet.settings |= settings
    CHECKPOINT.unlink()
    if checkpoint:
        CHECKPOINT.write_text(checkpoint)
    node.kubelet.start()
    wait_for(lambda: node.agent.status()["mode"] == mode and node.agent.is_ready(), f"{mode} mode")
    register_device()
    # Once the kubelet has started a pod, it has also admitted the old ones again.
    api.create_pod(pod(f"after-{mode}"))
    started(f"after-{mode}")


def test_the_dry_run_advises_against_it_while_the_kubelet_aligns_devices_with_cpus(node, api):
    api.create_pod(nic_pod("aligned"))
    assert started("aligned").cpus == "6-7"
    status, said = node.agent.dry_run()
    assert status == 1, said
    assert "devices, such as those of default/aligned" in said
    assert "let the agent guard it" in said

    api.delete_pods("aligned")
    status, said = node.agent.dry_run()
    assert status == 0, said
    assert "default/old/app would keep CPUs 2-3" in said


def test_the_agent_takes_over_a_container_on_isolated_cpus_and_keeps_its_next_instance_there(node, api):
    with nothing_restarts_and_these_stay(api, "old"):
        migrate(node, api, NONE, "manage")
    assert cpus_of_all_but("old/app") == {"0-1"}
    # The agent finds the new kubelet's pod resources API only at its next periodic call.
    wait_for_value(lambda: node.agent.status()["conditions"], [])

    os.kill(started("old").pid, signal.SIGKILL)
    started("old", times=2)
    assert first_cpus("old") == ["2-3", "2-3"]


def test_new_pods_follow_the_kubelets_topology_policy_and_its_last_options(node, api):
    api.create_pod(pinned_pod("odd", 3))
    assert "SMTAlignmentError" in wait_for(lambda: api.waiting_message("odd"), "the refusal", interval=2)
    api.delete_pods("odd")

    # The first node has room again, now that the init container's CPUs have gone back.
    api.create_pod(nic_pod("nic"))
    started("nic")
    assert first_cpus("nic") == ["6-7"]


def test_no_checkpoint_is_given_while_the_kubelet_would_end_pods_for_want_of_free_cores(node, api):
    api.create_pod(staged_pod("new"))
    started("new")
    assert (first_cpus("new", "setup"), first_cpus("new")) == (["8-11"], ["8-9"])
    refused = subprocess.run(["cpuwarden", "status", "-o", "checkpoint"], capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "default/new (under full-pcpus-only" in refused.stderr


def test_the_kubelet_takes_back_a_pod_with_a_large_init_container(node, api):
    api.delete_pods("old")
    wait_for(lambda: not node.agent.container_status("old"), "the agent to forget the pod")
    names = ("nic", "new")
    with nothing_restarts_and_these_stay(api, *names):
        migrate(node, api, STATIC, "guard", sh("cpuwarden", "status", "-o", "checkpoint"))
    assert [started(name).quota_us for name in names] == [None] * 2
    assert node.agent.status()["conditions"] == []

    api.delete_pods("nic")
    # The kubelet counts isolated CPUs as shared, and no fence of the agent's keeps it from that.
    wait_for_value(lambda: started("shared").cpus, "0-7")
