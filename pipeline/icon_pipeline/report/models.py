"""What a model learned or scored, in words and tables."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from icon_core.errors import plural, some
from icon_pipeline.environment import log, warn
from icon_pipeline.operations.editing import Changed
from icon_pipeline.operations.evaluation import Against, Assessment, ByClass, Evaluation, Mistake
from icon_pipeline.operations.exporting import Exported
from icon_pipeline.operations.learning import Learned
from icon_pipeline.report import summaries
from icon_pipeline.report.predictions import unfamiliar_in_words
from icon_pipeline.report.summaries import counted
from icon_pipeline.report.tables import Block, Table, number, size
from icon_pipeline.runs.folder import Results

ROWS_SHOWN = 10
WORST_SHOWN = 5


def classes_table(found: ByClass, against: Against | None = None, most: int | None = None) -> Table:
    """The classes that were tested, the lowest recall first."""
    tested = [(scores.recall, name) for name, scores in found.per_class.items() if scores.recall is not None]
    rows = []
    for _, name in sorted(tested)[:most]:
        scores = found.per_class[name]
        changes = [str(against.per_class[name].won), str(against.per_class[name].lost)] if against else []
        rows.append([name, f"{scores.images:,}", number(scores.recall, 1), number(scores.precision, 1), *changes])
    return Table(["Class", "Images", "Recall, %", "Precision, %", *(["Won", "Lost"] if against else [])], {"": rows})


def confusions_table(found: ByClass) -> Table:
    rows = [
        [pair.label, pair.predicted, f"{pair.images} of {found.per_class[pair.label].images}"]
        for pair in found.confusions[:ROWS_SHOWN]
    ]
    return Table(["Class", "Taken for", "Images"], {"": rows}, text_columns=(0, 1))


def verdict(found: ByClass, accuracy: float | None, results: Results | None = None) -> str:
    """How good, which class is the weakest, and with a run's `results` how much was forgotten and where."""
    tested = sorted((one.recall, name) for name, one in found.per_class.items() if one.recall is not None)
    if accuracy is None or not tested:
        return "There are no test images, so nothing says how good it is."
    kind = results.evaluated_on if results else "test"
    images = plural(sum(one.images for one in found.per_class.values()), f"{kind} image")
    sentences = [f"It labels {accuracy:.1f}% of {images} correctly."]
    if len(tested) > 1 and tested[0][0] < 100:
        sentences.append(f"The weakest class is {tested[0][1]}: it finds {tested[0][0]:.1f}% of its images.")
    if results and len(results.accuracy_matrix) > 1:
        lost, task = max((points or 0, task) for task, points in enumerate(results.forgetting_by_task))
        names = results.task_names[task] if results.task_names else some(results.task_classes[task], 3)
        worst = f"and task {task + 1} ({names}) lost the most, {lost:.1f}"
        forgot = f"Earlier tasks lost {results.forgetting:.1f} points on average, {worst}."
        sentences.append(forgot if lost > 0 else "No earlier task lost any accuracy.")
    return " ".join([*sentences, *untested(found)])


def untested(found: ByClass) -> list[str]:
    names = [name for name, one in found.per_class.items() if not one.images]
    return [f"{some(names)} {'has' if len(names) == 1 else 'have'} no test images."] if names else []


def mistakes_table(mistakes: Sequence[Mistake], title: str = "Image") -> Table:
    rows = [[one.path, one.label, one.predicted, number(one.probability, 3)] for one in mistakes[:ROWS_SHOWN]]
    notes = [f"--json lists all {len(mistakes):,}."] if len(mistakes) > ROWS_SHOWN else []
    return Table([title, "Class", "Taken for", "Probability"], {"": rows}, text_columns=(0, 1, 2), notes=notes)


def changes_in_words(found: Assessment) -> list[str]:
    """Since the older model. An accuracy over all classes would credit this one with those that the other lacked."""
    older = found.against
    old = found.old_classes
    new = found.new_classes
    assert older
    lines = [f"No image is of a class that {older.model} knows."]
    if old:
        low, high = old.interval
        lines = [
            f"Old classes: {old.before:.2f} before, {old.after:.2f} now, on {plural(old.images, 'image')}. "
            f"The change is {old.after - old.before:+.2f}, with a 95% interval of {low:+.2f} to {high:+.2f}."
        ]
    if new:
        lines.append(f"New classes: {new.accuracy:.2f} on {plural(new.images, 'image')}.")
    return [*lines, f"Lost: {plural(older.lost, 'image')} that {older.model} had right."]


def caveats_of(found: Assessment) -> list[str]:
    lines = []
    if found.unknown_classes:
        lines.append(f"The model does not know {some(found.unknown_classes)}, whose images count as wrong.")
    return lines + left_out_lines(found.already_learned)


