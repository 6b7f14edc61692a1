"""What a tuning recipe is, how a command's recipes are applied, and how that backbone is found again in the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from icon_core.errors import unknown
from icon_pipeline.backbones import with_recorded_update
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.writer import refuse_changes
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets.base import ImageSplit
from icon_pipeline.environment.extras import import_all_of
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.tuning import recipes
from icon_pipeline.ingest.tuning.first_task import FEWEST_CLASSES, FEWEST_IMAGES, FirstTask
from icon_pipeline.ingest.tuning.tuner import Tuner


@dataclass(frozen=True)
class TuningJob:
    train: ImageSplit  # the images that a recipe may read
    texts: Tensor | None  # a row for each label, if they are aligned with the images
    rows: int  # of the whole extraction
    options: ExtractOptions
    tuner: Tuner


Recipe = Callable[[Backbone, TuningJob], Backbone]
RECIPES: dict[str, Recipe] = {}
WITHOUT_LABELS: set[str] = set()


def register_recipe(name: str, reads_labels: bool = True) -> Callable[[Recipe], Recipe]:
    """For `--tune NAME`. Once any recipe reads labels, all are given the first task's images alone."""
    if not reads_labels:
        WITHOUT_LABELS.add(name)
    return lambda recipe: RECIPES.setdefault(name, recipe)


def needs_labels(options: ExtractOptions) -> bool:
    import_all_of(recipes)
    if strangers := [name for name in options.tuning if name not in RECIPES]:
        raise unknown("tuning recipe", strangers[0], RECIPES)
    return not WITHOUT_LABELS.issuperset(options.tuning)


def tune(backbone: Backbone, job: TuningJob, first_task: FirstTask | None) -> Backbone:
    names = list(job.options.tuning)
    if first_task:
        backbone.required_vit("--adapt")
        if first_task.record.images:
            job = replace(job, train=job.train.take(first_task.rows))
        else:
            names = [name for name in names if name in WITHOUT_LABELS]
            note(
                f"--adapt needs {FEWEST_IMAGES} images of at least {FEWEST_CLASSES} classes, beside the quarter "
                "that it keeps back. There are too few, so the backbone is not adapted. "
                "--adapt-classes can name more classes."
            )
    for name in names:
        backbone = RECIPES[name](backbone, job)
    return backbone


def as_tuned_for(cache: Cache, backbone: Backbone, options: ExtractOptions, first_task: FirstTask | None) -> Backbone:
    """The backbone as the cache's first command left it. Refuses a command that asks for another tuning."""
    header, stored = cache.header, cache.header.settings.backbone
    switched = sorted(set(header.tuning) ^ set(options.tuning))
    refuse_changes(cache.path, [f"{name}: {name in header.tuning} → {name in options.tuning}" for name in switched])
    if teaching := header.teaching:
        wanted = teaching.changed(size=options.image_size or teaching.size, seed=options.seed)
        refuse_changes(cache.path, teaching.differences(wanted))
    if header.adaptation and first_task:
        # Which classes make the first task may change as a dataset grows. Those that are named may not.
        named = first_task.record.classes if options.adapt_classes not in (None, ("all",)) else None
        asked = header.adaptation.changed(seed=options.seed, classes=named or header.adaptation.classes)
        refuse_changes(cache.path, header.adaptation.differences(asked))
    if not stored:
        return backbone  # which the check of the settings refuses by name
    backbone = backbone.reading_as(stored)
    if not teaching and stored.preprocessing != backbone.preprocessing:
        return backbone  # likewise
    return with_recorded_update(backbone, stored, cache.backbone_update)
