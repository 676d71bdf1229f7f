"""The kubelet's command line."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cpuwarden.config.layers import Kind, Layer
from cpuwarden.config.table import BY_FLAG, Shape, go_boolean, go_integer
from cpuwarden.core.errors import InputError
from cpuwarden.formats.values import shown


@cache
def kubelet_words() -> Mapping[str, str]:
    """The flags and gates of kubelet 1.34. A locked gate has its value."""
    lines = Path(__file__).with_name("kubelet-1.34.txt").read_text().splitlines()
    return dict(word.partition("=")[::2] for line in lines if line[:1] != "#" for word in line.split())


class CommandLine(NamedTuple):
    layer: Layer
    other: Mapping[str, str]
    """The flags that are not settings, such as `config` and `root-dir`, by their names without dashes."""


def parse_command_line(argv: Sequence[str], source: str) -> CommandLine:
    """Words that are not flags, such as the program's name, are passed over."""
    fields: dict[str, object] = {}
    other: dict[str, str] = {}
    for flag, text in named_values(argv):
        setting = BY_FLAG.get(flag)
        if setting is None:
            other[flag] = text or ""
            continue
        try:
            value = _value(setting.shape, text)
        except InputError as error:
            raise error.located(source, f"--{flag}") from error
        earlier = fields.get(setting.name)
        if isinstance(earlier, dict) and isinstance(value, dict):
            earlier.update(value)
        elif isinstance(earlier, list) and isinstance(value, list):
            earlier.extend(value)
        else:
            fields[setting.name] = value
    return CommandLine(Layer(Kind.FLAGS, fields, source), other)


def named_values(argv: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    for position, word in enumerate(argv):
        if word == "--" or not word.startswith("--"):
            continue
        name, equals, text = word[2:].partition("=")
        flag = name.replace("_", "-")
        following = argv[position + 1] if position + 1 < len(argv) else "--"
        is_switch = flag in BY_FLAG and BY_FLAG[flag].shape is Shape.SWITCH
        if equals or flag == "kubelet-arg":
            yield flag, text if equals else following
        else:
            yield flag, None if is_switch or following.startswith("--") else following


def _value(shape: Shape, text: str | None) -> object:
    if shape is Shape.SWITCH:
        return text is None or go_boolean(text)
    if text is None:
        raise InputError("this flag has no value", remedy="write it after =")
    if shape is Shape.TEXT:
        return text
    if shape is Shape.LIST:
        return [item for item in text.split(",") if item]
    if shape is Shape.MEMORY:
        return [{"limits": _pairs(node.partition(":")[2], "=")} for node in text.split(";")]
    if shape is Shape.COUNT:
        return go_integer(text)
    pairs = _pairs(text, "<" if shape is Shape.THRESHOLDS else "=")
    return {gate: go_boolean(state) for gate, state in pairs.items()} if shape is Shape.GATES else pairs


def _pairs(text: str, separator: str) -> dict[str, str]:
    pairs = {}
    for item in filter(None, text.split(",")):
        key, found, value = item.partition(separator)
        if not found:
            raise InputError(f"{shown(item)} has no value", remedy=f"write NAME{separator}VALUE,...")
        pairs[key.strip()] = value.strip()
    return pairs


def from_kubelet_args(values: Sequence[str]) -> list[str]:
    """k3s and RKE2 take flags without their dashes. The last of a name wins, unless it is written with +=."""
    flags: dict[str, str] = {}
    for value in values:
        name, equals, text = value.lstrip("-").partition("=")
        if name.endswith(("+", "-")) and (name := name[:-1]) in flags:
            text = f"{flags[name]},{text}"
        flags[name] = text if equals else "true"
    return [f"--{name}={text}" for name, text in flags.items()]
