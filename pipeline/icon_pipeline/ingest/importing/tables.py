"""PyTorch and parquet files of features, as named arrays in memory."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.datasets.tables.columns import read_splits
from icon_pipeline.datasets.tables.parquet import label_names, open_parquet
from icon_pipeline.datasets.tables.sheet import Sheet, column_for
from icon_pipeline.datasets.tables.text import cell_of

Arrays = dict[str, NDArray[Any]]

ROLES = {
    **dict.fromkeys(("features", "feature", "feats", "embeddings", "embedding", "x"), "features"),
    **dict.fromkeys(("labels", "label", "targets", "target", "y"), "labels"),
    **dict.fromkeys(("task", "tasks"), "task"),
}


def arrays_in_torch_file(path: Path) -> Arrays:
    """A dict, nested or not, in which a pair stands for features and labels. No code in the file is run."""
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        raise IconError(
            f"{path} is cut short, or holds more than tensors, lists and dicts. Save tensors with torch.save, or NPZ."
        ) from error
    return dict(_flattened(content, ()))


def arrays_in_parquet(path: Path) -> Arrays:
    """The features are one column of lists, or the columns that are numbered, as f0, f1 and so on."""
    import pyarrow

    file = open_parquet(path)
    table = file.read()
    nested = [field for field in table.schema if pyarrow.types.is_nested(field.type)]
    lists = [field.name for field in nested if hasattr(field.type, "value_type")]
    columns = [name for name in lists if name.lower() in ROLES] or lists
    if len(columns) > 1:
        raise IconError(f"{path} has several columns of lists: {some(columns)}. Call the right one features.")
    if columns:
        if len(set(table[columns[0]].combine_chunks().value_lengths().to_pylist())) != 1:
            raise IconError(f"The lists in the column {columns[0]!r} of {path} differ in length, or there are none.")
        features = table[columns[0]].combine_chunks().flatten().to_numpy(False).reshape(len(table), -1)
    elif columns := [name for name in table.column_names if re.fullmatch(r"[A-Za-z_]*\d+", name)]:
        features = np.stack([table[name].to_numpy() for name in columns], axis=1)
    else:
        raise IconError(f"{path} has no column of lists and no numbered columns, only {some(table.column_names, 8)}.")

    header = [name for name in table.column_names if name not in columns]
    label = column_for("label", header, {}) or next((name for name in header if name.lower() == "y"), None)
    if label is None or table[label].null_count:
        raise IconError(f"{path} needs a column called label, with a value in every row. It has {some(header, 8)}.")
    cells = zip(*(map(cell_of, table[name].to_pylist()) for name in header), strict=True)
    sheet = Sheet(path, header, list(map(list, cells)), range(len(table)), "parquet")
    task = column_for("task", header, {})
    splitting = read_splits(sheet, [name for name in header if name not in (label, task)], {})
    split, splits = splitting or ("", ["train"] * len(table))
    by_role = {"features": features, "labels": np.array(table[label].to_pylist())}
    by_role |= {"task": np.array(sheet.cells(task))} if task else {}
    arrays = {
        f"{name}/{role}": values[np.array(splits) == name]
        for name in dict.fromkeys(splits)
        for role, values in by_role.items()
    }
    arrays |= {"class_names": np.array(names)} if (names := label_names(file, label)) else {}
    return arrays | {name: np.array(sheet.cells(name)) for name in header if name not in (label, task, split)}


def _flattened(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, NDArray[Any]]]:
    if isinstance(content, tuple | list) and len(content) == 2 and np.ndim(content[0]) == 2:
        content = dict(zip(("features", "labels"), content, strict=True))
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flattened(value, (*keys, str(key)))
    elif isinstance(content, torch.Tensor):
        yield "/".join(keys), (content.float() if content.dtype == torch.bfloat16 else content).detach().numpy()
    else:
        try:
            yield "/".join(keys), np.asarray(content)
        except ValueError:  # a ragged list, which is then named among the arrays that are not read
            yield "/".join(keys), np.zeros(0)
