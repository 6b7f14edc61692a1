"""fit, demo, predict, explain, learn, edit, merge and export."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from icon_core.errors import IconError
from icon_pipeline.commands import flags
from icon_pipeline.commands.runs import GATE_FAILED
from icon_pipeline.environment import log, printable
from icon_pipeline.io import require_present, results_folder
from icon_pipeline.options import read_class_list

DEMO_IMAGES_A_CLASS = 20
ModelOut = Annotated[Path, Option(help="The model file to write, such as model.icon.")]
Images = Annotated[list[Path] | None, Argument(callback=flags.present("file or folder"), help="Images, or folders.")]
Rejected = Annotated[float | None, Option(help="Mark more images unknown, and so this share of known ones, as 0.05.")]
MostUnknown = Annotated[float | None, Option(metavar="SHARE", help="Exit with 3 if more are unknown, as 0.1.")]
Misses = Annotated[list[str] | None, Option(metavar="CLASS=COST", help="The cost of missing it. Repeatable.")]
Renames = Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a class, or join two. Repeatable.")]
Models = Annotated[list[Path], Argument(callback=flags.present("model or run"), help="Made on the same features.")]


def fit(
    options: flags.Fitting,
    show: flags.Show,
    dataset: Annotated[str, Argument(metavar="SOURCE", help="A folder of class folders, a manifest or an archive.")],
    out: ModelOut = Path("model.icon"),
    force: Annotated[bool, Option("--force", help="Learn new images that would be held back.")] = False,
) -> None:
    """From images to a tested model and its report. Repeat it when the images have changed."""
    from icon_pipeline.api.fitting import fit_model

    result = fit_model(dataset, out, options, None, force)
    show(result, list(result.in_words()))


def demo(
    options: flags.Demonstrating,
    show: flags.Show,
    out: Annotated[Path, Option(help="The folder for the model, its cache and its report.")] = Path("icon-demo"),
) -> None:
    """Run icon fit on a few hundred handwritten digits."""
    with results_folder(out, "demo"):
        fit(options.changed(per_class=DEMO_IMAGES_A_CLASS), show, "digits", out / "digits-model.icon")


def predict(
    device: flags.Device,
    show: flags.Show,
    model: flags.ModelPath,
    paths: Images = None,
    cache: Annotated[Path | None, flags.existing("cache", "Take features from it. Without paths, label all.")] = None,
    top_k: Annotated[int, Option("--top-k", "-k", help="Labels for each image.")] = 1,
    reject: Rejected = None,
    max_unknown: MostUnknown = None,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    wide: Annotated[bool, Option("--wide", help="With --csv: one row for each image.")] = False,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
    strict: flags.Strict = False,
) -> None:
    """Label images."""
    from icon_pipeline.operations import prediction
    from icon_pipeline.report.predictions import batch_in_words, prediction_rows, predictions_table
    from icon_pipeline.report.tables import as_csv as csv_of
    from icon_pipeline.runs.store import load_model

    if wide and not as_csv:
        raise IconError("--wide is a layout of --csv. Give both.")
    opened = load_model(model, device, (weights, backbone))
    if max_unknown is not None:
        if not 0 <= max_unknown < 1:
            raise IconError("--max-unknown is a share from 0 to under 1, such as 0.1.")
        opened.require_novelty()
    entries = prediction.predict(opened, paths or (), top_k, strict, reject, cache)
    if as_csv:
        lines = csv_of(prediction_rows(entries, wide)).split("\n")[:-1]
        print(*(map(printable, lines) if sys.stdout.isatty() else lines), sep="\n")
    else:
        show(entries, predictions_table(entries))
    sys.stdout.flush()  # the program ends without Python's own flush
    for line in batch_in_words(entries):
        log.info(line)
    marks = [entry.unknown for entry in entries if entry.unknown is not None]
    if max_unknown is not None and (share := sum(marks) / len(marks)) > max_unknown:
        log.error(f"Failed: {share:.1%} of the images are unknown, and --max-unknown allows {100 * max_unknown:g}%.")
        raise Exit(GATE_FAILED)


def explain(
    show: flags.Show,
    model: flags.ModelPath,
    paths: Annotated[list[Path], Argument(callback=flags.present("file or folder"), help="Images, or folders.")],
    cache: Annotated[Path | None, flags.existing("cache", "Also show its nearest training images.")] = None,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("explanation.html"),
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
) -> None:
    """Write a page that shows what in each image spoke for its label."""
    from icon_pipeline.operations import explaining
    from icon_pipeline.report.page import Gathered, write_page
    from icon_pipeline.report.tables import require_free
    from icon_pipeline.runs.store import load_model

    require_free(out)
    found = explaining.explain(load_model(model, backbone_is_at=(weights, backbone)), paths, cache)
    write_page(Gathered([], [], [], [], found), out)
    show(found, f"Wrote {out}.")


def learn(
    reading: flags.Reading,
    device: flags.Device,
    show: flags.Show,
    model: flags.ModelPath,
    out: ModelOut,
    dataset: Annotated[str | None, Option(help="New images: a folder, a manifest or an archive.")] = None,
    cache: Annotated[Path | None, flags.existing("cache", "New features: a cache's training split.")] = None,
    sync: Annotated[bool, Option("--sync", help="Also withdraw the images that the cache has lost.")] = False,
    force: Annotated[bool, Option("--force", help="Learn what would be held back, test images too.")] = False,
    name: Annotated[list[str] | None, Option(metavar="NAME...", help="Add classes by their names alone.")] = None,
    more_names: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    classes: Annotated[str | None, Option(help=flags.CLASSES)] = None,
    tasks: Annotated[int, Option(help="Learn the classes in this many steps.")] = 1,
) -> None:
    """Add classes or images to a model, or correct it, without the old images."""
    from icon_pipeline.operations import learning
    from icon_pipeline.operations.prediction import LabelledSource
    from icon_pipeline.report.models import lines_about, warn_about

    if more_names and not name:
        raise IconError(f"Got an extra argument, {more_names[0]}. Images come with --dataset, and names with --name.")
    if name:
        if dataset or cache or sync or classes:
            raise IconError("--name adds classes that have no images yet. Learn images in a command of their own.")
        names = [*name, *(more_names or ())]
        result = learning.learn_names(model, device, names, out, reading["backbone_is_at"])
    else:
        plan = learning.Plan(None if classes is None else read_class_list(classes), tasks, sync, force)
        result = learning.learn(model, device, LabelledSource(dataset, cache, **reading), out, plan)
    warn_about(result)
    show(result, list(lines_about(result)))


def edit(
    show: flags.Show,
    model: flags.ModelPath,
    out: ModelOut,
    rename: Renames = None,
    forget: Annotated[list[str] | None, Option(metavar="NAME", help="Drop a class. Repeatable.")] = None,
    cost: Misses = None,
    costs: Annotated[Path | None, flags.existing("file", "A table of costs: true classes down, labels across.")] = None,
    weights: flags.Weights = None,
    backbone: flags.MovedBackbone = None,
) -> None:
    """Rename, join or forget classes, or say what mistakes cost."""
    from icon_pipeline.operations import editing
    from icon_pipeline.report.models import classes_in_words

    result = editing.edit(model, rename or (), forget or (), out, (weights, backbone), cost or (), costs)
    if forget:
        log.info("Forgetting does not erase what a class left in shared statistics, the network or a tuned backbone.")
    show(result, classes_in_words(result))


def merge(device: flags.Device, show: flags.Show, models: Models, out: ModelOut) -> None:
    """Join models into one that knows all their classes, without any images."""
    from icon_pipeline.operations import editing
    from icon_pipeline.report.models import classes_in_words

    result = editing.merge(models, device, out)
    show(result, classes_in_words(result))


def export(
    show: flags.Show,
    model: flags.ModelPath,
    out: Annotated[Path | None, Option(help="The model file to write, such as model.icon.")] = None,
    onnx: Annotated[bool, Option("--onnx", help="Also write a graph from features to probabilities.")] = False,
    onnx_images: Annotated[Path | None, Option(help="Write this graph, from pixels to probabilities.")] = None,
    precision: Annotated[str, Option(help="Of the backbone in --onnx-images: fp32, int8, or as learned.")] = "auto",
    cache: Annotated[Path | None, flags.existing("cache", "To check the graphs on. By default a run's own.")] = None,
    weights: Annotated[Path | None, Option(help=flags.OF_EXTRACT["weights"].help)] = None,
    backbone: flags.MovedBackbone = None,
) -> None:
    """Write a run's model as one small file that needs no cache."""
    require_present("weights file", weights if onnx_images else None)
    from icon_pipeline.operations import exporting
    from icon_pipeline.report.models import export_in_words

    result = exporting.export(model, out, onnx, onnx_images, precision, cache, (weights, backbone))
    show(result, *export_in_words(result))
