"""Which of a static kubelet's grants hold, and what takes the place of the others."""

import random
from dataclasses import replace

import pytest

from cpuwarden.core.assignments import DEGRADED, PINNED, WAITING, Assignments
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import KubeletReported, decide
from cpuwarden.core.guard import GuardedPod, guarded_pools
from cpuwarden.core.pods import Amount, Role
from cpuwarden.core.settings import NumaPolicy, PolicyOption, Settings
from tests.support.builders import (
    CRITICAL,
    F8,
    H28,
    N16,
    S8,
    container,
    cpus,
    guaranteed,
    machine,
    pod,
    settings,
    unplugged,
)


def pools(topology=F8, root=None, known=None, **fields):
    return guarded_pools(
        topology, settings(**fields), root and cpus(root), cpus(known or "") or topology.online
    )


def granted(name, grant, *, started=False, pod_fields=None, **fields):
    described = guaranteed(name, len(cpus(grant)), **(pod_fields or {}))
    return GuardedPod(described, {"app": cpus(grant)}, started=frozenset(["app"] * started), **fields)


def follow(on, *reports, before=None, gone=()):
    return decide(before or Assignments(on), KubeletReported(on, reports, gone)).assignments


def held(state):
    return {uid: str(assignment.held) for uid, assignment in state.pods.items()}


def test_grants_that_hold_are_taken_as_they_are_however_badly_they_are_placed():
    state = follow(
        pools(N16, options=[PolicyOption.FULL_PCPUS_ONLY]), granted("a", "1,15"), granted("b", "7-8")
    )
    assert (held(state), str(state.shared)) == ({"a": "1,15", "b": "7-8"}, "0,2-6,9-14")
    assert state.record("a", "app").correction == ""


def test_isolated_cpus_are_granted_and_shared_as_the_kubelet_does():
    state = follow(pools(replace(F8, isolated=cpus("2-3"))), granted("a", "2,4"))
    assert (held(state), str(state.shared)) == ({"a": "2,4"}, "0-1,3,5-7")


@pytest.mark.parametrize(
    ("on", "cause"),
    [
        (pools(root="0-1,3-7"), "CPU 2 is outside the root cgroup's cpuset"),
        (pools(unplugged(F8, "2"), known="0-7"), "CPU 2 is offline"),
        (pools(reserved="0,2"), "CPU 2 is reserved"),
    ],
)
def test_the_part_that_holds_is_kept_and_the_rest_is_what_the_kubelet_would_hand_out_last(on, cause):
    record = follow(on, granted("a", "1-2")).record("a", "app")
    assert (str(record.cpus), str(record.kubelet_cpus), record.correction) == ("1,7", "1-2", cause)


def test_a_replacement_stays_on_the_grants_numa_node_and_takes_whole_cores():
    assert held(follow(pools(N16, root="0-1,3-15"), granted("a", "1-2"))) == {"a": "1,7"}
    assert held(follow(pools(S8, root="0,2-4,6-7"), granted("a", "1,5"))) == {"a": "3,7"}


@pytest.mark.parametrize(
    ("policy", "started", "expected"),
    [(NumaPolicy.NONE, False, "6-7"), (NumaPolicy.NONE, True, "1,7"), (NumaPolicy.BEST_EFFORT, False, "1,7")],
)
def test_a_replacement_spans_numa_nodes_only_to_stay_near_its_memory_or_devices(policy, started, expected):
    on = pools(machine(sockets=2, cores=4), root="0-1,4-7", numa_policy=policy)
    assert held(follow(on, granted("a", "2-3", started=started))) == {"a": expected}


def test_a_correction_never_takes_from_a_grant_that_holds():
    state = follow(pools(root="0-1,4-7"), granted("a", "2-3"), granted("b", "6-7"))
    assert held(state) == {"a": "4-5", "b": "6-7"}


def test_of_a_later_grant_and_a_correction_the_newcomer_moves():
    on, first = pools(root="0-1,4-7"), granted("a", "2-3", started=True)
    state = follow(on, granted("b", "6-7"), first, before=follow(on, first))
    assert held(state) == {"a": "6-7", "b": "4-5"}
    assert state.record("b", "app").correction == "CPUs 6-7 are held by another container"


def test_a_saved_correction_has_the_better_claim_after_a_restart():
    saved = granted("a", "2-3", started=True, corrections={"app": cpus("6-7")})
    state = follow(pools(root="0-1,4-7"), granted("b", "6-7", started=True), saved)
    assert held(state) == {"a": "6-7", "b": "4-5"}


def test_with_no_saved_state_a_correction_is_where_the_kernel_shows_the_container():
    found = granted("a", "2-3", started=True, found={"app": cpus("4-5")})
    assert held(follow(pools(root="0-1,4-7"), found)) == {"a": "4-5"}


def test_a_cpu_that_is_granted_twice_stays_with_the_container_that_runs():
    state = follow(pools(), granted("new", "2-3"), granted("old", "1-2", started=True))
    assert held(state) == {"old": "1-2", "new": "3,7"}


def test_only_containers_that_run_side_by_side_collide_within_a_pod():
    described = pod("a", container(2, "init", Role.INIT), container(2), container(1, "other"))
    grants = {"init": cpus("1-2"), "app": cpus("1-2"), "other": cpus("2")}
    state = follow(pools(), GuardedPod(described, grants, concurrent=frozenset(["app", "other"])))
    assert state.pods["a"].grants == {**grants, "other": cpus("7")}


