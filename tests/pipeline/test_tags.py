import csv
import io
import json
import pickle
from itertools import compress, product
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

from icon_core.errors import IconError
from icon_core.space import FeatureSpace
from icon_pipeline import IconClassifier, extract, load_model, open_cache, run_scenario
from icon_pipeline.cache import choosing
from samples import AWKWARD_NAMES, picture, read_dataset, run, tagged_rows

NAMES = ["blue", "green", "red light"]
MARKS = np.array(list(product((0, 1), repeat=3)) * 8)
FILES = [f"{row:02}.png" for row in range(len(MARKS))]
TAGS = [list(compress(NAMES, row)) for row in MARKS]


def write_tagged():
    Path("images").mkdir()
    for seed, (file, marks) in enumerate(zip(FILES, MARKS, strict=True)):
        picture(40 + 170 * marks[::-1], seed).save(f"images/{file}")
    write("images/tags.csv", *in_columns())


def write(name, *rows, **dialect):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def in_columns(marks=MARKS, names=NAMES, rows=slice(None)):
    return ["file", *names], *[[file, *row] for file, row in zip(FILES, marks, strict=True)][rows]


def in_cells(cell, column="labels"):
    return ["file", column], *([file, cell(tags)] for file, tags in zip(FILES, TAGS, strict=True))


def fit_tagged(clip):
    write_tagged()
    run("fit", "images", "--backbone", clip, "--precision", "fp32", "--out", "tags.icon")


@pytest.fixture
def images(prebuilt):
    prebuilt(write_tagged)


@pytest.fixture
def fitted(prebuilt, clip):
    prebuilt(fit_tagged, clip)
    return "tags.icon"


def saved_ways():
    frame = pd.DataFrame({"file": FILES, "labels": TAGS})
    frame.to_parquet("images/list.parquet")
    frame.to_json("images/list.jsonl", orient="records", lines=True)
    long = [[file, tag] for file, tags in zip(FILES, TAGS, strict=True) for tag in tags or [""]]
    answered = [[file, *cell] for file, row in zip(FILES, MARKS, strict=True) for cell in zip(NAMES, row, strict=True)]
    stems = [["IMAGE\\LABEL", *NAMES], *([row[0][:2], *row[1:]] for row in in_columns()[1:])]
    return [
        *("images/tags.csv", "images/list.parquet", "images/list.jsonl"),
        write("images/stems.txt", *stems, delimiter="\t"),
        write("images/truths.csv", *in_columns(MARKS[:, ::-1].astype(bool), NAMES[::-1]), delimiter=";"),
        write("images/ticks.csv", *in_columns(np.where(MARKS, "1", ""))),
        write("images/python.csv", *in_cells(str)),
        write("images/json.csv", *in_cells(json.dumps)),
        write("images/semicolons.csv", *in_cells(";".join)),
        write("images/bars.csv", *in_cells(lambda tags: " | ".join(tags[::-1]))),
        write("images/commas.csv", *in_cells(", ".join, "Tags")),
        write("images/long.csv", ["file", "label"], *long),
        write("images/answered.csv", ["file", "LabelName", "Confidence"], *answered),
    ]


def test_every_way_of_saving_tags_gives_the_same_cache(images, clip):
    options = {"backbone": clip, "precision": "fp32"}
    caches = [extract(way, f"{at}.zarr", **options) for at, way in enumerate(saved_ways())]
    assert len({cache.fingerprint() for cache in caches}) == 1
    cache = caches[0]
    assert cache.has_tags and cache.class_names == NAMES
    for rows in map(cache.load, ("train", "test")):
        assert (rows.labels == MARKS[list(map(FILES.index, rows.ids))]).all() and not rows.labels.any(1).all()


def test_python_objects_have_tags_too(images):
    paths = [f"images/{file}" for file in FILES]
    frame = pd.DataFrame({"path": paths, "labels": list(map(np.array, TAGS))})
    for dataset in (list(zip(paths, TAGS, strict=True)), list(zip(paths, MARKS, strict=True)), frame):
        assert (read_dataset(dataset).targets == MARKS).all()


