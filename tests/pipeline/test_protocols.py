"""The published protocols, and tables over several of them, through the commands."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import typer

from icon_pipeline import commands
from icon_pipeline.commands.flags import OF_SCENARIO
from icon_pipeline.runs import store
from icon_pipeline.runs.config import make_config
from samples import blobs, write_classes


@pytest.fixture
def hard(make_cache):
    return make_cache(blobs(classes=10, noise=1.8))


def test_a_base_task_with_increments_and_shots(icon, hard):
    flags = "--method ncm --first-task 4 --increment 3 --shots 2 --out run"
    results = icon.json("train", "--cache", hard, *flags.split())
    base, *later = results["accuracy_matrix"][-1]
    assert results["classes_seen"] == [4, 7, 10]
    assert list(icon.json("info", "run")["class_counts"].values()) == [40] * 4 + [2] * 6
    assert (results["base_accuracy"], results["novel_accuracy"]) == pytest.approx((base, np.mean(later)))
    assert results["harmonic_accuracy"] == pytest.approx(2 / (1 / base + 1 / np.mean(later)))


def test_protocols_compose_and_leave_the_test_rows(icon, hard):
    flags = "--increment 5 --imbalance 0.1 --blurry 0.3 --set tail=ordered --out run"
    results = icon.json("train", "--cache", hard, "--method", "lda", *flags.split())
    counts = sorted(icon.json("info", "run")["class_counts"].values())
    assert (counts[0], counts[-1], results["counts"]["totals"]) == (4, 40, [75, 75])
    assert icon.json("evaluate", "run")["check"]["differing"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--increment 5 --tasks 3", "makes 2 tasks"), ("--imbalance 0", "imbalance"), ("--blurry 1", "blurry")],
)
def test_bad_protocols(icon, hard, flags, cause):
    assert cause in icon.fails("train", "--cache", hard, *flags.split())


def test_a_ratio_is_taken_as_papers_write_it():
    assert make_config({"imbalance": 100}) == make_config({"imbalance": 0.01})


def test_orders_shuffle_the_domains(icon, clip):
    domains = ["art", "cartoon", "photo", "sketch"]
    for seed, domain in enumerate(domains):
        write_classes(Path("pacs", domain), 3, seed=10 * seed)
    icon("extract", "--dataset", "pacs", "--domains", "--backbone", clip, "--out", "pacs.zarr")
    (method,) = icon.json("compare", "--cache", "pacs.zarr", "--methods", "ncm", "--out", "table")["groups"][0][
        "methods"
    ]
    orders = {tuple(icon.json("evaluate", Path("table", run))["task_names"]) for run in method["runs"]}
    assert len(orders) > 1 and all(sorted(order) == domains for order in orders)


def test_one_table_over_caches_and_protocols(icon, hard, make_cache, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    plain = make_cache({key: array for key, array in blobs(10, seed=1).items() if "/" in key}, "plain")
    command = ["compare", "--cache", hard, "--cache", plain, "--methods", "lda,ncm,zero-shot", "--orders", 2]
    command += ["--protocol", "Halves:tasks=2", "--protocol", "Few:tasks=2:shots=1", "--out", "table"]
    groups = icon.json(*command)["groups"]
    assert [group["name"] for group in groups] == ["blobs, Halves", "blobs, Few", "plain, Halves", "plain, Few"]
    assert [len(group["methods"]) for group in groups] == [3, 3, 2, 2]
    for lda, ncm, *_ in (group["methods"] for group in groups):
        difference = ncm["last_accuracy"]["mean"] - lda["last_accuracy"]["mean"]
        assert ncm["difference"]["last_accuracy"]["mean"] == pytest.approx(difference)

    shown = icon(*command)
    assert max(map(len, shown.splitlines())) <= 80 and all(group["name"] in shown for group in groups)
    assert len(list(csv.DictReader(Path("table/comparison.csv").read_text().splitlines()))) == 10
    latex, best = Path("table/comparison.tex").read_text(), max(m["avg_accuracy"]["mean"] for m in groups[0]["methods"])
    assert r"\multicolumn{3}{c}{blobs, Few}" in latex and "Class means &" in latex
    assert re.search(rf"^[\w -]+ & \{{\\bfseries\\boldmath {best:.2f}", latex, re.M)
    icon("report", "table")
    assert "plain, Few" in Path("report.html").read_text()


def test_no_difference_across_protocols_and_no_times_across_devices(icon, hard, monkeypatch):
    command = "compare", "--cache", hard, "--orders", 1, "--tasks", 2, "--methods"
    assert "Seconds" in icon(*command, "ncm")
    monkeypatch.setattr(store, "device_name", lambda *_: "another")
    assert icon.json(*command, "ncm,ncm:shots=1")["groups"][0]["methods"][1]["difference"] is None
    assert "Seconds" not in icon(*command, "ncm,lda")


def test_a_report_names_runs_by_what_differs_and_shows_a_sweep(icon, hard, make_cache):
    other = make_cache(blobs(10, seed=1), "other")
    for out, cache, tasks in (("a", hard, 2), ("b", other, 5)):
        icon("train", "--cache", cache, "--method", "ncm", "--tasks", tasks, "--out", out)
    icon("sweep", "--cache", hard, "--method", "lda", "--grid", "shrinkage=0.125,0.5", "--jobs", 1, "--out", "sweep")
    icon("report", "a", "b", "sweep")
    page = Path("report.html").read_text()
    assert "ncm, blobs, tasks=2" in page and "ncm, other, tasks=5" in page and "0.125" in page


@pytest.mark.parametrize("name", typer.main.get_command(commands.app).commands)
def test_help_is_whole_in_80_columns(icon, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = icon(name, "--help")
    assert max(map(len, shown.splitlines())) <= 80 and "…" not in shown
    if name in ("train", "compare", "sweep"):
        assert all(f"--{key.replace('_', '-')} " in shown for key in OF_SCENARIO)
