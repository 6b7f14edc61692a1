"""The three subsets of ImageNet (ILSVRC 2012) that are called ImageNet-100."""

import csv
import io
import tarfile
from dataclasses import replace
from pathlib import Path

from icon_core.errors import IconError, some, unknown
from icon_pipeline.datasets.base import ImageDataset, distinct_names
from icon_pipeline.datasets.class_folders import listing_of
from icon_pipeline.datasets.listing import Listing
from icon_pipeline.datasets.protocols import IMAGENET100_LISTS, imagenet_names
from icon_pipeline.datasets.registry import DatasetRequest, register_dataset
from icon_pipeline.datasets.tree import find_images
from icon_pipeline.storage.text_files import read_lines

EXEMPLARS = 1000
DEVKIT = "ILSVRC2012_devkit_t12"
DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")


@register_dataset("imagenet100")
def read_imagenet100(request: DatasetRequest) -> ImageDataset:
    root, class_list = request.root, request.class_list
    if class_list not in IMAGENET100_LISTS:
        raise unknown("ImageNet-100 class list", class_list, IMAGENET100_LISTS)
    if root is None:
        raise IconError("ImageNet cannot be downloaded automatically. Point --root at your copy.")
    candidates = (root, root / "ILSVRC/Data/CLS-LOC", root / "Data/CLS-LOC")
    base = next((c for c in candidates if (c / "train").is_dir() and (c / "val").is_dir()), None)
    if base is None:
        raise IconError(f"Found no train/ and val/ in {root} or in its ILSVRC/Data/CLS-LOC/.")
    names = {wnid: imagenet_names()[wnid] for wnid in IMAGENET100_LISTS[class_list]}

    def in_folders(split: str) -> dict[str, list[str]]:
        return {wnid: find_images(base / split / wnid) for wnid in names if (base / split / wnid).is_dir()}

    parts = []
    for split, files in {"train": in_folders("train"), "val": in_folders("val") or _flat_validation(base)}.items():
        if missing := [wnid for wnid in names if not files.get(wnid)]:
            raise IconError(
                f"{base / split} has no images for {some(missing)} of the list {class_list!r}. "
                f"--class-list takes {some(IMAGENET100_LISTS)}."
            )
        parts.append(listing_of("a published dataset", ((wnid, files[wnid]) for wnid in names), base, split))
        parts[-1].split_source = ["val/"]
    dataset = Listing.joined(parts).dataset("imagenet100", request)
    return replace(dataset, class_names=distinct_names(list(names.values()), list(names)), exemplars=EXEMPLARS)


def _flat_validation(base: Path) -> dict[str, list[str]]:
    nearby = [base, *list(base.resolve().parents)[:3]]
    wnids = next((found for folder in nearby if (found := _kaggle_labels(folder) or _devkit_labels(folder))), None)
    if wnids is None:
        raise IconError(
            f"{base / 'val'} has no class folders. Put LOC_val_solution.csv or {DEVKIT}(.tar.gz) beside it."
        )
    files: dict[str, list[str]] = {}
    for path in find_images(base / "val"):
        if Path(path).stem not in wnids:
            raise IconError(f"The validation labels have no entry for {path}.")
        files.setdefault(wnids[Path(path).stem], []).append(path)
    return files


def _kaggle_labels(folder: Path) -> dict[str, str] | None:
    path = folder / "LOC_val_solution.csv"
    if not path.is_file():
        return None
    try:
        return {row["ImageId"]: row["PredictionString"].split()[0] for row in csv.DictReader(read_lines(path))}
    except (KeyError, IndexError, AttributeError) as error:
        raise IconError(f"{path} needs an ImageId and a PredictionString in every row.") from error


def _devkit_labels(folder: Path) -> dict[str, str] | None:
    from scipy.io import loadmat

    try:
        if (folder / DEVKIT).is_dir():
            meta, truth = ((folder / DEVKIT / name).read_bytes() for name in DEVKIT_FILES)
        elif (folder / f"{DEVKIT}.tar.gz").is_file():
            with tarfile.open(folder / f"{DEVKIT}.tar.gz") as archive:
                members = [archive.extractfile(f"{DEVKIT}/{name}") for name in DEVKIT_FILES]
                meta, truth = (member.read() for member in members if member)
        else:
            return None
        # The devkit numbers its classes from 1, and not in the order of their WordNet ids.
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ILSVRC2012_val_{row:08d}": wnids[int(label)] for row, label in enumerate(truth.split(), 1)}
    except Exception as error:  # scipy and tarfile raise many kinds.
        raise IconError(f"The devkit in {folder} is damaged or incomplete: {error}.") from error
