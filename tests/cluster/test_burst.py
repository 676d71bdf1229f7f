"""500 pods at once onto 50 two-socket nodes, through a real kube-scheduler."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from cpuwarden.cluster.report import REPORTS
from cpuwarden.core.annotations import NUMA_HINT, parse_hint
from cpuwarden.core.decide import PodOffered, decide
from cpuwarden.core.settings import NumaPolicy
from cpuwarden.formats.pods import PODS, read_pod
from tests.cluster.api_objects import manifest, raw
from tests.cluster.control_plane import wait_until
from tests.cluster.stand_in import StandIn, in_background
from tests.support.builders import machine

pytestmark = pytest.mark.cluster

NODES, POD_COUNT = 50, 500
UNBOUND_PODS = f"{PODS}?fieldSelector=spec.nodeName="
NODE = {
    "topology": machine(sockets=2, cores=8, threads=2),
    "reserved": "0,16",
    "numa_policy": NumaPolicy.SINGLE_NUMA_NODE,
}


def mixed_pods():
    """They ask for a little more than the cluster has, so the last places are contested."""
    choose = random.Random(7).choice
    kinds = [
        *[lambda name: manifest(name, choose([1, 2, 2, 4, 4, 6, 8, 10]))] * 4,
        lambda name: manifest(name, choose([2, 4, 6]), choose([1, "500m"])),
        lambda name: manifest(name, choose([2, 4]), init=choose([1, 2])),
        lambda name: manifest(name, choose([2, 4, 8]), annotations={"cpuwarden/smt": "whole-cores"}),
        lambda name: manifest(name, choose(["500m", "1500m"])),
        *[lambda name: manifest(name, choose(["100m", "250m"]), burstable=True)] * 2,
    ]
    return [choose(kinds)(f"pod-{index}") for index in range(POD_COUNT)]


class Burst:
    def __init__(self, cluster, nodes):
        self.cluster, self.nodes = cluster, nodes
        self.sent, self.bound, self.pending = 0, 0, []

    def send(self, pods):
        with ThreadPoolExecutor(4) as pool:
            self.sent += len(list(pool.map(self.cluster.create_pod, pods)))

    def look(self):
        self.pending = [read_pod(raw(item)).pod for item in self.cluster.items(UNBOUND_PODS)]
        self.bound = self.sent - len(self.pending)
        return self

    @property
    def refused(self):
        return {name: refusal for node in self.nodes for name, refusal in node.refused.items()}

    def all_started(self):
        return sum(len(node.assignments.pods) + len(node.refused) for node in self.nodes) == self.bound

    def has_room_for(self, pod):
        return any(not decide(node.assignments, PodOffered(pod)).refusal for node in self.nodes)

    def summary(self):
        pinned = sum(len(node.assignments.exclusive) for node in self.nodes)
        return (
            f"{self.bound} bound, {len(self.refused)} refused by their node, "
            f"{len(self.pending)} pending, {pinned} CPUs granted"
        )


@contextmanager
def waiting_burst(cluster, pods):
    names = [f"node-{index}" for index in range(NODES)]
    nodes = [StandIn(cluster, name, **NODE) for name in names]
    with in_background(*(node.run() for node in nodes)):
        burst = Burst(cluster, nodes)
        burst.send(pods)
        wait_until(
            lambda: set(names) <= {item["metadata"]["name"] for item in cluster.items(REPORTS)}, "reports"
        )
        yield burst


def by_numa(cpus):
    return [len(cpus & zone) for zone in NODE["topology"].numa.values()]


def assert_placed_well(burst):
    def finished():
        return burst.look().all_started() and not any(map(burst.has_room_for, burst.pending))

    wait_until(lambda: burst.refused or finished(), "every pod that a node could hold to start", period_s=2)
    assert burst.refused == {}
    assert burst.pending, "the burst is meant to fill the cluster"
    for node in burst.nodes:
        for uid, assignment in node.assignments.pods.items():
            assert bool(node.assignments.pods[uid].grants) == (NUMA_HINT in assignment.pod.annotations)
            hinted = parse_hint(assignment.pod)
            assert assignment.grants.keys() == hinted.keys() - assignment.finished
            # A node passes over hinted CPUs that would split a core, for others on the same NUMA node.
            assert all(by_numa(cpus) == by_numa(hinted[name]) for name, cpus in assignment.grants.items())


def test_no_bound_pod_is_refused_and_none_waits_that_would_fit(cluster, figure):
    with waiting_burst(cluster, mixed_pods()) as burst, cluster.extender(), cluster.scheduler():
        assert_placed_well(burst)
    figure(f"with the extender: {burst.summary()}")


def test_that_still_holds_when_the_extender_is_killed_in_mid_burst(cluster, figure):
    def arrived():
        return sum(len(node.seen) for node in burst.nodes)

    # The last pods come during the outage, so work is left however fast the first extender is.
    pods, early = mixed_pods(), POD_COUNT * 3 // 5
    with waiting_burst(cluster, pods[:early]) as burst, cluster.scheduler():
        # Leaving the block sends SIGKILL. The nodes lag, so many bound pods are in no report yet.
        with cluster.extender():
            wait_until(lambda: arrived() >= POD_COUNT // 5, "the burst to be under way", period_s=0.02)
        bound_at_kill = burst.look().bound
        burst.send(pods[early:])
        with cluster.extender():
            assert_placed_well(burst)
    assert bound_at_kill < burst.bound, "the kill came too late to prove anything"
    figure(f"with the extender killed after {bound_at_kill} pods: {burst.summary()}")


def test_the_stock_scheduler_alone_fills_the_nodes_by_count(cluster, figure):
    def all_tried():
        return all(item["status"].get("conditions") for item in cluster.items(UNBOUND_PODS))

    with waiting_burst(cluster, mixed_pods()) as burst:
        with cluster.scheduler(with_extender=False):
            wait_until(all_tried, "the scheduler to try every pod", period_s=2)
        wait_until(lambda: burst.look().all_started(), "the nodes to try every pod", period_s=1)
    # How many it misplaces varies, since it breaks ties at random.
    assert burst.bound > POD_COUNT // 2 and burst.pending
    figure(f"stock scheduler alone: {burst.summary()}")
