"""Keeps the store of pods true to the runtime, from NRI's synchronisations and from listings through CRI.

Without NRI, listing is the only source. With it, listing catches the events that a runtime never sends:
containerd 1.7 skips those during a plugin's synchronisation, and the end of each pod that is older than its
own last start.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from cpuwarden.runtimes.contract import Phase
from cpuwarden.runtimes.cri.client import CriClient, ListedContainer, Listing, UnreachableError
from cpuwarden.runtimes.cri.pod_resources import DeviceLocator
from cpuwarden.runtimes.cri.pods import ContainerRecord, SandboxRecord, awaits_resize
from cpuwarden.runtimes.cri.store import PodStore, RuntimeState
from cpuwarden.runtimes.deadline import Deadline, wait_at_most

log = logging.getLogger(__name__)

CRI_PERIOD_S = 1.0
"""Without NRI this is how long a container can run unpinned. The kubelet lists as often."""

SETTLE_S = 2.0
"""NRI tells of a change before the runtime has stored it, so a listing can lag an event by this much."""

# A runtime waits 5 s for a plugin that has connected to register.
_BEFORE_NRI_TIMEOUT_S = 2.0


class Relister:
    def __init__(
        self,
        store: PodStore,
        devices: DeviceLocator,
        cri: CriClient,
        period_s: float,
        on_error: Callable[[str, Exception], None],
    ) -> None:
        self.store = store
        self.devices = devices
        self.cri_trouble = ""
        self.in_step = False
        """Whether the manager has been told all that the store holds."""
        self.nri_attached = False
        self.foreign: set[str] = set()
        """Sandboxes that are not in one of the kubelet's pod cgroups."""
        self._cri = cri
        self._period_s = period_s
        self._on_error = on_error
        self._nri_joining = True
        """While NRI may be about to list everything, CRI is not asked."""
        self._before_nri: tuple[Listing, list[ContainerRecord]] = Listing({}, []), []
        self._heard_at: dict[str, float] = {}
        self._adoptions = 0
        self._wake = asyncio.Event()

    @property
    def outage(self) -> str:
        """Empty while either protocol answers."""
        if self.nri_attached or not self.cri_trouble:
            return ""
        lost = "pinned" if self.store.manager.chooses_cpus else "seen"
        return (
            f"cannot reach the container runtime ({self.cri_trouble}), so new containers are not {lost}; "
            "start it, or give its socket with --cri-socket"
        )

    async def expect_nri(self) -> None:
        """NRI lists finished pods like live ones, in no order, and without their exited containers."""
        self._nri_joining = True
        listing, exited = Listing({}, []), []
        with suppress(UnreachableError, TimeoutError):
            async with asyncio.timeout(_BEFORE_NRI_TIMEOUT_S):
                listing = await self._cri.list()
                for listed in listing.containers:
                    wanted = listed.phase is Phase.EXITED and listing.sandboxes.get(listed.sandbox_id)
                    if wanted and (record := await self._container(listed)):
                        exited.append(record)
        self._before_nri = listing, exited

    async def adopt(self, state: RuntimeState, deadline: Deadline) -> None:
        """NRI has listed everything. `state.ready` is a guess, which the listing before it overrules."""
        self._adoptions += 1
        (listing, exited), self._before_nri = self._before_nri, (Listing({}, []), [])
        guessed = state.ready.union(*(pod.ready_sandboxes for pod in self.store))
        ids = [*listing.sandboxes, *(container.id for container in listing.containers)]
        age = {item_id: position for position, item_id in enumerate(ids)}
        sandboxes = sorted(state.sandboxes, key=lambda record: age.get(record.id, len(age)))
        containers = sorted(exited + state.containers, key=lambda record: age.get(record.id, len(age)))
        ready = {it.id for it in sandboxes if listing.sandboxes.get(it.id, it.id in guessed)}
        try:
            await self._synchronize(RuntimeState(sandboxes, ready, containers), deadline)
        except Exception as error:
            self.failed("Synchronize", error)
        self.nri_attached, self._nri_joining = True, False
        self.relist_soon()

    def nri_lost(self) -> None:
        if self.nri_attached:
            self._disconnect()
            self.relist_soon()
        self.nri_attached = self._nri_joining = False

    def heard_of(self, uid: str) -> None:
        """An NRI event about this pod is newer than any listing taken around now."""
        self._heard_at[uid] = time.monotonic()

    def relist_soon(self) -> None:
        self._wake.set()

    def pod_changed(self, uid: str) -> None:
        pod = self.store.pod(uid)
        if pod is None or pod.reported is None:
            return
        try:
            self.store.report(pod)
        except Exception as error:
            self.failed("a pod's change", error)

    def failed(self, during: str, error: Exception) -> None:
        """A fault of ours. The runtime carries on, and the next listing tells the manager all again."""
        self._on_error(during, error)
        self.in_step = False
        self.relist_soon()

    async def keep_relisting(self) -> NoReturn:
        while True:
            self._wake.clear()
            if not self._nri_joining:
                try:
                    await self._relist()
                except Exception as error:
                    self.failed("a listing", error)
            await asyncio.sleep(min(CRI_PERIOD_S, self._period_s))
            if self.nri_attached:
                await wait_at_most(self._period_s - CRI_PERIOD_S, self._wake.wait())

    async def _relist(self) -> None:
        horizon, adoptions = time.monotonic() - SETTLE_S, self._adoptions
        self._heard_at = {uid: at for uid, at in self._heard_at.items() if at > horizon}
        try:
            state = await self._list_changes()
        except UnreachableError as error:
            first_time, self.cri_trouble, state = not self.cri_trouble, str(error), None
            if not self.nri_attached:
                self._disconnect()
                if first_time:
                    log.error("%s", self.outage)
                return
        else:
            if self.cri_trouble:
                log.info("the container runtime answers over CRI again")
            self.cri_trouble = ""
        if self._nri_joining or adoptions != self._adoptions:
            return
        if state or not self.in_step:
            await self._synchronize(state)
            return
        located = {pod.sandbox.uid for pod in await self.devices.locate(self.store)}
        for pod in list(self.store):
            if pod.sandbox.uid in located or (pod.reported and pod.reported.guessed):
                self.store.report(pod)

    async def _synchronize(self, state: RuntimeState | None, deadline: Deadline | None = None) -> None:
        if state:
            self.store.replace_all(state)
        await self.devices.locate(self.store, deadline)
        self.store.synchronize(deadline)
        self.in_step = True

    def _disconnect(self) -> None:
        self.in_step = False
        self.store.manager.disconnected()

    async def _list_changes(self) -> RuntimeState | None:
        """What the runtime has, or None if the store says the same. Only what is new is inspected."""
        listing = await self._cri.list()
        sandboxes = await self._sandboxes(listing)
        ready = {sandbox_id for sandbox_id in sandboxes if listing.sandboxes[sandbox_id]}
        containers = {}
        for listed in listing.containers:
            if listed.sandbox_id in sandboxes and (record := await self._container(listed)):
                containers[record.sandbox_id, record.name] = record
        for record in (record for pod in self.store for record in pod.present):
            # A runtime lists a container only once it is whole, which can take minutes on a busy node.
            if record.phase is Phase.CREATED and record.sandbox_id in ready:
                other = containers.get((record.sandbox_id, record.name))
                if other is None or (other.id != record.id and other.phase is Phase.EXITED):
                    containers[record.sandbox_id, record.name] = record

        # Of a pod that NRI has just told of, the store knows better than the listing.
        left_alone = frozenset(self._heard_at)
        settled = {it.id: it for it in sandboxes.values() if it.uid not in left_alone}
        records = {it.id: it for it in containers.values() if it.sandbox_id in settled}
        pods = [pod for pod in self.store if pod.sandbox.uid not in left_alone]
        ready.intersection_update(settled)
        same_pods = ready == {sandbox_id for pod in pods for sandbox_id in pod.ready_sandboxes}
        if same_pods and records == {record.id: record for pod in pods for record in pod.present}:
            return None
        return RuntimeState(list(settled.values()), ready, list(records.values()), left_alone)

    async def _sandboxes(self, listing: Listing) -> dict[str, SandboxRecord]:
        """The kubelet's sandboxes that are ready, or in which something still runs."""
        known = {pod.sandbox.id: pod.sandbox for pod in self.store}
        busy = {listed.sandbox_id for listed in listing.containers if listed.phase is Phase.RUNNING}
        self.foreign &= listing.sandboxes.keys()
        found = {}
        for sandbox_id, ready in listing.sandboxes.items():
            if sandbox_id in self.foreign or not (ready or sandbox_id in busy):
                continue
            record = known.get(sandbox_id) or await self._cri.sandbox(sandbox_id)
            if record and record.qos:
                found[sandbox_id] = record
            elif record:
                self.foreign.add(sandbox_id)
        return found

    async def _container(self, listed: ListedContainer) -> ContainerRecord | None:
        if (found := self.store.find(listed.id)) is None:
            return await self._cri.container(listed)
        pod, known = found
        if known.phase is Phase.EXITED or (known.phase is listed.phase and not awaits_resize(pod, known)):
            return known
        return await self._cri.container(listed) or known
