"""Taking over what a manager that died left running."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from cpuwarden.runtimes.contract import Phase
from cpuwarden.runtimes.process import supervisor as script
from cpuwarden.runtimes.process.manifest import Manifest
from cpuwarden.runtimes.process.pod import PodRunner
from cpuwarden.runtimes.process.pod_cgroups import PodCgroups
from cpuwarden.runtimes.process.records import Records
from cpuwarden.runtimes.process.supervision import Supervisor, find_supervisors

log = logging.getLogger(__name__)

_STRAY_GRACE_S = 2.0


async def adopt_pods(
    saved: Mapping[str, Manifest],
    wanted: Mapping[str, Manifest],
    records: Records,
    cgroups: PodCgroups,
    make_runner: Callable[[Manifest], PodRunner],
) -> list[PodRunner]:
    """A runner for each pod that can be taken over. All else that was left is ended and removed."""
    survivors = _survivors(records)
    runners, strays = [], []
    for uid in sorted({*records.uids(), *survivors}):
        manifest, supervisors = saved.get(uid), survivors.get(uid, {})
        # Without a record of this boot, only a live supervisor shows that the pod has been started.
        if manifest is None and supervisors and (manifest := wanted.get(uid)):
            records.save_pod(manifest)
        if manifest and _fits(manifest, supervisors, cgroups):
            runner = make_runner(manifest)
            runner.adopt(supervisors)
            if runner.instances:
                runners.append(runner)
                continue
        if supervisors:
            log.warning("stopping pod %s: its manifest is lost, or it is outside the present cgroups", uid)
        strays.append(uid)
    await _end(supervisor for uid in strays for supervisor in survivors.get(uid, {}).values())
    for uid in strays:
        records.forget_pod(uid)
    live = [runner for runner in runners if not runner.ran_to_its_end]
    running = [each.cgroup for runner in live for each in runner.instances if each.phase is Phase.RUNNING]
    leftovers = cgroups.leftovers([runner.manifest.pod for runner in live], running)
    await asyncio.gather(*map(cgroups.destroy, leftovers))
    return runners


def _survivors(records: Records) -> dict[str, dict[str, Supervisor]]:
    """By pod UID and container name."""
    survivors: dict[str, dict[str, Supervisor]] = defaultdict(dict)
    for attempt, process in find_supervisors(records.pods_folder).items():
        if supervisor := Supervisor.adopt(attempt, process):
            survivors[attempt.status_file.parent.name][attempt.status_file.stem] = supervisor
    return survivors


def _fits(manifest: Manifest, supervisors: Mapping[str, Supervisor], cgroups: PodCgroups) -> bool:
    return all(
        name in manifest.commands and cgroups.is_in_place(manifest.pod, supervisor.process.pid)
        for name, supervisor in supervisors.items()
    )


async def _end(supervisors: Iterable[Supervisor]) -> None:
    async def end(supervisor: Supervisor) -> None:
        for order in (script.STOP, script.KILL):
            supervisor.send(order)
            with suppress(TimeoutError):
                async with asyncio.timeout(_STRAY_GRACE_S):
                    await supervisor.ended()
        supervisor.close()

    await asyncio.gather(*map(end, supervisors))
