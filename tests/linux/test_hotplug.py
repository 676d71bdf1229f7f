import asyncio
import errno
import socket

import pytest

from cpuwarden.linux import hotplug

OFFLINE = b"offline@/devices/system/cpu/cpu2\0ACTION=offline\0SUBSYSTEM=cpu\0SEQNUM=7\0"
OTHERS = (
    b"add@/devices/virtual/net/veth0\0ACTION=add\0SUBSYSTEM=net\0",
    b"add@/devices/virtual/cpuid/cpu2\0ACTION=add\0SUBSYSTEM=cpuid\0",
)


def calls_after(events, monkeypatch):
    monkeypatch.setattr(hotplug, "_QUIET_S", 0.05)

    async def listen():
        calls = []
        kernel, ours = socket.socketpair(type=socket.SOCK_DGRAM)
        with kernel, ours:
            ours.setblocking(False)
            for event in events:
                kernel.send(event)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(hotplug.follow_uevents(ours, lambda: calls.append(1)), 0.4)
        return len(calls)

    return asyncio.run(listen())


def test_a_burst_of_cpu_events_is_one_call(monkeypatch):
    assert calls_after([OFFLINE, *OTHERS, OFFLINE, OFFLINE], monkeypatch) == 1


def test_other_devices_are_ignored(monkeypatch):
    assert calls_after(OTHERS, monkeypatch) == 0


def test_without_a_socket_it_waits_to_be_cancelled(monkeypatch):
    def refuse():
        raise OSError(errno.EAFNOSUPPORT, "no netlink")

    monkeypatch.setattr(hotplug, "_open_uevents", refuse)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(hotplug.watch_hotplug(pytest.fail), 0.05))
