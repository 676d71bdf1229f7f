"""What the guarantees demand of a node, worked out without the product's code and read from /proc."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.lab.support.kernel import allowed_cpus, cpu_ids


@dataclass
class SoakPod:
    """It has one container, whose supervisor always has the container's whole cpuset."""

    name: str
    qos: str
    millicpu: int
    script: str = ""
    pid: int = 0
    supervisor: int = 0
    child: str | None = None
    """Whether its workload is in a child cgroup that is "following" or "choosy"."""
    own: set = field(default_factory=set)
    """The exclusive CPUs that it was last seen on."""

    @property
    def wanted(self):
        return self.millicpu // 1000 if self.qos == "Guaranteed" and self.millicpu % 1000 == 0 else 0

    def runs_as(self, pid):
        self.pid = pid
        self.supervisor = int(Path(f"/proc/{pid}/status").read_text().partition("PPid:")[2].split()[0])


def cpus_of(pid):
    return cpu_ids(allowed_cpus(pid))


def exclusive_cpus(pods, usable, reserved):
    """Each pod's own CPUs, or an AssertionError if the node is not right. The first pod must be shared."""
    masks = {pod.name: cpus_of(pod.supervisor) for pod in pods}
    pool = masks[pods[0].name]
    owned = {name: set() if mask == pool else mask for name, mask in masks.items()}
    parts = [pool, *owned.values()]
    assert set().union(*parts) == usable, f"a CPU of {usable} is lost, or an unusable one is used: {masks}"
    assert sum(map(len, parts)) == len(usable), f"an exclusive CPU is shared: {masks}"
    assert reserved <= pool, f"a reserved CPU of {reserved} has left the pool: {masks}"
    for pod in pods:
        lacking = pod.wanted - len(owned[pod.name])
        assert lacking == 0 or lacking > len(pool - reserved), f"{pod.name} wants {pod.wanted}: {masks}"
        workload, container = cpus_of(pod.pid), masks[pod.name]
        is_right = workload <= container if pod.child == "choosy" else workload == container
        assert is_right, f"the workload of {pod.name} (child cgroup: {pod.child}) is on {workload}: {masks}"
    return owned


def moved_without_need(pod, now, grantable):
    could_keep = pod.own & grantable
    return len(could_keep & now) < min(len(could_keep), pod.wanted)
