"""The machine as `/sys/devices/system` describes it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cpuwarden.core.cpuset import MAX_CPU_ID, NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.topology import Topology
from cpuwarden.formats.cpu_table import MAX_NODE_ID, CpuRow, Part, assemble, first_claims
from cpuwarden.linux.filetree import FileTree

CPU_FOLDER = "/sys/devices/system/cpu"
NODE_FOLDER = "/sys/devices/system/node"

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_MASK = re.compile(r"[0-9a-fA-F]{1,4096}")
_MEMORY_TOTAL = re.compile(r"MemTotal: *([0-9]{1,18}) kB")

# Big cores of one design differ by a few percent in capacity, and little cores by a quarter or more.
_EFFICIENCY_BELOW = 0.8


def read_topology(tree: FileTree) -> Topology:
    present = CpuSet.of(_numbered(tree, CPU_FOLDER, "cpu", MAX_CPU_ID))
    online = _online(tree, present)
    if not online:
        raise InputError(
            "no online CPU is listed",
            place=CPU_FOLDER,
            remedy="give a directory or archive that has sys/ at its top",
        )
    present |= read_cpu_list(tree, f"{CPU_FOLDER}/present") or NO_CPUS
    nodes = _numbered(tree, NODE_FOLDER, "node", MAX_NODE_ID)
    topology = assemble(_rows(tree, online, nodes), offline=present - online, nodes=nodes)
    efficiency = _efficiency(tree, online)
    node_memory = {node: _memory_bytes(tree, f"{NODE_FOLDER}/node{node}/meminfo") for node in nodes}
    return replace(
        topology,
        isolated=_isolated(tree) & online,
        efficiency=topology.efficiency if efficiency is None else efficiency,
        distances=_distances(tree, nodes) if list(topology.numa) == nodes else {},
        memory_bytes=_memory_bytes(tree, "/proc/meminfo"),
        numa_memory_bytes={node: size for node, size in node_memory.items() if size is not None},
    )


def unplaced_cpus(tree: FileTree, topology: Topology) -> CpuSet:
    """Online CPUs that the kernel's NUMA nodes leave out, on a machine that has such nodes."""
    nodes = _numbered(tree, NODE_FOLDER, "node", MAX_NODE_ID)
    return CpuSet.union(cpus for node, cpus in topology.numa.items() if nodes and node not in nodes)


def read_cpu_list(tree: FileTree, path: str) -> CpuSet | None:
    text = tree.read(path)
    try:
        return None if text is None else CpuSet.parse(text)
    except InputError as error:
        raise error.located(place=path) from error


def listed_cpus(tree: FileTree, name: str) -> CpuSet:
    """One of the kernel's own lists, such as `possible` or `nohz_full`. Some show "(null)" for no CPUs."""
    try:
        return read_cpu_list(tree, f"{CPU_FOLDER}/{name}") or NO_CPUS
    except InputError:
        return NO_CPUS


def read_cpu_mask(tree: FileTree, path: str) -> CpuSet | None:
    """Read the other form of a CPU set: hexadecimal words with commas between them."""
    text = tree.read(path)
    if not text:
        return None
    digits = text.replace(",", "")
    if not _MASK.fullmatch(digits):
        raise InputError(f"{text[:40]!r} is not a CPU mask", place=path, remedy="save the machine again")
    return CpuSet(int(digits, 16))


def _list_or_mask(tree: FileTree, list_path: str, mask_path: str) -> CpuSet | None:
    """Kernels before 2.6.26 have only the masks."""
    listed = read_cpu_list(tree, list_path)
    return read_cpu_mask(tree, mask_path) if listed is None else listed


def _integer(tree: FileTree, path: str) -> int | None:
    text = tree.read(path) or ""
    return int(text) if _INTEGER.fullmatch(text) else None


def _numbered(tree: FileTree, folder: str, stem: str, largest: int) -> list[int]:
    pattern = re.compile(f"{stem}(0|[1-9][0-9]{{0,8}})")
    numbers = sorted(int(match[1]) for name in tree.names(folder) if (match := pattern.fullmatch(name)))
    if numbers and numbers[-1] > largest:
        raise InputError(
            f"{stem} id {numbers[-1]} is too large", place=folder, remedy=f"use ids up to {largest}"
        )
    return numbers


def _online(tree: FileTree, present: CpuSet) -> CpuSet:
    listed = read_cpu_list(tree, f"{CPU_FOLDER}/online")
    if listed:
        return listed
    # A CPU that cannot be unplugged has no `online` file.
    return CpuSet.of(cpu for cpu in present if tree.read(f"{CPU_FOLDER}/cpu{cpu}/online") != "0")


