"""`agent --prepare`: puts right, before the kubelet starts, what would make it exit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from cpuwarden.config import KubeletSettings
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import CpuPolicy
from cpuwarden.core.topology import Topology
from cpuwarden.kubelet.checkpoint import (
    FILE_NAME,
    POD_POOL,
    Checkpoint,
    Entries,
    UnknownFormatError,
    objection,
    parse_checkpoint,
    render_checkpoint,
)
from cpuwarden.kubelet.discovery import checkpoint_file, kubelet_names, kubelet_runs
from cpuwarden.kubelet.entries import Claim, Fitted, fit_entries
from cpuwarden.kubelet.kubepods import prepare_kubepods
from cpuwarden.kubelet.running import RunningContainer, running_containers
from cpuwarden.linux.cgroups.fs import Cgroups
from cpuwarden.linux.cgroups.partition import cpus_with_partitions
from cpuwarden.linux.files import write_atomically
from cpuwarden.linux.filetree import FolderTree, under_root


def prepare(kubelet: KubeletSettings, topology: Topology, cgroups: Cgroups, *, root: Path = Path("/")) -> str:
    """Returns a line for each thing that was done. Safe to repeat."""
    # Discovery reports the policy of the state file, and what counts here is the one to come.
    policy = CpuPolicy.STATIC if kubelet.fields.get("cpuManagerPolicy") == "static" else CpuPolicy.NONE
    kubelet = replace(kubelet, settings=replace(kubelet.settings, policy=policy))
    done = prepare_kubepods(kubelet, topology, cgroups)
    path = checkpoint_file(kubelet, root)
    try:
        done += _repair_checkpoint(path, kubelet, topology, cgroups, root)
    except OSError as error:
        raise WardenError(
            f"cannot repair {path}: {error}", remedy="check the disk's space and mount"
        ) from error
    return "\n".join(done) or "nothing to prepare: the kubelet can start as things are"


def _repair_checkpoint(
    path: Path, kubelet: KubeletSettings, topology: Topology, cgroups: Cgroups, root: Path
) -> list[str]:
    if not path.exists():
        return []
    settings, original = kubelet.settings, path.read_bytes()
    try:
        reserved = derive_pools(topology, settings, like_kubelet=True).reserved
    except InputError as error:
        raise WardenError(f"{path} is left as it is, since {error}") from error
    try:
        state = parse_checkpoint(original.decode(errors="replace"), str(path))
        cause = objection(state, settings, topology.online, reserved)
    except UnknownFormatError:
        raise
    except InputError:
        state, cause = None, "it is damaged"
    if cause is None:
        return []
    if kubelet_runs(kubelet.root_dir, root):
        return [f"{path} is left as it is while the kubelet runs; at its next start, {cause}"]
    if kubelet.missing or not kubelet.fields:
        # With its real settings the kubelet may accept this file, and refuse the one made for a guess.
        problem = f"{path} is left as it is, since the kubelet's settings were not found"
        raise WardenError(problem, remedy="name them with --kubelet-config")

    text, notes = render_checkpoint(CpuPolicy.NONE, NO_CPUS, {}), list[str]()
    if settings.policy is CpuPolicy.STATIC:
        text, notes = _static_checkpoint(state, kubelet, topology, reserved, cgroups, root)
    copy = path.with_name(f"{FILE_NAME}.refused")
    write_atomically(copy, original)
    write_atomically(path, text.encode())
    return [f"repaired {path}, which the kubelet would refuse: {cause}; the original is {copy}", *notes]


def _static_checkpoint(
    state: Checkpoint | None,
    kubelet: KubeletSettings,
    topology: Topology,
    reserved: CpuSet,
    cgroups: Cgroups,
    root: Path,
) -> tuple[str, list[str]]:
    running = running_containers(kubelet, cgroups, root)
    saved = dict(state.grants) if state and not state.by_container_id else {}
    for uid in state.pod_entries if state else ():
        saved[uid] = {POD_POOL: NO_CPUS, **saved.get(uid, {})}
    if kubelet.settings.feature_gates.get("PodLevelResourceManagers") is False:
        saved = {uid: held for uid, held in saved.items() if POD_POOL not in held}
    trusted = bool(
        state and state.checksum_ok and state.policy == CpuPolicy.STATIC and not state.by_container_id
    )
    if not trusted:
        saved = _recovered(saved, running)
    # Running pods come first, since the others may be gone for good.
    claims = {
        uid: _claims(saved[uid], running.get(uid, {}), topology.online - reserved, trusted=trusted)
        for uid in sorted(saved, key=lambda uid: uid not in running)
    }
    kubepods = kubelet_names(kubelet).kubepods
    usable = cpus_with_partitions(cgroups, kubepods, kubepods) or topology.online
    fitted = fit_entries(topology, kubelet.settings, reserved, claims, usable)
    notes = []
    if not trusted:
        pods = FolderTree(under_root(root, f"{kubelet.root_dir}/pods"))
        for uid in _without_room_for_inits(fitted, running, pods, len(fitted.shared - reserved)):
            del claims[uid]
            notes.append(f"pod {uid} is left to the kubelet: no CPUs may be free for its init containers")
        fitted = fit_entries(topology, kubelet.settings, reserved, claims, usable)
    for uid, held in fitted.grants.items():
        for claim in claims[uid]:
            before, after = saved[uid][claim.name], held[claim.name]
            if before != after:
                short = f", {len(after)} of its {claim.size}" if len(after) < claim.size else ""
                notes.append(f"pod {uid}: {claim.name} moves from CPUs {before} to {after or 'none'}{short}")
    notes += [f"pod {uid} may be ended by the kubelet: {why}" for uid, why in fitted.refused.items()]
    return render_checkpoint(CpuPolicy.STATIC, fitted.shared, fitted.grants), notes


def _without_room_for_inits(
    fitted: Fitted, running: Mapping[str, Mapping[str, RunningContainer]], pods: FolderTree, room: int
) -> Iterator[str]:
    """The UIDs of the pods that are better off with no entries, since those are placed afresh.

    The kubelet finds new CPUs for a finished init container that has no entry, and ends the pod if there are
    none. Placed afresh, a pod reuses its own.
    """
    for uid, held in fitted.grants.items():
        if set(pods.names(f"/{uid}/containers")) - {*held, *running[uid]}:
            need = max(len(CpuSet.union(held.values())), *(it.pod_request for it in running[uid].values()))
            if need > room:
                yield uid
            else:
                room -= need


def _recovered(
    doubtful: Entries, running: Mapping[str, Mapping[str, RunningContainer]]
) -> dict[str, Mapping[str, CpuSet]]:
    """What the kernel shows, and for a running pod's other containers what can be read of the file."""
    pods: dict[str, Mapping[str, CpuSet]] = {}
    for uid, containers in running.items():
        held = {name: cpus for name, cpus in doubtful.get(uid, {}).items() if name not in containers}
        if pinned := {name: each.cpus for name, each in containers.items() if each.cpus}:
            pods[uid] = held | pinned
    return pods


def _claims(
    held: Mapping[str, CpuSet], running: Mapping[str, RunningContainer], valid: CpuSet, *, trusted: bool
) -> list[Claim]:
    claims = []
    for name, cpus in held.items():
        # Entries overlap where one is an init container's, or lies in a pod-level pool.
        sharers = frozenset(other for other in held if held[other] & cpus)
        seen = running.get(name)
        size = seen.request if seen and not trusted else len(cpus)
        # A guarding agent has moved it off the lost CPUs already, and it need not move twice.
        corrected = seen and not cpus <= valid and len(seen.cpus & valid) == size
        claims.append(Claim(name, size, seen.cpus if seen and corrected else cpus, sharers))
    return sorted(claims, key=lambda claim: (claim.name not in running, claim.size))
