"""Class names and texts, which change without any image being encoded."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

import icon_pipeline
from icon_core import IconError
from icon_pipeline import open_cache
from icon_pipeline.backbones import texts
from icon_pipeline.cache.groups import Group
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.migrations import CACHE
from icon_pipeline.options import read_prompts
from samples import COLOURS, blobs, contents_of, flip_a_bit, picture, read_dataset, write_classes

IDS = dict(zip(["n90000002", "n90000010", "n90000011", "n90000020"], COLOURS.values(), strict=True))
NAMES = ["red fox", "green, pale", "blue", "gelbe Rübe"]


@pytest.fixture
def forbid_encoding(monkeypatch):
    return lambda: monkeypatch.setattr(Encoder, "__call__", None)


def texts_of(path):
    return open_cache(path).text_embeddings


def test_another_prompt_encodes_nothing_and_earlier_runs_evaluate_as_they_did(icon, extract, forbid_encoding):
    extract = [*extract, "--shifts", "blur"]
    icon(*extract, "--prompt", "{}, drawn", "--out", "fresh.zarr")
    icon(*extract)
    runs = {"tested": [], "validated": ["--validation", 0.25]}
    for run, flags in runs.items():
        icon("train", "--cache", "photos.zarr", "--method", "zero-shot", "--tasks", 2, "--out", run, *flags)
    before = {run: icon.json("evaluate", run) for run in runs}
    assert before["tested"]["factors"]
    forbid_encoding()

    summary = icon.json(*extract, "--prompt", "{}, drawn")
    assert (summary["rows_written"], summary["texts_replaced"]) == (0, True) and "prompts" in icon.err
    assert open_cache("photos.zarr").fingerprint() == open_cache("fresh.zarr").fingerprint()
    assert icon.json("info", "photos.zarr", "--verify")["damaged"] == []
    assert "already complete" in icon(*extract, "--prompt", "{}, drawn")
    assert "Replaced the class texts" in icon(*extract, "--text-encoder", "none")
    assert texts_of("photos.zarr") is None
    assert {run: icon.json("evaluate", run) for run in runs} == before
    assert icon.json("stabilize", "tested")["stabilized"]


def test_a_run_outlives_new_texts_and_then_new_images(icon, extract, photos):
    icon(*extract)
    first = icon.json("train", "--cache", "photos.zarr", "--method", "zero-shot", "--out", "run")
    icon(*extract, "--prompt", "{}")
    write_classes(photos / "train", 2, {"pink": (250, 120, 200)})
    assert icon.json(*extract, "--prompt", "some {}")["rows_written"] == 2
    icon(*extract, "--prompt", "some {}", "--out", "fresh.zarr")
    np.testing.assert_allclose(texts_of("photos.zarr"), texts_of("fresh.zarr"), atol=1e-5)
    results = icon.json("evaluate", "run")
    assert (results["accuracy_matrix"], results["check"]["differing"]) == (first["accuracy_matrix"], 0)


def test_a_stopped_or_damaged_cache_takes_another_text_encoder(icon, extract, siglip):
    icon(*extract)
    Path("photos.zarr/test/features/done/1.json").unlink()
    flip_a_bit(Path("photos.zarr/text_embeddings/c/0/0"))
    summary = icon.json(*extract, "--text-encoder", siglip)
    assert (summary["rows_written"], summary["complete"], summary["text_aligned"]) == (4, True, False)
    assert texts_of("photos.zarr").shape == (4, 32)


def test_a_command_that_fails_leaves_the_texts(icon, extract):
    icon(*extract)
    before = open_cache("photos.zarr").fingerprint()
    assert "takes 77" in icon.fails(*extract, "--prompt", "very " * 80 + "{}")
    assert "another dataset" in icon.fails(
        *extract, "--prompt", "{}", "--dataset", write_classes(Path("b"), 5, seed=50)
    )
    assert open_cache("photos.zarr").fingerprint() == before


@pytest.mark.parametrize(
    ("labels", "warns"),
    [(IDS, True), (["0", "1"], True), (["class_1", "class_2"], True), (["n01443537", "b52"], False)],
)
def test_names_that_are_ids_get_a_warning_where_there_are_texts(icon, extract, labels, warns):
    write_classes(Path("ids"), 3, dict(zip(labels, COLOURS.values(), strict=False)))
    icon(*extract, "--dataset", "ids")
    assert ("--class-names" in icon.err) == warns
    icon(*extract, "--dataset", "ids", "--text-encoder", "none", "--out", "plain.zarr")
    assert "--class-names" not in icon.err


def test_class_names_rename_a_cache_and_serve_learn_and_evaluate(icon, extract, forbid_encoding):
    write_classes(Path("ids"), 5, IDS), write_classes(Path("more"), 2, dict(list(IDS.items())[2:]), seed=50)
    Path("names.txt").write_text("".join(f"{label} {name}\n" for label, name in zip(IDS, NAMES, strict=True)))
    extract, named = [*extract, "--dataset", "ids", "--views", 1], ("--class-names", "names.txt")
    icon(*extract, *named, "--out", "fresh.zarr")
    assert "n90000002 → red fox" in icon.err and "Warning" not in icon.err
    icon("train", "--cache", "fresh.zarr", "--method", "ncm", "--out", "named")
    assert icon.json("learn", "named", "--dataset", "more", *named, "--out", "m.icon")["added"] == {}
    assert icon.json("evaluate", "named", "--dataset", "more", *named)["accuracy"] == 100

    icon(*extract)
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--out", "run")
    before = icon.json("evaluate", "run")
    forbid_encoding()
    assert icon.json(*extract, *named)["changes"]["classes_added"] == sorted(NAMES)
    assert open_cache("photos.zarr").class_names == NAMES
    np.testing.assert_allclose(texts_of("photos.zarr"), texts_of("fresh.zarr"), atol=1e-5)
    assert icon.json("evaluate", "run") == before


@pytest.mark.parametrize(
    ("labels", "content"),
    [
        ("n1 n2 n3", "cat\nred fox\ndog"),
        ("n1 n2 n3", "Class name\ncat\nred fox\ndog"),
        ("n1 n2 n3", "n3 dog\nn0 owl\nn1 cat\nn2 red fox"),
        ("n1 n2 n3", "n3\tdog\nn1\tcat\nn2\tred fox"),
        ("n1 n2 n3", "n3: dog\nn1: cat\nn2: red fox"),
        ("n1 n2 n3", '"dog";"n3"\n"cat";"n1"\n"red fox";"n2"'),
        ("n1 n2 n3", "My animals\nnumber,wnid,seen,name\n2,n3,yes,dog\n0,n1,,cat\n1,n2,no,red fox"),
        ("a red z", "cat\nred fox\ndog"),
        ("a b c", "c,dog\nb,red fox\na,cat"),
        ("0 1 2", "cat\nred fox\ndog"),
        ("01 02 10", "cat\nred fox\ndog"),
        ("001 002 010", "id,name\n10,dog\n1,cat\n2,red fox"),
        ("0 1 2", '["cat", "red fox", "dog"]'),
        ("0 1 2", '{\n\t"2": ["n3", "dog"],\n\t"0": ["n1", "cat"],\n\t"1": ["n2", "red fox"]\n}'),
        ("n1 n2 n3", '{"2": ["n3", "dog"], "0": ["n1", "cat"], "1": ["n2", "red fox"]}'),
        ("0 1 2", '{"dog": 2, "cat": 0, "red fox": 1}'),
        ("0 1 2", '{"model": "x", "id2label": {"0": "cat", "1": "red fox", "2": "dog"}}'),
        ("1 2 3", '[{"name": "dog", "id": 3}, {"name": "cat", "id": 1}, {"id": 2, "name": "red fox", "super": "x"}]'),
        ("0 1 2", "# mine\nNAMES = {0: 'cat',\n 1: 'red fox',\n 2: 'dog',\n}"),
        ("0 1 2", "('cat', 'red fox', 'dog')"),
        ("0 1 2", "- cat\n- red fox\n- dog"),
        ("0 1 2", "names:\n  0: cat\n  1: red fox\n  2: dog\nnc: 3"),
        ("0 1 2", "dog: 2\ncat: 0\nred fox: 1"),
        ("1 2 3", "background\ncat\nred fox\ndog"),
        ("0 2 3", "cat\nowl\nred fox\ndog"),
    ],
)
def test_each_label_gets_its_name(labels, content):
    write_classes(Path("ids"), 2, dict(zip(labels.split(), COLOURS.values(), strict=False)))
    Path("names.csv").write_text(content)
    pairs, *_ = contents_of(read_dataset("ids", class_names=Path("names.csv")))
    assert pairs == set(zip(["cat", "red fox", "dog"], COLOURS, strict=False))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "0 names for 4 classes"),
        ("a\nb\nc\nd\ne", "5 names for 4 classes"),
        ("blue,sky\nred,fire\ngreen,\n", "no name for green, yellow"),
        ("red\ngreen\nblue\nyellow", "to other classes"),
    ],
)
def test_names_that_do_not_fit_are_refused(icon, extract, content, cause):
    Path("names.csv").write_text(content)
    assert cause in icon.fails(*extract, "--class-names", "names.csv")


def test_import_and_python_take_the_same_file(make_cache, clip):
    Path("names.csv").write_text("n2,dog\nn1,cat")
    arrays = {key: np.array(["n1", "n2"])[v] if "labels" in key else v for key, v in blobs(2).items() if "/" in key}
    assert open_cache(make_cache(arrays, flags=["--class-names", "names.csv"])).class_names == ["cat", "dog"]
    images = [(picture((seed, 9, 9), seed), f"n{seed % 2 + 1}") for seed in range(10)]
    assert icon_pipeline.extract(images, "c.zarr", backbone=clip, class_names="names.csv").class_names == ["cat", "dog"]


@pytest.fixture
def cased_siglip(siglip):
    """As SigLIP 2's, its tokenizer keeps capitals."""
    folder = shutil.copytree(siglip.removeprefix("hf:"), "cased")
    transformers.SiglipTokenizer(f"{folder}/spiece.model", do_lower_case=False).save_pretrained(folder)
    return f"hf:{Path(folder).resolve()}"


