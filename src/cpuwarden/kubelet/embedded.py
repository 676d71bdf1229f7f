"""The flags of a kubelet that is built into another program, and so has no command line of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import NamedTuple

from cpuwarden.config import flags, scripts
from cpuwarden.core.errors import InputError
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import read_input
from cpuwarden.formats.values import convert, dig
from cpuwarden.linux.filetree import FolderTree, under_root

MICROK8S_ARGS = f"{scripts.SNAP_VARIABLES['SNAP_DATA']}/args/kubelet"
K3S_UNITS = ("k3s.service", "k3s-agent.service")

_K3S_CONFIG = "/etc/rancher/k3s/config.yaml"
_K3S_DATA_DIR = "/var/lib/rancher/k3s"
_K3S_ENDPOINT = "unix:///run/k3s/containerd/containerd.sock"
_K3S_KEYS = ("kubelet-arg", "data-dir", "container-runtime-endpoint")
_K3S_SHORT = {"-c": "--config", "-d": "--data-dir"}


class Invocation(NamedTuple):
    argv: Sequence[str]
    source: str = "the kubelet's command line"
    last_written: Path | None = None
    """A file that the program writes some time after it has started, just before it starts its kubelet."""
    warnings: tuple[str, ...] = ()


def microk8s_invocation(args_file: str, root: Path) -> Invocation:
    """kubelite drops every quote, splits at blanks, and fills in the snap's variables."""
    path = under_root(root, args_file)
    if not os.path.isfile(path):
        raise InputError(
            f"MicroK8s' {args_file} cannot be read", remedy="give the host's files with --host-root"
        )
    lines = (line for line in read_input(path).splitlines() if not line.lstrip().startswith("#"))
    words = re.sub("[\"']", "", " ".join(lines)).split()
    return Invocation([Template(word).safe_substitute(scripts.SNAP_VARIABLES) for word in words], str(path))


def k3s_invocation(unit_files: Sequence[Path], root: Path) -> Invocation:
    """k3s erases its own command line, since that can hold a token, so its unit has to tell it."""
    tree = FolderTree()
    text = "\n".join(map(read_input, unit_files))
    with _quoting_nothing(" + ".join(map(str, unit_files))):
        words, variables = scripts.unit_command(
            text, lambda name, optional: tree.read(str(under_root(root, name).absolute())) or ""
        )
    given = list(flags.named_values([_long_form(word) for word in words]))
    config = variables.get("K3S_CONFIG_FILE") or dict(given).get("config") or _K3S_CONFIG
    # k3s puts what its files hold in front of its flags.
    given = [*_k3s_config(config, root), *given]
    last = dict(given)
    agent = f"{last.get('data-dir') or variables.get('K3S_DATA_DIR') or _K3S_DATA_DIR}/agent"
    drop_ins = f"{agent}/etc/kubelet.conf.d"
    arguments = [f"kubeconfig={agent}/kubelet.kubeconfig"]
    extra = [value for name, value in given if name == "kubelet-arg" and value]
    if os.path.isdir(under_root(root, drop_ins)):
        # Since 1.32 its defaults are in this directory, and so are copies of the files that these two name.
        extra = [it for it in extra if it.lstrip("-").partition("=")[0] not in ("config", "config-dir")]
        arguments.append(f"config-dir={drop_ins}")
    else:
        endpoint = last.get("container-runtime-endpoint") or _K3S_ENDPOINT
        arguments.append(f"container-runtime-endpoint={endpoint}")
        arguments.append("eviction-hard=imagefs.available<5%,nodefs.available<5%")
    unseen = f"k3s has no systemd unit here, so its flags are not known; give kubelet-arg in {_K3S_CONFIG}"
    return Invocation(
        flags.from_kubelet_args([*arguments, *extra]),
        "k3s's kubelet-arg",
        under_root(root, f"{drop_ins}/00-k3s-defaults.conf"),
        () if unit_files else (unseen,),
    )


@contextmanager
def _quoting_nothing(source: str) -> Iterator[None]:
    """These files can hold the cluster's token, and a message ends up in the node's report."""
    try:
        yield
    except InputError as error:
        remedy = "correct it, or give the kubelet's settings with --kubelet-config"
        raise InputError("this is malformed", remedy=remedy, source=source, place=error.place) from None


def _long_form(word: str) -> str:
    name, equals, value = word.partition("=")
    return _K3S_SHORT.get(name, name) + equals + value


def _k3s_config(config: str, root: Path) -> Iterator[tuple[str, str]]:
    """A later file replaces a key's values, or adds to them if it writes the key with a +."""
    names = FolderTree(under_root(root, f"{config}.d")).names("/")
    drop_ins = (f"{config}.d/{name}" for name in names if name.lower().endswith((".yaml", ".yml")))
    values: dict[str, list[str]] = {}
    for path in filter(os.path.isfile, (under_root(root, name) for name in (config, *drop_ins))):
        text = read_input(path)
        with _quoting_nothing(str(path)):
            document = next(iter(load_documents(text, str(path))), None)
            for written, value in dig(document).items():
                if (key := written.removesuffix("+")) in _K3S_KEYS:
                    listed = [value] if isinstance(value, str) else convert(value or [], list[str], written)
                    values[key] = [*(values.get(key, []) if key != written else []), *listed]
    return ((key, value) for key, listed in values.items() for value in listed)
