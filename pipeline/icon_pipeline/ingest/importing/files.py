"""Files of features, behind one interface: HDF5, NPZ, PyTorch and parquet."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some
from icon_pipeline.datasets.misreadings import refuse_other_formats
from icon_pipeline.datasets.naming import SPLIT_WORDS, words_of
from icon_pipeline.ingest.importing.tables import ROLES, arrays_in_parquet, arrays_in_torch_file
from icon_pipeline.storage.pointers import refuse_pointer
from icon_pipeline.storage.presence import absent

BY_CLASS = ("class_names", "text_embeddings", "text_aligned")
SPLITS = SPLIT_WORDS | dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled")


class FeatureFile:
    """Arrays by name. `train/features` may also be spelt `train_features` or `X_train`, and so on."""

    def __init__(self, path: Path, kind: str, store: Any) -> None:
        self.path, self.kind, self._store = path, kind, store
        self._stored: list[str] = [] if kind == "HDF5" else list(store)
        if kind == "HDF5":
            store.visititems(lambda key, item: self._stored.append(key) if isinstance(item, h5py.Dataset) else None)
        self._keys: dict[str, str] = {}
        for key in sorted(self._stored, key=lambda key: key.replace("_", "/") != _usual_name(key)):
            self._keys.setdefault(_usual_name(key), key)
        if "train/features" not in self._keys:  # arrays that name no split
            self._keys |= {f"train/{role}": self._keys[role] for role in set(ROLES.values()) & self._keys.keys()}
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
        return texts(np.asarray(value).reshape(-1))[0].lower() in ("true", "1", "1.0")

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
    arrays: Mapping[str, Any]
    try:
        if h5py.is_hdf5(path):
            kind, arrays = "HDF5", h5py.File(path, "r")
        elif path.suffix.lower() in (".pt", ".pth"):
            kind, arrays = "PyTorch", arrays_in_torch_file(path)
        elif path.suffix.lower() == ".parquet":
            kind, arrays = "parquet", arrays_in_parquet(path)
        elif zipfile.is_zipfile(path):
            kind, arrays = "NPZ", np.load(path, allow_pickle=False)
        else:
            raise IconError(f"{path} is not HDF5, NPZ, .pt or .parquet, or it is cut short.")
    except (OSError, zipfile.BadZipFile) as error:
        raise IconError(f"{path} is damaged: {error}.") from error
    try:
        yield FeatureFile(path, kind, arrays)
    finally:
        if hasattr(arrays, "close"):
            arrays.close()


def texts(values: NDArray[Any]) -> list[str]:
    return list(map(text_of, values.tolist()))


def text_of(value: object) -> str:
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def _usual_name(key: str) -> str:
    if (flat := key.replace("/", "_")) in BY_CLASS:
        return flat
    words = words_of(key)
    splits, roles = [SPLITS[w] for w in words if w in SPLITS], [ROLES[w] for w in words if w in ROLES]
    is_plain = len(roles) == 1 and len(splits) == len(words) - 1 <= 1 and not any(map(str.isdecimal, key))
    return "/".join(splits + roles) if is_plain else key
