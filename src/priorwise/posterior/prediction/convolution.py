"""The density of a target when the model's output is Gaussian: the integral of p(y | f) N(f).

Where the likelihood is far narrower than the Gaussian, no fixed nodes come near enough to its
peak. So more are placed around that peak, at several widths, and all are weighted as importance
samples of one mixture (Veach and Guibas, 1995). Throughout, f = mean + root z, with z standard.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise.curvature.jacobians import each_output
from priorwise.objective.losses import Likelihood
from priorwise.objective.losses.loss import per_row
from priorwise.posterior.prediction.nodes import normal_nodes

_NODES = 128  # for each width, and at least four for each output
_WIDTHS = (1.0, 3.0, 15.0)  # times the peak's own, for heavy tails
_CLIMBS = 12
_STEP_SIZES = (0.0, *(4.0**power for power in range(-10, 3)), 0.5, 2.0)


@dataclass(frozen=True)
class Convolution:
    """The integrals for some rows. `mean` is shaped as the output, and `root` is (row, f, z)."""

    likelihood: Likelihood
    learned: Mapping[str, Tensor]
    mean: Tensor
    root: Tensor
    target: Tensor

    def log_density(self) -> Tensor:
        """The log of each row's integral."""
        if self.likelihood.has_normal_noise:
            return self._of_normal_noise()
        size = self.root.shape[-1]
        nodes = normal_nodes(max(_NODES, 4 * 2 ** math.ceil(math.log2(size))), size, self.mean)
        with torch.no_grad():
            peak = self._peak()
            curvature = self._curvature(peak)[0]
            proposals = [(torch.zeros_like(peak), self._lower(0 * curvature))]
            proposals += [(peak, self._lower(curvature / width**2)) for width in _WIDTHS]
            z = torch.cat([_spread(nodes, *proposal) for proposal in proposals])
            proposed = torch.stack([_log_normal(z, *proposal) for proposal in proposals])
        return (self._log_joint(z) - proposed.logsumexp(0)).logsumexp(0) - math.log(len(nodes))

    def _of_normal_noise(self) -> Tensor:
        distribution, observed = self.likelihood.read(self.mean, self.target, **self.learned)
        noise = distribution.stddev.reshape(len(self.mean), -1)
        residual = (observed - self.mean).reshape(noise.shape) / noise
        # Forming noise**2 + root root' could lose the noise, so this factors it from its roots.
        roots = torch.cat([(self.root / noise[..., None]).mT, torch.diag_embed(0 * noise + 1)], -2)
        upper = torch.linalg.qr(roots).R
        whitened = torch.linalg.solve_triangular(upper.mT, residual[..., None], upper=False)[..., 0]
        scales = noise * upper.diagonal(dim1=-2, dim2=-1).abs()
        return -(whitened.square() / 2 + scales.log() + math.log(math.tau) / 2).sum(-1)

    def _outputs(self, z: Tensor) -> Tensor:
        """The outputs at z, which is (point, row, z), with the points posing as rows."""
        shifts = torch.einsum("rij,krj->kri", self.root, z)
        return (self.mean + shifts.reshape(len(z), *self.mean.shape)).flatten(0, 1)

    def _log_joint(self, z: Tensor) -> Tensor:
        targets = self.target.expand(len(z), *self.target.shape).flatten(0, 1)
        read = self.likelihood.read(self._outputs(z), targets, **self.learned)
        densities = per_row(self.likelihood.log_densities(*read)).view(z.shape[:2])
        return densities.nan_to_num(-math.inf, math.inf, -math.inf) - z.square().sum(-1) / 2

    def _curvature(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The likelihood's curvature in z, and the root of that in f, as (row, column, f)."""
        output = self._outputs(z[None])
        roots = self.likelihood.curvature_root(
            output, self.target, each_output(output), **self.learned
        )
        roots = roots.reshape(len(roots), len(z), -1).transpose(0, 1)
        columns = (roots @ self.root).nan_to_num(0.0, 0.0, 0.0)
        return columns.mT @ columns, roots

    def _lower(self, curvature: Tensor) -> Tensor:
        """The Cholesky factor of the precision: the standard normal's, plus `curvature`."""
        diagonal = curvature.diagonal(dim1=-2, dim2=-1)
        jitter = 64 * torch.finfo(curvature.dtype).eps * diagonal
        return torch.linalg.cholesky(curvature + torch.diag_embed(1 + jitter))

    def _peak(self) -> Tensor:
        """Where the integrand is largest, by Fisher scoring with a search along each step."""
        z = self.root.new_zeros(self.root.shape[:2])
        if self.likelihood.is_location_scale:  # far from the target, a heavy tail has no slope
            z = self._near_target(z)
            if self.likelihood.is_elementwise:
                return z
        sizes, rows = (
            z.new_tensor(_STEP_SIZES)[:, None, None],
            torch.arange(len(z), device=z.device),
        )
        for _ in range(_CLIMBS):
            with torch.inference_mode(False), torch.enable_grad():
                leaf = z[None].clone().requires_grad_()
                (slope,) = torch.autograd.grad(self._log_joint(leaf).sum(), leaf)
            lower = self._lower(self._curvature(z)[0])
            step = torch.cholesky_solve(slope[0, ..., None], lower)[..., 0].nan_to_num(
                0.0, 0.0, 0.0
            )
            trials = z + sizes * step / (step.norm(dim=-1, keepdim=True) / 4).clamp(min=1)
            z = trials[self._log_joint(trials).argmax(0), rows]
        return z

    def _near_target(self, z: Tensor) -> Tensor:
        """The peak if the noise were normal. Any outputs after the locations are scales."""
        observed = self.likelihood.read(self.mean, self.target, **self.learned)[1]
        residual = torch.zeros_like(self.mean)
        width = observed.shape[-1] if self.mean.ndim > 1 else len(observed)
        residual[..., :width] = observed - self.mean[..., :width]
        curvature, roots = self._curvature(z)
        pull = (roots @ self.root).mT @ (roots @ residual.reshape(len(z), -1, 1))
        return torch.cholesky_solve(pull, self._lower(curvature))[..., 0]


def _spread(nodes: Tensor, centre: Tensor, lower: Tensor) -> Tensor:
    """The nodes moved to each row's normal of this centre and precision, as (node, row, z)."""
    offsets = torch.linalg.solve_triangular(lower.mT, nodes.T, upper=True)
    return centre + offsets.permute(2, 0, 1)


def _log_normal(z: Tensor, centre: Tensor, lower: Tensor) -> Tensor:
    """Its log-density at z, less the constant that `_log_joint` leaves out too."""
    whitened = torch.einsum("rij,kri->krj", lower, z - centre)
    return lower.diagonal(dim1=-2, dim2=-1).log().sum(-1) - whitened.square().sum(-1) / 2
