"""Files to text, and YAML or JSON text to plain values."""

import codecs
import io
import json
import os
import sys
from pathlib import Path
from typing import BinaryIO

from cpuwarden.core.errors import InputError
from cpuwarden.formats import json_reader
from cpuwarden.formats.limits import (
    MAX_FILE_BYTES,
    MAX_FOLDER_FILES,
    MAX_NESTING,
    too_deep,
)
from cpuwarden.formats.pasted import LONGEST_PROMPT, foreign_line

STANDARD_INPUT = "-"


def source_name(path: Path | str) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("is closed", remedy="pipe the text in, or name a file", source="standard input")
    return sys.stdin.buffer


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


def list_folder(folder: Path, *, recursive: bool = False) -> list[Path]:
    """The files in a folder, by name. Hidden ones, such as an editor's or a ConfigMap's, are left out."""

    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error) from error

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if recursive and not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_FOLDER_FILES:
            problem = f"holds more than {MAX_FOLDER_FILES:,} files"
            raise InputError(problem, remedy="check the path", source=str(folder))
    # A pipe would keep its reader waiting. A broken link stays, so that the reader can report it.
    return sorted(file for file in files if os.path.isfile(file) or not os.path.exists(file))


def unreadable(source: str, error: OSError) -> InputError:
    remedy = "run as a user who may read it" if isinstance(error, PermissionError) else "check the path"
    return InputError(f"cannot be read: {error.strerror or error}", remedy=remedy, source=source)


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with line ends made plain."""
    if len(data) > MAX_FILE_BYTES:
        problem = f"is larger than {MAX_FILE_BYTES // 2**20} MiB"
        raise InputError(problem, remedy="split it into smaller files", source=source)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    remedy = "save it as UTF-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            "this is not UTF-8 text", remedy=remedy, source=source, place=f"line {line}"
        ) from error
    if "\0" in text:
        raise InputError("holds NUL bytes, so it is not UTF-8 text", remedy=remedy, source=source)
    text = text.lstrip("\N{ZERO WIDTH SPACE}")
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def load_documents(text: str, source: str) -> list[object]:
    """The documents of a YAML stream, or of JSON objects one after another. Empty ones are left out."""
    # Files that were joined with `cat` each bring their own byte-order mark.
    text = text.replace("\N{BYTE ORDER MARK}", "")
    try:
        _refuse_foreign_start(text)
        documents = _load_json_or_yaml(text) if json_reader.starts_as_json(text) else _load_yaml(text)
        _check_nesting(documents)
    except InputError as error:
        raise error.located(source) from error
    return [document for document in documents if document is not None]


def _refuse_foreign_start(text: str) -> None:
    """YAML would read such a line as a value, and complain of a later one or of nothing."""
    start = text[:LONGEST_PROMPT]
    line = start.lstrip().partition("\n")[0]
    if error := foreign_line(line, start.count("\n", 0, start.find(line)) + 1):
        raise error


def _load_yaml(text: str) -> list[object]:
    # PyYAML takes a quarter of the time of a short command, and JSON can do without it.
    from cpuwarden.formats.yaml_reader import load_yaml

    return load_yaml(text)


def _load_json_or_yaml(text: str) -> list[object]:
    try:
        return json_reader.load_json(text)
    except json.JSONDecodeError as error:
        # YAML's flow style starts like JSON. If that fails too, JSON is what the writer meant.
        try:
            return _load_yaml(text)
        except InputError:
            raise json_reader.syntax_error(error) from error


def _check_nesting(documents: list[object]) -> None:
    """Level by level, since aliases can nest values far deeper than the text that holds them."""
    level = documents
    for _ in range(MAX_NESTING + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict):
                below.extend(value.values())
            elif isinstance(value, list):
                below.extend(value)
        if not below:
            return
        level = below
    raise too_deep()
