"""What a KL to the frozen features is worth in `--adapt`: python adaptation_kl.py CACHE DATASET [WEIGHT…]

CACHE holds DATASET's frozen features, with aligned texts. Between normals of one fixed σ, the paper's KL is the squared
distance of their means, so each weight multiplies that distance. Scores are on training images of the later classes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import cross_val_score

from icon_core.tuning.teaching import teaching_loss
from icon_pipeline import IconClassifier, open_cache
from icon_pipeline.backbones import load_recorded_backbone
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.base import first_rows
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import decode_all
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.ingest.adapt import TEXT_TEMPERATURE, nce_loss, schedule_for
from icon_pipeline.ingest.first_task import first_task
from icon_pipeline.ingest.tuning import Tuner, Workbench

IMAGES_A_CLASS = 15

if __name__ == "__main__":
    cache, dataset, device = open_cache(sys.argv[1]), load_dataset(sys.argv[2]), choose_device("cpu")
    source, frozen = cache.feature_source, torch.from_numpy(cache.load("train").features).float()
    backbone = load_recorded_backbone(source.backbone, cache.backbone_update, None)
    labels, texts = torch.from_numpy(dataset.train.labels), torch.from_numpy(cache.text_embeddings)
    fitted, later = first_task(dataset, ExtractOptions()).rows, first_rows(dataset.train.labels, IMAGES_A_CLASS)
    later = later[~np.isin(labels[later], labels[fitted])]
    classes, positions = labels[fitted].unique(return_inverse=True)
    nce = nce_loss(positions, texts[classes], TEXT_TEMPERATURE)
    pixels, later_pixels = (
        decode_all(dataset.train.take(rows).images, backbone.preprocessing) for rows in (fitted, later)
    )

    def report(title, features):
        lda = cross_val_score(IconClassifier("lda"), features.numpy(), labels[later].numpy(), cv=5).mean()
        zero_shot = ((features @ texts.T).argmax(1) == labels[later]).float().mean()
        cosine = F.cosine_similarity(features, frozen[later]).mean()
        print(f"{title}: LDA {lda:.1%}, zero-shot {zero_shot:.1%}, cosine to frozen {cosine:.3f}", flush=True)

    report("frozen", frozen[later])
    for weight in map(float, sys.argv[3:] or (0, 1)):

        def loss(features, rows, weight=weight):
            return nce(features, rows) + weight * teaching_loss(features, frozen[fitted[rows]])

        with tempfile.TemporaryDirectory() as folder:
            tuner = Tuner(device, "fp32", Workbench(Path(folder, "cache")))
            update = tuner.tune(backbone, pixels, loss, schedule_for(len(pixels), 0), "Adapting")
        encoder = Encoder.continuing(source, backbone.tuned(update, backbone.preprocessing.size), device)
        report(f"weight {weight:g}", encoder.in_batches(later_pixels))
