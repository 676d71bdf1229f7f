"""`isolateIRQs`: interrupts, the default interrupt mask and unbound workqueues leave exclusive CPUs."""

import errno
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Final

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.notices import ConditionId
from cpuwarden.core.settings import Settings
from cpuwarden.core.topology import Topology
from cpuwarden.linux.cgroups.fs import VANISHED, unless_vanished
from cpuwarden.linux.irq import (
    DEFAULT_MASK,
    UNMOVABLE,
    WORKQUEUE_MASK,
    Interrupts,
    Irqbalance,
    irq_mask,
    irq_of,
)
from cpuwarden.node.enforce.journal import (
    Journal,
    Mask,
    MaskController,
    Reading,
    SavedMask,
    UndoJournal,
    observe,
    restore_all,
    write_all,
)

log = logging.getLogger(__name__)

IRQS_PER_PASS: Final = 100
"""While nothing changes, this many are read again on each pass, in turn."""

_TOLD_IRQBALANCE = "irqbalance"
_NAMED_IN_A_NOTE = 6
_FORBIDDEN = (errno.EACCES, errno.EROFS)


class _KernelMask(Mask):
    def __init__(self, interrupts: Interrupts, path: str, default: SavedMask | None = None) -> None:
        """`default` is the record of the mask that this one may have been copied from."""
        self.name = path
        self._interrupts = interrupts
        self._default = default

    def read(self) -> CpuSet:
        return self._interrupts.read(self.name)

    def write(self, cpus: CpuSet) -> None:
        self._interrupts.write(self.name, cpus)

    def remember(self, found: CpuSet, earlier: SavedMask | None) -> SavedMask:
        # A new interrupt starts with the default mask. If that was ours, it is owed the original one.
        if self._default is not None and found in self._default.expected:
            return SavedMask(self._default.original, self._default.room, frozenset([found]))
        return super().remember(found, earlier)


