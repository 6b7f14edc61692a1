"""The default method, and how it trains. `state` has what it remembers, and how it scores."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from icon_core.errors import Diverged
from icon_core.learner import Task, assign_state, grown, scoring_batches, seeded
from icon_core.methods.icon.head_weights import BANK_ROWS, FINE_PRIORS, INNER, Prior, coarse_priors, with_inner
from icon_core.methods.icon.paper import Batch, NetworkSettings
from icon_core.methods.icon.state import SHARE_THAT_MAY_WAIT, IconSettings, IconState, with_stand_in
from icon_core.methods.memory import dealt_folds, hold_out_rows, ranks_by
from icon_core.objectives import CLIP_TEMPERATURE, group_sums, nce_logits
from icon_core.statistics.moments import ShrunkMoments

ROWS_THAT_MAY_WAIT = 32  # for the network's next training
REPEATS = 4  # of a known class's rows: to redraw a boundary for another domain takes longer than to draw a new one
MOST_REPEATED = 10_000
ROWS_FOR_ONE_FOLD = 300
WIDEST_FOR_ALL_FOLDS = 1024  # each fold inverts a covariance
ROWS_SAMPLED_A_CLASS = 500  # in place of rows that are not at hand
ROWS_GONE_OVER = 10_000  # of all classes together, after a correction, an edit or a merge
RECENCY = 1.2  # rows of the classes that the network has just learned are easier than later ones, by about this
# Texts that get a weight w by themselves get (w − 0.36) / 0.8 beside images, which show much of what weak texts do.
TEXTS_ALONE = {"few_rows": 0.36, "zero_shot": 0.8}
EXEMPLAR_SHARE = 0.1  # of the replayed rows
ANCHORED_SHARE = 0.25  # of the replayed rows, those that the KL is estimated on
USUAL = 0.4  # this quantile of the squared distances in a class lies between its sets of near-duplicates, given three
NEAR = 0.2  # of that distance
SAME = 1e-6  # the squared distance between two unit rows that only rounding parts
GAP = 3.0  # in squared distance, from such a set to the next row. Narrow features are near without one
ROWS_COMPARED_AT_ONCE = 2048  # near-duplicates mostly follow each other
ROWS_FOR_THE_QUANTILE = 128
FOLDS = 5
ROWS_CROSS_SCORED = 800
HELD_OUT_A_CLASS = 30


class Icon(IconState):
    defaults = IconSettings()
    revision = 4
    checks_itself = calibrated = True
    # These concern only the network, and that of an appended learner is not used.
    _settings_free_in_a_merge = (*NetworkSettings.model_fields, "new_share", "statistical_replay", "adjust_logits")

    def novelty(self, features: Tensor) -> Tensor | None:
        if not len(self.novelty_scale.familiarities):
            return None
        shares: Tensor = self.novelty_scale(self.likelihoods(features))
        return shares

    def learn(self, task: Task) -> None:
        """The statistics take every task at once. The network is trained once enough rows are waiting for it."""
        self.score_as_today()
        if task.index == 0 and self.settings.input_map:
            rotate = len(task.features) >= self.space.own_dimensions or self.settings.latent_dim != "all"
            # A row of zeros keeps a first task of one or two images from setting a wild scale.
            self.input_map.fit(F.pad(task.features, (0, 0, 0, 1)), rotate)
        if self.uses_texts and task.texts is not None:
            self.texts = task.texts.clone()
        task = without_near_duplicates(task, find_near_duplicates(F.normalize(task.features), task.labels))
        mapped = replace(task, features=self.input_map(task.features))
        seed = int(torch.randint(2**31, ()))
        if self.settings.fit_head_weights:
            self._weigh_coarse_heads(task.features, mapped)

        if self._may_wait(len(task.labels)):
            self._add_statistics(mapped, seed, "all")
        else:
            self._train(task, mapped, seed)
        self.memory.add(mapped.features, task.labels)
        fine = self.fine_weights.weights
        coarse = self.coarse_weights.weights
        task.record({"stage": "heads", "names": list(fine), "weights": list(fine.values()), "coarse": coarse})

    def summed(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        task = Task(0, features, labels, int(labels.max()) + 1)
        task = without_near_duplicates(task, find_near_duplicates(F.normalize(features), labels))
        return self.input_map(task.features), task.labels

    def catch_up(self) -> None:
        """The network learns the rows that it has not seen from samples of them, and goes over the others again."""
        self.score_as_today()
        self._restore_novelty()
        counts = self.mixtures.moments.counts
        self._refit_coarse_weights(counts)
        self._refit_fine_weights()
        if (self.waiting_rows > SHARE_THAT_MAY_WAIT * counts).any():
            again = counts.clamp_max(ROWS_GONE_OVER // len(counts))
            rows = self.waiting_rows.clamp_max(ROWS_SAMPLED_A_CLASS).maximum(again)
            self.rehearse(Task(1, self.memory.rows[:0].float(), rows[:0], len(rows)), rows)

    def _may_wait(self, rows: int) -> bool:
        trained = int(self.rehearsed.sum())
        allowed = max(min(ROWS_THAT_MAY_WAIT, trained), SHARE_THAT_MAY_WAIT * trained)
        return int(self.waiting_rows.sum()) + rows < allowed

    def _train(self, task: Task, mapped: Task, seed: int) -> None:
        """A few rows are held out of the network's training, to weigh the fine heads."""
        waiting = self.waiting_rows
        held = held_out(task) & self.settings.fit_head_weights
        self._add_statistics(mapped.only(~held), seed, "kept")
        self.rehearse(mapped.only(~held), waiting)
        self._weigh_fine_heads(task.only(held))
        self._add_statistics(mapped.only(held), seed, "held")
        self.rehearsed = self.mixtures.moments.counts.clone()
        if not self.score(task.features[:8]).isfinite().all():
            raise Diverged("icon gave scores that are not numbers. Lower lr.")

    def _weigh_coarse_heads(self, raw: Tensor, task: Task) -> None:
        learned = self.rows_learned + len(task.labels)
        has_rows = len(self.coarse_weights.filled) >= ROWS_CROSS_SCORED and len(task.labels) >= ROWS_FOR_ONE_FOLD
        is_wide = self.space.own_dimensions > WIDEST_FOR_ALL_FOLDS
        for fold, moments in folds(task, self.mixtures.moments, one_is_enough=has_rows or is_wide):
            head = self.coarse_head if moments is self.mixtures.moments else self.coarse_head_of(moments)
            for rows in scoring_batches(fold, task.classes):
                scores = self.coarse_scores(raw[rows], head)
                self.coarse_weights.deposit(self.tempered(scores, head), task.labels[rows])
                self.novelty_scale.deposit(scores["two_covariances"], learned)
        counts = grown(self.mixtures.moments.counts, task.classes) + task.labels.bincount(minlength=task.classes)
        # A class's only row cannot be held out, but it still shows what its text is worth.
        only = (counts[task.labels] == 1).nonzero()[:ROWS_CROSS_SCORED, 0]
        for rows in scoring_batches(only, task.classes) if self.uses_texts and len(only) else ():
            by_text = nce_logits(raw[rows, : self.space.own_dimensions], self.texts, CLIP_TEMPERATURE)
            scores = {name: TEXTS_ALONE.get(name, 0) * by_text for name in self.coarse_weights.scores}
            self.coarse_weights.deposit(scores, task.labels[rows])
        self._refit_coarse_weights(counts)

    def _refit_coarse_weights(self, counts: Tensor) -> None:
        """A weight near 1 says that the classes are as the likelihood has them, and small ones then need no help."""
        priors = coarse_priors(int(counts.sum() - counts.count_nonzero()), self.mapped_space.dimensions)
        given = self.coarse_weights.weights["few_rows"]
        self.coarse_weights.refit(**priors, few_rows=Prior(given, 0))
        weight = self.coarse_weights.weights["two_covariances"]
        if (needed := min(1, max(0, 1.5 - 2.5 * weight))) != given:
            self.coarse_weights.refit(**priors, few_rows=Prior(needed, 0))

    def _weigh_fine_heads(self, held: Task) -> None:
        newest = torch.arange(len(held.labels), device=held.labels.device)[-BANK_ROWS:]
        for rows in scoring_batches(newest, held.classes) if len(newest) else ():
            scores = with_stand_in(self.head_scores(held.features[rows]), self.trained_rows)
            if self.settings.nce_head:  # credited to the network, so that the other weights do not grow with it
                scores["nce"] = RECENCY * scores["nce"]
            self.fine_weights.deposit(scores, held.labels[rows])
        self._refit_fine_weights()

    def _refit_fine_weights(self) -> None:
        """A coarse weight near 1 says that the classes are as that model has them. The fine score then keeps it."""
        coarse = self.coarse_weights.weights
        belief = min(1, coarse["two_covariances"]) ** 3
        priors = FINE_PRIORS | {"two_covariances": Prior(belief, FINE_PRIORS["two_covariances"].deviation + belief)}
        inner_share = min(1, coarse.get(INNER + "two_covariances", 0) / coarse["two_covariances"])
        self.fine_weights.refit(**with_inner(priors, inner_share))

    def _add_statistics(self, task: Task, seed: int, part: str) -> None:
        """The statistics do not depend on the network, so a sweep computes them once for all its trials."""
        if not len(task.labels):
            return
        self.drop_heads()
        names = "input_map", "fit_head_weights", "clusters", "rank", "ridge", "inner_width"
        values = tuple(getattr(self.settings, name) for name in names)
        key = "icon statistics", task.index, part, seed, self.input_map.is_rotated, values
        if task.shared is not None and key in task.shared:
            assign_state(self.mixtures, task.shared[key])
            return
        with seeded(seed):
            self.mixtures.add(task.features, task.labels, task.classes)
        if task.shared is not None:
            task.shared[key] = self.mixtures.state_dict()

    def rehearse(self, task: Task, waiting: Tensor) -> None:
        """`waiting` counts each earlier class's rows that the network has not seen. Samples stand in for them."""
        if self.settings.nce_head:
            repeated = min(REPEATS * int((task.labels < len(self.rehearsed)).sum()), MOST_REPEATED)
            if waiting.any():
                features, labels = next(self.mixtures.batches(waiting.nonzero()[:, 0], int(waiting.sum())))
                task = replace(task, features=torch.cat([task.features, features]))
                task = replace(task, labels=torch.cat([task.labels, labels]))
            self._train_network(task, len(task.labels) + repeated)
        self.rehearsed = self.mixtures.moments.counts.clone()

    def _train_network(self, task: Task, rows: int) -> None:
        """It takes as many steps as a task of that many `rows`."""
        settings = self.settings
        counts = task.labels.bincount(minlength=task.classes)
        if settings.statistical_replay:
            earlier = torch.arange(len(self.rehearsed), device=task.labels.device)
        else:
            earlier = self.memory.labels.unique()
        present = int(counts.count_nonzero())
        # The new task gets its fair share of a batch, or `new_share` if that is more.
        share = max(settings.new_share, present / (present + len(earlier)))
        new = max(1, min(round(share * settings.batch_size), settings.batch_size - bool(len(earlier))))
        if len(earlier):  # a few rows are not repeated until they fill their share
            new = min(new, 2 * len(task.labels))

        priors = (counts > 0) * (new / present)
        priors[earlier] += (settings.batch_size - new) / max(1, len(earlier))
        log_priors = priors.clamp_min(1e-3).log() if settings.adjust_logits else None
        rows = round(rows / settings.new_share)
        self.latest_pta = [self.network.learn(task, self._batches(task, earlier, new), rows, log_priors)]

    def _batches(self, task: Task, earlier: Tensor, new: int) -> Iterator[Batch]:
        """Class-balanced batches. Until it is trained further, the ATA flow is the PTA flow of all earlier tasks."""
        settings = self.settings
        memory = self.memory
        earlier_pta = copy.deepcopy(self.network.ata)
        stored = old = settings.batch_size - new if len(earlier) else 0
        if settings.statistical_replay:
            stored = int(EXEMPLAR_SHARE * old) if len(memory) else 0
        streams = [_balanced(task.features, task.labels, new)]
        if stored:
            streams.append(_balanced(memory.rows.float(), memory.labels, stored))
        if old > stored:
            streams.append(self.mixtures.batches(earlier, old - stored))
        anchored = math.ceil(ANCHORED_SHARE * old) if settings.kl_weight else 0

        def batch() -> Batch:
            with torch.no_grad():
                features, labels = (torch.cat(parts) for parts in zip(*map(next, streams), strict=True))
                return Batch(features, labels, new, earlier_pta(features[-anchored:]) if anchored else None)

        return iter(batch, None)


