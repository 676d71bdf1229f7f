from dataclasses import replace
from itertools import combinations, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuwarden.core.allocator.index import TopologyIndex
from cpuwarden.core.allocator.numa import NodeSearch
from cpuwarden.core.annotations import format_hint
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.fit import free_exclusive, largest_request
from cpuwarden.core.refusal import Reason
from cpuwarden.core.settings import NumaPolicy, NumaScope, PolicyOption
from tests.core.steps import (
    assert_clean_restart,
    held,
    refused,
    running,
)
from tests.support.builders import (
    N16,
    S8,
    container,
    cpus,
    empty_node,
    guaranteed,
    machine,
    place,
    pod,
    unplugged,
    without,
)

SINGLE, RESTRICTED, BEST_EFFORT = NumaPolicy.SINGLE_NUMA_NODE, NumaPolicy.RESTRICTED, NumaPolicy.BEST_EFFORT


def two_free_on_each_node(policy):
    assignments = running(
        empty_node(N16, reserved="0,8", numa_policy=policy), guaranteed("a", 5), guaranteed("b", 5)
    )
    assert (held(assignments, "a"), held(assignments, "b")) == ("1-5", "9-13")
    return assignments


def nodes_used(assignments, uid):
    return {
        node: len(part)
        for node, members in assignments.pools.topology.numa.items()
        if (part := members & assignments.held(uid, "app"))
    }


def test_the_refusal_gives_each_nodes_free_count():
    assignments = two_free_on_each_node(SINGLE)
    refusal = refused(assignments, guaranteed("c", 4))
    assert refusal.reason is Reason.TOPOLOGY_AFFINITY
    assert "node 0 has 2 free, node 1 has 2 free" in refusal.problem
    assert (free_exclusive(assignments), largest_request(assignments)) == (4, 2)
    assert held(running(without(assignments, "a"), guaranteed("c", 4)), "c") == "1-4"
    assert held(running(two_free_on_each_node(BEST_EFFORT), guaranteed("c", 4)), "c") == "6-7,14-15"


def test_in_whole_core_mode_the_refusal_suggests_a_size_that_fits():
    options = frozenset({PolicyOption.FULL_PCPUS_ONLY})
    assignments = empty_node(machine(2, 2, 2), reserved="0", numa_policy=SINGLE, options=options)
    assignments = without(running(assignments, guaranteed("a", 2), guaranteed("b", 2)), "a")
    assert "ask for at most 2" in refused(assignments, guaranteed("c", 4)).remedy
    assert held(running(assignments, guaranteed("c", 2)), "c")


def test_each_pod_may_choose_its_numa_policy():
    assignments = two_free_on_each_node(SINGLE)
    assert refused(assignments, guaranteed("c", 4, choices={"numa": "single-numa-node"})).available == 2
    assert held(running(assignments, guaranteed("d", 4, choices={"numa": "best-effort"})), "d") == "6-7,14-15"


@pytest.mark.parametrize(
    "topology",
    [replace(N16, numa={**N16.numa, **dict.fromkeys(range(2, 34), NO_CPUS)}), machine(2, 32, 2, numa=16)],
)
@pytest.mark.parametrize("policy", [BEST_EFFORT, RESTRICTED, SINGLE])
def test_many_numa_nodes_need_no_walk_over_their_subsets(topology, policy):
    assignments = running(empty_node(topology, numa_policy=policy), guaranteed("a", 4))
    assert nodes_used(assignments, "a") == {0: 4}


def test_distribution_over_64_nodes_is_even():
    assignments = empty_node(machine(2, 128, 2, numa=64), options=[PolicyOption.DISTRIBUTE_ACROSS_NUMA])
    shares = nodes_used(running(assignments, guaranteed("a", 257)), "a")
    assert (len(shares), set(shares.values())) == (33, {7, 8})


def test_beyond_eight_nodes_a_close_set_is_still_found():
    distances = {a: {b: 10 if a == b else 12 if a % 4 == b % 4 else 32 for b in range(16)} for a in range(16)}
    topology = replace(machine(2, 32, numa=16), distances=distances)
    assignments = empty_node(topology, numa_policy=RESTRICTED, prefer_closest_numa_nodes=True)
    assert set(nodes_used(running(assignments, guaranteed("a", 16)), "a")) == {1, 5, 9, 13}


