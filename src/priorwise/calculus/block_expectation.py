"""E_q[f(theta)] and its inverse over a block, for independent weights or a full covariance."""

import itertools
from collections.abc import Callable

import sympy

from priorwise.calculus import blocks
from priorwise.calculus.convergence import has_expectation
from priorwise.calculus.expectation import expectation
from priorwise.calculus.families import Family
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import (
    DETERMINANT,
    MU,
    SIGMA,
    THETA,
    at_coordinate,
    covariance,
    indexed,
    indices,
)
from priorwise.calculus.waves import terms


def block_entropy(family: Family, block: list[int], full: bool) -> sympy.Expr:
    if full:
        return sympy.log(DETERMINANT) / 2 + len(block) * family.entropy.xreplace({SIGMA: 1})
    return sympy.Add(*(at_coordinate(family.entropy, index) for index in block))


def block_expectation(
    function: sympy.Expr, family: Family, full: bool, stable: bool = True
) -> tuple[sympy.Expr, sympy.Expr]:
    """(closed, rest) with E[function] = closed + E[rest], in `mu[i]`, `sigma[i]` and `Sigma`."""
    closed, rest = [], []
    for block, group in blocks.by_indices(function).items():
        weights = [indexed(THETA, index) for index in block]
        for size, term in terms(group, *weights) if block else [(group, sympy.S.One)]:
            try:
                closed.append(size * _of_term(term, block, family, full, stable))
            except Undecided:
                rest.append(size * term)
    return sympy.Add(*closed), sympy.Add(*rest)


def _of_term(
    term: sympy.Expr, block: tuple[int, ...], family: Family, full: bool, stable: bool
) -> sympy.Expr:
    def smooth(function: sympy.Expr, sigma: sympy.Expr) -> sympy.Expr:
        if not has_expectation(function, family, SIGMA):
            raise Undecided("the expectation diverges")
        closed, rest = expectation(function, family, sigma, stable)
        if rest != 0:
            raise Undecided("no closed form")
        return closed

    if len(block) > 1 and family.is_gaussian and not family.multiplicative:
        for line in term.atoms(sympy.Add):  # one linear form of Gaussians is one Gaussian
            ridge = term.xreplace({line: THETA})
            if indices(ridge) or indices(line.diff(indexed(THETA, block[0]))):
                continue
            slopes = {i: line.diff(indexed(THETA, i)) for i in block}
            if not indices(sympy.Tuple(*slopes.values())):
                pairs = itertools.product(block, block) if full else zip(block, block, strict=True)
                variance = sum(
                    slopes[i] * slopes[j] * blocks.covariance_entry(i, j) for i, j in pairs
                )
                mean = line.xreplace({indexed(THETA, i): indexed(MU, i) for i in block})
                return smooth(ridge, SIGMA).xreplace({MU: mean, SIGMA: sympy.sqrt(variance)})
    if full:
        term = correlated(term, THETA, 1)
    return coordinatewise(term, THETA, MU, lambda f, i: smooth(f, indexed(SIGMA, i)))


def coordinatewise(
    function: sympy.Expr,
    source: sympy.Symbol,
    target: sympy.Symbol,
    step: Callable[[sympy.Expr, int], sympy.Expr],
) -> sympy.Expr:
    """Applies to each coordinate in turn a map from formulas in `source` to ones in `target`."""
    for index in indices(function, source.name):
        function = step(function.xreplace({indexed(source, index): source}), index)
        function = function.xreplace({target: indexed(target, index)})
    return function


def correlated(function: sympy.Expr, variable: sympy.Symbol, direction: int) -> sympy.Expr:
    """exp(direction * the sum over i < j of Sigma[i, j] d_i d_j): what correlations add."""
    block = indices(function, variable.name)
    if len(block) > 1 and not function.is_polynomial(*(indexed(variable, i) for i in block)):
        raise Undecided("correlations have a closed form only for polynomials")
    for i, j in itertools.combinations(block, 2):
        term, order = function, 0
        while (term := term.diff(indexed(variable, i), indexed(variable, j))) != 0:
            order += 1
            term *= direction * covariance(i, j) / order
            function += term
    return function
