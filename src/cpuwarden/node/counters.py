"""Totals since the start, kept whether or not anything scrapes them."""

from collections import Counter
from dataclasses import dataclass, field

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.topology import Topology

# The kubelet's names for the boundaries.
BOUNDARIES = WHOLE_CORES, ONE_NUMA_NODE, ONE_CACHE = "physical_cpu", "numa_node", "uncore_cache"

_MISSED_BOUNDARY = {Reason.SMT_ALIGNMENT: WHOLE_CORES, Reason.TOPOLOGY_AFFINITY: ONE_NUMA_NODE}


@dataclass
class Counters:
    grants: int = 0
    refusals: int = 0
    drift_repairs: int = 0
    writes: int = 0
    aligned: Counter[str] = field(default_factory=Counter)
    alignment_failures: Counter[str] = field(default_factory=Counter)

    def count_grant(self, topology: Topology, cpus: CpuSet) -> None:
        self.grants += 1
        self.aligned[WHOLE_CORES] += all(core <= cpus or core.isdisjoint(cpus) for core in topology.cores)
        self.aligned[ONE_NUMA_NODE] += any(cpus <= node for node in topology.numa.values())
        self.aligned[ONE_CACHE] += any(cpus <= cache for cache in topology.l3)

    def count_refusal(self, refusal: Refusal) -> None:
        self.refusals += 1
        if boundary := _MISSED_BOUNDARY.get(refusal.reason):
            self.alignment_failures[boundary] += 1
