import json
import os
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # before anything imports the hub's client

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import samples
from icon_pipeline import commands

settings.register_profile(
    "icon", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("icon")
torch.set_num_threads(1)  # tensors this small are slower on several
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


class Program:
    """Runs `icon` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, expected, arguments):
        self.capsys.readouterr()
        status = commands.run([str(argument) for argument in arguments])
        out, self.err = self.capsys.readouterr()
        assert status == expected, self.err
        return out

    def __call__(self, *arguments):
        return self.run(0, arguments)

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"), parse_constant=pytest.fail)

    def fails(self, *arguments):
        self.run(2, arguments)
        message = self.err[self.err.index("Error: ") :]
        assert len(message.splitlines()) <= 2
        return message


@pytest.fixture
def icon(capsys):
    return Program(capsys)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return samples.write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def photos():
    samples.write_classes(Path("photos/train"), 8)
    samples.write_classes(Path("photos/test"), 3, seed=100)
    return Path("photos")


@pytest.fixture
def extract(photos, clip):
    """The arguments that make `photos.zarr`."""
    options = "--out photos.zarr --precision fp32 --device cpu --chunk-size 8"
    return ["extract", "--dataset", photos, "--backbone", clip, *options.split()]


@pytest.fixture
def make_cache(icon):
    def make(arrays=None, name="blobs", flags=()):
        np.savez(f"{name}.npz", **(arrays or samples.blobs()))
        icon("import", f"{name}.npz", "--out", f"{name}.zarr", *flags)
        return Path(f"{name}.zarr")

    return make


@pytest.fixture
def cache(make_cache):
    return make_cache()


@pytest.fixture(scope="session")
def real_data():
    if not Path(os.environ.get("ICON_TEST_DATA", ""), "features").is_dir():
        pytest.skip("ICON_TEST_DATA names no folder of real features")
    return Path(os.environ["ICON_TEST_DATA"]).resolve()
