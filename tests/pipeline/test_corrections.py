import shutil
from pathlib import Path

import numpy as np
import pytest

from icon_pipeline import open_cache
from icon_pipeline.data.corrections import digest_in_words
from icon_pipeline.data.images import image_digest
from icon_pipeline.encode.encoder import Encoder
from samples import COLOURS, blobs, picture, write_classes

ALONE = "extract", "--corrections", "fix.csv", "--out", "photos.zarr"


def labels():
    """From each image's path under its split's folder to the split and its label."""
    cache = open_cache("photos.zarr")
    names, found = [*cache.class_names, ""], {}
    for split in cache.splits:
        rows = cache.load(split)
        found |= {name: (split, names[label]) for name, label in zip(rows.ids, rows.labels, strict=True)}
    return found


def write(*rows):
    lines = [
        f"{path},{label},{'' if label else 'yes'},{digest_in_words(image_digest(f'photos/{path}'))}"
        for path, label in rows
    ]
    Path("fix.csv").write_text("\n".join(["path,label,leave_out,content", *lines]))


@pytest.fixture
def cached(icon, extract, monkeypatch):
    write_classes(Path("pile"), 2, {"x": (250, 120, 200)}, seed=900)
    icon(*extract, "--unlabelled", "pile")
    monkeypatch.setattr(Encoder, "__call__", None)
    return labels()


@pytest.fixture(params=["alone", "with the dataset"])
def correct(request, icon, extract):
    return lambda: icon.json(*(ALONE if request.param == "alone" else (*extract, "--corrections", "fix.csv")))


def test_they_are_applied_by_content_and_remembered(icon, extract, photos, cached, correct):
    files = sorted(photos.rglob("*"))
    write(
        ("train/red/000.png", "blue"),
        ("test/red/000.png", "green"),
        ("train/red/001.png", ""),
        ("../pile/x/000.png", "pink"),
    )
    Path("fix.csv").write_text(Path("fix.csv").read_text().replace("train/red/000.png", "since/renamed.png"))
    changes = correct()["changes"]
    assert (changes["relabelled"], changes["removed"], changes["classes_added"]) == (3, 1, ["pink"])
    expected = cached | {"train/red/000.png": ("train", "blue"), "test/red/000.png": ("test", "green")}
    expected |= {"../pile/x/000.png": ("train", "pink")}
    del expected["train/red/001.png"]
    assert labels() == expected and sorted(photos.rglob("*")) == files
    assert open_cache("photos.zarr").text_embeddings.shape == (5, 16)
    icon(*extract)
    assert labels() == expected and icon.json(*extract)["changes"] is None

    write(("train/red/000.png", "yellow"))
    correct(), icon(*extract)
    assert labels()["train/red/000.png"] == ("train", "yellow")
    (photos / "train/red/000.png").rename(photos / "train/green/moved.png")
    icon(*extract)
    assert labels()["train/green/moved.png"] == ("train", "green") and "Dropped 1 correction" in icon.err


def test_one_of_two_copies_is_left_out(icon, extract, photos, cached, correct):
    shutil.copy(photos / "train/red/000.png", photos / "test/red/copy.png")
    assert icon.json(*extract)["test_copies"] == 1
    write(("test/red/copy.png", ""))
    for _ in range(2):
        assert correct()["test_copies"] == 0 and labels() == cached
    (photos / "test/red/copy.png").unlink()
    icon(*extract)
    assert labels() == cached


def test_a_row_that_matches_nothing_is_named(icon, photos, cached, correct):
    write(("train/red/000.png", "blue"), ("gone.png", "blue"))
    assert (
        correct()["changes"]["relabelled"] == 1 and "1 row matches no image in fix.csv: line 3 (gone.png)" in icon.err
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\ngone.png,blue", "No row of fix.csv matches"),
        ("a,b\n1,2", "no header"),
        ("path,label,leave_out\ntrain/red/000.png,,perhaps", "line 2: leave_out"),
        ("path,label\ntrain/red/000.png,blue\ntrain/red/000.png,green", "line 3: train/red/000.png has another"),
    ],
)
def test_a_bad_file_changes_nothing(icon, cached, text, cause):
    Path("fix.csv").write_text(text)
    assert cause in icon.fails(*ALONE) and labels() == cached


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_as_a_spreadsheet_saves_it(icon, extract, photos, encoding):
    for name, colour in {"007": (0, 0, 0), "true": (9, 9, 9), "=1+1": (99, 99, 99)}.items():
        write_classes(photos / "train", 1, {name: colour})
    icon(*extract)
    given = ["7", "TRUE", "'=1+1", "'-rosé", "blue"]
    rows = [f"train\\red\\00{row}.png; {label} ;FALSE" for row, label in enumerate(given)]
    rows[-1] = f"{photos.resolve()}/train/red/004.png;blue;"
    Path("fix.csv").write_bytes("\r\n".join(["My review;;", "Path;Label;Leave out", *rows, ";;"]).encode(encoding))
    icon(*ALONE)
    assert [labels()[f"train/red/00{row}.png"][1] for row in range(5)] == ["007", "true", "=1+1", "-rosé", "blue"]


def test_a_drawn_split_and_unreadable_images_stay_as_they_are(icon, extract, photos, correct):
    extract[2] = photos / "train"
    (photos / "train/red/bad.png").write_text("no image")
    icon(*extract)
    before = labels()
    Path("fix.csv").write_text("\n".join(["path,label", *(f"{name},blue" for name in before if "green" in name)]))
    summary = correct()
    assert summary["changes"]["classes_removed"] == ["green"] and [row["id"] for row in summary["left_out"]] == [
        "red/bad.png"
    ]
    picture(COLOURS["red"], 77).save(photos / "train/red/new.png")
    icon(*extract)
    assert {name: labels()[name][0] for name in before} == {name: split for name, (split, _) in before.items()}


def test_a_pile_alone_is_labelled(icon, extract):
    alone = extract[0], *extract[3:], "--unlabelled", "photos/test"
    icon(*alone)
    Path("fix.csv").write_text("path,label\nred/000.png,red\nblue/000.png,blue")
    icon(*ALONE), icon(*alone)
    assert (
        labels()["red/000.png"] == ("train", "red") and Path(open_cache("photos.zarr").load("train").paths[0]).exists()
    )
    assert icon.json("train", "--cache", "photos.zarr", "--tasks", 1)["class_order"]


def test_imported_features(icon, make_cache):
    data = blobs()
    data["train/labels"][:2] = -1
    make_cache(data, "photos")
    Path("fix.csv").write_text("path,label\ntrain/0,0\ntrain/5,3")
    assert icon.json(*ALONE)["changes"]["relabelled"] == 2
    train = open_cache("photos.zarr").load("train")
    assert (train.labels[3], train.paths[-1]) == (3, "train/0")
    np.testing.assert_array_equal(train.features[-1], data["train/features"][0].astype("f2"))
    Path("fix.csv").write_text("path,label\ntrain/1,new")
    assert "imported texts" in icon.fails(*ALONE)
