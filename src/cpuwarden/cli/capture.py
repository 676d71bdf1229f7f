"""`cpuwarden capture`: saves a node, to examine it elsewhere."""

import sys
from pathlib import Path

import click

from cpuwarden.cli.doctor import found_state_dir_option, state_dirs
from cpuwarden.cli.options import GivenPath, config_option
from cpuwarden.cli.output import print_warnings, printable
from cpuwarden.core.errors import InputError
from cpuwarden.doctor.capture import capture_node
from cpuwarden.doctor.gather import gather
from cpuwarden.doctor.warden import agents_host_root
from cpuwarden.formats.inputs import STANDARD_INPUT
from cpuwarden.linux.files import write_atomically
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.machine.load import load_machine


@click.command()
@click.argument("file", type=GivenPath(readable=False, dir_okay=False, allow_dash=True))
@click.option(
    "--machine",
    "machine_spec",
    metavar="DIR",
    type=GivenPath(readable=False),
    help="Where the node's files are, such as /host in a container.  [default: /]",
)
@config_option()
@found_state_dir_option
def capture(file: str, machine_spec: str | None, config: tuple[Path, ...], state_dir: str | None) -> None:
    """Save what topology, plan and doctor need of this node in FILE, a .tar.gz; - is standard output.

    It holds no environment, token, key or command line.
    """
    # A slip of the hand must not replace some other file.
    if file != STANDARD_INPUT and not file.endswith((".tar.gz", ".tgz")):
        raise InputError("this is not an archive's name", remedy="end it in .tar.gz", source=file)
    if file == STANDARD_INPUT and sys.stdout.isatty():
        raise InputError("an archive cannot be written to a terminal", remedy="redirect it, or name a file")
    machine_spec = machine_spec or agents_host_root(FolderTree())
    machine = load_machine(machine_spec)
    if machine.tree is None:
        raise InputError("this has no files to capture", remedy="give a directory", source=machine_spec or "")
    facts = gather(machine, config, state_dirs(state_dir, machine_spec))
    archive = capture_node(machine.tree, facts)
    print_warnings(f"not captured: {reason}" for reason in dict.fromkeys(facts.gaps.values()))
    if file == STANDARD_INPUT:
        click.echo(archive, nl=False)
        return
    _save(Path(file), archive)
    click.echo(f"saved {printable(file)} ({-(-len(archive) // 1024)} KiB)", err=True)


def _save(path: Path, archive: bytes) -> None:
    try:
        write_atomically(path, archive, 0o644)
    except OSError as error:
        problem = f"cannot be written: {error.strerror}"
        raise InputError(problem, remedy="choose another name or directory", source=str(path)) from error
