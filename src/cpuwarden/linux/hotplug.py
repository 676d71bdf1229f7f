"""Noticing that CPUs came or went."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cpuwarden.core.cpuset import CpuSet

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1
_LARGEST_EVENT = 8192
_CHANGES = (b"online@", b"offline@", b"add@", b"remove@")

# The SMT switch takes CPUs one by one, and a placement made half way through would have to move again.
_QUIET_S = 0.25
_LONGEST_DELAY_S = 3.0


class Replugs:
    """Finds CPUs that went offline and came back unseen: each return makes a new `topology` folder."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._cpus = root / "sys/devices/system/cpu"
        self._inodes: dict[int, int] = {}

    def since_last_call(self, online: CpuSet) -> CpuSet:
        earlier, self._inodes = self._inodes, {}
        for cpu in online:
            with suppress(OSError):
                self._inodes[cpu] = os.stat(f"{self._cpus}/cpu{cpu}/topology").st_ino
        return CpuSet.of(cpu for cpu, inode in earlier.items() if self._inodes.get(cpu) != inode)


async def watch_hotplug(on_change: Callable[[], None]) -> None:
    """Call back once after each burst of CPU events, until cancelled. It is only a prompt to look again."""
    try:
        with _open_uevents() as uevents:
            await follow_uevents(uevents, on_change)
    except OSError as error:
        log.info("no hotplug events from the kernel (%s); the periodic pass will notice changes", error)
    await asyncio.Event().wait()


async def follow_uevents(uevents: socket.socket, on_change: Callable[[], None]) -> None:
    clock = asyncio.get_running_loop().time
    while True:
        await _wait_for_cpu_event(uevents)
        deadline = clock() + _LONGEST_DELAY_S
        try:
            while True:
                async with asyncio.timeout_at(min(clock() + _QUIET_S, deadline)):
                    await _wait_for_cpu_event(uevents)
        except TimeoutError:
            on_change()


def _open_uevents() -> socket.socket:
    uevents = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT)
    try:
        uevents.setblocking(False)
        uevents.bind((0, _KERNEL_GROUP))
    except OSError:
        uevents.close()
        raise
    return uevents


async def _wait_for_cpu_event(uevents: socket.socket) -> None:
    while True:
        # A receive that finds data does not yield, so a storm of device events would hold up the loop.
        await asyncio.sleep(0)
        try:
            event = await asyncio.get_running_loop().sock_recv(uevents, _LARGEST_EVENT)
        except OSError as error:
            if error.errno == errno.ENOBUFS:
                # The queue overflowed, and a CPU event may be among those lost.
                return
            raise
        if event.startswith(_CHANGES) and b"SUBSYSTEM=cpu" in event.split(b"\0"):
            return
