"""A dataset, a layout, a tuning recipe or a model library is one registered function, as docs/architecture.md says."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from icon_pipeline import open_cache
from icon_pipeline.backbones import registry as libraries
from icon_pipeline.backbones.borrowing import hash_of_weights
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets import readers as reader_files
from icon_pipeline.datasets import registry as readers
from icon_pipeline.ingest.tuning import applying, first_task, recipes
from icon_pipeline.schema.features import Preprocessing
from samples import COLOURS, RIGHT, contents_of, picture


@pytest.fixture
def registered(photos):
    dataset = load_dataset(str(photos))
    readers.register_dataset("colours")(lambda request: dataset)

    @libraries.register_library("mean", "NAME")
    def load(request):
        preprocessing = Preprocessing(size=8, interpolation="bilinear", mean=(0.5,) * 3, std=(1,) * 3)
        network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return libraries.Pretrained(network, preprocessing, 8, "none", hash_of_weights([]))

    yield
    readers.NAMED.pop()
    del libraries.LIBRARIES["mean"]


def test_a_registered_dataset_and_library_serve_every_command(icon, registered):
    assert icon.json("extract", "--dataset", "colours", "--backbone", "mean:colour", "--out", "c")["dimensions"] == 3
    assert icon.json("train", "--cache", "c", "--method", "ncm", "--out", "run")["last_accuracy"] == 100
    assert icon.json("predict", "run", "photos/test/red")[0]["label"] == "red"
    assert "colours" in icon.fails("extract", "--dataset", "nothing")
    assert "mean:NAME" in icon.fails("extract", "--dataset", "colours", "--backbone", "nothing")


@pytest.fixture
def add_file(monkeypatch, tmp_path):
    """Puts the architecture page's example into a package, where nothing else mentions it."""
    monkeypatch.setattr(readers, "LAYOUTS", [])
    page, added = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8"), []

    def add(package, name):
        (code,) = re.findall(rf"```py\n(# \S*/{name}\.py\n.*?)```", page, re.S)
        (tmp_path / "added").mkdir()
        (tmp_path / "added" / f"{name}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / "added")])
        added.append((package, name))

    yield add
    for package, name in added:
        del sys.modules[f"{package.__name__}.{name}"]
        applying.RECIPES.pop(name, None)


def test_a_layout_is_one_file_and_comes_before_plain_folders(icon, extract, add_file):
    add_file(reader_files, "pets")
    Path("pets/annotations").mkdir(parents=True)
    for name, colour in COLOURS.items():
        for number in range(5):
            Path("pets/images").mkdir(exist_ok=True)
            picture(colour, number).save(f"pets/images/{name}_{number}.jpg")
    assert contents_of(load_dataset("pets")) == (RIGHT, 16, 4)
    assert contents_of(load_dataset(shutil.make_archive("packed", "zip", ".", "pets"))) == (RIGHT, 16, 4)
    assert icon.json(*extract)["classes"] == 4


def test_a_tuning_recipe_is_one_file(icon, extract, add_file, monkeypatch):
    add_file(recipes, "corners")
    monkeypatch.setattr(first_task, "FEWEST_IMAGES", 6)
    icon(*extract, "--out", "frozen.zarr")
    summary = icon.json(*extract, "--tune", "corners")
    assert summary["tuning"] == ["corners"] and summary["adaptation"]["classes"] == ["blue", "red"]
    frozen, tuned = (open_cache(path).load("test").features for path in ("frozen.zarr", "photos.zarr"))
    assert not np.allclose(frozen, tuned, atol=0.01)
    assert icon.json(*extract, "--tune", "corners")["rows_written"] == 0
    assert "corners: True → False" in icon.fails(*extract)
    assert "Did you mean 'corners'" in icon.fails(*extract, "--tune", "corner")
    icon("train", "--cache", "photos.zarr", "--method", "lda", "--out", "run")
    assert icon.json("evaluate", "run", "--dataset", "photos")["accuracy"] == 100
