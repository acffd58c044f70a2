"""The base class `Penalty`, and the penalties that are a formula, a function or a sum."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.calculus.formula.parser import read
from priorwise.calculus.formula.symbols import is_block
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Family, Site
from priorwise.objective.families import as_family
from priorwise.objective.penalties.form import Form
from priorwise.objective.priors import Prior
from priorwise.objective.settings import PickledByArguments

_SCALE_NAMES = re.compile(r"sigma|std|stddev|sd|scale|s")
# Names that show a function to expect something else than sigma, and how to convert sigma to it.
_OTHER_PARAMETERS = {
    r"log_?var\w*|lv|log_?sigma_?(2|sq\w*)": "2 * sigma.log()",
    r"log_?(sigma|std|sd|scale)": "sigma.log()",
    r"var|variance|sigma_?(2|sq\w*)": "sigma**2",
    r"rho": "sigma.expm1().log()",
}


class LangevinTerms(NamedTuple):
    """What a penalty means for particles (Wild et al., 2023).

    A KL is a potential, -log prior, and a temperature. An MMD is a repulsion between particles,
    listed with its weight. A formula in `mu` is a potential alone.
    """

    potential: "Penalty"
    temperature: float
    repulsions: tuple[tuple[float, Any], ...]


class Penalty(PickledByArguments):
    """A cost on the posterior. `Penalty(formula)` or `Penalty(function)` makes one.

    >>> Penalty("mu**2 + sigma")(torch.tensor(3.0), torch.tensor(0.5))
    tensor(9.5000)

    Penalties can be added and scaled. A subclass defines one method: `form` if it is a sum of one
    formula over the weights, which trains in the fused kernel, and otherwise `value`.

    >>> class Range(Penalty):
    ...     def value(self, q):
    ...         return q.mu.max() - q.mu.min() + (q.sigma - q.sigma.log()).sum()
    >>> 2 * Range() + "mu**2"
    2 * Range() + Penalty('mu**2')
    """

    # How particles follow this term. None if they cannot.
    particle_role: ClassVar[Literal["potential", "repulsion"] | None] = "potential"
    is_on_function: ClassVar[bool] = False  # whether it needs the model, and not only its weights

    def __new__(cls, *arguments: Any, **options: Any) -> "Penalty":
        if cls is Penalty:
            cls = FunctionPenalty if arguments and _is_function(arguments[0]) else FormulaPenalty
        return super().__new__(cls)

    def form(self, family: Family, site: Site | None) -> Form | None:
        """The penalty on each weight of one parameter, or None if it has no such formula."""
        return None

    def value(self, q: Block) -> Tensor:
        """The penalty on a whole block, as a differentiable scalar."""
        values = []
        for site, mu, sigma in q.by_site():
            family = q.family.at(site)
            values.append(self._required_form(family, site)(mu, sigma, family).sum())
        return torch.stack(values).sum()

    def __call__(
        self, mu: Tensor | float, sigma: Tensor | float | None = None, family: Any = "gaussian"
    ) -> Tensor:
        """The penalty on each weight, differentiable in `mu` and `sigma`."""
        family = as_family(family).at(None)
        if sigma is None:
            sigma = family.sigma if family.marginal.has_scale else 0.0
        if sigma is None:
            raise ObjectiveError(f"{family!r} needs a sigma. Give one, or use family='dirac'.")
        mu, sigma = _as_floats(mu, sigma)
        if (sigma < 0).any():
            raise ObjectiveError("sigma is negative. Give the scale itself, not its logarithm.")
        if family.marginal.multiplicative and (mu <= 0).any():
            raise ObjectiveError(f"In {family!r}, mu is a multiplier. Give one above 0.")
        return self.each(mu, sigma, family)

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        """The penalty on each weight, like `__call__`, for checked tensors of one shape."""
        return self._required_form(family, None)(mu, sigma, family)

    def is_separable(self, family: Family) -> bool:
        """Whether `each` can give the terms that it is the sum of. If not, it has only `value`."""
        return type(self).each is not Penalty.each or self.form(family, None) is not None

    def _required_form(self, family: Family, site: Site | None) -> Form:
        form = self.form(family, site)
        if form is None:
            raise ObjectiveError(f"{self!r} is not a sum over single weights. Use its `value`.")
        return form

    @property
    def sees_dependence(self) -> bool:
        """Whether `value` depends on correlations. If not, nothing keeps them from reaching 1."""
        return type(self).value is not Penalty.value

    @property
    def entropy_weight(self) -> float:
        """The total weight of the KLs in it."""
        return 0.0

    @property
    def is_on_points(self) -> bool:
        """Whether it is KLs and formulas in `mu` alone, which make a density over the weights."""
        return self.kl_prior is not None

    @property
    def has_barrier(self) -> bool:
        """Whether `value` can be infinite. If so, a step that goes there is shortened."""
        return False

    def is_proper_kl(self, site: Site) -> bool:
        """Whether it is exactly the KL to a normalised prior, as an evidence bound needs."""
        return False

    @property
    def named_prior(self) -> Prior | None:
        """The prior that a KL or another divergence is measured to. None for anything else."""
        prior = getattr(self, "prior", None)
        return prior if isinstance(prior, Prior) else None

    @property
    def kl_prior(self) -> Prior | None:
        """The prior, if this is a single KL."""
        return None

    @property
    def is_divergence(self) -> bool:
        """Whether it is one of the divergences other than the KL."""
        return self.particle_role != "potential"

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational] | None:
        """(power, order) if, as sigma tends to 0, the part that depends on mu is a log-density.

        That part is -(power * log prior(mu) + log Jacobian) / order, so the KL gives (1, 1).
        """
        return None

    @property
    def given_formula(self) -> sympy.Expr | None:
        """The formula, if it was made by `Penalty(formula)`."""
        return None

    @property
    def given_function(self) -> Callable[..., Tensor] | None:
        """The function, if it was made by `Penalty(function)`."""
        return None

    @property
    def grouping(self) -> "tuple[Penalty, Any] | None":
        """The penalty on one group and what the groups are, if it was made by `Grouped`."""
        return None

    def with_prior(self, prior: Prior) -> Self:
        """A copy that has another `named_prior`."""
        changed = copy.copy(self)
        changed.prior = prior  # type: ignore[attr-defined]
        return changed

    def at_site(self, site: Site) -> "Penalty":
        """The part that applies to one parameter."""
        return self

    def langevin_terms(self) -> LangevinTerms:
        """Splits it into what particles follow. Refuses a term that they cannot."""
        return _langevin_terms(self)

    def __add__(self, other: Any) -> "Penalty":
        if isinstance(other, int) and other == 0:  # lets sum() start
            return self
        return Sum(*self.terms, *as_penalty(other).terms)

    __radd__ = __add__

    def __mul__(self, weight: float) -> "Penalty":
        weight = number("A penalty's weight", weight, above=0)
        return Sum(*((weight * inner, term) for inner, term in self.terms))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Penalty":
        return self * (1 / number("A penalty's divisor", divisor, above=0))

    @property
    def terms(self) -> tuple[tuple[float, "Penalty"], ...]:
        """The weights and penalties that this is the sum of."""
        return ((1.0, self),)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class FormulaPenalty(Penalty):
    """The penalty that is a formula in `mu` and `sigma`, summed over the weights."""

    def __init__(
        self, formula: str | sympy.Expr, constants: Mapping[str, float] | None = None
    ) -> None:
        if hasattr(formula, "verdict"):
            raise ObjectiveError("This is the account of a penalty. Train with its `repair`.")
        if not isinstance(formula, str | sympy.Expr):
            raise ObjectiveError(
                f"{formula!r} is not a penalty. Give a formula such as 'mu**2/2', a function of "
                "mu and sigma, or pw.KL(prior)."
            )
        if isinstance(formula, str):
            formula = calculus.parse(formula, constants=constants)
        self.expression: sympy.Expr = read(formula, ("mu", "sigma"), constants)

    def form(self, family: Family, site: Site | None) -> Form:
        if is_block(self.expression):
            raise ObjectiveError(
                f"{self!r} is about several weights at once. Say what a group is, as in "
                "pw.Grouped(penalty, 'rows')."
            )
        return Form(self.expression)

    @property
    def is_on_points(self) -> bool:
        return not self.expression.has(calculus.SIGMA) and not is_block(self.expression)

    @property
    def given_formula(self) -> sympy.Expr:
        return self.expression

    formula = given_formula  # pickles read it under the name of the constructor's argument

    def __repr__(self) -> str:
        return f"Penalty({calculus.to_text(self.expression)!r})"


class FunctionPenalty(Penalty):
    """The penalty that sums a torch function of a block's `mu` and `sigma`, or of `mu` alone."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self._of_mu_and_sigma = of_mu_and_sigma(function)

    def value(self, q: Block) -> Tensor:
        return self.each(q.mu, q.sigma, q.family).sum()

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        value = self._of_mu_and_sigma(mu, sigma)
        if not isinstance(value, Tensor):
            raise ObjectiveError(
                f"{self!r} returns a {type(value).__name__}, which has no gradient. "
                "Compute a tensor from mu and sigma with torch operations."
            )
        return value

    @property
    def sees_dependence(self) -> bool:
        return False

    @property
    def given_function(self) -> Callable[..., Tensor]:
        return self.function

    def __repr__(self) -> str:
        return f"Penalty({getattr(self.function, '__name__', 'function')})"


