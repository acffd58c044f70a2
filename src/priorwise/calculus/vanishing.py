"""The terms of a template that no prior can give, so that their coefficients must be 0.

Let a prior's smoothings, at all scales, be combinations of finitely many fixed functions of mu.
Their span is then closed under smoothing, so the log-prior is an exponential polynomial. Whatever
else the template holds, or whatever has no expectation in the family, must cancel.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple

import sympy

from priorwise.calculus.convergence import has_expectation
from priorwise.calculus.expectation import on_the_line
from priorwise.calculus.families import GAUSSIAN, Family
from priorwise.calculus.finding import DIVERGES, Refusal
from priorwise.calculus.free_scale import rough_at_some_scale
from priorwise.calculus.pieces import has_kinks, pieces, without_idle_kinks
from priorwise.calculus.printer import to_text
from priorwise.calculus.provisos import require_fault
from priorwise.calculus.several_weights import on_some_axis
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import MU, SIGMA, THETA, indices, variables_of
from priorwise.calculus.waves import gathered

_OTHER_SHAPE = Refusal("depends-on-scale", "a prior would give it another shape at each scale")


class Vanishing(NamedTuple):
    size: sympy.Expr
    otherwise: Refusal


def must_vanish(rest: sympy.Expr, family: Family, unknowns: list[sympy.Symbol]) -> list[Vanishing]:
    """`rest` is the part of a template, in `mu` or `mu[i]`, that has no closed inverse."""
    variables = variables_of(rest)
    means = [variable for variable in variables if variable.name.startswith("mu")]
    free = [*unknowns, *(variable for variable in variables if variable not in means)]
    shapes: dict[sympy.Expr, sympy.Expr] = collections.defaultdict(lambda: sympy.S.Zero)
    for term, size in gathered(rest, *means).items():
        if term.has(*free):
            raise Undecided("a term that has no closed inverse changes its shape with the scale")
        fixed, size = sympy.factor_terms(size).as_independent(*free, as_Add=False)
        shapes[size] += fixed * term
    if len(shapes) > 1 and not _are_independent(list(shapes.values()), family):
        raise Undecided("the terms that have no closed inverse may cancel each other")
    return [Vanishing(size, _refusal(shape, family)) for size, shape in shapes.items()]


def _are_independent(shapes: list[sympy.Expr], family: Family) -> bool:
    """They are if each has its first kink at a place of its own. One may have no kink."""
    if any(map(indices, shapes)):
        return False
    lines = (without_idle_kinks(on_the_line(shape, MU, family), MU) for shape in shapes)
    firsts = {pieces(line, MU)[0].high if has_kinks(line, MU) else None for line in lines}
    return len(firsts) == len(shapes)


def _refusal(shape: sympy.Expr, family: Family) -> Refusal:
    test = functools.partial(_on_a_line, family=family)
    block = tuple(indices(shape))
    if not (refusal := on_some_axis(shape, block, family, test) if block else test(shape)):
        raise Undecided(f"{to_text(shape)} has no closed inverse")
    require_fault(shape, refusal)
    return refusal


def _on_a_line(shape: sympy.Expr, family: Family) -> Refusal | None:
    if refusal := rough_at_some_scale(shape, family):
        return refusal
    if not has_expectation(shape.xreplace({MU: THETA}), family, SIGMA):
        return DIVERGES
    # What is too rough for Gaussian noise is no exponential polynomial.
    refusal = rough_at_some_scale(on_the_line(shape, MU, family), GAUSSIAN)
    return refusal and dataclasses.replace(_OTHER_SHAPE, culprit=refusal.culprit)
