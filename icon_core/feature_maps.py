"""The small map that `icon stabilize` puts before a learner: its objectives, its fitting and its measures."""

import copy
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.statistics.moments import with_ridge

# Of the five self-supervised losses, from appendix A and Table 4 of Yang, Li and Chen (arXiv 2308.08321).
TEMPERATURE = 0.07
MOMENTUM = 0.99
QUEUE_ROWS = 65_536
REDUNDANCY_WEIGHT = 0.005

STABLE_MAP = "stable-map"
RIDGES = tuple(10 ** (power / 2) for power in range(-6, 7))
OBJECTIVES = (STABLE_MAP, "simclr", "moco", "byol", "simsiam", "barlow")
ROWS_MEASURED = 2000
# A map has collapsed when it keeps less than this share of the rank or of the spread that it was given.
COLLAPSE_SHARE = 0.1


class FeatureMap(nn.Module):
    """An affine map of the L2-normalised feature. It starts as the identity."""

    def __init__(self, dimensions: int, inference_only: bool = False) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(dimensions, dimensions))
        self.bias = nn.Parameter(torch.zeros(dimensions))
        self.after_training: Tensor = nn.Buffer(torch.tensor(inference_only))

    @property
    def inference_only(self) -> bool:
        """Whether the learner is trained on unmapped features."""
        return bool(self.after_training)

    def forward(self, features: Tensor) -> Tensor:
        unit = F.normalize(features, dim=1)
        return unit + torch.addmm(self.bias, unit, self.change)


def simclr(first: Tensor, second: Tensor) -> Tensor:
    """Each first view against its partner, among all 2N − 1 other views. In all five losses, row i is of image i."""
    views = F.normalize(torch.cat([first, second]), dim=1)
    rows = torch.arange(len(first), device=first.device)
    logits = (views[: len(first)] @ views.T / TEMPERATURE).scatter(1, rows[:, None], -torch.inf)
    return F.cross_entropy(logits, rows + len(first))


def moco(queries: Tensor, keys: Tensor, queue: Tensor) -> Tensor:
    """Each query against its key, among that key and the queue's unit vectors."""
    queries = F.normalize(queries, dim=1)
    keys = F.normalize(keys.detach(), dim=1)
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / TEMPERATURE
    return -logits.log_softmax(1)[:, 0].mean()


def byol(predictions: Tensor, targets: Tensor) -> Tensor:
    return (F.normalize(predictions, dim=1) - F.normalize(targets.detach(), dim=1)).square().sum(1).mean()


def simsiam(predictions: Tensor, targets: Tensor, stop_gradient: bool = True) -> Tensor:
    return -F.cosine_similarity(predictions, targets.detach() if stop_gradient else targets).mean()


def barlow(first: Tensor, second: Tensor) -> Tensor:
    correlations = F.normalize(first - first.mean(0), dim=0).T @ F.normalize(second - second.mean(0), dim=0)
    diagonal = correlations.diagonal()
    return (1 - diagonal).square().sum() + REDUNDANCY_WEIGHT * (correlations.square().sum() - diagonal.square().sum())


class MapSettings(GradientSettings):
    lr: float = Field(default=0.0003, gt=0, le=1e6)
    batch_size: int = Field(default=128, ge=4, le=65_536)
    epochs: float = Field(default=10, gt=0)
    stop_gradient: bool = True  # simsiam
    ridge: float | None = Field(default=None, gt=0)  # stable-map: λ; None: chosen on a fifth of the images
    clean_weight: float = Field(default=1.0, ge=0)  # stable-map: how much clean rows count beside the shifted ones


class Pairs(NamedTuple):
    clean: Tensor  # (images, dimensions)
    views: Tensor  # (views, dimensions)
    originals: Tensor  # (views,): the row of `clean` that each view shows


@torch.no_grad()
def fit_map(objective: str, pairs: Pairs, settings: MapSettings) -> FeatureMap:
    return _stable_map(pairs, settings) if objective == STABLE_MAP else _self_supervised(objective, pairs, settings)


def _stable_map(pairs: Pairs, settings: MapSettings) -> FeatureMap:
    """Minimises Σ‖F(view) − clean‖² + w Σ‖F(clean) − clean‖² + λ‖F − I‖², with one clean term for each view."""
    held = pairs.originals % 5 == 0
    gram, moves = _normal_equations(pairs, ~held, settings.clean_weight)
    held_gram, held_moves = _normal_equations(pairs, held, settings.clean_weight)

    def held_out_error(ridge: float) -> float:
        change = torch.linalg.solve(with_ridge(gram, ridge), moves)
        return float((change * (held_gram @ change - 2 * held_moves)).sum())

    ridge = settings.ridge or min(RIDGES, key=held_out_error)
    solution = torch.linalg.solve(with_ridge(gram + held_gram, ridge), moves + held_moves).float()
    mapping = FeatureMap(solution.shape[1], inference_only=True).to(solution.device)
    mapping.change.copy_(solution[:-1])
    mapping.bias.copy_(solution[-1])
    return mapping


