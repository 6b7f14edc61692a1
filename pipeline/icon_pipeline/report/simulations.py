"""The simulation as the paper's Table 1 and Figure 2."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from icon_core.synthetic import Simulation
from icon_pipeline.report import figures
from icon_pipeline.report.comparisons import spread_cell
from icon_pipeline.report.grids import Grid
from icon_pipeline.schema.experiments import SimulationResults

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


def simulation_grid(results: SimulationResults) -> Grid:
    rows = [
        [title, spread_cell(results.without_kl[name], 3), spread_cell(results.with_kl[name], 3)]
        for name, title in TITLES.items()
    ]
    return Grid([f"Mean of {results.seeds} seeds", "Without KL", "With KL"], {"": rows})


def save_latents(simulations: Mapping[str, Simulation], png: Path) -> None:
    figure = figures.latents({arm.replace("_kl", " KL"): _clouds(one) for arm, one in simulations.items()})
    for path in (png, png.with_suffix(".pdf")):
        figures.save(figure, path)


def _clouds(simulation: Simulation) -> figures.Clouds:
    """The tasks before the last, on each one's two principal PTA axes."""
    clouds = {}
    for task in figures.early_middle_late(len(simulation.pta_latents) - 1):
        pta, ata = simulation.pta_latents[task].numpy(), simulation.ata_latents[task].numpy()
        axes = np.linalg.svd(pta - pta.mean(0), full_matrices=False).Vh[:2].T
        clouds[task] = pta @ axes, ata @ axes
    return clouds
