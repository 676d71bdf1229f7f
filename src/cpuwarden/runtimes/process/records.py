"""What the runtime keeps in the state directory. It may be missing, stale or corrupt.

site.json                          where the cgroups are, and what was made for them
pods/UID/pod.json                  the manifest that the pod runs from
pods/UID/CONTAINER.status          written by the supervisor
logs/NAMESPACE_POD/CONTAINER.log
"""

import errno
import logging
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Pod
from cpuwarden.linux.files import NewerFormatError, load_versioned, write_atomically
from cpuwarden.linux.procfs import boot_id
from cpuwarden.runtimes.process import supervisor
from cpuwarden.runtimes.process.manifest import Manifest, read_manifest

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1
LOG_BYTES = 4 * 2**20
DEPARTED_LOGS_KEPT = 100

_MAX_FILE_NAME = 255
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class _Envelope(msgspec.Struct, Generic[T]):
    version: int
    boot_id: str
    content: T


class _SavedPod(msgspec.Struct):
    source: bytes
    document: dict[str, object]


def save(path: Path, content: object) -> None:
    try:
        _write(path, content)
    except (OSError, ValueError, OverflowError) as error:
        log.warning("cannot save %s, so a restart after a crash will know less: %s", path, error)


def _write(path: Path, content: object) -> None:
    write_atomically(path, msgspec.json.encode(_Envelope(FORMAT_VERSION, boot_id(), content)))


def load(path: Path, kind: type[T]) -> T | None:
    """None for a record that is absent, unusable or from before the last boot. Raises `NewerFormatError`."""
    try:
        envelope = load_versioned(path, _Envelope[kind], FORMAT_VERSION)  # type: ignore[valid-type]
    except OSError as error:
        log.warning("cannot read %s: %s", path, error.strerror)
        return None
    return envelope.content if envelope and envelope.boot_id == boot_id() else None


class Records:
    def __init__(self, state_dir: Path) -> None:
        # Supervisors are recognised by this path, so it must be the same however the directory was named.
        state_dir = state_dir.resolve()
        self.root_file = state_dir / "site.json"
        self.pods_dir = state_dir / "pods"
        self._logs_dir = state_dir / "logs"

    def uids(self) -> list[str]:
        return _names_in(self.pods_dir)

    def refuse_newer_formats(self) -> None:
        """To carry on without such a record would be to run its job again, and then to delete it."""
        for path in self.pods_dir.glob("*/pod.json"):
            load(path, _SavedPod)
        for path in self.pods_dir.glob("*/*.status"):
            with suppress(OSError, ValueError):
                version = int(path.read_bytes().partition(b" ")[0])
                if version > supervisor.STATUS_VERSION:
                    raise NewerFormatError(path, version, supervisor.STATUS_VERSION)

    def save_pod(self, manifest: Manifest) -> None:
        directory = self.pods_dir / manifest.pod.uid
        _make_private(directory)
        save(directory / "pod.json", _saved(manifest))

    def make_room(self, manifest: Manifest, container: str) -> bool:
        """Take the disk space that recording a container's run needs. False if the disk is full."""
        directory = self.pods_dir / manifest.pod.uid
        try:
            for each in (self.pods_dir, directory):
                each.mkdir(mode=0o700, exist_ok=True)
            if not (directory / "pod.json").exists():
                _write(directory / "pod.json", _saved(manifest))
            (directory / f"{container}.status.new").write_bytes(b" " * supervisor.STATUS_BYTES)
        except (OSError, ValueError, OverflowError) as error:
            return getattr(error, "errno", None) not in _NO_ROOM
        return True

    def ran_without_record(self, uid: str) -> bool:
        """Whether `pod.json` is lost, although a container of the pod has run since the last boot."""
        directory = self.pods_dir / uid
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return not os.path.exists(directory / "pod.json") and any(
            status.lstat().st_mtime > booted_at for status in directory.glob("*.status")
        )

    def load_pod(self, uid: str) -> Manifest | None:
        saved = load(self.pods_dir / uid / "pod.json", _SavedPod)
        try:
            manifest = saved and read_manifest(saved.document, os.fsdecode(saved.source))
        except InputError as error:
            log.warning("the saved manifest of pod %s is unusable: %s", uid, error)
            return None
        return manifest if manifest and manifest.pod.uid == uid else None

    def forget_pod(self, uid: str) -> None:
        shutil.rmtree(self.pods_dir / uid, ignore_errors=True)

    def status_file(self, uid: str, container: str) -> Path:
        return self.pods_dir / uid / f"{container}.status"

    def log_file(self, pod: Pod, container: str) -> Path:
        directory = self._log_dir(pod)
        _make_private(directory)
        return directory / f"{container}.log"

    def prune_logs(self, present: Collection[Pod]) -> None:
        """Keep the logs of the pods that are present, and of the latest to have left."""
        in_use = {self._log_dir(pod).name for pod in present}
        departed = [self._logs_dir / name for name in _names_in(self._logs_dir) if name not in in_use]
        if len(departed) > DEPARTED_LOGS_KEPT:
            with suppress(OSError):
                departed.sort(key=lambda directory: directory.stat().st_mtime)
                for directory in departed[:-DEPARTED_LOGS_KEPT]:
                    shutil.rmtree(directory, ignore_errors=True)

    def _log_dir(self, pod: Pod) -> Path:
        return self._logs_dir / f"{pod.namespace}_{pod.name}"[:_MAX_FILE_NAME]


def _saved(manifest: Manifest) -> _SavedPod:
    return _SavedPod(os.fsencode(manifest.source), dict(manifest.document))


def _make_private(directory: Path) -> None:
    """Manifests and logs can hold secrets. A failure shows when the directory is used."""
    with suppress(OSError):
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)


def _names_in(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
