"""The expectation of a function of theta under a family, for single weights and for groups."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.devices import capable
from priorwise.calculus import SIGMA, THETA, Z
from priorwise.calculus.formula import symbols
from priorwise.errors import ObjectiveError
from priorwise.formulas import TensorOperations, evaluate, program
from priorwise.quadrature.adaptive import adaptive_mean
from priorwise.quadrature.chunks import in_chunks
from priorwise.quadrature.integrand import EPSILON, Integrand, Values, rows_of, value_at
from priorwise.quadrature.table import noise_table

_SMALLEST_SIGMA = 1e-100  # stands for 0
_HARMONICS = 128
_LARGEST_HARMONIC = 64  # of the waves that a formula itself names
_FREQUENCY = sympy.Symbol("frequency", positive=True)
_NORM = symbols.norm(THETA)
_DRAWS = 256
_LOG_STEP = 0.6  # of the trapezoid rule in log(t), whose error is exp(-pi**2 / step)


def expectation(
    integrand: Integrand,
    values: Values,
    mu: Tensor,
    sigma: Tensor,
    family: calculus.Family,
    *,
    precision: float = EPSILON,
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
    integrand's relative rounding error.

    >>> one = torch.ones((), dtype=torch.float64)
    >>> expectation(abs(calculus.THETA), {}, 0 * one, one, calculus.get_family("gaussian"))
    tensor(0.7979, dtype=torch.float64)
    """
    if isinstance(integrand, sympy.Expr):
        names = {symbol.name for symbol in integrand.free_symbols}
        values = {name: value for name, value in values.items() if name in names}
    tensors = {
        name: value
        for name, value in values.items()
        if isinstance(value, Tensor) and (value.ndim > 0 or value.requires_grad)
    }
    numbers = {name: float(value) for name, value in values.items() if name not in tensors}
    device = capable(mu.device)
    inputs = [x.to(device).double() for x in (mu, sigma, *tensors.values())]
    inputs = list(torch.broadcast_tensors(*inputs))

    def of_chunk(mu: Tensor, sigma: Tensor, *vectors: Tensor) -> Tensor:
        values = numbers | {name: x[:, None] for name, x in zip(tensors, vectors, strict=True)}
        if family.is_point or not len(mu):
            return value_at(integrand, values, mu[:, None])[:, 0]
        return mean(integrand, values, mu, sigma.clamp(min=_SMALLEST_SIGMA))

    def mean(f: Integrand, values: Values, mu: Tensor, sigma: Tensor) -> Tensor:
        """By quadrature, except for periodic terms at weights that span many of their waves."""
        periodic = None
        if isinstance(f, sympy.Expr):
            periodic = _periodic_part(f, tuple(numbers.items()), family)
        if periodic is None or not (wide := sigma >= periodic.least_sigma).any():
            return adaptive_mean(f, values, mu, sigma, family, precision=precision, strict=strict)
        rest = mean(periodic.rest, rows_of(values, wide), mu[wide], sigma[wide])
        at_wide = rest + periodic.mean(mu[wide], sigma[wide])
        result = torch.zeros_like(mu).masked_scatter(wide, at_wide)
        if wide.all():
            return result
        at_narrow = mean(f, rows_of(values, ~wide), mu[~wide], sigma[~wide])
        return result.masked_scatter(~wide, at_narrow)

    result = in_chunks(of_chunk, *(x.reshape(-1) for x in inputs))
    return result.reshape(inputs[0].shape).to(mu.dtype).to(mu.device)


class _PeriodicPart(NamedTuple):
    """A formula's periodic terms, averaged by their Fourier series rather than wave by wave.

    From `least_sigma` on, E[formula] = mean(mu, sigma) + E[rest].
    """

    rest: sympy.Expr
    least_sigma: float
    mean: Callable[[Tensor, Tensor], Tensor]


