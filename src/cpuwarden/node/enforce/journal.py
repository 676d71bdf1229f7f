"""The undo journal: what the host's masks were before we changed them, and changing one through it."""

import errno
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import msgspec
from msgspec.structs import replace

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId, Mode
from cpuwarden.core.settings import Settings
from cpuwarden.core.topology import Topology
from cpuwarden.formats.state import decode_cpus
from cpuwarden.linux.cgroups.fs import VANISHED
from cpuwarden.linux.files import NewerFormatError, load_versioned, write_atomically
from cpuwarden.linux.procfs import boot_id
from cpuwarden.node.enforce.controller import Change, Pass, Release, Steps

JOURNAL_FILE: Final = "undo.json"
VERSION: Final = 1


class SavedMask(msgspec.Struct, frozen=True, omit_defaults=True):
    original: CpuSet
    """The last value that somebody else chose. An empty cpuset inherits."""
    room: CpuSet
    """The CPUs that `original` amounts to. Ours are taken from these."""
    expected: frozenset[CpuSet]
    """The values that we saw or were about to write. Any other one is a new original."""
    unit_property: CpuSet = NO_CPUS
    """A systemd unit's own `AllowedCPUs`."""


class SavedValue(msgspec.Struct, frozen=True):
    """The same for a file that holds something other than CPUs."""

    original: str
    expected: frozenset[str]


class _Entries(msgspec.Struct, kw_only=True):
    masks: dict[str, SavedMask] = {}
    values: dict[str, SavedValue] = {}
    deeds: set[str] = set()
    """What else has to be undone, such as a cgroup that we made."""


class _Document(msgspec.Struct):
    version: int
    boot_id: str
    sections: dict[str, _Entries]


class _SectionFile(_Entries):
    """Release 0.1.0 kept each section in a file of its own."""

    version: int
    boot_id: str


class UndoJournal:
    """It outlives a crash but not a boot. Its file goes with its last entry."""

    def __init__(self, state_dir: Path, root: Path = Path("/")) -> None:
        self.path = state_dir / JOURNAL_FILE
        self.sections: dict[str, _Entries] = defaultdict(_Entries)
        self._old_files = {name: state_dir / f"{name}-masks.json" for name in ("host", "irq")}
        self._proc = root / "proc"
        self._on_disk: dict[str, _Entries] | None = None

    def load(self) -> None:
        """Read the file the first time. After an `OSError`, nothing may be changed on the host."""
        if self._on_disk is not None:
            return
        try:
            document = load_versioned(self.path, _Document, VERSION, dec_hook=decode_cpus)
            old = {
                name: found
                for name, path in self._old_files.items()
                if (found := load_versioned(path, _SectionFile, VERSION, dec_hook=decode_cpus))
            }
        except NewerFormatError as error:
            problem = "a newer cpuwarden saved the original masks; run its `release`, or delete the file"
            raise OSError(errno.EPROTO, problem, error.source) from error
        for name, found in old.items():
            if found.boot_id == boot_id(self._proc):
                self.sections[name] = _Entries(masks=found.masks, deeds=found.deeds)
        if document and document.boot_id == boot_id(self._proc):
            self.sections |= {name: it for name, it in document.sections.items() if it != _Entries()}
        if document or old:
            self.save()
        self._on_disk = self._copy()
        for name in old:
            self._old_files[name].unlink()

    def save(self) -> None:
        """Make any change durable. After an `OSError`, the write that it was to cover must not be made."""
        sections = self._copy()
        if sections == self._on_disk:
            return
        try:
            if sections:
                document = _Document(VERSION, boot_id(self._proc), sections)
                write_atomically(self.path, msgspec.json.encode(document, enc_hook=str))
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            problem = f"cannot save the original masks: {error.strerror}"
            raise OSError(error.errno, problem, self.path) from error
        self._on_disk = sections

    def _copy(self) -> dict[str, _Entries]:
        """Comparing copies costs an idle pass far less than encoding would."""
        return {
            name: _Entries(masks=dict(it.masks), values=dict(it.values), deeds=set(it.deeds))
            for name, it in self.sections.items()
            if it.masks or it.values or it.deeds
        }


class Journal:
    """One controller's section of the undo journal."""

    def __init__(self, whole: UndoJournal, name: str) -> None:
        self._whole, self._name = whole, name
        self.load, self.save = whole.load, whole.save

    @property
    def masks(self) -> dict[str, SavedMask]:
        return self._whole.sections[self._name].masks

    @property
    def values(self) -> dict[str, SavedValue]:
        return self._whole.sections[self._name].values

    @property
    def deeds(self) -> set[str]:
        return self._whole.sections[self._name].deeds

    @property
    def is_empty(self) -> bool:
        return not (self.masks or self.values or self.deeds)


