"""`agent`: the loop beside a kubelet, in the mode that the settings and that kubelet's policy call for."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cpuwarden.app.agent_settings import AgentSettings
from cpuwarden.app.cluster_view import ClusterView
from cpuwarden.app.service import Service
from cpuwarden.config import KubeletSettings
from cpuwarden.core.errors import WardenError
from cpuwarden.core.notices import Condition, ConditionId, Mode, NodeNotice, NoticeKind
from cpuwarden.core.settings import CpuPolicy, PolicyOption, Settings
from cpuwarden.formats.state import SavedState, SavedTree
from cpuwarden.formats.status import Status
from cpuwarden.kubelet.discovery import KubeletFinder, checkpoint_file, kubelet_names
from cpuwarden.linux.cgroups.fs import Cgroups, lock_existing_root
from cpuwarden.linux.cgroups.mounts import find_cgroups
from cpuwarden.linux.systemd import Systemd, booted_with_systemd
from cpuwarden.logs import fields
from cpuwarden.node.enforce.enforcer import CgroupEnforcer, host_controllers
from cpuwarden.node.events import Announcer
from cpuwarden.node.inputs import Inputs, Kubelet, SettingsWatch, settings_condition
from cpuwarden.node.loop import Loop
from cpuwarden.node.manager import NodeManager
from cpuwarden.node.store import StateStore
from cpuwarden.runtimes.cri.runtime import CriRuntime

if TYPE_CHECKING:
    from cpuwarden.cluster.link import ClusterLink

log = logging.getLogger(__name__)

NO_KUBELET = "no kubelet was found; start it, or name its settings with --kubelet-config"

_KUBELET_POLL_S = 2.0
_SYSTEMD_TIMEOUT_S = 2.0
# Long enough for an API server that is well, and too short for a booting node's first pod.
_LABELS_DUE_S = 1.0


@dataclass(frozen=True)
class AgentOptions:
    config: Sequence[Path]
    kubelet_config: Path | None
    host_root: Path
    nri_socket: Path | None
    cri_socket: Path | None

    def finder(self, saved: SavedState | None = None) -> KubeletFinder:
        finder = KubeletFinder(self.kubelet_config, self.host_root)
        finder.static_options = frozenset(it for it in PolicyOption if saved and it in saved.kubelet_options)
        return finder

    def runtime(
        self,
        kubelet: KubeletSettings,
        api: ClusterView,
        on_reply: Callable[[str, float], None] = lambda method, seconds: None,
        *,
        observe_only: bool = False,
    ) -> CriRuntime:
        return CriRuntime(
            kubelet,
            api=api,
            on_reply=on_reply,
            nri_socket=self.nri_socket,
            cri_socket=self.cri_socket,
            root=self.host_root,
            observe_only=observe_only,
        )


def require_cgroups() -> Cgroups:
    cgroups = find_cgroups()
    if cgroups is None:
        remedy = "enable it; in a container, mount the host's /sys/fs/cgroup"
        raise WardenError("the cpuset cgroup controller is not mounted", remedy=remedy)
    return cgroups


class Agent:
    def __init__(self, options: AgentOptions, service: Service, cluster: "ClusterLink | None") -> None:
        self._options = options
        self._service = service
        self._cluster = cluster
        self._api = ClusterView(cluster)
        self._cgroups = require_cgroups()
        self._finder = options.finder(StateStore(service.state_dir, read_only=True).load())
        self._runtime: CriRuntime | None = None
        self._last_logged = ""
        self._has_run = False
        self._refusal: Condition | None = None
        self._settings = AgentSettings(options.config, service.state_dir, self._finder, self._api)
        self._kubelet = self._finder.find() if options.kubelet_config else None
        kubelet = self._kubelet or KubeletSettings(Settings())
        try:
            self._settings.load(kubelet)
        except WardenError:
            # At the first start, bad files are the operator's to see at once, even with no kubelet yet.
            if not self._api.wants_labels and self._settings.load_last(kubelet) is None:
                raise

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            if self._cluster:
                from cpuwarden.app.health import report_health

                self._tasks.create_task(self._cluster.run(self._pod_changed, self._labels_changed))
                places = self._options.host_root, self._options.kubelet_config
                self._tasks.create_task(report_health(self._cluster.publisher, self._service, *places))
            while True:
                await self._serve_kubelet()

    async def _serve_kubelet(self) -> None:
        """Until the kubelet's cgroups or sockets are other ones."""
        trouble = await self._look_for_kubelet()
        if self._kubelet is None:
            await self._wait(trouble or Condition(ConditionId.NO_KUBELET, NO_KUBELET))
            return
        if self._api.wants_labels and self._api.link:
            await self._api.link.wait_for_labels(_LABELS_DUE_S)
        with ExitStack() as stack:
            try:
                loop, runtime = self._make_loop(self._kubelet, stack)
            except WardenError as error:
                # Once it has run, an agent outlives its errors. So does one that a new label may put right.
                if not (self._has_run or self._api.wants_labels):
                    raise
                self._tell_of_refusal(cause := settings_condition(error))
                await self._wait(cause)
                return
            self._has_run, self._service.loop, self._runtime = True, loop, runtime
            try:
                async with asyncio.TaskGroup() as group:
                    serving = group.create_task(loop.run(lambda: runtime.run(loop.manager)))
                    await self._follow_settings(loop, self._kubelet)
                    serving.cancel()
            finally:
                self._service.loop = self._runtime = None

    async def _follow_settings(self, loop: Loop, kubelet: KubeletSettings) -> None:
        """A new policy changes the mode in place, so that the runtime is never without its plugin."""
        while True:
            await asyncio.sleep(_KUBELET_POLL_S)
            loop.others = list(filter(None, [await self._look_for_kubelet()]))
            found = self._kubelet or kubelet
            if found.settings == kubelet.settings and _places(found) == _places(kubelet):
                continue
            log.info("the kubelet's settings have changed")
            if _places(found) != _places(kubelet):
                return
            kubelet = found
            loop.reload_settings(kubelet.settings)

    async def _look_for_kubelet(self) -> Condition | None:
        """Keeps the last settings if the present ones cannot be read, and says why."""
        try:
            # With no kubelet running, this reads all of /proc.
            self._kubelet = kubelet = await asyncio.to_thread(self._finder.find) or self._kubelet
        except WardenError as error:
            return self._log_once(
                ConditionId.KUBELET_UNREADABLE, f"cannot read the kubelet's settings: {error}"
            )
        # Only a node that is managed needs more of a pod than its runtime tells.
        managed = self._service.loop is None or self._service.loop.manager.chooses_cpus
        if kubelet and (
            self._api.wants_labels or (managed and kubelet.settings.policy is not CpuPolicy.STATIC)
        ):
            try:
                if link := self._api.borrow_credentials(kubelet, self._options.host_root):
                    self._tasks.create_task(link.run(self._pod_changed, self._labels_changed))
            except WardenError as error:
                message = f"requests are estimated, since the kubelet's kubeconfig cannot be used: {error}"
                return self._log_once(ConditionId.PODS_NOT_LISTED, message)
        return None

    def _log_once(self, kind: ConditionId, message: str) -> Condition:
        if message != self._last_logged:
            log.warning("%s", message, extra=fields(condition=kind))
        self._last_logged = message
        return Condition(kind, message)

    async def _wait(self, cause: Condition) -> None:
        self._log_once(ConditionId(cause.id), cause.message)
        kind = f"cgroup-v{self._cgroups.version}"
        self._service.idle_status = Status(
            mode=Mode.OBSERVE, enforcement=kind, conditions=[cause], notes=[cause.message]
        )
        if self._cluster:
            self._cluster.publisher.withdraw()
        await asyncio.sleep(_KUBELET_POLL_S)

    def _settings_reloaded(self, watch: SettingsWatch) -> None:
        self._settings.remember(watch.loaded)
        self._tell_of_refusal(next(iter(watch.conditions), None))
        if self._cluster:
            self._cluster.publisher.name_group(watch.loaded.group or "")

    def _tell_of_refusal(self, cause: Condition | None) -> None:
        if self._cluster and cause and cause != self._refusal and cause.id == ConditionId.SETTINGS_INVALID:
            self._cluster.record(NodeNotice(NoticeKind.SETTINGS_REFUSED, cause.message))
        self._refusal = cause

    def _make_loop(self, kubelet: KubeletSettings, stack: ExitStack) -> tuple[Loop, CriRuntime]:
        options, service, cgroups = self._options, self._service, self._cgroups
        names, state_dir = kubelet_names(kubelet), service.state_dir
        stack.enter_context(lock_existing_root(cgroups, names.root))
        systemd = None
        if booted_with_systemd():
            systemd = stack.enter_context(
                closing(Systemd(timeout_s=_SYSTEMD_TIMEOUT_S, version=cgroups.version))
            )
        store = StateStore(state_dir)
        stack.callback(store.flush)
        saved = store.load()
        stack.callback(self._settings.flush)
        host = host_controllers(state_dir, cgroups, names, systemd, options.host_root)
        tree = saved.tree
        if store.lost and kubelet.settings.policy is not CpuPolicy.STATIC:
            # An observer saves nothing, so this node was managed, and its grants must not be abandoned.
            tree = SavedTree(names.root, names.driver, fenced=True)
        enforcer = CgroupEnforcer(state_dir, cgroups, names, systemd, tree, host, owner=False)

        def inputs_for(settings: Settings) -> Inputs:
            beside = Kubelet(kubelet.settings, checkpoint_file(kubelet, options.host_root))
            cpusets = enforcer.cpusets
            return Inputs(settings, service.topology, cpusets.root_cpus, beside, lambda: cpusets.fenced)

        watch = SettingsWatch(
            lambda: self._settings.load(self._kubelet or kubelet),
            options.config,
            lambda: self._settings.load_last(self._kubelet or kubelet),
            check=inputs_for,
        )
        watch.on_reload = lambda: self._settings_reloaded(watch)
        watch.on_reload()
        inputs = inputs_for(watch.loaded.settings)
        manager = NodeManager(
            inputs, enforcer, store, saved, Announcer(service.counters, self._cluster, saved)
        )
        runtime = options.runtime(kubelet, self._api, service.observe_reply)
        loop = Loop(
            manager, runtime, watch, service.counters, systemd=systemd, after_pass=runtime.follow_mode
        )
        runtime.on_error = loop.failed
        facts = fields(
            mode=inputs.mode, group=watch.loaded.group, cgroup=names.kubepods, usable=inputs.pools.usable
        )
        log.info("started", extra=facts)
        return loop, runtime

    def _labels_changed(self) -> None:
        if self._service.loop:
            self._service.loop.reload_settings()

    def _pod_changed(self, uid: str) -> None:
        if self._runtime:
            self._runtime.pod_changed(uid)


def _places(kubelet: KubeletSettings) -> tuple[object, ...]:
    return kubelet_names(kubelet), kubelet.root_dir, kubelet.settings.runtime_endpoint
