"""`icon compare`: methods by class orders, into a folder that needs nothing else. And repeating such a folder."""

import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from icon_core.errors import IconError, plural
from icon_core.methods import METHODS
from icon_core.metrics import Floats, margin_over_runs_and_rows, row_shares
from icon_pipeline.cache.reader import Cache
from icon_pipeline.environment import explained, log
from icon_pipeline.io import read_json, results_folder, write_json
from icon_pipeline.migrations import COMPARISON
from icon_pipeline.options import plugin_file
from icon_pipeline.records import Frozen, differences
from icon_pipeline.runs.comparison_plan import PlannedGroup, method_of
from icon_pipeline.runs.config import ScenarioConfig, make_config, scenario_in, splits_read
from icon_pipeline.runs.folder import RUNS, EvaluatedOn, Results, RunHeader
from icon_pipeline.runs.store import Run
from icon_pipeline.runs.training import Trainer

ACCURACIES = ("avg_accuracy", "last_accuracy")
METRICS = (*ACCURACIES, "forgetting", "train_seconds", "state_bytes")
FEW_SHOT_METRICS = ("base_accuracy", "novel_accuracy", "harmonic_accuracy")
POINTS_THAT_AGREE = 0.25  # another processor rounds otherwise, and training makes more of that


class Spread(Frozen):
    mean: float
    std: float | None  # None of a single value
    values: list[int | float]

    @classmethod
    def of(cls, values: list[float]) -> Self:
        std = statistics.stdev(values) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), std=std, values=values)


class Difference(Frozen):
    mean: float
    interval: tuple[float, float] | None  # None with one order, which says nothing of how runs vary


class Differences(Frozen):
    avg_accuracy: Difference
    last_accuracy: Difference


class ComparedMethod(Frozen):
    method: str
    display_name: str | None = None
    upper_bound: bool
    avg_accuracy: Spread
    last_accuracy: Spread
    base_accuracy: Spread | None  # these three with `shots` alone
    novel_accuracy: Spread | None
    harmonic_accuracy: Spread | None
    forgetting: Spread
    train_seconds: Spread
    state_bytes: Spread
    difference: Differences | None  # None of the reference itself, and of a variant with other tasks
    devices: list[str]  # that its runs were timed on
    runs: list[str]  # relative to the comparison's folder


class ComparedGroup(Frozen):
    """The methods on one cache, under one protocol."""

    name: str
    cache: str
    seeds: list[int]
    reference: str
    methods: list[ComparedMethod]


class Comparison(Frozen):
    format: str
    version: int
    path: str
    command: str | None = None
    columns: list[str] | None = None  # that its tables are to show
    evaluated_on: EvaluatedOn
    groups: list[ComparedGroup]
    caveats: list[str]


class RunRecord(Frozen):
    """What a comparison's folder keeps of a run: all but its model and its rows."""

    header: RunHeader
    plugin_file: str | None
    results: Results
    answers: list[tuple[str, str, int]]  # a label, what it was taken for, and how often

    @classmethod
    def of(cls, run: Run) -> Self:
        pairs = Counter(zip(*run.labels_and_predictions(), strict=True))
        return cls(
            header=run.header.changed(cache_paths=[Path(run.header.cache_paths[-1]).name]),
            plugin_file=plugin_file(run.scenario.method),
            results=run.results().changed(run=run.path.name),
            answers=[(label, given, count) for (label, given), count in pairs.items()],
        )


class StoredComparison:
    def __init__(self, folder: Path) -> None:
        if not (folder / "comparison.json").is_file():
            raise IconError(f"{folder} is not the folder of a comparison. It has no comparison.json.")
        stored = read_json(folder / "comparison.json")
        version = COMPARISON.checked_version(stored.get("version"), folder)
        self.folder = folder
        with explained(f"read the comparison in {folder}", "It is damaged or was edited. Repeat its icon compare."):
            self.comparison = Comparison(**COMPARISON.migrated(version, stored)[0])
            links = [link for group in self.comparison.groups for method in group.methods for link in method.runs]
            self.records = {
                link: RunRecord(**stored["records"][link]) if "records" in stored else RunRecord.of(self._run(link))
                for link in links
            }

    def _run(self, link: str) -> Run:
        return Run((self.folder / link).resolve())

    def run(self, link: str) -> Run | None:
        """If it is still where it was."""
        with suppress(IconError):
            if (run := self._run(link)).results().counts == self.records[link].results.counts:
                return run
        return None


