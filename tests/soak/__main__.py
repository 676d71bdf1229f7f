"""The long forms of the fault campaigns, the differential test and the searches for leaks: `make soak`."""

import asyncio
import contextlib
import io
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import click
import pytest

from tests.support import leaks, one_answer
from tests.support.campaign import Campaign
from tests.support.guard_campaign import GuardCampaign

SEEDS, OPERATIONS_EACH = 400, 250
ONE_ANSWER_CASES = 20_000
GUARD_SEEDS, GUARD_OPERATIONS_EACH = 50, 100
STARTS_AND_STOPS = 10_000
# Resident memory takes some 1,600 pods to reach its level.
AGENT_WARM_UP, RUN_WARM_UP = 400, 3000
# `run` waits 2 s before it believes that a batch's manifests are gone.
RUN_AT_ONCE = 50


def state_folder():
    """In memory where possible, since syncing a disk would take most of the time."""
    return tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)


def run_campaigns(seeds=range(SEEDS)):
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


def compare_commands(seeds=range(ONE_ANSWER_CASES)):
    failed = []

    def report(seed, error):
        failed.append(seed)
        print(f"seed {seed}: {error!r}", *error.__notes__ if len(seeds) == 1 else (), sep="\n", flush=True)

    with state_folder() as folder:
        seen = one_answer.run_cases(Path(folder), seeds, report)
    print(f"{len(seeds)} cases under plan, run, agent and scheduler: {len(failed)} failed")
    for kind, count in sorted(seen.items()):
        print(f"  {kind}: {count}")
    return len(failed)


def run_guard_campaigns(seeds=range(GUARD_SEEDS)):
    failures = 0
    for seed in seeds:
        campaign = GuardCampaign(seed)
        try:
            campaign.run(GUARD_OPERATIONS_EACH)
        except Exception as error:
            failures += 1
            print(f"seed {seed}, operation {len(campaign.history)} ({campaign.history[-1]}): {error!r}")
    print(f"{len(seeds) * GUARD_OPERATIONS_EACH} guarded operations: {failures} of {len(seeds)} seeds failed")
    return failures


def churn_agent():
    return report_leaks("agent", *asyncio.run(leaks.churn_under_agent(AGENT_WARM_UP, STARTS_AND_STOPS)))


def churn_run():
    try:
        # The helper ends by printing the manager's whole log.
        with state_folder() as folder, contextlib.redirect_stdout(io.StringIO()):
            before, after = leaks.churn_under_run(Path(folder), RUN_WARM_UP, STARTS_AND_STOPS, RUN_AT_ONCE)
    except pytest.skip.Exception as reason:
        print(f"skipped the starts and stops under run: it {reason}")
        return 0
    return report_leaks("run", before, after)


def report_leaks(command, before, after):
    print(f"{STARTS_AND_STOPS} starts and stops under {command}:")
    grown = leaks.grown(before, after)
    for name in before:
        print(f"  {name}: {before[name]} before, {after[name]} after{' (LEAK)' * (name in grown)}")
    return len(grown)


SEEDED = {"faults": run_campaigns, "guard": run_guard_campaigns, "one-answer": compare_commands}
PARTS = {**SEEDED, "agent-leaks": churn_agent, "run-leaks": churn_run}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--seed", "seeds", type=int, multiple=True, help="Only this seed, by default of faults. May repeat."
)
def main(parts, seeds):
    """Run PARTS, by default all of them."""
    logging.disable()
    started = time.monotonic()
    if not seeds:
        failures = sum(PARTS[part]() for part in parts or PARTS)
    elif SEEDED.keys() >= set(parts):
        failures = sum(SEEDED[part](seeds) for part in parts or ["faults"])
    else:
        raise click.UsageError(f"only {', '.join(SEEDED)} have seeds")
    print(f"took {time.monotonic() - started:.0f} s")
    sys.exit(1 if failures else 0)


main()
