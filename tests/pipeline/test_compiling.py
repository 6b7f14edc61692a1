"""On a processor without bf16, OpenVINO runs the same graphs in fp32."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from icon_core import IconError
from icon_pipeline import environment, open_cache
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.encode import encoder as compiling
from icon_pipeline.encode import resolving, runtimes
from icon_pipeline.encode.encoder import Encoder, fidelity_between, torch_compiled, when_to_compile
from icon_pipeline.encode.runtimes import graph_file
from samples import write_classes

CPU, RUNTIMES = torch.device("cpu"), {"bf16": "OpenVINO", "fp32": "ONNX Runtime"}
LEAST_COSINE = {"bf16": 0.99, "fp32": 0.99999}


@pytest.fixture(params=RUNTIMES)
def precision(request, monkeypatch):
    """Of a job that is large enough for another runtime, on a processor that suits both."""
    monkeypatch.setattr(compiling, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr("icon_pipeline.devices.cpu_has_bf16", lambda: True)
    monkeypatch.setattr(compiling, "FROM_ROWS_A_THREAD", 0)
    return request.param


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
    monkeypatch.setattr(resolving, "when_to_compile", lambda asked, device, rows: "if possible")
    assert icon.json(*extract, "--out", "new.zarr")["complete"]
    assert icon.err.count("Going on without it") == 1
    network = torch_compiled(torch.nn.ReLU(), required=False)
    assert [network(torch.tensor(value)).item() for value in (-1.0, 2.0)] == [0, 2]


@pytest.mark.parametrize(
    ("asked", "device", "rows", "expected"),
    [
        (None, "cpu", 7_999, "never"),
        (None, "cpu", 8_000, "for another runtime"),
        (None, "cuda", 8_000, "never"),
        (None, "cuda", 500_000, "if possible"),
        (False, "cpu", 500_000, "never"),
        (True, "cpu", 1, "always"),
    ],
)
def test_only_large_jobs_are_compiled_unasked(monkeypatch, asked, device, rows, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert when_to_compile(asked, torch.device(device), rows) == expected


def test_another_runtime_continues_a_cache_that_pytorch_began(icon, extract, precision, photos):
    job = *extract, "--precision", precision, "--inner"
    icon(*job, "--no-compile")
    assert RUNTIMES[precision] not in icon.err
    before = rows_of("photos.zarr")
    write_classes(photos / "train", 4, {"pink": (250, 120, 200)})
    icon(*job)
    assert f"Compiling the backbone with {RUNTIMES[precision]}." in icon.err and "PyTorch" not in icon.err
    icon(*extract, "--inner", "--no-compile", "--out", "exact.zarr")
    grown = rows_of("photos.zarr")
    assert len(grown) > len(before) and all((grown == row).all(1).any() for row in before)
    assert fidelity_between(grown, rows_of("exact.zarr"), 32).min_cosine > LEAST_COSINE[precision]


def test_another_runtime_takes_the_batches_that_fill_every_core(clip, precision, two_threads):
    encoder = Encoder(backbone := load_backbone(clip), CPU, precision, merge_tokens=2, compiling="for another runtime")
    runtime, taken, size = encoder.runtime, [], backbone.preprocessing.size
    assert isinstance(runtime, {"bf16": runtimes.Bf16Network, "fp32": runtimes.Fp32Network}[precision])
    encoder.runtime = lambda inputs: taken.append(len(inputs)) or runtime(inputs)
    images = list(np.random.default_rng(0).integers(256, size=(6, size, size, 3), dtype=np.uint8) // 4)
    images = [image + np.uint8(36 * number) for number, image in enumerate(images)]
    found = torch.cat([encoder(images[:5]), encoder(images[5:])])
    exact = Encoder(backbone, CPU, merge_tokens=2)(images)
    assert taken == [5] and torch.cdist(found, exact).argmin(1).tolist() == list(range(6))
    assert fidelity_between(found, exact).min_cosine > LEAST_COSINE[precision]
    encoder.fidelity(images[:1])
    assert taken == [5, 1]  # the sample is smaller than the cores of a large machine


def no_graph(network, example, any_batch=False):
    return nullcontext("nothing.onnx")


def another_graph(network, example, any_batch=False):
    other = torch.nn.Sequential(torch.nn.Conv2d(3, 16 + 32, example.shape[-1]), torch.nn.Flatten())
    return graph_file(other, example, any_batch)


@pytest.mark.parametrize(
    ("graph", "said"),
    [(None, "pip install not_installed"), (no_graph, "Could not compile"), (another_graph, "cosine of only")],
)
def test_without_a_sound_runtime_pytorch_does_the_job(icon, extract, precision, monkeypatch, graph, said):
    extra = {"bf16": "openvino", "fp32": "onnx"}[precision]
    if graph:
        monkeypatch.setattr(runtimes, "graph_file", graph)
    else:
        monkeypatch.setitem(environment.EXTRAS, extra, ["not_installed"])
    icon(*extract, "--precision", precision)
    assert icon.err.count(said) == 1
    icon(*extract, "--precision", precision, "--no-compile", "--out", "plain.zarr")
    assert torch.equal(rows_of("photos.zarr"), rows_of("plain.zarr"))


def test_the_inner_blocks_do_not_hide_that_a_runtime_gets_the_own_feature_wrong(clip):
    backbone, signs = load_backbone(clip).joining((1, 2)), torch.tensor([-1] * 16 + [1] * 64)

    def build(vit, example):
        return lambda images: signs * vit(images)

    with pytest.raises(IconError, match="cosine of only -1"):  # of the whole row it is 1/3
        compiling._checked("it", build, backbone.vit, backbone, least_cosine=0.3)


def test_no_runtime_is_used_on_a_processor_that_it_does_not_suit(clip, precision, monkeypatch):
    monkeypatch.setattr(compiling, "cpu_has_bf16", lambda: False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    encoder = Encoder(load_backbone(clip), CPU, precision, compiling="for another runtime")
    assert encoder.runtime is None
    assert precision != "bf16" or encoder.network.blocks[0].qkv.weight.dtype == torch.bfloat16


def test_openvinos_usage_statistics_are_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    program = "from icon_pipeline.encode.runtimes import quiet_openvino; quiet_openvino().Core()"
    plain, quiet = (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        for code in ("import openvino", program)
    )
    assert "it was imported" in plain.stderr and quiet.returncode == 0, quiet.stderr


def test_onnx_runtime_keeps_no_device_id_and_no_events(tmp_path, monkeypatch):
    (home := tmp_path / "empty home").mkdir()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(home))
    program = (
        "import os, sys, icon_pipeline\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1' and 'onnxruntime' not in sys.modules\n"  # or it would send
        "import onnxruntime.datasets as examples\n"
        "onnxruntime = sys.modules['onnxruntime']\n"
        "onnxruntime.InferenceSession(examples.get_example('sigmoid.onnx'))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not [path for path in home.rglob("*") if "onnxruntime" in path.name]
