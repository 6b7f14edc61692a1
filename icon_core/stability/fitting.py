"""Fitting a feature map to pairs of clean and shifted features."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from icon_core.optimisation import GradientSettings, minimise, shuffled_batches
from icon_core.stability import objectives
from icon_core.stability.maps import FeatureMap
from icon_core.statistics.moments import with_ridge

STABLE_MAP = "stable-map"
RIDGES = tuple(10 ** (power / 2) for power in range(-6, 7))
OBJECTIVES = (STABLE_MAP, "simclr", "moco", "byol", "simsiam", "barlow")


class MapSettings(GradientSettings):
    lr: float = Field(default=0.0003, gt=0, le=1e6)
    batch_size: int = Field(default=objectives.BATCH_SIZE, ge=4, le=65_536)
    epochs: float = Field(default=10, gt=0)
    stop_gradient: bool = True  # simsiam
    ridge: float | None = Field(default=None, gt=0)  # stable-map: λ; None: chosen on a fifth of the images
    clean_weight: float = Field(default=1.0, ge=0)  # stable-map: how much clean rows count beside the shifted ones


@dataclass(frozen=True)
class Pairs:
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
    size, device = pairs.clean.shape[1], pairs.clean.device
    online = FeatureMap(size).to(device)
    averaged = copy.deepcopy(online).requires_grad_(False)
    narrow = max(2, size // 4)
    predictor = nn.Sequential(nn.Linear(size, narrow), nn.BatchNorm1d(narrow), nn.ReLU(), nn.Linear(narrow, size))
    predictor.to(device)
    # Well under the number of images, or most queries would meet their own image among the negatives.
    queue_rows = min(objectives.QUEUE_ROWS, max(1, len(pairs.clean) // 2))
    queue = F.normalize(pairs.clean[torch.randperm(len(pairs.clean), device=device)[:queue_rows]], dim=1)
    batches = shuffled_batches(len(pairs.views), settings.batch_size, device)

    def losses() -> dict[str, Tensor]:
        nonlocal queue
        rows = next(batches)
        view, clean = pairs.views[rows], pairs.clean[pairs.originals[rows]]
        swap = torch.rand(len(rows), 1, device=device) < 0.5
        first, second = online(torch.where(swap, clean, view)), torch.where(swap, view, clean)
        for slow, fast in zip(averaged.parameters(), online.parameters(), strict=True):
            slow.lerp_(fast.detach(), 1 - objectives.MOMENTUM)
        if objective == "simclr":
            loss = objectives.simclr(first, online(second))
        elif objective == "moco":
            keys = F.normalize(averaged(second), dim=1)
            loss, queue = objectives.moco(first, keys, queue), torch.cat([keys, queue])[:queue_rows]
        elif objective == "byol":
            loss = objectives.byol(predictor(F.normalize(first, dim=1)), averaged(second))
        elif objective == "simsiam":
            loss = objectives.simsiam(predictor(F.normalize(first, dim=1)), online(second), settings.stop_gradient)
        else:
            loss = objectives.barlow(first, online(second))
        return {objective: loss}

    parameters = [*online.parameters(), *predictor.parameters()]
    minimise(losses, parameters, settings.steps(len(pairs.views)), settings, objective)
    return online
