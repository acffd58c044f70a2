"""How much each parameter's prior should count in the covariance of a network that interpolates.

Linearised, the network is a Gaussian process whose kernel has one term for each parameter. The
first layer's term grows with the distance from the data, and later layers' may level off. Held-out
rows can only scale their sum, so the evidence sets the shares: automatic relevance determination.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.curvature import Jacobians
from priorwise.data.batches import Batch
from priorwise.objective.spectral import joined

_MOST_TARGETS, _MOST_NUMBERS = 512, 2**24  # in a kernel's side, and in a Jacobian
_JITTER = 3e-4  # of the mean prior variance
_PRIOR_TARGETS = 0.1  # that each term is supposed to explain, so that none vanishes
_ITERATIONS = 20


class Kernel(NamedTuple):
    """A linearised network's prior covariance on some rows, by parameter, and its targets."""

    terms: Tensor
    targets: Tensor

    @classmethod
    def of(cls, jacobians: Jacobians, scale: Tensor, batches: Sequence[Batch]) -> "Kernel":
        """At the present weights, under a prior whose sds are `scale`."""
        sites, found = jacobians.sites, [*map(jacobians.matrix, batches)]
        matrix = torch.cat([each.flatten(0, 1) for _, each in found]).cpu().double()
        pairs = zip(batches, found, strict=True)
        errors = torch.cat([batch.target.flatten() - out.flatten() for batch, (out, _) in pairs])
        offsets = {s.name: jacobians.weights[s.name].flatten() - s.centre for s in sites}
        roots = (matrix * scale.cpu()).split([site.size for site in sites], 1)
        targets = errors.cpu() + matrix @ joined(offsets, sites).cpu().double()
        return cls(torch.stack([root @ root.T for root in roots]), targets)

    def variance(self, gains: Tensor) -> Tensor:
        """A target's mean prior variance, with these factors on the terms."""
        return gains @ self.terms.diagonal(dim1=1, dim2=2).mean(1)

    def explained(self, gains: Tensor) -> Tensor:
        """For each term, the two parts of the log evidence's slope: its fit, and its cost."""
        matrix = torch.tensordot(gains, self.terms, 1)
        matrix.diagonal().add_(_JITTER * self.variance(gains))
        inverse = torch.linalg.inv_ex(matrix)[0]
        solved = inverse @ self.targets
        fit = self.terms @ solved @ solved * (len(solved) / (self.targets @ solved))
        return torch.stack([fit, (self.terms * inverse).sum((1, 2))])


def is_affordable(jacobians: Jacobians, rows: int) -> bool:
    targets = rows * jacobians.outputs
    weights = sum(site.size for site in jacobians.sites)
    return targets <= _MOST_TARGETS and targets * weights <= _MOST_NUMBERS


def relevances(kernels: Sequence[Kernel]) -> list[float] | None:
    """A factor on each parameter's prior sd, under which a target's prior variance is 1.

    They are the fixed point of MacKay's (1992) iteration. Targets that are all 0 have none.
    """
    gains = torch.ones_like(kernels[0].terms[:, 0, 0])
    for _ in range(_ITERATIONS):
        fit, cost = gains * torch.stack([kernel.explained(gains) for kernel in kernels]).mean(0)
        gains *= ((fit + _PRIOR_TARGETS) / (cost + _PRIOR_TARGETS * gains)).sqrt()
    gains /= torch.stack([kernel.variance(gains) for kernel in kernels]).mean()
    return gains.sqrt().tolist() if gains.isfinite().all() else None
