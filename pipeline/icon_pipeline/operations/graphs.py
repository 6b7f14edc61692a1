"""A model as ONNX graphs: from features, and from pixels."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import compose, helper
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_core.methods.icon.heads import MixtureHeads
from icon_core.methods.icon.state import IconState
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.vit import EvenParts
from icon_pipeline.data.images import Levels, UnreadableImage, read_image
from icon_pipeline.description import Preprocessing
from icon_pipeline.devices import CPU
from icon_pipeline.encode.encoder import Encoder, batched
from icon_pipeline.encode.pixels import Uploader
from icon_pipeline.encode.runtimes import Graph, exported
from icon_pipeline.io import bytes_in
from icon_pipeline.model.model import Model
from icon_pipeline.operations.fitting_graph import fitting

TOLERANCE = 1e-3
TOLERANCE_FROM_PIXELS = 0.02  # a backbone's rounding can move a feature to the next float16
LARGEST_GRAPH = 2 * 10**9  # in bytes of weights, which leaves room under protobuf's limit
BATCH = 4
OUTPUTS = {torch.float32: "novelty", torch.int64: "label", torch.bool: "tags"}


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
    graph, expected = _exported(model, "features", probe, f"the score function of {model.method}")
    content = _described(model, graph, {})
    return content, _check(content, probe, expected, TOLERANCE)


def graph_from_pixels(model: Model, backbone: Backbone, precision: str) -> bytes:
    assert model.source
    size = backbone.preprocessing.size
    source = model.source
    probe = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    normalising = Normalising(backbone.preprocessing)
    classifying = Classifying(model, backbone.inner_dimensions)
    if precision == "int8":
        quantised = Encoder(backbone, CPU, source.precision if source.is_int8 else "int8", source.merge_tokens).network
        assert isinstance(quantised, Graph)
        before = exported(nn.Sequential(normalising, nn.Unflatten(1, (1, 3))), probe[:2], "square", ["each"], True)
        features = quantised(normalising(probe))[:, None]
        part = f"the score function of {model.method}"
        with _halved(model):
            after, expected = _exported(classifying, "features", features, part, bytes_in(quantised.folder))
        graph = for_each_image(before.model_proto, onnx.load(quantised.path), after)
    else:
        whole = nn.Sequential(normalising, backbone.merging(source.merge_tokens), classifying)
        graph, expected = _exported(whole, "square", probe, "this backbone and its classifier")
    _check(graph.SerializeToString(), probe, expected, TOLERANCE_FROM_PIXELS)
    front = fitting(backbone.preprocessing)
    nodes = [*front.node, *graph.graph.node]
    del graph.graph.node[:]
    graph.graph.node.extend(nodes)
    graph.graph.input[0].CopyFrom(front.input[0])
    # For those who make their images square themselves. The graph does any further crop.
    rule = backbone.preprocessing.model_dump(include={"size", "interpolation", "resize"}) | {"cropped_from": None}
    return _described(model, graph, {"resize": rule, "precision": precision})


def labels_of_files(graph: bytes, files: Sequence[str], rule: Preprocessing) -> dict[int, int]:
    """Of those that can be read, by their positions."""
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    found = {}
    for row, file in enumerate(files):
        with suppress(UnreadableImage):
            pixels = np.asarray(read_image(file, None, Levels(rule.black, rule.white), rule.colour_profiles))
            if rule.black is not None and rule.white is not None:
                pixels = (rule.black + pixels * ((rule.white - rule.black) / 255)).astype(np.float32)
            found[row] = labels_in(session.run(None, {"images": pixels[None]}))[0]
    return found


def labels_in(outputs: Sequence[NDArray[Any]]) -> list[Any]:
    """Or each row's tags."""
    return list(outputs[0].argmax(1) if outputs[-1].dtype.kind == "f" else outputs[-1])


def outputs_of(graph: bytes, inputs: NDArray[Any]) -> list[NDArray[Any]]:
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    batches = (session.run(None, {session.get_inputs()[0].name: one}) for one in batched(inputs, BATCH))
    return list(map(np.concatenate, zip(*batches, strict=True)))


