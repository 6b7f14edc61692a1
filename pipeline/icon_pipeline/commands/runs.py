"""train, evaluate, report, stabilize and demo."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_evaluation, show_headline, show_json, show_table
from icon_pipeline.plugins import load_plugins

RunOut = Annotated[Path | None, Option(help="The run's folder. By default under runs/, named by its settings.")]


def train(
    cache: flags.CachePath,
    method: flags.Method = None,
    tasks: flags.Tasks = None,
    first_task: flags.FirstTask = None,
    seed: flags.Seed = None,
    classes: flags.Classes = None,
    order: flags.Order = None,
    validation: flags.Validation = None,
    config: flags.ConfigFile = None,
    assignments: flags.Assignments = None,
    out: RunOut = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to RUN/tensorboard.")] = False,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Learn a cache's classes task after task. Repeat it to resume."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.devices import choose_device
    from icon_pipeline.runs import training
    from icon_pipeline.runs.config import make_config

    load_plugins(plugins or ())
    values = flags.config_values(
        config,
        assignments,
        method=method,
        tasks=tasks,
        first_task=first_task,
        seed=seed,
        classes=classes,
        order=order,
        validation=validation,
    )
    opened = Cache(cache)
    run = training.train(
        opened,
        make_config(values, opened.exemplars),
        choose_device(device),
        out,
        as_latest=True,
        tensorboard=tensorboard,
    )
    if as_json:
        show_json(run.results())
    else:
        show_headline(run.results())
        say(f"The run is in {run.path}. Next: icon evaluate")


def evaluate(
    run: Annotated[Path | None, Argument(help="By default the latest run.")] = None,
    cache: flags.MovedCache = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Check a run's model on the test split, and show what was learned and forgotten."""
    from icon_pipeline.devices import choose_device
    from icon_pipeline.runs.evaluation import evaluate_run
    from icon_pipeline.runs.store import Run, latest_run

    load_plugins(plugins or ())
    (show_json if as_json else show_evaluation)(evaluate_run(Run(run or latest_run()), choose_device(device), cache))


def report(
    runs: Annotated[
        list[Path] | None, Argument(help="Runs, or a comparison's folder. By default the latest run.")
    ] = None,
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
    """Write one self-contained HTML page about runs or a comparison."""
    from icon_pipeline.devices import choose_device
    from icon_pipeline.report.page import write_report
    from icon_pipeline.runs.store import latest_run

    load_plugins(plugins or ())
    result = write_report(runs or [latest_run()], out, choose_device(device), figures, figure_format, without_kl)
    if as_json:
        show_json(result)
    else:
        say(f"Wrote {out}" + (f", and {len(result['figures'])} figures into {figures}." if figures else "."))


def stabilize(
    run: Annotated[Path, Argument(help="A finished run whose cache has views.")],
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
    from icon_pipeline.devices import choose_device
    from icon_pipeline.runs import stabilizing
    from icon_pipeline.runs.config import parse_assignments, split_list
    from icon_pipeline.runs.store import Run

    load_plugins(plugins or ())
    changes = parse_assignments(assignments or ())
    made = stabilizing.stabilize(
        Run(run), choose_device(device), out, objective, split_list(factors), first_task_only, changes, cache
    )
    made.mark_latest()
    results = made.results()
    if as_json:
        show_json(results)
        return
    before, after = (results["stabilized"][when] for when in ("before", "after"))
    rows = [[name.replace("_", " ").capitalize(), f"{before[name]:.3f}", f"{after[name]:.3f}"] for name in before]
    show_table([objective, "Before", "After"], {"": rows})
    say("")
    show_headline(results)
    say(f"The run is in {made.path}. Next: icon evaluate")


def demo(
    out: Annotated[Path, Option(help="The folder for the cache, the runs and the report.")] = Path("icon-demo"),
    backbone: Annotated[str, Option(help="A small pretrained backbone.")] = "timm:resnet18.a1_in1k",
    weights: flags.Weights = None,
    device: flags.Device = "auto",
    as_json: flags.AsJson = False,
) -> None:
    """Extract, train, evaluate and report on handwritten digits."""
    from icon_pipeline.demo import run_demo

    results = run_demo(out, backbone, weights, device)
    if as_json:
        show_json(results)
    else:
        show_evaluation(results)
        say(f"Open {results['report']} in a browser.")
