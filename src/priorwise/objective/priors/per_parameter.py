"""Priors that depend on the parameter: on its fan-in, its pretrained values or an earlier fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from priorwise._util.checks import number
from priorwise.calculus import MU, SIGMA, THETA, Z
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.covariance import CovarianceOperator
from priorwise.objective.priors.from_torch import DistributionPrior, normal_coupling
from priorwise.objective.priors.prior import LINE, LOC, POSITIVES, SCALE, Density, Prior, normal
from priorwise.objective.settings import short_repr

# A pretrained weight's sd, relative to a typical weight. Image filters have to move much further.
_RELATIVE_SD, _FILTERS_RELATIVE_SD = 0.035, 0.4
_SMALLEST_TYPICAL_SIZE = 0.02  # biases near 0 still need room to move
_MEDIAN = sympy.Symbol("loc", positive=True)  # `LOC`, for a positive parameter


@dataclass(frozen=True, repr=False)
class FanIn(Prior):
    """N(0, gain**2 / p) on a weight whose unit has p inputs (Wolinski et al., Eq. 17).

    Biases, embeddings and bare parameters get N(0, 1), and a normalisation layer's scale
    N(1, 0.5**2). `gain` multiplies every sd.
    """

    gain: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "gain", number("gain", self.gain, above=0))

    def at(self, site: Site | None) -> Density:
        if site is None:
            raise ObjectiveError(
                "The fan-in prior differs from layer to layer, so it has no value outside a "
                "model. For a layer with p inputs, use torch.distributions.Normal(0, p**-0.5)."
            )
        return normal(site.centre, self.gain * site.spread)

    @property
    def depends_on_fan_in(self) -> bool:
        return True

    def for_fan_in(self, inputs: float) -> Prior:
        scale = torch.tensor(self.gain / inputs**0.5, dtype=torch.float64, device="cpu")
        return DistributionPrior(Normal(0 * scale, scale))

    def __repr__(self) -> str:
        return short_repr(self)


class Pretrained(Prior):
    """A Gaussian around each pretrained weight, which keeps a fine-tuned model near its start.

    Its sd is 3.5% of the size of a typical weight of the parameter, or 40% in image filters.
    `scale` gives every weight one sd instead, and `gain` multiplies every sd.

    `weights` is a model or its `state_dict()`. They are not copied, so change neither while the
    prior is in use. `fit` never does.
    """

    def __init__(
        self,
        weights: nn.Module | Mapping[str, Tensor],
        gain: float = 1.0,
        scale: float | None = None,
    ) -> None:
        if isinstance(weights, nn.Module):
            weights = dict(weights.named_parameters(remove_duplicate=False))
        if not isinstance(weights, Mapping):
            raise ObjectiveError(
                f"Pretrained takes a model or its state_dict(), not {type(weights).__name__}."
            )
        self.weights = {n: w.detach() for n, w in weights.items() if isinstance(w, Tensor)}
        self.gain = number("gain", gain, above=0)
        self.scale = None if scale is None else number("scale", scale, above=0)
        self._densities: dict[Site, Density] = {}  # autograd asks at every step

    def at(self, site: Site | None) -> Density:
        if site is None:
            raise ObjectiveError(
                "The pretrained prior differs from weight to weight, so it has no value outside a "
                "model. For one weight, use torch.distributions.Normal(its value, sd)."
            )
        if site not in self._densities:
            weight = self._weight(site)
            relative_sd = _FILTERS_RELATIVE_SD if is_filters(weight) else _RELATIVE_SD
            scale = self.scale or relative_sd * typical_size(weight, site)
            self._densities[site] = normal(weight, self.gain * scale)
        return self._densities[site]

    def _weight(self, site: Site) -> Tensor:
        weight = self.weights.get(site.name)
        if weight is None or weight.shape != site.shape or not weight.isfinite().all():
            raise ObjectiveError(
                f"The pretrained weights hold no finite {site.name!r} of shape {site.shape}. Give "
                "the prior only to the parameters that they cover: penalty={pattern: ...}."
            )
        return weight

    def __repr__(self) -> str:
        if self.scale:
            return f"Pretrained(scale={self.gain * self.scale:g})"
        return "Pretrained()" if self.gain == 1 else f"Pretrained(gain={self.gain:g})"


def is_filters(weight: Tensor) -> bool:
    """Whether a parameter holds the filters of a convolution over images or volumes."""
    return weight.ndim > 3


def typical_size(weight: Tensor, site: Site) -> float:
    """The root mean square of the median unit, which outlying and dead units cannot set."""
    sizes = unit_sizes(weight)
    size = float(sizes[sizes > 0].median()) if sizes.any() else 0.0
    if weight.ndim < 2:
        return max(size, _SMALLEST_TYPICAL_SIZE)
    return size or min(site.spread, _SMALLEST_TYPICAL_SIZE)


def unit_sizes(weight: Tensor) -> Tensor:
    """The root mean square of each row or filter, broadcasting to `weight`."""
    if weight.ndim < 2:
        return weight.abs()
    rows = weight.flatten(1)
    sizes = rows.norm(dim=1) / rows.shape[1] ** 0.5
    return sizes.view(-1, *[1] * (weight.ndim - 1))


class FittedPrior(Prior):
    """An earlier posterior as a prior, with its correlations. Parameters are matched by name."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = tuple(blocks)
        self._block_by_name = {site.name: q for q in blocks for site in q.sites}
        self._densities: dict[Site | None, Density] = {}  # autograd asks at every step
        self._covariances = {
            id(q): q.family.covariance_operator(q) for q in self.blocks if q.family.is_joint
        }

    def _block_of(self, site: Site | None) -> Block:
        if site is None or site.name not in self._block_by_name:
            missing = "outside a model" if site is None else f"for {site.name!r}"
            raise ObjectiveError(
                f"The earlier posterior has no value {missing}. Use it on its own parameters, "
                "and give the others their own penalty: penalty={pattern: ...}."
            )
        return self._block_by_name[site.name]

    def at(self, site: Site | None) -> Density:
        if site not in self._densities:
            self._densities[site] = self._density(site)
        return self._densities[site]

    def _density(self, site: Site | None) -> Density:
        q = self._block_of(site)
        assert site is not None  # `_block_of` refuses None
        earlier, mu, sigma = next(found for found in q.by_site() if found[0].name == site.name)
        family = q.family.at(earlier).marginal
        sigma = sigma.where(sigma > 0, 1.0)  # an embedding's padding row, which no fit moves
        if earlier.shape != site.shape:
            raise ObjectiveError(
                f"{earlier.name!r} had shape {earlier.shape} in the earlier fit, and has "
                f"{site.shape} now. Use the same model."
            )
        if family.log_density is None or not family.support[1].is_infinite:
            raise ObjectiveError(
                f"{earlier.name!r} was fitted with {q.family!r}, which rules out all other values, "
                "so it cannot be a prior. Fit it with 'gaussian', or give it another penalty."
            )
        if earlier.positive and not site.positive:
            raise ObjectiveError(
                f"{earlier.name!r} was positive. Give it family='lognormal' again."
            )
        if family.is_gaussian and not earlier.positive:
            return normal(mu, sigma)
        # Change variables from the standard noise to the weight.
        (z,) = sympy.solve(family.weight - THETA, Z, check=False)
        log_density = family.log_density.subs(Z, z) + sympy.log(z.diff(THETA))
        log_density = log_density.subs({MU: _MEDIAN if earlier.positive else LOC, SIGMA: SCALE})
        values = {"loc": mu, "scale": sigma}
        support = POSITIVES if earlier.positive else LINE
        return Density(sympy.expand_log(log_density, force=True), values, support=support)

    def is_coupled(self, site: Site | None) -> bool:
        return self._block_of(site).family.is_joint

    def coupling(self, q: Block, sites: Sequence[Site]) -> Tensor | float:
        coupled = [self._block_of(site) for site in sites if self.is_coupled(site)]
        distinct = {id(block): block for block in coupled}
        return sum(_coupling(q, sites, b, self._covariances[key]) for key, b in distinct.items())

    def __repr__(self) -> str:
        return "earlier posterior"


def _coupling(q: Block, sites: Sequence[Site], prior: Block, earlier: CovarianceOperator) -> Tensor:
    """E_q[log of the prior's marginals - log prior], for a prior that is a correlated Gaussian."""
    is_positive = {site.name: site.positive for site in sites}
    for site in prior.sites:
        moments_known = not site.positive or q.family.marginal.is_gaussian or not q.sigma.any()
        if is_positive.get(site.name) != site.positive or not moments_known:
            raise ObjectiveError(
                f"The earlier posterior correlates {', '.join(s.name for s in prior.sites)}, so "
                "they must share one penalty and one family again. Use the same family as before."
            )
    order = q.places(prior.sites)
    return normal_coupling(q, order, prior.location, earlier, (prior.location, earlier.variances()))
