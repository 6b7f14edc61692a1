"""From `--dataset` to labelled images."""

from pathlib import Path

from icon_core.errors import IconError, check_limit
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.datasets import readers
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.name_files import with_names
from icon_pipeline.datasets.registry import DatasetRequest, Reader, reader_for
from icon_pipeline.environment.extras import import_all_of


def load_dataset(
    name: str,
    root: Path | None = None,
    class_list: str = "first100",
    test_share: float = 0.2,
    seed: int = 0,
    choices: ReadingChoices | None = None,
) -> ImageDataset:
    reader = find_reader(name, root)
    choices = choices or ReadingChoices()
    path, root = Path(name).absolute(), root and root.absolute()
    dataset = reader.read(DatasetRequest(name, path, root, class_list, test_share, seed, choices))
    if choices.domains and dataset.train.tasks is None:
        raise IconError(f"--domains reads <domain>/<class>/ folders, and {name} is not such a folder.")
    check_limit("classes", len(dataset.class_names), name)
    check_limit("rows", len(dataset.train.ids) + len(dataset.test.ids), name)
    return with_names(dataset, choices.class_names)


def find_reader(name: str, root: Path | None) -> Reader:
    if root is not None and not root.exists():
        raise IconError(f"--root {root} does not exist.")
    import_all_of(readers)
    return reader_for(name)
