"""`icon evaluate`: a run's results, checked against its model, or a model on labelled images."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from icon_core import metrics
from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.learner import ROWS_SCORED_AT_ONCE
from icon_core.scenarios import Indices
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.digests import positions_of, row_digests
from icon_pipeline.environment import log
from icon_pipeline.model.costs import cost_of
from icon_pipeline.model.model import Model
from icon_pipeline.operations.prediction import LabelledSource, unfamiliar_share
from icon_pipeline.records import Frozen
from icon_pipeline.runs.config import CachedBenchmark, load_benchmark
from icon_pipeline.runs.folder import Results
from icon_pipeline.runs.store import Run, warn_of_other_code

# Another processor rounds differently, which can flip a row whose two best classes tie.
SHARE_THAT_MAY_DIFFER = 0.001


class ClassScores(Frozen):
    images: int
    recall: float | None
    precision: float | None


class Confusion(Frozen):
    label: str
    predicted: str
    images: int


class ByClass(Frozen):
    """All shares are in percent."""

    per_class: dict[str, ClassScores]
    confusions: list[Confusion]  # the most frequent first

    @classmethod
    def of(cls, classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]) -> Self:
        given = Counter(labels)
        chosen = Counter(predicted)
        pairs = Counter(zip(labels, predicted, strict=True))

        def scores(name: str) -> ClassScores:
            recall, precision = (100 * pairs[name, name] / n if n else None for n in (given[name], chosen[name]))
            return ClassScores(images=given[name], recall=recall, precision=precision)

        confusions = [Confusion(label=a, predicted=b, images=n) for (a, b), n in pairs.most_common() if a != b]
        return cls(per_class={name: scores(name) for name in (*classes, *given)}, confusions=confusions)

    @property
    def mean_recall(self) -> float | None:
        recalls = [scores.recall for scores in self.per_class.values() if scores.recall is not None]
        return sum(recalls) / len(recalls) if recalls else None


class Check(Frozen):
    rows: int
    differing: int  # rows that the stored model labels otherwise than training counted


class Evaluation(Results, ByClass):
    check: Check | None  # None if the cache no longer has the rows, so that the results are as they were stored
    factors: dict[str, metrics.ShiftBreakdown | metrics.Breakdown]


def tested_rows(run: Run, cache: Cache) -> tuple[Rows, Indices]:
    """The split that a run was tested on, as it is now, and where in it each tested row is, or -1."""
    split = "train" if run.scenario.validation else "test"
    tested = run.history().arrays["rows"]
    if run.was_trained_on(cache):
        return cache.load(split), tested
    if not (earlier := cache.earlier(run.recipe.cache_fingerprint)):
        raise run.outdated_by(cache)
    rows = cache.load(split)
    return rows, positions_of(earlier.column(split)[tested], row_digests(rows.features))


def evaluate_run(run: Run, device: torch.device, cache_path: Path | None = None) -> Evaluation:
    results = run.results()
    cache = run.find_cache(cache_path)
    rows, positions = tested_rows(run, cache)
    classifier = run.model(device)
    warn_of_other_code(run)
    check = None
    factors = dict[str, metrics.Breakdown]()
    if gone := int((positions < 0).sum()):
        log.info(f"{gone:,} of the run's test rows are gone from {cache.path}, so its stored results are unchecked.")
    else:
        check = _check(run, classifier, torch.from_numpy(rows.features[positions]))
    if not run.was_trained_on(cache):
        log.info(f"{cache.path} has changed since. The results are on the rows that it had then.")
    elif rows.factors or cache.views("test"):
        benchmark = load_benchmark(cache, run.scenario, device)
        factors = _measured_factors(classifier, benchmark)
        if not run.scenario.validation:
            factors |= _shifted_factors(classifier, benchmark, cache)
    classes = ByClass.of(results.class_order, *run.labels_and_predictions())
    return Evaluation(**dict(results), **dict(classes), check=check, factors=factors)


def _check(run: Run, classifier: Classifier, features: Tensor) -> Check:
    stored = torch.from_numpy(run.history().arrays["predictions"])
    differing = int((classifier.top(features)[1][:, 0] != stored).sum()) if len(stored) else 0
    if differing > SHARE_THAT_MAY_DIFFER * len(stored) + (len(stored) > 100):
        raise IconError(f"The model in {run.path} labels {differing:,} rows otherwise than in training. Train again.")
    return Check(rows=len(stored), differing=differing)


def _measured_factors(classifier: Classifier, benchmark: CachedBenchmark) -> dict[str, metrics.Breakdown]:
    rows = benchmark.tested_rows(len(benchmark.scenario) - 1)
    factors = {}
    if benchmark.test.factors and len(rows):
        hits, scores = _hits_and_scores(classifier, benchmark.test_features[rows], benchmark.test_labels[rows].cpu())
        for name, column in benchmark.test.factors.items():
            if (known := ~np.isnan(column[rows])).any():
                values = column[rows][known]
                factors[name] = metrics.breakdown(values, hits[known], scores[known], metrics.extreme_edges(values))
    return factors


def _shifted_factors(classifier: Classifier, benchmark: CachedBenchmark, cache: Cache) -> dict[str, metrics.Breakdown]:
    factors: dict[str, metrics.Breakdown] = {}
    for table in cache.views("test"):
        if cache.table(table).missing():
            log.info(f"Passing over {table}, which is not yet complete.")
            continue
        views = cache.load(table)
        labels = benchmark.scenario.positions(views.labels)
        if (known := labels >= 0).any():
            ((name, column),) = views.factors.items()
            features = torch.from_numpy(views.features[known])
            truths = torch.from_numpy(labels[known])
            title = f"{name} (shifted)" if name in benchmark.test.factors else name
            factors[title] = metrics.shift_breakdown(column[known], *_hits_and_scores(classifier, features, truths))
    return factors


def _hits_and_scores(model: Classifier, features: Tensor, labels: Tensor) -> tuple[NDArray[np.bool_], metrics.Floats]:
    """Whether each row is labelled right, and its probability of the true class."""
    batches = map(model.probabilities, features.split(ROWS_SCORED_AT_ONCE))
    parts = zip(batches, labels.split(ROWS_SCORED_AT_ONCE), strict=True)
    found = [(one.argmax(1) == truth, one.gather(1, truth[:, None])[:, 0].double()) for one, truth in parts]
    hits, scores = (torch.cat(column).numpy() for column in zip(*found, strict=True))
    return hits, scores


class Mistake(Frozen):
    path: str
    label: str
    predicted: str
    probability: float


class Change(Frozen):
    """Images that only the newer model gets right, and that only the older does."""

    won: int
    lost: int


class Against(Change):
    model: str
    accuracy: float
    per_class: dict[str, Change]
    lost_images: list[Mistake]  # the most confident first


class OldClasses(Frozen):
    """The accuracy on the images of the classes that the older model knows."""

    images: int
    before: float
    after: float
    interval: tuple[float, float]  # of after less before: 95%, by a paired bootstrap over the images


class NewClasses(Frozen):
    """The same for the classes that only the newer model knows."""

    images: int
    accuracy: float


class Assessment(ByClass):
    model: str
    images: int
    accuracy: float
    interval: tuple[float, float]  # 95%
    balanced_accuracy: float  # the mean recall
    confidence: float  # the mean probability of the labels that it gave
    calibration_error: float
    unfamiliar: float | None  # the share with a novelty over 0.95, if the model has novelty
    cost: float | None  # of all its labels, if it has costs
    mistakes: list[Mistake]  # the most confident first
    unknown_classes: list[str]  # to the model, so that their images count as wrong
    already_learned: int  # images that were left out for that reason
    against: Against | None = None
    old_classes: OldClasses | None = None
    new_classes: NewClasses | None = None


class Answers(NamedTuple):
    """For each image: its label as the model spells it, the model's label for it, and that one's probability."""

    labels: list[str]
    predicted: list[str]
    probabilities: list[float]

    @classmethod
    def of(cls, model: Model, rows: Rows) -> "Answers":
        if not len(rows.labels):
            raise IconError("There are no test rows to evaluate on. Give labelled images with --dataset.")
        known = model.all_names
        own = model.names_for(rows.class_names, np.asarray(rows.digests), rows.labels)
        names = [name or given for name, given in zip(own, rows.class_names, strict=True)]
        probabilities, best = (column[:, 0].tolist() for column in model.decisions(torch.from_numpy(rows.features)))
        return cls([names[label] for label in rows.labels], [known[label] for label in best], probabilities)

    @property
    def hits(self) -> NDArray[np.bool_]:
        return np.array([label == answer for label, answer in zip(self.labels, self.predicted, strict=True)], bool)

    def mistakes(self, ids: NDArray[Any], among: NDArray[np.bool_] | bool = True) -> list[Mistake]:
        rows = sorted(np.flatnonzero(~self.hits & among).tolist(), key=lambda row: -self.probabilities[row])
        return [
            Mistake(path=ids[r], label=self.labels[r], predicted=self.predicted[r], probability=self.probabilities[r])
            for r in rows
        ]


def assess(path: Path, model: Model, against: Path | None, older: Model | None, labelled: LabelledSource) -> Assessment:
    given = [(one, labelled.to_test(one)) for one in (model, older) if one]
    (rows, *earlier), left_out = unseen_rows(*given)
    now = Answers.of(model, rows)
    found = assessment(path, model, rows, now, left_out)
    if older is None:
        return found
    then = Answers.of(older, earlier[0])
    is_old = np.isin(then.labels, older.all_names)
    is_new = ~is_old & np.isin(now.labels, model.all_names)
    new = NewClasses(images=int(is_new.sum()), accuracy=100 * now.hits[is_new].mean()) if is_new.any() else None
    found = found.changed(against=_against(str(against), then, now, rows.ids), new_classes=new)
    if not is_old.any():
        return found
    before, after = (100.0 * answers.hits[is_old] for answers in (then, now))
    low, high = metrics.bootstrap_interval((after - before) / len(after))
    old = OldClasses(images=len(after), before=before.mean(), after=after.mean(), interval=(low, high))
    return found.changed(old_classes=old)


def unseen_rows(*given: tuple[Model, Rows]) -> tuple[list[Rows], int]:
    """Each model's features of the same images, less those that any of them has learned, and how many those are."""
    is_learned = np.any([model.ledger.has_learned(rows) for model, rows in given], axis=0)
    if is_learned.any() and is_learned.all():
        raise IconError("The model has learned all of these images, so they cannot test it. Give it others.")
    return [rows.only(~is_learned) for _, rows in given], int(is_learned.sum())


