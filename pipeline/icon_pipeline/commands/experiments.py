"""compare, sweep and synthetic."""

from pathlib import Path
from typing import Annotated

from typer import Option

from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import explain, say, show_grid, show_json
from icon_pipeline.config.parsing import parse_assignments, split_list

Folder = Annotated[Path | None, Option(help="The folder for the results. By default under runs/.")]


@flags.configurable
@flags.on_its_device
def compare(
    values: flags.Values,
    cache: Annotated[
        list[Path], Option(callback=flags.A_CACHE, help="A cache. Repeat it for a group of columns for each.")
    ],
    protocol: Annotated[
        list[str] | None, Option(help="A group of columns, as B50:first_task=50:increment=10. Repeatable.")
    ] = None,
    methods: Annotated[str, Option(help="Such as icon,lda,icon:kl_weight=0. By default all that fit the cache.")] = "",
    orders: Annotated[int, Option(help="Class orders, from consecutive seeds.")] = 3,
    ablation: Annotated[bool, Option("--ablation", help="Compare icon with each of its parts removed.")] = False,
    out: Folder = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run several methods over several class orders, into one table. Finished runs are reused."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.experiments import comparison
    from icon_pipeline.experiments.variants import ComparisonPlan
    from icon_pipeline.report.comparisons import comparison_grid, save_comparison

    caches = [Cache(path) for path in {path.resolve(): path for path in cache}.values()]
    plan = ComparisonPlan(split_list(methods), protocol or (), orders, ablation)
    result = comparison.compare(caches, plan, values, device, out)
    save_comparison(result)
    if as_json:
        show_json(result)
        return
    show_grid(comparison_grid(result))
    intervals = ", and paired 95% intervals" if len(result.groups) == 1 else ""
    explain(
        "",
        f"On the {result.evaluated_on} rows: mean ± standard deviation over the orders{intervals}.",
        f"{result.path} has this table as JSON, CSV, Markdown and LaTeX.",
    )


@flags.configurable
@flags.on_its_device
def sweep(
    values: flags.Values,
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
    out: Folder = None,
    device: flags.Device = "auto",
    plugins: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Tune config keys on validation rows; by default lr, kl_weight and latent_dim. Repeat it to resume."""
    from icon_pipeline.cache.reader import Cache
    from icon_pipeline.experiments import sweep as sweeps
    from icon_pipeline.experiments.spaces import parse_space
    from icon_pipeline.report.summaries import sweep_grid

    plan = sweeps.SweepPlan(parse_space(grid or ()), parse_space(search or ()), trials, jobs, metric, prune)
    result = sweeps.sweep(Cache(cache), values, plan, device, out)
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
    from icon_pipeline.experiments.simulation import run_simulation
    from icon_pipeline.report.simulations import save_latents, simulation_grid

    result, first_simulations = run_simulation(seeds, parse_assignments(assignments or ()), out)
    save_latents(first_simulations, Path(result.figure))
    if as_json:
        show_json(result)
        return
    show_grid(simulation_grid(result))
    say("", f"The latents are drawn in {result.figure}.")
