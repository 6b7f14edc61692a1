"""What `icon review` prints. A row counts from 0 in its split, and a path is None for imported features."""

from icon_pipeline.schema.frozen import Frozen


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
    suspects: list[Suspect]  # those that are worth a look, the most doubtful first
    duplicates: list[list[str]]  # those across labels first, and then those across training and test
    picks: list[Pick]
    groups: list[list[int]]  # rows of `unlabelled`
