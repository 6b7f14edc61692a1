"""HDF5 and NPZ files of features, behind one interface."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, some


class FeatureFile:
    """Arrays by name. `train/features` may also be spelt `train_features`."""

    def __init__(self, path: Path, store: Any) -> None:
        self.path, self._store = path, store
        self._is_npz = not isinstance(store, h5py.File)
        keys: list[str] = list(store.files) if self._is_npz else []
        if not self._is_npz:
            store.visititems(lambda key, item: keys.append(key) if isinstance(item, h5py.Dataset) else None)
        self._keys = {key.replace("/", "_"): key for key in keys}

    def __contains__(self, name: str) -> bool:
        return name.replace("/", "_") in self._keys

    def shape(self, name: str) -> tuple[int, ...]:
        """Known without reading the array."""
        if not self._is_npz:
            return tuple(self._store[self._key(name)].shape or ())
        with self._reading(name), self._store.zip.open(self._key(name) + ".npy") as member:
            major, _ = np.lib.format.read_magic(member)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            return tuple(read_header(member)[0])

    def read(self, name: str) -> NDArray[Any]:
        with self._reading(name):
            return np.asarray(self._store[self._key(name)][()])

    def blocks(self, name: str, rows: int) -> Iterator[NDArray[Any]]:
        with self._reading(name):
            array = self._store[self._key(name)]
            for start in range(0, len(array), rows):
                yield np.asarray(array[start : start + rows])

    def flag(self, name: str) -> bool:
        value = self.read(name) if name in self else False if self._is_npz else self._store.attrs.get(name, False)
        return texts(np.asarray(value).reshape(-1))[0].lower() in ("true", "1", "1.0")

    def _key(self, name: str) -> str:
        if name not in self:
            raise IconError(f"{self.path} has no array {name!r}. It holds: {some(self._keys.values(), 8)}.")
        return self._keys[name.replace("/", "_")]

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
    if not path.is_file():
        raise IconError(f"There is no file at {path}.")
    try:
        if h5py.is_hdf5(path):
            store = h5py.File(path, "r")
        elif zipfile.is_zipfile(path):
            store = np.load(path, allow_pickle=False)
        else:
            raise IconError(f"{path} is neither HDF5 nor NPZ, or it is cut short.")
    except (OSError, zipfile.BadZipFile) as error:
        raise IconError(f"{path} is damaged: {error}.") from error
    with store:
        yield FeatureFile(path, store)


def texts(values: NDArray[Any]) -> list[str]:
    return [v.decode("utf-8", "backslashreplace") if isinstance(v, bytes) else str(v) for v in values.tolist()]
