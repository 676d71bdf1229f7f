"""The allocator against brute force. The rules are stated here afresh, from docs/placement.md."""

import os
import random
from dataclasses import replace
from functools import cache
from itertools import combinations
from math import ceil

import pytest

from benchmarks import placement
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import PodReported, decide
from cpuwarden.core.fit import Checker, check
from cpuwarden.core.pods import Role
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import IsolatedCpus, NumaPolicy, NumaScope, PolicyOption
from tests.support.builders import container, cpus, machine, pod, pools, unplugged
from tests.support.guarantees import assert_guarantees

CASES = int(os.environ.get("CPUWARDEN_PLACEMENT_CASES", "600"))

MACHINES = [
    machine(1, 4, 2, l3=2),
    machine(2, 4),
    machine(2, 3, 2),
    machine(2, 4, 2),
    machine(2, 4, 2, numa=4, l3=4),
    machine(2, 6, numa=4),
    machine(2, 8, numa=8),
    machine(4, 2, 2, numa=2),
    machine(2, 2, 4),
    unplugged(machine(2, 4, 2), "9,14-15"),
    unplugged(machine(2, 4, 2, numa=4), "3,8,11,13"),
    replace(unplugged(machine(2, 4, 2), "10-11,14-15"), efficiency=cpus("2-3,6-7")),
    replace(machine(2, 3, 2), isolated=cpus("2-4,8-10")),
]
ANNOTATIONS = {
    "smt": ["whole-cores", "spread", "any"],
    "numa": [policy.value for policy in NumaPolicy],
    "core-kind": ["performance", "efficiency"],
    "isolated": ["require", "prefer"],
}


