"""Text to SymPy, through an allow-list over Python's syntax tree. Nothing is ever executed."""

import ast
import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import sympy

from priorwise.calculus import limits, symbols
from priorwise.calculus.deadline import within
from priorwise.calculus.functions import FUNCTIONS, NOT_REAL, NUMBERS, SPELLINGS
from priorwise.calculus.rationals import rational, without_floats
from priorwise.calculus.signs import Undecided
from priorwise.calculus.source import Source
from priorwise.errors import FormulaError

_COMPARISONS = {
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
}
_LOGIC = {ast.And: sympy.And, ast.BitAnd: sympy.And, ast.Or: sympy.Or, ast.BitOr: sympy.Or}
_OF_COVARIANCE = {
    "det": symbols.DETERMINANT,
    "logdet": sympy.log(symbols.DETERMINANT),
    "trace": symbols.TRACE,
}
_RESERVED = {"mu", "sigma", "theta", "Sigma"}
_NO_FUNCTION = "The manual lists the functions. Write products with *."
_DECIMAL = re.compile(r"[\d_.]+(?:[eE]([-+]?\d+))?")


def parse(
    text: str,
    variables: Sequence[str] = ("mu", "sigma"),
    constants: Mapping[str, float] | None = None,
    free_constants: bool = False,
    unknown_functions: bool = False,
) -> sympy.Expr:
    """Reads a formula in `variables`, with the names in `constants` replaced by their values.

    With `free_constants`, any other name is a real symbol. With `unknown_functions`, a call such
    as `a(sigma)` is a function to be solved for.

    >>> parse("lambda*mu^2", constants={"lambda": 0.5})
    mu**2/2
    """
    source = Source(text)
    values = constant_values(constants, variables)
    reader = _Reader(source, variables, values, free_constants, unknown_functions)
    tree = source.tree()
    try:
        return within(limits.MAX_SECONDS, lambda: reader.value(tree, 0))
    except Undecided as error:
        raise FormulaError(f"The formula is too intricate to read: {error}.") from None


def constant_values(
    constants: Mapping[str, float] | None, variables: Sequence[str] = ()
) -> dict[str, sympy.Expr]:
    values = {}
    for name, value in (constants or {}).items():
        if name in _RESERVED or name in variables:
            raise FormulaError(f"{name} is a variable, so it cannot also be a constant.")
        try:
            finite = not isinstance(value, str | bytes) and math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            finite = False
        if not finite:
            raise FormulaError(f"The constant {name} must be a finite number, not {value!r}.")
        values[name] = without_floats(value) if isinstance(value, sympy.Expr) else rational(value)
    return values


