"""Explains a log of any length in one pass, with one finding for each cause."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import BinaryIO, cast

import click

from cpuwarden.config import settings_from_fields
from cpuwarden.core.errors import InputError
from cpuwarden.doctor.findings import Cause, Finding, Report, gravest_first, misspelt_setting
from cpuwarden.doctor.log_patterns import KEYWORDS, OTHER_SUBJECTS, PATTERNS, STEMS, LogPattern
from cpuwarden.formats.inputs import STANDARD_INPUT, source_name, standard_input, unreadable

MAX_LINE_LENGTH = 65536

_BLOCK_LENGTH = 2**18
_QUOTED_BEFORE, _QUOTED_AFTER = 320, 160
_MOST_FIELDS = 50
# With nothing to show, journalctl prints only notices such as `-- No entries --`.
_ONLY_NOTICES = re.compile(r"(\s*+-- [^\n]*+){0,3}\s*")
_UNKNOWN_FIELD = re.compile(r'unknown field:? "?([A-Za-z-]{1,60})')
_NOT_TEXT = {
    b"\x1f\x8b": "unpack it first: zcat FILE | cpuwarden doctor --log -",
    b"\xfd7zXZ": "unpack it first: xzcat FILE | cpuwarden doctor --log -",
    b"\x28\xb5\x2f\xfd": "unpack it first: zstdcat FILE | cpuwarden doctor --log -",
    b"BZh9": "unpack it first: bzcat FILE | cpuwarden doctor --log -",
    b"PK\x03\x04": "unpack it first: unzip -p FILE | cpuwarden doctor --log -",
    b"LPKSHHRH": "print it first: journalctl --file FILE | cpuwarden doctor --log -",
}


@dataclass
class _Matches:
    """All that the log says of one cause."""

    findings: dict[str, Finding] = field(default_factory=dict)
    """By message, each with the first line that gave it."""
    count: int = 0
    last_line: int = 0

    def add(self, finding: Finding, number: int) -> None:
        self.count, self.last_line = self.count + 1, number
        if finding.message not in self.findings:
            self.findings[finding.message] = replace(
                finding, evidence=[f"log line {number}: {finding.evidence[0]}"]
            )

    def summarised(self) -> Finding:
        findings = gravest_first(self.findings.values())
        evidence = [finding.evidence[0] for finding in findings]
        if self.count > len(findings):
            evidence.append(f"{self.count} lines show this; the last is line {self.last_line}")
        remedy = " ".join(dict.fromkeys(finding.remedy for finding in findings))
        return replace(findings[0], message=" ".join(self.findings), evidence=evidence, remedy=remedy)


def explain_log(path: str, on_progress: Callable[[int], None] = lambda size: None) -> list[Finding] | None:
    """None for an empty log, which is no sign of a sound node. `on_progress` gets each block's length."""
    try:
        with nullcontext(standard_input()) if path == STANDARD_INPUT else open(path, "rb") as stream:
            blocks = _blocks(stream, on_progress)
            first = next(blocks)
            if len(first) < MAX_LINE_LENGTH and _ONLY_NOTICES.fullmatch(first := first + next(blocks, "")):
                return None
            return explain_blocks(chain([first], blocks))
    except OSError as error:
        raise unreadable(source_name(path), error) from error
    except InputError as error:
        raise error.located(source_name(path)) from error


def explain_blocks(blocks: Iterable[str]) -> list[Finding]:
    """Each block is whole lines, with their ends."""
    clear: dict[Cause, _Matches] = {}
    vague: dict[Cause, _Matches] = {}
    fields_seen: dict[str, Finding | None] = {}
    explained: set[Cause] = set()
    for number, line in _lines_with_keywords(blocks):
        # Each layer that passes a message on escapes its quotes again.
        plain = " ".join(line[:MAX_LINE_LENGTH].replace("\\", "").split())
        lowered = plain.lower()
        if OTHER_SUBJECTS.search(lowered):
            explained.add(
                Cause.POD_REFUSED if re.search("allocate failed|to reclaim", lowered) else Cause.LOG_CUT
            )
        elif found := _first_match(lowered):
            pattern, end = found
            finding = Finding(
                pattern.cause, pattern.severity, pattern.message, [_excerpt(plain, end)], pattern.remedy
            )
            (vague if pattern.vague else clear).setdefault(pattern.cause, _Matches()).add(finding, number)
        elif misspelt := _misspelt(plain, fields_seen):
            clear.setdefault(misspelt.id, _Matches()).add(misspelt, number)
    if clear:
        explained.add(Cause.LOG_CUT)
    unexplained = {cause: each for cause, each in vague.items() if cause not in explained}
    return gravest_first(matches.summarised() for matches in (unexplained | clear).values())