def left_out_lines(already_learned: int) -> list[str]:
    return [f"Left out {plural(already_learned, 'image')} that the model has learned."] if already_learned else []


def trust_in_words(found: Assessment) -> list[str]:
    lines = [
        f"Balanced accuracy {found.balanced_accuracy:.2f}. Its labels have a mean probability of "
        f"{found.confidence:.1f}%, and a calibration error of {found.calibration_error:.1f} points."
    ]
    lines += [] if found.unfamiliar is None else [unfamiliar_in_words(found.unfamiliar, found.images)]
    return lines + ([] if found.cost is None else [f"By the model's costs, its labels cost {found.cost:,.10g} in all."])


def warn_about(result: Learned) -> None:
    for found in result.doubts:
        warn(
            f"the model took {len(found.paths):,} of the {found.images:,} new images of {found.label} for "
            f"{found.taken_for}: {some(found.paths, 3)}. Check their labels."
        )
    if result.doubts and result.replaced:
        log.warning(f"To undo this: {shlex.join(['cp', result.replaced, result.model])}")
    if result.outdated:
        log.warning(
            f"The cache has lost images that the model holds: {counted(result.outdated)}. --sync withdraws them."
        )


def lines_about(result: Learned) -> Iterator[str]:
    if result.repeated:
        rest = ", so nothing was added" if result.already_learned else ""
        yield f"{plural(result.repeated, 'image', 'was/were')} learned before{rest}."
    if result.test_images:
        yield f"Passed over {plural(result.test_images, 'test image')}. --force learns them, and spoils later tests."
    if result.forgotten:
        yield f"Passed over {some(result.forgotten)}, which an edit has dropped. --classes brings a class back."
    if result.already_learned and not (result.repeated or result.test_images or result.forgotten):
        yield "The model knew those names, so nothing was added."
    if moves := Counter(f"{one.learned_as} to {one.label}" for one in result.relabelled):
        yield f"Moved: {counted(dict(moves))}."
    parts = {"Added": result.added, "Updated": result.updated, "Withdrawn": result.withdrawn}
    yield from (f"{title}: {counted(counts)}." for title, counts in parts.items() if counts)
    if result.named:
        yield f"Named: {some(result.named, 20)}."
    yield f"{result.model} knows {plural(result.classes, result.noun)}."


def evaluation_blocks(results: Evaluation) -> Iterator[Block]:
    tasks = len(results.accuracy_matrix)
    yield f"{results.method}, {plural(len(results.class_order), 'class')} in {plural(tasks, 'task')}: {results.run}"
    which = "each task" if tasks <= summaries.WIDEST_MATRIX else "some tasks (--json has all)"
    yield from ("", f"Accuracy in % on {which}, after each task", summaries.matrix_table(results), "")
    for name, found in results.factors.items():
        yield from (summaries.levels_table(name, found), "")
    if results.confusions:
        yield from (replace(classes_table(results, most=WORST_SHOWN), notes=["The classes of the lowest recall."]), "")
    if results.factors:
        yield from (summaries.factors_table(results.factors), "")
    yield from summaries.headline_blocks(results)


def assessment_blocks(found: Assessment) -> Iterator[Block]:
    if older := found.against:
        yield [*changes_in_words(found), ""]
        yield from (mistakes_table(older.lost_images, "Lost image"), "") if older.lost else ()
    yield from (classes_table(found, older), "")
    if found.mistakes and not older:
        yield from (confusions_table(found), "", mistakes_table(found.mistakes), "")
    yield from (f"Accuracy {found.accuracy:.2f} on {plural(found.images, 'image')}.", trust_in_words(found))
    yield from caveats_of(found)
    yield from untested(found)


def classes_in_words(result: Changed) -> str:
    costs = f" Costs: {summaries.costs_in_words(result.costs)}." if result.costs else ""
    return f"{result.model} knows {plural(result.classes, result.noun)}: {counted(result.class_counts)}.{costs}"


def export_in_words(result: Exported) -> Iterator[str]:
    written = f"{result.model} ({plural(result.classes, result.noun)}, {size(result.bytes)})" if result.bytes else None
    yield f"Wrote {' and '.join(filter(None, (written, result.onnx, result.onnx_images)))}."
    for graph, found in ((result.onnx, result.onnx_agreement), (result.onnx_images, result.onnx_images_agreement)):
        if found:
            yield f"{graph} gives the model's label for {found.same_label} of {plural(found.images, 'image')}."
        elif graph:
            yield f"{graph} was checked on random input only. To check it on your images, give their --cache."
