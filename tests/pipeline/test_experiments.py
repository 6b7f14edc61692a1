import csv
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from icon_core.methods.icon.paper import IconNetwork
from icon_core.statistics.mixtures import ClassMixtures
from icon_core.synthetic import SyntheticSettings, simulate
from icon_pipeline.runs import training
from icon_pipeline.runs.store import Run
from samples import CPU, blobs, small_settings

SMALL = [f"--set={key}={value}" for key, value in small_settings("icon").items()]


@pytest.fixture
def hard(make_cache):
    return make_cache(blobs(classes=10, noise=1.8))


def test_compare(icon, hard, monkeypatch):
    command = "compare", "--cache", hard, "--methods", "lda,joint,ncm", "--orders", 2, "--tasks", 2, "--out", "table"
    result = icon.json(*command)
    lda, joint, ncm = result["groups"][0]["methods"]
    monkeypatch.setattr(training, "run_tasks", None)  # from here on, nothing may be trained
    runs = [icon.json("train", "--cache", hard, "--method", "ncm", "--tasks", 2, "--seed", s) for s in (1993, 1994)]
    assert ncm["avg_accuracy"]["std"] == pytest.approx(np.std([run["avg_accuracy"] for run in runs], ddof=1))
    for metric in ("avg_accuracy", "last_accuracy"):
        difference = ncm["difference"][metric]
        assert difference["mean"] == pytest.approx(ncm[metric]["mean"] - lda[metric]["mean"])
        assert difference["interval"][0] < difference["mean"] < difference["interval"][1]
    for text in (
        icon(*command),
        Path("table/comparison.md").read_text(),
    ):
        assert text.index("ncm") < text.index("Not continual") < text.index("joint")
    latex = Path("table/comparison.tex").read_text()
    assert latex.index("Class means") < latex.index("Not continual") < latex.index("Joint")
    rows = list(csv.DictReader(Path("table/comparison.csv").read_text().splitlines()))
    assert float(rows[-1]["last_accuracy"]) == joint["last_accuracy"]["mean"]


def parts_of(run):
    """What a run of icon was made of, read from its log and its state."""
    learner, log = run.model(CPU).learner, run.log()
    network, weights = getattr(learner, "network", None), learner.fine_weights.weights
    return {
        "stages": {entry["stage"] for entry in log} & {"likelihood", "kl", "nce"},
        "scores": set(weights),
        "weights fitted": bool(len(learner.fine_weights.filled)),
        "network": network and (len(network.ata.gin.blocks), network.ata.latent_dim, type(network.head).__name__),
        "clusters": learner.mixtures.centres.shape[1],
        "exemplars": len(learner.memory),
        "input map": bool(learner.input_map.centre.any()),
    }


def test_every_ablation_removes_its_part_and_no_other(icon, make_cache, monkeypatch):
    replayed, priors, batches, learn = [], [], ClassMixtures.batches, IconNetwork.learn
    monkeypatch.setattr(ClassMixtures, "batches", lambda *arguments: replayed.append(True) or batches(*arguments))
    monkeypatch.setattr(IconNetwork, "learn", lambda *arguments: priors.append(arguments[-1]) or learn(*arguments))
    command = "compare", "--cache", make_cache(blobs(dimensions=32)), "--orders", 1, "--tasks", 2, *SMALL, "--out", "t"

    def parts(variant):
        replayed.clear(), priors.clear()
        (method,) = icon.json(*command, "--methods", variant)["groups"][0]["methods"]
        adjusted = any(prior is not None for prior in priors)
        return parts_of(Run(Path("t", method["runs"][0]))) | {"replay": bool(replayed), "adjusted": adjusted}

    default = parts("icon")
    scores = {"nce", "class_likelihood", "two_covariances", "nearest_centres", "class_mean", "zero_shot"}
    assert default == {
        **{"stages": {"likelihood", "kl", "nce"}, "scores": scores, "weights fitted": True},
        **{"network": (1, 32, "DotHead"), "clusters": 4, "exemplars": 0},
        **{"input map": True, "replay": True, "adjusted": True},
    }
    changes = {
        "icon:kl_weight=0": {"stages": {"likelihood", "nce"}},
        "icon:likelihood_epochs=0": {"stages": {"kl", "nce"}},
        "icon:flow_blocks=0:kl_weight=0": {"stages": {"nce"}, "network": (0, 32, "DotHead")},
        "icon:nce_head=false": {
            **{"stages": set(), "scores": scores - {"nce"}, "network": None, "replay": False, "adjusted": False}
        },
        "icon:likelihood_head=false": {"scores": scores - {"class_likelihood"}},
        "icon:centre_head=false": {"scores": scores - {"nearest_centres", "class_mean"}},
        "icon:statistical_replay=false:memory=2000": {"replay": False, "exemplars": 240},
        "icon:clusters=1": {"clusters": 1},
        "icon:similarity=cosine": {"network": (1, 32, "CosineHead")},
        "icon:latent_dim=24": {"network": (1, 24, "DotHead")},
        "icon:input_map=false": {"input map": False},
        "icon:adjust_logits=false": {"adjusted": False},
        "icon:fit_head_weights=false": {"weights fitted": False},
        "icon:memory=2000": {"exemplars": 240},
        "icon:zero_shot_head=false": {"scores": scores - {"zero_shot"}},
    }
    for variant, changed in changes.items():
        assert parts(variant) == default | changed, variant
    assert [method["method"] for method in icon.json(*command, "--ablation")["groups"][0]["methods"]] == [
        "icon",
        *changes,
    ]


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
    for arm, with_kl in (("without_kl", False), ("with_kl", True)):
        metrics = [simulate(SyntheticSettings(**result["settings"]), seed, with_kl).metrics for seed in (1, 2)]
        for name, spread in result[arm].items():
            values = [one[name] for one in metrics]
            assert spread["values"] == pytest.approx(values, rel=1e-5)
            assert (spread["mean"], spread["std"]) == pytest.approx((np.mean(values), np.std(values, ddof=1)), abs=1e-5)
        for one in metrics:
            assert one["forgetting"] == pytest.approx(one["ata_nats"] - one["pta_nats"], abs=1e-4)
    assert Path(result["figure"]).read_bytes().startswith(b"\x89PNG")
    assert "Cross RMSE" in icon("synthetic", "--seeds", 1, *flags)
