"""`icon extract`: from a dataset to a finished cache."""

import functools
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from icon_core.errors import IconError, plural, some
from icon_core.scenarios import Indices
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import load_backbone, load_described_backbone
from icon_pipeline.backbones.texts import embed_classes, text_settings
from icon_pipeline.backbones.vit import Update
from icon_pipeline.cache.choosing import Begun, Candidate, choose_backbone
from icon_pipeline.cache.reader import Cache, CacheHeader, DrawnSplit
from icon_pipeline.cache.updating import Changes, revise, stored_reasons, view_plans
from icon_pipeline.cache.writer import existing_cache, refuse_changes, root_columns, write_cache
from icon_pipeline.data.copies import with_copies_found
from icon_pipeline.data.labels import joined_spellings
from icon_pipeline.data.name_files import names_for
from icon_pipeline.data.sources import announce, announce_aside, dataset_name, load_dataset, warn_of_unseen_parts
from icon_pipeline.data.table import Cells, ImageTable
from icon_pipeline.description import Preprocessing
from icon_pipeline.devices import choose_device
from icon_pipeline.digests import positions_of, row_digests
from icon_pipeline.encode.encoder import Encoder, Images, Stream
from icon_pipeline.encode.pixels import decode_readable
from icon_pipeline.encode.ray import stream_on_ray
from icon_pipeline.encode.resolving import device_and_precision, resolve_encoder
from icon_pipeline.encode.tuning import PROBE_IMAGES, SHARES_OF_THE_SIDE, first_task, usual_side
from icon_pipeline.environment import Advance, log, require, warn
from icon_pipeline.io import Json, hidden_beside, relative_to, sole_writer
from icon_pipeline.migrations import miswritten_texts
from icon_pipeline.options import ExtractOptions, checked_options, find_classes
from icon_pipeline.records import differences

REMEMBERED = {"layout", "column", "keep_label", "domains", "class_list", "per_class", "test_share", "seed", "fit"}
SHARE_LEFT_AT_THE_START = 0.9
SECONDS_TIMED = 10
LONG_SECONDS = 600
FAST_PAYS_FROM_ROWS = 5_000


@dataclass(frozen=True)
class Extracted:
    cache: Cache
    rows_written: int  # that had to be encoded
    changes: Changes | None  # of the dataset, since the cache was last brought up to date
    corrections_changed: bool
    texts_replaced: bool
    candidates: list[Candidate]  # if it has chosen the backbone


@dataclass
class Extractor:
    """Of the `options`, only those of speed count. The header decides the features."""

    header: CacheHeader
    update: Update
    options: ExtractOptions
    _backbone: Backbone | None = None  # this and the encoder are made when they are first needed
    _encoder: Encoder | None = None

    @classmethod
    def of(cls, cache: Cache, options: ExtractOptions, module: Backbone | None) -> "Extractor":
        """A backbone that the command names must be the cache's own, which may have moved."""
        spec = options.backbone if "backbone" in options.model_fields_set else None
        if not (module or spec or options.weights):
            return cls(cache.header, cache.backbone_update, options)
        backbone = load_described_backbone(cache.description, cache.backbone_update, options.weights, module or spec)
        header = cache.header.changed(settings=cache.description.moved_to(backbone.spec, backbone.weights))
        return cls(header, cache.backbone_update, options, backbone)

    @property
    def preprocessing(self) -> Preprocessing:
        assert self.header.settings.backbone
        return self.header.settings.backbone.preprocessing

    @property
    def backbone(self) -> Backbone:
        self._backbone = self._backbone or load_described_backbone(self.header.settings, self.update)
        return self._backbone

    def encode(self, table: ImageTable, chunks: Sequence[Images], rows: int, advance: Advance) -> Stream:
        """`chunks` hold `rows` images of the `table`, or views of them."""
        if self.options.ray:
            described = self.header.settings
            build = functools.partial(replace(self, _backbone=None, _encoder=None).encoder, rows=rows)
            return stream_on_ray(chunks, build, self.header.dimensions, described.is_int8, self.options, advance)
        encoder = self.encoder(self.options.device, rows)
        if encoder.device.type == "cpu":
            has_just_begun = rows >= SHARE_LEFT_AT_THE_START * len(table)
            advance = _with_forecast(advance, rows, encoder, table.images if has_just_begun else None)
        return encoder.stream(chunks, self.header.dimensions, advance)

    def encoder(self, name: str, rows: int) -> Encoder:
        described = self.header.settings
        encoder = self._encoder or Encoder.described(
            described, lambda: self.backbone, choose_device(name), self.options.compile, rows
        )
        # One that was chosen for another precision, or by Ray's driver, may be for another kind of device.
        is_alike = encoder.precision == described.precision and not (self.options.ray and encoder.device.type != "cpu")
        encoder.batch_size = self.options.batch_size or (is_alike and self.header.batch_size) or encoder.batch_size
        return encoder


