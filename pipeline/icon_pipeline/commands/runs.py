"""The commands that make runs, and those that read them."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from icon_core.errors import IconError, plural
from icon_pipeline.commands import flags
from icon_pipeline.environment import log, require
from icon_pipeline.options import parse_assignments, split_list

GATE_FAILED = 3
ORDERS = 3
A_RUN = flags.present("run")
RunOut = Annotated[Path | None, Option(help="The run's folder. By default under runs/, named by its settings.")]
TestCache = Annotated[Path | None, flags.existing("cache", "For a model, one to test on. For a run, its own if moved.")]
Folder = Annotated[Path | None, Option(help="The folder for the results. By default under runs/.")]
Reported = Annotated[list[Path] | None, Argument(callback=A_RUN, help="What to show. By default the latest run.")]
Drop = Annotated[float | None, Option(metavar="POINTS", help="Exit with 3 if the old classes fall by more than this.")]
Protocols = Annotated[list[str] | None, Option(help="A column group, as B50:first_task=50:increment=10. Repeatable.")]
Reference = Annotated[str | None, Option(help="The method to take differences from. By default icon, or the first.")]
Columns = Annotated[str, Option(help="Of the tables, such as avg,last,state.")]
Search = Annotated[list[str] | None, Option(metavar="KEY=LOW:HIGH", help="Ask Optuna. Add :log, or give A,B,C.")]


def train(
    config: flags.Config,
    device: flags.Device,
    show: flags.Show,
    cache: flags.CachePath,
    method: flags.Method = None,
    out: RunOut = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to RUN/tensorboard.")] = False,
) -> None:
    """Learn a cache's classes task after task. Repeat it to resume."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.operations import tagging
    from icon_pipeline.report.summaries import headline_blocks
    from icon_pipeline.report.tags import tag_blocks
    from icon_pipeline.runs.config import make_config
    from icon_pipeline.runs.training import TensorBoard, Trainer

    if tensorboard:
        require("tensorboard", "--tensorboard")
    if (opened := Cache(cache)).has_tags:
        (run := tagging.train_tags(opened, config.merged(), out)).mark_latest()
        found = tagging.results_of(run)
        show(found, *tag_blocks(found), f"The run is in {run.path}.")
        return
    with closing(TensorBoard()) as board:
        # From the start, so that after a failure `icon evaluate` does not show an older run.
        trainer = Trainer(opened, device, watchers=[lambda run, _: run.mark_latest(), *[board] * tensorboard])
        results = trainer.train(make_config(config.merged(), opened.header.exemplars), out).results()
    show(results, *headline_blocks(results), f"The run is in {results.run}. Next: icon evaluate")


def evaluate(
    reading: flags.Reading,
    device: flags.Device,
    show: flags.Show,
    run: Annotated[Path | None, Argument(metavar="RUN|MODEL", callback=A_RUN, help="Or else the latest run.")] = None,
    cache: TestCache = None,
    dataset: Annotated[str | None, Option(help="Labelled images to test on: class folders or a manifest.")] = None,
    against: Annotated[Path | None, flags.existing("model or run", "An older model, to see what has changed.")] = None,
    max_drop: Drop = None,
) -> None:
    """Show what a run learned and forgot, or test a model on labelled images."""
    from icon_pipeline.model.tags import TagModel
    from icon_pipeline.operations import tagging
    from icon_pipeline.operations.evaluation import assess, evaluate_run
    from icon_pipeline.operations.prediction import LabelledSource
    from icon_pipeline.report.models import assessment_blocks, evaluation_blocks
    from icon_pipeline.report.tags import tag_blocks
    from icon_pipeline.runs.folder import latest_run, summary_of
    from icon_pipeline.runs.store import Run, load_model

    if max_drop is not None and not (against and max_drop >= 0):
        raise IconError("--max-drop takes 0 or more points, and needs --against OLDER_MODEL.")
    path = run or latest_run()
    has_tags = path.is_dir() and summary_of(path).has_tags
    if not (dataset or against or path.is_file() or (has_tags and cache)):
        results: Any = tagging.results_of(Run(path)) if has_tags else evaluate_run(Run(path), device, cache)
        show(results, *(tag_blocks if has_tags else evaluation_blocks)(results))
        return
    labelled = LabelledSource(dataset, cache, **reading)
    model = load_model(path, device, labelled.backbone_is_at)
    older = load_model(against, device, labelled.backbone_is_at) if against else None
    if older and older.has_tags != model.has_tags:
        raise IconError(f"{path} and {against} cannot be compared, since only one of them has tags.")
    if isinstance(model, TagModel):
        results = tagging.assess_tags(path, model, older, labelled)
    else:
        results = assess(path, model, against, older, labelled)
    show(results, *(tag_blocks if model.has_tags else assessment_blocks)(results))
    if max_drop is not None:
        if (old := results.old_classes) is None:
            raise IconError("No image is of a class that the older model knows, so --max-drop has nothing to check.")
        if (drop := round(old.before - old.after, 9)) > max_drop:
            log.error(f"Failed: the old classes fell by {drop:.2f} points, and --max-drop allows {max_drop:g}.")
            raise Exit(GATE_FAILED)


