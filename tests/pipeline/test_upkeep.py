"""Correcting a model, checking it before it ships, and rolling it back."""

import csv
import io
import json
import re
import shlex
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from icon_core import IconError
from icon_pipeline import IconClassifier, open_cache
from icon_pipeline.encode.encoder import Encoder
from samples import COLOURS, blobs, picture, small_settings, write_classes

PINK = {"pink": (250, 120, 200)}


def counts_of(icon, path):
    return icon.json("info", path)["class_counts"]


def with_wrong_labels(data, *pairs):
    labels = data["train/labels"].copy()
    for label, given in pairs:
        labels[np.flatnonzero(data["train/labels"] == label)[:15]] = given
    return data | {"train/labels": labels}


@pytest.mark.parametrize("method", ["icon", "lda", "ncm", "logistic"])
@pytest.mark.parametrize("pairs", [[(0, 1), (2, 3)], [(label, (label + 1) % 6) for label in range(6)]])
def test_a_synced_model_agrees_with_a_fresh_one(icon, make_cache, method, pairs):
    data = blobs(test=150, noise=1.3)
    right, wrong = make_cache(data), make_cache(with_wrong_labels(data, *pairs), "wrong")

    def trained(cache, seed):
        icon("train", "--cache", cache, "--method", method, "--tasks", 1, "--seed", seed, "--out", f"{cache}-{seed}")
        return f"{cache}-{seed}"

    def answers(model):
        return IconClassifier.load(model).predict(data["test/features"])

    icon("learn", spoilt := trained(wrong, 0), "--cache", right, "--sync", "--out", "synced")
    fresh, other = answers(trained(right, 0)), answers(trained(right, 1))
    assert counts_of(icon, "synced") == dict.fromkeys("012345", 40)
    synced, reseeded, unsynced = ((found != fresh).mean() for found in (answers("synced"), other, answers(spoilt)))
    assert synced <= reseeded + 0.01 < unsynced


@pytest.mark.parametrize(
    "flag", ["--forget=photos/train/red/000.png", "--forget=red/gone.JPG", "--rename=red/1.png=blue"]
)
def test_an_image_is_not_taken_for_a_class(icon, model, flag):
    refusal = icon.fails("edit", model, flag, "--out", model)
    assert "--sync" in refusal and "Did you mean" not in refusal


def test_a_bad_batch_is_held_back_and_if_forced_fails_the_gate_and_is_rolled_back(icon, model):
    before = model.read_bytes()
    batch = write_classes(Path("batch"), 40, {"green": COLOURS["red"], "blue": COLOURS["blue"]} | PINK, seed=7000)
    learn = "learn", model, "--dataset", batch, "--out", model
    icon.run(3, learn)
    assert re.search("held back.*of green for red.*\n.*--force", icon.err) and model.read_bytes() == before
    assert not list(Path().glob("*.replaced-*"))
    (doubt,) = icon.json(*learn, "--force")["doubts"]
    assert (doubt["label"], doubt["taken_for"], len(doubt["paths"])) == ("green", "red", 40)
    assert "Warning: the model took 40 of the 40 new images of green for red" in icon.err

    write_classes(Path("photos/test"), 12, PINK, seed=500), write_classes(Path("photos/train"), 1, PINK, seed=600)
    check = "evaluate", model, "--dataset", "photos", "--against", "model.replaced-1.icon"
    found = json.loads(icon.run(3, [*check, "--max-drop", 1, "--json"]))
    old, lost = found["old_classes"], found["against"]["lost_images"]
    assert old["before"] == 100 > old["after"] and found["accuracy"] > found["against"]["accuracy"]
    assert old["interval"][0] < old["after"] - old["before"] < old["interval"][1] <= 0
    assert found["new_classes"] == {"images": 12, "accuracy": 100} and {one["label"] for one in lost} == {"red"}
    text = icon(*check, "--max-drop", old["before"] - old["after"])
    assert text.startswith("Old classes: 100.00 before") and text.index("New classes") < text.index(lost[0]["path"])

    shutil.copy(*shlex.split(re.search("To undo the last step: cp (.*)", icon("info", model))[1]))
    assert model.read_bytes() == before


