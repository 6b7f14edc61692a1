"""Are classes better told apart by their densities in a flow's latent? python flow_densities.py FEATURES.h5

A flow is fitted on all rows at once, which is an upper bound, and in the two ways that a continual learner could:
on the first task, or on samples of the class statistics. Only training rows are read.
"""

import sys

import h5py
import torch
import torch.nn.functional as F

from icon_core.flows import GIN
from icon_core.methods.icon.head_weights import HeadWeights, Prior
from icon_core.methods.icon.heads import LIKELIHOOD_SCORES, MixtureHeads
from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.scenarios.tasks import hold_out
from icon_core.statistics.input_map import InputMap
from icon_core.statistics.mixtures import ClassMixtures
from icon_pipeline import IconClassifier

SETTINGS = GradientSettings(batch_size=256, epochs=4, weight_decay=0.1)
BLOCKS, WIDTH, POSTERIOR_WEIGHT = 4, 256, 0.1  # the best of 2 or 4 blocks, and weights of 0, 0.1 and 1


def statistics(features, labels):
    mixtures = ClassMixtures(features.shape[1], clusters=32, rank=32, ridge=0.3)
    mixtures.add(features, labels, int(labels.max()) + 1)
    return mixtures


def fitted_flow(features, labels):
    """Each class is a unit normal in the latent, about a learned centre. Noise keeps thin axes from collapsing."""
    flow, centres = (
        GIN(features.shape[1], BLOCKS, WIDTH),
        torch.nn.Parameter(statistics(features, labels).moments.means),
    )
    batches = shuffled_batches(len(labels), SETTINGS.batch_size, labels.device)

    def losses():
        rows = next(batches)
        latents = flow(features[rows] + 0.3 * torch.randn(len(rows), features.shape[1]))
        logits = latents @ centres.T - centres.square().sum(1) / 2
        return {
            "density": (latents - centres[labels[rows]]).square().mean() / 2,
            "posterior": POSTERIOR_WEIGHT * F.cross_entropy(logits / 5, labels[rows]),
        }

    minimise(losses, [*flow.parameters(), centres], SETTINGS.steps(len(labels)), SETTINGS, "flow", lambda entry: None)
    return flow


def accuracy(scores, labels):
    return 100 * (scores.argmax(1) == labels).float().mean().item()


def as_one_more_head(logits, scores, labels):
    """Each half of the rows is scored with weights that are fitted on the other."""
    both, combined = {"icon": logits, **scores}, torch.empty_like(logits)
    for half in (0, 1):
        weights = HeadWeights({name: Prior(1, 0.3) if name == "icon" else Prior(0, 0.03) for name in both})
        weights.deposit({name: values[1 - half :: 2] for name, values in both.items()}, labels[1 - half :: 2])
        weights.refit()
        combined[half::2] = weights({name: values[half::2] for name, values in both.items()})
    return combined


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with h5py.File(sys.argv[1]) as file:
        features, labels = torch.tensor(file["train/features"][:]).float(), torch.tensor(file["train/labels"][:]).long()
    held = torch.from_numpy(hold_out(labels.numpy(), 0.16, 0))
    model = IconClassifier().fit(features[~held], labels[~held])
    logits = torch.from_numpy(model.predict_proba(features[held])).clamp_min(1e-30).log().float()
    print(f"icon, in one task: {accuracy(logits, labels[held]):.2f}")

    input_map = InputMap(features.shape[1])
    input_map.fit(features[~held])
    points = input_map(features) @ statistics(input_map(features[~held]), labels[~held]).moments.whitener()
    real, first = (points[~held], labels[~held]), labels[~held] < 10
    sampled = next(statistics(*real).batches(labels.unique(), len(real[1])))
    # The rows that the flow is fitted on, and those from which the densities in its latent can then be taken.
    ways = {
        "no flow": (None, real),
        "all rows": (real, real),
        "the first task": ((real[0][first], real[1][first]), real),
        "samples": (sampled, sampled),
    }
    for way, (fitted_on, (rows, truths)) in ways.items():
        flow = fitted_flow(*fitted_on) if fitted_on else torch.nn.Identity()
        closed_form = MixtureHeads(statistics(flow(rows), truths), 0.4)(flow(points[held]))
        scores = {name: closed_form[name] for name in LIKELIHOOD_SCORES}
        scores["beside icon's heads"] = as_one_more_head(logits, scores, labels[held])
        print(way, {name: round(accuracy(values, labels[held]), 2) for name, values in scores.items()})
