"""`doctor --measure` for the terminal. The remedies are in the findings that follow it."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cpuwarden.cli.output import counted, printable
from cpuwarden.cli.views.console import make_console
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.doctor.measure.results import ContainerMeasurement, Measurement, duration

_MOST_LISTED = 12


def print_measurement(measurement: Measurement) -> None:
    console = make_console()
    for container in measurement.containers:
        _print_container(console, container, measurement)
    for note in measurement.notes:
        console.print(f"note: {printable(note)}\n", style="yellow")


def _print_container(console: Console, it: ContainerMeasurement, measurement: Measurement) -> None:
    taken = "others' time cannot be told from its own"
    if it.others_seconds:
        share = it.others_seconds / (measurement.seconds * len(CpuSet.parse(it.cpus)))
        taken = f"others had {duration(it.others_seconds)}, or {share:.2%} of them"
    elif it.others_seconds is not None:
        taken = "others had nothing above the resolution"
    heading = f" on CPUs {it.cpus}, for {measurement.seconds:g} s: {taken}"
    console.print(Text.assemble((printable(it.container), "bold"), heading))
    if it.others:
        console.print(Padding.indent(_table(it), 2))
    if len(it.others) > _MOST_LISTED:
        console.print(f"  and {len(it.others) - _MOST_LISTED} more, which -o json lists")
    console.print(
        f"  Preempted {counted(it.preemptions, 'time')}; waited {duration(it.waited_seconds)} for a CPU; "
        f"throttled in {counted(it.throttled_periods, 'period')}, for {duration(it.throttled_seconds)}.\n"
        f"  Resolution: {duration(it.resolution_seconds)} for tasks, "
        f"{duration(it.interrupt_resolution_seconds)} for interrupts and the hypervisor."
    )
    if measurement.method == "trace" and it.coverage < 1:
        console.print(f"  Tasks switched too fast, so they are estimated from {it.coverage:.1%} of the time.")
    console.print()


def _table(container: ContainerMeasurement) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("KIND", "WHO", "TIME", "RUNS", "LONGEST", "SETTING"):
        is_figure = heading in ("TIME", "RUNS", "LONGEST")
        table.add_column(heading, overflow="fold", justify="right" if is_figure else "left")
    for other in container.others[:_MOST_LISTED]:
        table.add_row(
            other.kind,
            Text(printable(other.name)),
            duration(other.seconds) if other.seconds else "-",
            str(other.times or "-"),
            duration(other.longest_seconds) if other.longest_seconds else "-",
            other.setting or "none",
        )
    return table