def test_siglip_reads_lower_case(icon, extract, cased_siglip):
    write_classes(Path("capitals"), 3, {name.title(): colour for name, colour in COLOURS.items()})
    icon(*extract, "--backbone", cased_siglip)
    icon(*extract, "--backbone", cased_siglip, "--dataset", "capitals", "--prompt", "A Photo of a {}.", "--out", "c")
    np.testing.assert_allclose(texts_of("c"), texts_of("photos.zarr"), atol=1e-6)


@pytest.mark.parametrize("name", ["Green", "n01443537"])
def test_texts_that_were_written_wrongly_are_corrected_once(icon, extract, cased_siglip, monkeypatch, name):
    write_classes(Path("few"), 3, {"blue": (9, 9, 200), name: (9, 200, 9)})
    extract = [*extract, "--backbone", cased_siglip, "--dataset", "few"]
    with monkeypatch.context() as before:
        before.setattr(texts, "spoken", lambda name: name.replace("Green", "Gre en"))
        icon(*extract)
    root = Group(Path("photos.zarr"))
    monkeypatch.setattr(CACHE, "migrate", lambda *_: None)  # its header is today's
    Group.write(
        root.path, root.attributes | {"version": 4}, {key: root.column(key) for key in root.attributes["columns"]}
    )
    wrong = texts_of("photos.zarr")
    assert icon.json(*extract)["texts_replaced"] and repr(name) in icon.err
    icon(*extract, "--out", "fresh.zarr")
    assert not np.allclose(wrong, texts_of("fresh.zarr"), atol=1e-3)
    np.testing.assert_allclose(texts_of("photos.zarr"), texts_of("fresh.zarr"), atol=1e-6)
    assert not icon.json(*extract)["texts_replaced"]


