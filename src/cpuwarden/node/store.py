"""The state directory: its lock, and a state file that is only ever a hint."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from cpuwarden.core.assignments import Assignments
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.notices import Condition, ConditionId
from cpuwarden.core.pools import Pools
from cpuwarden.core.request import exclusive_count
from cpuwarden.formats.state import (
    FORMAT_VERSION,
    STATE_FILE,
    SavedPod,
    SavedState,
    decode_cpus,
    parse_state,
    render_state,
)
from cpuwarden.linux.files import (
    NewerFormatError,
    corrupt_copies,
    draft_of,
    load_versioned,
    locked,
    require_root_only,
    sync,
    write_draft,
)
from cpuwarden.node.enforce.controller import Desired
from cpuwarden.runtimes.contract import Instance, LivePod, Phase
from cpuwarden.runtimes.deadline import Backoff, Deadline

_WRITER, _SYNCER = ThreadPoolExecutor(max_workers=1), ThreadPoolExecutor(max_workers=1)
_NOTHING_SAVED = SavedPod("", {})


@contextmanager
def lock_state_dir(state_dir: Path) -> Iterator[None]:
    """Create the directory if need be, and keep every other manager out of it."""
    try:
        # Workloads of other users must be able to reach their CPU files inside.
        state_dir.mkdir(mode=0o711, parents=True, exist_ok=True)
        # What the directory holds tells root which processes to signal and which cgroups to write.
        require_root_only(state_dir)
        # Read-only access is enough for a lock, so a disk that has turned read-only stops nothing.
        descriptor = os.open(state_dir / "lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        problem = f"cannot use the state directory: {error.strerror}"
        raise InputError(problem, remedy="choose another with --state-dir", source=str(state_dir)) from error
    problem = f"a cpuwarden `agent` or `run` is already running on the state directory {state_dir}"
    with locked(descriptor, WardenError(problem, remedy="stop it first")):
        yield


class StateStore:
    """A sync can take seconds on a disk that is pulling images, so no reply waits for one.

    One thread writes the latest state as a draft, which is enough for a next process: the cgroups that the
    state explains do not outlast the machine either. Another syncs the draft and makes it the state file.
    """

    def __init__(
        self,
        state_dir: Path,
        *,
        read_only: bool = False,
        writer: Executor = _WRITER,
        syncer: Executor = _SYNCER,
    ) -> None:
        self._path = state_dir / STATE_FILE
        self._draft = draft_of(self._path)
        self._read_only = read_only
        self._writer, self._syncer = writer, syncer
        self._wanted: SavedState | None = None
        self._job: Future[None] | None = None
        self._commit: Future[None] | None = None
        self._drafted: SavedState | None = None
        self._renaming = threading.Lock()
        self._backoff = Backoff()
        self._trouble = ""
        self.newer: NewerFormatError | None = None
        """Set if the file is a later release's, which must find it as it left it."""

    @property
    def conditions(self) -> list[Condition]:
        cause = f"{self.newer.source}: {self.newer.problem}" if self.newer else self._trouble
        message = f"{cause}; CPUs are still enforced, and a restart will read them from the kernel"
        return [Condition(ConditionId.STATE_NOT_SAVED, message)] if cause else []

    @property
    def lost(self) -> bool:
        """Whether something was saved that `load` could not give."""
        corrupt = not self._path.exists() and corrupt_copies(self._path)
        return bool(self.newer or self._trouble or corrupt)

    def load(self) -> SavedState:
        with suppress(OSError, InputError):
            # A crash came between a draft and its sync. One that is cut short does not parse.
            self._wanted = self._drafted = parse_state(self._draft.read_bytes(), STATE_FILE)
            if not self._read_only:
                self._sync()
        if self._wanted:
            return self._wanted
        try:
            self._wanted = load_versioned(
                self._path, SavedState, FORMAT_VERSION, dec_hook=decode_cpus, read_only=self._read_only
            )
        except NewerFormatError as error:
            self.newer = error
        except OSError as error:
            self._trouble = f"cannot read {self._path}: {error.strerror}"
        return self._wanted or SavedState()

    def save(self, state: SavedState, patience: Deadline | None = None) -> None:
        """A failure becomes a condition and is tried again: enforcing matters more than remembering."""
        if self._read_only or self.newer:
            return
        job = self._job
        if state != self._wanted or (self._trouble and (self._commit is None or self._commit.done())):
            self._wanted = state
            if job is None or job.running() or job.done():
                self._job = job = self._writer.submit(self._write)
        if patience:
            self._backoff.wait(job, patience)

    def flush(self) -> None:
        if self._job:
            self._job.result()
        if self._commit:
            self._commit.result()

    def _write(self) -> None:
        state = self._wanted
        assert state is not None
        with self._noting_trouble():
            # The last draft may be unsynced still, and must outlast a crash or a full disk in mid-write.
            write_draft(self._draft, render_state(state))
            with self._renaming:
                os.replace(draft_of(self._draft), self._draft)
                self._drafted = state
            if self._commit is None or self._commit.running() or self._commit.done():
                self._commit = self._syncer.submit(self._sync)

    def _sync(self) -> None:
        state = self._drafted
        if state is None:
            return
        with self._noting_trouble():
            sync(self._draft)
            with self._renaming:
                if state is not self._drafted:
                    # The draft that has replaced it has a turn of its own coming.
                    return
                os.replace(self._draft, self._path)
                self._drafted = None
            sync(self._path.parent)
            if state == self._wanted:
                self._trouble = ""

    @contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._trouble = f"cannot save {self._path}: {getattr(error, 'strerror', error)}"


