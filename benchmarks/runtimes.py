"""The default backbone in `icon` and in other runtimes, on one thread: python runtimes.py FOLDER

Static quantisation is calibrated on eight of the folder's images, and all are scored on sixteen others. bf16 is run
where the processor has it. The runtimes take turns in a shuffled order. Each is compared with `icon` in its precision,
turn by turn, and the margin is two standard errors. It takes about ten minutes.
"""

import sys
import tempfile
import time
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path

import icon_pipeline  # noqa: F401 (first, since it turns off ONNX Runtime's usage statistics)

# isort: split
import numpy as np
import onnx
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch.utils.flop_counter import FlopCounterMode

from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.data.folders import find_images
from icon_pipeline.devices import choose_precision
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.encode.pixels import Uploader, decode_readable
from icon_pipeline.encode.runtimes import features_from, graph_file, one_thread_session, quiet_openvino, smoothed
from icon_pipeline.options import DEFAULT_BACKBONE

CPU, ROUNDS = torch.device("cpu"), 8


class Calibration(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images):
        self.feeds = ({"images": image.numpy()} for image in images.split(1))

    def get_next(self):
        return next(self.feeds, None)


def write_static_graph(vit, images, static):
    with graph_file(smoothed(vit, images.shape[-1]), images[:1]) as exact:
        graph = onnx.load(exact, load_external_data=False).graph
        weights = {tensor.name for tensor in graph.initializer}
        products = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
        quantize_static(
            *(exact, static, Calibration(images)),
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=products,
            per_channel=True,
            activation_type=QuantType.QUInt8,
        )


def on_onnxruntime(path):
    return partial(features_from, one_thread_session(path))


def on_openvino(path, precision):
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision}
    compiled = quiet_openvino().Core().compile_model(path, "CPU", options)
    return lambda image: torch.from_numpy(compiled(image.numpy())[0])


def ways_of(backbone, exact, static):
    """By precision and runtime, what takes a batch of normalised images."""
    ways = {("fp32", "PyTorch"): backbone.network, ("int8", "icon"): Encoder(backbone, CPU, "int8")._of_batch}
    peers = {
        ("fp32", "ONNX Runtime"): on_onnxruntime(exact),
        ("fp32", "OpenVINO"): on_openvino(exact, "f32"),
        ("int8", "ONNX Runtime, dynamic"): Encoder(backbone, CPU, "int8-unsmoothed").network,
        ("int8", "ONNX Runtime, static"): on_onnxruntime(static),
        ("int8", "OpenVINO, static"): on_openvino(static, "f32"),
    }
    for precision in {"fp32", choose_precision("auto", CPU)}:
        ways[precision, "icon"] = Encoder(backbone, CPU, precision, compiling="for another runtime")._of_batch
        ways[precision, "icon, --no-compile"] = Encoder(backbone, CPU, precision)._of_batch
    if ("bf16", "icon") in ways:
        peers["bf16", "OpenVINO"] = on_openvino(exact, "bf16")
    return ways | {name: partial(one_by_one, run) for name, run in peers.items()}


def one_by_one(run, images):
    return torch.cat([run(image) for image in images.split(1)])


def product_on_onnxruntime(operator, inputs, weights, outputs):
    def declared(name, dtype):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    matrix = onnx.numpy_helper.from_array(np.ones((768, 768), weights), "w")
    node = onnx.helper.make_node(operator, ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "product", [declared("x", inputs)], [declared("y", outputs)], [matrix])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    return partial(one_thread_session(model.SerializeToString()).run, None, {"x": np.ones((192, 768), inputs)})


def matrix_peak(precision):
    """Operations a second, in one product that stays in the caches."""
    if precision == "int8":
        products = [product_on_onnxruntime("MatMulInteger", "u1", "i1", "i4")]
    else:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        products = [partial(torch.mm, torch.ones(192, 768, dtype=dtype), torch.ones(768, 768, dtype=dtype))]
        products += [product_on_onnxruntime("MatMul", "f4", "f4", "f4")] * (precision == "fp32")
    return 2 * 192 * 768**2 / min(min(timeit.repeat(product, number=1, repeat=20)) for product in products)


def in_turns(ways, batches):
    """By way, its seconds an image in each turn. And by precision, the highest peak between any two turns."""
    names, seconds, random = sorted(ways), defaultdict(list), np.random.default_rng(0)
    peaks = {precision: 0.0 for precision, _ in names}
    for batch in batches * ROUNDS:
        for precision in peaks:
            peaks[precision] = max(peaks[precision], matrix_peak(precision))
        random.shuffle(names)
        for name in names:
            start = time.perf_counter()
            ways[name](batch)
            seconds[name].append((time.perf_counter() - start) / len(batch))
    return {name: np.array(times) for name, times in seconds.items()}, peaks


@torch.no_grad()
def main(folder):
    torch.set_num_threads(1)
    backbone, files = load_backbone(DEFAULT_BACKBONE), find_images(Path(folder))
    pixels = list(decode_readable(files[:: len(files) // 24][:24], backbone.preprocessing).values())
    images = Uploader(backbone.preprocessing, CPU)(pixels).contiguous()
    batches = torch.cat([images[1::3], images[2::3]]).split(4)
    vit, calibrating = backbone.required_vit("this benchmark"), images[::3]
    with tempfile.TemporaryDirectory() as scratch, graph_file(vit, calibrating[:1]) as exact:
        write_static_graph(vit, calibrating, static := Path(scratch, "static.onnx"))
        ways = ways_of(backbone, exact, static)
    with FlopCounterMode(display=False) as counter:
        vit(images[:1])
    features = {name: torch.cat([run(batch) for batch in batches]) for name, run in ways.items()}  # also warms up
    (seconds, peaks), plain = in_turns(ways, batches), ("fp32", "PyTorch")
    print("| Precision | Runtime | Images/s | Times PyTorch | Times icon | Cosine | Share of the peak |")
    for (precision, runtime), times in sorted(seconds.items()):
        rate, ours = 1 / times.mean(), seconds[precision, "icon"]
        margin = 2 * np.std(ours - rate * ours.mean() * times, ddof=1) * rate / len(times) ** 0.5
        cosine = torch.cosine_similarity(features[precision, runtime], features[plain]).mean()
        print(
            f"| {precision} | {runtime} | {rate:.2f} | {rate * seconds[plain].mean():.2f} "
            f"| {rate * ours.mean():.2f} ± {margin:.2f} | {cosine:.4f} "
            f"| {rate * counter.get_total_flops() / peaks[precision]:.2f} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
