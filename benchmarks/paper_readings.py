"""Readings of the paper, on a fifth of the training rows: python paper_readings.py CACHE READING…

A reading is names from READINGS and settings of icon-paper, joined by colons, as in reverse-kl:kl_weight=0.1.
`zero-shot` is the figure to beat. The test split is never opened.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from icon_core.classifier import Classifier, run_tasks
from icon_core.methods.icon import paper
from icon_core.objectives import gaussian_kl
from icon_core.statistics.moments import InputMap
from icon_pipeline.cache.reader import Cache
from icon_pipeline.options import parse_assignments
from icon_pipeline.runs.config import feature_space, load_benchmark, make_config

CPU, ORDER = torch.device("cpu"), 7  # which no table reports


def text_axes(texts):
    """The latents start as the principal axes of all class texts. That sees the future."""
    fit, axes = InputMap.fit, torch.linalg.svd(texts - texts.mean(0)).Vh.T

    def fit_to_texts(self, features, *_, **__):
        fit(self, features, False)
        self.axes = axes * self.axes

    return mock.patch.object(InputMap, "fit", fit_to_texts)


def all_texts(texts):
    """The NCE loss has every class's text from the start. That sees the future."""

    def add_classes(self, task, encode):
        self.class_vectors = torch.nn.Parameter(texts.clone())

    return mock.patch.object(paper.CosineHead, "add_classes", add_classes)


READINGS = {
    "no-input-map": lambda _: mock.patch.object(InputMap, "fit", lambda *_, **__: None),
    "reverse-kl": lambda _: mock.patch.object(paper, "gaussian_kl", lambda ata, pta: gaussian_kl(pta, ata)),
    "text-axes": text_axes,
    "all-texts": all_texts,
}


def accuracies(cache, reading):
    parts = reading.split(":")
    method = next((part for part in parts if "=" not in part and part not in READINGS), None)
    values = parse_assignments(part for part in parts if "=" in part)
    config = make_config({"method": method or "icon-paper", "seed": ORDER, "validation": 0.2} | values)
    benchmark = load_benchmark(cache, config.scenario, CPU)
    with ExitStack() as patches:
        for part in parts:
            if part in READINGS:
                patches.enter_context(READINGS[part](benchmark.texts))
        classifier = Classifier(config.scenario.method, config.settings, feature_space(cache), ORDER, CPU)
        return [100 * step.predictions.hits.mean() for step in run_tasks(classifier, benchmark)]


if __name__ == "__main__":
    opened = Cache(Path(sys.argv[1]))
    for text in sys.argv[2:]:
        found = accuracies(opened, text)
        print(f"{text:60} Avg {np.mean(found):.2f}  Last {found[-1]:.2f}", flush=True)
