import base64
import json
import re
import shutil
import stat
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision import transforms

from icon_core import IconError
from icon_pipeline import IconClassifier, load_model
from samples import COLOURS, blobs, picture, write_classes, write_tiny_clip

PINK = {"pink": (250, 120, 200)}


def counts_of(icon, path):
    return icon.json("info", path)["class_counts"]


def test_an_image_counts_once(icon, model):
    learn = "learn", model, "--out", model
    assert icon.json(*learn, "--cache", "photos.zarr")["already_learned"]
    assert icon.json(*learn, "--dataset", "photos")["repeated"] == 32
    icon(*learn, "--dataset", write_classes(Path("new"), 3, PINK))
    shutil.copy(write_classes(Path("new"), 5, PINK) / "pink/004.png", "new/pink/copy.png")
    assert icon.json(*learn, "--dataset", "new")["updated"] == {"pink": 2}
    assert counts_of(icon, model) == dict.fromkeys(COLOURS, 8) | {"pink": 5}


def test_imported_rows_count_once_too(icon, cache):
    icon("train", "--cache", cache, "--method", "ncm", "--classes", "0-3", "--out", "run")
    result = icon.json("learn", "run", "--cache", cache, "--out", "model", "--tasks", 3)
    assert (result["added"], result["updated"], result["repeated"]) == ({"4": 40, "5": 40}, {}, 160)


def test_names_that_look_alike(icon, model):
    learn = "learn", model, "--out", model, "--dataset"
    for seed, form in enumerate(("NFC", "NFD")):
        icon(*learn, write_classes(Path(form), 2, {unicodedata.normalize(form, "rosé"): PINK["pink"]}, 9 * seed))
    icon(*learn, write_classes(Path("new"), 2, {"Red": COLOURS["red"]}, seed=70))
    assert counts_of(icon, model) == dict.fromkeys(COLOURS, 8) | {"red": 10, "rosé": 4}
    assert icon.json("evaluate", model, "--dataset", "photos")["accuracy"] == 100


def test_a_mislabelled_batch_is_undone(icon, model):
    write_classes(Path("wrong"), 6, {"green": PINK["pink"]}, seed=70)
    icon("learn", model, "--dataset", "wrong", "--force", "--out", model)
    icon("edit", model, "--forget", "green", "--rename", "red=a=b", "--rename", "blue=red", "--out", model)
    assert "does not erase" in icon.err and counts_of(icon, model) == {"a=b": 8, "red": 8, "yellow": 8}
    icon("edit", model, "--rename", "a=b=red", "--rename", "red=blue", "--out", model)
    learn = "learn", model, "--dataset", "photos", "--out", model
    assert icon.json(*learn)["forgotten"] == ["green"]
    assert icon.json(*learn, "--classes", "green")["added"] == {"green": 8}
    assert icon.json("evaluate", model, "--dataset", "photos")["accuracy"] == 100


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Give --rename"),
        ("--forget 9", "Unknown class"),
        ("--rename 1", "OLD=NEW"),
        ("--rename 1=a --forget 1", "twice"),
        ("--forget 1", "fecam cannot drop"),
    ],
)
def test_bad_edits_are_refused(icon, cache, flags, cause):
    icon("train", "--cache", cache, "--method", "fecam", "--out", "run")
    assert cause in icon.fails("edit", "run", *flags.split(), "--out", "model")
    assert "one" in icon.json("edit", "run", "--rename", "1=one", "--out", "model")["class_counts"]


@pytest.mark.parametrize("method", ["icon", "lda", "ncm"])
def test_merging(icon, extract, method):
    icon(*extract)
    train = "train", "--method", method, "--tasks", 1, "--cache"
    icon(*train, "photos.zarr", "--classes", "red,green", "--out", "one")
    icon(*train, "photos.zarr", "--classes", "blue,yellow", "--out", "two")
    merged = icon.json("merge", "one", "two", "--out", "model")
    assert merged["class_counts"] == dict.fromkeys(COLOURS, 8)
    assert icon.json("evaluate", "model", "--cache", "photos.zarr")["accuracy"] == 100
    icon("learn", "model", "--dataset", write_classes(Path("new"), 3, PINK), "--out", "model")
    icon(*extract, "--backbone", write_tiny_clip(Path("own"), seed=1), "--out", "other.zarr")
    icon(*train, "other.zarr", "--out", "three")
    assert "weights_hash" in icon.fails("merge", "one", "three", "--out", "model")


