"""CIFAR-100 (Krizhevsky, 2009), from a download or from any usual copy."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.download import DownloadFailed, download, download_from_hub
from icon_pipeline.datasets.images import RawImage
from icon_pipeline.datasets.protocols import CIFAR100_NAMES
from icon_pipeline.datasets.readers.paths import read_folder
from icon_pipeline.datasets.registry import DatasetRequest, register_dataset
from icon_pipeline.environment.terminal import note

ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
ARCHIVE_MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
HUB_REPO, HUB_REVISION = "uoft-cs/cifar100", "aadb3af77e9048adbea6b47c21a81e47dd092ae5"
HUB_SHA256 = {
    "cifar100/train-00000-of-00001.parquet": "694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
    "cifar100/test-00000-of-00001.parquet": "98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
}
DOWNLOADS = Path("data/downloads")
SPLITS = ("train", "test")


@register_dataset("cifar100")
def read_cifar100(request: DatasetRequest) -> ImageDataset:
    root = request.root or _download()
    try:
        splits = _read_packed(root)
    except (pickle.UnpicklingError, tarfile.TarError, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise IconError(f"{root} is damaged or is not CIFAR-100: {error}.") from error
    if splits is not None:
        return ImageDataset("cifar100", CIFAR100_NAMES, *splits)
    if root.is_dir() and all((root / split).is_dir() for split in SPLITS):
        dataset = read_folder(root, request, "cifar100")
        if dataset.class_names != CIFAR100_NAMES:
            raise IconError(f"The folders in {root} are not CIFAR-100's classes. Use --dataset {root}.")
        return dataset
    raise IconError(
        f"Found no CIFAR-100 at {root}. --root takes the official archive, its unpacked folder, "
        "a folder with the hub's parquet files, or one with train/<class>/ and test/<class>/."
    )


def _download() -> Path:
    """A copy that is already here comes first, since a cache that was begun from one source needs that one."""
    archive = DOWNLOADS / ARCHIVE_URL.rsplit("/", 1)[1]
    parquet = [DOWNLOADS / Path(name).name for name in HUB_SHA256]
    if all(path.exists() for path in parquet):
        return parquet[0]
    if not archive.exists():
        try:
            files = [download_from_hub(HUB_REPO, HUB_REVISION, name, sha256) for name, sha256 in HUB_SHA256.items()]
            return files[0]
        except DownloadFailed as error:
            note(f"Could not get CIFAR-100 from the hub: {error}. Trying its authors' site, which can be slow.")
    try:
        return download(ARCHIVE_URL, archive, "md5", ARCHIVE_MD5)
    except DownloadFailed as error:
        raise IconError(
            f"Could not download CIFAR-100 ({error}). Run this again to resume, or point --root at a copy."
        ) from error


def _read_packed(root: Path) -> tuple[ImageSplit, ImageSplit] | None:
    if root.is_file() and root.suffix != ".parquet":
        with tarfile.open(root) as archive:
            wanted = (member for member in archive if Path(member.name).stem in SPLITS and member.isfile())
            content = {Path(m.name).name: file.read() for m in wanted if (file := archive.extractfile(m))}
        suffix, parse = (".bin", _from_binary) if "train.bin" in content else ("", _from_pickle)
        return parse("train", content["train" + suffix]), parse("test", content["test" + suffix])
    root = root.parent if root.is_file() else root
    layouts = {"{}*.parquet": _from_parquet, "{}": _from_pickle, "{}.bin": _from_binary}
    for folder in (root, root / "cifar-100-python", root / "cifar-100-binary", root / "cifar100"):
        for pattern, parse in layouts.items():
            train, test = ([p for p in folder.glob(pattern.format(split)) if p.is_file()] for split in SPLITS)
            if len(train) == len(test) == 1:
                return parse("train", train[0].read_bytes()), parse("test", test[0].read_bytes())
    archives = sorted(root.glob("cifar-100-*.tar.gz"))
    return _read_packed(archives[-1]) if archives else None


class _Inert:
    """Stands in for whatever a pickle asks to build, and only keeps the state that it is given."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")


def _from_pickle(split: str, raw: bytes) -> ImageSplit:
    content = _DataUnpickler(io.BytesIO(raw), encoding="bytes").load()
    content = {key.decode() if isinstance(key, bytes) else key: value for key, value in dict(content).items()}
    pixels = np.frombuffer(getattr(content["data"], "state", [None])[-1], dtype=np.uint8)
    return _split(split, list(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), content["fine_labels"])


def _from_binary(split: str, raw: bytes) -> ImageSplit:
    rows = np.frombuffer(raw, dtype=np.uint8).reshape(-1, 3074)
    return _split(split, list(rows[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), rows[:, 1])


def _from_parquet(split: str, raw: bytes) -> ImageSplit:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(io.BytesIO(raw)).read(columns=["img", "fine_label"], use_threads=False)
    return _split(split, [image["bytes"] for image in table["img"].to_pylist()], table["fine_label"].to_pylist())


def _split(split: str, images: list[RawImage], labels: Any) -> ImageSplit:
    labels = np.asarray(labels, dtype=np.int64)
    if len(labels) != len(images) or labels.min() < 0 or labels.max() >= len(CIFAR100_NAMES):
        raise ValueError(f"its {split} labels do not fit its images")
    return ImageSplit(images, [f"{split}/{row}" for row in range(len(images))], labels)