ELEVEN_NODES = TopologyIndex(machine(11, 1))


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 8), min_size=11, max_size=11),
    st.integers(1, 60),
    st.frozensets(st.integers(0, 10), max_size=2),
    st.booleans(),
)
def test_the_narrowest_set_equals_that_of_a_search_through_all_subsets(room, count, required, closest):
    subsets = (set(nodes) for width in range(1, 12) for nodes in combinations(range(11), width))
    roomy = [nodes for nodes in subsets if required <= nodes and sum(room[node] for node in nodes) >= count]
    best = min(roomy, key=lambda nodes: (len(nodes), sorted(nodes, reverse=True)), default=None)
    assert NodeSearch(ELEVEN_NODES, dict(enumerate(room)), count, required, closest).narrowest() == best


def interleaved():
    halves = (CpuSet.of(range(0, 80, 2)), CpuSet.of(range(1, 80, 2)))
    return replace(machine(2, 20, 2), sockets=halves, numa=dict(enumerate(halves)))


def test_a_pod_that_cannot_be_beside_its_device_is_whole_on_another_node_and_marked():
    assignments = empty_node(interleaved(), reserved="0,1,40,41", numa_policy=BEST_EFFORT)
    assignments = running(assignments, *(pod(name, container(32, devices=[0])) for name in "ab"))
    assert (nodes_used(assignments, "a"), nodes_used(assignments, "b")) == ({0: 32}, {1: 32})
    assert (assignments.remote("a", "app"), assignments.remote("b", "app")) == (
        NO_CPUS,
        assignments.held("b", "app"),
    )
    assert_clean_restart(assignments)


@pytest.mark.parametrize("scope", NumaScope)
@pytest.mark.parametrize("policy", [RESTRICTED, SINGLE])
def test_a_binding_policy_keeps_cpus_beside_the_device_or_refuses(policy, scope):
    assignments = running(
        empty_node(N16, numa_policy=policy, numa_scope=scope), pod("a", container(6, devices=[1]))
    )
    assert held(assignments, "a") == "8-13"
    refusal = refused(assignments, pod("b", container(4, devices=[1])))
    assert "the kubelet's choice of node is final" in refusal.remedy
    assert refusal.available == 2


def test_the_pod_scope_keeps_a_container_that_is_seen_later_on_the_pods_node():
    assignments = running(empty_node(N16, numa_policy=SINGLE, numa_scope=NumaScope.POD), guaranteed("x", 7))
    assignments = without(place(assignments, pod("a", container(2, "first"))), "x")
    assert held(place(assignments, pod("a", container(2, "first"), container(2))), "a") == "10-11"


def test_whole_cores_of_unequal_sizes_come_from_the_node_where_they_add_up():
    topology = unplugged(machine(2, 4, 2), "15")
    assignments = empty_node(topology, numa_policy=SINGLE, options=[PolicyOption.FULL_PCPUS_ONLY])
    assert held(running(assignments, guaranteed("a", 3)), "a") == "4,7,12"


def hinted(assignments, pods):
    for subject in pods:
        assignments = place(assignments, subject)
        yield replace(
            subject, annotations={"cpuwarden/numa-hint": format_hint(assignments.pods[subject.uid].grants)}
        )


def test_hinted_pods_fit_in_any_order():
    empty = empty_node(N16, reserved="0,8", numa_policy=SINGLE)
    pods = [guaranteed(name, size) for name, size in zip("abcd", (5, 4, 3, 2), strict=True)]
    assert place(running(empty, pods[3], pods[2], pods[1]), pods[0]).reason is Reason.TOPOLOGY_AFFINITY
    for order in permutations(hinted(empty, pods)):
        assignments = running(empty, *order)
        assert [held(assignments, name) for name in "abcd"] == ["1-5", "9-12", "13-15", "6-7"]


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        ("app=14-15", "14-15"),
        ("app=8-9", "9-10"),  # CPU 8 is reserved, but the node still has room.
        ("app=7,9", "1-2"),
        ("app=9-15", "1-2"),
        ("app=98-99", "1-2"),
        ("other=9-10", "1-2"),
        ("app=9-", "1-2"),
        (";;==", "1-2"),
    ],
)
def test_a_hint_is_followed_only_as_far_as_it_checks_out(hint, expected):
    assignments = empty_node(N16, reserved="0,8", numa_policy=SINGLE)
    assert held(running(assignments, guaranteed("a", 2, choices={"numa-hint": hint})), "a") == expected


def test_a_device_outranks_a_hint():
    subject = pod("a", container(2, devices=[1]), choices={"numa-hint": "app=1-2"})
    assert running(empty_node(N16, numa_policy=BEST_EFFORT), subject).held("a", "app") <= cpus("8-15")


def test_the_largest_request_respects_whole_cores_and_a_cap():
    assignments = empty_node(S8, options=[PolicyOption.FULL_PCPUS_ONLY])
    assert [largest_request(assignments, at_most=cap) for cap in (None, 5, 1, -1)] == [6, 4, 0, 0]
