"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
CachePath = Annotated[Path, Option("--cache", help="A cache from icon extract or icon import.")]
MovedCache = Annotated[Path | None, Option("--cache", help="Where the run's cache is now, if it has moved.")]
Weights = Annotated[Path | None, Option(help="A local file with the backbone's weights.")]
MovedBackbone = Annotated[
    str | None, Option("--backbone", help="The SPEC of the model's backbone, if its folder has moved.")
]
Strict = Annotated[bool, Option("--strict", help="Stop at an unreadable image instead of leaving it out.")]
Root = Annotated[Path | None, Option(help="The folder that a manifest's paths lead from.")]
Layout = Annotated[
    str, Option(help="What names the classes: the top folders, the innermost (leaves), tables, or auto.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=NAME", help="A manifest's path, label, split or task column. Repeatable."),
]
ClassNames = Annotated[
    Path | None, Option(help="A file with a name for each label: one on each line, in order, or beside its label.")
]
Plugins = Annotated[list[Path] | None, Option("--plugin", help="A Python file that registers a method of yours.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A run or an exported model.")]

Method = Annotated[str | None, Option(help="The learner: icon (the default), icon-paper or a baseline.")]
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


def configurable(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the scenario's flags, `--config` and `--set`, in the place of its parameter `values`."""
    hints: dict[str, Any] = {
        key: Annotated[kind | None, Option(help=text, rich_help_panel="Tasks")]
        for key, (kind, text) in SCENARIO_FLAGS.items()
    }
    hints["config"] = Annotated[Path | None, Option(help="A TOML file of config keys.")]
    hints["assignments"] = Assignments

    @functools.wraps(command)
    def configured(**given: Any) -> None:
        flags = {key: given.pop(key) for key in hints} | {"method": given.get("method")}
        command(values=_config_values(flags.pop("config"), flags.pop("assignments"), flags), **given)

    by_name = inspect.Parameter.KEYWORD_ONLY
    own = [one.replace(kind=by_name) for one in inspect.signature(command).parameters.values() if one.name != "values"]
    added = [inspect.Parameter(key, by_name, default=None, annotation=hint) for key, hint in hints.items()]
    configured.__dict__["__signature__"] = inspect.Signature([*own, *added])
    return configured


def _config_values(file: Path | None, assignments: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The file, overruled by the flags, overruled by `--set`."""
    from icon_pipeline.config.parsing import parse_assignments, read_class_list, read_config

    if flags["classes"] is not None:
        flags["classes"] = read_class_list(flags["classes"])
    given = {key: value for key, value in flags.items() if value is not None}
    return (read_config(file) if file else {}) | given | parse_assignments(assignments or ())
