"""The FNV-1a hash, for checksums and stand-in ids. It does not resist someone who seeks a collision."""

from typing import Literal

_OFFSET_AND_PRIME = {
    32: (0x811C9DC5, 2**24 + 0x193),
    128: (0x6C62272E07BB014262B821756295C58D, 2**88 + 0x13B),
}


def fnv1a(text: str, bits: Literal[32, 128]) -> int:
    value, prime = _OFFSET_AND_PRIME[bits]
    mask = 2**bits - 1
    for byte in text.encode(errors="replace"):
        value = (value ^ byte) * prime & mask
    return value
