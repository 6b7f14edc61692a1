import csv
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from icon_pipeline import IconClassifier, open_cache
from icon_pipeline.runs.store import Run
from samples import COLOURS, DISTINCT, blobs, small_settings, write_classes, write_tiny_clip

PINK = {"pink": (250, 120, 200)}


def test_predict_gives_what_evaluate_counted(icon, model):
    arrays, names = Run(Path("run")).history().arrays, icon.json("evaluate")["class_order"]
    shutil.rmtree("photos.zarr")
    entries = icon.json("predict", model, "photos/test", "--top-k", 9)
    for row, label, confidence in zip(arrays["rows"], arrays["predictions"], arrays["confidences"], strict=True):
        assert entries[row]["label"] == names[label] == Path(entries[row]["path"]).parent.name
        assert entries[row]["probability"] == pytest.approx(confidence.item(), abs=1e-3)
        assert sum(answer["probability"] for answer in entries[row]["top"]) == pytest.approx(1, abs=1e-5)
    Path("broken.png").touch()
    rows = list(csv.reader(icon("predict", "run", "broken.png", "photos/test/red/000.png", "--csv").splitlines()))
    assert [row[2] for row in rows] == ["label", "", "red"]
    assert "broken.png" in icon.fails("predict", model, "broken.png")
    assert "no file or folder" in icon.fails("predict", model, "nothing.png")


def test_reject_marks_foreign_images(icon, extract, photos):
    write_classes(photos / "train", 40)
    icon(*extract)
    icon("train", "--cache", "photos.zarr", "--tasks", 2, "--out", "run")
    assert "AUROC" in icon("evaluate") and icon.json("evaluate")["novelty_auroc"] == [pytest.approx(1, abs=0.05), None]
    Path("broken.png").touch()
    command = "predict", "run", "photos/test", write_classes(Path("new"), 2, PINK), "broken.png"
    *known, _, foreign, broken = icon.json(*command, "--reject", 0.05)
    assert (foreign["unknown"], foreign["novelty"], broken["novelty"]) == (True, 1, None) and foreign[
        "label"
    ] in COLOURS
    assert sum(entry["unknown"] for entry in known) <= 2
    assert icon.json(*command)[0]["unknown"] is False and "Novelty" in icon(*command)
    assert icon(*command, "--reject", 0.05).splitlines()[-2].endswith("1.000  unknown")
    assert icon(*command, "--reject", 0.05, "--csv").splitlines()[-2].endswith(",1.0,True")
    assert "between 0 and 1" in icon.fails(*command, "--reject", 5)
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--out", "plain")
    assert icon.json("predict", "plain", "new")[0]["novelty"] is None
    assert "ncm gives no novelty" in icon.fails("predict", "plain", "new", "--reject", 0.05)


def test_other_weights_are_refused(icon, extract):
    spec = write_tiny_clip(Path("own").resolve())
    icon(*extract, "--backbone", spec)
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--out", "run")
    write_tiny_clip(Path("own"), seed=1)
    assert "weights_hash" in icon.fails("predict", "run", "photos/test")


def test_a_moved_backbone_can_be_named_again(icon, extract, siglip):
    icon(*extract, "--backbone", write_tiny_clip(Path("here")))
    icon("train", "--cache", "photos.zarr", "--tasks", 2, "--out", "run")
    expected = icon.json("predict", "run", "photos/test")
    moved = "--backbone", f"open_clip:local-dir:{shutil.move('here', 'there')}"
    assert "--backbone" in icon.fails("predict", "run", "photos/test")
    assert "weights_hash" in icon.fails("predict", "run", "photos/test", "--backbone", siglip)
    assert icon.json("predict", "run", "photos/test", *moved) == expected
    icon("learn", "run", "--dataset", write_classes(Path("new"), 3, PINK), "--out", "model", *moved)
    assert icon.json("predict", "model", "new")[0]["label"] == "pink"
    icon(*extract, *moved, "--dataset", write_classes(Path("more"), 3, {"grey": (99, 99, 99)}), "--out", "more.zarr")
    assert icon.json("learn", "run", "--cache", "more.zarr", "--out", "other")["added"] == {"grey": 2}


