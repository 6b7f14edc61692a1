"""How often `icon compare` calls noise a gain: python intervals.py CACHE

A method keeps 20 random rows of each class. Its copies differ only in their draws, and each pair has runs of its own.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from icon_core import Learner, Settings, register
from icon_pipeline import open_cache
from icon_pipeline.options import GivenConfig
from icon_pipeline.runs.comparison import ACCURACIES, compare
from icon_pipeline.runs.comparison_plan import ComparisonPlan

PAIRS = 200
KEPT = 20


class Draws(Settings):
    draws: int = 0


@register("sampled")
class Sampled(Learner):
    defaults = Draws()

    def __init__(self, settings, space):
        super().__init__(settings, space)
        self.means: torch.Tensor = torch.nn.Buffer(torch.zeros(0, space.dimensions))

    def learn(self, task):
        random = np.random.default_rng([self.settings.draws, int(torch.randint(2**31, ()))])
        for label in range(len(self.means), task.classes):
            rows = F.normalize(task.features[task.labels == label])
            self.means = torch.cat([self.means, rows[random.permutation(len(rows))[:KEPT]].mean(0)[None]])

    def score(self, features):
        return features @ F.normalize(self.means).T


if __name__ == "__main__":
    cache, excludes_zero = open_cache(sys.argv[1]), []
    for pair in range(PAIRS):
        plan = ComparisonPlan([f"sampled:draws={2 * pair + one}" for one in (0, 1)], GivenConfig({}, {}), 3, None)
        with tempfile.TemporaryDirectory() as folder:
            found = compare(plan.groups([cache], (), False), torch.device("cpu"), Path(folder, "table"), Path(folder))
        intervals = [getattr(found.groups[0].methods[1].difference, metric).interval for metric in ACCURACIES]
        excludes_zero.append([low * high > 0 for low, high in intervals])
    print("Intervals that exclude zero: Avg {:.1%}, Last {:.1%}".format(*np.mean(excludes_zero, 0)))
