"""A document's plain values as typed ones, with errors that quote the value and name its place."""

import difflib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TypeVar

import msgspec

from cpuwarden.core.errors import InputError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]

SHOWN_CHARACTERS = 80
MAX_NUMBER_LENGTH = 64


def shown(value: object) -> str:
    """A value as a message may quote it: short, whatever the file held."""
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a mapping"
    text = json.dumps(value) if value is None or isinstance(value, bool) else repr(value)
    return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "..."


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs from this one in case, punctuation or a few letters."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text[:SHOWN_CHARACTERS])).lower()

    by_letters = {letters(candidate): candidate for candidate in known}
    close = difflib.get_close_matches(letters(name), by_letters, n=1, cutoff=0.85)
    return by_letters[close[0]] if close else None


def odd_character(text: str) -> str | None:
    """The remedy for a curly quote, long dash or no-break space, which web pages put for plain ones."""
    found = re.search(r"[^\x00-\x7f\w]", text, re.UNICODE)
    return found and f"retype or remove the {unicodedata.name(found[0], 'odd character').lower()}"


@contextmanager
def within(place: str, source: str = "") -> Iterator[None]:
    """Puts a path in front of the place of any error."""
    try:
        yield
    except InputError as error:
        error.place = ".".join(filter(None, (place[: 3 * SHOWN_CHARACTERS], error.place)))
        error.source = error.source or source
        raise


_EXPECTED = re.compile(r"Expected `(\w+)[^`]*`, got `(\w+)`")
_TYPES = {
    "str": ("text", "write one value, and put it in quotes"),
    "int": ("a whole number", "write digits, unquoted"),
    "bool": ("true or false", "write it without quotes"),
    "object": ("a mapping", "write `key: value` lines"),
    "array": ("a list", "start each item with `- `"),
    "float": ("a fraction", "write a number"),
}


def convert(value: object, kind: type[T], place: str = "") -> T:
    """msgspec's conversion, in words for users. As in Kubernetes, null means that a field is not set."""
    with suppress(msgspec.ValidationError, UnicodeError):
        return msgspec.convert(value, kind)
    try:
        return msgspec.convert(_without_nulls(value), kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, path = str(error).partition(" - at `$")
        remedy = "correct it"
        if (match := _EXPECTED.match(problem)) and match[1] in _TYPES:
            expected, remedy = _TYPES[match[1]]
            problem = f"expected {expected}, found {_TYPES.get(match[2], ['null'])[0]}"
        elif problem.startswith("Expected `int`"):
            problem = f"this is out of range: it must be{problem.rpartition('`')[2]}"
        raise InputError(problem, remedy=remedy, place=(place + path.rstrip("`")).lstrip(".")) from error


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def entry(mapping: Mapping[str, object], key: str, parse: Callable[[Any], T], place: str = "") -> T | None:
    """One value of a mapping, parsed if it is set. An error names its key."""
    if (value := mapping.get(key)) is None:
        return None
    try:
        return parse(value)
    except InputError:
        with within(place + key):
            raise


def dig(value: object, *keys: str) -> dict[str, Any]:
    """The mapping at a path, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
