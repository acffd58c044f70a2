"""Rewrites that keep a formula and its derivatives finite where exponentials overflow."""

import functools

import sympy

from priorwise.formulas.special import LogAddExp, LogErfc, Real, ScaledExpint

_EXPONENTIAL = (sympy.exp, sympy.cosh, sympy.erfc, sympy.erf, sympy.gamma)


@functools.lru_cache(maxsize=1024)
def stabilise(expression: sympy.Expr) -> sympy.Expr:
    """The same real function, with sums of exponentials under a log or a power in log space."""
    expression = expression.replace(
        lambda node: node.func in (sympy.Abs, sympy.sign) and not node.args[0].is_real,
        lambda node: node.func(Real(node.args[0])),
    )
    expression = expression.replace(sympy.re, lambda x: x).replace(sympy.im, lambda _: sympy.S.Zero)
    if expression.has(sympy.expint):
        scaled = expression.replace(sympy.expint, lambda n, x: sympy.exp(-x) * ScaledExpint(n, x))
        return sympy.expand_mul(_rewritten(scaled), deep=False)  # so that x - x cancels exactly
    return _rewritten(expression) if expression.has(*_EXPONENTIAL) else expression


def _rewritten(expression: sympy.Expr) -> sympy.Expr:
    logs = expression.replace(lambda node: node.is_Pow or node.func is sympy.log, _in_log_space)
    return logs.replace(lambda node: node.is_Mul, _with_one_exponential)


def _in_log_space(node: sympy.Expr) -> sympy.Expr:
    inside = node.args[0]
    if not (inside.free_symbols and inside.has(*_EXPONENTIAL)):
        return node
    if not node.is_Pow:
        return _log(inside)
    if node.exp.is_negative and inside.has(sympy.exp, sympy.cosh) and _is_positive(inside):
        return sympy.exp(node.exp * _log(inside))
    return node


def _with_one_exponential(product: sympy.Expr) -> sympy.Expr:
    if sum(factor.func is sympy.exp for factor in product.args) < 2:
        return product
    exponent, rest = _split(product)
    return rest * sympy.exp(exponent)


def _split(term: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """(a, c) with term = c * exp(a)."""
    factors = sympy.Mul.make_args(term)
    exponent = sympy.Add(*(f.args[0] for f in factors if f.func is sympy.exp))
    return exponent, sympy.Mul(*(f for f in factors if f.func is not sympy.exp))


def _is_positive(node: sympy.Expr) -> bool:
    """In real arithmetic, where an exponential is positive whatever SymPy knows of it."""
    if node.func in (sympy.exp, sympy.cosh, sympy.erfc) or node.is_positive:
        return True
    if node.is_Pow:
        return _is_positive(node.base)
    return (node.is_Add or node.is_Mul) and all(map(_is_positive, node.args))


def _log(node: sympy.Expr) -> sympy.Expr:
    if not (node.free_symbols and node.has(*_EXPONENTIAL)):
        return sympy.log(node)
    if node.func is sympy.exp:
        return node.args[0]
    if node.func is sympy.cosh:
        return LogAddExp(node.args[0], -node.args[0]) - sympy.log(2)
    if node.func is sympy.gamma and node.args[0].is_positive:
        return sympy.loggamma(node.args[0])
    if node.func is sympy.erfc:
        return LogErfc(node.args[0])
    if node.is_Pow and _is_positive(node.base):
        return node.exp * _log(node.base)
    if node.is_Mul:
        positive = [factor for factor in node.args if _is_positive(factor)]
        others = [factor for factor in node.args if factor not in positive]
        last = _log(others[0]) if len(others) == 1 else sympy.log(sympy.Mul(*others))
        return sympy.Add(*map(_log, positive), last)
    return _log_of_sum(node) if node.is_Add else sympy.log(node)


def _log_of_sum(total: sympy.Expr) -> sympy.Expr:
    constant, varying = total.as_coeff_Add()
    size, call = varying.as_coeff_Mul()
    if constant > 0 and call.func is sympy.erf and abs(size) == constant:
        return sympy.log(constant) + LogErfc(-size / constant * call.args[0])
    if constant > 0 and call.func is sympy.erfc and size == -constant / 2:
        return sympy.log(constant / 2) + LogErfc(-call.args[0])
    if all(map(_is_positive, total.args)):
        return functools.reduce(LogAddExp, map(_log, total.args))
    exponents, sizes = zip(*map(_split, total.args), strict=True)
    if not all(exponents):
        return sympy.log(total)
    top = functools.reduce(LogAddExp, exponents)
    return top + sympy.log(
        sum(c * sympy.exp(a - top) for a, c in zip(exponents, sizes, strict=True))
    )
