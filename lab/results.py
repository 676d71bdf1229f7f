"""The results that a guest appends to a file while the host reads it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Result:
    """A test's set-up, call and tear-down taken together."""

    test: str
    outcome: str = "passed"
    seconds: float = 0.0
    detail: str = ""


class ResultReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines_read = 0
        self._running: dict[str, Result] = {}

    def newly_finished(self) -> Iterator[Result]:
        if not self._path.exists():
            return
        # What follows the last line end is still being written.
        lines = self._path.read_text().split("\n")[self._lines_read : -1]
        self._lines_read += len(lines)
        for line in lines:
            report = json.loads(line)
            result = self._running.setdefault(report["test"], Result(report["test"]))
            result.seconds += report["seconds"]
            result.detail = f"{result.detail}\n{report['detail']}".strip()
            if report["outcome"] != "passed" and result.outcome != "failed":
                result.outcome = report["outcome"]
            if report["phase"] == "teardown":
                yield self._running.pop(result.test)
