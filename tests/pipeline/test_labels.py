"""Labels that are missing, or several, or in a format that icon does not read."""

import csv
import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from icon_core.errors import IconError
from icon_pipeline import open_cache
from icon_pipeline.data.labels import warn_of_odd_classes
from samples import COLOURS, RIGHT, blobs, contents_of, read_dataset, write_classes, write_flat

NAMES = list(COLOURS)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


def manifest(label, **more):
    """`label` and each of `more` make a cell from an image's class and its place in it."""
    with Path("m.csv").open("w", newline="") as file:
        cells = (label, *more.values())
        rows = [(f"images/{name}", *(cell(*rest) for cell in cells)) for name, *rest in write_flat(Path("images"))]
        csv.writer(file).writerows([("path", "label", *more), *rows])
    return "m.csv"


@pytest.mark.parametrize("form", ['["{}"]', "['{}']", "('{}',)", "{{'{}'}}"])
def test_a_list_of_one_label_is_that_label(form):
    dataset = read_dataset(manifest(lambda name, place: form.format(name) if place else "[]"))
    assert contents_of(dataset) == (RIGHT, 12, 4)


@pytest.mark.parametrize("cell", ['["red", "blue"]', "['red' 'blue']", "[0, 2]", "[1 3]", '{"choices": ["a", "b"]}'])
def test_a_list_of_several_is_tags_or_is_refused(cell):
    listed = manifest(lambda name, place: cell if place else name)
    with pytest.raises(IconError, match="line 6: it has several labels"):
        read_dataset(listed, tags=None if "choices" in cell else False)
    assert "choices" in cell or read_dataset(listed).targets.sum(1).max() == 2


@pytest.mark.parametrize("name", ["[red]", "(0, 10]", "(1)", "red (dark)"])
def test_brackets_can_be_part_of_a_name(name):
    assert read_dataset(manifest(lambda *_: name)).classes == [name]


@pytest.mark.parametrize("joined", ["cat dog", "cat,dog", "cat; owl", "red fox|dog", "[cat, red fox]", "dog+cat"])
def test_labels_that_are_joined_get_a_warning(joined):
    with pytest.warns(match=f"several labels.*{re.escape(joined)}"):
        warn_of_odd_classes(["cat", "dog", "red fox", joined])


def test_ordinary_names_get_none(recwarn):
    warn_of_odd_classes(["dog", "hot dog", "tench, Tinca tinca", "salt & pepper", "1", "1-2", "Nancy"])
    assert not recwarn.list


def test_one_file_in_two_classes_is_left_out_and_named(icon, extract, make_cache):
    shutil.copy("photos/train/red/002.png", "photos/train/green/copy.png")
    icon(*extract)
    assert "train/green/copy.png (green) = train/red/002.png (red)" in icon.err
    assert icon.json("info", "photos.zarr")["class_counts"] == dict.fromkeys(COLOURS, 8) | {"red": 7}
    assert [Path(path).name for path in icon.json("review", "photos.zarr")["duplicates"][0]] == ["copy.png", "002.png"]
    arrays = blobs()
    arrays["train/features"][50] = arrays["train/features"][3]
    make_cache(arrays)
    assert "train/3 (0) = train/50 (1)" in icon.err


@pytest.mark.parametrize("missing", ["", "-1", "-1.0"])
def test_missing_labels_are_unlabelled(missing):
    table = manifest(
        lambda name, place: NAMES.index(name) if place else missing,
        split=lambda _, place: ["", "test", "train", "train", "train"][place],
    )
    dataset = read_dataset(table)
    assert (dataset.classes, len(dataset.split("train").ids), len(dataset.split("test").ids)) == (list("0123"), 12, 4)
    assert (len(dataset.split("unlabelled")), dataset.origin.passed_over) == (4, [])


def test_minus_one_is_a_class_beside_plus_one_and_no_label_beside_zero():
    assert set(read_dataset(manifest(lambda _, place: (-1) ** place)).classes) == {"-1", "1"}
    write_classes(Path("data"), 2, dict(zip(("-1", "0", "1"), COLOURS.values(), strict=False)))
    assert read_dataset("data").classes == ["0", "1"]


@pytest.mark.parametrize("word", ["NA", "nan", "#N/A", "null", "None", "Unlabeled", "_unsorted", "no-label", "?"])
def test_a_word_for_no_label_is_none_unless_it_is_kept(word):
    file = manifest(lambda name, place: name if place else word)
    dataset = read_dataset(file)
    assert (dataset.classes, len(dataset.split("unlabelled"))) == (sorted(COLOURS), 4)
    assert word in read_dataset(file, keep_label=word).classes


