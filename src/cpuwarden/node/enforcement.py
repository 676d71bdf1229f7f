"""What the manager asks of whatever makes the kernel agree with the book."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.formats.state import SavedTree
from cpuwarden.node.book import Book
from cpuwarden.runtimes.contract import Instance


@dataclass(frozen=True, slots=True)
class Fault:
    """Something that the kernel still has wrong after a pass."""

    subject: str
    """The cgroup, or the instance id where there are no cgroups."""
    intruding: CpuSet
    """The CPUs that it may use and should not."""
    message: str


@dataclass(slots=True)
class Outcome:
    faults: list[Fault] = field(default_factory=list)
    drifted: list[str] = field(default_factory=list)
    """The cgroups that somebody else had changed, now put back."""
    writes: int = 0
    unfinished: bool = False
    """Some work was put off to keep the pass short."""


class Enforcer(Protocol):
    @property
    def kind(self) -> str:
        """`cgroup-v1`, `cgroup-v2` or `affinity`."""

    @property
    def caveats(self) -> list[str]: ...

    @property
    def saved(self) -> SavedTree | None:
        """What a restart or `release` must know."""

    def root_cpus(self) -> CpuSet | None: ...

    def enforce(self, book: Book, save: Callable[[], None], *, thorough: bool) -> Outcome:
        """Observe, write the difference and read back. Call `save` before a write hides an original.

        A pass that is not `thorough` may skip whatever cannot be on another's exclusive CPUs.
        """

    def make_leaf(self, instance: Instance, cpus: CpuSet) -> bool:
        """Set a container's cpuset ahead of its runtime, where that is better than passing it on."""

    def effective(self, instance: Instance) -> CpuSet | None:
        """What it may run on now."""

    def pinned_to(self, instance: Instance) -> CpuSet | None:
        """The same, but only if that was set for it and not inherited."""