def test_a_gate_that_can_check_nothing_does_not_pass(icon, model):
    check = "evaluate", model, "--dataset", write_classes(Path("new"), 2, PINK)
    assert "nothing to check" in icon.fails(*check, "--against", model, "--max-drop", 1)
    for flags in (["--max-drop", 1], *(["--against", model, "--max-drop", bad] for bad in (-1, "nan"))):
        assert "--max-drop takes" in icon.fails(*check, *flags)


def test_a_new_class_is_doubted_only_where_it_is_a_known_one(icon, make_cache):
    data = blobs(8, train=80)
    icon("train", "--cache", make_cache(data), "--classes", "0-5", "--tasks", 1, "--out", "run")
    batch = {
        "train/features": data["test/features"] + 0.01,  # or they are known as test rows
        "train/labels": np.where(data["test/labels"], data["test/labels"], 8),
    }
    batch |= {"text_embeddings": data["text_embeddings"][np.r_[1:8, 0]], "text_aligned": True}
    doubts = icon.json("learn", "run", "--cache", make_cache(batch, "batch"), "--out", "model")["doubts"]
    assert [(doubt["label"], doubt["taken_for"]) for doubt in doubts] == [("8", "0")]


def test_a_history(icon, model):
    new = write_classes(Path("new"), 3, PINK)
    for _ in range(2):
        icon("learn", model, "--dataset", new, "--out", model)
    icon("edit", model, "--rename", "pink=rose", "--out", "shelf/next.icon")
    icon("learn", "run", "--dataset", write_classes(Path("site"), 2, {"red": COLOURS["red"]}, 50), "--out", "site.icon")
    icon("merge", "shelf/next.icon", "site.icon", "--out", "shelf/next.icon")
    history = icon.json("info", "shelf/next.icon")["history"]
    assert [(step["command"], step["images"], sorted(step["classes"]), step["earlier_model"]) for step in history] == [
        ("train", 32, sorted(COLOURS), None),
        ("learn", 3, ["rose"], None),  # which is kept in another folder
        ("edit", 0, ["rose"], "model.icon"),
        ("merge", 2, ["red"], "shelf/next.replaced-1.icon"),
    ]
    times = [datetime.fromisoformat(step["time"]) for step in history]
    assert times == sorted(times) and times[-1] <= datetime.now(UTC)
    icon("export", "run", "--out", model)
    assert icon.json("info", model)["history"][-1]["earlier_model"] == "model.replaced-2.icon"
    assert icon.json("info", "shelf/next.icon")["history"][2]["earlier_model"] is None  # that file has changed


def test_classes_by_name(icon, model, extract):
    assert icon.json("learn", model, "--name", "pink", "red", "--name", "=odd", "--out", model)["named"] == [
        "pink",
        "=odd",
    ]
    assert counts_of(icon, model) == dict.fromkeys(COLOURS, 8) | {"pink": 0, "=odd": 0}
    (entry,) = icon.json("predict", model, "photos/test/red/000.png", "--top-k", 9)
    assert len(entry["top"]) == 6 and sum(one["probability"] for one in entry["top"]) == pytest.approx(1)

    icon("export", model, "--out", model, "--onnx")
    rows, session = (
        open_cache("photos.zarr").load("test").features.astype("f4"),
        onnxruntime.InferenceSession("model.onnx"),
    )
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    found = session.run(None, {"features": rows})[0][:, np.argsort(names)]
    np.testing.assert_allclose(found, IconClassifier.load(model).predict_proba(rows), atol=1e-3)

    icon("merge", "run", model, "--out", "both")
    icon("edit", "both", "--rename", "pink=rose", "--forget", "=odd", "--out", "both")
    assert counts_of(icon, "both") == dict.fromkeys(COLOURS, 8) | {"rose": 0}
    assert icon.json("learn", model, "--dataset", write_classes(Path("new"), 3, PINK), "--out", model)["added"] == {
        "pink": 3
    }
    assert icon.json("info", model)["named_classes"] == ["=odd"]


def test_a_name_needs_aligned_texts_and_a_way_to_embed_it(icon, model, cache):
    icon("train", "--cache", "photos.zarr", "--method", "lda", "--out", "lda")
    icon("train", "--cache", cache, "--tasks", 1, "--out", "imported")
    for source, flags, cause in (
        ("lda", ["--name", "a"], "such as icon"),
        ("imported", ["--name", "a"], "not on record"),
        (model, ["--name", " "], "empty"),
        (model, ["--name", "a", "--dataset", "photos"], "command of their own"),
        (model, ["photos"], "extra argument"),
    ):
        assert cause in icon.fails("learn", source, *flags, "--out", "new")


