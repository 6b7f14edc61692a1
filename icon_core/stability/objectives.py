"""The five self-supervised losses in appendix A of Yang, Li and Chen (arXiv 2308.08321), with its Table 4.

Row i of each argument, (rows, dimensions), comes from a view of image i.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 0.07
MOMENTUM = 0.99
QUEUE_ROWS = 65_536
REDUNDANCY_WEIGHT = 0.005
BATCH_SIZE = 128


def simclr(first: Tensor, second: Tensor) -> Tensor:
    """Each first view against its partner, among all 2N − 1 other views."""
    views = F.normalize(torch.cat([first, second]), dim=1)
    rows = torch.arange(len(first), device=first.device)
    logits = (views[: len(first)] @ views.T / TEMPERATURE).scatter(1, rows[:, None], -torch.inf)
    return F.cross_entropy(logits, rows + len(first))


def moco(queries: Tensor, keys: Tensor, queue: Tensor) -> Tensor:
    """Each query against its key, among that key and the queue's unit vectors."""
    queries, keys = F.normalize(queries, dim=1), F.normalize(keys.detach(), dim=1)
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
