"""Speed against accuracy for every path on a CPU: python extraction_paths.py TAUGHT_CACHE FOLDER

TAUGHT_CACHE is from --fast with a transformers image-text model. It gives the backbone, its update and the class
texts. FOLDER has a folder for each of its classes. Rates are from files to features, once the encoder is built,
against plain_loop.py at its best batch size.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.model_selection import cross_val_score

from icon_pipeline import IconClassifier, open_cache
from icon_pipeline.backbones import load_backbone, with_recorded_update
from icon_pipeline.datasets import load_dataset
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.precision import choose_precision
from icon_pipeline.encoding.streaming import Job, encode_jobs
from plain_loop import images_a_second

CPU = torch.device("cpu")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--per-class", type=int, default=8)
    arguments = parser.parse_args()
    cache = open_cache(arguments.cache)
    split = load_dataset(str(arguments.folder), test_share=0).first(arguments.per_class).train
    identity = cache.header.settings.backbone
    assert identity and cache.text_embeddings is not None, "the cache needs a backbone and texts"
    backbone, repo = load_backbone(identity.spec), identity.spec.removeprefix("hf:")
    taught = with_recorded_update(backbone, identity, cache.backbone_update)

    model = transformers.AutoModel.from_pretrained(repo, dtype="float32").vision_model.eval()
    processor = transformers.AutoImageProcessor.from_pretrained(repo)
    plain = max(images_a_second(model, processor, split.images[:32], size) for size in (2, 4, 8, 32))
    print(f"plain loop: {plain:.2f} images/s on {torch.get_num_threads()} threads", flush=True)

    floating = dict.fromkeys(("fp32", choose_precision("auto", CPU)))
    paths = [(backbone, precision, 0) for precision in floating] + [
        (backbone, "int8", merged) for merged in (0, 4, 8, 16)
    ]
    exact = None
    for one, precision, merged in [*paths, *((taught, precision, 0) for precision in (*floating, "int8"))]:
        encoder = Encoder(one, CPU, precision, merged)
        encoder.batch_size = 32 if precision == "int8" or one is taught else 8
        start = time.perf_counter()
        (chunk,) = encode_jobs([Job("", 0, split.images)], encoder, cache.dimensions)
        rate, features = len(split.images) / (time.perf_counter() - start), chunk.features.astype(np.float32)
        exact = features if exact is None else exact
        cosine = torch.cosine_similarity(torch.from_numpy(features), torch.from_numpy(exact)).mean()
        zero_shot = np.mean((features @ cache.text_embeddings.T).argmax(1) == split.labels)
        lda = cross_val_score(IconClassifier("lda"), features, split.labels, cv=4).mean()
        print(
            f"{one.preprocessing.size} px, {precision}, {merged:2} merged: {rate:6.2f} images/s, {rate / plain:5.2f}×, "
            f"cosine {cosine:.4f}, zero-shot {100 * zero_shot:.1f}, LDA {100 * lda:.1f}",
            flush=True,
        )
