"""The rate of a plain fp32 transformers loop, to set an extraction against: python plain_loop.py REPO FOLDER

FOLDER holds image files at any depth. Each batch size reads the same sample, from files to features.
"""

import argparse
import random
import time
from pathlib import Path

import torch
import transformers
from PIL import Image


@torch.inference_mode()
def images_a_second(model, processor, files, batch_size):
    start = time.perf_counter()
    for at in range(0, len(files), batch_size):
        images = [Image.open(file).convert("RGB") for file in files[at : at + batch_size]]
        model(processor(images=images, return_tensors="pt")["pixel_values"])
    return len(files) / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=64)
    arguments = parser.parse_args()
    model = transformers.AutoModel.from_pretrained(arguments.repo, dtype="float32").eval()
    model = getattr(model, "vision_model", model)
    processor = transformers.AutoImageProcessor.from_pretrained(arguments.repo)
    found = sorted(file for file in arguments.folder.rglob("*") if file.suffix.lower() in (".png", ".jpg", ".jpeg"))
    files = random.Random(0).sample(found, arguments.images)
    images_a_second(model, processor, files[:4], 4)
    for batch_size in (2, 4, 8, 32):
        print(f"batch {batch_size:2}: {images_a_second(model, processor, files, batch_size):.2f} images/s", flush=True)
