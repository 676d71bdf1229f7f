"""500 seeded operations and faults on a guarded node, with a reboot halfway: `make soak`."""

import time

import pytest

from tests.lab.support.agent_campaign import PERIOD_S, Campaign
from tests.lab.support.guard import cgroups_beneath, cpuset_errors, updated_containers
from tests.lab.support.watching import CpusetTraffic, nothing_moves

pytestmark = pytest.mark.lab("v2-systemd", alone=True, timeout_s=1500)


@pytest.fixture(scope="module")
def campaign():
    return Campaign.resume()


def test_the_node_is_right_after_each_operation():
    campaign = Campaign("guard", seed=1).begin()
    campaign.run(share=0.5)
    campaign.go_down()


@pytest.mark.lab("v2-systemd", alone=True, after_reboot=True)
def test_after_a_reboot_each_pod_has_its_grant_and_its_correction(campaign):
    before, after = campaign.come_back()
    assert after == before


def test_no_guarantee_breaks_before_or_after_the_reboot(campaign):
    campaign.run(share=1)
    campaign.finish()
    assert cpuset_errors() == []


def cpuset_writes_during(seconds):
    with nothing_moves(), CpusetTraffic(*cgroups_beneath("/pods.slice/pods-kubepods.slice")) as traffic:
        time.sleep(seconds)
        return traffic.writes()


def test_neither_side_writes_in_a_quiet_minute(campaign):
    node = campaign.node
    # The kubelet still owes its containers the last change of the pool. And at its first call after a
    # daemon-reload, which comes within a minute, systemd writes the files of all slices again.
    time.sleep(60 + 3 * PERIOD_S)
    before = updated_containers(node.containerd), node.agent.metric("cpuwarden_kernel_writes_total")
    guarded = cpuset_writes_during(60)
    assert (updated_containers(node.containerd), node.agent.metric("cpuwarden_kernel_writes_total")) == before

    # Once a minute any kubelet sets the QoS slices' weights, and systemd then writes all their files again.
    node.agent.stop()
    stock = cpuset_writes_during(70)
    assert all(path.endswith(("burstable.slice", "besteffort.slice")) for path, _ in stock)
    assert guarded.items() <= dict.fromkeys(stock, 1).items()
