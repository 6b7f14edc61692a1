"""extract, import and info."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from icon_core.errors import IconError, some
from icon_pipeline.commands.flags import AsJson, ClassNames, Columns, Layout, Strict, Weights
from icon_pipeline.commands.rendering import say, show_cache, show_facts, show_json
from icon_pipeline.config.extraction import ExtractOptions, extract_options

DEFAULTS = ExtractOptions()
ImageSize = Annotated[int | None, Option(help="The side in pixels, if not the backbone's own.")]


def _speed(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Speed")


def _views(text: str) -> Any:
    return Option(help=text, rich_help_panel="Views, for icon stabilize")


def extract(
    dataset: Annotated[
        str,
        Option(
            help="A folder, a manifest, an archive, or cifar100, imagenet100, imagenet-r, imagenet-a, cub200, digits."
        ),
    ],
    root: Annotated[Path | None, Option(help="Your copy of the dataset, or the base of a manifest's paths.")] = None,
    out: Annotated[Path | None, Option(help="The cache. By default data/NAME.zarr.")] = None,
    layout: Layout = DEFAULTS.layout,
    column: Columns = None,
    class_names: ClassNames = None,
    domains: Annotated[
        bool, Option("--domains", help="Read <domain>/<class>/ folders, each domain as a task.")
    ] = False,
    backbone: Annotated[
        str, Option(help="open_clip:ARCHITECTURE/TAG, timm:NAME or hf:REPO.", show_default="OpenAI's CLIP ViT-B/16")
    ] = DEFAULTS.backbone,
    weights: Weights = None,
    image_size: ImageSize = None,
    text_encoder: Annotated[str | None, Option(help="A SPEC or none. By default the backbone's text tower.")] = None,
    prompt: Annotated[list[str] | None, Option(help="A template such as 'a photo of a {}.'. Repeatable.")] = None,
    prompts: Annotated[Path | None, Option(help="A file with one template on each line.")] = None,
    per_class: Annotated[int | None, Option(help="Only the first N images of each class in each split.")] = None,
    class_list: Annotated[str, Option(help="For imagenet100: first100, pycil or cmc.")] = DEFAULTS.class_list,
    test_share: Annotated[float, Option(help="The share held out where there is no test split.")] = DEFAULTS.test_share,
    seed: Annotated[int, Option(help="Seeds that split, the views, --fast and --adapt.")] = DEFAULTS.seed,
    strict: Strict = False,
    adapt: Annotated[bool, Option("--adapt", help="First tune a ViT on the first task's training images.")] = False,
    adapt_classes: Annotated[str | None, Option(help="Adapt on these classes instead: a list, a file, or all.")] = None,
    fast: Annotated[bool, _speed("First teach a ViT to give its features from smaller images.", "--fast")] = False,
    precision: Annotated[str, _speed("auto, fp32, fp16, bf16 or int8.")] = DEFAULTS.precision,
    merge_tokens: Annotated[int, _speed("Tokens that a ViT merges in each block: faster, and less exact.")] = 0,
    min_fidelity: Annotated[float | None, _speed("The least mean cosine to the exact features to accept.")] = None,
    device: Annotated[str, _speed("auto, cpu, cuda or cuda:N.")] = DEFAULTS.device,
    batch_size: Annotated[int | None, _speed("By default tuned to the machine.")] = None,
    chunk_size: Annotated[int, _speed("Rows that are stored at a time.")] = DEFAULTS.chunk_size,
    compiled: Annotated[
        bool | None, _speed("Use torch.compile. By default for large CUDA jobs.", "--compile/--no-compile")
    ] = None,
    ray: Annotated[str | None, _speed("Spread the work over Ray: local, or a cluster's address.")] = None,
    workers: Annotated[int | None, _speed("Ray actors. By default one for each GPU.")] = None,
    views: Annotated[int, _views("Augmented views of each training image.")] = 0,
    shifts: Annotated[str, _views("Any of rotation, location, hue, blur, texture, background; or all.")] = "",
    view_per_class: Annotated[int | None, _views("Only the first N images of each class get views and shifts.")] = None,
    shift_per_class: Annotated[int | None, _views("The same limit for test images, if it is to differ.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a backbone over a dataset once, and cache the features. Repeat it to resume, repair or update."""
    given = {name: value for name, value in locals().items() if name in ExtractOptions.model_fields}
    from icon_pipeline.config.parsing import read_class_list, read_prompts, split_list
    from icon_pipeline.ingest.extract import extract_features

    given |= {
        "prompts": [*(prompt or ()), *(read_prompts(prompts) if prompts else ())],
        "column": column or (),
        "shifts": split_list(shifts),
        "adapt_classes": None if adapt_classes is None else read_class_list(adapt_classes),
        "compile": compiled,
    }
    done = extract_features(dataset, out, extract_options(given))
    summary = done.cache.summary()
    if as_json:
        show_json(summary.as_json() | {name: value for name, value in vars(done).items() if name != "cache"})
    else:
        show_cache(summary)
        if done.rows_written or done.changes:
            say(f"Wrote {done.rows_written:,} rows.")
        else:
            say("Replaced the class texts." if done.texts_replaced else "The cache was already complete.")


def import_(
    file: Annotated[Path, Argument(help="HDF5, NPZ, .pt or parquet, with the features and labels of each split.")],
    out: Annotated[Path | None, Option(help="The cache. By default data/NAME.zarr.")] = None,
    backbone: Annotated[str | None, Option(help="The SPEC that made the features, so that icon predict works.")] = None,
    weights: Weights = None,
    image_size: ImageSize = None,
    class_names: ClassNames = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Leave out rows of NaN, infinity or zeros.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a cache from features that were computed elsewhere."""
    from icon_pipeline.ingest.importing import import_features

    out = out or Path("data") / f"{file.stem}.zarr"
    cache = import_features(
        file,
        out,
        class_names=class_names,
        backbone=backbone,
        weights=weights,
        image_size=image_size,
        skip_bad_rows=skip_bad_rows,
    )
    (show_json if as_json else show_cache)(cache.summary())


def info(
    cache: Annotated[Path, Argument(metavar="PATH", help="A cache, a run or a model.")],
    verify: Annotated[bool, Option("--verify", help="Read every chunk and check it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a cache, a run or a model."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.storage.tensor_files import is_model_file

    if is_model_file(cache) or (cache.suffix == ".icon" and cache.is_file()) or (cache / "run.json").is_file():
        from icon_pipeline.report.models import model_facts
        from icon_pipeline.runs.store import summary_of

        described = summary_of(cache)  # which always checks every byte
        if as_json:
            show_json(described)
        else:
            show_facts(model_facts(described))
        return
    summary = Cache(cache).summary(verify)
    (show_json if as_json else show_cache)(summary)
    if verify and (summary.damaged or not summary.complete):
        fault = f"is damaged in {some(summary.damaged)}" if summary.damaged else "is incomplete"
        raise IconError(f"{cache} {fault}. Repeat its icon extract or icon import, which redoes only those parts.")
