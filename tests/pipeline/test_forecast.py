import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
from safetensors.torch import save_file

from icon_pipeline.cache import extraction
from samples import COLOURS, picture


@pytest.fixture
def seconds_a_batch(monkeypatch):
    def set_to(seconds):
        monkeypatch.setattr(extraction, "time", SimpleNamespace(monotonic=itertools.count(0, seconds).__next__))

    return set_to


def test_a_long_job_gives_its_time_once_and_a_flag_that_shortens_it(icon, extract, seconds_a_batch):
    seconds_a_batch(4 * 60)
    icon(*extract, "--batch-size", 4)
    assert icon.err.count("This will take about 44 minutes") == 1 and "with --precision int8" in icon.err
    save_file(timm.create_model("test_resnet").state_dict(), "cnn.safetensors")
    icon(*extract, "--batch-size", 4, "--backbone", "timm:test_resnet", "--weights", "cnn.safetensors", "--out", "cnn")
    assert "with --per-class N" in icon.err and "int8" not in icon.err


@pytest.mark.parametrize(("side", "suits"), [(16, True), (40, False)])
def test_fast_is_advised_for_small_images_alone(icon, extract, seconds_a_batch, monkeypatch, side, suits):
    monkeypatch.setattr(extraction, "FAST_PAYS_FROM_ROWS", 1)
    for seed, (name, colour) in enumerate(list(COLOURS.items()) * 5):
        Path("some", name).mkdir(parents=True, exist_ok=True)
        picture(colour, seed, (side, side)).save(f"some/{name}/{seed}.png")
    seconds_a_batch(3600)
    icon(*extract, "--dataset", "some", "--batch-size", 4)
    assert "5.0 hours" in icon.err and ("--fast" in icon.err) == suits


def test_a_short_job_says_nothing_and_a_resumed_one_advises_no_new_start(icon, extract, seconds_a_batch):
    seconds_a_batch(20)
    icon(*extract, "--batch-size", 4)
    assert "will take" not in icon.err
    Path("photos.zarr/train/features/done/1.json").unlink()
    seconds_a_batch(600)
    icon(*extract, "--batch-size", 4)
    assert "about 20 minutes" in icon.err and "shorten" not in icon.err
