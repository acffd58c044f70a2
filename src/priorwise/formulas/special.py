"""Functions that formulas are rewritten into, because they stay finite where others do not."""

import sympy


class Special(sympy.Function):
    """Has a value only on tensors, so even a call on numbers is left to them."""

    is_real = True


class LogAddExp(Special):
    """log(exp(a) + exp(b))."""

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        own, other = self.args if argindex == 1 else self.args[::-1]
        return Sigmoid(own - other)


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
