"""The figures of a report. None of them reads a name as mathtext."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from icon_core.learner import LogEntry
from icon_core.metrics import Breakdown
from icon_pipeline.environment import printable
from icon_pipeline.io import write_file

Clouds = dict[int, tuple[NDArray[Any], NDArray[Any]]]
"""Task → its PTA and its ATA points, each (points, 2)."""

PTA_COLOUR = "#1f6fb4"
ATA_COLOUR = "#d9482b"
SIZE = (5.2, 3.6)
CELLS_WITH_NUMBERS = 12
MOST_NAMED_BARS = 20
LONGEST_NAME = 28
# For `rc_context`, in which figures are to be made and rendered.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "icon",
    "figure.constrained_layout.use": True,
}


Curve = tuple[Sequence[int], NDArray[np.float64], bool]
"""The classes seen, the accuracies (orders, steps), and whether it is an upper bound."""


def render(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {"Date": None, "Creator": None, "Format": None, "Type": None} if file_format == "svg" else None
        figure.savefig(content, format=file_format, dpi=160, metadata=metadata)
    return content.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_file(path, render(figure, path.suffix[1:]))


def early_middle_late(tasks: int) -> list[int]:
    return sorted({0, (tasks - 1) // 2, tasks - 1})


def _axes(x_label: str, y_label: str, whole_x: bool = True, size: tuple[float, float] = SIZE) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size)
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    if whole_x:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return figure, axes


def _numbers(values: Sequence[Any]) -> NDArray[np.float64]:
    return np.array(values, dtype=float)  # None becomes NaN, which is not drawn


def accuracy_by_step(curves: Mapping[str, Curve], evaluated_on: str = "test") -> Figure:
    """Over the classes seen, unless some task brings none."""
    by_class = all((np.diff(classes_seen) > 0).all() for classes_seen, *_ in curves.values())
    columns = 1 if max(map(len, curves)) > 24 else 2
    legend_rows = -(-len(curves) // columns) if len(curves) > 1 else 0
    height = SIZE[1] + 0.2 * legend_rows
    x_label = "Classes seen" if by_class else "Tasks learned"
    y_label = f"{evaluated_on.capitalize()} accuracy on the tasks so far, %"
    figure, axes = _axes(x_label, y_label, size=(SIZE[0], height))
    lines = []
    opacity = min(0.15, 0.6 / len(curves))
    for index, (classes_seen, orders, is_bound) in enumerate(curves.values()):
        values = orders.mean(0)
        steps = classes_seen if by_class else range(1, len(classes_seen) + 1)
        colour = matplotlib.colormaps["tab10"](index % 10)
        marker = "osd^"[index // 10 % 4]
        size = 3.5 if len(values) < 25 else 2
        dashes = "--" if is_bound else "-"
        style: Any = {"color": colour, "markersize": size, "zorder": 50 - index, "clip_on": False}
        lines += axes.plot(steps, values, marker + dashes, **style)
        if len(orders) > 1:
            spread = orders.std(0, ddof=1)
            axes.fill_between(steps, values - spread, values + spread, color=colour, alpha=opacity, linewidth=0)
            axes.set_title("Bands: ± one standard deviation over the class orders", loc="right", fontsize=8)
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, 0), min(high, 100))
    axes.grid(alpha=0.25)
    if len(curves) > 1:
        figure.legend(lines, list(curves), loc="outside lower center", ncols=columns, fontsize=9)
    return figure


def accuracy_matrix(matrix: Sequence[Sequence[float | None]]) -> Figure:
    figure, axes = _axes("Tested on task", "After task")
    values = _numbers(matrix)
    edge = len(matrix) + 0.5
    extent = 0.5, edge, edge, 0.5
    image = axes.imshow(values, cmap="viridis", vmin=0, vmax=100, extent=extent, aspect="auto", interpolation="none")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, label="Accuracy, %")
    for step, task in np.argwhere(~np.isnan(values)) if len(matrix) <= CELLS_WITH_NUMBERS else ():
        colour = "black" if values[step, task] > 55 else "white"
        axes.text(task + 1, step + 1, f"{values[step, task]:.0f}", ha="center", va="center", color=colour, fontsize=8)
    return figure


def confusion_matrix(names: Sequence[str], counts: Sequence[Sequence[int]]) -> Figure:
    """A column beyond the names has all other classes."""
    values = np.array(counts)
    side = 2.5 + 0.3 * len(names)
    figure, axes = _axes("Taken for", "True class", whole_x=False, size=(side + 1, side))
    shares = 100 * values / values.sum(1, keepdims=True).clip(1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="Share of the class, %", shrink=0.7)
    labels = list(map(_shortened, names))
    axes.set_yticks(range(len(names)), labels)
    axes.set_xticks(range(values.shape[1]), [*labels, "any other"][: values.shape[1]], rotation=90)
    for row, column in np.argwhere(values):
        colour = "white" if shares[row, column] > 55 else "black"
        axes.text(column, row, values[row, column], ha="center", va="center", color=colour, fontsize=8)
    return figure


def reliability(bins: Sequence[tuple[float, float, int]]) -> Figure:
    figure, axes = _axes("Probability of the label, %", "Labels that are right, %")
    probabilities, accuracies, _ = zip(*bins, strict=True)
    axes.plot([0, 100], [0, 100], "--", color="grey", linewidth=1)
    axes.plot(probabilities, accuracies, "o-", color=PTA_COLOUR, clip_on=False)
    for *place, images in bins:
        axes.annotate(f"{images:,}", (place[0], place[1]), (4, -11), textcoords="offset points", fontsize=8)
    axes.set_title("Under the dashes it is too sure. Each point has its number of images.", loc="right", fontsize=8)
    axes.set(xlim=(0, 100), ylim=(0, 100))
    return figure


def _shortened(name: str) -> str:
    name = printable(name)
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"


def forgetting_by_task(points: Sequence[float | None], names: Sequence[str]) -> Figure:
    """Of few tasks, each bar has its value and its classes."""
    is_few = len(points) <= MOST_NAMED_BARS
    figure, axes = _axes("Best accuracy less final, points", "Task", whole_x=False)
    tasks = range(1, len(points) + 1)
    bars = axes.barh(tasks, _numbers(points), color=PTA_COLOUR)
    if is_few:
        axes.bar_label(bars, ["" if value is None else f"{value:.1f}" for value in points], padding=2, fontsize=8)
        axes.set_yticks(tasks, [_shortened(f"{task}: {name}") for task, name in zip(tasks, names, strict=False)])
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set_xlim(right=max(1, 1.1 * axes.get_xlim()[1]))
    axes.invert_yaxis()
    return figure


def training_curves(log: Sequence[LogEntry]) -> Figure:
    """One panel for each stage, in which each task's steps fill one unit of the axis."""
    stages: dict[str, dict[int, list[float]]] = {}
    for entry in log:
        stages.setdefault(entry.get("stage", "loss"), {}).setdefault(entry["task"], []).append(entry["loss"])
    figure = Figure(figsize=SIZE)
    panels = figure.subplots(len(stages), sharex=True, squeeze=False)[:, 0]
    for axes, (stage, tasks) in zip(panels, stages.items(), strict=True):
        for task, losses in tasks.items():
            axes.plot(task + np.linspace(-0.4, 0.4, len(losses)), losses, color=PTA_COLOUR, linewidth=1)
        axes.set_ylabel(stage)
    panels[-1].set_xlabel("Task")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.align_ylabels()
    return figure