class _Reader:
    def __init__(
        self,
        source: Source,
        variables: Sequence[str],
        constants: Mapping[str, sympy.Expr],
        free_constants: bool,
        unknown_functions: bool,
    ) -> None:
        self.source = source
        self.variables = {
            v: symbols.VARIABLES.get(v, sympy.Symbol(v, real=True)) for v in variables
        }
        self.names = {**NUMBERS, **constants, **self.variables}
        self.free_constants = free_constants
        self.unknown_functions = unknown_functions

    def value(self, node: ast.expr, depth: int) -> sympy.Expr:
        result = self._checked(node, depth)
        if not isinstance(result, sympy.Expr):
            self.source.fail(node, "A comparison belongs inside where(comparison, this, that).")
        return result

    def _condition(self, node: ast.expr, depth: int) -> sympy.Basic:
        result = self._checked(node, depth)
        if isinstance(result, sympy.Expr):
            self.source.fail(node, "A comparison is needed here, such as (mu > 0).")
        return result

    def _checked(self, node: ast.expr, depth: int) -> sympy.Basic:
        if depth > limits.MAX_DEPTH:
            self.source.fail(node, f"The formula is nested more than {limits.MAX_DEPTH} deep.")
        try:
            result = self._read(node, depth + 1)
            limits.check_numbers(result)
        except FormulaError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            self.source.fail(node, f"This cannot be used: {str(error).strip()}.")
        if result.has(*NOT_REAL) or (result.is_number and result.is_extended_real is False):
            self.source.fail(node, "This is not a finite real number.")
        return result

    def _read(self, node: ast.expr, depth: int) -> sympy.Basic:
        match node:
            case ast.Constant():
                return self._number(node)
            case ast.Name():
                return self._name(node)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return sympy.Add(*self._terms(node, depth))
            case ast.BinOp(op=ast.Mult() | ast.Div()) | ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return sympy.Mul(*self._factors(node, depth))
            case ast.BinOp(op=ast.Pow()):
                return self._power(node, depth)
            case ast.Call(func=ast.Name(), keywords=[]):
                return self._call(node, depth)
            case ast.Subscript(value=ast.Name()):
                return self._entry(node)
            case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
                sides = [self.value(side, depth) for side in (node.left, *node.comparators)]
                pairs = zip(node.ops, sides, sides[1:], strict=False)
                return sympy.And(*(_COMPARISONS[type(op)](a, b) for op, a, b in pairs))
            case ast.BoolOp():
                return _LOGIC[type(node.op)](*(self._condition(v, depth) for v in node.values))
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                both = (self._condition(side, depth) for side in (node.left, node.right))
                return _LOGIC[type(node.op)](*both)
            case ast.UnaryOp(op=ast.Not()):
                return sympy.Not(self._condition(node.operand, depth))
            case ast.Call(func=ast.Attribute()) | ast.Call(func=ast.Name()):
                self.source.fail(node, "Write a call as in max(mu, 0), with no dot and no keyword.")
        return self.source.fail(node, "A formula has only numbers, names, + - * / ** and calls.")

    def _power(self, node: ast.BinOp, depth: int) -> sympy.Expr:
        exponent = self.value(node.right, depth)
        if self.source.typed(node.left) == "e" and "e" not in self.names and not exponent.is_number:
            return FUNCTIONS["exp"].build(exponent)
        return limits.power(self.value(node.left, depth), exponent)

    def _terms(self, node: ast.expr, depth: int) -> Iterator[sympy.Expr]:
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            direction = -1 if isinstance(node.op, ast.Sub) else 1
            term = sympy.Mul(direction, *self._factors(node.right, depth))
            if term.has(*NOT_REAL):
                self.source.fail(node.right, "This is not a finite real number.")
            limits.check_numbers(term)
            yield term
            node = node.left
        yield self.value(node, depth)

    def _factors(self, node: ast.expr, depth: int) -> Iterator[sympy.Expr]:
        """Multiplied all at once, as 2*(a + b)*c pair by pair would turn into (2*a + 2*b)*c."""
        pending = [(node, False)]
        while pending:
            node, inverted = pending.pop()
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
                pending.append((node.right, inverted != isinstance(node.op, ast.Div)))
                pending.append((node.left, inverted))
            elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
                yield sympy.Integer(-1 if isinstance(node.op, ast.USub) else 1)
                pending.append((node.operand, inverted))
            else:
                factor = self.value(node, depth)
                if inverted and factor == 0:
                    self.source.fail(node, "This divides by zero.")
                yield factor**-1 if inverted else factor

    def _number(self, node: ast.Constant) -> sympy.Expr:
        literal = _DECIMAL.fullmatch(self.source.typed(node))
        if not literal or not isinstance(node.value, int | float):
            self.source.fail(node, "Write numbers as real decimals, such as 0.5 or 1e-3.")
        if max(len(literal[0]), abs(int(literal[1] or 0))) > limits.MAX_DIGITS:
            self.source.fail(node, f"A number may have at most {limits.MAX_DIGITS} digits.")
        return rational(literal[0].replace("_", ""))

    def _name(self, node: ast.expr) -> sympy.Expr:
        name = self.source.typed(node)
        if name in self.names:
            return self.names[name]
        if name in _RESERVED:
            hint = " Index the covariance, as in Sigma[0, 1]." if name == "Sigma" else ""
            variables = " and ".join(self.variables)
            self.source.fail(node, f"This formula is in {variables}, not {name}.{hint}")
        if name in FUNCTIONS and name not in ("gamma", "zeta"):
            self.source.fail(node, f"{name} is a function. Call it, as in {name}(...).")
        if not self.free_constants or _is_slip(name, self.variables) or name[0] == "_":
            self._unknown(node, "name", self.names, "Give its value as a constant.")
        return sympy.Symbol(name, real=True)

    def _unknown(self, node: ast.expr, kind: str, known: Iterable[str], advice: str) -> NoReturn:
        name = self.source.typed(node)
        nearest = difflib.get_close_matches(name.lower(), list(known), 1, 0.6)
        hint = f"Did you mean {nearest[0]}?" if nearest else advice
        self.source.fail(node, f"Unknown {kind} {name!r}. {hint}")

    def _call(self, node: ast.Call, depth: int) -> sympy.Expr:
        name = self.source.typed(node.func)
        only = self.source.typed(node.args[0]) if len(node.args) == 1 else None
        if name in _OF_COVARIANCE and only == "Sigma" and "sigma" in self.variables:
            return _OF_COVARIANCE[name]
        if name == "norm" and only in _RESERVED and only in self.variables:
            return symbols.norm(self.variables[only])
        if name == "norm" and only and (entries := self._slice(node.args[0])):
            return symbols.euclidean(entries)
        if (function := FUNCTIONS.get(name) or SPELLINGS.get(name)) is None:
            if self.unknown_functions and name not in self.names and not _is_slip(name, ["log"]):
                return sympy.Function(name, real=True)(*(self._scale(a, depth) for a in node.args))
            if name in ("sum", "mean"):
                self.source.fail(node, "Write one weight's term. It is summed over the weights.")
            self._unknown(node.func, "function", FUNCTIONS, _NO_FUNCTION)
        if not function.fewest <= len(node.args) <= function.most:
            count = " to ".join(map(str, sorted({function.fewest, function.most})))
            self.source.fail(node, f"{name} takes {count} argument(s), not {len(node.args)}.")
        read = self._checked if function.takes_conditions else self.value
        return function.build(*(read(argument, depth) for argument in node.args))

    def _scale(self, node: ast.expr, depth: int) -> sympy.Expr:
        """An unknown function's argument."""
        if self.source.typed(node) == "Sigma":
            return symbols.COVARIANCE
        argument = self.value(node, depth)
        if argument.has(symbols.MU, symbols.norm(symbols.MU)) or symbols.indices(argument, "mu"):
            self.source.fail(node, "An unknown function may depend on the scale, but not on mu.")
        return argument

    def _entry(self, node: ast.Subscript) -> sympy.Expr:
        name = self.source.typed(node.value)
        if name == "Sigma" and "sigma" in self.variables:
            if not (isinstance(node.slice, ast.Tuple) and len(node.slice.elts) == 2):
                self.source.fail(node, "Sigma takes two indices, as in Sigma[0, 1].")
            return symbols.covariance(*map(self._index, node.slice.elts))
        return symbols.indexed(self._vector(node.value), self._index(node.slice))

    def _slice(self, node: ast.expr) -> list[sympy.Expr]:
        match node:
            case ast.Subscript(slice=ast.Slice(lower=lower, upper=ast.expr() as upper, step=None)):
                span = range(self._index(lower) if lower else 0, self._index(upper))
                return [symbols.indexed(self._vector(node.value), index) for index in span]
        return []

    def _vector(self, node: ast.expr) -> sympy.Symbol:
        name = self.source.typed(node)
        if name not in _RESERVED or name not in self.variables:
            self.source.fail(node, f"Only {' and '.join(self.variables)} can be indexed here.")
        return self.variables[name]

    def _index(self, node: ast.expr) -> int:
        index = self.source.typed(node)
        if not index.isdigit() or int(index) > limits.MAX_INDEX:
            self.source.fail(node, f"An index is a whole number from 0 to {limits.MAX_INDEX}.")
        return int(index)


def _is_slip(name: str, meant: Iterable[str]) -> bool:
    """Whether a name looks like a typing error. `sigma0` and `mu_p` are names of their own."""
    return not re.search(r"[\d_]", name) and any(
        sorted(name.lower()) == sorted(word)
        or difflib.SequenceMatcher(None, name.lower(), word).ratio() >= 0.8
        for word in meant
    )
