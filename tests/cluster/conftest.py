import fcntl
import logging
import os
import socket
import struct

import pytest

from cpuwarden.cluster import events, publisher, retry
from tests.cluster.control_plane import ControlPlane

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def bring_up_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    if os.getpid() != 1:
        pytest.fail("the servers need namespaces of their own: run `make cluster-test`")
    bring_up_loopback()
    with ControlPlane(tmp_path_factory.mktemp("control-plane")).running() as running:
        yield running


@pytest.fixture
def cluster(control_plane):
    """With no nodes or pods."""
    control_plane.clear()
    return control_plane


@pytest.fixture
def figure(capsys):
    """Prints a measured figure even when the test passes."""

    def show(text):
        with capsys.disabled():
            print(f"\n{text}")

    return show


@pytest.fixture
def complaints(caplog):
    """Gives our own warnings so far. What the libraries log depends on when a connection ends."""
    return lambda: [
        record
        for record in caplog.records
        if record.name.startswith("cpuwarden") and record.levelno >= logging.WARNING
    ]


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY_S", 0.001)
    monkeypatch.setattr(events, "_PAUSE_S", 0)
    monkeypatch.setattr(publisher, "_PAUSE_S", 0)


@pytest.fixture
def delays(no_pauses, monkeypatch):
    """The whole seconds of each back-off, which is then skipped."""
    asked, next_delay_s = [], retry.Retry.next_delay_s

    def skipped(self, error=None):
        asked.append(int(next_delay_s(self, error)))
        return 0

    monkeypatch.setattr(retry.Retry, "next_delay_s", skipped)
    return asked
