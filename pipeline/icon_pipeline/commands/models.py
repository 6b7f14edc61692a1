"""predict, learn and export."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from icon_core.errors import IconError, some
from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_grid, show_json
from icon_pipeline.config.plugins import load_plugins

if TYPE_CHECKING:
    from icon_pipeline.models.lessons import Lesson
    from icon_pipeline.models.model import Model

ModelOut = Annotated[Path, Option(help="The model file to write, such as model.icon.")]


def predict(
    model: flags.ModelPath,
    paths: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    top_k: Annotated[int, Option("--top-k", "-k", help="Labels for each image.")] = 1,
    reject: Annotated[
        float | None, Option(help="Mark foreign images as unknown, at the cost of this share of known ones, as 0.05.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
    strict: flags.Strict = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Label images."""
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import prediction
    from icon_pipeline.report.predictions import predictions_csv, predictions_grid
    from icon_pipeline.runs.store import load_model

    if as_csv and as_json:
        raise IconError("Give --csv or --json, not both.")
    load_plugins(plugins or ())
    opened = load_model(model, choose_device(device))
    entries = prediction.predict(opened, paths, top_k, weights, backbone, strict, reject)
    if as_json:
        show_json(entries)
    elif as_csv:
        print(predictions_csv(entries, with_rejection=reject is not None), end="")
    else:
        show_grid(predictions_grid(entries))


def learn(
    model: flags.ModelPath,
    out: ModelOut,
    dataset: Annotated[str | None, Option(help="New images: a folder of classes or a CSV manifest.")] = None,
    cache: Annotated[Path | None, Option(help="New features: a cache's training split.")] = None,
    classes: flags.Classes = None,
    tasks: Annotated[int, Option(help="Learn the classes in this many steps.")] = 1,
    root: Annotated[Path | None, Option(help="The base of a manifest's paths.")] = None,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
    strict: flags.Strict = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Add classes, or more images of known ones, without the old images."""
    from icon_pipeline.config.parsing import read_class_list
    from icon_pipeline.datasets import load_dataset
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import learning, lessons
    from icon_pipeline.models.images import backbone_of
    from icon_pipeline.runs.store import load_model

    if bool(cache) == bool(dataset):
        raise IconError("Give either --dataset with new images or --cache with their features.")

    def read_lesson(opened: "Model") -> "Lesson":
        if cache:
            return lessons.lesson_from_cache(opened, cache)
        # All images are used, unless the dataset itself sets some aside for testing.
        images = load_dataset(str(dataset), root, test_share=0)
        return lessons.lesson_from_images(opened, images, backbone_of(opened, weights, backbone), strict)

    load_plugins(plugins or ())
    wanted = None if classes is None else read_class_list(classes)
    result = learning.learn(lambda: load_model(model, choose_device(device)), read_lesson, out, wanted, tasks)
    if as_json:
        show_json(result)
        return
    if result.already_learned:
        say("The model has learned exactly these rows before, so nothing was added.")
    for title, counts in (("Added", result.added), ("Updated", result.updated)):
        if counts:
            say(f"{title}: " + some((f"{name} ({count:,} images)" for name, count in counts.items()), 20) + ".")
    say(f"{out} knows {result.classes:,} classes.")


def export(
    model: flags.ModelPath,
    out: ModelOut,
    onnx: Annotated[bool, Option("--onnx", help="Also write a graph from features to probabilities.")] = False,
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a run's model as one small file that needs no cache."""
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import exporting
    from icon_pipeline.report.summaries import size
    from icon_pipeline.runs.store import load_model

    load_plugins(plugins or ())
    result = exporting.export(lambda: load_model(model, choose_device("cpu")), out, onnx)
    if as_json:
        show_json(result)
    else:
        say(
            f"Wrote {out} ({result.classes:,} classes, {size(result.bytes)})"
            + (f" and {result.onnx}." if onnx else ".")
        )
