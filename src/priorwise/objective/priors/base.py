"""The contract of a prior."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
from torch import Tensor
from torch.distributions import Distribution

from priorwise.calculus import THETA, Family
from priorwise.objective.block import Block, Site

LOC = sympy.Symbol("loc", real=True)
SCALE = sympy.Symbol("scale", positive=True)
LINE, POSITIVES = (-math.inf, math.inf), (0.0, math.inf)
OPAQUE = sympy.Function("log_prob", real=True)(THETA)
NORMAL = -((THETA - LOC) ** 2) / (2 * SCALE**2) - sympy.log(SCALE) - sympy.log(2 * sympy.pi) / 2


@dataclass(frozen=True)
class Density:
    """A log-density in `theta`, normalised if `proper`.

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
        """What equal densities share, or None if it differs from weight to weight."""
        if any(isinstance(value, Tensor) and value.ndim for value in self.values.values()):
            return None
        return self.integrand, self.support, *self.values.items()


class Prior(ABC):
    """A prior, given by each weight's own density."""

    @abstractmethod
    def at(self, site: Site | None) -> Density:
        """The density of one parameter's weights. `site` is None outside a model."""

    def for_positive_weights(self, site: Site | None) -> Density:
        """`at`, for a family that has no negative weights."""
        return self.at(site)

    def is_coupled(self, site: Site | None) -> bool:
        """Whether `at` gives only a marginal, to which `coupling` adds the dependence."""
        return False

    def coupling(self, q: Block, sites: Sequence[Site]) -> Tensor | float:
        """E_q[log of the marginals - log of the whole prior], which is on these sites of `q`."""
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


def density_under(prior: Prior, family: Family, site: Site | None) -> Density:
    """The density that `prior` gives the weights which this family draws for this parameter."""
    positive = family.multiplicative or bool(site and site.positive)
    return prior.for_positive_weights(site) if positive else prior.at(site)


def normal(loc: float | Tensor, scale: float | Tensor) -> Density:
    return Density(NORMAL, {LOC.name: loc, SCALE.name: scale})