def test_evaluating_a_model_against_an_older_one(icon, model):
    icon("learn", model, "--dataset", write_classes(Path("new"), 4, PINK), "--out", "newer.icon")
    checks = write_classes(Path("checks"), 2, PINK | {"red": COLOURS["red"]}, seed=300)
    picture(COLOURS["blue"], 555).save(checks / "red/blue.png")
    shutil.copy("photos/train/red/000.png", checks / "red/known.png")
    found = icon.json("evaluate", "newer.icon", "--dataset", checks, "--against", model)
    assert (found["accuracy"], found["already_learned"]) == (80, 1)
    assert found["per_class"]["red"] == {"images": 3, "recall": pytest.approx(200 / 3), "precision": 100}
    assert found["per_class"]["blue"] == {"images": 0, "recall": None, "precision": 0}
    assert [(one["path"], one["label"], one["predicted"]) for one in found["mistakes"]] == [
        ("red/blue.png", "red", "blue")
    ]
    assert found["confusions"] == [{"label": "red", "predicted": "blue", "images": 1}]
    assert found["against"]["per_class"] == {"pink": {"won": 2, "lost": 0}, "red": {"won": 0, "lost": 0}}
    assert "Lost: 2 images" in icon("evaluate", model, "--dataset", checks, "--against", "newer.icon")
    assert "does not know pink" in icon("evaluate", model, "--dataset", checks)
    assert "--dataset" in icon.fails("evaluate", model)


def test_a_run_and_its_model_agree_class_by_class(icon, make_cache):
    cache = make_cache(blobs(noise=2))
    icon("train", "--cache", cache, "--method", "lda", "--out", "run")
    icon("export", "run", "--out", "model")
    run, model = icon.json("evaluate", "run"), icon.json("evaluate", "model", "--cache", cache)
    assert run["per_class"] == model["per_class"] and run["last_accuracy"] == pytest.approx(model["accuracy"])
    assert "Recall" in icon("evaluate", "run") and "Final accuracy" in icon("info", "run")
    assert (icon.json("info", "run")["kind"], icon.json("info", "model")["kind"]) == ("run", "model")


def test_the_report_shows_mistaken_images_and_no_empty_figure(icon, extract, photos):
    picture(COLOURS["blue"], 555).save(photos / "test/red/<b>.png")
    icon(*extract)
    icon("train", "--cache", "photos.zarr", "--tasks", 1)
    icon("report")
    page = Path("report.html").read_text()
    (jpeg,) = re.findall(r'&lt;b&gt;.png" src="data:image/jpeg;base64,([^"]*)', page)
    Path("shown.jpg").write_bytes(base64.b64decode(jpeg))
    np.testing.assert_allclose(np.asarray(Image.open("shown.jpg")).mean((0, 1)), COLOURS["blue"], atol=8)
    assert not re.search("Accuracy by step|Accuracy matrix|Forgetting|PTA against|Training loss", page)
    picture(COLOURS["red"]).save(photos / "test/red/<b>.png")
    icon("report")
    assert "taken for" in Path("report.html").read_text() and "image/jpeg" not in Path("report.html").read_text()


def test_nothing_of_the_users_is_lost(icon, model):
    Path("model.onnx").write_text("years of work")
    assert "not a graph that icon wrote" in icon.fails("export", "run", "--out", model, "--onnx")
    assert Path("model.onnx").read_text() == "years of work"
    assert "of its own" in icon.fails("export", "run", "--out", "m", "--onnx", "--onnx-images", "m.onnx")
    assert icon.json("export", "run", "--out", model)["replaced"] is None

    model.chmod(0o640)
    Path("current").symlink_to(model)
    icon("learn", "current", "--dataset", write_classes(Path("new"), 3, PINK), "--out", "current")
    assert "pink" not in counts_of(icon, "current.replaced-1")
    assert Path("current").is_symlink() and stat.S_IMODE(model.stat().st_mode) == 0o640
    kept = icon.json("export", "run", "--out", model)["replaced"]
    assert kept in icon.err and "pink" in counts_of(icon, kept) and "pink" not in counts_of(icon, model)


