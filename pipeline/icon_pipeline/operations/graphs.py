"""A model as ONNX graphs: from features, and from pixels."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_core.learner import state_bytes
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.encoding.onnx_graphs import export_graph
from icon_pipeline.encoding.pixels import Uploader
from icon_pipeline.models.model import Model

TOLERANCE, TOLERANCE_FROM_PIXELS = 1e-3, 0.02  # a backbone's rounding can move a feature to the next float16
LARGEST_GRAPH = 2 * 10**9  # in bytes of weights, which leaves room under protobuf's limit


def check_graph_target(path: Path) -> None:
    """Only a graph of ours may be replaced."""
    try:
        keys = {entry.key for entry in onnx.load(path, "protobuf", load_external_data=False).metadata_props}
    except FileNotFoundError:
        return
    except DecodeError:
        keys = set()
    if not keys >= {"class_names", "backbone"}:
        raise IconError(f"{path} exists and is not a graph that icon wrote. Move it, or choose another name.")


def graph_from_features(model: Model) -> tuple[bytes, float]:
    """The graph, and its largest difference from PyTorch on random rows."""
    probe = torch.randn(64, model.space.dimensions, generator=torch.Generator().manual_seed(0))
    return _checked_graph(model, model, "features", probe, {}, TOLERANCE)


def graph_from_pixels(model: Model, backbone: Backbone) -> bytes:
    size = backbone.preprocessing.size
    probe = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    rule = backbone.preprocessing.model_dump(include={"size", "interpolation", "resize", "cropped_from"})
    network = FromPixels(model, backbone)
    return _checked_graph(model, network, "images", probe, {"resize": rule}, TOLERANCE_FROM_PIXELS)[0]


class FromPixels(nn.Module):
    def __init__(self, model: Model, backbone: Backbone) -> None:
        super().__init__()
        self.model, self.network = model, copy.copy(backbone.vit) if backbone.vit else backbone.network
        if model.source and model.source.merge_tokens:
            self.network.merge = model.source.merge_tokens  # type: ignore[assignment]
        normalisation = Uploader(backbone.preprocessing, torch.device("cpu"))
        self.scale, self.offset = nn.Buffer(normalisation.scale), nn.Buffer(normalisation.offset)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.network(images.permute(0, 3, 1, 2).float() * self.scale + self.offset)
        outputs: tuple[Tensor, ...] = self.model(features.half().float())  # as a cache rounds them
        return outputs


@torch.no_grad()
def _checked_graph(
    model: Model, network: nn.Module, input_name: str, probe: Tensor, metadata: dict[str, Any], tolerance: float
) -> tuple[bytes, float]:
    expected = network.requires_grad_(False).eval()(probe)  # first, since a learner may build its heads when asked
    if (size := state_bytes(network.state_dict())) > LARGEST_GRAPH:
        raise IconError(
            f"This graph would take {size / 1e9:.1f} GB, and an ONNX file holds 2 GB at the most. "
            "Use a smaller backbone, or run it yourself and export the rest with --onnx."
        )
    outputs = ["probabilities", "novelty"][: len(expected)]
    try:
        graph = export_graph(network, probe[:2], input_name, outputs, any_batch=True)
    except torch.onnx.OnnxExporterError as error:
        part = f"the score function of {model.method}" if network is model else "this backbone and its classifier"
        raise IconError(f"ONNX cannot express {part}.") from error
    backbone = model.source and model.source.backbone
    described = {"class_names": model.all_names, "backbone": backbone and backbone.as_json()}
    for key, value in (described | metadata).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content: bytes = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    difference = float(np.abs(session.run(None, {input_name: probe.numpy()})[0] - expected[0].numpy()).max())
    if not difference <= tolerance:
        raise IconError(f"The ONNX graph's probabilities are off by {difference:.2g}, so nothing was written.")
    return content, difference
