"""What `icon compare` is asked to run: from names such as `icon:kl_weight=0` to configs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from icon_core.errors import IconError, some, unknown
from icon_core.methods import METHODS, method_named
from icon_core.methods.baselines.prompts import PromptLearner
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import Config, ScenarioConfig, keys_of, make_config, scenario_keys
from icon_pipeline.config.parsing import parse_assignments
from icon_pipeline.environment.terminal import note
from icon_pipeline.runs.benchmarks import splits_by_column
from icon_pipeline.schema.runs import ConfigValues

ABLATIONS = (
    "icon:kl_weight=0",
    "icon:likelihood_epochs=0",
    "icon:flow_blocks=0:kl_weight=0",
    "icon:nce_head=false",
    "icon:likelihood_head=false",
    "icon:centre_head=false",
    "icon:statistical_replay=false:memory=2000",
    "icon:clusters=1",
    "icon:similarity=cosine",
    "icon:latent_dim=24",
    "icon:input_map=false",
    "icon:adjust_logits=false",
    "icon:fit_head_weights=false",
    "icon:memory=2000",
)
KEYS_OF_ALL_VARIANTS = {"method", "seed", "classes", "order", "validation"}
KEYS_OF_ALL_PROTOCOLS = {"method", "validation"}


@dataclass(frozen=True)
class ComparisonPlan:
    methods: Sequence[str] = ()  # each NAME or NAME:KEY=VALUE:…. By default all that fit a cache
    protocols: Sequence[str] = ()  # each KEY=VALUE:…, after a name if it is to have one
    orders: int = 3
    ablation: bool = False


@dataclass(frozen=True)
class PlannedGroup:
    name: str
    cache: Cache
    configs: dict[str, list[Config]]  # for each variant, one for each order


def planned_groups(caches: Sequence[Cache], plan: ComparisonPlan, values: ConfigValues) -> list[PlannedGroup]:
    """One for each cache and protocol, all validated. A key in `values` goes to every method that has it."""
    if plan.orders < 1:
        raise IconError("A comparison needs at least one order.")
    protocols = [_protocol(text) for text in dict.fromkeys(plan.protocols)] or [("", {})]
    names = cache_names([cache.path for cache in caches]) if len(caches) > 1 else [""]
    variants = [_variants(cache, plan, may_skip=any(one.text_aligned for one in caches)) for cache in caches]
    known = {key for own in variants for variant in own for key in keys_of(variant.split(":")[0])}
    if strangers := sorted(values.keys() - known):
        raise unknown("config key", strangers[0], known)
    return [
        PlannedGroup(
            ", ".join(filter(None, (name, protocol))),
            cache,
            {variant: _configs(cache, variant, plan.orders, values | keys) for variant in own},
        )
        for name, cache, own in zip(names, caches, variants, strict=True)
        for protocol, keys in protocols
    ]


def cache_names(paths: Sequence[Path]) -> list[str]:
    """The shortest that tell them apart."""
    stems = [path.resolve().stem for path in paths]
    is_clear = len(set(stems)) == len({path.resolve() for path in paths})
    return stems if is_clear else [str(path) for path in paths]


def _protocol(text: str) -> tuple[str, ConfigValues]:
    first, *rest = text.split(":")
    name, keys = (text, parse_assignments([first, *rest])) if "=" in first else (first, parse_assignments(rest))
    allowed = ScenarioConfig.model_fields.keys() - KEYS_OF_ALL_PROTOCOLS
    if strangers := sorted(keys.keys() - allowed):
        raise unknown("key of a protocol", strangers[0], allowed)
    if not keys:
        raise IconError(f"--protocol {text} sets no key. Write it as in 'B50 Inc10:first_task=50:increment=10'.")
    return name, keys


def _variants(cache: Cache, plan: ComparisonPlan, may_skip: bool) -> list[str]:
    usual = []
    if plan.ablation:
        usual = ["icon", *ABLATIONS, *(["icon:zero_shot_head=false"] if cache.text_aligned else [])]
    elif not plan.methods:
        usual = [name for name, method in METHODS.items() if not issubclass(method, PromptLearner)]
    variants = list(dict.fromkeys([*usual, *plan.methods]))
    unfit = [
        name for name in variants if method_named(name.split(":")[0]).needs_aligned_text and not cache.text_aligned
    ]
    if named := [name for name in unfit if name in plan.methods]:
        problem = f"{some(named)} needs class texts in the same space as the images, and {cache.path} has none"
        if not may_skip or unfit == variants:
            raise IconError(f"{problem}.")
        note(f"{problem}: its cells stay empty.")
    return [name for name in variants if name not in unfit]


def _configs(cache: Cache, variant: str, orders: int, values: ConfigValues) -> list[Config]:
    method, *assignments = variant.split(":")
    own = parse_assignments(assignments)
    if common := sorted(own.keys() & KEYS_OF_ALL_VARIANTS):
        raise IconError(f"{variant}: {common[0]} must be the same for all methods. Give it with --set.")
    # A config that names its method, as a sweep's does, must not retune the others.
    keys = keys_of(method) if values.get("method", method) == method else scenario_keys(method)
    chosen = {key: value for key, value in values.items() if key in keys} | own | {"method": method}
    first = make_config(chosen).scenario
    if orders > 1 and first.classes:
        chosen.setdefault("order", "seeded")
    if orders > 1 and "task_order" in scenario_keys(method) and splits_by_column(first, cache):
        chosen.setdefault("task_order", "seeded")
    return [make_config(chosen | {"seed": first.seed + order}, cache.exemplars) for order in range(orders)]