def with_log_findings(report: Report, from_log: Sequence[Finding]) -> Report:
    """Where the node shows the same cause, its finding has the exact remedy, and gains the log's lines."""
    unmatched = {finding.id: finding for finding in from_log}
    findings = []
    for finding in report.findings:
        if logged := unmatched.pop(finding.id, None):
            finding = replace(finding, evidence=[*finding.evidence, *logged.evidence])
        findings.append(finding)
    return Report(gravest_first([*findings, *unmatched.values()]), report.skipped)


def _blocks(stream: BinaryIO, on_progress: Callable[[int], None]) -> Iterator[str]:
    buffered = io.BufferedReader(cast(io.RawIOBase, stream))
    start = buffered.peek(8)
    for magic, remedy in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError("this log is not text", remedy=remedy)
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if encoding != "utf-16" and b"\0" in start[:4] and start[:4].strip(b"\0"):
        raise InputError("this log is not UTF-8 text", remedy="save it as UTF-8")
    text = io.TextIOWrapper(buffered, encoding, errors="replace")
    unfinished = ""
    while block := text.read(_BLOCK_LENGTH):
        on_progress(len(block))
        lines, end, unfinished = (unfinished[:MAX_LINE_LENGTH] + block).rpartition("\n")
        if end:
            yield lines + end
    yield unfinished


def _lines_with_keywords(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Searching a whole block for each keyword costs a fraction of looking at each line."""
    number = 1
    for block in blocks:
        # No-break spaces come with text that was copied from a web page.
        data = (
            (click.unstyle(block) if "\x1b" in block else block).replace("\N{NO-BREAK SPACE}", " ").encode()
        )
        counted = 0
        for start in sorted(_starts_of_telling_lines(data.lower())):
            number, counted = number + data.count(b"\n", counted, start), start
            yield number, data[start : _line_end(data, start)].decode()
        number += data.count(b"\n", counted)


def _starts_of_telling_lines(data: bytes) -> set[int]:
    starts = set()
    for keyword in KEYWORDS:
        end = 0
        while (found := data.find(keyword, end)) >= 0:
            starts.add(data.rfind(b"\n", 0, found) + 1)
            end = _line_end(data, found)
    for stem in STEMS:
        end = 0
        while match := stem.search(data, end):
            starts.add(data.rfind(b"\n", 0, match.start()) + 1)
            end = _line_end(data, match.start())
    return starts


def _line_end(data: bytes, position: int) -> int:
    end = data.find(b"\n", position)
    return end if end >= 0 else len(data)


def _first_match(line: str) -> tuple[LogPattern, int] | None:
    matches = ((pattern, wording.search(line)) for pattern in PATTERNS for wording in pattern.wordings)
    return next(((pattern, match.end()) for pattern, match in matches if match), None)


def _misspelt(line: str, seen: dict[str, Finding | None]) -> Finding | None:
    """The kubelet logs every unknown key; only one that resembles a CPU setting is our subject."""
    for name in _UNKNOWN_FIELD.findall(line):
        if name not in seen and len(seen) < _MOST_FIELDS:
            alike = settings_from_fields({name: None}).lookalikes
            seen[name] = misspelt_setting(alike[0], _excerpt(line, line.find(name))) if alike else None
        if finding := seen.get(name):
            return finding
    return None


def _excerpt(line: str, around: int) -> str:
    start, end = max(around - _QUOTED_BEFORE, 0), around + _QUOTED_AFTER
    return ("..." if start else "") + line[start:end] + ("..." if end < len(line) else "")
