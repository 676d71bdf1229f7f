"""Namespaces in which a kubelet cannot change this machine.

Left alone, a kubelet sets sysctls, moves processes between cgroups and writes all over /var.
"""

import ctypes
import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

UNSHARE = (
    *("unshare", "--mount", "--pid", "--net", "--uts", "--ipc"),
    *("--fork", "--kill-child", "--mount-proc", "--propagation=private"),
)
SCRATCH = Path("/run/rig")

_NAMESPACES = ("mnt", "pid", "net", "uts", "ipc")
_WRITABLE = ("/run", "/var/lib", "/var/log")
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 0x1, 0x20, 0x1000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
# The first six are the values that the kubelet would otherwise set; the others it only reads.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/pid_max": 2**22,
    "kernel/threads-max": 2**20,
    "kernel/osrelease": os.uname().release,
    "kernel/random/boot_id": "made-up",
    "net/core/somaxconn": 4096,
}


def own_namespaces() -> dict[str, str]:
    return {kind: os.readlink(f"/proc/self/ns/{kind}") for kind in _NAMESPACES}


def seal(outside: Mapping[str, str]) -> None:
    """`outside` is `own_namespaces()` of the process that ran UNSHARE."""
    _refuse_if(list(_namespace_faults(outside)))
    for point in _guarded_mounts():
        make_read_only(point)
    for folder in _WRITABLE:
        cover_with_tmpfs(folder)
    for name, value in _SYSCTLS.items():
        write_file(SCRATCH / "sysctls" / name, value)
    _mount(str(SCRATCH / "sysctls"), "/proc/sys", flags=_MS_BIND)
    _mount("/dev/null", "/dev/kmsg", flags=_MS_BIND)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def require_sealed(outside: Mapping[str, str]) -> None:
    """Asks the kernel, and trusts nothing that `seal` did."""
    faults = list(_namespace_faults(outside))
    for point in _guarded_mounts():
        if not os.statvfs(point).f_flag & os.ST_RDONLY:
            faults.append(f"{point} is writable")
    if os.stat("/proc/sys").st_dev == os.stat("/proc").st_dev:
        faults.append("/proc/sys is the real one")
    _refuse_if(faults)


def cover_with_tmpfs(folder: str | Path) -> None:
    _mount("tmpfs", str(folder), kind="tmpfs")


def cover_with_text(file: str, text: str) -> None:
    stand_in = SCRATCH / Path(file).name
    write_file(stand_in, text)
    _mount(str(stand_in), file, flags=_MS_BIND)


def make_read_only(point: str | Path) -> None:
    """With MS_BIND the flag belongs to this namespace's mount, and not to the file system."""
    kept = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount("", str(point), flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept)


def write_file(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{content}\n")


def _refuse_if(faults: list[str]) -> None:
    if faults:
        raise SystemExit(f"refusing to run a kubelet here: {'; '.join(faults)}")


def _namespace_faults(outside: Mapping[str, str]) -> Iterator[str]:
    for kind, identity in own_namespaces().items():
        if identity == outside[kind]:
            yield f"the {kind} namespace is the caller's"
    if os.getpid() != 1:
        yield "this is not process 1, so the kubelet could outlive it"
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        yield "there is a network device besides loopback"
    if " shared:" in Path("/proc/self/mountinfo").read_text():
        yield "mounts would propagate to other namespaces"


def _guarded_mounts() -> Iterator[str]:
    """The root, all of /sys, and cgroups wherever they are mounted."""
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _source, escaped, kind = line.split()[:3]
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
        if point == "/" or Path(point).is_relative_to("/sys") or kind in ("cgroup", "cgroup2"):
            yield point


def _mount(source: str, target: str, *, kind: str = "", flags: int = 0) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)
