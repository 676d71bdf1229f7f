"""Kubernetes resource quantities, such as `500m`, `2`, `1.5Gi` and `1e3`."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from cpuwarden.core.errors import InputError
from cpuwarden.formats.fields import shown
from cpuwarden.formats.limits import MAX_EXPONENT, MAX_NUMBER_LENGTH

_LARGEST = 2**63 - 1
_SUFFIXES: dict[str, int | Fraction] = {
    "n": Fraction(1, 10**9),
    "u": Fraction(1, 10**6),
    "m": Fraction(1, 10**3),
    "": 1,
    **{letter: 1000**power for power, letter in enumerate("kMGTPE", start=1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([-+]?[0-9]+)|([A-Za-z]*))")
_SYNTAX = "write a number with an optional suffix, such as 2, 500m, 64Mi or 1G"


def parse_millicpu(value: object) -> int:
    """Rounded up, as the API server does."""
    return math.ceil(parse_quantity(value) * 1000)


def parse_bytes(value: object) -> int:
    return math.ceil(parse_quantity(value))


def parse_quantity(value: object) -> Fraction:
    """The exact amount of a text or a YAML number. No resource may be negative."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{shown(value)} is not a quantity", remedy=_SYNTAX)
    text = str(value).strip()
    if len(text) > MAX_NUMBER_LENGTH:
        raise InputError(f"a quantity has at most {MAX_NUMBER_LENGTH} characters", remedy=_SYNTAX)
    return _parse_text(text)


@lru_cache(maxsize=256)
def _parse_text(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text)
    if match is None or (match[3] or "") not in _SUFFIXES:
        raise InputError(f"{shown(text)} is not a quantity", remedy=_SYNTAX)
    exponent = int(match[2] or 0)
    if abs(exponent) > MAX_EXPONENT:
        raise InputError(f"the exponent of {text} is beyond {MAX_EXPONENT}", remedy=_SYNTAX)
    amount = Fraction(match[1]) * Fraction(10) ** exponent * _SUFFIXES[match[3] or ""]
    if amount < 0:
        raise InputError(f"{text} is negative", remedy="write zero or more")
    if amount > _LARGEST:
        raise InputError(f"{text} is too large", remedy="write less than 8Ei")
    return amount
