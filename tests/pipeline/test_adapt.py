import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import samples
from icon_core.methods.icon.head_weights import HeadWeights
from icon_pipeline import extract as extract_in_python
from icon_pipeline import open_cache, run_scenario
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.backbones.vit import tunable
from icon_pipeline.encode import tuning
from icon_pipeline.runs.store import Run
from samples import COLOURS, flip_a_bit, picture, write_classes

FIRST = ["blue", "red"]  # of the four colours, in the default order


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_TO_ADAPT", 6)
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 10)


def update_of(summary):
    return summary["settings"]["backbone"]["update"]


def train(**config):
    return run_scenario("photos.zarr", **{"method": "ncm"} | config)


@pytest.mark.parametrize("flags", ["", "--text-encoder none", "--fast --image-size 16"])
def test_no_later_or_test_image_reaches_the_update(icon, extract, photos, flags):
    def update(out, *more):
        return update_of(icon.json(*extract, "--adapt", *flags.split(), "--out", out, *more))

    first = update("first")
    assert first and update("seeded", "--seed", 1) != first
    for seed, path in enumerate(photos.glob("*/*/*")):
        if path.parts[1] == "test" or path.parent.name not in FIRST:
            picture((0, 0, 0), 500 + seed).save(path)
    (photos / "train/green").rename(photos / "train/grey")
    (photos / "test/green").rename(photos / "test/grey")
    assert update("replaced") == first
    for seed, path in enumerate((photos / "train" / FIRST[0]).iterdir()):
        picture((0, 0, 0), 700 + seed).save(path)
    assert update("changed") != first


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_unseen_images_come_to_their_class_texts(icon, extract, monkeypatch, device):
    monkeypatch.setattr(tuning, "EPOCHS", 30)
    monkeypatch.setattr(tuning, "SHARE_WITH_TEXTS", 1)
    monkeypatch.setattr(tuning, "ADAPTING_RATE", 0.01)  # these weights are random, and have far to go

    def zero_shot(out, *flags):
        icon(*extract, "--device", device, "--out", out, *flags)
        return run_scenario(out, method="zero-shot", tasks=1)["last_accuracy"]

    assert zero_shot("frozen") <= 50
    assert zero_shot("adapted", "--adapt-classes", "all") == 100


@pytest.mark.parametrize(("flags", "share"), [([], 0.5), (["--text-encoder", "none"], 1)])
def test_with_aligned_texts_half_of_the_update_is_kept(icon, extract, monkeypatch, flags, share):
    icon(*extract, "--adapt", *flags)
    monkeypatch.setattr(tuning, "SHARE_WITH_TEXTS", 1)
    icon(*extract, "--adapt", *flags, "--out", "whole")
    kept, whole = (open_cache(path).backbone_update for path in ("photos.zarr", "whole"))
    assert whole["0.0.up"].any()
    torch.testing.assert_close(kept, {name: one * share if name.endswith("up") else one for name, one in whole.items()})


