"""Reads a node once, into `Facts`, and notes what could not be seen. Nothing here writes or judges."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from cpuwarden.config import (
    KubeletSettings,
    load_kubelet_settings,
    settings_from_fields,
)
from cpuwarden.config.layers import Kind
from cpuwarden.config.load import DEFAULT_ROOT_DIR
from cpuwarden.config.sources import Sources
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.doctor.cgroups import read_cgroups
from cpuwarden.doctor.facts import (
    FACTS_PATH,
    Config,
    Facts,
    Kubelet,
    Process,
    Source,
    StateFile,
    UnknownError,
    Warden,
    checkpoint_path,
    config_facts,
    parse_facts,
    require_access,
)
from cpuwarden.doctor.processes import (
    read_interrupts,
    read_processes,
)
from cpuwarden.doctor.runtime import read_runtime
from cpuwarden.doctor.warden import StateDirs, find_warden, load_warden_config
from cpuwarden.formats.documents import load_documents
from cpuwarden.kubelet.checkpoint import UnknownFormatError, parse_checkpoint
from cpuwarden.kubelet.discovery import UNIT_FOLDERS, find_kubelet
from cpuwarden.linux.filetree import FileTree, FolderTree
from cpuwarden.machine.load import Machine

_KUBEADM_CONFIG = f"{DEFAULT_ROOT_DIR}/config.yaml"
_ONLY_TOPOLOGY = "this description of the machine has only its topology"
_PREPARES = re.compile(r"^ExecStartPre=.*cpuwarden agent .*--prepare", re.MULTILINE)
_LIMITS_CPUS = re.compile(r"nosmt|smt=|smt-enabled=|maxcpus=|nr_cpus=|l1tf=full")

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class GivenSettings:
    kubelet: Kubelet | None
    warden: Config | None
    warden_paths: Sequence[Path] = ()


def load_given(paths: Sequence[Path], tree: FileTree | None) -> GivenSettings:
    """A WardenConfiguration speaks for cpuwarden, and anything else for the kubelet."""
    ours = [path for path in paths if _is_warden_configuration(path)]
    theirs = [path for path in paths if path not in ours]
    root = tree.root if isinstance(tree, FolderTree) else Path("/")
    return GivenSettings(
        kubelet=_kubelet_facts(load_kubelet_settings(theirs, root=root)) if theirs else None,
        warden=load_warden_config(ours) if ours else None,
        warden_paths=ours,
    )


def _kubelet_facts(found: KubeletSettings) -> Kubelet:
    return Kubelet(config_facts(found), found.root_dir)


def _is_warden_configuration(path: Path) -> bool:
    # A pipe can be read only once, and what comes through one is the kubelet's, as from /configz.
    if not (path.is_file() or path.is_dir()):
        return False
    sources = Sources(Path("/"))
    sources.add_paths([path])
    return {layer.kind for layer in sources.layers} == {Kind.WARDEN}


def read_kubelet(tree: FileTree) -> Kubelet | None:
    if not isinstance(tree, FolderTree):
        return _kubelet_in_archive(tree)
    try:
        found = find_kubelet(None, tree.root)
    except InputError as error:
        if "cannot be read" in error.problem:
            raise UnknownError(f"{error.source}: {error.problem}; run as root, or give --config") from error
        raise
    if found is None:
        require_access(tree, _KUBEADM_CONFIG)
        return None
    return _kubelet_facts(found)


def read_checkpoint(tree: FileTree, kubelet: Kubelet | None) -> StateFile | None:
    path = checkpoint_path(kubelet)
    require_access(tree, path)
    text = tree.read(path)
    try:
        return None if text is None else StateFile(path, parse_checkpoint(text, path))
    except UnknownFormatError as error:
        raise UnknownError(str(error)) from error
    except InputError:
        return StateFile(path, None)


def _is_prepared(tree: FileTree) -> bool:
    """Whether the kubelet's unit runs `agent --prepare` before each start."""
    folders = [f"{folder}/kubelet.service.d" for folder in UNIT_FOLDERS]
    drop_ins = (
        f"{folder}/{name}" for folder in folders for name in tree.names(folder) if name.endswith(".conf")
    )
    return any(_PREPARES.search(tree.read(path) or "") for path in drop_ins)


