"""Which image, under which change, goes into each row of each table."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError, check_limit, unknown
from icon_pipeline.cache.writer import Layout
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets.base import ImageDataset, ImageSplit, first_rows
from icon_pipeline.datasets.images import RawImage, UnreadableImage, read_image
from icon_pipeline.encoding.streaming import Job
from icon_pipeline.encoding.views import AUGMENT, FACTORS, View


@dataclass(frozen=True)
class Plan:
    split: ImageSplit
    layout: Layout

    def job(self, table: str, index: int, span: slice) -> Job:
        columns, attributes = self.layout.columns, self.layout.attributes
        if "source_row" not in columns:
            return Job(table, index, self.split.images[span])
        rows, values, repeats = columns["source_row"][span], columns["factors"][span, 0], columns["repeat"][span]
        views = [
            View(attributes["factor_names"][0], float(value), (attributes["seed"], _salt(table), row, repeat))
            for row, value, repeat in zip(rows.tolist(), values, repeats.tolist(), strict=True)
        ]
        return Job(table, index, [self.split.images[row] for row in rows], views)


def split_plans(dataset: ImageDataset, tuned_on: NDArray[np.int64] | None = None) -> dict[str, Plan]:
    layouts = {n: Layout.of_split(s.labels, s.ids, s.tasks, s.factors, s.contents) for n, s in dataset.splits.items()}
    if tuned_on is not None:
        layouts["train"] = layouts["train"].with_tuned_on(tuned_on)
    return {name: Plan(split, layouts[name]) for name, split in dataset.splits.items()}


def view_plans(dataset: ImageDataset, options: ExtractOptions) -> Iterator[tuple[str, Plan]]:
    """Training images get augmentations and one random value of each factor; test images get its whole grid."""
    views, shifts, seed = options.views, options.shifts, options.seed

    def plan(split: ImageSplit, factor: str, rows: NDArray[np.int64], values: NDArray[np.float64]) -> Plan:
        per_image = values.shape[1]
        source_rows = rows.repeat(per_image)
        columns = {
            "labels": split.labels[source_rows],
            "source_row": source_rows,
            "factors": values.reshape(-1, 1).astype(np.float64),
            # A test image keeps its texture or background at every value, so that one thing moves.
            "repeat": np.tile(np.arange(per_image) * (factor == AUGMENT), len(rows)),
        }
        settings = {"factor_names": [factor], "seed": seed, "images": len(rows), "views_an_image": per_image}
        return Plan(split, Layout(columns, settings))

    train_rows = first_rows(dataset.train.labels, options.view_per_class)
    test_rows = first_rows(dataset.test.labels, options.shift_per_class or options.view_per_class)
    check_limit("rows", views * len(train_rows), "--views")
    if views:
        values = np.full((len(train_rows), views), np.nan)
        yield f"views/train-{AUGMENT}", plan(dataset.train, AUGMENT, train_rows, values)
    for factor in FACTORS if "all" in shifts else shifts:
        if factor not in FACTORS:
            raise unknown("shift", factor, (*FACTORS, "all"))
        train, test, grid = train_rows, test_rows, FACTORS[factor].grid
        if factor == "background":
            train, test = _masked(dataset.train, train), _masked(dataset.test, test)
            if not len(train) + len(test) and factor in shifts:
                raise IconError("The background shift needs images with an alpha mask, and these have none.")
        values = np.random.default_rng([seed, _salt(factor)]).uniform(min(grid), max(grid), (len(train), 1))
        if len(train):
            yield f"views/train-{factor}", plan(dataset.train, factor, train, values)
        if len(test):
            yield f"views/test-{factor}", plan(dataset.test, factor, test, np.tile(grid, (len(test), 1)))


def _salt(name: str) -> int:
    return zlib.crc32(name.encode())


def _masked(split: ImageSplit, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    def has_mask(raw: RawImage) -> bool:
        try:
            image = read_image(raw)
        except UnreadableImage:
            return False
        return image.mode == "RGBA" and bool(np.asarray(image)[..., 3].min() < 255)

    return np.array([row for row in rows if has_mask(split.images[row])], dtype=np.int64)
