"""One folder of images for each class."""

import unicodedata
from pathlib import Path

from icon_core.errors import IconError, some
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.images import EXTENSIONS, as_text, find_images, is_litter, subfolders
from icon_pipeline.datasets.registry import DatasetRequest, register_layout
from icon_pipeline.environment.terminal import note

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")


@register_layout("a folder of classes", Path.is_dir)
def read_folder_dataset(request: DatasetRequest) -> ImageDataset:
    return read_folders(request.path, request.test_share, request.seed)


def read_folders(root: Path, test_share: float, seed: int) -> ImageDataset:
    """Reads `train/<class>/` with `test/` or `val/`, or plain `<class>/` folders, which it splits."""
    present = {name.lower(): root / name for name in subfolders(root)}
    train_folder = next((present[name] for name in TRAIN_NAMES if name in present), None)
    if train_folder is not None and not subfolders(train_folder):
        train_folder = None  # a class that is called "train", as CIFAR-100 has one
    test_folders = [present[name] for name in TEST_NAMES if name in present and train_folder]

    train_files = _files_by_class(train_folder or root)
    if not train_files:
        raise IconError(
            f"Found no class folders with images in {train_folder or root}. "
            "Put each class's images in a folder with its name, or give a CSV manifest."
        )
    train = ImageSplit.of_files(root, list(train_files.values()))
    labelled = next(((folder, files) for folder in test_folders if (files := _files_by_class(folder))), None)
    if labelled is None:
        train, test = train.cut(test_share, seed)
        if test.ids:
            note(f"No test split in {root}: holding out {len(test.ids):,} images, by class, with seed {seed}.")
    else:
        test_folder, test_files = labelled
        if strangers := sorted(test_files.keys() - train_files.keys()):
            raise IconError(f"{test_folder} has classes with no training images: {some(strangers)}.")
        if len(test_folders) > 1:
            note(f"Testing on {test_folder}, the first of {some(f.name for f in test_folders)} with classes.")
        test = ImageSplit.of_files(root, [test_files.get(name, []) for name in train_files])
    return ImageDataset(as_text(root.resolve().name), [as_text(name) for name in train_files], train, test)


def _files_by_class(folder: Path) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for name in subfolders(folder):  # macOS and other systems spell one accented name with different code points
        files.setdefault(unicodedata.normalize("NFC", name), []).extend(find_images(folder / name))
    loose = [p.name for p in folder.iterdir() if p.suffix.lower() in EXTENSIONS and not is_litter(p.name)]
    if loose and files:
        note(f"Passing over images in {folder} that are in no class folder: {some(sorted(loose))}.")
    if empty := [name for name, found in files.items() if not found]:
        note(f"Passing over folders in {folder} that hold no images: {some(empty)}.")
    return {name: found for name, found in files.items() if found}
