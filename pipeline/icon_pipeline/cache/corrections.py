"""The corrections that a cache remembers from one update to the next."""

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.cache.group import Damaged, Group, text_column
from icon_pipeline.cache.reader import Cache
from icon_pipeline.datasets.corrections import Corrections, Subject
from icon_pipeline.storage.atomic import appearing_whole, put_back

GROUP = "corrections"
COLUMNS = ("content", "label_in_the_dataset", "only_id", "label")


def remembered(cache: Cache | None) -> dict[Subject, str]:
    if cache is None:
        return {}
    put_back(path := cache.path / GROUP)
    if not path.exists():
        return {}
    try:
        columns = [Group(path).column(name).tolist() for name in COLUMNS]
    except Damaged as error:
        raise IconError(f"{path} is damaged. Delete it, and give the files of --corrections again.") from error
    return {Subject(*subject): label for *subject, label in zip(*columns, strict=True)}


def remember(cache: Cache, corrections: Corrections) -> None:
    if corrections != remembered(cache):
        rows, path = [(*subject, label) for subject, label in corrections.items()], cache.path / GROUP
        contents, *texts = ([row[place] for row in rows] for place in range(len(COLUMNS)))
        columns = dict(zip(COLUMNS, (np.array(contents, np.int64), *map(text_column, texts)), strict=True))
        with appearing_whole(path, replaces=path.exists()) as scratch:
            Group.write(scratch, {}, columns)
