"""Follows paths, directories and flags to the layers that they stand for.

Installers wrap the kubelet's settings in formats of their own, which are not read here. So that none is
taken for a kubelet with default settings, a CPU setting that a file mentions must be one that was read.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from cpuwarden.config import flags, scripts
from cpuwarden.config.checks import LookAlike, refuse_unknown_keys, similar_flags, similar_keys
from cpuwarden.config.layers import Kind, Layer
from cpuwarden.config.table import BY_FLAG, NUMA_OPTIONS, OPTIONS, POLICY, SETTINGS
from cpuwarden.core.errors import InputError
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import list_directory, read_input, source_name
from cpuwarden.formats.values import convert, did_you_mean, dig, odd_character, shown, within
from cpuwarden.linux.filetree import under_root

CONFIGZ = (
    "give what the kubelet runs with: the output of `kubectl get --raw /api/v1/nodes/NODE/proxy/configz`"
)

_KINDS = {
    "KubeletConfiguration": (Kind.KUBELET, "kubelet.config.k8s.io/v1beta1"),
    "WardenConfiguration": (Kind.WARDEN, "cpuwarden/v1"),
}
# Without one, `kube-reserved` is an item of enforceNodeAllocatable.
_WITH_A_VALUE = r"""(?=["']?\s?[:=]|\s+["']?\w+=|",\s"value)"""
# In any case and with any punctuation, since each installer has its own spelling.
_MENTIONS = {
    OPTIONS: "cpu manager policy options",
    POLICY: "cpu manager policy|PerformanceProfile",
    NUMA_OPTIONS: "topology manager policy options",
    "topologyManagerPolicy": "topology manager policy",
    "topologyManagerScope": "topology manager scope",
    "reservedSystemCPUs": "reserved (?:system )?cpus",
    "kubeReserved": f"kube reserved{_WITH_A_VALUE}",
    "systemReserved": f"system reserved{_WITH_A_VALUE}",
}
_NOT_A_GATE = "(?-i:(?!(?:CPU|Topology)ManagerPolicy(?:Alpha|Beta)?Options))"
_ANY = "|".join(f"(?P<{name}>{words.replace(' ', '[-_.]?')})" for name, words in _MENTIONS.items())
_MENTION = re.compile(f"{_NOT_A_GATE}(?:{_ANY})", re.IGNORECASE)
_UNFILLED = re.compile(f"--({'|'.join(BY_FLAG)})=.*([$`]|{{[{{%]| --|@\\w+:)")
_CUT_SHORT = re.compile(r"--[^<]*(>|\N{HORIZONTAL ELLIPSIS}|\.\.\.)$")
_OUR_KINDS = re.compile("|".join(_KINDS) + '|"kubeletconfig"')
_NOT_A_PLAIN_COMMAND = re.compile(r"^[ \t]*(if|case|function|sed)\s|\|\| *\w+=|&& *\w+=", re.MULTILINE)


class Sources:
    """Collects layers, lowest first. Paths that a flag or a unit names are looked up under `root`."""

    def __init__(self, root: Path, *, of_a_kubelet: bool = False) -> None:
        self.layers: list[Layer] = []
        self.files: list[Path] = []
        self.missing: list[Path] = []
        self.absent: list[InputError] = []
        """The files in `missing` that a whole command names."""
        self.stray_policies: list[InputError] = []
        """Mentions of the CPU policy in documents that do not set it."""
        self.warnings: list[str] = []
        self.lookalikes: list[LookAlike] = []
        self.other_flags: dict[str, str] = {}
        self.flag_sources: dict[str, str] = {}
        self.of_a_kubelet = of_a_kubelet
        """A real kubelet runs with these, so what it passes over or alone understands is no error."""
        self._root = root

    def add_paths(self, paths: Iterable[Path]) -> None:
        units: dict[str, str] = {}
        for path in paths:
            for file in self._drop_ins(path) if os.path.isdir(path) else [path]:
                text, source = self._read(file), source_name(file)
                if scripts.is_unit(text):
                    units[source] = text
                    continue
                self._add_unit(units)
                units = {}
                with within("", source):
                    if (argv := scripts.flag_file_arguments(text)) is None:
                        self._add_documents(text, source, file.parent)
                    else:
                        before = len(self.absent)
                        self._add_flags(argv, {source: text}, strict=True)
                        # It is only a part of a command, and can be tried by itself.
                        if scripts.is_environment_file(text):
                            del self.absent[before:]
        self._add_unit(units)

    def add_command_line(self, argv: Sequence[str], source: str) -> None:
        """The kubelet's order: --config, then --config-dir, then the other flags."""
        layer, other = flags.parse_command_line(argv, source)
        if config := self._target(other.get("config", ""), f"{source}: --config"):
            self._add_documents(self._read(config), str(config), Path("/", other["config"]).parent)
        if directory := self._target(other.get("config-dir", ""), f"{source}: --config-dir"):
            for file in self._drop_ins(directory):
                if target := self._target(str(file.relative_to(self._root)), f"{source}: --config-dir"):
                    self._add_documents(self._read(target), str(file), Path("/", other["config-dir"]))
        if not layer.fields and not other:
            self.warnings.append(f"{source} holds no kubelet flags")
        self.layers.append(layer)
        self.other_flags |= other
        self.flag_sources |= dict.fromkeys(other, source)
        self.lookalikes += similar_flags(other, source)

    def add_layer(self, layer: Layer) -> None:
        if layer.kind is Kind.WARDEN:
            refuse_unknown_keys(layer)
        else:
            self.lookalikes += similar_keys(layer)
        self.layers.append(layer)

    def _add_unit(self, texts: dict[str, str]) -> None:
        """A unit and the drop-ins that follow it make one command line."""
        source = " + ".join(texts)

        def read_environment_file(name: str, optional: bool) -> str:
            file = self._target(name, None if optional else f"{source}: EnvironmentFile")
            return self._read(file) if file else ""

        if texts:
            with within("", source):
                argv = scripts.unit_arguments("\n".join(texts.values()), read_environment_file)
                names = (word.partition("=")[0].replace("_", "-") for word in argv if word.startswith("--"))
                if not self.of_a_kubelet and flags.kubelet_words().keys().isdisjoint(names):
                    remedy = (
                        f"{odd}, or {CONFIGZ}" if (odd := odd_character("".join(texts.values()))) else CONFIGZ
                    )
                    raise InputError("gives the kubelet no flags", remedy=remedy)
                self._add_flags(argv, texts, strict=not self.of_a_kubelet)

    def _add_flags(self, argv: list[str], texts: dict[str, str], *, strict: bool) -> None:
        source = " + ".join(texts)
        if strict and (word := next(filter(_UNFILLED.match, argv), None)):
            raise InputError(f"{shown(word)} is not yet as the kubelet gets it", remedy=CONFIGZ)
        if strict and (word := next(filter(_CUT_SHORT.match, argv), None)):
            raise InputError(f"the command is cut short at {shown(word)}", remedy=CONFIGZ)
        given, other = flags.parse_command_line(argv, source)
        read = {name for name, value in given.fields.items() if value or name != POLICY}
        # A misspelt flag has a warning of its own.
        read |= {str(m.lastgroup) for flag in other if (m := _MENTION.match(flag)) and m.lastgroup != POLICY}
        for name, text in texts.items():
            # Which branch of a script runs is known only on the node.
            trusted = set() if _NOT_A_PLAIN_COMMAND.search(text) else read
            for number, line in enumerate(text.split("\n"), start=1):
                if line.lstrip().startswith(("#", ";", "Description=")):
                    continue
                remedy = odd_character(line) if "-" in line or "=" in line else None
                try:
                    _refuse_mention(line, trusted, name, f"line {number}", remedy)
                except InputError as error:
                    if strict:
                        raise
                    self.warnings.append(str(error))
                if remedy and "--" in line.replace("\N{EN DASH}", "--").replace("\N{EM DASH}", "--"):
                    self.warnings.append(f"{name}: line {number} is not read as it seems; {remedy}")
        self.add_command_line(argv, source)

    def _add_documents(self, text: str, source: str, directory: Path) -> None:
        try:
            documents = load_documents(text, source)
        except InputError as error:
            if error.place and not _OUR_KINDS.search(text):
                error.remedy = f"if this is an installer's file, {CONFIGZ}"
            raise
        skipped: list[object] = []
        with within("", source):
            layers = [layer for document in documents for layer in _unwrap(document, source, "", skipped)]
            if documents and not layers:
                raise _no_settings(documents)
        for other in skipped:
            _refuse_mention(json.dumps(other), set(), source, str(dig(other).get("kind", ""))[:80])
        if kinds := dict.fromkeys(shown(each.get("kind", "no kind")) for each in map(dig, skipped) if each):
            self.warnings.append(f"{source}: skipped documents of kind {', '.join(kinds)}")
        if not any(POLICY in each.fields for each in layers if isinstance(each, Layer)):
            mentions = (each for each in _MENTION.finditer(json.dumps(documents)) if each.lastgroup == POLICY)
            self.stray_policies += [_unread(match, source) for match in islice(mentions, 1)]
        if not documents:
            self.warnings.append(f"{source} is empty")
        for layer in layers:
            if isinstance(layer, list):
                read = set(flags.parse_command_line(layer, source).layer.fields)
                _refuse_mention(" ".join(layer), read, source, "kubelet-arg")
                self.add_command_line(layer, source)
                continue
            # As in the kubelet, a relative path starts from the file that holds it.
            if isinstance(pods := layer.fields.get("staticPodPath"), str) and pods and pods[0] != "/":
                layer = layer._replace(
                    fields={**layer.fields, "staticPodPath": str(directory.absolute() / pods)}
                )
            self.add_layer(layer)

    def _target(self, name: str, named_by: str | None) -> Path | None:
        if not name:
            return None
        path = under_root(self._root, name)
        # Not a pipe or a device, which could keep a reader waiting for ever.
        if os.path.isfile(path) or os.path.isdir(path):
            return path
        if named_by:
            self.missing.append(path)
            problem = f"{named_by} names {name}, which is not here, so its settings are missing"
            remedy = f"give a copy of it with an earlier --config, or {CONFIGZ}"
            self.absent.append(InputError(problem, remedy=remedy))
            self.warnings.append(str(self.absent[-1]))
        return None

    def _drop_ins(self, directory: Path) -> list[Path]:
        self.files.append(directory)
        found = list_directory(directory, recursive=True)
        for file in found:
            if file.suffix in (".yaml", ".yml", ".json"):
                self.warnings.append(f"{file} is not read: in a drop-in directory, names end in .conf")
        return [file for file in found if file.suffix == ".conf"]

    def _read(self, file: Path) -> str:
        self.files.append(file)
        return read_input(file)


def _refuse_mention(text: str, read: set[str], source: str, place: str, remedy: str | None = None) -> None:
    for match in _MENTION.finditer(text):
        if match.lastgroup not in read:
            raise _unread(match, source, place, f"{remedy}, or {CONFIGZ}" if remedy else CONFIGZ)


def _unread(mention: re.Match[str], source: str, place: str = "", remedy: str = CONFIGZ) -> InputError:
    problem = f"{shown(mention[0])} is mentioned here, in a form that is not read as a kubelet's setting"
    return InputError(problem, remedy=remedy, source=source, place=place)


def _unwrap(value: object, source: str, path: str, skipped: list[object]) -> Iterator[Layer | list[str]]:
    """The layers and command lines in a document. Whatever else it holds is added to `skipped`."""
    document, inside = dig(value), path and f"{path}."
    kind = str(document.get("kind"))
    if kind in _KINDS:
        layer_kind, api_version = _KINDS[kind]
        if (written := document.get("apiVersion")) not in (None, "", api_version):
            place = f"{inside}apiVersion"
            raise InputError(f"{shown(written)} is not known", remedy=f"write {api_version}", place=place)
        yield Layer(layer_kind, document, source, path)
    elif kind == "ConfigMap":
        for key, text in sorted(dig(document, "data").items()):
            place = f"{inside}data.{key[:80]}"
            embeds = isinstance(text, str) and any(name in text for name in _KINDS)
            for inner in load_documents(text, f"{source}: {place}") if embeds else [text]:
                # Only one level, or a ConfigMap could nest without end.
                if str(dig(inner).get("kind")) in _KINDS:
                    yield from _unwrap(inner, source, place, skipped)
                else:
                    skipped.append(inner)
    elif kind.endswith("List") and isinstance(document.get("items"), list):
        for index, item in enumerate(document["items"]):
            yield from _unwrap(item, source, f"{inside}items[{index}]", skipped)
    elif given := [document[key] for key in ("kubelet-arg", "kubelet-arg+") if document.get(key)]:
        lists = (
            [each] if isinstance(each, str) else convert(each, list[str], "kubelet-arg") for each in given
        )
        yield flags.from_kubelet_args([argument for listed in lists for argument in listed])
    else:
        # OpenShift's resource, or else the kubelet's /configz page.
        keys = ("spec", "kubeletConfig") if kind == "KubeletConfig" else ("kubeletconfig",)
        if fields := dig(document, *keys):
            yield Layer(Kind.KUBELET, fields, source, inside + ".".join(keys))
        else:
            skipped.append(value)


def _no_settings(documents: list[object]) -> InputError:
    # To YAML, a prompt and the JSON below it are one long text.
    if isinstance(text := documents[0], str) and '{"kubeletconfig"' in text:
        stray = text.partition('{"kubeletconfig"')[0].strip()
        return InputError(f"{shown(stray)} stands before the JSON", remedy=f"remove it, or {CONFIGZ}")
    for document in map(dig, documents):
        kind = str(document.get("kind") or "")
        if (near := did_you_mean(kind, (*_KINDS, "ConfigMap"))) and near != kind:
            remedy = f"did you mean {near}? If not, {CONFIGZ}"
            return InputError(f"{shown(kind)} is not known", remedy=remedy, place="kind")
        if not kind and not SETTINGS.keys().isdisjoint(document):
            remedy = (
                "add `kind: WardenConfiguration` or `kind: KubeletConfiguration`, or for an installer's file"
            )
            return InputError("the kind is missing", remedy=f"{remedy} {CONFIGZ}", place="kind")
    return InputError("holds no KubeletConfiguration or WardenConfiguration", remedy=CONFIGZ)
