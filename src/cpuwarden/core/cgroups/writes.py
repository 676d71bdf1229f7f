"""The order of cpuset writes that takes a tree to its targets without a wrong state on the way.

v1 refuses a child that is wider than its parent. v2 accepts anything, but runs a child that has
nothing in common with its parent on all of the parent's CPUs. One order suits both:

1. Children first, give up every CPU that can go, so that owners find theirs empty.
2. Parents first, add the new CPUs.
3. Children first, drop what step 1 had to keep because a cpuset cannot be emptied.
4. Widen what should inherit, now that its parent is right. Only then can its child cgroups grow.
"""

from collections.abc import Mapping
from typing import NamedTuple

from cpuwarden.core.cgroups.desired import Choice, Level, Method, Target
from cpuwarden.core.cpuset import CpuSet


class Write(NamedTuple):
    path: str
    cpus: CpuSet


def order_writes(tree: Target, usable: CpuSet) -> list[Write]:
    downward = list(tree.walk())
    wrong = [t for t in downward if t.method is Method.SET and t.cgroup.configured != t.cpus]
    narrow = [
        target
        for target in downward
        if target.method is Method.INHERIT
        and target.cgroup.configured
        and not usable <= target.cgroup.configured
    ]
    widening = [Write(target.cgroup.path, usable) for target in narrow]
    if not wrong:
        return widening
    beneath = {it.cgroup.path for target in narrow for it in target.walk() if it.level is Level.WORKLOAD}
    shrinking, rest = _set_in_steps(wrong)
    late = [write for write in rest if write.path in beneath]
    return [*shrinking, *(write for write in rest if write.path not in beneath), *widening, *late]


def _set_in_steps(wrong: list[Target]) -> tuple[list[Write], list[Write]]:
    """The writes of step 1, and those of steps 2 and 3."""
    kept = _kept_cpus(wrong)
    current = {target.cgroup.path: target.cgroup.configured for target in wrong}
    writes = []

    def write(target: Target, cpus: CpuSet) -> None:
        if cpus and cpus != current[target.cgroup.path]:
            current[target.cgroup.path] = cpus
            writes.append(Write(target.cgroup.path, cpus))

    for target in reversed(wrong):
        write(target, kept[target.cgroup.path])
    shrunk = len(writes)
    for target in wrong:
        write(target, kept[target.cgroup.path] | target.cpus if target.children else target.cpus)
    for target in reversed(wrong):
        write(target, target.cpus)
    return writes[:shrunk], writes[shrunk:]


def _kept_cpus(tops: list[Target]) -> dict[str, CpuSet]:
    """The least that each cgroup at or beneath these can be narrowed to before anything has grown."""
    kept: dict[str, CpuSet] = {}
    # Parents come first, so no subtree is walked twice.
    for top in tops:
        for target in () if top.cgroup.path in kept else reversed(list(top.walk())):
            now = target.cgroup.effective
            below = CpuSet.union(kept[child.cgroup.path] for child in target.children)
            kept[target.cgroup.path] = (now & target.cpus | below) or now
    return kept


def choices_after(tree: Target, writes: list[Write]) -> Mapping[str, Choice]:
    """What to save before the writes, so that a crash between two of them forgets no choice."""
    choices = {target.cgroup.path: target.choice for target in tree.walk() if target.choice}
    for write in writes:
        if choice := choices.get(write.path):
            choices[write.path] = Choice(choice.cpus, choice.expected | {write.cpus})
    return choices
