"""One container, from its first start through its restarts to its end."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Role
from cpuwarden.core.refusal import Refusal
from cpuwarden.runtimes.contract import Instance, Phase, Placement
from cpuwarden.runtimes.deadline import Deadline, wait_at_most
from cpuwarden.runtimes.process import supervisor as script
from cpuwarden.runtimes.process.manifest import RestartPolicy
from cpuwarden.runtimes.process.records import LOG_BYTES
from cpuwarden.runtimes.process.supervision import Attempt, HeldSupervisor, Outcome, Supervisor, read_outcome

if TYPE_CHECKING:
    from cpuwarden.runtimes.process.pod import PodRunner

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 1.0
LONGEST_BACK_OFF_S = 60.0
_HEALTHY_AFTER_S = 2 * LONGEST_BACK_OFF_S
# No runtime is waiting, but `status` and signals are.
_ENFORCE_S = 5.0


class _NotStarted(Exception):
    """The workload has not run, so another try is due whatever the restart policy."""


class ContainerRunner:
    def __init__(self, pod: "PodRunner", name: str, role: Role) -> None:
        self.name = name
        self.role = role
        self.instance: Instance | None = None
        self.outcome: Outcome | None = None
        self.started = asyncio.Event()
        self._pod = pod
        self._policy = pod.manifest.restart_policy.for_role(role)
        self._label = f"{pod.manifest.pod.full_name}/{name}"
        self._status_file = pod.records.status_file(pod.manifest.pod.uid, name)
        self._supervisor: Supervisor | None = None
        self._stopping = asyncio.Event()
        self._back_off_s = FIRST_BACK_OFF_S

    @property
    def is_over(self) -> bool:
        return self.outcome is not None and not self._policy.restarts_after(self.outcome.exit_code)

    @property
    def has_failed(self) -> bool:
        return self.outcome is not None and self.outcome.exit_code != 0 and self.is_over

    def adopt(self, survivors: Mapping[str, Supervisor]) -> None:
        """Take up where an earlier manager left off, without a word to this one."""
        self._supervisor = survivors.get(self.name)
        if self._supervisor:
            self.instance = self._describe(
                self._supervisor.attempt, Phase.RUNNING, self._supervisor.process.pid
            )
            self.started.set()
        elif outcome := read_outcome(self._status_file):
            self.outcome = outcome
            self.instance = replace(
                self._describe(outcome.attempt, Phase.EXITED), exit_code=outcome.exit_code
            )

    async def keep_running(self) -> None:
        """Returns when the restart policy is satisfied, or once `stop` has taken effect."""
        while True:
            if self._supervisor:
                await self._see_out(self._supervisor)
            if self._stopping.is_set() or self.is_over:
                return
            if self.instance is not None:
                await self._back_off(self.instance)
            if not self._stopping.is_set():
                await self._start()

    async def stop(self, deadline: float) -> None:
        self._stopping.set()
        if self._supervisor:
            await self._supervisor.stop(deadline)

    def kill(self) -> None:
        self._stopping.set()
        if self._supervisor:
            self._supervisor.send(script.KILL)

    async def _see_out(self, supervisor: Supervisor) -> None:
        began = time.monotonic()
        await supervisor.ended()
        self._supervisor = None
        self.outcome = outcome = supervisor.finish()
        if time.monotonic() - began > _HEALTHY_AFTER_S:
            self._back_off_s = FIRST_BACK_OFF_S
        message = ": ".join(filter(None, (f"exited with code {outcome.exit_code}", outcome.message)))
        log.info("%s %s", self._label, message)
        exited = self._describe(outcome.attempt, Phase.EXITED)
        # An init container's CPUs can be granted again as soon as this is reported, so nothing may be left.
        await self._pod.cgroups.destroy(exited.cgroup)
        self._report(replace(exited, exit_code=outcome.exit_code, message=message))

    async def _back_off(self, last: Instance) -> None:
        delay_s, self._back_off_s = self._back_off_s, min(2 * self._back_off_s, LONGEST_BACK_OFF_S)
        message = "; ".join(filter(None, (last.message, f"back-off: starts again after {delay_s:g} s")))
        self._report(replace(last, message=message))
        await wait_at_most(delay_s, self._stopping.wait())

    async def _start(self) -> None:
        attempt = Attempt(
            self._status_file,
            instance_id=f"{self.name}-{secrets.token_hex(6)}",
            restarts=self.outcome.attempt.restarts + 1 if self.outcome else 0,
        )
        held = None
        try:
            has_room = self._pod.records.make_room(self._pod.manifest, self.name)
            if not has_room and self._pod.manifest.restart_policy is not RestartPolicy.ALWAYS:
                # With no record of this run, a crash would lead to a second.
                raise _NotStarted("the state directory's disk is full, so its run cannot be saved; free some")
            held = HeldSupervisor(attempt)
            await held.ready()
            orders = await self._create(held)
        except (OSError, InputError, _NotStarted) as error:
            await self._abandon(attempt, held, f"not started: {error}")
            return
        self._supervisor = held
        if await held.release(orders):
            log.info("%s started", self._label)
            restarts = f"restarts: {attempt.restarts}" if attempt.restarts else ""
            self._report(replace(self._describe(attempt, Phase.RUNNING, held.process.pid), message=restarts))
            self.started.set()

    async def _create(self, held: HeldSupervisor) -> dict[str, object]:
        pod, pid = self._pod, held.process.pid
        created = self._describe(held.attempt, Phase.CREATED)
        await pod.prepare_cgroup()
        placement = self._place(created)
        # The pod's own quota may have to go first.
        await pod.prepare_cgroup()
        if pod.cgroups.uses_units:
            await pod.cgroups.start_scope(created.cgroup, pod.container_limits(self.name), pid)
            # CPUs may have changed hands while systemd worked. From here on there is no pause.
            placement = self._place(created)
        pod.cgroups.create_container(created.cgroup, pod.container_limits(self.name), placement.cpus, pid)
        self.instance = replace(created, pid=pid)
        if refusal := pod.manager.confirm(pod.live, self.instance, Deadline(_ENFORCE_S)):
            raise _NotStarted(refusal.message)
        return self._orders(placement)

    def _place(self, created: Instance) -> Placement:
        if self._stopping.is_set():
            raise _NotStarted("its pod is stopping")
        self.instance = created
        placement = self._pod.manager.place(self._pod.live, created, Deadline(_ENFORCE_S))
        if isinstance(placement, Refusal):
            raise _NotStarted(placement.message)
        return placement

    async def _abandon(self, attempt: Attempt, held: HeldSupervisor | None, message: str) -> None:
        if not self._stopping.is_set():
            log.warning("%s %s", self._label, message)
        if held:
            held.dismiss()
            await held.ended()
            held.finish()
        failed = replace(self._describe(attempt, Phase.EXITED), message=message)
        await self._pod.cgroups.destroy(failed.cgroup)
        self._report(failed)

    def _orders(self, placement: Placement) -> dict[str, object]:
        """The fields of the supervisor's `Orders`."""
        command = self._pod.manifest.commands[self.name]
        given = dict(placement.env)
        if placement.cpus_file:
            given["CPUWARDEN_CPUS_FILE"] = str(placement.cpus_file.absolute())
        argv, env = command.resolve(given)
        return {
            "argv": [_encoded(argument) for argument in argv],
            "env": {_encoded(name): _encoded(value) for name, value in env.items()},
            "working_dir": _encoded(command.working_dir),
            "user": command.user and (command.user.uid, command.user.gid, list(command.user.groups)),
            "no_new_privileges": command.no_new_privileges,
            "log_path": str(self._pod.records.log_file(self._pod.manifest.pod, self.name)),
            "log_bytes": LOG_BYTES,
        }

    def _describe(self, attempt: Attempt, phase: Phase, pid: int | None = None) -> Instance:
        pod = self._pod.manifest.pod
        cgroup = self._pod.cgroups.container_path(pod, attempt.instance_id)
        return Instance(attempt.instance_id, pod.uid, self.name, cgroup, phase, pid)

    def _report(self, instance: Instance) -> None:
        self.instance = instance
        self._pod.manager.update_pod(self._pod.live)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
