"""What the guarantees demand of a kubelet's node on cgroup v2, read from /proc and the cgroup files."""

from dataclasses import dataclass, field

from tests.lab.support.containerd import PAUSE, Container, running_containers
from tests.lab.support.kernel import cpu_ids, cpu_quota_us, read_cgroup
from tests.lab.support.pods import first_cpus, neighbours_at_start
from tests.lab.support.soak_judge import cpus_of


@dataclass
class NodePod:
    """It has one container. No pod may have CPU 0 to itself, so one that is on it is in the shared pool."""

    name: str
    wanted: int = 0
    quota_us: int | None = None
    """The limit of a shared container."""
    starts: int = 1
    app: Container | None = None
    """None until its latest start has been seen."""
    pause: Container | None = None
    cgroup: str = ""
    child: str | None = None
    """Whether it has a child cgroup that is "following" or "choosy"."""
    child_pid: int = 0
    own: set = field(default_factory=set)
    """The exclusive CPUs that it was last seen on."""
    granted: set = field(default_factory=set)
    """What a static kubelet reports for it."""


def exclusive_cpus(pods, usable, reserved, *, partitions):
    """Each pod's own CPUs, or an AssertionError if the node is not right."""
    running, expected = set(running_containers()), {each for pod in pods for each in (pod.app, pod.pause)}
    assert running == expected, f"{expected - running} have ended, and {running - expected} should not run"
    masks = {pod.name: cpus_of(pod.app.pid) for pod in pods}
    owned = {pod.name: masks[pod.name] if pod.wanted and 0 not in masks[pod.name] else set() for pod in pods}
    exclusive = set().union(*owned.values())
    pool = usable - exclusive
    assert exclusive <= usable - reserved, f"a reserved CPU, or one outside {usable}, is granted: {masks}"
    assert sum(map(len, owned.values())) == len(exclusive), f"grants overlap: {masks}"
    for pod in pods:
        own, mask = owned[pod.name], masks[pod.name]
        assert own or mask == pool, f"{pod.name} is not on the pool {pool}: {masks}"
        assert (pause := cpus_of(pod.pause.pid)) == pool, f"{pod.name}/{PAUSE} is on {pause}: {masks}"
        lacking = pod.wanted - len(own)
        assert lacking == 0 or lacking > len(pool - reserved), f"{pod.name} wants {pod.wanted}: {masks}"
        if pod.child:
            child = cpus_of(pod.child_pid)
            is_right = child == mask if pod.child == "following" else child <= mask
            assert is_right, f"the {pod.child} child cgroup of {pod.name} is on {child}: {masks}"
        if pod.quota_us:
            assert cpu_quota_us(pod.cgroup) == pod.quota_us, f"{pod.name} has escaped its limit"
        if partitions and own and not lacking:
            kind = read_cgroup(pod.cgroup, "cpuset.cpus.partition")
            assert kind == "root", f"the partition of {pod.name} is {kind!r}: {masks}"
    return owned


def needless_moves(pods, owned, grantable):
    """A pod keeps what still holds of its CPUs. One that had none takes what holds of the kubelet's grant."""
    taken = set().union(*(pod.own for pod in pods))
    for pod in pods:
        due = (pod.own or pod.granted - taken) & grantable
        if not due <= owned[pod.name]:
            yield f"{pod.name} should have kept {due}, and has {owned[pod.name]}"


def faults_of_start(pod, pods):
    """From what the container itself recorded before it did anything else."""
    first, now = cpu_ids(first_cpus(pod.name)[-1]), cpus_of(pod.app.pid)
    if first != now:
        yield f"{pod.name} began on {first}, and is now on {now}"
    if pod.own:
        saw = neighbours_at_start(pod.name)
        others = {each.pause.pid: f"{each.name}/{PAUSE}" for each in pods}
        others |= {each.app.pid: each.name for each in pods if each is not pod}
        others |= {each.child_pid: f"the child cgroup of {each.name}" for each in pods if each.child}
        for pid, who in others.items():
            if first & cpu_ids(saw[pid]):
                yield f"{pod.name} began on {first} with {who} on {saw[pid]}"
