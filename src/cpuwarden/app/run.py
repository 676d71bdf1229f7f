"""`run`: the loop with the built-in runtime."""

import asyncio
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cpuwarden.app.service import Service
from cpuwarden.config import load_settings
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import Settings
from cpuwarden.formats.address import Address
from cpuwarden.formats.state import SavedState
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.systemd import Systemd, booted_with_systemd
from cpuwarden.logs import fields
from cpuwarden.machine.load import Machine
from cpuwarden.node.enforce import affinity
from cpuwarden.node.enforce.controller import Release
from cpuwarden.node.enforce.cpus_files import CpusFiles
from cpuwarden.node.enforce.enforcer import CgroupEnforcer, Enforcer, host_controllers
from cpuwarden.node.enforce.system_cgroup import SystemSweep
from cpuwarden.node.events import Announcer
from cpuwarden.node.inputs import Inputs, SettingsWatch
from cpuwarden.node.loop import Loop
from cpuwarden.node.queue import QueueingManager
from cpuwarden.node.store import StateStore, lock_state_dir
from cpuwarden.runtimes.process.cgroups.root import CgroupRoot, claim_cgroup_root
from cpuwarden.runtimes.process.runtime import ProcessRuntime

log = logging.getLogger(__name__)


def run_pods(
    directory: Path | None,
    config: Sequence[Path],
    state_dir: Path,
    listen: Address | None,
    *,
    exit_when_done: bool,
) -> Sequence[str]:
    """Returns what went wrong with pods, if it ended because all had finished."""
    watch = SettingsWatch(lambda: load_settings(config), config)
    settings = watch.loaded.settings
    directory = _pod_folder(directory, settings)
    with lock_state_dir(state_dir):
        store = StateStore(state_dir)
        saved = store.load()
        if store.newer:
            raise store.newer
        with claim_cgroup_root(settings, state_dir) as root:
            service = Service(state_dir, listen)
            return _Standalone(directory, root, watch, service, store, saved, exit_when_done).run()


def _pod_folder(given: Path | None, settings: Settings) -> Path:
    if given is None and not settings.static_pod_path:
        raise InputError("there is no directory of pods", remedy="name one, or set staticPodPath in --config")
    return given or Path(settings.static_pod_path or "")


class _Standalone:
    def __init__(
        self,
        directory: Path,
        root: CgroupRoot,
        watch: SettingsWatch,
        service: Service,
        store: StateStore,
        saved: SavedState,
        exit_when_done: bool,
    ) -> None:
        self._service, self._store = service, store
        self._settings = settings = watch.loaded.settings
        state_dir = service.state_dir
        # Under the cgroupfs driver the pods have no units, but the host's services still do.
        host_units = root.systemd or (Systemd() if booted_with_systemd() else None)
        host = [SystemSweep(), *host_controllers(state_dir, root.cgroups, root.names, host_units)]
        self._enforcer: Enforcer
        if root.cgroups and root.names:
            self._enforcer = cgroups = CgroupEnforcer(
                state_dir, root.cgroups, root.names, root.systemd, saved.tree, host, owner=True
            )
            self._inputs = Inputs(settings, service.topology, cgroups.cpusets.root_cpus)
        else:
            root = replace(root, notes=(*root.notes, affinity.NOTE))
            self._enforcer = Enforcer(affinity.Affinities(), CpusFiles(state_dir), host)
            self._inputs = Inputs(settings, service.topology, self._cpus_without_cgroups)
        self._allocatable = self._inputs.pools.allocatable
        self._runtime = ProcessRuntime(
            directory, root, settings, self._allocatable, state_dir, exit_when_done
        )
        announcer = Announcer(service.counters, None, saved)
        self._manager = QueueingManager(self._inputs, self._enforcer, store, saved, announcer, self._runtime)
        service.loop = self._loop = Loop(
            self._manager,
            self._runtime,
            watch,
            service.counters,
            systemd=root.systemd,
            apply_settings=self._apply,
            after_pass=self._follow_allocatable,
        )

    def run(self) -> Sequence[str]:
        pools, kind = self._inputs.pools, self._enforcer.cpus.kind
        log.info("started", extra=fields(enforcement=kind, usable=pools.usable, reserved=pools.reserved))
        asyncio.run(self._service.serve(lambda: self._loop.run(lambda: self._runtime.run(self._manager))))

        # Only a clean stop gets here. After a failure the pods live on, and so must what protects them.
        release = Release()
        self._enforcer.release_partitions(release)
        for controller in self._enforcer.worker.controllers:
            controller.release(release)
        for note in (*release.lines, *release.failures):
            log.warning("%s", note)
        self._enforcer.files.remove_all()
        self._store.save(SavedState())
        self._store.flush()
        return self._runtime.failures

    def _cpus_without_cgroups(self, follows_kubelet: bool) -> CpuSet | None:
        """A root cgroup that cannot be written still says which CPUs are meant for pods."""
        own = affinity.affinity(os.getpid())
        root = Machine(self._service.topology(), FolderTree()).root_cpus(self._settings)
        return own & root if own and root else own

    def _apply(self, settings: Settings) -> None:
        old = self._settings
        if (settings.cgroup_root, settings.cgroup_driver) != (old.cgroup_root, old.cgroup_driver):
            problem = "cgroupRoot and cgroupDriver cannot change beneath running pods"
            raise InputError(problem, remedy="put them back, or restart cpuwarden")
        self._inputs.reconfigure(settings)
        self._settings, self._allocatable = settings, self._inputs.pools.allocatable
        self._runtime.reconfigure(settings, self._allocatable)

    def _follow_allocatable(self) -> None:
        if (allocatable := self._inputs.pools.allocatable) != self._allocatable:
            self._allocatable = allocatable
            self._runtime.reconfigure(self._settings, allocatable)
