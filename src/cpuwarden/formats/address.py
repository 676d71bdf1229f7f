"""An address to listen on."""

import re
from typing import NamedTuple

from cpuwarden.core.errors import InputError

_ADDRESS = re.compile(r"(?:(.*):)?([0-9]{1,5})")
_MAX_PORT = 65535


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str, source: str) -> Address:
    """`HOST:PORT`. Without a host it is the loopback, so nothing is ever exposed by omission."""
    match = _ADDRESS.fullmatch(text.strip())
    if match is None or not 0 < int(match[2]) <= _MAX_PORT:
        remedy = "write HOST:PORT, such as 127.0.0.1:9844"
        raise InputError(f"{text!r} is not an address", remedy=remedy, source=source)
    return Address((match[1] or "").strip("[]") or "127.0.0.1", int(match[2]))
