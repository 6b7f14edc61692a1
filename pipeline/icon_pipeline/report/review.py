"""`icon review`: a cache's rows, examined, in words and as the page on which the user decides."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from icon_core.errors import IconError, plural
from icon_core.learner import Settings
from icon_core.review.examination import Known, examine
from icon_core.review.wrong_labels import LabelIssues
from icon_pipeline.cache.reader import TESTED, Cache, Rows
from icon_pipeline.data.corrections import digest_in_words
from icon_pipeline.data.images import UnreadableImage, flatten, read_header, read_image, thumbnail
from icon_pipeline.data.labels import places_among
from icon_pipeline.data.table import ASIDE, IN_TWO_CLASSES, SPLITS, UNLABELLED
from icon_pipeline.data.tags import labels_of
from icon_pipeline.devices import CPU
from icon_pipeline.digests import digest, positions_of
from icon_pipeline.environment import in_threads
from icon_pipeline.io import Json, write_file
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import Source
from icon_pipeline.model.tags import TagModel
from icon_pipeline.operations.prediction import cache_for
from icon_pipeline.records import Frozen
from icon_pipeline.report.models import ROWS_SHOWN
from icon_pipeline.report.tables import Table, data_url, number, size, templates
from icon_pipeline.runs.config import feature_space
from icon_pipeline.runs.store import load_model

TYPICAL_IMAGES = 3
SKETCH_SIDE = 16
LEAST_CONTRAST = 4  # in grey levels. A blank image is like any other
DECODED_SIDE = 80  # at less, the rounding of a reduced JPEG's size shifts the sketch
MOST_BYTES_SKETCHED = 4 * 10**8
LEAST_BYTES_A_FILE = 4 * 10**4
PICTURE_SIDE = 176
MOST_IN_A_PART = 2000  # images, of the suspects, of the duplicates and of the groups


class Suspect(Frozen):
    row: int  # of `train`
    path: str | None
    label: str
    suggested: str
    score: float  # the chance that the label is wrong


class Pick(Frozen):
    row: int  # of `unlabelled`
    path: str | None
    suggested: str | None  # None where no class is known


class Review(Frozen):
    page: str
    suspects: list[Suspect]  # those that are worth a look, the likeliest first
    duplicates: list[list[str]]  # those across labels first, and then those across training and test
    picks: list[Pick]
    groups: list[list[int]]  # rows of `unlabelled`


class Copies(NamedTuple):
    rows: list[int]
    across_labels: bool
    across_splits: bool  # training and test


class Reviewed:
    """Its rows count through the training, the test and the unlabelled rows, in that order."""

    def __init__(self, path: Path, model_path: Path | None, picks: int) -> None:
        if picks < 0:
            raise IconError("--pick must be 0 or more.")
        model = load_model(model_path) if model_path else None
        cache = self.cache = cache_for(model, path) if model else Cache(path)
        splits = {name: cache.load(name) for name in SPLITS}
        if picks and not len(splits[UNLABELLED].labels):
            raise IconError(f"{path} has no unlabelled image to pick. Add some with icon extract --unlabelled FOLDER.")
        self.splits = [name for name, rows in splits.items() for _ in range(len(rows.labels))]
        self.ids = [name for rows in splits.values() for name in rows.ids]
        self.paths = [path for rows in splits.values() for path in rows.paths]
        self.numbers, self.labels, self.digests, features = (
            np.concatenate([getattr(rows, name) for rows in splits.values()])
            for name in ("numbers", "labels", "digests", "features")
        )
        self.is_imported = cache.description.is_imported
        self.has_digests = self.is_imported or not cache.header.dataset_fingerprint
        self.class_names = list(cache.class_names)
        trained = len(splits["train"].labels)
        if model and (cache.has_tags or model.has_tags):
            raise IconError("--model is for one label an image. Tags are reviewed by their cache alone.")
        known = self._known(model, features) if model else None
        texts = cache.text_embeddings if cache.text_aligned and not cache.has_tags else None
        self.found = examine(
            torch.from_numpy(features),
            torch.zeros(trained, dtype=torch.long) if cache.has_tags else torch.from_numpy(self.labels[:trained]),
            len(splits["test"].labels),
            len(self.class_names),
            None if texts is None else torch.from_numpy(texts),
            known,
            picks,
            self._sketches if cache.header.images_folder else None,
        )
        if cache.has_tags:
            self._examine_tags(splits["train"], features)
        # A label that the user has looked at and kept, or has given, is not asked about again.
        decided = {(images.digest, label) for images, label in cache.corrections.items()}
        suspects = self.found.suspects.tolist()
        self.suspects = [row for row in suspects if (self.digests[row], self.label(row)) not in decided]

        self.in_two_classes = self._add_those_set_aside()

    def _examine_tags(self, train: Rows, features: NDArray[np.float16]) -> None:
        """Each set of tags that is given or suggested then stands for a class."""
        tags = self.class_names
        model = TagModel("icon", Settings(), feature_space(self.cache), 0, CPU)
        model.learn_tags(train, Source())
        columns = places_among(model.class_names, tags)
        odds = np.full(train.labels.shape, -np.inf)
        odds[:, columns] = model.learner.odds_of_errors()[
            positions_of(self.digests, model.learner.keys.tolist())[: len(odds)]
        ]
        suggested = np.full_like(self.labels, -1)
        suggested[:, columns] = model.answers_to(features)[1]
        suggested[: len(odds)] = np.where(odds > 0, 1 - train.labels, train.labels)
        names, places = np.unique(labels_of(np.concatenate([self.labels, suggested]), tags), return_inverse=True)
        self.class_names = list(filter(None, names))
        self.labels, guesses = np.split(places - ("" in names), 2)
        issues = LabelIssues(torch.from_numpy(odds.max(1)), torch.from_numpy(guesses), 0)
        self.found = self.found._replace(suspects=issues.worth_a_look(), issues=issues, guesses=issues.suggested)

    def _add_those_set_aside(self) -> list[Copies]:
        """Those in two classes come after all other rows. Nothing examines them, since their fault is known."""
        sets = dict[int, list[int]]()
        rows = [row for row in self.cache.set_aside() if row.reason == IN_TWO_CLASSES]
        for at, row in enumerate(rows, len(self.ids)):
            sets.setdefault(row.digest, []).append(at)
        folder = self.cache.images_folder
        self.class_names += sorted({row.label for row in rows} - set(self.class_names))
        self.splits += [ASIDE] * len(rows)
        self.ids += [row.id for row in rows]
        self.paths += [os.path.normpath(folder / row.id) if folder else row.id for row in rows]
        self.labels = np.append(self.labels, places_among((row.label for row in rows), self.class_names))
        self.digests = np.append(self.digests, np.array([row.digest for row in rows], np.int64))
        return [Copies(rows, across_labels=True, across_splits=False) for rows in sets.values()]

    def _known(self, model: Model, features: NDArray[np.float16]) -> Known:
        self.class_names += compress(model.all_names, places_among(model.all_names, self.class_names) < 0)
        rows = Rows(features, self.labels, self.numbers, self.class_names, np.array(self.ids), self.digests)
        classes = torch.from_numpy(places_among(model.all_names, self.class_names))
        return Known(model, classes, torch.from_numpy(model.ledger.has_learned(rows)))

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
        numbers = self.found.copies.numpy()
        members = dict[int, list[int]]()
        for row in np.flatnonzero(np.bincount(numbers)[numbers] > 1).tolist():
            members.setdefault(numbers[row], []).append(row)
        sets = [
            Copies(rows, len({self.labels[r] for r in rows} - {-1}) > 1, {self.splits[r] for r in rows} >= set(TESTED))
            for rows in members.values()
        ]
        return sorted(self.in_two_classes + sets, key=lambda one: (not one.across_labels, not one.across_splits))

    @cached_property
    def typical(self) -> dict[str, list[int]]:
        """A few training rows of each class, none of them suspected or a near-copy of another."""
        rows: dict[str, dict[int, int]] = {}
        suspected = set(self.suspects)
        copies = self.found.copies.tolist()
        for row in self.found.typicality.argsort(descending=True).tolist():
            if row not in suspected and len(own := rows.setdefault(self.label(row), {})) < TYPICAL_IMAGES:
                own.setdefault(copies[row], row)
        return {name: list(own.values()) for name, own in rows.items()}

    def summary(self, page: Path) -> Review:
        def place(row: int) -> dict[str, Any]:
            path = None if self.is_imported else self.paths[row]
            return {"row": self.numbers[row], "path": path, "suggested": self.suggested(row)}

        return Review(
            page=str(page),
            suspects=[Suspect(**place(row), label=self.label(row), score=self.chance(row)) for row in self.suspects],
            duplicates=[[self.paths[row] for row in copies.rows] for copies in self.duplicates],
            picks=[Pick(**place(row)) for row in self.found.picks.tolist()],
            groups=[self.numbers[group.numpy()].tolist() for group in self.found.groups],
        )


def sketches(paths: Sequence[str], order: Sequence[int]) -> NDArray[np.float16]:
    """A grey sketch of each image, in standard deviations. Files are read in that `order` for a few seconds' worth.

    The rest, and what cannot be read, are NaN.
    """
    found = np.full((len(paths), SKETCH_SIDE**2), np.nan, np.float16)
    rows = []
    read = 0
    for row in order:
        if read > MOST_BYTES_SKETCHED:
            break
        with suppress(OSError, ValueError):
            read += max(Path(paths[row]).stat().st_size, LEAST_BYTES_A_FILE)
            rows.append(row)

    def sketch(row: int) -> None:
        with suppress(UnreadableImage):
            image = flatten(read_image(paths[row], reduced_for=DECODED_SIDE)).convert("F")
            values = np.asarray(image.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)).ravel()
            if values.std() >= LEAST_CONTRAST:
                found[row] = (values - values.mean()) / values.std()

    in_threads(sketch, rows)
    return found


def findings_in_words(found: Reviewed) -> dict[str, str]:
    trained = found.splits.count("train")
    unlabelled = found.splits.count(UNLABELLED)
    sets = found.duplicates
    words = {}
    if trained:
        words["suspects"] = f"{plural(len(found.suspects), 'label')} of {trained:,} "
        words["suspects"] += f"{'is' if len(found.suspects) == 1 else 'are'} worth a look."
    words["duplicates"] = f"{plural(len(sets), 'set')} of near-duplicates"
    if sets:
        labels = sum(one.across_labels for one in sets)
        splits = sum(one.across_splits for one in sets)
        words["duplicates"] += f": {labels:,} across labels, and {splits:,} across training and test"
    words["duplicates"] += "."
    if unlabelled:
        words["picks"] = f"{plural(len(found.found.picks), 'image')} of the {unlabelled:,} unlabelled to label next."
        if not len(found.found.picks):
            words["picks"] = f"{plural(unlabelled, 'image', 'has/have')} no label. --pick N chooses some to label."
        words["groups"] = f"{plural(len(found.found.groups), 'group')} of unfamiliar images may be new classes."
    return words


def suspects_table(found: Reviewed) -> Table:
    rows = [
        [found.ids[row], found.label(row), found.suggested(row) or "", number(found.chance(row))]
        for row in found.suspects[:ROWS_SHOWN]
    ]
    return Table(["Image", "Label", "Suggested", "Chance"], {"": rows}, text_columns=(0, 1, 2))


def write_review(found: Reviewed, page: Path) -> None:
    suspects = found.suspects[:MOST_IN_A_PART]
    picks = found.found.picks.tolist()
    duplicates = _first_few([copies.rows for copies in found.duplicates])
    groups = _first_few([group.tolist() for group in found.found.groups])
    shown = list(dict.fromkeys([*suspects, *picks, *(row for rows in duplicates + groups for row in rows)]))
    compared = {name for row in suspects + picks for name in (found.label(row), found.suggested(row))}
    typical = {name: rows for name, rows in found.typical.items() if name in compared}
    pictured = sorted({*shown, *chain(*typical.values())})
    jpegs = in_threads(lambda row: thumbnail(found.paths[row], found.digests[row], PICTURE_SIDE), pictured)
    data: Json = {
        # Choices that were made for another state of the cache do not come back.
        "store": "icon-review-" + digest(found.digests, found.labels, found.class_names, found.cache.header.saves),
        "classes": sorted(found.class_names),
        "images": {row: _described(found, row) for row in shown},
        "pictures": {row: data_url(jpeg) for row, jpeg in zip(pictured, jpegs, strict=True) if jpeg},
        "typical": list(typical.items()),
        "suspects": [[row, found.suggested(row), found.chance(row)] for row in suspects],
        "duplicates": duplicates,
        "sizes": {row: _size_of(found.paths[row]) for rows in duplicates for row in rows},
        "picks": [[row, found.suggested(row)] for row in picks],
        "groups": groups,
    }
    everything = {"suspects": found.suspects, "duplicates": found.duplicates, "groups": found.found.groups}
    cut = {part: len(data[part]) for part, whole in everything.items() if len(data[part]) < len(whole)}
    data["out"] = shlex.quote(str(found.cache.path))
    cache = found.cache.path.name
    template = templates().get_template("review.html")
    write_file(page, template.render(data=data, cache=cache, words=findings_in_words(found), cut=cut))


def _first_few(sets: Sequence[list[int]]) -> list[list[int]]:
    starts = accumulate(map(len, sets), initial=0)
    return [rows[:MOST_IN_A_PART] for rows, start in zip(sets, starts, strict=False) if start < MOST_IN_A_PART]


def _size_of(path: str) -> str:
    header = read_header(path)
    return f"{header.size[0]} × {header.size[1]} pixels, {size(Path(path).stat().st_size)}" if header else ""


def _described(found: Reviewed, row: int) -> dict[str, Any]:
    """An early format does not know an image's content, so its corrections go by the path."""
    content = digest_in_words(int(found.digests[row])) if found.has_digests else ""
    return {"path": found.ids[row], "split": found.splits[row], "label": found.label(row), "content": content}
