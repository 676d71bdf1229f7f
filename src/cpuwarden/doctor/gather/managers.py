"""The settings and saved state of the two programs that may manage a node's CPUs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from cpuwarden.core.errors import InputError
from cpuwarden.doctor.configs import checkpoint_path
from cpuwarden.doctor.facts import Config, Kubelet, Process, StateFile, UnknownError, Warden
from cpuwarden.doctor.gather.processes import command_line, option_values, read_status
from cpuwarden.formats.checkpoint import parse_checkpoint
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.settings import (
    KubeletSettings,
    LoadedSettings,
    load_kubelet_settings,
    load_settings,
    settings_from_fields,
)
from cpuwarden.formats.settings.layers import Kind
from cpuwarden.formats.settings.load import DEFAULT_ROOT_DIR
from cpuwarden.formats.settings.sources import Sources
from cpuwarden.formats.state import STATE_FILE, SavedState, parse_state
from cpuwarden.linux.filetree import FileTree, FolderTree
from cpuwarden.linux.kubelet import find_kubelet

_STATE_DIR = "/var/lib/cpuwarden"
_KUBEADM_CONFIG = f"{DEFAULT_ROOT_DIR}/config.yaml"
_NOT_MANAGING = frozenset({"--dry-run", "--prepare", "--help", "-h"})


@dataclass(frozen=True)
class GivenSettings:
    kubelet: Kubelet | None
    warden: Config | None


def load_given(paths: Sequence[Path], tree: FileTree | None) -> GivenSettings:
    """A WardenConfiguration speaks for cpuwarden, and anything else for the kubelet."""
    ours = [path for path in paths if _is_warden_configuration(path)]
    theirs = [path for path in paths if path not in ours]
    root = tree.root if isinstance(tree, FolderTree) else Path("/")
    return GivenSettings(
        kubelet=_kubelet(load_kubelet_settings(theirs, root=root)) if theirs else None,
        warden=_warden_config(ours) if ours else None,
    )


def read_kubelet(tree: FileTree) -> Kubelet | None:
    if not isinstance(tree, FolderTree):
        return _kubelet_in_archive(tree)
    try:
        found = find_kubelet(None, tree.root)
    except InputError as error:
        if "cannot be read" in error.problem:
            raise UnknownError(f"{error.source}: {error.problem}; run as root, or give --config") from error
        raise
    if found is None:
        require_access(tree, _KUBEADM_CONFIG)
        return None
    return _kubelet(found)


def read_checkpoint(tree: FileTree, kubelet: Kubelet | None) -> StateFile | None:
    path = checkpoint_path(kubelet)
    require_access(tree, path)
    text = tree.read(path)
    try:
        return None if text is None else StateFile(path, parse_checkpoint(text, path))
    except InputError:
        return StateFile(path, None)


def find_warden(tree: FileTree, processes: Sequence[Process], state_dir: str | None) -> Warden | None:
    for process, argv in _managing_processes(tree, processes):
        # Another user's default folder depends on their environment, which is never read.
        default = _STATE_DIR if _user(tree, str(process.pid)) == "0" else state_dir or _STATE_DIR
        folder = _as_seen_by(tree, process, next(option_values(argv, "--state-dir"), default))
        if state_dir is None or _same_folder(state_dir, folder):
            state = _read_state(tree, folder)
            paths = [_as_seen_by(tree, process, path) for path in option_values(argv, "--config")]
            return Warden(running=True, config=_running_config(tree, paths), state=state)
    state = _read_state(tree, state_dir or _STATE_DIR)
    return Warden(state=state) if state and (state.tree or state.pods) else None


def _same_folder(resolved: str, folder: str) -> bool:
    try:
        return resolved in (folder, os.path.realpath(folder))
    except PermissionError:
        # It leads through another user's /proc/PID/root.
        return False


def require_access(tree: FileTree, path: str) -> None:
    if tree.forbidden(path):
        raise UnknownError(f"this user may not read {path}; run as root")


def _is_warden_configuration(path: Path) -> bool:
    # A pipe can be read only once, and what comes through one is the kubelet's, as from /configz.
    if not (path.is_file() or path.is_dir()):
        return False
    sources = Sources(Path("/"))
    sources.add_paths([path])
    return {layer.kind for layer in sources.layers} == {Kind.WARDEN}


def _config(loaded: LoadedSettings) -> Config:
    objections = [str(objection) for objection in loaded.objections]
    missing = [str(path) for path in loaded.missing]
    return Config(dict(loaded.fields), dict(loaded.origins), list(loaded.lookalikes), objections, missing)


def _kubelet(found: KubeletSettings) -> Kubelet:
    return Kubelet(_config(found), found.root_dir)


def _warden_config(paths: Sequence[Path]) -> Config:
    loaded = load_settings(paths)
    fields = {**loaded.fields, "cpuManagerPolicy": loaded.settings.policy.value}
    return Config(fields, dict(loaded.origins), list(loaded.lookalikes))


def _kubelet_in_archive(tree: FileTree) -> Kubelet | None:
    """For an archive that someone made by hand; `capture` records what it found on the node itself."""
    documents = load_documents(tree.read(_KUBEADM_CONFIG) or "", _KUBEADM_CONFIG)
    if not documents or not isinstance(documents[0], dict):
        return None
    return Kubelet(_config(settings_from_fields(documents[0], _KUBEADM_CONFIG)), DEFAULT_ROOT_DIR)


def _managing_processes(tree: FileTree, processes: Sequence[Process]) -> Iterator[tuple[Process, list[str]]]:
    trusted_users = {"0", _user(tree, "self")}
    for process in processes:
        if not process.name.startswith(("cpuwarden", "python")):
            continue
        argv = command_line(tree, process)
        words = [word.rpartition("/")[2] for word in argv[:5]]
        manages = any(pair in (("cpuwarden", "run"), ("cpuwarden", "agent")) for pair in pairwise(words))
        # Anyone can start a process of that name, and its arguments say which files are read next.
        if manages and _NOT_MANAGING.isdisjoint(argv) and _user(tree, str(process.pid)) in trusted_users:
            yield process, argv


def _user(tree: FileTree, process: str) -> str:
    return read_status(tree, f"/proc/{process}").get("Uid", "0").partition("\t")[0]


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
        return _warden_config(located) if all(path.is_file() or path.is_dir() for path in located) else None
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