@functools.lru_cache(maxsize=128)
def _periodic_part(
    formula: sympy.Expr, numbers: tuple[tuple[str, float], ...], family: calculus.Family
) -> _PeriodicPart | None:
    """The terms of the formula that share a period, if there are any and the family suits."""
    if family.multiplicative or not formula.has(sympy.sin, sympy.cos):
        return None
    values = dict(numbers)
    terms = sympy.Add.make_args(sympy.expand_mul(formula, deep=False))
    frequencies = {term: found for term in terms if (found := _frequency(term, values))}
    if not frequencies:
        return None
    lowest = min(frequencies.values())
    wave = sympy.Add(*(term for term, f in frequencies.items() if _is_harmonic(f, lowest)))
    rest = sympy.Add(*terms) - wave

    if family.analytic_width != 0:  # so smooth a density leaves nothing of a wave but its average
        average = float(_fourier_series(wave, values, lowest, 1)[0, 0])
        radians = 8.0 if family.is_gaussian else 30 / float(family.analytic_width)
        return _PeriodicPart(rest, radians / lowest, lambda mu, sigma: average + 0 * (mu + sigma))

    # Otherwise each harmonic is damped by the family's characteristic function.
    if not family.mgf:
        return None
    damping = family.mgf.xreplace({symbols.S: sympy.I * _FREQUENCY})
    if damping.has(sympy.I) or not damping.is_rational_function(SIGMA):
        return None
    cosines, sines = _fourier_series(wave, values, lowest, _HARMONICS)

    def mean(mu: Tensor, sigma: Tensor) -> Tensor:
        k = lowest * torch.arange(_HARMONICS, device="cpu").to(mu)
        phase = mu[:, None] * k
        size = evaluate(damping, {"sigma": sigma[:, None], _FREQUENCY.name: k}, phase)
        return (size * (cosines.to(mu) * phase.cos() + sines.to(mu) * phase.sin())).sum(1)

    return _PeriodicPart(rest, 2 * math.pi / lowest, mean)


def _frequency(term: sympy.Expr, values: dict[str, float]) -> float | None:
    """A term's lowest angular frequency, if theta occurs only in waves that are its harmonics."""
    waves = [wave for wave in term.atoms(sympy.sin, sympy.cos) if wave.has(THETA)]
    rates = [wave.args[0].diff(THETA) for wave in waves]
    names = {symbol.name for symbol in term.free_symbols - {THETA}}
    if not waves or names - set(values) or any(rate.has(THETA) for rate in rates):
        return None
    if term.xreplace({wave: sympy.Dummy() for wave in waves}).has(THETA):
        return None
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    frequencies = [abs(float(evaluate(rate, values, like))) for rate in rates]
    lowest = min(frequencies)
    return lowest if lowest and all(_is_harmonic(f, lowest) for f in frequencies) else None


def _is_harmonic(frequency: float, lowest: float) -> bool:
    ratio = frequency / lowest
    return ratio <= _LARGEST_HARMONIC and abs(ratio - round(ratio)) < 1e-12


