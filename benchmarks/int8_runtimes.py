"""Ways to run a ViT in eight bits, on one thread: python int8_runtimes.py SPEC FOLDER

Static quantisation is calibrated on eight of the folder's images, and all are scored on sixteen others. The OpenVINO
rows need `pip install --no-deps openvino`, which leaves out its telemetry.
"""

import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from common import readable
from icon_pipeline.backbones import load_backbone
from icon_pipeline.datasets.tree import find_images
from icon_pipeline.encoding.int8 import Int8Network
from icon_pipeline.encoding.levelling import levelled
from icon_pipeline.encoding.onnx_graphs import export_graph
from icon_pipeline.encoding.pixels import Uploader, decode_all


class Calibration(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images):
        self.feeds = ({"images": image.numpy()} for image in images.split(1))

    def get_next(self):
        return next(self.feeds, None)


def write_graphs(backbone, images, exact, static):
    graph = export_graph(levelled(backbone.vit, images.shape[-1]), images[:1], "images", ["features"])
    del graph.graph.value_info[:]
    onnx.save(graph, exact)
    weights = {tensor.name for tensor in graph.graph.initializer}
    products = [node.name for node in graph.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    quantize_static(
        *(exact, static, Calibration(images)),
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=products,
        per_channel=True,
        activation_type=QuantType.QUInt8,
    )


def on_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda image: torch.from_numpy(session.run(None, {"images": image.numpy()})[0])


def on_openvino(path, precision):
    import openvino

    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision}
    compiled = openvino.Core().compile_model(path, "CPU", options)
    return lambda image: torch.from_numpy(compiled(image.numpy())[0])


@torch.no_grad()
def main(spec, folder):
    torch.set_num_threads(1)
    backbone, files = load_backbone(spec), find_images(Path(folder))
    pixels = readable(decode_all(files[:: len(files) // 24][:24], backbone.preprocessing))
    images = Uploader(backbone.preprocessing, torch.device("cpu"))(pixels).contiguous()
    calibrating, scored = images[::3], torch.cat([images[1::3], images[2::3]])
    with tempfile.TemporaryDirectory() as scratch:
        exact, static = Path(scratch, "fp32.onnx"), Path(scratch, "static.onnx")
        write_graphs(backbone, calibrating, exact, static)
        ways = {
            "PyTorch, fp32": backbone.network,
            "ONNX Runtime, dynamic (icon)": Int8Network(
                backbone.required_vit("int8"), images[:1], [backbone.identity.of_the_network(), 0], True
            ),
            "ONNX Runtime, static": on_onnxruntime(static),
        }
        if importlib.util.find_spec("openvino"):
            ways |= {"OpenVINO, static": on_openvino(static, "f32"), "OpenVINO, bf16": on_openvino(exact, "bf16")}
    reference = None
    for name, run in ways.items():
        run(scored[:1])
        start = time.perf_counter()
        features = torch.cat([run(image) for image in scored.split(1)])
        seconds = time.perf_counter() - start
        reference = reference or (seconds, features)
        cosine = torch.cosine_similarity(features, reference[1]).mean()
        print(
            f"{name:30} {len(scored) / seconds:6.2f} images/s, {reference[0] / seconds:.2f}×, cosine {cosine:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
