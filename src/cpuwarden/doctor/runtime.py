"""How containerd or CRI-O is set up: its cgroup driver, and whether NRI is on."""

import fnmatch
import posixpath
import tomllib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cpuwarden.core.settings import CgroupDriver
from cpuwarden.doctor.facts import Kubelet, Process, Runtime, UnknownError, require_access
from cpuwarden.doctor.processes import command_line, option_values
from cpuwarden.linux.filetree import FileTree

_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
_CRIO_CONFIG = "/etc/crio/crio.conf"
_NRI_SOCKET = "/run/nri/nri.sock"
# Through a link to its own folder, an import could lead on for ever.
_MOST_FILES = 256
# The CRI plugin's name in versions 3 and later, 2 and 1 of containerd's file.
_CRI_PLUGINS = ("io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri", "cri")

_Tables = Sequence[Mapping[str, object]]


def read_runtime(tree: FileTree, processes: Sequence[Process], kubelet: Kubelet | None) -> Runtime:
    endpoint = str(kubelet.config.fields.get("containerRuntimeEndpoint", "")) if kubelet else ""
    if "docker" in endpoint:
        raise UnknownError("the runtime is Docker, whose settings are not read")
    crios, containerds = (_command_lines(tree, processes, name) for name in ("crio", "containerd"))
    if "crio" in endpoint or (not endpoint and crios and not containerds):
        _require_in_sight(tree, crios, posixpath.dirname(_CRIO_CONFIG))
        return _crio(tree, next(iter(crios.values()), []))
    if containerds:
        path = _containerd_config(containerds)
        _require_in_sight(tree, containerds, path)
        return _containerd(tree, path)
    if tree.exists(_CONTAINERD_CONFIG):
        return _containerd(tree, _CONTAINERD_CONFIG)
    if tree.exists(posixpath.dirname(_CRIO_CONFIG)):
        return _crio(tree, [])
    raise UnknownError("neither containerd nor CRI-O was found")


def _require_in_sight(tree: FileTree, runtimes: Iterable[Process], path: str) -> None:
    """A missing file means the defaults, unless it is missing only from the container that this runs in."""
    if not tree.exists(path) and any(tree.exists(f"/proc/{each.pid}/root{path}") for each in runtimes):
        raise UnknownError(f"{path} is outside this container; name the host's files with --machine")


def _command_lines(tree: FileTree, processes: Sequence[Process], name: str) -> dict[Process, list[str]]:
    """On the host only, since a pod can run a runtime of its own."""
    return {each: command_line(tree, each) for each in processes if each.name == name and not each.in_pod}


def _containerd_config(running: Mapping[Process, Sequence[str]]) -> str:
    named = {next(option_values(argv, "--config", "-c"), None) for argv in running.values()}
    if len(named) > 1:
        raise UnknownError("several containerds run, with different settings")
    if named == {None} and any("k3s" in process.cgroup for process in running):
        raise UnknownError("k3s hides which settings its containerd runs with")
    return named.pop() or _CONTAINERD_CONFIG


def _containerd(tree: FileTree, path: str) -> Runtime:
    tables = _load_with_imports(tree, path)
    uses_systemd = False
    for plugin in _CRI_PLUGINS:
        section = ("plugins", plugin, "containerd")
        handler = str(_lookup(tables, *section, "default_runtime_name") or "runc")
        uses_systemd |= _lookup(tables, *section, "runtimes", handler, "options", "SystemdCgroup") is True
    disabled = _lookup(tables, "plugins", "io.containerd.nri.v1.nri", "disable")
    # containerd 2 has NRI on by default, and only it reads version 3 and later.
    version = tables[0].get("version")
    on_by_default = isinstance(version, int) and version >= 3
    enabled = not disabled if isinstance(disabled, bool) else on_by_default or _nri_listens(tree)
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


def _load_with_imports(tree: FileTree, path: str) -> _Tables:
    """In containerd's order: each file once, and a file's imports after all that were named before them."""
    tables: dict[str, Mapping[str, object]] = {}
    pending = deque([path])
    while pending and len(tables) < _MOST_FILES:
        if (current := posixpath.normpath(pending.popleft())) not in tables:
            tables[current] = _load(tree, current)
            pending += _imports(tree, current, tables[current])
    return list(tables.values())


def _imports(tree: FileTree, path: str, table: Mapping[str, object]) -> Iterator[str]:
    patterns = table.get("imports")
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
