"""Whether Markov chains have mixed, and how many independent draws theirs are worth.

The statistics are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). Each takes paths
as (chain, draw, ...).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from priorwise._util.devices import as_float64

FEWEST_RECORDS = 4
_MIXED_BELOW, _CONVERGED_BELOW = 1.1, 1.05
_FEWEST_EFFECTIVE, _MOST_DIVERGENT = 300, 0.01
_MOST_AT_ONCE = 2**20  # numbers


@dataclass(frozen=True)
class Diagnostics:
    """The convergence diagnostics of a sampler's chains, or of Langevin particles.

    Attributes:
        rhat: compares, for each weight, the spread between chains with that along each one. It is
            the larger of the rank-normalised split R-hat and the plain one, which alone sees a few
            strays among many. Near 1, every chain has visited what the others have.
        ess: each weight's bulk effective sample size.
        divergent: the share of Hamiltonian transitions that diverged. None for Langevin particles.
    """

    rhat: dict[str, Tensor]
    ess: dict[str, Tensor] = field(default_factory=dict)
    divergent: float | None = None

    @classmethod
    def of(cls, trace: Mapping[str, Tensor], divergent: float | None = None) -> "Diagnostics":
        """The diagnostics of paths by name."""
        rhat, ess = {}, {}
        for name, paths in trace.items():
            flat = paths.cpu().reshape(*paths.shape[:2], -1)
            pieces = flat.split(max(1, _MOST_AT_ONCE // flat[..., 0].numel()), -1)
            found = torch.cat([_rhat_and_ess(piece, divergent is None) for piece in pieces], 1)
            rhat[name], ess[name] = found.view(2, *paths.shape[2:])
        return cls(rhat, ess, divergent)

    @property
    def worst(self) -> tuple[str, float]:
        """The largest R-hat, after the name of the parameter that has it."""
        return max(((name, float(r.max())) for name, r in self.rhat.items()), key=lambda p: p[1])

    @property
    def least_ess(self) -> float:
        """The smallest effective sample size."""
        return min(float(each.min()) for each in self.ess.values())

    @property
    def mixed(self) -> bool:
        """Whether the draws can be trusted.

        A sampler needs every R-hat below 1.05, 300 effective draws, and under 1% of divergences.
        Langevin particles need every R-hat below 1.1.
        """
        if self.divergent is None:
            return self.worst[1] < _MIXED_BELOW
        agree = self.worst[1] < _CONVERGED_BELOW and self.least_ess >= _FEWEST_EFFECTIVE
        return agree and self.divergent < _MOST_DIVERGENT

    def __str__(self) -> str:
        name, rhat = self.worst
        if self.divergent is None:
            verdict = "mixed" if self.mixed else "not mixed, so they still depend on their start"
            return f"{verdict}: the largest R-hat is {rhat:.2f}, in {name!r}"
        return (
            f"{'converged' if self.mixed else 'NOT CONVERGED'}: the largest R-hat is {rhat:.2f}, "
            f"in {name!r}, the least ESS is {self.least_ess:,.0f}, and "
            f"{self.divergent:.1%} of moves diverged"
        )


def _halves(paths: Tensor) -> Tensor:
    length = paths.shape[1] // 2
    return torch.cat([paths[:, :length], paths[:, -length:]])


def split_rhat(paths: Tensor) -> Tensor:
    """The plain split R-hat. It is infinite for chains that never moved."""
    length = paths.shape[1] // 2
    within, means = torch.var_mean(_halves(paths), dim=1)
    return ((length - 1) / length + means.var(0) / within.mean(0)).sqrt().nan_to_num(torch.inf)


def effective_size(paths: Tensor) -> Tensor:
    """The plain split effective sample size, by Geyer's initial monotone sequence."""
    halves = _halves(paths).movedim(1, -1)
    chains, length = len(halves), halves.shape[-1]
    means = halves.mean(-1, keepdim=True)
    power = torch.view_as_real(torch.fft.rfft(halves - means, 2 * length)).square().sum(0).sum(-1)
    covariances = torch.fft.irfft(power)[..., :length] / (chains * length)
    variance = covariances[..., :1]
    correlations = 1 - (variance * length / (length - 1) - covariances) / (variance + means.var(0))
    correlations[..., 0] = 1
    pairs = correlations[..., : length // 2 * 2].unflatten(-1, (-1, 2)).sum(-1)
    time = 2 * pairs.cummin(-1).values.clamp(min=0).sum(-1) - 1
    return (chains * length / time.clamp(min=1 / math.log10(chains * length))).nan_to_num(0.0)


def _rhat_and_ess(paths: Tensor, needs_moments: bool) -> Tensor:
    """Both, stacked. A constant, such as a correlation matrix's diagonal, counts as perfect."""
    device, paths = paths.device, as_float64(paths)
    pooled = paths.flatten(0, 1)
    distances = (paths - pooled.median(0).values).abs()  # shows differences in spread
    scores = _normal_scores(paths)
    kinds = [scores, _normal_scores(distances), *[paths] * needs_moments]
    rhat = torch.stack([*map(split_rhat, kinds)]).amax(0)
    varies = (pooled != pooled[0]).any(0) | needs_moments
    both = torch.stack([rhat.where(varies, 1.0), effective_size(scores).where(varies, len(pooled))])
    return both if both.device == device else both.float().to(device)


def _normal_scores(paths: Tensor) -> Tensor:
    columns = paths.flatten(0, 1).T.contiguous()
    count = columns.shape[1]
    scores = torch.special.ndtri(
        (torch.arange(count, device="cpu").double() + 5 / 8) / (count + 1 / 4)
    )
    order = torch.from_numpy(columns.numpy().argsort(1))  # several times as fast as torch's
    return columns.scatter(1, order, scores.expand_as(columns)).T.reshape(paths.shape)
