"""Finds cpuwarden on a node, running or not, and reads its state, settings and status."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cpuwarden.config import (
    LoadedSettings,
    load_settings,
    restore_settings,
)
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.doctor.facts import (
    Config,
    Process,
    UnknownError,
    Warden,
    config_facts,
    require_access,
)
from cpuwarden.doctor.processes import (
    command_line,
    option_values,
    read_processes,
    read_status,
)
from cpuwarden.formats.state import SETTINGS_FILE, STATE_FILE, SavedSettings, SavedState, parse_state
from cpuwarden.formats.status import SOCKET_FILE, State
from cpuwarden.linux.filetree import FileTree, FolderTree
from cpuwarden.linux.status_client import ask_for_report

_ROOT = "0"
_ANSWER_TIMEOUT_S = 5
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
            config = _config_in_force(tree, folder) if "agent" in argv[:5] else None
            config = config or _running_config(tree, paths)
            warden = Warden(True, config, state, runs_pods="agent" not in argv[:5])
            return _with_status(warden, tree, folder)
    for folder in [folders.given] if folders.given else [folders.own, _ROOTS_STATE_DIR]:
        state = _read_state(tree, folder)
        if state and (state.tree or state.pods):
            return Warden(state=state)
    return None


def _with_status(warden: Warden, tree: FileTree, folder: str) -> Warden:
    if not isinstance(tree, FolderTree) or not tree.exists(f"{folder}/{SOCKET_FILE}"):
        return warden
    try:
        status = ask_for_report(tree.root / folder.lstrip("/"), _ANSWER_TIMEOUT_S).status
    except WardenError as error:
        return replace(warden, silence=str(error))
    degraded = [each for each in status.containers if each.state is State.DEGRADED]
    return replace(warden, status=replace(status, notes=[], containers=degraded))


def agents_host_root(tree: FileTree) -> str | None:
    """In the agent's container, its `--host-root`: the files at `/` are then only the image's."""
    own = tree.read("/proc/self/mountinfo")
    if tree.read("/proc/1/mountinfo") in (own, None):
        return None
    with suppress(UnknownError):
        for process, argv in _managing_processes(tree, read_processes(tree)):
            if tree.read(f"/proc/{process.pid}/mountinfo") == own:
                return next(option_values(argv, "--host-root"), None)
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


def _config_in_force(tree: FileTree, folder: str) -> Config | None:
    """What the agent saved, which has its group's settings, and none that it has refused."""
    try:
        saved = msgspec.json.decode(tree.read(f"{folder}/{SETTINGS_FILE}") or "", type=SavedSettings)
        return _warden_facts(restore_settings(saved))
    except (msgspec.DecodeError, RecursionError, InputError):
        return None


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
        raise UnknownError(str(error)) from error


def load_warden_config(paths: Sequence[Path], group: str | None = None) -> Config:
    return _warden_facts(load_settings(paths, group=group))


def _warden_facts(loaded: LoadedSettings) -> Config:
    fields = {**loaded.fields, "cpuManagerPolicy": loaded.settings.policy.value}
    return replace(config_facts(loaded), fields=fields, objections=[])
