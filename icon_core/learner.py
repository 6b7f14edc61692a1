"""The interface that every method implements."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from icon_core.space import FeatureSpace as FeatureSpace  # stored pickles name it here

State = dict[str, Tensor]
LogEntry = dict[str, Any]
Recorder = Callable[[LogEntry], None]
SharedWork = dict[Hashable, Any]
"""Results that a sweep's trials have in common, under keys that the learner chooses."""

VALUES_A_THREAD = 2**20
ROWS_SCORED_AT_ONCE = 1024
FEWEST_SCORED_AT_ONCE = 64
SCORES_AT_ONCE = 2**21


class Settings(BaseModel):
    """A method's settings: a frozen pydantic model, each field of which is a key for `--set` and for config files.

    A field may not be named like one of the scenario's keys, such as `seed` or `tasks`.

    Example:
        >>> class NeighbourSettings(Settings):
        ...     per_class: int = 20
        >>> NeighbourSettings(per_class="5").per_class
        5
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Task:
    """All that a learner sees of one task. Classes are numbered in the order of their arrival.

    Attributes:
        index: How many tasks came before.
        features: Float32, (rows, dimensions).
        labels: Int64, (rows,), each under `classes`.
        classes: How many classes have been seen, this task's among them.
        texts: Unit embeddings of those classes' names, (classes, text dimensions), if there are any.
        record: Takes a dict for the run's log, such as `{"stage": "fit", "loss": 0.3}`.
        shared: In a sweep, a dict in which trials may keep work that they have in common. Otherwise None.
        tuned_on: Bool, (rows,), or None: the rows that `--adapt` fitted the backbone on. They are easier than new
            images, so choose no setting by how they score.
        groups: Int64, (rows,), or None: equal for a patient's images, or for copies. Hold them out together.

    Example:
        >>> import torch
        >>> task = Task(0, torch.eye(3), torch.tensor([0, 1, 1]), classes=2)
        >>> task.features[task.labels == 1].shape
        torch.Size([2, 3])
    """

    index: int
    features: Tensor
    labels: Tensor
    classes: int
    texts: Tensor | None = None
    record: Recorder = lambda entry: None
    shared: SharedWork | None = None
    tuned_on: Tensor | None = None
    groups: Tensor | None = None

    def only(self, rows: Tensor) -> "Task":
        """With those rows alone."""
        columns = {name: getattr(self, name) for name in ("features", "labels", "tuned_on", "groups")}
        return replace(self, **{name: values[rows] for name, values in columns.items() if values is not None})


class Learner(nn.Module):
    """A continual learner. Subclass it, write `learn` and `score`, and `register` it.

    Its state is its parameters and buffers, which are counted, saved and restored for it, and may change shape
    from task to task. PyTorch's global generator is seeded before `__init__` and before each `learn`.

    Args:
        settings: An instance of the type of `defaults`.
        space: The features that it will be given.

    Attributes:
        defaults: Its `Settings`, with their default values.
        revision: Raise it when the same settings come to mean another method. Earlier runs are then not reused.
        needs_aligned_text: Whether it can only run where images and texts share a space.
        uses_texts: Whether it reads `Task.texts`. If so, it cannot learn a class that has no text.
        upper_bound: Whether it keeps or sees more than a continual learner may.
        sees_future: Whether it is to be given all tasks at the first step.
        checks_itself: Whether `learn` raises if it has diverged. If not, a few rows are scored after it.
        calibrated: Whether the softmax of its scores is fitted to held-out rows.

    Example:
        >>> import torch
        >>> class Sums(Learner):
        ...     def __init__(self, settings, space):
        ...         super().__init__(settings, space)
        ...         self.register_buffer("sums", torch.zeros(0, space.dimensions))
        ...
        ...     def learn(self, task):
        ...         room = self.sums.new_zeros(task.classes - len(self.sums), self.space.dimensions)
        ...         self.sums = torch.cat([self.sums, room]).index_add(0, task.labels, task.features)
        ...
        ...     def score(self, features):
        ...         return features @ self.sums.T
        >>> learner = Sums(Settings(), FeatureSpace(3))
        >>> learner.learn(Task(0, torch.eye(3), torch.tensor([0, 1, 1]), classes=2))
        >>> learner.score(torch.eye(3)).argmax(1).tolist()
        [0, 1, 1]
    """

    defaults: ClassVar[Settings] = Settings()
    revision: ClassVar[int] = 1
    needs_aligned_text: ClassVar[bool] = False
    upper_bound: ClassVar[bool] = False
    sees_future: ClassVar[bool] = False
    checks_itself: ClassVar[bool] = False
    calibrated: ClassVar[bool] = False
    _settings_free_in_a_merge: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any, space: FeatureSpace) -> None:
        super().__init__()
        self.settings = settings
        self.space = space
        self.uses_texts = self.needs_aligned_text

    @classmethod
    def reads_inner(cls, settings: Any) -> bool:
        """Whether it is given the inner part of a feature too. Texts are aligned only with the backbone's own."""
        return not cls.needs_aligned_text

    def learn(self, task: Task) -> None:
        """Updates the state from one task. Gradients are off; turn them on with `torch.enable_grad()`."""
        raise NotImplementedError

    def score(self, features: Tensor) -> Tensor:
        """From features (rows, dimensions) to scores (rows, classes seen). The highest score wins."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Derives whatever `score` needs beyond the state. Called after `learn` and after loading."""

    def novelty(self, features: Tensor) -> Tensor | None:
        """For each row, the share of the known classes' own images that look more familiar, if the method can say."""
        return None

    def regroup(self, places: Tensor) -> None:
        """Class c becomes class `places[c]`. Classes of one place are joined, and those of -1 are dropped. Optional."""
        raise NotImplementedError

    def reword(self, texts: Tensor) -> None:
        """Takes the unit texts of all classes, after some were renamed. Only for a method that reads their meaning."""
        raise NotImplementedError

    def append(self, other: Self) -> None:
        """Adds, after its own, the classes of a learner with the same settings, features and device. Optional."""
        raise NotImplementedError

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
        setattr(module.get_submodule(owner), leaf, nn.Parameter(value) if isinstance(tensor, nn.Parameter) else value)


