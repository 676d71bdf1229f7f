"""500 seeded operations and faults on a managed node, with a reboot halfway: `make soak`."""

import pytest

from tests.lab.support.agent_campaign import Campaign

pytestmark = pytest.mark.lab("v2-systemd", alone=True, timeout_s=1500)


@pytest.fixture(scope="module")
def campaign():
    return Campaign.resume()


def test_the_node_is_right_after_each_operation():
    campaign = Campaign("manage", seed=2).begin()
    campaign.run(share=0.5)
    campaign.go_down()


@pytest.mark.lab("v2-systemd", alone=True, after_reboot=True)
def test_after_a_reboot_each_pod_has_the_cpus_that_it_had(campaign):
    before, after = campaign.come_back()
    assert after == before


def test_no_guarantee_breaks_before_or_after_the_reboot(campaign):
    campaign.run(share=1)
    campaign.finish()
