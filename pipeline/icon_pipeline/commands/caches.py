"""extract, import, info and review."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from icon_core.errors import IconError, plural, some
from icon_pipeline.commands import flags

CacheOut = Annotated[Path | None, Option(help="The cache. By default data/NAME.zarr.")]
NAMED_DATASETS = "cifar100, imagenet100, imagenet-r, imagenet-a, cub200 or digits"


def extract(
    options: flags.Extracting,
    show: flags.Show,
    dataset: Annotated[str | None, Option(help=f"A folder, a manifest, an archive, or {NAMED_DATASETS}.")] = None,
    out: CacheOut = None,
    prompt: Annotated[list[str] | None, Option(help="A template such as 'a photo of a {}.'. Repeatable.")] = None,
    prompts: Annotated[Path | None, flags.existing("file", "A file with one template on each line.")] = None,
) -> None:
    """Run a backbone over a dataset once, and cache the features. Repeat it to resume, repair or update."""
    from icon_pipeline.cache.extraction import extract_features
    from icon_pipeline.report.summaries import cache_facts

    done = extract_features(dataset, out, options)
    summary = done.cache.summary()
    outcome = "Replaced the class texts." if done.texts_replaced else "The cache was already complete."
    if done.corrections_changed:
        outcome = "Noted the corrections, which change no image's label."
    elif options.corrections and not done.texts_replaced:
        outcome = "The cache already had these corrections."
    said = [f"Changed {done.changes.in_words()}."] if done.changes else []
    said += [f"Wrote {plural(done.rows_written, 'row')}."] if done.rows_written else []
    outcome = " ".join(said) or outcome
    more = {key: value for key, value in vars(done).items() if key not in ("cache", "candidates")}
    show(summary.as_json() | more, cache_facts(summary), outcome)


def import_(
    show: flags.Show,
    file: Annotated[Path, Argument(callback=flags.present("file"), help="HDF5, NPZ, .pt or parquet, with labels.")],
    out: CacheOut = None,
    backbone: Annotated[str | None, Option(help="The SPEC that made the features, so that icon predict works.")] = None,
    weights: flags.Weights = None,
    image_size: flags.ImageSize = None,
    class_names: flags.ClassNames = None,
    keep_label: flags.KeptLabels = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Leave out rows of NaN, infinity or zeros.")] = False,
) -> None:
    """Make a cache from features that were computed elsewhere."""
    from icon_pipeline.backbones.loading import load_backbone
    from icon_pipeline.cache.importing import import_features
    from icon_pipeline.report.summaries import cache_facts

    if not backbone and (weights or image_size):
        raise IconError("--weights and --image-size describe a backbone. Name it with --backbone.")
    made_by = load_backbone(backbone, weights, image_size) if backbone else None
    out = out or Path("data") / f"{file.stem}.zarr"
    summary = import_features(file, out, class_names, skip_bad_rows, made_by, keep_label or ()).summary()
    show(summary, cache_facts(summary))


def info(
    show: flags.Show,
    path: Annotated[Path, Argument(callback=flags.present("cache"), help="A cache, a run or a model.")],
    verify: Annotated[bool, Option("--verify", help="Read every chunk and check it.")] = False,
) -> None:
    """Describe a cache, a run or a model."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.report.summaries import cache_facts, history_table, model_facts
    from icon_pipeline.runs.folder import summary_of
    from icon_pipeline.tensor_files import is_model_file

    if is_model_file(path) or (path.suffix == ".icon" and path.is_file()) or (path / "run.json").is_file():
        described = summary_of(path)  # which always checks every byte
        show(described, model_facts(described), *(["", history_table(described)] if described.history else []))
        return
    summary = Cache(path).summary(verify)
    show(summary, cache_facts(summary))
    if verify and (summary.damaged or not summary.complete):
        fault = f"is damaged in {some(summary.damaged)}" if summary.damaged else "is incomplete"
        raise IconError(f"{path} {fault}. Repeat its icon extract or icon import, which redoes only those parts.")


def review(
    show: flags.Show,
    cache: Annotated[Path, Argument(callback=flags.present("cache"), help="From icon extract or icon import.")],
    model: Annotated[Path | None, flags.existing("model or run", "A model whose classes count as known.")] = None,
    pick: Annotated[int, Option(metavar="N", help="Choose this many unlabelled images to label next.")] = 0,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("review.html"),
) -> None:
    """Find wrong labels, near-duplicates and what to label next, and write a page to decide on them."""
    from icon_pipeline.report.review import Reviewed, findings_in_words, suspects_table, write_review
    from icon_pipeline.report.tables import require_free

    require_free(out)
    found = Reviewed(cache, model, pick)
    write_review(found, out)
    words = [*findings_in_words(found).values(), f"Open {out} in a browser to decide on them."]
    show(found.summary(out), *([suspects_table(found), ""] if found.suspects else []), words)
