"""`status` for people: the map, a table of containers, and the notes."""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from cpuwarden.cli.output import printable
from cpuwarden.cli.views.console import make_console
from cpuwarden.cli.views.layout import Owners
from cpuwarden.cli.views.map import CpuMap
from cpuwarden.cli.views.svg import render_svg
from cpuwarden.core.errors import WardenError
from cpuwarden.formats.status import ContainerStatus, State, Status
from cpuwarden.linux.cputime import read_cpu_times
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.linux.sysfs import read_topology

_REFRESH_S = 1.0
_STATE_STYLES = {State.DEGRADED: "bold red", State.WAITING: "yellow", State.EXITED: "dim"}


def print_status(status: Status) -> None:
    make_console().print(_page(status, {}))


def status_svg(status: Status) -> str:
    return render_svg(read_topology(FolderTree()), _owners(status, {}), socket.gethostname())


def watch_status(ask: Callable[[], Status]) -> None:
    """Until Ctrl-C. It rides out a restart of the manager."""
    times = read_cpu_times(FolderTree())
    console = make_console()
    live = Live(_page(ask(), {}), console=console, screen=console.is_terminal, auto_refresh=False)
    with suppress(KeyboardInterrupt), live:
        while True:
            live.refresh()
            time.sleep(_REFRESH_S)
            earlier, times = times, read_cpu_times(FolderTree())
            try:
                page = _page(ask(), times.load_since(earlier))
            except WardenError as error:
                page = Text(printable(str(error)))
            live.update(page)
            if not console.is_terminal:
                console.print(page)


def _owners(status: Status, load: Mapping[int, float]) -> Owners | None:
    if not status.usable:
        return None
    pinned = [row for row in status.containers if row.exclusive]
    exclusive = {f"{row.pod}/{row.container}": row.cpus - status.shared for row in pinned}
    return Owners(status.reserved, status.shared, exclusive, load)


def _page(status: Status, load: Mapping[int, float]) -> RenderableType:
    parts: list[RenderableType] = [CpuMap(read_topology(FolderTree()), _owners(status, load)), ""]
    if status.containers:
        parts += [_table(status.containers), ""]
    if status.runtime:
        kind = f"{status.enforcement} with partitions" if status.partitions else status.enforcement
        connection = "" if status.ready else " (not ready)"
        mode = f"mode {status.mode}" + (f", group {printable(status.group)}" if status.group else "")
        parts.append(Text(f"{mode}, enforcement {kind}, runtime {status.runtime}{connection}"))
    parts += [Text(f"note: {printable(note)}", style="yellow") for note in status.notes]
    return Group(*parts)


def _table(rows: list[ContainerStatus]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("POD", "CONTAINER", "STATE", "GRANTED", "KERNEL", "MESSAGE"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        granted = f"{row.cpus} {'exclusive' if row.exclusive else 'shared'}" if row.cpus else "-"
        table.add_row(
            Text(printable(row.pod)),
            Text(printable(row.container)),
            Text(row.state, style=_STATE_STYLES.get(row.state, "")),
            granted,
            Text(str(row.effective) or "-", style="" if row.effective <= row.cpus else "bold red"),
            Text(printable(row.message)),
        )
    return table
