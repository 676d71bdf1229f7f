"""Values as Kubernetes writes them: quantities such as `500m`, durations such as `1m30s`, and checksums."""

import re
from functools import lru_cache
from typing import Literal

from cpuwarden.core.errors import InputError
from cpuwarden.formats.values import MAX_NUMBER_LENGTH, shown

MAX_EXPONENT = 100

_NANO = 10**9
_LARGEST = 2**63 - 1
_NANOS_PER_SUFFIX: dict[str, int] = {
    **{letter: 1000**power for power, letter in enumerate(("n", "u", "m", "", *"kMGTPE"))},
    **{f"{letter}i": 1024**power * _NANO for power, letter in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([-+]?[0-9]+)|([A-Za-z]*))")
_SYNTAX = "write a number with an optional suffix, such as 2, 500m, 64Mi or 1G"


def parse_millicpu(value: object) -> int:
    """Rounded up, as the API server does."""
    return _divide_up(_nanos(value), _NANO // 1000)


def parse_bytes(value: object) -> int:
    return _divide_up(_nanos(value), _NANO)


def _nanos(value: object) -> int:
    """A text or a YAML number in billionths, which is the API server's precision."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{shown(value)} is not a quantity", remedy=_SYNTAX)
    text = str(value).strip()
    if len(text) > MAX_NUMBER_LENGTH:
        raise InputError(f"a quantity has at most {MAX_NUMBER_LENGTH} characters", remedy=_SYNTAX)
    return _parse_text(text)


@lru_cache(maxsize=256)
def _parse_text(text: str) -> int:
    match = _QUANTITY.fullmatch(text)
    if match is None or (match[3] or "") not in _NANOS_PER_SUFFIX:
        raise InputError(f"{shown(text)} is not a quantity", remedy=_SYNTAX)
    exponent = int(match[2] or 0)
    if abs(exponent) > MAX_EXPONENT:
        raise InputError(f"the exponent of {text} is beyond {MAX_EXPONENT}", remedy=_SYNTAX)
    whole, _, decimals = match[1].partition(".")
    digits, exponent = int(whole + decimals), exponent - len(decimals)
    if digits < 0:
        raise InputError(f"{text} is negative", remedy="write zero or more")
    nanos = digits * _NANOS_PER_SUFFIX[match[3] or ""]
    nanos = _divide_up(nanos * 10 ** max(exponent, 0), 10 ** max(-exponent, 0))
    if nanos > _LARGEST * _NANO:
        raise InputError(f"{text} is too large", remedy="write less than 8Ei")
    return nanos


def _divide_up(amount: int, unit: int) -> int:
    return -(-amount // unit)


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


def fnv1a(text: str, bits: Literal[32, 128]) -> int:
    """For checksums and stand-in ids. It does not resist someone who seeks a collision."""
    value, prime = (
        (0x811C9DC5, 2**24 + 0x193) if bits == 32 else (0x6C62272E07BB014262B821756295C58D, 2**88 + 0x13B)
    )
    mask = 2**bits - 1
    for byte in text.encode(errors="replace"):
        value = (value ^ byte) * prime & mask
    return value
