"""The interface that every method implements."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

State = dict[str, Tensor]
Recorder = Callable[[dict[str, Any]], None]
ROWS_SCORED_AT_ONCE = 1024


class Settings(BaseModel):
    """A method's settings. Each field is a key for `--set` and for config files."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class FeatureSpace:
    dimensions: int
    text_dimensions: int = 0  # 0 where there are no class texts
    text_aligned: bool = False  # whether the cosine between a feature and a text means something


@dataclass(frozen=True)
class Task:
    """All that a learner sees of one task. Classes are numbered in the order of their arrival."""

    index: int
    features: Tensor  # (rows, dimensions), float32
    labels: Tensor  # (rows,)
    classes: int  # how many have been seen, this task's among them
    texts: Tensor | None = None  # (classes, text dimensions)
    record: Recorder = lambda entry: None  # takes an entry for the run's log
    shared: dict[Any, Any] | None = None  # in a sweep, where trials keep work that they have in common


class Learner(nn.Module):
    """A continual learner. Its state is its parameters and buffers, which may grow from task to task.

    PyTorch's global generator is seeded before `__init__` and before each `learn`.
    """

    defaults: ClassVar[Settings] = Settings()
    needs_aligned_text: ClassVar[bool] = False
    upper_bound: ClassVar[bool] = False  # it keeps or sees more than a continual learner may
    sees_future: ClassVar[bool] = False  # it is given all tasks at the first step
    calibrated: ClassVar[bool] = False  # the softmax of its scores is fitted to held-out rows

    def __init__(self, settings: Any, space: FeatureSpace) -> None:
        super().__init__()
        self.settings, self.space = settings, space
        self.uses_texts = self.needs_aligned_text  # if so, it cannot learn a class that has no text

    def learn(self, task: Task) -> None:
        raise NotImplementedError

    def score(self, features: Tensor) -> Tensor:
        """(rows, dimensions) to (rows, classes seen). The highest score wins."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Derives whatever `score` needs beyond the state. Called after `learn` and after loading."""

    def latents(self, features: Tensor, partial: bool) -> Tensor | None:
        """The latest task's PTA latents (`partial`) or the ATA latents, for methods that have them."""
        return None

    def state(self) -> State:
        return dict(self.state_dict())

    def load_state(self, state: State) -> None:
        assign_state(self, state)
        self.eval().prepare()


def assign_state(module: nn.Module, state: State) -> None:
    """Like `load_state_dict`, for tensors that may have changed shape."""
    current = module.state_dict(keep_vars=True)
    if current.keys() != state.keys():
        raise KeyError(f"the state does not fit: {sorted(current.keys() ^ state.keys())[:3]}")
    for name, tensor in current.items():
        owner, _, leaf = name.rpartition(".")
        value = state[name].to(tensor.device, copy=True)
        setattr(
            module.get_submodule(owner),
            leaf,
            nn.Parameter(value) if isinstance(tensor, nn.Parameter) else value,
        )


def state_bytes(state: State) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in state.values())


def grown(tensor: Tensor, rows: int) -> Tensor:
    """A copy of `tensor` with zero rows added up to `rows`."""
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


@contextmanager
def seeded(*seeds: int) -> Iterator[None]:
    """Seeds PyTorch for a block and then gives the caller's random state back."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        torch.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        yield
