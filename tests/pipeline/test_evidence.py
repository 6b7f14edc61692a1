"""A researcher's way from a plugin to a paper's table, and a colleague's from its folder to the same numbers."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest

from icon_core.methods import METHODS
from icon_pipeline.report import figures
from icon_pipeline.runs.sweep import Range, edges_reached
from samples import blobs

PLUGIN = """
import torch
from icon_core import Learner, Settings, register

class Own(Settings):
    kept: int = 3
    unit: bool = True
    draws: int = 0

@register("mine")
class Mine(Learner):
    defaults = Own()

    def __init__(self, settings, space):
        super().__init__(settings, space)
        self.register_buffer("means", torch.zeros(0, space.dimensions))

    def learn(self, task):
        torch.rand(self.settings.draws)
        for label in range(len(self.means), task.classes):
            rows = task.features[task.labels == label]
            self.means = torch.cat([self.means, rows[torch.randperm(len(rows))[: self.settings.kept]].mean(0)[None]])

    def score(self, features):
        return features @ (self.means / self.means.norm(dim=1, keepdim=True) if self.settings.unit else self.means).T
"""


@pytest.fixture
def on(make_cache):
    Path("mine.py").write_text(PLUGIN)
    return "--cache", make_cache(blobs(noise=1.8)), "--plugin", "mine.py"


def methods_of(result):
    return {method["method"]: method for method in result["groups"][0]["methods"]}


def test_from_a_plugin_through_two_sweeps_to_a_table_and_a_figure(icon, on):
    for method, grid in (("mine", "kept=1,30"), ("lda", "shrinkage=0.37,0.73")):
        shown = icon("sweep", *on, "--method", method, "--grid", grid, "--tasks", 2, "--jobs", 1, "--out", method)
        assert method == "lda" or "The best kept is at the upper edge of those tried, 30." in shown
    configs = "--config", "mine/best.toml", "--config", "lda/best.toml"
    flags = "--methods", "Ours & co=mine,lda,fecam", "--reference", "mine", "--columns", "last,last-difference"
    icon("compare", *on, *configs, *flags, "--out", "table")
    stored = json.loads(Path("table/comparison.json").read_text())
    used = {record["results"]["method"]: record for record in stored["records"].values()}
    shrinkage = tomllib.loads(Path("lda/best.toml").read_text())["shrinkage"]
    found = [used[name]["results"]["config"][key] for name, key in (("mine", "kept"), ("lda", "shrinkage"))]
    assert found == [30, shrinkage] and used["fecam"]["results"]["config"]["shrinkage"] == 0.8
    assert used["mine"]["plugin_file"] == "mine.py" and used["mine"]["header"]["recipe"]["code"]["plugin"]
    assert stored["command"].startswith("icon compare --cache blobs.zarr --plugin mine.py --config mine/best.toml")
    assert str(Path.cwd()) not in json.dumps(stored)

    latex = Path("table/comparison.tex").read_text()
    assert r"Method & Last & Last $-$ Ours \& co \\" in latex and "\nLDA & " in latex and r"mean $\pm$" in latex
    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table/comparison}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", paper], check=True, capture_output=True)

    shutil.move("table", "elsewhere")
    shutil.rmtree("runs")
    del METHODS["mine"]
    saved = icon.json("report", "elsewhere", "--figures", "figures", "--figure-format", "svg")["figures"]
    assert "Ours &amp; co" in Path(saved[0]).read_text() and "Bands" in Path(saved[0]).read_text()
    assert f"{methods_of(stored)['lda']['last_accuracy']['mean']:.2f} ±" in Path("report.html").read_text()
    assert "Add --plugin mine.py" in icon.fails("compare", "--repeat", "elsewhere", *on[:2])
    assert "agree with elsewhere exactly" in icon("compare", "--repeat", "elsewhere", *on)
    assert Path("runs/repeat-elsewhere/comparison.tex").read_text() == latex


def test_a_repeat_trains_afresh_and_says_why_it_differs(icon, on, make_cache):
    icon("compare", *on, "--methods", "mine,ncm", "--tasks", 1, "--orders", 1, "--out", "table")
    again = "compare", "--repeat", "table", *on
    assert icon.json(*again)["repeat"]["agrees"] and "Reusing" not in icon.err
    assert "Choose another --out" in icon.fails(*again, "--out", "table")
    assert "as it was" in icon.fails(*again, "--tasks", 2)
    Path("mine.py").write_text(PLUGIN.replace("return features @", "return -features @"))
    assert re.search("do not agree .* of mine. Not as it was then: the code of mine.", icon.run(3, again))
    other = make_cache(blobs(noise=3), "other")
    assert "the content of other.zarr" in icon.run(3, ("compare", "--repeat", "table", "--cache", other, *on[2:]))


def test_an_interval_needs_several_runs_and_is_as_wide_as_they_vary(icon, on):
    command = "compare", *on, "--methods", "mine,mine:draws=1", "--tasks", 1
    single = methods_of(icon.json(*command, "--orders", 1))["mine:draws=1"]["difference"]["last_accuracy"]
    assert single["interval"] is None and "no difference has an interval" in icon(*command, "--orders", 1)
    first, second = methods_of(icon.json(*command)).values()
    by_order = np.subtract(second["last_accuracy"]["values"], first["last_accuracy"]["values"])
    low, high = second["difference"]["last_accuracy"]["interval"]
    assert (high - low) / 2 >= 4.30 * by_order.std(ddof=1) / 3**0.5 > 0


def test_the_named_method_is_ablated(icon, on):
    command = "compare", *on, "--ablation", "--tasks", 1, "--orders", 1
    assert list(methods_of(icon.json(*command, "--methods", "mine,ncm"))) == ["mine", "mine:unit=false", "ncm"]
    assert list(methods_of(icon.json(*command, "--reference", "mine"))) == ["mine", "mine:unit=false"]
    assert "nothing to switch off" in icon.fails(*command, "--methods", "ncm")


def test_validation_and_test_share_no_plot_and_no_table(icon, on, monkeypatch):
    icon("sweep", *on, "--method", "mine", "--grid", "kept=1,30", "--tasks", 2, "--jobs", 1, "--out", "sweep")
    icon("train", *on, "--method", "lda", "--tasks", 2, "--out", "run")
    drawn, draw = {}, figures.accuracy_by_step
    monkeypatch.setattr(figures, "accuracy_by_step", lambda *given: drawn.update({given[1]: given[0]}) or draw(*given))
    icon("report", "sweep", "run")
    assert {rows: [name[:3] for name in curves] for rows, curves in drawn.items()} == {
        "validation": ["min"],
        "test": ["lda"],
    }
    tables = [one for one in re.findall(r"<table.*?</table>", Path("report.html").read_text(), re.S) if ">Run" in one]
    assert [("validation" in one, "mine" in one, "lda" in one) for one in tables] == [(1, 1, 0), (0, 0, 1)]


def test_nothing_that_is_given_twice_is_lost_unsaid(icon, on):
    for name, text in {"a": "tasks = 2", "b": 'method = "lda"', "c": "tasks = 3"}.items():
        Path(name).write_text(text)
    assert icon.json("train", *on, "--config", "a", "--config", "b")["config"].items() >= {
        ("tasks", 2),
        ("method", "lda"),
    }
    compare = "compare", *on, "--methods", "ncm"
    assert "a sets tasks to 2, and c to 3" in icon.fails(*compare, "--config", "a", "--config", "c")
    assert "b is for lda, which is not compared" in icon.fails(*compare, "--config", "b")
    assert "--methods is given twice" in icon.fails(*compare, "--methods", "lda")
    assert "--cache is given twice" in icon.fails("train", *on, *on[:2])
    assert "kept is given twice" in icon.fails("sweep", *on, "--grid", "kept=1", "--grid", "kept=2")
    assert "two columns" in icon.fails("extract", "--dataset", ".", "--column", "label=a", "--column", "label=b")
    icon("train", *on, "--method", "ncm", "--tasks", 2, "--tasks", 1, "--set", "seed=1", "--set", "seed=2")
    assert "--tasks is given twice, and only the last counts: 1" in icon.err and "2 overrules 1" in icon.err


@pytest.mark.parametrize(
    ("options", "best", "edge"),
    [
        ([0.1, 0.2, 0.5], [0.1], "lower"),
        ([0.1, 0.2, 0.5], [0.2], None),
        ([0.1, 0.2, 0.5], [0.5, 0.2], None),
        ([0.1, 1.0], [1.0], None),  # it can go no further
        (Range(1e-4, 0.5, True), [0.4], "upper"),
        (Range(1e-4, 0.5, True), [0.01], None),
    ],
)
def test_the_edge_of_a_sweep(options, best, edge):
    said = edges_reached(
        {"shrinkage": options}, [{"shrinkage": one} for one in best], {"method": "lda", "shrinkage": 0.1}
    )
    assert re.findall("lower|upper", "".join(said)) == [edge] * bool(edge)


def test_a_models_figures(icon, on):
    icon("train", *on, "--method", "ncm", "--tasks", 1, "--out", "run")
    icon("export", "run", "--out", "model.icon")
    plot, saved = icon.json("report", "model.icon", *on, "--figures", "figures")["figures"]
    assert plot.endswith("reliability.pdf")
    assert saved.endswith("model-confusion-matrix.pdf") and Path(saved).read_bytes().startswith(b"%PDF")
