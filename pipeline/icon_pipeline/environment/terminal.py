"""Notes and progress bars, on stderr."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LOG_LINES = 30

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spells out control characters, so that a class or file name cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    stderr.print(printable(message))


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Yields `advance(count)`. A terminal gets a bar; a log file gets a line now and then."""
    start = last_line = time.monotonic()
    position = done
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=stderr, transient=True, disable=quiet or not stderr.is_terminal) as display:
        bar = display.add_task(printable(label), total=total, completed=done, status="")

        def advance(count: int) -> None:
            nonlocal position, last_line
            position += count
            now = time.monotonic()
            rate = max(position - done, 1) / max(now - start, 1e-6)
            left = timedelta(seconds=round(max(total - position, 0) / rate))
            status = f"{position:,}/{total:,} {unit}, {rate:,.2f}/s, {left} left"
            display.update(bar, completed=position, status=status)
            if not (quiet or stderr.is_terminal) and now - last_line > SECONDS_BETWEEN_LOG_LINES:
                last_line = now
                note(f"{label}: {status}")

        yield advance
