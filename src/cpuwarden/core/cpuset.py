"""An immutable set of CPU ids, in the kernel's list syntax."""

import re
from collections.abc import Iterable, Iterator
from typing import Final

from cpuwarden.core.errors import InputError

# The largest NR_CPUS that a kernel can be built with is 8192.
MAX_CPU_ID: Final = 16383

_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_SYNTAX = 'write ids and ascending ranges, such as "0-3,8"'


class CpuSet:
    """Bit n of `mask` is CPU n. Iteration ascends, and `<=` means subset."""

    __slots__ = ("mask",)

    def __init__(self, mask: int = 0) -> None:
        self.mask: Final = mask

    @staticmethod
    def of(cpus: Iterable[int]) -> "CpuSet":
        mask = 0
        for cpu in cpus:
            mask |= 1 << cpu
        return CpuSet(mask)

    @staticmethod
    def union(sets: Iterable["CpuSet"]) -> "CpuSet":
        mask = 0
        for cpus in sets:
            mask |= cpus.mask
        return CpuSet(mask)

    @staticmethod
    def parse(text: str) -> "CpuSet":
        if not text.strip():
            return NO_CPUS
        mask = 0
        for item in text.split(","):
            match = _RANGE.fullmatch(item.strip())
            if match is None:
                raise InputError(f"{text[:80]!r} is not a CPU list", remedy=_SYNTAX)
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last:
                raise InputError(f"the CPU range {first}-{last} runs backwards", remedy=_SYNTAX)
            if last > MAX_CPU_ID:
                raise InputError(f"CPU id {last} is too large", remedy=f"use ids up to {MAX_CPU_ID}")
            mask |= (1 << last + 1) - (1 << first)
        return CpuSet(mask)

    @property
    def lowest(self) -> int:
        """The smallest id, or -1 in an empty set."""
        return (self.mask & -self.mask).bit_length() - 1

    def isdisjoint(self, other: "CpuSet") -> bool:
        return not self.mask & other.mask

    def __or__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.mask | other.mask)

    def __and__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.mask & other.mask)

    def __sub__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.mask & ~other.mask)

    def __le__(self, other: "CpuSet") -> bool:
        return not self.mask & ~other.mask

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuSet) and self.mask == other.mask

    def __hash__(self) -> int:
        return hash(self.mask)

    def __bool__(self) -> bool:
        return self.mask != 0

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __contains__(self, cpu: int) -> bool:
        return cpu >= 0 and bool(self.mask >> cpu & 1)

    def __iter__(self) -> Iterator[int]:
        rest = self.mask
        while rest:
            bit = rest & -rest
            yield bit.bit_length() - 1
            rest ^= bit

    def __str__(self) -> str:
        ranges = []
        rest = self.mask
        while rest:
            bit = rest & -rest
            # Adding the lowest bit carries through its run of ones and stops just past the end.
            carried = rest + bit
            first, last = bit.bit_length() - 1, (carried & -carried).bit_length() - 2
            ranges.append(str(first) if first == last else f"{first}-{last}")
            rest &= carried
        return ",".join(ranges)

    def __repr__(self) -> str:
        return f"CpuSet({str(self)!r})"


NO_CPUS: Final = CpuSet()
