"""predict, learn and export."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from icon_core.errors import IconError, some
from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_json, show_table
from icon_pipeline.plugins import load_plugins

ModelOut = Annotated[Path, Option(help="The model file to write, such as model.icon.")]


def predict(
    model: flags.ModelPath,
    paths: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    top_k: Annotated[int, Option("--top-k", "-k", help="Labels for each image.")] = 1,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    weights: flags.Weights = None,
    strict: flags.Strict = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Label images."""
    from icon_pipeline import tables
    from icon_pipeline.devices import choose_device
    from icon_pipeline.models import prediction
    from icon_pipeline.runs.store import load_model
    from icon_pipeline.runs.summaries import number

    if as_csv and as_json:
        raise IconError("Give --csv or --json, not both.")
    load_plugins(plugins or ())
    entries = prediction.predict(load_model(model, choose_device(device)), paths, top_k, weights, strict)
    rows = [
        {"path": entry["path"], "rank": rank, "label": answer["label"], "probability": answer["probability"]}
        for entry in entries
        for rank, answer in enumerate(entry["top"] or [entry], 1)
    ]
    if as_json:
        show_json(entries)
    elif as_csv:
        print(tables.as_csv(rows), end="")
    else:
        cells = [[row["path"] * (row["rank"] == 1), row["label"] or "–", number(row["probability"], 3)] for row in rows]
        show_table(["Image", "Label", "Probability"], {"": cells}, text_columns=(0, 1))


def learn(
    model: flags.ModelPath,
    out: ModelOut,
    dataset: Annotated[str | None, Option(help="New images: a folder of classes or a CSV manifest.")] = None,
    cache: Annotated[Path | None, Option(help="New features: a cache's training split.")] = None,
    classes: flags.Classes = None,
    tasks: Annotated[int, Option(help="Learn the classes in this many steps.")] = 1,
    root: Annotated[Path | None, Option(help="The base of a manifest's paths.")] = None,
    weights: flags.Weights = None,
    strict: flags.Strict = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Add classes, or more images of known ones, without the old images."""
    from icon_pipeline.devices import choose_device
    from icon_pipeline.models import learning
    from icon_pipeline.runs.config import read_class_list

    if cache and not dataset:
        read_lesson = partial(learning.lesson_from_cache, path=cache)
    elif dataset and not cache:
        read_lesson = partial(learning.lesson_from_images, name=dataset, root=root, weights=weights, strict=strict)
    else:
        raise IconError("Give either --dataset with new images or --cache with their features.")
    load_plugins(plugins or ())
    result = learning.learn(
        model,
        out,
        choose_device(device),
        read_lesson,
        None if classes is None else read_class_list(classes),
        tasks,
    )
    if as_json:
        show_json(result)
        return
    if result["already_learned"]:
        say("The model has learned exactly these rows before, so nothing was added.")
    for title, counts in (("Added", result["added"]), ("Updated", result["updated"])):
        if counts:
            say(f"{title}: " + some((f"{name} ({count:,} images)" for name, count in counts.items()), 20) + ".")
    say(f"{out} knows {result['classes']:,} classes.")


def export(
    model: flags.ModelPath,
    out: ModelOut,
    onnx: Annotated[bool, Option("--onnx", help="Also write a graph from features to probabilities.")] = False,
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a run's model as one small file that needs no cache."""
    from icon_pipeline.models import exporting
    from icon_pipeline.runs.summaries import size

    load_plugins(plugins or ())
    result = exporting.export(model, out, onnx)
    if as_json:
        show_json(result)
    else:
        say(
            f"Wrote {out} ({result['classes']:,} classes, {size(result['bytes'])})"
            + (f" and {result['onnx']}." if onnx else ".")
        )
