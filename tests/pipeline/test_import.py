import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icon_pipeline import IconClassifier, open_cache
from icon_pipeline.cache.importing import import_features
from samples import blobs

NAMES = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=5)


@given(st.lists(NAMES, min_size=1, max_size=4, unique=True), st.integers(2, 9), st.booleans())
def test_cache_round_trip(names, dimensions, as_hdf5):
    arrays = blobs(len(names), train=3, test=1, dimensions=dimensions)
    folder = Path(tempfile.mkdtemp(dir="."))
    if as_hdf5:
        with h5py.File(folder / "in.npz", "w") as file:
            file.attrs["text_aligned"] = arrays.pop("text_aligned")
            file.update(arrays | {"class_names": names})
    else:
        np.savez(folder / "in.npz", class_names=names, **{k.replace("/", "_"): v for k, v in arrays.items()})
    import_features(folder / "in.npz", folder / "out")
    cache = open_cache(folder / "out")
    assert (cache.class_names, cache.text_aligned) == (names, True)
    for split in ("train", "test"):
        assert np.array_equal(cache.load(split).features, arrays[f"{split}/features"].astype(np.float16))
        assert np.array_equal(cache.load(split).labels, arrays[f"{split}/labels"])


@pytest.mark.parametrize(
    ("labels", "listed", "expected"),
    [
        (["cat", "ant", "bee"], None, ["cat", "ant", "bee"]),
        (["cat", "ant", "bee"], ["bee", "cat", "ant"], ["cat", "ant", "bee"]),
        ([1, 2, 3], None, ["1", "2", "3"]),
        ([1.0, 2.0, 3.0], ["a", "b", "c"], ["a", "b", "c"]),
        ([700, 10, 9], None, ["700", "10", "9"]),
        ([0, 3, 1], ["a", "b", "c", "d"], ["a", "d", "b"]),
        ([0, 1, 2], ["missile", "missile", "c"], ["missile (0)", "missile (1)", "c"]),
    ],
)
def test_results_name_the_users_classes(icon, make_cache, labels, listed, expected):
    arrays = {key: np.array(labels)[v] if "labels" in key else v for key, v in blobs(3).items() if "/" in key}
    cache = open_cache(make_cache(arrays | ({"class_names": listed} if listed else {})))
    assert [cache.class_names[label] for label in cache.load("train").labels[::40]] == expected
    results = icon.json("train", "--cache", cache.path, "--method", "ncm", "--classes", ",".join(expected[::-1]))
    assert results["class_order"] == expected[::-1]


def test_class_names_saved_on_windows(make_cache):
    Path("names.txt").write_bytes("é\r\nb \r\n\r\nc\r\n".encode("utf-8-sig"))
    assert open_cache(make_cache(blobs(3), flags=["--class-names", "names.txt"])).class_names == ["é", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        "name\ncat\ndog\nfox",
        "My animals\nClass name\ncat\ndog\nfox",
        "id,name\n2,fox\n0,cat\n1,dog",
        "cat;0\ndog;1\nfox;2",
        "0 cat\n1 dog\n2 fox",
        '"2","fox"\n"0","cat"\n"1","dog"',
        '"id","name"\n"0","cat"\n"1","dog"\n"2","fox"',
        "0.0,cat\n1.0,dog\n2.0,fox",
        "Animals\nseen;class name;images;class id\nyes;fox;9;2\n;cat;7;0\nno;dog;8;1",
        "name,images\ncat,2\ndog,0\nfox,1",
    ],
)
def test_a_title_or_numbers_never_shift_the_class_names(make_cache, text):
    Path("names.csv").write_text(text)
    arrays = {key: array for key, array in blobs(3).items() if "/" in key}
    assert open_cache(make_cache(arrays, flags=["--class-names", "names.csv"])).class_names == ["cat", "dog", "fox"]


@pytest.mark.parametrize("header", ["", "id,name\n", '"","x"\n'])
def test_numbers_that_are_not_the_labels_are_refused(icon, header):
    np.savez("f.npz", **{key: array for key, array in blobs(3).items() if "/" in key})
    Path("names.csv").write_text(header + "1,cat\n2,dog\n3,fox")
    assert "not the labels, which run from 0 to 2" in icon.fails("import", "f.npz", "--class-names", "names.csv")


def test_a_line_too_many_is_asked_about(icon):
    np.savez("f.npz", **{key: array for key, array in blobs(3).items() if "/" in key})
    Path("names.txt").write_text("Animals\ncat\ndog\nfox")
    assert "If 'Animals' is a title" in icon.fails("import", "f.npz", "--class-names", "names.txt")


def test_numeric_names_in_text_order_keep_their_places_and_texts(make_cache):
    arrays = blobs(12) | {"class_names": sorted(map(str, range(12)))}
    cache = open_cache(make_cache(arrays))
    label = cache.load("train").labels[2 * 40]
    assert cache.class_names[label] == "10"
    np.testing.assert_allclose(cache.text_embeddings[label], arrays["text_embeddings"][2], rtol=1e-6)


