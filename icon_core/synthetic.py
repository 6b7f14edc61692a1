"""The paper's simulation (section 6.1): known latents, mixed by an invertible MLP, learned task by task."""

import copy
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from icon_core.learner import seeded
from icon_core.objectives import Gaussian, LatentPrior, PosteriorFlow, gaussian_kl
from icon_core.optimisation import GradientSettings, minimise

SHARED = 8
SPECIFIC = 8
DIMENSIONS = SHARED + SPECIFIC
POINTS_PLOTTED = 1000


class SyntheticSettings(GradientSettings):
    tasks: int = Field(default=4, ge=2, le=100)
    points: int = Field(default=10_000, ge=100, le=1_000_000)
    batch_size: int = Field(default=256, ge=4, le=65_536)
    lr: float = Field(default=0.005, gt=0, le=1e6)
    epochs: float = Field(default=8, gt=0)
    kl_epochs: float = Field(default=8, gt=0)
    flow_blocks: int = Field(default=3, ge=1, le=64)
    flow_width: int = Field(default=32, ge=1, le=16_384)
    kl_weight: float = Field(default=50.0, gt=0)
    exemplars: int = Field(default=200, ge=1)  # of each task
    replay: Literal["exemplars", "samples"] = "samples"  # of an earlier task: stored points, or draws from its PTA


class Simulation(NamedTuple):
    metrics: dict[str, float]
    pta_latents: list[Tensor]  # of each task's held-out points
    ata_latents: list[Tensor]


def generate(tasks: int, points: int) -> tuple[Tensor, Tensor]:
    """Latents and observations, each (tasks, points, 16). The first eight latents are the shared ones."""
    means = torch.rand(tasks, 1, SPECIFIC) * 8 - 4
    variances = torch.rand(tasks, 1, SPECIFIC) * 0.9 + 0.1
    specific = means + variances.sqrt() * torch.randn(tasks, points, SPECIFIC)
    latents = torch.cat([torch.randn(tasks, points, SHARED), specific], 2)
    first, second = (torch.linalg.qr(torch.randn(DIMENSIONS, DIMENSIONS)).Q for _ in range(2))
    return latents, F.leaky_relu(latents @ first, 0.2) @ second


class Density(nn.Module):
    """A flow with one Gaussian for each task."""

    def __init__(self, settings: SyntheticSettings) -> None:
        super().__init__()
        self.flow = PosteriorFlow(DIMENSIONS, DIMENSIONS, settings.flow_blocks, settings.flow_width)
        self.priors: Any = nn.ModuleList()  # each a `LatentPrior`

    def add_task(self, points: Tensor) -> None:
        one_group = torch.zeros(len(points), dtype=torch.long)
        self.priors.append(LatentPrior(self.flow.mean(points), one_group, 1, DIMENSIONS))

    def nats(self, latents: Tensor, task: int) -> Tensor:
        return torch.mean(self.priors[task].negative_log_likelihood(latents, torch.zeros(len(latents)).long()))

    def sample(self, task: int, count: int) -> Tensor:
        prior = self.priors[task]
        return self.flow.gin.inverse(prior.means + prior.log_stds.exp() * torch.randn(count, DIMENSIONS))


@torch.no_grad()
def simulate(settings: SyntheticSettings, seed: int, with_kl: bool) -> Simulation:
    """Both arms of a seed get the same data and the same number of gradient steps."""
    with seeded(seed):
        latents, observations = generate(settings.tasks, settings.points)
        cut = settings.points * 4 // 5
        ata = Density(settings)
        ptas = list[Density]()
        stores = list[tuple[Tensor, Gaussian]]()
        for points in observations[:, :cut]:
            pta = _learn_task(ata, points, stores, settings, with_kl)
            kept = points[: settings.exemplars] if settings.replay == "exemplars" else pta.sample(len(ptas), cut)
            stores.append((kept, pta.flow(kept)))
            ptas.append(pta)
        return _measure(ata, ptas, latents[:, cut:], observations[:, cut:])


