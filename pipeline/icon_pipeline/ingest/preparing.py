"""What `--fast` and `--adapt` do to a backbone before a cache is begun, and how a later command finds it again."""

from dataclasses import dataclass

import torch

from icon_pipeline.backbones import with_recorded_update
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.writer import refuse_changes
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.adapt import adapt
from icon_pipeline.ingest.fast import teach
from icon_pipeline.ingest.first_task import FEWEST_CLASSES, FEWEST_IMAGES, FirstTask
from icon_pipeline.ingest.tuning import Tuner
from icon_pipeline.schema.features import Teaching


@dataclass(frozen=True)
class Preparation:
    options: ExtractOptions
    first_task: FirstTask | None  # with `--adapt`

    def tune(
        self, backbone: Backbone, train: ImageSplit, texts: torch.Tensor | None, rows: int, tuner: Tuner
    ) -> tuple[Backbone, Teaching | None]:
        """For a job of `rows` images. `texts` are the classes', if they are aligned with the images."""
        adapts, teaching = False, None
        if self.first_task:
            backbone.required_vit("--adapt")
            if adapts := bool(self.first_task.record.images):
                train = train.take(self.first_task.rows)  # `--fast` then sees no future either
            else:
                note(
                    f"--adapt needs {FEWEST_IMAGES} images of at least {FEWEST_CLASSES} classes, beside the quarter "
                    "that it keeps back. There are too few, so the backbone is not adapted. "
                    "--adapt-classes can name more classes."
                )
        if self.options.fast:
            backbone, teaching = teach(backbone, train.images, rows, self.options, tuner)
        if adapts:
            backbone = adapt(backbone, train, texts, self.options.seed, tuner)
        return backbone, teaching

    def recover(self, backbone: Backbone, cache: Cache) -> Backbone:
        """The backbone as the cache's first command tuned it. Refuses a command that asks for another tuning."""
        options, header = self.options, cache.header
        switches = {"fast": (bool(header.teaching), options.fast), "adapt": (bool(header.adaptation), options.adapts)}
        refuse_changes(cache.path, [f"{name}: {old} → {new}" for name, (old, new) in switches.items() if old != new])
        if teaching := header.teaching:
            wanted = teaching.changed(size=options.image_size or teaching.size, seed=options.seed)
            refuse_changes(cache.path, teaching.differences(wanted))
        if header.adaptation and self.first_task:
            # Which classes make the first task may change as a dataset grows. Those that are named may not.
            named = self.first_task.record.classes if options.adapt_classes not in (None, ("all",)) else None
            asked = header.adaptation.changed(seed=options.seed, classes=named or header.adaptation.classes)
            refuse_changes(cache.path, header.adaptation.differences(asked))
        stored = header.settings.backbone
        if not stored or (not options.fast and stored.preprocessing != backbone.preprocessing):
            return backbone  # which the check of the settings refuses by name
        return with_recorded_update(backbone, stored, cache.backbone_update)
