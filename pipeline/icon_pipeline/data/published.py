"""The published datasets, from a download or from any usual copy."""

import csv
import functools
import io
import json
import os
import pickle
import re
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np

from icon_core.errors import IconError, some, unknown
from icon_pipeline.data.folders import by_top_folders, find_images, is_archive, scan, table_of_folders, unpacked
from icon_pipeline.data.labels import distinct_names
from icon_pipeline.data.layouts import read_folder
from icon_pipeline.data.table import SPLITS, ImageTable, Origin
from icon_pipeline.data.tabular import open_parquet
from icon_pipeline.digests import file_digest
from icon_pipeline.environment import cause_of, explained, log, why_unreachable
from icon_pipeline.io import Json, read_lines, sole_writer
from icon_pipeline.options import ReadingOptions

_FACTS = json.loads(files("icon_pipeline.data").joinpath("protocols.json").read_text("utf-8"))
CIFAR100_NAMES: list[str] = _FACTS["cifar100_names"]
CONTINUAL_CLIP_ORDER: list[int] = _FACTS["cifar100_continual_clip_order"]
IMAGENET100_LISTS: dict[str, list[str]] = _FACTS["imagenet100"]  # WordNet ids
DEVKIT = "ILSVRC2012_devkit_t12"
IMAGENET100_EXEMPLARS = 1000
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DOWNLOADS = Path("data/downloads")
CIFAR100_REPO = "uoft-cs/cifar100"
CIFAR100_REVISION: Json = {"repo_type": "dataset", "revision": "aadb3af77e9048adbea6b47c21a81e47dd092ae5"}
CIFAR100_SHA256 = {
    "cifar100/train-00000-of-00001.parquet": "694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
    "cifar100/test-00000-of-00001.parquet": "98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
}
TRANSFER_CLASSES = 200
TRANSFER_FOLDERS = {
    "imagenet-r": ("imagenet-r", "imagenet_r"),
    "imagenet-a": ("imagenet-a", "imagenet_a"),
    "cub200": ("CUB_200_2011", "cub", "cub200"),
}
CUB_PARTS = ("images", "images.txt", "train_test_split.txt")


@functools.cache
def imagenet_names() -> dict[str, str]:
    """From WordNet ids to the names that CLIP's zero-shot results use."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def read_digits(options: ReadingOptions) -> ImageTable:
    """scikit-learn's (Alpaydin and Kaynak, 1998), in black on a transparent ground so that it can be shifted too."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.zeros((*digits.images.shape, 4), dtype=np.uint8)
    pixels[..., 3] = (digits.images * (255 / 16)).round()
    labels = [DIGITS[number] for number in digits.target]
    table = ImageTable.of(pixels, ids=list(map(str, range(len(pixels)))), labels=labels, splits="train")
    return table.settled("digits", options)


def read_cifar100(options: ReadingOptions) -> ImageTable:
    """Krizhevsky (2009)."""
    root = options.root.absolute() if options.root else _download_cifar100()
    if root.is_file():
        root = root.parent if root.suffix == ".parquet" else unpacked(root)
    for folder in (root, root / "cifar-100-python", root / "cifar-100-binary", root / "cifar100"):
        for ending in ("*.parquet", "", ".bin"):
            train, test = ([path for path in folder.glob(split + ending) if path.is_file()] for split in SPLITS[:2])
            if len(train) == len(test) == 1:
                return ImageTable.joined([_cifar100_split(train[0], "train"), _cifar100_split(test[0], "test")])
    if archives := sorted(root.glob("cifar-100-*.tar.gz")):
        return read_cifar100(options.changed(root=archives[-1]))
    if not (root / "train").is_dir() or not (root / "test").is_dir():
        raise IconError(
            f"Found no CIFAR-100 at {root}. --root takes the official archive, its unpacked folder, "
            "a folder with the hub's parquet files, or one with train/<class>/ and test/<class>/."
        )
    table = read_folder(root, options).settled("cifar100", options)
    if table.classes != CIFAR100_NAMES:
        raise IconError(f"The folders in {root} are not CIFAR-100's classes. Use --dataset {root}.")
    return table