@pytest.mark.parametrize(
    ("has_bf16", "precision", "tuned_in"),
    [(True, "auto", "bf16"), (True, "fp32", "fp32"), (False, "auto", "fp32")],
)
def test_a_processor_tunes_in_bf16_where_it_has_that(icon, extract, monkeypatch, has_bf16, precision, tuned_in):
    used, computing_in = set(), tuning.computing_in
    monkeypatch.setattr("icon_pipeline.devices.cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(tuning, "computing_in", lambda name, device: used.add(name) or computing_in(name, device))
    assert update_of(icon.json(*extract, "--adapt", "--precision", precision, "--min-fidelity", 0))
    assert used == {tuned_in}
    assert tuning.Tuner(torch.device("cpu"), "int8", None).tuning_precision == ("bf16" if has_bf16 else "fp32")


def test_a_second_update_adds_to_the_first(siglip):
    backbone, images = load_backbone(siglip), torch.randn(2, 3, 32, 32)
    original = backbone
    for attention_only in (False, True):
        network, parameters = tunable(backbone.vit, 2, attention_only)
        for parameter in parameters.values():
            torch.nn.init.normal_(parameter, std=0.2)
        backbone = backbone.tuned({"offsets": backbone.vit.stem.offsets} | parameters, 32)
    torch.testing.assert_close(original.tuned(backbone.update, 32).vit(images), network(images), atol=1e-4, rtol=1e-4)
    assert original.tuned(backbone.update, 32).identity == backbone.identity


def test_the_first_task_is_the_one_that_train_takes(icon, extract, photos):
    shades = {f"shade {level:02}": (8 * level,) * 3 for level in range(27)}
    write_classes(photos / "train", 3, shades)
    icon(*extract, "--out", "frozen")
    classes = icon.json(*extract, "--adapt")["adaptation"]["classes"]
    usual = run_scenario("frozen", method="ncm")["task_classes"]
    assert set(classes) == set(usual[0]) and train()["task_classes"] == usual


def test_adapted_classes_come_first_or_the_result_says_so(icon, extract):
    assert "on 12 training images of green, red" in icon(*extract, "--adapt-classes", "red,green")
    results = [train(seed=seed) for seed in range(6)]
    assert all(set(found["task_classes"][0]) == {"red", "green"} for found in results)
    assert len({tuple(found["class_order"][2:]) for found in results}) == 2
    continual = [{}, {"tasks": 3}, {"first_task": 3}, {"tasks": 1}, {"classes": "red,blue,yellow"}]
    assert all(train(**config)["adaptation"]["continual"] for config in continual)
    later = [{"tasks": 4}, {"first_task": 1}, {"task_sizes": [1, 3]}, {"order": "listed"}]
    assert not any(train(**config)["adaptation"]["continual"] for config in later)

    table = "compare", "--cache", "photos.zarr", "--methods", "ncm,lda", "--orders", 2
    assert "not a continual" not in icon(*table)
    assert "not a continual result" in icon(*table, "--tasks", 4)
    sweep = "sweep --cache photos.zarr --method lda --grid shrinkage=0.1,0.5 --jobs 1 --tasks 4"
    assert "not a continual result" in icon(*sweep.split())
    assert "not a continual result" in icon("train", "--cache", "photos.zarr", "--method", "ncm", "--tasks", 4)


def test_all_classes_make_one_task(icon, extract, clip):
    extract_in_python("photos", "photos.zarr", backbone=clip, adapt_classes="all")
    assert [sorted(task) for task in train()["task_classes"]] == [sorted(COLOURS)]
    assert not train(tasks=2)["adaptation"]["continual"]


def test_a_task_column_chooses_the_images(icon, extract, photos):
    files = sorted(photos.glob("*/*/*"), reverse=True)
    rows = [f"{path},{path.parent.name},{path.parts[1]},{'day' if int(path.stem) % 2 else 'night'}" for path in files]
    Path("list.csv").write_text("\n".join(["path,label,split,task", *rows]))
    assert icon.json(*extract, "--dataset", "list.csv", "--adapt")["adaptation"]["task"] == "day"
    rows = open_cache("photos.zarr").load("train")
    assert set(np.array(rows.tasks)[rows.tuned_on]) == {"day"}
    assert train()["adaptation"]["continual"] and not train(tasks=2)["adaptation"]["continual"]


def test_fitted_rows_are_never_validated_on(icon, extract):
    icon(*extract, "--adapt")
    rows = open_cache("photos.zarr").load("train")
    assert rows.tuned_on.sum() == 12
    validated = Run(Path(train(validation=0.5)["run"])).history().arrays["rows"]
    assert len(validated) == 2 * 2 + 2 * 4 and not rows.tuned_on[validated].any()


def test_fitted_rows_never_weigh_the_heads(monkeypatch):
    data, deposited = samples.benchmark(dimensions=64), []
    monkeypatch.setattr(HeadWeights, "deposit", lambda self, scores, labels: deposited.append(labels))
    tuned_on = (data.train_labels < 2) | ((data.train_labels == 2) & (torch.arange(240) % 40 > 2))
    samples.classifier("icon", 64).learn(data.train_features, data.train_labels, 6, data.texts, tuned_on=tuned_on)
    *coarse, fine = deposited
    assert fine.bincount().tolist() == [0, 0, 3, 8, 8, 8]
    assert torch.cat(coarse).bincount().tolist() == [0, 0, 3, 40, 40, 40]
    lda = samples.classifier("lda", 64)
    lda.learn(data.train_features, data.train_labels, 6, tuned_on=tuned_on)
    assert lda.learner.hits.max() == 3 + 3 * 10


def test_fitted_rows_never_choose_a_ridge():
    data, ridges = samples.benchmark(), []
    for tuned_on in (None, torch.ones(240, dtype=torch.bool)):
        learner = samples.classifier("ranpac")
        learner.learn(data.train_features, data.train_labels, 6, record=ridges.append, tuned_on=tuned_on)
    assert ridges[0]["ridge"] != ridges[1]["ridge"] == 1


@pytest.mark.parametrize("flags", ["", "--image-size 24 --precision int8", "--fast --image-size 16"])
def test_a_model_carries_the_update(icon, extract, siglip, flags):
    command = *extract, "--backbone", siglip, "--adapt", *flags.split()
    icon(*command)
    assert icon.json(*command)["rows_written"] == 0
    assert "later tasks" not in icon("train", "--cache", "photos.zarr", "--out", "run")
    icon("export", "run", "--out", "model")
    shutil.rmtree("photos.zarr")
    shutil.rmtree("photos/train")
    run, entries = Run(Path("run")), icon.json("predict", "model", "photos/test")
    arrays, names = run.history().arrays, run.results().class_order
    assert [entries[row]["label"] for row in arrays["rows"]] == [names[label] for label in arrays["predictions"]]
    assert [entries[row]["probability"] for row in arrays["rows"]] == pytest.approx(arrays["confidences"], abs=0.02)
    icon("learn", "model", "--dataset", write_classes(Path("new"), 4, {"pink": (250, 120, 200)}), "--out", "model")
    assert icon.json("predict", "model", "new")[0]["label"] == "pink"


@pytest.mark.parametrize("flags", ["--adapt --per-class 3", "--adapt-classes red"])
def test_too_few_images_leave_the_backbone_alone(icon, extract, flags):
    summary = icon.json(*extract, *flags.split())
    assert "not adapted" in icon.err
    assert (update_of(summary), summary["adaptation"]["images"]) == (None, 0)
    assert "no: too few images" in icon(*extract, *flags.split())
    assert train()["adaptation"] is None and len(train()["task_classes"]) == 4


def test_other_requests_are_refused_by_name(icon, extract):
    icon(*extract, "--adapt")
    assert "fast: False → True" in icon.fails(*extract, "--fast")
    assert "classes: " in icon.fails(*extract, "--adapt-classes", "red,green")
    assert "size: 32 → 24" in icon.fails(*extract, "--adapt", "--image-size", 24)
    assert "'reed'" in icon.fails(*extract, "--adapt-classes", "reed,green", "--out", "other")
    assert "--adapt-classes" in icon.fails(*extract, "--adapt-classes", "", "--out", "other")


def test_it_survives_a_bad_image_an_interruption_and_a_damaged_column(icon, extract, photos, interrupt_tuning):
    for name in ("001.png", "002.png", "003.png"):
        (photos / "train" / FIRST[0] / name).write_text("not a picture")
    command = (*extract, "--adapt", "--fast", "--image-size", 16)
    expected = icon.json(*command, "--out", "calm")
    steps = interrupt_tuning(at=14)
    icon.run(130, command)
    assert update_of(icon.json(*command)) == update_of(expected)
    assert steps[:16] == [*range(10), 0, 1, 2, 3, 3, 4]
    flip_a_bit(Path("photos.zarr/train/tuned_on/c/0"))
    icon(*command)
    assert open_cache("photos.zarr").fingerprint() == open_cache("calm").fingerprint()


def test_a_forgotten_name_is_gone_from_an_adapted_model(icon, extract):
    icon(*extract, "--adapt")
    icon("edit", train()["run"], "--forget", "blue", "--rename", "red=ruby", "--out", "model.icon")
    assert icon.json("info", "model.icon")["source"]["adaptation"]["classes"] == ["ruby"]
    assert b"blue" not in Path("model.icon").read_bytes()
