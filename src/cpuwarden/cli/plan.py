"""`cpuwarden plan`: what would happen to these pods, on any machine."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from cpuwarden.cli.output import print_json, print_warnings
from cpuwarden.cli.paths import GivenPath
from cpuwarden.cli.topology import machine_option
from cpuwarden.cli.views.plan_json import plan_document
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.ledger import Ledger
from cpuwarden.core.plan import Plan, make_plan
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import CpuPolicy
from cpuwarden.core.stock_kubelet import checkpoint_objection
from cpuwarden.formats.checkpoint import parse_checkpoint, render_checkpoint
from cpuwarden.formats.documents import STANDARD_INPUT, read_input, source_name
from cpuwarden.formats.pod_stream import read_pod_stream
from cpuwarden.formats.settings import load_settings
from cpuwarden.linux.atomic_file import write_atomically
from cpuwarden.linux.machine import load_machine
from cpuwarden.node.handover import kubelet_checkpoint

EXIT_REFUSED = 1

_INPUT = GivenPath(readable=False, allow_dash=True)


@click.command()
@click.argument("files", nargs=-1, metavar="FILE...", type=_INPUT)
@machine_option
@click.option(
    "--config",
    "configs",
    multiple=True,
    type=_INPUT,
    help="The kubelet's settings or cpuwarden's, or a drop-in folder. Repeat it; later ones win.",
)
@click.option("--like-kubelet", is_flag=True, help="Predict a stock kubelet 1.34 instead of cpuwarden.")
@click.option("--state", metavar="FILE", type=_INPUT, help="Start from a kubelet's cpu_manager_state.")
@click.option(
    "--write-state",
    metavar="FILE",
    type=GivenPath(readable=False),
    help="Save the outcome as a cpu_manager_state that the kubelet accepts.",
)
@click.option("-o", "--output", type=click.Choice(["text", "json", "svg"]), default="text", show_default=True)
def plan(
    files: Sequence[str],
    machine_spec: str | None,
    configs: Sequence[str],
    like_kubelet: bool,
    state: str | None,
    write_state: str | None,
    output: str,
) -> None:
    """Show which CPUs these pods would get, and why not.

    A FILE holds Pods, Lists or workloads, or the events of `kubectl get pods --watch --output-watch-events
    -o json`. A folder stands for the manifests in it, and - for standard input. The exit status is 1 when
    a pod is refused.
    """
    if [*files, *configs, machine_spec, state].count(STANDARD_INPUT) > 1:
        raise InputError("standard input can be read only once", remedy="give - for one input at most")
    if write_state == STANDARD_INPUT:
        raise InputError("standard output carries the plan", remedy="name a file", source="--write-state")
    pools = _pools(machine_spec, configs, like_kubelet)
    saved = {} if state is None else _saved_grants(state, pools)
    stream = read_pod_stream(files)
    print_warnings(stream.warnings)
    # The kubelet leaves a finished pod in its state file until it next admits one.
    running = {uid: grants for uid, grants in saved.items() if uid not in stream.finished}
    outcome = make_plan(pools, stream.changes, running)
    print_warnings(outcome.warnings)
    if write_state is not None:
        _write_state(write_state, outcome.ledger)
    _show(outcome, output, title=f"Plan for {machine_spec or 'this host'}")
    if outcome.refused:
        sys.exit(EXIT_REFUSED)


def _pools(machine_spec: str | None, configs: Sequence[str], like_kubelet: bool) -> Pools:
    machine = load_machine(machine_spec)
    loaded = load_settings([Path(config) for config in configs])
    print_warnings(machine.warnings + loaded.warnings)
    if like_kubelet and loaded.objections:
        raise loaded.objections[0]
    settings = loaded.settings
    # With no cgroupRoot the kubelet starts from the top, and `run` from the cgroup that it is in.
    from_the_top = like_kubelet and not settings.cgroup_root
    root_cpus = machine.cgroup_cpus("/") if from_the_top else machine.root_cpus(settings)
    try:
        pools = derive_pools(machine.topology, settings, root_cpus, like_kubelet=like_kubelet)
    except InputError as error:
        raise error.located(", ".join(map(source_name, configs)) or "with no --config") from error
    print_warnings(pools.warnings)
    return pools


def _saved_grants(path: str, pools: Pools) -> Mapping[str, Mapping[str, CpuSet]]:
    source = source_name(path)
    state = parse_checkpoint(read_input(path), source)
    if not pools.like_kubelet:
        if not state.checksum_ok:
            print_warnings(
                [f"{source}: its checksum is wrong, so it may have been edited; using it as it is"]
            )
        return state.entries
    objection = checkpoint_objection(
        settings=pools.settings,
        online=pools.topology.online,
        reserved=pools.reserved,
        policy=state.policy,
        shared=state.shared,
        entries=state.entries,
        checksum_ok=state.checksum_ok,
    )
    if objection:
        remedy = "drain the node and delete the file, or drop --like-kubelet to see how cpuwarden refits it"
        raise InputError(f"the kubelet would not start: {objection}", remedy=remedy, source=source)
    return state.entries


def _write_state(path: str, ledger: Ledger) -> None:
    policy = ledger.pools.settings.policy
    text = (
        kubelet_checkpoint(ledger) if policy is CpuPolicy.STATIC else render_checkpoint(policy, NO_CPUS, {})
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


def _show(outcome: Plan, output: str, title: str) -> None:
    # Each view is imported when it is asked for, so that scripts never wait for the terminal library.
    if output == "json":
        print_json(plan_document(outcome))
    elif output == "svg":
        from cpuwarden.cli.views.plan_owners import plan_owners
        from cpuwarden.cli.views.svg import render_svg

        click.echo(render_svg(outcome.ledger.pools.topology, plan_owners(outcome), title))
    else:
        from cpuwarden.cli.views.plan_text import print_plan

        print_plan(outcome)
