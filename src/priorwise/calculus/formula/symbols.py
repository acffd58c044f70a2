"""The variables of the calculus, for one weight and for a block of weights.

A weight `theta` has a posterior with location `mu` and scale `sigma`. In a block these carry an
index, as in `mu[0]`, and `Sigma` is the covariance. Each is a plain SymPy symbol that is known by
its name. Any other symbol in a formula is a constant, such as `lambda`.
"""

import re
from collections.abc import Iterable

import sympy

MU = sympy.Symbol("mu", real=True)
SIGMA = sympy.Symbol("sigma", positive=True)
THETA = sympy.Symbol("theta", real=True)
Z = sympy.Symbol("z", real=True)  # a family's standard noise
U = sympy.Symbol("u", positive=True)  # uniform on (0, 1)
S = sympy.Symbol("s_")  # the complex argument of a moment generating function
COVARIANCE = sympy.Symbol("Sigma", positive=True)
DETERMINANT = sympy.Symbol("det(Sigma)", positive=True)
TRACE = sympy.Symbol("trace(Sigma)", positive=True)
VARIABLES = {symbol.name: symbol for symbol in (MU, SIGMA, THETA, Z)}
_INDEXED = re.compile(r"(mu|sigma|theta|Sigma)\[(\d+)(?:, (\d+))?\]")


def indexed(variable: sympy.Symbol, index: int) -> sympy.Symbol:
    """The symbol `mu[index]`, `sigma[index]` or `theta[index]`."""
    return sympy.Symbol(f"{variable.name}[{index}]", **variable.assumptions0)


def vector(variable: sympy.Symbol, block: Iterable[int]) -> list[sympy.Symbol]:
    """The variable at each index of a block, such as `[theta[0], theta[1]]`."""
    return [indexed(variable, index) for index in block]


def covariance(row: int, column: int) -> sympy.Symbol:
    """The symbol `Sigma[row, column]`, which is the same as `Sigma[column, row]`."""
    name = f"Sigma[{min(row, column)}, {max(row, column)}]"
    return sympy.Symbol(name, positive=True) if row == column else sympy.Symbol(name, real=True)


def norm(variable: sympy.Symbol) -> sympy.Symbol:
    """The Euclidean norm of a whole block, whatever its size."""
    return sympy.Symbol(f"norm({variable.name})", nonnegative=True)


NORMS = {norm(variable): variable for variable in (MU, SIGMA, THETA)}
_WHOLE_BLOCK = {*NORMS, COVARIANCE, DETERMINANT, TRACE}


def indices(expression: sympy.Basic, stem: str | None = None) -> list[int]:
    """The coordinates that an expression mentions, through any variable or through `stem`."""
    matches = (_INDEXED.fullmatch(symbol.name) for symbol in expression.free_symbols)
    found = (m.groups()[1:] for m in matches if m and stem in (None, m[1]))
    return sorted({int(index) for pair in found for index in pair if index})


def is_block(expression: sympy.Basic) -> bool:
    """Whether the expression is about several weights at once."""
    return bool(indices(expression) or expression.free_symbols & _WHOLE_BLOCK)


def constants_of(expression: sympy.Basic) -> list[sympy.Symbol]:
    """The symbols that are not variables, by name."""
    others = expression.free_symbols - {MU, SIGMA, THETA} - _WHOLE_BLOCK
    return sorted((s for s in others if not _INDEXED.fullmatch(s.name)), key=str)


def variables_of(expression: sympy.Basic) -> list[sympy.Symbol]:
    """The symbols that are not constants, by name."""
    return sorted(expression.free_symbols - set(constants_of(expression)), key=str)


def has_scale(expression: sympy.Expr) -> bool:
    """Whether the expression mentions `sigma`, any `sigma[i]` or the covariance."""
    return any("sigma" in variable.name.lower() for variable in variables_of(expression))


def without_constant(expression: sympy.Expr) -> sympy.Expr:
    """The sum without its additive constant: the terms that hold no variable."""
    return sympy.Add(*filter(variables_of, sympy.Add.make_args(expression)))


def at_coordinate(expression: sympy.Expr, index: int) -> sympy.Expr:
    """A formula for one weight, applied to the weight `index` of a block."""
    return expression.xreplace({v: indexed(v, index) for v in (MU, SIGMA, THETA)})


def as_scalar(expression: sympy.Expr, index: int) -> sympy.Expr:
    """The inverse of `at_coordinate`."""
    return expression.xreplace({indexed(v, index): v for v in (MU, SIGMA, THETA)})


def euclidean(entries: Iterable[sympy.Expr]) -> sympy.Expr:
    """The Euclidean norm of the entries, written out."""
    return sympy.sqrt(sympy.Add(*(entry**2 for entry in entries)))
