"""`icon extract` against a plain open_clip loop, in one process, on the same JPEG files.

ViT-B/16 gets random weights, which serve for timing. The model is loaded once, outside every timing.
Ours runs from listing the files to the finished cache, with its fidelity check. That takes
the same time for any number of images, so the rate without it is shown too.
"""

import argparse
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import open_clip
import torch
from safetensors.torch import save_file
from torchvision.datasets import ImageFolder

from common import write_photos
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.cache import extraction
from icon_pipeline.devices import choose_device
from icon_pipeline.encode.resolving import resolve_encoder
from icon_pipeline.environment import cpu_count
from icon_pipeline.options import ExtractOptions

ARCHITECTURE = "ViT-B-16-quickgelu"
VARIANTS: dict[str, dict[str, dict[str, object]]] = {
    "cpu": {
        "fp32": {"precision": "fp32"},
        "int8": {"precision": "int8"},
        "int8, 4 merged": {"precision": "int8", "merge_tokens": 4},
        "int8, 16 merged": {"precision": "int8", "merge_tokens": 16},
    },
    "cuda": {
        "fp32": {"precision": "fp32"},
        "fp16": {"precision": "fp16"},
        "bf16": {"precision": "bf16"},
        "fp16, compiled": {"precision": "fp16", "compile": True},
    },
}


@torch.no_grad()
def plain_loop(model, preprocess, photos, device, batch_size):
    workers = min(cpu_count(), 16) if device.type == "cuda" else 0  # on a CPU the model needs every core
    loader = torch.utils.data.DataLoader(ImageFolder(photos, preprocess), batch_size, num_workers=workers)
    return torch.cat([model.encode_image(images.to(device)).cpu() for images, _ in loader])


def ours(backbone, photos, device, options):
    out = photos.with_name("cache")
    shutil.rmtree(out, ignore_errors=True)
    chosen = ExtractOptions(device=str(device), text_encoder="none", min_fidelity=0, **options)
    cache = extraction.extract_features(str(photos), out, chosen.changed(test_share=0), backbone).cache
    return torch.from_numpy(cache.load("train").features).float()


def timed(work):
    """The seconds in all, the seconds without the set-up, and the features."""
    begin, set_up = resolve_encoder, []

    def timed_begin(*arguments):
        start = time.perf_counter()
        result = begin(*arguments)
        set_up.append(time.perf_counter() - start)
        return result

    with mock.patch.object(extraction, "resolve_encoder", timed_begin):
        start = time.perf_counter()
        features = work()
        seconds = time.perf_counter() - start
    return seconds, seconds - sum(set_up), features


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, help="by default 48 on a CPU and 8,192 on CUDA")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    count = arguments.images or (8192 if device.type == "cuda" else 48)

    with tempfile.TemporaryDirectory() as folder:
        photos, few, weights = Path(folder, "photos"), Path(folder, "few"), Path(folder, "random.safetensors")
        write_photos(photos, count, (500, 375))
        write_photos(few, max(8, count // 8), (500, 375))
        torch.manual_seed(0)
        model, _, preprocess = open_clip.create_model_and_transforms(ARCHITECTURE)
        save_file(model.state_dict(), weights)
        backbone = load_backbone(f"open_clip:{ARCHITECTURE}/openai", weights)
        plain = partial(plain_loop, model.eval().to(device), preprocess)

        sizes = (64, 128, 256, 512) if device.type == "cuda" else (2, 4, 8)
        plain(few, device, sizes[0])
        best = min(sizes, key=lambda size: timed(partial(plain, few, device, size))[0])
        contenders = {f"plain, batch {size}": partial(plain, photos, device, size) for size in (32, best)}
        for name, options in VARIANTS[device.type].items():
            if options["precision"] == "int8" or options.get("compile"):
                ours(backbone, few, device, options)  # quantising and compiling are paid once for each machine
            contenders[f"icon {name}"] = partial(ours, backbone, photos, device, options)

        times, features = {name: list[list[float]]() for name in contenders}, {}
        for _ in range(arguments.repeats):
            for name, work in contenders.items():
                *seconds, features[name] = timed(work)
                times[name].append(seconds)

    rates = {name: count / np.median(seconds, axis=0) for name, seconds in times.items()}
    reference = max((name for name in rates if name.startswith("plain")), key=lambda name: rates[name][0])
    print(f"{count} images, {device}, {torch.get_num_threads()} threads, median of {arguments.repeats}")
    for name, (whole, running) in rates.items():
        cosine, plain_rate = torch.cosine_similarity(features[name], features[reference]).min(), rates[reference][0]
        print(
            f"{name:22} {whole:7.2f} images/s, {whole / plain_rate:.2f}×; "
            f"without set-up {running:7.2f}, {running / plain_rate:.2f}×; least cosine {cosine:.6f}"
        )


if __name__ == "__main__":
    main()
