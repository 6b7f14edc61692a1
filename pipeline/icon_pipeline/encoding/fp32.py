"""A ViT in fp32 on ONNX Runtime, whose AVX2 kernels are faster than PyTorch's, and which reuses its buffers."""

from functools import partial

import torch
from torch import Tensor, nn

from icon_pipeline.encoding.lanes import side_by_side
from icon_pipeline.encoding.onnx_graphs import graph_file
from icon_pipeline.encoding.onnx_runtime import features_from, one_thread_session


class Fp32Network:
    """Each core runs its part of a batch at once, which is faster for small images than one by one."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        with graph_file(network, example, any_batch=True) as path:
            self.session = one_thread_session(path)

    def __call__(self, images: Tensor) -> Tensor:
        parts = images.tensor_split(min(len(images), torch.get_num_threads()))
        return side_by_side(partial(features_from, self.session), parts)
