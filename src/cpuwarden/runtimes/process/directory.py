"""The manifest directory: what it asks for now, and when to look again."""

import asyncio
import logging
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from asyncinotify import Inotify, Mask

from cpuwarden.core.errors import InputError
from cpuwarden.formats.inputs import MANIFEST_SUFFIXES, read_input, unreadable
from cpuwarden.linux.files import require_root_only
from cpuwarden.runtimes.process.manifest import Manifest, read_manifests

log = logging.getLogger(__name__)

_ENTRY_EVENTS = Mask.CLOSE_WRITE | Mask.MOVE | Mask.DELETE
_EVENTS = _ENTRY_EVENTS | Mask.CREATE | Mask.MODIFY | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF
_SETTLE_S = 0.1
# Editors and deployment tools take a file away before they put it back, and no pod should stop for that.
_ABSENCE_S = 2.0
_POLL_S = 1.0


@dataclass(frozen=True)
class _File:
    manifests: tuple[Manifest, ...] = ()
    """The last that could be read, which stand while the file is broken."""
    problem: str = ""
    text: str | None = None


class ManifestDirectory:
    """`path` may also be a single file, as the kubelet's `staticPodPath` may."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._files: dict[str, _File] = {}
        self._open_for_writing: set[str] = set()
        self._absent_until: dict[str, float] = {}
        self.awaited: dict[str, float] = {}
        """The started pods whose manifests have only just gone, and when they will count as removed."""
        self.problems: list[str] = []
        try:
            self._is_file = not os.path.isdir(os.path.realpath(path, strict=True))
            require_root_only(path, may_be_sticky=True)
        except OSError as error:
            raise unreadable(str(path), error) from error
        self._watched = self._path.parent if self._is_file else self._path

    def remember(self, manifests: Iterable[Manifest]) -> None:
        """Take adopted pods as their files' last good content."""
        for manifest in manifests:
            earlier = self._files.get(manifest.source, _File())
            self._files[manifest.source] = _File((*earlier.manifests, manifest))

    def scan(self, started: Collection[Manifest] = ()) -> list[Manifest]:
        """The pods that should run, by file name. Of two with one name or UID, one that has started stays."""
        # A file may come back before its content does.
        self.remember(
            [each for each in started if each.pod.uid in self.awaited and each.source not in self._files]
        )
        problems = []
        try:
            self._files = {str(path): file for path in self._list() if (file := self._read(path))}
        except OSError as error:
            problems.append(f"{unreadable(str(self._path), error)} (its pods are left as they are)")
        problems += [file.problem for file in self._files.values() if file.problem]
        listed = [manifest for file in self._files.values() for manifest in file.manifests]
        wanted = _without_duplicates(listed, started, problems)
        now = time.monotonic()
        present = {key for each in wanted for key in (each.pod.uid, each.pod.full_name)}
        self._absent_until = {
            each.pod.uid: self._absent_until.get(each.pod.uid, now + _ABSENCE_S)
            for each in started
            if present.isdisjoint((each.pod.uid, each.pod.full_name))
        }
        self.awaited = {uid: until for uid, until in self._absent_until.items() if until > now}
        for problem in problems:
            if problem not in self.problems:
                log.warning("%s", problem)
        self.problems = problems
        return wanted

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Call back soon after each change, until cancelled."""
        while True:
            # inotify fails when the directory is missing or the user has no watches left.
            with suppress(OSError), Inotify() as inotify:
                inotify.add_watch(self._watched, _EVENTS)
                on_change()
                await self._follow(inotify, on_change)
            self._open_for_writing.clear()
            await asyncio.sleep(_POLL_S)
            on_change()

    async def _follow(self, inotify: Inotify, on_change: Callable[[], None]) -> None:
        """Returns when the watch can no longer be trusted."""
        loop = asyncio.get_running_loop()
        timer = None
        async for event in inotify:
            if event.mask & (Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.IGNORED | Mask.Q_OVERFLOW):
                return
            if event.mask & Mask.MODIFY and self._is_manifest(str(event.name)):
                self._open_for_writing.add(str(event.name))
            elif event.mask & _ENTRY_EVENTS:
                self._open_for_writing.discard(str(event.name))
            # Other files, such as a workload's output, can be written without end.
            if event.mask & Mask.MODIFY:
                continue
            if timer is None or timer.when() <= loop.time():
                timer = loop.call_later(_SETTLE_S, on_change)

    def _is_manifest(self, name: str) -> bool:
        if self._is_file:
            return name == self._path.name
        return name.lower().endswith(MANIFEST_SUFFIXES) and not name.startswith(".")

    def _list(self) -> list[Path]:
        return [self._watched / name for name in sorted(os.listdir(self._watched)) if self._is_manifest(name)]

    def _read(self, path: Path) -> _File | None:
        """None if it has gone since it was listed. A broken link is still there."""
        before = self._files.get(str(path), _File())
        try:
            if path.name in self._open_for_writing:
                raise InputError("is still being written", remedy="close it", source=str(path))
            text = _trusted_text(path)
            return before if text == before.text else _parse(text, path)
        except InputError as error:
            if isinstance(error.__cause__, FileNotFoundError) and not os.path.islink(path):
                return None
            consequence = "its pods are left as they are" if before.manifests else "nothing is started"
            return _File(before.manifests, f"{error} ({consequence})")


def _trusted_text(path: Path) -> str:
    try:
        require_root_only(path)
        mode = path.stat().st_mode
    except OSError as error:
        raise unreadable(str(path), error) from error
    # Opening a named pipe would wait for ever.
    if not stat.S_ISREG(mode):
        raise InputError("is not a regular file", remedy="move it out of the directory", source=str(path))
    return read_input(path)


def _parse(text: str, path: Path) -> _File:
    manifests = read_manifests(text, str(path))
    for manifest in manifests:
        if manifest.ignored:
            fields = ", ".join(manifest.ignored)
            log.warning("%s: pod %s: these fields have no effect: %s", path, manifest.pod.full_name, fields)
    return _File(tuple(manifests), text=text)


def _without_duplicates(
    listed: list[Manifest], started: Iterable[Manifest], problems: list[str]
) -> list[Manifest]:
    incumbents = {(manifest.source, manifest.pod.full_name) for manifest in started}
    holders: dict[str, Manifest] = {}
    for manifest in sorted(listed, key=lambda each: (each.source, each.pod.full_name) not in incumbents):
        pod = manifest.pod
        if holder := holders.get(pod.full_name) or holders.get(pod.uid):
            problems.append(
                f"{manifest.source}: pod {pod.full_name} has the name or UID of a pod in {holder.source}; "
                "rename or remove one (this one is not started)"
            )
        else:
            holders[pod.full_name] = holders[pod.uid] = manifest
    return [manifest for manifest in listed if holders.get(manifest.pod.uid) is manifest]
