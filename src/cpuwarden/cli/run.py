"""`cpuwarden run`: static pods as host processes."""

from pathlib import Path

import click

from cpuwarden.app.run import run_pods
from cpuwarden.cli.options import PATH, config_option, listen_option, state_dir_option
from cpuwarden.cli.output import print_warnings
from cpuwarden.formats.address import Address
from cpuwarden.logs import start_logging


@click.command()
@click.argument("directory", metavar="[DIR]", type=PATH, required=False)
@config_option()
@state_dir_option
@listen_option
@click.option("--exit-when-done", is_flag=True, help="End when every pod has finished: with 1 if any failed.")
def run(
    directory: Path | None,
    config: tuple[Path, ...],
    state_dir: Path,
    listen: Address | None,
    exit_when_done: bool,
) -> None:
    """Run the static pods in DIR as host processes, and manage their CPUs.

    DIR defaults to staticPodPath. Only containers with `image: host` are started.
    """
    start_logging()
    if failures := run_pods(directory, config, state_dir, listen, exit_when_done=exit_when_done):
        print_warnings(failures)
        raise click.exceptions.Exit(1)
