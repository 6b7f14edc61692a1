"""A grid as lines of text that fit a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from icon_pipeline.environment.terminal import printable
from icon_pipeline.report.grids import Grid

GAP = "  "


def as_text(grid: Grid, width: int) -> Iterator[str]:
    """No cell is cut. Columns that do not fit go on below, each time beside the first."""
    rows = [grid.header, *(row for rows in grid.sections.values() for row in rows)]
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for title, start, end in grid.spans:
        widths[start] += max(0, cell_len(printable(title)) - _span(widths[start:end]))
    for index, columns in enumerate(_blocks(grid, widths, width)):
        yield from [""] if index else []
        yield from _block(grid, widths, columns)
    yield from [""] if grid.notes else []
    for note in grid.notes:
        yield from wrapped(note, width)


def wrapped(text: str, width: int, indent: int = 0) -> list[str]:
    """Never inside a word, so that a path can be copied."""
    return textwrap.wrap(
        printable(text), width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    ) or [""]


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _blocks(grid: Grid, widths: Sequence[int], width: int) -> list[list[int]]:
    """A group of columns stays together. A row of texts, such as a file and its label, stays one line."""
    if len(grid.text_columns) > 1:
        return [list(range(len(widths)))]
    units = [range(start, end) for _, start, end in grid.spans] or [
        range(column, column + 1) for column in range(len(widths))
    ]
    blocks = [[0]]
    for unit in units[1:]:
        if len(blocks[-1]) > 1 and _span([widths[column] for column in (*blocks[-1], *unit)]) > width:
            blocks.append([0])
        blocks[-1] += unit
    return blocks


def _block(grid: Grid, widths: Sequence[int], columns: Sequence[int]) -> Iterator[str]:
    def padded(cell: str, width: int, is_text: bool) -> str:
        padding = " " * (width - cell_len(printable(cell)))
        return printable(cell) + padding if is_text else padding + printable(cell)

    def line(cells: Sequence[str]) -> str:
        return GAP.join(padded(cells[c], widths[c], c in grid.text_columns) for c in columns).rstrip()

    if spans := [(title, _span(widths[start:end])) for title, start, end in grid.spans if start in columns]:
        yield GAP.join(padded(title, width, True) for title, width in spans).rstrip()
    yield from (line(grid.header), line(["-" * width for width in widths]))
    for title, rows in grid.sections.items():
        yield from ["", title] if title else []
        yield from map(line, rows)
