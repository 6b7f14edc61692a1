"""On a processor without bf16, OpenVINO runs the same graphs in fp32."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from icon_pipeline import open_cache
from icon_pipeline.backbones import load_backbone
from icon_pipeline.encoding import bf16, compiling
from icon_pipeline.encoding.compiling import when_to_compile
from icon_pipeline.encoding.cosines import fidelity_between
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.onnx_graphs import graph_file
from icon_pipeline.environment import extras
from icon_pipeline.ingest.extracting import beginning
from samples import write_classes

CPU, COMPILING = torch.device("cpu"), "Compiling the backbone with OpenVINO."


@pytest.fixture
def large_bf16_job(extract, monkeypatch):
    monkeypatch.setattr("icon_pipeline.encoding.precision._cpu_has_bf16", lambda: True)
    monkeypatch.setattr(compiling, "FROM_ROWS_A_THREAD", 1)
    return [*extract, "--precision", "auto"]


def rows_of(name):
    return torch.from_numpy(open_cache(name).load("train").features)


def test_a_compiled_backbone_serves_batch_after_batch(icon, extract, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # which needs no C compiler
    icon(*extract, "--out", "plain.zarr")
    icon(*extract, "--compile", "--batch-size", 4)
    found, expected = (open_cache(name).load("train").features for name in ("photos.zarr", "plain.zarr"))
    np.testing.assert_allclose(found, expected, atol=3e-3)


def test_compiling_falls_back_unless_it_was_asked_for(icon, extract, monkeypatch):
    def without_a_compiler(images):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda network: without_a_compiler)
    assert "C compiler" in icon.fails(*extract, "--compile")
    monkeypatch.setattr(beginning, "when_to_compile", lambda asked, device, rows: "if possible")
    assert icon.json(*extract)["complete"]
    assert icon.err.count("Going on without it") == 1


@pytest.mark.parametrize(
    ("asked", "device", "rows", "expected"),
    [
        (None, "cpu", 7_999, "never"),
        (None, "cpu", 8_000, "with OpenVINO"),
        (None, "cuda", 8_000, "never"),
        (None, "cuda", 500_000, "if possible"),
        (False, "cpu", 500_000, "never"),
        (True, "cpu", 1, "always"),
    ],
)
def test_only_large_jobs_are_compiled_unasked(monkeypatch, asked, device, rows, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert when_to_compile(asked, torch.device(device), rows) == expected


def test_openvino_continues_a_cache_that_pytorch_began(icon, extract, large_bf16_job, photos):
    icon(*large_bf16_job, "--inner", "--no-compile")
    assert "OpenVINO" not in icon.err
    before = rows_of("photos.zarr")
    write_classes(photos / "train", 4, {"pink": (250, 120, 200)})
    icon(*large_bf16_job, "--inner")
    assert COMPILING in icon.err and "PyTorch" not in icon.err
    icon(*extract, "--inner", "--out", "exact.zarr")
    grown = rows_of("photos.zarr")
    assert len(grown) > len(before) and all((grown == row).all(1).any() for row in before)
    assert fidelity_between(grown, rows_of("exact.zarr"), 32).min_cosine > 0.99


def test_openvino_merges_tokens_and_keeps_the_order_on_two_cores(clip, large_bf16_job, two_threads):
    encoder = Encoder(backbone := load_backbone(clip), CPU, "bf16", merge_tokens=2, compiling="with OpenVINO")
    assert isinstance(encoder.network, bf16.Bf16Network)
    size = backbone.preprocessing.size
    images = [
        np.full((size, size, 3), colour, np.uint8) for colour in np.random.default_rng(0).integers(256, size=(5, 3))
    ]
    found, exact = encoder(images), Encoder(backbone, CPU, merge_tokens=2)(images)
    assert torch.cdist(found, exact).argmin(1).tolist() == list(range(5))
    assert fidelity_between(found, exact).min_cosine > 0.99


def no_graph(network, example):
    return nullcontext("nothing.onnx")


def another_graph(network, example):
    return graph_file(torch.nn.Sequential(torch.nn.Conv2d(3, 16, example.shape[-1]), torch.nn.Flatten()), example)


@pytest.mark.parametrize(
    ("graph", "said"),
    [(None, "pip install not_installed"), (no_graph, "Could not compile"), (another_graph, "cosine of only")],
)
def test_without_a_sound_openvino_pytorch_does_the_job(icon, large_bf16_job, monkeypatch, graph, said):
    if graph:
        monkeypatch.setattr(bf16, "graph_file", graph)
    else:
        monkeypatch.setitem(extras.MODULES, "openvino", ["not_installed"])
    icon(*large_bf16_job)
    assert icon.err.count(said) == 1
    icon(*large_bf16_job, "--no-compile", "--out", "plain.zarr")
    assert torch.equal(rows_of("photos.zarr"), rows_of("plain.zarr"))


def test_a_processor_without_bf16_does_not_pretend(clip, monkeypatch):
    monkeypatch.setattr("icon_pipeline.encoding.precision._cpu_has_bf16", lambda: False)
    network = Encoder(load_backbone(clip), CPU, "bf16", compiling="with OpenVINO").network
    assert network.blocks[0].qkv.weight.dtype == torch.bfloat16


def test_openvinos_usage_statistics_are_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    program = "from icon_pipeline.encoding.bf16 import quiet_openvino; quiet_openvino().Core()"
    plain, quiet = (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        for code in ("import openvino", program)
    )
    assert "it was imported" in plain.stderr and quiet.returncode == 0, quiet.stderr
