"""`icon extract`: from a dataset to a finished cache."""

import contextlib
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import text_settings
from icon_pipeline.cache.group import Damaged
from icon_pipeline.cache.reader import SPLITS, Cache
from icon_pipeline.cache.replacing import GROWTH
from icon_pipeline.cache.writer import (
    create_cache,
    existing_cache,
    publish_left_out,
    refuse_changes,
    require_same,
    update_columns,
)
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import ImageDataset
from icon_pipeline.datasets.images import as_text
from icon_pipeline.datasets.summary import announce, warn_of_copies
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.precision import FLOATING, choose_precision, fastest_precision
from icon_pipeline.environment.devices import choose_device, device_name
from icon_pipeline.environment.extras import is_installed, require
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.calibration import (
    Unfaithful,
    checked_fidelity,
    own_size_fidelity,
    sample_pixels,
    with_reduced_jpegs,
)
from icon_pipeline.ingest.filling import Filler, compiling
from icon_pipeline.ingest.first_task import first_task
from icon_pipeline.ingest.growth import StoredRows, in_words, is_unchanged
from icon_pipeline.ingest.plans import split_plans, view_plans
from icon_pipeline.ingest.preparing import Preparation
from icon_pipeline.ingest.texts import new_class_columns, replace_texts, why_outdated
from icon_pipeline.ingest.tuning import Tuner, Workbench
from icon_pipeline.ingest.updating import rename_classes, update_cache
from icon_pipeline.schema.caches import CacheHeader, CacheSettings, Changes, DatasetIdentity, DrawnSplit
from icon_pipeline.schema.features import Fidelity
from icon_pipeline.storage.atomic import put_back
from icon_pipeline.storage.digests import digest
from icon_pipeline.storage.ownership import sole_writer

QUANTISE_FROM_ROWS = 2_000


@dataclass(frozen=True)
class Extracted:
    cache: Cache
    rows_written: int  # that had to be encoded
    changes: Changes | None  # of the dataset, since the cache was last brought up to date
    test_copies: int  # test images that are training images too
    texts_replaced: bool


def extract_features(
    source: str | ImageDataset, out: Path | None, options: ExtractOptions, module: Backbone | None = None
) -> Extracted:
    """`module` takes the place of the backbone that the options name."""
    if options.ray:
        require("ray", "--ray")
        if module or not isinstance(source, str):
            raise IconError("Ray's workers load the dataset and the backbone by name, so neither can be an object.")
    _precision_for(options, _device_for(options))  # refuses before anything is downloaded
    if isinstance(source, str):
        source = load_dataset(
            source, options.root, options.class_list, options.test_share, options.seed, options.reading
        )
    announce(source, options.seed, options.per_class)
    out = out or Path("data") / f"{source.name}.zarr"
    cache = existing_cache(out)
    recorded = cache.header.settings.backbone if cache else None
    size = None if options.fast else options.image_size
    activation = recorded.activation if recorded else None
    backbone = module or load_backbone(options.backbone, options.weights, size, activation)
    return Extraction(source, backbone, options).fill(out)


def _device_for(options: ExtractOptions) -> torch.device:
    """With a cluster, `--device` is for the workers, and this node need not have one like it."""
    return choose_device("auto" if options.wants_a_clusters_gpus else options.device)


def _precision_for(options: ExtractOptions, device: torch.device) -> str:
    return choose_precision(options.precision, torch.device("cuda") if options.wants_a_clusters_gpus else device)


