"""Pixels to features, at a chosen precision, on a chosen device."""

import copy
import math
import threading
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from icon_core.errors import IconError
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.encoding.compiling import Compiling, Network, TorchCompiled, on_another_runtime
from icon_pipeline.encoding.cosines import fidelity_between
from icon_pipeline.encoding.lanes import side_by_side
from icon_pipeline.encoding.onednn import packed, packing_pays
from icon_pipeline.encoding.pixels import Pixels, Uploader
from icon_pipeline.encoding.precision import computing_in, precision_to_continue, with_weights_in
from icon_pipeline.environment.terminal import note
from icon_pipeline.schema.features import FeatureSource, Fidelity

CUDA_BATCH = 256
PIXELS_A_THREAD = 4 * 224**2


class Encoder:
    def __init__(
        self,
        backbone: Backbone,
        device: torch.device,
        precision: str = "fp32",
        merge_tokens: int = 0,
        compiling: Compiling = "never",
        int8_levelling: bool = True,
    ) -> None:
        self.backbone, self.device, self.precision, self.merge_tokens = backbone, device, precision, merge_tokens
        self.batch_size = self._usual_batch_size()
        self._largest_that_fits: int | None = None
        self._in_use = threading.Lock()
        self._upload = Uploader(backbone.preprocessing, device)
        self.runtime: Network | None = None  # takes over the batches that have an image for every core
        self.network = self._build(compiling, int8_levelling)
        # Another library's network may not be safe to call from several threads.
        self._has_lanes = device.type == "cpu" and isinstance(self.network, ViT)

    @classmethod
    def continuing(
        cls, source: FeatureSource, backbone: Backbone, device: torch.device, compiling: Compiling = "never"
    ) -> Self:
        """For more features like stored ones. Those in int8 are made on the CPU, whatever `device` is."""
        device = torch.device("cpu") if source.precision == "int8" else device
        precision = precision_to_continue(source.precision, device)
        return cls(backbone, device, precision, source.merge_tokens, compiling, source.int8_levelling)

    def _build(self, compiling: Compiling, int8_levelling: bool) -> Network:
        backbone = self.backbone
        network: nn.Module = backbone.vit or backbone.network
        if self.merge_tokens:
            network = copy.copy(backbone.required_vit("--merge-tokens"))
            network.merge = self.merge_tokens
        if self.precision == "int8":
            from icon_pipeline.encoding.int8 import Int8Network

            identity = [backbone.identity.of_the_network(), self.merge_tokens]
            return Int8Network(network, backbone.blank_images(), identity, int8_levelling)
        if self.device.type == "cuda":
            network = copy.deepcopy(network).to(self.device)
        if compiling in ("always", "if possible"):
            return TorchCompiled(network, required=compiling == "always")
        if not backbone.vit or self.device.type != "cpu":
            return network
        if compiling == "for another runtime":
            self.runtime = on_another_runtime(network, backbone, self.precision)
        if self.precision != "fp32":
            return with_weights_in(self.precision, network)
        return packed(network) if packing_pays() else network

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.merge_tokens

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        """Float32 features, left on the device so that the next batch can be queued behind them."""
        while True:
            size = self._largest_that_fits or len(images)
            try:
                starts = range(0, len(images), size)
                return torch.cat([self._of_inputs(self._upload(images[at : at + size])) for at in starts])
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise IconError(f"{self.device} has no memory for even one image. Use --device cpu.") from error
            self._largest_that_fits = size // 2
            torch.cuda.empty_cache()
            note(f"Out of memory on {self.device}: going on with batches of {size // 2}.")

    def in_batches(self, images: Sequence[Pixels]) -> Tensor:
        return torch.cat([self(images[at : at + self.batch_size]) for at in range(0, len(images), self.batch_size)])

    def _of_inputs(self, inputs: Tensor) -> Tensor:
        lanes = torch.get_num_threads()
        with self._in_use:
            if not self._has_lanes or len(inputs) < lanes:
                return self._features(inputs)
            if self.runtime:
                return self.runtime(inputs)
            return side_by_side(self._features, inputs.tensor_split(lanes))

    def _features(self, inputs: Tensor) -> Tensor:
        with torch.no_grad(), computing_in(self.precision, self.device):
            return self.network(inputs).float()

    @torch.no_grad()
    def fidelity(self, images: Sequence[Pixels]) -> Fidelity:
        """To the backbone's own network in fp32 on the CPU."""
        inputs = self._upload(images).cpu()
        exact = torch.cat([self.backbone.network(batch) for batch in inputs.split(4)])
        found = self.runtime(inputs) if self.runtime else self(images)
        return fidelity_between(found, exact, self.backbone.inner_dimensions)

    def _usual_batch_size(self) -> int:
        """A CPU is fastest while a batch's activations stay in its caches."""
        if self.device.type == "cuda":
            return CUDA_BATCH
        if self.precision == "int8":
            return 16 * torch.get_num_threads()
        images = PIXELS_A_THREAD * torch.get_num_threads() / self.backbone.preprocessing.size**2
        return min(math.ceil(images), CUDA_BATCH)
