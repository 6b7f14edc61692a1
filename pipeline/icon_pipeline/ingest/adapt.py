"""`--adapt`: a ViT is tuned with the NCE loss, on the labelled images of a first task."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import IconError
from icon_core.objectives import group_sums, nce_logits
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import decode_all
from icon_pipeline.ingest.tuning import Loss, Schedule, Tuner

# A longer fit serves the first task at the cost of the later ones.
RATE, EPOCHS, MOST_STEPS = 0.001, 6, 125
TEXT_TEMPERATURE, MEAN_TEMPERATURE = 0.01, 1 / 16


def adapt(backbone: Backbone, split: ImageSplit, texts: Tensor | None, seed: int, tuner: Tuner) -> Backbone:
    """`texts` has a row for each label. Without it, a class's vector is the mean of its untuned features."""
    decoded = decode_all(split.images, backbone.preprocessing)
    pixels = [result for result in decoded if not isinstance(result, str)]
    if not pixels:
        raise IconError(f"None of the images to adapt on can be read. {split.ids[0]}: {decoded[0]}.")
    readable = [not isinstance(result, str) for result in decoded]
    classes, labels = torch.from_numpy(split.labels[readable]).to(tuner.device).unique(return_inverse=True)
    if texts is None:
        features = F.normalize(Encoder(backbone, tuner.device).in_batches(pixels))
        loss = nce_loss(labels, group_sums(features, labels, len(classes)), MEAN_TEMPERATURE)
    else:
        loss = nce_loss(labels, texts.to(tuner.device)[classes], TEXT_TEMPERATURE)
    update = tuner.tune(backbone, pixels, loss, schedule_for(len(pixels), seed), "Adapting")
    return backbone.tuned(update, backbone.preprocessing.size)


def nce_loss(labels: Tensor, class_vectors: Tensor, temperature: float) -> Loss:
    def loss(features: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(nce_logits(features.float(), class_vectors, temperature), labels[rows])

    return loss


def schedule_for(images: int, seed: int) -> Schedule:
    steps = min(MOST_STEPS, max(1, EPOCHS * images // Schedule.batch_size))
    return Schedule(steps, seed, RATE, attention_only=True, flips=True)
