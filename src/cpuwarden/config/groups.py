"""`nodeGroups`: settings for the nodes that have certain labels, on top of the common ones."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpuwarden.config.layers import Kind, Layer
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.formats.values import convert, did_you_mean, shown, within

GROUPS = "nodeGroups"

_KEYS = ("name", "nodeSelector", "settings")
# Each agent checks every group's settings.
_MOST_GROUPS = 1000
# Kubernetes' rules for labels. A selector that breaks them would match no node, and say nothing.
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_VALUE = re.compile(_WORD, re.ASCII)
_LABEL = re.compile(rf"([a-z0-9][-a-z0-9.]{{0,252}}/)?{_WORD}", re.ASCII)
_WORD_REMEDY = "use up to 63 letters and digits, with -, _ or . between them"


class LabelsUnknownError(WardenError):
    """The settings have groups, and nothing tells which one this node is in."""


class NodeGroup(NamedTuple):
    name: str
    selector: Mapping[str, str]
    layer: Layer


def read_groups(layers: Sequence[Layer]) -> list[NodeGroup]:
    """Like any list, the last one replaces those before it. The groups' settings are not yet parsed."""
    owner = next((it for it in reversed(layers) if it.kind is Kind.WARDEN and GROUPS in it.fields), None)
    if owner is None or owner.fields[GROUPS] is None:
        return []
    with within(owner.place(GROUPS), owner.source):
        items = convert(owner.fields[GROUPS], list[object])
        if len(items) > _MOST_GROUPS:
            raise InputError(f"there are more than {_MOST_GROUPS} groups", remedy="join some")
    groups: dict[str, NodeGroup] = {}
    for index, item in enumerate(items):
        with within(place := f"{owner.place(GROUPS)}[{index}]", owner.source):
            name, selector, settings = _read_group(convert(item, dict[str, object]))
            if name in groups:
                raise InputError(f"there is already a group {name}", remedy="rename one", place="name")
        groups[name] = NodeGroup(
            name, selector, Layer(Kind.WARDEN, settings, owner.source, f"{place}.settings")
        )
    return list(groups.values())


def _read_group(item: Mapping[str, object]) -> tuple[str, dict[str, str], dict[str, object]]:
    for key in (key for key in item if key not in _KEYS):
        near = did_you_mean(key, _KEYS)
        remedy = f"did you mean {near}?" if near else "a group has a name, a nodeSelector and settings"
        raise InputError("a group has no such key", remedy=remedy, place=key[:80])
    name = "" if item.get("name") is None else convert(item["name"], str, "name")
    if not _VALUE.fullmatch(name):
        problem = f"{shown(name)} cannot name a group" if name else "the group has no name"
        raise InputError(problem, remedy=_WORD_REMEDY, place="name")
    with within("nodeSelector"):
        selector = _read_selector(convert(item.get("nodeSelector") or {}, dict[str, object]))
    given = item.get("settings")
    settings = {} if given is None else convert(given, dict[str, object], "settings")
    if GROUPS in settings:
        raise InputError("groups do not nest", remedy="move them to the top", place=f"settings.{GROUPS}")
    return name, selector, settings


def _read_selector(labels: Mapping[str, object]) -> dict[str, str]:
    if not labels:
        remedy = "write `LABEL: VALUE` lines; settings for all nodes go at the top"
        raise InputError("the group names no label", remedy=remedy)
    selector = {}
    for label, given in labels.items():
        if not _LABEL.fullmatch(label) or isinstance(given, dict | list):
            raise InputError(f"{shown(label)} is not a label", remedy="write `LABEL: VALUE` lines")
        selector[label] = value = convert(given, str, label)
        if value and not _VALUE.fullmatch(value):
            raise InputError(f"no label can be {shown(value)}", remedy=_WORD_REMEDY, place=label)
    return selector


def group_with_labels(groups: Sequence[NodeGroup], labels: Mapping[str, str]) -> NodeGroup | None:
    matching = [group for group in groups if group.selector.items() <= labels.items()]
    if len(matching) > 1:
        raise InputError(
            f"this node's labels match the groups {' and '.join(group.name for group in matching)}",
            remedy="change its labels or their selectors, so that at most one does",
            source=matching[0].layer.source,
        )
    return next(iter(matching), None)


def group_named(groups: Sequence[NodeGroup], name: str) -> NodeGroup:
    for group in groups:
        if group.name == name:
            return group
    names = ", ".join(group.name for group in groups)
    remedy = f"choose from {names}" if groups else f"give settings that have {GROUPS}"
    raise InputError(f"there is no group {shown(name)}", remedy=remedy)
