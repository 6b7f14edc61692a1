import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
import zarr

from icon_pipeline import open_cache
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.encode.quantising import SmoothedLinear, smoothed
from samples import COLOURS, CPU, flip_a_bit, picture, write_tiny_clip

IMAGES = [np.asarray(picture(colour, size=(32, 32))) for colour in COLOURS.values()]


def test_plain_zarr_and_xarray_open_the_cache(icon, extract):
    icon(*extract)
    root = zarr.open_group("photos.zarr", mode="r")
    assert root["class_names"][:].tolist() == ["blue", "green", "red", "yellow"]
    assert (root["train/features"].dtype, root["test/source_id"][3]) == (np.float16, "test/green/000.png")
    train = xarray.open_zarr("photos.zarr", group="train", consolidated=False)
    assert train.features.sizes == {"row": 32, "feature": 16}
    assert train.labels.values.tolist() == sorted([0, 1, 2, 3] * 8)


def test_other_settings_are_refused_by_name(icon, extract, photos):
    icon(*extract)
    assert "already complete" in icon(*extract)
    assert "image_size: 32 → 48" in icon.fails(*extract, "--image-size", 48)
    assert "weights_hash" in icon.fails(*extract, "--backbone", write_tiny_clip(Path("other").resolve(), seed=1))
    assert "per_class: None → 3" in icon.fails(*extract, "--per-class", 3)


def test_damage_is_found_and_only_that_is_redone(icon, extract):
    icon(*extract)
    before = open_cache("photos.zarr").fingerprint()
    flip_a_bit(Path("photos.zarr/train/features/c/1/0"))
    Path("photos.zarr/train/features/c/3/0").unlink()
    Path("photos.zarr/test/labels/c/0").unlink()
    flip_a_bit(Path("photos.zarr/class_names/c/0"))
    assert "class_names, train chunk 1, train chunk 3, test/labels" in icon.fails("info", "photos.zarr", "--verify")
    assert "damaged" in icon.fails("train", "--cache", "photos.zarr")
    assert icon.json(*extract)["rows_written"] == 16
    assert icon.json("info", "photos.zarr", "--verify")["damaged"] == []
    assert open_cache("photos.zarr").fingerprint() == before


def test_a_chunk_without_its_marker_is_not_done(icon, extract):
    icon(*extract)
    Path("photos.zarr/test/features/done/1.json").unlink()
    assert not icon.json("info", "photos.zarr")["complete"]
    assert "incomplete" in icon.fails("train", "--cache", "photos.zarr")
    assert icon.json(*extract)["rows_written"] == 4


def test_an_unreadable_image_is_named_counted_and_left_out(icon, extract, photos):
    (photos / "train/green/003.png").write_text("not a picture")
    assert "train/green/003.png" in icon.fails(*extract, "--strict")
    summary = icon.json(*extract)
    assert "train/green/003.png" in icon.err
    assert [row["id"] for row in summary["left_out"]] == ["train/green/003.png"]
    assert list(zarr.open_group("photos.zarr/train", mode="r").attrs["left_out"]) == ["11"]
    assert np.bincount(open_cache("photos.zarr").load("train").labels).tolist() == [8, 7, 8, 8]
    assert "train/green/003.png" in icon.fails(*extract, "--strict")
    assert icon.json("train", "--cache", "photos.zarr", "--method", "lda")["last_accuracy"] == 100


def test_a_class_with_no_readable_image(icon, extract, photos):
    for path in photos.glob("train/red/*"):
        path.write_text("")
    icon(*extract)
    assert "no training rows of red" in icon.fails("train", "--cache", "photos.zarr")


