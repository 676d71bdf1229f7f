"""The CPU masks of interrupts and unbound workqueues, and irqbalance. Failures are `OSError`."""

import errno
import os
import re
import socket
import struct
from pathlib import Path

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.linux.filetree import FolderTree, under_root
from cpuwarden.linux.sysfs import listed_cpus

DEFAULT_MASK = "/proc/irq/default_smp_affinity"
WORKQUEUE_MASK = "/sys/devices/virtual/workqueue/cpumask"
# Since Linux 6.8 that file takes what is asked for, but shows it less the CPUs of isolated partitions.
_REQUESTED_WORKQUEUE_MASK = f"{WORKQUEUE_MASK}_requested"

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
        if path == WORKQUEUE_MASK and os.path.exists(self._root + _REQUESTED_WORKQUEUE_MASK):
            path = _REQUESTED_WORKQUEUE_MASK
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


_SOCKET_NAME = re.compile(r"irqbalance([0-9]+)\.sock")


class Irqbalance:
    """Tells a running irqbalance which CPUs to leave alone, through the socket that irqbalance-ui uses.

    Nothing is ever asked of it. Before 1.9.4 it can be deaf for a whole balancing interval, and an
    answer to a caller that has given up meanwhile would raise SIGPIPE in it.
    """

    def __init__(self, root: Path = Path("/"), host_root: Path | None = None) -> None:
        """A container shares `/proc` and `/sys` with its host, but has the host's `/run` at `host_root`."""
        self._root = root
        self._sockets = under_root(host_root or root, "/run/irqbalance")

    def running(self) -> list[int]:
        """The pids of those that listen. One that was killed leaves its socket behind."""
        try:
            matches = [_SOCKET_NAME.fullmatch(name) for name in os.listdir(self._sockets)]
        except OSError:
            return []
        pids = sorted(int(match[1]) for match in matches if match)
        return [pid for pid in pids if (self._root / f"proc/{pid}").exists()]

    def ban(self, pid: int, cpus: CpuSet) -> None:
        """Ban these besides the CPUs that it is set up to ban; none returns it to its own settings."""
        # A list given over the socket replaces the configured one.
        banned = str(cpus | self._configured_ban(pid)) if cpus else "NULL"
        # Older versions do not terminate what they receive.
        command = f"settings cpus {banned} \0".encode()
        credentials = struct.pack("iII", os.getpid(), os.geteuid(), os.getegid())
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            connection.setblocking(False)
            connection.connect(str(self._sockets / f"irqbalance{pid}.sock"))
            connection.sendmsg([command], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, credentials)])

    def _configured_ban(self, pid: int) -> CpuSet:
        """In irqbalance's own order of precedence."""
        entries = (self._root / f"proc/{pid}/environ").read_text(errors="replace").split("\0")
        environment = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        try:
            if mask := environment.get("IRQBALANCE_BANNED_CPUS"):
                return parse_mask(mask)
            if "IRQBALANCE_BANNED_CPULIST" in environment:
                return CpuSet.parse(environment["IRQBALANCE_BANNED_CPULIST"])
        except (ValueError, InputError):
            raise OSError(errno.EINVAL, "its own list of banned CPUs is malformed") from None
        tree = FolderTree(self._root)
        return listed_cpus(tree, "isolated") | listed_cpus(tree, "nohz_full")
