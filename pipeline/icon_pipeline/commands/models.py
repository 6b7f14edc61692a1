"""predict, learn, edit, merge and export."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from icon_core.errors import IconError, plural
from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import explain, say, show_grid, show_json
from icon_pipeline.config.parsing import read_class_list
from icon_pipeline.environment.terminal import note, printable
from icon_pipeline.storage.presence import require_present

if TYPE_CHECKING:
    from icon_pipeline.schema.models import Changed

ModelOut = Annotated[Path, Option(help="The model file to write, such as model.icon.")]


@flags.on_its_device
def predict(
    model: flags.ModelPath,
    paths: Annotated[
        list[Path] | None, Argument(callback=flags.present("file or folder"), help="Image files, or folders of them.")
    ] = None,
    cache: Annotated[
        Path | None,
        Option(callback=flags.A_CACHE, help="Take features from this cache. Without paths, label all of its images."),
    ] = None,
    top_k: Annotated[int, Option("--top-k", "-k", help="Labels for each image.")] = 1,
    reject: Annotated[
        float | None, Option(help="Mark foreign images as unknown, at the cost of this share of known ones, as 0.05.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    wide: Annotated[bool, Option("--wide", help="With --csv: one row for each image, with its novelty.")] = False,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
    strict: flags.Strict = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Label images."""
    from icon_pipeline.operations import prediction
    from icon_pipeline.report.predictions import predictions_csv, predictions_grid
    from icon_pipeline.runs.store import load_model

    if as_csv and as_json:
        raise IconError("Give --csv or --json, not both.")
    if wide and not as_csv:
        raise IconError("--wide is a layout of --csv. Give both.")
    opened = load_model(model, device)
    entries = prediction.predict(opened, paths or (), top_k, weights, backbone, strict, reject, cache)
    if as_json:
        show_json(entries)
    elif as_csv:
        lines = predictions_csv(entries, reject is not None, wide).split("\n")[:-1]
        print(*(map(printable, lines) if sys.stdout.isatty() else lines), sep="\n")
    else:
        show_grid(predictions_grid(entries))


@flags.with_reading_options
@flags.on_its_device
def learn(
    values: flags.Values,
    model: flags.ModelPath,
    out: ModelOut,
    dataset: Annotated[str | None, Option(help="New images: a folder, a manifest or an archive.")] = None,
    cache: Annotated[
        Path | None, Option(callback=flags.A_CACHE, help="New features: a cache's training split.")
    ] = None,
    sync: Annotated[
        bool, Option("--sync", help="Make each class of the cache hold exactly its images there, and no others.")
    ] = False,
    name: Annotated[list[str] | None, Option(metavar="NAME...", help="Add classes by their names alone.")] = None,
    more_names: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    classes: flags.Classes = None,
    tasks: Annotated[int, Option(help="Learn the classes in this many steps.")] = 1,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Add classes or images to a model, or correct it, without the old images."""
    from icon_pipeline.operations import learning, lessons
    from icon_pipeline.report.learning import lines_about, warnings_about

    if more_names and not name:
        raise IconError(f"Got an extra argument, {more_names[0]}. Images come with --dataset, and names with --name.")
    if name:
        if dataset or cache or sync or classes:
            raise IconError("--name adds classes that have no images yet. Learn images in a command of their own.")
        names = [*name, *(more_names or ())]
        result = learning.learn_names(model, device, names, out, values["weights"], values["backbone"])
    else:
        wanted = None if classes is None else read_class_list(classes)
        result = learning.learn(model, device, lessons.Labelled(dataset, cache, **values), out, wanted, tasks, sync)
    for warning in warnings_about(result, sync):
        note(warning)
    if as_json:
        show_json(result)
    else:
        explain(*lines_about(result, sync))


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
    from icon_pipeline.operations import editing

    result = editing.edit(model, rename or (), forget or (), out)
    if forget:
        note("Forgetting does not erase what a class left in the shared statistics, the network or a tuned backbone.")
    _show_changed(result, as_json)


@flags.on_its_device
def merge(
    models: Annotated[
        list[Path],
        Argument(metavar="MODELS", callback=flags.A_MODEL, help="Runs or models, made on the same features."),
    ],
    out: ModelOut,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Join models into one that knows all their classes, without any images."""
    from icon_pipeline.operations import editing

    _show_changed(editing.merge(models, device, out), as_json)


def _show_changed(result: "Changed", as_json: bool) -> None:
    from icon_pipeline.report.models import counted

    if as_json:
        show_json(result)
    else:
        say(f"{result.model} knows {plural(result.classes, 'class')}: {counted(result.class_counts)}.")


def export(
    model: flags.ModelPath,
    out: Annotated[Path | None, Option(help="The model file to write, such as model.icon.")] = None,
    onnx: Annotated[bool, Option("--onnx", help="Also write a graph from features to probabilities.")] = False,
    onnx_images: Annotated[Path | None, Option(help="Write this graph, from pixels to probabilities.")] = None,
    precision: Annotated[str, Option(help="Of the backbone in --onnx-images: fp32 or int8.")] = "fp32",
    cache: Annotated[
        Path | None, Option(callback=flags.A_CACHE, help="Images to check the graphs on. By default a run's own.")
    ] = None,
    weights: flags.WeightsIfNeeded = None,
    backbone: flags.MovedBackbone = None,
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a run's model as one small file that needs no cache."""
    if onnx_images:
        require_present("weights file", weights)

    from icon_pipeline.operations import exporting
    from icon_pipeline.report.summaries import size

    result = exporting.export(model, out, onnx, onnx_images, precision, cache, weights, backbone)
    if as_json:
        show_json(result)
    else:
        written = result.bytes and f"{out} ({plural(result.classes, 'class')}, {size(result.bytes)})"
        files = written or None, result.onnx, result.onnx_images
        say(f"Wrote {' and '.join(filter(None, files))}.")
        for graph, found in {
            result.onnx: result.onnx_agreement,
            result.onnx_images: result.onnx_images_agreement,
        }.items():
            if found:
                say(f"{graph} gives the model's label for {found.same_label} of {plural(found.images, 'image')}.")
            elif graph:
                say(f"{graph} was checked on random input only. To check it on your images, give their --cache.")