class Normalising(nn.Module):
    """By a table of what extraction makes of each byte. In int8, a difference in the last bit would grow."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        greys = np.arange(256, dtype=np.uint8)[None, :, None].repeat(3, axis=2)
        self.table = nn.Buffer(Uploader(preprocessing, CPU)([greys]).flatten())
        self.starts = nn.Buffer(256 * torch.arange(3).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.table[images.permute(0, 3, 1, 2).long() + self.starts]


class Classifying(nn.Module):
    def __init__(self, model: Model, inner_dimensions: int = 0) -> None:
        """With `inner_dimensions`, it takes rows as the backbone gives them."""
        super().__init__()
        self.model = model
        self.evening = EvenParts(inner_dimensions)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        rounded = features.flatten(1).half().float()  # as in a cache
        outputs: tuple[Tensor, ...] = self.model(self.evening(rounded))
        return outputs


@contextmanager
def _halved(model: Model) -> Iterator[None]:
    """Beside an int8 backbone, the classes' centres are much of a graph's size, and their rounding is as nothing."""
    if not isinstance(learner := model.learner, IconState) or not model.class_names:
        yield
        return
    for head in learner.fine_heads.children():
        assert isinstance(head, MixtureHeads)
        head.halve()
    try:
        yield
    finally:
        learner.drop_heads()


@torch.no_grad()
def _exported(network: nn.Module, input_name: str, probe: Tensor, part: str, more_bytes: int = 0) -> tuple[Any, Tensor]:
    """The graph, and PyTorch's probabilities for `probe`."""
    expected = network.requires_grad_(False).eval()(probe)  # first, since a learner may build its heads when asked
    _check_size(sum(weight.nbytes for weight in network.parameters()) + more_bytes)  # known before the long export
    outputs = ["probabilities", *(OUTPUTS[one.dtype] for one in expected[1:])]
    try:
        graph = exported(network, probe[:2], input_name, outputs, any_batch=True).model_proto
    except torch.onnx.OnnxExporterError as error:
        raise IconError(f"ONNX cannot express {part}.") from error
    _check_size(sum(len(weight.raw_data) for weight in graph.graph.initializer) + more_bytes)
    return graph, expected[0]


def _check_size(size: int) -> None:
    if size > LARGEST_GRAPH:
        raise IconError(f"This graph would take {size / 1e9:.1f} GB, and ONNX holds 2 GB. --onnx omits the backbone.")


def _described(model: Model, graph: Any, metadata: dict[str, Any]) -> bytes:
    backbone = model.source and model.source.backbone
    described = {"class_names": model.all_names, "backbone": backbone and backbone.as_json()}
    for key, value in (described | metadata).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(graph.SerializeToString())


def _check(graph: bytes, probe: Tensor, expected: Tensor, tolerance: float) -> float:
    difference = float(np.abs(outputs_of(graph, probe.numpy())[0] - expected.numpy()).max())
    if not difference <= tolerance:
        raise IconError(f"The ONNX graph's probabilities are off by {difference:.2g}, so nothing was written.")
    return difference


def for_each_image(before: onnx.ModelProto, single: onnx.ModelProto, after: onnx.ModelProto) -> onnx.ModelProto:
    """One graph of three, with the input of the first and the outputs of the last.

    The second takes one image, and runs once for each along the first axis. The others take any batch.
    """
    (name,) = (one.name for one in before.graph.input)
    first = compose.add_prefix_graph(before.graph, "before/")
    body = compose.add_prefix_graph(single.graph, "single/")
    last = after.graph
    entry = helper.make_node("Identity", [name], [first.input[0].name])
    scan = helper.make_node("Scan", [first.output[0].name], [last.input[0].name], body=body, num_scan_inputs=1)
    nodes = [entry, *first.node, scan, *last.node]
    weights = [*first.initializer, *last.initializer]
    graph = helper.make_graph(nodes, last.name, before.graph.input, last.output, weights)
    opsets = {opset.domain: opset for part in (single, before, after) for opset in part.opset_import}
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=after.ir_version)