def extract_features(
    source: object, out: Path | None, options: ExtractOptions, module: Backbone | None = None, chooses: bool = False
) -> Extracted:
    """`source` is what `load_dataset` takes, and `module` takes the place of a backbone that the options name.

    If it `chooses`, a new cache gets the backbone that does best on its images.
    """
    has_dataset = source is not None or options.unlabelled is not None
    if not has_dataset and not (options.corrections and out):
        raise IconError("Give --dataset or --unlabelled. To correct a cache, give --corrections and its --out.")
    if options.ray:
        require("ray", "--ray")
        if module or not isinstance(source, str | None):
            raise IconError("Ray's workers load the dataset and the backbone by name, so neither can be an object.")
    device_and_precision(options)  # refuses before anything is downloaded
    out = out or Path("data") / f"{dataset_name(source, options)}.zarr"
    with sole_writer(out):
        cache = existing_cache(out) if has_dataset else Cache(out, is_held=True)
        if cache:
            if chooses and options.precision == "int8":  # which the chosen backbone may not have borne
                options = options.model_copy(update={"precision": "auto"})
            options = _with_remembered(options, cache, has_dataset)
        dataset, provenance = _read(source, options, out, cache, module) if has_dataset else (None, {})
        revision = revise(cache, dataset, options)
        views = view_plans(cache, revision, options if has_dataset else None)
        candidates: list[Candidate] = []
        if cache:
            extractor = Extractor.of(cache, options, module)
            texts, texts_replaced = _continued_texts(cache, extractor, revision.table.classes)
        else:
            rows = len(revision.table) + sum(len(plan.places) for plan in views.values())
            begin = functools.partial(_begun, revision.table, options, rows, hidden_beside(out, "icon-tuning"), chooses)
            if chooses:
                (encoder, header, texts), sampled, candidates = choose_backbone(revision.table, begin)
                revision = revision.knowing(sampled)
            else:
                size = None if options.fast else options.image_size
                encoder, header, texts = begin(module or load_backbone(options.backbone, options.weights, size))
            if header.settings.adapted:
                chosen, _ = first_task(revision.table.split("train"), options.adapt_classes, options.seed)
                tuned_on = np.isin(np.arange(len(revision.table)), chosen)
                revision = replace(revision, table=revision.table.changed(tuned_on=tuned_on))
            extractor = Extractor(header, encoder.backbone.update, options, encoder.backbone, encoder)
            texts_replaced = False
        table = revision.table
        if has_dataset:
            warn_of_unseen_parts(table)
        announce_aside(table)
        corrections_changed = revision.corrections != (cache.corrections if cache else {})

        reasons = stored_reasons(cache) if cache else {}
        plan = revision.plan(
            extractor.header.changed(**provenance),
            root_columns(table.classes, texts, extractor.update),
            revision.plans({} if has_dataset else reasons) | views,
            cache.table("train").chunk_rows if cache else options.chunk_size,
            options.strict,
        )
        # What stopped an image may have passed, as a lack of memory or of a decoder does.
        left_out = table.images[np.isin(revision.places, list(reasons)) & has_dataset]
        retries = len(left_out) > 0 and bool(options.strict or decode_readable(left_out, extractor.preprocessing))
        written = write_cache(out, plan, functools.partial(extractor.encode, table), replaces=retries)
        shutil.rmtree(hidden_beside(out, "icon-tuning"), ignore_errors=True)
        if written:
            _warn_of_equal_features(Cache(out))
    return Extracted(Cache(out), written, revision.changes, corrections_changed, texts_replaced, candidates)


