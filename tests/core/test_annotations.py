from dataclasses import replace

import pytest

from cpuwarden.core.annotations import KEYS, idle_annotations
from cpuwarden.core.decide import PodRemoved, decide
from cpuwarden.core.pods import Role
from cpuwarden.core.refusal import Reason
from cpuwarden.core.settings import NumaPolicy, NumaScope, PolicyOption
from tests.core.steps import (
    held,
    refused,
    running,
)
from tests.support.builders import (
    CRITICAL,
    H28,
    S8,
    burstable,
    burstable_container,
    container,
    cpus,
    empty_node,
    guaranteed,
    machine,
    pod,
)

ISOLATING = replace(machine(cores=16), isolated=cpus("9-15"))
WHOLE = [PolicyOption.FULL_PCPUS_ONLY]


@pytest.mark.parametrize(("options", "pool"), [([], "0-8"), ([PolicyOption.STRICT_RESERVATION], "2-8")])
def test_isolated_cpus_are_a_pool_of_their_own(options, pool):
    assignments = running(empty_node(ISOLATING, reserved="0-1", options=options), burstable("b"))
    assert str(assignments.allowed("b", "app")) == pool
    assert refused(assignments, guaranteed("plain", 8)).available == (6 if options else 7)
    assignments = running(assignments, guaranteed("a", 7, choices={"isolated": "require"}))
    assert (held(assignments, "a"), str(assignments.allowed("b", "app"))) == ("9-15", pool)


def test_preferring_isolated_cpus_falls_back_and_requiring_them_does_not():
    prefer = {"isolated": "prefer"}
    assignments = running(
        empty_node(ISOLATING), guaranteed("a", 6, choices=prefer), guaranteed("b", 2, choices=prefer)
    )
    assert (held(assignments, "a"), held(assignments, "b")) == ("9-14", "1-2")
    require = guaranteed("c", 2, choices={"isolated": "require"})
    assert "needs 2 isolated CPUs" in refused(assignments, require).problem
    for policy in NumaPolicy:
        assert "isolcpus" in refused(empty_node(numa_policy=policy), require).remedy


def test_the_pod_scope_does_not_ask_one_pool_for_the_whole_pod():
    assignments = empty_node(ISOLATING, numa_policy=NumaPolicy.SINGLE_NUMA_NODE, numa_scope=NumaScope.POD)
    assignments = running(
        assignments, pod("a", container(7), container(2, "aide"), choices={"isolated.app": "require"})
    )
    assert (held(assignments, "a"), held(assignments, "a", "aide")) == ("9-15", "1-2")


@pytest.mark.parametrize("key", ["cpus", "cpus.app"])
def test_a_burstable_pod_may_opt_in_and_a_guaranteed_one_out(key):
    subject = pod(
        "a", burstable_container(0.1, "side", Role.SIDECAR), container(2), choices={key: "exclusive"}
    )
    assert "allowBurstableExclusive" in refused(empty_node(), subject).remedy
    assignments = empty_node(allow_burstable_exclusive=True)
    assignments = running(assignments, subject, guaranteed("b", 2, choices={key: "shared"}))
    assert held(assignments, "a") == "1-2"
    assert str(assignments.allowed("a", "side")) == str(assignments.allowed("b", "app")) == "0,3-7"


def test_a_mixed_container_has_its_own_cpus_and_the_pool():
    subject = guaranteed("a", 2, choices={"cpus": "mixed"})
    assert "allowMixed" in refused(empty_node(), subject).remedy
    assignments = running(empty_node(allow_mixed=True), subject)
    assert str(assignments.allowed("a", "app")) == "0-7"
    assignments = running(assignments, guaranteed("b", 2))
    assert (str(assignments.allowed("a", "app")), held(assignments, "a")) == ("0-2,5-7", "1-2")


def test_a_pod_chooses_its_kind_of_core():
    fast = guaranteed("a", 4, choices={"core-kind": "performance"})
    frugal = guaranteed("b", 2, choices={"core-kind": "efficiency"})
    assignments = running(empty_node(H28, reserved="0-1"), fast, frugal)
    assert (held(assignments, "a"), held(assignments, "b")) == ("2-5", "16-17")
    assert refused(assignments, guaranteed("c", 12, annotations=fast.annotations)).available == 10
    assert held(running(assignments, guaranteed("c", 12)), "c") == "6-15,18-19"
    assert held(running(empty_node(), frugal), "b") == "1-2"


@pytest.mark.parametrize(
    ("options", "smt", "size", "expected"),
    [
        ([], "spread", 3, "1-3"),
        ([], "spread", 5, "1-5"),
        ([], "whole-cores", 2, "1,5"),
        (WHOLE, "any", 3, "1,4-5"),
    ],
)
def test_the_smt_annotation_overrides_the_nodes_options(options, smt, size, expected):
    assignments = running(
        empty_node(S8, options=options, allow_split_cores=True), guaranteed("a", size, choices={"smt": smt})
    )
    assert held(assignments, "a") == expected