def test_an_init_containers_replacements_are_handed_on():
    described = pod("a", container(2, "init", Role.INIT), container(2))
    state = follow(pools(root="0-1,4-7"), GuardedPod(described, dict.fromkeys(["init", "app"], cpus("2-3"))))
    assert held(state) == {"a": "6-7"}


@pytest.mark.parametrize(
    ("report", "outcome", "left"),
    [
        (granted("b", "3-4"), WAITING, ""),
        (granted("b", "3-4", started=True), DEGRADED, "3"),
        (granted("b", "3-4", pod_fields={"priority": CRITICAL}), DEGRADED, "3"),
        (granted("b", "3-4", pod_fields={"choices": {"when-full": "shared"}}), DEGRADED, "3"),
    ],
)
def test_with_nothing_to_replace_from_it_waits_or_is_degraded_until_cpus_come_free(report, outcome, left):
    on = pools(root="0-3")
    state = follow(on, granted("a", "1-2"), report)
    record = state.record("b", "app")
    assert (record.state, str(record.cpus)) == (outcome, left)
    assert "CPU 4 is outside the root cgroup's cpuset" in record.shortfall.message
    mended = follow(on, report, before=state, gone=["a"]).record("b", "app")
    assert (mended.state, str(mended.cpus)) == (PINNED, "2-3")


def test_a_container_that_loses_its_whole_correction_goes_back_to_what_holds_of_its_grant():
    report = granted("a", "1-2", started=True)
    state = follow(pools(root="0-1"), report)
    assert held(state) == {"a": "1"}
    record = follow(pools(root="0,2"), report, before=state).record("a", "app")
    assert (record.state, str(record.cpus), record.shortfall.available) == (DEGRADED, "2", 1)


@pytest.mark.parametrize("started", [False, True])
def test_a_grant_that_must_wait_keeps_no_cpu_from_a_smaller_one(started):
    state = follow(pools(root="0-2"), granted("large", "2-4"), granted("small", "5-6", started=started))
    assert held(state) == {"large": "", "small": "1-2"}


def test_a_pod_that_waits_for_its_init_container_holds_nothing_for_its_app():
    described = pod("large", container(3, "init", Role.INIT), container(2))
    large = GuardedPod(described, {"init": cpus("1-3"), "app": cpus("1-2")})
    assert held(follow(pools(root="0-2"), large, granted("small", "5-6"))) == {"large": "", "small": "1-2"}


def test_the_shared_pool_is_held_to_the_usable_cpus_and_is_never_empty():
    assert str(follow(pools(root="0-1,4-7")).shared) == "0-1,4-7"
    state = follow(pools(root="1-2"), granted("a", "1-2", started=True))
    assert (held(state), str(state.shared)) == ({"a": "1"}, "2")


def test_a_cpu_that_the_kubelet_does_not_know_is_not_shared():
    assert str(follow(pools(known="0-5")).shared) == "0-5"


def test_under_strict_reservation_the_kubelet_may_grant_every_other_cpu():
    on = pools(known="1-7", options=[PolicyOption.STRICT_RESERVATION])
    assert str(follow(on, granted("a", "1-2")).shared) == "3-7"
    state = follow(on, granted("a", "1-7"))
    assert (held(state), str(state.shared)) == ({"a": "1-7"}, "0")


def test_a_reservation_by_amount_is_only_a_prediction_and_moves_no_grant():
    on = guarded_pools(F8, Settings(kube_reserved=Amount(500)), None, F8.online)
    assert on.reserved == cpus("0")
    assert held(follow(on, granted("a", "0-1"))) == {"a": "0-1"}


@pytest.mark.parametrize("seed", range(8))
def test_any_grants_end_up_disjoint_usable_and_at_rest(seed):
    draw = random.Random(seed)
    for _ in range(25):
        topology = draw.choice([F8, S8, N16, H28])
        every = list(topology.online)
        root = CpuSet.of(draw.sample(every, draw.randint(2, len(every))))
        on, reports = pools(topology, root=str(root)), []
        state = follow(on)
        for number in range(draw.randint(1, 6)):
            grant = CpuSet.of(draw.sample(every, draw.randint(1, 3)))
            reports.append(granted(f"p{number}", str(grant), started=draw.random() < 0.5))
            before, state = state, follow(on, *reports, before=state)
            assert all(it.held <= state.pods[uid].held for uid, it in before.pods.items())
            sets = [state.shared, *(it.held for it in state.pods.values())]
            assert state.shared and sum(map(len, sets)) == len(CpuSet.union(sets))
            assert CpuSet.union(sets) == root and 0 not in state.exclusive
            assert held(follow(on, *reports, before=state)) == held(state)


@pytest.mark.parametrize("seed", range(8))
def test_running_containers_are_at_rest_after_any_change_of_the_usable_cpus(seed):
    draw = random.Random(seed)
    every = list(F8.online)
    for _ in range(10):
        free = draw.sample(every[1:], 7)
        sizes = [draw.randint(1, 2), draw.randint(1, 2), draw.randint(1, 3)]
        grants = [CpuSet.of(free.pop() for _ in range(size)) for size in sizes]
        reports = [granted(f"p{number}", str(grant), started=True) for number, grant in enumerate(grants)]
        state = follow(pools(), *reports)
        for _ in range(10):
            root = CpuSet.of(draw.sample(every, draw.randint(1, len(every))))
            on = pools(root=str(root))
            state = follow(on, *reports, before=state)
            assert state.shared and state.shared | state.exclusive == root
            assert held(follow(on, *reports, before=state)) == held(state)
