"""A backbone as an ONNX graph that is built once and kept, on the runtime that is fastest for this processor."""

import gc
import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn

from icon_core.learner import threads_for
from icon_pipeline.backbones.vit import ViT
from icon_pipeline.description import BackboneIdentity, Fidelity
from icon_pipeline.devices import cpu_has_bf16
from icon_pipeline.digests import digest
from icon_pipeline.encode.pixels import patterns
from icon_pipeline.environment import explained, log
from icon_pipeline.io import appearing_whole, hidden_beside, kept_path, make_room_beside

Network = Callable[[Tensor], Tensor]
GRAPH_REVISION = 6
GRAPH_FILE = "graph.onnx"
EXPECTED_FILE = "expected.npz"  # PyTorch's features of the patterns
LEAST_COSINE = {"fp32": 0.9999, "bf16": 0.99}  # int8 is judged on the dataset's own images alone
PIXELS_A_CALL = 224**2  # with fewer, a core would wait for the weights
MOST_IMAGES_A_CALL = 8


def fastest_runtime(precision: str) -> str | None:
    """For a job that fills every core. None is PyTorch. docs/performance.md has the measurements."""
    if precision == "bf16":  # OpenVINO is installed on x86 alone, and without the processor's bf16 computes in fp32
        return "openvino" if importlib.util.find_spec("openvino") and cpu_has_bf16() else None
    return None if precision == "fp16" else "onnxruntime"


def fidelity_between(features: Tensor, exact: Tensor, inner_dimensions: int = 0) -> Fidelity:
    """A joined row counts as its worse part. Inner tokens of any two images are alike, and would hide a loss."""
    border = [features.shape[1] - inner_dimensions] if inner_dimensions else []
    parts = zip(*(rows.cpu().float().tensor_split(border, dim=1) for rows in (features, exact)), strict=True)
    cosines = torch.stack([F.cosine_similarity(*pair).nan_to_num(0.0) for pair in parts]).amin(0)
    return Fidelity(images=len(cosines), mean_cosine=cosines.mean().item(), min_cosine=cosines.min().item())


