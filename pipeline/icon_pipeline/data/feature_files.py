"""Files of features that were made elsewhere, behind one interface: HDF5, NPZ, PyTorch and parquet."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.data.labels import SPLIT_WORDS, natural_order, words_of
from icon_pipeline.data.layouts import refuse_other_formats
from icon_pipeline.data.manifests import read_splits, single_labels, split_column
from icon_pipeline.data.tabular import TableFile, column_for, label_names, open_parquet
from icon_pipeline.data.tags import marks_of, tags_in, tags_in_cells
from icon_pipeline.io import absent, refuse_pointer
from icon_pipeline.migrations import Arrays

ARRAY_ROLES = {
    **dict.fromkeys(("features", "feature", "feats", "embeddings", "embedding", "x"), "features"),
    **dict.fromkeys(("labels", "label", "targets", "target", "y"), "labels"),
    **dict.fromkeys(("task", "tasks"), "task"),
}
BY_CLASS = ("class_names", "text_embeddings", "text_aligned")
SPLIT_NAMES = SPLIT_WORDS | dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled")


def arrays_in_torch_file(path: Path) -> Arrays:
    """A dict, nested or not, in which a pair stands for features and labels. No code in the file is run."""
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        raise IconError(f"{path} is cut short, or holds more than tensors, lists and dicts. Save it as NPZ.") from error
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
    cells = TableFile.of_columns(path, table.select(header).to_pydict(), len(table))
    tagged = tags_in_cells(cells.cells(label), cells.lines, label, None)
    task = column_for("task", header, {})
    split = split_column(cells, [name for name in header if name not in (label, task)], {})
    splits = read_splits(cells, split) if split else ["train"] * len(table)
    class_names = label_names(file, label)
    labels = [next(iter(one), None) if isinstance(one, list) else one for one in table[label].to_pylist()]
    labels = [None if class_names and one == -1 else one for one in labels]
    by_role = {"features": features, "labels": np.array(labels, dtype=object)}
    if tagged:
        tags = [str(tag) for tag in range(len(class_names))] or sorted(tags_in(tagged), key=natural_order)
        by_role["labels"] = marks_of(tagged, tags)
        class_names = class_names or tags
    else:
        single_labels(cells, label)  # refuses what is nested
    by_role |= {"task": np.array(cells.cells(task))} if task else {}
    rows = {name: np.array(splits) == name for name in dict.fromkeys(splits)}
    arrays = {f"{name}/{role}": values[own] for name, own in rows.items() for role, values in by_role.items()}
    arrays |= {"class_names": np.array(class_names)} if class_names else {}
    return arrays | {name: np.array(cells.cells(name)) for name in header if name not in (label, task, split)}


def _features_in(table: Any, names: list[str], path: Path) -> tuple[list[str], NDArray[Any]]:
    """One column of lists, or the largest family of numbered columns, such as f0, f1 and so on, in that order."""
    import pyarrow

    def holds_numbers(kind: Any) -> bool:
        return bool(pyarrow.types.is_floating(kind) or pyarrow.types.is_integer(kind) or pyarrow.types.is_boolean(kind))

    kinds = dict(zip(table.column_names, table.schema.types, strict=True))
    families = dict[str, dict[str, int]]()
    for name in names:
        if holds_numbers(kinds[name]) and (numbered := re.fullmatch(r"(.*?)(\d+)", name)):
            families.setdefault(numbered[1], {})[name] = int(numbered[2])
    widest, *rivals = sorted(families.values(), key=len, reverse=True) or [{}]

    lists = [name for name in names if pyarrow.types.is_nested(kinds[name]) and hasattr(kinds[name], "value_type")]
    lengths = {name: set(table[name].combine_chunks().value_lengths().to_pylist()) for name in lists}
    longer = [name for name in lists if max(filter(None, lengths[name]), default=0) >= len(widest)]
    columns = [name for name in lists if ARRAY_ROLES.get(name.lower()) == "features"]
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


class FeatureFile:
    """Arrays by name. `train/features` may also be spelt `train_features` or `X_train`, and so on."""

    def __init__(self, path: Path, kind: str, store: Any) -> None:
        self.path = path
        self.kind = kind
        self._store = store
        self._stored: list[str] = [] if kind == "HDF5" else list(store)
        if kind == "HDF5":
            store.visititems(lambda key, item: self._stored.append(key) if isinstance(item, h5py.Dataset) else None)
        self._keys: dict[str, str] = {}
        for key in sorted(self._stored, key=lambda key: key.replace("_", "/") != _usual_name(key)):
            self._keys.setdefault(_usual_name(key), key)
        if "train/features" not in self._keys:  # arrays that name no split
            self._keys |= {f"train/{role}": self._keys[role] for role in set(ARRAY_ROLES.values()) & self._keys.keys()}
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    @property
    def unread(self) -> list[str]:
        return [key for key in self._stored if key not in self._used]

    def shape(self, name: str) -> tuple[int, ...]:
        """Known without reading the array."""
        if self.kind != "NPZ":
            return tuple(self._store[self.key(name)].shape or ())
        with self._reading(name), self._store.zip.open(self.key(name) + ".npy") as member:
            major, _ = np.lib.format.read_magic(member)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            return tuple(read_header(member)[0])

    def read(self, name: str) -> NDArray[Any]:
        self._used.add(self.key(name))
        with self._reading(name):
            return np.asarray(self._store[self.key(name)][()])

    def blocks(self, name: str, rows: int) -> Iterator[NDArray[Any]]:
        self._used.add(self.key(name))
        with self._reading(name):
            array = self._store[self.key(name)]
            for start in range(0, len(array), rows):
                yield np.asarray(array[start : start + rows])

    def flag(self, name: str) -> bool:
        value = self.read(name) if name in self else self.kind == "HDF5" and self._store.attrs.get(name, False)
        return texts_of(np.asarray(value).reshape(-1))[0].lower() in ("true", "1", "1.0")

    def key(self, name: str) -> str:
        """As the file spells it."""
        if name not in self:
            raise IconError(f"{self.path} has no array {name!r}. It holds: {some(self._stored, 8)}.")
        return self._keys[name]

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except IconError:
            raise
        except Exception as error:  # zipfile, zlib, NumPy and HDF5 each have their own.
            pickled = "allow_pickle" in str(error)
            cause = "it holds pickled objects; save it with a plain dtype, such as str" if pickled else error
            raise IconError(f"Cannot read {name} in {self.path}: {cause}.") from error


@contextmanager
def open_feature_file(path: Path) -> Iterator[FeatureFile]:
    refuse_other_formats(path, list(path.rglob("*")) if path.is_dir() else [path])
    if not path.is_file():
        raise IconError(f"{path} is a folder. Name one file in it.") if path.is_dir() else absent("file", path)
    refuse_pointer(path)
    with ExitStack() as closing:
        try:
            if h5py.is_hdf5(path):
                file = FeatureFile(path, "HDF5", closing.enter_context(h5py.File(path, "r")))
            elif path.suffix.lower() in (".pt", ".pth"):
                file = FeatureFile(path, "PyTorch", arrays_in_torch_file(path))
            elif path.suffix.lower() == ".parquet":
                file = FeatureFile(path, "parquet", arrays_in_parquet(path))
            elif zipfile.is_zipfile(path):
                file = FeatureFile(path, "NPZ", closing.enter_context(np.load(path, allow_pickle=False)))
            else:
                raise IconError(f"{path} is not HDF5, NPZ, .pt or .parquet, or it is cut short.")
        except (OSError, zipfile.BadZipFile) as error:
            raise IconError(f"{path} is damaged: {error}.") from error
        yield file


def texts_of(values: NDArray[Any]) -> list[str]:
    return list(map(text_of, values.tolist()))


def text_of(value: object) -> str:
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def _usual_name(key: str) -> str:
    if (flat := key.replace("/", "_")) in BY_CLASS:
        return flat
    words = words_of(key)
    splits = [SPLIT_NAMES[w] for w in words if w in SPLIT_NAMES]
    roles = [ARRAY_ROLES[w] for w in words if w in ARRAY_ROLES]
    is_plain = len(roles) == 1 and len(splits) == len(words) - 1 <= 1 and not any(map(str.isdecimal, key))
    return "/".join(splits + roles) if is_plain else key
