"""`agent --dry-run`: the agent's own manager takes one look at the node, and writes nothing.

Beside a static kubelet under `mode: auto` it is the check before a migration to the policy none.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cpuwarden.app.agent import NO_KUBELET, AgentOptions, require_cgroups
from cpuwarden.app.agent_settings import AgentSettings
from cpuwarden.app.cluster_view import ClusterView
from cpuwarden.config import KubeletSettings, LabelsUnknownError, LoadedSettings
from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import WardenError
from cpuwarden.core.notices import Mode
from cpuwarden.core.settings import CpuPolicy, ModeSetting, NumaPolicy
from cpuwarden.kubelet.discovery import checkpoint_file, kubelet_names
from cpuwarden.linux.cgroups.cpuset import read_cgroup
from cpuwarden.linux.cgroups.fs import Cgroups
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.node.enforce.controller import Pass
from cpuwarden.node.enforce.enforcer import CgroupEnforcer, host_controllers
from cpuwarden.node.events import Announcer, Counters
from cpuwarden.node.inputs import Grants, Inputs, Kubelet, LiveTopology
from cpuwarden.node.manager import NodeManager
from cpuwarden.node.store import StateStore
from cpuwarden.runtimes.contract import Instance, Phase
from cpuwarden.runtimes.cri.runtime import CriRuntime

if TYPE_CHECKING:
    from cpuwarden.cluster.link import ClusterLink

_RUNTIME_TIMEOUT_S = 30.0
_API_TIMEOUT_S = 10.0
_POLL_S = 0.02
_STAY = "keep the static policy, and let the agent guard it"


@dataclass
class Preview:
    lines: list[str] = field(default_factory=list)
    harms: list[str] = field(default_factory=list)
    """What would move, degrade or be lost."""
    notes: list[str] = field(default_factory=list)


async def preview(options: AgentOptions, state_dir: Path, cluster: "ClusterLink | None") -> Preview:
    store, api = StateStore(state_dir, read_only=True), ClusterView(cluster)
    finder = options.finder(saved := store.load())
    found = finder.find()
    if found is None:
        raise WardenError(NO_KUBELET)
    cgroups, names = require_cgroups(), kubelet_names(found)
    with suppress(WardenError):
        api.borrow_credentials(found, options.host_root)
    loaded = await _load_settings(AgentSettings(options.config, state_dir, finder, api), found, api)
    kubelet = Kubelet(found.settings, checkpoint_file(found, options.host_root))
    kubelet.read()
    if kubelet.is_static and kubelet.trouble:
        raise WardenError(
            f"the kubelet's grants cannot be known: {kubelet.trouble}",
            remedy="try again as root, while the kubelet runs",
        )
    granted = kubelet.grants if kubelet.is_static else {}
    migrating = kubelet.is_static and loaded.settings.mode is ModeSetting.AUTO
    if migrating:
        kubelet = Kubelet(replace(found.settings, policy=CpuPolicy.NONE), Path(os.devnull))

    host = host_controllers(state_dir, cgroups, names, None, options.host_root)
    enforcer = CgroupEnforcer(state_dir, cgroups, names, None, saved.tree, host, owner=False)
    topology, cpusets = LiveTopology(FolderTree()), enforcer.cpusets
    inputs = Inputs(loaded.settings, topology, cpusets.root_cpus, kubelet, lambda: cpusets.fenced)
    manager = NodeManager(inputs, enforcer, store, saved, Announcer(Counters(), None, saved), dry_run=True)
    runtime = options.runtime(found, api, observe_only=True)
    await _take_one_look(manager, runtime, api)

    conditions = [*inputs.conditions, *runtime.conditions]
    result = Preview(notes=[*loaded.warnings, *inputs.pools.warnings, *(it.message for it in conditions)])
    if api.wants_labels:
        result.lines.append(f"this node is in {f'the group {loaded.group}' if loaded.group else 'no group'}")
    if migrating:
        result.lines.append(
            "the agent would guard this node; once its kubelet's policy is none, it would manage it:"
        )
        result.harms += _losses(manager, found, cgroups, names)
    else:
        result.lines.append(f"the agent would {inputs.mode} this node")
    if inputs.mode is not Mode.OBSERVE:
        _describe(manager, manager.preview(), granted, result)
    return result


async def _load_settings(
    settings: AgentSettings, kubelet: KubeletSettings, api: ClusterView
) -> LoadedSettings:
    """Never the saved ones, since the question is what these files would do."""
    try:
        return settings.load(kubelet)
    except LabelsUnknownError:
        if api.link is None:
            raise
    async with asyncio.TaskGroup() as group:
        watching = group.create_task(api.link.run(lambda uid: None))
        await api.link.wait_for_labels(_API_TIMEOUT_S)
        watching.cancel()
    return settings.load(kubelet)


async def _take_one_look(manager: NodeManager, runtime: CriRuntime, api: ClusterView) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = []
        if api.link:
            tasks.append(group.create_task(api.link.run(lambda uid: None)))
            await api.link.wait_for_pods(_API_TIMEOUT_S)
            api.link = api.link if api.link.listed.is_set() else None
        tasks.append(group.create_task(runtime.run(manager)))
        with suppress(TimeoutError):
            async with asyncio.timeout(_RUNTIME_TIMEOUT_S):
                while not manager.snapshot.connected:
                    await asyncio.sleep(_POLL_S)
        for task in tasks:
            task.cancel()
    if not manager.snapshot.connected:
        cause = next((it.message for it in runtime.conditions), "it sent no list of containers")
        raise WardenError(
            f"the container runtime does not answer: {cause}",
            remedy="run as root, and name its sockets with --nri-socket or --cri-socket",
        )


def _describe(manager: NodeManager, run: Pass, granted: Grants, result: Preview) -> None:
    snapshot, assignments = manager.snapshot, manager.snapshot.assignments
    for live in snapshot.desired.pods.values():
        for instance in (it for it in live.instances if it.phase is not Phase.EXITED):
            had = granted.get(instance.pod_uid, {}).get(instance.name, NO_CPUS)
            line, harms = _fate(manager, instance, had)
            (result.harms if harms else result.lines).extend(filter(None, [line]))
    result.lines.append(f"the shared pool would be {assignments.shared}")
    owners = ((change, snapshot.owner_of(change.subject)) for change in run.changes)
    leaving = {owner for change, owner in owners if owner and change.intruding & assignments.exclusive}
    leaving -= {snapshot.label(key) for key in snapshot.pinned}
    result.lines += [f"{owner} would leave the exclusive CPUs" for owner in sorted(leaving)]
    result.lines += [f"{it.subject} would be {it.description}" for it in run.changes if it.subject[0] != "/"]
    if not run.changes:
        result.lines.append("no cgroup would be written")


def _fate(manager: NodeManager, instance: Instance, had: CpuSet) -> tuple[str, bool]:
    """What would become of a container, and whether that harms it. `had` is the kubelet's grant."""
    snapshot, key = manager.snapshot, (instance.pod_uid, instance.name)
    label, record = snapshot.label(key), snapshot.assignments.record(*key)
    now = manager.enforcer.cpus.effective(instance)
    if record and record.shortfall:
        return f"{label} would be degraded: {record.shortfall.message}", True
    if record is None or not record.cpus:
        return (f"{label} would lose its CPUs {had} and run in the shared pool", True) if had else ("", False)
    allowed = snapshot.assignments.allowed(*key)
    if now and now != allowed:
        return f"{label} would move from CPUs {now} to {allowed}", True
    return f"{label} would keep CPUs {record.cpus}", False


