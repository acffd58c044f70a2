"""The formula that a torch function computes, read off the operations that it performs.

Some verdicts are beyond any test on values: a tiny term, or a pole off the real axis.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor
from torch.overrides import TorchFunctionMode

from priorwise import calculus
from priorwise._util.trees import tensors_in
from priorwise.calculus import FUNCTIONS, MU, SIGMA
from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.formula.grammar import SPELLINGS, checked_power, is_writable
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box.probe import Probe, ordinary_points, wide_points
from priorwise.explanation.setting import as_rational
from priorwise.formulas import evaluate

_MOST_STEPS = 300


def trace_formula(probe: Probe, family: calculus.Family) -> tuple[sympy.Expr, float] | None:
    """The function's formula and its relative residual, or None unless the two agree everywhere."""
    mu, sigma = ordinary_points(family, 60 if probe.is_slow else 400)
    arguments = probe.arguments(mu[:1], sigma[:1])
    recorder = _FormulaRecorder()
    for tensor, symbol in zip(arguments, (MU, SIGMA), strict=True):
        recorder.follow(tensor, symbol)
    with recorder:
        result = probe.function(*arguments)
    formula = _as_number(recorder.formulas.get(id(result)))
    if recorder.escaped or not isinstance(formula, sympy.Expr) or not is_writable(formula):
        return None

    wide_mu, wide_sigma = wide_points(family, len(mu))
    mu, sigma = torch.cat([mu, wide_mu]), torch.cat([sigma, wide_sigma])
    try:
        predicted = evaluate(formula, {"mu": mu, "sigma": sigma}, mu)
    except PriorwiseError:
        return None
    values = probe(mu, sigma)
    size, residual = values.abs() + probe.size, (predicted - values).abs()
    finite = residual.isfinite()
    if finite.sum() < len(mu) / 4:
        return None
    if (residual > 1e-6 * size + 10 * probe.error(mu, sigma))[finite].any():
        return None
    return formula, float((residual / size)[finite].median())


def _clamp(x: sympy.Expr, min: Any = None, max: Any = None) -> sympy.Expr:
    x = x if min is None else sympy.Max(x, min)
    return x if max is None else sympy.Min(x, max)


def _softplus(x: sympy.Expr, beta: Any = 1, threshold: Any = None) -> sympy.Expr:
    return sympy.log(1 + sympy.exp(beta * x)) / beta


def _huber(x: sympy.Expr, target: sympy.Expr, delta: Any = sympy.S.One) -> sympy.Expr:
    gap = abs(x - target)
    return sympy.Piecewise((gap**2 / 2, gap < delta), (delta * (gap - delta / 2), True))


def _as_number(formula: Any) -> Any:
    """The formula, but a mask as the number 0 or 1."""
    is_mask = isinstance(formula, Boolean) and not isinstance(formula, sympy.Expr)
    return sympy.Piecewise((1, formula), (0, True)) if is_mask else formula


# On a tensor of one element, these change nothing.
_IDENTITIES = (
    "sum mean all is_all_true reshape view view_as flatten squeeze unsqueeze expand expand_as "
    "contiguous clone detach to float double type_as cpu as_tensor pos"
)
_UNARY = "exp log log1p expm1 sqrt abs sign sin cos tan sinh cosh tanh asinh atan erf erfc sigmoid"
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name].build for name in _UNARY.split()},
    **{name: SPELLINGS[name].build for name in ("pow", "square", "logaddexp", "lgamma", "digamma")},
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")
    },
    **dict.fromkeys(("div", "truediv"), operator.truediv),
    **dict.fromkeys(("rdiv", "rtruediv"), lambda a, b: b / a),
    **dict.fromkeys(("max", "maximum", "clamp_min"), sympy.Max),
    **dict.fromkeys(("min", "minimum", "clamp_max"), sympy.Min),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), sympy.Abs),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "radd": operator.add,
    "rmul": operator.mul,
    "rsub": lambda a, b: b - a,
    "rpow": lambda a, b: checked_power(b, a),
    "rsqrt": lambda x: 1 / sympy.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "eq": sympy.Eq,
    "ne": sympy.Ne,
    "relu": lambda x, inplace=None: sympy.Max(x, 0),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "l1_loss": lambda x, target: abs(x - target),
    "mse_loss": lambda x, target: (x - target) ** 2,
    "huber_loss": _huber,
    "smooth_l1_loss": lambda x, target, beta=sympy.S.One: _huber(x, target, beta) / beta,
    "where": lambda condition, a, b: sympy.Piecewise((a, condition), (b, True)),
}
_IN_PLACE = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow"}
_TO_PYTHON = {"item", "tolist", "numpy", "array", "int", "bool"}


class _FormulaRecorder(TorchFunctionMode):
    """A mode that keeps a formula for each tensor of one element that comes from mu or sigma.

    `formulas` has them by the tensor's id, and None for the result of an unknown operation.
    `escaped` says that a value has left torch, so that the formula may hold on one branch alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.formulas: dict[int, sympy.Basic | None] = {}
        self.escaped = False
        self._alive: list[Tensor] = []  # so that no id is used twice

    def follow(self, tensor: Any, formula: sympy.Basic | None) -> None:
        """Notes that this tensor has this formula."""
        if isinstance(tensor, Tensor):
            self._alive.append(tensor)
            usable = tensor.numel() == 1 and len(self._alive) < _MOST_STEPS
            self.formulas[id(tensor)] = formula if usable else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        full_name = getattr(func, "__name__", "")
        name = full_name.strip("_").removeprefix("special_")
        if name in _IN_PLACE:
            name = name.removeprefix("i")
        if not any(id(x) in self.formulas for x in inputs) or name.endswith("_like"):
            return func(*args, **kwargs)
        if name in _TO_PYTHON or full_name == "__float__":
            # Python may now branch on the value, unless it is a check that always passes.
            self.escaped |= self.formulas.get(id(args[0])) is not sympy.true
            return func(*args, **kwargs)
        formulas: list[Any] = []
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            formulas = self._translate(name, args, kwargs)
        result = func(*args, **kwargs)
        for index, part in enumerate(result if isinstance(result, list | tuple) else [result]):
            self.follow(part, formulas[index] if index < len(formulas) else None)
        return result

    def _translate(self, name: str, args: Any, kwargs: Any) -> list[sympy.Basic]:
        """The formula of each result of an operation. Raises LookupError for an unknown one."""
        if name == "broadcast_tensors":
            return [self._formula(x) for x in args]
        if name in _IDENTITIES.split():
            return [self._formula(args[0])]
        if name.endswith("norm"):
            args, kwargs = args[:1], {}
        operands = [x if x is None else self._formula(x) for x in args]
        if name != "where":
            operands = [_as_number(x) for x in operands]
        options = {
            key: self._formula(x)
            for key, x in kwargs.items()
            if x is not None and key != "reduction"
        }
        return [_OPERATIONS[name](*operands, **options)]

    def _formula(self, x: Any) -> sympy.Basic:
        if id(x) not in self.formulas:
            return _constant(x)
        if (formula := self.formulas[id(x)]) is None:
            raise LookupError
        return formula


def _constant(x: Any) -> sympy.Expr:
    """The simplest fraction within rounding error of a constant: 50 for 1 / (2 * 0.1**2)."""
    if isinstance(x, Tensor) and x.numel() != 1:
        raise LookupError
    exact = as_rational(x)
    nearby = (exact.limit_denominator(10**4), rational(f"{float(exact):.14g}"), exact)
    return min((x for x in nearby if abs(x - exact) <= 1e-14 * abs(exact)), key=lambda x: x.q)
