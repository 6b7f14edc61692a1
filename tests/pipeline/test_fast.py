import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from icon_pipeline import open_cache
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.backbones.vit import tunable
from icon_pipeline.description import Fidelity
from icon_pipeline.encode import resolving, tuning
from icon_pipeline.runs.store import Run
from samples import EYE, flip_a_bit, picture, write_classes


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 30)


@pytest.fixture(params=["open_clip", "hf", "timm"])
def backbone_flags(request):
    torch.manual_seed(0)
    if request.param == "timm":
        save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
        return "--backbone", "timm:test_vit", "--weights", "vit.safetensors"
    if request.param == "hf":
        for part in (
            transformers.Dinov2Model(transformers.Dinov2Config(**EYE)),
            transformers.ViTImageProcessor(size=32),
        ):
            part.save_pretrained("dino")
        return "--backbone", "hf:dino"
    return "--backbone", request.getfixturevalue("clip")


def features(path, split="test"):
    return torch.from_numpy(open_cache(path).without_inner().load(split).features).float()


def error_to(exact, path):
    return 1 - torch.cosine_similarity(features(path), features(exact)).mean().item()


def update_of(summary):
    return summary["settings"]["backbone"]["update"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_teaching_brings_unseen_images_near_the_exact_features(
    icon, extract, photos, backbone_flags, device, monkeypatch
):
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 200)
    write_classes(photos / "train", 32)
    for seed, path in enumerate(sorted(photos.glob("*/*/*"))):  # smooth, since no student can match pixel noise
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)).resize((32, 32)).save(path)
    command = *extract, *backbone_flags, "--device", device
    icon(*command, "--out", "exact")
    teaching = icon.json(*command, "--fast", "--min-fidelity", 0)["teaching"]
    icon(*command, "--image-size", teaching["size"], "--out", "untaught")
    assert (teaching["size"] / teaching["own_size"], teaching["images"]) == (0.5, 112)
    assert error_to("exact", "photos.zarr") < error_to("exact", "untaught") / 2
    assert 1 - teaching["tried"][0]["fidelity"]["mean_cosine"] == pytest.approx(error_to("exact", "photos.zarr"), rel=1)


def test_a_folded_update_is_what_was_trained_and_costs_no_more(siglip):
    backbone, images = load_backbone(siglip), torch.randn(2, 3, 32, 32)
    before = backbone.vit(images)
    network, parameters = tunable(backbone.vit, rank=2)
    for parameter in parameters.values():
        torch.nn.init.normal_(parameter, std=0.2)
    tuned = backbone.tuned(parameters, 32).vit
    torch.testing.assert_close(tuned(images), network(images), atol=1e-4, rtol=1e-4)
    assert [p.shape for p in tuned.parameters()] == [p.shape for p in backbone.vit.parameters()]
    assert torch.equal(backbone.vit(images), before)


def test_the_update_follows_the_seed_and_reads_no_label_or_test_image(icon, extract, photos):
    def update(out, rows, *flags):
        Path("list.csv").write_text("\n".join(["path,label,split", *rows]))
        return update_of(icon.json(*extract, "--dataset", "list.csv", "--fast", "--out", out, *flags))

    files = sorted(photos.glob("*/*/*"))
    rows = [f"{path},{path.parent.name},{path.parts[1]}" for path in files]
    first = update("first", rows)
    assert update("seeded", rows, "--seed", 1) != first
    for path in photos.glob("test/*/*"):
        picture((0, 0, 0)).save(path)
    assert update("changed", [f"{path},{int(path.stem) % 2},{path.parts[1]}" for path in files]) == first


def measured_as(monkeypatch, cosines):
    """Stands in for the measure alone. `cosines` maps a size to its untaught and its taught fidelity."""

    def fidelity(examples, encoder):
        is_taught = len(encoder.backbone.update) > 1
        cosine = cosines[encoder.backbone.preprocessing.size][is_taught]
        return Fidelity(images=len(examples.images), mean_cosine=cosine, min_cosine=cosine)

    monkeypatch.setattr(tuning.Examples, "fidelity", fidelity)


@pytest.mark.parametrize(
    ("cosines", "side", "tried", "size"),
    [
        ({16: (0.7, 0.96), 24: (0.9, 0.98)}, 16, [16], 16),  # nothing is lost by shrinking these images
        ({16: (0.7, 0.96), 24: (0.9, 0.98)}, 40, [16, 24], 24),
        ({16: (0.7, 0.96), 24: (0.9, 0.97)}, 40, [16, 24], 32),
        ({16: (0.8, 0.90), 24: (0.9, 0.99)}, 40, [16], 32),  # halving the error at 24 px would not be enough
    ],
)
def test_the_smallest_faithful_size_is_chosen(icon, extract, photos, monkeypatch, cosines, side, tried, size):
    measured_as(monkeypatch, cosines)
    for seed, path in enumerate(photos.glob("*/*/*")):
        picture((99, 99, 99), seed, (side, side)).save(path)
    summary = icon.json(*extract, "--fast")
    assert [attempt["size"] for attempt in summary["teaching"]["tried"]] == tried
    assert summary["settings"]["backbone"]["preprocessing"]["size"] == summary["teaching"]["size"] == size
    assert (update_of(summary) is None) == ("stays untuned" in icon.err) == (size == 32)
    assert icon.json(*extract, "--fast")["rows_written"] == 0


