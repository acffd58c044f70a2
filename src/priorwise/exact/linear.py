"""The posterior of a linear model with Gaussian noise and a standard normal prior.

Given the noise it is Gaussian, and independent along the design's singular vectors. An unknown
noise is one more dimension, which a grid integrates.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Normal

from priorwise.curvature.exact import exact_part
from priorwise.objective.block import Site

_MOST_SVD_WORK = 2**32  # beyond it a Gram matrix is used, which is quicker but loses digits
_NODES, _REFINEMENTS, _REACH, _NEGLIGIBLE = 400, 3, 40.0, 25.0


@dataclass(frozen=True)
class Regression:
    """The solution of target = design @ weights + noise, with each row's weight folded into both.

    Attributes:
        basis: the directions that the data inform, as columns. All others keep the prior.
        log_noise: the nodes of the grid, with their probabilities in `masses`.
        means: at each node and along each direction, as are `variances`.
        squares: the expected sum of the squared residuals at each node.
    """

    basis: Tensor
    log_noise: Tensor
    masses: Tensor
    means: Tensor
    variances: Tensor
    squares: Tensor
    log_evidence: float

    @classmethod
    def solve(
        cls, design: Tensor, target: Tensor, count: float, prior: Normal | None, rounding: float
    ) -> Self:
        """`count` is the rows' total weight, and `prior` that of log(noise), or None for noise 1.

        The noise cannot be told to be less than the targets' `rounding`.
        """
        curvatures, basis = _spectrum(design)
        pulls = target @ design @ basis
        left = (target - design @ (basis @ (pulls / curvatures))).square().sum()
        left = left + (0 if prior is None else count * rounding**2)

        def log_density(log_noise: Tensor) -> Tensor:
            variance = (2 * log_noise).exp()
            each = torch.log1p(curvatures / variance[:, None])
            each += pulls.square() / curvatures / (variance[:, None] + curvatures)
            value = -(each.sum(1) + left / variance) / 2
            value -= count * (log_noise + math.log(math.tau) / 2)
            return value if prior is None else value + prior.log_prob(log_noise)

        nodes, spacing = target.new_zeros(1), 1.0
        if prior is not None:
            low, high = float(prior.loc) - _REACH, float(prior.loc) + _REACH
            for _ in range(_REFINEMENTS):
                nodes = torch.linspace(low, high, _NODES, dtype=target.dtype, device=target.device)
                values, spacing = log_density(nodes), (high - low) / (_NODES - 1)
                inside = nodes[values > values.max() - _NEGLIGIBLE]
                low, high = float(inside[0]) - spacing, float(inside[-1]) + spacing
        values, variance = log_density(nodes), (2 * nodes).exp()[:, None]
        means, variances = pulls / (variance + curvatures), variance / (variance + curvatures)
        squares = left + ((means - pulls / curvatures).square() + variances) @ curvatures
        evidence = float(values.logsumexp(0)) + math.log(spacing)
        return cls(basis, nodes, values.softmax(0), means, variances, squares, evidence)

    def expected_loss(self, count: float) -> float:
        """The negative log-likelihood, averaged over the posterior."""
        each = self.squares * (-2 * self.log_noise).exp() / 2 + count * self.log_noise
        return float(self.masses @ each) + count * math.log(math.tau) / 2

    @property
    def mean(self) -> Tensor:
        return self.basis @ (self.masses @ self.means)

    @property
    def noise_spread(self) -> float:
        """The sd of log(noise). Where it is small, the weights' posterior is Gaussian."""
        return float(self.masses @ (self.log_noise - self.masses @ self.log_noise) ** 2) ** 0.5

    def _deviations(self) -> Tensor:
        return (self.means - self.masses @ self.means) * self.masses.sqrt()[:, None]

    def variances_along_basis(self) -> Tensor:
        return self.masses @ self.variances + self._deviations().square().sum(0)

    def root(self) -> Tensor:
        """A matrix whose Gram matrix is the weights' covariance."""
        along = (self.masses @ self.variances).sqrt()[:, None] * self.basis.T
        identity = torch.diag(self.basis.new_ones(len(self.basis)))
        return torch.cat([along, self._deviations() @ self.basis.T, self._uninformed(identity)])

    def _uninformed(self, rows: Tensor) -> Tensor:
        is_complete = self.basis.shape[0] == self.basis.shape[1]
        return torch.zeros_like(rows) if is_complete else rows - rows @ self.basis @ self.basis.T

    def nodes(self, count: int) -> Tensor:
        """Draws of the grid's nodes, by number: evenly spaced quantiles, shuffled."""
        levels = (torch.randperm(count, device="cpu").to(self.masses) + 0.5) / count
        return torch.searchsorted(self.masses.cumsum(0), levels).clamp(max=len(self.masses) - 1)

    def draws(self, nodes: Tensor) -> Tensor:
        """One draw of the weights at each of these nodes."""
        noise = self.basis.new_empty(len(nodes), len(self.basis)).normal_()
        along = self.means[nodes] + self.variances[nodes].sqrt() * (noise @ self.basis)
        return along @ self.basis.T + self._uninformed(noise)


def _spectrum(design: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of design.T @ design that are above rounding, and their eigenvectors."""
    epsilon = torch.finfo(design.dtype).eps
    if design.numel() * min(design.shape) <= _MOST_SVD_WORK:
        square = torch.linalg.qr(design, mode="r").R if len(design) > design.shape[1] else design
        _, roots, rows = torch.linalg.svd(square, full_matrices=False)
        values, vectors, least = roots.square(), rows.T, (8 * epsilon) ** 2
    else:
        part = exact_part((Site("weights", design.shape[1:]),), [design])
        values, vectors, least = part.eigenvalues[:-1], part.basis.vectors, 32 * epsilon
    kept = values > least * values.max()
    return values[kept], vectors[:, kept]
