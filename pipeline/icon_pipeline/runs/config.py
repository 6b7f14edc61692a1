"""The one validated config of a run, and the tasks that it makes of a cache."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import ConfigDict, Field, field_validator

from icon_core import scenarios
from icon_core.classifier import Benchmark
from icon_core.errors import IconError, plural, some, unknown
from icon_core.learner import Settings
from icon_core.methods import METHODS, method_named
from icon_core.scenarios import DEFAULT_SEED, DEFAULT_TASKS, Indices, Scenario
from icon_core.space import FeatureSpace
from icon_pipeline.cache.reader import TESTED, Cache, Rows
from icon_pipeline.data.published import CIFAR100_NAMES, CONTINUAL_CLIP_ORDER
from icon_pipeline.data.table import TEST_COPY
from icon_pipeline.devices import learning_device
from icon_pipeline.environment import log
from icon_pipeline.options import find_classes, split_list
from icon_pipeline.records import ConfigValues, validated

VALIDATION_SEED = 0  # one split for every class order and method, so that their results pair up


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
    blurry: float | None = Field(default=None, ge=0, lt=1)
    blurry_test: Literal["all", "main"] = "all"
    task_order: Literal["listed", "seeded"] = "listed"

    @field_validator("imbalance")
    @classmethod
    def _as_ratio(cls, value: float | None) -> float | None:
        """Papers write it both ways."""
        return value and min(value, 1 / value)

    @field_validator("task_sizes", "classes", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return split_list(str(value)) if isinstance(value, str | int) else value


SCENARIO_KEYS = frozenset(ScenarioConfig.model_fields)


class Config(NamedTuple):
    scenario: ScenarioConfig
    settings: Settings

    def flat(self) -> ConfigValues:
        return self.scenario.model_dump(mode="json") | self.settings.model_dump(mode="json")


def make_config(values: Mapping[str, Any], exemplars: int | None = None) -> Config:
    """`exemplars` is the dataset's protocol, which replaces a method's default memory size if it has one."""
    scenario = scenario_in(values)
    method = method_named(scenario.method)
    own = {key: value for key, value in values.items() if key not in SCENARIO_KEYS}
    if shadowing := sorted(type(method.defaults).model_fields.keys() & SCENARIO_KEYS):
        raise IconError(f"{scenario.method} has the setting {some(shadowing)}, a key of the scenario. Rename it.")
    if strangers := sorted(own.keys() - keys_of(scenario.method)):
        key = strangers[0]
        if owners := [name for name in METHODS if key in keys_of(name)]:
            raise IconError(f"{scenario.method} has no setting {key!r}. It belongs to: {some(owners, 8)}.")
        raise unknown("config key", key, keys_of(scenario.method))
    if exemplars and getattr(method.defaults, "memory", 0) and not method.upper_bound:
        own.setdefault("memory", exemplars)
    return Config(scenario, validated(method.defaults, own))


def scenario_in(values: Mapping[str, Any]) -> ScenarioConfig:
    return validated(ScenarioConfig(), {key: value for key, value in values.items() if key in SCENARIO_KEYS})


def keys_of(method: str) -> set[str]:
    return {*SCENARIO_KEYS, *type(method_named(method).defaults).model_fields}


@dataclass(frozen=True)
class CachedBenchmark(Benchmark):
    class_names: list[str]  # in the order of arrival
    task_names: list[str] | None
    train: Rows
    test: Rows


def splits_read(config: ScenarioConfig) -> tuple[str, ...]:
    return ("train",) if config.validation else TESTED


def require_classes(cache: Cache) -> None:
    if not cache.class_names:
        raise IconError(f"{cache.path} has no labelled image yet. icon review {cache.path} --pick 50 helps with that.")


def note_test_copies(cache: Cache) -> None:
    if copies := sum(row.reason == TEST_COPY for row in cache.set_aside()):
        log.info(f"Left out of the scores: {plural(copies, 'test image')} that the training split has too.")


def feature_space(cache: Cache) -> FeatureSpace:
    text_dimensions = 0 if cache.text_embeddings is None else cache.text_embeddings.shape[1]
    return FeatureSpace(cache.dimensions, text_dimensions, cache.text_aligned, cache.inner_dimensions)


def load_benchmark(cache: Cache, config: ScenarioConfig, device: torch.device) -> CachedBenchmark:
    """With `validation` set, the rows to test on are cut from the training split, and the test split stays shut."""
    if cache.has_tags:
        raise IconError(f"This command is for one label an image, and {cache.path} has tags. icon train takes those.")
    train = cache.load("train")
    require_classes(cache)
    test = train if config.validation else cache.load("test")
    if not config.validation:
        note_test_copies(cache)
    train_labels = train.labels
    test_labels = test.labels
    if config.validation:
        held = scenarios.hold_out(train.labels, config.validation, VALIDATION_SEED, train.tuned_on, train.groups)
        train_labels = np.where(held, -1, train.labels)
        test_labels = np.where(held, train.labels, -1)
    adaptation = cache.description.adapted
    adapted = {label for label, name in enumerate(cache.class_names) if adaptation and name in adaptation.classes}
    order = class_order(config, cache.class_names, adapted)
    if empty := np.setdiff1d(order, train_labels).tolist():
        names = some(cache.class_names[label] for label in empty)
        raise IconError(f"{cache.path} has no training rows of {names}. Leave such classes out with --classes.")
    task_names = None
    if splits_by_column(config, cache):
        assert train.tasks is not None and test.tasks is not None
        task_names = list(dict.fromkeys(np.array(train.tasks)[np.isin(train_labels, order)].tolist()))
        if unlearned := set(np.array(test.tasks)[np.isin(test_labels, order)].tolist()) - set(task_names):
            raise IconError(f"The tasks {some(sorted(unlearned))} have only test rows. Set split_by=class.")
        if config.task_order == "seeded":
            shuffled = [task_names[task] for task in scenarios.seeded_order(range(len(task_names)), config.seed)]
            task_names = sorted(shuffled, key=lambda task: not adaptation or task != adaptation.task)
        scenario = scenarios.by_task_column(order, task_names, (train_labels, train.tasks), (test_labels, test.tasks))
    else:
        leading = len(list(takewhile(adapted.__contains__, order)))
        scenario = scenarios.by_class(order, task_sizes(config, len(order), leading), train_labels, test_labels)
    scenario = _under_protocols(scenario, config, train)

    device = learning_device(device)
    train_features = torch.from_numpy(train.features).to(device)
    texts = cache.text_embeddings
    return CachedBenchmark(
        scenario,
        train_features,
        _positions(scenario, train.labels, device),
        train_features if test is train else torch.from_numpy(test.features).to(device),
        _positions(scenario, test.labels, device),
        None if texts is None else torch.from_numpy(texts[scenario.class_order]).to(device),
        [cache.class_names[label] for label in scenario.class_order],
        task_names,
        train,
        test,
        tuned_on=None if train.tuned_on is None else torch.from_numpy(train.tuned_on),
        groups=None if train.groups is None else torch.from_numpy(train.groups),
    )


def class_order(config: ScenarioConfig, names: list[str], adapted: Collection[int] = ()) -> list[int]:
    """A seeded order begins with the classes that the backbone was `adapted` on. Any other is kept as it is."""
    labels = find_classes(config.classes, names) if config.classes else list(range(len(names)))
    order = config.order or ("listed" if config.classes else "seeded")
    if order == "continual-clip":
        if names != CIFAR100_NAMES:
            raise IconError("The order continual-clip is for CIFAR-100, and this cache has other classes.")
        return [label for label in CONTINUAL_CLIP_ORDER if label in labels]
    if order == "listed":
        return labels
    return sorted(scenarios.seeded_order(labels, config.seed), key=lambda label: label not in adapted)


def _under_protocols(scenario: Scenario, config: ScenarioConfig, train: Rows) -> Scenario:
    random = np.random.default_rng(config.seed)
    if config.imbalance:
        scenario = scenarios.long_tailed(scenario, train.labels, config.imbalance, config.tail == "shuffled", random)
    if config.shots:
        scenario = scenarios.few_shot(scenario, train.labels, config.shots, random)
    if config.blurry:
        scenario = scenarios.blurred(scenario, train.labels, config.blurry, random, pinned=train.tuned_on)
        scenario = replace(scenario, tests_all_tasks=config.blurry_test == "all")
    return scenario


def splits_by_column(config: ScenarioConfig, cache: Cache) -> bool:
    has_tasks = cache.table("train").has("task")
    sized = bool(config.tasks or config.first_task or config.task_sizes or config.increment)
    if config.split_by == "task" and not has_tasks:
        raise IconError("split_by=task needs a cache with tasks: from --domains, a task column or a task array.")
    if config.split_by == "task" and sized:
        raise IconError("With split_by=task the cache sets the tasks. Drop the keys that give their number or sizes.")
    return has_tasks and config.split_by != "class" and not sized


def task_sizes(config: ScenarioConfig, classes: int, leading: int) -> list[int]:
    """The first task grows to hold the `leading` classes, where the config leaves room for that."""
    if config.task_sizes:
        if config.first_task or config.increment or config.tasks not in (None, len(config.task_sizes)):
            raise IconError("task_sizes sets every task. Drop tasks, first_task and increment.")
        return config.task_sizes
    if config.increment:
        first = config.first_task or (leading if leading > config.increment else None)
        found = scenarios.incremental_sizes(classes, config.increment, first)
        if config.tasks not in (None, len(found)):
            made = plural(len(found), "task")
            raise IconError(f"increment={config.increment} makes {made}, not {config.tasks}. Drop tasks.")
        return found

    def sizes(first_task: int | None) -> list[int]:
        most = max(1, classes + 1 - (first_task or 1))
        return scenarios.task_sizes(classes, config.tasks or min(DEFAULT_TASKS, most), first_task)

    usual = sizes(config.first_task)
    can_grow = not config.first_task and (config.tasks or 1) - 1 <= classes - leading
    return sizes(leading) if can_grow and leading > usual[0] else usual


def _positions(scenario: Scenario, labels: Indices, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(scenario.positions(labels)).to(device)
