"""Periodic terms under a family so wide that following every wave would take too long."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import SIGMA, THETA
from priorwise.calculus.symbols import S
from priorwise.formulas import evaluate
from priorwise.quadrature.integral import integral
from priorwise.quadrature.noise import noise_of

_HARMONICS = 128
_LARGEST_RATIO = 64
_FREQUENCY = sympy.Symbol("frequency", positive=True)


@dataclass(frozen=True)
class Periodic:
    """From `wide_from` on, E[integrand] = mean(mu, sigma) + E[rest]."""

    rest: sympy.Expr
    wide_from: float
    mean: Callable[[Tensor, Tensor], Tensor]


@functools.lru_cache(maxsize=128)
def periodic_part(
    integrand: sympy.Expr, numbers: tuple[tuple[str, float], ...], family: calculus.Family
) -> Periodic | None:
    """The terms of the integrand that share a period, if there are any and the family suits."""
    if family.multiplicative or not integrand.has(sympy.sin, sympy.cos):
        return None
    values = dict(numbers)
    terms = {
        t: _frequency(t, values)
        for t in sympy.Add.make_args(sympy.expand_mul(integrand, deep=False))
    }
    frequency = min(filter(None, terms.values()), default=None)
    if frequency is None:
        return None
    wave = sympy.Add(*(t for t, own in terms.items() if own and _is_whole(own / frequency)))
    rest = sympy.Add(*terms) - wave
    if family.analytic_width != 0:  # such smoothing leaves nothing of a wave but its level
        level = float(_coefficients(wave, values, frequency, 1)[0, 0])
        reach = 8.0 if family.is_gaussian else 30 / float(family.analytic_width)
        return Periodic(rest, reach / frequency, lambda mu, sigma: level + 0 * (mu + sigma))
    damping = family.mgf and family.mgf.xreplace({S: sympy.I * _FREQUENCY})
    if not damping or damping.has(sympy.I) or not damping.is_rational_function(SIGMA):
        return None
    cosines, sines = _coefficients(wave, values, frequency, _HARMONICS)

    def mean(mu: Tensor, sigma: Tensor) -> Tensor:
        k = frequency * torch.arange(_HARMONICS).to(mu)
        phase = mu[:, None] * k
        size = evaluate(damping, {"sigma": sigma[:, None], _FREQUENCY.name: k}, phase)
        return (size * (cosines.to(mu) * phase.cos() + sines.to(mu) * phase.sin())).sum(1)

    return Periodic(rest, 2 * math.pi / frequency, mean)


def _frequency(term: sympy.Expr, values: dict[str, float]) -> float | None:
    """The lowest angular frequency, if theta occurs only in waves that are its harmonics."""
    waves = [wave for wave in term.atoms(sympy.sin, sympy.cos) if wave.has(THETA)]
    slopes = [wave.args[0].diff(THETA) for wave in waves]
    names = {symbol.name for symbol in term.free_symbols - {THETA}}
    if not waves or names - set(values) or any(slope.has(THETA) for slope in slopes):
        return None
    if term.xreplace({wave: sympy.Dummy() for wave in waves}).has(THETA):
        return None
    like = torch.zeros((), dtype=torch.float64)
    rates = [abs(float(evaluate(slope, values, like))) for slope in slopes]
    return min(rates) if min(rates) and all(_is_whole(r / min(rates)) for r in rates) else None


def _is_whole(ratio: float) -> bool:
    return ratio <= _LARGEST_RATIO and abs(ratio - round(ratio)) < 1e-12


@torch.no_grad()
def _coefficients(
    wave: sympy.Expr, values: dict[str, float], frequency: float, count: int
) -> Tensor:
    """The Fourier series: a row for the cosines and one for the sines."""

    def harmonic(theta: Tensor, k: Tensor, shift: Tensor) -> Tensor:
        height = evaluate(wave, {**values, "theta": theta}, theta)
        return height * torch.cos(k * frequency * theta - shift) * (1 + k.sign())

    k = torch.arange(count, dtype=torch.float64).repeat(2)
    shift = k.new_tensor([0, math.pi / 2]).repeat_interleave(count)
    half = torch.full_like(k, math.pi / frequency)
    noise = noise_of(calculus.get_family("uniform"))
    columns = {"k": k[:, None], "shift": shift[:, None]}
    return integral(harmonic, columns, 1.0371 * half, half, noise, 2.0**-52, False).reshape(
        2, count
    )
