"""`icon synthetic`: the paper's Table 1 and Figure 2."""

from pathlib import Path

from icon_core.errors import IconError
from icon_core.synthetic import Simulation, SyntheticSettings, simulate
from icon_pipeline.config.validation import validated
from icon_pipeline.environment.terminal import progress
from icon_pipeline.schema.experiments import SimulationResults, Spread
from icon_pipeline.schema.runs import ConfigValues
from icon_pipeline.storage.json_files import write_json
from icon_pipeline.storage.ownership import claim_folder, sole_writer

ARMS = {"without_kl": False, "with_kl": True}


def run_simulation(seeds: int, changes: ConfigValues, out: Path) -> tuple[SimulationResults, dict[str, Simulation]]:
    """The results, and each arm's first simulation, to draw."""
    if seeds < 1:
        raise IconError("--seeds must be 1 or more.")
    settings = validated(SyntheticSettings(), changes)
    simulations: dict[str, list[Simulation]] = {arm: [] for arm in ARMS}
    with sole_writer(out), progress("Simulating", seeds * len(ARMS), "runs") as advance:
        claim_folder(out, "simulation")
        for seed in range(1, seeds + 1):  # the defaults were chosen on seed 0
            for arm, with_kl in ARMS.items():
                simulations[arm].append(simulate(settings, seed, with_kl))
                advance(1)
        spreads = {
            arm: {name: Spread.of([one.metrics[name] for one in own]) for name in own[0].metrics}
            for arm, own in simulations.items()
        }
        results = SimulationResults(
            seeds=seeds, settings=settings.model_dump(), figure=str(out / "latents.png"), **spreads
        )
        write_json(out / "synthetic.json", results.as_json())
    return results, {arm: own[0] for arm, own in simulations.items()}
