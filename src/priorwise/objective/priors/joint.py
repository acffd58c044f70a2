"""Gaussian priors that correlate their weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.covariance import Cholesky, Covariance, DiagonalPlusLowRank
from priorwise.objective.priors.base import Density, Prior, normal


class JointNormal(Prior):
    """A multivariate normal on each parameter of its size, or else on all of them together.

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
        """A parameter cannot know which part of the prior is its own, so it gets their average."""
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
    q: Block, order: Tensor, loc: Tensor, covariance: Covariance, marginals: tuple[Tensor, Tensor]
) -> Tensor:
    """E_q[log of independent normals - log N(loc, covariance)], on the weights in `order`.

    `marginals` holds the means and variances of the independent normals.
    """
    own, location = q.family.covariance(q), q.location[order]
    prior = type(covariance)(covariance.diagonal.to(q.mu), covariance.factor.to(q.mu))
    columns = torch.column_stack([location - loc.to(q.mu), own.factor[order]])
    joint = prior.mahalanobis(columns) + prior.log_det()
    if own.diagonal.any():
        joint = joint + prior.precisions() @ own.diagonal[order]
    means, variances = (part.to(q.mu) for part in marginals)
    apart = ((location - means) ** 2 + own.variances()[order]) / variances + variances.log()
    return (joint - apart.sum()) / 2