def test_an_empty_cell_was_not_asked_and_an_empty_row_is_unlabelled(images):
    cells = MARKS.astype(str)
    cells[:9, 0] = cells[9] = ""
    table = read_dataset(write("images/some.csv", *in_columns(cells)))
    assert list(table.split("unlabelled").ids) == [FILES[9]]
    assert (table.targets == np.where(cells == "", -1, MARKS)[list(map(FILES.index, table.ids))]).all()


@pytest.mark.parametrize("cell", [str, json.dumps])
def test_a_list_keeps_its_names_and_their_commonest_spelling(images, cell):
    names = {"blue": "caf\u00e9 \U0001f469\u200d\U0001f3a8", "green": 'it\'s "green"', "red light": "red light"}
    header, first, second, *rows = in_cells(lambda tags: cell([names[tag] for tag in tags]))
    table = read_dataset(write("images/named.csv", header, first, [second[0], second[1].upper()], *rows))
    assert table.classes == list(names.values())


def test_a_stray_cell_does_not_cost_its_tag(images):
    cells = MARKS.astype(object)
    cells[0, 0] = "0.00E+00"
    assert read_dataset(write("images/stray.csv", *in_columns(cells))).classes == NAMES
    cells[3, 1] = "maybe"
    with pytest.raises(IconError, match="line 5: green is 'maybe'"):
        read_dataset(write("images/stray.csv", *in_columns(cells)))


def test_what_can_be_read_either_way_names_the_flag(icon, images, clip):
    flags = "--backbone", clip, "--precision", "fp32"
    twice = [[file, NAMES[row % 2]] for row, file in enumerate(FILES)] + [[FILES[0], NAMES[1]]]
    for at, rows in enumerate(
        (in_cells(", ".join), [["file", "label"], *twice], in_columns(MARKS * (MARKS.sum(1) == 1)[:, None]))
    ):
        job = "extract", "--dataset", write("images/either.csv", *rows), *flags, "--out", f"{at}.zarr"
        assert not icon.json(*job)["has_tags"] and "add --tags" in icon.err
        found = icon.json(*job, "--tags")
        assert found["has_tags"] and found["rows_written"] == 0 and set(found["class_counts"]) <= set(NAMES)
        assert icon.json(*job)["changes"] is None
    icon("extract", "--dataset", write("images/joined.csv", *in_cells(";".join)), *flags)
    assert "--no-tags" in icon.err and "blue;green" in read_dataset("images/joined.csv", tags=False).classes


@pytest.mark.parametrize("names", [("tench, Tinca", "goldfish", "crane, bird"), ("a|x", "a|y", "b|x", "b|y")])
def test_names_with_separators_stay_classes(images, names):
    table = read_dataset(write("images/names.csv", ["file", "label"], *zip(FILES, names * 9, strict=False)))
    assert not table.has_tags and set(table.classes) == set(names)


def test_fit_predict_evaluate_and_report(icon, fitted):
    again = icon.json("fit", "images", "--out", fitted)
    assert again["learned"]["already_learned"] and again["interval"][0] <= again["map"] and again["map"] > 95
    entries = icon.json("predict", fitted, "images")
    assert set(entries[0]) == {"path", "tags", "probabilities"} and list(entries[0]["probabilities"]) == NAMES
    assert np.mean([set(entry["tags"]) == set(tags) for entry, tags in zip(entries, TAGS, strict=True)]) > 0.9
    rows = list(csv.DictReader(io.StringIO(icon("predict", fitted, "images", "--csv"))))
    assert float(rows[7]["probability_blue"]) == entries[7]["probabilities"]["blue"]
    assert "red light (" in icon("predict", fitted, "images/01.png")
    assert load_model(fitted).predict_proba("images").shape == MARKS.shape
    by_images = icon.json("evaluate", fitted, "--dataset", "images")
    assert by_images["map"] == pytest.approx(again["map"]) and by_images["already_learned"] > 40

    wrong = np.where(np.isin(FILES, open_cache("tags.zarr").load("test").ids)[:, None], 1 - MARKS, MARKS)
    write("images/tags.csv", *in_columns(wrong))
    icon("fit", "images", "--out", fitted)
    page = Path("tags.html").read_text()
    assert "missed" in page and "a false alarm" in page and "data:image/jpeg" in page


