"""Keeps the running pods in step with their manifests, and takes over those of a manager that died."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from cpuwarden.core.errors import WardenError
from cpuwarden.core.notices import Condition, ConditionId
from cpuwarden.core.pods import Amount, Pod
from cpuwarden.core.settings import Settings
from cpuwarden.linux.cgroups.limits import node_limits
from cpuwarden.runtimes.contract import Admitter, LivePod, Phase
from cpuwarden.runtimes.deadline import wait_at_most
from cpuwarden.runtimes.process.cgroups.root import CgroupRoot
from cpuwarden.runtimes.process.directory import ManifestDirectory
from cpuwarden.runtimes.process.manifest import Manifest
from cpuwarden.runtimes.process.pod import PodRunner
from cpuwarden.runtimes.process.records import Records
from cpuwarden.runtimes.process.supervision import Supervisor, find_supervisors

log = logging.getLogger(__name__)

_ADMISSION_PATIENCE_S = 1.0
"""With nothing running, an offer that the manager has not taken by then will never fit."""
_STRAY_GRACE_S = 2.0
_NAMES_SHOWN = 10


class ProcessRuntime:
    """Implements `Runtime` and `Launcher`."""

    name = "process"
    _manager: Admitter
    _tasks: asyncio.TaskGroup

    def __init__(
        self,
        directory: Path,
        root: CgroupRoot,
        settings: Settings,
        allocatable: Amount,
        state_dir: Path,
        exit_when_done: bool = False,
    ) -> None:
        _require_pidfd()
        self._directory = ManifestDirectory(directory)
        self._root = root
        self._cgroups = root.pods
        self._settings = settings
        self._allocatable = allocatable
        self._exit_when_done = exit_when_done
        self._records = Records(state_dir)
        self._wanted: dict[str, Manifest] = {}
        self._waiting: dict[str, Manifest] = {}
        self._active: dict[str, PodRunner] = {}
        self._resizes: dict[str, Manifest] = {}
        """New sizes of active pods that the manager has not yet accepted."""
        self._finished: dict[str, PodRunner] = {}
        self._wake = asyncio.Event()
        self._limits_due = asyncio.Event()
        self._pods_to_limit: set[str] = set()
        self._rescan_at = 0.0
        self._stopping = False
        self.failures: Sequence[str] = ()
        """After `exit_when_done`: the pods that failed or never fitted, and the refused manifests."""

    @property
    def conditions(self) -> Sequence[Condition]:
        problems = [*self._cgroups.problems.values(), *self._problems()]
        return [Condition(ConditionId.POD_PROBLEM, problem) for problem in problems]

    @property
    def notes(self) -> Sequence[str]:
        completed = [
            runner.manifest.pod.full_name for runner in self._finished.values() if not runner.failure
        ]
        more = f" and {len(completed) - _NAMES_SHOWN} more" if len(completed) > _NAMES_SHOWN else ""
        summary = [f"completed: {', '.join(completed[:_NAMES_SHOWN])}{more}"] if completed else []
        return [*self._root.notes, *summary]

    def reconfigure(self, settings: Settings, allocatable: Amount) -> None:
        self._settings, self._allocatable = settings, allocatable
        for runner in self._active.values():
            runner.settings = settings
        self._rescan_soon()

    def start_pod(self, uid: str) -> None:
        if manifest := self._waiting.pop(uid, None):
            self._launch(self._runner(manifest))
            self._wake.set()

    def resize_pod(self, pod: Pod) -> None:
        if (manifest := self._resizes.get(pod.uid)) and manifest.pod == pod:
            self._take_resize(pod.uid)

    def evict_pod(self, uid: str, cause: str) -> None:
        if runner := self._active.get(uid):
            log.warning("stopping %s: %s", runner.manifest.pod.full_name, cause)
            runner.stop()

    async def run(self, manager: Admitter) -> None:
        """Cancelling stops the pods, and cancelling again kills them. After a failure they live on."""
        self._manager = manager
        async with asyncio.TaskGroup() as group:
            serving = group.create_task(self._serve())
            while not serving.done():
                try:
                    await asyncio.wait([serving])
                except asyncio.CancelledError:
                    # The group reports a failure by cancelling too.
                    if serving.done():
                        raise
                    for runner in self._active.values() if self._stopping else ():
                        runner.kill()
                    self._stopping = True
                    self._wake.set()
        if self._stopping:
            raise asyncio.CancelledError

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            endless = [self._directory.watch(self._rescan_soon), self._apply_limits()]
            tasks = [self._tasks.create_task(each) for each in endless]
            try:
                await self._adopt()
                while not await self._step():
                    pass
                self._follow({}, awaited={})
            finally:
                # After a failure the group takes no more tasks.
                self._waiting.clear()
            for task in tasks:
                task.cancel()

    async def _adopt(self) -> None:
        """Take over each pod that can be. All else that was left is ended and removed."""
        saved = {uid: manifest for uid in self._records.uids() if (manifest := self._records.load_pod(uid))}
        self._directory.remember(saved.values())
        wanted = {manifest.pod.uid: manifest for manifest in self._directory.scan(saved.values())}
        survivors: dict[str, dict[str, Supervisor]] = defaultdict(dict)
        for attempt, process in find_supervisors(self._records.pods_dir).items():
            if supervisor := Supervisor.adopt(attempt, process):
                survivors[attempt.status_file.parent.name][attempt.status_file.stem] = supervisor
        live, strays = [], []
        for uid in sorted({*self._records.uids(), *survivors}):
            if (
                uid not in saved
                and uid in wanted
                and (survivors[uid] or self._records.ran_without_record(uid))
            ):
                saved[uid] = wanted[uid]
                self._records.save_pod(wanted[uid])
            runner = self._runner(saved[uid]) if uid in saved else None
            if runner is None or not runner.adopt(survivors[uid]):
                strays.append(uid)
            elif runner.ran_to_its_end:
                self._finished[uid] = runner
            else:
                live.append(runner)
        async with asyncio.TaskGroup() as group:
            for uid in filter(survivors.get, strays):
                log.warning(
                    "stopping pod %s: its manifest is lost, or it is outside the present cgroups", uid
                )
                for supervisor in survivors[uid].values():
                    group.create_task(supervisor.stop(time.monotonic() + _STRAY_GRACE_S))
        for uid in strays:
            self._records.forget_pod(uid)
        pods = [runner.manifest.pod for runner in live]
        instances = [each for runner in live for each in runner.instances]
        running = [each.cgroup for each in instances if each.phase is Phase.RUNNING]
        async with asyncio.TaskGroup() as group:
            for path in self._cgroups.leftovers(pods, running):
                group.create_task(self._cgroups.destroy(path))
        # Along with limits systemd writes the cpusets that it knows, which would undo the first pass.
        await self._cgroups.limit_node(node_limits(self._allocatable), pods)
        for runner in live:
            log.info("adopted %s", runner.manifest.pod.full_name)
            self._launch(runner)
        self._manager.synchronize([runner.live for runner in live])

    async def _step(self) -> bool:
        """Act on all that has happened, and wait for more. True once there is nothing left to do."""
        self._wake.clear()
        now = time.monotonic()
        if now >= self._rescan_at:
            started = [runner.manifest for runner in (*self._active.values(), *self._finished.values())]
            self._wanted = {manifest.pod.uid: manifest for manifest in self._directory.scan(started)}
            self._rescan_at = min(
                [now + self._settings.reconcile_period_s, *self._directory.awaited.values()]
            )
            self._pods_to_limit.update(self._active)
        if self._stopping:
            self._follow({}, awaited={})
        else:
            self._follow(self._wanted, self._directory.awaited)
        self._limits_due.set()
        if self._active or not (self._stopping or self._exit_when_done):
            await wait_at_most(self._rescan_at - now, self._wake.wait())
            return False
        deadline = now + _ADMISSION_PATIENCE_S
        while self._waiting and not self._active and time.monotonic() < deadline:
            self._wake.clear()
            await wait_at_most(deadline - time.monotonic(), self._wake.wait())
        if not self._active and not self._stopping:
            unplaced = [f"pod {each.pod.full_name} was never admitted" for each in self._waiting.values()]
            self.failures = [*self._problems(), *unplaced]
        return not self._active

    def _rescan_soon(self) -> None:
        self._rescan_at = 0.0
        self._wake.set()

    def _follow(self, wanted: Mapping[str, Manifest], awaited: Mapping[str, float]) -> None:
        """The manager may start, resize or evict pods from within any of these calls."""
        withdrawn = [self._waiting.pop(uid) for uid in self._waiting.keys() - wanted.keys()]
        for manifest in withdrawn:
            self._manager.remove_pod(manifest.pod.uid)
        for uid, runner in list(self._finished.items()):
            if uid not in awaited and not (uid in wanted and wanted[uid].describes_same_run(runner.manifest)):
                del self._finished[uid]
                self._records.forget_pod(uid)
        for uid, runner in list(self._active.items()):
            if uid not in awaited:
                self._update(runner, wanted.get(uid))
        # A pod's successor waits until it is gone, as its ports and files may be the same.
        occupied = {runner.manifest.pod.full_name for runner in self._active.values()}
        for uid, manifest in wanted.items():
            if uid in self._active or uid in self._finished or manifest.pod.full_name in occupied:
                continue
            earlier, self._waiting[uid] = self._waiting.get(uid), manifest
            if earlier is None or earlier.pod != manifest.pod:
                self._manager.offer_pod(LivePod(manifest.pod, self._cgroups.pod_path(manifest.pod)))

    def _update(self, runner: PodRunner, manifest: Manifest | None) -> None:
        uid = runner.manifest.pod.uid
        if manifest is None or manifest.fingerprint != runner.manifest.fingerprint:
            runner.stop()
        elif manifest is not (known := self._resizes.get(uid, runner.manifest)):
            self._resizes[uid] = manifest
            if manifest.pod == runner.manifest.pod:
                self._take_resize(uid)
            if manifest.pod != known.pod:
                self._manager.offer_pod(LivePod(manifest.pod, runner.live.cgroup))

    def _take_resize(self, uid: str) -> None:
        self._active[uid].manifest = manifest = self._resizes.pop(uid)
        self._records.save_pod(manifest)
        self._pods_to_limit.add(uid)
        self._limits_due.set()

    async def _apply_limits(self) -> None:
        """A task of its own, so that no pod's stop waits for systemd."""
        while await self._limits_due.wait():
            self._limits_due.clear()
            pods = [runner.manifest.pod for runner in self._active.values()]
            await self._cgroups.limit_node(node_limits(self._allocatable), pods)
            while self._pods_to_limit:
                uid = self._pods_to_limit.pop()
                runner = self._active.get(uid)
                if runner and await runner.apply_limits() and self._active.get(uid) is runner:
                    # On Linux 7 systemd has just emptied their cpusets, and a report leads to a pass.
                    self._manager.update_pod(runner.live)

    def _runner(self, manifest: Manifest) -> PodRunner:
        return PodRunner(manifest, self._manager, self._cgroups, self._records, self._settings)

    def _launch(self, runner: PodRunner) -> None:
        self._active[runner.manifest.pod.uid] = runner
        self._tasks.create_task(self._run_pod(runner))

    async def _run_pod(self, runner: PodRunner) -> None:
        uid = runner.manifest.pod.uid
        self._records.save_pod(runner.manifest)
        await runner.run()
        if runner.ran_to_its_end:
            # A job that ended while its resize waited has not changed since it ran.
            if uid in self._resizes:
                self._take_resize(uid)
            # Its record stays, so that a manager that restarts after a crash does not run it again.
            self._finished[uid] = runner
        else:
            self._resizes.pop(uid, None)
            self._records.forget_pod(uid)
        del self._active[uid]
        self._manager.remove_pod(uid)
        present = [*self._wanted.values(), *(each.manifest for each in self._active.values())]
        self._records.prune_logs([manifest.pod for manifest in present])
        self._wake.set()

    def _problems(self) -> list[str]:
        failed = [
            f"pod {runner.manifest.pod.full_name} failed: {runner.failure}"
            for runner in self._finished.values()
            if runner.failure
        ]
        return [*self._directory.problems, *failed]


def _require_pidfd() -> None:
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (OSError, AttributeError) as error:
        raise WardenError(
            f"processes cannot be watched here, since pidfd_open fails: {error}",
            remedy="use Linux 5.3 or later, and let any seccomp profile allow that call",
        ) from error
