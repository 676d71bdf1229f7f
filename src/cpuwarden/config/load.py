"""Settings as each command takes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cpuwarden.config.checks import (
    RESERVED_CGROUPS,
    LookAlike,
    kubelet_objections,
    refuse_unknown_keys,
    release_objections,
)
from cpuwarden.config.groups import NodeGroup, group_named, group_with_labels, read_groups
from cpuwarden.config.layers import Kind, Layer, Merged, conflict, merge, to_settings
from cpuwarden.config.sources import CONFIGZ, Sources
from cpuwarden.config.table import KNOWN_OPTIONS, NUMA_OPTIONS, OPTIONS, POLICY, SETTINGS, Agent, text_list
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CpuPolicy, PolicyOption, Settings
from cpuwarden.formats.state import SavedSettings
from cpuwarden.formats.values import did_you_mean, dig, shown

DEFAULT_ROOT_DIR = "/var/lib/kubelet"


@dataclass(frozen=True)
class LoadedSettings:
    """Settings, and what was learnt while reading them."""

    settings: Settings
    warnings: tuple[str, ...] = ()
    """Ready to print; they include the look-alikes."""
    files: tuple[Path, ...] = ()
    """Every file and directory that was read."""
    missing: tuple[Path, ...] = ()
    """Files that a flag or a unit names and that are not there, so that `settings` is only a guess."""
    doubt: InputError | None = None
    """Why the policy may not be the `none` that a kubelet's settings leave it at."""
    lookalikes: tuple[LookAlike, ...] = ()
    objections: tuple[InputError, ...] = ()
    """Why a stock kubelet would not start on these settings, whatever the machine."""
    release_objections: tuple[InputError, ...] = ()
    """Flags, gates and options that stop kubelet 1.34, though another release may know them."""
    fields: Mapping[str, object] = field(default_factory=dict)
    """The known settings that were given, merged but not parsed, by their names in a file."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """The file that last set each of `fields`."""
    group: str | None = None
    """The one of `nodeGroups` whose settings these include."""

    @property
    def memory_policy(self) -> str:
        """`memoryManagerPolicy`, such as `None` or `Static`."""
        return str(self.fields.get("memoryManagerPolicy") or "None")

    @property
    def reserved_cgroups(self) -> tuple[str, ...]:
        """`kubeReservedCgroup` and `systemReservedCgroup`, where `enforceNodeAllocatable` enforces them."""
        listed = text_list(self.fields.get("enforceNodeAllocatable", []))
        enforced = {key.removesuffix("-compressible") for key in listed}
        cgroups = (self.fields.get(name) for name, key in RESERVED_CGROUPS.items() if key in enforced)
        return tuple(map(str, filter(None, cgroups)))


@dataclass(frozen=True)
class KubeletSettings(LoadedSettings):
    """The paths here are as the kubelet sees them, not under the root."""

    root_dir: str = DEFAULT_ROOT_DIR
    kubeconfig: str | None = None
    node_name: str | None = None
    """From `--hostname-override`."""


def load_settings(
    paths: Sequence[Path], *, root: Path = Path("/"), group: str | None = None
) -> LoadedSettings:
    """For `run` and `plan`. Later paths win. `group` is a name, or empty for a node known to be in none."""
    sources = Sources(root)
    sources.add_paths(paths)
    kubelets = [layer for layer in sources.layers if layer.kind is not Kind.WARDEN]
    policy, groups = CpuPolicy.NONE if kubelets else CpuPolicy.STATIC, read_groups(sources.layers)
    loaded = _load(sources, policy)
    if error := next(_faults(groups, sources, policy), None):
        raise error
    if group:
        loaded = _load(sources, policy, group_named(groups, group))
    elif groups and group is None:
        names = ", ".join(each.name for each in groups)
        notice = (
            f"{groups[0].layer.source}: only the common settings are used, not those of the groups {names}"
        )
        loaded = replace(loaded, warnings=(*loaded.warnings, notice))
    if not kubelets or loaded.fields.get("cpuManagerPolicy"):
        return loaded
    notice = (
        f"{kubelets[0].source} sets no cpuManagerPolicy, so the policy is none and nothing is pinned; "
        "set cpuManagerPolicy: static"
    )
    has_file = any(layer.kind is Kind.KUBELET for layer in kubelets)
    if not has_file:
        notice += f", or if the node has more settings than these flags, {CONFIGZ}"
    doubts = sources.stray_policies + ([] if has_file else sources.absent)
    for flag in (each for each in loaded.lookalikes if each.meant == f"--{SETTINGS[POLICY].flag}"):
        doubts.append(InputError(f"{shown(flag.key)} is misspelt or cut", remedy=CONFIGZ, source=flag.source))
    return replace(loaded, warnings=(*loaded.warnings, notice), doubt=next(iter(doubts), None))


def load_kubelet_settings(
    paths: Sequence[Path] = (),
    argv: Sequence[str] = (),
    *,
    root: Path = Path("/"),
    source: str = "the kubelet's command line",
) -> KubeletSettings:
    """What a kubelet runs with. `paths` are opened as given, and `argv` wins over them."""
    sources = Sources(root, of_a_kubelet=True)
    sources.add_paths(paths)
    if argv:
        sources.add_command_line(argv, source)
    flags = sources.other_flags
    return KubeletSettings(
        **vars(_load(sources, CpuPolicy.NONE)),
        root_dir=flags.get("root-dir") or DEFAULT_ROOT_DIR,
        kubeconfig=flags.get("kubeconfig") or None,
        node_name=flags.get("hostname-override", "").strip().lower() or None,
    )


def load_agent_settings(
    kubelet: KubeletSettings,
    paths: Sequence[Path],
    *,
    remembered_options: frozenset[PolicyOption] = frozenset(),
    labels: Callable[[], Mapping[str, str]] = dict,
) -> LoadedSettings:
    """`labels` gives the node's, and is called only if the settings have groups."""
    sources = Sources(Path("/"))
    sources.add_paths(paths)
    if theirs := next((layer for layer in sources.layers if layer.kind is not Kind.WARDEN), None):
        remedy = "give the kubelet's with --kubelet-config, and the agent's own as a WardenConfiguration"
        raise InputError(
            "these are a kubelet's settings, not the agent's", remedy=remedy, source=theirs.source
        )
    ours = _load(sources, CpuPolicy.STATIC)
    if groups := read_groups(sources.layers):
        ours = _load(sources, CpuPolicy.STATIC, group_with_labels(groups, labels()))
        # A mistake in one group's settings does not hold up the nodes of the others.
        ours = replace(ours, warnings=(*ours.warnings, *map(str, _faults(groups, sources, CpuPolicy.STATIC))))
    return beside_kubelet(kubelet, ours, remembered_options)