class MaskController(ABC):
    """Keeps something of the host's off exclusive CPUs while its setting is on, and else undoes that."""

    setting: str
    subject: str
    condition: ConditionId
    limits: Sequence[str] = ()
    """What the kernel lets nobody move. As conditions they would never clear, so they are notes."""
    _journal: Journal

    @abstractmethod
    def is_on(self, settings: Settings) -> bool: ...

    @abstractmethod
    def isolate(self, settings: Settings, topology: Topology, exclusive: CpuSet) -> list[str]:
        """Returns what falls short. Raises `OSError` when the journal cannot be read or saved."""

    @abstractmethod
    def restore(self) -> list[str]: ...

    def apply(self, run: Pass) -> Steps:
        assignments, pools = run.desired.assignments, run.desired.assignments.pools
        is_on = self.is_on(pools.settings) and run.desired.mode is not Mode.OBSERVE
        try:
            if is_on:
                run.report(
                    self.condition, self.isolate(pools.settings, pools.topology, assignments.exclusive)
                )
                run.notes += self.limits
            else:
                run.report(self.condition, self.restore())
        except OSError as error:
            consequence = f"{self.setting} is not in force" if is_on else f"cannot undo {self.setting}"
            run.report(self.condition, [describe_failure(consequence, error)])
        yield

    def preview(self, run: Pass) -> Steps:
        assignments = run.desired.assignments
        if self.is_on(assignments.pools.settings) and assignments.exclusive:
            run.changes.append(Change(self.subject, f"kept off CPUs {assignments.exclusive}"))
        yield

    def release(self, run: Release) -> None:
        try:
            notes = self.restore()
        except OSError as error:
            run.failures.append(describe_failure(f"cannot undo {self.setting}", error))
        else:
            (run.lines if self._journal.is_empty else run.failures).extend(notes)


def describe_failure(consequence: str, error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    return f"{consequence}: {place}{error.strerror or error}"


class Mask(ABC):
    """One of the kernel's CPU masks. Failures are `OSError`."""

    name: str
    """Its key in the journal, and what messages call it."""

    @abstractmethod
    def read(self) -> CpuSet: ...

    @abstractmethod
    def write(self, cpus: CpuSet) -> None: ...

    def remember(self, found: CpuSet, earlier: SavedMask | None) -> SavedMask:
        """The record of a value that somebody else chose."""
        return SavedMask(found, found, frozenset([found]))

    def as_stored(self, cpus: CpuSet) -> CpuSet:
        """What the mask would show now, had `cpus` been written."""
        return cpus

    def restore(self, saved: SavedMask, current: CpuSet) -> str | None:
        """Return a note if the original's effect is back but its literal value cannot be."""
        if current != saved.original:
            self.write(saved.original)
        return None

    def forget(self, saved: SavedMask) -> None:  # noqa: B027
        """Undo whatever outlives a mask that has vanished."""


@dataclass(frozen=True, slots=True)
class Reading:
    mask: Mask
    current: CpuSet
    saved: SavedMask
    overwritten: bool
    """Somebody else has changed it since we last looked."""


def observe(journal: Journal, mask: Mask) -> Reading:
    current = mask.read()
    earlier = journal.masks.get(mask.name)
    if earlier is None or current not in {*earlier.expected, *map(mask.as_stored, earlier.expected)}:
        journal.masks[mask.name] = mask.remember(current, earlier)
        return Reading(mask, current, journal.masks[mask.name], overwritten=earlier is not None)
    if current not in earlier.expected:
        _expect(journal, mask, {current})
    return Reading(mask, current, journal.masks[mask.name], overwritten=False)


def excuse_loss(journal: Journal, cpus: CpuSet) -> None:
    """The kernel itself took these CPUs out of the masks, which must not pass for somebody's choice."""
    for name, saved in journal.masks.items():
        trimmed = {expected - cpus for expected in saved.expected}
        journal.masks[name] = replace(saved, expected=saved.expected | trimmed)


def write_all(journal: Journal, changes: Iterable[tuple[Mask, CpuSet]]) -> Mapping[str, OSError]:
    """Write in order, and return the failures by name. Raises, with nothing written, if it cannot save."""
    changes = list(changes)
    for mask, cpus in changes:
        _expect(journal, mask, {*journal.masks[mask.name].expected, cpus})
    journal.save()
    failures = {}
    for mask, cpus in changes:
        try:
            _write(journal, mask, cpus)
        except OSError as error:
            failures[mask.name] = error
    # What is on disk already covers these writes.
    with suppress(OSError):
        journal.save()
    return failures


def _write(journal: Journal, mask: Mask, cpus: CpuSet) -> None:
    try:
        mask.write(cpus)
    except OSError as error:
        # A request that timed out may yet be carried out, and one that failed may be half done.
        if error.errno != errno.ETIMEDOUT and mask.read() != cpus:
            _expect(journal, mask, {*journal.masks[mask.name].expected} - {cpus})
        raise
    found = mask.read()
    _expect(journal, mask, {found})
    if found != cpus:
        raise OSError(errno.EAGAIN, f"the kernel shows {found or 'no mask'} after a write of {cpus}")


def restore_all(journal: Journal, masks: Iterable[Mask]) -> list[str]:
    """A mask that cannot be put back stays in the journal, for the next try."""
    notes = []
    for mask in masks:
        try:
            if note := _restore(journal, mask):
                notes.append(note)
        except OSError as error:
            if error.errno not in VANISHED:
                original = journal.masks[mask.name].room
                notes.append(f"cannot give {mask.name} its CPUs {original} back: {error.strerror}")
                continue
        del journal.masks[mask.name]
    return notes


def _restore(journal: Journal, mask: Mask) -> str | None:
    try:
        reading = observe(journal, mask)
    except OSError as error:
        if error.errno in VANISHED:
            mask.forget(journal.masks[mask.name])
        raise
    return mask.restore(reading.saved, reading.current)


def _expect(journal: Journal, mask: Mask, values: set[CpuSet]) -> None:
    journal.masks[mask.name] = replace(journal.masks[mask.name], expected=frozenset(values))
