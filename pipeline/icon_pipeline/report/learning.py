"""What `icon learn` did, and what it left, in words."""

import shlex
from collections.abc import Iterator

from icon_core.errors import plural, some
from icon_pipeline.report.models import counted
from icon_pipeline.schema.models import Learned

TRACES = (
    "A withdrawn image can still leave a trace: in the network, the pooled covariance, a tuned backbone and the kept "
    "earlier models. To be rid of it, run icon train on the cache, extract afresh first if the backbone was tuned, "
    "and delete the earlier models and runs."
)


def warnings_about(result: Learned, synced: bool) -> Iterator[str]:
    for doubt in result.doubts:
        yield (
            f"Warning: the model took {len(doubt.paths):,} of the {doubt.images:,} new images of {doubt.label} for "
            f"{doubt.taken_for}: {some(doubt.paths, 3)}. Check their labels."
        )
    if result.doubts and result.replaced:
        yield f"To undo this: {shlex.join(['cp', result.replaced, result.model])}"
    if result.outdated and not synced:
        yield (
            f"The model holds {plural(sum(result.outdated.values()), 'image')} that the cache has relabelled or lacks: "
            f"{counted(result.outdated)}. If it has all that belongs in those classes, --sync corrects them."
        )


def lines_about(result: Learned, synced: bool) -> Iterator[str]:
    if result.repeated:
        rest = ", so nothing was added" if result.already_learned else ""
        yield f"{plural(result.repeated, 'image', 'was/were')} learned before{rest}."
    elif result.already_learned:
        yield "The model knew those names, so nothing was added."
    if staying := [one for one in result.relabelled if not synced or one.learned_as not in result.relearned]:
        images = some(f"{one.path} ({one.learned_as}, now {one.label})" for one in staying)
        yield f"{plural(len(staying), 'image', 'stays/stay')} under an earlier label{' too' * synced}: {images}."
        if synced:
            yield "--sync leaves alone a class that the cache lacks. icon edit --forget drops one."
        else:
            yield "To change that, give a cache of all their classes' images, with --sync."
    withdrawn = result.outdated if synced else {}
    parts = {
        "Added": result.added,
        "Updated": result.updated,
        "Withdrawn": withdrawn,
        "Learned again": result.relearned,
    }
    yield from (f"{title}: {counted(counts)}." for title, counts in parts.items() if counts)
    if result.named:
        yield f"Named: {some(result.named, 20)}."
    if withdrawn:
        yield TRACES
    yield f"{result.model} knows {plural(result.classes, 'class')}."
