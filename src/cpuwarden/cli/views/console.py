"""The console that every view prints on."""

from rich.console import Console

# What a pipe or a file gets, where there is no terminal to ask.
_PLAIN_WIDTH = 120


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leave the exit status to the command group: rich would exit with 1."""
        raise BrokenPipeError


def make_console() -> Console:
    """Names come from users' files, so nothing in a string is taken for markup or an emoji code."""
    console = _Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    return console
