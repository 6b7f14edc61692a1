"""A review in words, and as the page on which the user decides."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

from icon_core.errors import plural
from icon_pipeline.cache.reader import PILE
from icon_pipeline.datasets.tables.correction_files import content_in_words
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.operations.pictures import thumbnail
from icon_pipeline.operations.reviewing import Reviewed
from icon_pipeline.report.grids import Grid
from icon_pipeline.report.html import data_url, templates
from icon_pipeline.report.models import ROWS_SHOWN
from icon_pipeline.report.summaries import number
from icon_pipeline.storage.atomic import write_file
from icon_pipeline.storage.digests import digest

PICTURE_SIDE = 176
MOST_IN_A_PART = 2000  # images, of the suspects, of the duplicates and of the groups


def findings_in_words(found: Reviewed) -> dict[str, str]:
    """For each part of the review that applies."""
    trained, piled, sets = found.splits.count("train"), found.splits.count(PILE), found.duplicates
    words = {}
    if trained:
        words["suspects"] = f"{plural(len(found.suspects), 'label')} of {trained:,} "
        words["suspects"] += f"{'is' if len(found.suspects) == 1 else 'are'} worth a look."
    words["duplicates"] = f"{plural(len(sets), 'set')} of near-duplicates"
    if sets:
        labels, splits = sum(one.across_labels for one in sets), sum(one.across_splits for one in sets)
        words["duplicates"] += f": {labels:,} across labels, and {splits:,} across training and test"
    words["duplicates"] += "."
    if piled:
        words["picks"] = f"{plural(len(found.found.picks), 'image')} of the {piled:,} unlabelled to label next."
        if not len(found.found.picks):
            words["picks"] = f"{plural(piled, 'image', 'has/have')} no label. --pick N chooses those to label next."
        words["groups"] = f"{plural(len(found.found.groups), 'group')} of unfamiliar images may be new classes."
    return words


def suspects_grid(found: Reviewed) -> Grid:
    rows = [
        [found.ids[row], found.label(row), found.suggested(row) or "", number(found.chance(row))]
        for row in found.suspects[:ROWS_SHOWN]
    ]
    return Grid(["Image", "Label", "Suggested", "Chance"], {"": rows}, text_columns=(0, 1, 2))


def write_review(found: Reviewed, page: Path) -> None:
    suspects, picks = found.suspects[:MOST_IN_A_PART], found.found.picks.tolist()
    duplicates = _first_few([copies.rows for copies in found.duplicates])
    groups = _first_few([group.tolist() for group in found.found.groups])
    shown = list(dict.fromkeys([*suspects, *picks, *(row for rows in duplicates + groups for row in rows)]))
    compared = {name for row in suspects + picks for name in (found.label(row), found.suggested(row))}
    typical = {name: rows for name, rows in found.typical.items() if name in compared}
    everything = {
        "suspects": len(found.suspects),
        "duplicates": len(found.duplicates),
        "groups": len(found.found.groups),
    }
    data = {
        # Choices that were made for another state of the cache do not come back.
        "store": "icon-review-" + digest(found.keys, found.labels, found.cache.class_names),
        "classes": sorted(found.class_names),
        "images": {row: _described(found, row) for row in shown},
        "pictures": dict(_pictures(found, {*shown, *(row for rows in typical.values() for row in rows)})),
        "typical": list(typical.items()),
        "suspects": [[row, found.suggested(row), found.chance(row)] for row in suspects],
        "duplicates": duplicates,
        "picks": [[row, found.suggested(row)] for row in picks],
        "groups": groups,
    }
    on_the_page = {"suspects": len(suspects), "duplicates": len(duplicates), "groups": len(groups)}
    cache = found.cache.path.name if found.cache.path.is_absolute() else str(found.cache.path)
    content = (
        templates()
        .get_template("review.html")
        .render(
            data=data,
            cache=cache,
            words=findings_in_words(found),
            cut={part: count for part, count in on_the_page.items() if count < everything[part]},
            command=shlex.join(["icon", "extract", "--corrections", "corrections.csv", "--out", cache]),
        )
    )
    write_file(page, content)


def _first_few(sets: Sequence[list[int]]) -> list[list[int]]:
    starts = accumulate(map(len, sets), initial=0)
    return [rows[:MOST_IN_A_PART] for rows, start in zip(sets, starts, strict=False) if start < MOST_IN_A_PART]


def _described(found: Reviewed, row: int) -> dict[str, Any]:
    """An early format does not know an image's content, so its corrections go by the path."""
    content = content_in_words(int(found.keys[row])) if found.has_contents or found.is_imported else ""
    return {"path": found.ids[row], "split": found.splits[row], "label": found.label(row), "content": content}


def _pictures(found: Reviewed, rows: Iterable[int]) -> Iterator[tuple[int, str]]:
    rows = sorted(rows) if found.has_contents else []
    with ThreadPoolExecutor(cpu_count()) as pool:
        jpegs = pool.map(lambda row: thumbnail(found.paths[row], found.keys[row], PICTURE_SIDE), rows)
        yield from ((row, data_url(jpeg)) for row, jpeg in zip(rows, jpegs, strict=True) if jpeg)
