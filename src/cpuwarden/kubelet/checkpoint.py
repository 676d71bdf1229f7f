"""The kubelet's `cpu_manager_state` file: reading each of its formats, and writing one.

Format 1 has entries by container id, and 2 by pod and container. Format 3 (Kubernetes 1.36) adds
`podEntries`. Format 4 (1.37) wraps that in the string `data`, beside a copy in format 2 for a downgrade.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import Settings
from cpuwarden.core.stock_kubelet import checkpoint_objection
from cpuwarden.formats.units import fnv1a

FILE_NAME = "cpu_manager_state"
POD_POOL = "(pod)"
"""Stands for a container that holds the rest of a pod-level entry. No real one can have this name."""

Entries = Mapping[str, Mapping[str, CpuSet]]

_GIVE_A_COPY = f"give a whole copy of /var/lib/kubelet/{FILE_NAME}"
# From one version of the file to the next, nearly all lists are the same.
_parse_cpus = lru_cache(maxsize=2048)(CpuSet.parse)


class UnknownFormatError(InputError):
    """The file is whole, and a later kubelet may well read it."""


@dataclass(frozen=True)
class Checkpoint:
    policy: str
    shared: CpuSet
    entries: Mapping[str, Mapping[str, CpuSet]]
    """By pod UID, then container name. Format 1 knows neither, so its container id stands for both."""
    checksum_ok: bool
    """Whether the kubelet would believe the file."""
    by_container_id: bool = False
    pod_entries: Mapping[str, CpuSet] = field(default_factory=dict)
    """By UID, all the CPUs of a pod with pod-level resources. Its containers' entries lie within them."""

    @property
    def grants(self) -> Entries:
        """All that is out of the shared pool: `entries`, and under `POD_POOL` what they leave of a pod's."""
        grants = dict(self.entries)
        for uid, cpus in self.pod_entries.items():
            containers = grants.get(uid, {})
            if rest := cpus - CpuSet.union(containers.values()):
                grants[uid] = {**containers, POD_POOL: rest}
        return grants


