"""The expectation of a function of theta, for tensors of weights."""

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.quadrature.chunks import in_chunks
from priorwise.quadrature.integral import integral
from priorwise.quadrature.integrand import Integrand, Values, rows_of, value_at
from priorwise.quadrature.noise import noise_of
from priorwise.quadrature.periodic import periodic_part

_SMALLEST_SIGMA = 1e-100  # stands for 0


def expectation(
    integrand: Integrand,
    values: Values,
    mu: Tensor,
    sigma: Tensor,
    family: calculus.Family,
    *,
    precision: float = 2.0**-52,
    strict: bool = False,
) -> Tensor:
    """E[integrand(theta)] for each weight, differentiable in `mu`, `sigma` and `values`.

    `integrand` is a formula in theta, or an elementwise callable `f(theta, **values)`. The
    result is deterministic, and computed in float64 whatever the dtype of `mu`.

    Panels are graded towards the integrand's `features`, then halved until each one's error
    estimate is below 1e-7 of the integrand's spread over the family. Values and gradients are
    then right to about 1e-8 of that spread, within three limits:

    - A callable's spike is found only if it is at 0, or wider than about 0.2% of its place.
    - A wave is followed for about 500 periods. A formula's periodic terms have no such limit,
      except in the uniform family.
    - A scale family's weights are kept within a factor exp(300) of `mu`.

    With `strict`, the result is NaN where the tolerance was not met. `precision` is the
    integrand's own relative rounding error.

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
        return of_formula(integrand, own, mu, sigma.clamp(min=_SMALLEST_SIGMA))

    def of_formula(part: Integrand, own: Values, mu: Tensor, sigma: Tensor) -> Tensor:
        waves = isinstance(part, sympy.Expr) and periodic_part(part, tuple(numbers.items()), family)
        if not waves or not (wide := sigma >= waves.wide_from).any():
            return integral(part, own, mu, sigma, noise_of(family), precision, strict)
        rest = of_formula(waves.rest, rows_of(own, wide), mu[wide], sigma[wide])
        result = torch.zeros_like(mu).masked_scatter(wide, rest + waves.mean(mu[wide], sigma[wide]))
        if wide.all():
            return result
        narrow = of_formula(part, rows_of(own, ~wide), mu[~wide], sigma[~wide])
        return result.masked_scatter(~wide, narrow)

    result = in_chunks(of_vectors, *(x.reshape(-1) for x in inputs))
    return result.reshape(inputs[0].shape).to(mu.dtype).to(mu.device)


def _varies(value: Tensor) -> bool:
    return value.ndim > 0 or value.requires_grad
