"""Every objective against every shift of a cache: python stability_table.py CACHE [METHOD]

A cell is the accuracy over a factor's values other than 0. The last row is SimSiam without its stop-gradient.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from icon_core import IconError
from icon_core.feature_maps import OBJECTIVES
from icon_pipeline import open_cache
from icon_pipeline.devices import choose_device
from icon_pipeline.operations.evaluation import evaluate_run
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.stabilizing import stabilize
from icon_pipeline.runs.training import Trainer

USUAL: dict[str, Any] = {"objective": "stable-map", "factors": (), "first_task_only": False, "changes": {}}
ROWS: dict[str, dict[str, Any]] = {
    "stable-map, rotation views": {"factors": ["rotation"]},
    "the same, first task only": {"factors": ["rotation"], "first_task_only": True},
    **{objective: {"objective": objective} for objective in OBJECTIVES},
    "simsiam, no stop-gradient": {"objective": "simsiam", "changes": {"stop_gradient": False}},
}


def show(name, results):
    shifted = " | ".join(f"{factor.shifted_accuracy:.1f}" for factor in results.factors.values())
    before, after = (results.stabilized.before, results.stabilized.after) if results.stabilized else ({}, {})
    geometry = ", ".join(f"{key} {value:.2f} → {after[key]:.2f}" for key, value in before.items())
    print(f"| {name} | {results.last_accuracy:.1f} | {shifted} | {geometry} |", flush=True)


if __name__ == "__main__":
    cache, method, device = open_cache(sys.argv[1]), [*sys.argv, "lda"][2], choose_device()
    rows = ROWS if method == "lda" else dict(list(ROWS.items())[:3])
    if "views/train-rotation" not in cache.views():
        rows = {name: options for name, options in rows.items() if "factors" not in options}
    with tempfile.TemporaryDirectory() as folder:
        plain = Trainer(cache, device).train(make_config({"method": method}), Path(folder, "plain"))
        results = evaluate_run(plain, device)
        print(f"| Map before {method} | clean | {' | '.join(results.factors)} | geometry |")
        show("none", results)
        for index, (name, options) in enumerate(rows.items()):
            try:
                run = stabilize(
                    plain.path, **USUAL | options, device=device, out=Path(folder, str(index)), cache_path=None
                )
                show(name, evaluate_run(run, device))
            except IconError as error:
                print(f"| {name} | {error} |")