def _balanced(features: Tensor, labels: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches without end in which every class is as likely, and a class's rows take turns."""
    present, counts = labels.unique(return_counts=True)
    each = max(len(labels) // len(present), -(-size // len(present)))
    turns = torch.arange(each, device=labels.device)
    starts = (counts.cumsum(0) - counts)[:, None]
    while True:
        order = torch.randperm(len(labels), device=labels.device)
        rows = order[labels[order].argsort(stable=True)][starts + turns % counts[:, None]].flatten()
        rows = rows[torch.randperm(len(rows), device=labels.device)]
        for batch in rows[: len(rows) // size * size].split(size):
            yield features[batch], labels[batch]


def find_near_duplicates(features: Tensor, labels: Tensor) -> Tensor:
    """For each unit row, the first row of its class that it nearly duplicates, or else itself.

    Near is measured against the class's own spread, since all images of a fixed camera are near by any other measure.
    """
    leaders = torch.arange(len(labels), device=labels.device)
    for rows_of_class in labels.argsort(stable=True).split(labels.bincount().tolist()):
        for rows in rows_of_class.split(ROWS_COMPARED_AT_ONCE) if len(rows_of_class) > 1 else ():
            deviations = features[rows] - features[rows].mean(0)
            distances = torch.cdist(deviations, deviations).square().fill_diagonal_(0)
            usual = distances[:: -(-len(rows) // ROWS_FOR_THE_QUANTILE)].sort().values[:, 1:].quantile(USUAL)
            near = max(NEAR * float(usual), SAME)
            if (distances <= near).sum() == len(rows):  # each row is near itself alone
                continue
            firsts = _first_of_each_set(distances, near)
            # Where another class is as near, the small differences are what tells the two apart.
            heads = (firsts.bincount() > 1).nonzero()[:, 0]
            if not len(heads):
                continue
            is_near = features[rows[heads]] @ features.T >= 1 - near / 2
            contested = torch.isin(firsts, heads[(is_near & (labels != labels[rows[0]])).any(1)])
            leaders[rows] = torch.where(contested, rows, rows[firsts])
    return leaders


def _first_of_each_set(distances: Tensor, near: float) -> Tensor:
    firsts = torch.arange(len(distances), device=distances.device)
    crowded = (distances <= near).sum(1) > 1
    ordered = F.pad(distances[crowded].sort().values, (0, 1), value=torch.inf)
    ends_a_set = (ordered[:, :-1] <= near) & (ordered[:, 1:] > GAP * ordered[:, :-1])
    radii = (ordered[:, :-1] * ends_a_set).amax(1, keepdim=True)
    firsts[crowded] = (distances[crowded] <= radii).byte().argmax(1)
    return firsts


def without_near_duplicates(task: Task, leaders: Tensor) -> Task:
    """Rows of one leader are one observation. They become one row, in the direction of their mean."""
    leaders, sets = leaders.unique(return_inverse=True)
    if len(leaders) == len(sets):
        return task
    tuned_on = None if task.tuned_on is None else sets[task.tuned_on].bincount(minlength=len(leaders)) > 0
    sums = group_sums(F.normalize(task.features), sets, len(leaders))
    return replace(task.only(leaders), features=sums, tuned_on=tuned_on)


def held_out(task: Task) -> Tensor:
    """An equal few rows of each class: about a fifth at most, and one of three."""
    counts = task.labels.bincount()
    most = min(HELD_OUT_A_CLASS, max(1, BANK_ROWS // int(counts.count_nonzero())))
    return hold_out_rows(task, ((counts + 2) // FOLDS).clamp_max(most))


def folds(task: Task, earlier: ShrunkMoments, one_is_enough: bool) -> Iterator[tuple[Tensor, ShrunkMoments]]:
    """Rows to score, with moments that have all earlier rows and the task's other folds.

    Any row will do whose class has one in another fold, so a known class's single new row is scored too.
    """
    labels = task.labels
    ranks = ranks_by(torch.rand(len(labels), device=labels.device), labels)
    # Small classes take turns, or a fold would take a row from each, and leave a far weaker model than the whole.
    dealt = (ranks + labels) % FOLDS if task.groups is None else dealt_folds(labels, task.groups, FOLDS)
    counts = grown(earlier.counts, task.classes) + labels.bincount(minlength=task.classes)
    by_rank = ranks.argsort(stable=True)
    wanted = ROWS_CROSS_SCORED
    for fold in range(1 if one_is_enough else FOLDS):
        left_out = (dealt == fold) & (counts > labels[dealt == fold].bincount(minlength=task.classes))[labels]
        if task.tuned_on is not None:
            left_out &= ~task.tuned_on
        if len(rows := by_rank[left_out[by_rank]][:wanted]):
            others = earlier
            if not left_out.all():
                others = copy.deepcopy(earlier)
                others.add(task.features[~left_out], labels[~left_out], task.classes)
            wanted -= len(rows)
            yield rows, others
