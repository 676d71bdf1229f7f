"""A plan for scripts. The manual lists the keys."""

from collections.abc import Mapping

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.plan import Plan, Step
from cpuwarden.core.pools import Pools
from cpuwarden.core.settings import CpuPolicy


def plan_document(plan: Plan, caveats: Mapping[str, str]) -> dict[str, object]:
    pools = plan.assignments.pools
    return {
        "usable": str(pools.usable),
        "reserved": str(pools.reserved),
        "shared": _pool(plan.assignments.shared, pools),
        "allocatable_millicpu": pools.allocatable.millicpu,
        "assignments": {pod: _lists(grants) for pod, grants in plan.grants.items()},
        "steps": [_step(step, pools, caveats) for step in plan.steps],
    }


def _step(step: Step, pools: Pools, caveats: Mapping[str, str]) -> dict[str, object]:
    message = step.refusal.message if step.refusal else _why_unpinned(step)
    caveat = caveats.get(step.pod.uid) if step.pod else None
    return {
        "action": "add" if step.pod else "remove",
        "pod": step.name,
        "admitted": step.refusal is None if step.pod else None,
        "reason": step.refusal.reason if step.refusal else None,
        "message": ". ".join(filter(None, (message, caveat))),
        "qos": step.pod.qos if step.pod else None,
        "cpus": _lists(step.granted),
        "preempted": step.preempted,
        "shared": _pool(step.shared, pools),
    }


def _pool(shared: CpuSet, pools: Pools) -> str:
    """Under its none policy the kubelet keeps no pool, and confines nothing."""
    return "" if pools.like_kubelet and pools.settings.policy is CpuPolicy.NONE else str(shared)


def _why_unpinned(step: Step) -> str:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in step.unpinned.items():
        names_by_reason.setdefault(reason, []).append(name)
    return ". ".join(f"{', '.join(names)} not pinned: {reason}" for reason, names in names_by_reason.items())


def _lists(grants: Mapping[str, CpuSet]) -> dict[str, str]:
    return {name: str(cpus) for name, cpus in grants.items()}
