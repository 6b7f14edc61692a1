"""From `--dataset` to labelled images."""

from pathlib import Path

from icon_core.errors import IconError
from icon_core.limits import check_limit
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.cifar100 import read_cifar100
from icon_pipeline.datasets.digits import read_digits
from icon_pipeline.datasets.folders import read_folders
from icon_pipeline.datasets.imagenet100 import read_imagenet100
from icon_pipeline.datasets.manifest import read_manifest


def load_dataset(
    name: str, root: Path | None = None, class_list: str = "first100", test_share: float = 0.2, seed: int = 0
) -> ImageDataset:
    """`test_share` and `seed` apply only to data that comes without a test split."""
    if root is not None and not root.exists():
        raise IconError(f"--root {root} does not exist.")
    root = root and root.absolute()
    if name == "cifar100":
        dataset = read_cifar100(root)
    elif name == "imagenet100":
        dataset = read_imagenet100(root, class_list)
    elif Path(name).is_file():
        dataset = read_manifest(Path(name).absolute(), root, test_share, seed)
    elif Path(name).is_dir():
        dataset = read_folders(Path(name).absolute(), test_share, seed)
    elif name == "digits":
        dataset = read_digits(test_share, seed)
    else:
        raise IconError(f"No dataset {name!r}. Give cifar100, imagenet100, digits, a folder or a CSV manifest.")
    check_limit("classes", len(dataset.class_names), name)
    check_limit("rows", len(dataset.train.ids) + len(dataset.test.ids), name)
    return dataset
