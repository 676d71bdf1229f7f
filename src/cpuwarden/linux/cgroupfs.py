"""The one gateway to cgroup files. Every failure carries the path, the value and the errno."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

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

    @property
    def cpuset(self) -> Hierarchy:
        return self.hierarchies["cpuset"]

    @property
    def effective_cpus_file(self) -> str:
        return "cpuset.effective_cpus" if self.version == 1 else "cpuset.cpus.effective"
