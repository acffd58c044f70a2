"""Torch's own distribution for a log-density, where it has one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import sympy
import torch
from sympy import log, sqrt
from torch import distributions
from torch.distributions import Distribution

from priorwise.calculus import THETA

_X = sympy.Symbol("theta", positive=True)
_Match = tuple[Callable[..., Distribution], Sequence[sympy.Expr]]


def recognise(log_prior: sympy.Expr, positive: bool) -> Distribution | None:
    """None for a log-density with any symbol but theta.

    >>> recognise(-2 * abs(THETA - 1), positive=False)
    Laplace(loc: 1.0, scale: 0.5)
    """
    if log_prior.free_symbols != {THETA} or sympy.count_ops(log_prior) > 40:
        return None
    shape = log_prior.xreplace({THETA: _X}) if positive else log_prior
    shape = sympy.expand_mul(sympy.expand_log(shape)).as_independent(_X, THETA, as_Add=True)[1]
    for kind, arguments in _on_the_positives(shape) if positive else _on_the_line(shape):
        with contextlib.suppress(TypeError, ValueError):  # a parameter is out of range
            numbers = (torch.tensor(float(x), dtype=torch.float64) for x in arguments)
            return kind(*numbers)
    return None


def _on_the_line(shape: sympy.Expr) -> Iterator[_Match]:
    if square := _completed_square(-shape, THETA):
        yield distributions.Normal, (square[1], 1 / sqrt(2 * square[0]))
    size, call = shape.as_independent(THETA, as_Add=False)
    if call.func is sympy.Abs and (line := _coefficients(call.args[0], THETA, 1)):
        yield distributions.Laplace, (-line[1] / line[0], -1 / (size * abs(line[0])))
    if call.func is log and (square := _completed_square(call.args[0], THETA)):
        (a, centre, least), df = square, -2 * size - 1
        if df == 1:
            yield distributions.Cauchy, (centre, sqrt(least / a))
        yield distributions.StudentT, (df, centre, sqrt(least / (a * df)))
    slope = -shape.coeff(THETA)
    if slope.is_number and slope != 0:
        wall = sympy.powsimp(-(shape + slope * THETA) * sympy.exp(slope * THETA))
        if wall.is_number:
            yield distributions.Gumbel, (log(wall) / slope, 1 / slope)


def _on_the_positives(shape: sympy.Expr) -> Iterator[_Match]:
    if square := _completed_square(-shape.xreplace({log(_X): THETA}) - THETA, THETA):
        yield distributions.LogNormal, (square[1], 1 / sqrt(2 * square[0]))
    power = shape.coeff(log(_X))
    size, rest = (shape - power * log(_X)).as_independent(_X, as_Add=False)
    if rest == _X and power == 0:
        yield distributions.Exponential, (-size,)
    if rest == _X:
        yield distributions.Gamma, (power + 1, -size)
    if rest == 1 / _X:
        yield distributions.InverseGamma, (-power - 1, -size)
    if rest == _X**2 and power == 0:
        yield distributions.HalfNormal, (1 / sqrt(-2 * size),)
    if rest.func is log and power == 0 and size == -1:
        square = _completed_square(rest.args[0], _X)
        if square and square[1] == 0:
            yield distributions.HalfCauchy, (sqrt(square[2] / square[0]),)


def _coefficients(formula: sympy.Expr, x: sympy.Symbol, degree: int) -> list[sympy.Expr] | None:
    if formula.free_symbols != {x} or not formula.is_polynomial(x):
        return None
    found = sympy.Poly(formula, x).all_coeffs()
    return found if len(found) == degree + 1 else None


def _completed_square(formula: sympy.Expr, x: sympy.Symbol) -> tuple[sympy.Expr, ...] | None:
    """(a, m, c) with formula = a * (x - m)**2 + c."""
    if not (found := _coefficients(formula, x, 2)):
        return None
    a, b, c = found
    return a, -b / (2 * a), c - b**2 / (4 * a)
