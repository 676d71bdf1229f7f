"""A plan for the terminal: each pod's fate, then the machine as it is left."""

import textwrap
from collections.abc import Iterator, Mapping
from itertools import groupby

from rich.text import Text

from cpuwarden.cli.output import counted, printable
from cpuwarden.cli.views.console import make_console
from cpuwarden.cli.views.layout import Owners, summary
from cpuwarden.cli.views.map import CpuMap
from cpuwarden.core.plan import Plan, Step, pod_label
from cpuwarden.core.pods import Pod, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.request import CpuRequest, cpu_requests

_INDENT = "    "
_NARROWEST_TEXT = 40


def print_plan(plan: Plan, caveats: Mapping[str, str]) -> None:
    console = make_console()
    pools = plan.assignments.pools
    console.print(summary(pools.topology), style="bold")
    console.print(_settings_line(plan), end="\n\n")
    # Replicas that fare alike are told once.
    for _, alike in groupby(plan.steps, key=_fate):
        steps = list(alike)
        lines = list(_lines(steps, pools, console.width))
        if caveat := steps[0].pod and caveats.get(steps[0].pod.uid):
            lines.append(_wrapped(_INDENT, caveat, console.width, "yellow"))
        console.print(Text("\n").join(lines), soft_wrap=True)
    if plan.steps:
        console.print()
    console.print(CpuMap(pools.topology, plan_owners(plan)))
    console.print()
    console.print(_totals_line(plan), style="bold")


def plan_owners(plan: Plan) -> Owners:
    exclusive = {}
    for assignment in plan.assignments.pods.values():
        # A CPU takes its mark from the first owner listed, which should be the one that runs on it.
        for container in sorted(assignment.pod.containers, key=lambda container: container.role is Role.INIT):
            if cpus := assignment.grants.get(container.name):
                exclusive[f"{pod_label(assignment.pod)} {container.name}"] = cpus
    return Owners(plan.assignments.pools.reserved, plan.assignments.shared, exclusive)


def _settings_line(plan: Plan) -> str:
    pools = plan.assignments.pools
    settings = pools.settings
    manager = "kubelet 1.34" if pools.like_kubelet else "cpuwarden"
    policy = ", ".join([settings.policy, *sorted(settings.options)])
    return f"Under {manager}: CPU policy {policy}; topology policy {settings.numa_policy}"


def _totals_line(plan: Plan) -> str:
    assignments = plan.assignments
    arrivals = sum(step.pod is not None for step in plan.steps)
    return (
        f"{counted(arrivals - plan.refused, 'pod')} admitted, {plan.refused} refused; "
        f"{counted(len(assignments.exclusive), 'CPU')} exclusive; "
        f"{assignments.requested.millicpu}m of {assignments.pools.allocatable.millicpu}m "
        "allocatable CPU requested"
    )


def _fate(step: Step) -> object:
    if step.pod is None or step.granted or step.preempted:
        return id(step)
    # Replicas share their template's containers, and no other pods do.
    return id(step.pod.containers), step.refusal, step.unpinned


def _lines(alike: list[Step], pools: Pools, width: int) -> Iterator[Text]:
    step = alike[0]
    name = printable(step.name) + (f" and {len(alike) - 1} more like it" if len(alike) > 1 else "")
    if step.pod is None:
        yield Text(f"- {name}: removed", style="dim")
    elif step.refusal:
        yield Text.assemble(f"x {name} ({step.pod.qos}): ", (f"refused, {step.refusal.reason}", "bold red"))
        yield _wrapped(_INDENT, step.refusal.message, width)
    else:
        yield Text.assemble(f"+ {name} ({step.pod.qos}): ", ("admitted", "green"))
        if step.preempted:
            yield _wrapped(_INDENT, f"preempts {', '.join(step.preempted)}", width, "yellow")
        yield from _container_lines(step, step.pod, pools, width)


def _container_lines(step: Step, pod: Pod, pools: Pools, width: int) -> Iterator[Text]:
    labels = {
        each.name: each.name + ("" if each.role is Role.APP else f" ({each.role})") for each in pod.containers
    }
    column = max(map(len, labels.values()))
    requests, reason_above = cpu_requests(pools, pod), None
    for name, label in labels.items():
        margin = f"{_INDENT}{label:<{column}}  "
        cpus, reason = step.granted.get(name), step.unpinned.get(name)
        if reason is None:
            yield Text.assemble(margin, (f"exclusive on {cpus}", "bold"), _low_latency(requests[name]))
        elif cpus:
            yield _wrapped(margin, f"only on {cpus}: {reason}", width, "yellow")
        else:
            yield _wrapped(margin, f"shared: {'as above' if reason == reason_above else reason}", width)
        reason_above = reason


def _low_latency(request: CpuRequest) -> str:
    balancing = "" if request.load_balanced else ", no load balancing"
    limit_us = request.wake_latency_us
    return balancing + ("" if limit_us is None else f", wake latency at most {limit_us} us")


def _wrapped(margin: str, message: str, width: int, style: str = "") -> Text:
    room = max(width - len(margin), _NARROWEST_TEXT)
    lines = textwrap.wrap(printable(message), room, break_on_hyphens=False, break_long_words=False)
    return Text.assemble(margin, (("\n" + " " * len(margin)).join(lines), style))
