"""Every setting, declared once, with the parser for its value.

A parser returns None for a value that means the default, which is that of `core.settings.Settings`.
"""

import re
from collections.abc import Callable, Iterable
from enum import Enum, StrEnum, auto
from typing import NamedTuple, TypeVar

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import Mode
from cpuwarden.core.pods import Amount
from cpuwarden.core.settings import (
    CgroupDriver,
    CpuPolicy,
    IsolatedCpus,
    ModeSetting,
    NumaPolicy,
    NumaScope,
    PolicyOption,
)
from cpuwarden.formats.pods import read_amount
from cpuwarden.formats.units import parse_bytes, parse_nanoseconds
from cpuwarden.formats.values import Count, convert, did_you_mean, dig, entry, shown

Choice = TypeVar("Choice", bound=StrEnum)

MEMORY_SIGNAL = "memory.available"
POLICY, OPTIONS, NUMA_OPTIONS = "cpuManagerPolicy", "cpuManagerPolicyOptions", "topologyManagerPolicyOptions"
KNOWN_OPTIONS = {
    OPTIONS: tuple(PolicyOption),
    NUMA_OPTIONS: ("prefer-closest-numa-nodes", "max-allowable-numa-nodes"),
}

_GO_BOOLEANS = {
    **dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True),
    **dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False),
}
_PERCENTAGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})%")
_DIGITS = re.compile(r"[-+]?[0-9]{1,18}")


def one_of(choices: type[Choice]) -> Callable[[object], Choice | None]:
    def parse(value: object) -> Choice | None:
        if value == "":
            return None
        if value not in list(choices):
            raise _not_among(value, choices)
        return choices(str(value))

    return parse


def mode(value: object) -> ModeSetting | None:
    if value == Mode.MANAGE:
        remedy = "write auto, which manages a node whose kubelet has cpuManagerPolicy: none"
        raise InputError(
            "the agent cannot be told to manage, since that depends on the kubelet", remedy=remedy
        )
    return one_of(ModeSetting)(value)


def go_boolean(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | int) or str(value) not in _GO_BOOLEANS:
        raise InputError(f"{shown(value)} is neither true nor false", remedy='write "true" or "false"')
    return _GO_BOOLEANS[str(value)]


def go_integer(value: object) -> int:
    if not isinstance(value, str | int) or not _DIGITS.fullmatch(str(value)):
        raise InputError(f"{shown(value)} is not a whole number", remedy="write digits")
    return int(value)


def cpu_list(value: object) -> CpuSet | None:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"{shown(value)} is not a CPU list", remedy='write it as text, such as "0-3,8"')
    return CpuSet.parse(str(value)) or None


def positive_count(value: object) -> int:
    if not (count := count_or_default(value)):
        raise InputError("the shared pool may never be empty", remedy="write 1 or more")
    return count


def count_or_default(value: object) -> int | None:
    return convert(value, Count) or None


def switch(value: object) -> bool:
    return convert(value, bool)


def text_list(value: object) -> list[str]:
    return convert(value, list[str])


def path(value: object) -> str | None:
    text = convert(value, str)
    if not text.isprintable():
        raise InputError(f"{shown(text)} holds a control character", remedy="remove it")
    return text or None


def cgroup(value: object) -> str | None:
    text = path(value)
    if text and {".", ".."} & set(text.split("/")):
        raise InputError(f"{shown(text)} is not a cgroup name", remedy="write it from the top, such as /pods")
    return text


def period_s(value: object) -> float | None:
    return parse_nanoseconds(value) / 10**9 or None


def cfs_period_us(value: object) -> int | None:
    period_us = parse_nanoseconds(value) / 1000
    if period_us and not 1000 <= period_us <= 10**6:
        raise InputError(f"the kernel allows no period of {value}", remedy="choose one from 1ms to 1s")
    return int(period_us) or None


def reservation(value: object) -> Amount:
    return read_amount(_with_keys_among(value, ("cpu", "memory", "ephemeral-storage", "pid")))


def eviction_memory(value: object) -> int | float:
    return entry(convert(value, dict[str, object]), MEMORY_SIGNAL, _threshold) or 0


def policy_options(value: object) -> frozenset[PolicyOption]:
    listed = _with_keys_among(value, PolicyOption)
    return frozenset(option for option in PolicyOption if entry(listed, option, go_boolean))


def numa_options(value: object) -> dict[str, object]:
    """The attributes of Settings that `topologyManagerPolicyOptions` sets."""
    listed = _with_keys_among(value, KNOWN_OPTIONS[NUMA_OPTIONS])
    return {
        "prefer_closest_numa_nodes": entry(listed, "prefer-closest-numa-nodes", go_boolean),
        "max_numa_nodes": entry(listed, "max-allowable-numa-nodes", go_integer),
    }


def feature_gates(value: object) -> dict[str, bool]:
    gates = convert(value, dict[str, object])
    return {name: bool(entry(gates, name, switch)) for name in gates}


def reserved_memory(value: object) -> int:
    """The bytes of all NUMA nodes together."""
    return sum(read_amount(dig(node, "limits")).memory_bytes for node in convert(value, list[object]))


def _threshold(value: object) -> int | float:
    if not str(value).endswith("%"):
        return parse_bytes(value)
    match = _PERCENTAGE.fullmatch(str(value))
    if match is None or float(match[1]) > 100:
        raise InputError(f"{shown(value)} is not a percentage", remedy="write one from 0% to 100%")
    # To the kubelet, 100% switches a threshold off just as 0% does.
    return 0 if value == "100%" else float(match[1]) / 100


