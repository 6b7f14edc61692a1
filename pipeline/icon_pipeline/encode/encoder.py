"""Pixels to features, at a chosen precision, on a chosen device."""

import copy
import functools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core.errors import IconError, some
from icon_core.optimisation import linear_of, linears_in, with_replaced
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import MODULE_PREFIX
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.data.images import RawImage
from icon_pipeline.data.table import Cells
from icon_pipeline.description import BackboneIdentity, EncoderDescription, Fidelity, Preprocessing
from icon_pipeline.devices import AUTOCAST, CPU, computing_in, device_name, precision_to_continue
from icon_pipeline.encode import runtimes
from icon_pipeline.encode.pixels import Pixels, Uploader, View, decode
from icon_pipeline.encode.runtimes import Graph, Network, data_parallel, fidelity_between
from icon_pipeline.environment import Advance, cause_of, cpu_count, explained, log

Images = Sequence[RawImage | View] | Cells
Compiling = Literal["never", "to a graph", "if possible", "always"]
FROM_ROWS_ON_CUDA = 500_000
MIN_FIDELITY = 0.98
GPU_BATCH = {"cuda": 256, "mps": 32}
PIXELS_A_THREAD = 4 * 224**2
CALLS_A_THREAD = 16  # of a graph, in one batch


def when_to_compile(asked: bool | None, device: torch.device, rows: int = 0) -> Compiling:
    if asked is not None:
        return "always" if asked else "never"
    if device.type == "cpu":
        return "to a graph"
    return "if possible" if device.type == "cuda" and rows >= FROM_ROWS_ON_CUDA else "never"


def unstorable_rows(features: NDArray[Any]) -> dict[int, str]:
    """Row → why float16 cannot hold it, or no learner could use it."""
    peaks = np.abs(features).max(1).astype(np.float64)
    half = np.finfo(np.float16)
    faults = {
        "is too close to zero for float16; scale the features up": peaks < half.smallest_normal,
        "is all zeros": peaks == 0,
        f"has values beyond float16's {float(half.max):,.0f}; scale the features down": peaks > half.max,
        "holds infinity": np.isinf(peaks),
        "holds NaN": np.isnan(peaks),
    }
    return dict(sorted({int(row): fault for fault, rows in faults.items() for row in np.flatnonzero(rows)}.items()))


def begins_with_a_part(features: NDArray[Any], width: int) -> bool:
    """Whether the rows are joined ones whose first part has that width. It then has one length in all of them."""
    lengths = np.linalg.norm(features[~np.isnan(features[:, 0]), :width].astype(np.float32), axis=1)
    return width < features.shape[1] and np.allclose(lengths, lengths[:1], rtol=0.01)


def torch_compiled(network: Network, required: bool) -> Network:
    """`torch.compile` builds at its first call with each shape, and needs a C compiler and, on a GPU, Triton."""
    build = functools.cache(lambda: torch.compile(network))
    has_failed = False

    def run(images: Tensor) -> Tensor:
        nonlocal has_failed
        try:
            return network(images) if has_failed else torch.as_tensor(build()(images))
        except Exception as error:  # of the tracer, the code generator or the compiler
            if has_failed or isinstance(error, torch.OutOfMemoryError):
                raise
            if required:
                raise IconError(f"torch.compile failed: {cause_of(error)}.\nDrop --compile.") from error
            log.info(f"torch.compile failed: {cause_of(error)}. Going on without it.")
            has_failed = True
        return network(images)

    return run


class Encoded(NamedTuple):
    features: NDArray[np.float16]  # NaN in the rows that are left out
    left_out: dict[int, str]  # row → why its image cannot be read


Stream = Generator[Encoded, None, None]


class Unloaded(NamedTuple):
    """A backbone that is loaded only if no graph of it has been kept."""

    identity: BackboneIdentity
    load: Callable[[], Backbone]


