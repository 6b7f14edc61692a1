"""What a user would write in place of `icon extract`: python peer.py RUNTIME PRECISION WEIGHTS FOLDER KEPT OUT

It embeds the class names and the images, and saves both. A graph is built once, into the folder KEPT. Each core takes
its own images through it, which is the fastest way for both runtimes.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import open_clip
import torch
from torchvision.datasets import ImageFolder

ARCHITECTURE = "ViT-B-16-quickgelu"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def graph_of(visual, images, runtime, precision, kept):
    exact, quantised = kept / "exact.onnx", kept / f"{runtime}-int8.onnx"
    if not exact.exists():
        torch.onnx.export(visual, (images[0][0][None],), exact, input_names=["images"], dynamo=True, verbose=False)
    if precision == "int8" and not quantised.exists():
        import onnx
        from onnxruntime import quantization

        model = onnx.load(exact)
        del model.graph.value_info[:]
        weights = {tensor.name for tensor in model.graph.initializer}
        products = [
            one.name for one in model.graph.node if one.op_type in ("MatMul", "Gemm") and one.input[1] in weights
        ]
        if runtime == "onnxruntime":
            quantization.quantize_dynamic(model, quantised, ["MatMul"], per_channel=True, reduce_range=True)
        else:  # OpenVINO is fast only with scales that are fixed beforehand
            feeds = ({"images": images[row][0][None].numpy()} for row in range(len(images)))
            reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
            options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(model, quantised, reader, nodes_to_quantize=products, **options)
    return quantised if precision == "int8" else exact


def on_onnxruntime(graph):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    return lambda image: session.run(None, {"images": image})[0]


def on_openvino(graph, precision):
    import openvino

    options: dict[str, object] = {
        "NUM_STREAMS": torch.get_num_threads(),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    options |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}
    compiled = openvino.Core().compile_model(graph, "CPU", options)

    def features_of(image):
        (request := compiled.create_infer_request()).start_async(image)
        request.wait()
        return request.get_output_tensor().data.copy()

    return features_of


def on_pytorch(visual, images, precision):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, workers = (256, min(torch.get_num_threads(), 16)) if device == "cuda" else (8, 0)
    visual.to(device)
    with torch.autocast(device, torch.float16 if precision == "fp16" else torch.bfloat16, precision != "fp32"):
        batches = torch.utils.data.DataLoader(images, batch, num_workers=workers)
        return [visual(pixels.to(device)).float().cpu().numpy() for pixels, _ in batches]


@torch.no_grad()
def main(runtime, precision, weights, folder, kept, out):
    model, preprocess = open_clip.create_model_from_pretrained(ARCHITECTURE, weights)
    images = ImageFolder(folder, preprocess)
    texts = model.eval().encode_text(open_clip.tokenize([f"a photo of a {name}." for name in images.classes]))
    if runtime == "open_clip":
        features = on_pytorch(model.visual, images, precision)
    else:
        graph = graph_of(model.visual, images, runtime, precision, Path(kept))
        network = on_onnxruntime(graph) if runtime == "onnxruntime" else on_openvino(graph, precision)
        features = [network(images[0][0][None].numpy())]  # alone, or OpenVINO's bindings can deadlock
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            features += pool.map(lambda row: network(images[row][0][None].numpy()), range(1, len(images)))
    np.savez(out, features=np.concatenate(features), texts=texts)


if __name__ == "__main__":
    main(*sys.argv[1:])