def test_python_predicts_any_kind_of_image(icon, model):
    path, loaded = Path("photos/test/red/000.png"), load_model(model)
    (expected,) = icon.json("predict", model, path, "--top-k", 2)
    array = np.array(Image.open(path))
    kinds = path, path.read_bytes(), Image.open(path), array, torch.from_numpy(array).permute(2, 0, 1) / 255
    for image in kinds:
        assert loaded.predict(image, top_k=2) == [expected | {"path": str(path) if image is path else None}]
    assert [entry["label"] for entry in loaded.predict([*kinds, b"nothing"])] == ["red"] * 5 + [None]
    assert len(loaded.predict(np.stack([array] * 2), reject=0.05)) == 2 and loaded.predict([]) == []
    with pytest.raises(IconError, match="not normalised"):
        loaded.predict(array - 0.5)


@pytest.mark.parametrize(
    ("precision", "flags"),
    [("fp32", "--fast --image-size 16 --merge-tokens 1 --inner"), ("int8", "--precision int8")],
)
def test_one_graph_from_pixels(icon, extract, siglip, precision, flags):
    icon(*extract, *flags.split(), *(["--backbone", siglip] if precision == "fp32" else []))
    icon("train", "--cache", "photos.zarr", "--tasks", 2, "--out", "run")
    printed = icon("export", "run", "--out", "model", "--onnx-images", "images.onnx")
    entries, session = icon.json("predict", "model", "photos/test"), onnxruntime.InferenceSession("images.onnx")
    assert f"images.onnx gives the model's label for {len(entries)} of {len(entries)} images." in printed
    assert (b"MatMulInteger" in Path("images.onnx").read_bytes()) == (precision == "int8")
    onnx.checker.check_model("images.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    size, rule = metadata["resize"]["size"], metadata["resize"]["resize"]
    bicubic = transforms.InterpolationMode.BICUBIC
    fit = transforms.Compose(
        [transforms.Resize((size, size) if rule == "squash" else size, bicubic), transforms.CenterCrop(size)]
    )
    probabilities, novelty = session.run(None, {"images": np.stack([fit(Image.open(e["path"])) for e in entries])})
    assert [metadata["class_names"][best] for best in probabilities.argmax(1)] == [entry["label"] for entry in entries]
    np.testing.assert_allclose(probabilities.max(1), [entry["probability"] for entry in entries], atol=2e-3)
    np.testing.assert_allclose(novelty, [entry["novelty"] for entry in entries], atol=0.07)


def test_an_export_counts_the_images_on_which_it_disagrees(icon, extract):
    icon(*extract)
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--tasks", 1, "--out", "run")
    icon("export", "run", "--out", "m")
    red, green = [min(Path("photos/test", name).iterdir()) for name in ("red", "green")]
    shutil.copy(green, red)
    green.unlink()
    found = icon.json("export", "m", "--out", "n", "--onnx", "--onnx-images", "images.onnx", "--cache", "photos.zarr")
    rows = len(list(Path("photos/test").glob("*/*"))) + 1
    assert found["onnx_agreement"] == {"images": rows, "same_label": rows}
    assert found["onnx_images_agreement"] == {"images": rows - 1, "same_label": rows - 2}
    shutil.rmtree("photos.zarr/test/features")
    assert "give their --cache" in icon("export", "run", "--out", "n", "--onnx")
    assert "Give both" in icon.fails("export", "m", "--out", "n", "--precision", "int8")
    assert "fp16" in icon.fails("export", "m", "--onnx-images", "images.onnx", "--precision", "fp16")


def test_an_estimator_counts_every_row(icon):
    data = blobs(2)
    model = IconClassifier("ncm").fit(data["train/features"], data["train/labels"])
    model.partial_fit(data["train/features"][:3], [0] * 3).save("model")
    assert counts_of(icon, "model") == {"0": 43, "1": 40}