def restore_settings(saved: SavedSettings) -> LoadedSettings:
    sources = Sources(Path("/"))
    sources.add_layer(Layer(Kind.WARDEN, saved.fields, "the agent's settings"))
    return replace(_load(sources, CpuPolicy.STATIC), group=saved.group)


def beside_kubelet(
    kubelet: KubeletSettings, ours: LoadedSettings, remembered_options: frozenset[PolicyOption]
) -> LoadedSettings:
    """What the kubelet acts on is the kubelet's, and so is the way to place CPUs where ours leave it out.

    A kubelet under the none policy can have no options, so `remembered_options` stand in for them.
    """
    taken: dict[str, Any] = {}
    warnings = [*kubelet.warnings, *ours.warnings]
    for name, setting in SETTINGS.items():
        if setting.attribute is None or setting.agent is Agent.OURS:
            continue
        if setting.agent is Agent.OURS_OR_KUBELETS and ours.fields.get(name):
            continue
        taken[setting.attribute] = getattr(kubelet.settings, setting.attribute)
        if (
            ours.fields.get(name, "") != ""
            and getattr(ours.settings, setting.attribute) != taken[setting.attribute]
        ):
            warnings.append(
                f"{ours.origins[name]}: {name} is ignored: the agent takes the kubelet's; set it there"
            )
    if NUMA_OPTIONS not in ours.fields:
        taken["prefer_closest_numa_nodes"] = kubelet.settings.prefer_closest_numa_nodes
        taken["max_numa_nodes"] = kubelet.settings.max_numa_nodes
    inherited = kubelet.settings.options
    if kubelet.settings.policy is CpuPolicy.NONE:
        inherited = remembered_options
    if ours.settings.policy is CpuPolicy.NONE:
        warnings.append(f"{ours.origins[POLICY]} sets the agent's own {POLICY} to none, so nothing is pinned")
    elif OPTIONS not in ours.fields:
        taken["options"] = inherited
    elif lost := sorted(inherited - dig(ours.fields, OPTIONS).keys()):
        warnings.append(f"{ours.origins[OPTIONS]}: {OPTIONS} leaves out the kubelet's {', '.join(lost)}")
    settings = replace(ours.settings, given=True, **taken)
    # Each file is sound by itself, and the agent must start.
    if found := conflict(settings):
        warnings.append(f"{found}, so it is switched off")
        settings = replace(settings, options=settings.options - {PolicyOption.ALIGN_BY_SOCKET})
    return replace(
        ours, settings=settings, warnings=tuple(dict.fromkeys(warnings)), files=kubelet.files + ours.files
    )


