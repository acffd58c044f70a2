"""Reads a formula into SymPy, through an allow-list over Python's syntax tree.

Nothing is ever executed. `FormulaText` turns the text into a tree and points errors at their place
in it, and `_Reader` builds the expression from the nodes that it recognises.
"""

import ast
import difflib
import keyword
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import sympy

from priorwise.calculus.formula.algebra import rational, without_floats
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.grammar import (
    FUNCTIONS,
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_INDEX,
    MAX_LENGTH,
    MAX_SECONDS,
    NON_REAL_ATOMS,
    NUMBERS,
    SPELLINGS,
    check_numbers,
    checked_power,
)
from priorwise.calculus.formula.symbols import (
    COVARIANCE,
    DETERMINANT,
    MU,
    TRACE,
    VARIABLES,
    covariance,
    euclidean,
    indexed,
    indices,
    norm,
)
from priorwise.errors import FormulaError

_SHOWN = 36  # characters either side of a caret
_LOGICAL = {"and", "or", "not"}
_COMPARISONS = {
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
}
_LOGIC = {ast.And: sympy.And, ast.BitAnd: sympy.And, ast.Or: sympy.Or, ast.BitOr: sympy.Or}
_OF_COVARIANCE = {"det": DETERMINANT, "logdet": sympy.log(DETERMINANT), "trace": TRACE}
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
    source = FormulaText(text)
    values = read_constants(constants, variables)
    reader = _Reader(source, variables, values, free_constants, unknown_functions)
    tree = source.tree()
    try:
        return within(MAX_SECONDS, lambda: reader.value(tree, 0))
    except Undecided as error:
        raise FormulaError(f"The formula is too intricate to read: {error}.") from None


def read(
    formula: str | sympy.Expr,
    variables: tuple[str, ...],
    constants: Mapping[str, float] | None,
    unknown_functions: bool = False,
) -> sympy.Expr:
    """A formula given as text, a number or a SymPy expression, in the calculus's symbols.

    In an expression, symbols are matched to the variables by name. Any other name that has no value
    in `constants` stays symbolic.
    """
    if isinstance(formula, str):
        return parse(formula, variables, constants, True, unknown_functions)
    if isinstance(formula, int | float):
        formula = sympy.Number(formula)
    if not isinstance(formula, sympy.Expr):
        raise FormulaError(
            f"A formula is text or a SymPy expression, not {type(formula).__name__}."
        )
    named = {name: VARIABLES[name] for name in variables} | read_constants(constants)
    if stray := {s.name for s in formula.free_symbols} & {"mu", "sigma", "theta"} - {*variables}:
        raise FormulaError(f"This formula is in {' and '.join(variables)}, not {min(stray)}.")
    swap = {s: named[s.name] for s in formula.free_symbols if s.name in named}
    swap |= {
        s: sympy.Symbol(s.name, real=True)
        for s in formula.free_symbols - swap.keys()
        if not s.is_real
    }
    return without_floats(formula.xreplace(swap))


def read_constants(
    constants: Mapping[str, float] | None, variables: Sequence[str] = ()
) -> dict[str, sympy.Expr]:
    """The values that a user gives to constants, checked and made exact."""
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


