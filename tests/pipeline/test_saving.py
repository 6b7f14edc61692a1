"""No writer of a model loses the one that it replaces."""

from pathlib import Path

import numpy as np
import pytest
import torch

from icon_core import IconError
from icon_pipeline import IconClassifier
from icon_pipeline.io import sole_writer
from icon_pipeline.operations import graphs
from samples import blobs


def estimator(seed):
    data = blobs(seed=seed)
    return IconClassifier("ncm").fit(data["train/features"], data["train/labels"])


def names_here():
    return sorted(path.name for path in Path().iterdir())


def test_a_model_without_digests_is_kept_when_a_run_of_the_same_classes_replaces_it(icon, cache):
    assert estimator(1).save("model.icon") is None
    before = Path("model.icon").read_bytes()
    icon("train", "--cache", cache, "--method", "ncm", "--out", "run")
    kept = icon.json("export", "run", "--out", "model.icon")["replaced"]
    assert Path(kept).read_bytes() == before and kept in icon.err
    assert icon.json("export", "run", "--out", "model.icon")["replaced"] is None


def test_the_latest_five_are_kept_and_nothing_else_is_left_or_touched():
    Path("model.replaced-1.icon").write_text("not ours")
    contents = {}
    for seed in range(8):
        before = Path("model.icon").read_bytes() if seed else None
        contents[estimator(seed).save("model.icon")] = before
    kept = [f"model.replaced-{number}.icon" for number in range(4, 9)]
    assert names_here() == ["model.icon", "model.replaced-1.icon", *kept]
    assert all(Path(name).read_bytes() == contents[name] for name in kept)


def test_a_save_is_refused_while_a_command_writes_that_model():
    with sole_writer(Path("model.icon")), pytest.raises(IconError, match="Another command"):
        estimator(0).save("model.icon")
    assert names_here() == []


@pytest.mark.parametrize("command", ["import blobs.npz", "train --cache blobs.zarr --method ncm", "export run"])
def test_an_address_is_no_local_folder(icon, cache, command):
    icon("train", "--cache", cache, "--method", "ncm", "--out", "run")
    assert "s3://" in icon.fails(*command.split(), "--out", "s3://bucket/result")
    assert not Path("s3:").exists()


def test_a_graph_that_onnx_cannot_hold_is_refused(icon, model, monkeypatch):
    monkeypatch.setattr(graphs, "LARGEST_GRAPH", 1000)
    assert "2 GB" in icon.fails("export", model, "--out", "new.icon", "--onnx-images", "new.onnx")
    assert not list(Path().glob("*new*"))


@pytest.fixture
def full_classes():
    """Its centres and directions are most of its size."""
    data = blobs(classes=8, train=300, dimensions=256, noise=8)
    return IconClassifier(settings={"nce_head": False}).fit(data["train/features"], data["train/labels"])._model


def test_the_heads_that_are_made_for_scoring_count_toward_a_graphs_size(full_classes, monkeypatch):
    monkeypatch.setattr(graphs, "LARGEST_GRAPH", 2 * full_classes.learner.mixtures.centres.nbytes * 1.5)
    with pytest.raises(IconError, match="2 GB"):
        graphs.graph_from_features(full_classes)


def test_halved_centres_make_a_smaller_graph_and_leave_the_model_as_it_was(full_classes):
    rows = torch.randn(200, 256, generator=torch.Generator().manual_seed(0))
    exact, (whole, _) = full_classes.probabilities(rows), graphs.graph_from_features(full_classes)
    with graphs._halved(full_classes):
        small, _ = graphs.graph_from_features(full_classes)
    assert len(whole) - len(small) > 0.95 * full_classes.learner.fine_heads.own.spreads.nbytes / 2
    np.testing.assert_allclose(graphs.outputs_of(small, rows.numpy())[0], exact, atol=5e-4)
    assert torch.equal(full_classes.probabilities(rows), exact)
