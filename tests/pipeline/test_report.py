import csv
import html
import io
import re
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from icon_pipeline.operations.evaluation import ByClass
from icon_pipeline.report import figures
from icon_pipeline.report.page import confusion_matrix
from icon_pipeline.report.tables import Table, as_csv, as_latex, as_markdown
from samples import AWKWARD_NAMES, blobs


def test_a_run_with_awkward_names(icon, make_cache):
    cache = make_cache(blobs(noise=2) | {"class_names": AWKWARD_NAMES})
    icon("train", "--cache", cache, "--tasks", 3)
    shown = icon("evaluate")
    assert all(name in shown for name in AWKWARD_NAMES[:5]) and "\x1b" not in shown
    saved = icon.json("report", "--without-kl", "--figures", "figures")["figures"]
    page = Path("report.html").read_text()
    assert all(html.escape(name) in page for name in AWKWARD_NAMES) and "<b>" not in page
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert "<script" not in page
    for title in ("Accuracy by step", "PTA against ATA", "Accuracy matrix", "Forgetting by task", "Training loss"):
        assert f'alt="{title}' in page
    assert len(saved) == 10 and all(Path(path).read_bytes().startswith(b"%PDF") for path in saved)


def test_a_comparison_without_its_cache(icon, cache):
    icon("compare", "--cache", cache, "--methods", "ncm,lda", "--orders", 2, "--tasks", 1, "--out", "table")
    shutil.rmtree(cache)
    icon("report", "table", "--out", "table.html")
    assert "Last − ncm" in Path("table.html").read_text()


@matplotlib.rc_context(figures.STYLE)
def test_names_stay_text_in_plots():
    curve = [2], np.ones((1, 1)), False
    figure = figures.accuracy_by_step(dict.fromkeys(["$a_1$", r"$\nonsense$", "_hidden"], curve))
    drawing = figures.render(figure, "svg").decode()
    assert drawing.count('xlink:href="#DejaVuSans-') > 0 and "Oblique" not in drawing
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["$a_1$", r"$\nonsense$", "_hidden"]


def test_names_stay_text_in_tables():
    grid = Table(["Name"], {"": [[name] for name in AWKWARD_NAMES[:5]]})
    assert as_latex(grid).splitlines()[5:10] == [
        r"\textless{}b\textgreater{}x\textless{}/b\textgreater{} \\",
        r"{[}red{]} \\",
        r"\$a\_1\$ \\",
        r"=1+1 \\",
        r"50\% \& \textbackslash{}more \\",
    ]
    assert r"| \<b\>x\</b\> |" in as_markdown(grid)
    text = as_csv([{"label": label, "number": -1.5} for label in ("=1+1", "@x", "-1", 'a,"b')])
    assert list(csv.reader(text.splitlines()))[1:] == [[label, "-1.5"] for label in ("'=1+1", "'@x", "-1", 'a,"b')]


def test_no_table_or_figure_lets_the_default_pass_for_the_papers_method(icon, cache):
    flags = "--methods icon,icon-paper:kl_weight=0 --orders 1 --tasks 2 --set min_steps=1 --set head_width=8 --out t"
    printed = icon("compare", "--cache", cache, *flags.split())
    icon("report", "t", "--figures", "figures", "--figure-format", "svg")
    written = "t/comparison.md", "t/comparison.tex", "report.html", "figures/accuracy-by-step.svg"
    for text in (printed, *(Path(file).read_text() for file in written)):
        assert text.count("ICON as published") == len(re.findall(r"\bICON\b", text)) > 0


@pytest.mark.parametrize("name", ["a\r=1+1.png", "a\n=1+1.png", "a;=1+1.png", "a\t=1+1.png"])
def test_no_name_splits_a_row_or_a_cell(name):
    text = as_csv([{"path": name, "rank": 1}])
    assert text == f'path,rank\n"{name}",1\n'
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["path", "rank"], [name, "1"]]


def test_a_note_under_a_markdown_table_stays_text():
    text = as_markdown(Table(["Method"], {"": [["icon"]]}, notes=["# <img src=x>: ![a](b)"]))
    assert text.endswith("\n\n\\# \\<img src=x\\>: ![a\\](b)\n")


def test_every_curve_has_its_band_and_no_axis_passes_100():
    curve = [2, 4], np.array([[100.0, 90], [80, 100]]), False
    for count, bands in ((3, 3), (8, 8)):
        (axes,) = figures.accuracy_by_step(dict.fromkeys("abcdefgh"[:count], curve)).axes
        assert len(axes.collections) == bands and axes.get_ylim()[1] <= 100


def test_a_confusion_matrix_of_many_classes_has_the_most_confused():
    names = [str(label) for label in range(30)]
    matrix = confusion_matrix(ByClass.of(names, names * 2 + ["29"], [*names, *names[1:], "0", "0"]))
    assert matrix.names[:2] == ["29", "0"] and matrix.counts[0][:2] == [1, 2] and len(matrix.names) == 20
    assert [sum(row) for row in matrix.counts] == [3] + [2] * 19 and matrix.counts[-1][-1] == 1


def test_a_report_opens_with_what_was_forgotten_and_what_was_not_tested(icon, make_cache):
    arrays = blobs(noise=2) | {"class_names": list("abcdef")}
    tested = arrays["test/labels"] != 5
    cache = make_cache(arrays | {key: arrays[key][tested] for key in ("test/features", "test/labels")})
    results = icon.json("train", "--cache", cache, "--method", "ncm", "--tasks", 3, "--order", "listed")
    icon("report")
    (verdict,) = re.findall(r'<p class="verdict">(.*)</p>', Path("report.html").read_text())
    lost, task = max((points, task) for task, points in enumerate(results["forgetting_by_task"]))
    assert (
        lost > 0
        and f"task {task + 1} ({', '.join(results['task_classes'][task])}) lost the most, {lost:.1f}." in verdict
    )
    assert verdict.startswith(f"It labels {results['last_accuracy']:.1f}% of 75") and verdict.endswith(
        "f has no test images."
    )


@matplotlib.rc_context(figures.STYLE)
def test_bars_have_their_values_and_classes():
    (axes,) = figures.forgetting_by_task([2.54, None], ["a, b", "c", "d"]).axes
    assert [text.get_text() for text in (*axes.texts, *axes.get_yticklabels())] == ["2.5", "", "1: a, b", "2: c"]