def _learn_task(
    ata: Density, points: Tensor, stores: list[tuple[Tensor, Gaussian]], settings: SyntheticSettings, with_kl: bool
) -> Density:
    task = len(stores)
    size = settings.batch_size
    ata.add_task(points)
    pta = copy.deepcopy(ata)

    def losses(kl_weight: float) -> dict[str, Tensor]:
        new = points[torch.randint(len(points), (size,))]
        picks = [torch.randint(len(kept), (max(1, size // task),)) for kept, _ in stores]
        old = [kept[rows] for (kept, _), rows in zip(stores, picks, strict=True)]
        posterior = ata.flow(torch.cat([*old, new]))
        partial = pta.flow(new)
        by_task = [Gaussian(*pair) for pair in zip(*(t.split([*map(len, old), size]) for t in posterior), strict=True)]
        anchors = [*(anchor.rows(rows) for (_, anchor), rows in zip(stores, picks, strict=True)), partial]
        terms = {
            "pta": pta.nats(partial.mean, task),
            "ata": torch.stack([ata.nats(part.mean, index) for index, part in enumerate(by_task)]).mean(),
        }
        if kl_weight:
            divergences = [gaussian_kl(*pair).mean() for pair in zip(by_task, anchors, strict=True)]
            terms["kl"] = kl_weight * torch.stack(divergences).mean()
        return terms

    parameters = [p for model in (ata, pta) for part in (model.flow.gin, model.priors) for p in part.parameters()]
    weight = settings.kl_weight * with_kl
    minimise(lambda: losses(0), parameters, settings.steps(len(points)), settings, "likelihood")
    minimise(lambda: losses(weight), parameters, settings.steps(len(points), settings.kl_epochs), settings, "kl")
    return pta


def _measure(ata: Density, ptas: list[Density], latents: Tensor, observations: Tensor) -> Simulation:
    def rmse(decoder: Density, codes: Tensor, points: Tensor) -> float:
        return float(F.mse_loss(decoder.flow.gin.inverse(codes), points).sqrt())

    def measures(task: int, pta: Density, points: Tensor) -> dict[str, float]:
        partial = pta.flow(points)
        whole = ata.flow(points)
        return {
            "pta_rmse": rmse(pta, partial.sample(), points),
            "ata_rmse": rmse(ata, whole.sample(), points),
            "cross_rmse": rmse(ata, partial.mean, points),
            "pta_nats": float(pta.nats(partial.mean, task)),
            "ata_nats": float(ata.nats(whole.mean, task)),
            "forgetting": float(ata.nats(whole.mean, task) - pta.nats(partial.mean, task)),
        }

    rows = [measures(task, pta, observations[task]) for task, pta in enumerate(ptas)]
    truth = latents.flatten(0, 1)
    found = ata.flow.mean(observations.flatten(0, 1))
    metrics = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} | {
        "r2_shared": explained_variance(found, truth[:, :SHARED]),
        "r2_specific": explained_variance(found, truth[:, SHARED:]),
        "mcc": mean_correlation(found, truth),
    }
    shown = observations[:, :POINTS_PLOTTED]
    return Simulation(metrics, [pta.flow.mean(shown[t]) for t, pta in enumerate(ptas)], list(map(ata.flow.mean, shown)))


def explained_variance(found: Tensor, truth: Tensor) -> float:
    """R² of a linear regression of `truth` on `found`, fitted on the even rows and scored on the odd ones."""
    design = F.pad(found, (0, 1), value=1.0).double()
    truth = truth.double()
    errors = design[1::2] @ torch.linalg.lstsq(design[::2], truth[::2]).solution - truth[1::2]
    return float((1 - errors.square().mean(0) / truth[1::2].var(0, correction=0)).mean())


def mean_correlation(found: Tensor, truth: Tensor) -> float:
    """MCC: the mean absolute correlation under the best one-to-one matching of coordinates."""
    width = found.shape[1]
    correlations = torch.cat([found, truth], 1).T.corrcoef()[:width, width:].abs().numpy()
    return float(correlations[linear_sum_assignment(correlations, maximize=True)].mean())
