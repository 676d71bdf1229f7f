"""`topology` for the terminal."""

from collections import defaultdict
from collections.abc import Mapping

from rich.table import Table

from cpuwarden.cli.views.console import make_console
from cpuwarden.cli.views.layout import gibibytes, summary
from cpuwarden.cli.views.map import CpuList, CpuMap
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.topology import Topology


def print_topology(topology: Topology) -> None:
    console = make_console()
    console.print(summary(topology), end="\n\n")
    console.print(CpuMap(topology))
    if len(topology.numa) > 1:
        console.print()
        console.print(_node_table(topology))


def _node_table(topology: Topology) -> Table:
    columns: dict[str, Mapping[int, CpuList | str]] = {
        "node": {node: str(node) for node in topology.numa},
        "CPUs": {node: CpuList(cpus) if cpus else "none" for node, cpus in topology.numa.items()},
        "memory": {node: gibibytes(size) for node, size in topology.numa_memory_bytes.items()},
        "distance: nodes": {node: _by_distance(row) for node, row in topology.distances.items()},
    }
    known = {heading: cells for heading, cells in columns.items() if cells}
    table = Table(box=None, pad_edge=False)
    for heading in known:
        table.add_column(heading, overflow="fold")
    for node in topology.numa:
        table.add_row(*(cells.get(node, "") for cells in known.values()))
    return table


def _by_distance(row: Mapping[int, int]) -> str:
    """A full matrix would not fit a terminal beyond some 20 nodes."""
    nodes_at = defaultdict(list)
    for node, distance in row.items():
        nodes_at[distance].append(node)
    return "  ".join(f"{distance}: {CpuSet.of(nodes)}" for distance, nodes in sorted(nodes_at.items()))
