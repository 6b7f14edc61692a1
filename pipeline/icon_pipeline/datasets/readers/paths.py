"""A path that no other reader claims: a folder in any of the usual layouts, a table, or an archive."""

from dataclasses import replace
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.datasets.archives import is_archive, stem_of, unpacked
from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.given_splits import doubts_about_siblings, refuse_unread_splits
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.layouts import LayoutReader
from icon_pipeline.datasets.misreadings import check_lone_class, other_files, refuse_other_formats
from icon_pipeline.datasets.registry import DatasetRequest, reader_for, register_layout
from icon_pipeline.datasets.tables.manifests import NoLabelledRow, name_by_folders, read_table
from icon_pipeline.datasets.tree import scan, unused


@register_layout("a folder", Path.is_dir, catch_all=True)
def read_folder_dataset(request: DatasetRequest) -> ImageDataset:
    return read_folder(request.path, request, as_text(request.path.resolve().name))


def read_folder(root: Path, request: DatasetRequest, name: str) -> ImageDataset:
    tree, is_auto = scan(root).without(request.choices.pile), request.choices.layout == "auto"
    try:
        listing = LayoutReader(root, request.choices).read(tree)
        if is_auto:
            check_lone_class(tree, listing)
    except IconError:
        # Beside class folders or a manifest, such files are not the cause.
        if len(tree.folders) < 2 and not any(path.suffix.lower() == ".csv" for path in tree.others):
            refuse_other_formats(Path(request.name), other_files(tree))
        raise
    if is_auto and request.test_share and not listing.tables and set(listing.splits) == {"train"}:
        refuse_unread_splits(tree)
    images = (*listing.images, *(image for image, _ in listing.pile))
    used = {*(one for one in images if isinstance(one, str)), *listing.tables, *listing.split_tables}
    listing.passed_over += unused(tree, used)
    return listing.dataset(name, request)


@register_layout("a manifest or an archive", Path.is_file, catch_all=True)
def read_file(request: DatasetRequest) -> ImageDataset:
    """A manifest's paths are relative to `--root`, or else to its own folder."""
    path = request.path
    if is_archive(path):
        folder = unpacked(path)
        return replace(reader_for(str(folder)).read(replace(request, path=folder)), name=as_text(stem_of(path)))
    refuse_other_formats(path, [path])
    base = request.root or path.parent
    try:
        listing = read_table(path, base, base, request.choices.columns)
    except NoLabelledRow as error:
        if not error.pile:
            raise
        return ImageDataset.of_a_pile(as_text(path.stem), ImageSplit.without_labels(error.pile))
    if listing.layout.startswith("a list"):
        name_by_folders(listing)
    listing.doubts_if_drawn += doubts_about_siblings(path)
    return listing.dataset(as_text(path.stem), request)