def test_fit_chooses_a_backbone_by_map(icon, images, clip, siglip, monkeypatch):
    monkeypatch.setattr("icon_pipeline.cache.choosing.CANDIDATES", {clip: 1, siglip: 1})
    found = icon.json("fit", "images", "--precision", "fp32")
    assert "mAP on" in icon.err and all(70 < one["accuracy"] <= 100.001 for one in found["candidates"])


def test_noise_in_the_map_is_not_taken_for_a_lead():
    def values(seed, noise=1.0):
        arrays = tagged_rows(train=240)
        rows = arrays["train/features"] + noise * np.random.default_rng(seed).standard_normal((240, 16))
        return choosing._pseudo_maps(torch.tensor(rows), arrays["train/labels"], None, FeatureSpace(16), None)

    equals = list(map(values, range(12)))
    assert sum(choosing._leads(one, other, 2) for one, other in product(equals, repeat=2)) < 8
    assert choosing._leads(values(0, noise=0), equals[0], 2)


def test_a_changed_dataset_gives_the_model_of_a_fresh_fit(icon, fitted):
    train = open_cache("tags.zarr").load("train").ids
    marks = MARKS.copy()
    marks[FILES.index(train[0]), 0] ^= 1
    write("images/tags.csv", *(row for row in in_columns(marks) if row[0] != train[1]))
    learned = icon.json("fit", "images", "--out", fitted)["learned"]
    assert [one["path"] for one in learned["relabelled"]] == [train[0]] and learned["withdrawn"]
    icon("train", "--cache", "tags.zarr", "--out", "fresh")
    found, fresh = (load_model(name).predict_proba("images") for name in (fitted, "fresh"))
    assert np.abs(found - fresh).mean() < 0.02 and not list(Path().glob("tags.replaced*"))
    assert icon.json("info", fitted)["class_counts"] == icon.json("info", "fresh")["class_counts"]


def test_a_later_batch_brings_a_tag_and_leaves_the_others_alone(icon, fitted):
    before = load_model(fitted).predict_proba("images")
    bright = (MARKS.sum(1, keepdims=True) > 1).astype(int)
    learned = icon.json(
        "learn", fitted, "--dataset", write("images/b.csv", *in_columns(bright, ["bright"])), "--out", "new.icon"
    )
    assert list(learned["added"]) == ["bright"] and not learned["updated"] and learned["test_images"]
    after = load_model("new.icon").predict_proba("images")
    assert np.allclose(after[:, :3], before, atol=1e-5) and average_precision_score(bright, after[:, 3]) > 0.9
    assert icon.json("learn", "new.icon", "--dataset", "images/b.csv", "--out", "new.icon")["already_learned"]
    compared = icon.json("evaluate", "new.icon", "--cache", "tags.zarr", "--against", fitted, "--max-drop", 0)
    assert compared["old_classes"]["before"] == pytest.approx(compared["old_classes"]["after"])


def test_a_batch_that_would_spoil_a_tag_is_held_back(icon, fitted):
    for at, marks in enumerate(MARKS[:24]):
        picture(40 + 170 * marks[::-1], 500 + at).save(f"images/{FILES[at]}")
    for rows in (in_columns(1 - MARKS, rows=slice(24)), in_columns(1 + 0 * MARKS[:, :1], ["new"], slice(24))):
        icon.run(3, ["learn", fitted, "--dataset", write("images/bad.csv", *rows), "--out", "new.icon"])
        assert not Path("new.icon").exists()
    icon("learn", fitted, "--dataset", write("images/good.csv", *in_columns(rows=slice(24))), "--out", "new.icon")