class _PodEntry(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    cpu_set: str


class _File(msgspec.Struct, rename="camel"):
    policy_name: str | None = None
    default_cpu_set: str | None = None
    entries: dict[str, dict[str, str] | str] | None = None
    pod_entries: dict[str, _PodEntry] | None = None
    baselines: object = None
    """What resized containers had at first, which is part of their entries."""
    checksum: int | None = None
    data: str | None = None
    data_checksum: int | None = None


class _KnownFile(_File, forbid_unknown_fields=True):
    """Any other field might hold CPUs."""


def parse_checkpoint(text: str, source: str) -> Checkpoint:
    text = text.strip("\N{BYTE ORDER MARK}")
    try:
        return _checkpoint(_decode(text, _KnownFile, source), source)
    except UnknownFormatError:
        # A checksum covers all the fields that its writer has. If ours give it, the others mean nothing.
        outer = _decode(text, _File, source)
        with suppress(InputError):
            if (outer.checksum or outer.data) and (state := _checkpoint(outer, source)).checksum_ok:
                return state
        raise


def _checkpoint(outer: _File, source: str) -> Checkpoint:
    state = _decode(outer.data, _KnownFile, source) if outer.data else outer
    policy, shared = state.policy_name, state.default_cpu_set
    if policy is None or shared is None:
        problem = "this is not a CPU manager state: it must have policyName and defaultCpuSet"
        raise InputError(problem, remedy=_GIVE_A_COPY, source=source)

    def cpus(listed: str, *keys: str) -> CpuSet:
        try:
            return _parse_cpus(listed)
        except InputError as error:
            raise error.located(source, ".".join(keys)) from error

    # Where two pods claim a CPU the first keeps it, which must not depend on how the file was saved.
    listed = dict(sorted((state.entries or {}).items()))
    entries = {
        key: {key: cpus(entry, "entries", key)}
        if isinstance(entry, str)
        else {name: cpus(each, "entries", key, name) for name, each in entry.items()}
        for key, entry in listed.items()
    }
    pods = {uid: cpus(entry.cpu_set, "podEntries", uid) for uid, entry in (state.pod_entries or {}).items()}
    by_id = any(isinstance(entry, str) for entry in listed.values())
    if outer.data:
        believed = outer.data_checksum == fnv1a(f"(string){outer.data}", 32)
    else:
        # Empty maps are left out of the file, so only the checksum may tell the format.
        formats = (3,) if pods else (1,) if by_id else (2, 3) if listed else (2, 3, 1)
        # Formats 1 and 2 do not verify a checksum that is 0 or missing.
        believed = not (state.checksum or pods) or any(
            state.checksum == _checksum(version, policy, shared, listed, pods) for version in formats
        )
    return Checkpoint(policy, cpus(shared, "defaultCpuSet"), entries, believed, by_id, pods)


def _decode(text: str, kind: type[_File], source: str) -> _File:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        # The memory manager's file, which lies beside it, has a policyName too.
        if "machineState" in text or not text.lstrip().startswith("{") or "policyName" not in text:
            raise InputError("this is not a CPU manager state", remedy=_GIVE_A_COPY, source=source) from error
        problem = f"this CPU manager state has a format that is not known ({error})"
        raise UnknownFormatError(problem, remedy="upgrade cpuwarden", source=source) from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if not text.strip("\0 \t\r\n"):
            problem = "this is not a CPU manager state: it is empty, as if half-written"
        elif "truncated" in str(error) or text.endswith("\0"):
            problem = "this CPU manager state ends too early: it is half-written or cut off"
        else:
            problem = f"this is not a whole CPU manager state ({error}); it starts {text.strip()[:60]!r}"
        raise InputError(problem, remedy=_GIVE_A_COPY, source=source) from error


def render_checkpoint(policy: str, shared: CpuSet, grants: Entries) -> str:
    """Byte for byte what a kubelet writes. Under the `none` policy, pass an empty `shared`.

    It is format 2, which every kubelet since 1.18 reads and converts, unless a `POD_POOL` needs format 3.
    """
    entries, pods = {}, {}
    for uid, containers in sorted(grants.items()):
        if held := {
            name: str(cpus) for name, cpus in sorted(containers.items()) if cpus and name != POD_POOL
        }:
            entries[uid] = held
        if POD_POOL in containers:
            pods[uid] = CpuSet.union(containers.values())
    document = {
        "policyName": str(policy),
        "defaultCpuSet": str(shared),
        "entries": entries,
        "podEntries": {uid: {"cpuSet": str(cpus)} for uid, cpus in pods.items()},
        "checksum": _checksum(3 if pods else 2, policy, str(shared), entries, pods),
    }
    return json.dumps({key: value for key, value in document.items() if value != {}}, separators=(",", ":"))


def _checksum(
    version: int, policy: str, shared: str, entries: Mapping[str, object], pods: Mapping[str, CpuSet]
) -> int:
    """32-bit FNV-1a, not of the JSON but of the Go struct as the kubelet prints it."""
    go_type = "map[string]string" if version == 1 else "map[string]map[string]string"
    fields = (
        f"PolicyName:(string){policy} DefaultCPUSet:(string){shared} Entries:({go_type}){_go_map(entries)}"
    )
    if version == 3:
        members = {uid: " ".join(f"{cpu}:{{}}" for cpu in cpus) for uid, cpus in pods.items()}
        structs = {
            uid: f"{{CPUSet:(cpuset.CPUSet){{elems:(map[int]struct {{}})map[{each}]}}}}"
            for uid, each in members.items()
        }
        fields += f" PodEntries:(state.PodCPUAssignments){_go_map(structs)}"
    return fnv1a(f"(*state.CPUManagerCheckpoint){{{fields} Checksum:(checksum.Checksum)0}}", 32)


def _go_map(values: Mapping[str, object]) -> str:
    pairs = [
        f"{key}:{_go_map(each) if isinstance(each, dict) else each}" for key, each in sorted(values.items())
    ]
    return f"map[{' '.join(pairs)}]"


def objection(state: Checkpoint, settings: Settings, online: CpuSet, reserved: CpuSet) -> str | None:
    """Why a kubelet with these settings and CPUs would exit on this file, if it would."""
    return checkpoint_objection(
        settings=settings,
        online=online,
        reserved=reserved,
        policy=state.policy,
        shared=state.shared,
        entries=state.grants,
        checksum_ok=state.checksum_ok,
    )
