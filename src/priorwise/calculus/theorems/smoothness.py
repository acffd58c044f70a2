"""Condition (ii) and Proposition 2: a KL is at least as smooth as the family makes it.

Up to the entropy, a KL is a convolution g(mu) = E[f(mu + N)]. Whatever f is, g is continuous, and:

- with Laplace noise, it has a continuous derivative;
- with a smooth density, it has derivatives of every order;
- it is analytic within `analytic_width * sigma` of the real line;
- with Gaussian noise, |g(x + iy)| grows at most like exp(y**2 / (2 * sigma**2)).

A penalty that breaks one of these is `too-rough`. Passing them all proves nothing.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.expectation import has_expectation
from priorwise.calculus.analysis.identity import constant_value
from priorwise.calculus.analysis.integrability import singular_points
from priorwise.calculus.analysis.piecewise import (
    STEPS,
    has_kinks,
    jump,
    pieces,
    switches,
    without_kinks,
    zeros_and_poles,
)
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.calculus.analysis.signs import witness
from priorwise.calculus.analysis.singularities import singularity_within, vertical_growth
from priorwise.calculus.families import LAPLACE, Family
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import (
    FAILURES,
    precise,
    real_function,
    significant,
    signum,
)
from priorwise.calculus.formula.grammar import is_writable
from priorwise.calculus.formula.symbols import MU, SIGMA, THETA
from priorwise.calculus.theorems.findings import ISOLATED_JUMP, Refusal

_NEAR = [sympy.Rational(1, 10**digits) for digits in (10, 20, 40)]
# What a discontinuity is called in the value, in the first derivative, and in any other.
_DEFECTS = ("a jump or an infinite value", "a kink", "a jump in a higher derivative")


class Breakpoint(NamedTuple):
    """A real point at which the penalty may be rough, and the smooth formula on each side."""

    point: sympy.Expr
    left: sympy.Expr
    right: sympy.Expr


def roughness(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> Refusal | None:
    """The first sign that the penalty is too rough. It must be in the additive variable."""
    if refusal := isolated_jump(penalty):
        return refusal
    numeric = penalty.xreplace(witness())
    if refusal := _on_the_real_line(penalty, numeric, family):
        return refusal
    if family.analytic_width == 0:
        return None
    return _in_the_complex_plane(penalty, numeric, family, sigma)


def _on_the_real_line(penalty: sympy.Expr, numeric: sympy.Expr, family: Family) -> Refusal | None:
    """A jump, a kink or a change of formula. `numeric` is the penalty at a witness."""
    orders = _continuous_orders(family)
    for join in _breakpoints(numeric):
        defects = (_DEFECTS[min(k, 2)] for k in range(orders) if _is_discontinuous(join, k))
        defect = next(defects, None)
        if not defect and family.analytic_width != 0 and _changes_formula(join):
            defect = "a change of formula"
        if defect:
            return Refusal(
                "too-rough",
                f"it has {defect} at {_variable_name(family)} = {float(join.point):.4g}, which "
                f"smoothing by the {family} family would remove",
                faulty_part=_change_of_formula(penalty, family, orders),
            )
    return None


def _in_the_complex_plane(
    penalty: sympy.Expr, numeric: sympy.Expr, family: Family, sigma: sympy.Expr
) -> Refusal | None:
    """A singularity inside the family's strip, or more growth than a Gaussian allows."""
    branch = _branch_at(numeric, sympy.Rational(10, 27))
    width = float(family.analytic_width * sigma)
    if (point := singularity_within(branch, MU, width * (1 - 1e-9))) is not None:
        place = f"{round(point.real, 4) + 0:g}"  # adding 0 turns -0.0 into 0.0
        if abs(point.imag) > 1e-12:
            place += f" +/- {abs(point.imag):.4g}i"
        return Refusal(
            "too-rough",
            f"it has a pole or branch point at {_variable_name(family)} = {place}, where any "
            f"function smoothed by the {family} family is analytic",
            faulty_part=_varying_part(penalty, anywhere=width == float("inf")),
        )
    if family.is_gaussian and (excess := excess_growth(branch, family, sigma)) > 1.001:
        return Refusal(
            "too-rough",
            "off the real line it outgrows exp(y**2/(2*sigma**2)), which bounds any Gaussian "
            "smoothing",
            residual=min(excess - 1, 1.0),
            faulty_part=_varying_part(penalty, anywhere=excess > 1e6),
        )
    return None


def _continuous_orders(family: Family) -> int:
    """How many derivatives to test for continuity, counting the value itself."""
    if family == LAPLACE:
        return 2
    return 5 if family.smooth else 1


def _variable_name(family: Family) -> str:
    return "log(mu)" if family.multiplicative else "mu"


def isolated_jump(penalty: sympy.Expr) -> Refusal | None:
    """Refuses a value that stands apart from both of its sides, as the L0 penalty's does at 0.

    No integral sees it, and nor do the formula's pieces, but every KL is continuous.
    """
    parts = sympy.Add.make_args(penalty)
    stepped = sympy.Add(*(part for part in parts if any(s.has(MU) for s in part.atoms(*STEPS))))
    numeric = stepped.xreplace(witness()).xreplace({SIGMA: sympy.Rational(5, 7)})
    for switch in switches(numeric):
        with contextlib.suppress(Undecided, KeyError, *FAILURES):
            for point in zeros_and_poles(switch, MU):
                if not is_writable(value := numeric.subs(MU, point)):
                    continue
                gap = significant(numeric - value, 150)
                sides = ([abs(gap({MU: point + s * near})) for near in _NEAR[1:]] for s in (1, -1))
                if all(nearer > 0.999999 * near > 0 for near, nearer in sides):
                    return dataclasses.replace(ISOLATED_JUMP, faulty_part=stepped)
    return None


