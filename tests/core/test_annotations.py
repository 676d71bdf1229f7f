from dataclasses import replace

import pytest

from cpuwarden.core.admission import admit
from cpuwarden.core.annotations import KEYS, idle_annotations
from cpuwarden.core.pods import Role
from cpuwarden.core.refusal import Reason
from cpuwarden.core.settings import NumaPolicy, NumaScope, PolicyOption
from tests.core.steps import held, refitted, refused, running
from tests.support.builders import (
    CRITICAL,
    H28,
    S8,
    burstable,
    burstable_container,
    container,
    cpus,
    empty_ledger,
    guaranteed,
    machine,
    pod,
)

ISOLATING = replace(machine(cores=16), isolated=cpus("9-15"))
WHOLE = [PolicyOption.FULL_PCPUS_ONLY]


@pytest.mark.parametrize(("options", "pool"), [([], "0-8"), ([PolicyOption.STRICT_RESERVATION], "2-8")])
def test_r19_isolated_cpus_are_a_pool_of_their_own(options, pool):
    ledger = running(empty_ledger(ISOLATING, reserved="0-1", options=options), burstable("b"))
    assert str(ledger.allowed("b", "app")) == pool
    assert refused(ledger, guaranteed("plain", 8)).available == (6 if options else 7)
    ledger = running(ledger, guaranteed("a", 7, choices={"isolated": "require"}))
    assert (held(ledger, "a"), str(ledger.allowed("b", "app"))) == ("9-15", pool)


def test_preferring_isolated_cpus_falls_back_and_requiring_them_does_not():
    prefer = {"isolated": "prefer"}
    ledger = running(
        empty_ledger(ISOLATING), guaranteed("a", 6, choices=prefer), guaranteed("b", 2, choices=prefer)
    )
    assert (held(ledger, "a"), held(ledger, "b")) == ("9-14", "1-2")
    require = guaranteed("c", 2, choices={"isolated": "require"})
    assert "needs 2 isolated CPUs" in refused(ledger, require).problem
    assert "isolcpus" in refused(empty_ledger(), require).remedy


def test_the_pod_scope_does_not_ask_one_pool_for_the_whole_pod():
    ledger = empty_ledger(ISOLATING, numa_policy=NumaPolicy.SINGLE_NUMA_NODE, numa_scope=NumaScope.POD)
    ledger = running(
        ledger, pod("a", container(7), container(2, "aide"), choices={"isolated.app": "require"})
    )
    assert (held(ledger, "a"), held(ledger, "a", "aide")) == ("9-15", "1-2")


@pytest.mark.parametrize("key", ["cpus", "cpus.app"])
def test_r50_a_burstable_pod_may_opt_in_and_a_guaranteed_one_out(key):
    subject = pod(
        "a", burstable_container(0.1, "side", Role.SIDECAR), container(2), choices={key: "exclusive"}
    )
    assert "allowBurstableExclusive" in refused(empty_ledger(), subject).remedy
    ledger = empty_ledger(allow_burstable_exclusive=True)
    ledger = running(ledger, subject, guaranteed("b", 2, choices={key: "shared"}))
    assert held(ledger, "a") == "1-2"
    assert str(ledger.allowed("a", "side")) == str(ledger.allowed("b", "app")) == "0,3-7"


def test_r51_a_mixed_container_has_its_own_cpus_and_the_pool():
    subject = guaranteed("a", 2, choices={"cpus": "mixed"})
    assert "allowMixed" in refused(empty_ledger(), subject).remedy
    ledger = running(empty_ledger(allow_mixed=True), subject)
    assert str(ledger.allowed("a", "app")) == "0-7"
    ledger = running(ledger, guaranteed("b", 2))
    assert (str(ledger.allowed("a", "app")), held(ledger, "a")) == ("0-2,5-7", "1-2")


