"""The gradient steps of every trained method, and the low-rank updates (Hu et al., 2022) that tune a backbone."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from icon_core.errors import Diverged
from icon_core.learner import Recorder, Settings, State

LOG_ENTRIES_A_STAGE = 10
AnyModule = TypeVar("AnyModule", bound=nn.Module)


class GradientSettings(Settings):
    lr: float = Field(default=0.002, gt=0, le=1e6)
    weight_decay: float = Field(default=0.01, ge=0, le=1e6)
    batch_size: int = Field(default=128, ge=4, le=65_536)
    epochs: float = Field(default=5, gt=0)
    min_steps: int = Field(default=30, ge=1)

    def steps(self, rows: int, epochs: float | None = None) -> int:
        epochs = self.epochs if epochs is None else epochs
        return max(self.min_steps, math.ceil(epochs * rows / self.batch_size)) if epochs else 0


class Fitting:
    """AdamW along a list of rates. It can stop after any step, and go on in another process."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        rates: list[float],
        stage: str,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        scales_loss: bool = False,  # as fp16 needs
        sparse: Collection[nn.Parameter] = (),  # those of the parameters of which a step reads only some rows
    ) -> None:
        self.parameters = list(parameters)
        self.rates = rates
        self.stage = stage
        self.steps_done = 0
        dense = [parameter for parameter in self.parameters if not any(parameter is other for other in sparse)]
        self.optimiser = torch.optim.AdamW(dense, betas=betas, weight_decay=weight_decay, fused=True)
        self.others = [torch.optim.SparseAdam(sparse, betas=betas)] if sparse else []
        self.scaler = torch.amp.GradScaler(init_scale=1024, growth_interval=2**30, enabled=scales_loss)

    def step(self, loss: Tensor) -> None:
        if not loss.isfinite():
            where = f"at step {self.steps_done + 1} of {len(self.rates)}"
            raise Diverged(f"The {self.stage} loss became {loss.item()} {where}.")
        self.scaler.scale(loss).backward(inputs=self.parameters)
        for optimiser in (self.optimiser, *self.others):
            optimiser.param_groups[0]["lr"] = self.rates[self.steps_done]
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        self.steps_done += 1

    def state(self) -> State:
        state = {"steps_done": torch.tensor(self.steps_done), "loss_scale": torch.tensor(self.scaler.get_scale())}
        for place, parameter in enumerate(self.parameters):
            state[str(place)] = parameter.detach()
            state |= {f"{place}/{key}": value for key, value in self.optimiser.state[parameter].items()}
        return state

    def load_state(self, state: State) -> None:
        self.steps_done = int(state["steps_done"])
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": float(state["loss_scale"])})
        for place, parameter in enumerate(self.parameters):
            parameter.detach().copy_(state[str(place)])
            moments = {key.partition("/")[2]: value for key, value in state.items() if key.startswith(f"{place}/")}
            self.optimiser.state[parameter] = {key: value.to(parameter.device) for key, value in moments.items()}


def linear_rates(rate: float, steps: int) -> list[float]:
    """Up for a tenth of the steps, and then down toward zero."""
    warm_up = math.ceil(0.1 * steps)
    return [rate * min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1)) for step in range(steps)]


def minimise(
    losses: Callable[[], dict[str, Tensor]],
    parameters: Iterable[nn.Parameter],
    steps: int,
    settings: GradientSettings,
    stage: str,
    record: Recorder = lambda entry: None,
    sparse: Collection[nn.Parameter] = (),
) -> None:
    """AdamW with a cosine schedule, on the sum of the terms that `losses` gives for a fresh batch."""
    parameters = list(parameters)
    if not parameters or not steps:
        return
    warm_up = max(1, steps // 20)
    shares = [min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]
    fitting = Fitting(parameters, [settings.lr * one for one in shares], stage, settings.weight_decay, sparse=sparse)
    interval = math.ceil(steps / LOG_ENTRIES_A_STAGE)
    for step in range(steps):
        with torch.enable_grad():
            terms = losses()
            loss = torch.stack(list(terms.values())).sum()
            try:
                fitting.step(loss)
            except Diverged as error:
                raise Diverged(f"{error} Lower lr.") from None
        if step % interval == 0 or step == steps - 1:
            record({"stage": stage, "step": step, "loss": loss.item(), **{k: v.item() for k, v in terms.items()}})


def shuffled_batches(rows: int, size: int, device: torch.device) -> Iterator[Tensor]:
    """Row numbers without end. Every row comes once before any comes again."""
    while True:
        yield from torch.randperm(rows, device=device).tensor_split(math.ceil(rows / size))


class LowRankLinear(nn.Module):
    """A frozen layer with an update beside it, which starts at zero."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        bound = frozen.in_features**-0.5
        self.down = nn.Parameter(torch.empty(rank, frozen.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(frozen.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.frozen(inputs)
        return outputs + F.linear(F.linear(inputs, self.down), self.up)


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return layer


def folded(layer: nn.Linear, down: Tensor, up: Tensor) -> nn.Linear:
    """One layer that does what `LowRankLinear` does, at the cost of the frozen one."""
    return linear_of(torch.addmm(layer.weight, up.to(layer.weight), down.to(layer.weight)), layer.bias)


def linears_in(network: nn.Module) -> list[nn.Linear]:
    """Only plain ones. A subclass may compute something else, or have its weight read by its parent."""
    return [layer for layer in network.modules() if type(layer) is nn.Linear]


def with_replaced(network: AnyModule, replacements: Mapping[nn.Module, nn.Module]) -> AnyModule:
    """A copy of `network` with other modules in the places of some. It shares all remaining tensors."""
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    return copy.deepcopy(network, shared | {id(old): new for old, new in replacements.items()})


def distillation_loss(features: Tensor, targets: Tensor) -> Tensor:
    """The mean squared distance between unit vectors. Both are (images, dimensions)."""
    return (F.normalize(features.float(), dim=1) - F.normalize(targets.float(), dim=1)).square().sum(1).mean()


def smaller_position_tables(table: Tensor, own_side: int, side: int) -> list[Tensor]:
    """Two starts for a grid of `side` patches a side: interpolated, and picked with both edges kept.

    `table` is (tokens, width) and ends in the grid's positions. Some networks know a position only by its exact
    vector, and find the image's border by it; they do far better with the second.
    """
    prefix = table[: -(own_side**2)]
    grid = table[-(own_side**2) :].unflatten(0, (own_side, own_side))
    interpolated = F.interpolate(grid.permute(2, 0, 1)[None], size=side, mode="bicubic")[0].permute(1, 2, 0)
    kept = torch.linspace(0, own_side - 1, side).round().long()
    return [torch.cat([prefix, smaller.flatten(0, 1)]) for smaller in (interpolated, grid[kept][:, kept])]
