"""From `--dataset` and `--unlabelled` to one table, and what is said of it before the slow part."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from icon_core.errors import IconError, check_limit, plural, some
from icon_pipeline.data.folders import find_images, is_archive, stem_of, unpacked
from icon_pipeline.data.images import ImageHeader, read_header
from icon_pipeline.data.labels import warn_of_odd_classes
from icon_pipeline.data.layouts import read_folder, read_named_manifest
from icon_pipeline.data.objects import read_object
from icon_pipeline.data.published import PUBLISHED, is_cub, read_transfer_benchmark
from icon_pipeline.data.table import ASIDE, IN_TWO_CLASSES, SPLITS, TEST_COPY, UNLABELLED, ImageTable, Origin
from icon_pipeline.environment import log, warn
from icon_pipeline.io import as_text, require_present
from icon_pipeline.options import ReadingOptions

NAMES_SHOWN = 8
IMAGES_SAMPLED = 256


def require_dataset(name: str | None, root: Path | None) -> None:
    require_present("--root", root)
    if name is not None and name not in PUBLISHED and not Path(name).exists():
        raise IconError(f"No dataset {name!r}. Give a folder, a manifest, an archive, or {', '.join(PUBLISHED)}.")


def dataset_name(source: object, options: ReadingOptions) -> str:
    if not isinstance(source, str | None):
        return type(next(iter(source.values()), source) if isinstance(source, Mapping) else source).__name__.lower()
    path = Path(source or options.unlabelled or "")
    if source in PUBLISHED or (options.layout == "auto" and is_cub(path)):
        return source if source in PUBLISHED else "cub200"
    return as_text(path.resolve().name) if path.is_dir() else stem_of(path)


def load_dataset(source: object, options: ReadingOptions) -> ImageTable:
    """`source` is a name, a path, a Python object, or with `--unlabelled` None."""
    name = dataset_name(source, options)
    if isinstance(source, str):
        require_dataset(source, options.root)
        is_path = source not in PUBLISHED or (source != "cifar100" and not options.root and Path(source).exists())
        table = _read_path(Path(source).absolute(), name, options) if is_path else PUBLISHED[source](options)
        table.origin.is_published |= not is_path
    else:
        table = ImageTable.of() if source is None else read_object(source, options).settled(name, options, sorts=True)
    if options.domains and not any(table.tasks):
        raise IconError(f"--domains reads <domain>/<class>/ folders, and {name} is not such a folder.")
    check_limit("classes", len(table.classes), name)
    check_limit("rows", len(table), name)
    return _with_unlabelled(table, options.unlabelled) if options.unlabelled else table


def _read_path(path: Path, name: str, options: ReadingOptions) -> ImageTable:
    if path.is_file() and not is_archive(path):
        return read_named_manifest(path, options).settled(name, options)
    folder = path if path.is_dir() else unpacked(path)
    if options.layout == "auto" and is_cub(folder):
        table = read_transfer_benchmark("cub200", options.changed(root=folder))
        return table.changed(origin=replace(table.origin, is_published=True))
    return read_folder(folder, options).settled(name, options)


def _with_unlabelled(table: ImageTable, path: Path) -> ImageTable:
    """The ids lead from the dataset's own folder, so that an image keeps its id when a correction labels it."""
    if not (path.is_dir() or is_archive(path)):
        raise IconError(f"--unlabelled takes a folder or an archive of images, and there is none at {path}.")
    folder = path.absolute() if path.is_dir() else unpacked(path)
    if not len(table):
        table = table.changed(origin=Origin("images without labels", folder))
    listed = {image for image in table.images if isinstance(image, str)}
    ids = found = [image for image in find_images(folder) if image not in listed]
    if not (found or len(table)):
        raise IconError(f"Found no images in {path}.")
    if top := table.origin.folder:
        real = (folder.resolve() / Path(image).relative_to(folder) for image in found)
        ids = [Path(os.path.relpath(image, top.resolve())).as_posix() for image in real]
    return ImageTable.joined([table, ImageTable.of(found, ids=list(map(as_text, ids)))])


def announce(table: ImageTable, options: ReadingOptions, names: Mapping[str, str]) -> None:
    """`names` are those that `--class-names` has given."""
    origin = table.origin
    counts = Counter(table.splits[table.are_first(options.per_class)])
    split_source = some(origin.split_source) if counts["test"] else "none"
    if counts["test"] and origin.is_drawn:
        how = "in whole groups" if any(table.groups) else f"from each {'tag' if table.has_tags else 'class'}"
        split_source = f"drawn at random {how}, with seed {options.seed}, since the data has none"
    lists = {
        "Tags" if table.has_tags else "Classes": table.classes,
        "Tasks": list(dict.fromkeys(filter(None, table.tasks))),
        "Factors": list(table.factors),
        "Named": [f"{label} → {name}" for label, name in names.items()],
    }
    beyond = len(table) - counts.total()
    for title, text in (
        ("Layout", origin.layout),
        *((title, f"{len(items):,}: {some(items, NAMES_SHOWN)}") for title, items in lists.items() if items),
        ("Rows", ", ".join(f"{counts[split]:,} {split}" for split in SPLITS if counts[split] or split != UNLABELLED)),
        ("Test split", split_source),
        *origin.notes,
        *(("Passed over", text) for text in origin.passed_over),
        *([("Passed over", f"{plural(beyond, 'image')}, by --per-class")] if beyond else []),
    ):
        log.info(f"{title:<12} {text}")
    for warning in origin.warnings:
        warn(warning)
    warn_of_odd_classes([] if table.has_tags else table.classes, options.keep_label)


def announce_aside(table: ImageTable) -> None:
    aside = table.split(ASIDE)
    if len(rows := aside[aside.reasons == IN_TWO_CLASSES]):
        files = dict[int, list[str]]()
        for image, name, label in zip(rows.digests, rows.ids, rows.labels, strict=True):
            files.setdefault(image, []).append(f"{name} ({label})")
        warn(
            f"{plural(len(files), 'image', 'is/are')} in more than one class, and left out until one is chosen in "
            f"icon review: {some(map(' = '.join, files.values()), 3)}. If the labels are tags, add --tags."
        )
    if lost := sorted(set(table.names_in(aside.labels)) - set(table.classes)):
        warn(f"no training image of {some(lost)} is left, so the cache has no such class.")
    if len(copies := aside.ids[aside.reasons == TEST_COPY]):
        counted = plural(len(copies), "test image", "is a copy/are copies")
        log.info(f"{counted} of training images, and left out of the scores: {some(copies, 3)}.")


def warn_of_unseen_parts(table: ImageTable) -> None:
    """Each kind of file is sampled by itself, so that a few stacks among many photos are seen."""

    def headers(images: ImageTable) -> dict[str, ImageHeader]:
        sample = images[:: -(-len(images) // IMAGES_SAMPLED)]
        return {name: found for name, found in zip(sample.ids, map(read_header, sample.images), strict=True) if found}

    kinds = np.array([one.rpartition(".")[2].lower()[-4:] if isinstance(one, str) else "" for one in table.images])
    sampled = (item for kind in dict.fromkeys(kinds) for item in headers(table[kinds == kind]).items())
    if partial := [f"{name} ({header.part_read})" for name, header in sampled if header.part_read]:
        warn(f"only part of some files is read: {some(partial, 3)}. Save what matters as images of its own.")
