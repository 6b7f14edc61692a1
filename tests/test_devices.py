"""Every method and command on a GPU: a pretended one always, and a real one where there is one."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import samples
from icon_core.classifier import Classifier, run_tasks
from icon_core.methods import BUILT_IN
from icon_pipeline import commands, open_cache
from icon_pipeline.encode import pixels
from icon_pipeline.encode.resolving import device_and_precision
from icon_pipeline.options import ExtractOptions
from pretended_gpu import WrongDevice, pretended_gpu

REAL = pytest.param("real", marks=pytest.mark.cuda)
COMMANDS = """
extract --dataset photos --backbone {clip} --out photos.zarr --views 1 --shifts blur --unlabelled new
extract --dataset photos --backbone {clip} --out tuned.zarr --fast --image-size 16 --adapt-classes all --merge-tokens 1
fit photos --out fitted.icon
train --cache photos.zarr --tasks 2 --out run --set min_steps=2
compare --cache photos.zarr --methods lda,coop --orders 1 --tasks 2 --set epochs=1
sweep --cache photos.zarr --method lda --grid shrinkage=0.1,0.2 --tasks 2 --jobs 1
stabilize run --out stable
evaluate run
export run --out model.icon
learn model.icon --dataset new --out grown.icon
learn grown.icon --name violet --out grown.icon
learn grown.icon --cache photos.zarr --sync --out grown.icon
edit grown.icon --rename pink=rose --out edited.icon
merge model.icon grown.icon --out merged.icon
evaluate grown.icon --cache photos.zarr
predict grown.icon photos/train --reject 0.05
explain grown.icon photos/test/red --out why.html
review photos.zarr --model model.icon --out review.html
report run --out report.html
"""


def on(kind):
    return nullcontext() if kind == "real" else pretended_gpu(kind)


def learn_and_answer(method):
    learner, data = samples.classifier(method, device=torch.device("cuda")), samples.benchmark()
    steps = list(run_tasks(learner, data))
    return learner, steps[-1], learner.probabilities(data.test_features)


@pytest.mark.parametrize("kind", ["cuda", REAL])
@pytest.mark.parametrize("method", BUILT_IN)
def test_every_method_learns_on_a_gpu_and_answers_alike_on_the_cpu(method, kind):
    with on(kind):
        learner, last, found = learn_and_answer(method)
        state = learner.state()
    assert last.predictions.correct[-1] >= 27
    on_cpu = samples.classifier(method)
    on_cpu.load_state(state, learner.tasks_learned)
    torch.testing.assert_close(on_cpu.probabilities(samples.benchmark().test_features), found, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["cuda", "mps", REAL])
def test_every_command_takes_the_gpu_unasked(icon, photos, kind, monkeypatch):
    clip = samples.write_tiny_clip(Path("own-clip"))  # the shared one is loaded once, and must stay on the CPU
    monkeypatch.setattr("icon_pipeline.cache.choosing.CANDIDATES", {clip: 1})
    monkeypatch.setattr("icon_pipeline.encode.tuning.FEWEST_STEPS", 2)
    monkeypatch.setattr("icon_pipeline.encode.tuning.FEWEST_TO_ADAPT", 8)
    samples.write_classes(Path("new"), 3, {"pink": (250, 120, 200)}, seed=500)
    lines = [line.split() for line in COMMANDS.format(clip=clip).strip().splitlines()]
    assert set(commands.PROGRAM.commands) - {line[0] for line in lines} == {"demo", "import", "info", "synthetic"}
    with on(kind) as gpu:
        for line in lines:
            before = gpu and gpu.operations
            icon(*line)
            if gpu and line[0] in ("extract", "fit", "predict", *["train", "learn", "evaluate"] * (kind == "cuda")):
                assert gpu.operations > before + 9 or line == ["evaluate", "run"], line
        assert device_and_precision(ExtractOptions(precision="int8")) == (samples.CPU, "int8")
    assert open_cache("photos.zarr").description.precision == "fp16"


def test_features_that_stay_on_the_cpu_are_caught(monkeypatch):
    monkeypatch.setattr(Classifier, "mapped", lambda self, features, with_map=True: features.float())
    with pretended_gpu("cuda"), pytest.raises(WrongDevice, match="mixes devices"):
        learn_and_answer("icon")


def test_a_result_that_is_not_brought_back_is_caught(icon, cache, monkeypatch):
    monkeypatch.setattr(Classifier, "top", lambda self, rows, among: self.scores(rows).topk(1))
    with pretended_gpu("cuda"), pytest.raises(WrongDevice, match="numpy"):
        icon("train", "--cache", cache, "--method", "ncm")


def test_a_constant_that_is_not_uploaded_is_caught(icon, extract, monkeypatch):
    def forgetful(self, preprocessing, device, made=pixels.Uploader.__init__):
        made(self, preprocessing, device)
        self.offset = self.offset.cpu()

    monkeypatch.setattr(pixels.Uploader, "__init__", forgetful)
    with pretended_gpu("cuda"), pytest.raises(WrongDevice, match="addcmul mixes"):
        icon(*extract, "--device", "cuda")


def test_statistics_on_mps_are_caught(icon, cache, monkeypatch):
    for module in ("runs.config", "runs.training", "model.state"):
        monkeypatch.setattr(f"icon_pipeline.{module}.learning_device", lambda device: device)
    with pretended_gpu("mps"), pytest.raises(WrongDevice, match="float64"):
        icon("train", "--cache", cache, "--method", "lda")
