"""`icon export`: a run's model as one file, and as an ONNX graph."""

import json
from pathlib import Path

import numpy as np
import torch

from icon_core.errors import IconError
from icon_pipeline.extras import require
from icon_pipeline.files import Json, sole_writer, write_file
from icon_pipeline.models.model import Model, check_model_target
from icon_pipeline.runs.store import load_model

ONNX_TOLERANCE = 1e-3


def export(source: Path, out: Path, with_onnx: bool = False) -> Json:
    if with_onnx:
        require("onnx", "--onnx")
    if out.suffix == ".onnx":
        raise IconError("--out names the model, as in model.icon. With --onnx the graph is written beside it.")
    with sole_writer(out):
        check_model_target(out)
        model = load_model(source, torch.device("cpu"))
        result: Json = {"model": str(out), "classes": len(model.class_names), "onnx": None}
        if with_onnx:
            graph, difference = _onnx_graph(model)
            path = out.with_name(out.name.removesuffix(".icon") + ".onnx")
            write_file(path, graph)
            result |= {"onnx": str(path), "onnx_max_difference": difference}
        model.save(out)
    return result | {"bytes": out.stat().st_size}


def _onnx_graph(model: Model) -> tuple[bytes, float]:
    """The graph from features to probabilities, and its largest difference from PyTorch on random rows."""
    import onnxruntime

    from icon_pipeline.onnx_graphs import export_graph

    classifier = model.classifier.requires_grad_(False)
    probe = torch.randn(64, classifier.learner.space.dimensions, generator=torch.Generator().manual_seed(0))
    try:
        graph = export_graph(classifier, probe[:2], "features", "probabilities", any_batch=True)
    except torch.onnx.OnnxExporterError as error:
        raise IconError(f"ONNX cannot express the score function of {classifier.method}.") from error
    graph.metadata_props.add(key="class_names", value=json.dumps(model.class_names))
    graph.metadata_props.add(key="backbone", value=json.dumps(model.source.get("backbone")))
    content: bytes = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = session.run(None, {"features": probe.numpy()})[0]
    difference = float(np.abs(found - classifier.probabilities(probe).numpy()).max())
    if not difference <= ONNX_TOLERANCE:
        raise IconError(f"The ONNX graph's probabilities are off by {difference:.2g}, so nothing was written.")
    return content, difference
