"""Guards: the small constants that code adds to sigma, as in log(sigma**2 + 1e-8).

A KL grows without bound as sigma tends to 0. A guard stops that, so a guarded KL is not Bayesian.
"""

import sympy

from priorwise.calculus.formula.algebra import is_natural_power
from priorwise.calculus.formula.grammar import NON_REAL_ATOMS
from priorwise.calculus.formula.symbols import has_scale, variables_of

_LARGEST = sympy.Rational(1, 100)


def without_guards(penalty: sympy.Expr) -> tuple[sympy.Expr, list[sympy.Expr]]:
    """The penalty without its guards, and those guards.

    A guard is added to the scale under a logarithm, a root or a division, or is a floor on it.

    >>> from priorwise.calculus import parse
    >>> without_guards(parse("-log(sigma + 1/1000)"))
    (-log(sigma), [1/1000])
    """
    guards = set()

    def bare(node: sympy.Expr) -> sympy.Expr:
        """A sum or a maximum without its guard."""
        if node.is_Add or node.func is sympy.Max:
            small = [part for part in node.args if _is_guard(part)]
            others = [part for part in node.args if part not in small]
            if small and all(has_scale(part) and part.is_positive for part in others):
                guards.update(small)
                return node.func(*others)
        return node

    def unguarded(node: sympy.Expr) -> sympy.Expr:
        if node.func is sympy.Max:
            return bare(node)
        return node.func(bare(node.args[0]), *node.args[1:])

    def may_be_guarded(node: sympy.Basic) -> bool:
        return node.func in (sympy.log, sympy.Max) or (node.is_Pow and not is_natural_power(node))

    result = penalty.replace(may_be_guarded, unguarded)
    return (penalty, []) if result.has(*NON_REAL_ATOMS) else (result, sorted(guards, key=str))


def _is_guard(part: sympy.Expr) -> bool:
    if part.is_number:
        return bool(0 < part <= _LARGEST)
    return part.is_Symbol and not variables_of(part)
