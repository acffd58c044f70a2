"""The few numbers of a blend or a calibration, by L-BFGS."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from priorwise.engine.lbfgs import lbfgs


def minimise(cost: Callable[[Tensor], Tensor], size: int) -> tuple[Tensor, float]:
    """The minimiser and the minimum, for a search that starts from 0."""

    def with_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, requires_grad=True)
        value = cost(point)
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    found = lbfgs(with_gradient, size, limit=20, maxiter=60, ftol=1e-7)  # they are logarithms
    return torch.from_numpy(found.x), float(found.fun)