class Graph:
    """Each core takes its own images through it. Where they are too few for that, the cores share each image."""

    def __init__(self, identity: BackboneIdentity, precision: str, merge_tokens: int, runtime: str) -> None:
        self.is_int8 = precision.startswith("int8")
        key = digest(identity.of_the_network(), merge_tokens, GRAPH_REVISION)
        self.folder = kept_path(f"{precision if self.is_int8 else 'fp32'}-{key}")  # OpenVINO rounds it as it opens it
        self.path = self.folder / GRAPH_FILE
        self.precision = precision
        self.runtime = runtime
        self.size = identity.preprocessing.size
        # In int8 a whole batch would be rounded by one scale, so that a feature would depend on its neighbours.
        self.images_a_call = 1 if self.is_int8 else max(1, min(PIXELS_A_CALL // self.size**2, MOST_IMAGES_A_CALL))
        self._sessions: dict[bool, Network] = {}
        self._had_many = False

    @property
    def is_kept(self) -> bool:
        return all((self.folder / name).exists() for name in (GRAPH_FILE, f"{GRAPH_FILE}.data"))

    def build(self, network: nn.Module, inner_dimensions: int) -> None:
        """It is kept only if it gives the features of `network`. Another command may be building it too."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(hidden_beside(self.folder, "lock")):
            if self.is_kept:
                return
            with appearing_whole(self.folder) as scratch:
                self.path = scratch / GRAPH_FILE
                try:
                    self._write(network)
                    gc.collect()  # the exporter's cycles hold copies of the weights
                    if not self.is_int8:
                        self._check(network, inner_dimensions)
                finally:
                    self.path = self.folder / GRAPH_FILE
        make_room_beside(self.folder)

    def _write(self, network: nn.Module) -> None:
        from icon_pipeline.encode.quantising import quantise, smoothed

        if self.precision == "int8" and isinstance(network, ViT):
            network = smoothed(network, self.size)
        example = torch.zeros(1 if self.is_int8 else 2, 3, self.size, self.size)
        try:
            program = exported(network, example, "images", ["features"], any_batch=not self.is_int8)
        except torch.onnx.OnnxExporterError as error:  # whose own first line names no cause
            raise error.__cause__ or error from None
        if self.is_int8:
            quantise(program.model)
        program.save(self.path, external_data=True)

    @torch.no_grad()
    def _check(self, network: nn.Module, inner_dimensions: int) -> None:
        np.savez(self.path.with_name(EXPECTED_FILE), features=network(patterns(self.size)), inner=inner_dimensions)
        if (cosine := self._cosine(on_onnxruntime(self.path, torch.get_num_threads()), 3)) < LEAST_COSINE["fp32"]:
            raise ValueError(f"its features have a cosine of only {cosine:.4f} to PyTorch's")

    def _cosine(self, network: Network, images: int) -> float:
        """The least to PyTorch's features, over so many of the patterns in turn."""
        with np.load(self.path.with_name(EXPECTED_FILE)) as kept:
            expected, inner_dimensions = torch.from_numpy(kept["features"]), int(kept["inner"])
        rows = torch.arange(images) % len(expected)
        return fidelity_between(network(patterns(self.size)[rows]), expected[rows], inner_dimensions).min_cosine

    def __call__(self, images: Tensor) -> Tensor:
        are_few = len(images) == 1 or 2 * len(images) <= torch.get_num_threads()
        # The few that end a chunk are not worth opening a second session for.
        is_remainder, self._had_many = self._had_many and True not in self._sessions, not are_few
        if are_few and not is_remainder:
            return torch.cat(list(map(self._session(shares_images=True), images.split(1))))
        return data_parallel(self._session(shares_images=False), images.split(self.images_a_call))

    def _session(self, shares_images: bool) -> Network:
        if shares_images not in self._sessions:
            with explained(f"open {self.folder}", "Delete that folder, and it will be made again."):
                self._sessions[shares_images] = self._opened(shares_images)
        return self._sessions[shares_images]

    def _opened(self, shares_images: bool) -> Network:
        threads = torch.get_num_threads()
        if self.runtime == "openvino":
            shape = 1 if shares_images else self.images_a_call, 3, self.size, self.size
            with suppress(RuntimeError):
                network = on_openvino(self.path, shape, 1 if shares_images else threads)
                # A process of OpenVINO 2026.5 can give wrong features without an error, from a graph that is sound.
                cosine = self._cosine(lambda images: data_parallel(network, images.split(1)), 1 if shares_images else 2)
                if cosine >= LEAST_COSINE[self.precision]:
                    return network
            log.info("OpenVINO failed its check, so ONNX Runtime runs the backbone, in fp32.")
        return on_onnxruntime(self.path, threads if shares_images else 1)


def on_onnxruntime(graph: Path, threads: int) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if threads > 1:  # it serves a few images, and packing the weights would take longer than they do
        options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


def on_openvino(graph: Path, shape: Sequence[int], calls_at_once: int) -> Network:
    core = quiet_openvino().Core()
    model = core.read_model(graph)
    model.reshape(list(shape))
    options = {
        "INFERENCE_PRECISION_HINT": "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "NUM_STREAMS": calls_at_once,
        "ENABLE_CPU_PINNING": False,  # or two commands would take the same cores
    }
    network = partial(_inferred, core.compile_model(model, "CPU", options), shape[0])
    if calls_at_once > 1:  # OpenVINO's bindings can deadlock if two threads make their first call at once
        network(torch.zeros(*shape))
    return network


def _inferred(compiled: Any, batch: int, images: Tensor) -> Tensor:
    request = compiled.create_infer_request()
    request.start_async(F.pad(images, (0,) * 7 + (batch - len(images),)).contiguous().numpy())
    request.wait()
    return torch.tensor(request.get_output_tensor().data[: len(images)])


def quiet_openvino() -> ModuleType:
    """Importing OpenVINO sends usage statistics, unless their package cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


def exported(network: nn.Module, example: Tensor, name: str, outputs: list[str], any_batch: bool = False) -> Any:
    """PyTorch's `ONNXProgram`. `name` is that of its one input."""
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network.eval(),
            (example,),
            input_names=[name],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("batch")},) if any_batch else None,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this computer's paths
    return program


def data_parallel(work: Network, parts: Sequence[Tensor]) -> Tensor:
    """One part on each core. Threads that share a matrix product spin at every layer, which a busy machine punishes."""
    threads = torch.get_num_threads()
    # A new thread takes on PyTorch's number of threads when it first asks for it.
    with threads_for(0), ThreadPoolExecutor(threads, initializer=torch.get_num_threads) as pool:
        return torch.cat(list(pool.map(work, parts)))
