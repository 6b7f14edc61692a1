"""extract, import and info."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from icon_core.errors import IconError, plural, some
from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_cache, show_facts, show_grid, show_json
from icon_pipeline.config.extraction import extract_options
from icon_pipeline.config.parsing import read_prompts
from icon_pipeline.storage.presence import require_present

CacheOut = Annotated[Path | None, Option(help="The cache. By default data/NAME.zarr.")]
NAMED_DATASETS = "cifar100, imagenet100, imagenet-r, imagenet-a, cub200 or digits"


@flags.with_extract_options
def extract(
    values: flags.Values,
    dataset: Annotated[str | None, Option(help=f"A folder, a manifest, an archive, or {NAMED_DATASETS}.")] = None,
    out: CacheOut = None,
    prompt: Annotated[list[str] | None, Option(help="A template such as 'a photo of a {}.'. Repeatable.")] = None,
    prompts: Annotated[Path | None, Option(help="A file with one template on each line.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run a backbone over a dataset once, and cache the features. Repeat it to resume, repair or update."""
    templates = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
    options = extract_options(values | {"prompts": templates})
    flags.require_dataset(dataset, options.root)
    require_present("weights file", options.weights)
    require_present("file", options.class_names, options.corrections)
    require_present("folder or archive", options.unlabelled)

    from icon_pipeline.ingest.extracting.extraction import extract_features

    done = extract_features(dataset, out, options)
    summary = done.cache.summary()
    if as_json:
        show_json(summary.as_json() | {name: value for name, value in vars(done).items() if name != "cache"})
    else:
        show_cache(summary)
        if done.rows_written or done.changes:
            say(f"Wrote {plural(done.rows_written, 'row')}.")
        else:
            say("Replaced the class texts." if done.texts_replaced else "The cache was already complete.")


def import_(
    file: Annotated[
        Path,
        Argument(
            callback=flags.present("file"),
            help="HDF5, NPZ, .pt or parquet, with the features and labels of each split.",
        ),
    ],
    out: CacheOut = None,
    backbone: Annotated[str | None, Option(help="The SPEC that made the features, so that icon predict works.")] = None,
    weights: flags.Weights = None,
    image_size: flags.ImageSize = None,
    class_names: flags.ClassNames = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Leave out rows of NaN, infinity or zeros.")] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Make a cache from features that were computed elsewhere."""
    from icon_pipeline.ingest.importing.features import import_features

    out = out or Path("data") / f"{file.stem}.zarr"
    cache = import_features(file, out, class_names, backbone, weights, image_size, skip_bad_rows)
    (show_json if as_json else show_cache)(cache.summary())


def info(
    cache: Annotated[Path, Argument(metavar="PATH", callback=flags.A_CACHE, help="A cache, a run or a model.")],
    verify: Annotated[bool, Option("--verify", help="Read every chunk and check it.")] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Describe a cache, a run or a model."""
    from icon_pipeline.storage.array_files import is_model_file

    if is_model_file(cache) or (cache.suffix == ".icon" and cache.is_file()) or (cache / "run.json").is_file():
        from icon_pipeline.report.models import history_grid, model_facts
        from icon_pipeline.runs.folder import summary_of

        described = summary_of(cache)  # which always checks every byte
        if as_json:
            show_json(described)
        else:
            show_facts(model_facts(described))
            if described.history:
                say("")
                show_grid(history_grid(described))
        return
    from icon_pipeline.cache.reader import Cache

    summary = Cache(cache).summary(verify)
    (show_json if as_json else show_cache)(summary)
    if verify and (summary.damaged or not summary.complete):
        fault = f"is damaged in {some(summary.damaged)}" if summary.damaged else "is incomplete"
        raise IconError(f"{cache} {fault}. Repeat its icon extract or icon import, which redoes only those parts.")
