"""Formulas in several weights: their coordinates, and the independent parts they fall into."""

import collections
import functools
import operator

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
    return any("Sigma" in variable.name for variable in variables_of(expression))


def in_coordinates(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """With norms and the trace written out, and `sigma[i]**2` for `Sigma[i, i]`."""
    swap = {covariance(i, i): indexed(SIGMA, i) ** 2 for i in block}
    swap[TRACE] = sympy.Add(*swap.values())
    for whole, variable in NORMS.items():
        if expression.has(whole):
            swap[whole] = euclidean(indexed(variable, i) for i in block)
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
    """With `norm(theta)` again, if the weights enter through nothing else."""
    if not indices(expression, "theta"):
        return expression
    radial = as_radial(expression, [indexed(THETA, i) for i in block], norm(THETA))
    return expression if radial is None else radial


def with_variances(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """With `Sigma[i, i]` again."""
    return expression.xreplace({indexed(SIGMA, i): sympy.sqrt(covariance(i, i)) for i in block})


def off_diagonal(expression: sympy.Expr) -> set[sympy.Symbol]:
    return {s for s in expression.free_symbols if len(indices(s)) == 2}


def diagonal(expression: sympy.Expr, block: list[int]) -> sympy.Expr:
    """The formula for a posterior whose weights are independent."""
    swap = dict.fromkeys(off_diagonal(expression), sympy.S.Zero)
    swap[DETERMINANT] = sympy.Mul(*(indexed(SIGMA, i) ** 2 for i in block))
    return expression.xreplace(swap)


def covariance_entry(i: int, j: int) -> sympy.Expr:
    return indexed(SIGMA, i) ** 2 if i == j else covariance(i, j)


def by_indices(expression: sympy.Expr) -> dict[tuple[int, ...], sympy.Expr]:
    """The terms, gathered by the coordinates that they mention."""
    groups = collections.defaultdict(list)
    for summand in sympy.Add.make_args(expression):
        own = variables_of(summand)
        for coefficient, term in terms(summand, *own) if own else [(summand, sympy.S.One)]:
            groups[tuple(indices(term))].append(coefficient * term)
    return {block: sympy.Add(*parts) for block, parts in groups.items()}


def components(expression: sympy.Expr) -> tuple[sympy.Expr, dict[tuple[int, ...], sympy.Expr]]:
    """A constant, and parts that share no coordinate. Each is a factor of the prior."""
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