class Sum(Penalty):
    """A weighted sum of penalties."""

    def __init__(self, *terms: tuple[float, Penalty]) -> None:
        self._terms = terms

    @property
    def terms(self) -> tuple[tuple[float, Penalty], ...]:
        return self._terms

    def form(self, family: Family, site: Site | None) -> Form | None:
        total = None
        for weight, term in self.terms:
            form = term.form(family, site)
            if form is None:
                return None
            form.check(family)  # in the sum, its unknown constant could take another's value
            form = form.scaled(sympy.Rational(repr(weight)))
            total = form if total is None else total + form
        return total

    def value(self, q: Block) -> Tensor:
        return torch.stack([weight * term.value(q) for weight, term in self.terms]).sum()

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        values = [weight * term.each(mu, sigma, family) for weight, term in self.terms]
        return torch.stack(values).sum(0)

    def is_separable(self, family: Family) -> bool:
        return all(term.is_separable(family) for _, term in self.terms)

    @property
    def sees_dependence(self) -> bool:
        return any(term.sees_dependence for _, term in self.terms)

    @property
    def entropy_weight(self) -> float:
        return sum(weight * term.entropy_weight for weight, term in self.terms)

    @property
    def is_on_points(self) -> bool:
        return all(term.is_on_points for _, term in self.terms)

    @property
    def has_barrier(self) -> bool:
        return any(term.has_barrier for _, term in self.terms)

    def is_proper_kl(self, site: Site) -> bool:
        (weight, term), *others = self.terms
        return weight == 1 and not others and term.is_proper_kl(site)

    def __repr__(self) -> str:
        return " + ".join(repr(term) if w == 1 else f"{w:g} * {term!r}" for w, term in self.terms)


