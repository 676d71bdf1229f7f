"""The annotations that a pod can address to cpuwarden: their keys, their values and their mistakes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from itertools import islice
from typing import TypeVar

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import ANNOTATION_PREFIX, Pod
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.settings import NumaPolicy


class Cpus(StrEnum):
    EXCLUSIVE = "exclusive"
    SHARED = "shared"
    MIXED = "mixed"


class Smt(StrEnum):
    WHOLE_CORES = "whole-cores"
    SPREAD = "spread"
    ANY = "any"


class CoreKind(StrEnum):
    PERFORMANCE = "performance"
    EFFICIENCY = "efficiency"


class Isolated(StrEnum):
    REQUIRE = "require"
    PREFER = "prefer"


class WhenFull(StrEnum):
    WAIT = "wait"
    SHARED = "shared"


class Moves(StrEnum):
    ALLOWED = "allowed"
    NEVER = "never"


class LoadBalancing(StrEnum):
    ENABLED = "enabled"
    DISABLED = "disabled"


KEYS: Mapping[type[StrEnum], str] = {
    Cpus: "cpuwarden/cpus",
    Smt: "cpuwarden/smt",
    NumaPolicy: "cpuwarden/numa",
    CoreKind: "cpuwarden/core-kind",
    Isolated: "cpuwarden/isolated",
    WhenFull: "cpuwarden/when-full",
    Moves: "cpuwarden/moves",
    LoadBalancing: "cpuwarden/load-balancing",
}
WAKE_LATENCY = "cpuwarden/max-wake-latency-us"
_KNOWN_KEYS = (*KEYS.values(), WAKE_LATENCY)
NUMA_HINT = "cpuwarden/numa-hint"

MAX_HINT_LENGTH = 16 * 1024
MAX_WAKE_LATENCY_US = 1_000_000
_MAX_WARNINGS = 10

Choice = TypeVar("Choice", bound=StrEnum)


def key_in_force(pod: Pod, container: str, kind: type[StrEnum]) -> str:
    """`KEY.CONTAINER` where the pod has it, and otherwise `KEY`."""
    return _most_specific(pod, container, KEYS[kind])


def _most_specific(pod: Pod, container: str, general: str) -> str:
    own = f"{general}.{container}"
    return own if own in pod.choices else general


def choice(pod: Pod, container: str, kind: type[Choice]) -> Choice | None:
    """None if the annotation is absent, or wrong; `wrong_value` tells which."""
    value = pod.choices.get(key_in_force(pod, container, kind))
    return None if value is None else next((member for member in kind if member == value), None)


def wrong_value(pod: Pod, container: str, kinds: Iterable[type[StrEnum]] = KEYS) -> Refusal | None:
    for key in (WAKE_LATENCY, f"{WAKE_LATENCY}.{container}"):
        if key in pod.choices and _microseconds(pod.choices[key]) is None:
            problem = f"the annotation {key} cannot be {pod.choices[key][:64]!r}"
            remedy = f'use a whole number of microseconds from "0" to "{MAX_WAKE_LATENCY_US}", with no unit'
            return Refusal(Reason.INVALID_ANNOTATION, problem, remedy, container)
    for kind in kinds:
        general = KEYS[kind]
        for key in (general, f"{general}.{container}"):
            if key in pod.choices and pod.choices[key] not in list(kind):
                problem = f"the annotation {key} cannot be {pod.choices[key][:64]!r}"
                return Refusal(Reason.INVALID_ANNOTATION, problem, f"use one of {', '.join(kind)}", container)
    return None


def wake_latency(pod: Pod, container: str) -> tuple[str, int | None]:
    """The key in force, and its microseconds unless it is absent or wrong."""
    key = _most_specific(pod, container, WAKE_LATENCY)
    return key, _microseconds(pod.choices.get(key, ""))


def _microseconds(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) and int(text) <= MAX_WAKE_LATENCY_US else None


def format_hint(grants: Mapping[str, CpuSet]) -> str:
    return ";".join(f"{name}={cpus}" for name, cpus in grants.items())


def parse_hint(pod: Pod) -> dict[str, CpuSet]:
    """By container. Anyone who can write a pod can write the hint, so nonsense is no error."""
    text = pod.choices.get(NUMA_HINT, "")
    if not text or len(text) > MAX_HINT_LENGTH:
        return {}
    entries = dict(entry.partition("=")[::2] for entry in text.split(";"))
    try:
        return {name: CpuSet.parse(cpus) for name, cpus in entries.items() if name in pod.places}
    except InputError:
        return {}


def idle_annotations(pod: Pod) -> Iterator[str]:
    """Warnings about annotations of ours that apply to nothing, for a pod whose containers are all known."""
    return islice(_idle_annotations(pod), _MAX_WARNINGS)


def _idle_annotations(pod: Pod) -> Iterator[str]:
    for key in pod.annotations:
        prefix, _, name = key.partition("/")
        meant = ANNOTATION_PREFIX + name
        resembles_ours = prefix.lower().replace("-", "").startswith("cpuwarden")
        if key != meant and resembles_ours and meant.partition(".")[0] in _KNOWN_KEYS:
            yield f"the annotation {key!r} has no effect; write {meant}"
    for key in pod.choices:
        general, _, container = key.partition(".")
        if general not in _KNOWN_KEYS and key != NUMA_HINT:
            known = ", ".join(name.removeprefix(ANNOTATION_PREFIX) for name in _KNOWN_KEYS)
            yield f"the annotation {key!r} is not known and has no effect; the known ones are {known}"
        elif container and pod.container(container) is None:
            names = ", ".join(member.name for member in pod.containers[:_MAX_WARNINGS])
            names += " and more" if len(pod.containers) > _MAX_WARNINGS else ""
            yield f"the annotation {key!r} names no container and has no effect; the pod has {names}"
