"""All that `doctor` learns about a node beyond its topology.

A capture holds these values in place of the files that they came from, so this module is also the list of
what a capture can reveal. Later releases must open old captures: add fields only with defaults.
"""

from enum import StrEnum
from typing import Any, Literal

import msgspec
from msgspec import Struct

from cpuwarden.config import LoadedSettings, LookAlike, settings_from_fields
from cpuwarden.config.layers import Kind, Layer, merge, to_settings
from cpuwarden.config.load import DEFAULT_ROOT_DIR
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CgroupDriver, CpuPolicy, Settings
from cpuwarden.formats.state import SavedState, decode_cpus
from cpuwarden.formats.status import Status
from cpuwarden.kubelet.checkpoint import Checkpoint
from cpuwarden.linux.filetree import FileTree

FORMAT_VERSION = 1
FACTS_PATH = "/cpuwarden/facts.json"
SHORT_ID_LENGTH = 12

PAUSE = "pause"
VALID_PARTITIONS = ("root", "isolated")
# By process name, which the kernel cuts to 15 characters.
OTHER_MANAGERS = {"nri-resource-po": "an NRI resource policy", "cri-resmgr": "CRI Resource Manager"}


class Source(StrEnum):
    KUBELET = "kubelet"
    CHECKPOINT = "checkpoint"
    WARDEN = "cpuwarden"
    RUNTIME = "runtime"
    CGROUPS = "cgroups"
    PROCESSES = "processes"


class UnknownError(Exception):
    """Something could not be seen. The text says why, and becomes the reason for skipping a check."""


class Config(Struct, frozen=True):
    fields: dict[str, Any]
    """Only the settings that cpuwarden knows, which concern CPUs and cgroups."""
    origins: dict[str, str] = {}
    lookalikes: list[LookAlike] = []
    objections: list[str] = []
    warnings: list[str] = []
    """What else was passed over, such as an unknown policy option or a file that is not there."""


class Kubelet(Struct, frozen=True):
    config: Config
    root_dir: str


class StateFile(Struct, frozen=True):
    """The kubelet's `cpu_manager_state`."""

    path: str
    content: Checkpoint | None
    """None if it is damaged."""


class Warden(Struct, frozen=True):
    running: bool = False
    config: Config | None = None
    state: SavedState | None = None
    runs_pods: bool = False
    """It is `run`, and not the agent."""
    status: Status | None = None
    """What it answered, with only its degraded containers."""
    silence: str = ""
    """Why its socket gave no answer."""


class Runtime(Struct, frozen=True):
    name: Literal["containerd", "CRI-O"]
    config_path: str
    driver: CgroupDriver
    nri: bool | None
    """None where this user cannot tell."""


class Quota(Struct, frozen=True):
    quota_us: int
    period_us: int
    throttled_periods: int


class ChildCgroup(Struct, frozen=True):
    path: str
    cpus: CpuSet


class Container(Struct, frozen=True):
    id: str
    cgroup: str
    name: str | None
    is_pause: bool
    """Also true of a runtime's other helpers in the pod, such as conmon."""
    cpus: CpuSet
    """What was written to its cgroup; empty if it inherits."""
    effective: CpuSet
    children: list[ChildCgroup] = []
    quota: Quota | None = None
    partitions: dict[str, str] = {}
    """`cpuset.cpus.partition` of its cgroup and of that one's children, by path, unless it is `member`."""


class Pod(Struct, frozen=True):
    uid: str
    name: str | None
    cgroup: str
    has_cpuset: bool
    containers: list[Container]
    quota: Quota | None = None


class Cgroups(Struct, frozen=True):
    version: Literal[1, 2]
    kubepods: dict[str, CpuSet]
    """The effective CPUs of each `kubepods` cgroup that exists, with its partitions', by path."""
    pods: list[Pod]
    lacking: dict[str, list[str]] = {}
    """For each cgroup that a setting names, the controllers that do not have it."""


class Process(Struct, frozen=True, array_like=True):
    pid: int
    parent: int
    name: str
    cgroup: str
    affinity: CpuSet
    """Of all its threads together."""
    cpuset: CpuSet

    @property
    def in_pod(self) -> bool:
        """By the cgroup's name, so that it holds under a cgroupRoot that was not found."""
        return "kubepods" in self.cgroup


class Interrupt(Struct, frozen=True, array_like=True):
    number: int
    name: str
    cpus: CpuSet


class Facts(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    kubelet: Kubelet | None = None
    kubelet_problem: str | None = None
    """Why its settings, which could be read, make no sense."""
    checkpoint: StateFile | None = None
    warden: Warden | None = None
    runtime: Runtime | None = None
    cgroups: Cgroups | None = None
    processes: list[Process] | None = None
    interrupts: list[Interrupt] = []
    systemd: bool | None = None
    returning_cpus: CpuSet = NO_CPUS
    """Offline, but nothing on the kernel's command line keeps them so after a reboot."""
    prepared: bool = False
    """Whether `agent --prepare` runs before each start of the kubelet."""
    gaps: dict[Source, str] = {}
    """Why something above is None although it may exist."""


def render_facts(facts: Facts) -> str:
    return msgspec.json.encode(facts, enc_hook=str).decode()


def parse_facts(text: str) -> Facts:
    remedy = "capture the node again, with this release of cpuwarden"
    try:
        facts = msgspec.json.decode(text, type=Facts, dec_hook=decode_cpus)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"the capture is damaged: {error}", remedy=remedy) from error
    if facts.version != FORMAT_VERSION:
        raise InputError(f"the capture has format {facts.version}", remedy=remedy)
    return facts


def config_facts(loaded: LoadedSettings) -> Config:
    objections = [str(objection) for objection in loaded.objections]
    told = {*objections, *map(str, loaded.lookalikes)}
    warnings = [warning for warning in loaded.warnings if warning not in told]
    return Config(dict(loaded.fields), dict(loaded.origins), list(loaded.lookalikes), objections, warnings)


def kubelet_settings(kubelet: Kubelet) -> Settings:
    """As its files have them now, which is what it will start with next."""
    return settings_from_fields(kubelet.config.fields, "the kubelet's settings").settings


def warden_settings(config: Config) -> Settings:
    settings, _ = to_settings(
        merge([Layer(Kind.WARDEN, config.fields, "cpuwarden's settings")]), CpuPolicy.STATIC
    )
    return settings


def checkpoint_path(kubelet: Kubelet | None) -> str:
    return f"{kubelet.root_dir if kubelet else DEFAULT_ROOT_DIR}/cpu_manager_state"


def quoted(config: Config, name: str) -> str:
    """A setting as evidence: its value, and the file that set it."""
    if name not in config.fields:
        return f"{name} is not set"
    origin = f" ({config.origins[name]})" if name in config.origins else ""
    return f"{name}: {config.fields[name]}{origin}"


def require_access(tree: FileTree, path: str) -> None:
    if tree.forbidden(path):
        raise UnknownError(f"this user may not read {path}; run as root")
