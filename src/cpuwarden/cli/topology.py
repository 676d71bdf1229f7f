"""`cpuwarden topology`: the machine."""

import click

from cpuwarden.cli.options import GivenPath, output_option
from cpuwarden.cli.output import print_json, print_warnings
from cpuwarden.core.topology import Topology
from cpuwarden.machine.cadvisor import render_machine
from cpuwarden.machine.load import KINDS, load_machine

machine_option = click.option(
    "--machine",
    "machine_spec",
    metavar="M",
    type=GivenPath(readable=False, allow_dash=True),
    help=f"One of: {KINDS}.  [default: this host]",
)


@click.command()
@machine_option
@output_option("json", "cadvisor", "svg")
def topology(machine_spec: str | None, output: str) -> None:
    """Show a machine's CPUs, cores, sockets, NUMA nodes and caches."""
    machine = load_machine(machine_spec)
    print_warnings(machine.warnings)
    # The views are imported when asked for, so that scripts never wait for the terminal library.
    if output == "json":
        print_json(_document(machine.topology))
    elif output == "cadvisor":
        print_json(render_machine(machine.topology))
    elif output == "svg":
        from cpuwarden.cli.views.svg import render_svg

        click.echo(render_svg(machine.topology, None, machine_spec or "This host"))
    else:
        from cpuwarden.cli.views.topology import print_topology

        print_topology(machine.topology)


def _document(machine: Topology) -> dict[str, object]:
    return {
        "online": str(machine.online),
        "offline": str(machine.offline),
        "isolated": str(machine.isolated),
        "efficiency": str(machine.efficiency),
        "cores": [str(cpus) for cpus in machine.cores],
        "sockets": [str(cpus) for cpus in machine.sockets],
        "l3": [str(cpus) for cpus in machine.l3],
        "numa": {str(node): str(cpus) for node, cpus in machine.numa.items()},
        "distances": machine.distances,
        "memory_bytes": machine.memory_bytes,
    }