@pytest.mark.parametrize("no_rows", [[], np.zeros((0, 16))])
def test_classes_by_name_in_python(no_rows):
    data = blobs(noise=0.4)
    texts, rows, labels = dict(enumerate(data["text_embeddings"])), data["train/features"], data["train/labels"]
    test = data["test/features"], data["test/labels"]
    model = IconClassifier(settings=small_settings("icon")).partial_fit(no_rows, [], texts={5: texts[5]})
    model.partial_fit(rows[labels < 3], labels[labels < 3], texts=texts)
    assert model.classes_.tolist() == [0, 1, 2, 5]
    assert model.partial_fit(no_rows, [], texts=texts).score(*test) > 0.95
    model.save("model")
    model = IconClassifier.load("model").partial_fit(rows[labels == 4], labels[labels == 4])
    assert model.classes_.tolist() == list(range(6)) and model.score(*test) > 0.95
    assert IconClassifier().fit(no_rows, [], texts=texts).score(*test) > 0.95
    with pytest.raises(IconError, match="same space"):
        IconClassifier().fit(rows, labels).partial_fit(no_rows, [], texts={9: texts[0]})


def test_nothing_cached_is_encoded_again(icon, model, monkeypatch):
    picture(COLOURS["blue"], 9).save("other.png"), Path("bad.png").write_text("no image")
    expected = {Path(one["path"]).resolve(): one for one in icon.json("predict", model, "photos", "other.png")}
    seen, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, images: seen.append(len(images)) or encode(self, images))
    whole = icon.json("predict", model, "--cache", "photos.zarr")
    assert [one["path"] for one in whole[-12:]] == open_cache("photos.zarr").load("test").paths
    assert (len(whole), seen) == (44, [])
    *mixed, bad = icon.json("predict", model, "photos/test", "other.png", "bad.png", "--cache", "photos.zarr")
    assert (len(mixed), seen, bad["label"]) == (13, [1], None)
    for entry in whole + mixed:
        alone = expected[Path(entry["path"]).resolve()]
        assert (entry["label"], entry["probability"]) == (alone["label"], pytest.approx(alone["probability"], abs=2e-3))
    assert "--cache" in icon.fails("predict", model)


def test_one_row_for_each_image(icon, model):
    Path("bad.png").write_text("no image")
    text = icon("predict", model, "bad.png", "photos/test/red", "--csv", "--wide", "--top-k", 2)
    bad, *rows = csv.DictReader(io.StringIO(text))
    assert list(bad) == ["path", "label", "probability", "novelty", "unknown", "label_2", "probability_2"]
    assert not bad["label_2"]
    assert [row["label"] for row in rows] == ["red"] * 3 and all(0 <= float(row["novelty"]) <= 1 for row in rows)


def test_a_models_report(icon, model, extract, photos):
    picture(COLOURS["blue"], 555).save(photos / "test/red/<b>.png")
    icon(*extract)
    assert "--cache" in icon.fails("report", model)
    for source in (model, "run"):  # whose own cache has changed
        icon("report", source, "--cache", "photos.zarr")
        page = Path("report.html").read_text()
        parts = (
            "It labels 92.3% of 13 test images correctly. The weakest class is red",
            "Accuracy</dt><dd>92.31%",
            "Mean recall</dt><dd>93.75",
            "Confusion matrix",
            "image/jpeg",
            "&lt;b&gt;.png<",
        )
        assert sorted(parts, key=page.index) == list(parts) and "<b>" not in page and "latents" not in page


def test_what_a_newcomer_reads(icon, cache, model):
    assert re.match(
        r"Final accuracy \d.*\nAvg .*\n.*\nAvg is the mean", icon("train", "--cache", cache, "--method", "ncm")
    )
    assert "Avg" not in icon("train", "--cache", cache, "--method", "ncm", "--tasks", 1)
    assert "6 classes in 1 task:" in icon("evaluate")
    assert "--out" in icon.fails("export", model, "--onnx")