def settings_from_fields(fields: Mapping[str, object], source: str = "settings") -> LoadedSettings:
    """The fields of a KubeletConfiguration that is already in memory."""
    sources = Sources(Path("/"), of_a_kubelet=True)
    sources.add_layer(Layer(Kind.KUBELET, fields, source))
    return _load(sources, CpuPolicy.NONE)


def _faults(groups: Sequence[NodeGroup], sources: Sources, default_policy: CpuPolicy) -> Iterator[InputError]:
    for group in groups:
        try:
            _load(sources, default_policy, group)
        except InputError as error:
            yield error


def _load(sources: Sources, default_policy: CpuPolicy, group: NodeGroup | None = None) -> LoadedSettings:
    if group:
        refuse_unknown_keys(group.layer)
    merged = merge([*sources.layers, group.layer] if group else sources.layers)
    unknown = dict(_drop_unknown_options(merged) if sources.of_a_kubelet else ())
    settings, warnings = to_settings(merged, default_policy)
    given = {name: value for name, value in merged.fields.items() if name in merged.writers}
    return LoadedSettings(
        settings=replace(settings, given=bool(sources.layers)),
        warnings=(*sources.warnings, *map(str, (*sources.lookalikes, *unknown)), *warnings),
        files=tuple(dict.fromkeys(sources.files)),
        missing=tuple(sources.missing),
        lookalikes=tuple(sources.lookalikes),
        objections=(*filter(unknown.get, unknown), *kubelet_objections(merged, settings)),
        release_objections=(*unknown, *release_objections(merged, sources.flag_sources)),
        fields=given,
        origins={name: merged.origin(name).source for name in given},
        group=group.name if group else None,
    )


def _drop_unknown_options(merged: Merged) -> Iterator[tuple[InputError, bool]]:
    """A newer kubelet has more options. The flag marks a likely typo, which stops any kubelet."""
    for name, known in KNOWN_OPTIONS.items():
        listed = dig(merged.fields, name)
        # With no topology policy the kubelet does not read that policy's options.
        unread = name == NUMA_OPTIONS and merged.fields.get("topologyManagerPolicy") in (None, "", "none")
        for option in [option for option in listed if option not in known and not unread]:
            del listed[option]
            near = did_you_mean(option, known)
            remedy = f"did you mean {near}?" if near else "it is passed over, so CPUs may be chosen otherwise"
            yield merged.origin(name, option).error(name, f"{shown(option)} is not known", remedy), bool(near)