@pytest.mark.parametrize(
    ("model", "precision", "merged"),
    [("clip", "fp32", 0), ("siglip", "bf16", 0), ("clip", "fp32", 2), ("siglip", "fp32", 2), ("siglip", "int8", 2)],
)
def test_reduced_paths_are_close_and_ignore_their_neighbours(request, model, precision, merged):
    backbone = load_backbone(request.getfixturevalue(model))
    encoder = Encoder(backbone, CPU, precision, merged)
    together, alone = encoder(IMAGES), torch.cat([encoder([image]) for image in IMAGES])
    assert together.dtype == torch.float32
    torch.testing.assert_close(together, alone, atol=0.05 if precision == "bf16" else 1e-5, rtol=0)
    assert encoder.fidelity(IMAGES).min_cosine > 0.99
    assert torch.equal(together, Encoder(backbone, CPU)(IMAGES)) == encoder.is_exact


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("model", ["clip", "siglip"])
def test_weights_rounded_once_give_the_bits_of_plain_autocast(request, model, precision, dtype):
    backbone = load_backbone(request.getfixturevalue(model))
    rounded, plain = Encoder(backbone, CPU, precision), Encoder(backbone, CPU, precision)
    plain.network = backbone.vit
    assert rounded.network.blocks[0].qkv.weight.dtype == dtype
    assert {weights.dtype for weights in backbone.vit.parameters()} == {torch.float32}
    assert torch.equal(rounded(IMAGES), plain(IMAGES))


def test_smoothing_changes_no_feature(siglip):
    vit, images = load_backbone(siglip).vit, torch.randn(2, 3, 32, 32)
    level = smoothed(vit, 32)
    assert sum(isinstance(module, SmoothedLinear) for module in level.modules()) == 4
    torch.testing.assert_close(level(images), vit(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_cpu_continues_an_fp16_cache_in_fp32(icon, extract, precision):
    icon(*extract, "--out", "exact.zarr")
    icon(*extract, "--precision", "fp16", "--batch-size", 4)
    Path("photos.zarr/train/features/done/0.json").unlink()
    assert icon.json(*extract, "--precision", precision)["settings"]["precision"] == "fp16"
    assert "in fp32 on cpu" in icon.err
    exact, continued = (open_cache(path).load("train").features for path in ("exact.zarr", "photos.zarr"))
    assert np.array_equal(continued[:8], exact[:8]) and not np.array_equal(continued[8:], exact[8:])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--batch-size 0", "--batch-size = 0"), ("--test-share 1", "less than 1"), ("--workers 2", "Add --ray")],
)
def test_bad_options_are_named_as_flags(icon, extract, flags, cause):
    assert cause in icon.fails(*extract, *flags.split())


def test_fidelity_is_recorded_or_stops_the_job(icon, extract):
    assert "--precision fp32" in icon.fails(*extract, "--precision", "bf16", "--min-fidelity", 1)
    assert not Path("photos.zarr").exists()
    assert 0.999 < icon.json(*extract, "--precision", "bf16")["fidelity"]["mean_cosine"] < 1


def test_running_out_of_memory_halves_the_batch(clip):
    encoder = Encoder(load_backbone(clip), CPU)
    model, expected, sizes = encoder.network, encoder(IMAGES), []

    def cramped(images):
        sizes.append(len(images))
        if len(images) > 1:
            raise torch.OutOfMemoryError
        return model(images)

    encoder.network = cramped
    torch.testing.assert_close(encoder(IMAGES), expected)
    assert sizes == [4, 2, 1, 1, 1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("flags", ["fp32", "fp16", "bf16", "fp16 --compile", "fp16 --merge-tokens 1"])
def test_cuda_matches_the_cpu(icon, extract, flags):
    icon(*extract)
    exact = torch.from_numpy(open_cache("photos.zarr").load("train").features).float()
    shutil.rmtree("photos.zarr")
    icon(*extract, "--device", "cuda", "--precision", *flags.split())
    found = torch.from_numpy(open_cache("photos.zarr").load("train").features).float()
    assert torch.cosine_similarity(found, exact).min() > 0.99


@pytest.mark.cuda
def test_fp32_on_cuda_is_exact_and_leaves_the_callers_settings(clip, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    backbone = load_backbone(clip)
    found = Encoder(backbone, torch.device("cuda"))(IMAGES * 64)[:4].cpu()
    torch.testing.assert_close(found, Encoder(backbone, CPU)(IMAGES), atol=1e-5, rtol=0)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
