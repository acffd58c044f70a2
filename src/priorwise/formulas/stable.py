"""Rewrites that keep a formula and its derivatives finite where exponentials overflow."""

import functools

import sympy

_EXPONENTIAL = (sympy.exp, sympy.cosh, sympy.erfc, sympy.erf, sympy.gamma)


class Special(sympy.Function):
    """A function that stays finite where the formula that it replaces would overflow.

    SymPy knows only its derivative. A back end computes its value, even for a constant argument.
    """

    is_real = True


class LogAddExp(Special):
    """log(exp(a) + exp(b))."""

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        varied, fixed = self.args if argindex == 1 else self.args[::-1]
        return Sigmoid(varied - fixed)


class Sigmoid(Special):
    """1 / (1 + exp(-x))."""

    is_positive = True

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return self * Sigmoid(-self.args[0])


class ScaledExpint(Special):
    """exp(x) * E_n(x), of n and x."""

    is_positive = True

    def fdiff(self, argindex: int = 2) -> sympy.Expr:
        n, x = self.args
        return -ScaledExpint(2, x) / x if n == 1 else self - ScaledExpint(n - 1, x)


class LogErfc(Special):
    """log(erfc(x))."""

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return -2 / sympy.sqrt(sympy.pi) * sympy.exp(-(self.args[0] ** 2) - self)


class Real(Special):
    """x itself, known to be real. SymPy would differentiate abs(log(x)) as a complex modulus."""

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return sympy.S.One


@functools.lru_cache(maxsize=1024)
def stabilise(expression: sympy.Expr) -> sympy.Expr:
    """The same real function, with sums of exponentials under a log or a power in log space.

    >>> x = sympy.Symbol("x", real=True)
    >>> stabilise(sympy.log(1 + sympy.exp(x)))
    LogAddExp(0, x)
    """
    expression = expression.replace(
        lambda node: node.func in (sympy.Abs, sympy.sign) and not node.args[0].is_real,
        lambda node: node.func(Real(node.args[0])),
    )
    expression = expression.replace(sympy.re, lambda x: x).replace(sympy.im, lambda _: sympy.S.Zero)
    if expression.has(sympy.expint):
        scaled = expression.replace(sympy.expint, lambda n, x: sympy.exp(-x) * ScaledExpint(n, x))
        # Expanded, so that x - x cancels exactly.
        return sympy.expand_mul(_without_overflow(scaled), deep=False)
    return _without_overflow(expression) if expression.has(*_EXPONENTIAL) else expression


def _without_overflow(expression: sympy.Expr) -> sympy.Expr:
    logs = expression.replace(lambda node: node.is_Pow or node.func is sympy.log, _in_log_space)
    return logs.replace(lambda node: node.is_Mul, _with_one_exponential)


def _in_log_space(node: sympy.Expr) -> sympy.Expr:
    """A logarithm or a negative power of exponentials, in terms of their exponents."""
    inside = node.args[0]
    if not (inside.free_symbols and inside.has(*_EXPONENTIAL)):
        return node
    if not node.is_Pow:
        return _log(inside)
    if node.exp.is_negative and inside.has(sympy.exp, sympy.cosh) and _is_positive(inside):
        return sympy.exp(node.exp * _log(inside))
    return node


def _with_one_exponential(product: sympy.Expr) -> sympy.Expr:
    """The product with exp(a) * exp(b) as exp(a + b), since one may be 0 and the other inf."""
    if sum(factor.func is sympy.exp for factor in product.args) < 2:
        return product
    exponent, rest = _exponent_and_coefficient(product)
    return rest * sympy.exp(exponent)


def _exponent_and_coefficient(term: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The pair (a, c) for which term = c * exp(a)."""
    factors = sympy.Mul.make_args(term)
    exponent = sympy.Add(*(f.args[0] for f in factors if f.func is sympy.exp))
    return exponent, sympy.Mul(*(f for f in factors if f.func is not sympy.exp))


def _is_positive(node: sympy.Expr) -> bool:
    """Whether it is positive in real arithmetic, as an exponential is whatever SymPy knows."""
    if node.func in (sympy.exp, sympy.cosh, sympy.erfc) or node.is_positive:
        return True
    if node.is_Pow:
        return _is_positive(node.base)
    return (node.is_Add or node.is_Mul) and all(map(_is_positive, node.args))


def _log(node: sympy.Expr) -> sympy.Expr:
    """log(node), with the logarithm moved inwards until it meets the exponentials."""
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
    """log(total), as a Gaussian tail's logarithm or else by the log-sum-exp trick."""
    constant, varying = total.as_coeff_Add()
    multiple, call = varying.as_coeff_Mul()
    if constant > 0 and call.func is sympy.erf and abs(multiple) == constant:
        return sympy.log(constant) + LogErfc(-multiple / constant * call.args[0])
    if constant > 0 and call.func is sympy.erfc and multiple == -constant / 2:
        return sympy.log(constant / 2) + LogErfc(-call.args[0])
    if all(map(_is_positive, total.args)):
        return functools.reduce(LogAddExp, map(_log, total.args))
    exponents, coefficients = zip(*map(_exponent_and_coefficient, total.args), strict=True)
    if not all(exponents):
        return sympy.log(total)
    shift = functools.reduce(LogAddExp, exponents)
    shifted = (c * sympy.exp(a - shift) for a, c in zip(exponents, coefficients, strict=True))
    return shift + sympy.log(sum(shifted))
