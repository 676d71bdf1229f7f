"""Paths on a machine whose files are mounted beneath a folder, as the host's are in a container."""

import os
import posixpath
from pathlib import Path

_MAX_LINKS = 40  # the kernel's own limit


def under_root(root: Path, path: str) -> Path:
    """Where `path` is, with symbolic links followed as that machine would: `/var/run` stays under `root`."""
    if root == Path("/"):
        return Path(posixpath.normpath("/" + path.lstrip("/")))
    resolved: list[str] = []
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        part = pending.pop()
        if part == "..":
            del resolved[-1:]
        elif part not in ("", "."):
            here = root.joinpath(*resolved, part)
            if not os.path.islink(here):
                resolved.append(part)
                continue
            links += 1
            if links > _MAX_LINKS:
                # A name that cannot exist, since it treats a device as a folder.
                return Path(os.devnull, path.lstrip("/"))
            target = os.readlink(here)
            if target.startswith("/"):
                resolved.clear()
            pending += target.split("/")[::-1]
    return root.joinpath(*resolved)