def draw(dice):
    """A partly filled node, and a pod that comes close to filling it."""
    topology = dice.choice(MACHINES)
    online = list(topology.online)
    node = pools(
        topology,
        reserved=str(CpuSet.of(dice.sample(online, dice.randint(1, 2)))),
        options=dice.sample(list(PolicyOption), dice.randint(0, 2)),
        numa_policy=dice.choice([*NumaPolicy, NumaPolicy.RESTRICTED, NumaPolicy.SINGLE_NUMA_NODE]),
        numa_scope=dice.choice([*NumaScope, NumaScope.CONTAINER]),
        prefer_closest_numa_nodes=dice.random() < 0.3,
        min_shared_cpus=dice.choice([1, 1, 1, 4]),
        isolated_cpus=dice.choice(list(IsolatedCpus)),
        allow_split_cores=True,
    )
    spare = min(len(node.grantable) - 3, len(node.shareable) - node.min_shared)
    taken = dice.sample(list(node.grantable), dice.randint(0, max(spare // 2, 0)))
    others = PodAssignment.from_grants("others", {"app": CpuSet.of(taken)})
    roles = dice.choices([Role.INIT, Role.INIT, Role.SIDECAR], k=dice.choice([0, 0, 1, 2]))
    roles += [Role.APP] * dice.randint(1, 3)
    step = dice.choice([1, node.layout.threads])
    most = max(
        (len(node.grantable) - len(taken)) * 3 // (2 * max(len(roles) - roles.count(Role.INIT), 2) * step), 1
    )
    members = [
        container(
            dice.randint(1, most) * step,
            f"c{place}",
            role,
            devices=dice.choice([[]] * 12 + [[0], [1], [0, 1]]),
        )
        for place, role in enumerate(roles)
    ]
    members += [container(1.5, "fraction")] if dice.random() < 0.2 else []
    choices = {
        key + dice.choice(["", ".c0", ".c1"]): dice.choice(ANNOTATIONS[key])
        for key in dice.sample(list(ANNOTATIONS), dice.choice([0, 0, 1, 2]))
    }
    return Assignments(node, {"others": others}), pod("new", *members, choices=choices)


class Rules:
    """Which placements of a pod are valid."""

    def __init__(self, state, subject):
        self.pools, self.pod = state.pools, subject
        self.settings, self.topology = state.pools.settings, state.pools.topology
        self.grantable = set(state.pools.usable - state.pools.reserved)
        self.free = self.grantable - set(state.exclusive)
        self.shared = set(state.shared)
        self.isolated = set(self.topology.isolated)
        self.nodes = {node: set(members) for node, members in self.topology.numa.items() if members}
        self.cores = [set(core) for core in self.topology.cores]
        self.members = [it for it in subject.containers if it.name != "fraction"]

    def chosen(self, member, key):
        annotations = self.pod.annotations
        return annotations.get(f"cpuwarden/{key}.{member.name}", annotations.get(f"cpuwarden/{key}"))

    def size(self, member):
        return member.resources.requests.millicpu // 1000

    def peak(self, members):
        return max(
            self.size(last) + sum(self.size(it) for it in members[:place] if it.role is not Role.INIT)
            for place, last in enumerate(members)
        )

    def policy(self, member):
        return self.chosen(member, "numa") or self.settings.numa_policy

    def wants_cores(self, member):
        smt = self.chosen(member, "smt")
        return smt == "whole-cores" if smt else PolicyOption.FULL_PCPUS_ONLY in self.settings.options

    def of_kind(self, member):
        slow, kind = set(self.topology.efficiency), self.chosen(member, "core-kind")
        if not slow or not kind:
            return self.grantable
        return self.grantable & slow if kind == "efficiency" else self.grantable - slow

    def suits(self, member, own):
        """All that does not concern NUMA nodes or other containers."""
        asks = self.chosen(member, "isolated")
        borrows = member.role is Role.INIT and any(self.chosen(it, "isolated") for it in self.members)
        if asks == "require":
            sides = [self.isolated]
        elif self.settings.isolated_cpus is IsolatedCpus.ORDINARY or borrows:
            sides = [self.grantable]
        else:
            sides = [self.grantable - self.isolated, self.isolated if asks else set()]
        whole = not self.wants_cores(member) or all(core <= own or not core & own for core in self.cores)
        return whole and own <= self.free & self.of_kind(member) and any(own <= side for side in sides)

    def group(self, member):
        """The containers that are aligned as one."""
        if self.settings.numa_scope is NumaScope.CONTAINER:
            return (member,)

        def sort(it):
            return self.policy(it), self.chosen(it, "isolated"), self.chosen(it, "core-kind")

        return tuple(it for it in self.members if sort(it) == sort(member))

    def aligned(self, group, own):
        first, policy = group[0], self.policy(group[0])
        if policy in ("none", "best-effort"):
            return True
        with_devices = self.pod.containers if self.settings.numa_scope is NumaScope.POD else group
        devices = {node for it in with_devices for node in it.device_nodes if node in self.nodes}
        used = {node for node, members in self.nodes.items() if members & own}
        if policy == "single-numa-node":
            return len(used) == 1 and used <= (devices or used)
        ever = self.of_kind(first)
        apart = self.settings.isolated_cpus is IsolatedCpus.ON_REQUEST
        if own <= self.isolated and (apart or self.chosen(first, "isolated")):
            ever = ever & self.isolated
        elif apart and not own & self.isolated:
            ever = ever - self.isolated
        if any(map(self.wants_cores, group)):
            ever = {cpu for core in self.cores if core <= ever for cpu in core}
        count = self.peak(group)
        sizes = sorted((len(members & ever) for members in self.nodes.values()), reverse=True)
        width = next((n for n in range(len(sizes)) if sum(sizes[:n]) >= count), len(sizes))
        if used <= devices or len(used | devices) <= width:
            return True
        sockets = [set(socket) for socket in self.topology.sockets]
        if PolicyOption.ALIGN_BY_SOCKET not in self.settings.options or len(sockets) > len(self.nodes):
            return False
        spanned = sum(any(socket & self.nodes[node] for node in used | devices) for socket in sockets)
        return spanned <= ceil(width / (len(self.nodes) // len(sockets)))

    def within_limits(self, held):
        enough_shared = len(self.shared - held) >= self.pools.min_shared
        return enough_shared and len(held) * 1000 <= self.pod.requests.millicpu

    def valid(self, grants):
        own = {it: set(grants[it.name]) for it in self.members}
        return (
            all(len(own[it]) == self.size(it) and self.suits(it, own[it]) for it in own)
            and all(
                first.role is Role.INIT or not own[first] & own[later]
                for first, later in combinations(own, 2)
            )
            and all(self.aligned(group, set().union(*map(own.get, group))) for group in map(self.group, own))
            and self.within_limits(set().union(*own.values()))
        )

    def any_valid(self):
        spare = len(self.shared) - self.pools.min_shared + len(self.free & self.isolated)
        if self.peak(self.members) > min(len(self.free), spare):
            return False
        options = {}
        for it in self.members:
            subsets = (own for own in map(set, combinations(self.free, self.size(it))) if self.suits(it, own))
            options[it] = [CpuSet.of(own).mask for own in subsets if self.aligned(self.group(it), own)]
        groups = {it: self.group(it) for it in self.members}
        aligned = cache(lambda leader, mask: self.aligned(groups[leader], set(CpuSet(mask))))
        within_limits = cache(lambda mask: self.within_limits(set(CpuSet(mask))))
        together = {
            frozenset(pair) for pair in combinations(self.members, 2) if pair[0].role is not Role.INIT
        }

        def completes(options, held, unions):
            """Takes the container with the fewest options left, and strikes out what each choice forbids."""
            if not options:
                return True
            member = min(options, key=lambda it: len(options[it]))
            leader = groups[member][0]
            for own in options[member]:
                grown = unions.get(leader, 0) | own
                if within_limits(held | own) and aligned(leader, grown):
                    rest = {
                        it: [mask for mask in masks if not mask & own] if {it, member} in together else masks
                        for it, masks in options.items()
                        if it is not member
                    }
                    if completes(rest, held | own, {**unions, leader: grown}):
                        return True
            return False

        return completes(options, 0, {})


@pytest.mark.parametrize("seed", range(10))
def test_a_pod_is_refused_only_if_it_has_no_valid_placement(seed):
    dice, verdicts = random.Random(seed), set()
    for _ in range(CASES // 10):
        state, subject = draw(dice)
        decision = decide(state, PodReported(subject))
        case = (state.pools.topology, state.pools.settings, state.exclusive, subject, decision.refusal)
        verdicts.add(decision.refusal is None)
        if decision.refusal is None:
            assert_guarantees(decision.assignments)
            assert Rules(state, subject).valid(decision.assignments.pods["new"].grants), case
            continue
        assert not Rules(state, subject).any_valid(), case
        on_an_empty_node = decide(Assignments(state.pools), PodReported(subject))
        assert decision.refusal.permanent == bool(on_an_empty_node.refusal), case
        assert not (decision.refusal.permanent and "wait" in decision.refusal.remedy), case
    assert verdicts == {True, False}


@pytest.mark.parametrize("like_kubelet", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_verdicts_that_are_carried_from_node_to_node_are_each_nodes_own(seed, like_kubelet):
    dice = random.Random(seed)
    state, subject = draw(dice)
    node = state.pools
    if like_kubelet:
        subject = replace(subject, containers=subject.containers[: dice.randint(1, 2)])
        settings = replace(node.settings, options=node.settings.options - {PolicyOption.ALIGN_BY_SOCKET})
        node = derive_pools(node.topology, settings, like_kubelet=True)
    checker = Checker(subject)
    for _ in range(30):
        taken = dice.sample(list(node.grantable - node.isolated), dice.randint(0, len(node.shareable) // 3))
        state = Assignments(node, {"others": PodAssignment.from_grants("others", {"app": CpuSet.of(taken)})})
        assert (checker(state) is None) == (check(state, subject) is None)


def test_on_64_cpus_no_pod_of_the_benchmarks_streams_is_refused_though_it_fits():
    theirs, ours = placement.compare(placement.SINGLE)
    assert (ours["refused, fit"], ours["CPUs beyond"]) == (0, 0)
    assert theirs["refused, fit"] and theirs["CPUs beyond"]
