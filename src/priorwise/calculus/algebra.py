"""SymPy's polynomial algebra, kept from reading exp(0.1234567*x) as a power of degree 1234567."""

from collections.abc import Callable

import sympy

_HIGHEST_DEGREE = 40


def factor(expression: sympy.Expr) -> sympy.Expr:
    return _guarded(sympy.factor, expression)


def cancel(expression: sympy.Expr) -> sympy.Expr:
    return _guarded(sympy.cancel, expression)


def simplify(expression: sympy.Expr) -> sympy.Expr:
    return _guarded(sympy.simplify, expression)


def _guarded(operation: Callable[[sympy.Expr], sympy.Expr], expression: sympy.Expr) -> sympy.Expr:
    masks = {
        node: sympy.Dummy(positive=node.is_positive, real=node.is_real)
        for node in expression.atoms(sympy.Function, sympy.Pow)
        if any(abs(number.p) > _HIGHEST_DEGREE for number in _exponents(node))
    }
    return operation(expression.xreplace(masks)).xreplace({v: k for k, v in masks.items()})


def _exponents(node: sympy.Expr) -> set[sympy.Rational]:
    if node.is_Pow:
        return set() if node.exp.is_Integer else node.exp.atoms(sympy.Rational)
    return set() if node.func is sympy.log else node.atoms(sympy.Rational)
