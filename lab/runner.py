"""Spreads the boots over host cores."""

import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from lab import cores, qemu
from lab.cache import CACHE
from lab.disks import system_disk, tools_disk
from lab.host import install_packages
from lab.kernels import kernel_for
from lab.results import Result
from lab.schedule import Boot
from lab.session import Session

LOGS = CACHE / "logs"
RUNS_KEPT = 100
# Short boots share one turn on a core, so that each need not queue behind other runs' long ones.
TURN_S = 100


def new_log_folder() -> Path:
    folder = LOGS / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder.mkdir(parents=True)
    for old in sorted(LOGS.iterdir())[:-RUNS_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    return folder


def run_boots(
    boots: Sequence[Boot], work_disk: Path, logs: Path, jobs: int, *, stop_early: bool
) -> dict[str, list[Result]]:
    """The results of each boot, by its name."""
    install_packages("qemu-system-x86")
    disks = (system_disk(), tools_disk(), work_disk)
    results: dict[str, list[Result]] = {}
    waiting: SimpleQueue[tuple[str, Session]] = SimpleQueue()
    for boot in boots:
        out = logs / boot.name
        command = qemu.command(boot.guest, kernel_for(boot.guest), disks, out, reboots=bool(boot.reboot_at))
        waiting.put((boot.name, Session(boot, command, out, stop_early=stop_early)))

    def take_turn(core: int) -> None:
        turn_ends = time.monotonic() + TURN_S
        with suppress(Empty):
            while time.monotonic() < turn_ends:
                name, session = waiting.get_nowait()
                results[name] = session.run(core)

    def work_on(core: int) -> None:
        while not waiting.empty():
            with cores.holding(core):
                take_turn(core)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(work_on, cores.choose_cores(jobs)))
    return results
