"""Work that is done once, or beside other work. How long it takes is for the benchmarks."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import samples
from icon_core import learner
from icon_core.classifier import run_tasks
from icon_pipeline import io as keeping
from icon_pipeline import open_cache
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.encode import resolving
from icon_pipeline.encode.encoder import Encoder


def test_fidelity_is_measured_on_each_datasets_own_images(icon, extract):
    other = samples.write_classes(Path("other"), 2, {"grey": (99, 99, 99), "black": (0, 0, 0)})
    first = icon.json(*extract, "--precision", "bf16")["fidelity"]
    second = icon.json(*extract, "--precision", "bf16", "--dataset", other, "--out", "o.zarr")["fidelity"]
    assert first["images"] == second["images"] == 2 and first["mean_cosine"] != second["mean_cosine"]


def test_fp32_never_reduces_a_jpeg(icon, extract):
    for path in list(Path("photos").rglob("*.png")):
        Image.open(path).resize((400, 480)).save(path, "JPEG")
    assert not icon.json(*extract, "--min-fidelity", 0)["settings"]["backbone"]["preprocessing"]["reduces_jpegs"]


@pytest.mark.parametrize(
    ("precision", "least", "is_reduced"), [("auto", 0.99, True), ("auto", 2, False), ("fp32", 0.99, False)]
)
def test_large_jpegs_are_reduced_where_that_is_faithful(icon, extract, precision, least, is_reduced, monkeypatch):
    for path in list(Path("photos").rglob("*.png")):
        Image.open(path).resize((400, 480)).save(path, "JPEG")
    monkeypatch.setattr(resolving, "MIN_FIDELITY_UNASKED", least)
    icon(*extract, "--precision", precision)
    header = open_cache("photos.zarr").header
    assert header.settings.backbone.preprocessing.reduces_jpegs == is_reduced == bool(header.jpeg_fidelity)
    assert icon.json(*extract, "--precision", precision)["rows_written"] == 0

    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--out", "run")
    sizes, load = set(), Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, *a, **k: sizes.add(image.size) or load(image, *a, **k))
    icon("predict", "run", "photos/test/red")
    assert sizes == {(50, 60) if is_reduced else (400, 480)}


def test_a_gpu_gets_the_next_chunk_before_the_last_is_waited_for(clip, photos, monkeypatch):
    encoder, files = Encoder(load_backbone(clip), samples.CPU), sorted(map(str, photos.glob("test/*/*")))
    chunks, events = [files[:4], files[4:8], files[8:]], []
    expected = [chunk.features for chunk in encoder.stream(chunks, 16, int)]
    mark = SimpleNamespace(synchronize=lambda: events.append("waited"))
    stream = SimpleNamespace(record_event=lambda: events.append("queued") or mark)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(encoder, "_of_batch", encoder.network)
    encoder.device = torch.device("cuda")
    assert np.array_equal([chunk.features for chunk in encoder.stream(chunks, 16, int)], expected)
    assert events == ["queued", "queued", "waited", "queued", "waited", "waited"]


def test_threads_follow_the_size_of_the_work_and_are_given_back():
    used = []
    torch.set_num_threads(3)
    try:
        for values in (0, learner.VALUES_A_THREAD, 100 * learner.VALUES_A_THREAD):
            with learner.threads_for(values):
                used.append(torch.get_num_threads())
        list(
            run_tasks(
                samples.classifier("icon"), samples.benchmark(), record=lambda _: used.append(torch.get_num_threads())
            )
        )
        assert (used[:3], set(used[3:]), torch.get_num_threads()) == ([1, 2, 3], {1}, 3)
    finally:
        torch.set_num_threads(1)


def test_the_kept_folder_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(keeping, "MOST_BYTES_KEPT", 300)
    keeping.kept_path("").mkdir(parents=True)
    for age, name in enumerate("abcd"):
        keeping.kept_path(name).write_bytes(bytes(100))
        os.utime(keeping.kept_path(name), (age, age))
    keeping.kept_path("a")
    keeping.make_room_beside(keeping.kept_path("d"))
    assert sorted(path.name for path in keeping.kept_path("").iterdir()) == ["a", "c", "d"]
