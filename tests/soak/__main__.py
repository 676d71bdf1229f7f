"""The long fault campaigns on the fake kernel: `make soak`."""

import gc
import logging
import os
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from tests.support.builders import best_effort, guaranteed
from tests.support.campaign import Campaign
from tests.support.fake_node import FakeNode

SEEDS, OPERATIONS_EACH = 400, 250
STARTS_AND_STOPS = 10_000
# Dictionaries resize in steps, so two equal states can differ by a few of these.
MEMORY_SLACK_BYTES = 64 * 1024


def state_folder():
    """In memory where possible, since syncing a disk would take most of the time."""
    return tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)


def run_campaigns(seeds):
    failures = 0
    for seed in seeds:
        with state_folder() as folder:
            campaign = Campaign(Path(folder), seed)
            try:
                campaign.run(OPERATIONS_EACH)
            except Exception as error:
                failures += 1
                print(f"seed {seed}, operation {len(campaign.history)} ({campaign.history[-1]}): {error!r}")
    print(f"{len(seeds) * OPERATIONS_EACH} operations from {len(seeds)} seeds: {failures} seeds failed")
    return failures


def churn(node, numbers):
    for number in numbers:
        uid = f"pod{number:05}"
        node.add(guaranteed(uid, 2) if number % 2 else best_effort(uid))
        node.remove(uid)
    node.manager.reconcile()
    for record in (node.kernel.writes, node.listener.notices, node.placements):
        record.clear()
    gc.collect()
    return {
        "bytes of memory": tracemalloc.get_traced_memory()[0],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "cgroups": len(node.kernel.cpuset.groups),
        "files": len(list(node.state_dir.rglob("*"))),
        "bytes of state": (node.state_dir / "state.json").stat().st_size,
    }


def look_for_leaks():
    with state_folder() as folder:
        node = FakeNode(Path(folder), agent=True)
        node.add(guaranteed("resident", 1))
        tracemalloc.start()
        before = churn(node, range(200))
        after = churn(node, range(200, 200 + STARTS_AND_STOPS))
        tracemalloc.stop()
    leaks = 0
    for name in before:
        print(f"{STARTS_AND_STOPS} starts and stops: {before[name]} {name} before, {after[name]} after")
        leaks += after[name] > before[name] + (MEMORY_SLACK_BYTES if name == "bytes of memory" else 0)
    return leaks


def main():
    logging.disable()
    started = time.monotonic()
    seeds = [int(argument) for argument in sys.argv[1:]]
    failures = run_campaigns(seeds) if seeds else run_campaigns(range(SEEDS)) + look_for_leaks()
    print(f"took {time.monotonic() - started:.0f} s")
    sys.exit(1 if failures else 0)


main()