def test_whole_cores_are_never_made_of_free_halves():
    assignments = running(empty_node(S8, reserved="0,4"), guaranteed("a", 2, choices={"smt": "spread"}))
    refusal = refused(assignments, guaranteed("b", 4, choices={"smt": "whole-cores"}))
    assert (refusal.reason, refusal.available) == (Reason.SMT_ALIGNMENT, 2)


def test_a_containers_key_overrides_the_pods():
    subject = pod(
        "a", container(2), container(2, "aide"), choices={"cpus": "shared", "cpus.app": "exclusive"}
    )
    assert list(running(empty_node(), subject).pods["a"].grants) == ["app"]


@pytest.mark.parametrize("key", ["cpus", "cpus.app"])
def test_exclusive_needs_whole_cpus(key):
    assert refused(empty_node(), guaranteed("a", 1.5, choices={key: "exclusive"})).remedy == "ask for 1 or 2"


def test_a_pod_wide_choice_spares_a_sidecar_whose_pod_is_not_fully_known():
    subject = pod("a", container(0.1, "side"), choices={"cpus": "exclusive"}, priority=None)
    assert not running(empty_node(), subject).pods["a"].shortfalls


@pytest.mark.parametrize(("kind", "key"), KEYS.items())
@pytest.mark.parametrize("suffix", ["", ".app"])
def test_a_wrong_value_is_refused_with_the_right_ones(kind, key, suffix):
    subject = guaranteed("a", 2, annotations={key + suffix: "yes"})
    refusal = refused(empty_node(), subject)
    assert refusal.reason is Reason.INVALID_ANNOTATION
    assert key + suffix in refusal.problem
    assert all(value in refusal.remedy for value in kind)
    assert running(empty_node(), replace(subject, priority=CRITICAL)).pods["a"].shortfalls == {"app": refusal}
    assert held(running(empty_node(like_kubelet=True), subject), "a") == "1-2"


def test_misspelt_keys_get_a_warning():
    unknown, nameless = idle_annotations(guaranteed("a", 2, choices={"cpu": "shared", "smt.ap": "any"}))
    assert "is not known" in unknown
    assert "names no container" in nameless


@pytest.mark.parametrize("key", ["cpuwarden.io/cpus", "CPUWarden/cpus", "cpu-warden/cpus"])
def test_a_wrong_prefix_gets_a_warning(key):
    subject = guaranteed("a", 2, annotations={key: "shared", "example.com/cpus": "2"})
    assert list(idle_annotations(subject)) == [f"the annotation {key!r} has no effect; write cpuwarden/cpus"]


def test_when_full_shared_runs_at_once_and_is_pinned_when_there_is_room():
    assignments = running(empty_node(min_shared_cpus=4), guaranteed("a", 3))
    assignments = running(assignments, guaranteed("b", 2, choices={"when-full": "shared"}))
    assert assignments.allowed("b", "app") == assignments.shared
    assert "minSharedCPUs" in assignments.pods["b"].shortfalls["app"].problem
    result = decide(assignments, PodRemoved("a"))
    assert (held(result.assignments, "b"), result.assignments.pods["b"].shortfalls) == ("1-2", {})


LOW_LATENCY = {"load-balancing": "disabled", "max-wake-latency-us": "0"}


def test_low_latency_is_asked_for_by_container_and_only_for_cpus_of_its_own():
    choices = {**LOW_LATENCY, "max-wake-latency-us.aide": "20", "load-balancing.aide": "enabled"}
    both = pod("a", container(2), container(1, "aide"), container(0.5, "small"), choices=choices)
    records = running(empty_node(allow_low_latency=True), both).pods["a"].containers
    found = {name: (it.request.load_balanced, it.request.wake_latency_us) for name, it in records.items()}
    assert found == {"app": (False, 0), "aide": (True, 20), "small": (True, None)}
    assert not list(idle_annotations(both))


@pytest.mark.parametrize("key", LOW_LATENCY)
def test_low_latency_needs_the_nodes_consent(key):
    refusal = refused(empty_node(), guaranteed("a", 2, choices={key: LOW_LATENCY[key]}))
    assert key in refusal.problem and "allowLowLatency" in refusal.remedy
    running(empty_node(), guaranteed("a", 2, choices={"load-balancing": "enabled"}))


@pytest.mark.parametrize("value", ["", "-1", "5us", "1.5", "n/a", "1000001", "\u0663", "5\n", "9" * 5000])
def test_a_wrong_wake_latency_is_refused_with_the_right_ones(value):
    wrong = guaranteed("a", 2, choices={"max-wake-latency-us": value})
    assert 'from "0" to "1000000"' in refused(empty_node(allow_low_latency=True), wrong).remedy


def test_a_mixed_container_cannot_do_without_load_balancing():
    mixed = guaranteed("a", 2, choices={"cpus": "mixed", "load-balancing": "disabled"})
    assert "in place of mixed" in refused(empty_node(allow_low_latency=True, allow_mixed=True), mixed).remedy
