from pathlib import Path

import numpy as np
import pytest
import timm
import zarr
from safetensors.torch import save_file

from icon_core import IconError
from icon_core.methods import BUILT_IN
from icon_pipeline import IconClassifier, load_model, open_cache, run_scenario
from icon_pipeline.encode import tuning
from samples import blobs, small_settings, write_classes

OWN, INNER = 16, 32  # of the tiny CLIP


def unit(rows):
    return rows / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)


def joined(inner_is_useful, train=30, noise=1.6):
    own, inner = blobs(12, train, 100, OWN, noise), blobs(12, train, 100, INNER, 1.6, seed=1)
    for key in ("train/features", "test/features"):
        part = inner[key] if inner_is_useful else np.random.default_rng(0).permutation(inner[key])
        own[key] = np.hstack([unit(own[key]), unit(part)])
    return own


def accuracy(data, width, **settings):
    inner = width - OWN
    model = IconClassifier(settings=small_settings("icon") | settings, inner_dimensions=inner)
    for first in (0, 4, 8):
        rows = data["train/labels"] // 4 == first // 4
        model.partial_fit(data["train/features"][rows, :width], data["train/labels"][rows])
    return 100 * model.score(data["test/features"][:, :width], data["test/labels"])


@pytest.mark.parametrize("flags", ["", "--precision bf16", "--merge-tokens 2", "--adapt", "--fast --image-size 16"])
def test_a_row_begins_with_the_backbones_own_feature(icon, extract, flags, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_TO_ADAPT", 6)
    extract = [*extract, *flags.split(), "--min-fidelity", 0, "--shifts", "blur", "--view-per-class", 1]
    icon(*extract, "--no-inner", "--out", "plain")
    assert "inner tokens of block 2" in icon(*extract)
    plain, wide = open_cache("plain"), open_cache("photos.zarr")
    assert (wide.dimensions, wide.inner_dimensions, wide.text_embeddings.shape[1]) == (OWN + INNER, INNER, OWN)
    for table in ("train", "test", "views/test-blur"):
        rows, stored = wide.load(table).features, zarr.open_group("photos.zarr", mode="r")[table]
        assert np.array_equal(stored["features"], plain.load(table).features)
        assert np.array_equal(stored["inner"], rows[:, OWN:])
        np.testing.assert_allclose(rows[:, :OWN], unit(plain.load(table).features), atol=2e-3)
        np.testing.assert_allclose(np.linalg.norm(rows[:, OWN:].astype(float), axis=1), 1, atol=2e-3)


def test_a_model_without_the_inner_part_reads_its_own_of_a_cache_with_it(icon, extract, model):
    assert "inner: True → False" in icon.fails(*extract, "--no-inner")
    icon(*extract, "--no-inner", "--out", "plain")
    icon("train", "--cache", "plain", "--classes", "red,blue", "--out", "narrow")
    on_both = [icon.json("predict", "narrow", "--cache", cache) for cache in ("plain", "photos.zarr")]
    assert on_both[0] == on_both[1]
    assert icon.json("learn", "narrow", "--cache", "photos.zarr", "--out", "more")["added"] == {"green": 8, "yellow": 8}
    assert "without --no-inner" in icon.fails("learn", model, "--cache", "plain", "--out", model)
    assert "extract --no-inner" in icon.fails("merge", model, "narrow", "--out", "both")
    for path, cache, remedy in ((model, "plain", "open_cache"), ("narrow", "photos.zarr", r"X\[:, :16\]")):
        with pytest.raises(IconError, match=remedy):
            IconClassifier.load(path).predict(open_cache(cache).load("test").features)


def test_other_backbones_are_refused(icon, extract):
    save_file(timm.create_model("test_resnet").state_dict(), "net.safetensors")
    refusal = icon.fails(*extract, "--backbone", "timm:test_resnet", "--weights", "net.safetensors", "--inner")
    assert "--inner needs a plain vision transformer" in refusal and not Path("photos.zarr").exists()


def test_a_joined_model_lives_like_any_other(icon, extract):
    icon(*extract, "--inner")
    for name, classes in (("one", "red,green"), ("two", "blue,yellow")):
        icon("train", "--cache", "photos.zarr", "--classes", classes, "--tasks", 1, "--out", name)
    icon("merge", "one", "two", "--out", "model")
    icon("learn", "model", "--dataset", write_classes(Path("new"), 4, {"pink": (250, 120, 200)}), "--out", "model")
    assert {entry["label"] for entry in load_model("model").predict(list(Path("new/pink").iterdir()))} == {"pink"}
    icon("edit", "model", "--forget", "pink", "--out", "model")
    assert icon.json("evaluate", "model", "--dataset", "photos")["accuracy"] == 100
    assert IconClassifier.load("model").inner_dimensions == INNER


def test_every_method_runs_and_those_of_texts_ignore_the_inner_part(icon, extract):
    icon(*extract, "--inner"), icon(*extract, "--no-inner", "--out", "plain")
    for method in BUILT_IN:
        settings = small_settings(method) | ({"min_steps": 2} if method in ("coop", "attriclip") else {})
        found = run_scenario("photos.zarr", method=method, tasks=2, **settings)
        if method in ("zero-shot", "adapter", "clap", "coop", "attriclip", "icon-paper", "icon-joint"):
            plain = run_scenario("plain", method=method, tasks=2, **settings)
            assert (found["counts"], found["state_bytes"]) == (plain["counts"], plain["state_bytes"])
        elif method != "finetune":
            assert found["last_accuracy"] >= 75, method


@pytest.mark.parametrize("train", [4, 30])
def test_the_learner_takes_what_helps_and_leaves_what_does_not(train):
    useful, useless = joined(True, train), joined(False, train)
    alone = accuracy(useful, OWN)
    assert accuracy(useful, OWN + INNER) > alone + 10
    assert accuracy(useful, OWN + INNER, inner_width=12) > alone + 3  # which folds it
    assert accuracy(useless, OWN + INNER) > alone - 1.5


def test_a_resumed_run_ends_as_an_undisturbed_one():
    data, models = joined(True), [IconClassifier(settings=small_settings("icon"), inner_dimensions=INNER)] * 2
    first = data["train/labels"] < 6
    models[0].fit(data["train/features"][first], data["train/labels"][first]).save("model")
    models[1] = IconClassifier.load("model")
    for model in models:
        model.partial_fit(data["train/features"][~first], data["train/labels"][~first])
    np.testing.assert_allclose(*(model.predict_proba(data["test/features"]) for model in models), atol=1e-5)


def test_narrower_texts_say_where_the_own_feature_ends(icon, make_cache):
    data = joined(True)
    assert open_cache(make_cache(data)).inner_dimensions == INNER
    rows, labels, texts = data["train/features"], data["train/labels"], dict(enumerate(data["text_embeddings"]))
    assert IconClassifier("zero-shot").fit(rows, labels, texts=texts).score(rows, labels) > 0.5
    with pytest.raises(IconError, match="has 15 dimensions"):
        IconClassifier().fit(rows, labels, texts={label: text[1:] for label, text in texts.items()})
    with pytest.raises(IconError, match="inner_dimensions"):
        IconClassifier(inner_dimensions=OWN + INNER).fit(rows, labels)
