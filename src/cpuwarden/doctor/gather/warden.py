"""cpuwarden on the node: whether it runs, with which settings, and what it has saved."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cpuwarden.core.errors import InputError
from cpuwarden.doctor.facts import Config, Process, UnknownError, Warden
from cpuwarden.doctor.gather.access import require_access
from cpuwarden.doctor.gather.processes import command_line, option_values, read_status
from cpuwarden.doctor.gather.settings import load_warden_config
from cpuwarden.formats.state import STATE_FILE, SavedState, parse_state
from cpuwarden.linux.filetree import FileTree, FolderTree

_ROOT = "0"
_ROOTS_STATE_DIR = "/var/lib/cpuwarden"
_NOT_MANAGING = frozenset({"--dry-run", "--prepare", "--help", "-h"})


@dataclass(frozen=True)
class StateDirs:
    given: str | None = None
    """The only one to look at."""
    own: str = _ROOTS_STATE_DIR
    """Where a `run` of this user's goes by default."""


def find_warden(tree: FileTree, processes: Sequence[Process], folders: StateDirs) -> Warden | None:
    for process, argv in _managing_processes(tree, processes):
        # An ordinary user's default depends on that process's environment, which is never read.
        default = _ROOTS_STATE_DIR if _user(tree, process.pid) == _ROOT else folders.given or folders.own
        folder = _as_seen_by(tree, process, next(option_values(argv, "--state-dir"), default))
        if folders.given is None or _same_folder(folders.given, folder):
            state = _read_state(tree, folder)
            paths = [_as_seen_by(tree, process, path) for path in option_values(argv, "--config")]
            return Warden(running=True, config=_running_config(tree, paths), state=state)
    for folder in [folders.given] if folders.given else [folders.own, _ROOTS_STATE_DIR]:
        state = _read_state(tree, folder)
        if state and (state.tree or state.pods):
            return Warden(state=state)
    return None


def _same_folder(resolved: str, folder: str) -> bool:
    try:
        return resolved in (folder, os.path.realpath(folder))
    except PermissionError:
        # It leads through another user's /proc/PID/root.
        return False


def _managing_processes(tree: FileTree, processes: Sequence[Process]) -> Iterator[tuple[Process, list[str]]]:
    trusted_users = {_ROOT, _user(tree, "self")}
    for process in processes:
        if not process.name.startswith(("cpuwarden", "python")):
            continue
        argv = command_line(tree, process)
        words = [word.rpartition("/")[2] for word in argv[:5]]
        manages = any(pair in (("cpuwarden", "run"), ("cpuwarden", "agent")) for pair in pairwise(words))
        # Anyone can start a process of that name, and its arguments say which files are read next.
        if manages and _NOT_MANAGING.isdisjoint(argv) and _user(tree, process.pid) in trusted_users:
            yield process, argv


def _user(tree: FileTree, process: int | str) -> str:
    return read_status(tree, f"/proc/{process}").get("Uid", _ROOT).partition("\t")[0]


def _as_seen_by(tree: FileTree, process: Process, path: str) -> str:
    """In a DaemonSet, the agent's files are mounted only in its own container."""
    if not path.startswith("/"):
        return f"/proc/{process.pid}/cwd/{path}"
    return path if tree.exists(path) else f"/proc/{process.pid}/root{path}"


def _running_config(tree: FileTree, paths: Sequence[str]) -> Config | None:
    if not isinstance(tree, FolderTree):
        return None
    located = [tree.root / path.lstrip("/") for path in paths]
    try:
        return (
            load_warden_config(located) if all(path.is_file() or path.is_dir() for path in located) else None
        )
    except (InputError, OSError):
        return None


def _read_state(tree: FileTree, folder: str) -> SavedState | None:
    path = f"{folder}/{STATE_FILE}"
    require_access(tree, path)
    text = tree.read(path)
    try:
        return None if text is None else parse_state(text, path)
    except InputError as error:
        raise UnknownError(f"{path} is damaged; cpuwarden sets it aside at its next start") from error
