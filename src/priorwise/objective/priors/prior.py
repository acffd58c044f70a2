"""The base class `Prior`, the `Density` that it gives each weight, and priors written down."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
from torch import Tensor
from torch.distributions import Distribution

from priorwise import calculus
from priorwise._util.checks import refuse_unknown
from priorwise.calculus import THETA
from priorwise.calculus.analysis.integrability import intervals
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.parser import read
from priorwise.calculus.formula.symbols import constants_of, is_block
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.settings import PickledByArguments

LINE, POSITIVES = (-math.inf, math.inf), (0.0, math.inf)  # supports
LOC = sympy.Symbol("loc", real=True)
SCALE = sympy.Symbol("scale", positive=True)
NORMAL = -((THETA - LOC) ** 2) / (2 * SCALE**2) - sympy.log(SCALE) - sympy.log(2 * sympy.pi) / 2
OPAQUE = sympy.Function("log_prob", real=True)(THETA)  # a log-density that is known only as code

_SUPPORT_SECONDS = 5.0  # to find where a formula is real


@dataclass(frozen=True)
class Density(PickledByArguments):
    """The prior of one parameter's weights: a log-density in `theta`, normalised if `proper`.

    Its other symbols take `values`: numbers, or tensors that broadcast to the parameter. Where
    there is no formula, `log_density` is `OPAQUE` and `function(theta, **values)` computes it.
    """

    log_density: sympy.Expr
    values: Mapping[str, float | Tensor] = field(default_factory=dict)
    proper: bool = True
    support: tuple[float, float] = LINE
    function: Callable[..., Tensor] | None = None

    @property
    def integrand(self) -> sympy.Expr | Callable[..., Tensor]:
        """The log-density in whichever form it has, as `expectation` takes it."""
        return self.function or self.log_density

    @property
    def identity(self) -> Hashable | None:
        """A key that equal densities share, or None if it differs from weight to weight."""
        if any(isinstance(value, Tensor) and value.ndim for value in self.values.values()):
            return None
        return self.integrand, self.support, *self.values.items()


def normal(loc: float | Tensor, scale: float | Tensor) -> Density:
    """The density of N(loc, scale**2)."""
    return Density(NORMAL, {LOC.name: loc, SCALE.name: scale})


class Prior(PickledByArguments, ABC):
    """A prior over a model's weights, which may differ from parameter to parameter.

    A subclass defines `at`. One that correlates weights defines `is_coupled` and `coupling` too.

    >>> class TightBiases(Prior):
    ...     def at(self, site):
    ...         scale = 0.1 if site.name.endswith("bias") else 1.0
    ...         return Density(-abs(THETA) / SCALE - sympy.log(2 * SCALE), {"scale": scale})
    >>> TightBiases().at(Site("head.bias", (3,))).values
    {'scale': 0.1}
    """

    @abstractmethod
    def at(self, site: Site | None) -> Density:
        """The density of one parameter's weights. `site` is None outside a model."""

    def for_positive_weights(self, site: Site | None) -> Density:
        """The density to use in place of `at`'s where the weights cannot be negative."""
        return self.at(site)

    def is_coupled(self, site: Site | None) -> bool:
        """Whether `at` gives only a marginal, to which `coupling` adds the dependence."""
        return False

    def coupling(self, q: Block, sites: Sequence[Site]) -> Tensor | float:
        """What the dependence adds to a KL on these sites: E_q[log marginals - log prior]."""
        return 0.0

    @property
    def depends_on_fan_in(self) -> bool:
        """Whether a weight's density depends on how many inputs its unit has."""
        return False

    def for_fan_in(self, inputs: float) -> "Prior":
        """The prior of a weight whose unit has this many inputs, for use outside a model."""
        return self

    @property
    def given_distribution(self) -> Distribution | None:
        """The torch distribution that it was made from, if any."""
        return None

    @property
    def given_formula(self) -> sympy.Expr | None:
        """The log-density as the user wrote it, before normalising, if it is a formula."""
        return None

    @property
    def joint_size(self) -> int | None:
        """The dimension of `given_distribution`, if that is a multivariate normal."""
        return None


def density_under(prior: Prior, family: calculus.Family, site: Site | None) -> Density:
    """The density that `prior` gives the weights which this family draws for this parameter."""
    positive = family.multiplicative or bool(site and site.positive)
    return prior.for_positive_weights(site) if positive else prior.at(site)


class FormulaPrior(Prior):
    """The prior exp(log_density), for a formula that need not be normalised or even integrable.

    With `positive`, it is a density on the positive numbers alone. `name` replaces its repr.
    """

    def __init__(
        self,
        log_density: str | sympy.Expr,
        constants: Mapping[str, float] | None = None,
        *,
        positive: bool = False,
        name: str | None = None,
    ) -> None:
        if isinstance(log_density, str):
            log_density = calculus.parse(log_density, variables=("theta",), constants=constants)
        self.log_density: sympy.Expr = read(log_density, ("theta",), constants)
        self.positive = positive
        self.name = name

    def at(self, site: Site | None) -> Density:
        return self._density

    @functools.cached_property
    def _density(self) -> Density:
        if is_block(self.log_density):
            raise ObjectiveError(
                f"The prior {self!r} is about several weights at once. Say what a group is, as "
                "in pw.Grouped(pw.KL(prior), 'rows')."
            )
        refuse_unknown("prior", (symbol.name for symbol in constants_of(self.log_density)))
        return _normalised(self.log_density, self.positive)

    def for_positive_weights(self, site: Site | None) -> Density:
        # A formula such as -theta is a density only on the positive numbers.
        whole = self.at(site)
        return whole if whole.proper else _normalised(self.log_density, True)

    @property
    def given_formula(self) -> sympy.Expr:
        return self.log_density

    def __repr__(self) -> str:
        return self.name or repr(calculus.to_text(self.log_density))


@functools.lru_cache(maxsize=256)
def _normalised(log_density: sympy.Expr, positive: bool) -> Density:
    """The formula less its log-normaliser, or as it is if it has no finite integral."""
    log_normaliser = calculus.log_normaliser(log_density, positive)
    low, high = _real_range(log_density)
    support = max(low, 0.0) if positive else low, high
    return Density(log_density - (log_normaliser or 0), {}, log_normaliser is not None, support)


def _real_range(formula: sympy.Expr) -> tuple[float, float]:
    """Where the formula is real, so that log(theta) - theta has mass on the positives alone."""
    if formula.is_real:
        return LINE
    try:
        pieces = within(_SUPPORT_SECONDS, lambda: intervals(formula, THETA))
    except Undecided:
        return LINE
    real = [(float(low), float(high)) for low, high, is_real in pieces if is_real]
    return (real[0][0], real[-1][1]) if real else LINE


@dataclass(frozen=True, repr=False)
class FunctionPrior(Prior):
    """The improper prior exp(log_density(theta)), for a torch function. It is left unnormalised.

    `LogDensity` is for a function that has a finite integral.
    """

    log_density: Callable[[Tensor], Tensor]
    positive: bool = False

    def at(self, site: Site | None) -> Density:
        return Density(OPAQUE, {}, False, POSITIVES if self.positive else LINE, self.log_density)

    def __repr__(self) -> str:
        return "an improper prior"
