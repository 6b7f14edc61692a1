"""Preparing an image can erase its subject."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from PIL import Image

from icon_pipeline.description import Preprocessing
from icon_pipeline.encode.pixels import decode, fit
from icon_pipeline.operations.fitting_graph import fitting
from samples import COLOURS, picture


@pytest.fixture
def strips(clip):
    """The arguments that extract images with their subject at one end."""
    for name, colour in COLOURS.items():
        Path("strips", name).mkdir(parents=True)
        for index in range(5):
            strip = Image.new("RGB", (192, 48), "grey")
            strip.paste(picture(colour, index + sum(colour)))
            strip.save(f"strips/{name}/{index}.png")
    return ["extract", "--dataset", "strips", "--backbone", clip, "--precision", "fp32"]


@pytest.mark.parametrize(("size", "fits"), [((192, 48), "squash pad"), ((60, 48), "shortest")])
def test_the_fit_is_chosen_from_the_images(icon, strips, size, fits):
    for path in Path("strips").glob("*/*"):
        Image.open(path).crop((0, 0, *size)).save(path)
    assert icon.json(*strips)["settings"]["backbone"]["preprocessing"]["resize"] in fits.split()
    assert icon.json("train", "--cache", "data/strips.zarr", "--method", "ncm")["last_accuracy"] == 100
    icon(*strips, "--fit", "crop", "--out", "cropped.zarr")
    assert ("19 images give the same features" in icon.err) == (size[0] > 100)


@pytest.mark.parametrize("rule", ["pad", "squash"])
def test_another_fit_keeps_the_subject_and_is_part_of_the_features(icon, strips, rule):
    icon(*strips, "--fit", rule, "--out", "whole.zarr")
    assert "Warning" not in icon.err
    assert icon.json("train", "--cache", "whole.zarr", "--method", "ncm", "--out", "run")["last_accuracy"] == 100
    for _ in ("loaded", "kept ready"):
        assert icon.json("evaluate", "run", "--dataset", "strips")["accuracy"] == 100
    assert f"fit: '{rule}'" in icon.fails(*strips, "--fit", "crop", "--out", "whole.zarr")
    icon(*strips, "--fit", "crop", "--out", "cropped.zarr")
    assert "resize" in icon.fails("learn", "run", "--cache", "cropped.zarr", "--out", "more.icon")


@pytest.mark.parametrize(("size", "rows"), [((80, 20), [3, 4]), ((4000, 1), [4]), ((5, 5), list(range(8)))])
def test_padding_centres_the_whole_image_on_grey(size, rows):
    rule = Preprocessing(size=8, interpolation="bicubic", mean=(), std=(), resize="pad")
    expected = np.full((8, 8, 3), 128)
    expected[rows] = 255
    assert np.array_equal(fit(Image.new("RGB", size, "white"), rule), expected)


def test_files_that_are_read_in_part_are_named(icon, extract):
    first, *others = (picture(COLOURS["red"], seed) for seed in range(3))
    for suffix in ("gif", "tif"):
        first.save(f"photos/train/red/stack.{suffix}", save_all=True, append_images=others)
    bands = np.random.default_rng(0).integers(2**16, size=(20, 20, 6), dtype=np.uint16)
    tifffile.imwrite("photos/train/red/bands.tiff", bands, photometric="rgb", extrasamples=[0] * 3)
    icon(*extract)
    assert all(words in icon.err for words in ("gif (the first of 3 frames", "first of 3 pages", "three of 6 bands"))


def accuracy_and_reading(icon, clip, draw):
    """Of two classes, where `draw` makes an image from its class and some noise from 0 to 1."""
    for label, row in np.ndindex(2, 10):
        Path(f"drawn/{label}").mkdir(parents=True, exist_ok=True)
        draw(label, np.random.default_rng([label, row]).random((32, 32))).save(f"drawn/{label}/{row}.png")
    rule = icon.json("extract", "--dataset", "drawn", "--backbone", clip, "--out", "c")["settings"]["backbone"]
    icon("train", "--cache", "c", "--method", "ncm", "--out", "run")
    return icon.json("evaluate", "run", "--dataset", "drawn")["accuracy"], rule["preprocessing"]


@pytest.mark.parametrize(("offsets", "gains"), [((0, 0), (250, 4000)), ((29_000, 29_500), (400, 400))])
def test_deep_images_share_a_scale_that_the_model_keeps(icon, clip, offsets, gains):
    def draw(label, noise):
        return Image.fromarray((offsets[label] + gains[label] * noise).astype(np.uint16))

    accuracy, rule = accuracy_and_reading(icon, clip, draw)
    assert accuracy == 100 and [rule["black"], rule["white"]] == pytest.approx(
        [offsets[0], max(4095, 29_900 * any(offsets))], abs=5
    )
    for path in Path("drawn/1").iterdir():
        draw(0, np.asarray(Image.open(path)) % 7 / 7).save(path)
    icon("extract", "--dataset", "drawn", "--backbone", clip, "--out", "dimmer")
    assert "more than 8 bits" in icon.fails("learn", "run", "--cache", "dimmer", "--out", "model")


@pytest.mark.parametrize(
    ("inks", "ground"), [("white white", "black"), ("black black", "white"), ("white black", "grey")]
)
def test_the_ground_hides_no_ink(icon, clip, inks, ground):
    def draw(label, noise):
        image = Image.new("RGBA", noise.shape, inks.split()[label])
        image.putalpha(Image.fromarray(noise < 0.1 + 0.6 * label).convert("L"))
        return image

    accuracy, rule = accuracy_and_reading(icon, clip, draw)
    assert (accuracy, rule["ground"]) == (100, ground)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cropped_from": 37, "interpolation": "bilinear"},
        {"resize": "pad", "ground": "black"},
        {"resize": "squash", "ground": "grey"},
        {"black": 100.0, "white": 4000.0},
    ],
)
def test_the_graph_fits_an_image_as_extraction_does(changes):
    rule = Preprocessing(size=32, interpolation="bicubic", mean=(), std=()).changed(**changes)
    graph = onnx.helper.make_model(fitting(rule), opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
    session, random = onnxruntime.InferenceSession(graph.SerializeToString()), np.random.default_rng(0)
    for shape in [(32, 32, 1), (101, 47, 1), (20, 29, 2), (300, 401, 3), (64, 33, 4)][: 2 if rule.white else 5]:
        values = random.integers(4096 if rule.white else 256, size=shape, dtype=np.uint16 if rule.white else np.uint8)
        values = values // 2 + values.max() // 4 if shape[0] == 101 else values  # Pillow's order shows in overshoots
        Image.fromarray(values[..., 0] if shape[2] == 1 else values).save("image.png")
        (found,) = session.run(None, {"images": values[None].astype(np.float32 if rule.white else np.uint8)})
        assert np.abs(found[0].astype(int) - decode("image.png", rule)).max() <= 2