@pytest.mark.parametrize("word", ["none", "missing", "-1"])
def test_a_word_that_is_often_a_class_stays_one_with_a_warning(icon, word):
    icon.fails("extract", "--dataset", manifest(lambda name, place: name if place else word), "--backbone", "no:such")
    assert f"Warning: {word!r} will be learned as a class" in icon.err and "5: " in icon.err


@pytest.mark.parametrize("missing", [-1, np.nan, ""])
def test_imported_rows_with_no_label_are_unlabelled(icon, make_cache, missing):
    arrays = blobs()
    arrays |= {"val/features": arrays["test/features"], "val/labels": arrays["test/labels"]}
    arrays |= {"train/labels": [missing, *arrays["train/labels"][1:].tolist()], "test/labels": [missing] * 90}
    cache = open_cache(make_cache(arrays))
    assert "239 train, 90 test, 91 unlabelled" in icon.err and cache.class_names == list("012345")
    assert cache.load("unlabelled").paths[:2] == ["train/0", "test/0"] and cache.load("test").paths[0] == "val/0"


def test_labels_in_parquet_features_may_be_missing_or_lists(icon):
    def write(labels):
        pyarrow.parquet.write_table(pyarrow.table({"vector": np.eye(3).tolist(), "labels": labels}), "f.parquet")

    for position, labels in enumerate([["cat", None, "dog"], [["cat"], [], ["dog"]]]):
        write(labels)
        icon("import", "f.parquet", "--out", f"{position}.zarr")
        assert open_cache(f"{position}.zarr").class_names == ["cat", "dog"]
    write([[0], [0, 1], [1]])
    icon("import", "f.parquet", "--out", "tags.zarr")
    assert open_cache("tags.zarr").load("train").labels.tolist() == [[1, 0], [1, 1], [0, 1]]


def test_one_class_beside_a_label_file_is_a_misreading():
    for split in ("train", "test"):
        write_flat(Path("export", split, "data"), 1)
        Path("export", split, "labels.json").write_text("{}")
    with pytest.raises(IconError, match=r"one class, 'data'.*labels\.json"):
        read_dataset("export")
    assert read_dataset("export", layout="top").classes == ["data"]
    write_classes(Path("new"), 2, {"pink": (250, 120, 200)})
    Path("new/README.txt").write_text("More photos")
    assert not read_dataset("new").origin.warnings


def test_formats_that_are_not_read_are_named(icon):
    rows = write_flat(Path("images"), 1)
    Path("shards").mkdir(), Path("embeddings/img_emb").mkdir(parents=True), Path("0.cls").write_text("0")
    with tarfile.open("shards/0.tar", "w") as shard:
        shard.add("images/0.png", "0.png"), shard.add("0.cls")
    Path("export.json").write_text(json.dumps([{"image": file, "choice": name} for file, name, _ in rows], indent=1))
    Path("upload.csv").write_text("image,label\n/data/upload/1/a1b2c3d4-0.png,red")
    np.save("embeddings/img_emb/0.npy", np.eye(3))
    for command, words in {
        "extract --dataset shards": "WebDataset",
        "extract --dataset shards/0.tar": "WebDataset",
        "extract --dataset export.json": "Export it as CSV",
        "extract --dataset upload.csv --root images": "prefix",
        "extract --dataset embeddings": "clip-retrieval",
        "import embeddings": "numpy.savez",
        "import embeddings/img_emb/0.npy": "numpy.savez",
    }.items():
        assert words in icon.fails(*command.split())


def test_git_lfs_pointers_are_named_wherever_a_file_is_read(icon, photos, clip):
    shutil.copytree(clip.split(":", 2)[2], "clip")
    for name in [
        "a/b/1.jpg",
        "a/c/1.jpg",
        "m.csv",
        "m.parquet",
        "m.zip",
        "f.h5",
        "m.icon",
        "w.pt",
        "clip/open_clip_model.safetensors",
    ]:
        Path(name).parent.mkdir(parents=True, exist_ok=True), Path(name).write_text(POINTER + name)
    for command in (
        *(f"extract --backbone {clip} --dataset {name}" for name in ("a", "m.csv", "m.parquet", "m.zip")),
        "import f.h5",
        "info m.icon",
        "extract --dataset photos --backbone timm:resnet10t --weights w.pt",
        "extract --dataset photos --backbone open_clip:local-dir:clip",
    ):
        assert "git lfs pull" in icon.fails(*command.split())
