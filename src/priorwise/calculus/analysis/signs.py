"""The sign of a constant expression, assuming as little as possible about its symbols.

Where the sign depends on symbolic constants, one possibility is chosen and recorded. The record
becomes the conditions under which a verdict holds, such as `lambda > 0`. A witness is a set of
values for the constants that meets the conditions. Random ones are drawn at the start, and each
choice discards those that contradict it, so the choices stay consistent.
"""

import contextlib
import contextvars
import random
from collections.abc import Callable, Iterator, Sequence

import sympy

from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.algebra import as_sides
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import FAILURES, significant, signum

Sign = Callable[[sympy.Expr], int]
_WITNESSES = 64


class Assumptions:
    """Conditions on symbolic constants, and values of them that meet all of these.

    The values are positive, except that those of the `signed` constants take either sign.
    """

    def __init__(self, constants: Sequence[sympy.Symbol], signed: Sequence[sympy.Symbol]) -> None:
        draw = random.Random(0)
        self.signed = set(signed)
        self.conditions: list[sympy.Basic] = []
        self.witnesses = [
            {c: sympy.Rational(int(1009 * 2 ** draw.uniform(-n, n)) + 1, 1009) for c in constants}
            for n in (0.5 + 9 * i / _WITNESSES for i in range(_WITNESSES))
        ]
        for values in self.witnesses:
            values.update({c: values[c] * draw.choice((1, -1)) for c in constants if c in signed})

    def choose(self, expression: sympy.Expr, prefer: int) -> int:
        """A sign that some witness gives the expression, `prefer` if possible. It is recorded."""
        if not expression.free_symbols <= self.witnesses[0].keys():
            raise Undecided(f"the sign of {expression} varies")
        value = significant(expression)
        signs = [_sign_at(value, witness) for witness in self.witnesses]
        chosen = next((s for s in (prefer, -prefer, 0) if s in signs), None)
        if chosen is None:
            raise Undecided(f"{expression} is not real")
        self.witnesses = [w for w, s in zip(self.witnesses, signs, strict=True) if s == chosen]
        if chosen:
            for factor in sympy.Mul.make_args(algebra.factor(expression)):
                self._record(factor)
        return chosen

    def _record(self, factor: sympy.Expr) -> None:
        """Records that the factor keeps the sign that it has at the first witness."""
        base, power = factor.as_base_exp()
        if factor.is_positive or factor.is_negative:
            return
        if power.is_even:
            self.require(sympy.Ne(base, 0))
            return
        core = base if power.is_Rational else factor
        value = significant(core)
        side = _sign_at(value, self.witnesses[0]) or 1
        self.witnesses = [w for w in self.witnesses if _sign_at(value, w) == side] or self.witnesses
        positives = {c: sympy.Dummy(positive=True) for c in core.free_symbols - self.signed}
        if sympy.expand(side * core.xreplace(positives)).is_positive:
            for constant in sorted(positives, key=str):
                self.require(constant > 0)
        else:
            self.require(sympy.Gt(*as_sides(side * core)).canonical)

    def require(self, condition: sympy.Basic) -> None:
        if condition is not sympy.true and condition not in self.conditions:
            self.conditions.append(condition)


_active: contextvars.ContextVar[Assumptions | None] = contextvars.ContextVar("signs", default=None)


@contextlib.contextmanager
def assuming(
    constants: Sequence[sympy.Symbol], signed: Sequence[sympy.Symbol] = ()
) -> Iterator[Assumptions]:
    """A context in which `sign` may assume things of these constants, and records what it does."""
    assumptions = Assumptions(constants, signed)
    token = _active.set(assumptions)
    try:
        yield assumptions
    finally:
        _active.reset(token)


def witness() -> dict[sympy.Symbol, sympy.Expr]:
    """Values of the symbolic constants that meet every condition so far."""
    assumptions = _active.get()
    return assumptions.witnesses[0] if assumptions else {}


def require(condition: sympy.Basic) -> None:
    """Adds a condition on the constants to those being recorded, if any are."""
    if assumptions := _active.get():
        assumptions.require(condition)


def sign(expression: sympy.Expr, prefer: int = 1) -> int:
    """The sign of a constant expression: -1, 0 or 1.

    Where symbolic constants allow either sign, it is `prefer`, and the assumption is recorded.
    """
    if (found := _evident_sign(expression)) is not None:
        return found
    if (found := _evident_sign(sympy.expand(expression))) is not None:
        return found
    if not expression.free_symbols:
        if (found := _sign_at(significant(expression), {})) is not None:
            return found
    elif assumptions := _active.get():
        return assumptions.choose(expression, prefer)
    raise Undecided(f"the sign of {expression} is unknown")


def _evident_sign(expression: sympy.Expr) -> int | None:
    if expression.is_zero:
        return 0
    if expression.is_extended_positive:
        return 1
    return -1 if expression.is_extended_negative else None


def without_implied(conditions: Sequence[sympy.Basic]) -> tuple[sympy.Basic, ...]:
    """The conditions, less those that follow from another or from lower bounds on constants."""
    bounds = (c for c in conditions if c.func is sympy.Gt and c.lhs.is_Symbol and c.rhs.is_Rational)
    highest = {bound.lhs: bound for bound in sorted(bounds, key=lambda bound: bound.rhs)}
    above = {name: bound.rhs + sympy.Dummy(positive=True) for name, bound in highest.items()}
    implied = {sympy.Ne(c.lhs, c.rhs) for c in conditions if c.func in (sympy.Gt, sympy.Lt)}

    def follows(condition: sympy.Basic) -> bool:
        gaps = {
            r: r.func(sympy.expand((r.lhs - r.rhs).xreplace(above)), 0)
            for r in condition.atoms(sympy.Rel)
        }
        return condition in implied or condition.xreplace(gaps) is sympy.true

    return tuple(c for c in dict.fromkeys(conditions) if c in highest.values() or not follows(c))


def _sign_at(value: Callable[..., float], point: dict[sympy.Symbol, sympy.Expr]) -> int | None:
    try:
        return signum(value(point))
    except FAILURES:
        return None
