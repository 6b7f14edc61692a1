import os
import signal
from pathlib import Path

import numpy as np
import pytest

from icon_core.errors import IconError
from icon_pipeline import open_cache
from icon_pipeline.cache import writer
from icon_pipeline.encode import ray as on_ray
from icon_pipeline.options import ExtractOptions


def test_two_workers_match_one_process_though_one_is_killed(icon, extract, monkeypatch):
    extract = [*extract, "--fast", "--image-size", 16, "--no-compile"]  # the workers must load it tuned
    icon(*extract, "--chunk-size", 2)
    report, killed = writer.report_unreadable, []

    with on_ray.connected("local") as ray:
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

        monkeypatch.setattr(writer, "report_unreadable", kill_a_worker_once)
        summary = icon.json(*extract, "--chunk-size", 2, "--out", "ray.zarr", "--ray", "local", "--workers", 2)

        monkeypatch.setattr(on_ray, "SECONDS_TO_START", 0.5)
        without_a_gpu = ray.remote(num_gpus=1)(on_ray.Worker).remote(dict, 1, 1)
        with pytest.raises(IconError, match="No Ray worker started"):
            on_ray._those_that_start(ray, [without_a_gpu])
    assert killed
    assert summary["complete"]
    for split in ("train", "test"):
        alone, spread = (open_cache(path).load(split).features for path in ("photos.zarr", "ray.zarr"))
        np.testing.assert_allclose(spread, alone, rtol=2e-3, atol=1e-4)


def test_an_imported_ray_is_kept_local_and_a_changed_one_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray._private import ray_constants

    started = []  # no real Ray is started
    monkeypatch.setattr(ray, "init", lambda address, **options: started.append(ray_constants.ENABLE_RAY_CLUSTER))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with on_ray.connected("local"):
        assert (started, ray_constants.ENABLE_RAY_CLUSTER) == ([False], True)
    monkeypatch.setitem(on_ray.KEPT_LOCAL, ("ray._private.node:Node", "renamed"), None)
    with pytest.raises(IconError, match="ray start"), on_ray.connected("local"):
        pass
    assert started == [False]


@pytest.mark.parametrize(
    ("device", "precision", "free", "expected"),
    [
        ("auto", "fp16", 3, ("auto", 3)),  # for they may not be NVIDIA's
        ("cuda", "fp16", 3, ("cuda", 3)),
        ("mps", "fp16", 4, ("mps", 1)),
        ("cpu", "fp32", 4, ("cpu", 4)),
        ("auto", "int8", 4, ("cpu", 4)),
        ("cuda:1", "fp16", 4, ("cuda:1", 1)),
    ],
)
def test_the_workers_take_the_device_asked_for_and_only_free_gpus(device, precision, free, expected):
    options = ExtractOptions(ray="local", device=device)
    assert on_ray.plan_workers(options, precision == "int8", {"CPU": 32, "GPU": 4}, {"GPU": free})[:2] == expected


def test_every_small_node_gets_a_worker():
    total = {"CPU": 12, "node:__internal_head__": 1} | {f"node:10.0.0.{number}": 1 for number in range(3)}
    assert on_ray.plan_workers(ExtractOptions(ray="head:6379"), False, total, total)[1] == 3


@pytest.mark.parametrize(("workers", "free"), [(None, 0), (4, 3)])
def test_gpus_that_others_hold_are_not_waited_for(workers, free):
    with pytest.raises(IconError, match=f"{free} of Ray's 4"):
        on_ray.plan_workers(ExtractOptions(ray="local", workers=workers), False, {"GPU": 4}, {"GPU": free})
