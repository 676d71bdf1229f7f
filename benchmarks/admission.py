"""CPU time of one admission, under every option, on empty and on fragmented nodes of 2 to 64 NUMA nodes.

The machines have two sockets and four two-thread cores in each NUMA node. A figure is the slowest of
several request sizes, for one container and for a pod of three, each the median of a few runs.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import NodeReported, PodOffered, PodReported, decide
from cpuwarden.core.fit import check
from cpuwarden.core.pods import Amount, Container, Pod, Resources, Role
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import NumaPolicy, NumaScope, PolicyOption, Settings
from cpuwarden.core.topology import Topology
from cpuwarden.machine.shape import parse_shape

TARGETS_MS = {2: None, 8: None, 16: 5, 64: 25}
RUNS = 3

DEFAULT = Settings(reserved_cpus=CpuSet.of([0]), max_pods=1000)
BEST_EFFORT = replace(DEFAULT, numa_policy=NumaPolicy.BEST_EFFORT)
CLOSEST = replace(BEST_EFFORT, prefer_closest_numa_nodes=True)


def all_settings() -> Iterator[tuple[str, list[Settings]]]:
    """Each option is timed with no topology policy and with the costliest one."""
    for policy in NumaPolicy:
        yield (
            f"topology policy {policy}",
            [replace(DEFAULT, numa_policy=policy, numa_scope=s) for s in NumaScope],
        )
    yield "prefer-closest-numa-nodes", [CLOSEST]
    for option in PolicyOption:
        yield option, [replace(base, options=frozenset([option])) for base in (DEFAULT, CLOSEST)]
    both = frozenset([PolicyOption.FULL_PCPUS_ONLY, PolicyOption.DISTRIBUTE_ACROSS_NUMA])
    yield "whole cores, across NUMA", [replace(base, options=both) for base in (DEFAULT, CLOSEST)]


def machine(nodes: int) -> Topology:
    topology = parse_shape(f"sockets=2,cores={2 * nodes},threads=2,numa={nodes},l3={2 * nodes}")
    half = nodes // 2
    distances = {
        source: {
            target: 10 if source == target else 12 if source // half == target // half else 32
            for target in range(nodes)
        }
        for source in range(nodes)
    }
    return replace(topology, distances=distances)


def pod_asking(count: int) -> Pod:
    amount = Amount(count * 1000, 2**26)
    return Pod("new", "default", "new", (Container("app", Resources(amount, amount)),))


def pod_of_three(count: int) -> Pod:
    """An init container and two apps, which share `count` CPUs."""
    half = count // 4 * 2
    sizes = {"init": (2, Role.INIT), "app": (half, Role.APP), "aide": (count - half, Role.APP)}
    members = (
        replace(pod_asking(size).containers[0], name=name, role=role) for name, (size, role) in sizes.items()
    )
    return Pod("new", "default", "new", tuple(members))


def fragmented(assignments: Assignments) -> Assignments:
    """About a third of the cores are held, each by a pod of its own, and a few of those only by half."""
    dice = random.Random(1)
    for core in assignments.pools.topology.cores[1:]:
        if dice.random() < 1 / 3:
            cpus = core if dice.random() < 0.8 else CpuSet.of([core.lowest])
            assignments = assignments.changed([PodAssignment.from_grants(str(cpus), {"app": cpus})])
    return assignments


def milliseconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(RUNS):
        start = time.process_time()
        for _ in range(repeats):
            work()
        times.append((time.process_time() - start) * 1000 / repeats)
    return statistics.median(times)


def slowest_admission(topology: Topology, settings: Settings) -> float:
    empty = Assignments(derive_pools(topology, settings))
    cpus = len(topology.online)
    sizes = {
        4,
        10,
        26,
        cpus // 8 + 2,
        cpus * 2 // 5,
        cpus // 2 + 1,
        cpus // 2 + 2,
        cpus * 3 // 4 + 2,
        cpus - 14,
    }
    return max(
        milliseconds(partial(decide, assignments, PodOffered(make(size))))
        for assignments in (empty, fragmented(empty))
        for size in sizes
        for make in (pod_asking, pod_of_three)
    )


def print_admissions() -> None:
    machines = {nodes: machine(nodes) for nodes in TARGETS_MS}
    print(f"{'One admission, ms':<36}" + "".join(f"{f'{nodes} nodes':>10}" for nodes in machines))
    for name, variants in all_settings():
        row = [max(slowest_admission(topology, each) for each in variants) for topology in machines.values()]
        print(f"{name:<36}" + "".join(f"{figure:>10.2f}" for figure in row))
    print(f"{'target':<36}" + "".join(f"{target or '':>10}" for target in TARGETS_MS.values()))


def print_other_calls() -> None:
    settings = replace(DEFAULT, numa_policy=NumaPolicy.SINGLE_NUMA_NODE)
    assignments = fragmented(Assignments(derive_pools(parse_shape("sockets=2,cores=16,threads=2"), settings)))
    for verdict, count in (("fits", 8), ("does not fit", 30)):
        cost = milliseconds(partial(check, assignments, pod_asking(count)), repeats=200)
        print(f"The scheduler's check of a two-socket node, for a pod that {verdict}: {cost * 1000:.0f} us")
    assignments = fragmented(Assignments(derive_pools(machine(64), settings)))
    changed = derive_pools(machine(64), replace(settings, max_pods=999))
    cost = milliseconds(partial(decide, assignments, NodeReported(changed)))
    print(f"New settings that move none of {len(assignments.pods)} pinned pods on 64 nodes: {cost:.1f} ms")
    for number in range(250 - len(assignments.pods)):
        assignments = decide(assignments, PodReported(shared_pod(str(number)))).assignments
    for kind, pod in (("shared", shared_pod("new")), ("pinned", pod_asking(2))):
        cost = milliseconds(partial(decide, assignments, PodReported(pod)), repeats=200)
        print(f"A new {kind} pod beside 250 others: {cost * 1000:.0f} us")


def shared_pod(uid: str) -> Pod:
    return Pod(uid, "default", uid, (Container("app"),))


if __name__ == "__main__":
    print_admissions()
    print_other_calls()
