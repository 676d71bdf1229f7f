"""sd_notify(3): readiness and the watchdog, for a unit of `Type=notify`."""

import os
import socket
from contextlib import suppress


def notify_systemd(message: str) -> None:
    """Does nothing outside such a unit."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        # A leading @ stands for the abstract namespace.
        sender.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)
