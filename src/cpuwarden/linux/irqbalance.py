"""Tell a running irqbalance which CPUs to leave alone, through the socket that irqbalance-ui uses.

Nothing is ever asked of it. Before 1.9.4 it can be deaf for a whole balancing interval, and an
answer to a caller that has given up meanwhile would raise SIGPIPE in it.
"""

import errno
import os
import re
import socket
import struct
from pathlib import Path

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.irq import parse_mask
from cpuwarden.linux.sysfs import read_cpu_list

_SOCKET_NAME = re.compile(r"irqbalance([0-9]+)\.sock")


class Irqbalance:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._sockets = root / "run/irqbalance"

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
        return self._kernel_list("isolated") | self._kernel_list("nohz_full")

    def _kernel_list(self, name: str) -> CpuSet:
        try:
            return read_cpu_list(FolderTree(self._root), f"/sys/devices/system/cpu/{name}") or NO_CPUS
        except InputError:
            # Some kernels print "(null)" for no CPUs.
            return NO_CPUS