@pytest.mark.parametrize(
    ("labels", "content", "cause"),
    [
        ("1 2 10", "cat\nred fox\ndog", "order of 1, 2, 10 or of 1, 10, 2"),
        ("1 2 3", "cat\nred fox\ndog\nowl", "1 may be 'cat' or 'red fox'"),
        ("1 2 3", '["cat", "red fox", "dog", "owl"]', "1 may be 'cat' or 'red fox'"),
        ("0 1 2", "id,name,remark\n0,,a\n1,,b\n2,,c", "line 2: the column 'name' is empty"),
        ("0 1 2", '{"0": "cat", "1": "dog", "7": "owl"}', "no name for 2"),
        ("0 1 2", '["cat", "dog",\n"owl"', "brackets"),
    ],
)
def test_names_in_doubt_are_refused(labels, content, cause):
    write_classes(Path("ids"), 2, dict(zip(labels.split(), COLOURS.values(), strict=False)))
    Path("names.txt").write_text(content)
    with pytest.raises(IconError, match=cause):
        read_dataset("ids", class_names=Path("names.txt"))


@pytest.mark.parametrize(
    "content", ['["a {}.", "{}"]', '{"templates": ["a {}.", "{}"]}', "prompts = [\n'a {}.',\n'{}',\n]", "a {}.\n{}"]
)
def test_prompts_as_a_list(content):
    Path("prompts.txt").write_text(content)
    assert read_prompts(Path("prompts.txt")) == ["a {}.", "{}"]
