"""Real targets with Gaussian noise."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from priorwise.objective.checks import number
from priorwise.objective.losses.base import Likelihood, in_shape, single_tensor


@dataclass(frozen=True, repr=False)
class Gaussian(Likelihood):
    """-log N(y; output, noise**2). With no `noise`, one sd is learned for each output column."""

    noise: float | None = None

    def __post_init__(self) -> None:
        if self.noise is not None:
            object.__setattr__(self, "noise", number("noise", self.noise, above=0))

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Normal:
        fixed = self.noise
        noise = learned["log_noise"].exp() if fixed is None else output.new_full((), fixed)
        return Normal(output, noise, validate_args=False)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if self.noise is not None:
            return {}
        squares = (in_shape(target, output.shape) - output).square()
        spread = (squares.mean(0) if output.ndim == 2 else squares.mean()).sqrt()
        return {"log_noise": torch.where(spread > 0, spread, 1.0).log()}