def _with_remembered(options: ExtractOptions, cache: Cache, has_dataset: bool) -> ExtractOptions:
    """An option that is not given is as the cache has it. One that would make other features is refused."""
    header = cache.header
    described = cache.description
    given = options.model_dump(exclude_unset=True, exclude_none=True)
    if described.is_imported and has_dataset:
        refuse_changes(cache.path, ["its features are imported"])
    fixed: Json = {"per_class": header.options.get("per_class")}
    if backbone := described.backbone:
        fixed |= {"image_size": backbone.preprocessing.size, "merge_tokens": described.merge_tokens}
        fixed |= {"fit": backbone.preprocessing.resize.replace("shortest", "crop"), "inner": bool(backbone.inner)}
        fixed |= {"fast": bool(described.teaching), "adapt": bool(described.adaptation)}
    fixed |= {} if options.precision == "auto" else {"precision": described.precision.partition("-")[0]}
    fixed |= {"seed": tuning.seed} if (tuning := described.teaching or described.adaptation) else {}
    asked = given | ({"adapt": True} if options.adapts else {})
    refuse_changes(cache.path, differences(fixed, fixed | {key: asked[key] for key in fixed.keys() & asked}))
    remembered = dict(header.options)
    if header.unlabelled_folder and has_dataset and not options.unlabelled:
        if not (folder := (cache.path / header.unlabelled_folder).resolve()).exists():
            raise IconError(f"The unlabelled images are no longer at {folder}. Give --unlabelled a folder, even empty.")
        given["unlabelled"] = folder
    if kept := [f"{key}={value}" for key, value in remembered.items() if has_dataset and key not in given]:
        log.info(f"Keeping this cache's options: {', '.join(kept)}.")
    return checked_options(ExtractOptions(), remembered | given)


def _read(
    source: object, options: ExtractOptions, out: Path, cache: Cache | None, module: Backbone | None
) -> tuple[ImageTable, Json]:
    """The dataset, and what a cache's header says of it."""
    is_settled = cache and cache.header.classes and options.tags is None
    table = load_dataset(source, options.changed(tags=cache.has_tags) if cache and is_settled else options)
    if table.has_tags and (options.adapts or options.views or options.shifts):
        raise IconError("--adapt, --views and --shifts are for one label an image, and these images have tags.")
    spellings = _spellings(table, options, cache, module)
    table = with_copies_found(table.respelt(spellings), options)
    names = names_for(table, options.class_names) if options.class_names else cache.header.renamed if cache else {}
    table = table.renamed(names)
    announce(table, options, names)
    drawn = None
    if table.origin.is_drawn:
        group = options.columns.get("group") if any(table.groups) else None
        drawn = DrawnSplit(test_share=options.test_share, seed=options.seed, group=group)
        if cache and cache.header.drawn_split:
            refuse_changes(out, cache.header.drawn_split.differences(drawn))
    if cache and (adaptation := cache.description.adaptation) and options.adapt_classes not in (None, ("all",)):
        named = [table.classes[label] for label in sorted(find_classes(options.adapt_classes or (), table.classes))]
        refuse_changes(out, adaptation.differences(adaptation.changed(classes=named)))
    return table, {
        "options": options.model_dump(mode="json", include=REMEMBERED, exclude_defaults=True),
        "renamed": names,
        "spellings": spellings,
        "drawn_split": drawn,
        "exemplars": table.origin.exemplars,
        "images_folder": relative_to(out, table.origin.folder),
        "unlabelled_folder": relative_to(out, options.unlabelled),
    }


def _spellings(table: ImageTable, options: ExtractOptions, cache: Cache | None, module: Backbone | None) -> Json:
    """Names that differ only in case or spaces are told apart by a few of their images' features, once."""

    @functools.cache
    def encoder() -> Encoder:
        backbone = Extractor.of(cache, options, module).backbone if cache else module
        backbone = backbone or load_backbone(options.backbone, options.weights, options.image_size)
        return Encoder(backbone, device_and_precision(options)[0])

    def features_of(rows: Indices) -> NDArray[np.float32]:
        pixels = list(decode_readable(train.images[rows], encoder().backbone.preprocessing).values())
        return encoder()(pixels).cpu().numpy() if pixels else np.zeros((0, 1), np.float32)

    train = table.split("train")
    decided = cache.header.spellings if cache else {}
    return {} if table.origin.is_published or table.has_tags else joined_spellings(train.labels, features_of, decided)


def _begun(
    table: ImageTable, options: ExtractOptions, rows: int, scratch: Path, chooses: bool, backbone: Backbone
) -> Begun:
    backbone = backbone.resizing(options.fit.replace("crop", "shortest")) if options.fit else backbone
    text = text_settings(backbone, options.text_encoder, options.prompts)
    texts = embed_classes(backbone, text, table.classes) if text and table.classes else None
    aligned = torch.from_numpy(texts) if text and text.aligned and texts is not None else None
    encoder, description, checks = resolve_encoder(backbone, options, table, aligned, rows, scratch, chooses)
    header = CacheHeader(
        **dict(checks),
        settings=description.changed(text=text),
        dimensions=encoder.backbone.dimensions,
        inner_dimensions=encoder.backbone.inner_dimensions,
        batch_size=options.batch_size or min(encoder.batch_size, options.chunk_size),
    )
    return Begun(encoder, header, texts)


