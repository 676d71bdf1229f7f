"""Two things about containerd or CRI-O: its cgroup driver, and whether NRI is on."""

import fnmatch
import posixpath
import tomllib
from collections.abc import Iterator, Mapping, Sequence

from cpuwarden.core.settings import CgroupDriver
from cpuwarden.doctor.facts import Kubelet, Process, Runtime, UnknownError
from cpuwarden.doctor.gather.managers import require_access
from cpuwarden.doctor.gather.processes import command_line, option_values
from cpuwarden.linux.filetree import FileTree

_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
_CRIO_CONFIG = "/etc/crio/crio.conf"
_NRI_SOCKET = "/run/nri/nri.sock"
# The CRI plugin's name in versions 3, 2 and 1 of containerd's file.
_CRI_PLUGINS = ("io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri", "cri")

_Tables = Sequence[Mapping[str, object]]


def read_runtime(tree: FileTree, processes: Sequence[Process], kubelet: Kubelet | None) -> Runtime:
    endpoint = str(kubelet.config.fields.get("containerRuntimeEndpoint", "")) if kubelet else ""
    if "docker" in endpoint:
        raise UnknownError("the runtime is Docker, whose settings are not read")
    # A pod can run a runtime of its own.
    on_host = {process.name: process for process in reversed(processes) if "kubepods" not in process.cgroup}
    if "crio" in endpoint or (not endpoint and "crio" in on_host and "containerd" not in on_host):
        return _crio(tree, command_line(tree, on_host["crio"]) if "crio" in on_host else [])
    if "containerd" in on_host:
        return _containerd(tree, _containerd_config(tree, processes))
    if tree.exists(_CONTAINERD_CONFIG):
        return _containerd(tree, _CONTAINERD_CONFIG)
    if tree.exists(posixpath.dirname(_CRIO_CONFIG)):
        return _crio(tree, [])
    raise UnknownError("neither containerd nor CRI-O was found")


def _containerd_config(tree: FileTree, processes: Sequence[Process]) -> str:
    running = [it for it in processes if it.name == "containerd" and "kubepods" not in it.cgroup]
    named = {next(option_values(command_line(tree, it), "--config", "-c"), None) for it in running}
    if len(named) > 1:
        raise UnknownError("several containerds run, with different settings")
    if named == {None} and "k3s" in running[0].cgroup:
        raise UnknownError("k3s hides which settings its containerd runs with")
    return named.pop() or _CONTAINERD_CONFIG


def _containerd(tree: FileTree, path: str) -> Runtime:
    main = _load(tree, path)
    tables = [main, *(_load(tree, imported) for imported in _imports(tree, path, main))]
    uses_systemd = False
    for plugin in _CRI_PLUGINS:
        section = ("plugins", plugin, "containerd")
        handler = str(_lookup(tables, *section, "default_runtime_name") or "runc")
        uses_systemd |= _lookup(tables, *section, "runtimes", handler, "options", "SystemdCgroup") is True
    disabled = _lookup(tables, "plugins", "io.containerd.nri.v1.nri", "disable")
    # containerd 2 has NRI on by default, and only it reads version 3.
    enabled = not disabled if isinstance(disabled, bool) else main.get("version") == 3 or _nri_listens(tree)
    return Runtime(
        "containerd", path, CgroupDriver.SYSTEMD if uses_systemd else CgroupDriver.CGROUPFS, enabled
    )


def _crio(tree: FileTree, argv: Sequence[str]) -> Runtime:
    folder = f"{_CRIO_CONFIG}.d"
    require_access(tree, folder)
    tables = [
        _load(tree, path) for path in (_CRIO_CONFIG, *(f"{folder}/{name}" for name in tree.names(folder)))
    ]
    manager = next(
        option_values(argv, "--cgroup-manager"), _lookup(tables, "crio", "runtime", "cgroup_manager")
    )
    driver = CgroupDriver.CGROUPFS if manager == "cgroupfs" else CgroupDriver.SYSTEMD
    enabled = _lookup(tables, "crio", "nri", "enable_nri")
    return Runtime(
        "CRI-O", _CRIO_CONFIG, driver, enabled if isinstance(enabled, bool) else _nri_listens(tree)
    )


def _nri_listens(tree: FileTree) -> bool | None:
    return None if tree.forbidden(_NRI_SOCKET) else tree.exists(_NRI_SOCKET)


def _load(tree: FileTree, path: str) -> Mapping[str, object]:
    require_access(tree, path)
    try:
        return tomllib.loads(tree.read(path) or "")
    except (ValueError, RecursionError) as error:
        # The parser's own message could quote a registry's password.
        raise UnknownError(f"{path} is not valid TOML") from error


def _imports(tree: FileTree, path: str, main: Mapping[str, object]) -> Iterator[str]:
    patterns = main.get("imports")
    for pattern in patterns if isinstance(patterns, list) else ():
        folder, name = posixpath.split(posixpath.join(posixpath.dirname(path), str(pattern)))
        require_access(tree, folder)
        yield from (f"{folder}/{match}" for match in fnmatch.filter(tree.names(folder), name))


def _lookup(tables: _Tables, *keys: str) -> object:
    """The value in the last file that has one."""
    for table in reversed(tables):
        value: object = table
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None
