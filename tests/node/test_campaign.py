"""The short form of the fault campaign; `make soak` runs the long one."""

import pytest

from cpuwarden.core.cgroups import writes as cpuset_writes
from tests.support.campaign import Campaign


@pytest.mark.parametrize("seed", range(16))
def test_the_guarantees_hold_through_random_operations_and_faults(tmp_path, seed):
    campaign = Campaign(tmp_path, seed)
    campaign.run(60)
    assert campaign.node.kernel.writes


def test_a_kill_as_the_pool_grows_does_not_make_the_old_pool_a_degraded_containers_grant(tmp_path):
    """With this seed the old pool has just as many CPUs as that container asks for."""
    campaign = Campaign(tmp_path, 211)
    campaign.run(232)
    assert campaign.history[-1] == "kill_at_a_write"


def test_a_kill_during_a_growth_that_is_then_withdrawn_moves_nothing(tmp_path):
    """With this seed the saved grant has four CPUs, and the kernel still shows the three asked for."""
    campaign = Campaign(tmp_path, 5)
    campaign.run(34)
    assert campaign.history[-1] == "kill_at_a_write"


def test_the_campaign_notices_writes_in_the_wrong_order(tmp_path_factory, monkeypatch):
    def parents_first(wrong):
        return [], [cpuset_writes.Write(target.cgroup.path, target.cpus) for target in wrong]

    monkeypatch.setattr(cpuset_writes, "_set_in_steps", parents_first)
    with pytest.raises(AssertionError, match="let task"):
        for seed in (3, 7, 11):
            Campaign(tmp_path_factory.mktemp("state"), seed).run(200)


def test_a_child_cgroup_grows_only_after_the_container_whose_old_cpuset_is_in_its_way(tmp_path):
    """With this seed it would otherwise fall back on all of that cpuset, exclusive CPUs included."""
    campaign = Campaign(tmp_path, 273)
    campaign.run(250)
    assert campaign.history[202] == "change_root"