class ScoredRun(NamedTuple):
    path: Path
    record: RunRecord
    scenario: ScenarioConfig  # without its method
    shares: Floats  # of Avg and Last, for each test row or each group of them


def open_caches(paths: Sequence[Path]) -> list[Cache]:
    return [Cache(path) for path in {path.resolve(): path for path in paths}.values()]


def compare(
    planned: Sequence[PlannedGroup], device: torch.device, out: Path | None, runs: Path = RUNS, **noted: Any
) -> Comparison:
    """`noted` are further fields of the result."""
    caches = list(dict.fromkeys(group.cache.path.resolve() for group in planned))
    out = out or RUNS / f"compare-{'-'.join(path.stem for path in caches)[:200]}"
    with results_folder(out, "comparison"):
        scored = [_scored_runs(group, Trainer(group.cache, device, runs)) for group in planned]
        groups = [_group(group, own, out) for group, own in zip(planned, scored, strict=True)]
        firsts = [
            (f"{group.name}: " if len(caches) > 1 else "", orders[0].record.results)
            for group, own in zip(groups, scored, strict=True)
            for orders in own.values()
        ]
        comparison = Comparison(
            **COMPARISON.stamp,
            **noted,
            path=str(out),
            evaluated_on=firsts[0][1].evaluated_on,
            groups=groups,
            caveats=list(dict.fromkeys(where + text for where, one in firsts for text in one.feature_caveats)),
        )
        records = {_link(run, out): run.record.as_json() for own in scored for each in own.values() for run in each}
        write_json(out / "comparison.json", comparison.as_json() | {"records": records})
    return comparison


def _link(run: ScoredRun, out: Path) -> str:
    return Path(os.path.relpath(run.path.resolve(), out.resolve())).as_posix()


def _scored_runs(group: PlannedGroup, trainer: Trainer) -> dict[str, list[ScoredRun]]:
    scored = {variant: list[ScoredRun]() for variant in group.configs}
    # Orders outside, so that a machine whose speed drifts treats all methods alike.
    for configs in zip(*group.configs.values(), strict=True):
        for variant, config in zip(scored, configs, strict=True):
            scored[variant].append(run := _scored(trainer.train(config), group.cache))
            which = ", ".join(filter(None, (group.name, variant, f"seed {config.scenario.seed}")))
            results = run.record.results
            log.info(f"{which}: Avg {results.avg_accuracy:.2f}, Last {results.last_accuracy:.2f}")
    return scored


def _scored(run: Run, cache: Cache) -> ScoredRun:
    """A patient's rows are right or wrong together, so they count as one."""
    history = run.finished_history()
    rows = history.arrays["rows"]
    if not len(rows):
        raise IconError("There are no test rows to compare on. Use --validation 0.2.")
    groups = cache.groups(splits_read(run.scenario)[-1])
    units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]
    shares = np.stack(
        [np.bincount(units, column).astype(float) for column in row_shares(history.hits(), len(rows)).T], 1
    )
    return ScoredRun(run.path, RunRecord.of(run), run.scenario.model_copy(update={"method": ""}), shares)


def _group(planned: PlannedGroup, scored: dict[str, list[ScoredRun]], out: Path) -> ComparedGroup:
    reference = scored[planned.reference]
    methods = []
    for name, runs in scored.items():
        values = {key: [getattr(run.record.results, key) for run in runs] for key in (*METRICS, *FEW_SHOT_METRICS)}
        spreads: dict[str, Any] = {key: None if None in found else Spread.of(found) for key, found in values.items()}
        is_comparable = runs is not reference and runs[0].scenario == reference[0].scenario
        method = ComparedMethod(
            method=name,
            display_name=planned.display_names.get(name),
            upper_bound=runs[0].record.results.upper_bound,
            **spreads,
            difference=_differences(runs, reference) if is_comparable else None,
            devices=sorted({run.record.header.device for run in runs}),
            runs=[_link(run, out) for run in runs],
        )
        methods.append(method)
    seeds = [run.scenario.seed for run in reference]
    cache = str(planned.cache.path)
    return ComparedGroup(name=planned.name, cache=cache, seeds=seeds, reference=planned.reference, methods=methods)


