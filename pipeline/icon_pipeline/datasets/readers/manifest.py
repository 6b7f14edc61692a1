"""A file: a table of images and labels, or an archive of a folder."""

from pathlib import Path

from icon_pipeline.datasets.archives import is_archive, stem_of, unpacked
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.readers.folders import read_folder
from icon_pipeline.datasets.registry import DatasetRequest, register_layout
from icon_pipeline.datasets.tables.manifests import name_by_folders, read_table


@register_layout("a manifest or an archive", Path.is_file)
def read_file(request: DatasetRequest) -> ImageDataset:
    """A manifest's paths are relative to `--root`, or else to its own folder."""
    path = request.path
    if is_archive(path):
        return read_folder(unpacked(path), request, as_text(stem_of(path)))
    base = request.root or path.parent
    listing = read_table(path, base, base, request.choices.columns)
    if listing.layout.startswith("a list"):
        name_by_folders(listing)
    return listing.dataset(as_text(path.stem), request)
