"""`icon` beside simpler methods, from one image a class to all: python few_images.py CACHE…

Each cell is the mean of five draws: the accuracy of `icon`, and the best of the others with its name.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

from icon_core import register
from icon_core.methods.baselines.closed_form import Ranpac
from icon_core.scenarios import ranks_within_class
from icon_pipeline import IconClassifier, open_cache

SHOTS = 1, 2, 5, 16, None
DRAWS = 5


@register("ranpac-at-once")
class RanpacAtOnce(Ranpac):
    """The same weights for a single task, by the dual form, which is quicker for fewer rows than columns."""

    def learn(self, task):
        hidden = self.expand(task.features)
        kernel = hidden @ hidden.T + self._choose_ridge(task) * torch.eye(len(hidden))
        self.weights = hidden.T @ torch.linalg.solve(kernel, F.one_hot(task.labels).float())


def means_and_texts(features, labels, tested, texts):
    """Cosines to the class means, with each part centred, plus centred zero-shot cosines at a fitted scale."""
    own = texts.shape[1]

    def centred(rows):
        parts = zip(rows.tensor_split([own], 1), features.tensor_split([own], 1), strict=True)
        return F.normalize(torch.cat([F.normalize(F.normalize(a) - F.normalize(b).mean(0)) for a, b in parts], 1))

    def loss(scale):
        return F.cross_entropy(scale * (cosines - cosines.mean(0)), labels, reduction="sum") + (scale / 50 - 1) ** 2 / 2

    cosines = F.normalize(features[:, :own]) @ texts.T
    by_text = min(range(0, 200, 2), key=loss) * (F.normalize(tested[:, :own]) @ texts.T - cosines.mean(0))
    means = F.normalize(F.one_hot(labels).float().T @ centred(features))
    return (20 * centred(tested) @ means.T + by_text).argmax(1).numpy()


def figures(cache, train, test, shots, seed):
    ranks = ranks_within_class(train.labels, np.random.default_rng(seed).random(len(train.labels)))
    rows = ranks < (shots or len(ranks))
    given = train.features[rows], train.labels[rows]
    icon = IconClassifier(random_state=seed).fit(*given, texts=dict(enumerate(cache.text_embeddings)))
    probabilities = icon.predict_proba(test.features)
    answers = {"icon": probabilities.argmax(1)}
    for method in ("lda", "ncm", "ranpac-at-once"):
        answers[method] = IconClassifier(method, random_state=seed).fit(*given).predict(test.features)
    features, tested, texts = (torch.tensor(one).float() for one in (given[0], test.features, cache.text_embeddings))
    answers["means and texts"] = means_and_texts(features, torch.tensor(given[1]), tested, F.normalize(texts))
    found = {name: 100 * (own == test.labels).mean() for name, own in answers.items()}
    return found | {"overconfidence": 100 * probabilities.max(1).mean() - found["icon"]}


if __name__ == "__main__":
    for cache in map(open_cache, sys.argv[1:]):
        for shots in SHOTS:
            draws = [figures(cache, cache.load("train"), cache.load("test"), shots, seed) for seed in range(DRAWS)]
            means = {name: np.mean([draw[name] for draw in draws]) for name in draws[0]}
            own, over = means.pop("icon"), means.pop("overconfidence")
            best, name = max((mean, name) for name, mean in means.items())
            print(
                f"{cache.path.stem}, {shots or 'all'}: {own:.1f} ({best:.1f}, {name}), confidence {over:+.1f}",
                flush=True,
            )
