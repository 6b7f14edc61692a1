"""Costs, foreign images, drift and heat maps, for a model that is in service."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, precision_recall_curve

import samples
from icon_core import IconError, metrics
from icon_pipeline import IconClassifier, extract, load_model, open_cache
from icon_pipeline.model.costs import cost_of, savings

NAMES = ["a", "b", "c"]


@pytest.fixture
def unsure(icon, make_cache):
    """A model of three classes that overlap."""
    arrays = samples.blobs(classes=3, train=300, test=1500, noise=3) | {"class_names": NAMES}
    icon("train", "--cache", make_cache(arrays), "--tasks", 1, "--out", "run")
    icon("export", "run", "--out", "m.icon")
    return open_cache("blobs.zarr").load("test")


@given(st.dictionaries(st.sampled_from(NAMES), st.dictionaries(st.sampled_from(["", *NAMES]), st.integers(0, 20))))
def test_savings_are_the_expected_costs_up_to_a_constant(costs):
    probabilities = torch.tensor([[0.2, 0.5, 0.3], [0.9, 0.1, 0.0]])
    matrix = torch.tensor([[float(cost_of(costs, label, one)) for one in NAMES] for label in NAMES])
    constants = savings(costs, NAMES, probabilities) + probabilities @ matrix
    torch.testing.assert_close(constants, constants[:, :1].expand(-1, 3))


def test_labels_are_the_cheapest_everywhere(icon, unsure):
    before = IconClassifier.load("m.icon")
    icon("edit", "m.icon", "--cost", "b=10", "--out", "m.icon")
    after, truths = IconClassifier.load("m.icon"), np.array(NAMES)[unsure.labels]
    probabilities = after.predict_proba(unsure.features)
    assert np.array_equal(probabilities, before.predict_proba(unsure.features))
    expected = after.classes_[(probabilities * [1, 10, 1]).argmax(1)]
    assert np.array_equal(after.predict(unsure.features), expected)
    entries = icon.json("predict", "m.icon", "--cache", "blobs.zarr")[-len(truths) :]
    assert [entry["label"] for entry in entries] == list(expected)

    def cost(labels):
        return np.where(truths == "b", 10, 1)[labels != truths].sum()

    assert icon.json("evaluate", "m.icon", "--cache", "blobs.zarr")["cost"] == cost(expected)
    assert cost(expected) < 0.8 * cost(before.predict(unsure.features))
    icon("export", "m.icon", "--out", "n.icon", "--onnx")
    session = onnxruntime.InferenceSession("n.onnx")
    names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["class_names"]))
    (labels,) = session.run(["label"], {"features": unsure.features.astype(np.float32)})
    assert (names[labels] == expected).mean() > 0.999


def test_the_graph_from_pixels_has_the_costs_too(icon, model):
    Path("costs.csv").write_text("true,given,cost\nred,red,1000\n")
    icon("edit", model, "--costs", "costs.csv", "--out", model)
    assert "red" not in {entry["label"] for entry in icon.json("predict", model, "photos/test/red")}
    found = icon.json("export", model, "--onnx-images", "images.onnx", "--cache", "photos.zarr")
    assert found["onnx_images_agreement"] == {"images": 12, "same_label": 12}


def test_costs_last_through_learning_edits_and_merges(icon, model):
    Path("costs.csv").write_text(",red,blue,yellow\nblue,3,,4\ngreen,,7,\n")
    icon("edit", model, "--cost", "RED=10", "--costs", "costs.csv", "--rename", "red=rose", "--out", "a.icon")
    samples.write_classes(Path("new"), 3, {"pink": (250, 120, 200)})
    icon("learn", "a.icon", "--dataset", "new", "--out", "a.icon")
    expected = {"rose": {"": 10}, "blue": {"rose": 3, "yellow": 4}, "green": {"blue": 7}}
    assert icon.json("info", "a.icon")["costs"] == expected and "blue taken for rose 3" in icon("info", "a.icon")
    icon("edit", model, "--cost", "red=20", "--cost", "yellow=2", "--out", "b.icon")
    merged = icon.json("merge", "a.icon", "b.icon", "--out", "c.icon")["costs"]
    assert merged == expected | {"rose": {"": 20}, "yellow": {"": 2}}
    changes = "--forget", "yellow", "--rename", "green=blue", "--cost", "rose=1"
    assert icon.json("edit", "c.icon", *changes, "--out", "c.icon")["costs"] == {"blue": {"rose": 3}}


@pytest.mark.parametrize(
    "text",
    [
        ",red,blue\nred,0,2.5\nblue,1,0\n",
        "Costs of 2026\ntrue \\ given;Red;Blue;\r\nred;0;2,5;\r\nblue;1;0;\r\n",
        "predicted\tTrue class\tCost\nblue\tred\t2.5\n",
        "note,true,given,cost\nask Sales,red,blue,2.5\n",
    ],
)
def test_tables_of_costs_as_people_save_them(icon, model, text):
    Path("costs.csv").write_text(text, "utf-8-sig")
    costs = icon.json("edit", model, "--costs", "costs.csv", "--out", model)["costs"]
    assert [cost_of(costs, *pair.split()) for pair in ("red blue", "blue red", "red red")] == [2.5, 1, 0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cost red", "CLASS=COST"),
        ("--cost rde=2", "red"),
        ("--cost red=-1", "no cost"),
        ("--cost red=1,000", "no cost"),
        ("--cost red=2 --cost red=3", "two costs"),
        ("--costs model.icon", "not a text file"),
    ],
)
def test_bad_costs_are_refused(icon, model, flags, cause):
    assert cause in icon.fails("edit", model, *flags.split(), "--out", "new.icon")


def test_a_foreign_image_is_unknown_in_every_form(icon, model):
    Image.new("RGB", (40, 40)).save("photos/test/black.png")
    entries = icon.json("predict", model, "photos/test")
    assert [Path(entry["path"]).name for entry in entries if entry["unknown"]] == ["black.png"]
    assert "Of 13 images: " in icon.err and "1 unknown" in icon.err and "where 5% are expected" in icon.err
    for flags in ((), ("--wide",)):
        rows = list(csv.DictReader(io.StringIO(icon("predict", model, "photos/test", "--csv", *flags))))
        assert [(float(row["novelty"]), row["unknown"]) for row in rows] == [
            (entry["novelty"], str(entry["unknown"])) for entry in entries
        ]
    assert icon("predict", model, "photos/test").count("unknown") == 1
    icon("predict", model, "photos/test", "--max-unknown", 0.1)
    assert icon.run(3, ["predict", model, "photos/test", "--max-unknown", 0.05]) and "7.7%" in icon.err
    assert "share" in icon.fails("predict", model, "photos/test", "--max-unknown", 5)
    icon("export", model, "--out", "m.icon", "--onnx")
    features = load_model(model).embed("photos/test").astype(np.float32)
    _, novelty = onnxruntime.InferenceSession("m.onnx").run(None, {"features": features})
    assert list(novelty == 1) == [entry["unknown"] for entry in entries]


def test_a_batch_from_elsewhere_is_called_unfamiliar(icon, model):
    samples.write_classes(Path("dark"), 5, {"red": (9, 0, 0), "blue": (0, 0, 9)})
    assert "They differ from the training images" in icon("evaluate", model, "--dataset", "dark")
    assert icon("predict", model, "dark") and "They differ from the training images" in icon.err


def test_real_images_of_known_classes_are_not_unknown(icon, real_data):
    icon("import", real_data / "features/whurs19-clip-b32.h5", "--out", "scenes.zarr")
    icon("import", real_data / "features/imagenet278-clip-b32.h5", "--out", "things.zarr")
    icon("train", "--cache", "scenes.zarr", "--tasks", 1, "--out", "run")
    scenes, things = (
        [one["unknown"] for one in icon.json("predict", "run", "--cache", f"{name}.zarr")]
        for name in ("scenes", "things")
    )
    assert np.mean(scenes[-435:]) <= 0.01 and np.mean(things) > 0.9


def test_testing_says_whether_to_believe_the_probabilities(icon, unsure):
    found = icon.json("evaluate", "m.icon", "--cache", "blobs.zarr")
    predicted = IconClassifier.load("m.icon").predict(unsure.features)
    truths = np.array(NAMES)[unsure.labels]
    assert found["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(truths, predicted))
    confidences = IconClassifier.load("m.icon").predict_proba(unsure.features).max(1)
    assert found["calibration_error"] == pytest.approx(
        metrics.calibration_error(confidences, predicted == truths), 0.01
    )
    assert 2 < found["unfamiliar"] < 9
    assert "differ from" not in icon("evaluate", "m.icon", "--cache", "blobs.zarr")
    icon("report", "m.icon", "--cache", "blobs.zarr")
    page = Path("report.html").read_text()
    assert page.count("<polyline") == page.count("<circle") == 3 and "Reliability" in page


def test_precisions_and_recalls_are_scikit_learns():
    random = np.random.default_rng(0)
    scores, is_positive = random.integers(20, size=200) / 20, random.random(200) < 0.3
    theirs = set(zip(*np.round(precision_recall_curve(is_positive, scores)[:2], 9), strict=True))
    ours = set(zip(*np.round(np.divide(metrics.precisions_and_recalls(scores, is_positive), 100), 9), strict=True))
    assert ours <= theirs and len(ours) == len(set(scores[is_positive]))


def write_marked():
    """One picture under a little noise, which in one class has a red square at the top right."""
    for number in range(48):
        image = Image.blend(*(samples.picture((40, 200, 220), seed, (64, 64)) for seed in (99, number)), 0.5)
        if number % 2:
            image.paste((255, 0, 0), (48, 0, 64, 16))
        (folder := Path("marks", "test" if number < 8 else "train", "marked" if number % 2 else "plain")).mkdir(
            parents=True, exist_ok=True
        )
        image.save(folder / f"{number}.png")


@pytest.mark.parametrize("kind", ["clip", "siglip", "resnet"])
def test_the_heat_is_on_a_planted_mark(icon, request, kind):
    write_marked()
    if kind == "resnet":
        torch.manual_seed(0)
        torch.save(timm.create_model("test_resnet", zero_init_last=False).state_dict(), "weights.pth")
    backbone = ["timm:test_resnet", "--weights", "weights.pth"] if kind == "resnet" else [request.getfixturevalue(kind)]
    icon("fit", "marks", "--backbone", *backbone, "--precision", "fp32", "--out", "m.icon")
    entries = icon.json("explain", "m.icon", "marks/test/marked", "--cache", "m.zarr", "--out", "why.html")
    assert len(entries) == 4
    for entry in entries:
        top, left = np.divide(np.unravel_index(np.argmax(entry["heat"]), np.shape(entry["heat"])), len(entry["heat"]))
        assert top < 0.35 and left > 0.6
        assert [one["label"] for one in entry["top"]] == ["marked", "plain"]
        assert {one["label"] for one in entry["nearest"]} == {"marked"}
    assert Path("why.html").read_text().count("data:image/jpeg") == 4 * 6


def test_a_models_report_explains_its_worst_mistakes(icon, model, extract):
    Path("photos/test/red/000.png").rename("photos/test/blue/wrong.png")
    icon(*extract)
    icon("report", model, "--cache", "photos.zarr")
    page = Path("report.html").read_text()
    assert page.count("what spoke for <strong>red</strong>") == 1 and page.count("near in training") == 4


@pytest.mark.parametrize("way", ["cache", "backbone"])
def test_an_estimator_is_saved_as_a_model_for_images(icon, extract, clip, way):
    icon(*extract)
    cache = open_cache("photos.zarr")
    train, test = cache.load("train"), cache.load("test")
    classifier = IconClassifier().fit(train.features, np.array(cache.class_names)[train.labels])
    classifier.save("m.icon", cache if way == "cache" else None)
    if way == "backbone":
        with pytest.raises(IconError, match="unknown backbone"):
            load_model("m.icon")
    model = load_model("m.icon", backbone=clip if way == "backbone" else None)
    np.testing.assert_allclose(model.embed(test.paths), test.features, atol=1e-3)
    expected = classifier.predict_proba(test.features)[:, np.searchsorted(classifier.classes_, model.class_names)]
    np.testing.assert_allclose(model.predict_proba(test.paths), expected, atol=0.01)
    frame = model.predict_frame("photos/test", top_k=2)
    assert list(frame) == ["path", "label", "probability", "novelty", "unknown", "label_2", "probability_2"]
    assert list(frame.label) == [Path(path).parent.name for path in frame.path] and len(frame) == 12


@pytest.mark.parametrize("opened", [Path, str, Image.open])
def test_a_dataframe_is_a_manifest(photos, clip, opened):
    files = sorted(photos.rglob("*.png"))
    columns = {"label": [file.parent.name for file in files], "split": [file.parts[1] for file in files]}
    frame = pandas.DataFrame({"image": list(map(opened, files))} | columns, index=range(50, 50 + len(files)))
    frame.loc[50, "label"] = None
    found, expected = extract(frame, backbone=clip), extract(photos, backbone=clip)
    assert np.array_equal(found.load("train").features, expected.load("train").features)
    assert found.class_names == expected.class_names and len(found.load("unlabelled").labels) == 1
    with pytest.raises(IconError, match="no label column"):
        extract(frame.rename(columns={"label": "x"}).assign(y="a"), "other.zarr", backbone=clip)
