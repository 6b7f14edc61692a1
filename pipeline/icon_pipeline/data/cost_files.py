"""What `--cost` and `--costs` say, in the user's own spelling of the classes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.data.tabular import key_of_column, possible_headers, read_delimited
from icon_pipeline.io import read_text


def read_cost(text: str, where: str) -> float:
    """A decimal comma will do, unless it may part thousands."""
    try:
        cost = math.nan if re.search(r",\d{3}$", text) else float(text.replace(",", "."))
    except ValueError:
        cost = math.nan
    if not 0 <= cost <= 1e12:
        raise IconError(f"{where}: {text!r} is no cost. Write 0 or more, as 10, 2500 or 0.5.")
    return cost


def read_costs(path: Path) -> Iterator[tuple[str, str, float]]:
    """Each true class, a label and its cost. A row is such a triple, or a true class with a column for each label."""
    text = read_text(path)
    headers = possible_headers(text)
    widest = max(headers, key=lambda header: len(header.cells), default=None)
    header = next((one for one in headers if widest and one.delimiter == widest.delimiter and any(one.cells[1:])), None)
    if not header or not (file := read_delimited(path, text, header)).rows:
        raise IconError(f"{path} is no table of costs, with a row for each true class and a column for each label.")
    keys = list(map(key_of_column, file.header))
    true = next((at for at, key in enumerate(keys) if key.startswith(("true", "actual"))), 0)
    others = [at for at, key in enumerate(keys) if key not in ("", "cost") and at != true]
    given = [at for at in others if len(others) == 1 or keys[at].startswith(("given", "predicted"))]
    for line, row in zip(file.lines, file.rows, strict=True):
        if "cost" in keys and given:
            yield row[true], row[given[0]], read_cost(row[keys.index("cost")], f"{path}, line {line}")
        else:
            for label, cell in zip(file.header[1:], row[1:], strict=True):
                if cell:
                    yield row[0], label, read_cost(cell, f"{path}, line {line}, column {label!r}")
