"""Condition (ii): signs that a penalty is rougher than any function smoothed by the family."""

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
from priorwise.calculus.formula.evaluation import FAILURES, precise, real_function, significant
from priorwise.calculus.formula.grammar import is_writable
from priorwise.calculus.formula.symbols import MU, SIGMA, THETA
from priorwise.calculus.theorems.findings import ISOLATED_JUMP, Refusal

_NEAR = [sympy.Rational(1, 10**digits) for digits in (10, 20, 40)]
_DEFECTS = ("a jump or an infinite value", "a kink", "a jump in a higher derivative")


class Breakpoint(NamedTuple):
    """A real point, with the smooth formulas on either side of it."""

    point: sympy.Expr
    left: sympy.Expr
    right: sympy.Expr


def roughness(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> Refusal | None:
    """The first obstacle found. The penalty is in the variable that the noise is added to."""
    if refusal := isolated_jump(penalty):
        return refusal
    numeric = penalty.xreplace(witness())
    name = "log(mu)" if family.multiplicative else "mu"
    orders = 2 if family == LAPLACE else 5 if family.smooth else 1
    for join in _breakpoints(numeric):
        defect = next(
            (_DEFECTS[min(k, 2)] for k in range(orders) if _is_discontinuous(join, k)), None
        )
        if not defect and family.analytic_width != 0 and _changes_formula(join):
            defect = "a change of formula"
        if defect:
            return Refusal(
                "too-rough",
                f"it has {defect} at {name} = {float(join.point):.4g}, which smoothing by the "
                f"{family} family would remove",
                faulty_part=_change_of_formula(penalty, family, orders),
            )
    if family.analytic_width == 0:
        return None
    smooth = _branch_at(numeric, sympy.Rational(10, 27))
    width = float(family.analytic_width * sigma)
    if (point := singularity_within(smooth, MU, width * (1 - 1e-9))) is not None:
        place = f"{round(point.real, 4) + 0:g}" + (
            f" +/- {abs(point.imag):.4g}i" * (abs(point.imag) > 1e-12)
        )
        return Refusal(
            "too-rough",
            f"it has a pole or branch point at {name} = {place}, where any function smoothed by "
            f"the {family} family is analytic",
            faulty_part=_varying_part(penalty, width == float("inf")),
        )
    if family.is_gaussian and (excess := excess_growth(smooth, family, sigma)) > 1.001:
        return Refusal(
            "too-rough",
            "off the real line it outgrows exp(y**2/(2*sigma**2)), which bounds any Gaussian "
            "smoothing",
            residual=min(excess - 1, 1.0),
            faulty_part=_varying_part(penalty, anywhere=excess > 1e6),
        )
    return None


def isolated_jump(penalty: sympy.Expr) -> Refusal | None:
    """A value that stands apart from both of its sides, as that of the L0 penalty does at 0.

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
    """Its growth away from the real line, over the most that Gaussian smoothing allows."""
    try:  # slanted lines are bounded too, if it grows at most exponentially along the real one
        tame = has_expectation(penalty.xreplace({MU: THETA}), LAPLACE, _NEAR[0])
    except Undecided:
        tame = False
    try:
        return vertical_growth(penalty, MU, slanted=tame) * 2 * float(sigma) ** 2
    except FAILURES:
        return float("nan")


def _change_of_formula(penalty: sympy.Expr, family: Family, orders: int) -> sympy.Expr:
    """Something that varies with mu unless symbolic constants close the seam."""
    rough = sympy.Add(*(term for term in sympy.Add.make_args(penalty) if has_kinks(term, MU)))
    if penalty.free_symbols == {MU}:
        return rough
    try:
        neighbours = list(itertools.pairwise(pieces(rough, MU)))
    except Undecided:
        return rough
    for order, (left, right) in itertools.product(range(orders), neighbours):
        jump = (right.formula - left.formula).diff(MU, order).xreplace({MU: right.low})
        with contextlib.suppress(*FAILURES):
            if is_writable(jump) and significant(jump)(witness()):
                return MU * jump
    if neighbours and family.analytic_width == 0:  # a change of formula is no fault in itself
        raise Undecided("the verdict depends on the values of the constants")
    if not neighbours:  # a pole or a branch point
        return _varying_part(penalty, anywhere=True)
    return MU * (neighbours[0][1].formula - neighbours[0][0].formula)


def _varying_part(penalty: sympy.Expr, anywhere: bool) -> sympy.Expr:
    """The terms at fault. Unless it may lie `anywhere`, no constant may move the fault."""
    inner = (part for part in penalty.atoms(sympy.Function, sympy.Pow) if part.has(MU))
    if not anywhere and any(part.free_symbols != {MU} for part in inner):
        raise Undecided("the verdict depends on the values of the constants")
    return sympy.Add(*(t for t in sympy.Add.make_args(penalty) if not t.is_polynomial(MU)))


def _breakpoints(penalty: sympy.Expr) -> Iterator[Breakpoint]:
    try:
        points = [piece.low for piece in pieces(penalty, MU)[1:]]
    except Undecided:
        points = list(_kinks_by_bisection(penalty))
    with contextlib.suppress(Undecided):
        points += singular_points(penalty, MU)
    for point in dict.fromkeys(points):
        yield Breakpoint(
            point, _branch_at(penalty, point - _NEAR[2]), _branch_at(penalty, point + _NEAR[2])
        )


def _branch_at(penalty: sympy.Expr, point: sympy.Expr) -> sympy.Expr:
    def decide(switch: sympy.Expr) -> int:
        value = significant(switch, 120)({MU: point})
        return (value.real > 0) - (value.real < 0)

    return without_kinks(penalty, decide, MU)


def _kinks_by_bisection(penalty: sympy.Expr) -> Iterator[sympy.Expr]:
    """Some kinks that have no formula, to 60 digits."""
    steps = [side * 1.13**k for k in range(-80, 120) for side in (1, -1)]
    for switch in switches(penalty):
        grid = sorted(c + step for c in (0, *landmarks(switch, MU)) for step in steps)
        rough, fine = real_function(switch, MU), precise(switch, 70)
        signs = [(a, b) for a, b in itertools.pairwise(grid) if rough(a) * rough(b) < 0]
        for bracket in sorted(signs, key=lambda ends: abs(ends[0]))[:3]:
            low, high = map(sympy.Rational, bracket)
            rising = fine({MU: high}) > 0
            for _ in range(210):
                middle = (low + high) / 2
                low, high = (low, middle) if (fine({MU: middle}) > 0) == rising else (middle, high)
            yield low


def _is_discontinuous(join: Breakpoint, order: int) -> bool:
    """Whether this derivative jumps or is infinite at the seam."""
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
