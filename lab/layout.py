"""Where things are inside a guest. The scripts in lab/guest mount them there."""

from pathlib import Path

TOOLS = Path("/opt/lab")
BUSYBOX_ARCHIVE = TOOLS / "busybox.tar"

WORK = Path("/lab")
CHECKOUT = WORK / "checkout"
NEEDS = WORK / "needs"

# The one folder that the host sees. All other writes are thrown away with the guest.
OUT = Path("/out")


def in_guest() -> bool:
    """Only the kernel's command line can say so: no variable or file makes a real machine pass."""
    command_line = Path("/proc/cmdline")
    return command_line.exists() and "cpuwarden.lab" in command_line.read_text().split()
