"""The saved state and settings. Later releases must open them: add fields with defaults, or migrate."""

from typing import Any

import msgspec

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CgroupDriver

STATE_FILE = "state.json"
SETTINGS_FILE = "settings.json"
FORMAT_VERSION = 1


class SavedPod(msgspec.Struct, frozen=True):
    name: str
    cpus: dict[str, CpuSet]
    """By container."""
    lost: dict[str, CpuSet] = {}
    """What containers that may not move are waiting to get back."""
    cgroups: dict[str, str] = {}
    """Where each pinned container last ran, for `doctor`."""
    mixed: list[str] = []
    """Those that also run on the shared pool, for `doctor`."""
    moving: dict[str, CpuSet] = {}
    """The old and new CPUs together, of containers whose cpusets may not have been written yet."""
    kubelet: dict[str, CpuSet] = {}
    """In guard mode, the kubelet's grants. Where `cpus` differs, it is their correction."""
    late: list[str] = []
    """The containers whose runs in `cgroups` began before they had their CPUs."""


class SavedChoice(msgspec.Struct, frozen=True):
    cpus: CpuSet | None
    expected: list[CpuSet]


class SavedQuota(msgspec.Struct, frozen=True):
    quota_us: int
    """-1 for none."""
    period_us: int
    shared_out: bool = False
    """Whether it was not lifted, but replaced by a share of its pod's."""


class SavedTree(msgspec.Struct, frozen=True):
    """What `release` needs to know about the cgroups."""

    root: str
    driver: CgroupDriver
    choices: dict[str, SavedChoice] = {}
    """What workloads chose for their own child cgroups, by percent-encoded path."""
    lifted_quotas: dict[str, SavedQuota] = {}
    slices_behind: list[str] = []
    """Slices whose files have values that systemd has not been told."""
    fenced: bool = True
    """Whether QoS and pod cgroups may have been narrowed, as they are on a node that is managed."""
    pools: list[CpuSet] = []
    """The shared pools that cpusets may still show."""
    exclusive: CpuSet = NO_CPUS
    """The CPUs that we may have added to `cpuset.cpus.exclusive` lists."""
    isolated_partitions: list[str] = []
    """The cgroups that we made isolated partitions, as against those that a runtime made."""
    unbalanced: bool = False
    """Whether `cpuset.sched_load_balance` may have been cleared on shared cgroups, on v1."""


class SavedState(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    pods: dict[str, SavedPod] = {}
    """By UID, oldest first. Only pods that hold CPUs."""
    tree: SavedTree | None = None
    kubelet_options: list[str] = []
    """The policy options last seen under the static policy. A kubelet under `none` can have none."""


class SavedSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The agent's own, as they were last in force."""

    version: int = 1
    config: list[str] = []
    """The `--config` paths that they came from."""
    group: str | None = None
    fields: dict[str, Any] = {}
    """Those of a WardenConfiguration, with the group's merged in."""


class _Header(msgspec.Struct):
    version: int


def render_state(state: SavedState) -> bytes:
    return msgspec.json.encode(state, enc_hook=str) + b"\n"


def parse_state(data: bytes | str, source: str) -> SavedState:
    try:
        version = msgspec.json.decode(data, type=_Header).version
        if version != FORMAT_VERSION:
            remedy = f"this release reads format {FORMAT_VERSION}"
            raise InputError(f"the state has format {version}", remedy=remedy)
        return msgspec.json.decode(data, type=SavedState, dec_hook=decode_cpus)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        remedy = "cpuwarden sets it aside at its next start"
        raise InputError(f"the state is damaged: {error}", remedy=remedy, source=source) from error
    except InputError as error:
        raise error.located(source) from error


def decode_cpus(kind: type, value: Any) -> CpuSet:
    """A msgspec hook for fields of type `CpuSet`."""
    if kind is not CpuSet or not isinstance(value, str):
        raise TypeError("expected a CPU list")
    return CpuSet.parse(value)
