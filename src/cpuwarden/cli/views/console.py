"""The terminal that text views draw on."""

from rich.console import Console

# What a pipe or a file gets, where there is no terminal to ask.
_PLAIN_WIDTH = 120


def make_console() -> Console:
    """Names come from users' files, so nothing in a string is taken for markup or an emoji code."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    return console
