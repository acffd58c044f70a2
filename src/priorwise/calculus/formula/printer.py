"""Writes a formula as text that `parse` reads back, or as LaTeX."""

import re

import sympy
from sympy.printing.str import StrPrinter

from priorwise.calculus.formula.algebra import rational

_LONGEST_FRACTION = 100  # beyond this, a number that was typed as a decimal is shown as one


def to_text(expression: sympy.Basic) -> str:
    """The expression in the grammar of `parse`.

    >>> to_text(sympy.Abs(sympy.Symbol("mu")) / 2)
    'abs(mu)/2'
    """
    return _Printer().doprint(expression)


def to_latex(expression: sympy.Basic) -> str:
    """The expression as LaTeX, without delimiters."""
    names = {symbol: _latex_name(symbol.name) for symbol in expression.free_symbols}
    return sympy.latex(expression, symbol_names=names)


def rounded(expression: sympy.Basic) -> sympy.Basic:
    """The expression for reading: its floats and its very long fractions have 8 digits."""
    fractions = expression.atoms(sympy.Rational)
    if expression.is_number and any(max(abs(r.p), r.q) > 10**12 for r in fractions):
        expression = expression.evalf()
    long = {r for r in fractions if min(abs(r.p), r.q) > 10**8}
    numbers = expression.atoms(sympy.Float) | long
    return expression.xreplace({x: sympy.Float(f"{x.evalf(20):.8g}", 20) for x in numbers})


def _latex_name(name: str) -> str:
    if entry := re.fullmatch(r"(\w+)\[(.*)\]", name):
        return rf"\{entry[1]}_{{{entry[2]}}}"
    if whole := re.fullmatch(r"(\w+)\((\w+)\)", name):
        function, block = whole.groups()
        if function == "norm":
            return rf"\lVert \{block} \rVert"
        return rf"\operatorname{{{function}}}(\{block})"
    return sympy.latex(sympy.Symbol(name))


def _decimal(number: sympy.Expr) -> str | None:
    """The number as a decimal, if that is exact and its fraction is long. Otherwise None."""
    if not number.is_Rational or max(abs(number.p), number.q) > 10**300:
        return None
    if min(abs(number.p), number.q) > _LONGEST_FRACTION or number.q > _LONGEST_FRACTION**3:
        text = repr(float(number))
        if rational(text) == number:
            return text
    return None


class _Printer(StrPrinter):
    """SymPy's text printer, with the spellings of this grammar where the two differ."""

    def _call(self, name: str, *arguments: sympy.Basic) -> str:
        return f"{name}({', '.join(map(self._print, arguments))})"

    def _print_Rational(self, number: sympy.Rational) -> str:
        return _decimal(number) or super()._print_Rational(number)

    def _print_Float(self, number: sympy.Float) -> str:
        return repr(float(number))

    def _print_Mul(self, product: sympy.Mul) -> str:
        number, rest = product.as_coeff_Mul()
        if decimal := _decimal(number):
            others = self.parenthesize(rest, 50, strict=True)
            return decimal + (others[1:] if others.startswith("1/") else f"*{others}")
        return super()._print_Mul(product)

    def _print_Exp1(self, _: sympy.Expr) -> str:
        return "exp(1)"

    def _print_Abs(self, call: sympy.Expr) -> str:
        return self._call("abs", *call.args)

    def _print_LatticeOp(self, call: sympy.Expr) -> str:
        return self._call(call.func.__name__.lower(), *sympy.ordered(call.args))

    def _print_Heaviside(self, call: sympy.Expr) -> str:
        return self._call("heaviside", call.args[0])

    def _print_expint(self, call: sympy.Expr) -> str:
        return self._call("E1", call.args[1])

    def _print_ComplexRootOf(self, root: sympy.Expr) -> str:
        return repr(float(root))

    def _print_Piecewise(self, call: sympy.Piecewise) -> str:
        flat = [part for value, condition in call.args[:-1] for part in (condition, value)]
        return self._call("where" if len(flat) == 2 else "piecewise", *flat, call.args[-1].expr)

    def _print_Relational(self, relation: sympy.Rel) -> str:
        return f"{self._print(relation.lhs)} {relation.rel_op} {self._print(relation.rhs)}"

    def _print_And(self, condition: sympy.And) -> str:
        return " and ".join(f"({self._print(part)})" for part in sympy.ordered(condition.args))

    def _print_Or(self, condition: sympy.Or) -> str:
        return " or ".join(f"({self._print(part)})" for part in sympy.ordered(condition.args))

    def _print_Not(self, condition: sympy.Not) -> str:
        return f"not ({self._print(condition.args[0])})"

    def _print_ITE(self, condition: sympy.ITE) -> str:
        return self._print(condition.to_nnf())
