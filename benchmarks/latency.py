"""Answering at once: python latency.py MODEL IMAGE, for a model on a timm: or hf: backbone.

`icon predict` runs against the least script that loads the same backbone and runs it, each as its own process. A loaded
model runs against that backbone's own forward pass.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch

from icon_pipeline import load_model
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.runs import store

LEAST_SCRIPTS = {
    "hf": """
import sys, torch, transformers
from PIL import Image
model = transformers.AutoModel.from_pretrained(sys.argv[1], local_files_only=True)
processor = transformers.AutoImageProcessor.from_pretrained(sys.argv[1], local_files_only=True)
with torch.no_grad():
    getattr(model, "vision_model", model)(**processor(Image.open(sys.argv[2]).convert("RGB"), return_tensors="pt"))
""",
    "timm": """
import sys, timm, torch
from PIL import Image
model = timm.create_model(sys.argv[1], pretrained=True, num_classes=0).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.no_grad():
    model(transform(Image.open(sys.argv[2]).convert("RGB"))[None])
""",
}


def seconds_of(*arguments, **environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - start


if __name__ == "__main__":
    from huggingface_hub.constants import HF_HUB_CACHE

    path, image = sys.argv[1:]
    source = store.load_model(Path(path), torch.device("cpu")).source
    identity = source.backbone if source else None
    assert identity, "the model names no backbone"
    library, name = identity.spec.split(":", 1)
    with tempfile.TemporaryDirectory() as kept:
        pairs = [
            (
                seconds_of(
                    "-m", "icon_pipeline", "predict", path, image, XDG_CACHE_HOME=kept, HF_HUB_CACHE=HF_HUB_CACHE
                ),
                seconds_of("-c", LEAST_SCRIPTS[library], name, image, HF_HUB_OFFLINE="1"),
            )
            for _ in range(4)
        ]
    ours, theirs = np.median(pairs[1:], axis=0)
    print(f"{identity.spec}: the least script {theirs:.2f} s")
    print(f"icon predict {ours:.2f} s, {ours / theirs:.2f}×; the first time {pairs[0][0] / theirs:.2f}×")

    model, backbone = load_model(path), load_backbone(identity.spec, image_size=identity.preprocessing.size)
    with torch.no_grad():
        works = (lambda: model.predict(image), lambda: backbone.network(backbone.blank_images()))
        ours, theirs = np.median([[timeit.timeit(work, number=1) for work in works] for _ in range(30)], axis=0)
    print(f"a loaded model {1000 * ours:.1f} ms, {ours / theirs:.2f}× the forward pass")