def _rows(tree: FileTree, online: CpuSet, nodes: Sequence[int]) -> list[CpuRow]:
    """Sibling lists decide, because core and package ids repeat, skip or read -1 on real machines."""
    core_of = first_claims(online, _claims(tree, online, "core_cpus", "thread_siblings"))
    socket_of = first_claims(online, _claims(tree, online, "package_cpus", "core_siblings"))
    node_of = first_claims(online, ((node, _node_cpus(tree, node)) for node in nodes))
    l3_of = _l3_of_each(tree, online)
    rows = []
    for cpu in online:
        # Siblings follow the first of them, so that inconsistent files cannot split a core.
        core = core_of.get(cpu, cpu)
        package = _integer(tree, f"{CPU_FOLDER}/cpu{core}/topology/physical_package_id")
        socket = Part(socket_of.get(core, ("package", package)), package)
        rows.append(CpuRow(cpu, core, socket, node_of.get(core), l3_of.get(core)))
    return rows


def _claims(tree: FileTree, online: CpuSet, name: str, old_name: str) -> Iterator[tuple[int, CpuSet]]:
    """Each group as its lowest CPU reports it. The others' files say the same, and are not read."""
    seen = NO_CPUS
    for cpu in online:
        if cpu in seen:
            continue
        folder = f"{CPU_FOLDER}/cpu{cpu}/topology"
        group = _list_or_mask(tree, f"{folder}/{old_name}_list", f"{folder}/{old_name}")
        group = group or _list_or_mask(tree, f"{folder}/{name}_list", f"{folder}/{name}")
        if group:
            group |= CpuSet.of([cpu])
            seen |= group
            yield cpu, group


def _node_cpus(tree: FileTree, node: int) -> CpuSet:
    folder = f"{NODE_FOLDER}/node{node}"
    listed = _list_or_mask(tree, f"{folder}/cpulist", f"{folder}/cpumap")
    return CpuSet.of(_numbered(tree, folder, "cpu", MAX_CPU_ID)) if listed is None else listed


def _l3_of_each(tree: FileTree, online: CpuSet) -> dict[int, Part]:
    l3_of: dict[int, Part] = {}
    unclaimed = online
    for cpu in online:
        folder = None if cpu in l3_of else _l3_folder(tree, cpu)
        if folder is None:
            continue
        sharing = _list_or_mask(tree, f"{folder}/shared_cpu_list", f"{folder}/shared_cpu_map")
        if sharing:
            sharing |= CpuSet.of([cpu])
            l3_of |= dict.fromkeys(sharing & unclaimed, Part(cpu, _integer(tree, f"{folder}/id")))
            unclaimed -= sharing
    return l3_of


def _l3_folder(tree: FileTree, cpu: int) -> str | None:
    caches = f"{CPU_FOLDER}/cpu{cpu}/cache"
    for name in reversed(tree.names(caches)):
        folder = f"{caches}/{name}"
        if _integer(tree, f"{folder}/level") == 3 and tree.read(f"{folder}/type") != "Instruction":
            return folder
    return None


def _isolated(tree: FileTree) -> CpuSet:
    listed = read_cpu_list(tree, f"{CPU_FOLDER}/isolated")
    return _isolcpus(tree.read("/proc/cmdline") or "") if listed is None else listed


def _isolcpus(command_line: str) -> CpuSet:
    """`isolcpus=[flag,...]LIST` takes CPUs from the scheduler with no flags, or with `domain` among them."""
    match = re.search(r"(?:^| )isolcpus=((?:[a-z_]+,)*)([0-9,-]+)(?: |$)", command_line)
    if match is None or (match[1] and "domain" not in match[1].split(",")):
        return NO_CPUS
    try:
        return CpuSet.parse(match[2])
    except InputError:
        # The kernel ignores a list that it cannot parse.
        return NO_CPUS


def _efficiency(tree: FileTree, online: CpuSet) -> CpuSet | None:
    """None if the kernel does not say."""
    atom = read_cpu_list(tree, "/sys/devices/cpu_atom/cpus")
    if atom:
        slow = (atom | (read_cpu_list(tree, "/sys/devices/cpu_lowpower/cpus") or NO_CPUS)) & online
        return NO_CPUS if slow == online else slow
    if not tree.exists(f"{CPU_FOLDER}/cpu{online.lowest}/cpu_capacity"):
        return None
    capacity = {cpu: _integer(tree, f"{CPU_FOLDER}/cpu{cpu}/cpu_capacity") or 0 for cpu in online}
    threshold = max(capacity.values()) * _EFFICIENCY_BELOW
    return CpuSet.of(cpu for cpu in online if 0 < capacity[cpu] < threshold) or None


def _distances(tree: FileTree, nodes: Sequence[int]) -> dict[int, dict[int, int]]:
    """Each node's file has a column per node, in the order of their ids. A partial table is of no use."""
    table = {}
    for node in nodes:
        words = (tree.read(f"{NODE_FOLDER}/node{node}/distance") or "").split()
        if len(words) != len(nodes) or not all(map(_INTEGER.fullmatch, words)):
            return {}
        table[node] = dict(zip(nodes, map(int, words), strict=True))
    return table


def _memory_bytes(tree: FileTree, path: str) -> int | None:
    match = _MEMORY_TOTAL.search(tree.read(path) or "")
    return int(match[1]) * 1024 if match else None