@torch.no_grad()
def _fourier_series(
    wave: sympy.Expr, values: dict[str, float], frequency: float, count: int
) -> Tensor:
    """The first `count` Fourier coefficients: a row for the cosines and one for the sines."""

    def projected(theta: Tensor, k: Tensor, shift: Tensor) -> Tensor:
        height = value_at(wave, values, theta)
        return height * torch.cos(k * frequency * theta - shift) * (1 + k.sign())

    # Each coefficient is a mean under a uniform distribution that is one period wide.
    k = torch.arange(count, dtype=torch.float64, device="cpu").repeat(2)
    shift = k.new_tensor([0, math.pi / 2]).repeat_interleave(count)
    half_period = torch.full_like(k, math.pi / frequency)
    columns, uniform = {"k": k[:, None], "shift": shift[:, None]}, calculus.get_family("uniform")
    means = adaptive_mean(projected, columns, 1.0371 * half_period, half_period, uniform)
    return means.reshape(2, count)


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
    """The mean of a formula in `theta[i]` and `norm(theta)`, for each row of independent weights.

    Terms in one weight, and Gaussian means of a norm's powers up to 2, are right to 1e-6. Any
    other term is averaged over 256 fixed quasi-random draws, to about 1% of its spread.
    """
    if family.is_point:
        return evaluate(function, named_entries(function, THETA, mu), mu[:, 0])
    total, sampled = torch.zeros_like(mu[:, 0]), sympy.S.Zero
    for term in sympy.Add.make_args(function):
        multiple, power = term.as_coeff_exponent(_NORM)
        indices = symbols.indices(term)
        is_norm_power = multiple.is_number and not family.multiplicative
        if len(indices) == 1 and not term.has(_NORM):
            (i,) = indices
            mean = expectation(symbols.as_scalar(term, i), {}, mu[:, i], sigma[:, i], family)
        elif is_norm_power and power == 2:
            mean = float(multiple) * (mu**2 + float(family.variance) * sigma**2).sum(1)
        elif is_norm_power and 0 < power < 2 and family.is_gaussian:
            mean = float(multiple) * _gaussian_norm_moment(float(power), mu, sigma)
        else:
            sampled += term
            continue
        total = total + mean
    if sampled != 0:
        noise = _quasi_random_noise(family, mu.shape[1]).to(mu)[:, None]
        at = {"mu": mu, "sigma": sigma, Z.name: noise}
        (theta,) = program(family.weight)(TensorOperations(mu.dtype, mu.device), at)
        entries = named_entries(sampled, THETA, theta)
        total = total + evaluate(sampled, entries, theta[..., 0]).mean(0)
    return total


def _gaussian_norm_moment(power: float, mu: Tensor, sigma: Tensor) -> Tensor:
    """E[norm**power] for each row of independent Gaussian weights, with `power` below 2.

    For S = norm**2, S**a = a / Gamma(1 - a) * the integral of (1 - exp(-t*S)) / t**(1 + a).
    A Gaussian's E[exp(-t*S)] is a product over the weights. What is integrated is the gap to
    (E[S])**a, which vanishes quickly at both ends.
    """
    a, mean = power / 2, (mu**2 + sigma**2).sum(1, keepdim=True)
    squares, variances = (mu**2 / mean)[:, None], (sigma**2 / mean)[:, None]
    t = (
        torch.arange(-14 / (2 - a), 15 / (a + mu.shape[1] / 2) + 4, _LOG_STEP, device="cpu")
        .to(mu)
        .exp()
    )
    stretch = 2 * t[:, None] * variances
    log_transform = -(stretch.log1p() / 2 + t[:, None] * squares / (1 + stretch)).sum(2)
    # expm1 keeps the digits where both terms are near 1, and exp where both are near 0.
    gap = torch.where(t < 1, (-t).expm1() - log_transform.expm1(), (-t).exp() - log_transform.exp())
    return mean[:, 0] ** a * (1 + a / math.gamma(1 - a) * _LOG_STEP * (gap / t**a).sum(1))


@functools.lru_cache(maxsize=32)
def _quasi_random_noise(family: calculus.Family, size: int) -> Tensor:
    """Fixed draws for a group: evenly spaced quantiles for each weight, in a Sobol order."""
    density = family.log_density
    if density is None or density.has(SIGMA) or size > torch.quasirandom.SobolEngine.MAXDIM:
        raise ObjectiveError(
            f"This prior on groups of {size} cannot be integrated in the {family} family. "
            "Use family='gaussian', with smaller groups if they are very large."
        )
    levels = (torch.arange(_DRAWS, dtype=torch.float64, device="cpu") + 0.5) / _DRAWS
    quantiles = noise_table(family).icdf(levels)
    if family.variance.is_finite:  # evenly spaced quantiles have slightly light tails
        centre, variance = quantiles.mean(), quantiles.var(correction=0)
        quantiles = centre + (quantiles - centre) * (float(family.variance) / variance) ** 0.5
    cloud = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(_DRAWS)
    return quantiles[cloud.argsort(0).argsort(0)]
