"""Seeded machines, settings and lives of pods, with the pods as the API server would serve them."""

import random
from dataclasses import dataclass, replace

from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.settings import IsolatedCpus, NumaPolicy, NumaScope, PolicyOption
from tests.support.builders import CRITICAL, H28, machine

MACHINES = (
    machine(cores=4),
    machine(cores=8),
    machine(cores=4, threads=2),
    machine(sockets=2, cores=4),
    machine(sockets=2, cores=3, threads=2),
    machine(sockets=2, cores=4, threads=2, numa=4),
    machine(sockets=2, cores=6, numa=4),
    machine(cores=9, numa=3),
    machine(cores=12, l3=3),
    machine(cores=3, threads=4),
    H28,
)
ANNOTATIONS = {
    "cpus": ("exclusive", "shared", "mixed"),
    "smt": ("whole-cores", "spread", "any"),
    "numa": tuple(map(str, NumaPolicy)),
    "core-kind": ("performance", "efficiency"),
    "isolated": ("require", "prefer", "prefer"),
    "when-full": ("wait", "shared"),
    "moves": ("allowed", "never"),
}


@dataclass(frozen=True)
class Spec:
    """Its name is its UID too."""

    name: str
    containers: tuple
    """The name, role and millicpu of each, in start order."""
    guaranteed: bool
    annotations: dict
    priority: int = 0

    @property
    def effective_request(self):
        """In millicpu, the most that its containers ask for at one time."""
        running = peak = 0
        for _, role, millicpu in self.containers:
            peak = max(peak, running + millicpu)
            running += 0 if role == "init" else millicpu
        return peak

    def hinted(self, hint):
        others = {key: value for key, value in self.annotations.items() if key != NUMA_HINT}
        return replace(self, annotations=others | ({NUMA_HINT: hint} if hint else {}))

    def resized(self, name, millicpu):
        return replace(
            self, containers=tuple((*it[:2], millicpu) if it[0] == name else it for it in self.containers)
        )

    def document(self, node=""):
        spec = {"initContainers": [], "containers": [], "priority": self.priority, "nodeName": node}
        for name, role, millicpu in self.containers:
            amounts = {"cpu": f"{millicpu}m", "memory": "64Mi"} if millicpu else {}
            resources = {"requests": amounts, "limits": amounts if self.guaranteed else {}}
            entry = {"name": name, "resources": resources}
            entry |= {"restartPolicy": "Always"} if role == "sidecar" else {}
            spec["containers" if role == "app" else "initContainers"].append(entry)
        names = {"name": self.name, "uid": self.name, "namespace": "default"}
        return {"metadata": {**names, "annotations": self.annotations}, "spec": spec}


class Dice(random.Random):
    def chance(self, share):
        return self.random() < share

    def machine(self):
        topology = self.choice(MACHINES)
        if self.chance(0.2):
            topology = replace(topology, isolated=CpuSet.union(topology.cores[-self.randint(1, 2) :]))
        return topology

    def settings(self, topology):
        """The arguments of `builders.settings`."""
        options = {option for option in PolicyOption if self.chance(0.15)}
        return {
            "reserved": str(self.choice([CpuSet.of([0]), topology.cores[0], topology.cores[1]])),
            "options": options,
            "numa_policy": self.choice([NumaPolicy.NONE, *NumaPolicy]),
            "numa_scope": self.choice(list(NumaScope)),
            "min_shared_cpus": self.choice([1, 1, 1, 2]),
            "isolated_cpus": self.choice([None, *IsolatedCpus]),
            "allow_split_cores": self.chance(0.5),
            "allow_mixed": self.chance(0.5),
            "allow_burstable_exclusive": self.chance(0.5),
        }

    def millicpu(self, topology):
        if self.chance(0.15):
            return self.choice([100, 500, 1500])
        if len(topology.numa) > 1 and self.chance(0.25):
            # Alignment is hardest for what about fills a NUMA node.
            return 1000 * (len(topology.numa[0]) + self.choice([-1, 0, 1]))
        return 1000 * self.choice([1, 1, 2, 2, self.randint(1, len(topology.online) // 2)])

    def pod(self, name, topology):
        roles = self.choices(["init", "init", "sidecar"], k=self.choice([0, 0, 0, 1, 1, 2, 3]))
        roles += ["app"] * self.choice([1, 1, 1, 2])
        guaranteed, idle = self.chance(0.85), self.chance(0.2)
        containers = tuple(
            (f"{role}{place}", role, self.millicpu(topology) if guaranteed or not idle else 0)
            for place, role in enumerate(roles)
        )
        annotations = {"cpuwarden/when-full": "shared"} if self.chance(0.15) else {}
        for key in self.sample(list(ANNOTATIONS), self.choice([0, 0, 0, 1, 1, 2])):
            suffix = f".{self.choice([*containers, ['nobody']])[0]}" if self.chance(0.3) else ""
            values = ("", "Yes", "exclusive ") if self.chance(0.1) else ANNOTATIONS[key]
            annotations[f"cpuwarden/{key}{suffix}"] = self.choice(values)
        if self.chance(0.25):
            annotations[NUMA_HINT] = self._hint(containers, topology)
        priority = self.choices([0, 1000, CRITICAL], [16, 3, 1])[0]
        return Spec(name, containers, guaranteed, annotations, priority)

    def _hint(self, containers, topology):
        """Mostly as many CPUs as each container asks for, strewn to make the pod hold all that it can."""
        if self.chance(0.2):
            return self.choice([";" * 20_000, "app0=0-99999999", "app0=x", "=;=", f"app0={topology.online}"])
        online = list(topology.online)
        return ";".join(
            f"{name}={CpuSet.of(self.sample(online, max(millicpu // 1000, 1)))}"
            for name, _, millicpu in containers
        )
