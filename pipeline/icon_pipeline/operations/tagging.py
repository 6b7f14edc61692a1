"""`icon train`, `evaluate` and `learn`, for tags."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icon_core import metrics
from icon_core.errors import HeldBack, IconError, some
from icon_core.learner import Settings
from icon_core.scenarios import Indices, dealt_by_tags
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.data.tags import ABSENT, NO_TAG
from icon_pipeline.io import Json, sole_writer, write_json
from icon_pipeline.model.ledger import NONE, source_of
from icon_pipeline.model.records import Source, step_now
from icon_pipeline.model.tags import TagModel
from icon_pipeline.operations.evaluation import OldClasses, unseen_rows
from icon_pipeline.operations.prediction import LabelledSource
from icon_pipeline.options import find_classes
from icon_pipeline.records import Frozen
from icon_pipeline.runs import config as configs
from icon_pipeline.runs.folder import RUNS, History, Tally
from icon_pipeline.runs.store import Run, default_folder, existing_run, recipe_of

SIZE_KEYS = {"tasks", "first_task", "task_sizes", "increment"}
KEYS = SIZE_KEYS | {"method", "seed", "classes", "order", "split_by", "validation"}
FEWEST_TO_DOUBT = 5  # images with a tag, and as many without
CLEARLY_REVERSED = 0.3  # the lead in mean probability of those without


class TagScores(Frozen):
    images: int  # that have it
    average_precision: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    threshold: float


class TagAssessment(Frozen):
    """Shares are in percent. A mean is over the tags that some test image has, and None without any."""

    model: str
    method: str
    images: int
    map: float | None
    interval: tuple[float, float] | None  # 95%
    class_f1: float | None
    overall_f1: float | None
    calibration_error: float | None
    per_tag: dict[str, TagScores]
    already_learned: int = 0
    old_classes: OldClasses | None = None  # the mAP of an older model's tags

    @classmethod
    def of(cls, path: Path, model: TagModel, rows: Rows) -> "TagAssessment":
        probabilities, passes = model.answers_to(rows.features)
        marks = model.marks_in(rows)
        asked = marks >= 0
        hits, given, present = (passes & (marks == 1)).sum(0), (passes & asked).sum(0), (marks == 1).sum(0)
        precisions = metrics.precision_shares(probabilities, marks).sum(0)
        per_tag = {
            name: TagScores(
                images=(n := int(present[at])),
                average_precision=precisions[at] if n else None,
                precision=metrics.percent(hits[at], given[at]),
                recall=metrics.percent(hits[at], n),
                f1=metrics.percent(2 * hits[at], given[at] + n) if n else None,
                threshold=float(model.learner.calibration[2, at]),
            )
            for at, name in enumerate(model.class_names)
        }
        return cls(
            model=str(path),
            method=model.method,
            images=len(marks),
            map=metrics.mean_average_precision(probabilities, marks),
            interval=metrics.map_interval(probabilities, marks, rows.groups) if present.any() else None,
            class_f1=metrics.mean_of([one.f1 for one in per_tag.values()]),
            overall_f1=metrics.percent(2 * hits.sum(), given.sum() + present.sum()),
            calibration_error=metrics.calibration_error(probabilities[asked], marks[asked] == 1)
            if asked.any()
            else None,
            per_tag=per_tag,
        )


class TagResults(TagAssessment):
    run: str
    upper_bound: bool
    evaluated_on: str
    avg_map: float | None
    last_map: float | None
    step_maps: list[float | None]  # of the tags so far, on all test rows
    task_classes: list[list[str]]
    state_bytes: int
    train_seconds: float


def results_of(run: Run) -> TagResults:
    return TagResults(**run.checkpoint[1]["tags"] | {"run": str(run.path), "model": str(run.path)})


def assess_tags(path: Path, model: TagModel, older: Any, labelled: LabelledSource) -> TagAssessment:
    (rows, *earlier), left_out = unseen_rows(*((one, labelled.to_test(one)) for one in (model, older) if one))
    if not (model.marks_in(rows) == 1).any():
        raise IconError(f"No test image has any of the model's tags. Give --dataset some of {some(model.class_names)}.")
    found = TagAssessment.of(path, model, rows).changed(already_learned=left_out)
    if not (older and (tested := ((marks := older.marks_in(earlier[0])) == 1).any(0)).any()):
        return found
    columns = dict(zip(model.class_names, model.answers_to(rows.features)[0].T, strict=True))
    now = np.stack([columns.get(name, 0 * marks[:, 0]) for name in model.names_for(older.class_names, NONE, NONE)], 1)
    both = older.answers_to(earlier[0].features)[0], now
    before, after = (metrics.precision_shares(one, marks)[:, tested].mean(1) for one in both)
    low, high = metrics.bootstrap_interval(after - before - (after - before).mean()) + (after - before).sum()
    return found.changed(
        old_classes=OldClasses(images=len(marks), before=before.sum(), after=after.sum(), interval=(low, high))
    )


def train_tags(cache: Cache, values: Mapping[str, Any], out: Path | None, runs: Path = RUNS) -> Run:
    """It takes seconds, so only the end is stored."""
    if strangers := sorted(values.keys() - KEYS):
        raise IconError(f"{strangers[0]} is not for tags. These keys are: {some(sorted(KEYS), 20)}.")
    config = configs.scenario_in(values)
    model = TagModel(config.method, Settings(), configs.feature_space(cache), config.seed, torch.device("cpu"))
    model.take_features_of(cache.description, cache.backbone_update)
    recipe = recipe_of(cache, configs.Config(config, Settings()))
    learner = model.learner
    recipe = recipe.changed(config=recipe.config | {"tags_revision": learner.revision}, upper_bound=learner.upper_bound)
    out = out or default_folder(runs, cache, recipe)
    with sole_writer(out):
        if (run := existing_run(out, recipe)) and run.checkpoint_path.exists():
            return run
        train = cache.load("train")
        shares = [1 - config.validation, config.validation][: 1 + bool(config.validation)]
        held = dealt_by_tags(train.labels, shares, configs.VALIDATION_SEED, train.groups) > 0
        test = train.only(held) if config.validation else cache.load("test")
        maps, arrivals, seconds = [], [], []
        for rows in _tasks(cache, config, train, np.flatnonzero(~held)):
            start, known = time.perf_counter(), model.class_count
            model.learn_tags(rows, source_of(cache), is_a_part=True)
            seconds.append(time.perf_counter() - start)
            arrivals.append(model.class_names[known:])
            maps.append(metrics.mean_average_precision(model.answers_to(test.features)[0], model.marks_in(test)))
        model.reserve(cache.test_digests())
        model.record(step_now("train", len(model.ledger.digests), model.class_names))
        results = TagResults(
            **dict(TagAssessment.of(out, model, test)),
            run=str(out),
            upper_bound=learner.upper_bound,
            evaluated_on="validation" if config.validation else "test",
            avg_map=metrics.mean_of(maps),
            last_map=maps[-1],
            step_maps=maps,
            task_classes=arrivals,
            state_bytes=model.state_bytes,
            train_seconds=sum(seconds),
        ).as_json()
        run = run or Run.create(out, recipe, cache, model.device)
        write_json(out / "results.json", results)
        run.save(model, History(Tally([], [model.class_count], None, [0], [[0]], tags=results)))
    return run


def _tasks(cache: Cache, config: configs.ScenarioConfig, train: Rows, rows: Indices) -> Iterator[Rows]:
    """Unless the cache has tasks, both the tags and the images are dealt, so no answer or image comes twice."""
    is_sized = any(getattr(config, key) for key in SIZE_KEYS)
    order = configs.class_order(
        config.model_copy(update={"order": config.order or (None if is_sized else "listed")}), cache.class_names
    )
    order = [tag for tag in order if (train.labels[rows, tag] >= 0).any()]
    if configs.splits_by_column(config, cache):
        column = np.array(train.tasks)[rows]
        tasks = [(rows[column == name], order) for name in dict.fromkeys(column)]
    else:
        sizes = configs.task_sizes(config, len(order), 0) if is_sized else [len(order)]
        groups = None if train.groups is None else train.groups[rows]
        parts = dealt_by_tags(train.labels[rows], np.divide(sizes, sum(sizes)).tolist(), config.seed, groups)
        tasks = [(rows[parts == at], tags.tolist()) for at, tags in enumerate(np.split(order, np.cumsum(sizes)[:-1]))]
        if not all((train.labels[own][:, tags] >= 0).any() for own, tags in tasks):
            raise IconError("A task would have no image for which its tags were asked. Lower --tasks.")
    return (only_tags(train.only(own), tags) for own, tags in tasks)


def only_tags(rows: Rows, tags: Sequence[int]) -> Rows:
    texts = None if rows.texts is None else rows.texts[tags]
    return replace(rows, labels=rows.labels[:, tags], class_names=[rows.class_names[tag] for tag in tags], texts=texts)


def learn_tags(
    model: TagModel, labelled: LabelledSource, classes: Any, sync: bool, force: bool
) -> tuple[Json, Indices]:
    """What `Learned` says of the batch, and the images that it has withdrawn."""
    learner = model.ridge
    rows = labelled.to_learn(model)
    if classes:
        rows = only_tags(rows, find_classes(classes, rows.class_names))
        model.ledger = model.ledger.with_edits({name: name for name in _dropped(model, rows)})
    digests = np.asarray(rows.digests)
    cache = Cache(labelled.cache) if labelled.cache else None
    source = model.ledger.recognised(source_of(cache), digests) if cache else Source()
    own = model.ledger.digests[model.ledger.are_from(source)] if cache else NONE
    is_tested = np.isin(digests, model.ledger.tested) & (not (force or len(own)))
    forgotten = _dropped(model, rows)
    known = model.class_names
    model.add_tags(rows := rows.only(~is_tested))
    names = model.class_names
    keys, firsts = np.unique(np.asarray(rows.digests), return_index=True)
    marks, held = model.marks_in(rows)[firsts], learner.answers(torch.from_numpy(keys)).numpy()
    if not force:
        _hold_back(model, rows.features[firsts], np.where(held < 0, marks, -1), len(known))
    lacking = np.setdiff1d(own, digests)
    lost = Counter(
        name for row in learner.answers(torch.from_numpy(lacking)) for name in [*compress(names, row == 1)] or [NO_TAG]
    )
    tasks = model.tasks_learned
    model.learn_tags(rows, source, sync, is_a_part=bool(classes))
    model.reserve(cache.test_digests() if cache else NONE)
    gained = {name: int(n) for name, n in zip(names, ((marks >= 0) & (held < 0)).sum(0), strict=True) if n}
    found = {
        "added": {name: count for name, count in gained.items() if name not in known},
        "updated": {name: count for name, count in gained.items() if name in known},
        "already_learned": model.tasks_learned == tasks,
        "repeated": int(((marks == held) | (marks < 0)).all(1).sum()),
        "relabelled": [
            {
                "path": rows.ids[firsts[row]],
                "label": ABSENT * int(held[row, at]) + names[at],
                "learned_as": ABSENT * int(marks[row, at]) + names[at],
            }
            for row, at in np.argwhere(marks + held == 1)
        ],
        "withdrawn" if sync else "outdated": dict(lost),
        "forgotten": forgotten,
        "test_images": int(is_tested.sum()),
        "images": int(((marks != held) & (marks >= 0)).any(1).sum()),
    }
    return found, np.setdiff1d(lacking, model.ledger.digests)


def _dropped(model: TagModel, rows: Rows) -> list[str]:
    """Their tags that an edit of the model has dropped."""
    names = zip(rows.class_names, model.names_for(rows.class_names, NONE, NONE), strict=True)
    return [name for name, own in names if not own]


def _hold_back(model: TagModel, features: Any, marks: Any, known: int) -> None:
    """`marks` are the new answers. The first tags are `known`."""
    for at, (name, chances) in enumerate(zip(model.class_names, model.answers_to(features)[0].T, strict=True)):
        with_it, without = chances[marks[:, at] == 1], chances[marks[:, at] == 0]
        if at >= known and len(with_it) and not len(without):
            cause = f"every image has the new tag {name}, so it would be given to all. Add some without it"
        elif min(len(with_it), len(without)) >= FEWEST_TO_DOUBT and without.mean() > with_it.mean() + CLEARLY_REVERSED:
            cause = f"the model sees {name} in the images that are said to lack it, and not in the others. Correct that"
        else:
            continue
        raise HeldBack(f"The batch is held back, since {cause}, or add --force.\nNothing was written.")
