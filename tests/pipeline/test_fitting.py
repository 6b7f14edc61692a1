"""Preparing an image can erase its subject."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from icon_pipeline.description import Preprocessing
from icon_pipeline.encode.pixels import fit
from samples import COLOURS, picture


@pytest.fixture
def strips(clip):
    """The arguments that extract images with their subject at one end."""
    for name, colour in COLOURS.items():
        Path("strips", name).mkdir(parents=True)
        for index in range(5):
            strip = Image.new("RGB", (192, 48), "grey")
            strip.paste(picture(colour, index))
            strip.save(f"strips/{name}/{index}.png")
    return ["extract", "--dataset", "strips", "--backbone", clip, "--precision", "fp32"]


def test_a_crop_that_drops_much_is_warned_of_unless_it_was_asked_for(icon, strips):
    icon(*strips)
    assert "only their middle 25%" in icon.err and "19 images give the same features" in icon.err
    assert icon.json(*strips, "--fit", "crop")["rows_written"] == 0 and "Warning" not in icon.err


@pytest.mark.parametrize("rule", ["pad", "squash"])
def test_another_fit_keeps_the_subject_and_is_part_of_the_features(icon, strips, rule):
    icon(*strips, "--fit", rule, "--out", "whole.zarr")
    assert "Warning" not in icon.err
    assert icon.json("train", "--cache", "whole.zarr", "--method", "ncm", "--out", "run")["last_accuracy"] == 100
    for _ in ("loaded", "kept ready"):
        assert icon.json("evaluate", "run", "--dataset", "strips")["accuracy"] == 100
    assert f"fit: '{rule}'" in icon.fails(*strips, "--fit", "crop", "--out", "whole.zarr")
    icon(*strips, "--out", "cropped.zarr")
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
