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
from icon_pipeline.datasets.tables.columns import read_splits, single_labels, split_column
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
    file = open_parquet(path)
    table = file.read()
    names = table.column_names
    label = column_for("label", names, {}) or next((name for name in names if name.lower() == "y"), None)
    columns, features = _features_in(table, [name for name in names if name != label], path)
    header = [name for name in names if name not in columns]
    if label is None:
        raise IconError(f"{path} needs a column called label. It has {some(header, 8)}.")
    cells = zip(*(map(cell_of, table[name].to_pylist()) for name in header), strict=True)
    sheet = Sheet(path, header, list(map(list, cells)), range(len(table)), "parquet")
    single_labels(sheet, label)  # refuses several
    task = column_for("task", header, {})
    split = split_column(sheet, [name for name in header if name not in (label, task)], {})
    splits, class_names = read_splits(sheet, split) if split else ["train"] * len(table), label_names(file, label)
    labels = [next(iter(one), None) if isinstance(one, list) else one for one in table[label].to_pylist()]
    labels = [None if class_names and one == -1 else one for one in labels]
    by_role = {"features": features, "labels": np.array(labels, dtype=object)}
    by_role |= {"task": np.array(sheet.cells(task))} if task else {}
    arrays = {
        f"{name}/{role}": values[np.array(splits) == name]
        for name in dict.fromkeys(splits)
        for role, values in by_role.items()
    }
    arrays |= {"class_names": np.array(class_names)} if class_names else {}
    return arrays | {name: np.array(sheet.cells(name)) for name in header if name not in (label, task, split)}


def _features_in(table: Any, names: list[str], path: Path) -> tuple[list[str], NDArray[Any]]:
    """One column of lists, or the largest family of numbered columns, such as f0, f1 and so on, in that order."""
    import pyarrow

    def holds_numbers(kind: Any) -> bool:
        return bool(pyarrow.types.is_floating(kind) or pyarrow.types.is_integer(kind) or pyarrow.types.is_boolean(kind))

    kinds, families = dict(zip(table.column_names, table.schema.types, strict=True)), dict[str, dict[str, int]]()
    for name in names:
        if holds_numbers(kinds[name]) and (numbered := re.fullmatch(r"(.*?)(\d+)", name)):
            families.setdefault(numbered[1], {})[name] = int(numbered[2])
    widest, *rivals = sorted(families.values(), key=len, reverse=True) or [{}]

    lists = [name for name in names if pyarrow.types.is_nested(kinds[name]) and hasattr(kinds[name], "value_type")]
    lengths = {name: set(table[name].combine_chunks().value_lengths().to_pylist()) for name in lists}
    longer = [name for name in lists if max(filter(None, lengths[name]), default=0) >= len(widest)]
    columns = [name for name in lists if ROLES.get(name.lower()) == "features"]
    columns = columns or [name for name in longer if holds_numbers(kinds[name].value_type)]
    if len(columns) > 1:
        raise IconError(f"{path} has several columns of lists: {some(columns)}. Call the right one features.")
    if columns:
        if len(lengths[columns[0]]) != 1:
            raise IconError(f"The lists in the column {columns[0]!r} of {path} differ in length, or there are none.")
        return columns, table[columns[0]].combine_chunks().flatten().to_numpy(False).reshape(len(table), -1)
    if not widest:
        raise IconError(f"{path} has no column of lists and no numbered columns, only {some(table.column_names, 8)}.")
    if rivals and len(rivals[0]) == len(widest):
        raise IconError(f"{path} has as many columns like {min(widest)} as like {min(rivals[0])}. Keep one family.")
    columns = sorted(widest, key=widest.__getitem__)
    return columns, np.stack([table[name].to_numpy() for name in columns], axis=1)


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
