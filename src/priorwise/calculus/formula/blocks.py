"""Formulas in several weights: their coordinates, and the independent parts they fall into.

A block is a list of indices. A user may write a formula with `norm(mu)`, `trace(Sigma)` and
`Sigma[i, i]`; the calculus works on it `in_coordinates`, with only `mu[i]`, `sigma[i]`, the
covariances off the diagonal and `det(Sigma)`.
"""

import collections
import functools
import operator
from collections.abc import Iterable

import sympy

from priorwise.calculus.formula.algebra import terms
from priorwise.calculus.formula.symbols import (
    DETERMINANT,
    MU,
    NORMS,
    SIGMA,
    THETA,
    TRACE,
    covariance,
    euclidean,
    indexed,
    indices,
    norm,
    variables_of,
    vector,
)
from priorwise.errors import FormulaError

DEFAULT_DIMENSION = 2
MAX_DIMENSION = 1000


def coordinates(expression: sympy.Expr, dimension: int | None = None) -> list[int]:
    """The block's indices: those that the formula mentions, unless `dimension` says more."""
    mentioned = indices(expression)
    if plain := sorted(map(str, expression.free_symbols & {MU, SIGMA, THETA})):
        raise FormulaError(
            f"The formula is about a block of weights, so {plain[0]} needs an index, "
            f"as in {plain[0]}[0]."
        )
    if dimension is None:
        return mentioned or list(range(DEFAULT_DIMENSION))
    if not (isinstance(dimension, int) and max(mentioned, default=0) < dimension <= MAX_DIMENSION):
        raise FormulaError(
            f"The dimension must exceed every index and be at most {MAX_DIMENSION}, "
            f"but it is {dimension}."
        )
    return list(range(dimension))


def has_covariance(expression: sympy.Expr) -> bool:
    """Whether the formula mentions `Sigma`, and so is about correlated weights."""
    return any("Sigma" in variable.name for variable in variables_of(expression))


def in_coordinates(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """The formula with norms and the trace written out, and `sigma[i]**2` for `Sigma[i, i]`."""
    swap = {covariance(i, i): indexed(SIGMA, i) ** 2 for i in block}
    swap[TRACE] = sympy.Add(*swap.values())
    for whole, variable in NORMS.items():
        if expression.has(whole):
            swap[whole] = euclidean(vector(variable, block))
    return expression.xreplace(swap)


def as_radial(
    function: sympy.Expr, weights: list[sympy.Symbol], radius: sympy.Symbol
) -> sympy.Expr | None:
    """The function in terms of the norm of the weights, if it depends on nothing else."""
    others = sympy.Add(*(weight**2 for weight in weights[1:]))
    if function.xreplace({weights[0]: -weights[0]}) != function:
        return None
    radial = sympy.expand(function.xreplace({weights[0]: sympy.sqrt(radius**2 - others)}))
    return None if radial.has(*weights) else radial


def with_norms(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """The formula in `norm(theta)` again, if the weights enter through nothing else."""
    if not indices(expression, "theta"):
        return expression
    radial = as_radial(expression, vector(THETA, block), norm(THETA))
    return expression if radial is None else radial


def with_variances(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """The formula with `Sigma[i, i]` in place of `sigma[i]**2` again."""
    return expression.xreplace({indexed(SIGMA, i): sympy.sqrt(covariance(i, i)) for i in block})


def at_weights(expression: sympy.Expr, block: Iterable[int]) -> sympy.Expr:
    """The formula with `theta[i]` in place of each `mu[i]`."""
    return expression.xreplace({indexed(MU, i): indexed(THETA, i) for i in block})


def at_scale(expression: sympy.Expr, block: Iterable[int], sigma: sympy.Expr | int) -> sympy.Expr:
    """The formula with one value in place of every `sigma[i]`."""
    return expression.xreplace({indexed(SIGMA, i): sigma for i in block})


def off_diagonal(expression: sympy.Expr) -> set[sympy.Symbol]:
    """The symbols `Sigma[i, j]`, for different i and j, that the formula mentions."""
    return {s for s in expression.free_symbols if len(indices(s)) == 2}


def diagonal(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """The formula for a posterior whose weights are independent."""
    swap = dict.fromkeys(off_diagonal(expression), sympy.S.Zero)
    swap[DETERMINANT] = sympy.Mul(*(indexed(SIGMA, i) ** 2 for i in block))
    return expression.xreplace(swap)


def covariance_entry(i: int, j: int) -> sympy.Expr:
    """Entry (i, j) of the covariance matrix, in coordinates."""
    return indexed(SIGMA, i) ** 2 if i == j else covariance(i, j)


def by_indices(expression: sympy.Expr) -> dict[tuple[int, ...], sympy.Expr]:
    """The terms, gathered by the coordinates that they mention."""
    groups = collections.defaultdict(list)
    for summand in sympy.Add.make_args(expression):
        variables = variables_of(summand)
        parts = terms(summand, *variables) if variables else [(summand, sympy.S.One)]
        for coefficient, term in parts:
            groups[tuple(indices(term))].append(coefficient * term)
    return {block: sympy.Add(*parts) for block, parts in groups.items()}


def components(expression: sympy.Expr) -> tuple[sympy.Expr, dict[tuple[int, ...], sympy.Expr]]:
    """The formula as a constant plus parts that share no coordinate, keyed by their indices.

    Each part of a log-prior is an independent factor of the prior.
    """
    groups = by_indices(expression)
    constant = groups.pop((), sympy.S.Zero)
    linked: dict[int, set[int]] = {}
    for block in groups:
        union = functools.reduce(operator.or_, (linked.get(i, {i}) for i in block))
        linked |= dict.fromkeys(union, union)
    parts = collections.defaultdict(list)
    for block, part in groups.items():
        parts[tuple(sorted(linked[block[0]]))].append(part)
    return constant, {block: sympy.Add(*parts[block]) for block in sorted(parts)}
