"""Formulas as straight-line programs. No source text is generated, so none is ever executed."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from priorwise.errors import FormulaError
from priorwise.formulas import stable

# A back end: an object with a method for each step's name, over values that support Python's
# operators. `TensorOperations` is the one for tensors, and `kernels` has one for SIMD vectors.
Operations = Any

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "~": operator.invert,
}
# Functions of any number of arguments, which become chains of binary steps.
_VARIADIC = {
    sympy.Add: "+",
    sympy.And: "&",
    sympy.Or: "|",
    sympy.Min: "minimum",
    sympy.Max: "maximum",
}
_FUNCTIONS = {
    sympy.exp: "exp",
    sympy.log: "log",
    sympy.sin: "sin",
    sympy.cos: "cos",
    sympy.tan: "tan",
    sympy.sinh: "sinh",
    sympy.cosh: "cosh",
    sympy.tanh: "tanh",
    sympy.asinh: "asinh",
    sympy.atan: "atan",
    sympy.Abs: "abs",
    sympy.sign: "sign",
    sympy.erf: "erf",
    sympy.erfc: "erfc",
    sympy.gamma: "gamma",
    sympy.loggamma: "loggamma",
    sympy.polygamma: "polygamma",
    sympy.Not: "~",
    stable.LogAddExp: "logaddexp",
    stable.Sigmoid: "sigmoid",
    stable.ScaledExpint: "scaled_expint",
    stable.LogErfc: "log_erfc",
}
# SymPy introduces these itself, as when it turns tan(x + pi/2) into -cot(x).
_RECIPROCALS = {sympy.cot: "tan", sympy.coth: "tanh", sympy.sec: "cos", sympy.csc: "sin"}
_LARGEST_MULTIPLIED_POWER = 64

# A step's argument: an earlier step by its index, or a number.
_Argument = int | float


class Program:
    """Several formulas as one list of steps, in which their common parts are computed once.

    >>> x = sympy.Symbol("x")
    >>> Program(x**2 + 1, 2 * x)(None, {"x": 3.0})  # arithmetic alone needs no back end
    [10.0, 6.0]
    """

    def __init__(self, *outputs: sympy.Expr) -> None:
        self.inputs = sorted({symbol.name for output in outputs for symbol in output.free_symbols})
        self._steps: list[tuple[str, tuple[_Argument, ...]]] = []
        scope = _Scope(self._append, {name: index for index, name in enumerate(self.inputs)})
        self._outputs = [scope.emit(output) for output in outputs]

    def _append(self, name: str, *arguments: _Argument) -> int:
        """Adds a step, and returns the index of its result."""
        self._steps.append((name, arguments))
        return len(self.inputs) + len(self._steps) - 1

    def runs_on(self, operations: type) -> bool:
        """Whether this class of back end has every function that the formulas call."""
        needed = {name for name, _ in self._steps} - _OPERATORS.keys()
        return all(hasattr(operations, name) for name in needed)

    def __call__(self, ops: Operations, values: Mapping[str, Any]) -> list[Any]:
        """The outputs for these inputs. An output that is a constant comes as a float."""
        results = [values[name] for name in self.inputs]
        for name, arguments in self._steps:
            function = _OPERATORS.get(name) or getattr(ops, name)
            results.append(function(*[results[a] if isinstance(a, int) else a for a in arguments]))
        return [results[a] if isinstance(a, int) else a for a in self._outputs]


@functools.lru_cache(maxsize=512)
def program(*outputs: sympy.Expr) -> Program:
    """The `Program` for these formulas, which is translated only the first time."""
    return Program(*outputs)


class _Scope:
    """The translator of one branch of a formula, which emits each subexpression's steps once."""

    def __init__(self, append: Callable[..., int], inputs: dict[str, int]) -> None:
        self._append = append
        self._inputs = inputs
        self._emitted: dict[sympy.Basic, _Argument] = {}

    def emit(self, node: sympy.Basic) -> _Argument:
        if node not in self._emitted:
            self._emitted[node] = self._translate(node)
        return self._emitted[node]

    def _translate(self, node: Any) -> _Argument:
        if node.is_Symbol:
            return self._inputs[node.name]
        if node.is_number and not node.has(stable.Special):
            return _real(node)
        if node.is_Mul:
            return self._product(node)
        if node.is_Pow:
            return self._power(node.base, node.exp)
        if node.is_Relational:
            return self._append(node.rel_op, self.emit(node.lhs), self.emit(node.rhs))
        if node.func is sympy.log and node.args[0].as_coeff_Add()[0] == 1:
            return self._append("log1p", self.emit(node.args[0] - 1))
        if node.is_Add and len(node.args) == 2:
            constant, rest = node.as_coeff_Add()
            if constant and (call := -rest / constant).func is sympy.exp:  # c - c * exp(x)
                multiple = _real(-constant)
                return self._append("*", multiple, self._append("expm1", self.emit(call.exp)))
        if node.func in _VARIADIC:
            return self._fold(_VARIADIC[node.func], [self.emit(a) for a in node.args])
        if node.func in _FUNCTIONS:
            return self._append(_FUNCTIONS[node.func], *map(self.emit, node.args))
        if node.func in _RECIPROCALS:
            denominator = self._append(_RECIPROCALS[node.func], self.emit(*node.args))
            return self._append("/", 1.0, denominator)
        if node.func is stable.Real:
            return self.emit(*node.args)
        if node.func is sympy.Piecewise:
            return self._branches(node.args)
        if node.func is sympy.Heaviside:
            return self.emit((sympy.sign(node.args[0], evaluate=False) + 1) / 2)
        if node.func is sympy.DiracDelta:  # a jump's derivative, which is 0 wherever it exists
            return 0.0
        if node.func is sympy.ITE:
            return self.emit(node.to_nnf())
        raise FormulaError(
            f"{node.func.__name__} cannot be computed on tensors. Write {node} with other "
            "functions, or give the penalty as a Python function."
        )

    def _fold(self, name: str, arguments: list[_Argument]) -> _Argument:
        return functools.reduce(lambda a, b: self._append(name, a, b), arguments)

    def _product(self, node: sympy.Mul) -> _Argument:
        number, rest = node.as_independent(*node.free_symbols, as_Add=False)
        factors = [self.emit(factor) for factor in sympy.Mul.make_args(rest)]
        return self._fold("*", factors if number == 1 else [self.emit(number), *factors])

    def _power(self, base: sympy.Expr, exponent: sympy.Expr) -> _Argument:
        """Small whole and half powers become products, which are far cheaper than `pow`."""
        if exponent == sympy.S.Half:
            return self._append("sqrt", self.emit(base))
        if exponent == 1:
            return self.emit(base)
        doubled = 2 * exponent
        if not doubled.is_Integer or abs(exponent) > _LARGEST_MULTIPLIED_POWER:
            return self._append("pow", self.emit(base), self.emit(exponent))
        if exponent < 0:
            return self._append("/", 1.0, self._power(base, -exponent))
        if exponent.is_Integer and exponent % 2 == 0:
            half = self._power(base, exponent / 2)
            return self._append("*", half, half)
        first = sympy.S.One if exponent.is_Integer else sympy.S.Half
        return self._append("*", self._power(base, first), self._power(base, exponent - first))

    def _branches(self, pieces: tuple[Any, ...]) -> _Argument:
        """A piecewise formula as nested `where` steps. It is NaN where no condition holds."""
        if not pieces:
            return float("nan")
        (value, condition), rest = pieces[0], pieces[1:]
        if condition is sympy.true:
            return self.emit(value)
        taken = self.emit(condition)
        chosen = self._guarded(taken).emit(value)
        other = self._guarded(self._append("~", taken))._branches(rest)
        return self._append("where", taken, chosen, other)

    def _guarded(self, taken: _Argument) -> "_Scope":
        """A scope whose inputs get no gradient, and so no NaN, where its branch is not taken."""
        inputs = {name: self._append("guard", taken, i) for name, i in self._inputs.items()}
        return _Scope(self._append, inputs)


def _real(number: sympy.Expr) -> float:
    try:
        return float(number)
    except TypeError:
        raise FormulaError(f"{number} is not a real number. Check the formula's signs.") from None
