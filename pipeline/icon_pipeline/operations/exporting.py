"""`icon export`: a run's model as one file, and as ONNX graphs."""

from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from icon_core.errors import IconError, unknown
from icon_pipeline.data.table import UNLABELLED
from icon_pipeline.environment import log
from icon_pipeline.io import Json, sole_writer, write_file
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import step_now
from icon_pipeline.model.saving import writing_model
from icon_pipeline.model.state import Whereabouts
from icon_pipeline.model.tags import TagModel
from icon_pipeline.operations.prediction import cache_for
from icon_pipeline.records import Frozen
from icon_pipeline.runs.folder import run_or_model
from icon_pipeline.runs.store import Run, load_model

GRAPH_PRECISIONS = ("auto", "fp32", "int8")
SAMPLED = 100


class Agreement(Frozen):
    images: int
    same_label: int


class Exported(Frozen):
    model: str | None = None
    classes: int
    onnx: str | None = None
    onnx_max_difference: float | None = None
    onnx_images: str | None = None
    onnx_agreement: Agreement | None = None
    onnx_images_agreement: Agreement | None = None
    replaced: str | None = None
    bytes: int | None = None
    noun: str = Field(exclude=True)


def export(
    source: Path,
    out: Path | None,
    onnx: bool,
    from_pixels: Path | None,
    precision: str,
    cache: Path | None,
    at: Whereabouts,
) -> Exported:
    """The model is opened once no other command can write `out`, which may be the `source`."""
    if out is None and (onnx or not from_pixels):
        raise IconError("Give --out for the model, as in model.icon. Only --onnx-images can do without.")
    if out and out.suffix == ".onnx":
        raise IconError("--out names the model, as in model.icon. With --onnx the graph is written beside it.")
    if precision not in GRAPH_PRECISIONS:
        raise unknown("precision", precision, GRAPH_PRECISIONS)
    if precision == "int8" and not from_pixels:
        raise IconError("--precision is that of the backbone in --onnx-images. Give both.")
    from_features = out.with_name(out.name.removesuffix(".icon") + ".onnx") if out and onnx else None
    targets = [path for path in (from_features, from_pixels) if path]
    if len({path.resolve() for path in (out or source, *targets)}) <= len(targets):
        raise IconError(f"--onnx-images needs a file of its own, and {from_pixels} is written for another flag.")
    if targets:
        from icon_pipeline.operations import graphs
    with ExitStack() as locks:
        save = locks.enter_context(writing_model(out)) if out else None
        for path in targets:
            locks.enter_context(sole_writer(path))
            graphs.check_graph_target(path)
        model = load_model(source, backbone_is_at=at)
        contents = {}
        done: Json = {"classes": model.class_count, "noun": model.noun}
        sample = _sample(model, source, cache) if targets else None
        if from_features:
            contents[from_features], difference = graphs.graph_from_features(model)
            done |= {"onnx": str(from_features), "onnx_max_difference": difference}
            if sample:
                found = graphs.labels_in(graphs.outputs_of(contents[from_features], sample[0]))
                done["onnx_agreement"] = _agreement(model, found, sample[0])
        if from_pixels:
            backbone = model.load_backbone()
            learned_from = "int8" if model.source and model.source.is_int8 else "fp32"
            precision = precision.replace("auto", learned_from)
            contents[from_pixels] = graphs.graph_from_pixels(model, backbone, precision)
            done["onnx_images"] = str(from_pixels)
            files = sample[1] if sample else []
            if sample and (rows := graphs.labels_of_files(contents[from_pixels], files, backbone.preprocessing)):
                done["onnx_images_agreement"] = _agreement(model, list(rows.values()), sample[0][list(rows)])
            if precision != learned_from:
                log.info(f"The model did not learn from {precision} features, so a few labels may differ.")
        for path, content in contents.items():
            write_file(path, content)
        if out and save:
            done |= {"model": str(out), "replaced": save(model, step_now("export")), "bytes": out.stat().st_size}
    return Exported(**done)


def _sample(model: Model, source: Path, path: Path | None) -> tuple[NDArray[np.float32], list[str]] | None:
    """Features and their images, from the cache at `path` or else a run's own. Learned ones are the last choice."""
    # It may be no run, or its cache may be gone, damaged, or of other features now.
    with suppress(*() if path else (IconError,)):
        cache = cache_for(model, path or Run(run_or_model(source)).find_cache().path)
        for rows in map(cache.load, ("test", UNLABELLED, "train")):
            if len(drawn := np.random.default_rng(0).permutation(len(rows.labels))[:SAMPLED]):
                return rows.features[drawn].astype(np.float32), [rows.paths[row] for row in drawn]
    return None


def _agreement(model: Model, found: list[int], features: NDArray[np.float32]) -> Agreement:
    rows = torch.from_numpy(features)
    labels = model.answers_to(rows)[1] if isinstance(model, TagModel) else model.decisions(rows)[1][:, 0].numpy()
    return Agreement(images=len(labels), same_label=sum(map(np.array_equal, labels, found)))