def test_edits_last_and_models_merge(icon, fitted):
    before = load_model(fitted).predict_proba("images")
    icon("edit", fitted, "--forget", "green", "--rename", f"blue={AWKWARD_NAMES[0]}", "--out", "edited.icon")
    edited = load_model("edited.icon")
    assert edited.class_names == [AWKWARD_NAMES[0], "red light"]
    assert np.allclose(edited.predict_proba("images")[:, 1], before[:, 2], atol=1e-5)
    learned = icon.json("learn", "edited.icon", "--cache", "tags.zarr", "--out", "edited.icon")
    assert learned["already_learned"] and learned["forgotten"] == ["green"]
    icon("report", "edited.icon", "--cache", "tags.zarr")
    assert AWKWARD_NAMES[0] not in Path("report.html").read_text()

    for name, classes in (("a", "blue,green"), ("b", "green,red light")):
        icon("train", "--cache", "tags.zarr", "--classes", classes, "--out", name)
    assert (
        icon.json("merge", "a", "b", "--out", "both.icon")["class_counts"] == icon.json("info", fitted)["class_counts"]
    )
    assert np.abs(load_model("both.icon").predict_proba("images") - before).mean() < 0.02


def test_both_graphs_give_the_models_tags(icon, fitted):
    found = icon.json("export", fitted, "--out", "e.icon", "--onnx", "--onnx-images", "p.onnx", "--cache", "tags.zarr")
    assert all(found[key]["same_label"] == found[key]["images"] for key in ("onnx_agreement", "onnx_images_agreement"))
    pixels = np.asarray(Image.open("images/05.png"))[None]
    chances, tags = onnxruntime.InferenceSession("p.onnx").run(["probabilities", "tags"], {"images": pixels})
    assert np.allclose(chances, load_model(fitted).predict_proba("images/05.png"), atol=0.02)
    assert (tags == MARKS[5]).all()


def test_review_finds_a_wrong_tag_and_its_correction_lasts(icon, make_cache):
    arrays = tagged_rows(train=400, noise=0.2)
    row = np.flatnonzero((arrays["train/labels"] == [1, 1, 0, 0]).all(1))[0]
    arrays["train/labels"][row, 0] = 0
    cache = make_cache(arrays)
    first = icon.json("review", cache)["suspects"][0]
    assert (first["row"], first["label"], first["suggested"]) == (row, "b", "a; b")
    assert "none of the tags" in icon.fails(
        "extract", "--corrections", write("c.csv", ["path", "label"], [f"train/{row}", "a; x"]), "--out", cache
    )
    icon("extract", "--corrections", write("c.csv", ["path", "label"], [f"train/{row}", "B;a"]), "--out", cache)
    assert open_cache(make_cache(arrays)).load("train").labels[row].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("method", ["icon", "zero-shot", "logistic"])
def test_a_run_has_the_fields_scores(icon, make_cache, method):
    arrays = tagged_rows()
    cache = make_cache(arrays)
    trained = icon.json("train", "--cache", cache, "--tasks", 2, "--method", method, "--out", "run")
    assert icon.json("evaluate") == trained == run_scenario(cache, out="run", tasks=2, method=method)
    assert [len(tags) for tags in trained["task_classes"]] == [2, 2] and trained["last_map"] == trained["map"] > 75
    assert trained["avg_map"] == pytest.approx(np.mean(trained["step_maps"]))
    classifier = IconClassifier.load("run")
    truths = arrays["test/labels"][:, ["abcd".index(name) for name in classifier.classes_]]
    features = open_cache(cache).load("test").features
    assert trained["map"] == pytest.approx(100 * average_precision_score(truths, classifier.predict_proba(features)))
    for key, average in (("class_f1", "macro"), ("overall_f1", "micro")):
        assert trained[key] == pytest.approx(100 * f1_score(truths, classifier.predict(features), average=average))
    assert ((classifier._model.learner.marks >= 0).sum(1) == 2).all() and len(classifier._model.ledger.digests) == 200
    icon("report")
    assert "mAP of the tags so far" in Path("report.html").read_text()


@pytest.mark.parametrize("method", ["zero-shot", "logistic"])
def test_the_baselines_run_on_a_cache_with_an_inner_part(icon, fitted, method):
    assert open_cache("tags.zarr").inner_dimensions
    found = icon.json("train", "--cache", "tags.zarr", "--method", method, "--out", "run")
    assert icon.json("evaluate", "run", "--dataset", "images")["map"] == pytest.approx(found["map"])


