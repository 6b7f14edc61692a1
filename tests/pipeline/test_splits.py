"""A split that is given is never drawn again, and one that is drawn can keep groups together."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from icon_core.errors import IconError
from icon_core.scenarios import hold_out
from icon_pipeline import open_cache
from samples import COLOURS, RIGHT, contents_of, picture, read_dataset, write_classes, write_flat


@pytest.fixture
def rows():
    """Of class folders, as (path, label, split). The last two of five are for testing."""
    paths = sorted(write_classes(Path("data"), 5).rglob("*.png"))
    return [(path.relative_to("data"), path.parent.name, "test" if int(path.stem) > 2 else "train") for path in paths]


def write(path, lines):
    Path(path).write_text("\n".join(lines))


def assert_as_given(dataset):
    assert contents_of(dataset) == (RIGHT, 12, 8) and all(name[-5] in "34" for name in dataset.split("test").ids)


@pytest.mark.parametrize("files", [["train", "test"], ["test"], ["metadata"]])
def test_tables_beside_class_folders_give_the_split(rows, files):
    if files == ["metadata"]:
        write("data/metadata.csv", ["path,label,split", *(",".join(map(str, row)) for row in rows)])
    for name in set(files) - {"metadata"}:
        write(f"data/{name}.txt", (str(path) for path, _, split in rows if split == name))
    assert_as_given(read_dataset("data"))


@pytest.mark.parametrize("name", ["splits.json", "test_ids.txt"])
def test_a_split_that_cannot_be_read_is_not_replaced_unasked(rows, name):
    Path("data", name).write_text(json.dumps({"test": [3, 4]}))
    with pytest.raises(IconError, match=rf"{name}.*may give a split"):
        read_dataset("data")
    assert contents_of(read_dataset("data", layout="top")) == (RIGHT, 16, 4)


def test_a_list_of_unlabelled_test_images_is_no_split():
    write_classes(Path("data/train"), 5), write_flat(Path("data/test"), 1)
    write("data/test.csv", ["id", "0.png"])
    assert contents_of(read_dataset("data")) == (RIGHT, 16, 4)


@pytest.mark.parametrize("form", ["{},{},{}", "{} {} {}", "{0}\t{2}"])
def test_a_list_without_a_header_may_end_in_the_split(rows, form):
    write("data/list.txt", (form.format(*row) for row in rows))
    assert_as_given(read_dataset("data/list.txt"))


def test_a_holdout_is_a_test_split(rows):
    write(
        "data/m.csv", ["path,label,set", *(f"{p},{name},{split.replace('test', 'holdout')}" for p, name, split in rows)]
    )
    assert_as_given(read_dataset("data/m.csv"))


def test_the_folders_in_a_manifests_paths_give_the_split(photos):
    for split in ("train", "test"):
        (photos / split / "red").rename(photos / split / "train")
    lines = (f"{path},{path.parent.name.replace('train', 'red')}" for path in photos.rglob("*.png"))
    write("m.csv", ["path,label", *lines])
    assert contents_of(read_dataset("m.csv")) == (RIGHT, 32, 12)
    assert read_dataset("m.csv", columns={"split": "none"}).origin.is_drawn


def test_rows_that_are_all_marked_for_training_stay_there(rows):
    write("data/m.csv", ["path,label,split", *(f"{path},{label},train" for path, label, _ in rows)])
    dataset = read_dataset("data/m.csv")
    assert contents_of(dataset) == (RIGHT, 20, 0) and "split=none" in dataset.origin.warnings[0]


def test_a_test_table_beside_the_one_that_is_named_gets_a_warning(rows):
    for name in ("train", "test"):
        write(f"data/{name}.csv", ["path,label", *(f"{path},{label}" for path, label, split in rows if split == name)])
    assert "test.csv is beside train.csv" in read_dataset("data/train.csv").origin.warnings[0]


def write_patients(shots):
    lines = ["path,label,patient_id"]
    for label, (name, colour) in enumerate(COLOURS.items()):
        for patient, shot in np.ndindex(5, shots):
            picture(colour, 100 * label + 10 * patient + shot).save(f"{name}{patient}_{shot}.png")
            lines.append(f"{name}{patient}_{shot}.png,{name},{name}{patient}")
    write("m.csv", lines)


def test_a_patient_stays_on_one_side_also_as_the_dataset_grows(icon, clip):
    def patients(split):
        return [name.split("_")[0] for name in open_cache("m.zarr").table(split).column("source_id").tolist()]

    write_patients(2)
    assert all(read_dataset("m.csv").groups) and not any(read_dataset("m.csv", columns={"group": "none"}).groups)
    extract = "extract", "--dataset", "m.csv", "--backbone", clip, "--out", "m.zarr"
    icon(*extract, "--column", "group=patient_id")
    tested = patients("test")
    assert len(tested) == 8 and not set(tested) & set(patients("train"))
    write_patients(3)
    picture((9, 9, 9)).save("a_0.png")
    write("m.csv", [Path("m.csv").read_text(), "a_0.png,red,a"])  # which changes the draw
    icon(*extract, "--column", "group=patient_id")
    assert set(patients("test")) - {"a"} == set(tested) and not set(tested) & set(patients("train"))
    assert "group: 'patient_id' → None" in icon.fails(*extract, "--column", "group=none")
    assert icon.json(*extract)["changes"] is None and set(open_cache("m.zarr").table("test").column("group")) >= set(
        tested
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=60), st.floats(0, 0.9))
def test_groups_stay_whole_and_every_class_keeps_a_training_row(pairs, share):
    labels, groups = np.array(pairs).T
    held = hold_out(labels, share, 0, groups=groups)
    assert not set(groups[held]) & set(groups[~held]) and set(labels[~held]) == set(labels)
