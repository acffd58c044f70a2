"""E[Z**k] for the standard noise of each family. An infinite one is `oo`."""

import functools
import math

import sympy


def gaussian(k: int) -> sympy.Expr:
    return sympy.Integer(0 if k % 2 else math.prod(range(1, k, 2)))


def laplace(k: int) -> sympy.Expr:
    return sympy.Integer(0 if k % 2 else math.factorial(k))


def uniform(k: int) -> sympy.Expr:
    return sympy.Rational(1 - k % 2, k + 1)


def logistic(k: int) -> sympy.Expr:
    return sympy.S.Zero if k % 2 else sympy.pi**k * abs((2**k - 2) * sympy.bernoulli(k))


@functools.cache
def gumbel(k: int) -> sympy.Expr:
    """From the cumulants, (j - 1)! zeta(j) for j > 1."""
    if k == 0:
        return sympy.S.One
    terms = (math.perm(k - 1, j - 1) * sympy.zeta(j) * gumbel(k - j) for j in range(2, k + 1))
    return sympy.expand(sympy.Add(*terms))


def student_t(df: sympy.Rational, k: int) -> sympy.Expr:
    if k >= df:
        return sympy.oo
    return gaussian(k) * sympy.Mul(*(df / (df - 2 * j) for j in range(1, k // 2 + 1)))


def student_t_characteristic(df: sympy.Rational, t: sympy.Expr) -> sympy.Expr:
    """At a positive frequency t / sqrt(df). The Bessel function is elementary for odd df."""
    if not df.is_odd:
        return 2 * (t / 2) ** (df / 2) * sympy.besselk(df / 2, t) / sympy.gamma(df / 2)
    n = int(df) // 2
    weights = (sympy.Rational(math.comb(n, j), math.perm(2 * n, j)) for j in range(n + 1))
    return sympy.exp(-t) * sympy.Add(*(w * (2 * t) ** j for j, w in enumerate(weights)))
