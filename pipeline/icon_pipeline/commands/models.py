"""predict, learn, edit, merge and export."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from icon_core.errors import IconError, some
from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_grid, show_json
from icon_pipeline.config.plugins import load_plugins
from icon_pipeline.environment.terminal import note

if TYPE_CHECKING:
    from icon_pipeline.models.lessons import Lesson
    from icon_pipeline.models.model import Model
    from icon_pipeline.schema.models import Changed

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
    dataset: Annotated[str | None, Option(help="New images: a folder, a manifest or an archive.")] = None,
    cache: Annotated[Path | None, Option(help="New features: a cache's training split.")] = None,
    classes: flags.Classes = None,
    tasks: Annotated[int, Option(help="Learn the classes in this many steps.")] = 1,
    root: flags.Root = None,
    layout: flags.Layout = "auto",
    column: flags.Columns = None,
    class_names: flags.ClassNames = None,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
    strict: flags.Strict = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Add classes, or more images of known ones, without the old images."""
    from icon_pipeline.config.parsing import read_class_list
    from icon_pipeline.config.reading import ReadingChoices
    from icon_pipeline.datasets import load_dataset
    from icon_pipeline.datasets.base import Understood
    from icon_pipeline.datasets.summary import announce, announce_parts
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import learning, lessons
    from icon_pipeline.models.images import backbone_of
    from icon_pipeline.report.models import counted
    from icon_pipeline.runs.store import load_model

    if bool(cache) == bool(dataset):
        raise IconError("Give either --dataset with new images or --cache with their features.")
    if cache and class_names:
        raise IconError("--class-names is for --dataset. A cache gets its names from icon extract or icon import.")
    choices = ReadingChoices.of(layout, column or (), class_names)

    def read_lesson(opened: "Model") -> "Lesson":
        if cache:
            lesson = lessons.lesson_from_cache(opened, cache)
            announce_parts(Understood("a cache", "not learned"), lesson.names, {"train": len(lesson.labels)}, {})
            return lesson
        # All images are used, unless the dataset itself sets some aside for testing.
        images = load_dataset(str(dataset), root, test_share=0, choices=choices)
        announce(images)
        return lessons.lesson_from_images(opened, images, backbone_of(opened, weights, backbone), strict)

    load_plugins(plugins or ())
    wanted = None if classes is None else read_class_list(classes)
    result = learning.learn(model, partial(load_model, device=choose_device(device)), read_lesson, out, wanted, tasks)
    if as_json:
        show_json(result)
        return
    if result.repeated:
        rest = ", so nothing was added" if result.already_learned else ""
        say(f"{result.repeated:,} of these images were learned before{rest}.")
    if result.relabelled:
        images = some(f"{one.path} ({one.learned_as}, now {one.label})" for one in result.relabelled)
        say(f"These stay under the label that they were learned with: {images}.")
        say("To change that, forget the class with icon edit --forget, and learn it again.")
    for title, counts in (("Added", result.added), ("Updated", result.updated)):
        if counts:
            say(f"{title}: {counted(counts)}.")
    say(f"{out} knows {result.classes:,} classes.")


def edit(
    model: flags.ModelPath,
    out: ModelOut,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a class; onto a known name, join the two. Repeatable.")
    ] = None,
    forget: Annotated[list[str] | None, Option(metavar="NAME", help="Drop a class. Repeatable.")] = None,
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Rename, join or forget classes."""
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import editing
    from icon_pipeline.runs.store import load_model

    load_plugins(plugins or ())
    result = editing.edit(model, partial(load_model, device=choose_device("cpu")), rename or (), forget or (), out)
    if forget:
        note("Forgetting does not erase what a class left in the shared statistics, the network or a tuned backbone.")
    _show_changed(result, as_json)


def merge(
    models: Annotated[list[Path], Argument(metavar="MODELS", help="Runs or models, made on the same features.")],
    out: ModelOut,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Join models into one that knows all their classes, without any images."""
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import editing
    from icon_pipeline.runs.store import load_model

    load_plugins(plugins or ())
    _show_changed(editing.merge(models, partial(load_model, device=choose_device(device)), out), as_json)


def _show_changed(result: "Changed", as_json: bool) -> None:
    from icon_pipeline.report.models import counted

    if as_json:
        show_json(result)
    else:
        say(f"{result.model} knows {result.classes:,} classes: {counted(result.class_counts)}.")


def export(
    model: flags.ModelPath,
    out: ModelOut,
    onnx: Annotated[bool, Option("--onnx", help="Also write a graph from features to probabilities.")] = False,
    onnx_images: Annotated[Path | None, Option(help="Also write this graph, from pixels to probabilities.")] = None,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a run's model as one small file that needs no cache."""
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.models import exporting
    from icon_pipeline.report.summaries import size
    from icon_pipeline.runs.store import load_model

    load_plugins(plugins or ())
    graphs = exporting.Graphs(exporting.beside(out) if onnx else None, onnx_images, weights, backbone)
    result = exporting.export(model, partial(load_model, device=choose_device("cpu")), out, graphs)
    if as_json:
        show_json(result)
    else:
        files = f"{out} ({result.classes:,} classes, {size(result.bytes)})", result.onnx, result.onnx_images
        say(f"Wrote {' and '.join(filter(None, files))}.")
