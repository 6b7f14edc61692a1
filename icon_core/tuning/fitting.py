"""The steps that fit an update. They can stop after any one, and go on in another process."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from icon_core.errors import Diverged
from icon_core.learner import State

WARM_UP_SHARE = 0.1
BETAS = (0.9, 0.95)


class Fitting:
    """Adam, at a rate that rises and then falls to zero in straight lines. On a GPU, the loss is scaled for fp16."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], steps: int, rate: float) -> None:
        self.parameters, self.steps, self.rate, self.steps_done = parameters, steps, rate, 0
        self.optimiser = torch.optim.Adam(parameters.values(), rate, BETAS, fused=True)
        on_gpu = any(parameter.is_cuda for parameter in parameters.values())
        self.scaler = torch.amp.GradScaler(init_scale=1024, growth_interval=2**30, enabled=on_gpu)

    def step(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise Diverged(f"The tuning loss became {loss.item()} at step {self.steps_done + 1} of {self.steps}.")
        warm_up = math.ceil(WARM_UP_SHARE * self.steps)
        rising, falling = (self.steps_done + 1) / warm_up, (self.steps - self.steps_done) / (self.steps - warm_up + 1)
        self.optimiser.param_groups[0]["lr"] = self.rate * min(rising, falling)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.steps_done += 1

    def state(self) -> State:
        state = {"steps_done": torch.tensor(self.steps_done), "loss_scale": torch.tensor(self.scaler.get_scale())}
        for name, parameter in self.parameters.items():
            state[name] = parameter.detach()
            state |= {f"{name}/{key}": value for key, value in self.optimiser.state[parameter].items()}
        return state

    def load_state(self, state: State) -> None:
        self.steps_done = int(state["steps_done"])
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": float(state["loss_scale"])})
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(state[name])
            moments = {key.rpartition("/")[2]: value for key, value in state.items() if key.startswith(f"{name}/")}
            self.optimiser.state[parameter] = {key: value.to(parameter.device) for key, value in moments.items()}
