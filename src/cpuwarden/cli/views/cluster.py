"""The cluster as a table and one node as a map, with a line below for each thing that needs attention."""

import os
from collections.abc import Sequence

import click

from cpuwarden.cli.output import counted, printable
from cpuwarden.cli.views.layout import Owners, summary
from cpuwarden.cluster.overview import NodeOverview, NodeState
from cpuwarden.core.notices import ConditionId, Mode
from cpuwarden.core.topology import Topology

_COLOURS = {
    NodeState.OK: "green",
    NodeState.DEGRADED: "yellow",
    NodeState.STALE: "red",
    NodeState.UNREADABLE: "red",
    NodeState.UNREPORTED: "red",
}
_WORDS = ("NODE", "STATE", "MODE", "GROUP", "NUMA POLICY")
_FIGURES = ("FREE", "BY NUMA NODE", "LARGEST POD", "DEGRADED")


def print_cluster(nodes: Sequence[NodeOverview], program: str) -> None:
    """rich takes seconds to lay out thousands of rows, and folds what `grep` should find on one line."""
    if not nodes:
        agents = "kubectl get pods -A -l app.kubernetes.io/name=cpuwarden-agent"
        click.echo(f"No node has reported. Check that the agents run: {agents}")
        return
    rows = [[*_WORDS, *_FIGURES, "CONDITIONS"], *map(_row, nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [*[str.ljust] * len(_WORDS), *[str.rjust] * len(_FIGURES), str.ljust]
    heading, *cells = (
        [pad(text, width) for pad, text, width in zip(pads, row, widths, strict=True)] for row in rows
    )
    lines = [click.style("  ".join(heading).rstrip(), bold=True)]
    for node, (name, state, *rest) in zip(nodes, cells, strict=True):
        lines.append("  ".join([name, click.style(state, _COLOURS[node.state]), *rest]).rstrip())
    reported = (node for node in nodes if node.state is not NodeState.UNREPORTED)
    notes = [printable(f"{node.node}: {note}") for node in reported for note in _notes(node)]
    notes += {f"{node.state}: {node.message}" for node in nodes if node.state is NodeState.UNREPORTED}
    if any(node.conditions for node in nodes):
        notes.append(f"`{program} status --node NAME` explains a node's conditions.")
    lines += ["", *notes] if notes else []
    click.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def print_node(node: NodeOverview, topology: Topology, owners: Owners) -> None:
    from cpuwarden.cli.views.console import make_console
    from cpuwarden.cli.views.map import CpuMap

    console = make_console()
    console.print(f"{printable(node.node)}: {summary(topology)}", style="bold")
    group = node.group and f", group {printable(node.group)}"
    console.print(
        f"mode {node.mode}{group}, topology policy {node.numa_policy}, reported at {node.heartbeat}\n"
    )
    console.print(CpuMap(topology, owners))
    console.print()
    if node.mode != Mode.OBSERVE:
        console.print(f"{counted(node.free, 'CPU')} free; the largest pod that fits has {node.largest}")
    others = (it for it in node.conditions if it.id != ConditionId.CONTAINER_DEGRADED)
    for note in (*_notes(node), *(f"{it.id}: {it.message}" for it in others)):
        console.print(printable(note), style="yellow", soft_wrap=True)


def _row(node: NodeOverview) -> list[str]:
    by_numa = " ".join(map(str, node.free_by_numa.values()))
    figures = [node.numa_policy, str(node.free), by_numa, str(node.largest), str(len(node.degraded))]
    if node.state in (NodeState.UNREADABLE, NodeState.UNREPORTED) or node.mode == Mode.OBSERVE:
        figures = ["-"] * len(figures)
    conditions = ",".join(dict.fromkeys(it.id for it in node.conditions))
    return [
        printable(it) or "-" for it in (node.node, node.state, node.mode, node.group, *figures, conditions)
    ]


def _notes(node: NodeOverview) -> list[str]:
    notes = [node.message] if node.message else []
    return notes + [f"{it.pod}/{it.container}: {it.message}" for it in node.degraded]
