"""How exclusive a new grant is, and what it costs a pod's start, on a stock node and in the agent's modes.

All run in one lab guest, with the real kubelet, containerd and systemd. Its eight CPUs take turns on one
emulating core, so the times compare with each other and not with those of a real node.
"""

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.in_lab import print_table, run_and_report

Arrival = dict[str, Any]
Cell = Callable[[Sequence[Arrival]], str]


def spread(values: Sequence[float], digits: int) -> str:
    """The median and the range. A bare 0 means that each value is exactly that."""
    if not any(values):
        return "0"
    median, least, most = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least}-{most})"


def stay(kind: str) -> Cell:
    def cell(pods: Sequence[Arrival]) -> str:
        seconds = [pod["stayed_s"][kind] for pod in pods]
        return f"stayed, {seconds.count(None)} of {len(pods)}" if None in seconds else spread(seconds, 1)

    return cell


def share(window: str, part: str) -> Cell:
    return lambda pods: spread([100 * pod[window][part] / pod[window]["window_s"] for pod in pods], 2)


def of_the_start(seconds: Callable[[Arrival], float]) -> Cell:
    return lambda pods: spread([100 * seconds(pod) / start_s(pod) for pod in pods], 1)


def start_s(pod: Arrival) -> float:
    return pod["start_s"]


def report(files: Sequence[Path]) -> None:
    figures = json.loads(files[0].read_text())
    stock = statistics.median(map(start_s, next(iter(figures.values()))))
    rows = {
        "Shared containers stay on the CPU, s": stay("containers"),
        "Pause containers stay, s": stay("pause"),
        "A host service stays, s": stay("host"),
        "Others' share of the CPU while its owner is busy, %": share("busy", "others_s"),
        "The same while its owner sleeps, %": share("idle", "others_s"),
        "The part of that share which is per-CPU kernel threads'": share("idle", "kernel_threads_s"),
        "A pinned pod's start, s": lambda pods: spread(list(map(start_s, pods)), 1),
        "Its median against the stock one, %": lambda pods: (
            f"{100 * (statistics.median(map(start_s, pods)) / stock - 1):+.0f}"
        ),
        "The agent's replies, % of the start": of_the_start(lambda pod: sum(pod["replies_s"].values())),
        "The agent's CPU time, % of the start": of_the_start(lambda pod: pod["agent_cpu_s"]),
    }
    cells = ([title, *map(cell, figures.values())] for title, cell in rows.items())
    print_table(["Median (range)", *figures], cells, "--:")
    print("Targets: containers stay 0 s; others take under 0.1% with isolation; a start grows 5% at most")


if __name__ == "__main__":
    run_and_report("tests/lab/test_exclusivity.py", "figures.json", report)
