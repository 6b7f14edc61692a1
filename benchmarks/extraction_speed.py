"""The whole of `icon extract` against the scripts of peer.py, each as a process of its own, with CLIP ViT-B/16.

Each first runs on four images, which builds what it keeps. The cosine is to open_clip in fp32, on 16 images. The peak
is the best rate of one small matrix product on every core, in that precision.
"""

import argparse
import os
import shutil
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import open_clip
import torch
from safetensors.torch import save_file
from torchvision.datasets import ImageFolder

from common import run_icon, run_python, write_photos
from icon_core.learner import threads_for
from icon_pipeline import open_cache
from icon_pipeline.devices import choose_device, cpu_has_bf16
from peer import ARCHITECTURE

OPERATIONS_AN_IMAGE = 35.1e9  # of the whole network, whose last block icon computes for one token alone
PEERS = {
    "fp16": ["open_clip"],
    "bf16": ["open_clip", "openvino"],  # ONNX Runtime has no bf16 on x86
    "fp32": ["open_clip", "onnxruntime", "openvino"],
    "int8": ["onnxruntime", "openvino"],
}


def product_on_onnxruntime(operator, inputs, weights, outputs):
    import onnxruntime

    def declared(name, dtype):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    matrix = onnx.numpy_helper.from_array(np.ones((768, 768), weights), "w")
    node = onnx.helper.make_node(operator, ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "product", [declared("x", inputs)], [declared("y", outputs)], [matrix])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": np.ones((768, 768), inputs)})


def matrix_peak(precision):
    """Operations a second."""
    if precision == "bf16":
        product = partial(torch.mm, *torch.ones(2, 768, 768, dtype=torch.bfloat16))
    else:
        kinds = ("MatMulInteger", "u1", "i1", "i4") if precision == "int8" else ("MatMul", "f4", "f4", "f4")
        product = product_on_onnxruntime(*kinds)
    count = 20 * (threads := torch.get_num_threads())
    with threads_for(0), ThreadPoolExecutor(threads, initializer=torch.get_num_threads) as pool:
        seconds = timeit.repeat(lambda: list(pool.map(lambda _: product(), range(count))), number=1, repeat=12)
    return count * 2 * 768**3 / min(seconds)


def run(way, precision, photos, weights, scratch, earlier):
    """Its seconds, its peak megabytes, and the features in the order of `ImageFolder`."""
    if way not in ("icon", "earlier"):
        script = Path(__file__).resolve().with_name("peer.py")
        seconds, memory, _ = run_python(script, way, precision, weights, photos, scratch, "peer.npz", folder=scratch)
        return seconds, memory, np.load(scratch / "peer.npz")["features"]
    shutil.rmtree(out := scratch / "cache.zarr", ignore_errors=True)
    flags = ["--precision", precision, *(["--weights", weights] if weights != "openai" else [])]
    checkout = earlier if way == "earlier" else None
    seconds, memory, _ = run_icon(
        "extract", "--dataset", photos, "--out", out, *flags, folder=scratch, checkout=checkout
    )
    splits = list(map((cache := open_cache(out)).load, cache.splits))
    found = {name: row[:512] for rows in splits for name, row in zip(rows.ids, rows.features, strict=True)}
    names = [Path(path).relative_to(photos).as_posix() for path, _ in ImageFolder(photos).samples]
    return seconds, memory, np.stack([found.get(name, np.full(512, np.nan)) for name in names])


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", nargs="?", type=Path, help="class folders; by default made up, as the weights then are"
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="PRECISION:WAY")
    parser.add_argument("--earlier", type=Path, help="the checkout of another commit, to run as well")
    arguments = parser.parse_args()
    is_cpu = choose_device().type == "cpu"
    photos, weights = arguments.photos, "openai"
    if not photos:
        write_photos(photos := scratch / "photos", 600 if is_cpu else 6000, (500, 375))
        save_file(open_clip.create_model(ARCHITECTURE).state_dict(), weights := str(scratch / "random.safetensors"))
    model, preprocess = open_clip.create_model_from_pretrained(ARCHITECTURE, weights)
    images = ImageFolder(photos := photos.resolve(), preprocess)
    sample = np.linspace(0, len(images) - 1, 16, dtype=int)
    with torch.no_grad():
        exact = model.eval().encode_image(torch.stack([images[row][0] for row in sample]))
    for number, row in enumerate(sample[::4]):
        (folder := scratch / "few" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(images.samples[row][0], folder)

    precisions = [*["bf16"] * cpu_has_bf16(), "fp32", "int8"] if is_cpu else ["fp16", "fp32"]
    print(f"{len(images)} images on {os.cpu_count()} threads" + ("" if is_cpu else " and a GPU"))
    print("| Precision | Way | Seconds | Times icon's speed | Cosine | Share of the peak | MB | MB the first time |")
    for precision in precisions:
        ways = ["icon", *["earlier"] * bool(arguments.earlier), *(PEERS[precision] if is_cpu else ["open_clip"])]
        ours = None
        for way in (way for way in ways if not arguments.only or f"{precision}:{way}" in arguments.only):
            _, setting_up, _ = run(way, precision, scratch / "few", weights, scratch, arguments.earlier)
            peak = matrix_peak(precision) if is_cpu else np.nan
            seconds, memory, features = run(way, precision, photos, weights, scratch, arguments.earlier)
            ours = ours or seconds
            cosine = torch.cosine_similarity(torch.from_numpy(features[sample]).float(), exact).nanmean()
            share = OPERATIONS_AN_IMAGE * len(images) / seconds / peak
            cells = (
                f"{seconds:.1f} | {ours / seconds:.2f} | {cosine:.4f} | {share:.2f} | {memory:.0f} | {setting_up:.0f}"
            )
            print(f"| {precision} | {way} | {cells} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
