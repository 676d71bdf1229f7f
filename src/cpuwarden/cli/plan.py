"""`cpuwarden plan`: what would happen to these pods, on any machine."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from cpuwarden.cli.options import (
    GivenPath,
    context_option,
    node_option,
    output_option,
    refuse_flags,
    require_local,
    users_kubeconfig_option,
)
from cpuwarden.cli.output import print_json, print_warnings
from cpuwarden.cli.topology import machine_option
from cpuwarden.cli.views.plan_json import plan_document
from cpuwarden.config import LoadedSettings, load_settings
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.plan import Arrival, Change, Departure, Plan, make_plan
from cpuwarden.core.pods import NOTHING, Qos
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import CpuPolicy
from cpuwarden.formats.inputs import STANDARD_INPUT, read_input, source_name
from cpuwarden.formats.workloads import PodStream, read_pod_stream
from cpuwarden.kubelet.checkpoint import Checkpoint, objection, parse_checkpoint, render_checkpoint
from cpuwarden.kubelet.handover import kubelet_checkpoint
from cpuwarden.linux.files import write_atomically
from cpuwarden.machine.load import load_machine

EXIT_REFUSED = 1
_MOST_OBJECTIONS = 20

_INPUT = GivenPath(readable=False, allow_dash=True)


class _Remarks(NamedTuple):
    caveats: Mapping[str, str]
    """By UID: what a node weighs for a pod, and a plan does not."""
    guesses: Sequence[str] | None = None
    """None without --node."""


@click.command()
@click.argument("files", nargs=-1, metavar="FILE...", type=_INPUT)
@machine_option
@click.option(
    "--config",
    "configs",
    multiple=True,
    type=_INPUT,
    help="The kubelet's settings or cpuwarden's, or a drop-in directory. Repeat it; later ones win.",
)
@click.option("--group", metavar="NAME", help="Add the settings of this one of the nodeGroups in --config.")
@click.option("--like-kubelet", is_flag=True, help="Predict a stock kubelet 1.34 instead of cpuwarden.")
@click.option("--state", metavar="FILE", type=_INPUT, help="Start from a kubelet's cpu_manager_state.")
@click.option(
    "--write-state",
    metavar="FILE",
    type=GivenPath(readable=False),
    help="Save the outcome as a cpu_manager_state that the kubelet accepts.",
)
@node_option
@context_option
@users_kubeconfig_option
@output_option("json", "svg")
def plan(
    files: Sequence[str],
    machine_spec: str | None,
    configs: Sequence[str],
    group: str | None,
    like_kubelet: bool,
    state: str | None,
    write_state: str | None,
    node: str | None,
    context: str | None,
    kubeconfig: Path | None,
    output: str,
) -> None:
    """Show which CPUs these pods would get, and why not.

    A FILE holds Pods, Lists or workloads, or the events of `kubectl get pods --watch --output-watch-events
    -o json`. A directory stands for the manifests in it, and - for standard input. The exit status is 1
    when a pod is refused.

    With --node, the pods join those that run there, under that node's settings. Where no agent guards or
    manages it, --config can stand in for the kubelet's /configz.
    """
    if [*files, *configs, machine_spec, state].count(STANDARD_INPUT) > 1:
        raise InputError("standard input can be read only once", remedy="give - for one input at most")
    if write_state == STANDARD_INPUT:
        raise InputError("standard output carries the plan", remedy="name a file", source="--write-state")
    if node:
        refuse_flags(
            "--node takes the settings and the grants from the node",
            group=group,
            like_kubelet=like_kubelet,
            state=state,
        )
        given = _settings(configs, None) if configs else None
        outcome, remarks = _on_node(files, node, machine_spec, given, kubeconfig, context)
    else:
        require_local(named=machine_spec is not None, context=context, kubeconfig=kubeconfig)
        loaded = _settings(configs, group)
        outcome, remarks = _on_machine(files, machine_spec, loaded, configs, like_kubelet, state)
    print_warnings([*outcome.warnings, *(f"the prediction is a guess: {it}" for it in remarks.guesses or ())])
    if write_state is not None:
        _save_state(write_state, outcome.assignments)
    _show(outcome, remarks, output, title=f"Plan for {node or machine_spec or 'this host'}")
    if outcome.refused:
        sys.exit(EXIT_REFUSED)


def _settings(configs: Sequence[str], group: str | None) -> LoadedSettings:
    loaded = load_settings([Path(config) for config in configs], group=group)
    if loaded.doubt:
        print_warnings(map(str, loaded.lookalikes))
        raise loaded.doubt
    return loaded


def _on_machine(
    files: Sequence[str],
    machine_spec: str | None,
    loaded: LoadedSettings,
    configs: Sequence[str],
    like_kubelet: bool,
    state: str | None,
) -> tuple[Plan, _Remarks]:
    pools = _pools(machine_spec, loaded, configs, like_kubelet)
    checkpoint = None if state is None else _read_state(state, pools)
    saved = checkpoint.grants if checkpoint else {}
    stream = read_pod_stream(files)
    print_warnings(stream.warnings)
    # The kubelet leaves a finished pod in its state file until it next admits one.
    running = {uid: grants for uid, grants in saved.items() if uid not in stream.finished}
    changes = [_as_saved(change, checkpoint) for change in stream.changes] if checkpoint else stream.changes
    outcome = make_plan(pools, changes, running)
    return outcome, _Remarks(_caveats(outcome, stream, loaded.memory_policy))


def _on_node(
    files: Sequence[str],
    node: str,
    machine_spec: str | None,
    given: LoadedSettings | None,
    kubeconfig: Path | None,
    context: str | None,
) -> tuple[Plan, _Remarks]:
    # The API client takes longer to import than a plan takes to make.
    from cpuwarden.cluster.credentials import users_credentials
    from cpuwarden.cluster.live_node import read_live_node
    from cpuwarden.cluster.queries import Queries, node_name

    name, stream = node_name(node), read_pod_stream(files)
    machine = None if machine_spec is None else load_machine(machine_spec)
    with Queries(users_credentials(kubeconfig, context)) as queries:
        live = read_live_node(queries, name, machine, given)
    print_warnings([*stream.warnings, *live.remarks.warnings])
    changes = list(_replacing(stream.changes, live.assignments))
    outcome = make_plan(live.assignments.pools, changes, {}, beside_kubelet=live.assignments)
    guesses = [
        f"the kubelet would grant {step.name} CPUs {cpus}, which cannot hold, so the agent would replace them"
        for step in outcome.steps
        if (cpus := CpuSet.union(step.granted.values()) & live.contested)
    ]
    return outcome, _Remarks(_caveats(outcome, stream, live.memory_policy), live.remarks.guesses + guesses)


def _replacing(changes: Iterable[Change], node: Assignments) -> Iterator[Change]:
    """Two pods cannot have one name, so one that runs makes way for its namesake."""
    running = {assignment.pod.full_name: uid for uid, assignment in node.pods.items()}
    for change in changes:
        if isinstance(change, Arrival) and (uid := running.pop(change.pod.full_name, None)):
            yield Departure(uid, change.pod.full_name)
        yield change


def _pools(
    machine_spec: str | None, loaded: LoadedSettings, configs: Sequence[str], like_kubelet: bool
) -> Pools:
    machine = load_machine(machine_spec)
    print_warnings(machine.warnings + loaded.warnings)
    if like_kubelet and (objections := loaded.objections + loaded.release_objections):
        print_warnings(map(str, objections[1:_MOST_OBJECTIONS]))
        raise objections[0]
    settings = loaded.settings
    machine.require_for(settings)
    # With no cgroupRoot the kubelet starts from the top, and `run` from the cgroup that it is in.
    from_the_top = like_kubelet and not settings.cgroup_root
    root_cpus = machine.cgroup_cpus("/") if from_the_top else machine.root_cpus(settings)
    try:
        pools = derive_pools(machine.topology, settings, root_cpus, like_kubelet=like_kubelet)
    except InputError as error:
        raise error.located(", ".join(map(source_name, configs)) or "with no --config") from error
    print_warnings(pools.warnings)
    return pools


def _caveats(outcome: Plan, stream: PodStream, memory_policy: str) -> dict[str, str]:
    caveats = {}
    for pod in (step.pod for step in outcome.steps if step.pod):
        names = [name[:80] for name in stream.other_resources[pod.uid][:10]]
        if memory_policy == "Static" and pod.qos is Qos.GUARANTEED:
            names.append("the Static memory manager")
        if names:
            verb = "is" if len(names) == 1 else "are"
            caveats[pod.uid] = (
                f"{', '.join(names)} {verb} not modelled, so the verdict and the CPUs may differ"
            )
    return caveats


def _show(outcome: Plan, remarks: _Remarks, output: str, title: str) -> None:
    caveats = remarks.caveats
    if output == "json":
        guesses = {} if remarks.guesses is None else {"guesses": remarks.guesses}
        print_json(plan_document(outcome, caveats) | guesses)
        return
    # Scripts ask for JSON in loops, and rich takes longer to import than a plan takes to make.
    from cpuwarden.cli.views.plan import plan_owners, print_plan
    from cpuwarden.cli.views.svg import render_svg

    if output == "svg":
        print_warnings(dict.fromkeys(caveats.values()))
        click.echo(render_svg(outcome.assignments.pools.topology, plan_owners(outcome), title))
    else:
        print_plan(outcome, caveats)


def _as_saved(change: Change, state: Checkpoint) -> Change:
    """A pod with an entry of its own holds all of it, whatever its containers ask for."""
    if not isinstance(change, Arrival) or (pod := change.pod).uid not in state.pod_entries:
        return change
    held = PodAssignment.from_grants(pod.uid, state.grants.get(pod.uid, {})).pod
    rest = (pod.requests - held.requests).at_least(NOTHING)
    return Arrival(
        replace(held, namespace=pod.namespace, name=pod.name, priority=pod.priority, overhead=rest)
    )


def _read_state(path: str, pools: Pools) -> Checkpoint:
    source = source_name(path)
    state = parse_checkpoint(read_input(path), source)
    if not pools.like_kubelet:
        if not state.checksum_ok:
            print_warnings(
                [f"{source}: its checksum is wrong, so it may have been edited; using it as it is"]
            )
        return state
    if cause := objection(state, pools.settings, pools.topology.online, pools.reserved):
        remedy = "drain the node and delete the file, or drop --like-kubelet to see how cpuwarden repairs it"
        raise InputError(f"the kubelet would not start: {cause}", remedy=remedy, source=source)
    return state


def _save_state(path: str, assignments: Assignments) -> None:
    policy = assignments.pools.settings.policy
    text = (
        kubelet_checkpoint(assignments)
        if policy is CpuPolicy.STATIC
        else render_checkpoint(policy, NO_CPUS, {})
    )
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # Replacing a pipe or a device, such as /dev/stderr, would destroy it.
            Path(path).write_text(text)
        else:
            write_atomically(Path(os.path.realpath(path)), text.encode(), mode=0o644)
    except OSError as error:
        raise InputError(
            f"cannot be written: {error.strerror}", remedy="check the path", source=path
        ) from error
