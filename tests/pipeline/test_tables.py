"""The tables that common tools write. An image's colour is its class, so any wrong label shows."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from icon_core.errors import IconError
from samples import COLOURS, RIGHT, contents_of, read_dataset, write_classes, write_flat


def write_lines(path, *lines):
    Path(path).write_bytes("\r\n".join(lines).encode("utf-8-sig"))


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_hugging_faces_metadata(kind):
    for split, count in (("train", 3), ("test", 2)):
        rows = write_flat(Path("data", split), count)
        lines = {
            "csv": ["file_name,label", *(f"{file},{name}" for file, name, _ in rows)],
            "jsonl": [json.dumps({"file_name": file, "label": name}) for file, name, _ in rows],
        }
        write_lines(f"data/{split}/metadata.{kind}", *lines[kind])
    assert contents_of(read_dataset("data")) == (RIGHT, 12, 8)


def test_splits_of_images_with_no_labels_never_become_the_classes():
    write_flat(Path("data/train"), 2), write_flat(Path("data/test"), 2)
    with pytest.raises(IconError, match="no class folders"):
        read_dataset("data")


def test_hugging_faces_parquet_in_shards_with_an_unlabelled_test_split():
    rows, names = write_flat(Path("loose"), 2), list(COLOURS)
    images = [{"bytes": Path("loose", file).read_bytes(), "path": file} for file, _, _ in rows]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    Path("repo/data").mkdir(parents=True)
    for shard in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001", "test-00000-of-00001"):
        labels = [-1 if shard.startswith("test") else names.index(name) for _, name, _ in rows]
        table = pyarrow.table({"image": images, "label": labels}, metadata=metadata)
        pyarrow.parquet.write_table(table, f"repo/data/{shard}.parquet", row_group_size=3)
    dataset = read_dataset("repo")
    assert contents_of(dataset) == (RIGHT, 16, 8) and len(dataset.split("unlabelled")) == 8


def test_roboflows_one_column_for_each_class():
    for split, count in (("train", 3), ("valid", 1), ("test", 2)):
        rows = write_flat(Path("data", split), count)
        marks = (", ".join([file, *(str(int(name == one)) for one in COLOURS)]) for file, name, _ in rows)
        write_lines(f"data/{split}/_classes.csv", ", ".join(["filename", *COLOURS]), *marks)
    assert contents_of(read_dataset("data")) == (RIGHT, 12, 8)
    write_lines("data/test/_classes.csv", "filename, red, blue", "0.png, 1, 1")
    with pytest.raises(IconError, match="line 2: it has several labels"):
        read_dataset("data", tags=False)
    tagged = read_dataset("data")
    assert tagged.split("test").targets.tolist() == [[1, -1, 1, -1]]
    assert (np.sort(tagged.split("train").targets) == [0, 0, 0, 1]).all()


def test_kaggles_ids_without_an_extension():
    rows = write_flat(Path("data/train"), 5)
    write_flat(Path("data/test"), 1)
    write_lines("data/labels.csv", "id,breed", *(f"{Path(file).stem},{name}" for file, name, _ in rows))
    write_lines("data/sample_submission.csv", "id,breed", "0,red")
    assert contents_of(read_dataset("data")) == (RIGHT, 16, 4)
    assert contents_of(read_dataset("data/labels.csv", root=Path("data/train"))) == (RIGHT, 16, 4)


@pytest.mark.parametrize("form", ["{path} {number}", "{path}, {number}, 0", "{path}\t{name}", "{path}"])
def test_lists_of_paths_and_labels(form):
    write_classes(Path("data/all images/all"), 5)
    for split, files in (("train", "00[012].png"), ("test", "00[34].png")):
        found = [(path.relative_to("data"), path.parent.name) for path in Path("data").rglob(files)]
        lines = (form.format(path=path, name=name, number=list(COLOURS).index(name)) for path, name in found)
        write_lines(f"data/{split}.txt", *lines)
    assert contents_of(read_dataset("data")) == (RIGHT, 12, 8)


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("set", "train", "test"),
        ("Subset", "Training", "Validation"),
        ("is_valid", "False", "True"),
        ("is_train", "1", "0"),
        ("phase", "train", "val"),
    ],
)
def test_a_split_column_under_another_name(column, train, test):
    lines = (f"images/{file},{name},{test if place > 2 else train}" for file, name, place in write_flat(Path("images")))
    write_lines("m.csv", f"path,label,{column}", *lines)
    dataset = read_dataset("m.csv")
    assert contents_of(dataset) == (RIGHT, 12, 8) and column in dataset.origin.split_source[0]


def test_a_column_that_only_sounds_like_a_split_is_asked_about():
    write_lines("m.csv", "path,label,set", *(f"images/{file},{name},A" for file, name, _ in write_flat(Path("images"))))
    with pytest.raises(IconError, match="--column split=none"):
        read_dataset("m.csv")
    assert contents_of(read_dataset("m.csv", columns={"split": "none"})) == (RIGHT, 16, 4)


def test_columns_are_chosen_by_name_and_the_others_are_used_or_named():
    lines = (f"/gone/images/{file},x,{name},{place},{place} cm" for file, name, place in write_flat(Path("images")))
    write_lines("m.csv", "photo,label,colour,angle,height", *lines)
    dataset = read_dataset("m.csv", columns={"label": "colour"})
    assert contents_of(dataset) == (RIGHT, 16, 4) and list(dataset.split("train").factors) == ["angle"]
    assert "the column 'height', which is no factor: line 2 holds '0 cm'" in dataset.origin.passed_over


def test_a_file_that_could_be_two_is_refused():
    rows = write_flat(Path("a"))
    write_flat(Path("b"))
    write_lines("m.csv", "path,label", *(f"{file},{name}" for file, name, _ in rows))
    with pytest.raises(IconError, match=r"a/0\.png, b/0\.png.*--root"):
        read_dataset("m.csv")


def test_one_number_spelt_in_several_ways_is_one_class():
    labels = ["1", "1.0", "01", "2", "2.00", "10", "10", "1.5"]
    rows = zip(write_flat(Path(), 2), labels, strict=True)
    write_lines("m.csv", "path,label", *(f"{file},{label}" for (file, _, _), label in rows))
    assert read_dataset("m.csv").classes == ["1", "2", "10", "1.5"]


def test_a_table_beside_class_folders_is_the_other_reading():
    write_classes(Path("data"), 5)
    paths = (path.relative_to("data") for path in Path("data").rglob("*.png"))
    write_lines("data/metadata.csv", "file_name,label", *(f"{path},take {path.stem}" for path in paths))
    dataset = read_dataset("data")
    assert contents_of(dataset) == (RIGHT, 16, 4) and "--layout tables" in dataset.origin.warnings[0]
    assert len(read_dataset("data", layout="tables").classes) == 5


def test_a_workbook_is_to_be_saved_as_csv():
    Path("m.xlsx").write_bytes(b"PK")
    with pytest.raises(IconError, match="Save it as CSV"):
        read_dataset("m.xlsx")
