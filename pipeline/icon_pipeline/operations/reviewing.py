"""`icon review`: a cache's rows, examined, and named again."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icon_core.errors import IconError
from icon_core.review.examination import Known, examine
from icon_pipeline.cache.corrections import remembered
from icon_pipeline.cache.reader import PILE, SPLITS, Cache
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Lesson, cache_for
from icon_pipeline.operations.names import canonical, places_of
from icon_pipeline.operations.pictures import sketches
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.reviews import Pick, Review, Suspect

TYPICAL_IMAGES = 3


@dataclass(frozen=True)
class Copies:
    rows: list[int]
    across_labels: bool
    across_splits: bool  # training and test


class Reviewed:
    """Its rows count through the training, the test and the unlabelled rows, in that order."""

    def __init__(self, path: Path, model_path: Path | None, picks: int) -> None:
        if picks < 0:
            raise IconError("--pick must be 0 or more.")
        model = load_model(model_path, torch.device("cpu")) if model_path else None
        cache = self.cache = cache_for(model, path) if model else Cache(path)
        splits = {name: cache.load(name) for name in (*SPLITS, PILE)}
        if picks and not len(splits[PILE].labels):
            raise IconError(f"{path} has no unlabelled image to pick. Add some with icon extract --unlabelled FOLDER.")
        self.splits = [name for name, rows in splits.items() for _ in range(len(rows.labels))]
        self.ids = [one for name in cache.splits for one in cache.ids(name, splits[name].numbers)]
        self.paths = [one for rows in splits.values() for one in rows.paths]
        self.numbers, self.labels, self.keys, features = (
            np.concatenate(parts)
            for parts in zip(*((r.numbers, r.labels, r.image_keys(), r.features) for r in splits.values()), strict=True)
        )
        self.is_imported, self.has_contents = (
            cache.header.settings.precision == "imported",
            cache.table("train").has("content"),
        )
        self.class_names, trained = list(cache.class_names), len(splits["train"].labels)
        known = self._known(model, torch.from_numpy(features)) if model else None
        texts = cache.text_embeddings if cache.text_aligned else None
        self.found = examine(
            torch.from_numpy(features),
            torch.from_numpy(self.labels[:trained]),
            len(splits["test"].labels),
            len(self.class_names),
            None if texts is None else torch.from_numpy(texts),
            known,
            picks,
            self._sketches if cache.header.images_folder else None,
        )
        # A label that the user has looked at and kept, or has given, is not asked about again.
        decided = {(subject.content, label) for subject, label in remembered(cache).items()}
        self.suspects = [
            row for row in self.found.suspects.tolist() if (self.keys[row], self.label(row)) not in decided
        ]

    def _known(self, model: Model, features: torch.Tensor) -> Known:
        own = places_of(self.class_names)
        self.class_names += [name for name in model.all_names if canonical(name) not in own]
        places, rows = places_of(self.class_names), Lesson(features, self.labels, [], keys=self.keys)
        classes = torch.tensor([places[canonical(name)] for name in model.all_names])
        return Known(model, classes, torch.from_numpy(rows.learned_as(model.ledger) >= 0))

    def _sketches(self, order: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(sketches(self.paths, order.tolist()))

    def label(self, row: int) -> str:
        return self.class_names[self.labels[row]] if self.labels[row] >= 0 else ""

    def suggested(self, row: int) -> str | None:
        place = int(self.found.issues.suggested[row] if self.splits[row] == "train" else self.found.guesses[row])
        return self.class_names[place] if place >= 0 else None

    def chance(self, row: int) -> float:
        return float(self.found.issues.log_odds[row].double().sigmoid())

    @cached_property
    def duplicates(self) -> list[Copies]:
        numbers, members = self.found.copies.numpy(), dict[int, list[int]]()
        for row in np.flatnonzero(np.bincount(numbers)[numbers] > 1).tolist():
            members.setdefault(numbers[row], []).append(row)
        sets = [
            Copies(rows, len({self.labels[r] for r in rows} - {-1}) > 1, {self.splits[r] for r in rows} >= set(SPLITS))
            for rows in members.values()
        ]
        return sorted(sets, key=lambda copies: (not copies.across_labels, not copies.across_splits))

    @cached_property
    def typical(self) -> dict[str, list[int]]:
        """A few training rows of each class, none of them doubted or a near-copy of another."""
        rows: dict[str, dict[int, int]] = {}
        doubted, copies = set(self.suspects), self.found.copies.tolist()
        for row in self.found.typicality.argsort(descending=True).tolist():
            if row not in doubted and len(own := rows.setdefault(self.label(row), {})) < TYPICAL_IMAGES:
                own.setdefault(copies[row], row)
        return {name: list(own.values()) for name, own in rows.items()}

    def summary(self, page: Path) -> Review:
        def place(row: int) -> dict[str, Any]:
            return {
                "row": self.numbers[row],
                "path": None if self.is_imported else self.paths[row],
                "suggested": self.suggested(row),
            }

        return Review(
            page=str(page),
            suspects=[Suspect(**place(row), label=self.label(row), score=self.chance(row)) for row in self.suspects],
            duplicates=[[self.paths[row] for row in copies.rows] for copies in self.duplicates],
            picks=[Pick(**place(row)) for row in self.found.picks.tolist()],
            groups=[self.numbers[group.numpy()].tolist() for group in self.found.groups],
        )
