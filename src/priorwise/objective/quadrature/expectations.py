"""The expectation of a function of theta, for tensors of weights."""

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.objective.quadrature.chunks import in_chunks
from priorwise.objective.quadrature.integral import integral
from priorwise.objective.quadrature.integrand import Integrand, Values, value_at
from priorwise.objective.quadrature.noise import noise_of

_SMALLEST_SIGMA = 1e-100  # stands for 0


def expectation(
    integrand: Integrand, values: Values, mu: Tensor, sigma: Tensor, family: calculus.Family
) -> Tensor:
    """E[integrand(theta)] for each weight, differentiable in `mu`, `sigma` and `values`.

    `integrand` is a formula in theta, or an elementwise callable `f(theta, **values)`. The
    result is deterministic, and computed in float64 whatever the dtype of `mu`.

    Panels are graded towards the integrand's `features`, then halved until each one's error
    estimate is below 1e-7 of the integrand's spread over the family. Values and gradients are
    then right to about 1e-8 of that spread. There are three limits: a callable's spike is found
    only if it is at 0 or wider than about 0.2% of its place; a wave that is not a periodic term
    of a formula is followed for about 1,000 periods; and a scale family's weights are kept
    within a factor exp(300) of `mu`.

    >>> one = torch.ones((), dtype=torch.float64)
    >>> expectation(abs(calculus.THETA), {}, 0 * one, one, calculus.get_family("gaussian"))
    tensor(0.7979, dtype=torch.float64)
    """
    if isinstance(integrand, sympy.Expr):
        names = {symbol.name for symbol in integrand.free_symbols}
        values = {name: value for name, value in values.items() if name in names}
    tensors = {n: v for n, v in values.items() if isinstance(v, Tensor) and _varies(v)}
    numbers = {name: float(value) for name, value in values.items() if name not in tensors}
    device = torch.device("cpu") if mu.device.type == "mps" else mu.device  # which lacks float64
    inputs = [x.to(device).double() for x in (mu, sigma, *tensors.values())]
    inputs = list(torch.broadcast_tensors(*inputs))

    def of_vectors(mu: Tensor, sigma: Tensor, *columns: Tensor) -> Tensor:
        own = numbers | {name: x[:, None] for name, x in zip(tensors, columns, strict=True)}
        if family.is_point or not len(mu):
            return value_at(integrand, own, mu[:, None])[:, 0]
        return integral(integrand, own, mu, sigma.clamp(min=_SMALLEST_SIGMA), noise_of(family))

    result = in_chunks(of_vectors, *(x.reshape(-1) for x in inputs))
    return result.reshape(inputs[0].shape).to(mu.dtype).to(mu.device)


def _varies(value: Tensor) -> bool:
    return value.ndim > 0 or value.requires_grad
