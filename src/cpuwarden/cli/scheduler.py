"""`cpuwarden scheduler`: the kube-scheduler extender."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

import click

from cpuwarden.cli.paths import GivenPath
from cpuwarden.cluster.credentials import find_credentials
from cpuwarden.cluster.extender_server import parse_loopback, serve
from cpuwarden.core.errors import WardenError
from cpuwarden.node.logs import start_logging


@click.command()
@click.option(
    "--listen",
    metavar="ADDR",
    default="127.0.0.1:10280",
    show_default=True,
    help="Where kube-scheduler calls. Only loopback addresses are accepted.",
)
@click.option(
    "--kubeconfig",
    type=GivenPath(path_type=Path, readable=False),
    help="How to reach the API server.  [default: the pod's service account]",
)
def scheduler(listen: str, kubeconfig: Path | None) -> None:
    """Keep kube-scheduler from sending pods to nodes that would refuse them."""
    host, port = parse_loopback(listen)
    credentials = find_credentials(kubeconfig)
    if credentials is None:
        remedy = "give --kubeconfig, or run it in a pod with a service account"
        raise WardenError("there are no credentials for an API server", remedy=remedy)
    start_logging()
    asyncio.run(_until_signalled(serve(credentials, host, port)))


async def _until_signalled(work: Coroutine[object, object, None]) -> None:
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
