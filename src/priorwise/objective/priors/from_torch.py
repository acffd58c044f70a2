"""Priors given as torch distributions.

A well-known distribution becomes a formula, so that its KL trains in the fused kernel. Any other
is integrated through its `log_prob`. A multivariate normal also couples its weights.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from sympy import exp, log, loggamma, pi
from torch import Tensor, distributions
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal

from priorwise.calculus import THETA
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.covariance import (
    Cholesky,
    Covariance,
    CovarianceOperator,
    DiagonalPlusLowRank,
)
from priorwise.objective.distributions import elementwise, support_of
from priorwise.objective.priors.flat import Flat
from priorwise.objective.priors.log_density import LogDensity
from priorwise.objective.priors.prior import (
    LINE,
    LOC,
    NORMAL,
    OPAQUE,
    POSITIVES,
    SCALE,
    Density,
    Prior,
    normal,
)

_MOST_COMPONENTS = 32  # of a mixture that is written out as a formula


class DistributionPrior(Prior):
    """The prior under which each weight follows a univariate torch distribution."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        self._elementwise = elementwise(distribution)
        if self._elementwise.event_shape:
            raise ObjectiveError(
                f"{self!r} couples several weights. Give a distribution of one number or a "
                "MultivariateNormal, or write its log-density in theta[i] and use "
                "pw.Grouped(pw.KL(formula), size)."
            )
        if support_of(self._elementwise).is_discrete:
            raise ObjectiveError(
                f"{self!r} is discrete, so the KL to it is infinite. Use a mixture of narrow "
                "densities, such as pw.priors.SpikeAndSlab() or pw.priors.Periodic(step)."
            )

    @functools.cached_property
    def _density(self) -> Density:
        if isinstance(self._elementwise, LogDensity):
            return self._elementwise.density
        return _as_formula(self._elementwise) or _by_log_prob(self._elementwise)

    def at(self, site: Site | None) -> Density:
        return self._density

    @property
    def given_distribution(self) -> Distribution:
        return self.distribution

    def __repr__(self) -> str:
        return describe_distribution(self.distribution)


def describe_distribution(distribution: Distribution) -> str:
    """A short repr, such as Normal(0, 1). It shows the parameters only if each is one number."""
    kind = type(distribution)
    if isinstance(distribution, LogDensity | Flat):
        return repr(distribution)
    try:
        numbers = [getattr(distribution, name).item() for name in distribution.arg_constraints]
    except (AttributeError, NotImplementedError, RuntimeError):
        numbers = []
    return f"{kind.__name__}({', '.join(f'{x:.6g}' for x in numbers) or '...'})"


@functools.cache
def _formulas() -> dict[tuple[float, float], dict[type[Distribution], sympy.Expr]]:
    """The known log-densities, by support. Each symbol is named after the attribute it reads."""
    df, shape, rate = sympy.symbols("df concentration rate", positive=True)
    z = (THETA - LOC) / SCALE
    cauchy = -log(1 + (THETA - LOC) ** 2 / SCALE**2) - log(SCALE) - log(pi)
    student_constant = loggamma((df + 1) / 2) - loggamma(df / 2) - log(df * pi) / 2 - log(SCALE)
    student = -(df + 1) / 2 * log(1 + (THETA - LOC) ** 2 / (df * SCALE**2)) + student_constant
    gamma_constant = shape * log(rate) - loggamma(shape)
    return {
        LINE: {
            distributions.Normal: NORMAL,
            distributions.Laplace: -abs(THETA - LOC) / SCALE - log(SCALE) - log(2),
            distributions.Cauchy: cauchy,
            distributions.StudentT: student,
            distributions.Gumbel: -z - exp(-z) - log(SCALE),
        },
        POSITIVES: {
            distributions.Exponential: log(rate) - rate * THETA,
            distributions.Gamma: (shape - 1) * log(THETA) - rate * THETA + gamma_constant,
            distributions.InverseGamma: -(shape + 1) * log(THETA) - rate / THETA + gamma_constant,
            distributions.LogNormal: NORMAL.xreplace({THETA: log(THETA)}) - log(THETA),
            distributions.HalfNormal: NORMAL.xreplace({LOC: 0}) + log(2),
            distributions.HalfCauchy: cauchy.xreplace({LOC: 0}) + log(2),
        },
    }