def report(
    device: flags.Device,
    show: flags.Show,
    runs: Reported = None,
    cache: TestCache = None,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("report.html"),
    figures: Annotated[Path | None, Option(help="Also save each figure into this folder.")] = None,
    figure_format: Annotated[str, Option(help="pdf, png or svg.")] = "pdf",
    without_kl: Annotated[bool, Option("--without-kl", help="Also train the first run with the KL off.")] = False,
) -> None:
    """Write one self-contained HTML page about runs, models, comparisons or sweeps."""
    from icon_pipeline.report.page import write_report
    from icon_pipeline.runs.folder import latest_run

    files = write_report(runs or [latest_run()], device, out, without_kl, cache, figures, figure_format)
    saved = f", and {plural(len(files['figures']), 'figure')} into {figures}" if figures else ""
    show(files, f"Wrote {out}{saved}.")


def stabilize(
    device: flags.Device,
    show: flags.Show,
    run: Annotated[Path, Argument(callback=A_RUN, help="A finished run whose cache has views.")],
    objective: Annotated[str, Option(help="stable-map, simclr, moco, byol, simsiam or barlow.")] = "stable-map",
    out: RunOut = None,
    factors: Annotated[str, Option(help="Fit on these views alone, such as rotation,augment.")] = "",
    first_task_only: Annotated[bool, Option("--first-task-only", help="Keep the result continual.")] = False,
    assignments: flags.Assignments = None,
    cache: Annotated[Path | None, flags.existing("cache", "Where the run's cache is now, if it has moved.")] = None,
) -> None:
    """Fit a feature map against image shifts, and write a new run with it."""
    from icon_pipeline.report.summaries import geometry_table, headline_blocks
    from icon_pipeline.runs import stabilizing

    settings = parse_assignments(assignments or ())
    made = stabilizing.stabilize(run, objective, split_list(factors), first_task_only, settings, device, out, cache)
    made.mark_latest()
    results = made.results()
    assert results.stabilized
    last = f"The run is in {made.path}. Next: icon evaluate"
    show(results, geometry_table(results.stabilized), "", *headline_blocks(results), last)


def compare(
    context: Context,
    config: flags.Config,
    device: flags.Device,
    show: flags.Show,
    cache: Annotated[list[Path], flags.existing("cache", "A cache. Repeat it for a group of columns for each.")],
    protocol: Protocols = None,
    methods: Annotated[str, Option(help="Such as Ours=mine,lda,icon:kl_weight=0. By default all that fit.")] = "",
    reference: Reference = None,
    orders: Annotated[int | None, Option(help="Class orders, from consecutive seeds. By default 3.")] = None,
    ablation: Annotated[bool, Option("--ablation", help="Add the reference with each of its parts removed.")] = False,
    columns: Columns = "",
    repeat: Annotated[Path | None, flags.existing("comparison", "Run this comparison again, and check it.")] = None,
    out: Folder = None,
) -> None:
    """Run several methods over several class orders, into one table. Finished runs are reused."""
    from icon_pipeline.report import experiments
    from icon_pipeline.runs import comparison
    from icon_pipeline.runs.comparison_plan import ComparisonPlan

    caches = comparison.open_caches(cache)
    repeated = None
    if repeat and any((*config, protocol, methods, reference, orders, ablation, columns)):
        raise IconError("--repeat runs a comparison as it was. Add only --cache, --plugin, --device and --out.")
    if repeat:
        result, repeated = comparison.repeat(repeat, caches, device, out)
    else:
        chosen = experiments.checked_columns(split_list(columns))
        plan = ComparisonPlan(split_list(methods), config, ORDERS if orders is None else orders, reference)
        groups = plan.groups(caches, protocol or (), ablation)
        result = comparison.compare(groups, device, out, command=context.meta["command"], columns=chosen)
    experiments.save_comparison(result)
    words = [experiments.meaning_of(result), f"{result.path} has this table as JSON, CSV, Markdown and LaTeX."]
    words += [experiments.agreement_in_words(repeated)] if repeated else []
    show(result.as_json() | {"repeat": repeated}, experiments.comparison_table(result), ["", *words])
    if repeated and not repeated.agrees:
        raise Exit(GATE_FAILED)


def sweep(
    config: flags.Config,
    device: flags.Device,
    show: flags.Show,
    cache: flags.CachePath,
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B,C", help="Try every combination. Repeatable.")] = None,
    search: Search = None,
    trials: Annotated[int, Option(help="How many settings a search tries.")] = 20,
    jobs: Annotated[int | None, Option(help="Parallel processes. By default one for each core, up to four.")] = None,
    metric: Annotated[str, Option(help="avg or last.")] = "avg",
    prune: Annotated[bool | None, Option(help="Stop weak trials early. By default only a search does.")] = None,
    method: flags.Method = None,
    out: Folder = None,
) -> None:
    """Tune config keys on validation rows; by default lr, kl_weight and latent_dim. Repeat it to resume."""
    from icon_pipeline.report.experiments import sweep_table
    from icon_pipeline.runs.sweep import SweepPlan, parse_space, run_sweep

    plan = SweepPlan(parse_space(grid or ()), parse_space(search or ()), trials, jobs, metric, prune)
    result = run_sweep(cache, config.merged(), plan, device, out)
    last = f"These are validation figures. Next: icon train --cache {cache} --config {result.config_file}"
    show(result, sweep_table(result), "", *result.caveats, last)


def synthetic(
    show: flags.Show,
    seeds: Annotated[int, Option(help="How many simulations, each with and without the KL.")] = 5,
    assignments: flags.Assignments = None,
    out: Annotated[Path, Option(help="The folder for the table and the figure.")] = Path("runs/synthetic"),
) -> None:
    """Run the paper's simulation (section 6.1), with and without the KL."""
    from icon_pipeline.report.experiments import run_simulation, simulation_table

    result = run_simulation(seeds, parse_assignments(assignments or ()), out)
    show(result, simulation_table(result), "", f"The latents are drawn in {result.figure}.")