def _with_keys_among(value: object, known: Iterable[str]) -> dict[str, object]:
    listed = convert(value, dict[str, object])
    for key in listed:
        if key not in list(known):
            raise _not_among(key, known)
    return listed


def _not_among(value: object, known: Iterable[str]) -> InputError:
    names = [str(name) for name in known]
    near = did_you_mean(value, names) if isinstance(value, str) else None
    remedy = f"did you mean {near}?" if near else f"choose from {', '.join(names)}"
    return InputError(f"{shown(value)} is not known", remedy=remedy)


class Shape(Enum):
    """The kubelet's type for a field, which decides how its flag is written."""

    TEXT = auto()
    COUNT = auto()
    SWITCH = auto()
    LIST = auto()
    PAIRS = auto()
    THRESHOLDS = auto()
    GATES = auto()
    MEMORY = auto()


class Agent(Enum):
    """Whose value `agent` takes."""

    OURS = auto()
    KUBELETS = auto()
    OURS_OR_KUBELETS = auto()


class Setting(NamedTuple):
    name: str
    attribute: str | None
    """Of Settings. None for a field that is only checked, or that sets several attributes."""
    parse: Callable[[object], object]
    flag: str | None = None
    """The kubelet's flag. A setting without one exists only in a WardenConfiguration."""
    shape: Shape = Shape.TEXT
    agent: Agent = Agent.OURS


# fmt: off
_DECLARED = (
    Setting("cpuManagerPolicy", "policy", one_of(CpuPolicy), "cpu-manager-policy"),
    Setting("cpuManagerPolicyOptions", "options", policy_options,
            "cpu-manager-policy-options", Shape.PAIRS),
    Setting("cpuManagerReconcilePeriod", "reconcile_period_s", period_s,
            "cpu-manager-reconcile-period"),
    Setting("topologyManagerPolicy", "numa_policy", one_of(NumaPolicy),
            "topology-manager-policy", agent=Agent.OURS_OR_KUBELETS),
    Setting("topologyManagerScope", "numa_scope", one_of(NumaScope),
            "topology-manager-scope", agent=Agent.OURS_OR_KUBELETS),
    Setting("topologyManagerPolicyOptions", None, numa_options,
            "topology-manager-policy-options", Shape.PAIRS),

    Setting("reservedSystemCPUs", "reserved_cpus", cpu_list, "reserved-cpus", agent=Agent.KUBELETS),
    Setting("kubeReserved", "kube_reserved", reservation,
            "kube-reserved", Shape.PAIRS, Agent.KUBELETS),
    Setting("systemReserved", "system_reserved", reservation,
            "system-reserved", Shape.PAIRS, Agent.KUBELETS),
    Setting("evictionHard", "eviction_memory", eviction_memory,
            "eviction-hard", Shape.THRESHOLDS, Agent.KUBELETS),
    Setting("maxPods", "max_pods", count_or_default, "max-pods", Shape.COUNT, Agent.KUBELETS),

    Setting("cgroupRoot", "cgroup_root", cgroup, "cgroup-root", agent=Agent.KUBELETS),
    Setting("cgroupDriver", "cgroup_driver", one_of(CgroupDriver),
            "cgroup-driver", agent=Agent.KUBELETS),
    Setting("systemCgroups", "system_cgroups", cgroup, "system-cgroups"),
    Setting("kubeReservedCgroup", None, cgroup, "kube-reserved-cgroup"),
    Setting("systemReservedCgroup", None, cgroup, "system-reserved-cgroup"),
    Setting("enforceNodeAllocatable", None, text_list, "enforce-node-allocatable", Shape.LIST),
    Setting("cgroupsPerQOS", None, switch, "cgroups-per-qos", Shape.SWITCH),
    Setting("cpuCFSQuota", "cfs_quota", switch, "cpu-cfs-quota", Shape.SWITCH, Agent.KUBELETS),
    Setting("cpuCFSQuotaPeriod", "cfs_period_us", cfs_period_us,
            "cpu-cfs-quota-period", agent=Agent.KUBELETS),

    Setting("staticPodPath", "static_pod_path", path,
            "pod-manifest-path", agent=Agent.OURS_OR_KUBELETS),
    Setting("containerRuntimeEndpoint", "runtime_endpoint", path,
            "container-runtime-endpoint", agent=Agent.OURS_OR_KUBELETS),
    Setting("memoryManagerPolicy", None, path, "memory-manager-policy"),
    Setting("reservedMemory", None, reserved_memory, "reserved-memory", Shape.MEMORY),
    Setting("featureGates", "feature_gates", feature_gates, "feature-gates", Shape.GATES),

    Setting("mode", "mode", mode),
    Setting("allowedCPUs", "allowed_cpus", cpu_list),
    Setting("isolatedCPUs", "isolated_cpus", one_of(IsolatedCpus)),
    Setting("allowSplitCores", "allow_split_cores", switch, shape=Shape.SWITCH),
    Setting("minSharedCPUs", "min_shared_cpus", positive_count, shape=Shape.COUNT),
    Setting("allowBurstableExclusive", "allow_burstable_exclusive", switch, shape=Shape.SWITCH),
    Setting("allowMixed", "allow_mixed", switch, shape=Shape.SWITCH),
    Setting("isolateHost", "isolate_host", switch, shape=Shape.SWITCH),
    Setting("isolateIRQs", "isolate_irqs", switch, shape=Shape.SWITCH),
    Setting("kernelPartitions", "kernel_partitions", switch, shape=Shape.SWITCH),
    Setting("allowLowLatency", "allow_low_latency", switch, shape=Shape.SWITCH),
)
# fmt: on

SETTINGS = {setting.name: setting for setting in _DECLARED}
BY_FLAG = {setting.flag: setting for setting in _DECLARED if setting.flag}
