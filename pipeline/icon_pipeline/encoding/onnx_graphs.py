"""From a PyTorch module to an ONNX graph."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import compose, helper
from torch import Tensor, nn


def export_graph(
    network: nn.Module, example: Tensor, input_name: str, output_names: list[str], any_batch: bool = False
) -> Any:
    """The graph, with one input named `input_name`."""
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network.eval(),
            (example,),
            input_names=[input_name],
            output_names=output_names,
            dynamic_shapes=({0: torch.export.Dim("batch")},) if any_batch else None,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    return graph


@contextmanager
def graph_file(network: nn.Module, example: Tensor, any_batch: bool = False) -> Iterator[Path]:
    """A temporary graph from `images` to `features`, of any size, for another runtime to read."""
    graph = export_graph(network, example, "images", ["features"], any_batch)
    del graph.graph.value_info[:]  # the quantiser infers shapes again, and trips over recorded ones
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fp32.onnx")
        onnx.save(graph, path, save_as_external_data=True, location="fp32.data")
        del graph
        yield path


def for_each_image(before: onnx.ModelProto, single: onnx.ModelProto, after: onnx.ModelProto) -> onnx.ModelProto:
    """One graph of three, with the input of the first and the outputs of the last.

    The second takes one image, and runs once for each along the first axis. The others take any batch.
    """
    (name,) = (one.name for one in before.graph.input)
    first, body = compose.add_prefix_graph(before.graph, "before/"), compose.add_prefix_graph(single.graph, "single/")
    last = after.graph
    entry = helper.make_node("Identity", [name], [first.input[0].name])
    scan = helper.make_node("Scan", [first.output[0].name], [last.input[0].name], body=body, num_scan_inputs=1)
    nodes, weights = [entry, *first.node, scan, *last.node], [*first.initializer, *last.initializer]
    graph = helper.make_graph(nodes, last.name, before.graph.input, last.output, weights)
    opsets = {opset.domain: opset for part in (single, before, after) for opset in part.opset_import}
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=after.ir_version)
