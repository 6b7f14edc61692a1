"""`icon fit`, and how it chooses a backbone."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import icon_pipeline
from icon_pipeline import open_cache
from icon_pipeline.cache import choosing
from icon_pipeline.encode import resolving
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.encode.runtimes import Graph
from samples import COLOURS, picture, write_classes


@pytest.fixture
def offer(monkeypatch):
    return lambda *specs: monkeypatch.setattr(choosing, "CANDIDATES", dict.fromkeys(specs, 1.0))


@pytest.fixture
def encoded(monkeypatch):
    """How many images each backbone has been given."""
    counts, call = {}, Encoder.__call__

    def counting(encoder, images):
        counts[encoder.backbone.spec] = counts.get(encoder.backbone.spec, 0) + len(images)
        return call(encoder, images)

    monkeypatch.setattr(Encoder, "__call__", counting)
    return counts


def test_one_command_gives_a_model_and_follows_its_folder(icon, photos, clip, siglip, offer, encoded):
    offer("hf:/gone", clip, siglip)
    fit = "fit", photos, "--out", "model.icon", "--precision", "fp32"
    result = icon.json(*fit)
    assert "hf:/gone is skipped" in icon.err and f"Chose {result['backbone']}" in icon.err
    gone, *tried = result["candidates"]
    assert gone["accuracy"] is None and result["backbone"] == max(tried, key=lambda one: one["accuracy"])["backbone"]
    assert sorted(encoded.values()) == [32, 44] and encoded[result["backbone"]] == 44
    assert (result["accuracy"], result["test_images"]) == (100, 12) and result["interval"] == pytest.approx(
        [75.75, 100], 1e-3
    )
    assert "It labels 100.0% of 12 test images" in Path(result["report"]).read_text()
    alone = icon_pipeline.extract(photos, "alone.zarr", backbone=result["backbone"], precision="fp32").load("train")
    assert np.allclose(open_cache(result["cache"]).load("train").features, alone.features, atol=1e-3)

    encoded.clear()
    write_classes(photos / "train", 4, {"black": (0, 0, 0)})
    (photos / "train/red/000.png").unlink()
    picture(COLOURS["blue"], 555).save(photos / "test/red/blue.png")
    shown = icon(*fit)
    assert encoded == {result["backbone"]: 5}
    assert icon.json("info", "model.icon")["class_counts"] == {"blue": 8, "green": 8, "red": 7, "yellow": 8, "black": 4}
    assert "Weak classes: red (75% found)" in shown and "want of test images: black" in shown
    assert icon.json("predict", "model.icon", photos / "test/green/000.png")[0]["label"] == "green"


def test_it_counts_wrong_labels_and_holds_a_wrong_batch_back(icon, clip):
    photos = write_classes(Path("photos"), 20)
    picture(COLOURS["blue"], 555).save(photos / "red/blue.png")
    result = icon_pipeline.fit(photos, backbone=clip, test_share=0)
    assert result["suspect_labels"] >= 1 and result["candidates"] == [] and result["accuracy"] is None
    assert "no test images" in Path("model.html").read_text()
    before = Path("model.icon").read_bytes()
    shutil.copytree(write_classes(Path("more"), 12, seed=900) / "yellow", photos / "green/more")
    icon.run(3, ["fit", photos])
    assert Path("model.icon").read_bytes() == before
    assert icon.json("fit", photos, "--force")["learned"]["updated"] == {"green": 12}


@pytest.mark.parametrize(("right", "chosen"), [((30, 30), 0), ((30, 31), 0), ((22, 31), 1)])
def test_a_backbone_without_texts_must_lead_by_more_than_noise(icon, photos, clip, offer, monkeypatch, right, chosen):
    specs = clip, f"{clip}/"
    offer(*specs)
    load = choosing.load_backbone
    monkeypatch.setattr(
        choosing, "load_backbone", lambda spec: load(spec) if spec == clip else replace(load(spec), text_tower=None)
    )
    monkeypatch.setattr(
        choosing.Trial, "hits", lambda trial, _, rows: 1.0 * (np.arange(len(rows)) < right[specs.index(trial.spec)])
    )
    assert icon.json("fit", photos, "--precision", "fp32")["backbone"] == specs[chosen]


@pytest.mark.parametrize(("lead", "images"), [(0, 32), (8, 8)])
def test_a_small_dataset_is_sampled_until_the_leader_is_clear(icon, photos, clip, offer, monkeypatch, lead, images):
    offer(clip, f"{clip}/")
    monkeypatch.setattr(choosing, "FIRST_SAMPLE", 8)
    monkeypatch.setattr(
        choosing.Trial, "hits", lambda trial, _, rows: 1.0 * (np.arange(len(rows)) >= lead * (trial.spec != clip))
    )
    assert icon.json("fit", photos, "--precision", "fp32")["candidates"][0]["images"] == images


def test_too_few_images_load_one_backbone_and_none_is_an_error(icon, clip, offer):
    photos = write_classes(Path("few"), 1)
    offer("hf:/gone", "hf:/too")
    assert "No backbone can be used" in icon.fails("fit", photos)
    offer(clip, "hf:/gone")
    assert icon.json("fit", photos, "--precision", "fp32")["backbone"] == clip and "skipped" not in icon.err


def test_no_test_image_has_a_say_and_the_sample_has_several_of_each_class():
    labels = np.arange(300).repeat(10).astype(str)
    table = choosing.ImageTable.of(
        labels, labels=labels, classes=sorted(set(labels)), splits=["train"] * 8 * 300 + ["test"] * 600
    )
    rows = choosing._in_sampling_order(table)
    assert rows.max() < 2400 and np.median(np.unique(labels[rows[:240]], return_counts=True)[1]) >= 6


def test_a_chosen_backbone_runs_in_int8_where_that_is_faithful_and_can_be_built(icon, clip, offer, monkeypatch):
    def precision(out, *flags):
        return open_cache(icon.json("fit", photos, "--out", out, *flags)["cache"]).description.precision

    def refuse(*_):
        raise PermissionError("read-only")

    offer(clip)
    photos = write_classes(Path("few"), 2)
    usual = precision("named.icon", "--backbone", clip)
    assert usual != "int8" and precision("chosen.icon") == "int8"
    monkeypatch.setattr(resolving, "MIN_FIDELITY_UNASKED", 1)
    assert precision("strict.icon") == usual and precision("asked.icon", "--precision", "int8") == "int8"
    monkeypatch.setattr(Graph, "is_kept", False)
    monkeypatch.setattr(Graph, "build", refuse)
    assert precision("unbuilt.icon") == usual and "read-only" in icon.err


def test_another_model_is_left_alone(icon, model, photos):
    assert "Choose another --out" in icon.fails("fit", photos, "--out", model)
    assert "names the model" in icon.fails("fit", photos, "--out", "photos.zarr")
