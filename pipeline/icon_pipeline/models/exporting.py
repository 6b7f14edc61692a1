"""`icon export`: a run's model as one file, and as ONNX graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.environment.extras import require
from icon_pipeline.environment.terminal import note
from icon_pipeline.models.images import backbone_of
from icon_pipeline.models.model import Model, check_model_target
from icon_pipeline.models.saving import save_keeping
from icon_pipeline.schema.models import Exported
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.ownership import sole_writer


@dataclass(frozen=True)
class Graphs:
    """Where each is to be written, if at all."""

    from_features: Path | None = None
    from_pixels: Path | None = None
    weights: Path | None = None  # this and `spec` say where the backbone is now
    spec: str | None = None


def beside(out: Path) -> Path:
    return out.with_name(out.name.removesuffix(".icon") + ".onnx")


def export(source: Path, open_model: Callable[[Path], Model], out: Path, wanted: Graphs) -> Exported:
    """The model is opened once no other command can write `out`, which may be the `source`."""
    if out.suffix == ".onnx":
        raise IconError("--out names the model, as in model.icon. With --onnx the graph is written beside it.")
    targets = [path for path in (wanted.from_features, wanted.from_pixels) if path]
    if len({path.resolve() for path in (out, *targets)}) <= len(targets):
        raise IconError(f"--onnx-images needs a file of its own, and {wanted.from_pixels} is written for another flag.")
    if targets:
        require("onnx", "--onnx-images" if wanted.from_pixels else "--onnx")
        from icon_pipeline.models import graphs
    with sole_writer(out):
        check_model_target(out)
        for path in targets:
            graphs.check_graph_target(path)
        model, contents, difference = open_model(source), {}, None
        if wanted.from_features:
            contents[wanted.from_features], difference = graphs.graph_from_features(model)
        if wanted.from_pixels:
            backbone = backbone_of(model, wanted.weights, wanted.spec)
            contents[wanted.from_pixels] = graphs.graph_from_pixels(model, backbone)
            if model.source and model.source.precision == "int8":
                note("The graph runs the backbone in fp32, and icon predict in int8, so a few labels may differ.")
        for path, content in contents.items():
            write_file(path, content)
        replaced = save_keeping(model, out, [source])
    return Exported(
        model=str(out),
        classes=len(model.class_names),
        onnx=str(wanted.from_features) if wanted.from_features else None,
        onnx_max_difference=difference,
        onnx_images=str(wanted.from_pixels) if wanted.from_pixels else None,
        replaced=replaced,
        bytes=out.stat().st_size,
    )
