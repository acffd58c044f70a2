"""E[f(theta)] over groups of independent weights."""

import functools
import math

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import SIGMA, THETA, Z, symbols
from priorwise.errors import ObjectiveError
from priorwise.formulas import TensorOperations, evaluate, program
from priorwise.quadrature.expectations import expectation
from priorwise.quadrature.table import noise_table

_NORM = symbols.norm(THETA)
_DRAWS = 256
_STEP = 0.6  # of the trapezoid rule in log(t), whose error is exp(-pi**2 / step)


def named_entries(formula: sympy.Expr, variable: sympy.Symbol, rows: Tensor) -> dict[str, Tensor]:
    """The values of the formula's `variable[i]` and `norm(variable)`, from the last axis."""
    indices = symbols.indices(formula, variable.name)
    entries = {symbols.indexed(variable, i).name: rows[..., i] for i in indices}
    if formula.has(symbols.norm(variable)):
        entries[symbols.norm(variable).name] = torch.linalg.vector_norm(rows, dim=-1)
    return entries


def group_expectation(
    function: sympy.Expr, mu: Tensor, sigma: Tensor, family: calculus.Family
) -> Tensor:
    """For a formula in `theta[i]` and `norm(theta)`, with one row per group. It is deterministic.

    Terms in one weight, and Gaussian means of a norm's powers up to 2, are right to 1e-6. Any
    other term is averaged over 256 fixed quasi-random draws, to about 1% of its spread.
    """
    if family.is_point:
        return evaluate(function, named_entries(function, THETA, mu), mu[:, 0])
    total, others = torch.zeros_like(mu[:, 0]), sympy.S.Zero
    for term in sympy.Add.make_args(function):
        size, power = term.as_coeff_exponent(_NORM)
        own = symbols.indices(term)
        if len(own) == 1 and not term.has(_NORM):
            single = symbols.as_scalar(term, *own)
            total = total + expectation(single, {}, mu[:, own[0]], sigma[:, own[0]], family)
        elif size.is_number and power == 2 and not family.multiplicative:
            total = total + float(size) * (mu**2 + float(family.variance) * sigma**2).sum(1)
        elif size.is_number and 0 < power < 2 and family.is_gaussian and not family.multiplicative:
            total = total + float(size) * _power_of_norm(float(power), mu, sigma)
        else:
            others += term
    if others != 0:
        noise = _draws(family, mu.shape[1]).to(mu)[:, None]
        at = {"mu": mu, "sigma": sigma, Z.name: noise}
        (theta,) = program(family.weight)(TensorOperations(mu.dtype, mu.device), at)
        total = total + evaluate(others, named_entries(others, THETA, theta), theta[..., 0]).mean(0)
    return total


def _power_of_norm(power: float, mu: Tensor, sigma: Tensor) -> Tensor:
    """S**a = a / Gamma(1 - a) * the integral of (1 - exp(-t*S)) / t**(1 + a), for S = norm**2.

    A Gaussian's E[exp(-t*S)] is a product over the weights. What is integrated is the gap to
    (E[S])**a, which vanishes quickly at both ends.
    """
    a, mean = power / 2, (mu**2 + sigma**2).sum(1, keepdim=True)
    squares, variances = (mu**2 / mean)[:, None], (sigma**2 / mean)[:, None]
    t = torch.arange(-14 / (2 - a), 15 / (a + mu.shape[1] / 2) + 4, _STEP).to(mu).exp()
    stretch = 2 * t[:, None] * variances
    log_transform = -(stretch.log1p() / 2 + t[:, None] * squares / (1 + stretch)).sum(2)
    # expm1 keeps the digits where both terms are near 1, and exp where both are near 0.
    gap = torch.where(t < 1, (-t).expm1() - log_transform.expm1(), (-t).exp() - log_transform.exp())
    return mean[:, 0] ** a * (1 + a / math.gamma(1 - a) * _STEP * (gap / t**a).sum(1))


@functools.lru_cache(maxsize=32)
def _draws(family: calculus.Family, size: int) -> Tensor:
    """Each weight gets the same evenly spaced quantiles, in a Sobol sequence's order."""
    density = family.log_density
    if density is None or density.has(SIGMA) or size > torch.quasirandom.SobolEngine.MAXDIM:
        raise ObjectiveError(
            f"This prior on groups of {size} cannot be integrated in the {family} family. "
            "Use family='gaussian', with smaller groups if they are very large."
        )
    levels = (torch.arange(_DRAWS, dtype=torch.float64) + 0.5) / _DRAWS
    quantiles = noise_table(family).icdf(levels)
    if family.variance.is_finite:  # evenly spaced quantiles have slightly light tails
        centre, variance = quantiles.mean(), quantiles.var(correction=0)
        quantiles = centre + (quantiles - centre) * (float(family.variance) / variance) ** 0.5
    cloud = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(_DRAWS)
    return quantiles[cloud.argsort(0).argsort(0)]