class SavedGrants:
    """Turns assignments into saved pods, and saved pods and the kernel's word back into claims."""

    def __init__(self, saved: Mapping[str, SavedPod], pinned_to: Callable[[Instance], CpuSet | None]) -> None:
        self.restored = dict(saved)
        """What an earlier process granted. After a reboot the pods come back to claim it one by one."""
        self._pinned_to = pinned_to
        self._written: Assignments | None = None
        self._interrupted: dict[tuple[str, str], CpuSet] = {}

    def of(self, uid: str) -> SavedPod:
        return self.restored.get(uid, _NOTHING_SAVED)

    def claim(self, live: LivePod, name: str, pools: Pools) -> CpuSet:
        """The kernel is the truth, unless it shows no pinning or a move that a crash cut short."""
        saved, container = self.of(live.pod.uid), live.pod.container(name)
        count = exclusive_count(pools, live.pod, container) if container else 0
        pinned, granted = self.found(live, name, count), saved.cpus.get(name, NO_CPUS)
        if pinned and pinned <= (span := saved.moving.get(name, NO_CPUS)):
            self._interrupted[live.pod.uid, name] = span
            # Inside its saved grant, it was about to grow, and no longer asks to.
            pinned = pinned if pinned <= granted else NO_CPUS
        return pinned or granted

    def found(self, live: LivePod, name: str, count: int) -> CpuSet:
        """The CPUs that a container already runs on, if they are as many as it asks for."""
        instance = live.instance(name)
        if not count or instance is None or instance.phase is Phase.EXITED:
            return NO_CPUS
        try:
            cpus = self._pinned_to(instance)
        except OSError:
            return NO_CPUS
        return cpus if cpus and len(cpus) == count else NO_CPUS

    def mark_written(self, assignments: Assignments) -> None:
        """The cpusets now follow these, so one that differs from its saved grant is the newer."""
        self._written = assignments
        self._interrupted.clear()

    def to_save(self, desired: Desired, late: frozenset[str]) -> dict[str, SavedPod]:
        assignments = desired.assignments
        saved = {uid: pod for uid, pod in self.restored.items() if uid not in assignments.pods}
        moving = self._moving(assignments)
        for uid, assignment in assignments.pods.items():
            if assignment.grants or assignment.lost or uid in moving:
                live = desired.pods.get(uid)
                pinned = [it for it in live.instances if it.name in assignment.grants] if live else []
                saved[uid] = SavedPod(
                    assignment.pod.full_name,
                    dict(assignment.grants),
                    dict(assignment.lost),
                    cgroups={instance.name: instance.cgroup for instance in pinned},
                    mixed=[name for name in assignment.grants if assignment.containers[name].request.mixed],
                    moving=moving.get(uid, {}),
                    kubelet=dict(assignment.kubelet_grants),
                    late=[instance.name for instance in pinned if instance.id in late],
                )
        return saved

    def _moving(self, now: Assignments) -> dict[str, dict[str, CpuSet]]:
        """By pod UID and container. One that is degraded moves whenever the shared pool does."""
        spans, written = dict(self._interrupted), self._written or now
        for uid, assignment in written.pods.items() if written is not now else ():
            if not (assignment.grants or assignment.shortfalls):
                continue
            for name in (*assignment.grants, *assignment.shortfalls):
                before, after = written.allowed(uid, name), now.allowed(uid, name)
                if before != after:
                    spans[uid, name] = before | after
        moving: dict[str, dict[str, CpuSet]] = {}
        for (uid, name), cpus in spans.items():
            moving.setdefault(uid, {})[name] = cpus
        return moving
