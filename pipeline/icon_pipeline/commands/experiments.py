"""compare, sweep and synthetic."""

from pathlib import Path
from typing import Annotated

from typer import Option

from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_grid, show_json
from icon_pipeline.config.plugins import load_plugins

Folder = Annotated[Path | None, Option(help="The folder for the results. By default under runs/.")]


def compare(
    cache: flags.CachePath,
    methods: Annotated[str, Option(help="Such as icon,lda,icon:kl_weight=0. By default all that fit the cache.")] = "",
    orders: Annotated[int, Option(help="Class orders, from consecutive seeds.")] = 3,
    ablation: Annotated[bool, Option("--ablation", help="Compare icon with each of its parts removed.")] = False,
    tasks: flags.Tasks = None,
    first_task: flags.FirstTask = None,
    seed: flags.Seed = None,
    classes: flags.Classes = None,
    validation: flags.Validation = None,
    config: flags.ConfigFile = None,
    assignments: flags.Assignments = None,
    out: Folder = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run several methods over several class orders, into one table. Finished runs are reused."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.config.parsing import split_list
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.experiments import comparison
    from icon_pipeline.report.comparisons import comparison_grid, save_comparison

    load_plugins(plugins or ())
    values = flags.config_values(
        config,
        assignments,
        tasks=tasks,
        first_task=first_task,
        seed=seed,
        classes=classes,
        validation=validation,
    )
    opened = Cache(cache)
    variants = [
        *(comparison.default_methods(opened, ablation) if ablation or not methods else ()),
        *split_list(methods),
    ]
    result = comparison.compare(opened, variants, orders, values, choose_device(device), out)
    save_comparison(result)
    if as_json:
        show_json(result)
        return
    show_grid(comparison_grid(result))
    say(
        "",
        f"On the {result.evaluated_on} rows: mean ± standard deviation over the orders, and paired 95% intervals.",
        f"{result.path} has this table as JSON, CSV, Markdown and LaTeX.",
    )


def sweep(
    cache: flags.CachePath,
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B,C", help="Try every combination. Repeatable.")] = None,
    search: Annotated[
        list[str] | None, Option(metavar="KEY=LOW:HIGH", help="Search with Optuna; add :log, or give A,B,C.")
    ] = None,
    trials: Annotated[int, Option(help="How many settings a search tries.")] = 20,
    jobs: Annotated[int | None, Option(help="Parallel processes. By default one for each core, up to four.")] = None,
    metric: Annotated[str, Option(help="avg or last.")] = "avg",
    prune: Annotated[
        bool | None, Option(help="Stop weak trials early. By default a search does and a grid does not.")
    ] = None,
    method: flags.Method = None,
    tasks: flags.Tasks = None,
    seed: flags.Seed = None,
    config: flags.ConfigFile = None,
    assignments: flags.Assignments = None,
    out: Folder = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Tune config keys on validation rows; by default lr, kl_weight and latent_dim. Repeat it to resume."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.environment.devices import choose_device
    from icon_pipeline.experiments import sweep as sweeps
    from icon_pipeline.experiments.spaces import parse_space
    from icon_pipeline.report.sweeps import sweep_grid

    load_plugins(plugins or ())
    values = flags.config_values(config, assignments, method=method, tasks=tasks, seed=seed)
    plan = sweeps.SweepPlan(parse_space(grid or ()), parse_space(search or ()), trials, jobs, metric, prune)
    result = sweeps.sweep(Cache(cache), values, plan, choose_device(device), out)
    if as_json:
        show_json(result)
        return
    show_grid(sweep_grid(result))
    say(
        "",
        *result.caveats,
        f"These are validation figures. Next: icon train --cache {cache} --config {result.config_file}",
    )


def synthetic(
    seeds: Annotated[int, Option(help="How many simulations, each with and without the KL.")] = 5,
    assignments: flags.Assignments = None,
    out: Annotated[Path, Option(help="The folder for the table and the figure.")] = Path("runs/synthetic"),
    as_json: flags.AsJson = False,
) -> None:
    """Run the paper's simulation (section 6.1), with and without the KL."""
    from icon_pipeline.config.parsing import parse_assignments
    from icon_pipeline.experiments.simulation import run_simulation
    from icon_pipeline.report.simulations import save_latents, simulation_grid

    result, first_simulations = run_simulation(seeds, parse_assignments(assignments or ()), out)
    save_latents(first_simulations, Path(result.figure))
    if as_json:
        show_json(result)
        return
    show_grid(simulation_grid(result))
    say("", f"The latents are drawn in {result.figure}.")
