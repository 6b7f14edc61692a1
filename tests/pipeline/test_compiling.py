"""The kept graphs, and `torch.compile`. On a processor without bf16, OpenVINO runs its graphs in fp32."""

import os
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from icon_pipeline import open_cache
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.encode import resolving, runtimes
from icon_pipeline.encode.encoder import Encoder, torch_compiled, when_to_compile
from icon_pipeline.encode.runtimes import fidelity_between
from icon_pipeline.model import state as models
from samples import CPU, write_classes

pytestmark = pytest.mark.graphs
LEAST_COSINE = {"bf16": 0.99, "fp32": 0.99999}
BUILDING = "Building the backbone's graph"


@pytest.fixture(params=["bf16 openvino", "fp32 onnxruntime"])
def precision(request, monkeypatch):
    precision, runtime = request.param.split()
    if not find_spec(runtime):
        pytest.skip("OpenVINO is installed on x86 alone")
    monkeypatch.setattr(runtimes, "fastest_runtime", lambda precision: runtime)
    monkeypatch.setattr("icon_pipeline.devices.cpu_has_bf16", lambda: True)
    return precision


def rows_of(name):
    return torch.from_numpy(open_cache(name).load("train").features)


def test_a_compiled_backbone_serves_batch_after_batch(icon, extract, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # which needs no C compiler
    icon(*extract, "--no-compile", "--out", "plain.zarr")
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
        (None, "cpu", 1, "to a graph"),
        (None, "mps", 500_000, "never"),
        (None, "cuda", 8_000, "never"),
        (None, "cuda", 500_000, "if possible"),
        (False, "cpu", 500_000, "never"),
        (True, "cpu", 1, "always"),
    ],
)
def test_what_is_compiled_unasked(asked, device, rows, expected):
    assert when_to_compile(asked, torch.device(device), rows) == expected


@pytest.mark.parametrize("has_bf16", [False, True])
def test_the_runtime_follows_from_the_processor(monkeypatch, has_bf16):
    expected = ["onnxruntime", "openvino" if has_bf16 else None, "onnxruntime"]
    monkeypatch.setattr(runtimes, "cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    assert list(map(runtimes.fastest_runtime, ("fp32", "bf16", "int8"))) == expected


def test_a_graph_continues_a_cache_that_pytorch_began_and_is_kept(icon, extract, precision, photos, clip, two_threads):
    job = *extract, "--precision", precision, "--merge-tokens", 2
    icon(*job, "--no-compile")
    assert BUILDING not in icon.err
    before = rows_of("photos.zarr")
    write_classes(photos / "train", 5, {"pink": (250, 120, 200)})
    icon(*job)
    assert BUILDING in icon.err and "PyTorch" not in icon.err and "failed its check" not in icon.err
    icon(*job, "--precision", "fp32", "--no-compile", "--out", "exact.zarr")
    grown = rows_of("photos.zarr")
    assert len(grown) > len(before) and all((grown == row).all(1).any() for row in before)
    assert fidelity_between(grown, rows_of("exact.zarr"), 32).min_cosine > LEAST_COSINE[precision]

    kept = Encoder.described(open_cache("photos.zarr").description, pytest.fail, CPU)
    images = [np.full((32, 32, 3), 36 * number, np.uint8) for number in range(7)]
    found = torch.cat([kept(images[:1]), kept(images[1:6]), kept(images[6:])])
    exact = Encoder(load_backbone(clip).joining((2,)), CPU, merge_tokens=2)(images)
    assert fidelity_between(found, exact, 32).min_cosine > LEAST_COSINE[precision]
    assert torch.cdist(found, exact).argmin(1).tolist() == list(range(7))


@pytest.mark.parametrize("precision", ["bf16 openvino"], indirect=True)
def test_wrong_features_of_a_kept_graph_never_reach_a_cache(icon, extract, precision, photos, monkeypatch):
    icon(*extract, "--precision", precision)
    monkeypatch.setattr(runtimes, "_inferred", lambda *given, right=runtimes._inferred: right(*given).roll(1, 1))
    write_classes(photos / "train", 5, {"pink": (250, 120, 200)})
    icon(*extract, "--precision", precision)
    assert "failed its check" in icon.err
    icon(*extract, "--precision", "fp32", "--no-compile", "--out", "exact.zarr")
    assert fidelity_between(rows_of("photos.zarr"), rows_of("exact.zarr"), 32).min_cosine > LEAST_COSINE[precision]


def test_a_convolutional_network_runs_as_a_graph_too():
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    backbone = load_backbone("timm:test_resnet", Path("weights.pth"), 64)
    images = list(np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8))
    encoder = Encoder(backbone, CPU, compiling="to a graph")
    assert isinstance(encoder.network, runtimes.Graph)
    torch.testing.assert_close(encoder(images), Encoder(backbone, CPU)(images), atol=1e-4, rtol=1e-3)


def test_predict_loads_the_library_only_to_build_the_graph(icon, model, monkeypatch):
    shutil.rmtree(".cache", ignore_errors=True)
    loads, load = [], models.load_described_backbone
    monkeypatch.setattr(models, "load_described_backbone", lambda *given: loads.append(1) or load(*given))
    first, second = (icon.json("predict", model, "photos/test") for _ in range(2))
    assert first == second and len(loads) == 1
    (graph,) = Path(".cache").rglob("graph.onnx")
    graph.write_text("damaged")
    assert "Delete that folder" in icon.fails("predict", model, "photos/test")


@pytest.mark.parametrize("precision", ["bf16 openvino"], indirect=True)
def test_one_image_is_answered_in_fp32_from_the_same_graph(icon, extract, precision, photos):
    icon(*extract, "--precision", precision)
    icon("train", "--cache", "photos.zarr", "--tasks", 1, "--out", "run")
    many = icon.json("predict", "run", photos / "test")
    assert "in bf16" in icon.err
    (one,) = icon.json("predict", "run", many[0]["path"])
    assert "in fp32" in icon.err and BUILDING not in icon.err and one["label"] == many[0]["label"]


def failing(network, *arguments, **options):
    raise RuntimeError("no such operator")


def negating_the_own_feature(network, *arguments, exported=runtimes.exported, **options):
    """The inner part is as it should be, and must not hide that."""
    signs = torch.nn.Linear(48, 48, bias=False)
    signs.weight.data = torch.tensor([-1.0] * 16 + [1.0] * 32).diag()
    return exported(torch.nn.Sequential(network, signs), *arguments, **options)


@pytest.mark.parametrize(("export", "said"), [(failing, "no such operator"), (negating_the_own_feature, "only -1")])
def test_without_a_sound_graph_pytorch_does_the_job(icon, extract, monkeypatch, export, said):
    monkeypatch.setattr(runtimes, "exported", export)
    icon(*extract)
    assert icon.err.count(said) == 1 and not list(Path(".cache").rglob("graph.onnx"))
    icon(*extract, "--no-compile", "--out", "plain.zarr")
    assert torch.equal(rows_of("photos.zarr"), rows_of("plain.zarr"))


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
