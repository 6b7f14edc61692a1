import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icon_pipeline import open_cache
from icon_pipeline.cache.groups import FeatureTable
from icon_pipeline.encode import tuning
from samples import COLOURS, flip_a_bit, picture, write_classes

KINDS = "add", "remove", "edit", "rename", "move", "copy", "swap", "spoil"
CHANGES = st.tuples(st.sampled_from(KINDS), st.integers(0, 99), st.sampled_from(["red", "green", "pink"]))


def rows_of(path):
    """By id: the split, the class and the features."""
    cache, found = open_cache(path), {}
    for split in ("train", "test"):
        rows, ids = cache.load(split), cache.table(split).column("source_id")
        for number, label, features in zip(rows.numbers, rows.labels, rows.features, strict=True):
            found[str(ids[number])] = split, cache.class_names[label], features
    return found


def assert_like_a_fresh_one(icon, command, path):
    fresh = Path(tempfile.mkdtemp(dir="."), "fresh")
    icon(*command, "--out", fresh)
    own, theirs = rows_of(path), rows_of(fresh)
    assert {key: row[1] for key, row in own.items()} == {key: row[1] for key, row in theirs.items()}
    np.testing.assert_allclose([own[key][2] for key in theirs], [row[2] for row in theirs.values()], atol=3e-3)
    assert open_cache(path).class_names == open_cache(fresh).class_names
    np.testing.assert_allclose(open_cache(path).text_embeddings, open_cache(fresh).text_embeddings, atol=1e-5)


def change(folder, kind, number, name, serial):
    files = sorted(folder.glob("*/*"))
    file, other, new = files[number % len(files)], files[(number + 5) % len(files)], folder / name / f"n{serial}.png"
    new.parent.mkdir(exist_ok=True)
    if kind == "swap":
        contents = file.read_bytes(), other.read_bytes()
        other.write_bytes(contents[0]), file.write_bytes(contents[1])
        return
    {
        "add": lambda: picture((9, 9, 9), serial).save(new),
        "remove": file.unlink,
        "edit": lambda: picture((99, 9, 9), serial).save(file),
        "rename": lambda: file.rename(file.with_name(new.name)),
        "move": lambda: file.rename(new),
        "copy": lambda: shutil.copy(file, new),
        "spoil": lambda: file.write_text(f"no picture {serial}"),
    }[kind]()


@settings(max_examples=4)
@given(st.lists(st.lists(CHANGES, min_size=1, max_size=4), min_size=1, max_size=3))
def test_any_changes_end_like_a_fresh_extraction_and_no_row_changes_split(icon, extract, rounds):
    place = Path(tempfile.mkdtemp(dir="."))
    folder, out = write_classes(place / "images", 5), place / "cache"
    command = *extract, "--dataset", folder

    def splits_by_content():
        contents = [((folder / key).read_bytes(), row[0]) for key, row in rows_of(out).items()]
        return {content: {split for other, split in contents if other == content} for content, _ in contents}

    icon(*command, "--out", out)
    for turn, changes in enumerate(rounds):
        before = splits_by_content()
        for step, one in enumerate(changes):
            change(folder, *one, serial=10 * turn + step)
        unknown = sum(path.read_bytes() not in before for path in folder.glob("*/*"))
        assert icon.json(*command, "--out", out)["rows_written"] in (unknown, 0)  # 0 if the changes cancel out
        assert all(splits <= before.get(content, splits) for content, splits in splits_by_content().items())
    assert "already complete" in icon(*command, "--out", out)
    assert_like_a_fresh_one(icon, command, out)


def test_it_says_what_changed_and_encodes_only_what_is_new(icon, extract, photos):
    picture(COLOURS["red"]).save(photos / "train/red/plain.bmp")
    icon(*extract)
    (Path("photos.zarr") / "notes.txt").write_text("mine")
    write_classes(photos / "train", 3, {"pink": (250, 120, 200)})
    picture(COLOURS["blue"]).save(photos / "train/red/plain.bmp")  # of the same size
    (photos / "train/green/000.png").unlink()
    (photos / "train/green/001.png").rename(photos / "train/green/first.png")
    (photos / "train/green/002.png").rename(photos / "train/blue/was-green.png")
    summary = icon.json(*extract)
    counts = {"added": 3, "removed": 1, "edited": 1, "renamed": 1, "relabelled": 1, "set_aside": 0, "brought_back": 0}
    assert (summary["rows_written"], summary["changes"]) == (
        4,
        counts | {"classes_added": ["pink"], "classes_removed": []},
    )
    assert "3 added, 1 removed, 1 edited, 1 renamed, 1 relabelled; classes added: pink" in icon.err
    assert Path("photos.zarr/notes.txt").read_text() == "mine"
    assert_like_a_fresh_one(icon, extract, "photos.zarr")