def assessment(path: Path, model: Model, rows: Rows, answers: Answers, left_out: int) -> Assessment:
    classes = ByClass.of(model.all_names, answers.labels, answers.predicted)
    novelty = model.novelty(torch.from_numpy(rows.features))
    costs = map(partial(cost_of, model.costs), answers.labels, answers.predicted)
    return Assessment(
        **dict(classes),
        balanced_accuracy=classes.mean_recall or 0,
        confidence=100 * float(np.mean(answers.probabilities)),
        calibration_error=metrics.calibration_error(np.array(answers.probabilities), answers.hits),
        unfamiliar=None if novelty is None else unfamiliar_share(novelty.tolist()),
        cost=sum(costs) if model.costs else None,
        model=str(path),
        images=len(answers.labels),
        accuracy=100 * answers.hits.mean(),
        interval=metrics.accuracy_interval(answers.hits, rows.groups),
        mistakes=answers.mistakes(rows.ids),
        unknown_classes=sorted(set(answers.labels) - set(model.all_names)),
        already_learned=left_out,
    )


def _against(path: str, then: Answers, now: Answers, ids: NDArray[Any]) -> Against:
    earlier = then.hits
    rows = zip(now.labels, now.hits.tolist(), earlier.tolist(), strict=True)
    changes = Counter((label, hit) for label, hit, was_hit in rows if hit != was_hit)
    per_class = {name: Change(won=changes[name, True], lost=changes[name, False]) for name in dict.fromkeys(now.labels)}
    return Against(
        model=path,
        accuracy=100 * earlier.mean(),
        won=sum(change.won for change in per_class.values()),
        lost=sum(change.lost for change in per_class.values()),
        per_class=per_class,
        lost_images=now.mistakes(ids, earlier),
    )
