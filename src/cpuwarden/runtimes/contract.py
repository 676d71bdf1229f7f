"""What a runtime and the CPU manager say to each other: reports go in, and verdicts come out.

The runtime keeps the one store of live pods. Each report is all that it knows of one pod, as a value that
replaces the last, so a report that is repeated or missed does no harm. Every call is a plain function on the
event loop's thread, and so runs whole and in order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import Condition
from cpuwarden.core.pods import Pod
from cpuwarden.core.refusal import Refusal
from cpuwarden.runtimes.deadline import Deadline


class Phase(StrEnum):
    CREATED = "created"
    RUNNING = "running"
    EXITED = "exited"


@dataclass(frozen=True, slots=True)
class Instance:
    """One run of a container. A restart is a new instance under the same pod UID and name."""

    id: str
    pod_uid: str
    name: str
    cgroup: str
    phase: Phase
    pid: int | None = None
    """The top of its process tree, where the runtime knows it."""
    exit_code: int | None = None
    message: str = ""
    """What `status` should add, such as a restart back-off."""
    cpus: CpuSet = NO_CPUS
    """The cpuset that the kubelet or the runtime asked for, if we saw it created."""
    stored_cpus: CpuSet = NO_CPUS
    """The cpuset in the runtime's own record of it, which systemd writes again at each reload."""


@dataclass(frozen=True, slots=True)
class LivePod:
    pod: Pod
    cgroup: str
    """The pod's cgroup, from the top of the hierarchy; empty where there are no cgroups."""
    instances: tuple[Instance, ...] = ()
    """The latest of each container that has one."""
    guessed: bool = False
    """Whether `pod` is only an estimate, while the API server's description is about to arrive."""
    sandbox_id: str = ""

    def instance(self, name: str) -> Instance | None:
        return next((instance for instance in self.instances if instance.name == name), None)


@dataclass(frozen=True, slots=True)
class Placement:
    """What to change in a container that is being created or updated."""

    cpus: CpuSet | None = None
    """None leaves the cpuset as it comes. A container that has none inherits its pod's."""
    lift_quota: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    cpus_file: Path | None = None
    """The host file for `CPUWARDEN_CPUS_FILE`. It is replaced by rename, so mount its directory."""


class Manager(Protocol):
    """The node's side. A call with a deadline returns by then, and what is left is done afterwards."""

    def synchronize(self, pods: Sequence[LivePod], deadline: Deadline | None = None) -> None:
        """These are all the live pods. Nothing is enforced before the first call."""

    def disconnected(self) -> None:
        """The runtime is out of reach until the next `synchronize`."""

    def update_pod(self, live: LivePod, deadline: Deadline | None = None) -> None:
        """A pod is new or has changed. With a deadline, its cgroups are right on return."""

    def remove_pod(self, uid: str) -> None:
        """Nothing of the pod runs any more, or an offer is withdrawn."""

    def place(self, live: LivePod, instance: Instance, deadline: Deadline) -> Placement | Refusal:
        """The instance is about to be created. On return, all others have left its CPUs."""

    def confirm(self, live: LivePod, instance: Instance, deadline: Deadline) -> Refusal | None:
        """Its cgroup exists and it has not run yet: read its CPUs back. A refusal vetoes the start."""

    def resize(self, live: LivePod, instance: Instance, cpus: CpuSet, deadline: Deadline) -> Placement:
        """The runtime is about to apply its resources again, with the cpuset `cpus` if that is not empty."""

    @property
    def chooses_cpus(self) -> bool:
        """Whether a container that we fail to place would start with no CPUs of its own."""

    @property
    def observes(self) -> bool:
        """Whether it changes nothing for now."""


class Admitter(Manager, Protocol):
    """The manager of a runtime that has no kubelet to admit its pods."""

    def offer_pod(self, live: LivePod) -> None:
        """Ask to start a pod, or to resize one that runs. The `Launcher` hears as soon as there is room."""

    def quotas(self, uid: str) -> Mapping[str, int | None]:
        """By container, the CFS quotas that replace the usual ones. With any, the pod itself has none."""


class Launcher(Protocol):
    """A runtime that leaves admission to the manager. These calls only schedule work."""

    def start_pod(self, uid: str) -> None: ...

    def resize_pod(self, pod: Pod) -> None: ...

    def evict_pod(self, uid: str, cause: str) -> None:
        """Stop the pod, call `remove_pod`, and offer it again."""


class Runtime(Protocol):
    @property
    def name(self) -> str:
        """`process`, `nri` or `cri`: the one in use now."""

    @property
    def conditions(self) -> Sequence[Condition]: ...

    @property
    def notes(self) -> Sequence[str]:
        """What else `status` should say, that is nobody's fault."""
