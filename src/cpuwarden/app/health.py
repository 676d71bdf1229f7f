"""Gives the node's report its conditions, and now and then the findings of `doctor`.

`doctor` has a process of its own, at idle priority: in this one it would hold the interpreter while the
runtime waits for a reply, keep its memory, and could hang on another process's files.
"""

import asyncio
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from cpuwarden.app.service import Service
from cpuwarden.cluster.publisher import Publisher
from cpuwarden.cluster.report import Examination, describe_examination, failed_examination
from cpuwarden.cluster.retry import outlive_faults

log = logging.getLogger(__name__)

PERIOD_S = 300.0
CPU_SHARE = 0.001
"""The most that examining takes of one CPU, on average. A node that is costly to read is read less often."""

_CONDITIONS_S = 5.0
# Lets the first passes end, and is in time for the first heartbeat.
_SETTLE_S = 30.0
_CONFIRM_S = 10.0
_TIMEOUT_S = 300.0


async def report_health(
    publisher: Publisher, service: Service, host_root: Path, kubelet_config: Path | None
) -> None:
    async def follow_conditions() -> NoReturn:
        while True:
            await asyncio.sleep(_CONDITIONS_S)
            publisher.publish_conditions(service.loop.snapshot.conditions if service.loop else ())

    flags = [f"--machine={host_root.absolute()}", f"--state-dir={service.state_dir}"]
    flags += [f"--config={kubelet_config}"] if kubelet_config else []
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(outlive_faults("report the conditions", follow_conditions))
        await outlive_faults("examine the node", lambda: keep_examining(flags, publisher.publish_examination))


async def keep_examining(flags: Sequence[str], publish: Callable[[Examination], None]) -> NoReturn:
    # Without -P, root would run whatever package of that name is in the working directory.
    command = [sys.executable, "-P", "-m", "cpuwarden", "doctor", "--output=json", *flags]
    last = Examination()
    await asyncio.sleep(_SETTLE_S)
    while True:
        before_s = _children_cpu_s()
        found = await examine(command)
        if _errors(found) - _errors(last):
            # The node is not read at one instant, so a pod that is just starting can look like a fault.
            await asyncio.sleep(_CONFIRM_S)
            found = await examine(command)
        if found.failure and found.failure != last.failure:
            log.warning("cannot examine the node for `doctor --node`: %s", found.failure)
        publish(last := found)
        await asyncio.sleep(max(PERIOD_S, (_children_cpu_s() - before_s) / CPU_SHARE))


async def examine(command: Sequence[str]) -> Examination:
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    except OSError as error:
        return failed_examination(f"doctor cannot be started: {error}", time.time())
    try:
        with suppress(OSError):
            os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
        async with asyncio.timeout(_TIMEOUT_S):
            output, complaints = await process.communicate()
        return describe_examination(output, time.time())
    except TimeoutError:
        return failed_examination(f"doctor did not end within {_TIMEOUT_S:.0f} s", time.time())
    except (msgspec.DecodeError, UnicodeError):
        said = complaints.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
        return failed_examination(said or f"doctor ended with status {process.returncode}", time.time())
    finally:
        with suppress(ProcessLookupError):
            process.kill()


def _errors(examination: Examination) -> set[str]:
    return {it.id for it in examination.findings if it.severity == "error"}


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system
