"""A runtime looks for a mount's source on the host, and fails the container if it is not there."""

import os
from contextlib import suppress
from pathlib import Path

from cpuwarden.formats.rooted import under_root


class MountCheck:
    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self.missing: Path | None = None
        """The last file that failed."""

    def passes(self, file: Path) -> bool:
        """Whether the host has this very file at the same path."""
        with suppress(OSError):
            if file.is_absolute() and os.path.samefile(file, under_root(self._host_root, str(file))):
                return True
        self.missing = file
        return False
