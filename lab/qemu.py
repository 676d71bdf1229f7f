"""QEMU's command line for a guest."""

from collections.abc import Sequence
from pathlib import Path

from lab import layout
from lab.guests import Guest
from lab.kernels import Kernel

QEMU = "qemu-system-x86_64"

KERNEL_ARGS = (
    "cpuwarden.lab",
    "console=ttyS0",
    "quiet",
    "panic=-1",
    # Fixed addresses let QEMU reuse the code that it translated for an earlier process.
    "nokaslr",
    "norandmaps",
    # Protection and self-tests that only cost time here.
    "mitigations=off",
    "init_on_alloc=0",
    "cryptomgr.notests",
    "audit=0",
    "apparmor=0",
    # CPUs that take turns on one core look stalled to the kernel.
    "nowatchdog",
    "no_timer_check",
    "tsc=reliable",
    "rcupdate.rcu_cpu_stall_suppress=1",
)


def command(guest: Guest, kernel: Kernel, disks: Sequence[Path], out: Path, *, reboots: bool) -> list[str]:
    words = [QEMU, "-nodefaults", "-display", "none", "-nic", "none"]
    # A panic resets the machine. Where that does not end QEMU, run-tests does at the next boot.
    words += [] if reboots else ["-no-reboot"]
    # On one host core, a single thread for all CPUs is the faster emulation: it needs no locks.
    words += ["-machine", "q35", "-cpu", "Nehalem", "-accel", "tcg,thread=single"]
    words += _topology(guest)
    words += ["-kernel", str(kernel.image), "-initrd", str(kernel.initrd), "-append", _kernel_args(guest)]
    for disk in disks:
        words += ["-drive", f"file={_escaped(disk)},format=raw,if=virtio,snapshot=on,cache=unsafe"]
    words += ["-virtfs", f"local,path={_escaped(out)},mount_tag=out,security_model=none"]
    return [*words, "-serial", f"file:{out / 'console.log'}"]


def _topology(guest: Guest) -> list[str]:
    node_mib = guest.memory_mib // guest.sockets
    shape = f"sockets={guest.sockets},cores={guest.cores},threads={guest.threads}"
    words = ["-m", str(node_mib * guest.sockets), "-smp", f"{guest.cpu_count},{shape}"]
    for node in range(guest.sockets):
        words += ["-object", f"memory-backend-ram,id=memory{node},size={node_mib}M"]
        words += ["-numa", f"node,nodeid={node},memdev=memory{node}"]
        words += ["-numa", f"cpu,node-id={node},socket-id={node}"]
    return words


def _kernel_args(guest: Guest) -> str:
    if guest.systemd:
        init = ["lab_init=/usr/lib/systemd/systemd", "systemd.unit=lab.service"]
        if guest.cgroup == "v1":
            init += ["systemd.unified_cgroup_hierarchy=0", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"]
    else:
        init = [f"lab_init={layout.CHECKOUT}/lab/guest/shell-init", f"lab_cgroup={guest.cgroup}"]
    return " ".join([*KERNEL_ARGS, *init, *guest.kernel_args])


def _escaped(path: Path) -> str:
    return str(path).replace(",", ",,")