class IrqIsolation(MaskController):
    setting, subject, condition = "isolateIRQs", "interrupts", ConditionId.IRQS_NOT_ISOLATED

    def __init__(self, journal: UndoJournal, interrupts: Interrupts, irqbalance: Irqbalance) -> None:
        self._journal = Journal(journal, "irq")
        self._interrupts = interrupts
        self._irqbalance = irqbalance
        self._steered_for: tuple[CpuSet, CpuSet] | None = None
        self._known: set[int] = set()
        self._due: list[int] = []
        self._failures: dict[str, OSError] = {}
        self._failure_notes: list[str] = []
        self._bans: dict[int, CpuSet] = {}

    def is_on(self, settings: Settings) -> bool:
        return settings.isolate_irqs

    def isolate(self, settings: Settings, topology: Topology, exclusive: CpuSet) -> list[str]:
        self._journal.load()
        if not exclusive:
            return self.restore()
        notes = self._ban(exclusive)
        irqs = self._interrupts.numbers()
        changed = self._steered_for != (topology.online, exclusive)
        readings = self._observe(irqs if changed else self._next_turn(irqs))
        returned = [r.mask.name for r in readings if r.overwritten and not r.current.isdisjoint(exclusive)]
        if returned and not changed:
            notes.append(
                f"something put {returned[0]} back on exclusive CPUs, and it was moved again; if that is "
                "irqbalance, its socket must be in /run/irqbalance"
            )
            # Whoever moved one has probably moved more.
            readings = self._observe(irqs)
        if changed or returned:
            self._failures = {}
        self._steered_for = None
        self._move(readings, topology, exclusive, describe=changed or bool(returned))
        self._steered_for, self._known = (topology.online, exclusive), set(irqs)
        return notes + self._failure_notes

    def restore(self) -> list[str]:
        self._journal.load()
        self._steered_for, self.limits = None, []
        if self._journal.is_empty:
            return []
        if DEFAULT_MASK in self._journal.masks:
            self._observe(self._interrupts.numbers())
        masks = [self._mask(path) for path in self._journal.masks]
        notes = restore_all(self._journal, masks) + self._lift_ban()
        self._journal.save()
        return notes

    def _mask(self, path: str) -> Mask:
        if path in (DEFAULT_MASK, WORKQUEUE_MASK):
            return _KernelMask(self._interrupts, path)
        return _KernelMask(self._interrupts, path, self._journal.masks.get(DEFAULT_MASK))

    def _next_turn(self, irqs: list[int]) -> list[int]:
        """The new interrupts, and a share of the others."""
        due = self._due or irqs
        self._due = due[IRQS_PER_PASS:]
        for gone in self._known.difference(irqs):
            self._journal.masks.pop(irq_mask(gone), None)
        return sorted({*due[:IRQS_PER_PASS], *set(irqs).difference(self._known)})

    def _observe(self, irqs: Iterable[int]) -> list[Reading]:
        readings = []
        for path in (DEFAULT_MASK, WORKQUEUE_MASK, *map(irq_mask, irqs)):
            with unless_vanished():
                readings.append(observe(self._journal, self._mask(path)))
        return readings

    def _move(
        self, readings: list[Reading], topology: Topology, exclusive: CpuSet, *, describe: bool
    ) -> None:
        default = self._journal.masks.get(DEFAULT_MASK)
        refuge = _refuge(topology, exclusive, default.room if default else NO_CPUS)
        changes = []
        earlier = {name: error.errno for name, error in self._failures.items()}
        for reading in readings:
            cpus = _target(reading.saved.room, topology, exclusive, refuge)
            if cpus == reading.current:
                self._failures.pop(reading.mask.name, None)
            elif earlier.get(reading.mask.name) not in (*UNMOVABLE, *_FORBIDDEN):
                self._failures.pop(reading.mask.name, None)
                changes.append((reading.mask, cpus))
        failures = write_all(self._journal, changes)
        self._failures |= {name: error for name, error in failures.items() if error.errno not in VANISHED}
        if describe or earlier != {name: error.errno for name, error in self._failures.items()}:
            fixed = {name: it for name, it in self._failures.items() if it.errno in UNMOVABLE}
            others = {name: it for name, it in self._failures.items() if name not in fixed}
            self._failure_notes = self._describe(others, exclusive)
            limits = self._describe(fixed, exclusive)
            # Only these limits are logged: those of kernel threads change as workers come and go.
            if limits and limits != self.limits:
                log.warning("%s", *limits)
            self.limits = limits

    def _describe(self, failures: Mapping[str, OSError], exclusive: CpuSet) -> list[str]:
        """One note for each cause, however many interrupts share it."""
        by_cause = defaultdict(list)
        for path, error in failures.items():
            irq = irq_of(path)
            if irq is None:
                by_cause[_cause(error)].append(path)
            elif error.errno not in UNMOVABLE or self._may_fire_on(irq, exclusive):
                handlers = self._interrupts.handlers(irq)
                by_cause[_cause(error)].append(f"IRQ {irq} ({handlers[0]})" if handlers else f"IRQ {irq}")
        return [f"{_some(names)} cannot leave exclusive CPUs: {cause}" for cause, names in by_cause.items()]

    def _may_fire_on(self, irq: int, cpus: CpuSet) -> bool:
        effective = self._interrupts.effective(irq)
        return not effective or not effective.isdisjoint(cpus)

    def _ban(self, exclusive: CpuSet) -> list[str]:
        """Comes before the moves, so that irqbalance does not undo them."""
        notes = []
        self._bans = {pid: self._bans.get(pid, NO_CPUS) for pid in self._irqbalance.running()}
        for pid in [pid for pid, banned in self._bans.items() if banned != exclusive]:
            self._journal.deeds.add(_TOLD_IRQBALANCE)
            self._journal.save()
            try:
                self._irqbalance.ban(pid, exclusive)
                self._bans[pid] = exclusive
            except ConnectionRefusedError:
                # The socket is a dead irqbalance's, and its pid is somebody else's now.
                self._bans[pid] = exclusive
            except OSError as error:
                notes.append(f"cannot tell irqbalance to avoid CPUs {exclusive}: {error.strerror or error}")
        return notes

    def _lift_ban(self) -> list[str]:
        self._bans = {}
        if _TOLD_IRQBALANCE not in self._journal.deeds:
            return []
        try:
            for pid in self._irqbalance.running():
                with suppress(ConnectionRefusedError):
                    self._irqbalance.ban(pid, NO_CPUS)
        except OSError as error:
            return [f"irqbalance still avoids CPUs that were exclusive ({error.strerror}); restart it"]
        self._journal.deeds.remove(_TOLD_IRQBALANCE)
        return []


def _refuge(topology: Topology, exclusive: CpuSet, default: CpuSet) -> CpuSet:
    """Where a mask goes that has no CPU of its own left."""
    others = topology.online - exclusive
    ordinary = others - topology.isolated
    return ordinary & default or ordinary or others


def _target(room: CpuSet, topology: Topology, exclusive: CpuSet, refuge: CpuSet) -> CpuSet:
    if room.isdisjoint(exclusive):
        return room
    if (room - exclusive) & topology.online:
        return room - exclusive
    near = CpuSet.union(cpus for cpus in topology.numa.values() if cpus & room)
    return refuge & near or refuge or room


def _cause(error: OSError) -> str:
    if error.errno in UNMOVABLE:
        return "the kernel fixes their CPUs, as it does for per-CPU and managed interrupts"
    if error.errno in _FORBIDDEN:
        return f"{error.strerror}; isolateIRQs needs root, and a writable /proc/irq and /sys"
    return f"{error.strerror}; it will be tried again"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_IN_A_NOTE
    return ", ".join(names[:_NAMED_IN_A_NOTE]) + (f" and {more} more" if more > 0 else "")
