"""Whether root may trust a path: no other user can write it, or put something else in its place."""

import errno
import os
import stat
from pathlib import Path

from cpuwarden.core.errors import InputError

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
        remedy=f"{remedy}, or use a folder that is root's alone",
        source=str(path),
    )
