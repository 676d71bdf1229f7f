"""The type of every path on the command line."""

import os
from typing import Any

import click


class GivenPath(click.Path):
    """Refuses the empty text of an unset variable, which would otherwise mean the current folder."""

    def convert(
        self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None
    ) -> Any:
        if value == "":
            self.fail("the path is empty; if it comes from a variable, set that", param, ctx)
        return super().convert(value, param, ctx)
