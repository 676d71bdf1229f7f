"""Finds this node's kubelet, and the settings that it runs with."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cpuwarden.config import KubeletSettings, load_kubelet_settings
from cpuwarden.config.flags import named_values
from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CgroupDriver, CpuPolicy, PolicyOption
from cpuwarden.kubelet.checkpoint import FILE_NAME, parse_checkpoint
from cpuwarden.kubelet.embedded import (
    K3S_UNITS,
    MICROK8S_ARGS,
    Invocation,
    k3s_invocation,
    microk8s_invocation,
)
from cpuwarden.kubelet.sockets import find_pod_resources_socket
from cpuwarden.linux.files import short_address
from cpuwarden.linux.filetree import FolderTree, under_root
from cpuwarden.linux.procfs import read_stat

# In systemd's order of precedence.
UNIT_FOLDERS = (
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
_UNIT = "kubelet.service"
_KUBELET, _KUBELITE = "kubelet", "kubelite"
PROGRAMS = (_KUBELET, _KUBELITE, "k3s-server", "k3s-agent", "k3s")
"""The names of processes that are, or have in them, a kubelet."""
_WELL_KNOWN_FILES = (
    "/var/lib/kubelet/config.yaml",
    "/etc/kubernetes/kubelet/config.json",
    "/etc/kubernetes/kubelet/kubelet-config.json",
    "/etc/kubernetes/kubelet-config.yaml",
    "/home/kubernetes/kubelet-config.yaml",
)


@dataclass(frozen=True)
class _Process:
    pid: int
    start_ticks: int
    name: str
    argv: tuple[str, ...]


@dataclass(frozen=True)
class _Running:
    process: _Process
    settings: KubeletSettings
    last_written: Path | None
    written_ns: int | None


class KubeletFinder:
    """Cheap enough to ask on every pass."""

    def __init__(self, explicit_config: Path | None, root: Path = Path("/")) -> None:
        self.static_options: frozenset[PolicyOption] = frozenset()
        """Those last seen under the static policy. A file that has been edited for none has lost them."""
        self._explicit_config = explicit_config
        self._root = root
        self._last: _Running | None = None
        self._explicit: tuple[list[str], KubeletSettings] | None = None

    def find(self) -> KubeletSettings | None:
        """From the explicit file, else the running process, else its unit, else a well-known file."""
        if self._explicit_config:
            found: KubeletSettings | None = self._from_explicit(self._explicit_config)
        else:
            found = self._from_process() or _from_files(self._root)
        if found is None:
            return None
        if found.settings.policy is CpuPolicy.STATIC:
            self.static_options = found.settings.options
        return _with_driver_in_use(_with_policy_in_force(found, self.static_options, self._root), self._root)

    def _from_explicit(self, config: Path) -> KubeletSettings:
        if self._explicit is None or self._explicit[0] != _contents(self._explicit[1]):
            found = load_kubelet_settings([config], root=self._root)
            self._explicit = _contents(found), found
        return self._explicit[1]

    def _from_process(self) -> KubeletSettings | None:
        """A kubelet reads its files once, so its settings stand until another kubelet has started."""
        last, root = self._last, self._root
        same = last and _runs(last.process, root) and _written_ns(last.last_written) == last.written_ns
        if not same and (process := _find_process(root)):
            invocation = _invocation(process, root)
            written_ns = _written_ns(invocation.last_written)
            self._last = _Running(
                process, _settings_of(process, invocation, root), invocation.last_written, written_ns
            )
        return self._last.settings if self._last else None


def find_kubelet(explicit_config: Path | None, root: Path = Path("/")) -> KubeletSettings | None:
    return KubeletFinder(explicit_config, root).find()


def _contents(found: KubeletSettings) -> list[str]:
    """What changes when these settings' files do. Parsing them costs many times as much."""
    tree = FolderTree()
    paths = [os.path.abspath(path) for path in (*found.files, *found.missing)]
    return [tree.read(path) or "/".join(tree.names(path)) for path in paths]


def kubelet_names(kubelet: KubeletSettings) -> CgroupNames:
    return CgroupNames.for_setting(kubelet.settings.cgroup_driver, kubelet.settings.cgroup_root)


def checkpoint_file(kubelet: KubeletSettings, root: Path) -> Path:
    return under_root(root, kubelet.root_dir) / FILE_NAME


