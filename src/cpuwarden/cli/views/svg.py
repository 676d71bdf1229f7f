"""The machine as a picture: sockets hold NUMA nodes, which hold L3 groups, which hold cores of threads."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from xml.etree.ElementTree import Element, tostring

from cpuwarden.cli.output import printable
from cpuwarden.cli.views.layout import (
    UNMARKED,
    Block,
    Owners,
    Role,
    Use,
    blocks,
    even_rows,
    gibibytes,
    legend,
    summary,
    use_of_each,
    wrap_cpus,
)
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.topology import Topology

INK = "#1f2328"
FAINT_INK = "#59636e"
BOX_PADDING = 7

_TITLE_HEIGHT = 22
# The viewer picks the font, so text is measured by a generous average for sans-serif letters.
_LETTER_WIDTH_PER_SIZE = 0.62


@dataclass(frozen=True)
class Figure:
    width: int
    height: int
    parts: Sequence[Element]

    def at(self, left: int, top: int) -> Element:
        group = _tag("g", *self.parts, transform=f"translate({left} {top})")
        group.tail = "\n"
        return group


def _tag(name: str, *children: Element, text: str = "", **attributes: object) -> Element:
    element = Element(name, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable(text)
    element.extend(children)
    return element


def label(text: str, *, size: int = 12, colour: str = INK, bold: bool = False) -> Figure:
    element = _tag("text", text=text, y=size, font_size=size, fill=colour)
    if bold:
        element.set("font-weight", "bold")
    return Figure(round(len(printable(text)) * size * _LETTER_WIDTH_PER_SIZE), size + 4, [element])


def stack(figures: Sequence[Figure], gap: int) -> Figure:
    parts, top = [], 0
    for figure in figures:
        parts.append(figure.at(0, top))
        top += figure.height + gap
    return Figure(max(figure.width for figure in figures), top - gap, parts)


def grid(figures: Sequence[Figure], gap: int, max_width: int) -> Figure:
    """As many to a row as fit, in columns that line up."""
    widest = max(figure.width for figure in figures)
    fits_one_row = sum(figure.width + gap for figure in figures) <= max_width + gap
    per_row = len(figures) if fits_one_row else even_rows(len(figures), (max_width + gap) // (widest + gap))
    widths = [max(figure.width for figure in figures[column::per_row]) for column in range(per_row)]
    rows = [_row(figures[start : start + per_row], widths, gap) for start in range(0, len(figures), per_row)]
    return stack(rows, gap)


def box(title: str, content: Figure, *, fill: str, stroke: str) -> Figure:
    heading = label(title, size=11, colour=FAINT_INK)
    width = max(content.width, heading.width) + 2 * BOX_PADDING
    height = _TITLE_HEIGHT + content.height + BOX_PADDING
    frame = _tag("rect", width=width, height=height, rx=6, fill=fill, stroke=stroke)
    return Figure(width, height, [frame, heading.at(BOX_PADDING, 4), content.at(BOX_PADDING, _TITLE_HEIGHT)])


def _row(figures: Sequence[Figure], widths: Sequence[int], gap: int) -> Figure:
    parts, left = [], 0
    for figure, width in zip(figures, widths, strict=False):
        parts.append(figure.at(left, 0))
        left += width + gap
    return Figure(left - gap, max(figure.height for figure in figures), parts)


_MARGIN = 16
_CELL_HEIGHT = 24
_CORE_PADDING = 2
_CPUS_AT_PAGE_WIDTH = 128
_PAGE_WIDTH, _POSTER_WIDTH = 1000, 1760
_MOST_OFFLINE_CELLS = 64
_LEGEND_LINE_LENGTH = 100

# Dark enough for white letters, and neighbours differ in lightness as well as hue.
_OWNER_FILLS = ("#0b6bcb", "#c2410c", "#15803d", "#9333ea", "#0e7490", "#be185d", "#78551c", "#3730a3")
_ROLE_FILLS = {
    Role.RESERVED: "#fcd34d",
    Role.SHARED: "#d6e6f5",
    Role.ONLINE: "#d6e6f5",
    Role.ISOLATED: "#e9ddfb",
    Role.UNUSABLE: "url(#hatch)",
    Role.OFFLINE: "#ffffff",
}
_DASHED = {"stroke": INK, "stroke-width": "1.5", "stroke-dasharray": "3 2"}


def render_svg(topology: Topology, owners: Owners | None, title: str) -> str:
    uses = legend(topology, owners)
    width = _PAGE_WIDTH if len(topology.online) <= _CPUS_AT_PAGE_WIDTH else _POSTER_WIDTH
    letters = len(str(max(topology.online | topology.offline))) + max(
        (len(use.mark) for use in uses), default=0
    )
    painter = _Painter(topology, use_of_each(uses), max(26, 10 + 8 * letters))
    heading = stack([label(title, size=16, bold=True), label(summary(topology), colour=FAINT_INK)], 2)
    machine = painter.machine(width)
    key = painter.key(uses, max(machine.width, heading.width))
    page = stack([heading, machine, *key], 12)
    width, height = page.width + 2 * _MARGIN, page.height + 2 * _MARGIN
    stripes = _tag("rect", width=6, height=6, fill="#fff"), _tag("rect", width=2, height=6, fill="#d1d9e0")
    hatch = _tag("pattern", *stripes, id="hatch", width=6, height=6, patternTransform="rotate(45)")
    hatch.set("patternUnits", "userSpaceOnUse")
    paper = _tag("rect", width="100%", height="100%", rx=8, fill="#fff")
    parts = _tag("title", text=title), _tag("defs", hatch), paper, page.at(_MARGIN, _MARGIN)
    picture = _tag("svg", *parts, xmlns="http://www.w3.org/2000/svg", role="img", width=width, height=height)
    picture.attrib |= {"viewBox": f"0 0 {width} {height}", "font-family": "Helvetica, Arial, sans-serif"}
    # ASCII is valid in whatever encoding the terminal has.
    return tostring(picture).decode()


@dataclass(frozen=True)
class _Painter:
    topology: Topology
    use_of: Mapping[int, Use]
    cell_width: int

    def machine(self, width: int) -> Figure:
        by_socket = groupby(blocks(self.topology), key=lambda block: block.socket)
        sockets = [self._socket(list(group), width) for _, group in by_socket]
        parts = [grid(sockets, 10, width)]
        if 0 < len(self.topology.offline) <= _MOST_OFFLINE_CELLS:
            cells = grid([self._cpu(cpu) for cpu in self.topology.offline], 4, parts[0].width)
            parts.append(box("Offline", cells, fill="#fff", stroke="#d1d9e0"))
        return stack(parts, 10)

    def key(self, uses: Sequence[Use], width: int) -> list[Figure]:
        entries = [self._key_entry(use) for use in uses]
        notes = [f"NUMA node {node} has no CPUs." for node, cpus in self.topology.numa.items() if not cpus]
        if len(self.topology.cores) < len(self.topology.online):
            notes.insert(0, "Stacked CPUs are threads of one core.")
        if self.topology.efficiency:
            notes.append("Round cells are efficiency cores.")
        lines = textwrap.wrap(" ".join(notes), max(width // 7, 40))
        figures = [grid(entries, 6, width)] if entries else []
        return figures + (
            [stack([label(line, size=11, colour=FAINT_INK) for line in lines], 0)] if lines else []
        )

    def _socket(self, members: Sequence[Block], width: int) -> Figure:
        inner = width - 2 * BOX_PADDING
        nodes = [
            self._node(list(group), inner) for _, group in groupby(members, key=lambda block: block.node)
        ]
        return box(f"Socket {members[0].socket}", grid(nodes, 6, inner), fill="#f6f8fa", stroke="#818b98")

    def _node(self, members: Sequence[Block], width: int) -> Figure:
        inner = width - 2 * BOX_PADDING
        node = members[0].node
        memory = self.topology.numa_memory_bytes.get(node)
        title = f"NUMA node {node}" + (f", {gibibytes(memory)}" if memory else "")
        caches = grid([self._cache(block, inner) for block in members], 6, inner)
        return box(title, caches, fill="#fff", stroke="#afb8c1")

    def _cache(self, block: Block, width: int) -> Figure:
        cores = grid([self._core(core) for core in block.cores], 3, width - 2 * BOX_PADDING)
        return cores if block.l3 is None else box(f"L3 {block.l3}", cores, fill="#f6f8fa", stroke="#d1d9e0")

    def _core(self, core: CpuSet) -> Figure:
        threads = stack([self._cpu(cpu) for cpu in core], 2)
        width, height = threads.width + 2 * _CORE_PADDING, threads.height + 2 * _CORE_PADDING
        radius = _CORE_PADDING + self._radius(core.lowest)
        frame = _tag("rect", width=width, height=height, rx=radius, fill="#fff", stroke="#afb8c1")
        return Figure(width, height, [frame, threads.at(_CORE_PADDING, _CORE_PADDING)])

    def _cpu(self, cpu: int) -> Figure:
        use = self.use_of.get(cpu, UNMARKED)
        cell = self._cell(use, str(cpu), radius=self._radius(cpu), isolated=cpu in self.topology.isolated)
        return Figure(self.cell_width, _CELL_HEIGHT, [_tag("title", text=f"CPU {cpu}: {use.label}"), *cell])

    def _cell(self, use: Use, name: str, *, radius: int, isolated: bool) -> list[Element]:
        exclusive = use.role is Role.EXCLUSIVE
        fill = _OWNER_FILLS[use.hue % len(_OWNER_FILLS)] if exclusive else _ROLE_FILLS[use.role]
        cell = _tag("rect", width=self.cell_width, height=_CELL_HEIGHT, rx=radius, fill=fill)
        cell.attrib |= _DASHED if isolated else {"stroke": "#afb8c1"} if use.role is Role.OFFLINE else {}
        ink = "#fff" if exclusive else INK
        text = _tag(
            "text", text=name, x=self.cell_width // 2, y=16, font_size=12, text_anchor="middle", fill=ink
        )
        # The shared pool is the plain case, and a dot after a number would read as a decimal point.
        if use.mark and use.role is not Role.SHARED:
            text.append(_tag("tspan", text=use.mark, font_weight="bold", dx=2 if name else 0))
        return [cell, text]

    def _key_entry(self, use: Use) -> Figure:
        swatch = self._cell(use, "", radius=3, isolated=use.role is Role.ISOLATED)
        *lines, last = textwrap.wrap(f"{use.label}:", _LEGEND_LINE_LENGTH, break_on_hyphens=False)
        lines += wrap_cpus(use.cpus, _LEGEND_LINE_LENGTH, prefix=f"{last} ")
        words = stack([label(line) for line in lines], 0)
        left = self.cell_width + 6
        return Figure(left + words.width, max(_CELL_HEIGHT, words.height + 4), [*swatch, words.at(left, 4)])

    def _radius(self, cpu: int) -> int:
        return _CELL_HEIGHT // 2 if cpu in self.topology.efficiency else 3
