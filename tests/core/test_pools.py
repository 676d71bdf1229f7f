from dataclasses import replace

import pytest

from cpuwarden.core.errors import InputError
from cpuwarden.core.fit import free_exclusive
from cpuwarden.core.pods import Amount
from cpuwarden.core.settings import CpuPolicy, NumaPolicy, PolicyOption
from tests.core.steps import (
    assert_clean_restart,
    held,
    refused,
    running,
)
from tests.support.builders import (
    F8,
    H28,
    MIB,
    N16,
    S8,
    burstable,
    cpus,
    empty_node,
    guaranteed,
    machine,
    pools,
    unplugged,
)

STRICT = [PolicyOption.STRICT_RESERVATION]


@pytest.mark.parametrize(("options", "pool", "exclusive"), [([], "0-1,6-39", 32), (STRICT, "6-19,22-39", 31)])
def test_everything_stays_inside_the_root_cpuset(options, pool, exclusive):
    assignments = empty_node(machine(2, 10, 2), root="0-1,6-39", reserved="0-1,20-21", options=options)
    assert str(assignments.shared) == pool
    assert assignments.pools.allocatable.millicpu == 32_000
    assert free_exclusive(assignments) == exclusive
    assert running(assignments, guaranteed("a", exclusive)).exclusive.isdisjoint(cpus("2-5"))
    assert refused(assignments, guaranteed("a", exclusive + 1)).available == exclusive


def test_an_offline_sibling_does_not_make_a_reserved_core_look_free():
    assignments = running(empty_node(unplugged(S8, "7")), guaranteed("a", 2))
    assert held(assignments, "a") == "1,5"
    assert len(assignments.pools.usable) == 7
    assert_clean_restart(assignments)


def test_one_cpu_and_no_settings_runs_shared_pods():
    assignments = empty_node(unplugged(machine(cores=1, threads=2), "1"), reserved="")
    assert assignments.pools.allocatable.millicpu == 1000
    assert assignments.pools.warnings == ()
    assert str(running(assignments, burstable("a", 0.15, static=True)).shared) == "0"
    assert "none to grant" in refused(assignments, guaranteed("b", 1)).remedy


def test_strict_reservation_keeps_shared_pods_off_reserved_cpus():
    assignments = running(empty_node(reserved="0-1", options=STRICT), burstable("b"))
    assert str(assignments.allowed("b", "app")) == "2-7"
    assert str(running(assignments, guaranteed("a", 2)).allowed("b", "app")) == "4-7"


@pytest.mark.parametrize("topology", [F8, S8, H28, unplugged(S8, "7")])
def test_with_no_reservation_the_first_cpu_is_kept_but_allocatable(topology):
    derived = pools(topology, reserved="", options=STRICT, given=True)
    assert str(derived.reserved) == "0"
    assert derived.shareable == topology.online
    assert derived.allocatable.millicpu == len(topology.online) * 1000
    assert "reserve no usable CPU" in derived.warnings[0]


def test_unusable_reserved_cpus_are_named_and_cost_no_capacity():
    derived = pools(root="2-7", reserved="0-2")
    assert (str(derived.reserved), derived.allocatable.millicpu) == ("2", 5000)
    assert derived.warnings == ("reserved CPUs 0-1 are not usable; choose reservedSystemCPUs from 2-7",)
    assert str(pools(root="2-7", reserved="0-1").reserved) == "2"


def test_allocatable_memory_is_less_the_reservations_and_the_eviction_threshold():
    topology = replace(F8, memory_bytes=1000 * MIB)
    derived = pools(topology, kube_reserved=Amount(0, 200 * MIB), eviction_memory=0.1)
    assert derived.allocatable.memory_bytes == 700 * MIB


def test_a_machine_with_nothing_usable_is_refused_with_each_limit():
    with pytest.raises(InputError, match=r"cpuset is 0-3, allowedCPUs is 4-7"):
        pools(root="0-3", allowed_cpus=cpus("4-7"))


@pytest.mark.parametrize(
    ("topology", "fields", "warning"),
    [
        (F8, {"reserved": "0-7", "options": STRICT}, "stay in it"),
        (F8, {"reserved": "", "kube_reserved": Amount(9000)}, "reserve less"),
        (F8, {"min_shared_cpus": 9}, "lower it"),
        (F8, {"policy": CpuPolicy.NONE, "options": STRICT}, "takes no options"),
        (replace(F8, isolated=cpus("0-7")), {}, "treated as ordinary"),
        (machine(2, numa=1), {"options": [PolicyOption.ALIGN_BY_SOCKET]}, "align-by-socket is ignored"),
    ],
)
def test_a_node_starts_on_impossible_settings_with_a_warning(topology, fields, warning):
    derived = pools(topology, **fields)
    assert derived.shareable
    assert any(warning in text for text in derived.warnings)


@pytest.mark.parametrize(
    ("topology", "fields", "problem"),
    [
        (F8, {"reserved": ""}, "needs a CPU reservation"),
        (F8, {"reserved": "0,9"}, "9 are not online"),
        (machine(9, 1), {"numa_policy": NumaPolicy.BEST_EFFORT}, "9 NUMA nodes"),
    ],
)
def test_like_kubelet_refuses_what_a_node_accepts(topology, fields, problem):
    assert pools(topology, **fields).shareable
    with pytest.raises(InputError, match=problem):
        pools(topology, like_kubelet=True, **fields)


@pytest.mark.parametrize(
    ("topology", "root", "warning"),
    [
        (H28, None, "grant a CPU twice"),
        (unplugged(N16, "3,4"), None, "sockets differ"),
        (F8, "0-5", "hands out CPUs 6-7"),
        (replace(F8, isolated=cpus("7")), None, "isolated CPUs 7"),
    ],
)
def test_like_kubelet_uses_the_whole_machine_and_warns_of_the_harm(topology, root, warning):
    derived = pools(topology, root=root, like_kubelet=True)
    assert derived.shareable == topology.online
    assert warning in derived.warnings[0]
