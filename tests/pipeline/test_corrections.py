import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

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
    assert (changes["relabelled"], changes["set_aside"], changes["classes_added"]) == (3, 1, ["pink"])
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
        ("path,label\n000.png,blue", "could be any of"),
        ("path,label\ntrain/red/000.png,2", "'2' is no class"),
        ("path,label\ntrain/red/000.png,yelow", "very like 'yellow'"),
        ("path,label\ntrain/red/000.png,2-Jan", "a date"),
        pytest.param("path,label\ntrain/red/000.png," + "x" * 100_000, "100,000 characters", id="long"),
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


def fix(*lines):
    Path("fix.csv").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("lines", "label"),
    [
        (["path,label", "train/red/000.png,#N/A"], "red"),
        (["path,label,corrected_label", "train/red/000.png,red,blue", "train/red/001.png,green,"], "blue"),
        (["Filename,Class", "C:\\data\\photos\\train\\red\\000.png,blue"], "blue"),
        (["path,label,new_class", "train/red/000.png,2,yes"], "2"),
    ],
)
def test_other_ways_to_write_one(icon, cached, lines, label):
    fix(*lines), icon(*ALONE)
    assert labels() == cached | {"train/red/000.png": ("train", label)}


def test_a_date_is_the_one_class_that_fits(icon, extract, photos):
    write_classes(photos / "train", 1, {"1-2": (0, 0, 0), "3-5": (9, 9, 9)}, seed=80)
    icon(*extract), fix("path,label", "train/red/000.png,2-Jan"), icon(*ALONE)
    assert labels()["train/red/000.png"][1] == "1-2"


def test_it_says_what_changed_and_applying_twice_is_no_error(icon, cached):
    write(("train/red/000.png", "blue"), ("train/red/001.png", ""))
    said = icon(*ALONE)
    assert "1 relabelled, 1 set aside" in said and "blue (9 images)" in said and "Wrote" not in said
    assert "already had" in icon(*ALONE)
    write(("train/red/001.png", "red")), icon(*ALONE)
    assert labels() == cached | {"train/red/000.png": ("train", "blue")}


def test_they_outlast_names_a_renamed_folder_and_new_metadata(icon, extract, photos):
    def corrected():
        return [[label for name, (_, label) in labels().items() if name.endswith(f"/{row}.png")] for row in "abc"]

    for row, name in enumerate("abc"):
        (photos / f"train/red/00{row}.png").rename(photos / f"train/red/{name}.png")
    icon(*extract), write(("train/red/a.png", "blue"), ("train/red/b.png", "")), icon(*ALONE)
    Path("names.txt").write_text("red,ruby\nblue,navy\ngreen,green\nyellow,yellow")
    icon(*extract, "--class-names", "names.txt"), icon(*extract)
    assert corrected() == [["navy"], [], ["ruby"]]
    (rating := PngImagePlugin.PngInfo()).add_text("Rating", "5")
    for path in photos.glob("train/red/[ab].png"):
        Image.open(path).copy().save(path, pnginfo=rating)
    for split in ("train", "test"):
        (photos / split / "blue").rename(photos / split / "azure")
    icon(*extract), fix("path,label", "train/red/c.png,navy"), icon(*ALONE)
    assert corrected() == [["azure"], [], ["azure"]]
    assert open_cache("photos.zarr").class_names == ["azure", "green", "ruby", "yellow"]


def test_a_relabelled_image_keeps_its_views(icon, extract, correct):
    icon(*extract, "--views", 1)
    before = open_cache("photos.zarr").load("views/train-augment")
    write(("train/red/000.png", "blue")), correct()
    after = open_cache("photos.zarr").load("views/train-augment")
    assert np.array_equal(after.features, before.features) and (after.labels != before.labels).sum() == 1


def test_one_that_could_not_be_written_is_applied_when_repeated(icon, cached):
    write(("train/red/000.png", ""))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        refusal = icon.fails(*ALONE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in refusal and "photos.zarr" in refusal and labels() == cached
    icon(*ALONE)
    assert labels().keys() == cached.keys() - {"train/red/000.png"}


def test_a_reader_keeps_the_cache_that_it_opened(icon, cached):
    reader = open_cache("photos.zarr")
    write(("train/red/000.png", "pink"), ("train/red/001.png", "")), icon(*ALONE)
    assert (len(reader.load("train").labels), len(reader.class_names)) == (32, 4)
    assert reader.describe(verify=True)["damaged"] == [] and len(open_cache("photos.zarr").class_names) == 5
    del reader
    assert not list(Path().glob(".photos.zarr.*"))


def test_a_reader_finds_a_cache_whose_writer_was_killed_between_its_renames(icon, cached):
    Path("photos.zarr").rename(".photos.zarr.icon-old")
    assert icon.json("info", "photos.zarr")["complete"] and labels() == cached
