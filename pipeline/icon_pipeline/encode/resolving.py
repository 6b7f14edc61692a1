"""From a first extraction's options and images to its encoder: tuned, checked on a few of them, and described."""

from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import MODULE_PREFIX, load_backbone
from icon_pipeline.data.images import is_reducible
from icon_pipeline.data.table import UNLABELLED, Cells, ImageTable
from icon_pipeline.description import READING, Checks, EncoderDescription, Fidelity
from icon_pipeline.devices import AUTOCAST, CPU, choose_device, choose_precision, device_name
from icon_pipeline.digests import digest
from icon_pipeline.encode import tuning
from icon_pipeline.encode.encoder import MIN_FIDELITY, Compiling, Encoder, when_to_compile
from icon_pipeline.encode.pixels import Pixels, decode, decode_readable
from icon_pipeline.encode.runtimes import fidelity_between
from icon_pipeline.encode.survey import surveyed
from icon_pipeline.encode.tuning import Tuner
from icon_pipeline.environment import log, warn
from icon_pipeline.io import Json
from icon_pipeline.options import ExtractOptions

QUANTISE_FROM_ROWS = 2_000
FIDELITY_IMAGES = 6
SEARCHED_FOR_JPEGS = 16
MIN_FIDELITY_MERGED = 0.90
MIN_FIDELITY_UNASKED = 0.99  # of a shortcut that no flag has named
FAR_FROM_OWN_SIZE = 1.25  # times larger or smaller


def device_and_precision(options: ExtractOptions) -> tuple[torch.device, str]:
    """With a cluster, `--device` is for the workers, and this node need not have one like it."""
    if options.device == "cuda" and options.ray not in (None, "local"):
        return choose_device(), choose_precision(options.precision, torch.device("cuda"))
    device = CPU if (options.precision, options.device) == ("int8", "auto") else choose_device(options.device)
    return device, choose_precision(options.precision, device)


def resolve_encoder(
    backbone: Backbone,
    options: ExtractOptions,
    table: ImageTable,
    texts: Tensor | None,
    rows: int,
    scratch: Path,
    candidate: bool = False,
) -> tuple[Encoder, EncoderDescription, Checks]:
    """`texts` are those that are aligned with the images, and `rows` are all that are to be encoded.

    A `candidate` of `icon fit` takes int8 on a CPU, and any precision gives way, as `auto` does, if it is not faithful.
    """
    device, precision = device_and_precision(options)
    # With Ray this processor says nothing of the workers', and int8 would keep them off their GPUs.
    if (candidate or (options.fast and rows >= QUANTISE_FROM_ROWS)) and options.precision == "auto" and not options.ray:
        precision = "int8" if device.type == "cpu" else precision
    log.info(f"Running {backbone.spec} in {precision} on {device_name(device)}.")
    has_inner = bool(backbone.vit) if options.inner is None else options.inner
    if has_inner:
        backbone.required_vit("--inner")  # before any tuning
    examples = table.split("train" if table.classes else UNLABELLED)
    # A user's own module comes with its own way to resize, and a benchmark's figures are for the usual one.
    has_a_fit = options.fit or table.origin.is_published or backbone.spec.startswith(MODULE_PREFIX)
    backbone = surveyed(backbone, examples, device, chooses_fit=not has_a_fit)
    flags = options.model_dump(include={"seed", "fast", "adapt", "adapt_classes", "text_encoder", "prompts"})
    data = digest(rows, examples.digests, examples.labels, examples.tasks)
    saved = tuning.TuningProgress(scratch, digest(backbone.identity.as_json(), precision, flags, data))
    backbone, how_tuned = _tuned(backbone, options, examples, texts, rows, Tuner(device, precision, saved))
    backbone = backbone.with_inner_part() if has_inner else backbone

    compiling = "never" if options.ray else when_to_compile(options.compile, device, rows)
    encoder, fidelity = _faithful(backbone, options, examples, precision, compiling, candidate)
    reduced = None if options.precision == "fp32" else _reduced_jpegs(encoder, examples, options.min_fidelity)
    if reduced:
        encoder.reduce_jpegs()
    found = {"backbone": encoder.backbone.identity, "weights_file": backbone.weights and str(backbone.weights)}
    description = EncoderDescription.among(vars(encoder) | found | how_tuned)
    own_size = _own_size_fidelity(backbone, examples, device)
    return encoder, description, Checks(fidelity=fidelity, jpeg_fidelity=reduced, own_size_fidelity=own_size)


