import csv
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from icon_pipeline.experiments.comparison import ABLATIONS
from icon_pipeline.runs import training
from samples import blobs, small_settings

SMALL = [f"--set={key}={value}" for key, value in small_settings("icon").items()]


@pytest.fixture
def hard(make_cache):
    return make_cache(blobs(classes=10, noise=1.8))


def test_compare(icon, hard, monkeypatch):
    command = "compare", "--cache", hard, "--methods", "lda,joint,ncm", "--orders", 2, "--tasks", 2, "--out", "table"
    result = icon.json(*command)
    lda, joint, ncm = result["methods"]
    monkeypatch.setattr(training, "run_tasks", None)  # from here on, nothing may be trained
    runs = [icon.json("train", "--cache", hard, "--method", "ncm", "--tasks", 2, "--seed", s) for s in (1993, 1994)]
    assert ncm["avg_accuracy"]["std"] == pytest.approx(np.std([run["avg_accuracy"] for run in runs], ddof=1))
    for metric in ("avg_accuracy", "last_accuracy"):
        difference = ncm["difference"][metric]
        assert difference["mean"] == pytest.approx(ncm[metric]["mean"] - lda[metric]["mean"])
        assert difference["interval"][0] < difference["mean"] < difference["interval"][1]
    for text in (icon(*command), Path("table/comparison.md").read_text(), Path("table/comparison.tex").read_text()):
        assert text.index("ncm") < text.index("Upper bounds") < text.index("joint")
    rows = list(csv.DictReader(Path("table/comparison.csv").read_text().splitlines()))
    assert float(rows[-1]["last_accuracy"]) == joint["last_accuracy"]["mean"]


def test_a_tuned_config_leaves_the_other_methods_alone(icon, cache):
    Path("best.toml").write_text('method = "lda"\nshrinkage = 0.5\ntasks = 2')
    icon("compare", "--cache", cache, "--methods", "lda,fecam", "--orders", 1, "--config", "best.toml")
    fecam, lda = (json.loads(path.read_text())["config"] for path in sorted(Path("runs").glob("*/results.json")))
    assert (lda["shrinkage"], fecam["shrinkage"], fecam["tasks"]) == (0.5, 0.8, 2)


def test_every_ablation_runs_and_changes_the_model(icon, hard):
    tasks = "--tasks", 2, "--first-task", 9  # with equal tasks there would be no logits to adjust
    result = icon.json("compare", "--cache", hard, "--ablation", "--orders", 1, *tasks, *SMALL, "--out", "t")
    files = [Path("t", method["runs"][0], "results.json") for method in result["methods"]]
    errors = [json.loads(path.read_text())["calibration_error"] for path in files]
    same_as_default = [m["method"] for m, e in zip(result["methods"], errors, strict=True) if e == errors[0]]
    assert len(errors) == len(ABLATIONS) + 2
    assert same_as_default == ["icon", "icon:latent_dim=24"]  # these features have only 16 dimensions


def test_a_grid_never_opens_the_test_split(icon, hard):
    shutil.copytree(hard, "whole.zarr")
    shutil.rmtree(hard / "test")
    result = icon.json("sweep", "--cache", hard, "--method", "lda", "--grid", "shrinkage=0.01,0.5,1", "--jobs", 1)
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 3
    assert result["best"]["avg_accuracy"] == max(trial["avg_accuracy"] for trial in result["trials"])
    trained = icon.json("train", "--cache", "whole.zarr", "--config", result["config_file"])
    assert (trained["evaluated_on"], trained["config"]["shrinkage"]) == (
        "test",
        result["best"]["settings"]["shrinkage"],
    )


def test_a_search_prunes_and_does_not_depend_on_its_jobs(icon, hard):
    command = "sweep", "--cache", hard, "--trials", 6, "--tasks", 5, *SMALL
    serial, parallel = (icon.json(*command, "--jobs", jobs, "--out", f"jobs{jobs}") for jobs in (1, 2))
    assert [trial["state"] for trial in serial["trials"]] == ["complete"] * 2 + ["pruned"] * 4
    assert [trial["settings"] for trial in serial["trials"]] == [trial["settings"] for trial in parallel["trials"]]
    assert icon.json(*command, "--jobs", 1, "--out", "jobs1") == serial
    assert tomllib.loads(Path(serial["config_file"]).read_text()).items() >= serial["best"]["settings"].items()
    # Sharing statistics between trials changes nothing.
    alone = icon.json("train", "--cache", hard, "--config", serial["config_file"], "--validation", 0.2)
    assert alone["avg_accuracy"] == serial["best"]["avg_accuracy"]


def test_a_trial_that_diverges_fails_alone(icon, hard):
    flags = "--method", "finetune", "--tasks", 2, "--grid", "lr=0.01,1e6", "--set", "weight_decay=1", "--jobs", 1
    assert [trial["state"] for trial in icon.json("sweep", "--cache", hard, *flags)["trials"]] == ["complete", "failed"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--grid lrr=1,2", "'lr'"), ("--search lr=2:1", "LOW:HIGH"), ("--grid lr=1:2", "lists"), ("--method ncm", "vary")],
)
def test_bad_sweeps(icon, cache, flags, cause):
    assert cause in icon.fails("sweep", "--cache", cache, *flags.split())


def test_synthetic(icon):
    flags = [f"--set={pair}" for pair in ("points=200", "tasks=2", "min_steps=5", "epochs=1", "kl_epochs=1")]
    result = icon.json("synthetic", "--seeds", 2, *flags)
    assert result["with_kl"]["forgetting"]["values"] != result["without_kl"]["forgetting"]["values"]
    assert Path(result["figure"]).read_bytes().startswith(b"\x89PNG")
    assert "Cross RMSE" in icon("synthetic", "--seeds", 1, *flags)