def _continued_texts(cache: Cache, extractor: Extractor, names: list[str]) -> tuple[NDArray[np.float32] | None, bool]:
    """Only those that the cache lacks are embedded, unless the options ask for others. And whether they do."""
    options = extractor.options
    stored = text = extractor.header.settings.text
    if options.model_fields_set & {"text_encoder", "prompts"}:
        keeps_prompts = "prompts" not in options.model_fields_set and options.text_encoder != "none"
        prompts = stored.prompts if stored and stored.prompts and keeps_prompts else options.prompts
        text = text_settings(extractor.backbone, options.text_encoder or (stored.encoder if stored else None), prompts)

    def embed(classes: list[str]) -> NDArray[np.float32]:
        if not (text and text.encoder):
            raise IconError(f"{cache.path} has imported texts, and none for {some(classes)}. Import a file with one.")
        return embed_classes(extractor.backbone, text, classes)

    known = {}
    changed = differences(stored.as_json() if stored else {}, text.as_json() if text else {})
    if not changed and "text_embeddings" not in cache.damaged_columns() and cache.text_embeddings is not None:
        known = dict(zip(cache.class_names, cache.text_embeddings, strict=True))
        changed = miswritten_texts(cache.version, text.prompts, known, embed) if text and text.prompts else []
    if changed:
        log.info(f"Replacing the class texts ({'; '.join(changed)}). The features stay, and earlier runs keep theirs.")
        known = {}
    extractor.header = extractor.header.changed(settings=extractor.header.settings.changed(text=text))
    if text and (new := [name for name in names if name not in known]):
        known |= zip(new, embed(new), strict=True)
    return np.stack([known[name] for name in names]) if text and names else None, bool(changed)


def _warn_of_equal_features(cache: Cache) -> None:
    splits = list(map(cache.load, cache.splits))
    features = np.concatenate([row_digests(rows.features) for rows in splits])
    images = np.concatenate([np.asarray(rows.digests) for rows in splits])
    first = positions_of(features, features)
    if len(twins := np.flatnonzero(images != images[first])):
        ids = [name for rows in splits for name in rows.ids]
        warn(
            f"{plural(len(twins), 'image', 'gives/give')} the same features as a different file, such as "
            f"{ids[twins[0]]} and {ids[first[twins[0]]]}. "
            "They are one picture, or differ only in what is cropped or not read. See --fit."
        )


def _with_forecast(advance: Advance, rows: int, encoder: Encoder, sample: Cells | None) -> Advance:
    """`advance`, which also speaks once, as soon as the rate is known. The first batch warms up, and is not timed.

    The `sample` of images is None where so much is done that beginning again with other flags would not pay.
    """
    batches: list[tuple[float, int]] | None = []

    def watched(count: int) -> None:
        nonlocal batches
        advance(count)
        if batches is None:
            return
        batches.append((time.monotonic(), count))
        if (seconds := batches[-1][0] - batches[0][0]) > SECONDS_TIMED:
            timed = sum(count for _, count in batches[1:])
            batches = None
            if (whole := rows * seconds / timed) > LONG_SECONDS:
                words = f"{whole / 3600:.1f} hours" if whole >= 5400 else f"{whole / 60:.0f} minutes"
                log.info(f"This will take about {words}. If it is stopped, the same command resumes it.")
                if sample is not None:
                    flags = " or ".join(_shortcuts(rows, encoder, sample))
                    log.info(f"To shorten it, begin again in another --out with {flags}.")

    return watched


def _shortcuts(rows: int, encoder: Encoder, images: Cells) -> list[str]:
    backbone = encoder.backbone
    found = []
    if backbone.vit and encoder.precision != "int8":
        found.append("--precision int8 (which is faster on most processors)")
    if backbone.vit and backbone.preprocessing.size == backbone.own_size and rows >= FAST_PAYS_FROM_ROWS:
        spread = images[:: max(1, len(images) // PROBE_IMAGES)]
        readable = list(decode_readable(spread, backbone.preprocessing))
        if readable and usual_side(spread[readable]) <= SHARES_OF_THE_SIDE[0] * backbone.own_size:
            found.append("--fast (which suits images as small as these)")
    return found or ["--per-class N (for a first look at fewer images)"]