def test_imported_features_predict_once_their_backbone_is_named(icon, extract, make_cache, clip):
    icon(*extract, "--no-inner")
    rows = open_cache("photos.zarr").load("train")
    arrays = {"train/features": rows.features, "train/labels": np.array(sorted(COLOURS))[rows.labels]}
    for name, flags in (("bare", []), ("named", ["--backbone", clip])):
        icon("train", "--cache", make_cache(arrays, name, flags), "--method", "lda", "--out", name)
    assert "--backbone" in icon.fails("predict", "bare", "photos/test")
    assert icon.json("predict", "named", "photos/test/red")[0]["label"] == "red"


def test_one_new_class_from_three_images(icon, model):
    for folder in ("photos.zarr", "run", "photos/train"):
        shutil.rmtree(folder)
    write_classes(Path("new"), 3, PINK)
    write_classes(Path("photos/test"), 3, PINK, seed=50)
    assert "Added: pink (3 images)." in icon("learn", model, "--dataset", "new", "--out", model)
    assert all(Path(e["path"]).parent.name == e["label"] for e in icon.json("predict", model, "photos/test"))
    assert icon.json("learn", model, "--dataset", "new", "--out", model)["already_learned"]
    write_classes(Path("more"), 2, {"red": COLOURS["red"]}, seed=70)
    result = icon.json("learn", model, "--dataset", "more", "--out", "bigger.icon")
    assert (result["added"], result["updated"], result["classes"]) == ({}, {"red": 2}, 5)


def test_the_old_model_survives_a_failure(icon, model, make_cache):
    before = model.read_bytes()
    (write_classes(Path("new"), 3, PINK) / "pink/bad.png").touch()
    assert "bad.png" in icon.fails("learn", model, "--dataset", "new", "--out", model, "--strict")
    assert "9 dimensions" in icon.fails("learn", model, "--cache", make_cache(blobs(dimensions=9)), "--out", model)
    assert model.read_bytes() == before


@pytest.mark.parametrize("method", ["icon", "icon-paper"])
def test_learning_later_equals_one_run(icon, cache, method):
    train = "train", "--cache", cache, "--method", method, "--set=head_width=64"
    icon(*train, "--classes", "0-5", "--tasks", 3, "--out", "whole")
    icon(*train, "--classes", "0-1", "--tasks", 1, "--out", "begun")
    icon("learn", "begun", "--cache", cache, "--classes", "2-5", "--tasks", 2, "--out", "model")
    features = blobs()["test/features"]
    whole, continued = (IconClassifier.load(path).predict_proba(features) for path in ("whole", "model"))
    assert np.array_equal(whole, continued)


@pytest.mark.parametrize("method", DISTINCT)
def test_onnx_matches_pytorch(icon, make_cache, clip, method):
    arrays = blobs(noise=1.5)
    cache = make_cache(arrays, flags=["--backbone", clip] if method in ("coop", "attriclip") else [])
    flags = ["--method", method, *(f"--set={key}={value}" for key, value in small_settings(method).items())]
    icon("train", "--cache", cache, *flags, "--tasks", 2, "--order", "listed", "--out", "run")
    session = onnxruntime.InferenceSession(icon.json("export", "run", "--out", "model.icon", "--onnx")["onnx"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list("012345")
    for features in (arrays["test/features"], arrays["test/features"][:1]):
        (found,) = session.run(["probabilities"], {"features": features.astype(np.float32)})
        np.testing.assert_allclose(found, IconClassifier.load("model.icon").predict_proba(features), atol=1e-4)
        if method == "icon":
            (found,) = session.run(["novelty"], {"features": features.astype(np.float32)})
            np.testing.assert_allclose(found, IconClassifier.load("model.icon").novelty(features), atol=0.01)


def test_predict_ends_early_only_once_its_answer_is_written(icon, model):
    arguments = ["predict", model, "--cache", "photos.zarr", "--csv"]
    program = partial(
        subprocess.run,
        [sys.executable, "-m", "icon_pipeline", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
    )
    assert program(stdout=subprocess.PIPE, check=True).stdout == icon(*arguments)
    if (full := Path("/dev/full")).exists():
        with full.open("w") as disk:
            done = program(stdout=disk)
        assert done.returncode and "The disk is full" in done.stderr
