"""Flags that several commands share."""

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
Plugins = Annotated[list[Path] | None, Option("--plugin", help="A Python file that registers a method of yours.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A run or an exported model.")]

Method = Annotated[str | None, Option(help="The learner: icon (the default), icon-paper or a baseline.")]
Tasks = Annotated[int | None, Option(help="The number of tasks. By default 10, or the manifest's task column.")]
FirstTask = Annotated[int | None, Option(help="Classes in the first task, which counts as one of --tasks.")]
Seed = Annotated[int | None, Option(help="Seeds the class order and the learner. By default 1993.")]
Classes = Annotated[str | None, Option(help="Only these classes, in this order: cat,dog or 0-49 or a .txt file.")]
Order = Annotated[str | None, Option(help="The class order: seeded, listed or continual-clip.")]
Validation = Annotated[float | None, Option(help="Score on this share of the training rows, not on the test split.")]
ConfigFile = Annotated[Path | None, Option("--config", help="A TOML file of config keys.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeatable.")]


def config_values(file: Path | None, assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The file, overruled by the flags, overruled by `--set`."""
    from icon_pipeline.config.parsing import parse_assignments, read_class_list, read_config

    if flags.get("classes") is not None:
        flags["classes"] = read_class_list(flags["classes"])
    given = {key: value for key, value in flags.items() if value is not None}
    return (read_config(file) if file else {}) | given | parse_assignments(assignments or ())