def excess_growth(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> float:
    """The penalty's growth away from the real line, over the most that a Gaussian allows."""
    try:  # slanted lines are bounded too, if it grows at most exponentially along the real one
        tame = has_expectation(penalty.xreplace({MU: THETA}), LAPLACE, _NEAR[0])
    except Undecided:
        tame = False
    try:
        return vertical_growth(penalty, MU, slanted=tame) * 2 * float(sigma) ** 2
    except FAILURES:
        return float("nan")


def _change_of_formula(penalty: sympy.Expr, family: Family, orders: int) -> sympy.Expr:
    """A refusal's `faulty_part`, which varies with mu unless constants make the pieces join."""
    rough = sympy.Add(*(term for term in sympy.Add.make_args(penalty) if has_kinks(term, MU)))
    if penalty.free_symbols == {MU}:
        return rough
    try:
        neighbours = list(itertools.pairwise(pieces(rough, MU)))
    except Undecided:
        return rough
    for order, (left, right) in itertools.product(range(orders), neighbours):
        gap = jump(left, right, MU, order)
        with contextlib.suppress(*FAILURES):
            if is_writable(gap) and significant(gap)(witness()):
                return MU * gap
    if neighbours and family.analytic_width == 0:  # a change of formula is no fault in itself
        raise Undecided("the verdict depends on the values of the constants")
    if not neighbours:  # a pole or a branch point
        return _varying_part(penalty, anywhere=True)
    return MU * (neighbours[0][1].formula - neighbours[0][0].formula)


def _varying_part(penalty: sympy.Expr, anywhere: bool) -> sympy.Expr:
    """The terms that are not polynomials, as a refusal's `faulty_part`.

    Unless the fault may lie `anywhere`, it is undecided if a constant could move the fault.
    """
    inner = (part for part in penalty.atoms(sympy.Function, sympy.Pow) if part.has(MU))
    if not anywhere and any(part.free_symbols != {MU} for part in inner):
        raise Undecided("the verdict depends on the values of the constants")
    return sympy.Add(*(t for t in sympy.Add.make_args(penalty) if not t.is_polynomial(MU)))


def _breakpoints(penalty: sympy.Expr) -> Iterator[Breakpoint]:
    """The penalty's kinks and real singular points."""
    try:
        points = [piece.low for piece in pieces(penalty, MU)[1:]]
    except Undecided:
        points = list(_kinks_by_bisection(penalty))
    with contextlib.suppress(Undecided):
        points += singular_points(penalty, MU)
    for point in dict.fromkeys(points):
        left, right = _branch_at(penalty, point - _NEAR[2]), _branch_at(penalty, point + _NEAR[2])
        yield Breakpoint(point, left, right)


def _branch_at(penalty: sympy.Expr, point: sympy.Expr) -> sympy.Expr:
    """The smooth formula that the penalty follows around a point."""

    def decide(switch: sympy.Expr) -> int:
        return signum(significant(switch, 120)({MU: point}).real)

    return without_kinks(penalty, decide, MU)


def _kinks_by_bisection(penalty: sympy.Expr) -> Iterator[sympy.Expr]:
    """Some of the kinks whose places have no formula, by bisection to 60 digits."""
    steps = [side * 1.13**k for k in range(-80, 120) for side in (1, -1)]
    for switch in switches(penalty):
        grid = sorted(c + step for c in (0, *landmarks(switch, MU)) for step in steps)
        coarse, fine = real_function(switch, MU), precise(switch, 70)
        brackets = [(a, b) for a, b in itertools.pairwise(grid) if coarse(a) * coarse(b) < 0]
        for bracket in sorted(brackets, key=lambda ends: abs(ends[0]))[:3]:
            low, high = map(sympy.Rational, bracket)
            rising = fine({MU: high}) > 0
            for _ in range(210):
                middle = (low + high) / 2
                low, high = (low, middle) if (fine({MU: middle}) > 0) == rising else (middle, high)
            yield low


def _is_discontinuous(join: Breakpoint, order: int) -> bool:
    """Whether the derivative of this order jumps or is infinite at the point."""
    gap = sympy.Dummy(positive=True)
    left, right = (
        side.diff(MU, order).xreplace({MU: join.point + direction * gap})
        for side, direction in ((join.left, -1), (join.right, 1))
    )
    try:
        jumps = [abs(significant(right - left, 150)({gap: near})) for near in _NEAR[1:]]
        if jumps[1] and jumps[1] > 0.999999 * jumps[0]:
            return True
        for side in (left, right):
            steps = [
                abs(significant(side - side.xreplace({gap: gap**2}), 250)({gap: near}))
                for near in _NEAR[:2]
            ]
            if steps[1] and steps[1] > steps[0]:
                return True
    except FAILURES:
        pass
    return False


def _changes_formula(join: Breakpoint) -> bool:
    return join.left != join.right and constant_value(join.left - join.right) is None
