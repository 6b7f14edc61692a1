from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import samples
from icon_core.feature_maps import OBJECTIVES
from icon_pipeline import open_cache
from icon_pipeline.description import Preprocessing
from icon_pipeline.encode.pixels import View, decode
from icon_pipeline.runs import training
from icon_pipeline.runs.store import Run, load_model
from samples import CPU, picture, write_classes

VIEWS = "--views", 2, "--shifts", "rotation,hue"


def shifted(image, factor, value):
    unchanged = Preprocessing(size=image.width, interpolation="nearest", mean=(0,), std=(1,))
    return decode(View(np.asarray(image), factor, value, (0,)), unchanged)


def test_each_shift_moves_its_own_factor():
    image = picture((200, 30, 30), size=(40, 40))
    pixels = np.asarray(image)
    assert np.array_equal(shifted(image, "hue", 0), pixels)
    assert np.array_equal(shifted(image, "rotation", 90), np.rot90(pixels))
    assert np.array_equal(shifted(image, "location", 0.25)[:, 10:], pixels[:, :30])
    assert shifted(image, "hue", 120).mean((0, 1)) == pytest.approx([30, 200, 30], abs=4)
    assert shifted(image, "blur", 4)[..., 0].std() < pixels[..., 0].std() / 3
    assert shifted(Image.new("RGB", (40, 40)), "texture", 0.4).std() > 15
    image.putalpha(Image.fromarray(np.tri(40, dtype=np.uint8) * 255))
    result, inside = shifted(image, "background", 1), np.tri(40, dtype=bool)
    assert np.array_equal(result[inside], pixels[inside]) and result[~inside].mean() < 200


def test_views_are_added_without_redoing_or_invalidating_anything(icon, extract):
    icon(*extract)
    icon("train", "--cache", "photos.zarr", "--method", "lda")
    limits = "--view-per-class", 2, "--shift-per-class", 1
    assert icon.json(*extract, *VIEWS, *limits)["rows_written"] == 8 * (2 + 2) + 4 * (7 + 5)
    icon(*extract, *VIEWS, *limits, "--out", "again.zarr", "--chunk-size", 5)
    cache = open_cache("photos.zarr")
    views, again = (c.load("views/train-augment") for c in (cache, open_cache("again.zarr")))
    np.testing.assert_allclose(views.features, again.features, atol=2e-3)
    assert views.source_rows[:6].tolist() == [0, 0, 1, 1, 8, 8]
    assert not np.array_equal(views.features[0], views.features[1])
    turned = cache.load("views/test-rotation")
    np.testing.assert_allclose(
        turned.features[turned.factors["rotation"] == 0], cache.load("test").features[::3], atol=2e-3
    )

    hue = icon.json("evaluate")["factors"]["hue"]
    assert hue["by_value"][2]["accuracy"] == 100 and hue["drop"] > 30
    assert "rotation" in icon("evaluate")
    icon("report")
    assert "Accuracy by hue" in Path("report.html").read_text()
    assert "views_an_image: 2 → 3" in icon.fails(*extract, "--views", 3, *limits)
    assert "alpha mask" in icon.fails(*extract, "--shifts", "background")


def write_run(*extract):
    samples.write_photos()
    samples.run(*extract, *VIEWS)
    samples.run("train", "--cache", "photos.zarr", "--tasks", 2, "--out", "plain")


@pytest.fixture
def run(prebuilt, extract):
    prebuilt(write_run, *extract)
    return Path("plain")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_only_stable_map_leaves_the_learner_as_it_is(icon, run, objective):
    assert "saw images of later tasks" in icon("stabilize", run, "--objective", objective, "--out", "stable")
    before, after = (Run(path).model(CPU).learner for path in (run, Path("stable")))
    same = all(torch.equal(tensor, after.state()[name]) for name, tensor in before.state().items())
    assert same == after.uses_texts == (objective == "stable-map")
    assert icon.json("evaluate")["stabilized"]["objective"] == objective


def test_stable_map_trains_nothing_and_scores_the_last_step_again(icon, run, monkeypatch):
    run = Path("ncm")  # whose probabilities stay far enough from 1 to show the map
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--tasks", 2, "--out", run)
    monkeypatch.setattr(training, "run_tasks", None)
    stable = icon.json("stabilize", run, "--out", "stable")
    plain, mapped = (Run(path).history() for path in (run, Path("stable")))
    assert mapped.tally.correct[:-1] == plain.tally.correct[:-1]
    rows = torch.from_numpy(open_cache("photos.zarr").load("test").features)[mapped.arrays["rows"]]
    torch.testing.assert_close(mapped.arrays["confidences"], load_model(Path("stable"), CPU).top(rows)[0][:, 0].numpy())
    assert (mapped.arrays["confidences"] != plain.arrays["confidences"]).any()
    assert icon.json("stabilize", run, "--out", "stable") == stable and "Reusing" in icon.err


def test_the_map_travels_with_the_model(icon, run):
    summary = icon.json("stabilize", run, "--first-task-only", "--factors", "rotation", "--out", "stable")["stabilized"]
    assert (summary["continual"], summary["images"], summary["views"]) == (True, 16, 16)
    assert summary["after"]["alignment"] < summary["before"]["alignment"]
    assert icon.json("export", "stable", "--out", "model", "--onnx")["onnx_max_difference"] < 1e-4
    plain, stable, exported = (icon.json("predict", path, "photos/test", "-k", 2) for path in (run, "stable", "model"))
    assert plain != stable == exported
    icon("learn", "model", "--dataset", write_classes(Path("new"), 3, {"grey": (99, 99, 99)}), "--out", "model")
    maps = [load_model(Path(path), CPU).feature_map.change for path in ("stable", "model")]
    assert torch.equal(*maps)


def test_a_collapsed_map_is_not_written(icon, run):
    flags = [f"--set={pair}" for pair in ("stop_gradient=false", "lr=0.05", "epochs=300")]
    assert "collapsed" in icon.fails("stabilize", run, "--objective", "simsiam", "--out", "stable", *flags)
    assert not Path("stable").exists()


def test_a_cache_without_views(icon, cache):
    icon("train", "--cache", cache, "--method", "ncm", "--out", "run")
    assert "--views" in icon.fails("stabilize", "run")