def latents(rows: Mapping[str, Clouds]) -> Figure:
    columns = max(map(len, rows.values()))
    figure = Figure(figsize=(2.4 * max(columns, 2), 2.3 * len(rows) + 0.4))
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for panels, (name, clouds) in zip(grid, rows.items(), strict=True):
        for axes, (task, points) in zip(panels, clouds.items(), strict=False):
            for cloud, colour, label in zip(points, (PTA_COLOUR, ATA_COLOUR), ("PTA", "final ATA"), strict=True):
                axes.scatter(*cloud.T, s=9, color=colour, alpha=0.55, linewidths=0, label=label, rasterized=True)
            axes.set_title(f"Task {task + 1}", fontsize=10)
            axes.tick_params(labelsize=8)
        panels[0].set_ylabel(name)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=2.5)
    return figure


def trials(key: str, metric: str, points: Mapping[int, Sequence[tuple[Any, float]]]) -> Figure:
    """`points` are each trial's value and score, by the tasks that it learned. Only those compare."""
    figure, axes = _axes(key, f"{metric} on validation rows, %", whole_x=False)
    values = [value for own in points.values() for value, _ in own]
    are_numbers = all(type(value) in (int, float) for value in values)
    for tasks, own in sorted(points.items(), reverse=True):
        places = [value if are_numbers else str(value) for value, _ in own]
        axes.plot(places, [score for _, score in own], "o", alpha=0.8, label=f"after task {tasks}")
    if are_numbers and 0 < 20 * min(values) < max(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def factor(name: str, breakdown: Breakdown) -> Figure:
    figure, axes = _axes(name, "%", whole_x=False)
    levels = breakdown.by_value
    values = [level.value for level in levels]
    axes.plot(values, _numbers([level.accuracy for level in levels]), "o-", color=PTA_COLOUR, label="Accuracy")
    scores = 100 * _numbers([level.true_class_score for level in levels])
    axes.plot(values, scores, "s--", color=ATA_COLOUR, label="Probability of the true class")
    axes.set_ylim(0, 102)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2)
    return figure
