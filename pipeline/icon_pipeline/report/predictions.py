"""A model's answers, in words and tables."""

from collections import Counter
from collections.abc import Iterator, Sequence

from icon_core.errors import plural
from icon_pipeline.operations.prediction import EXPECTED_UNFAMILIAR, Answer, Prediction, TagPrediction, unfamiliar_share
from icon_pipeline.report.summaries import counted
from icon_pipeline.report.tables import Table, number


def predictions_table(entries: Sequence[Prediction]) -> Table:
    if tagged := [entry for entry in entries if isinstance(entry, TagPrediction)]:
        tags = (", ".join(f"{name} ({one.probabilities[name]:.2f})" for name in one.tags) or "–" for one in tagged)
        return Table(
            ["Image", "Tags"], {"": [[one.path or "", own] for one, own in zip(tagged, tags, strict=True)]}, (0, 1)
        )
    rows = []
    for entry in entries:
        verdict = "unknown" if entry.unknown else ""
        numbers = number(entry.probability, 3), number(entry.novelty, 3)
        rows.append([entry.path or "", entry.label or "–", *numbers, verdict])
        rows += [["", other.label, number(other.probability, 3), "", ""] for other in entry.top[1:]]
    shown = 3 + any(entry.novelty is not None for entry in entries) + any(entry.unknown for entry in entries)
    header = ["Image", "Label", "Probability", "Novelty", "Rejected"]
    return Table(header[:shown], {"": [row[:shown] for row in rows]}, text_columns=(0, 1, 4))


def batch_in_words(entries: Sequence[Prediction]) -> Iterator[str]:
    if len(read := [entry for entry in entries if entry.label]) > 1:
        counts = Counter(entry.label or "" for entry in read if not entry.unknown)
        unknown = len(read) - counts.total()
        parts = [counted(dict(counts.most_common()))] * bool(counts) + [f"{unknown:,} unknown"] * bool(unknown)
        yield f"Of {plural(len(read), 'image')}: {'; '.join(parts)}."
        if novelties := [entry.novelty for entry in read if entry.novelty is not None]:
            yield unfamiliar_in_words(unfamiliar_share(novelties), len(read))


def unfamiliar_in_words(share: float, images: int) -> str:
    """Beyond three standard errors, and twice what is expected, it is no chance."""
    expected = 100 * EXPECTED_UNFAMILIAR
    differs = share > expected + max(expected, 3 * (expected * (100 - expected) / images) ** 0.5)
    verdict = " They differ from the training images, so trust the probabilities less." * differs
    return f"{share:.1f}% of the images are unfamiliar, where {expected:g}% are expected.{verdict}"


def prediction_rows(entries: Sequence[Prediction], wide: bool) -> list[dict[str, object]]:
    """One for each label of each image, or if `wide` for each image."""
    if tagged := [entry for entry in entries if isinstance(entry, TagPrediction)]:
        names = max((one.probabilities for one in tagged), key=len)
        chances = ({f"probability_{name}": one.probabilities.get(name) for name in names} for one in tagged)
        return [
            {"path": one.path, "tags": "; ".join(one.tags), **own} for one, own in zip(tagged, chances, strict=True)
        ]
    rows = list[dict[str, object]]()
    most = max((len(entry.top) for entry in entries), default=1)
    for entry in entries:
        more: dict[str, object] = {"novelty": entry.novelty, "unknown": entry.unknown}
        answers: Sequence[Answer | Prediction] = entry.top or [entry] * (most if wide else 1)
        if wide:
            rows.append({"path": entry.path} | _cells(entry) | more)
            for rank, answer in enumerate(answers[1:], 2):
                rows[-1] |= _cells(answer, f"_{rank}")
        else:
            rows += [{"path": entry.path, "rank": rank} | _cells(one) | more for rank, one in enumerate(answers, 1)]
    return rows


def _cells(answer: Answer | Prediction, suffix: str = "") -> dict[str, object]:
    return {f"label{suffix}": answer.label, f"probability{suffix}": answer.probability}
