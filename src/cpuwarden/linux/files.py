"""Files that root must be able to trust: atomic writes, saved records, locks, ownership, socket paths."""

import errno
import fcntl
import itertools
import logging
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from cpuwarden.core.errors import InputError, WardenError

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_SAVED_BYTES = 64 * 2**20


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """On `OSError`, such as a full disk, the old file stands and no draft is left behind."""
    write_draft(path, data, mode)
    with _removed_on_failure(draft_of(path)) as draft:
        sync(draft)
        os.replace(draft, path)
    sync(path.parent)


def draft_of(path: Path) -> Path:
    # A fixed name means that drafts orphaned by crashes cannot pile up.
    return path.with_name(f".{path.name.removeprefix('.')}.new")


def write_draft(path: Path, data: bytes, mode: int = 0o600) -> None:
    """The quick half of `write_atomically`. The draft outlasts this process, but maybe not the machine."""
    with _removed_on_failure(draft_of(path)) as draft:
        draft.unlink(missing_ok=True)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)


def remove_saved(path: Path) -> None:
    """With its drafts and corrupt copies. A draft that must outlast a crash has a draft of its own."""
    draft = draft_of(path)
    for each in (path, draft, draft_of(draft), *corrupt_copies(path)):
        each.unlink(missing_ok=True)


@contextmanager
def _removed_on_failure(draft: Path) -> Iterator[Path]:
    try:
        yield draft
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class NewerFormatError(InputError):
    """A later release saved this file. It must be neither changed nor deleted."""

    def __init__(self, path: Path, found: int, known: int) -> None:
        super().__init__(
            f"a newer cpuwarden saved it in format {found}, and this one reads format {known}",
            remedy="use that release, or let it stop cleanly before going back to this one",
            source=str(path),
        )


class _Header(msgspec.Struct):
    version: int


def load_versioned(
    path: Path,
    kind: type[T],
    version: int,
    *,
    dec_hook: Callable[[type, Any], Any] | None = None,
    read_only: bool = False,
) -> T | None:
    """Read a JSON object whose `version` is at most this one. None if it is absent or corrupt.

    A corrupt file is set aside unless `read_only`. Raises `NewerFormatError`, or `OSError` from reading.
    """
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SAVED_BYTES)
    except FileNotFoundError:
        return None
    try:
        found = msgspec.json.decode(data, type=_Header).version
        if 1 <= found <= version:
            return msgspec.json.decode(data, type=kind, dec_hook=dec_hook)
        if found < 1:
            raise ValueError(f"there is no format {found}")
    except (msgspec.DecodeError, ValueError, RecursionError, InputError) as error:
        log.warning("%s is corrupt, and is ignored: %s", path, error)
        if not read_only:
            set_aside(path)
        return None
    raise NewerFormatError(path, found, version)


def set_aside(path: Path) -> None:
    """Keep a bad file as NAME.corrupt, NAME.corrupt.2 and so on, so that no earlier one is lost."""
    names = (f"{path}.corrupt" + (f".{count}" if count > 1 else "") for count in itertools.count(1))
    try:
        aside = path.rename(next(name for name in names if not os.path.lexists(name)))
    except OSError as error:
        log.warning("cannot set %s aside: %s", path, error.strerror)
    else:
        log.warning("it is kept as %s", aside)


def corrupt_copies(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name}.corrupt*"))


@contextmanager
def locked(descriptor: int, if_taken: WardenError) -> Iterator[None]:
    """Never waits. The descriptor is closed on the way out."""
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise if_taken from None
        yield
    finally:
        os.close(descriptor)


_MAX_LINKS = 40


def require_root_only(path: Path, *, may_be_sticky: bool = False) -> None:
    """Raise `InputError` if this process is root and another user controls the path. May raise `OSError`."""
    if os.geteuid() != 0:
        return
    # Links are followed by hand, since every folder and link on the way counts.
    here = Path("/")
    remaining = list(reversed(path.absolute().parts))
    links = 0
    while remaining:
        part = remaining.pop()
        step = here.parent if part == ".." else here / part
        status = step.lstat()
        _check(path, step, status, sticky_suffices=may_be_sticky or bool(remaining))
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            remaining.extend(reversed(step.readlink().parts))


def _check(path: Path, step: Path, status: os.stat_result, *, sticky_suffices: bool) -> None:
    # In a sticky folder others can add entries, which are then theirs, but cannot replace root's.
    is_sticky = stat.S_ISDIR(status.st_mode) and bool(status.st_mode & stat.S_ISVTX) and sticky_suffices
    # With an access control list, the group bits are the most that any named user may do.
    is_open = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)) and not stat.S_ISLNK(status.st_mode)
    if status.st_uid != 0:
        cause, remedy = f"user {status.st_uid} owns {step}", "give it to root (chown root)"
    elif is_open and not is_sticky:
        cause, remedy = f"other users can write {step}", "take that away (chmod go-w)"
    else:
        return
    raise InputError(
        f"{cause}, and so could run commands as root",
        remedy=f"{remedy}, or use a directory that is root's alone",
        source=str(path),
    )


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """An address for `bind` or `connect` that fits the kernel's 107 bytes however long the path is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
