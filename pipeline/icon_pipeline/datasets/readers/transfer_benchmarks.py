"""ImageNet-R and ImageNet-A (Hendrycks et al., 2021) and CUB-200-2011 (Wah et al., 2011).

Each is read as it ships, or from the train/ and test/ folders that LAMDA-PILOT's users have.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.archives import is_archive, unpacked
from icon_pipeline.datasets.base import ImageDataset, distinct_names
from icon_pipeline.datasets.class_folders import by_top_folders
from icon_pipeline.datasets.protocols import imagenet_names
from icon_pipeline.datasets.readers.paths import read_folder, read_folder_dataset
from icon_pipeline.datasets.registry import DatasetRequest, register_dataset, register_layout
from icon_pipeline.datasets.tree import scan
from icon_pipeline.storage.text_files import read_lines

CLASSES = 200
CUB_PARTS = ("images", "images.txt", "train_test_split.txt")
FOLDERS = {
    "imagenet-r": ("imagenet-r", "imagenet_r"),
    "imagenet-a": ("imagenet-a", "imagenet_a"),
    "cub200": ("CUB_200_2011", "cub", "cub200"),
}


def read_benchmark(name: str, request: DatasetRequest) -> ImageDataset:
    if request.root is None:
        if request.path.is_dir():
            return read_folder_dataset(request)
        raise IconError(f"{request.name} cannot be downloaded automatically. Point --root at your copy.")
    root = unpacked(request.root) if is_archive(request.root) else request.root
    root = next((root / folder for folder in FOLDERS[name] if (root / folder).is_dir()), root)
    is_split_by_lists = name == "cub200" and _is_cub(root)
    dataset = _cub_as_shipped(root, request) if is_split_by_lists else read_folder(root, request, name)
    folders = dataset.class_names
    if name == "cub200":
        spoken = [re.sub(r"^\d+\.", "", folder).replace("_", " ") for folder in folders]
    elif strangers := [folder for folder in folders if folder not in imagenet_names()]:
        raise IconError(f"{root} is not {name}: {some(strangers, 3)} are not ImageNet's WordNet ids.")
    else:
        spoken = [imagenet_names()[folder] for folder in folders]
    understood = dataset.understood
    if len(folders) != CLASSES:
        doubt = f"{name} has {CLASSES} classes, and this copy {len(folders)}."
        understood = replace(understood, doubts=[*understood.doubts, doubt])
    return replace(dataset, class_names=distinct_names(spoken, folders), understood=understood)


def _is_cub(path: Path) -> bool:
    return any(all((folder / name).exists() for name in CUB_PARTS) for folder in (path, path / FOLDERS["cub200"][0]))


@register_layout("CUB-200-2011's folder", _is_cub)
def read_cub_folder(request: DatasetRequest) -> ImageDataset:
    if request.choices.layout != "auto":
        return read_folder_dataset(request)
    return read_benchmark("cub200", replace(request, root=request.path))


def _cub_as_shipped(root: Path, request: DatasetRequest) -> ImageDataset:
    listing = by_top_folders(scan(root / "images"), root / "images", "train")
    try:
        paths, flags = (dict(line.split(maxsplit=1) for line in read_lines(root / name)) for name in CUB_PARTS[1:])
        splits = {path: "train" if flags[number] == "1" else "test" for number, path in paths.items()}
        listing.splits, listing.split_source = [splits[path] for path in listing.ids], ["train_test_split.txt"]
    except (KeyError, ValueError) as error:
        raise IconError(f"images.txt and train_test_split.txt in {root} do not cover its images: {error}.") from error
    return listing.dataset("cub200", request)


for _name in FOLDERS:
    register_dataset(_name)(partial(read_benchmark, _name))
