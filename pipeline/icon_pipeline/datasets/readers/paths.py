"""A path that no other reader claims: a folder in any of the usual layouts, a table, or an archive."""

from dataclasses import replace
from pathlib import Path

from icon_pipeline.datasets.archives import is_archive, stem_of, unpacked
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.layouts import LayoutReader
from icon_pipeline.datasets.registry import DatasetRequest, reader_for, register_layout
from icon_pipeline.datasets.tables.manifests import name_by_folders, read_table
from icon_pipeline.datasets.tree import scan, unused


@register_layout("a folder", Path.is_dir, catch_all=True)
def read_folder_dataset(request: DatasetRequest) -> ImageDataset:
    return read_folder(request.path, request, as_text(request.path.resolve().name))


def read_folder(root: Path, request: DatasetRequest, name: str) -> ImageDataset:
    tree = scan(root)
    listing = LayoutReader(root, request.choices).read(tree)
    listing.passed_over += unused(tree, {*(one for one in listing.images if isinstance(one, str)), *listing.tables})
    return listing.dataset(name, request)


@register_layout("a manifest or an archive", Path.is_file, catch_all=True)
def read_file(request: DatasetRequest) -> ImageDataset:
    """A manifest's paths are relative to `--root`, or else to its own folder."""
    path = request.path
    if is_archive(path):
        folder = unpacked(path)
        return replace(reader_for(str(folder)).read(replace(request, path=folder)), name=as_text(stem_of(path)))
    base = request.root or path.parent
    listing = read_table(path, base, base, request.choices.columns)
    if listing.layout.startswith("a list"):
        name_by_folders(listing)
    return listing.dataset(as_text(path.stem), request)