class Extraction:
    """One command's work. With `--fast`, the backbone is given at its own size."""

    def __init__(self, dataset: ImageDataset, backbone: Backbone, options: ExtractOptions) -> None:
        self.backbone, self.options, self.device = backbone, options, _device_for(options)
        self.text = text_settings(backbone, options.text_encoder, options.prompts)
        self.drawn_split = None
        if dataset.test.drawn_from:
            self.drawn_split = DrawnSplit(test_share=options.test_share, seed=options.seed)
            whole, held = dataset.test.drawn_from
            train, test = whole.with_contents().divided(held)
            dataset = replace(dataset, train=train, test=test)
        self.given = dataset
        self._plan_for(dataset)

    def _plan_for(self, dataset: ImageDataset) -> None:
        options = self.options
        dataset = dataset.first(options.per_class) if options.per_class else dataset
        self.dataset = replace(dataset, train=dataset.train.with_contents(), test=dataset.test.with_contents())
        self.first_task = first_task(self.dataset, options) if options.adapts else None
        self.preparation = Preparation(options, self.first_task)
        tuned_on = self.first_task.rows if self.first_task and self.first_task.record.images else None
        self.plans = split_plans(self.dataset, tuned_on) | dict(view_plans(self.dataset, options))
        self.rows = sum(len(plan.layout.columns["labels"]) for plan in self.plans.values())
        self.settings = CacheSettings(
            dataset=DatasetIdentity(fingerprint=self.dataset.fingerprint(), per_class=options.per_class),
            backbone=self.backbone.identity,
            precision=_precision_for(options, self.device),
            merge_tokens=options.merge_tokens,
            text=self.text,
        )

    def fill(self, out: Path) -> Extracted:
        """Creates, resumes, repairs, updates or extends the cache at `out`."""
        with sole_writer(out):
            put_back(out)
            encoded, changes, outdated = 0, None, None
            if cache := existing_cache(out):
                self._take_up(cache)
                outdated = why_outdated(cache, self.backbone, self.text)
                filler = Filler(self.backbone, self.options, self.device)
                cache, encoded, changes = self._follow_dataset(cache, filler)
                copies = self._count_copies()
            else:
                copies = self._count_copies()
                cache, encoder = self._begin(out)
                filler = Filler(self.backbone, self.options, self.device, encoder)
            Workbench(out).clear()
            shutil.rmtree(out / GROWTH, ignore_errors=True)  # of an update whose changes were then undone
            self._mend_columns(cache)
            if outdated:
                cache = replace_texts(cache, self.backbone, self.text, outdated)
            encoded += filler.fill(cache, self.plans)
            publish_left_out(cache)
        return Extracted(cache, encoded, changes, copies, bool(outdated))

    def _count_copies(self) -> int:
        train, test = self.dataset.train, self.dataset.test
        assert train.contents is not None and test.contents is not None
        return warn_of_copies(train.contents, test.contents, test.ids, "images")

    def _begin(self, out: Path) -> tuple[Cache, Encoder]:
        options, train, precision = self.options, self.dataset.train, self.settings.precision
        # With Ray this processor says nothing of the workers', and int8 would keep them off their GPUs.
        if options.fast and options.precision == "auto" and self.rows >= QUANTISE_FROM_ROWS and not options.ray:
            precision = fastest_precision(self.device)
            if self.device.type == "cpu" and not is_installed("onnx"):
                note("With the 'onnx' extra, --fast could use int8, which doubles the speed of many processors.")
        note(f"Running {self.backbone.spec} in {precision} on {device_name(self.device)}.")
        classes = new_class_columns(self.backbone, self.text, self.dataset.class_names)
        adaptation = self.first_task.record if self.first_task else None
        aligned = self.settings.text and self.settings.text.aligned
        texts = torch.from_numpy(classes["text_embeddings"]) if aligned else None
        key = digest(self.settings.as_json(), precision, options.seed, self.rows, options.fast, repr(adaptation))
        tuner = Tuner(self.device, precision, Workbench(out, key))
        self.backbone, teaching = self.preparation.tune(self.backbone, train, texts, self.rows, tuner)
        encoder, fidelity = self._checked_encoder(precision)
        jpeg_fidelity = None
        if options.precision != "fp32" or options.min_fidelity is not None:
            encoder.backbone, jpeg_fidelity = with_reduced_jpegs(encoder, train, options.min_fidelity)
            self.backbone = encoder.backbone
        (image,) = sample_pixels(train, self.backbone, 1)
        header = CacheHeader(
            settings=self.settings.changed(backbone=self.backbone.identity, precision=encoder.precision),
            **self._of_the_dataset(out),
            weights_file=str(self.backbone.weights) if self.backbone.weights else None,
            exemplars=self.dataset.exemplars,
            teaching=teaching,
            adaptation=adaptation,
            own_size_fidelity=own_size_fidelity(self.backbone, train, self.device),
            fidelity=fidelity,
            jpeg_fidelity=jpeg_fidelity,
            dimensions=encoder([image]).shape[1],
            batch_size=options.batch_size or min(encoder.fastest_batch_size(image, self.rows), options.chunk_size),
        )
        layouts = {name: self.plans[name].layout for name in SPLITS}
        columns = {**classes, **update_columns(self.backbone.update)}
        return create_cache(out, header, columns, layouts, options.chunk_size), encoder

    def _checked_encoder(self, precision: str) -> tuple[Encoder, Fidelity | None]:
        when = "never" if self.options.ray else compiling(self.options, self.device, self.rows)
        encoder = Encoder(self.backbone, self.device, precision, self.options.merge_tokens, when)
        try:
            return encoder, checked_fidelity(encoder, self.dataset.train, self.options.min_fidelity)
        except Unfaithful:
            if precision == self.settings.precision:
                raise
        note(f"{precision} changes this backbone's features too much, so it runs in {self.settings.precision}.")
        return self._checked_encoder(self.settings.precision)

    def _take_up(self, cache: Cache) -> None:
        """Checks that the cache is the one that is asked for, and takes from it what the first command chose."""
        options, stored = self.options, cache.header.settings
        if stored.backbone:
            self.backbone = self.backbone.reading_as(stored.backbone)
        self.backbone = self.preparation.recover(self.backbone, cache)
        wanted_settings = self.settings.changed(backbone=self.backbone.identity, text=stored.text)
        wanted_settings = wanted_settings.changed(dataset=stored.dataset.changed(per_class=options.per_class))
        if options.precision == "auto" and (stored.precision in FLOATING or options.fast):
            wanted_settings = wanted_settings.changed(precision=stored.precision)
        require_same(cache, wanted_settings)
        if cache.header.drawn_split and self.drawn_split:
            refuse_changes(cache.path, cache.header.drawn_split.differences(self.drawn_split))

    def _follow_dataset(self, cache: Cache, filler: Filler) -> tuple[Cache, int, Changes | None]:
        """The cache with the dataset's present images, how many were encoded for that, and what had changed."""
        if is_unchanged(cache, self.dataset, self.settings.dataset.fingerprint):
            return cache, 0, None
        try:
            stored = StoredRows(cache, self.dataset)
        except Damaged as error:
            raise IconError(
                f"{cache.path} is damaged in what says which image each row is, and the dataset has changed since it "
                "was begun. Restore it from a copy, or delete it and extract again."
            ) from error
        self._plan_for(stored.with_splits_kept(self.given))
        if is_unchanged(cache, self.dataset, self.settings.dataset.fingerprint):
            if self.drawn_split and not cache.header.drawn_split:
                refuse_changes(cache.path, ["test_share or seed"])
            return cache, 0, None
        changes = stored.changes(self.dataset)
        if changes.removed + changes.edited == len(stored.ids):
            raise IconError(
                f"{cache.path} holds another dataset: no image is the same. Choose another --out, or delete it."
            )
        note(in_words(changes))
        settings = cache.header.settings.changed(dataset=self.settings.dataset)
        header = cache.header.changed(settings=settings, **self._of_the_dataset(cache.path))
        as_named_before = replace(self.dataset, class_names=cache.class_names)
        if is_unchanged(cache, as_named_before, as_named_before.fingerprint()):
            return rename_classes(cache, self.dataset.class_names, header, self.backbone), 0, changes
        if not stored.is_known:
            note("This cache's format cannot tell which images were edited, so this once all are encoded again.")
        return *update_cache(cache, stored, self.dataset, header, filler), changes

    def _of_the_dataset(self, out: Path) -> dict[str, Any]:
        """A header's fields."""
        folder, relative = self.dataset.train.folder(), None
        with contextlib.suppress(ValueError):  # another drive has no relative path
            relative = folder and as_text(os.path.relpath(folder.resolve(), out.resolve()))
        return {"classes": len(self.dataset.class_names), "drawn_split": self.drawn_split, "images_folder": relative}

    def _mend_columns(self, cache: Cache) -> None:
        if cache.damaged_columns():
            cache.repair_columns(new_class_columns(self.backbone, cache.header.settings.text, self.dataset.class_names))
        table, layout = cache.table("train"), self.plans["train"].layout
        if table.has("tuned_on") and not table.holds("tuned_on", layout.columns.get("tuned_on", np.zeros(0))):
            # The rows have changed since the tuning. Should the column be damaged, none of its classes' is trusted.
            adapted = cache.header.adaptation.classes if cache.header.adaptation else []
            rows = np.flatnonzero(np.isin(self.dataset.class_names, adapted)[self.dataset.train.labels])
            self.plans["train"] = replace(self.plans["train"], layout=layout.with_tuned_on(rows))
