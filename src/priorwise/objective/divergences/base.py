"""What every divergence shares: a closed form where there is one, and quadrature where not."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import sympy
import torch
from torch import Tensor

from priorwise._util.devices import capable, widest_dtype
from priorwise.calculus import MU
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.block import Block, Site, per_weight
from priorwise.objective.divergences.target import Target, Value
from priorwise.objective.families import Correlated, Family
from priorwise.objective.penalties import Form, Penalty
from priorwise.objective.penalties.form import check_shapes
from priorwise.objective.priors import Density, as_prior
from priorwise.objective.priors.prior import LOC, SCALE, density_under
from priorwise.quadrature.chunks import in_chunks
from priorwise.quadrature.log_space import Univariate

FLOOR = sympy.Symbol("floor", real=True)  # in a closed form, its least value over the family
_MEDIAN = sympy.Symbol("median", positive=True)
_TRIAL_SCALES = (0.01, 0.3, 1.0, 4.0)  # as multiples of the prior's
_MOST_QUICKLY_INTEGRATED = 2_000  # weights


class _SitePlan(NamedTuple):
    """How one parameter's divergence is computed: by `form`, or failing that by quadrature."""

    target: Target
    form: Form | None


class DivergencePenalty(Penalty, ABC):
    """A divergence from the posterior to `prior`, which is anything that `KL` takes.

    A subclass gives its value for one weight, as `_closed_form` where it can and as `_integrate`
    always. If correlations between weights change the value, it also gives `_joint_value`.
    """

    particle_role: ClassVar[Literal["repulsion"] | None] = None  # particles have no density
    compares_densities = True  # so that a point mass is infinitely far from any prior
    needs_proper_prior = True
    remedy = ""  # the advice given when a prior and a family make it infinite

    def __init__(self, prior: Any, constants: Mapping[str, float] | None = None) -> None:
        self.prior = as_prior(prior, constants)
        self._plans: dict[Any, _SitePlan] = {}

    @abstractmethod
    def _closed_form(self, family: Family, target: Target) -> Form | None:
        """The formula for one weight, if there is one."""

    @abstractmethod
    def _integrate(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        """The values by quadrature, for float64 columns of weights and their `rows` of `target`."""

    def _joint_value(self, q: Block) -> Tensor:
        """The value for a correlated Gaussian family."""
        return self._sum_of_marginals(q)

    def form(self, family: Family, site: Site | None) -> Form | None:
        return self._plan(family, site).form

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        if self.compares_densities and not self.form(family, None) and (sigma == 0).any():
            raise ObjectiveError(f"{self!r} compares densities, so it needs a sigma above 0.")
        return self._at_site(None, mu, sigma, family)

    def value(self, q: Block) -> Tensor:
        if not (isinstance(q.family, Correlated) and self.sees_dependence):
            return self._sum_of_marginals(q)
        return self._joint_value(q.to(widest_dtype(q.mu))).to(q.mu.dtype)

    @property
    def has_barrier(self) -> bool:
        return self.compares_densities

    def _sum_of_marginals(self, q: Block) -> Tensor:
        """The value with correlations ignored. Parameters that share a plan are done together."""
        pools = q.pooled(lambda site: id(self._plan(q.family.at(site), site)), q.sites)
        sums = [
            self._at_site(site, mu, sigma, q.family.at(site)).sum()
            for (site, *_), mu, sigma in pools
        ]
        return torch.stack(sums).sum()

    def _at_site(self, site: Site | None, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        """The value for each weight, under the prior of this parameter."""
        target, form = self._plan(family, site)
        if form is None:
            return self._by_quadrature(family, target, mu, sigma)
        if form.sigma_limit.is_infinite:
            return form(mu, sigma, family)
        limit = evaluate(form.sigma_limit, form.values, sigma)
        outside = sigma >= limit
        # Beyond its limit the formula is NaN, which would leak into the gradients.
        return form(mu, sigma.where(~outside, limit / 2), family).masked_fill(outside, math.inf)

    def _by_quadrature(self, family: Family, target: Target, mu: Tensor, sigma: Tensor) -> Tensor:
        device = capable(mu.device)
        rows = target.rows.view(target.shape).to(device)
        inputs = torch.broadcast_tensors(rows, mu.to(device).double(), sigma.to(device).double())

        def of_chunk(rows: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
            value = self._integrate(family, target, rows, mu[:, None], sigma[:, None])[:, 0]
            return value.masked_fill((mu + sigma).isnan(), math.nan)  # the rule would skip them

        if not inputs[0].numel():
            return inputs[1].to(mu)
        values = in_chunks(of_chunk, *(x.flatten() for x in inputs))
        return values.view(inputs[0].shape).to(mu)

    def _plan(self, family: Family, site: Site | None) -> _SitePlan:
        """How this parameter's divergence is computed, which is worked out only once."""
        key = (family.marginal, site)
        if key not in self._plans:
            plan = self._plans[key] = self._shared_plan(family, self._density(family, site))
            if plan.form is None and site is not None and site.size > _MOST_QUICKLY_INTEGRATED:
                warnings.warn(
                    f"{self!r} has no closed form for {family!r}, so each step integrates the "
                    f"{site.size:,} weights of {site.name!r} one by one, which is slow. A Gaussian "
                    "prior and family have a closed form.",
                    stacklevel=2,
                )
        return self._plans[key]

    def _shared_plan(self, family: Family, density: Density) -> _SitePlan:
        """One plan for all the parameters that have the same prior on each weight."""
        key = (family.marginal, "shared", density.identity)
        if key in self._plans:
            return self._plans[key]
        target = Target(density)
        plan = _SitePlan(target, self._closed_form(family, target))
        if plan.form is None or plan.form.remainder != 0:
            self._require_finite_somewhere(family, target)
        if density.identity:
            self._plans[key] = plan
        return plan

    def _density(self, family: Family, site: Site | None) -> Density:
        """The prior's density at this parameter. Refuses one that this divergence cannot use."""
        if self.compares_densities and family.marginal.is_point:
            raise ObjectiveError(
                f"{self!r} compares densities, and {family!r} has none. For point estimates use "
                "pw.KL, pw.Wasserstein or pw.MMD, or else use family='gaussian'."
            )
        if self.prior.is_coupled(site):
            raise ObjectiveError(
                f"{self!r} needs a prior whose weights are independent, and this one correlates "
                "them. Use pw.KL(prior), or an independent prior: a Normal, or an earlier "
                "posterior that was fitted with family='gaussian'."
            )
        density = density_under(self.prior, family.marginal, site)
        if self.needs_proper_prior and not density.proper:
            raise ObjectiveError(
                f"{self!r} needs a proper prior, and this one has no finite integral. Add a term "
                "that falls off, such as -theta**2/2, or use pw.KL or pw.Fisher, which need none."
            )
        check_shapes(density.values, site)
        return density

    def first_prior(self, family: Family) -> Univariate:
        """The first weight's prior, as a density of log(theta) if the family is a scale family."""
        prior = self._plan(family, None).target.distribution(
            torch.zeros(1, dtype=torch.long, device="cpu")
        )
        return prior.on_logs() if family.marginal.multiplicative else prior

    @torch.no_grad()
    def _require_finite_somewhere(self, family: Family, target: Target) -> None:
        """Refuses a family whose trial members, centred on the prior, are all infinitely far."""
        rows = torch.zeros(len(_TRIAL_SCALES), dtype=torch.long, device="cpu")
        prior = target.distribution(rows)
        if family.marginal.multiplicative:
            prior = prior.on_logs()
        mu = prior.theta(prior.centre)
        sigma = prior.scale * mu.new_tensor(_TRIAL_SCALES)[:, None]
        if prior.logarithmic and not family.marginal.multiplicative:
            sigma = sigma * mu
        if not self._integrate(family, target, rows, mu, sigma).isfinite().any():
            raise self._infinite_error(family)

    def _infinite_error(self, family: Family) -> ObjectiveError:
        return ObjectiveError(f"{self!r} is infinite for the family {family!r}. {self.remedy}")

    def _normal_prior(self, q: Block, on_logs: bool) -> tuple[Tensor, Tensor]:
        """Each weight's prior mean and sd. `on_logs` lets positive weights be log-normal."""
        found = []
        for site in q.sites:
            normal = self._plan(q.family.at(site), site).target.normal(site.positive)
            if normal is None or (site.positive and not on_logs):
                wanted = "Gaussian or, if positive, log-normal" if on_logs else "Gaussian"
                raise ObjectiveError(
                    f"With {q.family!r}, {self!r} needs weights that are {wanted} under both prior "
                    f"and posterior, and {site.name!r} is not. Give it a mean-field family, or use "
                    "pw.KL, pw.ReverseKL or pw.Fisher."
                )
            found.append(normal)
        loc, scale = zip(*found, strict=True)
        return per_weight(loc, q.sites, q.mu), per_weight(scale, q.sites, q.mu)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def _repr_arguments(self) -> str:
        """What follows the prior in the `repr`."""
        return ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.prior!r}{self._repr_arguments()})"


def normal_symbols(
    loc: Value, scale: Value, logarithmic: bool
) -> tuple[sympy.Expr, sympy.Expr, dict[str, Value]]:
    """A Gaussian posterior's and prior's means as formulas, and the values of their constants.

    The prior's sd is `SCALE`. With `logarithmic` both are Gaussian in log(theta), and the prior is
    given by its median: the search for the best `sigma` looks where `mu` equals such a constant.
    """
    if not logarithmic:
        return MU, LOC, {LOC.name: loc, SCALE.name: scale}
    median = loc.exp() if isinstance(loc, Tensor) else math.exp(loc)
    return sympy.log(MU), sympy.log(_MEDIAN), {_MEDIAN.name: median, SCALE.name: scale}


Divergence = DivergencePenalty  # TEMPORARY-SHIM
