"""What `icon compare` is to run: for each cache and protocol, each method's config in each class order."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from icon_core.errors import IconError, some, unknown
from icon_core.methods import METHODS, method_named
from icon_core.methods.baselines.prompts import PromptLearner
from icon_pipeline.cache.reader import Cache
from icon_pipeline.environment import log
from icon_pipeline.options import GivenConfig, parse_assignments
from icon_pipeline.records import ConfigValues
from icon_pipeline.runs.config import SCENARIO_KEYS, Config, keys_of, make_config, splits_by_column

FLOW_ABLATIONS = ("kl_weight=0", "likelihood_epochs=0", "flow_blocks=0:kl_weight=0")
ABLATIONS = {
    "icon-paper": FLOW_ABLATIONS,
    "icon": (
        *FLOW_ABLATIONS,
        "nce_head=false",
        "likelihood_head=false",
        "centre_head=false",
        "statistical_replay=false:memory=2000",
        "clusters=1",
        "similarity=cosine",
        "latent_dim=24",
        "input_map=false",
        "adjust_logits=false",
        "fit_head_weights=false",
        "memory=2000",
        "zero_shot_head=false",
    ),
}
KEYS_OF_ALL_VARIANTS = {"method", "seed", "classes", "order", "validation"}
KEYS_OF_ALL_PROTOCOLS = {"method", "validation"}


class PlannedGroup(NamedTuple):
    name: str
    cache: Cache
    configs: dict[str, list[Config]]  # for each variant, one for each order
    reference: str
    display_names: Mapping[str, str]


def method_of(variant: str) -> str:
    return variant.partition(":")[0]


class ComparisonPlan:
    """Each of `methods` is a variant, as NAME or NAME:KEY=VALUE:…, after SHOWN= if it is to have a display name."""

    def __init__(self, methods: Sequence[str], config: GivenConfig, orders: int, reference: str | None) -> None:
        if orders < 1:
            raise IconError("A comparison needs at least one order.")
        named = [text.split("=", 1) if "=" in method_of(text) else ["", text] for text in methods]
        self.display_names = {variant.strip(): name.strip() for name, variant in named if name}
        by_name = {name: variant for variant, name in self.display_names.items()}
        if len(by_name) < sum(bool(name) for name, _ in named):
            raise IconError("Give each method one display name of its own.")
        self.reference = by_name.get(reference, reference) if reference else None
        self.named = [variant.strip() for _, variant in named]
        self.config = config
        self.orders = orders

    def groups(self, caches: Sequence[Cache], protocols: Sequence[str], ablation: bool) -> list[PlannedGroup]:
        """One for each cache and protocol, all validated. A protocol is KEY=VALUE:…, after a name if it has one."""
        names = cache_names([cache.path for cache in caches]) if len(caches) > 1 else [""]
        may_skip = any(cache.text_aligned for cache in caches)
        variants = [self._fitting(cache, self._variants(cache, ablation), may_skip) for cache in caches]
        self._require_all_used({method_of(variant) for own in variants for variant in own})
        groups = []
        columns = [_protocol(text) for text in dict.fromkeys(protocols)] or [("", {})]
        for (name, cache, own), (protocol, keys) in product(zip(names, caches, variants, strict=True), columns):
            configs = {variant: self._configs(cache, variant, keys) for variant in own}
            title = ", ".join(filter(None, (name, protocol)))
            groups.append(PlannedGroup(title, cache, configs, self._subject(own), self.display_names))
        return groups

    def _subject(self, variants: Sequence[str]) -> str:
        return next(one for one in (self.reference, "icon", variants[0]) if one and one in variants)

    def _variants(self, cache: Cache, ablation: bool) -> list[str]:
        quick = [name for name, kind in METHODS.items() if not issubclass(kind, PromptLearner)]
        usual = [self.reference or "icon"] if ablation else quick
        listed = [*(self.named or usual), *filter(None, [self.reference])]
        if ablation:
            subject = self._subject(listed)
            listed = [subject, *(f"{subject}:{change}" for change in self._ablations(cache, subject)), *listed]
        return list(dict.fromkeys(listed))

    def _ablations(self, cache: Cache, variant: str) -> list[str]:
        """Of a method that has no list, each switch that is on."""
        settings = self._configs(cache, variant, {})[0].settings
        switches = [f"{key}=false" for key, value in settings if value is True]
        if not (changes := ABLATIONS.get(method_of(variant), switches)):
            raise IconError(
                f"{variant} has no setting that is true, so --ablation has nothing to switch off.\n"
                f"List its variants in --methods, as {method_of(variant)}:KEY=VALUE."
            )
        return [change for change in changes if cache.text_aligned or change != "zero_shot_head=false"]

    def _fitting(self, cache: Cache, variants: list[str], may_skip: bool) -> list[str]:
        unfit = [one for one in variants if method_named(method_of(one)).needs_aligned_text and not cache.text_aligned]
        if named := [one for one in unfit if one in (*self.named, self.reference)]:
            problem = f"{some(named)} needs class texts in the same space as the images, and {cache.path} has none"
            if not may_skip or unfit == variants or self.reference in named:
                raise IconError(f"{problem}.")
            log.info(f"{problem}: its cells stay empty.")
        return [one for one in variants if one not in unfit]

    def _require_all_used(self, methods: set[str]) -> None:
        for path, values in self.config.files.items():
            if "method" in values and values["method"] not in methods:
                raise IconError(f"{path} is for {values['method']}, which is not compared. Add it to --methods.")
        for values in (*self.config.files.values(), self.config.overrides):
            known = {key for method in methods if values.get("method", method) == method for key in keys_of(method)}
            if strangers := sorted(values.keys() - known):
                raise unknown("config key", strangers[0], known)

    def _configs(self, cache: Cache, variant: str, protocol: ConfigValues) -> list[Config]:
        method, *assignments = variant.split(":")
        own = parse_assignments(assignments)
        if common := sorted(own.keys() & KEYS_OF_ALL_VARIANTS):
            raise IconError(f"{variant}: {common[0]} must be the same for all methods. Give it with --set.")

        def share(values: ConfigValues) -> ConfigValues:
            """A config that names its method, as a sweep's does, must not retune the others."""
            keys = keys_of(method) if values.get("method", method) == method else SCENARIO_KEYS
            return {key: value for key, value in values.items() if key in keys and key != "method"}

        chosen = self.config.merged(share) | protocol | own | {"method": method}
        first = make_config(chosen).scenario
        if self.orders > 1 and first.classes:
            chosen.setdefault("order", "seeded")
        if self.orders > 1 and splits_by_column(first, cache):
            chosen.setdefault("task_order", "seeded")
        seeds = range(first.seed, first.seed + self.orders)
        return [make_config(chosen | {"seed": seed}, cache.header.exemplars) for seed in seeds]


def cache_names(paths: Sequence[Path]) -> list[str]:
    """The shortest that tell them apart."""
    stems = [path.resolve().stem for path in paths]
    is_clear = len(set(stems)) == len({path.resolve() for path in paths})
    return stems if is_clear else [str(path) for path in paths]


def _protocol(text: str) -> tuple[str, ConfigValues]:
    first, *rest = text.split(":")
    name, keys = (text, parse_assignments([first, *rest])) if "=" in first else (first, parse_assignments(rest))
    allowed = SCENARIO_KEYS - KEYS_OF_ALL_PROTOCOLS
    if strangers := sorted(keys.keys() - allowed):
        raise unknown("key of a protocol", strangers[0], allowed)
    if not keys:
        raise IconError(f"--protocol {text} sets no key. Write it as in 'B50 Inc10:first_task=50:increment=10'.")
    return name, keys
