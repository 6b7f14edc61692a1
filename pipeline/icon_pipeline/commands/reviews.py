"""review."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import explain, say, show_grid, show_json


def review(
    cache: Annotated[
        Path, Argument(metavar="CACHE", callback=flags.A_CACHE, help="A cache from icon extract or icon import.")
    ],
    model: Annotated[Path | None, Option(callback=flags.A_MODEL, help="A model whose classes count as known.")] = None,
    pick: Annotated[int, Option(metavar="N", help="Choose this many unlabelled images to label next.")] = 0,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("review.html"),
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Find wrong labels, near-duplicates and what to label next, and write a page to decide on them."""
    from icon_pipeline.operations.reviewing import Reviewed
    from icon_pipeline.report.html import require_free
    from icon_pipeline.report.review import findings_in_words, suspects_grid, write_review

    require_free(out)
    found = Reviewed(cache, model, pick)
    write_review(found, out)
    if as_json:
        show_json(found.summary(out))
        return
    if found.suspects:
        show_grid(suspects_grid(found))
        say("")
    explain(*findings_in_words(found).values(), f"Open {out} in a browser to decide on them.")
