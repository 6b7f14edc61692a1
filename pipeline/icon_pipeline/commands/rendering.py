"""Results on stdout, and the library's log and warnings on stderr. No text is read as markup."""

import json
import logging
import shutil
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import rich.box
import rich.table
from rich.console import Console

from icon_pipeline.environment import IconWarning, log, printable, stderr
from icon_pipeline.report.tables import Block, Table

TABLE_STYLE: Any = {"title_justify": "left", "show_edge": False, "pad_edge": False, "collapse_padding": True}


def show_json(result: object) -> None:
    print(json.dumps(result, indent=1, default=lambda record: record.as_json()))


def show_blocks(*blocks: Block) -> None:
    for block in blocks:
        if isinstance(block, Table):
            _show_table(block)
        elif isinstance(block, dict):
            widest = max(map(len, block))
            _show_wrapped([f"{name:<{widest}}  {value}" for name, value in block.items()], " " * (widest + 2))
        elif isinstance(block, list):
            _show_wrapped(block)
        else:
            print(printable(block))


def _show_wrapped(texts: Sequence[str], indent: str = "") -> None:
    """Never broken inside a word, so that a path can be copied."""
    width = shutil.get_terminal_size().columns
    for text in map(printable, texts):
        print(textwrap.fill(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False))


def note(message: str) -> None:
    stderr.print(printable(message))


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    def show(message: object, category: type[Warning], *more: Any) -> None:
        note(f"Warning: {message}") if category is IconWarning else as_python_does(message, category, *more)

    with warnings.catch_warnings(action="always", category=IconWarning), ExitStack() as restoring:
        as_python_does: Any = warnings.showwarning
        warnings.showwarning = show  # type: ignore[assignment]
        restoring.callback(log.setLevel, log.level)
        restoring.callback(setattr, log, "propagate", log.propagate)
        log.setLevel(logging.INFO)
        log.propagate = False  # or a library that gives the root logger a handler would double every line
        log.addHandler(handler := _Notes())
        restoring.callback(log.removeHandler, handler)
        yield


def _show_table(table: Table) -> None:
    """No cell is cut. Where the terminal is narrow, each group of columns goes below the last."""
    console = Console(markup=False, highlight=False, emoji=False, color_system=None, width=10_000)
    width = shutil.get_terminal_size().columns
    blocks = [("", range(1, len(table.header)))]
    if table.groups and console.measure(_drawn(table, "", blocks[0][1])).maximum > width:
        blocks = [(title, range(start, end)) for title, start, end in table.spans[1:]]
    for title, columns in blocks:
        with console.capture() as drawn:
            console.print(_drawn(table, title, columns))
        print(*(line.rstrip() for line in drawn.get().splitlines()), *[""] * (len(blocks) > 1), sep="\n")
    _show_wrapped(["", *table.notes] if table.notes else [])


def _drawn(table: Table, title: str, columns: Sequence[int]) -> rich.table.Table:
    drawn = rich.table.Table(title=printable(title), box=rich.box.SIMPLE_HEAD, **TABLE_STYLE)
    for column in (0, *columns):
        header = (table.header if title else table.flat_header)[column]
        drawn.add_column(printable(header), justify="left" if column in table.text_columns else "right")
    for section, rows in table.sections.items():
        for row in [[""], [section]] * bool(section) + [[row[column] for column in (0, *columns)] for row in rows]:
            drawn.add_row(*map(printable, row))
    return drawn


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())
