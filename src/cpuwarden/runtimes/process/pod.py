"""One admitted pod: its containers in Kubernetes' order of starting and stopping."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cpuwarden.core.pods import Role
from cpuwarden.core.settings import Settings
from cpuwarden.linux.cgroups.limits import Limits, container_limits, pod_limits
from cpuwarden.runtimes.contract import Admitter, Instance, LivePod, Phase
from cpuwarden.runtimes.process.cgroups.pods import CgroupManager
from cpuwarden.runtimes.process.container import ContainerRunner
from cpuwarden.runtimes.process.manifest import Manifest
from cpuwarden.runtimes.process.records import Records
from cpuwarden.runtimes.process.supervision import Supervisor

# As in Kubernetes, a sidecar whose turn comes after the grace period still gets a moment.
_SIDECAR_GRACE_S = 2.0


@dataclass
class PodRunner:
    manifest: Manifest
    manager: Admitter
    cgroups: CgroupManager
    records: Records
    settings: Settings

    def __post_init__(self) -> None:
        self._containers = [ContainerRunner(self, it.name, it.role) for it in self.manifest.pod.containers]
        self._over = asyncio.Event()
        self._resume_at = 0
        self.ran_to_its_end = False

    @property
    def live(self) -> LivePod:
        return LivePod(self.manifest.pod, self.cgroups.pod_path(self.manifest.pod), tuple(self.instances))

    @property
    def instances(self) -> list[Instance]:
        return [container.instance for container in self._containers if container.instance]

    @property
    def failure(self) -> str:
        """Why a pod that ran to its end failed; empty if it did not."""
        for container in self._with_role(Role.INIT, Role.APP):
            if container.outcome and container.has_failed:
                exited = f"container {container.name} exited with code {container.outcome.exit_code}"
                return ": ".join(filter(None, (exited, container.outcome.message)))
        return ""

    def adopt(self, survivors: Mapping[str, Supervisor]) -> bool:
        """Whether there was anything to take over, and all of it is where this pod belongs."""
        pod = self.manifest.pod
        for name, supervisor in survivors.items():
            if name not in pod.places or not self.cgroups.is_in_place(pod, supervisor.process.pid):
                return False
        for index, container in enumerate(self._containers):
            container.adopt(survivors)
            # If a container has run, the init containers before it have succeeded, recorded or not.
            if container.instance:
                self._resume_at = index
        inits, apps = self._with_role(Role.INIT), self._with_role(Role.APP)
        is_over = any(init.has_failed for init in inits) or all(app.is_over for app in apps)
        self.ran_to_its_end = is_over and not survivors
        return bool(self.instances)

    async def run(self) -> None:
        """Returns when nothing of the pod is left, cgroups included."""
        async with asyncio.TaskGroup() as group:
            sequence = group.create_task(self._run_in_order(group))
            await self._over.wait()
            sequence.cancel()
            await self._stop_in_order()
        await self.cgroups.destroy(self.live.cgroup)

    def stop(self) -> None:
        self._over.set()

    def kill(self) -> None:
        self.stop()
        for container in self._containers:
            container.kill()

    async def prepare_cgroup(self) -> None:
        await self.cgroups.create_pod(self.manifest.pod, self._pod_limits())
        await self.apply_limits()

    async def apply_limits(self) -> bool:
        """Returns whether systemd was given new limits for any container."""
        pod = self.manifest.pod
        running = {
            instance.cgroup: self.container_limits(instance.name)
            for instance in self.instances
            if instance.phase is not Phase.EXITED
        }
        return await self.cgroups.limit_pod(pod, self._pod_limits(), running)

    def container_limits(self, name: str) -> Limits:
        pod = self.manifest.pod
        usual = container_limits(pod.containers[pod.places[name]], self.settings)
        return replace(usual, quota_us=self.manager.quotas(pod.uid).get(name, usual.quota_us))

    def _pod_limits(self) -> Limits:
        usual = pod_limits(self.manifest.pod, self.settings)
        return replace(usual, quota_us=None) if self.manager.quotas(self.manifest.pod.uid) else usual

    def _with_role(self, *roles: Role) -> list[ContainerRunner]:
        return [container for container in self._containers if container.role in roles]

    async def _run_in_order(self, group: asyncio.TaskGroup) -> None:
        """The containers' tasks belong to `group`, so cancelling this only keeps more from starting."""
        apps = []
        for index, container in enumerate(self._containers):
            role = container.role
            is_past = index < self._resume_at
            if role is Role.INIT and is_past:
                continue
            task = group.create_task(container.keep_running())
            if role is Role.APP:
                apps.append(task)
            elif role is Role.SIDECAR and not is_past:
                await container.started.wait()
            elif role is Role.INIT:
                await asyncio.wait([task])
                if container.has_failed:
                    break
        if apps:
            await asyncio.wait(apps)
        self.ran_to_its_end = not self._over.is_set()
        self._over.set()

    async def _stop_in_order(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.manifest.grace_s
        async with asyncio.TaskGroup() as group:
            for container in self._with_role(Role.INIT, Role.APP):
                group.create_task(container.stop(deadline))
        for sidecar in reversed(self._with_role(Role.SIDECAR)):
            await sidecar.stop(max(deadline, loop.time() + min(_SIDECAR_GRACE_S, self.manifest.grace_s)))
