"""A folder, in any of the usual layouts."""

from pathlib import Path

from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.layouts import LayoutReader
from icon_pipeline.datasets.registry import DatasetRequest, register_layout
from icon_pipeline.datasets.tree import scan, unused


@register_layout("a folder", Path.is_dir)
def read_folder_dataset(request: DatasetRequest) -> ImageDataset:
    return read_folder(request.path, request, as_text(request.path.resolve().name))


def read_folder(root: Path, request: DatasetRequest, name: str) -> ImageDataset:
    tree = scan(root)
    listing = LayoutReader(root, request.choices).read(tree)
    listing.passed_over += unused(tree, {*(one for one in listing.images if isinstance(one, str)), *listing.tables})
    return listing.dataset(name, request)
