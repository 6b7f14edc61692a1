"""Pixels to features, at a chosen precision, on a chosen device."""

import copy
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from icon_core.errors import IconError, unknown
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.extraction.onednn import packed
from icon_pipeline.extras import require
from icon_pipeline.files import Json
from icon_pipeline.progress import note

Pixels = NDArray[np.uint8]
"""One image, (size, size, 3)."""

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = ("fp32", *AUTOCAST, "int8")
CUDA_BATCH = 256
TUNING_SHARE = 0.03  # of the whole job's time
TUNING_SECONDS = 8.0


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        if device.type == "cuda":
            return "fp16"
        return "bf16" if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() else "fp32"
    if name not in PRECISIONS:
        raise unknown("precision", name, ("auto", *PRECISIONS))
    if name == "int8":
        require("onnx", "--precision int8")
        if device.type != "cpu":
            raise IconError("--precision int8 runs on the CPU. Add --device cpu, or use fp16.")
    return name


class Encoder:
    def __init__(
        self,
        backbone: Backbone,
        device: torch.device,
        precision: str = "fp32",
        merge_tokens: int = 0,
        compiled: bool = False,
    ) -> None:
        if merge_tokens and backbone.class_token_model is None:
            raise IconError(f"--merge-tokens needs a plain ViT from open_clip or hf; {backbone.spec} is not one.")
        self.backbone, self.device, self.precision, self.merge_tokens = (
            backbone,
            device,
            precision,
            merge_tokens,
        )
        self.batch_size = CUDA_BATCH if device.type == "cuda" else 4
        self._largest_that_fits: int | None = None
        mean, std = (torch.tensor(v).view(3, 1, 1) for v in (backbone.preprocessing.mean, backbone.preprocessing.std))
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._model = self._build(compiled)

    def _build(self, compiled: bool) -> Callable[[Tensor], Tensor]:
        backbone = self.backbone
        model: nn.Module = backbone.model
        if backbone.class_token_model:
            model = copy.copy(backbone.class_token_model)
            model.merge = self.merge_tokens
        if self.precision == "int8":
            from icon_pipeline.extraction.int8 import Int8Model

            return Int8Model(model, backbone.blank_images(), [backbone.identity, self.merge_tokens])
        if self.device.type == "cuda":
            model = copy.deepcopy(model).to(self.device)
        elif self.precision == "fp32" and backbone.class_token_model and not compiled:
            model = packed(model)
        return torch.compile(model) if compiled else model

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.merge_tokens

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        """Float32 features, left on the device so that the next batch can be queued behind them."""
        while True:
            size = self._largest_that_fits or len(images)
            try:
                return torch.cat([self._encode(images[at : at + size]) for at in range(0, len(images), size)])
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise IconError(f"{self.device} has no memory for even one image. Use --device cpu.") from error
            self._largest_that_fits = size // 2
            torch.cuda.empty_cache()
            note(f"Out of memory on {self.device}: going on with batches of {size // 2}.")

    def _upload(self, images: Sequence[Pixels]) -> Tensor:
        staged = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.stack(images, out=staged.numpy())
        pixels = staged.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
        return torch.addcmul(self._shift, pixels, self._scale)

    @torch.no_grad()
    def _encode(self, images: Sequence[Pixels]) -> Tensor:
        inputs = self._upload(images)
        with torch.autocast(self.device.type, AUTOCAST.get(self.precision), enabled=self.precision in AUTOCAST):
            return self._model(inputs).float()

    @torch.no_grad()
    def fidelity(self, images: Sequence[Pixels]) -> Json:
        """The cosine between these features and those of the library's own fp32 model on the CPU."""
        exact = torch.cat([self.backbone.model(batch) for batch in self._upload(images).cpu().split(4)])
        cosines = F.cosine_similarity(self(images).cpu(), exact).nan_to_num(0.0)
        return {
            "images": len(images),
            "mean_cosine": cosines.mean().item(),
            "min_cosine": cosines.min().item(),
        }

    def fastest_batch_size(self, image: Pixels, rows: int) -> int:
        """Doubles the batch while that pays, within a small share of the time that `rows` images need."""
        if self.device.type == "cuda":
            return CUDA_BATCH
        if self.precision == "int8":
            return 16 * torch.get_num_threads()

        def seconds_an_image(size: int) -> float:
            start = time.perf_counter()
            self([image] * size)
            return (time.perf_counter() - start) / size

        if rows < 4 / TUNING_SHARE:
            return 4
        best, size, best_seconds = 2, 4, min(seconds_an_image(2), seconds_an_image(2))
        budget = min(TUNING_SECONDS, TUNING_SHARE * rows * best_seconds)
        while size <= min(4 * best, CUDA_BATCH) and (budget := budget - size * best_seconds) > 0:
            if (seconds := seconds_an_image(size)) < best_seconds:
                best, best_seconds = size, seconds
            size *= 2
        return best
