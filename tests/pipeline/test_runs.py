import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icon_core.methods.baselines.closed_form import Lda
from icon_core.methods.baselines.networks import Replay
from icon_pipeline.runs.store import Run
from samples import blobs, scores_of


def test_evaluate_reports_the_latest_run(icon, cache):
    trained = icon.json("train", "--cache", cache, "--tasks", 3, "--first-task", 3, "--tensorboard")
    results = icon.json("evaluate")
    assert results.items() >= trained.items()
    assert results["counts"]["totals"] == [45, 30, 15]
    assert results["check"] == {"rows": 90, "differing": 0}
    assert results["last_accuracy"] > 95
    assert f"Last {results['last_accuracy']:.2f}" in icon("evaluate")
    log = [json.loads(line) for line in Path(results["run"], "log.jsonl").read_text().splitlines()]
    assert [entry["accuracy"] for entry in log if entry["stage"] == "evaluation"] == results["step_accuracies"]
    board = EventAccumulator(f"{results['run']}/tensorboard").Reload()
    assert [event.value for event in board.Scalars("evaluation/accuracy")] == pytest.approx(results["step_accuracies"])


def test_an_interrupted_run_resumes_to_the_same_result(icon, cache, monkeypatch):
    command, save = ("train", "--cache", cache, "--tasks", 3, "--out"), Run.save
    expected = icon.json(*command, "calm")

    def interrupted(run, model, history):
        if history.steps_done == 2:
            raise KeyboardInterrupt
        save(run, model, history)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", interrupted)
        icon.run(130, [*command, "rough"])
    assert "stopped after task 1 of 3" in icon.fails("evaluate")
    assert "stopped after task 1 of 3" in icon.fails("export", "rough/checkpoint.safetensors", "--out", "model")
    assert scores_of(icon.json(*command, "rough")) == scores_of(expected)
    calm, rough = ([entry.get("loss") for entry in Run(Path(name)).log()] for name in ("calm", "rough"))
    assert calm == rough


def test_a_nan_loss_keeps_the_last_good_checkpoint(icon, cache, monkeypatch):
    score = Replay.score
    monkeypatch.setattr(Replay, "score", lambda self, x: score(self, x) * (float("nan") if len(self.output) > 4 else 1))
    message = icon.fails("train", "--cache", cache, "--method", "replay", "--tasks", 3, "--out", "run")
    assert "Task 3: The train loss became nan at step 1" in message
    assert Run(Path("run")).history().steps_done == 2


def test_config_file_flags_and_set_in_that_order(icon, cache):
    Path("c.toml").write_bytes(b'\xef\xbb\xbfmethod = "lda"\r\ntasks = 6\r\nseed = 1\r\nshrinkage = 0.5\r\n')
    flags = "--config", "c.toml", "--tasks", 2, "--seed", 2, "--set", "seed=3"
    config = icon.json("train", "--cache", cache, *flags)["config"]
    assert [config[key] for key in ("method", "shrinkage", "tasks", "seed")] == ["lda", 0.5, 2, 3]


def test_listed_classes_and_uneven_tasks(icon, cache):
    flags = "--method", "ncm", "--classes", "5,0-2", "--set", "task_sizes=1,3"
    assert icon.json("train", "--cache", cache, *flags)["task_classes"] == [["5"], ["0", "1", "2"]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set kl_wieght=1", "Did you mean 'kl_weight'?"),
        ("--set columns=5", "belongs to: ranpac"),
        ("--set lr=-1", "lr = -1"),
        ("--set lr=nan", "finite"),
        ("--set lr", "KEY=VALUE"),
        ("--set task_sizes=2,2", "add up to 4"),
        ("--method ranpak", "Did you mean 'ranpac'?"),
        ("--tasks 7", "there are 6"),
        ("--tasks 0", "tasks = 0"),
        ("--tasks many", "--tasks"),
        ("--classes 1,1", "twice"),
        ("--classes 0-999999999", "Unknown class '6'"),
        ("--order continual-clip", "CIFAR-100"),
        ("--device cuda:99", "cannot use the GPU"),
        ("--config none.toml", "no file"),
    ],
)
def test_mistakes_are_named_and_leave_no_run(icon, cache, flags, cause):
    assert cause in icon.fails("train", "--cache", cache, "--out", "run", *flags.split())
    assert not Path("run").exists()


def test_a_class_missing_from_the_test_split(icon, make_cache):
    cache = make_cache(blobs(3, test=[0, 5, 5]))
    icon("train", "--cache", cache, "--method", "lda", "--order", "listed")
    results = icon.json("evaluate")
    assert (results["step_accuracies"], results["per_class"]["0"]["recall"]) == ([None, 100, 100], None)
    assert "no test rows" in icon("evaluate")
    icon("report")


def test_a_changed_cache_is_refused_and_a_moved_one_is_not(icon, cache, make_cache):
    command = "train", "--cache", cache, "--method", "lda", "--out", "run"
    icon(*command)
    assert "shrinkage: None → 0.5" in icon.fails(*command, "--set", "shrinkage=0.5")
    shutil.move(cache, "moved.zarr")
    assert "--cache" in icon.fails("evaluate")
    icon("evaluate", "--cache", "moved.zarr")
    make_cache(blobs(seed=1))
    assert "has changed" in icon.fails("evaluate")
    assert "has changed" in icon.fails(*command)


def test_evaluate_really_scores_the_model(icon, cache, monkeypatch):
    icon("train", "--cache", cache, "--method", "lda")
    score = Lda.score
    monkeypatch.setattr(Lda, "score", lambda self, features: -score(self, features))
    assert "Train again" in icon.fails("evaluate")