def _faithful(
    backbone: Backbone, options: ExtractOptions, table: ImageTable, wanted: str, compiling: Compiling, candidate: bool
) -> tuple[Encoder, Fidelity | None]:
    """In the `wanted` precision, or the first after it that keeps the features of a few images."""
    device, asked = device_and_precision(options)
    sample = _sample(table, backbone)
    gives_way = (options.precision == "auto" or candidate) and not options.merge_tokens
    attempts = list(dict.fromkeys([wanted, asked, *([choose_precision("auto", device), "fp32"] * gives_way)]))
    for attempt, following in zip_longest(attempts, attempts[1:]):
        is_unasked = candidate and attempt == "int8" != asked
        least = _least_fidelity(options, is_unasked)
        try:
            encoder = Encoder(backbone, device, attempt, options.merge_tokens, compiling)
        except IconError as error:
            if not is_unasked:
                raise
            log.info(f"{str(error).splitlines()[0]} It runs in {following}.")
            continue
        is_mild = attempt in AUTOCAST and not options.merge_tokens  # it fails on any image, or on none
        fidelity = None if encoder.is_exact else encoder.fidelity(sample[:2] if is_mild else sample)
        if fidelity is None or fidelity.mean_cosine >= least:
            return encoder, fidelity
        if following:
            log.info(f"{attempt} changes this backbone's features too much, so it runs in {following}.")
    assert fidelity
    remedy = "Merge fewer tokens" if options.merge_tokens else "Use --precision fp32"
    raise IconError(
        f"These {asked} features have a mean cosine of {fidelity.mean_cosine:.4f} to the exact ones, which is "
        f"under {least}. {remedy}, or accept that with --min-fidelity."
    )


def _least_fidelity(options: ExtractOptions, is_unasked: bool) -> float:
    if options.min_fidelity is not None:
        return options.min_fidelity
    if options.merge_tokens:
        return MIN_FIDELITY_MERGED
    return MIN_FIDELITY_UNASKED if is_unasked else MIN_FIDELITY


def _tuned(
    backbone: Backbone, options: ExtractOptions, examples: ImageTable, texts: Tensor | None, rows: int, tuner: Tuner
) -> tuple[Backbone, Json]:
    """And what the description says of that. With `--adapt`, `--fast` too sees only the first task's images."""
    adaptation = distillation = None
    if options.adapts:
        backbone.required_vit("--adapt")
        chosen, adaptation = tuning.first_task(examples.split("train"), options.adapt_classes, options.seed)
        examples = examples[chosen] if adaptation.images else examples
        if not adaptation.images:
            needs = f"{tuning.FEWEST_TO_ADAPT} images of {tuning.FEWEST_CLASSES} classes, beside the quarter kept back"
            log.info(f"--adapt needs {needs}, so the backbone is not adapted. --adapt-classes can name more.")
    if options.fast:
        backbone, distillation = tuning.distil(backbone, examples.images, rows, options, tuner)
    if adaptation and adaptation.images:
        backbone = tuning.adapt(backbone, examples, texts, tuner, options.seed)
    return backbone, {"teaching": distillation, "adaptation": adaptation}


def _shuffled(table: ImageTable) -> Cells:
    return table.images[np.random.default_rng(0).permutation(len(table))]


def _sample(table: ImageTable, backbone: Backbone) -> list[Pixels]:
    """The same readable images for any backbone."""
    results = (decode(image, backbone.preprocessing) for image in _shuffled(table))
    if sample := list(islice((result for result in results if not isinstance(result, str)), FIDELITY_IMAGES)):
        return sample
    why = decode(table.images[0], backbone.preprocessing)
    raise IconError(f"No training image can be read. {table.ids[0]}: {why}.")


def _reduced_jpegs(encoder: Encoder, table: ImageTable, least: float | None) -> Fidelity | None:
    """Of large JPEGs that are decoded at a reduced size, if a sample has some and they stay faithful."""
    whole = encoder.preprocessing
    side = whole.cropped_from or whole.size
    large = [one for one in _shuffled(table)[:SEARCHED_FOR_JPEGS] if is_reducible(one, side)]
    reduced = decode_readable(large[:FIDELITY_IMAGES], whole.changed(reduces_jpegs=True))
    exact = decode_readable(large[:FIDELITY_IMAGES], whole)
    if not exact or reduced.keys() != exact.keys():
        return None
    features = encoder(list(reduced.values()))
    fidelity = fidelity_between(features, encoder(list(exact.values())), encoder.backbone.inner_dimensions)
    return fidelity if fidelity.mean_cosine >= (MIN_FIDELITY_UNASKED if least is None else least) else None


def _own_size_fidelity(backbone: Backbone, table: ImageTable, device: torch.device) -> Fidelity | None:
    size = backbone.preprocessing.size
    own = backbone.own_size
    if backbone.update or max(size / own, own / size) < FAR_FROM_OWN_SIZE:
        return None
    as_made = load_backbone(backbone.spec, backbone.weights, own).resizing(backbone.preprocessing.resize)
    as_made = as_made.preprocessed(**backbone.preprocessing.model_dump(include=READING))
    both = backbone, as_made.joining(backbone.identity.inner)
    features, exact = (Encoder(one, device)(_sample(table, one)) for one in both)
    if features.shape != exact.shape:  # of a network that does not pool
        return None
    fidelity = fidelity_between(features, exact, backbone.inner_dimensions)
    remedy = " Add --fast to tune it for that size, or --adapt." if backbone.vit and size < own else ""
    warn(
        f"{backbone.spec} was made for {own} px. At {size} px its features have a mean cosine of "
        f"{fidelity.mean_cosine:.3f} to those, and may be far less accurate.{remedy}"
    )
    return fidelity
