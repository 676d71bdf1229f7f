"""The annotations with which a pod chooses, and their values."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import TypeVar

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


KEYS: Mapping[type[StrEnum], str] = {
    Cpus: "cpuwarden/cpus",
    Smt: "cpuwarden/smt",
    NumaPolicy: "cpuwarden/numa",
    CoreKind: "cpuwarden/core-kind",
    Isolated: "cpuwarden/isolated",
    WhenFull: "cpuwarden/when-full",
    Moves: "cpuwarden/moves",
}
NUMA_HINT = "cpuwarden/numa-hint"

Choice = TypeVar("Choice", bound=StrEnum)


def key_in_force(pod: Pod, container: str, kind: type[StrEnum]) -> str:
    """`KEY.CONTAINER` where the pod has it, and otherwise `KEY`."""
    own = f"{KEYS[kind]}.{container}"
    return own if own in pod.choices else KEYS[kind]


def choice(pod: Pod, container: str, kind: type[Choice]) -> Choice | None:
    """None if the annotation is absent, or wrong; `wrong_value` tells which."""
    value = pod.choices.get(key_in_force(pod, container, kind))
    return None if value is None else next((member for member in kind if member == value), None)


def wrong_value(pod: Pod, container: str) -> Refusal | None:
    for kind, general in KEYS.items():
        for key in (general, f"{general}.{container}"):
            if key in pod.choices and pod.choices[key] not in list(kind):
                problem = f"the annotation {key} cannot be {pod.choices[key][:64]!r}"
                return Refusal(Reason.INVALID_ANNOTATION, problem, f"use one of {', '.join(kind)}", container)
    return None


def idle_annotations(pod: Pod) -> Iterator[str]:
    """Warnings about annotations of ours that apply to nothing, for a pod whose containers are all known."""
    for key in pod.annotations:
        prefix, _, name = key.partition("/")
        meant = ANNOTATION_PREFIX + name
        resembles_ours = prefix.lower().replace("-", "").startswith("cpuwarden")
        if key != meant and resembles_ours and meant.partition(".")[0] in KEYS.values():
            yield f"the annotation {key!r} has no effect; write {meant}"
    for key in pod.choices:
        general, _, container = key.partition(".")
        if general not in KEYS.values() and key != NUMA_HINT:
            known = ", ".join(name.removeprefix(ANNOTATION_PREFIX) for name in KEYS.values())
            yield f"the annotation {key!r} is not known and has no effect; the known ones are {known}"
        elif container and pod.container(container) is None:
            names = ", ".join(member.name for member in pod.containers)
            yield f"the annotation {key!r} names no container and has no effect; the pod has {names}"
