"""What every command prints the same way."""

import json
from collections.abc import Iterable

import click


def printable(text: str) -> str:
    """Escape control characters, so that a name from a manifest cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def print_lines(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
