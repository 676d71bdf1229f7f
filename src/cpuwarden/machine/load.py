"""What `--machine` names: this host, a directory, an archive, a shape, or the saved output of a tool."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, cast

import click

from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CgroupDriver, NumaPolicy, PolicyOption, Settings
from cpuwarden.core.topology import Topology
from cpuwarden.formats.cpu_table import SAVE_TABLE, Doubt, UnknownSiblingsError
from cpuwarden.formats.inputs import (
    MAX_MACHINE_TEXT_BYTES,
    STANDARD_INPUT,
    decode_text,
    source_name,
    standard_input,
    unreadable,
)
from cpuwarden.linux.cgroups.mounts import CgroupMount, cgroup_of, effective_cpus, read_mounts
from cpuwarden.linux.cgroups.partition import before_partitions
from cpuwarden.linux.filetree import FileTree, FolderTree
from cpuwarden.linux.sysfs import read_cpu_list, read_topology, unplaced_cpus
from cpuwarden.machine import lscpu
from cpuwarden.machine.archive import read_archive
from cpuwarden.machine.cadvisor import parse_cadvisor, parse_kubelet_log
from cpuwarden.machine.cpuinfo import parse_cpuinfo
from cpuwarden.machine.lstopo import parse_lstopo
from cpuwarden.machine.shape import parse_shape

KINDS = (
    "a directory or .tar.gz with sys/ and proc/, the output of `lscpu -e --all`, /proc/cpuinfo, "
    "lstopo's XML, cAdvisor's machine JSON, the kubelet's `Detected CPU topology` line, "
    "or a shape such as sockets=2,cores=10,threads=2"
)

_GZIP_MAGIC = b"\x1f\x8b"
# Each gives None for text that is not its kind. A report may hold several, so the richer ones come first.
_READERS = (
    lscpu.parse_table,
    parse_lstopo,
    parse_kubelet_log,
    lscpu.parse_json,
    parse_cadvisor,
    lscpu.parse_summary,
    parse_cpuinfo,
)
_OPTION_NEEDS = {
    PolicyOption.DISTRIBUTE_ACROSS_NUMA: Doubt.NUMA,
    PolicyOption.ALIGN_BY_SOCKET: Doubt.SOCKETS,
    PolicyOption.PREFER_UNCORE_CACHE: Doubt.L3,
}


class Machine(NamedTuple):
    topology: Topology
    tree: FileTree | None = None
    """The machine's own files, where it was read from those."""
    warnings: tuple[str, ...] = ()
    doubts: frozenset[Doubt] = frozenset()

    def require_for(self, settings: Settings) -> None:
        """Refuse settings that turn on something which the machine's description leaves open."""
        needs = {str(option): doubt for option, doubt in _OPTION_NEEDS.items() if option in settings.options}
        if settings.numa_policy is not NumaPolicy.NONE:
            needs[f"the topology policy {settings.numa_policy}"] = Doubt.NUMA
        for setting, doubt in needs.items():
            if doubt in self.doubts:
                problem = f"{setting} cannot be planned: the machine's description {doubt.value}"
                raise InputError(problem, remedy=SAVE_TABLE)

    def root_cpus(self, settings: Settings) -> CpuSet | None:
        """The root cgroup's cpuset. With no `cgroupRoot` that is the cgroup which `run` would start in."""
        if self.tree is None:
            return None
        if settings.cgroup_root:
            return self.cgroup_cpus(
                CgroupNames.for_setting(settings.cgroup_driver, settings.cgroup_root).root
            )
        own = cgroup_of(self.tree.read("/proc/self/cgroup") or "", "cpuset")
        return self.cgroup_cpus(own or self.tree.read("/proc/self/cpuset") or "/")

    def cgroup_cpus(self, cgroup: str) -> CpuSet | None:
        """The cpuset of a root cgroup or its nearest ancestor, or None if the machine does not say."""
        if self.tree is None or (mount := read_mounts(self.tree).get("cpuset")) is None:
            return None
        kubepods = [CgroupNames(driver, cgroup).kubepods for driver in CgroupDriver]
        return cpus_with_partitions(self.tree, mount, cgroup, kubepods)


def cpus_with_partitions(
    tree: FileTree, mount: CgroupMount, cgroup: str, kubepods: Iterable[str]
) -> CpuSet | None:
    """What `cgroup` would have if the partitions beneath `kubepods` had taken nothing from it."""

    def listed(path: str, name: str) -> CpuSet:
        folder = mount.folder(path)
        return (folder and read_cpu_list(tree, f"{folder}/{name}")) or NO_CPUS

    cpus = effective_cpus(tree, mount, cgroup)
    taken = CpuSet.union(listed(path, "cpuset.cpus.exclusive.effective") for path in kubepods)
    return before_partitions(cgroup, cpus, taken, lambda above: listed(above, mount.cpus_file))


def load_machine(spec: str | None) -> Machine:
    """Read this host if `spec` is None."""
    try:
        if spec is None:
            return machine_in(FolderTree())
        if os.path.isdir(spec):
            return machine_in(FolderTree(Path(spec)))
        if "=" in spec and "/" not in spec and not os.path.lexists(spec):
            return Machine(parse_shape(spec))
        return _load_file(spec)
    except InputError as error:
        raise error.located("this host" if spec is None else source_name(spec)) from error


def machine_in(tree: FileTree) -> Machine:
    topology = read_topology(tree)
    warnings = []
    if unplaced := unplaced_cpus(tree, topology):
        warnings.append(f"no NUMA node lists the CPUs {unplaced}; they are counted as a node of their own")
    return Machine(topology, tree, tuple(warnings))


def machine_from_text(text: str) -> Machine:
    text = click.unstyle(text).replace("\N{NO-BREAK SPACE}", " ")
    refusals = []
    for read in _READERS:
        doubts: set[Doubt] = set()
        try:
            topology = read(text, doubts)
        except UnknownSiblingsError as error:
            refusals.append(error)
            continue
        if topology is not None:
            said = ", and ".join(doubt.value for doubt in Doubt if doubt in doubts)
            warnings = (f"the machine's description {said}; to be sure, {SAVE_TABLE}",) if said else ()
            return Machine(topology, None, warnings, frozenset(doubts))
    raise (
        refusals[0]
        if refusals
        else InputError("this does not describe a machine's CPUs in a known form", remedy=f"give {KINDS}")
    )


def _load_file(spec: str) -> Machine:
    try:
        if spec == STANDARD_INPUT:
            return _read_stream(io.BufferedReader(cast(io.RawIOBase, standard_input())), spec)
        with open(spec, "rb") as stream:
            return _read_stream(stream, spec)
    except FileNotFoundError as error:
        raise InputError("there is no such file or directory", remedy=f"give {KINDS}") from error
    except OSError as error:
        raise unreadable(source_name(spec), error) from error


def _read_stream(stream: io.BufferedReader, spec: str) -> Machine:
    """Go by content, and read once: the file may be a pipe, as in `--machine <(ssh node lscpu -p)`."""
    if stream.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
        return machine_in(read_archive(stream))
    data = stream.read(MAX_MACHINE_TEXT_BYTES + 1)
    if len(data) > MAX_MACHINE_TEXT_BYTES:
        raise InputError(f"is larger than {MAX_MACHINE_TEXT_BYTES >> 20} MiB", remedy=f"give only {KINDS}")
    try:
        text = decode_text(data, source_name(spec))
    except InputError as error:
        raise InputError(error.problem, remedy=f"give {KINDS}", place=error.place) from error
    return machine_from_text(text)
