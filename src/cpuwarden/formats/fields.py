"""Typed access to a decoded document, where every complaint names the field's path."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

from cpuwarden.core.errors import InputError

T = TypeVar("T")

_SHOWN_CHARACTERS = 80


def shown(value: object) -> str:
    """A value as a message may quote it: short, whatever the file held."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def as_text(value: object) -> str:
    if not isinstance(value, str):
        remedy = "write one value" if isinstance(value, Mapping | list) else "put it in quotes"
        raise InputError(f"expected text, found {shown(value)}", remedy=remedy)
    return value


def as_integer(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InputError(f"expected a whole number, found {shown(value)}", remedy="write digits, unquoted")
    return value


def as_count(value: object) -> int:
    count = as_integer(value)
    if not 0 <= count < 2**31:
        raise InputError(f"{shown(count)} is out of range", remedy="write a count from 0 to 2147483647")
    return count


def as_boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"expected true or false, found {shown(value)}", remedy="write it without quotes")
    return value


def as_mapping(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"expected a mapping, found {shown(value)}", remedy="write `key: value` lines")
    return value


def as_list(value: object) -> list[object]:
    if not isinstance(value, list):
        raise InputError(f"expected a list, found {shown(value)}", remedy="start each item with `- `")
    return value


class Fields(NamedTuple):
    """A mapping and the path to it. As in Kubernetes, null means that a field is not set."""

    values: Mapping[str, object]
    path: str = ""

    @staticmethod
    def of(value: object, path: str = "") -> "Fields":
        try:
            return Fields({} if value is None else as_mapping(value), path)
        except InputError as error:
            raise error.located(place=path) from error

    def place(self, key: str) -> str:
        key = key[:_SHOWN_CHARACTERS]
        return f"{self.path}.{key}" if self.path else key

    def error(self, key: str, problem: str, remedy: str) -> InputError:
        return InputError(problem, remedy=remedy, place=self.place(key))

    def get(self, key: str, parse: Callable[[object], T]) -> T | None:
        value = self.values.get(key)
        try:
            return None if value is None else parse(value)
        except InputError as error:
            place = self.place(key) + (f".{error.place}" if error.place else "")
            raise InputError(error.problem, remedy=error.remedy, place=place) from error

    def text(self, key: str) -> str:
        return self.get(key, as_text) or ""

    def child(self, key: str) -> "Fields":
        return Fields.of(self.values.get(key), self.place(key))

    def children(self, key: str) -> list["Fields"]:
        items = self.get(key, as_list) or []
        return [Fields.of(item, f"{self.place(key)}[{index}]") for index, item in enumerate(items)]


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs from this one in case, punctuation or a few letters."""
    by_letters = {_letters(candidate): candidate for candidate in known}
    close = difflib.get_close_matches(_letters(name[:_SHOWN_CHARACTERS]), by_letters, n=1, cutoff=0.85)
    return by_letters[close[0]] if close else None


@lru_cache(maxsize=256)
def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
