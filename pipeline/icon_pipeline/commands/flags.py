"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from icon_core.errors import IconError
from icon_pipeline.config.extraction import ExtractOptions, Flag
from icon_pipeline.config.parsing import parse_assignments, read_class_list, read_config
from icon_pipeline.config.plugins import load_plugins
from icon_pipeline.config.reading import ReadingChoices
from icon_pipeline.storage.presence import require_present

Command = Callable[..., None]
Values = dict[str, Any]
EXTRACT_FLAGS = {
    name: flag
    for name, field in ExtractOptions.model_fields.items()
    for flag in field.metadata
    if isinstance(flag, Flag)
}


def _as_in_extract(name: str, callback: Callable[[Any], Any] | None = None) -> Any:
    flag, is_switch = EXTRACT_FLAGS[name], ExtractOptions.model_fields[name].annotation is bool
    spellings = [f"--{name}"] if is_switch else []
    shown = "By default" not in flag.help
    return Option(*spellings, callback=callback, help=flag.help, rich_help_panel=flag.panel, show_default=shown)


def present(kind: str) -> Callable[[Any], Any]:
    """A callback for one path or several, which answers a mistyped one before PyTorch is imported."""

    def check(given: Any) -> Any:
        require_present(kind, *(given if isinstance(given, list | tuple) else [given]))
        return given

    return check


def require_dataset(name: str | None, root: Path | None) -> None:
    if name is not None and (root or not Path(name).exists()):
        from icon_pipeline.datasets import find_reader

        find_reader(name, root)


def on_its_device(command: Command) -> Command:
    """Turns `device` into one of PyTorch's. Put it below the other decorators, so that their checks come first."""

    @functools.wraps(command)
    def with_device(device: str, **given: Any) -> None:
        from icon_pipeline.environment.devices import choose_device

        command(device=choose_device(device), **given)

    return with_device


A_CACHE, A_MODEL = present("cache"), present("model or run")
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Device = Annotated[Any, Option(parser=str, metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
CachePath = Annotated[Path, Option("--cache", callback=A_CACHE, help="A cache from icon extract or icon import.")]
MovedCache = Annotated[
    Path | None, Option("--cache", callback=A_CACHE, help="Where the run's cache is now, if it has moved.")
]
MovedBackbone = Annotated[
    str | None, Option("--backbone", help="The SPEC of the model's backbone, if its folder has moved.")
]
Weights = Annotated[Path | None, _as_in_extract("weights", present("weights file"))]
WeightsIfNeeded = Annotated[Path | None, _as_in_extract("weights")]
ImageSize = Annotated[int | None, _as_in_extract("image_size")]
Strict = Annotated[bool, _as_in_extract("strict")]
ClassNames = Annotated[Path | None, _as_in_extract("class_names", present("file"))]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", callback=load_plugins, metavar="FILE", help="A Python file with a method.")
]
ModelPath = Annotated[Path, Argument(metavar="MODEL", callback=A_MODEL, help="A run or an exported model.")]

BASELINES = "zero-shot, ncm, lda, fecam, ranpac, logistic, adapter, clap, coop, attriclip, finetune, replay or joint"
Method = Annotated[str | None, Option(help=f"icon (the default), icon-paper, icon-joint, {BASELINES}.")]
Classes = Annotated[str | None, Option(help="Only these classes, in this order: cat,dog or 0-49 or a .txt file.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeatable.")]


SCENARIO_FLAGS: dict[str, tuple[type, str]] = {
    "tasks": (int, "The number of tasks. By default 10, or the cache's own."),
    "first_task": (int, "Classes in the first task, which counts as one of --tasks."),
    "increment": (int, "Classes in each further task."),
    "shots": (int, "Rows of each class in the tasks after the first."),
    "imbalance": (float, "A long tail: the smallest class's share of the largest, as 0.01."),
    "blurry": (float, "The share of each class's rows that come in other tasks, as 0.1."),
    "seed": (int, "Seeds the class order and the learner. By default 1993."),
    "classes": (str, "Only these classes, in this order: cat,dog or 0-49 or a .txt file."),
    "order": (str, "The class order: seeded, listed or continual-clip."),
    "validation": (float, "Score on this share of the training rows, not on the test split."),
}


def with_extract_options(command: Command) -> Command:
    """Gives a command a flag for each of `ExtractOptions`, in the place of its parameter `values`."""
    added = {name: _extract_flag(name) for name in EXTRACT_FLAGS}
    return _with_flags(command, added, lambda given: {name: given[name] for name in added if given[name] is not None})


def with_reading_options(command: Command) -> Command:
    """Gives a command the flags that say how a model reads `--dataset`. Its `values` are fields of `Labelled`."""

    def gather(given: Values) -> Values:
        if given["class_names"] and not given["dataset"]:
            raise IconError("--class-names is for --dataset. A cache gets its names from icon extract or icon import.")
        require_dataset(given["dataset"], given["root"])
        if given["dataset"] or given.get("name"):
            require_present("weights file", given["weights"])
        choices = ReadingChoices.of(given["layout"], given["column"] or (), given["class_names"])
        return {name: given[name] for name in ("root", "weights", "backbone", "strict")} | {"choices": choices}

    added = {name: _extract_flag(name) for name in ("root", "layout", "column", "class_names", "weights", "strict")}
    return _with_flags(command, added | {"backbone": (MovedBackbone, None)}, gather)


def _extract_flag(name: str) -> tuple[Any, Any]:
    typed_as, field = EXTRACT_FLAGS[name].typed_as, ExtractOptions.model_fields[name]
    hint: Any = Annotated[typed_as or field.annotation, _as_in_extract(name)]
    return hint, None if typed_as else field.default


def configurable(command: Command) -> Command:
    """Gives a command the scenario's flags, `--config` and `--set`, in the place of its parameter `values`."""
    hints: dict[str, Any] = {
        key: Annotated[kind | None, Option(help=text, rich_help_panel="Tasks")]
        for key, (kind, text) in SCENARIO_FLAGS.items()
    }
    hints["config"] = Annotated[Path | None, Option(help="A TOML file of config keys.")]
    hints["assignments"] = Assignments
    return _with_flags(command, {name: (hint, None) for name, hint in hints.items()}, _config_values)


def _config_values(given: Values) -> Values:
    """The file, overruled by the flags, overruled by `--set`."""
    flags = {key: given[key] for key in (*SCENARIO_FLAGS, "method") if given.get(key) is not None}
    if "classes" in flags:
        flags["classes"] = read_class_list(flags["classes"])
    in_file = read_config(given["config"]) if given["config"] else {}
    return in_file | flags | parse_assignments(given["assignments"] or ())


def _with_flags(command: Command, added: dict[str, tuple[Any, Any]], gather: Callable[[Values], Values]) -> Command:
    """`added` has each flag's type and default. The command gets what `gather` makes of them, as `values`."""

    @functools.wraps(command)
    def with_values(**given: Any) -> None:
        command(values=gather(given), **{name: value for name, value in given.items() if name not in added})

    by_name = inspect.Parameter.KEYWORD_ONLY
    own = [one.replace(kind=by_name) for one in inspect.signature(command).parameters.values() if one.name != "values"]
    more = [inspect.Parameter(name, by_name, default=value, annotation=hint) for name, (hint, value) in added.items()]
    with_values.__dict__["__signature__"] = inspect.Signature([*own, *more])
    return with_values
