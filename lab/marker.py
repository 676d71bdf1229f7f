"""What a test asks for with `pytest.mark.lab`."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from lab.guests import NAMED, Guest

DEFAULT_TIMEOUT_S = 600


@dataclass(frozen=True)
class Marker:
    guests: tuple[Guest, ...]
    full_guests: tuple[Guest, ...]
    alone: bool
    needs: tuple[str, ...]
    timeout_s: int
    after_reboot: bool


def marker_of(item: pytest.Item) -> Marker:
    """The nearest marker counts, and is not merged with that of the class or module."""
    marker = item.get_closest_marker("lab")
    if marker is None:
        raise pytest.UsageError(f'{item.nodeid} needs a marker such as pytest.mark.lab("v2-shell")')
    try:
        return _parse(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{item.nodeid} has a wrong lab marker: {error}") from error


def _parse(
    *guests: str | Guest,
    full: bool | Sequence[str | Guest] = False,
    alone: bool = False,
    needs: Sequence[str] = (),
    timeout_s: int = DEFAULT_TIMEOUT_S,
    after_reboot: bool = False,
) -> Marker:
    if isinstance(full, bool):
        guests, full = ((), guests) if full else (guests, ())
    if not guests and not full:
        raise ValueError("it names no guest")
    if after_reboot and not alone:
        raise ValueError("after_reboot needs alone=True")
    return Marker(_resolve(guests), _resolve(full), alone, tuple(needs), timeout_s, after_reboot)


def _resolve(guests: Sequence[str | Guest]) -> tuple[Guest, ...]:
    for guest in guests:
        if not isinstance(guest, Guest) and guest not in NAMED:
            raise ValueError(f"{guest!r} is neither a Guest nor one of {', '.join(NAMED)}")
    return tuple(guest if isinstance(guest, Guest) else NAMED[guest] for guest in guests)
