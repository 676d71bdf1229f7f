"""`cpuwarden agent`: the CPUs of a real kubelet's containers."""

import asyncio
import logging
import os
from pathlib import Path

import click

from cpuwarden.app.agent import NO_KUBELET, Agent, AgentOptions, require_cgroups
from cpuwarden.app.service import Service
from cpuwarden.cli.options import (
    PATH,
    config_option,
    has_credentials,
    host_root_option,
    kubeconfig_option,
    listen_option,
    metrics_listen_option,
    node_name_option,
    state_dir_option,
)
from cpuwarden.cli.output import print_lines, print_warnings
from cpuwarden.core.errors import WardenError
from cpuwarden.formats.address import Address
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.sysfs import read_topology
from cpuwarden.logs import start_logging
from cpuwarden.node.store import lock_state_dir

log = logging.getLogger(__name__)


@click.command()
@config_option("WardenConfiguration")
@click.option("--kubelet-config", metavar="PATH", type=PATH, help="The kubelet's settings.  [default: found]")
@state_dir_option
@listen_option
@metrics_listen_option
@kubeconfig_option
@node_name_option
@click.option("--nri-socket", metavar="PATH", type=PATH, help="The runtime's NRI socket.  [default: found]")
@click.option("--cri-socket", metavar="PATH", type=PATH, help="The runtime's CRI socket.  [default: found]")
@host_root_option
@click.option("--prepare", is_flag=True, help="Do what must precede the kubelet, and exit.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and exit 1 if that would do harm.")
def agent(
    config: tuple[Path, ...],
    kubelet_config: Path | None,
    state_dir: Path,
    listen: Address | None,
    metrics_listen: list[Address],
    kubeconfig: Path | None,
    node_name: str | None,
    nri_socket: Path | None,
    cri_socket: Path | None,
    host_root: Path,
    prepare: bool,
    dry_run: bool,
) -> None:
    """Guard the CPUs that a static kubelet grants, or manage them beside one whose policy is none."""
    if prepare and dry_run:
        raise click.UsageError("--prepare writes and --dry-run does not; give one of them")
    if os.geteuid() != 0 and not dry_run:
        raise WardenError("the agent writes cgroups", remedy="run it as root")
    start_logging()
    options = AgentOptions(config, kubelet_config, host_root, nri_socket, cri_socket)
    if prepare:
        print_lines(*_prepare(options).split("\n"))
        return
    cluster = None
    if has_credentials(kubeconfig):
        # The client costs memory that a node without an API server need not pay.
        from cpuwarden.cluster.link import connect

        cluster = connect(node_name, kubeconfig)
    if dry_run:
        from cpuwarden.app.dry_run import preview

        found = asyncio.run(preview(options, state_dir, cluster))
        print_warnings(found.notes)
        print_lines(*found.lines, *found.harms)
        raise SystemExit(1 if found.harms else 0)
    if cluster is None:
        log.info("no credentials for an API server, so there are no Events and no report; see --kubeconfig")
    service = Service(state_dir, listen, metrics_listen)
    node_agent = Agent(options, service, cluster)
    with lock_state_dir(state_dir):
        asyncio.run(service.serve(node_agent.run))


def _prepare(options: AgentOptions) -> str:
    from cpuwarden.kubelet.prepare import prepare

    kubelet = options.finder().find()
    if kubelet is None:
        raise WardenError(NO_KUBELET)
    return prepare(kubelet, read_topology(FolderTree()), require_cgroups(), root=options.host_root)
