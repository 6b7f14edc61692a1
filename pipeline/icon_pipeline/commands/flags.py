"""Flags that several commands share, and parameters that are made from several flags."""

import functools
import inspect
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from icon_core.errors import IconError, some
from icon_pipeline import options
from icon_pipeline.commands.rendering import show_blocks, show_json
from icon_pipeline.environment import warn
from icon_pipeline.io import Json, require_present
from icon_pipeline.options import ExtractOptions, Flag, ReadingOptions, checked_options

OF_EXTRACT = {name: one for name, of in ExtractOptions.model_fields.items() for one in of.metadata if type(one) is Flag}
OF_READING = ("root", "layout", "column", "class_names", "keep_label", "tags", "strict")
# Given twice, these are likely meant to add up. Any other flag is meant to overrule the earlier one.
INPUTS = {"dataset", "cache", "unlabelled", "corrections", "class_names", "prompts", "against", "model", "repeat"}
INPUTS |= {"costs"}
LISTS = {"methods", "columns", "classes", "adapt_classes", "shifts", "factors"}
OF_FIT = (*ReadingOptions.model_fields, "corrections", "weights", "fit", "inner", "precision", "device")
CLASSES = "Only these classes, in this order: cat,dog or 0-49 or a .txt file."
BASELINES = "zero-shot, ncm, lda, fecam, ranpac, logistic, adapter, clap, coop, attriclip, finetune, replay or joint"
OF_SCENARIO: dict[str, tuple[type, str]] = {
    "tasks": (int, "The number of tasks. By default 10, or the cache's own."),
    "first_task": (int, "Classes in the first task, which counts as one of --tasks."),
    "increment": (int, "Classes in each further task."),
    "shots": (int, "Rows of each class in the tasks after the first."),
    "imbalance": (float, "A long tail: the smallest class's share of the largest, as 0.01."),
    "blurry": (float, "The share of each class's rows that come in other tasks, as 0.1."),
    "seed": (int, "Seeds the class order and the learner. By default 1993."),
    "classes": (str, CLASSES),
    "order": (str, "The class order: seeded, listed or continual-clip."),
    "validation": (float, "Score on this share of the training rows, not on the test split."),
}


