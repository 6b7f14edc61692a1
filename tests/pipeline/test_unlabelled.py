"""Unlabelled images in a cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from icon_pipeline import extract as extract_in_python
from icon_pipeline import open_cache
from icon_pipeline.cache import importing
from samples import COLOURS, blobs, picture, scores_of, write_flat


def rows_of(summary):
    return {name: table["rows"] for name, table in summary["tables"].items()}


def without_dataset(extract):
    return [extract[0], *extract[3:]]


@pytest.mark.parametrize("pile", [Path("pile"), Path("photos/train/to sort")])
def test_a_pile_follows_its_folder_and_no_learner_sees_it(icon, extract, photos, pile):
    icon(*extract)
    train = "train", "--cache", "photos.zarr", "--method", "ncm", "--out", "run"
    before = scores_of(icon.json(*train))
    write_flat(pile, 3)
    for file in pile.iterdir():
        picture(COLOURS["red"], 7000 + int(file.stem)).save(file)
    summary = icon.json(*extract, "--unlabelled", pile)
    assert (summary["rows_written"], rows_of(summary)) == (12, {"train": 32, "test": 12, "unlabelled": 12})
    assert scores_of(icon.json(*train)) == before and "Reusing" in icon.err
    found = open_cache("photos.zarr").load("unlabelled")
    assert sorted(found.paths) == sorted(str(file.resolve()) for file in pile.iterdir()) and set(found.labels) == {-1}
    assert len(icon.json("predict", "run", "--cache", "photos.zarr")) == 56

    (pile / "0.png").rename(photos / "train/red/moved.png"), shutil.copy(pile / "1.png", photos / "test/red")
    (pile / "2.png").unlink(), picture(COLOURS["blue"], 8000).save(pile / "new.png")
    summary = icon.json(*extract)  # which remembers the pile
    assert (summary["rows_written"], rows_of(summary)) == (1, {"train": 33, "test": 13, "unlabelled": 10})
    assert icon.json(*extract)["changes"] is None
    shutil.rmtree(pile)
    assert "no longer at" in icon.fails(*extract)
    Path("empty").mkdir()
    assert "unlabelled" not in rows_of(icon.json(*extract, "--unlabelled", "empty"))
    assert len(open_cache("photos.zarr").load("unlabelled").labels) == 0


def test_a_cache_that_is_only_a_pile_gains_labels(icon, extract, photos):
    shutil.copytree(photos / "train", "pile")
    alone = [*without_dataset(extract), "--unlabelled", "pile"]
    assert rows_of(icon.json(*alone)) == {"train": 0, "test": 0, "unlabelled": 32}
    assert icon.json(*alone)["rows_written"] == 0 and icon.json("info", "photos.zarr", "--verify")["damaged"] == []
    assert "no labelled image yet" in icon.fails("train", "--cache", "photos.zarr")
    summary = icon.json(*extract, "--dataset", photos / "train")
    assert (summary["rows_written"], rows_of(summary)) == (0, {"train": 24, "test": 8})
    assert open_cache("photos.zarr").text_embeddings.shape == (4, 16)
    assert "--dataset as well" in icon.fails(*alone)


@pytest.mark.parametrize("flags", ["--adapt", "--fast --image-size 16", "--inner --views 1 --shifts blur"])
def test_a_pile_alone_with_other_flags(icon, extract, flags, monkeypatch):
    monkeypatch.setattr("icon_pipeline.encode.tuning.FEWEST_STEPS", 2)
    assert rows_of(icon.json(*without_dataset(extract), "--unlabelled", "photos", *flags.split()))["unlabelled"] == 44


def test_what_is_no_pile_is_refused(icon, extract):
    Path("empty").mkdir()
    assert "--dataset or --unlabelled" in icon.fails(*without_dataset(extract))
    assert "no images" in icon.fails(*without_dataset(extract), "--unlabelled", "empty")
    assert "no folder or archive at nowhere" in icon.fails(*extract, "--unlabelled", "nowhere")
    assert "there is none at" in icon.fails(*extract, "--unlabelled", "photos/test/red/000.png")


def test_rows_without_a_label_join_the_pile(icon, extract, clip):
    listed = write_flat(Path("flat"))

    def write(labelled):
        lines = [f"{file},{name if place < labelled else ''}" for file, name, place in listed]
        Path("flat/labels.csv").write_text("\n".join(["path,label", *lines]))
        return icon.json(*extract, "--dataset", "flat/labels.csv", "--test-share", 0)

    assert rows_of(write(0)) == {"train": 0, "test": 0, "unlabelled": 20}
    summary = write(3)
    assert (summary["rows_written"], rows_of(summary)) == (0, {"train": 12, "test": 0, "unlabelled": 8})
    pairs = [(str(Path("flat", file)), name if place else None) for file, name, place in listed]
    assert len(extract_in_python(pairs, "own.zarr", backbone=clip).load("unlabelled").labels) == 4


def test_imported_rows_keep_the_files_order(icon, make_cache, monkeypatch):
    monkeypatch.setattr(importing, "CHUNK_ROWS", 7)
    data = blobs()
    missing = np.arange(240) % 3 == 0
    data["train/labels"][missing], data["test/labels"][:2] = -1, -1
    cache = open_cache(make_cache(data | {"unlabelled_features": data["test/features"][-5:]}))
    pile = np.concatenate([data["train/features"][missing], data["test/features"][[0, 1, -5, -4, -3, -2, -1]]])
    np.testing.assert_array_equal(cache.load("unlabelled").features, pile.astype("f2"))
    train = cache.load("train")
    np.testing.assert_array_equal(train.features, data["train/features"][~missing].astype("f2"))
    assert train.numbers.tolist() == list(range(160)) and train.paths[:3] == ["train/1", "train/2", "train/4"]
    for name, arrays in {
        "a": {"unlabelled/features": pile},
        "b": {"features": pile, "labels": np.full(87, -1)},
    }.items():
        assert rows_of(icon.json("info", make_cache(arrays, name))) == {"train": 0, "test": 0, "unlabelled": 87}


def test_images_that_have_moved_together_are_found_again(icon, extract, photos):
    write_flat(photos / "pile", 1)
    icon(*extract, "--unlabelled", photos / "pile")
    moved = [*extract, "--dataset", photos.rename("elsewhere")]
    assert icon.json(*moved, "--unlabelled", "elsewhere/pile")["changes"] is None
    assert icon.json(*moved)["changes"] is None and Path(open_cache("photos.zarr").load("test").paths[0]).exists()
