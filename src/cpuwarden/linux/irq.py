"""The kernel's CPU masks for interrupts and unbound workqueues. Failures are `OSError`."""

import errno
import os
from pathlib import Path

from cpuwarden.core.cpuset import NO_CPUS, CpuSet

DEFAULT_MASK = "/proc/irq/default_smp_affinity"
WORKQUEUE_MASK = "/sys/devices/virtual/workqueue/cpumask"

# A write to a per-CPU or kernel-managed interrupt gives one or the other, by the kernel's age.
UNMOVABLE = (errno.EIO, errno.EPERM)

_LONGEST_MASK = 8192


def irq_mask(irq: int) -> str:
    return f"/proc/irq/{irq}/smp_affinity"


def irq_of(path: str) -> int | None:
    """None for a mask that is not one interrupt's."""
    folder = os.path.basename(os.path.dirname(path))
    return int(folder) if folder.isdigit() else None


def parse_mask(text: str) -> CpuSet:
    """Read the kernel's bitmap syntax, such as `ff,000000f3`. Raises `ValueError`."""
    mask = 0
    for group in text.split(","):
        mask = mask << 32 | int(group, 16)
    if mask < 0:
        raise ValueError(f"{text!r} is not a CPU mask")
    return CpuSet(mask)


def format_mask(cpus: CpuSet) -> str:
    """The kernel refuses a group of more than 32 bits."""
    digits = f"{cpus.mask:x}"
    groups = [digits[max(end - 8, 0) : end] for end in range(len(digits), 0, -8)]
    return ",".join(reversed(groups))


class Interrupts:
    """A mask is named by its path on the machine at `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = str(root).rstrip("/")

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(f"{self._root}/proc/irq") if name.isdigit())

    def read(self, path: str) -> CpuSet:
        # A scan reads hundreds of these, and open() costs several times as much as the system calls.
        descriptor = os.open(self._root + path, os.O_RDONLY)
        try:
            return parse_mask(os.read(descriptor, _LONGEST_MASK).decode())
        except ValueError:
            raise OSError(errno.EINVAL, "it holds no CPU mask", path) from None
        finally:
            os.close(descriptor)

    def write(self, path: str, cpus: CpuSet) -> None:
        descriptor = os.open(self._root + path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, f"{format_mask(cpus)}\n".encode())
        finally:
            os.close(descriptor)

    def effective(self, irq: int) -> CpuSet:
        """The CPUs of its mask that it is delivered to; empty where the kernel does not say."""
        try:
            return self.read(f"/proc/irq/{irq}/effective_affinity")
        except OSError:
            return NO_CPUS

    def handlers(self, irq: int) -> list[str]:
        """The names that drivers gave it, such as `nvme0q3`."""
        try:
            with os.scandir(f"{self._root}/proc/irq/{irq}") as entries:
                return sorted(entry.name for entry in entries if entry.is_dir())
        except OSError:
            return []
