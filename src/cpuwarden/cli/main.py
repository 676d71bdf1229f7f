"""The command group, and the one place where errors become exit statuses."""

import gc
import importlib
import sys

import click

from cpuwarden import __version__
from cpuwarden.cli.output import printable
from cpuwarden.core.errors import WardenError

EXIT_BAD_INPUT = 2

# Each is a module of this package with a click command of the same name.
_COMMANDS = ("run", "agent", "status", "release", "topology", "plan", "doctor", "capture", "scheduler")


class _LazyGroup(click.Group):
    """Imports only the command that was asked for, which keeps asyncio and protobuf out of `plan`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # Imports make no garbage, and looking for it among them takes a fifth of a short command's time.
        gc.disable()
        try:
            module = importlib.import_module(f"cpuwarden.cli.{cmd_name}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except WardenError as error:
            click.echo(f"error: {printable(str(error))}", err=True)
            sys.exit(EXIT_BAD_INPUT)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cpuwarden")
def cpuwarden() -> None:
    """Give containers that ask for whole CPUs their own, and prove it from the kernel."""


def main() -> None:
    cpuwarden(prog_name="cpuwarden")