def test_validation_rows_and_tasks_are_used_and_other_arrays_are_named(icon, make_cache):
    x, y, held_x, held_y = (
        blobs()[f"{split}/{role}"] for split in ("train", "test") for role in ("features", "labels")
    )
    arrays = {"X_train": x, "y_train": y, "val_features": held_x, "val_labels": held_y, "paths": y}
    cache = make_cache(arrays | {"task": ["day", "night"] * 165})
    assert "arrays: paths" in icon.err and "val_features" in icon.err
    results = icon.json("train", "--cache", cache, "--method", "ncm", "--out", "run")
    assert (results["task_names"], results["counts"]["totals"]) == (["day", "night"], [45, 45])
    assert IconClassifier.load("run").score(held_x, held_y) == pytest.approx(results["last_accuracy"] / 100)


@pytest.mark.parametrize("file", ["flat.pt", "pairs.pt", "lists.parquet", "columns.parquet"])
def test_pytorch_and_parquet_features(icon, file):
    arrays = {key: array for key, array in blobs().items() if "/" in key}
    x, y = (np.concatenate([arrays[f"train/{role}"], arrays[f"test/{role}"]]) for role in ("features", "labels"))
    tensors = {key.replace("/", "_"): torch.tensor(array) for key, array in arrays.items()}
    torch.save(tensors, "flat.pt")
    torch.save({one: (tensors[f"{one}_features"], tensors[f"{one}_labels"]) for one in ("train", "test")}, "pairs.pt")
    columns = {"label": y, "set": ["train"] * 240 + ["test"] * 90}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"embedding": x.tolist()}), "lists.parquet")
    pyarrow.parquet.write_table(pyarrow.table(columns | {f"f{n}": x[:, n] for n in range(16)}), "columns.parquet")
    icon("import", file, "--out", "cache")
    rows = open_cache("cache").load("test")
    assert np.array_equal(rows.features, x[240:].astype(np.float16)) and np.array_equal(rows.labels, y[240:])


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (0, "all zeros"), (1e5, "beyond"), (1e-9, "close")]
)
def test_unusable_rows(icon, make_cache, value, cause):
    arrays = blobs()
    arrays["test/features"][7] = value
    np.savez("bad.npz", **arrays)
    message = icon.fails("import", "bad.npz", "--out", "bad.zarr")
    assert "Row 7 of test/features" in message and cause in message
    assert not Path("bad.zarr").exists()
    assert len(open_cache(make_cache(arrays, flags=["--skip-bad-rows"])).load("test").labels) == 89


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train/labels": np.zeros(5)}, "240 rows, and its labels have shape (5,)"),
        ({"test/features": np.ones((90, 3))}, "differ in dimensions"),
        ({"train/features": np.ones(240)}, "shape (240,)"),
        ({"train/labels": np.full(240, 0.5)}, "not a class"),
        ({"test/labels": np.full(90, 9)}, "no training rows: 9"),
        ({"class_names": ["a", "b"]}, "2 class names and 6 text"),
        ({"class_names": np.array([{}] * 6)}, "pickled"),
        ({"text_embeddings": np.ones((6, 3))}, "aligned"),
    ],
)
def test_mismatched_arrays(icon, change, cause):
    np.savez("bad.npz", **blobs() | change)
    assert cause in icon.fails("import", "bad.npz")


@pytest.mark.parametrize(("shape", "cause"), [((10**11, 512), "50,000,000"), ((10**7, 10**5), "8,192")])
def test_limits_apply_before_anything_is_read(icon, shape, cause):
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("train/features", shape, "f4", chunks=(1, 512))
        file.create_dataset("train/labels", shape[:1], "i8", chunks=(512,))
    assert f"the limit is {cause}" in icon.fails("import", "huge.h5")


def test_feature_columns_are_one_family_in_numeric_order(icon):
    features = blobs()["train/features"]
    columns = dict(sorted((f"emb_{number}", features[:, number]) for number in range(16)))
    others = {"label": [0, 1] * 120, "md5": ["a"] * 240, "top1": [9.0] * 240, "box": [[1, 2, 3, 4]] * 240}
    pyarrow.parquet.write_table(pyarrow.table(others | columns), "f.parquet")
    icon("import", "f.parquet", "--out", "f.zarr")
    assert "arrays: md5, top1, box" in icon.err
    np.testing.assert_allclose(open_cache("f.zarr").load("train").features, features, atol=0.01)
    twins = {name.replace("emb", "pca"): values for name, values in columns.items()}
    pyarrow.parquet.write_table(pyarrow.table(others | columns | twins), "f.parquet")
    assert "emb_0 as like pca_0" in icon.fails("import", "f.parquet")


def test_a_truncated_file(icon, cache):
    Path("cut.npz").write_bytes(Path("blobs.npz").read_bytes()[:999])
    assert "cut short" in icon.fails("import", "cut.npz")