def as_penalty(given: Any) -> Penalty:
    """The `Penalty` that a user's `penalty` argument stands for."""
    return given if isinstance(given, Penalty) else Penalty(given)


@functools.lru_cache(maxsize=64)  # so that a penalty's sites share one potential
def _langevin_terms(penalty: Penalty) -> LangevinTerms:
    potentials, repulsions = [], []
    for weight, term in penalty.terms:
        if term.particle_role == "potential":
            potentials.append((weight, term))
        elif term.particle_role == "repulsion":
            repulsions.append((weight, term))
        else:
            raise ObjectiveError(
                f"{term!r} has no gradient flow that particles can follow without a density for "
                "themselves. Use pw.KL, pw.MMD or their sum, or else family='gaussian'."
            )
    potential = Sum(*potentials) if potentials else FormulaPenalty("0")
    return LangevinTerms(potential, potential.entropy_weight, tuple(repulsions))


def _is_function(given: Any) -> bool:
    return callable(given) and not isinstance(given, type | sympy.Expr)


def _as_floats(mu: Tensor | float, sigma: Tensor | float) -> tuple[Tensor, ...]:
    """Both as tensors of one shape, in the wider of their dtypes, or float64 for numbers."""
    tensors = [x for x in (mu, sigma) if isinstance(x, Tensor) and x.is_floating_point()]
    like = max(
        tensors, key=Tensor.element_size, default=torch.empty(0, dtype=torch.float64, device="cpu")
    )
    both = (torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in (mu, sigma))
    try:
        return torch.broadcast_tensors(*both)
    except RuntimeError as error:
        raise ObjectiveError(f"mu and sigma need shapes that broadcast: {error}.") from None


def of_mu_and_sigma(function: Callable[..., Any]) -> Callable[[Tensor, Tensor], Any]:
    """Adapts a user's penalty function to the call (mu, sigma), going by its arguments' names.

    A function of `mu` alone is given no `sigma`, even if it has room for an option. One that
    expects something else, such as a log-variance, is refused.
    """
    of_mu = functools.partial(call_adapted, function, None)  # unlike a lambda, it can be pickled
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # a built-in, such as torch.abs
        return of_mu
    leading = [*parameters.values()][:2]
    if any(p.kind == p.VAR_POSITIONAL for p in leading):
        return function
    if len(leading) < 2 or leading[1].kind == leading[1].VAR_KEYWORD:
        return of_mu
    first, second = leading
    if _SCALE_NAMES.fullmatch(first.name) and not _SCALE_NAMES.fullmatch(second.name):
        raise ObjectiveError(
            f"The function takes {first.name!r} first, but a penalty's first argument is the "
            "mean. Wrap it: lambda mu, sigma: function(sigma, mu)."
        )
    for pattern, conversion in _OTHER_PARAMETERS.items():
        if re.fullmatch(pattern, second.name.lower()):
            raise ObjectiveError(
                f"The function takes {second.name!r}, but a penalty's second argument is the "
                f"scale itself. Wrap it: lambda mu, sigma: function(mu, {conversion})."
            )
    if second.default is not second.empty and not _SCALE_NAMES.fullmatch(second.name):
        return of_mu
    if second.kind == second.KEYWORD_ONLY:
        return functools.partial(call_adapted, function, second.name)
    return function


def call_adapted(
    function: Callable[..., Any], keyword: str | None, mu: Tensor, sigma: Tensor
) -> Any:
    """Calls a penalty function, passing `sigma` under this keyword or not at all."""
    if keyword is None:
        return function(mu)
    return function(mu, **{keyword: sigma})