def state_bytes(state: State) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in state.values())


def grown(tensor: Tensor, rows: int) -> Tensor:
    """A copy of `tensor` with zero rows added up to `rows`."""
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


def scoring_batches(rows: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Fewer rows for many classes. A method makes dozens of tables of scores, and large ones are slow to allocate."""
    size = min(ROWS_SCORED_AT_ONCE, max(FEWEST_SCORED_AT_ONCE, SCORES_AT_ONCE // max(1, classes)))
    return torch.split(rows, size)


def first_members(places: Tensor) -> Tensor:
    """For each place of `Learner.regroup`, the first class that goes to it."""
    classes = torch.arange(len(places), device=places.device)
    first = places.new_full((int(places.max()) + 1,), len(places))
    return first.scatter_reduce(0, places[places >= 0], classes[places >= 0], "amin")


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Without gradients, and without the autocast or inference mode that a caller may have on."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def seeded(*seeds: int) -> Iterator[None]:
    """Seeds PyTorch for a block, and gives the caller's random state back. GPUs that are not in use are left alone."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=range(len(gpus))):
        for generator in (torch.default_generator, *gpus):
            generator.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        yield


@contextmanager
def threads_for(values: int) -> Iterator[None]:
    """No more threads than work on that many values can use. Idle ones spin, and stall the rest on a busy machine."""
    available = torch.get_num_threads()
    if (wanted := 1 + values // VALUES_A_THREAD) >= available:
        yield
        return
    torch.set_num_threads(wanted)
    try:
        yield
    finally:
        torch.set_num_threads(available)