def kubelet_runs(root_dir: str, root: Path) -> bool:
    """One that is built into a program of another name shows only by its socket."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        with short_address(find_pod_resources_socket(root_dir, root)) as address:
            probe.connect(address)
        return True
    return _find_process(root) is not None


def _find_process(root: Path) -> _Process | None:
    tree = FolderTree(root)
    names = {int(pid): tree.read(f"/proc/{pid}/comm") or "" for pid in tree.names("/proc") if pid.isdigit()}
    for _, pid in sorted((PROGRAMS.index(name), pid) for pid, name in names.items() if name in PROGRAMS):
        if not _belongs_to_host(tree, pid):
            continue
        stat = read_stat(pid, root / "proc")
        argv = tuple((tree.read(f"/proc/{pid}/cmdline") or "").split("\0"))
        # Without flags it is a zombie or a wrapper. k3s shortens its command line to one text, `k3s server`.
        is_k3s = names[pid] not in (_KUBELET, _KUBELITE)
        serves = " ".join(argv).split()[1:2] in (["server"], ["agent"]) if is_k3s else len(argv) > 1
        # `kubelet --version` is someone's question.
        if stat and serves and not {"--version", "--help", "-h"} & set(argv):
            return _Process(pid, stat.start_ticks, names[pid], argv)
    return None


def _belongs_to_host(tree: FolderTree, pid: int) -> bool:
    """Anyone can name a process `kubelet`, and a pod can run a whole cluster."""
    lines = (tree.read(f"/proc/{pid}/status") or "").splitlines()
    status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
    in_pod = "kubepods" in (tree.read(f"/proc/{pid}/cgroup") or "")
    return status.get("Uid", [])[:1] == ["0"] and len(status.get("NSpid", [])) <= 1 and not in_pod


def _runs(process: _Process, root: Path) -> bool:
    stat = read_stat(process.pid, root / "proc")
    return stat is not None and stat.start_ticks == process.start_ticks and not stat.zombie


def _written_ns(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else None
    return None


def _invocation(process: _Process, root: Path) -> Invocation:
    if process.name == _KUBELET:
        return Invocation(process.argv)
    if process.name == _KUBELITE:
        named = dict(named_values(process.argv)).get("kubelet-args-file")
        return microk8s_invocation(named or MICROK8S_ARGS, root)
    # The installer can give the unit any name.
    own = re.findall(
        r"/([^/\n]+\.service)$", FolderTree(root).read(f"/proc/{process.pid}/cgroup") or "", re.M
    )
    return k3s_invocation(_unit_files(root, *own, *K3S_UNITS), root)


def _load(invocation: Invocation, root: Path) -> KubeletSettings:
    found = load_kubelet_settings(argv=invocation.argv, root=root, source=invocation.source)
    return replace(found, warnings=(*invocation.warnings, *found.warnings))


def _settings_of(process: _Process, invocation: Invocation, root: Path) -> KubeletSettings:
    # Some distributions run the kubelet in a container, with its files mounted only there.
    for files_root in (root, root / f"proc/{process.pid}/root"):
        found = _load(invocation, files_root)
        if not found.missing:
            return found
    raise InputError(
        f"the kubelet's command line names {found.missing[0].relative_to(files_root)}, which cannot be read",
        remedy="give its settings with --kubelet-config, or the host's files with --host-root",
        source=f"process {process.pid}",
    )


def _from_files(root: Path) -> KubeletSettings | None:
    # kubeadm installs the unit long before it writes the file that the unit names.
    return next((found for found in _installed(root) if not found.missing), None)


def _installed(root: Path) -> Iterator[KubeletSettings]:
    if kubelet_unit := _unit_files(root, _UNIT):
        yield load_kubelet_settings(kubelet_unit, root=root)
    if k3s_unit := _unit_files(root, *K3S_UNITS):
        yield _load(k3s_invocation(k3s_unit, root), root)
    if os.path.isfile(under_root(root, MICROK8S_ARGS)):
        yield _load(microk8s_invocation(MICROK8S_ARGS, root), root)
    for name in () if kubelet_unit else _WELL_KNOWN_FILES:
        if os.path.isfile(path := under_root(root, name)):
            yield load_kubelet_settings([path], root=root)


def _unit_files(root: Path, *names: str) -> list[Path]:
    """The first of these units, and its drop-ins, which apply by name, whatever their directory."""
    places = ((name, under_root(root, f"{directory}/{name}")) for name in names for directory in UNIT_FOLDERS)
    unit_name, unit = next((place for place in places if os.path.isfile(place[1])), ("", None))
    if unit is None:
        return []
    drop_ins: dict[str, Path] = {}
    for directory in UNIT_FOLDERS:
        for name in FolderTree(under_root(root, f"{directory}/{unit_name}.d")).names("/"):
            drop_ins.setdefault(name, under_root(root, f"{directory}/{unit_name}.d/{name}"))
    in_order = [drop_ins[name] for name in sorted(drop_ins) if name.endswith(".conf")]
    return [unit, *filter(os.path.isfile, in_order)]


def _with_policy_in_force(
    found: KubeletSettings, options: frozenset[PolicyOption], root: Path
) -> KubeletSettings:
    """A kubelet runs only with the policy in its state file, whatever its configuration says by now."""
    if found.settings.policy is CpuPolicy.STATIC:
        return found
    path = f"{found.root_dir}/{FILE_NAME}"
    text = FolderTree(under_root(root, found.root_dir)).read(FILE_NAME)
    try:
        if not text or parse_checkpoint(text, path).policy != CpuPolicy.STATIC:
            return found
    except InputError:
        return found
    warning = f"{path} still has the policy static; run `cpuwarden agent --prepare` before the kubelet"
    settings = replace(found.settings, policy=CpuPolicy.STATIC, options=options)
    return replace(found, settings=settings, warnings=(*found.warnings, warning))


def _with_driver_in_use(found: KubeletSettings, root: Path) -> KubeletSettings:
    """Since Kubernetes 1.31 a runtime that names its cgroup driver overrules the kubelet's setting."""
    tree, settings = FolderTree(root), found.settings

    def in_use(driver: CgroupDriver) -> bool:
        kubepods = CgroupNames.for_setting(driver, settings.cgroup_root).kubepods
        return any(tree.exists(f"{mount}{kubepods}") for mount in ("/sys/fs/cgroup", "/sys/fs/cgroup/cpuset"))

    drivers = [driver for driver in CgroupDriver if in_use(driver)]
    if len(drivers) != 1:
        return found
    return replace(found, settings=replace(settings, cgroup_driver=drivers[0]))
