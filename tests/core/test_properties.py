"""Random histories of pods, hotplug, settings changes, resizes and bad saved state."""

import random
from dataclasses import replace

import pytest

from cpuwarden.core.annotations import KEYS
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import NodeReported, PodRemoved, PodReported, decide
from cpuwarden.core.fit import check, largest_request
from cpuwarden.core.pods import Role
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.request import cpu_request
from cpuwarden.core.settings import IsolatedCpus, NumaPolicy, NumaScope, PolicyOption
from tests.core.steps import (
    admit,
    adopted,
    assert_clean_restart,
    changed,
    saved,
    settled,
)
from tests.support.builders import (
    CRITICAL,
    H28,
    N16,
    S8,
    container,
    cpus,
    finish_init,
    guaranteed,
    machine,
    place,
    pod,
    pools,
    unplugged,
    without,
)
from tests.support.guarantees import assert_guarantees

MACHINES = [
    S8,
    N16,
    H28,
    machine(2, 8, 2, numa=4, l3=8),
    machine(4, 2, 4, numa=2),
    machine(2, 10, 2, numa=10),
    replace(machine(2, 6, 2), isolated=cpus("4-6,16-18")),
]


class History:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.machine = self.topology = dice.choice(MACHINES)
        self.fields = self.draw_settings()
        self.assignments = Assignments(pools(self.topology, **self.fields))
        self.arrivals = 0

    def some_cpus(self, most):
        return CpuSet.of(self.dice.sample(list(self.machine.online), self.dice.randint(0, most)))

    def draw_settings(self):
        dice = self.dice
        return {
            "reserved": str(self.some_cpus(3)),
            "options": dice.sample(list(PolicyOption), dice.randint(0, 2)),
            "numa_policy": dice.choice(list(NumaPolicy)),
            "numa_scope": dice.choice(list(NumaScope)),
            "prefer_closest_numa_nodes": dice.random() < 0.5,
            "min_shared_cpus": dice.choice([1, 1, 4]),
            "allow_split_cores": dice.random() < 0.8,
            "isolated_cpus": dice.choice([None, *IsolatedCpus]),
            "allow_mixed": dice.random() < 0.8,
        }

    def draw_size(self):
        return self.dice.choice([0.5, 1, 2, 2, 4, self.dice.randint(1, len(self.machine.online) * 2 // 3)])

    def draw_pod(self):
        dice = self.dice
        roles = [*dice.choices([Role.INIT, Role.SIDECAR], k=dice.choice([0, 0, 1, 2])), Role.APP]
        members = [
            container(
                self.draw_size(), f"c{index}", role, devices=dice.choice([[], [], [], [0], [1], [0, 1]])
            )
            for index, role in enumerate(roles)
        ]
        annotations = {
            KEYS[kind] + dice.choice(["", ".c0"]): dice.choice(list(kind)).value
            for kind in dice.sample(list(KEYS), dice.choice([0, 0, 1, 3]))
        }
        self.arrivals += 1
        priority = dice.choice([0] * 6 + [CRITICAL])
        return pod(f"p{self.arrivals}", *members, annotations=annotations, priority=priority)

    def add(self):
        newcomer = self.draw_pod()
        placed = place(self.assignments, newcomer)
        assert check(self.assignments, newcomer) == (placed if isinstance(placed, Refusal) else None)
        outcome = admit(self.assignments, newcomer)
        if outcome.refusal:
            assert outcome.refusal.problem and outcome.refusal.remedy
            return
        if not outcome.preempted:
            assert outcome.assignments == placed
        survivors = self.assignments.pods.keys() - {victim.uid for victim in outcome.preempted}
        untouched = survivors - self.assignments.degraded if outcome.preempted else survivors
        assert all(outcome.assignments.pods[uid] is self.assignments.pods[uid] for uid in untouched)
        assert newcomer.critical or not outcome.preempted
        self.assignments = outcome.assignments
        arrived = self.assignments.pods[newcomer.uid]
        if not arrived.shortfalls:
            assert (
                adopted(self.assignments.pools, saved(self.assignments)[-1:]).assignments.pods[newcomer.uid]
                == arrived
            )

    def remove(self):
        if self.assignments.pods:
            self.assignments = without(self.assignments, self.dice.choice(list(self.assignments.pods)))

    def finish_inits(self):
        for uid, assignment in self.assignments.pods.items():
            for member in assignment.pod.containers:
                if member.role is Role.INIT:
                    self.assignments = finish_init(self.assignments, uid, member.name)
        assert_clean_restart(self.assignments)

    def hotplug(self):
        self.topology = unplugged(self.machine, str(self.some_cpus(4)))
        self.report_node()

    def reconfigure(self):
        self.fields = self.draw_settings()
        self.report_node()

    def resize(self):
        if self.assignments.pods:
            subject = next(iter(self.assignments.pods.values())).pod
            app = replace(subject.containers[-1], resources=container(self.draw_size()).resources)
            resized = replace(subject, containers=(*subject.containers[:-1], app))
            self.assignments = changed(self.assignments, resized).assignments

    def restart_from_nonsense(self):
        reports = saved(self.assignments)
        self.dice.shuffle(reports)
        self.assignments = Assignments(self.assignments.pools)
        self.report_node([replace(it, claims={"c0": self.some_cpus(6), "gone": cpus("1")}) for it in reports])

    def report_node(self, reports=()):
        result = settled(decide(self.assignments, NodeReported(pools(self.topology, **self.fields), reports)))
        assert all(move.cause for move in result.moves)
        self.assignments = result.assignments

    def assert_requests_are_met(self):
        topology = self.assignments.pools.topology
        for assignment in self.assignments.pods.values():
            for member in assignment.pod.containers:
                request, own = (
                    cpu_request(self.assignments.pools, assignment.pod, member),
                    assignment.grants.get(member.name),
                )
                if not request.count or member.name in assignment.finished | assignment.shortfalls.keys():
                    continue
                assert len(own) == request.count
                assert request.isolated != "require" or own <= topology.isolated
                if request.whole_cores:
                    assert all(core <= own or core.isdisjoint(own) for core in topology.cores)
                if request.numa is NumaPolicy.SINGLE_NUMA_NODE:
                    assert any(own <= node for node in topology.numa.values())


@pytest.mark.parametrize("seed", range(100))
def test_the_guarantees_hold_through_any_history(seed):
    history = History(seed)
    events = [history.add] * 6 + [history.remove] * 2
    events += [history.finish_inits, history.hotplug, history.reconfigure, history.resize]
    for event in history.dice.choices([*events, history.restart_from_nonsense], k=30):
        event()
        assert_guarantees(history.assignments)
        history.assert_requests_are_met()


@pytest.mark.parametrize("seed", range(60))
def test_a_placement_that_is_still_valid_never_moves(seed):
    history = History(seed)
    history.fields["min_shared_cpus"] = 1
    history.report_node()
    for _ in range(8):
        history.add()
    assignments = history.assignments
    # Whole cores go, so that no surviving core changes shape, and the pool keeps a CPU.
    cores = [core for core in history.machine.cores if assignments.shared.lowest not in core]
    gone = CpuSet.union(history.dice.sample(cores, 2))
    history.fields |= {
        "reserved": str(assignments.pools.reserved),
        "allowed_cpus": history.machine.online - gone,
    }
    smaller = pools(history.machine, **history.fields)
    forbidden = gone | smaller.reserved
    if smaller.shareable - assignments.exclusive:
        for move in adopted(smaller, saved(assignments)).moves:
            assert move.before & forbidden or move.container in assignments.pods[move.pod.uid].shortfalls


@pytest.mark.parametrize("seed", range(60))
def test_the_largest_request_is_the_largest_that_fits(seed):
    history = History(seed)
    for _ in range(4):
        history.add()
    sizes = range(1, len(history.machine.online) + 1)
    fitting = [
        size for size in sizes if not isinstance(place(history.assignments, guaranteed("x", size)), Refusal)
    ]
    assert largest_request(history.assignments) == max(fitting, default=0)


@pytest.mark.parametrize("seed", range(60))
def test_reports_in_any_order_keep_the_guarantees_and_refuse_only_what_has_not_started(seed):
    history = History(seed)
    dice, state = history.dice, history.assignments
    subjects = [history.draw_pod() for _ in range(5)]
    for _ in range(30):
        subject = dice.choice(subjects)
        order = [member.name for member in subject.containers]
        started = order[: dice.choice([0, dice.randint(0, len(order))])]
        claims = {name: history.some_cpus(4) for name in order if dice.random() < 0.2}
        known = replace(subject, containers=subject.containers[: dice.randint(max(len(started), 1), 4)])
        report = PodReported(known, frozenset(started[:-1]), frozenset(started), claims)
        changed_pools = pools(
            unplugged(history.machine, str(history.some_cpus(3))), **history.draw_settings()
        )
        event = dice.choice([report] * 4 + [PodRemoved(subject.uid), NodeReported(changed_pools, [report])])
        before, decision = state, decide(state, event)
        state = decision.assignments
        assert_guarantees(state)
        if event is report:
            records = state.pods[subject.uid].containers
            waiting = {name for name, record in records.items() if record.state == "waiting"}
            assert bool(waiting) == bool(decision.refusal)
            assert not any(name in started or before.held(subject.uid, name) for name in waiting)
            assert decide(state, report).assignments is state