class FormulaText:
    """A formula's text, which gives its syntax tree and errors that point into it as typed."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise FormulaError(f"A formula is a string, not {type(text).__name__}.")
        if len(text) > MAX_LENGTH:
            raise FormulaError(
                f"The formula has {len(text)} characters, and the limit is {MAX_LENGTH}."
            )
        self.text = re.sub(r"\s", " ", text).strip()
        if not self.text:
            raise FormulaError("The formula is empty. Write one such as mu**2/2.")
        if stray := re.search(r"[^A-Za-z0-9_ .,:+\-*/^()\[\]<>=!&|]", self.text):
            problem = f"The character {stray[0]!r} has no meaning in a formula."
            self.fail(stray.start(), problem + _hint_for_character(stray[0]))
        # `^` becomes two characters, so each column of the code remembers where it came from.
        self._origin = [i for i, c in enumerate(self.text) for _ in c.replace("^", "**")]
        self._origin.append(len(self.text))

    def tree(self) -> ast.expr:
        """The text as Python's syntax tree, with `^` read as a power."""
        code = re.sub(r"[A-Za-z_]\w*", _disguise_keyword, self.text).replace("^", "**")
        try:
            return ast.parse(code, mode="eval").body
        except SyntaxError as error:
            column = min(error.offset - 1, len(code)) if error.offset else len(code)
            problem = error.msg.split(".")[0].split(";")[0]
            hint = _hint_for_syntax(self.text, problem)
            self.fail(self._origin[column], f"The formula cannot be read: {problem}.{hint}")
        except (RecursionError, MemoryError):
            self.fail(0, "The formula has too many terms or is nested too deeply.")

    def typed(self, node: ast.expr) -> str:
        """The node as the user wrote it."""
        return self.text[self._origin[node.col_offset] : self._origin[node.end_col_offset or 0]]

    def fail(self, place: ast.expr | int, message: str) -> NoReturn:
        """Raises FormulaError, with a caret under a node or a column."""
        column = place if isinstance(place, int) else self._origin[place.col_offset]
        start = max(0, column - _SHOWN)
        shown = "".join(c if c.isprintable() else "?" for c in self.text[start : column + _SHOWN])
        raise FormulaError(f"{message}\n    {shown}\n    {' ' * (column - start)}^") from None


def _hint_for_character(character: str) -> str:
    if character in "\\{":
        return " Write plain text, as in mu**2/2, not LaTeX."
    if letter := re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(character, "")):
        return f" Write it as {letter[1].lower().replace('lamda', 'lambda')}."
    return ""


def _hint_for_syntax(text: str, problem: str) -> str:
    if " if " in text:
        return " Write a choice as where(test, this, that)."
    if "|" in text:
        return " Write |x| as abs(x)."
    return " Write products with *, as in 2*mu." if problem.startswith("invalid") else ""


def _disguise_keyword(word: re.Match[str]) -> str:
    """Blanks out a keyword such as `lambda`, an ordinary name here. `typed` recovers it."""
    return "_" * len(word[0]) if keyword.iskeyword(word[0]) and word[0] not in _LOGICAL else word[0]


