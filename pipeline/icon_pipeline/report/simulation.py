"""`icon synthetic`: the paper's Table 1 and Figure 2."""

from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_core.synthetic import Simulation, SyntheticSettings, simulate
from icon_pipeline.environment import progress
from icon_pipeline.io import results_folder, write_json
from icon_pipeline.records import ConfigValues, Frozen, validated
from icon_pipeline.report import figures
from icon_pipeline.report.experiments import spread_cell
from icon_pipeline.report.tables import Table
from icon_pipeline.runs.comparison import Spread

ARMS = {"without_kl": False, "with_kl": True}
TITLES = {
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


class SimulationResults(Frozen):
    seeds: int
    settings: ConfigValues
    figure: str
    without_kl: dict[str, Spread]
    with_kl: dict[str, Spread]


def run_simulation(seeds: int, changes: ConfigValues, out: Path) -> SimulationResults:
    if seeds < 1:
        raise IconError("--seeds must be 1 or more.")
    settings = validated(SyntheticSettings(), changes)
    simulations: dict[str, list[Simulation]] = {arm: [] for arm in ARMS}
    with results_folder(out, "simulation"), progress("Simulating", seeds * len(ARMS), "runs") as advance:
        for seed in range(1, seeds + 1):  # the defaults were chosen on seed 0
            for arm, with_kl in ARMS.items():
                simulations[arm].append(simulate(settings, seed, with_kl))
                advance(1)
        spreads = {
            arm: {name: Spread.of([one.metrics[name] for one in own]) for name in own[0].metrics}
            for arm, own in simulations.items()
        }
        png = out / "latents.png"
        results = SimulationResults(seeds=seeds, settings=settings.model_dump(), figure=str(png), **spreads)
        write_json(out / "synthetic.json", results.as_json())
        figure = figures.latents({arm.replace("_kl", " KL"): _clouds(own[0]) for arm, own in simulations.items()})
        for path in (png, png.with_suffix(".pdf")):
            figures.save(figure, path)
    return results


def simulation_table(results: SimulationResults) -> Table:
    rows = [
        [title, spread_cell(results.without_kl[name], 3), spread_cell(results.with_kl[name], 3)]
        for name, title in TITLES.items()
    ]
    return Table([f"Mean of {results.seeds} seeds", "Without KL", "With KL"], {"": rows})


def _clouds(simulation: Simulation) -> figures.Clouds:
    """The tasks before the last, on each one's two principal PTA axes."""
    clouds = {}
    for task in figures.early_middle_late(len(simulation.pta_latents) - 1):
        pta = simulation.pta_latents[task].numpy()
        ata = simulation.ata_latents[task].numpy()
        axes = np.linalg.svd(pta - pta.mean(0), full_matrices=False).Vh[:2].T
        clouds[task] = pta @ axes, ata @ axes
    return clouds
