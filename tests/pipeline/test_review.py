from pathlib import Path

import numpy as np
from PIL import Image

from icon_core.review import neighbours
from icon_pipeline import open_cache
from samples import COLOURS, blobs, picture, write_classes


def test_duplicates_across_labels_come_first_and_then_those_across_splits(icon, make_cache):
    data = blobs(dimensions=64)
    train, test = data["train/features"], data["test/features"]
    train[1], test[20], train[239] = train[0], train[50] + 0.05, train[100] * 2
    found = icon.json("review", make_cache(data))["duplicates"]
    assert found == [["train/100", "train/239"], ["train/50", "test/20"], ["train/0", "train/1"]]
    assert "3 sets of near-duplicates: 1 across labels, and 1 across training and test" in icon("review", "blobs.zarr")


def test_a_photo_that_was_shrunk_and_saved_again_is_a_duplicate(icon, extract, monkeypatch):
    monkeypatch.setattr(neighbours, "NEAR", 0)  # as if that had moved its feature, which it does with CLIP
    for number, coarse in enumerate(np.random.default_rng(0).integers(256, size=(12, 6, 8, 3), dtype=np.uint8)):
        (folder := Path(f"scenes/class{number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((320, 240)).save(folder / f"{number}.jpg")
    Image.open("scenes/class0/0.jpg").resize((200, 150)).save("scenes/class1/copy.jpg", quality=60)
    icon(*extract, "--dataset", "scenes")
    (found,) = icon.json("review", "photos.zarr")["duplicates"]
    assert {Path(path).name for path in found} == {"0.jpg", "copy.jpg"}


def test_a_models_classes_count_as_known(icon, make_cache):
    data = blobs(8, dimensions=64, test=30)
    icon("train", "--cache", make_cache(data), "--classes", "0-5", "--tasks", 1, "--out", "run")
    rows, truth = data["test/features"], data["test/labels"]
    batch = {"train/features": rows[truth < 2], "train/labels": np.ones(60, int), "unlabelled/features": rows[60:210]}
    found = icon.json("review", make_cache(batch, "batch"), "--model", "run", "--pick", 2)
    assert sorted((one["row"], one["suggested"]) for one in found["suspects"]) == [(row, "0") for row in range(30)]
    assert truth[60 + found["picks"][0]["row"]] == 6 and [set(truth[60:][group]) for group in found["groups"]] == [{6}]
    only_new = make_cache({"unlabelled/features": rows[truth == 7]}, "new")
    assert [len(group) > 25 for group in icon.json("review", only_new, "--model", "run")["groups"]] == [True]
    assert icon.json("review", only_new, "--pick", 1)["picks"][0]["suggested"] is None


def test_rows_and_paths_agree_with_the_cache(icon, extract, photos):
    write_classes(Path("pile"), 3, seed=700)
    picture(COLOURS["blue"], 77).save(photos / "train/red/stray.png")
    icon(*extract, "--unlabelled", "pile")
    found, cache = icon.json("review", "photos.zarr", "--pick", 99), open_cache("photos.zarr")
    (suspect,) = found["suspects"]
    assert suspect["path"] == cache.load("train").paths[suspect["row"]] == str(photos.resolve() / "train/red/stray.png")
    assert found["picks"] and all(
        one["path"] == cache.load("unlabelled").paths[one["row"]] and one["suggested"] == Path(one["path"]).parent.name
        for one in found["picks"]
    )


def test_what_is_refused(icon, cache):
    Path("mine.html").write_text("years of work")
    assert "--unlabelled" in icon.fails("review", cache, "--pick", 5)
    assert "0 or more" in icon.fails("review", cache, "--pick", -1)
    assert "Choose another --out" in icon.fails("review", cache, "--out", "mine.html")
