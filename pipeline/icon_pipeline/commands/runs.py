"""train, evaluate, report and stabilize."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from icon_core.errors import IconError, plural
from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_assessment, show_evaluation, show_grid, show_headline, show_json
from icon_pipeline.config.parsing import parse_assignments, split_list
from icon_pipeline.environment.terminal import note
from icon_pipeline.schema.assessments import OldClasses

GATE_FAILED = 3

RunOut = Annotated[Path | None, Option(help="The run's folder. By default under runs/, named by its settings.")]
TestCache = Annotated[
    Path | None,
    Option(
        callback=flags.A_CACHE, help="For a model, a cache to test it on. For a run, its own cache if that has moved."
    ),
]


@flags.configurable
@flags.on_its_device
def train(
    values: flags.Values,
    cache: flags.CachePath,
    method: flags.Method = None,
    out: RunOut = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to RUN/tensorboard.")] = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Learn a cache's classes task after task. Repeat it to resume."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.config.keys import make_config
    from icon_pipeline.environment.extras import require
    from icon_pipeline.runs.logs import Board
    from icon_pipeline.runs.training import Trainer, Watcher

    if tensorboard:
        require("tensorboard", "--tensorboard")
    opened = Cache(cache)
    chosen = make_config(values, opened.exemplars)
    with closing(Board()) as board:
        # From the start, so that after a failure `icon evaluate` does not show an older run.
        watchers: list[Watcher] = [lambda run, _: run.mark_latest()]
        if tensorboard:
            watchers.append(board)
        run = Trainer(opened, device, watchers=watchers).train(chosen, out)
    if as_json:
        show_json(run.results())
    else:
        show_headline(run.results())
        say(f"The run is in {run.path}. Next: icon evaluate")


@flags.with_reading_options
@flags.on_its_device
def evaluate(
    values: flags.Values,
    run: Annotated[
        Path | None, Argument(metavar="RUN|MODEL", callback=flags.present("run"), help="By default the latest run.")
    ] = None,
    cache: TestCache = None,
    dataset: Annotated[str | None, Option(help="Labelled images to test on: class folders or a manifest.")] = None,
    against: Annotated[
        Path | None, Option(callback=flags.A_MODEL, help="An older model, to see what was won and lost since.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Exit with status 3 if the old classes fall by more than this.")
    ] = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show what a run learned and forgot, or test a model on labelled images."""
    from icon_pipeline.operations.assessment import assess
    from icon_pipeline.operations.lessons import Labelled
    from icon_pipeline.runs.evaluation import evaluate_run
    from icon_pipeline.runs.folder import latest_run
    from icon_pipeline.runs.store import Run

    if max_drop is not None and not (against and max_drop >= 0):
        raise IconError("--max-drop takes 0 or more points, and needs --against OLDER_MODEL.")
    path = run or latest_run()
    if dataset or against or path.is_file():
        found = assess(path, against, Labelled(dataset, cache, **values), device)
        (show_json if as_json else show_assessment)(found)
        if max_drop is not None:
            _gate(found.old_classes, max_drop)
    else:
        (show_json if as_json else show_evaluation)(evaluate_run(Run(path), device, cache))


def _gate(old: OldClasses | None, max_drop: float) -> None:
    if old is None:
        raise IconError("No image is of a class that the older model knows, so --max-drop has nothing to check.")
    if (drop := round(old.before - old.after, 9)) > max_drop:
        note(f"Failed: the old classes fell by {drop:.2f} points, and --max-drop allows {max_drop:g}.")
        raise Exit(GATE_FAILED)


@flags.on_its_device
def report(
    runs: Annotated[
        list[Path] | None,
        Argument(callback=flags.present("run"), help="Runs, models, comparisons or sweeps. By default the latest run."),
    ] = None,
    cache: TestCache = None,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("report.html"),
    figures: Annotated[Path | None, Option(help="Also save each figure into this folder.")] = None,
    figure_format: Annotated[str, Option(help="pdf, png or svg.")] = "pdf",
    without_kl: Annotated[
        bool, Option("--without-kl", help="Also train and show the first run with the KL off.")
    ] = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write one self-contained HTML page about runs, models, comparisons or sweeps."""
    from icon_pipeline.experiments.gathering import gather
    from icon_pipeline.report.page import ReportTarget, write_report
    from icon_pipeline.runs.folder import latest_run

    target = ReportTarget(out, figures, figure_format)
    result = write_report(gather(runs or [latest_run()], device, without_kl, cache), target)
    if as_json:
        show_json(result)
    else:
        say(f"Wrote {out}" + (f", and {plural(len(result.figures), 'figure')} into {figures}." if figures else "."))


@flags.on_its_device
def stabilize(
    run: Annotated[Path, Argument(callback=flags.present("run"), help="A finished run whose cache has views.")],
    objective: Annotated[str, Option(help="stable-map, simclr, moco, byol, simsiam or barlow.")] = "stable-map",
    out: RunOut = None,
    factors: Annotated[str, Option(help="Fit on these views alone, such as rotation,augment.")] = "",
    first_task_only: Annotated[bool, Option("--first-task-only", help="Keep the result continual.")] = False,
    assignments: flags.Assignments = None,
    cache: flags.MovedCache = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Fit a feature map against image shifts, and write a new run with it."""
    from icon_pipeline.experiments import stabilizing
    from icon_pipeline.report.summaries import geometry_grid
    from icon_pipeline.runs.store import Run

    plan = stabilizing.MapPlan(objective, split_list(factors), first_task_only, parse_assignments(assignments or ()))
    made = stabilizing.stabilize(Run(run), plan, device, out, cache)
    made.mark_latest()
    results = made.results()
    if as_json:
        show_json(results)
        return
    assert results.stabilized
    show_grid(geometry_grid(results.stabilized))
    say("")
    show_headline(results)
    say(f"The run is in {made.path}. Next: icon evaluate")