def _kubelet_in_archive(tree: FileTree) -> Kubelet | None:
    """For an archive that someone made by hand; `capture` records what it found on the node itself."""
    documents = load_documents(tree.read(_KUBEADM_CONFIG) or "", _KUBEADM_CONFIG)
    if not documents or not isinstance(documents[0], dict):
        return None
    return Kubelet(config_facts(settings_from_fields(documents[0], _KUBEADM_CONFIG)), DEFAULT_ROOT_DIR)


def gather(machine: Machine, config: Sequence[Path] = (), state_dirs: StateDirs | None = None) -> Facts:
    """Settings in `config` stand in for those that the node has."""
    given = load_given(config, machine.tree)
    if machine.tree is None:
        facts = Facts(gaps={source: _ONLY_TOPOLOGY for source in Source if source is not Source.KUBELET})
    elif (captured := machine.tree.read(FACTS_PATH)) is not None:
        facts = parse_facts(captured)
    else:
        return _read_node(machine.tree, machine.topology.offline, given, state_dirs or StateDirs())
    if given.kubelet:
        facts = replace(facts, kubelet=given.kubelet, kubelet_problem=None)
    return replace(facts, warden=_with_given(facts.warden, given))


def _read_node(tree: FileTree, offline: CpuSet, given: GivenSettings, state_dirs: StateDirs) -> Facts:
    gaps: dict[Source, str] = {}

    def attempt(source: Source, read: Callable[[], _Fact]) -> _Fact | None:
        try:
            return read()
        except UnknownError as error:
            gaps[source] = str(error)
            return None

    kubelet, problem = given.kubelet, None
    try:
        kubelet = kubelet or attempt(Source.KUBELET, lambda: read_kubelet(tree))
    except InputError as error:
        problem, gaps[Source.KUBELET] = str(error), "the kubelet's settings are not valid"
    processes = attempt(Source.PROCESSES, lambda: read_processes(tree))
    warden = _with_given(
        attempt(Source.WARDEN, lambda: find_warden(tree, processes or [], state_dirs)), given
    )
    return Facts(
        kubelet=kubelet,
        kubelet_problem=problem,
        checkpoint=attempt(Source.CHECKPOINT, lambda: read_checkpoint(tree, kubelet)),
        warden=warden,
        runtime=attempt(Source.RUNTIME, lambda: read_runtime(tree, processes or [], kubelet)),
        cgroups=attempt(Source.CGROUPS, lambda: read_cgroups(tree, kubelet, warden, processes or [])),
        processes=processes,
        interrupts=read_interrupts(tree),
        systemd=_has_systemd(tree, processes),
        returning_cpus=_returning_cpus(tree, offline),
        prepared=_is_prepared(tree),
        gaps=gaps,
    )


def _with_given(found: Warden | None, given: GivenSettings) -> Warden | None:
    if given.warden is None:
        return found
    config = given.warden
    if found and found.status:
        # The given file may lack the running agent's group, and then says that it gives the common settings.
        with suppress(InputError):
            config = load_warden_config(given.warden_paths, found.status.group or "")
    return replace(found or Warden(), config=config)


def _has_systemd(tree: FileTree, processes: Sequence[Process] | None) -> bool | None:
    if tree.exists("/run/systemd/system"):
        return True
    # In a container, the first process can be this one, which is not listed.
    return next((process.name == "systemd" for process in processes or () if process.pid == 1), None)


def _returning_cpus(tree: FileTree, offline: CpuSet) -> CpuSet:
    arguments = tree.read("/proc/cmdline")
    return NO_CPUS if arguments is None or _LIMITS_CPUS.search(arguments) else offline
