"""`icon export`: a run's model as one file, and as an ONNX graph."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.environment.extras import require
from icon_pipeline.models.model import Model, check_model_target
from icon_pipeline.schema.models import Exported
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.ownership import sole_writer

ONNX_TOLERANCE = 1e-3


def export(open_model: Callable[[], Model], out: Path, with_onnx: bool = False) -> Exported:
    """The model is opened once no other command can write `out`, which may be the same file."""
    if with_onnx:
        require("onnx", "--onnx")
    if out.suffix == ".onnx":
        raise IconError("--out names the model, as in model.icon. With --onnx the graph is written beside it.")
    with sole_writer(out):
        check_model_target(out)
        model, graph_path, difference = open_model(), None, None
        if with_onnx:
            graph, difference = _onnx_graph(model)
            graph_path = out.with_name(out.name.removesuffix(".icon") + ".onnx")
            write_file(graph_path, graph)
        model.save(out)
    return Exported(
        model=str(out),
        classes=len(model.class_names),
        onnx=str(graph_path) if graph_path else None,
        onnx_max_difference=difference,
        bytes=out.stat().st_size,
    )


def _onnx_graph(model: Model) -> tuple[bytes, float]:
    """The graph from features to probabilities and novelty, and its largest difference from PyTorch on random rows."""
    import onnxruntime

    from icon_pipeline.encoding.onnx_graphs import export_graph

    model.requires_grad_(False)
    probe = torch.randn(64, model.learner.space.dimensions, generator=torch.Generator().manual_seed(0))
    expected = model.probabilities(probe).numpy()  # first, since a learner may build its heads when first asked
    outputs = ["probabilities"] if model.novelty(probe) is None else ["probabilities", "novelty"]
    try:
        graph = export_graph(model, probe[:2], "features", outputs, any_batch=True)
    except torch.onnx.OnnxExporterError as error:
        raise IconError(f"ONNX cannot express the score function of {model.method}.") from error
    graph.metadata_props.add(key="class_names", value=json.dumps(model.class_names))
    backbone = model.source and model.source.backbone
    graph.metadata_props.add(key="backbone", value=json.dumps(backbone and backbone.as_json()))
    content: bytes = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = session.run(None, {"features": probe.numpy()})[0]
    difference = float(np.abs(found - expected).max())
    if not difference <= ONNX_TOLERANCE:
        raise IconError(f"The ONNX graph's probabilities are off by {difference:.2g}, so nothing was written.")
    return content, difference
