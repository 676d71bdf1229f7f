"""The command group, and the one place where errors become exit statuses."""

import errno
import importlib
import io
import os
import sys
from pathlib import Path
from typing import NoReturn

import click

from cpuwarden import __version__
from cpuwarden.cli.options import PLUGIN, context_option, users_kubeconfig_option
from cpuwarden.cli.output import printable
from cpuwarden.core.errors import WardenError

EXIT_BAD_INPUT = 2
# 128 + SIGPIPE, as the shell reports for other tools. Click's own choice, 1, would read as a refused pod.
EXIT_CLOSED_PIPE = 141

# Each is a module of this package with a click command of the same name.
_COMMANDS = ("run", "agent", "status", "release", "topology", "plan", "doctor", "capture", "scheduler")


def _load(name: str) -> click.Command:
    command: click.Command = getattr(importlib.import_module(f"cpuwarden.cli.{name}"), name)
    return command


class _LazyGroup(click.Group):
    """Imports only the command that was asked for, which keeps asyncio and protobuf out of `plan`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Click's own cuts each summary off at the end of the line."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, _load(name).get_short_help_str(sys.maxsize)) for name in _COMMANDS])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except WardenError as error:
            _complain(str(error))
            sys.exit(EXIT_BAD_INPUT)
        except BrokenPipeError:
            _abandon_output(EXIT_CLOSED_PIPE)
        except PermissionError as error:
            place = f"{error.filename}: " if error.filename else ""
            _complain(f"{place}{error.strerror}; run this as its owner, or with sudo")
            sys.exit(EXIT_BAD_INPUT)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            place = error.filename or "standard output"
            _complain(f"{place}: cannot be written: {error.strerror}; make room")
            _abandon_output(EXIT_BAD_INPUT)


def _complain(message: str) -> None:
    click.echo(f"error: {printable(message)}", err=True)


def _abandon_output(status: int) -> NoReturn:
    """What is still buffered would fail again at exit, and change the status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)


@click.group(
    cls=_LazyGroup,
    # Only their names are used, for "Did you mean".
    commands=[click.Command(name) for name in _COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="cpuwarden")
@context_option
@users_kubeconfig_option
@click.pass_context
def cpuwarden(ctx: click.Context, /, **leading: object) -> None:
    """Give containers that ask for whole CPUs their own, and prove it from the kernel."""
    # As with kubectl, these may stand on either side of the command's name.
    name, given = str(ctx.invoked_subcommand), {key: it for key, it in leading.items() if it is not None}
    command = cpuwarden.get_command(ctx, name)
    assert command is not None
    for key in given.keys() - {parameter.name for parameter in command.params}:
        raise click.UsageError(f"{name} takes no --{key}")
    ctx.default_map = {name: given}


def main() -> None:
    # Logs and names can hold characters that the locale lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    as_plugin = Path(sys.argv[0]).name == "kubectl-cpuwarden"
    cpuwarden(prog_name=PLUGIN if as_plugin else "cpuwarden")
