"""The files, directories and standard input that a user names, as text."""

import io
import json
import os
import sys
from pathlib import Path
from typing import BinaryIO

from cpuwarden.core.errors import InputError

STANDARD_INPUT = "-"
MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")

# Each limit is far above real use, and far below what exhausts memory.
MAX_FILE_BYTES = 64 * 2**20
MAX_MACHINE_TEXT_BYTES = 8 * 2**20
MAX_DIRECTORY_FILES = 10_000


def source_name(path: Path | str) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("is closed", remedy="pipe the text in, or name a file", source="standard input")
    return sys.stdin.buffer


def unreadable(source: str, error: OSError) -> InputError:
    remedy = "run as a user who may read it" if isinstance(error, PermissionError) else "check the path"
    return InputError(f"cannot be read: {error.strerror or error}", remedy=remedy, source=source)


def read_input(path: Path | str) -> str:
    """The text of a file, or of standard input for `-`."""
    source = source_name(path)
    try:
        if str(path) == STANDARD_INPUT:
            data = standard_input().read(MAX_FILE_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(source, error) from error
    except ValueError as error:
        raise InputError("this is not a path", remedy="remove its NUL character", source=source) from error
    return decode_text(data, source)


def list_directory(directory: Path, *, recursive: bool = False) -> list[Path]:
    """The files in a directory, by name. Hidden ones, such as an editor's or a ConfigMap's, are left out."""

    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error) from error

    files: list[Path] = []
    for parent, directories, names in os.walk(directory, onerror=refuse):
        directories[:] = [name for name in directories if recursive and not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_DIRECTORY_FILES:
            problem = f"holds more than {MAX_DIRECTORY_FILES:,} files"
            raise InputError(problem, remedy="check the path", source=str(directory))
    # A pipe would keep its reader waiting. A broken link stays, so that the reader can report it.
    return sorted(file for file in files if os.path.isfile(file) or not os.path.exists(file))


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with line ends made plain."""
    if len(data) > MAX_FILE_BYTES:
        problem = f"is larger than {MAX_FILE_BYTES // 2**20} MiB"
        raise InputError(problem, remedy="split it into smaller files", source=source)
    remedy = "save it as UTF-8"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        place = "line " + str(data.count(b"\n", 0, error.start) + 1)
        raise InputError("this is not UTF-8 text", remedy=remedy, source=source, place=place) from error
    if "\0" in text:
        remedy += "; from /proc/PID/cmdline, pipe it through `xargs -0`"
        raise InputError("holds NUL bytes, which text does not", remedy=remedy, source=source)
    return text
