"""`icon fit`: from images to a tested model and its report, by the other commands' operations."""

import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from icon_core.errors import IconError, plural, some
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.cache.choosing import Candidate
from icon_pipeline.cache.extraction import extract_features
from icon_pipeline.cache.reader import Cache
from icon_pipeline.devices import choose_device
from icon_pipeline.io import Json
from icon_pipeline.model.records import step_now
from icon_pipeline.model.saving import writing_model
from icon_pipeline.operations.learning import Learned, Plan, learn
from icon_pipeline.operations.prediction import LabelledSource
from icon_pipeline.operations.tagging import train_tags
from icon_pipeline.options import ExtractOptions
from icon_pipeline.records import Frozen
from icon_pipeline.report import models
from icon_pipeline.report.page import Gathered, TestedModel, tested_model, write_page
from icon_pipeline.report.review import Reviewed
from icon_pipeline.report.tables import require_free
from icon_pipeline.report.tags import tested_tags
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.folder import summary_of
from icon_pipeline.runs.training import Trainer

ALL_AT_ONCE = {"tasks": 1, "order": "listed"}
OF_A_BACKBONE = {"backbone", "weights", "image_size", "text_encoder", "prompts", "fast", "merge_tokens"}
POINTS_BEHIND = 10  # of a weak class's recall, under the accuracy


class Fitted(Frozen):
    """Shares are in percent."""

    model: str
    cache: str
    report: str
    backbone: str
    candidates: list[Candidate]  # empty where the backbone was named, or was chosen before
    accuracy: float | None = None  # None without test images
    map: float | None = None  # in its place, of tags
    interval: tuple[float, float] | None = None
    test_images: int = 0
    weak_classes: dict[str, float]  # with their recalls, or of tags their F1. The lowest first
    untested_classes: list[str]
    suspect_labels: int
    learned: Learned | None  # if the model was there before

    def in_words(self) -> Iterator[str]:
        yield from models.lines_about(self.learned) if self.learned else ()
        if self.interval:
            images = plural(self.test_images, "test image")
            low, high = self.interval
            how = f"It labels {self.accuracy or 0:.1f}% of {images} correctly", "classes", "found"
            said, kind, unit = how if self.map is None else (f"Its mAP is {self.map:.1f} on {images}", "tags", "F1")
            yield f"{said} (95% interval: {low:.1f} to {high:.1f})."
            weak = [f"{name} ({score:.0f}% {unit})" for name, score in self.weak_classes.items()]
            yield f"Weak {kind}: {some(weak)}. More images of them help most." if weak else f"No {kind} are far behind."
        if self.untested_classes:
            yield f"Not tested, for want of test images: {some(self.untested_classes)}."
        if self.suspect_labels:
            counted = plural(self.suspect_labels, "training label", "looks/look")
            yield f"{counted} wrong. Check with: {shlex.join(['icon', 'review', self.cache])}"
        else:
            yield "No training label looks wrong."
        yield f"Wrote {self.model}, on {self.backbone}. Its report is {self.report}."
        yield f"Next: {shlex.join(['icon', 'predict', self.model])} IMAGES. Repeat this when the images change."


def fit_model(source: object, out: Path, options: ExtractOptions, module: Backbone | None, force: bool) -> Fitted:
    """The cache and the report lie beside the model. With `force`, a batch that would be held back is learned."""
    if out.suffix in (".zarr", ".html", ".onnx") or out.is_dir():
        raise IconError(f"--out names the model's file, as in model.icon, and got {out}.")
    path = out.with_suffix(".zarr")
    require_free(report := out.with_suffix(".html"))
    if out.exists() and not path.exists():
        raise IconError(
            f"{out} exists, and {path} does not.\nChoose another --out, or add images to it with icon learn."
        )
    device = choose_device(options.device)
    is_named = bool(module or options.adapts or options.model_fields_set & OF_A_BACKBONE)
    extracted = extract_features(source, path, options, module, chooses=not is_named)
    cache = extracted.cache
    learned = None
    if out.exists():
        learned = learn(out, device, LabelledSource(None, path), out, Plan(sync=True, force=force))
        models.warn_about(learned)
    else:
        with writing_model(out) as save, tempfile.TemporaryDirectory() as runs:
            if cache.has_tags:
                run = train_tags(cache, ALL_AT_ONCE, None, Path(runs))
            else:
                run = Trainer(cache, device, Path(runs)).train(make_config(ALL_AT_ONCE))
            save(run.model(device), step_now("fit"))
    found = _tags_tested(out, cache, report) if cache.has_tags else _classes_tested(out, cache, report, device)
    scores, usual = found.pop("scores"), found.pop("usual")
    weak = [name for name, score in scores.items() if score is not None and score < usual - POINTS_BEHIND]
    assert cache.description.backbone
    return Fitted(
        model=str(out),
        cache=str(path),
        report=str(report),
        backbone=cache.description.backbone.spec,
        candidates=extracted.candidates,
        weak_classes={name: scores[name] for name in sorted(weak, key=scores.__getitem__)},
        untested_classes=[name for name in summary_of(out).class_counts if scores.get(name) is None],
        suspect_labels=len(Reviewed(path, None, 0).suspects),
        learned=learned,
        **found,
    )


def _classes_tested(out: Path, cache: Cache, report: Path, device: torch.device) -> Json:
    has_rows = cache.summary().tables["test"].rows > 0
    tested = tested_model(out, cache.path, device) if has_rows else TestedModel(summary_of(out), None, None)
    write_page(Gathered([], [], [], [tested]), report)
    if not (found := tested.assessment):
        return {"scores": {}, "usual": 0}
    scores = {"scores": {name: one.recall for name, one in found.per_class.items()}, "usual": found.accuracy}
    return scores | {"accuracy": found.accuracy, "interval": found.interval, "test_images": found.images}


def _tags_tested(out: Path, cache: Cache, report: Path) -> Json:
    write_page(Gathered([], [], [], [], tagged=[tested := tested_tags(out, cache.path)]), report)
    found = tested.assessment
    scores = {"scores": {name: one.f1 for name, one in found.per_tag.items()}, "usual": found.class_f1}
    return scores | {"map": found.map, "interval": found.interval, "test_images": found.images}
