"""Rectangles of SVG that know their size, and the two ways to combine them: in rows, and in a titled box."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from cpuwarden.cli.output import printable
from cpuwarden.cli.views.cpu_map_model import even_rows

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
    markup: str

    def at(self, left: int, top: int) -> str:
        return f'<g transform="translate({left} {top})">{self.markup}</g>'


def label(text: str, *, size: int = 12, colour: str = INK, bold: bool = False) -> Figure:
    shown = printable(text)
    weight = ' font-weight="bold"' if bold else ""
    markup = f'<text y="{size}" font-size="{size}" fill="{colour}"{weight}>{escape(shown)}</text>'
    return Figure(round(len(shown) * size * _LETTER_WIDTH_PER_SIZE), size + 4, markup)


def stack(figures: Sequence[Figure], gap: int) -> Figure:
    parts, top = [], 0
    for figure in figures:
        parts.append(figure.at(0, top))
        top += figure.height + gap
    return Figure(max(figure.width for figure in figures), top - gap, "\n".join(parts))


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
    frame = f'<rect width="{width}" height="{height}" rx="6" fill="{fill}" stroke="{stroke}"/>'
    return Figure(width, height, frame + heading.at(BOX_PADDING, 4) + content.at(BOX_PADDING, _TITLE_HEIGHT))


def _row(figures: Sequence[Figure], widths: Sequence[int], gap: int) -> Figure:
    parts, left = [], 0
    for figure, width in zip(figures, widths, strict=False):
        parts.append(figure.at(left, 0))
        left += width + gap
    return Figure(left - gap, max(figure.height for figure in figures), "\n".join(parts))