def test_r52_a_pod_chooses_its_kind_of_core():
    fast = guaranteed("a", 4, choices={"core-kind": "performance"})
    frugal = guaranteed("b", 2, choices={"core-kind": "efficiency"})
    ledger = running(empty_ledger(H28, reserved="0-1"), fast, frugal)
    assert (held(ledger, "a"), held(ledger, "b")) == ("2-5", "16-17")
    assert refused(ledger, guaranteed("c", 12, annotations=fast.annotations)).available == 10
    assert held(running(ledger, guaranteed("c", 12)), "c") == "6-15,18-19"
    assert held(running(empty_ledger(), frugal), "b") == "1-2"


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
    ledger = running(empty_ledger(S8, options=options), guaranteed("a", size, choices={"smt": smt}))
    assert held(ledger, "a") == expected


def test_whole_cores_are_never_made_of_free_halves():
    ledger = running(empty_ledger(S8, reserved="0,4"), guaranteed("a", 2, choices={"smt": "spread"}))
    refusal = refused(ledger, guaranteed("b", 4, choices={"smt": "whole-cores"}))
    assert (refusal.reason, refusal.available) == (Reason.SMT_ALIGNMENT, 2)


def test_a_containers_key_overrides_the_pods():
    subject = pod(
        "a", container(2), container(2, "aide"), choices={"cpus": "shared", "cpus.app": "exclusive"}
    )
    assert list(admit(empty_ledger(), subject).granted) == ["app"]


@pytest.mark.parametrize("key", ["cpus", "cpus.app"])
def test_exclusive_needs_whole_cpus(key):
    assert (
        refused(empty_ledger(), guaranteed("a", 1.5, choices={key: "exclusive"})).remedy == "ask for 1 or 2"
    )


def test_a_pod_wide_choice_spares_a_sidecar_whose_pod_is_not_fully_known():
    subject = pod("a", container(0.1, "side"), choices={"cpus": "exclusive"}, priority=None)
    assert not running(empty_ledger(), subject).tenants["a"].shortfalls


@pytest.mark.parametrize(("kind", "key"), KEYS.items())
@pytest.mark.parametrize("suffix", ["", ".app"])
def test_a_wrong_value_is_refused_with_the_right_ones(kind, key, suffix):
    subject = guaranteed("a", 2, annotations={key + suffix: "yes"})
    refusal = refused(empty_ledger(), subject)
    assert refusal.reason is Reason.INVALID_ANNOTATION
    assert key + suffix in refusal.problem
    assert all(value in refusal.remedy for value in kind)
    assert running(empty_ledger(), replace(subject, priority=CRITICAL)).tenants["a"].shortfalls == {
        "app": refusal
    }
    assert held(running(empty_ledger(like_kubelet=True), subject), "a") == "1-2"


def test_misspelt_keys_get_a_warning():
    unknown, nameless = idle_annotations(guaranteed("a", 2, choices={"cpu": "shared", "smt.ap": "any"}))
    assert "is not known" in unknown
    assert "names no container" in nameless


@pytest.mark.parametrize("key", ["cpuwarden.io/cpus", "CPUWarden/cpus", "cpu-warden/cpus"])
def test_a_wrong_prefix_gets_a_warning(key):
    subject = guaranteed("a", 2, annotations={key: "shared", "example.com/cpus": "2"})
    assert list(idle_annotations(subject)) == [f"the annotation {key!r} has no effect; write cpuwarden/cpus"]


def test_when_full_shared_runs_at_once_and_is_pinned_when_there_is_room():
    ledger = running(empty_ledger(min_shared_cpus=4), guaranteed("a", 3))
    ledger = running(ledger, guaranteed("b", 2, choices={"when-full": "shared"}))
    assert ledger.allowed("b", "app") == ledger.shared
    assert "minSharedCPUs" in ledger.tenants["b"].shortfalls["app"].problem
    result = refitted(ledger.pools, ledger.without("a").tenants.values())
    assert (held(result.ledger, "b"), result.ledger.tenants["b"].shortfalls) == ("1-2", {})
