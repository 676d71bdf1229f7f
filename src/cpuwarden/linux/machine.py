"""What `--machine` names: this host, a folder, an archive, a shape, or saved lscpu or cAdvisor output."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from cpuwarden.core.cgroup_names import CgroupNames
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import Settings
from cpuwarden.core.topology import Topology
from cpuwarden.formats.documents import STANDARD_INPUT, decode_text, source_name, standard_input, unreadable
from cpuwarden.formats.limits import MAX_FILE_BYTES
from cpuwarden.formats.lscpu import looks_like_lscpu, parse_lscpu
from cpuwarden.formats.shape import parse_shape
from cpuwarden.linux.cgroup_mounts import cgroup_of, effective_cpus, read_mounts
from cpuwarden.linux.filetree import FileTree, FolderTree
from cpuwarden.linux.sysfs import read_topology, unplaced_cpus

_GZIP_MAGIC = b"\x1f\x8b"
_KINDS = (
    "give a folder or .tar.gz with sys/ and proc/, saved `lscpu -p` or `lscpu -e` output, "
    "cAdvisor's machine JSON, or a shape such as sockets=2,cores=10,threads=2"
)


@dataclass(frozen=True)
class Machine:
    topology: Topology
    tree: FileTree | None = None
    """The machine's own files, where it was read from those."""
    warnings: tuple[str, ...] = ()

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
        """The effective cpuset of a cgroup or its nearest ancestor, or None if the machine does not say."""
        mount = read_mounts(self.tree).get("cpuset") if self.tree else None
        return effective_cpus(self.tree, mount, cgroup) if self.tree and mount else None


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


def _load_file(spec: str) -> Machine:
    try:
        if spec == STANDARD_INPUT:
            return _load_stream(io.BufferedReader(cast(io.RawIOBase, standard_input())), spec)
        with open(spec, "rb") as stream:
            return _load_stream(stream, spec)
    except (FileNotFoundError, ValueError) as error:
        raise InputError("there is no such file or folder", remedy=_KINDS) from error
    except OSError as error:
        raise unreadable(source_name(spec), error) from error


def _load_stream(stream: io.BufferedReader, spec: str) -> Machine:
    """Go by content, and read once: the file may be a pipe, as in `--machine <(ssh node lscpu -p)`."""
    if stream.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
        # tarfile and gzip take a tenth of the time that `plan` has to start in.
        from cpuwarden.linux.archive import read_archive

        return machine_in(read_archive(stream))
    try:
        text = decode_text(stream.read(MAX_FILE_BYTES + 1), source_name(spec))
    except InputError as error:
        raise InputError(error.problem, remedy=_KINDS, place=error.place) from error
    return Machine(_parse_text(text))


def _parse_text(text: str) -> Topology:
    if looks_like_lscpu(text):
        return parse_lscpu(text)
    if "Architecture:" in text:
        remedy = "save the output of `lscpu -e --all` instead"
        raise InputError("lscpu's summary does not say which CPUs are siblings", remedy=remedy)
    if "{" in text:
        from cpuwarden.formats.cadvisor import parse_machine

        return parse_machine(text)
    raise InputError("this does not describe a machine", remedy=_KINDS)
