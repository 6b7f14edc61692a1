import contextlib
import functools
import gc
import hashlib
import http.server
import json
import os
import shutil
import threading
import zlib
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # before anything imports the hub's client

import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

import samples
from icon_core.methods import BUILT_IN, METHODS
from icon_core.optimisation import Fitting
from icon_pipeline import commands, environment, options
from icon_pipeline.backbones import loading
from icon_pipeline.encode import runtimes

settings.register_profile(
    "icon", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("icon")
torch.set_num_threads(1)  # tensors this small are slower on several
os.environ["OMP_NUM_THREADS"] = "1"


open_clip.get_tokenizer = functools.cache(open_clip.get_tokenizer)  # each takes as long as a whole small extraction


def loading_once(load):
    """A model in a folder is loaded once for each content of that folder."""
    loaded = {}

    def remembering(request):
        folder = Path(request.name.removeprefix("local-dir:"))
        if request.weights or not folder.is_dir() or folder.name not in ("tiny-clip", "clip0", "model"):
            return load(request)
        files = tuple(zlib.crc32(path.read_bytes()) for path in sorted(folder.iterdir()))
        key = request, files, folder.resolve() if load.__name__ == "load_hf" else None
        if key not in loaded:
            loaded[key] = load(request)
        return loaded[key]

    return remembering


loading.LIBRARIES.update({name: loading_once(load) for name, load in loading.LIBRARIES.items()})
os.fsync = lambda file: None  # no test cuts the power
with contextlib.suppress(ImportError, AttributeError):  # PyTorch would list its operators anew for every graph
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("downloads") and not os.environ.get("ICON_TEST_DOWNLOADS"):
        pytest.skip("ICON_TEST_DOWNLOADS is not set")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(autouse=True)
def brief_training(request, monkeypatch):
    """The pipeline's tests need a network, and not a good one. The core's and those on real data have the defaults."""
    if request.path.parent.name == "pipeline" and "real_data" not in request.fixturenames:
        for method, changes in samples.BRIEF.items():
            monkeypatch.setattr(METHODS[method], "defaults", METHODS[method].defaults.model_copy(update=changes))
        monkeypatch.setattr("icon_pipeline.encode.tuning.FEWEST_STEPS", 10)


@pytest.fixture(autouse=True)
def graphs_only_where_tested(request, monkeypatch):
    """Building one takes longer than most tests. int8 has no other way."""
    if not request.node.get_closest_marker("graphs"):
        monkeypatch.setattr(runtimes, "fastest_runtime", lambda precision: "onnxruntime" * ("int8" in precision))


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Whoever runs the tests, no phrase that they look for is split by a wrapped line."""
    monkeypatch.setenv("COLUMNS", "1000")


@pytest.fixture(autouse=True)
def no_plugins_left():
    yield
    options.LOADED.clear()
    for name in METHODS.keys() - set(BUILT_IN):
        del METHODS[name]


class Program:
    """Runs `icon` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, expected, arguments):
        self.capsys.readouterr()
        words = list(map(str, arguments))
        for flag in ("--dataset", "--backbone", "--out", "--precision", "--device", "--chunk-size"):
            while words[:1] == ["extract"] and words.count(flag) > 1:  # a test overrules those of the fixture
                del words[words.index(flag) : words.index(flag) + 2]
        status = commands.run(words)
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


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return samples.write_tiny_siglip(tmp_path_factory.mktemp("siglip") / "model")


@pytest.fixture(scope="session")
def prebuilt(tmp_path_factory):
    """Copies into the test's folder what a function writes. Each function runs once, in a folder of its own."""

    @functools.cache
    def folder_of(build, *arguments):
        with contextlib.chdir(folder := tmp_path_factory.mktemp(build.__name__)):
            build(*arguments)
        return folder

    return lambda *recipe: shutil.copytree(folder_of(*recipe), ".", dirs_exist_ok=True)


def write_model(*extract):
    samples.write_photos()
    samples.run(*extract)
    samples.run("train", "--cache", "photos.zarr", "--tasks", 2, "--out", "run")
    samples.run("export", "run", "--out", "model.icon")


@pytest.fixture
def photos(prebuilt):
    prebuilt(samples.write_photos)
    return Path("photos")


@pytest.fixture
def extract(photos, clip):
    """The arguments that make `photos.zarr`."""
    options = "--out photos.zarr --precision fp32 --device cpu --chunk-size 8"
    return ["extract", "--dataset", photos, "--backbone", clip, *options.split()]


@pytest.fixture
def model(prebuilt, extract):
    prebuilt(write_model, *extract)
    return Path("model.icon")


@pytest.fixture
def cache(prebuilt):
    prebuilt(samples.write_cache)
    return Path("blobs.zarr")


@pytest.fixture
def make_cache(icon):
    def make(arrays, name="blobs", flags=()):
        np.savez(f"{name}.npz", **arrays)
        icon("import", f"{name}.npz", "--out", f"{name}.zarr", *flags)
        return Path(f"{name}.zarr")

    return make


@pytest.fixture
def interrupt_tuning(monkeypatch):
    """Stops the `at`th tuning step from now, and gives a list that collects the number of each step begun."""

    def interrupt(at):
        step, steps = Fitting.step, []

        def interrupted_once(fitting, loss):
            steps.append(fitting.steps_done)
            if len(steps) == at:
                raise KeyboardInterrupt
            step(fitting, loss)

        monkeypatch.setattr(Fitting, "step", interrupted_once)
        monkeypatch.setattr("icon_pipeline.encode.tuning.SECONDS_BETWEEN_CHECKPOINTS", 0)
        return steps

    return interrupt


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, with the headers that the hub's client looks for."""

    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        if server.silent:
            server.closing.wait(30)
            return None
        if server.status or self.path not in server.files:
            self.send_response(server.status or 404)
            self.send_header("X-Error-Code", server.error_code if server.status else "EntryNotFound")
            self.end_headers()
            return None
        self.send_response(200)
        self.send_header("Content-Length", str(len(server.files[self.path])))
        self.send_header("ETag", hashlib.sha256(server.files[self.path]).hexdigest())
        self.send_header("X-Repo-Commit", Path(self.path).parent.parent.name)
        self.end_headers()
        return server.files[self.path]

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """On loopback. It also stands in for the hub."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.closing = {}, [], threading.Event()
    server.status, server.error_code, server.silent = None, "", False
    server.url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(environment, "HUB_PAUSE_SECONDS", 0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def real_data():
    if not Path(os.environ.get("ICON_TEST_DATA", ""), "features").is_dir():
        pytest.skip("ICON_TEST_DATA names no folder of real features")
    return Path(os.environ["ICON_TEST_DATA"]).resolve()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
