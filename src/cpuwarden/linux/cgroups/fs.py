"""The cgroup file system: reading, writing, making and locking. A failure has the path, value and errno."""

import errno
import os
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, Protocol

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import WardenError
from cpuwarden.linux.files import locked

# A cgroup that is removed while one of its files is open gives ENODEV.
VANISHED = (errno.ENOENT, errno.ENODEV)

_READ_SIZE = 65536
# The kernel fills most of a page for each read, so a shorter one was the last.
_SHORT_READ = 1024


class Hierarchy(Protocol):
    """One mounted tree. A cgroup is named by its path from the top; failures are `OSError`."""

    def read(self, cgroup: str, name: str) -> str: ...
    def write(self, cgroup: str, name: str, value: str) -> None: ...
    def children(self, cgroup: str) -> list[str]: ...
    def count_children(self, cgroup: str) -> int: ...
    def exists(self, cgroup: str) -> bool: ...
    def make(self, cgroup: str) -> None: ...
    def remove(self, cgroup: str) -> None: ...


@dataclass(frozen=True, slots=True)
class MountedHierarchy:
    mount_point: str
    mounted_cgroup: str = "/"
    """The cgroup that shows at the mount point; a container may see only its own subtree."""

    def folder(self, cgroup: str) -> str:
        if self.mounted_cgroup == "/" and cgroup[:1] == "/" and cgroup[-1] != "/" and "/.." not in cgroup:
            return self.mount_point + cgroup
        top, closed = self.mounted_cgroup.rstrip("/"), f"{cgroup}/"
        if "/../" in closed or not closed.startswith(f"{top}/"):
            raise FileNotFoundError(2, f"cgroup is outside the mount at {self.mount_point}", cgroup)
        return self.mount_point + cgroup[len(top) :].rstrip("/")

    def read(self, cgroup: str, name: str) -> str:
        # A pass reads thousands of these, and open() costs several times as much as the system calls.
        descriptor = os.open(f"{self.folder(cgroup)}/{name}", os.O_RDONLY)
        try:
            data = b""
            while chunk := os.read(descriptor, _READ_SIZE):
                data += chunk
                if len(chunk) < _SHORT_READ:
                    break
            return data.decode(errors="replace").strip()
        finally:
            os.close(descriptor)

    def write(self, cgroup: str, name: str, value: str) -> None:
        path = f"{self.folder(cgroup)}/{name}"
        try:
            descriptor = os.open(path, os.O_WRONLY)
            try:
                # Without the newline an empty value would be no write at all.
                os.write(descriptor, f"{value}\n".encode())
            finally:
                os.close(descriptor)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {value!r}: {error.strerror}", path) from error

    def children(self, cgroup: str) -> list[str]:
        if not self.count_children(cgroup):
            return []
        with os.scandir(self.folder(cgroup)) as entries:
            return sorted(f"{cgroup.rstrip('/')}/{entry.name}" for entry in entries if entry.is_dir())

    def count_children(self, cgroup: str) -> int:
        # kernfs counts subfolders in the link count, which spares a listing of up to some 60 files.
        return os.stat(self.folder(cgroup)).st_nlink - 2

    def exists(self, cgroup: str) -> bool:
        try:
            return os.path.isdir(self.folder(cgroup))
        except FileNotFoundError:
            return False

    def make(self, cgroup: str) -> None:
        os.mkdir(self.folder(cgroup))

    def remove(self, cgroup: str) -> None:
        os.rmdir(self.folder(cgroup))


@dataclass(frozen=True)
class Cgroups:
    """The node's hierarchies by controller. A hybrid host is version 1, where its cpuset lives."""

    version: Literal[1, 2]
    hierarchies: Mapping[str, Hierarchy]
    """On v2 every available controller maps to the same tree; on v1 `name=systemd` may be a key too."""
    linux: int = 0
    """The kernel's major version."""

    @property
    def cpuset(self) -> Hierarchy:
        return self.hierarchies["cpuset"]

    @property
    def effective_cpus_file(self) -> str:
        return "cpuset.effective_cpus" if self.version == 1 else "cpuset.cpus.effective"


@contextmanager
def unless_vanished() -> Iterator[None]:
    """Cgroups and interrupts come and go under our hands, and one that has gone needs nothing more."""
    try:
        yield
    except OSError as error:
        if error.errno not in VANISHED:
            raise


def children_of(hierarchy: Hierarchy, path: str) -> list[str]:
    """Empty for a cgroup that is gone."""
    with unless_vanished():
        return hierarchy.children(path)
    return []


def make_cgroup(cgroups: Cgroups, hierarchy: Hierarchy, path: str, within: CpuSet | None = None) -> None:
    """Make it if it is missing. A v1 cpuset takes no task while it is empty, so it gets its parent's."""
    if not hierarchy.exists(path):
        hierarchy.make(path)
    if cgroups.version == 2 or hierarchy != cgroups.cpuset:
        return
    parent = posixpath.dirname(path)
    if not hierarchy.read(path, "cpuset.mems"):
        hierarchy.write(path, "cpuset.mems", hierarchy.read(parent, "cpuset.mems"))
    if not hierarchy.read(path, "cpuset.cpus"):
        cpus = CpuSet.parse(hierarchy.read(parent, "cpuset.cpus"))
        hierarchy.write(path, "cpuset.cpus", str(cpus & (within or cpus)))


def missing_controllers(cgroups: Cgroups, path: str) -> list[str]:
    """Those of `cgroups` that a v2 cgroup does not yet hand down to its children."""
    handed_down = cgroups.cpuset.read(path, "cgroup.subtree_control").split()
    return [name for name in cgroups.hierarchies if name not in handed_down]


def set_controllers(unified: Hierarchy, path: str, names: Collection[str], *, enabled: bool) -> None:
    if names:
        sign = "+" if enabled else "-"
        unified.write(path, "cgroup.subtree_control", " ".join(sign + name for name in names))


def processes_in(hierarchy: Hierarchy, path: str) -> set[int]:
    """A cgroup's own processes. Those of another pid namespace are all listed as 0."""
    try:
        return set(map(int, hierarchy.read(path, "cgroup.procs").split()))
    except OSError as error:
        # EOPNOTSUPP: it is threaded, so its domain lists the processes.
        if error.errno in (*VANISHED, errno.EOPNOTSUPP):
            return set()
        raise


def lock_root_cgroup(folder: str, cgroup: str) -> AbstractContextManager[None]:
    """The lock is on the cgroup's own folder, so it holds across state folders and containers."""
    taken = WardenError(
        f"another cpuwarden already manages the root cgroup {cgroup}",
        remedy="stop it first; only `run` can be given a cgroupRoot of its own",
    )
    return locked(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), taken)


def lock_existing_root(cgroups: Cgroups, cgroup: str) -> AbstractContextManager[None]:
    """The same for a root that is somebody else's to create, and so may be missing."""
    tree = cgroups.cpuset
    if isinstance(tree, MountedHierarchy) and tree.exists(cgroup):
        return lock_root_cgroup(tree.folder(cgroup), cgroup)
    return nullcontext()
