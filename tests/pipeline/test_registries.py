"""A dataset or a model library is one registered function, as docs/architecture.md says."""

import pytest
from torch import nn

from icon_pipeline.backbones import registry as libraries
from icon_pipeline.backbones.borrowing import hash_of_weights
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets import registry as readers
from icon_pipeline.schema.features import Preprocessing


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
