"""`--adapt`: a ViT is tuned with the NCE loss, on the labelled images of a first task."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import IconError
from icon_core.objectives import group_sums, nce_logits
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import decode_all
from icon_pipeline.ingest.tuning.applying import TuningJob, register_recipe
from icon_pipeline.ingest.tuning.tuner import Schedule

# A longer fit serves the first task at the cost of the later ones.
RATE, EPOCHS, MOST_STEPS = 0.001, 6, 125
TEXT_TEMPERATURE, MEAN_TEMPERATURE = 0.01, 1 / 16
# The whole update would move the images away from the texts of later classes.
SHARE_WITH_TEXTS = 0.5


@register_recipe("adapt")
def adapt(backbone: Backbone, job: TuningJob) -> Backbone:
    """Without texts, a class's vector is the mean of its untuned features."""
    split, texts, tuner = job.train, job.texts, job.tuner
    decoded = decode_all(split.images, backbone.preprocessing)
    pixels = [result for result in decoded if not isinstance(result, str)]
    if not pixels:
        raise IconError(f"None of the images to adapt on can be read. {split.ids[0]}: {decoded[0]}.")
    readable = [not isinstance(result, str) for result in decoded]
    classes, labels = torch.from_numpy(split.labels[readable]).to(tuner.device).unique(return_inverse=True)
    if texts is None:
        features = F.normalize(Encoder(backbone, tuner.device).in_batches(pixels))
        vectors, temperature = group_sums(features, labels, len(classes)), MEAN_TEMPERATURE
    else:
        vectors, temperature = texts.to(tuner.device)[classes], TEXT_TEMPERATURE

    def loss(features: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(nce_logits(features.float(), vectors, temperature), labels[rows])

    steps = min(MOST_STEPS, max(1, EPOCHS * len(pixels) // Schedule.batch_size))
    share = 1.0 if texts is None else SHARE_WITH_TEXTS
    schedule = Schedule(steps, job.options.seed, RATE, attention_only=True, flips=True, kept_share=share)
    return tuner.tune(backbone, pixels, loss, schedule, "Adapting")