def _as_formula(distribution: Distribution) -> Density | None:
    """The density as a formula. None if none is known, or a subclass overrides `log_prob`."""
    distribution = elementwise(distribution)
    if type(distribution) is distributions.MixtureSameFamily:
        return _mixture_formula(distribution)
    for support, table in _formulas().items():
        for kind, formula in table.items():
            if isinstance(distribution, kind) and type(distribution).log_prob is kind.log_prob:
                names = sorted(symbol.name for symbol in formula.free_symbols - {THETA})
                values = {name: getattr(distribution, name).detach() for name in names}
                return Density(formula, values, support=support)
    return None


def _mixture_formula(mixture: distributions.MixtureSameFamily) -> Density | None:
    """A mixture of known densities as one formula, with a set of symbols for each component."""
    components = mixture.component_distribution
    shared, weights = _as_formula(components), mixture.mixture_distribution.probs.detach()
    if shared is None or components.event_shape or weights.shape[-1] > _MOST_COMPONENTS:
        return None
    terms, values = [], {}
    for k in range(weights.shape[-1]):
        numbered = {
            symbol: sympy.Symbol(f"{symbol.name}_{k}", **symbol.assumptions0)
            for symbol in shared.log_density.free_symbols - {THETA}
        }
        for name, value in shared.values.items():
            values[f"{name}_{k}"] = torch.as_tensor(value).expand(components.batch_shape)[..., k]
        weight = sympy.Symbol(f"weight_{k}", positive=True)
        values[weight.name] = weights[..., k].clamp(min=torch.finfo(weights.dtype).tiny)
        terms.append(weight * exp(shared.log_density.xreplace(numbered)))
    return Density(log(sympy.Add(*terms)), values, support=shared.support)


def _by_log_prob(distribution: Distribution) -> Density:
    """The density of any distribution, as a function that calls its `log_prob`."""
    declared = support_of(distribution)
    low = torch.as_tensor(getattr(declared, "lower_bound", -math.inf))
    high = torch.as_tensor(getattr(declared, "upper_bound", math.inf))
    support = float(low.max()), float(high.min())
    _check_support(distribution, *support)
    values: dict[str, Tensor] = {}
    template = _copy_with(distribution, lambda tensor: tensor.detach().clone())
    if shape := distribution.batch_shape:
        # Quadrature reorders the weights, so their parameters have to travel with them.
        def collect(tensor: Tensor) -> Any:
            if tensor.ndim == 0:
                return tensor
            if tensor.shape != shape[-tensor.ndim :]:
                raise ObjectiveError(
                    f"{describe_distribution(distribution)} has parameters that are not one per "
                    "weight. Give it a batch shape of (), and each parameter its own with "
                    "penalty={name: ...}."
                )
            name = f"parameter_{len(values)}"
            values[name] = tensor
            return _Placeholder(name)

        template = _copy_with(template, collect)
    function = functools.partial(_log_prob, template)
    vars(function)["never_changes"] = True  # so quadrature looks for its features only once
    return Density(OPAQUE, values, True, support, function)


def _check_support(distribution: Distribution, low: float, high: float) -> None:
    """Refuses a transformed distribution that declares more support than its base covers."""
    for point in (side * size for size in (0.01, 0.3, 2.0, 10.0) for side in (1, -1)):
        try:
            if low < point < high:
                distribution.log_prob(torch.tensor(point, device="cpu"))
        except (ValueError, NotImplementedError) as error:
            raise ObjectiveError(
                f"{describe_distribution(distribution)} has no log_prob at {point:g}, inside the "
                "support that it declares. Give its log-density as a formula in theta."
            ) from error


class _Placeholder(str):
    """The name, in a template distribution, of a parameter that differs from weight to weight."""


def _log_prob(template: Distribution, theta: Tensor, **values: Tensor) -> Tensor:
    """The template's log-density, with `values` in place of its placeholders."""

    def fill(held: Any) -> Tensor:
        tensor = values[held] if isinstance(held, _Placeholder) else held
        return tensor.to(theta if tensor.is_floating_point() else theta.device)

    return _copy_with(template, fill).log_prob(theta)


def unvalidated(distribution: Distribution) -> Distribution:
    """A copy that gives NaN for an impossible value, rather than raise."""
    return _copy_with(distribution, lambda tensor: tensor)


