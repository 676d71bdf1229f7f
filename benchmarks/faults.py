"""Known faults of the kubelet's static policy, and the changes after which it asks for a drain.

Two lab guests with the real kubelet and containerd provoke each, without and with cpuwarden. Every cell
is put together from what /proc, the checkpoint and the kubelet's log and exit status showed in this run.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.in_lab import print_table, run_and_report

TABLES = {
    "faults": ("Case", {"stock": "Stock kubelet", "guarded": "Guarded"}),
    "drains": (
        "Before the kubelet restarts",
        {
            "stock": "Stock kubelet",
            "guarded": "Guarded, after `--prepare`",
            "ended": "Containers ended",
            "pinned": "The pinned pod's CPUs",
            "shared": "The shared pod's",
        },
    ),
}


def report(files: Sequence[Path]) -> None:
    tables = defaultdict(lambda: defaultdict(dict))
    for file in files:
        for table, case, column, seen in map(json.loads, file.read_text().splitlines()):
            tables[table][case][column] = str(seen)
    for table, (title, columns) in TABLES.items():
        cases = sorted(tables[table].items()) if table == "faults" else tables[table].items()
        rows = ([case, *(cells.get(column, "not seen") for column in columns)] for case, cells in cases)
        print_table([title, *columns.values()], rows)


if __name__ == "__main__":
    run_and_report("tests/lab/test_faults.py", "cells.jsonl", report)
