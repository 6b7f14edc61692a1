"""The one validated config of a run: the scenario's keys and the method's, side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from icon_core.errors import IconError, some, unknown
from icon_core.learner import Settings
from icon_core.methods import METHODS, method_named
from icon_core.scenarios import DEFAULT_SEED
from icon_pipeline.config.parsing import split_list
from icon_pipeline.config.validation import validated
from icon_pipeline.schema.runs import ConfigValues

# A plugin's setting of one of these names is older than the key, and keeps its meaning.
YIELDING_KEYS = frozenset({"increment", "shots", "imbalance", "tail", "blurry", "task_order"})


class ScenarioConfig(Settings):
    """The keys that every method shares."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    method: str = "icon"
    seed: int = Field(default=DEFAULT_SEED, ge=0, lt=2**32)
    tasks: int | None = Field(default=None, ge=1)
    first_task: int | None = Field(default=None, ge=1)
    task_sizes: list[Annotated[int, Field(ge=1)]] | None = None
    classes: list[str] | None = Field(default=None, min_length=1)
    order: Literal["seeded", "listed", "continual-clip"] | None = None
    split_by: Literal["class", "task"] | None = None
    validation: float = Field(default=0, ge=0, lt=1)
    increment: int | None = Field(default=None, ge=1)
    shots: int | None = Field(default=None, ge=1)
    imbalance: float | None = Field(default=None, gt=0)
    tail: Literal["shuffled", "ordered"] = "shuffled"
    blurry: float | None = Field(default=None, ge=0, lt=100)
    task_order: Literal["listed", "seeded"] = "listed"

    @field_validator("imbalance")
    @classmethod
    def _as_ratio(cls, value: float | None) -> float | None:
        """Papers write it both ways."""
        return value and min(value, 1 / value)

    @field_validator("blurry")
    @classmethod
    def _as_share(cls, value: float | None) -> float | None:
        return value / 100 if value and value >= 1 else value or None

    @field_validator("task_sizes", "classes", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return split_list(str(value)) if isinstance(value, str | int) else value


@dataclass(frozen=True)
class Config:
    scenario: ScenarioConfig
    settings: Settings

    def flat(self) -> ConfigValues:
        return self.scenario.model_dump(mode="json") | self.settings.model_dump(mode="json")


def make_config(values: Mapping[str, Any], exemplars: int | None = None) -> Config:
    """`exemplars` is the dataset's protocol, which replaces a method's default memory size if it has one."""
    scenario = scenario_in(values)
    method = method_named(scenario.method)
    own = {key: value for key, value in values.items() if key not in scenario_keys(scenario.method)}
    if shadowing := sorted(type(method.defaults).model_fields.keys() & scenario_keys(scenario.method)):
        raise IconError(
            f"{scenario.method} has a setting called {some(shadowing)}, which is a key of the scenario. Rename it."
        )
    if strangers := sorted(own.keys() - keys_of(scenario.method)):
        key = strangers[0]
        if owners := [name for name in METHODS if key in keys_of(name)]:
            raise IconError(f"{scenario.method} has no setting {key!r}. It belongs to: {some(owners, 8)}.")
        raise unknown("config key", key, keys_of(scenario.method))
    if exemplars and getattr(method.defaults, "memory", 0) and not method.upper_bound:
        own.setdefault("memory", exemplars)
    return Config(scenario, validated(method.defaults, own))


def scenario_in(values: Mapping[str, Any]) -> ScenarioConfig:
    shared = scenario_keys(str(values.get("method", "icon")))
    return validated(ScenarioConfig(), {key: value for key, value in values.items() if key in shared})


def scenario_keys(method: str) -> set[str]:
    """Without the method's code, none that it might have taken for itself."""
    own = type(METHODS[method].defaults).model_fields.keys() if method in METHODS else YIELDING_KEYS
    return set(ScenarioConfig.model_fields) - (YIELDING_KEYS & own)


def keys_of(method: str) -> set[str]:
    return {*ScenarioConfig.model_fields, *type(method_named(method).defaults).model_fields}