def test_another_dataset_or_draw_is_refused(icon, extract, photos):
    command = *extract, "--dataset", photos / "train"
    icon(*command)
    assert "test_share: 0.2 → 0.5" in icon.fails(*command, "--test-share", 0.5)
    assert "another dataset" in icon.fails(*command, "--dataset", write_classes(Path("other"), 8, seed=500))


@pytest.mark.parametrize("flags", [[], ["--validation", 0.3]])
def test_an_earlier_run_is_checked_while_its_rows_are_there(icon, extract, photos, flags):
    icon(*extract)
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--out", "run", *flags)
    before = icon.json("evaluate")
    for split in ("train", "test"):
        write_classes(photos / split, 2, {"azure": (0, 120, 250)}, seed=len(split))
        icon(*extract)
    assert icon.json("evaluate") == before and "has changed since" in icon.err
    for split in ("train", "test"):
        shutil.rmtree(photos / split / "red")
    icon(*extract)
    assert icon.json("evaluate") == before | {"check": None} and "unchecked" in icon.err
    icon("report")


def test_an_interrupted_update_loses_nothing(icon, extract, photos, monkeypatch):
    icon(*extract)
    before, write, rename = open_cache("photos.zarr").fingerprint(), FeatureTable.write_chunk, Path.rename
    write_classes(photos / "train", 20, {"pink": (250, 120, 200)})

    def stop_at_the_fourth(table, chunk, *more):
        if chunk == 3:
            raise KeyboardInterrupt
        write(table, chunk, *more)

    def stop_before_it_arrives(path, target):
        if path.name == ".photos.zarr.icon-next":
            raise KeyboardInterrupt
        return rename(path, target)

    for owner, name, stop in (
        (FeatureTable, "write_chunk", stop_at_the_fourth),
        (Path, "rename", stop_before_it_arrives),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, stop)
            icon.run(130, extract)
        assert open_cache("photos.zarr").fingerprint() == before
    Path("photos.zarr").rename(".photos.zarr.icon-old")  # as a kill between the two renames leaves it
    assert icon.json(*extract)["rows_written"] == 0
    assert not list(Path().glob(".photos*"))
    assert_like_a_fresh_one(icon, extract, "photos.zarr")


def test_damaged_rows_and_views_are_made_again(icon, extract, photos):
    icon(*extract, "--shifts", "blur")
    flip_a_bit(Path("photos.zarr/train/features/c/1/0"))
    picture(COLOURS["red"], 77).save(photos / "train/red/new.png")
    assert icon.json(*extract)["rows_written"] == 8 + 1 + 1  # the chunk, the new image and its view
    assert icon.json(*extract)["tables"]["views/train-blur"]["rows"] == 33


def test_an_image_that_the_dataset_moves_across_is_warned_of_and_lost_ids_are_named(icon, extract, photos):
    icon(*extract)
    (photos / "train/red/007.png").rename(photos / "test/red/007.png")
    assert icon.json(*extract)["rows_written"] == 0 and "moved 1 image between its splits" in icon.err
    flip_a_bit(Path("photos.zarr/train/source_id/c/0"))
    (photos / "train/red/006.png").unlink()
    assert "Restore" in icon.fails(*extract)


def test_an_adapted_cache_keeps_its_backbone_and_knows_its_rows(icon, extract, photos, monkeypatch):
    def tuned_on():
        rows = open_cache("photos.zarr").load("train")
        return set(rows.digests[rows.tuned_on])

    monkeypatch.setattr(tuning, "FEWEST_TO_ADAPT", 6)
    before, rows = icon.json(*extract, "--adapt"), tuned_on()
    write_classes(photos / "train", 4, {"azure": (0, 120, 250)})
    for split in ("train", "test"):
        (photos / split / "red").rename(photos / split / "crimson")
    after = icon.json(*extract, "--adapt")
    assert (after["settings"]["backbone"], after["rows_written"]) == (before["settings"]["backbone"], 4)
    assert (after["adaptation"]["classes"], tuned_on()) == (["blue", "crimson"], rows)
    flip_a_bit(Path("photos.zarr/train/tuned_on/c/0"))
    icon(*extract, "--adapt")
    assert tuned_on() > rows
