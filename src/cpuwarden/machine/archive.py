"""A `.tar.gz` of a machine's files, held in memory: nothing is unpacked, and links lead only inside it."""

import gzip
import io
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import BinaryIO, Final

from cpuwarden.core.errors import InputError
from cpuwarden.linux.filetree import MAX_TREE_FILE_BYTES, file_text, follow_links

MAX_UNPACKED_BYTES: Final = 128 * 2**20
MAX_ENTRIES: Final = 100_000
MAX_PATH_LENGTH: Final = 4096
MAX_PATH_DEPTH: Final = 64

_SMALLER = "save only what is needed, with `cpuwarden capture`"


class MemoryTree:
    """A `FileTree` of texts and symbolic links by absolute path. A path that ends in `/` is a folder."""

    def __init__(self, files: Mapping[str, str], links: Mapping[str, str] | None = None) -> None:
        self._files = files
        self._links = links or {}
        self._entries: dict[str, set[str]] = defaultdict(set)
        for path in (*self._files, *self._links):
            self._enter(path)

    def read(self, path: str) -> str | None:
        return self._files.get(self._resolve(path))

    def names(self, folder: str) -> list[str]:
        return sorted(self._entries.get(self._resolve(folder), ()))

    def folders(self, folder: str) -> list[str]:
        parent = self._resolve(folder)
        return [name for name in self.names(folder) if posixpath.join(parent, name) in self._entries]

    def exists(self, path: str) -> bool:
        resolved = self._resolve(path)
        return resolved in self._files or resolved in self._entries

    def forbidden(self, path: str) -> bool:
        return False

    def _enter(self, path: str) -> None:
        while path.strip("/"):
            path, name = posixpath.split(path)
            known = path in self._entries
            self._entries[path].update([name] if name else [])
            if known:
                return
            if len(self._entries) > MAX_ENTRIES:
                raise InputError(f"the archive has more than {MAX_ENTRIES} directories", remedy=_SMALLER)

    def _resolve(self, path: str) -> str:
        return path if path in self._files else follow_links(path, self._links.get) or ""


class _Headers(io.BytesIO):
    """Only headers are read from this. tarfile takes an extended one whole, and parses a long one slowly."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 2 * MAX_PATH_LENGTH:
            raise InputError("a header in the archive is too long", remedy=_SMALLER)
        return super().read(size)


def read_archive(stream: BinaryIO) -> MemoryTree:
    try:
        with gzip.GzipFile(fileobj=stream) as unpacked:
            data = unpacked.read(MAX_UNPACKED_BYTES + 1)
        if len(data) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB", remedy=_SMALLER)
        with tarfile.open(fileobj=_Headers(data), mode="r:") as archive:
            files, links = _read_members(archive, data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"not a whole gzip file ({error})", remedy="copy it again") from error
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        problem = f"what it unpacks to is not a whole tar archive ({error})"
        raise InputError(problem, remedy="copy it again, or unpack it if it is text") from error
    # `tar czf node.tar.gz node/` puts everything one or more folders down.
    tops = {path.partition("/sys/devices/system/")[0] for path in files if "/sys/devices/system/" in path}
    top = min(tops, key=len, default="")
    return MemoryTree(_beneath(top, files), _beneath(top, links))


def _read_members(archive: tarfile.TarFile, data: bytes) -> tuple[dict[str, str], dict[str, str]]:
    files: dict[str, str] = {}
    links: dict[str, str] = {}
    for count, member in enumerate(archive, start=1):
        if count > MAX_ENTRIES:
            raise InputError(f"the archive has more than {MAX_ENTRIES} entries", remedy=_SMALLER)
        path = _member_path(member.name)
        if member.size < 0:
            raise ValueError("an entry has a negative size")
        if member.isdir():
            files[path.rstrip("/") + "/"] = ""
        elif member.issym():
            _member_path(member.linkname)
            links[path] = member.linkname
        elif member.islnk():
            links[path] = posixpath.relpath(_member_path(member.linkname), posixpath.dirname(path))
        elif member.isreg() and not member.issparse() and member.size <= MAX_TREE_FILE_BYTES:
            files[path] = file_text(data[member.offset_data : member.offset_data + member.size])
    return files, links


def _member_path(name: str) -> str:
    if len(name) > MAX_PATH_LENGTH or name.count("/") > MAX_PATH_DEPTH:
        raise InputError(f"the path {name[:60]!r}... in the archive is too long", remedy=_SMALLER)
    return posixpath.normpath("/" + name.lstrip("/"))


def _beneath(top: str, entries: Mapping[str, str]) -> dict[str, str]:
    return {path.removeprefix(top): value for path, value in entries.items() if path.startswith(f"{top}/")}