def _normal_equations(pairs: Pairs, chosen: Tensor, clean_weight: float) -> tuple[Tensor, Tensor]:
    """XᵀX and XᵀY, where X is the chosen rows with a column of ones, and Y is how far each must move."""
    size = pairs.clean.shape[1]
    gram = pairs.clean.new_zeros(size + 1, size + 1, dtype=torch.float64)
    moves = gram.new_zeros(size + 1, size)
    for rows in chosen.nonzero()[:, 0].split(8192):
        both = pairs.views[rows], pairs.clean[pairs.originals[rows]]
        shifted, clean = (F.pad(F.normalize(features.double(), dim=1), (0, 1), value=1.0) for features in both)
        gram += shifted.T @ shifted + clean_weight * clean.T @ clean
        moves += shifted.T @ (clean - shifted)[:, :size]
    return gram, moves


def _self_supervised(objective: str, pairs: Pairs, settings: MapSettings) -> FeatureMap:
    """The map is the whole encoder f, and a pair is a view and its clean image, in either order."""
    size = pairs.clean.shape[1]
    device = pairs.clean.device
    online = FeatureMap(size).to(device)
    averaged = copy.deepcopy(online).requires_grad_(False)
    narrow = max(2, size // 4)
    predictor = nn.Sequential(nn.Linear(size, narrow), nn.BatchNorm1d(narrow), nn.ReLU(), nn.Linear(narrow, size))
    predictor.to(device)
    # Well under the number of images, or most queries would meet their own image among the negatives.
    queue_rows = min(QUEUE_ROWS, max(1, len(pairs.clean) // 2))
    queue = F.normalize(pairs.clean[torch.randperm(len(pairs.clean), device=device)[:queue_rows]], dim=1)
    batches = shuffled_batches(len(pairs.views), settings.batch_size, device)

    def losses() -> dict[str, Tensor]:
        nonlocal queue
        rows = next(batches)
        view = pairs.views[rows]
        clean = pairs.clean[pairs.originals[rows]]
        swap = torch.rand(len(rows), 1, device=device) < 0.5
        first = online(torch.where(swap, clean, view))
        second = torch.where(swap, view, clean)
        for slow, fast in zip(averaged.parameters(), online.parameters(), strict=True):
            slow.lerp_(fast.detach(), 1 - MOMENTUM)
        if objective == "simclr":
            loss = simclr(first, online(second))
        elif objective == "moco":
            keys = F.normalize(averaged(second), dim=1)
            loss = moco(first, keys, queue)
            queue = torch.cat([keys, queue])[:queue_rows]
        elif objective == "byol":
            loss = byol(predictor(F.normalize(first, dim=1)), averaged(second))
        elif objective == "simsiam":
            loss = simsiam(predictor(F.normalize(first, dim=1)), online(second), settings.stop_gradient)
        else:
            loss = barlow(first, online(second))
        return {objective: loss}

    parameters = [*online.parameters(), *predictor.parameters()]
    minimise(losses, parameters, settings.steps(len(pairs.views)), settings, objective)
    return online


def describe(clean: Tensor, views: Tensor) -> dict[str, float]:
    """Row i of `views` shows the image of row i of `clean`."""
    stride = math.ceil(len(clean) / ROWS_MEASURED)
    clean = F.normalize(clean[::stride].double(), dim=1)
    views = F.normalize(views[::stride].double(), dim=1)
    images = clean.unique(dim=0)
    if len(images) < 2 or not clean.isfinite().all():
        return {"alignment": 0.0, "uniformity": 0.0, "effective_rank": 1.0}
    singular_values = torch.linalg.svdvals(images - images.mean(0))
    return {
        # Both as Wang and Isola (2020) define them; lower is better.
        "alignment": float((clean - views).square().sum(1).mean()),
        "uniformity": float((-2 * torch.pdist(images).square()).exp().mean().log()),
        # Roy and Vetterli (2007).
        "effective_rank": float(torch.special.entr(singular_values / singular_values.sum()).sum().exp()),
    }


def has_collapsed(before: dict[str, float], after: dict[str, float]) -> bool:
    return any(abs(after[name]) < COLLAPSE_SHARE * abs(before[name]) for name in ("uniformity", "effective_rank"))