def _copy_with(root: Distribution, change: Callable[[Any], Any]) -> Distribution:
    """A copy of a distribution, unvalidated, with `change` applied to each tensor in it."""
    copies: dict[int, Any] = {}  # a transform and its inverse refer to each other

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor | _Placeholder):
            return change(node)
        if isinstance(node, weakref.ref):  # a cached inverse, which has the old tensors
            return None
        if type(node) in (list, tuple):
            return type(node)(map(visit, node))
        if not isinstance(node, Distribution | distributions.Transform):
            return node
        if id(node) not in copies:
            fields = vars(copies.setdefault(id(node), object.__new__(type(node))))
            fields.update({name: visit(part) for name, part in vars(node).items()})
            fields["_validate_args"] = False
        return copies[id(node)]

    return visit(root)


class JointNormal(Prior):
    """A multivariate normal prior, on each parameter of its size or else on all of them together.

    Weights are taken row by row, and parameters in the model's order.
    """

    def __init__(self, distribution: MultivariateNormal | LowRankMultivariateNormal) -> None:
        self.distribution, self.size = distribution, distribution.event_shape[0]
        if distribution.batch_shape:
            raise ObjectiveError(
                f"{self!r} has the batch shape {tuple(distribution.batch_shape)}. Give one "
                "distribution over all the weights, with torch.block_diag for its covariance."
            )
        self._loc, self._variances = distribution.mean.detach(), distribution.variance.detach()
        self._covariance: Covariance
        if isinstance(distribution, MultivariateNormal):
            self._covariance = Cholesky.of(distribution.scale_tril.detach())
        else:
            parts = distribution.cov_diag.detach(), distribution.cov_factor.detach()
            self._covariance = DiagonalPlusLowRank(*parts)

    def _marginals(self, whole: bool) -> tuple[Tensor, Tensor]:
        """The means and variances that `at` gives, and that `coupling` then takes away again.

        A parameter that is not the `whole` cannot know which part it is, so it gets their average.
        """
        if whole:
            return self._loc, self._variances
        return self._loc.mean(), self._variances.mean() + self._loc.var(correction=0)

    def at(self, site: Site | None) -> Density:
        if site is None:
            raise ObjectiveError(
                f"{self!r} couples its weights, so a single weight has no penalty of its own. "
                "Use it in pw.fit, or give a distribution of one number."
            )
        if site.size > self.size:
            raise self._mismatch(f"{site.name!r} has {site.size}")
        loc, variances = self._marginals(site.size == self.size)
        shape = site.shape if loc.ndim else ()
        return normal(loc.reshape(shape), variances.sqrt().reshape(shape))

    def for_positive_weights(self, site: Site | None) -> Density:
        raise ObjectiveError(
            f"{self!r} is not a prior for positive weights. Give them one of their own, with "
            "penalty={name: pw.KL(torch.distributions.LogNormal(0.0, 1.0))}."
        )

    def is_coupled(self, site: Site | None) -> bool:
        return True

    def coupling(self, q: Block, sites: Sequence[Site]) -> Tensor | float:
        whole = all(site.size == self.size for site in sites)
        if not whole and sum(site.size for site in sites) != self.size:
            raise self._mismatch(", ".join(f"{site.name!r} has {site.size}" for site in sites))
        orders = q.places(sites).split(self.size)
        marginals = self._marginals(whole)
        return sum(normal_coupling(q, o, self._loc, self._covariance, marginals) for o in orders)

    @property
    def given_distribution(self) -> Distribution:
        return self.distribution

    @property
    def joint_size(self) -> int:
        return self.size

    def _mismatch(self, found: str) -> ObjectiveError:
        return ObjectiveError(
            f"The prior {self!r} is on {self.size} weights, and {found}. It must fit each "
            "parameter, or all of them together. Choose them with penalty={pattern: ...}."
        )

    def __repr__(self) -> str:
        return f"{type(self.distribution).__name__}(...)"


def normal_coupling(
    q: Block,
    order: Tensor,
    loc: Tensor,
    covariance: CovarianceOperator,
    marginals: tuple[Tensor, Tensor],
) -> Tensor:
    """E_q[log of independent normals - log N(loc, covariance)], on the weights in `order`.

    `marginals` holds the means and variances of the independent normals.
    """
    posterior, location = q.family.covariance(q), q.location[order]
    prior = covariance.to(q.mu)
    columns = torch.column_stack([location - loc.to(q.mu), posterior.factor[order]])
    joint = prior.mahalanobis(columns) + prior.log_det()
    if posterior.diagonal.any():
        joint = joint + prior.precisions() @ posterior.diagonal[order]
    means, variances = (part.to(q.mu) for part in marginals)
    independent = (
        (location - means) ** 2 + posterior.variances()[order]
    ) / variances + variances.log()
    return (joint - independent.sum()) / 2
