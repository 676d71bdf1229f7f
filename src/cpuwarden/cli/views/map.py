"""A machine's map for the terminal: a column per core."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from cpuwarden.cli.views.layout import (
    UNMARKED,
    Block,
    Owners,
    Role,
    Use,
    blocks,
    even_rows,
    legend,
    use_of_each,
    wrap_cpus,
)
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.topology import Topology

_OWNER_COLOURS = ("green", "cyan", "magenta", "bright_blue", "bright_red", "bright_green", "bright_magenta")
_ROLE_STYLES = {Role.RESERVED: "yellow", Role.ISOLATED: "blue", Role.UNUSABLE: "dim", Role.OFFLINE: "dim"}
_LOAD_BARS = "▁▂▃▄▅▆▇█"
_ASCII_LOAD_BARS = "_,:;=+*#"
_EFFICIENCY_NOTE = " efficiency"


@dataclass(frozen=True)
class CpuMap:
    """The map and its legend as a rich renderable, which a live view can redraw."""

    topology: Topology
    owners: Owners | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        uses = legend(self.topology, self.owners)
        cells = _Cells(
            use_of=use_of_each(uses),
            load=self.owners.load if self.owners else {},
            bars=_ASCII_LOAD_BARS if options.ascii_only else _LOAD_BARS,
            id_width=len(str(max(self.topology.online))),
            mark_width=max((len(use.mark) for use in uses), default=0),
        )
        yield from self._lines(cells, options.max_width)
        if uses:
            yield Text()
            yield _legend_table(uses, cells)

    def _lines(self, cells: "_Cells", width: int) -> Iterator[Text]:
        found = blocks(self.topology)
        headings = ["socket", "node", "L3"] if self.topology.l3 else ["socket", "node"]
        places = [[str(part) for part in (block.socket, block.node, block.l3)] for block in found]
        widths = [
            max(len(name), *(len(place[column]) for place in places)) for column, name in enumerate(headings)
        ]
        margin = _labels(headings, widths)
        has_siblings = len(self.topology.cores) < len(self.topology.online)
        yield Text(f"{margin} CPUs" + (" (each column is a core)" if has_siblings else ""), style="bold")
        for block, place in zip(found, places, strict=True):
            label = _labels(place, widths)
            for line in self._block_lines(block, cells, width - len(margin)):
                labelled = Text(label, style="dim") + line if line else Text()
                labelled.rstrip()
                yield Text.assemble(labelled)
                label = " " * len(margin)

    def _block_lines(self, block: Block, cells: "_Cells", width: int) -> Iterator[Text]:
        slow = [core for core in block.cores if core <= self.topology.efficiency]
        fast = [core for core in block.cores if not core <= self.topology.efficiency]
        last_band: list[Text] = []
        for cores, note in ((fast, ""), (slow, _EFFICIENCY_NOTE)):
            per_row = even_rows(len(cores), (width - len(note)) // cells.width)
            for start in range(0, len(cores), per_row):
                # Without a gap, the threads of two rows of cores would read as one core.
                if len(last_band) > 1:
                    yield Text()
                last_band = cells.band(cores[start : start + per_row])
                last_band[0].append(note, style="dim")
                yield from last_band


@dataclass(frozen=True)
class CpuList:
    """A table's cell that wraps between ranges."""

    cpus: CpuSet

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(max(map(len, wrap_cpus(self.cpus, 0))), len(str(self.cpus)))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("\n".join(wrap_cpus(self.cpus, options.max_width)))


@dataclass(frozen=True)
class _Cells:
    use_of: Mapping[int, Use]
    load: Mapping[int, float]
    bars: str
    id_width: int
    mark_width: int

    @property
    def width(self) -> int:
        return 1 + self.id_width + self.mark_width + bool(self.load)

    def band(self, cores: Sequence[CpuSet]) -> list[Text]:
        threads = [list(core) for core in cores]
        return [
            Text.assemble(
                *(self._cell(cpus[row]) if row < len(cpus) else " " * self.width for cpus in threads)
            )
            for row in range(max(map(len, threads)))
        ]

    def _cell(self, cpu: int) -> Text:
        use = self.use_of.get(cpu, UNMARKED)
        cell = Text.assemble(" ", (f"{cpu:>{self.id_width}}{use.mark:<{self.mark_width}}", _style(use)))
        if self.load:
            level = int(self.load.get(cpu, 0) * len(self.bars))
            cell.append(self.bars[min(max(level, 0), len(self.bars) - 1)] if cpu in self.load else " ")
        return cell


def _labels(values: Sequence[str], widths: Sequence[int]) -> str:
    return " ".join(value.rjust(width) for value, width in zip(values, widths, strict=False)) + " "


def _style(use: Use) -> str:
    if use.role is Role.EXCLUSIVE:
        return f"bold {_OWNER_COLOURS[use.hue % len(_OWNER_COLOURS)]}"
    return _ROLE_STYLES.get(use.role, "")


def _legend_table(uses: Sequence[Use], cells: _Cells) -> Table:
    table = Table.grid(padding=(0, 2))
    for _ in ("mark", "label", "cpus"):
        table.add_column(overflow="fold")
    for use in uses:
        table.add_row(Text(use.mark, style=_style(use)), Text(use.label), CpuList(use.cpus))
    if cells.load:
        table.add_row(Text(cells.bars[0] + cells.bars[-1]), Text("load"), Text("idle to busy"))
    return table
