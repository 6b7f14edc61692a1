"""`icon synthetic`: the paper's Table 1 and Figure 2."""

from pathlib import Path

import numpy as np

from icon_core.errors import IconError
from icon_core.synthetic import Outcome, SyntheticSettings, simulate
from icon_pipeline.files import Json, claim_folder, sole_writer, write_json
from icon_pipeline.progress import progress
from icon_pipeline.report import figures
from icon_pipeline.runs.config import validated

ARMS = {"without_kl": False, "with_kl": True}


def run_simulation(seeds: int, changes: Json, out: Path) -> Json:
    if seeds < 1:
        raise IconError("--seeds must be 1 or more.")
    settings = validated(SyntheticSettings(), changes)
    outcomes: dict[str, list[Outcome]] = {arm: [] for arm in ARMS}
    with sole_writer(out), progress("Simulating", seeds * len(ARMS), "runs") as advance:
        claim_folder(out, "simulation")
        for seed in range(1, seeds + 1):  # the defaults were chosen on seed 0
            for arm, with_kl in ARMS.items():
                outcomes[arm].append(simulate(settings, seed, with_kl))
                advance(1)
        result: Json = {"seeds": seeds, "settings": settings.model_dump(), "figure": str(out / "latents.png")}
        for arm, runs in outcomes.items():
            columns = {name: [run.metrics[name] for run in runs] for name in runs[0].metrics}
            result[arm] = {
                name: {
                    "mean": float(np.mean(values)),
                    "std": float(np.std(values, ddof=1)) if seeds > 1 else None,
                    "values": values,
                }
                for name, values in columns.items()
            }
        figure = figures.latents({arm.replace("_kl", " KL"): _clouds(runs[0]) for arm, runs in outcomes.items()})
        for suffix in ("png", "pdf"):
            figures.save(figure, out / f"latents.{suffix}")
        write_json(out / "synthetic.json", result)
    return result


def _clouds(outcome: Outcome) -> figures.Clouds:
    """The tasks before the last, on each one's two principal PTA axes."""
    clouds = {}
    for task in figures.early_middle_late(len(outcome.pta_latents) - 1):
        pta, ata = outcome.pta_latents[task].numpy(), outcome.ata_latents[task].numpy()
        axes = np.linalg.svd(pta - pta.mean(0), full_matrices=False).Vh[:2].T
        clouds[task] = pta @ axes, ata @ axes
    return clouds
