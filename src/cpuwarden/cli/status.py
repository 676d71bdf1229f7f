"""`cpuwarden status`: what is granted, beside what the kernel enforces."""

from pathlib import Path

import click
import msgspec
from click.core import ParameterSource

from cpuwarden.cli.options import (
    PLUGIN,
    called_as,
    context_option,
    node_option,
    output_option,
    refuse_flags,
    state_dir_option,
    users_kubeconfig_option,
)
from cpuwarden.core.errors import WardenError
from cpuwarden.formats.status import Report, encode
from cpuwarden.linux.status_client import ask_for_report


@click.command()
@state_dir_option
@output_option(
    "json",
    "svg",
    "checkpoint",
    help="`checkpoint` is a cpu_manager_state for a kubelet that is to take over.",
)
@click.option("--watch", is_flag=True, help="A live map with each CPU's load.")
@click.option("--cluster", is_flag=True, help="Every node that has an agent, from the API server.")
@node_option
@context_option
@users_kubeconfig_option
def status(
    state_dir: Path,
    output: str,
    watch: bool,
    cluster: bool,
    node: str | None,
    context: str | None,
    kubeconfig: Path | None,
) -> None:
    """Show what a running `run` or `agent` has granted, beside what the kernel enforces.

    With --cluster or --node, show what the agents last reported. Through kubectl, --cluster is the default.
    """
    state_dir_given = (
        click.get_current_context().get_parameter_source("state_dir") is not ParameterSource.DEFAULT
    )
    cluster = cluster or (called_as() == PLUGIN and not node and not state_dir_given)
    if watch and (cluster or node or output != "text"):
        raise click.UsageError(
            "--watch draws this host's map as text, from its own agent; run `cpuwarden status --watch` "
            "on the node, or in its agent's pod with `kubectl exec -it`"
        )
    if cluster and output not in ("text", "json"):
        raise click.UsageError("--cluster prints text or json")
    if node and output == "checkpoint":
        raise click.UsageError("--node prints text, json or svg; ask for a checkpoint on the node itself")
    if not cluster and not node:
        refuse_flags("only --cluster and --node ask the API server", context=context, kubeconfig=kubeconfig)
    if node:
        from cpuwarden.cli.cluster_status import show_node

        refuse_flags("--node reads one node's report", cluster=cluster, state_dir=state_dir_given)
        show_node(kubeconfig, context, node, output)
    elif cluster:
        from cpuwarden.cli.cluster_status import show_cluster

        show_cluster(kubeconfig, context, output == "json")
    elif output == "json":
        click.echo(msgspec.json.format(encode(ask_for_report(state_dir).status)))
    elif output == "checkpoint":
        click.echo(_checkpoint(ask_for_report(state_dir)), nl=False)
    else:
        _draw(state_dir, svg=output == "svg", watch=watch)


def _checkpoint(report: Report) -> str:
    if report.checkpoint is None or not report.status.ready:
        if report.checkpoint_problem:
            raise WardenError(report.checkpoint_problem)
        cause = report.status.notes[0] if report.status.notes else "it has only just started"
        remedy = "ask again once `cpuwarden status` lists the node's containers"
        raise WardenError(f"cpuwarden is not managing this node's containers ({cause})", remedy=remedy)
    return report.checkpoint


def _draw(state_dir: Path, *, svg: bool, watch: bool) -> None:
    # Imported here so that scripts never wait for the terminal library.
    from cpuwarden.cli.views import status_text

    if svg:
        click.echo(status_text.status_svg(ask_for_report(state_dir).status))
    elif watch:
        status_text.watch_status(lambda: ask_for_report(state_dir).status)
    else:
        status_text.print_status(ask_for_report(state_dir).status)
