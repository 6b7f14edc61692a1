"""compare, sweep and synthetic."""

from pathlib import Path
from typing import Annotated

from typer import Option

from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_json, show_table
from icon_pipeline.plugins import load_plugins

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
    from icon_pipeline.devices import choose_device
    from icon_pipeline.runs import comparison
    from icon_pipeline.runs.comparison_table import comparison_sections
    from icon_pipeline.runs.config import split_list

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
    if as_json:
        show_json(result)
        return
    show_table(*comparison_sections(result))
    say(
        "",
        f"On the {result['evaluated_on']} rows: mean ± standard deviation over the orders, and paired 95% intervals.",
        f"{result['path']} has this table as JSON, CSV, Markdown and LaTeX.",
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
    from icon_pipeline.devices import choose_device
    from icon_pipeline.runs import sweep as sweeps
    from icon_pipeline.runs.summaries import number

    load_plugins(plugins or ())
    values = flags.config_values(config, assignments, method=method, tasks=tasks, seed=seed)
    spaces = sweeps.parse_space(grid or ()), sweeps.parse_space(search or ())
    result = sweeps.sweep(Cache(cache), values, *spaces, choose_device(device), out, trials, jobs, metric, prune)
    if as_json:
        show_json(result)
        return
    rows = [
        [
            *(f"{value:.3g}" if isinstance(value, float) else str(value) for value in trial["settings"].values()),
            *(
                number(trial.get(name), digits)
                for name, digits in (("tasks_done", 0), ("avg_accuracy", 2), ("last_accuracy", 2))
            ),
            trial["state"],
        ]
        for trial in result["trials"]
    ]
    show_table([*result["best"]["settings"], "Tasks", "Avg", "Last", "State"], {"": rows}, text_columns=())
    say("", f"These are validation figures. Next: icon train --cache {cache} --config {result['config_file']}")


def synthetic(
    seeds: Annotated[int, Option(help="How many simulations, each with and without the KL.")] = 5,
    assignments: flags.Assignments = None,
    out: Annotated[Path, Option(help="The folder for the table and the figure.")] = Path("runs/synthetic"),
    as_json: flags.AsJson = False,
) -> None:
    """Run the paper's simulation (section 6.1), with and without the KL."""
    from icon_pipeline.runs.config import parse_assignments
    from icon_pipeline.runs.simulation import ARMS, run_simulation

    result = run_simulation(seeds, parse_assignments(assignments or ()), out)
    if as_json:
        show_json(result)
        return
    titles = {
        "pta_rmse": "RMSE of a PTA sample",
        "ata_rmse": "RMSE of an ATA sample",
        "cross_rmse": "Cross RMSE, PTA to ATA",
        "pta_nats": "PTA negative log-likelihood",
        "ata_nats": "ATA negative log-likelihood",
        "forgetting": "Forgetting F, nats",
        "r2_shared": "R², shared latents",
        "r2_specific": "R², task-specific latents",
        "mcc": "MCC",
    }
    cell = "{mean:.3f} ± {std:.3f}" if seeds > 1 else "{mean:.3f}"
    rows = [[title, *(cell.format(**result[arm][name]) for arm in ARMS)] for name, title in titles.items()]
    show_table([f"Mean of {seeds} seeds", "Without KL", "With KL"], {"": rows})
    say("", f"The latents are drawn in {result['figure']}.")
