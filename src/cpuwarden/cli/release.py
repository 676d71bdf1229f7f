"""`cpuwarden release`: leave the node as it was."""

import asyncio
from pathlib import Path

import click

from cpuwarden.app.purge import purge_state, wait_for_agent_to_stop
from cpuwarden.app.release import release_node
from cpuwarden.cli.options import (
    PATH,
    has_credentials,
    host_root_option,
    kubeconfig_option,
    node_name_option,
    state_dir_option,
)
from cpuwarden.cli.output import print_lines
from cpuwarden.logs import start_logging


@click.command()
@state_dir_option
@host_root_option
@kubeconfig_option
@node_name_option
@click.option("--purge", is_flag=True, help="Also remove the state directory.")
@click.option(
    "--cluster",
    "job",
    metavar="JOB",
    type=PATH,
    help="Leave this machine alone, and run the Job in this file on each node, as `helm uninstall` does.",
)
def release(
    state_dir: Path,
    host_root: Path,
    kubeconfig: Path | None,
    node_name: str | None,
    purge: bool,
    job: Path | None,
) -> None:
    """Undo all that cpuwarden set: cpusets, lifted quotas, host and IRQ masks, and the node's report.

    Stop the agent first. Under a kubelet whose policy is static, pinned containers stay pinned.
    """
    start_logging()
    if job:
        if purge:
            raise click.UsageError("--purge is for one node; put it in the Job's command")
        from cpuwarden.cluster.uninstall import release_cluster

        asyncio.run(release_cluster(job, kubeconfig, print_lines))
        return
    if purge:
        wait_for_agent_to_stop(state_dir)
    lines = release_node(state_dir, host_root)
    if purge:
        lines += purge_state(state_dir, host_root)
    if has_credentials(kubeconfig):
        from cpuwarden.cluster.link import remove_reports

        lines += asyncio.run(remove_reports(node_name, kubeconfig))
    print_lines(*lines)
