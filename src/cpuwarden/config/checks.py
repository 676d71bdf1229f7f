"""Mistakes in a kubelet's settings: names that do nothing, and values that stop a stock kubelet anywhere."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from cpuwarden.config.flags import kubelet_words
from cpuwarden.config.groups import GROUPS
from cpuwarden.config.layers import Kind, Layer, Merged
from cpuwarden.config.table import BY_FLAG, OPTIONS, SETTINGS, Shape, reserved_memory, text_list
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CpuPolicy, NumaPolicy, PolicyOption, Settings
from cpuwarden.formats.values import did_you_mean, dig, shown

RESERVED_CGROUPS = {"kubeReservedCgroup": "kube-reserved", "systemReservedCgroup": "system-reserved"}
"""Each with its name in `enforceNodeAllocatable`."""

_HEADER = ("apiVersion", "kind", "metadata")
# The kubelet's own, and close enough to one of ours to be taken for a typo.
_NEIGHBOURS = frozenset({"kubeletCgroups"})
# The kubelet has under 200 keys and flags, and comparing names is slow.
_MOST_COMPARED = 500

_MEANT = {
    **{name: name for name in SETTINGS},
    **{flag: setting.name for flag, setting in BY_FLAG.items()},
    **{str(option): "cpuManagerPolicyOptions" for option in PolicyOption},
    GROUPS: GROUPS,
    "systemReservedCPUs": "reservedSystemCPUs",
    "reservedCPUSet": "reservedSystemCPUs",
    "cpuPolicy": "cpuManagerPolicy",
    "topologyPolicy": "topologyManagerPolicy",
}


@dataclass(frozen=True, slots=True)
class LookAlike:
    """A key or flag, and the setting that it resembles."""

    source: str
    key: str
    """As written; a flag has its dashes."""
    meant: str

    @property
    def remedy(self) -> str:
        if self.meant == GROUPS or (self.meant in SETTINGS and SETTINGS[self.meant].flag is None):
            return f"put {self.meant} in a WardenConfiguration"
        return f"did you mean {self.meant}?"

    def __str__(self) -> str:
        return f"{self.source}: {shown(self.key)} is not a kubelet setting and has no effect; {self.remedy}"


def similar_keys(layer: Layer) -> list[LookAlike]:
    """In a KubeletConfiguration, where unknown keys are ignored."""
    keys = (key for key in layer.fields if key not in _HEADER)
    unknown = (key for key in keys if key not in SETTINGS or SETTINGS[key].flag is None)
    found = [*_with_meanings(unknown), *islice(_indented(layer.fields), _MOST_COMPARED)]
    return [LookAlike(layer.source, key, meant) for key, meant in found]


def _indented(fields: Mapping[str, object], path: str = "") -> Iterator[tuple[str, str]]:
    """Settings that stand under another key, where the kubelet does not look for them."""
    for key, value in fields.items():
        if key in SETTINGS and SETTINGS[key].flag:
            yield from [(path + key, f"{key} at the top level")] if path else ()
        elif key not in _HEADER:
            yield from _indented(dig(value), f"{path}{key[:80]}.")


def similar_flags(flags: Iterable[str], source: str) -> list[LookAlike]:
    flags = (flag for flag in flags if f"--{flag}" not in kubelet_words())
    return [
        LookAlike(source, f"--{flag}", f"--{SETTINGS[meant].flag}" if SETTINGS[meant].flag else meant)
        for flag, meant in _with_meanings(flags)
        if meant in SETTINGS
    ]


def refuse_unknown_keys(layer: Layer) -> None:
    """In a WardenConfiguration, where they are errors."""
    for key in layer.fields:
        if key not in SETTINGS and key not in (*_HEADER, GROUPS):
            near = did_you_mean(key, _MEANT)
            remedy = f"did you mean {_MEANT[near]}?" if near else "remove it; docs/settings.md lists them all"
            raise layer.error(key[:80], "a WardenConfiguration has no such setting", remedy)


def _with_meanings(names: Iterable[str]) -> list[tuple[str, str]]:
    compared = (name for name in islice(names, _MOST_COMPARED) if name not in _NEIGHBOURS)
    return [(name, _MEANT[near]) for name in compared if (near := did_you_mean(name, _MEANT))]


_ALPHA, _BETA = "CPUManagerPolicyAlphaOptions", "CPUManagerPolicyBetaOptions"
_OPTION_GATES: Mapping[str, str] = {
    PolicyOption.ALIGN_BY_SOCKET: _ALPHA,
    PolicyOption.DISTRIBUTE_ACROSS_CORES: _ALPHA,
    PolicyOption.DISTRIBUTE_ACROSS_NUMA: _BETA,
    PolicyOption.STRICT_RESERVATION: _BETA,
    PolicyOption.PREFER_UNCORE_CACHE: _BETA,
}


def kubelet_objections(merged: Merged, settings: Settings) -> Iterator[InputError]:
    yield from _unquoted_text(merged)
    yield from _options(merged, settings)
    yield from _reservations(merged, settings)
    if any(character.isspace() for character in str(merged.fields.get("reservedSystemCPUs", ""))):
        yield merged.error("reservedSystemCPUs", "the kubelet allows no blanks in a CPU list", "remove them")
    if settings.system_cgroups and not settings.cgroup_root:
        yield merged.error(
            "systemCgroups", "the kubelet refuses this without cgroupRoot", "set cgroupRoot: /"
        )
    if settings.numa_policy is not NumaPolicy.NONE and settings.max_numa_nodes < Settings.max_numa_nodes:
        problem = f"the kubelet refuses a max-allowable-numa-nodes under {Settings.max_numa_nodes}"
        yield merged.error("topologyManagerPolicyOptions", problem, "raise it or remove it")
    if settings.cfs_period_us != Settings.cfs_period_us and not _gate_is_on(
        settings, "CustomCPUCFSQuotaPeriod"
    ):
        problem = "the kubelet allows only 100ms while the CustomCPUCFSQuotaPeriod gate is off"
        yield merged.error("cpuCFSQuotaPeriod", problem, "switch it on in featureGates")


def _reservations(merged: Merged, settings: Settings) -> Iterator[InputError]:
    enforced = text_list(merged.fields.get("enforceNodeAllocatable", []))
    for name, key in RESERVED_CGROUPS.items():
        if settings.reserved_cpus and merged.fields.get(name):
            yield merged.error(
                name, "the kubelet refuses this beside reservedSystemCPUs", "remove one of them"
            )
        if not merged.fields.get(name) and {key, f"{key}-compressible"} & {*enforced}:
            yield merged.error(
                "enforceNodeAllocatable", f"the kubelet refuses {key} without {name}", "set it"
            )
    policy = merged.fields.get("memoryManagerPolicy") or "None"
    if policy not in ("None", "Static", "BestEffort"):
        problem = f"the kubelet does not know {shown(policy)}"
        yield merged.error("memoryManagerPolicy", problem, "write None or Static")
    if policy != "Static":
        return
    listed = reserved_memory(merged.fields.get("reservedMemory", []))
    needed = (settings.kube_reserved + settings.system_reserved).memory_bytes + settings.eviction_memory
    # A threshold in percent depends on the machine.
    known = isinstance(needed, int)
    if not listed or (known and listed != needed):
        amount = (
            "" if not known else f" ({needed // 2**20}Mi)" if needed % 2**20 == 0 else f" ({needed} bytes)"
        )
        problem = "the kubelet refuses Static unless reservedMemory is above 0 and adds up to the memory in"
        problem += f" kubeReserved, systemReserved and evictionHard{amount}"
        yield merged.error("memoryManagerPolicy", problem, "make them agree")


def release_objections(merged: Merged, flags: Mapping[str, str]) -> Iterator[InputError]:
    """What stops kubelet 1.34, though another release may run with it. `flags` gives the source of each."""
    for flag, source in flags.items():
        if f"--{flag}" not in kubelet_words():
            problem, remedy = "kubelet 1.34 has no such flag, and would not start", "remove it"
            yield InputError(problem, remedy=remedy, source=source, place=f"--{flag[:80]}")
    for gate, state in dig(merged.fields, "featureGates").items():
        locked = kubelet_words().get(gate)
        if locked is None or locked not in ("", shown(state)):
            problem = "has no such gate" if locked is None else f"has this gate locked to {locked}"
            layer = merged.origin("featureGates", gate)
            place = f"{layer.place('featureGates')}.{gate[:80]}"
            problem = f"kubelet 1.34 {problem}, and would not start"
            yield InputError(problem, remedy="remove it", source=layer.source, place=place)


def _unquoted_text(merged: Merged) -> Iterator[InputError]:
    for name, value in merged.fields.items():
        shape = SETTINGS[name].shape
        if shape not in (Shape.TEXT, Shape.PAIRS, Shape.THRESHOLDS):
            continue
        for key, text in value.items() if isinstance(value, Mapping) else [("", value)]:
            if not isinstance(text, str) and (layer := merged.origin(name, key)).kind is Kind.KUBELET:
                place = f"{name}.{key}" if key else name
                yield layer.error(place, "the kubelet takes only text here", "put the value in quotes")


def _options(merged: Merged, settings: Settings) -> Iterator[InputError]:
    named = merged.fields.get(OPTIONS)
    if not named or not isinstance(named, Mapping):
        return
    if settings.policy is CpuPolicy.NONE:
        yield merged.error(OPTIONS, "the kubelet refuses options under the none policy", "remove them")
    # Naming an option needs its gate, even to switch it off.
    for option in named:
        if (gate := _OPTION_GATES.get(option)) and not _gate_is_on(settings, gate):
            problem = f"the kubelet refuses {option} while the {gate} gate is off"
            yield merged.error(OPTIONS, problem, "switch it on in featureGates")


def _gate_is_on(settings: Settings, gate: str) -> bool:
    # AllAlpha and AllBeta stand in for each gate of that stage that is not named.
    stage, default = ("AllBeta", True) if gate == _BETA else ("AllAlpha", False)
    return settings.feature_gates.get(gate, settings.feature_gates.get(stage, default))
