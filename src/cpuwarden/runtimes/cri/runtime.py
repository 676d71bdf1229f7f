"""Reports a kubelet's containers to the manager: over NRI while that answers, and else through CRI."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from cpuwarden.config import KubeletSettings
from cpuwarden.core.notices import Condition, ConditionId
from cpuwarden.kubelet.sockets import find_cri_socket, find_nri_socket, find_pod_resources_socket
from cpuwarden.runtimes.contract import Manager
from cpuwarden.runtimes.cri.client import CriClient
from cpuwarden.runtimes.cri.nri.connection import serve
from cpuwarden.runtimes.cri.nri.framing import ProtocolError
from cpuwarden.runtimes.cri.nri.messages import MountCheck
from cpuwarden.runtimes.cri.nri.plugin import Plugin
from cpuwarden.runtimes.cri.pod_resources import DeviceLocator
from cpuwarden.runtimes.cri.relist import Relister
from cpuwarden.runtimes.cri.store import ApiPods, PodStore
from cpuwarden.runtimes.deadline import CLOCK, Clock

log = logging.getLogger(__name__)

PLUGIN_NAME = "cpuwarden"
# An observer must not pass for the plugin that `required_plugins` waits for.
OBSERVER_NAME = "cpuwarden-observer"

RECONNECT_S = 0.5
JOIN_TIMEOUT_S = 15.0
_NRI_OFF_RECONNECT_S = 4.0
_MAX_RECONNECT_S = 30.0


class CriRuntime:
    """Sockets that are given are used as they are; the others are looked for under `root`."""

    notes = ()

    def __init__(
        self,
        kubelet: KubeletSettings,
        *,
        api: ApiPods,
        on_reply: Callable[[str, float], None],
        nri_socket: Path | None = None,
        cri_socket: Path | None = None,
        root: Path = Path("/"),
        observe_only: bool = False,
        clock: Clock = CLOCK,
    ) -> None:
        self._kubelet = kubelet
        self._api = api
        self._clock = clock
        self.on_error: Callable[[str, Exception], None] = _log_error
        self._on_reply = on_reply
        self._nri_socket = nri_socket or find_nri_socket(root)
        self._cri_socket = cri_socket
        self._root = root
        self._mounts = MountCheck(root)
        self._observe_only = observe_only
        self._nri_trouble = ""
        self._attached_as: tuple[str, asyncio.StreamWriter] | None = None
        self._relister: Relister | None = None

    @property
    def name(self) -> str:
        relister = self._relister
        return "nri" if relister is None or relister.nri_attached or not self._nri_trouble else "cri"

    @property
    def conditions(self) -> Sequence[Condition]:
        return list(self._conditions(self._relister)) if self._relister else []

    def _conditions(self, relister: Relister) -> Iterator[Condition]:
        chooses_cpus = relister.store.manager.chooses_cpus
        if relister.outage:
            yield Condition(ConditionId.RUNTIME_UNREACHABLE, relister.outage)
        elif self.name == "cri":
            late = "is pinned" if chooses_cpus else "gets its CPUs to itself, or corrected,"
            yield Condition(
                ConditionId.NRI_OFF,
                f"NRI is off ({self._nri_trouble}), so a container {late} just after it starts, "
                "cannot be refused, and gets no CPUWARDEN_CPUS; enable NRI in the container runtime",
            )
        elif relister.cri_trouble:
            yield Condition(
                ConditionId.CRI_UNREACHABLE,
                f"CRI does not answer ({relister.cri_trouble}), so an event that NRI loses is not "
                "made up for; give the runtime's socket with --cri-socket",
            )
        if relister.devices.trouble:
            yield Condition(
                ConditionId.POD_RESOURCES_UNREACHABLE,
                f"the kubelet's pod resources API does not answer ({relister.devices.trouble}), so CPUs "
                "are chosen without regard to devices and pinned memory",
            )
        if self._api.due and chooses_cpus:
            message = "new grants wait for the API server to list this node's pods"
            yield Condition(ConditionId.PODS_NOT_LISTED, message)
        if relister.foreign:
            message = "some sandboxes are not in a pod cgroup of the kubelet's, and are left alone"
            yield Condition(ConditionId.POD_PROBLEM, message)
        if self._mounts.missing:
            yield Condition(
                ConditionId.CPUS_FILE_MISSING,
                f"the host has no {self._mounts.missing}, so containers get no CPUWARDEN_CPUS_FILE; "
                "mount the state directory at the same path as on the host",
            )

    def pod_changed(self, uid: str) -> None:
        """The API's description of a pod has changed, or has just become known."""
        if self._relister:
            self._relister.pod_changed(uid)

    def follow_mode(self) -> None:
        """A plugin's name lasts as long as its connection."""
        if self._attached_as and self._relister and self._attached_as[0] != self._plugin_name(self._relister):
            self._attached_as[1].close()

    def _plugin_name(self, relister: Relister) -> str:
        return OBSERVER_NAME if self._observe_only or relister.store.manager.observes else PLUGIN_NAME

    async def run(self, manager: Manager) -> None:
        settings = self._kubelet.settings
        cri = CriClient(lambda: self._cri_socket or find_cri_socket(settings.runtime_endpoint, self._root))
        socket = find_pod_resources_socket(self._kubelet.root_dir, self._root)
        devices = DeviceLocator(socket, is_needed=lambda: manager.chooses_cpus)
        store = PodStore(manager, self._api)
        self._relister = relister = Relister(store, devices, cri, settings.reconcile_period_s, self.on_error)
        with closing(cri.grpc), closing(devices.grpc):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._stay_attached(relister))
                tasks.create_task(relister.keep_relisting())

    async def _stay_attached(self, relister: Relister) -> NoReturn:
        delay_s = RECONNECT_S
        while True:
            turned_away = False
            try:
                reader, writer = await asyncio.open_unix_connection(self._nri_socket)
            except OSError as error:
                cause = error.strerror or str(error)
            else:
                with closing(writer):
                    cause = await self._serve_nri(relister, reader, writer)
                turned_away = not relister.nri_attached
            if relister.nri_attached or not self._nri_trouble:
                log.warning("no NRI at %s: %s; using CRI until it answers", self._nri_socket, cause)
            self._nri_trouble = f"{self._nri_socket}: {cause}"
            relister.nri_lost()
            if turned_away:
                # A runtime holds up every container while it lists them all for a plugin.
                delay_s = min(2 * delay_s, _MAX_RECONNECT_S)
            elif relister.in_step:
                # CRI answers, so the runtime is up with NRI off, which only a new configuration changes.
                delay_s = min(2 * delay_s, _NRI_OFF_RECONNECT_S)
            else:
                delay_s = RECONNECT_S
            await asyncio.sleep(delay_s)

    async def _serve_nri(
        self, relister: Relister, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> str:
        """Serve one connection, and say why it ended."""
        plugin = Plugin(relister, self._mounts, observe_only=self._observe_only)
        name = self._plugin_name(relister)
        self._attached_as = name, writer
        try:
            async with asyncio.timeout(JOIN_TIMEOUT_S) as deadline:

                def on_reply(method: str, seconds: float) -> None:
                    if relister.nri_attached:
                        deadline.reschedule(None)
                    self._on_reply(method, seconds)

                await relister.expect_nri()
                await serve(reader, writer, name, plugin.answer, on_reply, self._clock)
        except TimeoutError:
            return "the runtime did not synchronise"
        except (OSError, ProtocolError) as error:
            return str(error)
        except Exception as error:
            relister.failed("an NRI connection", error)
            return "internal error"


def _log_error(during: str, error: Exception) -> None:
    log.error("internal error in %s", during, exc_info=error)
