"""The one validated config of a run: flat keys, from a TOML file, flags and `--set`."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, ValidationError, field_validator

from icon_core.errors import IconError, some, unknown
from icon_core.learner import Settings
from icon_core.methods import METHODS, method_named
from icon_pipeline.files import Json, read_lines, read_text

AnySettings = TypeVar("AnySettings", bound=Settings)


class ScenarioConfig(Settings):
    """The keys that every method shares."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    method: str = "icon"
    seed: int = Field(default=1993, ge=0, lt=2**32)
    tasks: int | None = Field(default=None, ge=1)
    first_task: int | None = Field(default=None, ge=1)
    task_sizes: list[Annotated[int, Field(ge=1)]] | None = None
    classes: list[str] | None = Field(default=None, min_length=1)
    order: Literal["seeded", "listed", "continual-clip"] | None = None
    split_by: Literal["class", "task"] | None = None
    validation: float = Field(default=0, ge=0, lt=1)

    @field_validator("task_sizes", "classes", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return split_list(str(value)) if isinstance(value, str | int) else value


@dataclass(frozen=True)
class Config:
    scenario: ScenarioConfig
    settings: Settings

    def flat(self) -> Json:
        return self.scenario.model_dump(mode="json") | self.settings.model_dump(mode="json")


def make_config(values: Mapping[str, Any], exemplars: int | None = None) -> Config:
    """`exemplars` is the dataset's protocol, which replaces a method's default memory size if it has one."""
    shared = {key: value for key, value in values.items() if key in ScenarioConfig.model_fields}
    own = {key: value for key, value in values.items() if key not in shared}
    scenario = validated(ScenarioConfig(), shared)
    method = method_named(scenario.method)
    for key in own.keys() - keys_of(scenario.method):
        if owners := [name for name in METHODS if key in keys_of(name)]:
            raise IconError(f"{scenario.method} has no setting {key!r}. It belongs to: {some(owners, 8)}.")
        raise unknown("config key", key, keys_of(scenario.method))
    if exemplars and getattr(method.defaults, "memory", 0) and not method.upper_bound:
        own.setdefault("memory", exemplars)
    return Config(scenario, validated(method.defaults, own))


def keys_of(method: str) -> set[str]:
    return {*ScenarioConfig.model_fields, *type(method_named(method).defaults).model_fields}


def validated(defaults: AnySettings, changes: Mapping[str, Any]) -> AnySettings:
    kind = type(defaults)
    for key in changes.keys() - kind.model_fields.keys():
        raise unknown("config key", key, kind.model_fields)
    try:
        return kind(**(defaults.model_dump() | dict(changes)))
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"{fault['loc'][0]} = {fault['input']!r}" if fault["loc"] else "config"
        raise IconError(f"Bad {where}: {fault['msg'].removeprefix('Value error, ')}.") from None


def read_config(path: Path) -> Json:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise IconError(f"{path} is not valid TOML: {error}.") from error
    for key, value in values.items():
        if isinstance(value, dict):
            raise IconError(f"{path} has a section [{key}]. Config keys stand at the top, with no sections.")
    return values


def parse_value(text: str) -> Any:
    """A TOML value, `none`, or else the text itself."""
    if text.strip().lower() in ("none", "null"):
        return None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
    return value if isinstance(value, int | float | str | list) else text.strip()


def split_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise IconError(f"Expected KEY=VALUE, and got {text!r}.")
    return key.strip(), value


def parse_assignments(texts: Iterable[str]) -> Json:
    return {key: parse_value(value) for key, value in map(split_assignment, texts)}


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def read_class_list(text: str) -> list[str]:
    """Names separated by commas, or a file with one on each line."""
    is_file = text.startswith("@") or text.lower().endswith(".txt")
    return read_lines(Path(text.removeprefix("@"))) if is_file else split_list(text)


def find_classes(wanted: Iterable[str], names: list[str]) -> list[int]:
    """Each item is a name, a position, or a range such as 0-49. Where names are numbers, numbers mean names."""
    index = {name: label for label, name in enumerate(names)}
    if not all(name.removeprefix("-").isdecimal() for name in names):
        index = {str(label): label for label in range(len(names))} | index
    labels: dict[int, None] = {}
    for item in wanted:
        span = None if item in index else re.fullmatch(r"(\d{1,9})-(\d{1,9})", item)
        if span and int(span[1]) > int(span[2]):
            raise IconError(f"The class range {item} runs backwards.")
        for name in map(str, range(int(span[1]), int(span[2]) + 1)) if span else [item]:
            if name not in index:
                raise unknown("class", name, names)
            if index[name] in labels:
                raise IconError(f"The class {names[index[name]]!r} is listed twice.")
            labels[index[name]] = None
    return list(labels)