def _differences(runs: list[ScoredRun], reference: list[ScoredRun]) -> Differences:
    by_row = np.array([own.shares - other.shares for own, other in zip(runs, reference, strict=True)])
    margins = margin_over_runs_and_rows(by_row).tolist() if len(runs) > 1 else [None, None]
    avg, last = (
        Difference(mean=mean, interval=None if margin is None else (mean - margin, mean + margin))
        for mean, margin in zip(by_row.sum(1).mean(0).tolist(), margins, strict=True)
    )
    return Differences(avg_accuracy=avg, last_accuracy=last)


class Repeated(Frozen):
    of: str
    agrees: bool
    largest_difference: float  # in points, of a method's mean Avg or Last
    where: str
    causes: list[str]  # what is not as it was then


def repeat(folder: Path, caches: list[Cache], device: torch.device, out: Path | None) -> tuple[Comparison, Repeated]:
    """Its runs are trained in the new folder, since finding the earlier ones would prove nothing."""
    stored = StoredComparison(folder)
    then = stored.comparison
    out = out or RUNS / f"repeat-{folder.resolve().name}"
    if out.resolve() == folder.resolve():
        raise IconError(f"The repeat would replace {folder}. Choose another --out.")
    planned = list(_planned_again(stored, caches))
    now = compare(planned, device, out, out / "runs", command=then.command, columns=then.columns)
    records = StoredComparison(out).records
    gaps = {}
    changed: list[str] = []
    for old_group, new_group in zip(then.groups, now.groups, strict=True):
        for old, new in zip(old_group.methods, new_group.methods, strict=True):
            name = ", ".join(filter(None, (old.method, old_group.name)))
            gaps[name] = max(abs(getattr(new, key).mean - getattr(old, key).mean) for key in ACCURACIES)
            changed += _changes(old.method, stored.records[old.runs[0]].header, records[new.runs[0]].header)
    gap, where = max((gap, name) for name, gap in gaps.items())
    found = {"agrees": gap <= POINTS_THAT_AGREE, "largest_difference": gap, "causes": list(dict.fromkeys(changed))}
    return now, Repeated.model_validate(found | {"of": str(folder), "where": where})


def _planned_again(stored: StoredComparison, caches: list[Cache]) -> Iterator[PlannedGroup]:
    """A cache is known by its fingerprint. One that was extracted again has another, and goes by its place."""
    paths = list(dict.fromkeys(group.cache for group in stored.comparison.groups))
    if len(caches) != len(paths):
        raise IconError(f"{stored.folder} has {plural(len(paths), 'cache')}. Give each, in order: {', '.join(paths)}.")
    for group in stored.comparison.groups:
        records = {method.method: [stored.records[link] for link in method.runs] for method in group.methods}
        for variant, (first, *_) in records.items():
            if method_of(variant) not in METHODS:
                raise IconError(f"{method_of(variant)} is a plugin. Add --plugin {first.plugin_file or 'FILE'}.")
        recipe = records[group.reference][0].header.recipe
        splits = splits_read(scenario_in(recipe.config))
        same = (cache for cache in caches if cache.fingerprint(splits) == recipe.cache_fingerprint)
        configs = {name: [make_config(one.header.recipe.config) for one in own] for name, own in records.items()}
        names = {method.method: method.display_name for method in group.methods if method.display_name}
        yield PlannedGroup(group.name, next(same, caches[paths.index(group.cache)]), configs, group.reference, names)


def _changes(variant: str, then: RunHeader, now: RunHeader) -> Iterator[str]:
    if then.recipe.cache_fingerprint != now.recipe.cache_fingerprint:
        yield f"the content of {now.cache_paths[0]}"
    if then.recipe.code != now.recipe.code:
        yield f"the code of {method_of(variant)}"
    yield from differences({"device": then.device, **then.versions}, {"device": now.device, **now.versions})