def _losses(
    manager: NodeManager, kubelet: KubeletSettings, cgroups: Cgroups, names: CgroupNames
) -> Iterator[str]:
    """What only the static policy gives, and this node makes use of."""
    pods = [live.pod for live in manager.snapshot.desired.pods.values()]
    numa_nodes = sum(1 for cpus in manager.inputs.pools.topology.numa.values() if cpus)
    with_devices = [pod.full_name for pod in pods if any(it.device_nodes for it in pod.containers)]
    if kubelet.settings.numa_policy is not NumaPolicy.NONE and numa_nodes > 1:
        static_memory = kubelet.memory_policy.lower() == "static"
        if static_memory or with_devices:
            what = "memory" if static_memory else f"devices, such as those of {with_devices[0]},"
            yield (
                f"the kubelet would choose {what} without regard to free CPUs, so pods would be refused "
                f"or run remotely once one NUMA node is full; {_STAY}"
            )
    for pod in pods:
        if pod.name.startswith(("virt-handler-", "virt-launcher-")):
            yield f"KubeVirt ({pod.full_name}) would stop scheduling VMs with dedicated CPUs here; {_STAY}"
            break
    online = manager.inputs.pools.topology.online
    for name in kubelet.reserved_cgroups:
        path = CgroupNames.for_setting(names.driver, name).root
        cgroup = read_cgroup(cgroups, path)
        if cgroup and cgroup.configured and not online <= cgroup.configured:
            yield f"the kubelet would widen the cpuset {cgroup.configured} of {path} to all CPUs; {_STAY}"
