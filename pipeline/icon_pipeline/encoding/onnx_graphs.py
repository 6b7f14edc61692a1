"""From a PyTorch module to an ONNX graph."""

import logging
import warnings
from typing import Any

import torch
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
