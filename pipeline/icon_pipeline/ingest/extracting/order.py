"""What one `icon extract` asks for."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import torch

from icon_pipeline.backbones.base import Backbone
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.corrections import Corrections, corrected
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.piles import without_labelled_copies
from icon_pipeline.encoding.precision import choose_precision
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.ingest.filling.plans import split_plans, view_plans
from icon_pipeline.ingest.tuning.applying import needs_labels
from icon_pipeline.ingest.tuning.first_task import first_task
from icon_pipeline.schema.caches import CacheHeader, CacheSettings, DatasetIdentity, DrawnSplit
from icon_pipeline.schema.features import TextSettings


def device_and_precision(options: ExtractOptions) -> tuple[torch.device, str]:
    """With a cluster, `--device` is for the workers, and this node need not have one like it."""
    if options.wants_a_clusters_gpus:
        return choose_device(), choose_precision(options.precision, torch.device("cuda"))
    device = choose_device(options.device)
    return device, choose_precision(options.precision, device)


class Order:
    """The images, with a digest of each, and the tables that they are to fill."""

    def __init__(
        self, given: ImageDataset, options: ExtractOptions, text: TextSettings | None, corrections: Corrections
    ) -> None:
        self.options, self.text, self.corrections, self.drawn_split = options, text, corrections, None
        self.device, self.precision = device_and_precision(options)
        if given.test.drawn_from:
            group = options.reading.columns.get("group") if given.train.groups else None
            self.drawn_split = DrawnSplit(test_share=options.test_share, seed=options.seed, group=group)
            whole, held = given.test.drawn_from
            train, test = whole.with_contents().divided(held)
            given = replace(given, train=train, test=test)
        self.given = given if options.per_class else given.with_contents()  # before `--per-class`
        dataset = given.first(options.per_class).with_contents() if options.per_class else self.given
        self.uncorrected = without_labelled_copies(dataset)
        self.dataset = corrected(self.uncorrected, corrections)[0]
        self.identity = DatasetIdentity(fingerprint=self.dataset.fingerprint(), per_class=options.per_class)

        self.first_task = first_task(self.dataset, options) if needs_labels(options) else None
        tuned_on = self.first_task.rows if self.first_task and self.first_task.record.images else None
        self.plans = split_plans(self.dataset, tuned_on) | dict(view_plans(self.dataset, options))
        self.rows = sum(len(plan.layout.columns["labels"]) for plan in self.plans.values())

    def settings(self, backbone: Backbone, precision: str) -> CacheSettings:
        return CacheSettings(
            dataset=self.identity,
            backbone=backbone.identity,
            precision=precision,
            merge_tokens=self.options.merge_tokens,
            text=self.text,
        )

    def with_its_dataset(self, header: CacheHeader, out: Path) -> CacheHeader:
        return header.changed(
            settings=header.settings.changed(dataset=self.identity),
            classes=len(self.dataset.class_names),
            drawn_split=self.drawn_split,
            images_folder=_from_cache(self.dataset.folder or self.dataset.train.folder(), out),
            unlabelled_folder=_from_cache(self.options.unlabelled, out),
        )


def _from_cache(folder: Path | None, cache: Path) -> str | None:
    with contextlib.suppress(ValueError):  # another drive has no relative path
        return as_text(os.path.relpath(folder.resolve(), cache.resolve())) if folder else None
    return None
