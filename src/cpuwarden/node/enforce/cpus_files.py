"""The files from which pinned workloads learn their CPUs, kept current through moves and resizes."""

import logging
import os
import shutil
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

from cpuwarden.core.assignments import Assignments
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId
from cpuwarden.linux.files import draft_of, write_draft
from cpuwarden.node.enforce.controller import Pass, Release, Steps
from cpuwarden.runtimes.deadline import Backoff, Deadline

log = logging.getLogger(__name__)

_FILE = "cpus"
_SELINUX = "security.selinux"
# A runtime relabels the kubelet's mounts and not a plugin's. With no categories, every container may read it.
_FOR_CONTAINERS = b"system_u:object_r:container_file_t:s0\0"


def cpus_to_tell(assignments: Assignments, uid: str, name: str) -> CpuSet:
    """A workload pins its threads to what it is told, so one that has no CPUs of its own is told none."""
    return assignments.allowed(uid, name) if assignments.held(uid, name) else NO_CPUS


def _component(name: str) -> str:
    """A static pod's UID can be any text, `..` included."""
    return quote(name, safe="").replace(".", "%2E")


class CpusFiles:
    """Even a write that is not synced can wait long for a busy disk, so another thread makes them."""

    def __init__(self, state_dir: Path, writer: Executor | None = None) -> None:
        self._folder = state_dir / "cpus"
        self._writer = writer or ThreadPoolExecutor(max_workers=1)
        self._backoff = Backoff()
        self._may_relabel = True
        self._last_write: Future[None] | None = None
        self._failed: dict[tuple[str, str], str] = {}
        # Those of an earlier process are written again, or removed, by the first pass.
        self._written: dict[tuple[str, str], CpuSet | None] = {}
        with suppress(OSError):
            for path in self._folder.glob("*/*"):
                self._written[unquote(path.parent.name), unquote(path.name)] = None

    def provide(self, uid: str, container: str, cpus: CpuSet, deadline: Deadline) -> Path | None:
        """None if it cannot be written in time: that is no reason to keep a container from starting."""
        job = self._submit(uid, container, cpus)
        self._backoff.wait(job, deadline)
        return self._path(uid, container) if job.done() and (uid, container) not in self._failed else None

    def wait(self, deadline: Deadline) -> None:
        """Until every file is current, or the time is up."""
        self._backoff.wait(self._last_write, deadline)

    def apply(self, run: Pass) -> Steps:
        for key, written in list(self._written.items()):
            uid, container = key
            if run.focus not in (None, uid):
                continue
            cpus = cpus_to_tell(run.desired.assignments, uid, container)
            if uid not in run.desired.pods:
                del self._written[key]
                self._failed.pop(key, None)
                self._writer.submit(
                    partial(shutil.rmtree, self._folder / _component(uid), ignore_errors=True)
                )
            elif cpus != written or key in self._failed:
                self._submit(uid, container, cpus)
            yield
        run.report(ConditionId.CPUS_FILE_MISSING, list(self._failed.copy().values())[:1])

    def preview(self, run: Pass) -> Steps:
        """Only a container that is created under the agent gets a file."""
        yield

    def release(self, run: Release) -> None:
        for uid, container in () if run.kubelet_pins else self._written:
            self._write(uid, container, NO_CPUS)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def remove_all(self) -> None:
        self.flush()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, uid: str, container: str) -> Path:
        return self._folder / _component(uid) / _component(container) / _FILE

    def _submit(self, uid: str, container: str, cpus: CpuSet) -> Future[None]:
        self._written[uid, container] = cpus
        self._last_write = self._writer.submit(partial(self._write, uid, container, cpus))
        return self._last_write

    def _write(self, uid: str, container: str, cpus: CpuSet) -> None:
        path = self._path(uid, container)
        draft = draft_of(path)
        try:
            for folder in (self._folder, path.parent.parent, path.parent):
                folder.mkdir(exist_ok=True)
                folder.chmod(0o755)
            # Not synced, since it is written again at each start.
            write_draft(path, f"{cpus}\n".encode(), 0o444)
            self._relabel(path.parent, draft)
            draft.replace(path)
            self._failed.pop((uid, container), None)
        except OSError as error:
            self._failed[uid, container] = f"cannot write the CPU files in {self._folder}: {error.strerror}"

    def _relabel(self, *paths: Path) -> None:
        for path in paths if self._may_relabel else ():
            try:
                label = os.getxattr(path, _SELINUX)
            except OSError:
                # Without SELinux a new file has no label.
                continue
            try:
                if label != _FOR_CONTAINERS:
                    os.setxattr(path, _SELINUX, _FOR_CONTAINERS)
            except OSError as error:
                # Bottlerocket refuses, and lets containers read the file as it is. Each refusal is audited.
                self._may_relabel = False
                log.warning("SELinux may keep containers from their CPU files: %s: %s", path, error.strerror)
                return