def test_a_caches_own_tasks_and_validation_rows(icon, make_cache):
    arrays = tagged_rows()
    arrays["train/labels"][:100, 2:] = arrays["train/labels"][100:, :2] = -1
    arrays |= {"train/task": np.repeat(["old", "new"], 100), "test/task": np.repeat("old", 100)}
    found = icon.json("train", "--cache", make_cache(arrays), "--validation", 0.2)
    assert found["task_classes"] == [["a", "b"], ["c", "d"]] and found["evaluated_on"] == "validation"
    assert 30 < found["images"] < 50


def test_a_sync_that_cannot_withdraw_says_so(icon, make_cache, monkeypatch):
    monkeypatch.setattr("icon_core.methods.tags.MOST_SHARES", 2)
    batches = [tagged_rows(train=rows, rows_seed=rows) for rows in (60, 20, 30)]
    icon("train", "--cache", make_cache(batches[0], "0"), "--out", "run")
    icon("export", "run", "--out", "m.icon")
    for at in (1, 2):
        icon("learn", "m.icon", "--cache", make_cache(batches[at], str(at)), "--out", "m.icon")
    smaller = [{key: one[1:] if key.startswith("train") else one for key, one in own.items()} for own in batches]
    assert icon.json("learn", "m.icon", "--cache", make_cache(smaller[0], "0"), "--out", "m.icon")["outdated"]
    assert icon.json("learn", "m.icon", "--cache", "0.zarr", "--sync", "--out", "m.icon")["withdrawn"]
    assert "pooled" in icon.fails(
        "learn", "m.icon", "--cache", make_cache(smaller[1], "1"), "--sync", "--out", "m.icon"
    )


@pytest.mark.parametrize(
    "command",
    [
        "compare --cache tags.zarr",
        "sweep --cache tags.zarr --grid lr=0.1,0.2 --jobs 1",
        "train --cache tags.zarr --method lda",
        "train --cache tags.zarr --shots 2",
        "explain tags.icon images/00.png",
        "predict tags.icon images --reject 0.1",
        "predict tags.icon images --top-k 2",
        "edit tags.icon --cost blue=3 --out x.icon",
        "edit tags.icon --rename blue=green --out x.icon",
        "learn tags.icon --name pink --out x.icon",
        "extract --dataset images --out tags.zarr --views 1",
    ],
)
def test_what_makes_no_sense_for_tags_says_so_in_one_line(icon, fitted, command):
    (line,) = icon.fails(*command.split()).splitlines()
    assert "tag" in line.replace("tags.zarr", "").replace("tags.icon", "")


def test_tags_and_classes_do_not_mix(icon, cache, make_cache):
    icon("train", "--cache", cache, "--method", "ncm", "--out", "classes")
    icon("train", "--cache", make_cache(tagged_rows(), "tags"), "--out", "tags")
    for command in (
        ["merge", "classes", "tags"],
        ["learn", "classes", "--cache", "tags.zarr"],
        ["learn", "tags", "--cache", cache],
        ["stabilize", "tags"],
    ):
        assert "tags" in icon.fails(*command, "--out", "x.icon").replace("tags.zarr", "").replace("tags.icon", "")


def test_the_estimator_takes_an_indicator_matrix():
    arrays = tagged_rows()
    features, marks, test = arrays["train/features"], arrays["train/labels"], arrays["test/features"]
    classifier = IconClassifier().fit(features[:100], marks[:100, :2])
    assert classifier.classes_.tolist() == [0, 1]
    classifier.partial_fit(features[100:], np.where(np.arange(4) < 2, np.nan, marks[100:]))
    assert f1_score(arrays["test/labels"], classifier.predict(test), average="macro") > 0.8
    assert (pickle.loads(pickle.dumps(classifier)).predict_proba(test) == classifier.predict_proba(test)).all()
    named = IconClassifier().fit(features, pd.DataFrame(marks, columns=list("dcba")))
    assert named.classes_.tolist() == list("dcba") and named.score(test, arrays["test/labels"]) > 0.6
    with pytest.raises(IconError, match="1, 0, and -1"):
        IconClassifier().fit(features, 2 * marks)
