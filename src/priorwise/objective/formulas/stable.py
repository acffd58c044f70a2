"""Rewrites that keep a formula and its derivatives finite where exponentials overflow."""

import sympy


class LogAddExp(sympy.Function):
    """log(exp(a) + exp(b))."""

    is_real = True

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        own, other = self.args if argindex == 1 else self.args[::-1]
        return Sigmoid(own - other)


class Sigmoid(sympy.Function):
    """1 / (1 + exp(-x))."""

    is_positive = True

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return self * Sigmoid(-self.args[0])


def stabilise(expression: sympy.Expr) -> sympy.Expr:
    """The same function, with sums of exponentials under a log or a power in log space."""
    if not expression.has(sympy.exp, sympy.cosh):
        return expression
    return expression.replace(lambda node: node.is_Pow or node.func is sympy.log, _in_log_space)


def _in_log_space(node: sympy.Expr) -> sympy.Expr:
    inside = node.args[0]
    if not (inside.free_symbols and _overflows(inside)):
        return node
    if node.is_Pow:
        return sympy.exp(node.exp * _log(inside)) if node.exp.is_negative else node
    return _log(inside)


def _overflows(expression: sympy.Expr) -> bool:
    """Whether it is built from positive terms, some of them exponential."""
    terms = sympy.Add.make_args(expression)
    return expression.has(sympy.exp, sympy.cosh) and all(term.is_positive for term in terms)


def _log(positive: sympy.Expr) -> sympy.Expr:
    if positive.func is sympy.exp:
        return positive.args[0]
    if positive.func is sympy.cosh:
        return LogAddExp(positive.args[0], -positive.args[0]) - sympy.log(2)
    if positive.is_Pow and positive.base.is_positive:
        return positive.exp * _log(positive.base)
    if positive.is_Mul and all(factor.is_positive for factor in positive.args):
        return sympy.Add(*map(_log, positive.args))
    if positive.is_Add and positive.free_symbols and _overflows(positive):
        first, rest = positive.as_two_terms()
        return LogAddExp(_log(first), _log(rest))
    return sympy.log(positive)