def test_a_given_size_is_kept_and_its_fidelity_is_said(icon, extract, monkeypatch):
    measured_as(monkeypatch, {24: (0.5, 0.8)})
    assert "cosine 0.8000 to 32 px" in icon(*extract, "--fast", "--image-size", 24)
    assert "under the 0.975" in icon.err and icon.err.count("costs more than it saves") == 1


@pytest.mark.parametrize(("rows", "saves"), [(60_000, True), (8_000, False)])
def test_only_a_small_job_is_told_that_it_saves_nothing(caplog, rows, saves):
    with caplog.at_level("INFO", "icon"):
        tuning.warn_if_no_saving(1 / 4, rows, 4128, 4000)
    assert (caplog.text == "") == saves


@pytest.mark.parametrize("flags", ["", "--precision bf16 --merge-tokens 1"])
def test_the_update_travels_into_views_and_models(icon, extract, siglip, flags):
    icon(*extract, "--backbone", siglip, "--fast", "--image-size", 16, *flags.split())
    icon(*extract, "--backbone", siglip, "--fast", "--shifts", "blur", *flags.split())
    views = open_cache("photos.zarr").without_inner().load("views/test-blur")
    assert torch.cosine_similarity(features("photos.zarr"), torch.tensor(views.features[::5]).float()).min() > 0.9995
    assert "saw unlabelled images of later tasks" in icon(
        "train", "--cache", "photos.zarr", "--tasks", 2, "--out", "run"
    )
    icon("export", "run", "--out", "model")
    shutil.rmtree("photos.zarr")
    run, entries = Run(Path("run")), icon.json("predict", "model", "photos/test")
    arrays, names = run.history().arrays, run.results().class_order
    for row, label, confidence in zip(arrays["rows"], arrays["predictions"], arrays["confidences"], strict=True):
        assert (entries[row]["label"], entries[row]["probability"]) == (
            names[label],
            pytest.approx(confidence.item(), abs=0.02),
        )
    icon("learn", "model", "--dataset", write_classes(Path("new"), 4, {"pink": (250, 120, 200)}), "--out", "model")
    assert icon.json("predict", "model", "new")[0]["label"] == "pink"


def test_every_kind_of_result_says_what_the_backbone_saw(icon, extract):
    icon(*extract, "--fast", "--image-size", 16)
    shown = icon("compare", "--cache", "photos.zarr", "--methods", "ncm,lda", "--orders", 1, "--out", "table")
    icon("report", "table")
    files = "table/comparison.json", "table/comparison.md", "table/comparison.tex", "report.html"
    assert all("saw unlabelled images" in text for text in (shown, *(Path(name).read_text() for name in files)))
    assert "unlabelled" not in icon("train", "--cache", "photos.zarr", "--method", "ncm", "--tasks", 1)


def test_other_requests_are_refused_by_name(icon, extract, siglip):
    icon(*extract, "--fast", "--image-size", 16)
    assert icon.json(*extract)["rows_written"] == 0
    assert "adapt: False → True" in icon.fails(*extract, "--adapt")
    assert "size: 16 → 24" in icon.fails(*extract, "--fast", "--image-size", 24)
    assert "weights_hash" in icon.fails(*extract, "--fast", "--backbone", siglip)
    assert "under the backbone's 32" in icon.fails(*extract, "--fast", "--image-size", 32, "--out", "large")
    save_file(timm.create_model("test_resnet").state_dict(), "net.safetensors")
    resnet = "--backbone", "timm:test_resnet", "--weights", "net.safetensors", "--out", "resnet"
    assert "plain vision transformer" in icon.fails(*extract, "--fast", *resnet)
    icon(*extract, "--fast", "--image-size", 16, "--seed", 1, "--out", "other")
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--out", "run")
    assert "Use --dataset" in icon.fails("learn", "run", "--cache", "other", "--out", "model")
    flip_a_bit(Path("photos.zarr/update/c/0"))
    assert "tuned backbone" in icon.fails(*extract, "--fast")


def test_an_interrupted_tuning_goes_on_from_its_step(icon, extract, photos, interrupt_tuning):
    (photos / "train/red/001.png").write_text("not a picture")
    command = (*extract, "--fast", "--image-size", 16)
    expected = icon.json(*command, "--out", "calm")
    steps = interrupt_tuning(at=12)
    icon.run(130, command)
    assert update_of(icon.json(*command)) == update_of(expected)
    assert steps == [*range(12), *range(11, 30)]
    assert np.array_equal(features("photos.zarr"), features("calm"))
    assert not list(Path().glob(".*tuning"))


@pytest.mark.parametrize(("least", "precision"), [(0.9, "int8"), (1, "fp32")])
def test_int8_is_chosen_where_it_is_faithful(icon, extract, monkeypatch, least, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    monkeypatch.setattr(resolving, "QUANTISE_FROM_ROWS", 1)
    monkeypatch.setattr(resolving, "MIN_FIDELITY", least)
    command = *extract, "--fast", "--image-size", 16, "--precision", "auto"
    assert icon.json(*command)["settings"]["precision"] == precision
    assert ("changes this backbone's features too much" in icon.err) == (least == 1)
    assert icon.json(*command)["rows_written"] == 0
