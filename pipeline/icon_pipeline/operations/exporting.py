"""`icon export`: a run's model as one file, and as ONNX graphs."""

from contextlib import ExitStack
from pathlib import Path

import torch

from icon_core.errors import IconError, unknown
from icon_pipeline.environment.extras import require
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.history import step_now
from icon_pipeline.operations.images import backbone_of
from icon_pipeline.operations.saving import writing_model
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.models import Exported
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.ownership import sole_writer

PRECISIONS = ("fp32", "int8")


def export(
    source: Path,
    out: Path | None,
    onnx: bool,
    from_pixels: Path | None,
    precision: str,
    cache: Path | None,
    weights: Path | None,
    spec: str | None,
) -> Exported:
    """The model is opened once no other command can write `out`, which may be the `source`."""
    if out is None and (onnx or not from_pixels):
        raise IconError("Give --out for the model, as in model.icon. Only --onnx-images can do without.")
    if out and out.suffix == ".onnx":
        raise IconError("--out names the model, as in model.icon. With --onnx the graph is written beside it.")
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    if precision != "fp32" and not from_pixels:
        raise IconError("--precision is that of the backbone in --onnx-images. Give both.")
    from_features = out.with_name(out.name.removesuffix(".icon") + ".onnx") if out and onnx else None
    targets = [path for path in (from_features, from_pixels) if path]
    if len({path.resolve() for path in (out or source, *targets)}) <= len(targets):
        raise IconError(f"--onnx-images needs a file of its own, and {from_pixels} is written for another flag.")
    if targets:
        require("onnx", "--onnx-images" if from_pixels else "--onnx")
        from icon_pipeline.operations import agreement, graphs
    with ExitStack() as locks:
        save = locks.enter_context(writing_model(out)) if out else None
        for path in targets:
            locks.enter_context(sole_writer(path))
            graphs.check_graph_target(path)
        model, contents, difference = load_model(source, torch.device("cpu")), {}, None
        sample, of_features, of_pixels = agreement.sample_for(model, source, cache) if targets else None, None, None
        if from_features:
            contents[from_features], difference = graphs.graph_from_features(model)
            of_features = sample.from_features(contents[from_features]) if sample else None
        if from_pixels:
            backbone = backbone_of(model, weights, spec)
            contents[from_pixels] = graphs.graph_from_pixels(model, backbone, precision)
            of_pixels = sample.from_pixels(contents[from_pixels], backbone.preprocessing) if sample else None
            if model.source and (model.source.precision == "int8") != (precision == "int8"):
                remedy = " --precision int8 keeps them, in a quarter of the size." if precision == "fp32" else ""
                note(f"The model did not learn from {precision} features, so a few labels may differ.{remedy}")
        for path, content in contents.items():
            write_file(path, content)
        replaced = save(model, step_now("export")) if save else None
    return Exported(
        model=str(out) if out else None,
        classes=model.class_count,
        onnx=str(from_features) if from_features else None,
        onnx_max_difference=difference,
        onnx_images=str(from_pixels) if from_pixels else None,
        onnx_agreement=of_features,
        onnx_images_agreement=of_pixels,
        replaced=replaced,
        bytes=out.stat().st_size if out else None,
    )