class Command(TyperCommand):
    """Typer would silently keep the last value of a flag that is given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["command"] = shlex.join(["icon", ctx.info_name, *args])
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        given: Counter[Any] = Counter(order)
        for flag in (flag for flag, count in given.items() if count > 1 and not flag.multiple):
            if flag.name in INPUTS | LISTS:
                remedy = "Give one list, with commas" if flag.name in LISTS else "Give one"
                raise IconError(f"{flag.opts[0]} is given twice, and one would be lost. {remedy}.")
            if flag.secondary_opts or not flag.is_flag:
                warn(f"{flag.opts[0]} is given twice, and only the last counts: {values[flag.name]}.")
        return super().parse_args(ctx, args)


@dataclass(frozen=True, eq=False)
class MadeFrom:
    """Marks a parameter that stands for some `flags`, each with its type. `make` is given the values of all flags."""

    flags: Json
    make: Callable[[Json], Any]


def expanded(command: Callable[..., None], takes_plugins: bool) -> Callable[..., None]:
    """The command as Typer is to see it. Parameters are made in their order, so a device comes after the checks."""
    parameters = inspect.signature(command).parameters
    marks = {name: getattr(one.annotation, "__metadata__", [None])[0] for name, one in parameters.items()}
    made = {name: mark for name, mark in marks.items() if isinstance(mark, MadeFrom)}
    added = {name: hint for mark in made.values() for name, hint in mark.flags.items()}
    added |= {"plugins": Plugins} if takes_plugins else {}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{name: made[name].make(given) if name in made else given[name] for name in parameters})

    by_name = inspect.Parameter.KEYWORD_ONLY
    own = [one.replace(kind=by_name) for name, one in parameters.items() if name not in made]
    more = [inspect.Parameter(name, by_name, default=None, annotation=hint) for name, hint in added.items()]
    run.__dict__["__signature__"] = inspect.Signature([*own, *more])
    run.__annotations__ = {}
    return run


def present(kind: str) -> Callable[[Any], Any]:
    """A callback for one path or several, which answers a mistyped one before PyTorch is imported."""

    def check(given: Any) -> Any:
        require_present(kind, *(given if isinstance(given, list | tuple) else [given]))
        return given

    return check


def existing(kind: str, help: str) -> Any:
    return Option(callback=present(kind), help=help)


def _as_in_extract(name: str, callback: Callable[[Any], Any] | None = None) -> Any:
    flag = OF_EXTRACT[name]
    field = ExtractOptions.model_fields[name]
    spellings = [f"--{name}"] if field.annotation is bool else []
    shown = str(field.default) if field.default and "By default" not in flag.help else False
    return Option(*spellings, callback=callback, help=flag.help, rich_help_panel=flag.panel, show_default=shown)


def _extract_flags(*names: str) -> Json:
    kinds: Json = {name: OF_EXTRACT[name].typed_as or ExtractOptions.model_fields[name].annotation for name in names}
    return {name: Annotated[kind | None, _as_in_extract(name)] for name, kind in kinds.items()}


def _named(given: Json, *names: str) -> Json:
    return {name: given[name] for name in names if given.get(name) is not None}


def _require_dataset(given: Json) -> None:
    if given.get("root") or (given.get("dataset") is not None and not Path(given["dataset"]).exists()):
        from icon_pipeline.data.sources import require_dataset

        require_dataset(given["dataset"], given["root"])


def _extract_options(given: Json) -> ExtractOptions:
    typed, listed = given.get("prompt"), given.get("prompts")
    templates = [*(typed or ()), *(options.read_prompts(listed) if listed else ())]
    prompts = {"prompts": templates} if typed or listed else {}
    checked = checked_options(ExtractOptions(), _named(given, *OF_EXTRACT) | prompts)
    _require_dataset(given)
    require_present("weights file", checked.weights)
    # A review's page cannot know where its browser saves.
    if (file := checked.corrections) and not file.exists() and file.match("corrections-*-*.csv"):
        downloaded = Path.home() / "Downloads" / file
        checked = checked.changed(corrections=downloaded) if downloaded.exists() else checked
    require_present("file", checked.class_names, checked.corrections)
    require_present("folder or archive", checked.unlabelled)
    return checked


def _reading(given: Json) -> Json:
    if given["class_names"] and not given["dataset"]:
        raise IconError("--class-names is for --dataset. A cache gets its names from icon extract or icon import.")
    _require_dataset(given)
    if given["dataset"] or given.get("name"):
        require_present("weights file", given["weights"])
    checked = checked_options(ReadingOptions(), _named(given, *OF_READING))
    return {"options": checked, "backbone_is_at": (given["weights"], given["backbone"])}


def _config(given: Json) -> options.GivenConfig:
    """The files are overruled by the flags, and those by `--set`."""
    flags = _named(given, *OF_SCENARIO, "method")
    flags |= {"classes": options.read_class_list(flags["classes"])} if "classes" in flags else {}
    assigned = options.parse_assignments(given["assignments"] or ())
    if twice := [key for key, value in assigned.items() if flags.get(key, value) != value]:
        warn(f"--set overrules the flag for {some(twice)}.")
    return options.GivenConfig({path: options.read_config(path) for path in given["config"] or ()}, flags | assigned)


def _device(given: Json) -> Any:
    from icon_pipeline.devices import choose_device

    return choose_device(given["device"] or "auto")


def _shower(given: Json) -> Callable[..., None]:
    if given["as_json"] and given.get("as_csv"):
        raise IconError("Give --csv or --json, not both.")
    return lambda result, *blocks: show_json(result) if given["as_json"] else show_blocks(*blocks)


Plugins = Annotated[list[Path], Option("--plugin", callback=options.load_plugins, help="A file with a method.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeatable.")]
Method = Annotated[str | None, Option(help=f"icon (the default), icon-paper, icon-joint, {BASELINES}.")]
CachePath = Annotated[Path, existing("cache", "A cache from icon extract or icon import.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL", callback=present("model or run"), help="A run or a model.")]
Chosen = Annotated[str | None, Option(help="open_clip:NAME/TAG, timm:NAME or hf:REPO. By default it tries three.")]
MovedBackbone = Annotated[str | None, Option(help="The SPEC of the model's backbone, if its folder has moved.")]
Weights = Annotated[Path | None, _as_in_extract("weights", present("weights file"))]
ImageSize = Annotated[int | None, _as_in_extract("image_size")]
KeptLabels = Annotated[list[str] | None, _as_in_extract("keep_label")]
Strict = Annotated[bool, _as_in_extract("strict")]
ClassNames = Annotated[Path | None, _as_in_extract("class_names", present("file"))]
OF_CONFIG: Json = {
    **{key: Annotated[kind, Option(help=text, rich_help_panel="Tasks")] for key, (kind, text) in OF_SCENARIO.items()},
    "config": Annotated[list[Path] | None, Option(help="A TOML file of config keys. Repeatable.")],
    "assignments": Assignments,
}
OF_DEVICE: Json = {"device": Annotated[str | None, Option(help="auto (the default), cpu, cuda, cuda:N or mps.")]}
OF_OUTPUT: Json = {"as_json": Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]}

Extracting = Annotated[ExtractOptions, MadeFrom(_extract_flags(*OF_EXTRACT), _extract_options)]
Fitting = Annotated[ExtractOptions, MadeFrom(_extract_flags(*OF_FIT) | {"backbone": Chosen}, _extract_options)]
Demonstrating = Annotated[
    ExtractOptions, MadeFrom(_extract_flags("weights", "device") | {"backbone": Chosen}, _extract_options)
]
Reading = Annotated[Json, MadeFrom(_extract_flags(*OF_READING, "weights") | {"backbone": MovedBackbone}, _reading)]
Config = Annotated[options.GivenConfig, MadeFrom(OF_CONFIG, _config)]
Device = Annotated[Any, MadeFrom(OF_DEVICE, _device)]
Show = Annotated[Callable[..., None], MadeFrom(OF_OUTPUT, _shower)]
"""Takes a result, and the blocks that people get in its place."""