def _download_cifar100() -> Path:
    """A copy that is already here comes first, since a cache that was begun from one source needs that one."""
    from huggingface_hub import hf_hub_download
    from torchvision.datasets import CIFAR100, utils

    if all((DOWNLOADS / Path(name).name).exists() for name in CIFAR100_SHA256):
        return DOWNLOADS
    if not (DOWNLOADS / CIFAR100.filename).exists():
        try:
            if cause := why_unreachable(CIFAR100_REPO, list(CIFAR100_SHA256), **CIFAR100_REVISION):
                raise ConnectionError(cause)
            files = [Path(hf_hub_download(CIFAR100_REPO, name, **CIFAR100_REVISION)) for name in CIFAR100_SHA256]
            if list(map(file_digest, files)) != list(CIFAR100_SHA256.values()):
                raise ValueError("a checksum is wrong")
            return files[0]
        except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
            log.info(f"Could not get CIFAR-100 from the hub: {cause_of(error)}. Trying its authors' site.")
    with explained("download CIFAR-100", "Try again, or point --root at a copy."), sole_writer(DOWNLOADS):
        utils.download_url(CIFAR100.url, DOWNLOADS, md5=CIFAR100.tgz_md5)
    return Path(DOWNLOADS, CIFAR100.filename)


class _ArrayUnpickler(pickle.Unpickler):
    """torchvision's reader takes no copy but the original, since it lets a pickle run code."""

    def find_class(self, module: str, name: str) -> type:
        if module.split(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return type(name, (list,), {"__init__": lambda *_: None, "__setstate__": list.extend})  # which keeps the state


def _cifar100_split(path: Path, split: str) -> ImageTable:
    with explained(f"read {path}", "It is damaged, or is not CIFAR-100's."):
        if path.suffix == ".parquet":
            columns = open_parquet(path).read(columns=["img", "fine_label"], use_threads=False).to_pydict()
            images = [image["bytes"] for image in columns["img"]]
            numbers = columns["fine_label"]
        else:
            if path.suffix == ".bin":
                records = np.fromfile(path, [("coarse", "u1"), ("fine", "u1"), ("planes", "u1", 3072)])
                planes = records["planes"]
                numbers = records["fine"]
            else:
                content = _ArrayUnpickler(io.BytesIO(path.read_bytes()), encoding="bytes").load()
                content = {os.fsdecode(key): value for key, value in content.items()}
                planes = np.frombuffer(content["data"][-1], np.uint8)
                numbers = content["fine_labels"]
            images = list(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        labels = [CIFAR100_NAMES[number] for number, _ in zip(numbers, images, strict=True)]
    ids = [f"{split}/{row}" for row in range(len(images))]
    origin = Origin(split_source=["the dataset's own"])
    return ImageTable.of(images, origin, ids=ids, labels=labels, splits=split, classes=CIFAR100_NAMES)


def read_imagenet100(options: ReadingOptions) -> ImageTable:
    """One of the three subsets of ILSVRC 2012 that have this name."""
    if (wnids := IMAGENET100_LISTS.get(options.class_list)) is None:
        raise unknown("ImageNet-100 class list", options.class_list, IMAGENET100_LISTS)
    root = _required_root("ImageNet", options)
    candidates = (root, root / "ILSVRC/Data/CLS-LOC", root / "Data/CLS-LOC")
    if not (base := next((one for one in candidates if (one / "train").is_dir() and (one / "val").is_dir()), None)):
        raise IconError(f"Found no train/ and val/ in {root} or in its ILSVRC/Data/CLS-LOC/.")
    parts = []
    for split in ("train", "val"):
        files = {wnid: find_images(base / split / wnid) for wnid in wnids if (base / split / wnid).is_dir()}
        files = files if files or split == "train" else _flat_validation(base)
        if missing := [wnid for wnid in wnids if not files.get(wnid)]:
            raise IconError(f"{base / split} has no images for {some(missing)} of --class-list {options.class_list}.")
        parts.append(table_of_folders("", ((wnid, files[wnid]) for wnid in wnids), base, split))
    table = ImageTable.joined(parts).changed(origin=Origin(split_source=["val/"], exemplars=IMAGENET100_EXEMPLARS))
    return _with_names(table.settled("imagenet100", options), [imagenet_names()[wnid] for wnid in wnids])


def _flat_validation(base: Path) -> dict[str, list[str]]:
    with explained(f"read the validation labels near {base}", "They are damaged or incomplete."):
        wnids = next(filter(None, map(_validation_labels, [base, *list(base.resolve().parents)[:3]])), None)
    if wnids is None:
        raise IconError(f"{base / 'val'} has no class folders. Put LOC_val_solution.csv or {DEVKIT} beside it.")
    files: dict[str, list[str]] = {}
    for path in find_images(base / "val"):
        if Path(path).stem not in wnids:
            raise IconError(f"The validation labels have no entry for {path}.")
        files.setdefault(wnids[Path(path).stem], []).append(path)
    return files


def _validation_labels(folder: Path) -> dict[str, str] | None:
    from scipy.io import loadmat

    if (kaggle := folder / "LOC_val_solution.csv").is_file():
        return {row["ImageId"]: row["PredictionString"].split()[0] for row in csv.DictReader(read_lines(kaggle))}
    devkit = folder / DEVKIT
    if not devkit.is_dir():
        if not is_archive(packed := folder / f"{DEVKIT}.tar.gz"):
            return None
        devkit = unpacked(packed)
    # It numbers its classes from 1, and not in the order of their WordNet ids.
    synsets = loadmat(devkit / "data/meta.mat", squeeze_me=True)["synsets"]
    wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    truth = read_lines(devkit / "data/ILSVRC2012_validation_ground_truth.txt")
    return {f"ILSVRC2012_val_{row:08d}": wnids[int(label)] for row, label in enumerate(truth, 1)}


def read_transfer_benchmark(name: str, options: ReadingOptions) -> ImageTable:
    """ImageNet-R or ImageNet-A (Hendrycks et al., 2021), or CUB-200-2011 (Wah et al., 2011).

    Each is read as it ships, or from the train/ and test/ folders that LAMDA-PILOT's users have.
    """
    root = _required_root(name, options)
    root = unpacked(root) if is_archive(root) else root
    root = next((root / folder for folder in TRANSFER_FOLDERS[name] if (root / folder).is_dir()), root)
    table = _cub_as_shipped(root) if name == "cub200" and is_cub(root) else read_folder(root, options)
    table = table.settled(name, options)
    if len(table.classes) != TRANSFER_CLASSES:
        table.origin.warnings.append(f"{name} has {TRANSFER_CLASSES} classes, and this copy {len(table.classes)}.")
    if name == "cub200":
        return _with_names(table, [re.sub(r"^\d+\.", "", folder).replace("_", " ") for folder in table.classes])
    if strangers := [folder for folder in table.classes if folder not in imagenet_names()]:
        raise IconError(f"{root} is not {name}: {some(strangers, 3)} are not ImageNet's WordNet ids.")
    return _with_names(table, [imagenet_names()[folder] for folder in table.classes])


def is_cub(path: Path) -> bool:
    return any(all((folder / name).exists() for name in CUB_PARTS) for folder in (path, path / "CUB_200_2011"))


def _cub_as_shipped(root: Path) -> ImageTable:
    table = by_top_folders(scan(root / "images"), root / "images", "train")
    table.origin.split_source = [CUB_PARTS[2]]
    with explained(f"read the split of {root}", "images.txt and train_test_split.txt must cover its images."):
        paths, flags = (dict(line.split(maxsplit=1) for line in read_lines(root / name)) for name in CUB_PARTS[1:])
        splits = {path: "train" if flags[number] == "1" else "test" for number, path in paths.items()}
        return table.changed(splits=[splits[path] for path in table.ids])


def _required_root(name: str, options: ReadingOptions) -> Path:
    if options.root is None:
        raise IconError(f"{name} cannot be downloaded automatically. Point --root at your copy.")
    return options.root.absolute()


def _with_names(table: ImageTable, names: list[str]) -> ImageTable:
    return table.renamed(dict(zip(table.classes, distinct_names(names, table.classes), strict=True)))


PUBLISHED: dict[str, Callable[[ReadingOptions], ImageTable]] = {
    "cifar100": read_cifar100,
    "imagenet100": read_imagenet100,
    **{name: partial(read_transfer_benchmark, name) for name in TRANSFER_FOLDERS},
    "digits": read_digits,
}