class _Reader:
    """A recursive walk over a formula's syntax tree that builds its SymPy expression."""

    def __init__(
        self,
        source: FormulaText,
        variables: Sequence[str],
        constants: Mapping[str, sympy.Expr],
        free_constants: bool,
        unknown_functions: bool,
    ) -> None:
        self.source = source
        self.variables = {v: VARIABLES.get(v, sympy.Symbol(v, real=True)) for v in variables}
        self.names = {**NUMBERS, **constants, **self.variables}
        self.free_constants = free_constants
        self.unknown_functions = unknown_functions

    def value(self, node: ast.expr, depth: int) -> sympy.Expr:
        """The node as a number-valued expression."""
        result = self._checked(node, depth)
        if not isinstance(result, sympy.Expr):
            self.source.fail(node, "A comparison belongs inside where(comparison, this, that).")
        return result

    def _condition(self, node: ast.expr, depth: int) -> sympy.Basic:
        """The node as a comparison, or a logical combination of them."""
        result = self._checked(node, depth)
        if isinstance(result, sympy.Expr):
            self.source.fail(node, "A comparison is needed here, such as (mu > 0).")
        return result

    def _checked(self, node: ast.expr, depth: int) -> sympy.Basic:
        """The node as a value or a condition, which must be real and within the limits."""
        if depth > MAX_DEPTH:
            self.source.fail(node, f"The formula is nested more than {MAX_DEPTH} deep.")
        try:
            result = self._read(node, depth + 1)
            check_numbers(result)
        except FormulaError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            self.source.fail(node, f"This cannot be used: {str(error).strip()}.")
        if result.has(*NON_REAL_ATOMS) or (result.is_number and result.is_extended_real is False):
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
        return checked_power(self.value(node.left, depth), exponent)

    def _terms(self, node: ast.expr, depth: int) -> Iterator[sympy.Expr]:
        """The terms of a sum. It loops rather than recurses, so that a long sum is not deep."""
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            direction = -1 if isinstance(node.op, ast.Sub) else 1
            term = sympy.Mul(direction, *self._factors(node.right, depth))
            if term.has(*NON_REAL_ATOMS):
                self.source.fail(node.right, "This is not a finite real number.")
            check_numbers(term)
            yield term
            node = node.left
        yield self.value(node, depth)

    def _factors(self, node: ast.expr, depth: int) -> Iterator[sympy.Expr]:
        """The factors of a product, to be multiplied all at once.

        Pair by pair, SymPy would turn 2*(a + b)*c into (2*a + 2*b)*c.
        """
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
        if max(len(literal[0]), abs(int(literal[1] or 0))) > MAX_DIGITS:
            self.source.fail(node, f"A number may have at most {MAX_DIGITS} digits.")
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
        if not self.free_constants or _is_typo(name, self.variables) or name[0] == "_":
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
            return norm(self.variables[only])
        if name == "norm" and only and (entries := self._slice(node.args[0])):
            return euclidean(entries)
        if (function := FUNCTIONS.get(name) or SPELLINGS.get(name)) is None:
            if self.unknown_functions and name not in self.names and not _is_typo(name, ["log"]):
                return sympy.Function(name, real=True)(*(self._scale(a, depth) for a in node.args))
            if name in ("sum", "mean"):
                self.source.fail(node, "Write one weight's term. It is summed over the weights.")
            self._unknown(node.func, "function", FUNCTIONS, _NO_FUNCTION)
        if not function.fewest <= len(node.args) <= function.most:
            count = " to ".join(map(str, sorted({function.fewest, function.most})))
            self.source.fail(node, f"{name} takes {count} argument(s), not {len(node.args)}.")
        read_argument = self._checked if function.takes_conditions else self.value
        return function.build(*(read_argument(argument, depth) for argument in node.args))

    def _scale(self, node: ast.expr, depth: int) -> sympy.Expr:
        """An unknown function's argument, which may mention the scale but not the mean."""
        if self.source.typed(node) == "Sigma":
            return COVARIANCE
        argument = self.value(node, depth)
        if argument.has(MU, norm(MU)) or indices(argument, "mu"):
            self.source.fail(node, "An unknown function may depend on the scale, but not on mu.")
        return argument

    def _entry(self, node: ast.Subscript) -> sympy.Expr:
        """An indexed variable, such as `mu[0]` or `Sigma[0, 1]`."""
        name = self.source.typed(node.value)
        if name == "Sigma" and "sigma" in self.variables:
            if not (isinstance(node.slice, ast.Tuple) and len(node.slice.elts) == 2):
                self.source.fail(node, "Sigma takes two indices, as in Sigma[0, 1].")
            return covariance(*map(self._index, node.slice.elts))
        return indexed(self._vector(node.value), self._index(node.slice))

    def _slice(self, node: ast.expr) -> list[sympy.Expr]:
        """The entries of a slice such as `mu[0:3]`, or none if the node is no slice."""
        match node:
            case ast.Subscript(slice=ast.Slice(lower=lower, upper=ast.expr() as upper, step=None)):
                span = range(self._index(lower) if lower else 0, self._index(upper))
                return [indexed(self._vector(node.value), index) for index in span]
        return []

    def _vector(self, node: ast.expr) -> sympy.Symbol:
        name = self.source.typed(node)
        if name not in _RESERVED or name not in self.variables:
            self.source.fail(node, f"Only {' and '.join(self.variables)} can be indexed here.")
        return self.variables[name]

    def _index(self, node: ast.expr) -> int:
        index = self.source.typed(node)
        if not index.isdigit() or int(index) > MAX_INDEX:
            self.source.fail(node, f"An index is a whole number from 0 to {MAX_INDEX}.")
        return int(index)


def _is_typo(name: str, meant: Iterable[str]) -> bool:
    """Whether a name looks like a misspelling. `sigma0` and `mu_p` are different names."""
    return not re.search(r"[\d_]", name) and any(
        sorted(name.lower()) == sorted(word)
        or difflib.SequenceMatcher(None, name.lower(), word).ratio() >= 0.8
        for word in meant
    )
