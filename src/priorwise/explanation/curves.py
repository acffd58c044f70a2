"""Torch objects as the NumPy functions that a plot takes where there is no formula."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from priorwise import calculus
from priorwise.explanation.setting import trainable
from priorwise.objective.penalties import KL, Penalty


def curves(
    function: Callable[..., Tensor] | None,
    prior: Distribution | None,
    repair: Penalty | None,
    family: calculus.Family,
) -> dict[str, Any]:
    found: dict[str, Any] = {"penalty": function}
    if isinstance(repair, KL):
        found["repair"] = functools.partial(repair.each, family=trainable(family))
    if kl := repair if isinstance(repair, KL) else prior and KL(prior):
        found["log_prior"] = lambda theta: -kl(theta, family="dirac")
    return {name: _on_arrays(curve) for name, curve in found.items() if curve}


def _on_arrays(function: Callable[..., Tensor]) -> Callable[..., np.ndarray]:
    @torch.no_grad()
    def on_arrays(*arguments: Any) -> np.ndarray:
        tensors = (torch.as_tensor(x, dtype=torch.float64) for x in arguments)
        return function(*torch.broadcast_tensors(*tensors)).numpy()

    return on_arrays
