"""`Form`: a penalty on one weight as a formula, which is what the fused kernel compiles."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import sympy
from torch import Tensor

from priorwise._util.checks import refuse_unknown
from priorwise.calculus.formula.symbols import VARIABLES
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.block import Family, Site
from priorwise.quadrature import expectation


@dataclass(frozen=True)
class Form:
    """The penalty on one weight, closed(mu, sigma) + E_q[remainder(theta)], as SymPy formulas.

    `remainder` is the part whose expectation has no closed form. The penalty is finite while sigma
    is below `sigma_limit`. Other symbols take `values`: numbers, or tensors that broadcast to the
    parameter.
    """

    closed: sympy.Expr
    remainder: sympy.Expr = sympy.S.Zero
    values: Mapping[str, float | Tensor] = field(default_factory=dict)
    sigma_limit: sympy.Expr = sympy.oo

    @property
    def formulas(self) -> tuple[sympy.Expr, sympy.Expr, sympy.Expr]:
        return self.closed, self.remainder, self.sigma_limit

    def __call__(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        """The penalty on each weight, with the remainder integrated by quadrature."""
        self.check(family)
        value = evaluate(self.closed, {**self.values, "mu": mu, "sigma": sigma}, mu)
        if self.remainder != 0:
            value = value + expectation(self.remainder, self.values, mu, sigma, family.marginal)
        return value

    def check(self, family: Family, site: Site | None = None) -> None:
        """Refuses a formula that has no value for this family, or for this parameter."""
        names = _names(*self.formulas)
        refuse_unknown("penalty", names - {"mu", "sigma", "theta", *self.values})
        if "sigma" in names:
            require_scale(family)
        check_shapes(self.values, site)

    def scaled(self, weight: sympy.Expr) -> "Form":
        return Form(weight * self.closed, weight * self.remainder, self.values, self.sigma_limit)

    def __add__(self, other: "Form") -> "Form":
        # Both may have a `scale`, so the second's constants are renamed until they are new.
        # A tensor that they share keeps its name, so that training holds it once.
        added = {
            name: value
            for name, value in other.values.items()
            if not (isinstance(value, Tensor) and value is self.values.get(name))
        }
        suffix = "'"
        while any(name + suffix in self.values for name in added):
            suffix += "'"
        renamed = {
            symbol: sympy.Symbol(symbol.name + suffix, **symbol.assumptions0)
            for formula in other.formulas
            for symbol in formula.free_symbols
            if symbol.name in added
        }
        closed, remainder, limit = (formula.xreplace(renamed) for formula in other.formulas)
        values = {**self.values, **{name + suffix: v for name, v in added.items()}}
        return Form(
            self.closed + closed,
            self.remainder + remainder,
            values,
            sympy.Min(self.sigma_limit, limit),
        )


@functools.lru_cache(maxsize=512)
def _names(*formulas: sympy.Expr) -> frozenset[str]:
    """The names of the formulas' symbols. Refuses a lookalike of `mu`, `sigma` or `theta`."""
    symbols = {symbol for formula in formulas for symbol in formula.free_symbols}
    for symbol in symbols:
        # The fused kernel would take it for a constant, and give it no gradient.
        if symbol.name in ("mu", "sigma", "theta") and symbol != VARIABLES[symbol.name]:
            raise ObjectiveError(
                f"A Form has a SymPy symbol of its own called {symbol.name}. "
                f"Use priorwise.calculus.{symbol.name.upper()} in its place."
            )
    return frozenset(symbol.name for symbol in symbols)


def require_scale(family: Family) -> None:
    """Refuses a family that has no sigma, for a penalty that uses it."""
    if not family.marginal.has_scale:
        raise ObjectiveError(
            f"The penalty is a formula in sigma, which {family!r} does not have. "
            "Write it in mu alone, or as KL(prior), which suits every family."
        )


def check_shapes(values: Mapping[str, float | Tensor], site: Site | None) -> None:
    """Refuses a prior's tensors that do not broadcast to the parameter."""
    for value in values.values():
        if site and isinstance(value, Tensor) and not _broadcasts(value.shape, site.shape):
            raise ObjectiveError(
                f"The prior has shape {tuple(value.shape)}, which does not fit {site.name!r} "
                f"of shape {site.shape}. Give each parameter its own: penalty={{name: ...}}."
            )


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(length in (1, wanted) for length, wanted in pairs)
