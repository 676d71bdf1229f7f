"""For benchmarks that are lab tests: runs one, and prints what its guests have left as Markdown."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lab.runner import LOGS


def run_and_report(test: str, file_name: str, report: Callable[[Sequence[Path]], None]) -> None:
    """A failed test fails the benchmark, but what it saw is still reported."""
    if os.geteuid() != 0:
        print(f"Skipped {test}: the lab needs root")
        return
    lab = subprocess.Popen([sys.executable, "-m", "lab", test], stdout=sys.stderr)
    status = lab.wait()
    logs = max(LOGS.glob(f"*-{lab.pid}"), default=None)
    files = sorted(logs.glob(f"*/{file_name}")) if logs else []
    if not files:
        raise SystemExit("the lab gave no figures")
    report(files)
    sys.exit(status)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str = "---") -> None:
    print(f"| {' | '.join(header)} |")
    print(f"|---|{f'{alignment}|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()
