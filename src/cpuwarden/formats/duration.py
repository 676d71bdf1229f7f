"""Durations as Go writes them, such as `100ms` and `1m30s`."""

import re

from cpuwarden.core.errors import InputError
from cpuwarden.formats.fields import shown
from cpuwarden.formats.limits import MAX_NUMBER_LENGTH

_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_NANOSECONDS)})")


def parse_nanoseconds(value: object) -> int:
    text = str(value).removeprefix("+") if isinstance(value, str | int) else ""
    if text == "0":
        return 0
    if not 0 < len(text) <= MAX_NUMBER_LENGTH or _TERM.sub("", text):
        raise InputError(
            f"{shown(value)} is not a duration",
            remedy="write a positive number and a unit, such as 10s or 100ms",
        )
    nanoseconds = sum(_term_ns(number, unit) for number, unit in _TERM.findall(text))
    if nanoseconds >= 2**63:
        raise InputError(f"{text} is too long", remedy="write less than 292 years")
    return nanoseconds


def _term_ns(number: str, unit: str) -> int:
    whole, _, decimals = number.partition(".")
    scale: int = 10 ** len(decimals)
    return int(whole + decimals) * _NANOSECONDS[unit] // scale