class Encoder:
    def __init__(
        self,
        backbone: Backbone | Unloaded,
        device: torch.device,
        precision: str = "fp32",
        merge_tokens: int = 0,
        compiling: Compiling = "never",
    ) -> None:
        self._backbone = backbone
        self.device = device
        self.precision = precision
        self.merge_tokens = merge_tokens
        self._largest_that_fits: int | None = None
        self._in_use = threading.Lock()
        self._upload = Uploader(self.preprocessing, device)
        self.network = self._graph(compiling) or self._on_pytorch(compiling)
        self.batch_size = self._usual_batch_size()

    @classmethod
    def described(
        cls,
        description: EncoderDescription,
        load: Callable[[], Backbone],
        device: torch.device,
        compile: bool | None = None,
        rows: int = 0,
    ) -> Self:
        """For more features like stored ones. Those in int8 are made on the CPU, whatever `device` is."""
        backbone = Unloaded(description.backbone, load) if description.backbone else load()
        device = CPU if description.is_int8 else device
        precision = precision_to_continue(description.precision, device)
        log.info(f"Running {backbone.identity.spec} in {precision} on {device_name(device)}.")
        return cls(backbone, device, precision, description.merge_tokens, when_to_compile(compile, device, rows))

    @property
    def backbone(self) -> Backbone:
        if isinstance(self._backbone, Unloaded):
            self._backbone = self._backbone.load()
        return self._backbone

    @property
    def identity(self) -> BackboneIdentity:
        return self._backbone.identity

    @property
    def preprocessing(self) -> Preprocessing:
        return self.identity.preprocessing

    def reduce_jpegs(self) -> None:
        self._backbone = self.backbone.preprocessed(reduces_jpegs=True)

    def _graph(self, compiling: Compiling) -> Graph | None:
        """None where PyTorch is to do the work. A user's own module may hold code that no digest covers."""
        identity = self.identity
        is_int8 = self.precision.startswith("int8")
        is_wanted = is_int8 or (compiling == "to a graph" and not identity.spec.startswith(MODULE_PREFIX))
        if not (is_wanted and (runtime := runtimes.fastest_runtime(self.precision))):
            return None
        graph = Graph(identity, self.precision, self.merge_tokens, runtime)
        if graph.is_kept:
            return graph
        network = self.backbone.merging(self.merge_tokens)
        log.info(f"Building the backbone's graph, once, in {graph.folder.parent}.")
        remedy = "Use --precision fp32." if is_int8 else "Going on with PyTorch. --no-compile does so at once."
        try:
            with explained(f"build a graph of this backbone in {self.precision}", remedy):
                graph.build(network, self.backbone.inner_dimensions)
        except IconError as error:
            if is_int8:
                raise
            log.info(" ".join(str(error).splitlines()))
            return None
        return graph

    def _on_pytorch(self, compiling: Compiling) -> Network:
        network = self.backbone.merging(self.merge_tokens)
        if self.device.type != "cpu":
            network = copy.deepcopy(network).to(self.device)
        if compiling in ("always", "if possible"):
            return torch_compiled(network, required=compiling == "always")
        if not self.backbone.vit or self.device.type != "cpu" or self.precision == "fp32":
            return network
        # Autocast would round the weights in the same way at every call.
        dtype = AUTOCAST[self.precision]
        return with_replaced(network, {one: linear_of(one.weight, one.bias).to(dtype) for one in linears_in(network)})

    def _usual_batch_size(self) -> int:
        """PyTorch on a CPU is fastest while a batch's activations stay in its caches."""
        if self.device.type in GPU_BATCH:
            return GPU_BATCH[self.device.type]
        if isinstance(self.network, Graph):
            return CALLS_A_THREAD * torch.get_num_threads() * self.network.images_a_call
        return min(math.ceil(PIXELS_A_THREAD * torch.get_num_threads() / self.preprocessing.size**2), GPU_BATCH["cuda"])

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.merge_tokens

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        """Float32 features, left on the device so that the next batch can be queued behind them."""
        while True:
            size = min(self._largest_that_fits or self.batch_size, len(images))
            try:
                return torch.cat([self._of_batch(self._upload(batch)) for batch in batched(images, size)])
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise IconError(f"{self.device} has no memory for even one image. Use --device cpu.") from error
            self._largest_that_fits = size // 2
            torch.cuda.empty_cache()
            log.info(f"Out of memory on {self.device}: going on with batches of {size // 2}.")

    def _of_batch(self, inputs: Tensor) -> Tensor:
        def features(part: Tensor) -> Tensor:
            with torch.no_grad(), computing_in(self.precision, self.device):
                return self.network(part).float()

        threads = torch.get_num_threads()
        with self._in_use:
            # Another library's network may not be safe to call from several threads.
            if self.device.type != "cpu" or not isinstance(self.network, ViT) or len(inputs) < threads:
                return features(inputs)
            return data_parallel(features, inputs.tensor_split(threads))

    @torch.no_grad()
    def fidelity(self, images: Sequence[Pixels]) -> Fidelity:
        """To the backbone's own network in fp32 on the CPU."""
        inputs = self._upload(images).cpu()
        exact = torch.cat([self.backbone.network(batch) for batch in inputs.split(2)])
        return fidelity_between(self(images), exact, self.backbone.inner_dimensions)

    def stream(self, chunks: Sequence[Images], dimensions: int, advance: Advance) -> Stream:
        """A batch never spans two chunks, so a chunk comes out the same whenever and wherever it is made.

        The next batch is decoded while one is encoded, and a GPU gets its next chunk before the last is waited for.
        """
        with ThreadPoolExecutor(cpu_count()) as pool:
            read = functools.partial(decode, preprocessing=self.preprocessing)
            decoded = _one_ahead(pool.map(read, batch) for chunk in chunks for batch in batched(chunk, self.batch_size))
            queued = (self._queue(islice(decoded, -(-len(chunk) // self.batch_size)), advance) for chunk in chunks)
            for values, reasons, copied in _one_ahead(queued) if self.device.type == "cuda" else queued:
                if copied:
                    copied.synchronize()
                features = np.full((len(reasons), dimensions), np.nan, np.float16)
                if values is not None:
                    if faults := unstorable_rows(values.numpy()):
                        fault = faults[min(faults)].split(";")[0]
                        raise IconError(f"A feature {fault}. Check the weights, or use --precision fp32.")
                    features[[not why for why in reasons]] = values.numpy()
                yield Encoded(features, {row: why for row, why in enumerate(reasons) if why})

    def _queue(
        self, batches: Iterable[Iterator[Pixels | str]], advance: Advance
    ) -> tuple[Tensor | None, list[str], Any]:
        """The readable images' features, why each image is not, and on a GPU the event of their reaching the host."""
        parts = []
        reasons = []
        for results in map(list, batches):
            reasons += [result if isinstance(result, str) else "" for result in results]
            if pixels := [result for result in results if not isinstance(result, str)]:
                parts.append(self(pixels))
            advance(len(results))
        is_cuda = self.device.type == "cuda"  # MPS has no event to wait for, so its copy must block
        values = torch.cat(parts).to("cpu", non_blocking=is_cuda) if parts else None
        return values, reasons, is_cuda and torch.cuda.current_stream(self.device).record_event()


def batched(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _one_ahead(items: Iterable[Any]) -> Iterator[Any]:
    """Each item comes once the next has been begun."""
    return (item for item, _ in pairwise(chain(items, [None])))


def report_unreadable(ids: Any, left_out: Mapping[int, str], strict: bool) -> None:
    lines = [f"{ids[row]} ({why})" for row, why in left_out.items()]
    if lines and strict:
        raise IconError(f"Cannot read {some(lines, 3)}.")
    if lines:
        log.warning(f"Left out {some(lines, 10)}.")
