import os
import signal
from pathlib import Path

import numpy as np

from icon_pipeline import open_cache
from icon_pipeline.ingest import extract as extraction
from icon_pipeline.ingest.ray_session import connected


def test_two_workers_match_one_process_though_one_is_killed(icon, extract, monkeypatch):
    icon(*extract, "--chunk-size", 2)
    report, killed = extraction._report_unreadable, []

    with connected("local") as ray:
        (node,) = ray.nodes()
        assert node["NodeManagerAddress"] == "127.0.0.1"
        assert "dashboard" not in ray._private.worker._global_node.all_processes

        def kill_a_worker_once(*arguments):
            actors = [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
            if not killed and len(actors) == 2:
                assert len(list(Path("ray.zarr").glob("*/features/done/*.json"))) < 22
                killed.append(actors[0]["Pid"])
                os.kill(killed[0], signal.SIGKILL)
            report(*arguments)

        monkeypatch.setattr(extraction, "_report_unreadable", kill_a_worker_once)
        summary = icon.json(*extract, "--chunk-size", 2, "--out", "ray.zarr", "--ray", "local", "--workers", 2)
    assert killed
    assert summary["complete"]
    for split in ("train", "test"):
        alone, spread = (open_cache(path).load(split).features for path in ("photos.zarr", "ray.zarr"))
        np.testing.assert_allclose(spread, alone, rtol=2e-3, atol=1e-4)
