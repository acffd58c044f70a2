"""The size and shape of a regression's noise, fitted to the held-out residuals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from priorwise.objective.losses import Likelihood
from priorwise.tabular.task import minimise

_GUARD_WIDTH = 3.0
_START_SHARES, _START_WIDTHS = (0.4, 0.5, 0.1), (0.5, 1.0, 2.0)
_CORE = 2  # components; the rest are the tail
_SHAPE_NUMBERS = 10
_NATS_PER_NUMBER = 1.5  # what a refinement must gain for each number that it adds
_LEAST_KEPT = 0.1  # of a component's variance, where the members' disagreement explains it all
_SLOPE_SD = 0.5
_MOST_BLUR = 0.25  # of the residuals' variance; more would hide how their size varies
_WILDEST = 10.0  # times a large residual; one slip of the pen must not set every sd


@dataclass(frozen=True)
class Noise(Likelihood):
    """A mixture of Gaussians with mean 0 and variance near 1, moved and scaled by the two outputs.

    It can be skewed and heavy-tailed, yet always has an sd, and its quantiles are quick to find.
    A third output is the logarithm of how much further out than usual the tail lies, which is all
    the components but the first two.
    """

    shares: list[float]
    offsets: list[float]
    widths: list[float]

    @property
    def median_width(self) -> float:
        """The width that half of the errors' components are within."""
        order = np.argsort(self.widths)
        return self.widths[order[np.searchsorted(np.cumsum(np.take(self.shares, order)), 0.5)]]

    def stretched(self, stretch: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean and sd with the tail so much further out, and the offsets and widths once those
        are 0 and 1 again."""
        shares, offsets, widths = map(stretch.new_tensor, (self.shares, self.offsets, self.widths))
        core = shares[:_CORE] @ offsets[:_CORE] / shares[:_CORE].sum()
        factors = (stretch * (torch.arange(len(shares), device=stretch.device) >= _CORE)).exp()
        offsets, widths = core + (offsets - core) * factors, widths * factors
        mean = (offsets @ shares)[..., None]
        sd = (((offsets - mean).square() + widths.square()) @ shares)[..., None].sqrt()
        return mean, sd, (offsets - mean) / sd, widths / sd

    def components(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each Gaussian's share, mean and sd."""
        mean, sd = output[..., :1], output[..., 1:2]
        shares, offsets, widths = map(output.new_tensor, (self.shares, self.offsets, self.widths))
        if output.shape[-1] > 2:
            offsets, widths = self.stretched(output[..., 2:3])[2:]
        return shares.expand(*output.shape[:-1], -1), mean + sd * offsets, sd * widths

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Distribution:
        return _mixture(*self.components(output))

    def cdf(self, distribution: Any, value: Tensor) -> Tensor:
        """The CDF, computed in place, which is four times as fast as the mixture's own."""
        cdfs = _component_cdfs(distribution, value)
        return cdfs @ cdfs.new_tensor(self.shares)

    def without(self, spread: float) -> tuple["Noise", float]:
        """The noise less the members' usual variance, and the part of that which it cannot shed.

        Held-out errors hold the `spread`, and a prediction adds it again. Shrinking the whole noise
        makes up for that in a component of width 1, but hardly in a narrow one.
        """
        variances = np.square(self.widths)
        twice = spread * (1 - variances).clip(min=0)
        core = self.widths.index(self.median_width)
        widths = np.sqrt(np.maximum(variances - twice, _LEAST_KEPT * variances))
        excess = max(float(twice[core] - _LEAST_KEPT * variances[core]), 0.0)
        return Noise(self.shares, self.offsets, widths.tolist()), excess

    def to_state(self) -> dict[str, Any]:
        return {"shares": self.shares, "offsets": self.offsets, "widths": self.widths}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Noise":
        return cls(state["shares"], state["offsets"], state["widths"])

    def __repr__(self) -> str:
        return "Gaussian noise" if len(self.shares) <= 2 else "skewed or heavy-tailed noise"


@dataclass(frozen=True)
class EitherNoise(Likelihood):
    """One noise for some rows, and another for those whose last output is 1."""

    first: Noise
    second: Noise

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Distribution:
        both = (noise.components(output[..., :-1]) for noise in (self.first, self.second))
        shares, means, sds = (torch.cat(pair, -1) for pair in zip(*both, strict=True))
        of_second = torch.arange(shares.shape[-1], device=output.device) >= len(self.first.shares)
        return _mixture(shares * (of_second == output[..., -1:]), means, sds)

    def cdf(self, distribution: Any, value: Tensor) -> Tensor:
        shares = distribution.mixture_distribution.probs
        return torch.linalg.vecdot(_component_cdfs(distribution, value), shares)


def _mixture(shares: Tensor, means: Tensor, sds: Tensor) -> distributions.Distribution:
    return distributions.MixtureSameFamily(
        distributions.Categorical(shares, validate_args=False),
        distributions.Normal(means, sds, validate_args=False),
        validate_args=False,
    )


def _component_cdfs(mixture: Any, value: Tensor) -> Tensor:
    parts = mixture.component_distribution
    return (parts.loc - value[..., None]).div_(parts.scale).mul_(math.sqrt(0.5)).erfc_().div_(2)


@dataclass(frozen=True)
class NoiseFit:
    """A fitted noise, whose sd is exp(level + covariates @ slopes).

    The target's mean is `bias` sds above the predicted location. Rare errors may have other causes
    than usual ones, so the tail does not follow a share, `steadiness`, of the variation.
    """

    noise: Noise
    level: float
    slopes: list[float]
    bias: float
    steadiness: float


def fit_noise(
    residuals: Tensor,
    covariates: Tensor,
    weight: Tensor,
    skewed: bool,
    spiked: bool = False,
    step: float = 0.0,
    worth: float = 1.0,
    known: Tensor | float = 0.0,
) -> NoiseFit:
    """Fits the noise: Gaussian or not, of constant size or not, by penalised likelihood.

    `covariates` are centred columns that may tell of the noise's size, on a log scale.
    Among `spiked` targets, such as claims that are mostly 0, the rare large ones make the mean.
    Where targets lie a `step` apart, as ratings do, the residuals and the noise are both blurred
    by as much, or the best noise would be a spike on the commonest value.
    Each residual is `worth` so many independent ones, and has a `known` term in its log sd.
    """
    rows = worth * float(weight.sum().square() / weight.square().sum())
    weight = weight / weight.sum()
    wildest = _WILDEST * residuals.abs().quantile(0.98, interpolation="lower")
    residuals = residuals.clamp(-wildest, wildest) if wildest and not spiked else residuals
    unit = float(weight @ residuals.abs()) * math.sqrt(math.pi / 2)
    unit = max(unit, 1e-6)
    blur = min((step / unit) ** 2 / 12, _MOST_BLUR)  # the variance of rounding
    # A perfect fit is still no more exact than its arithmetic.
    residuals = residuals / unit + torch.linspace(-1e-6, 1e-6, len(residuals)) / unit

    def attempt(varies: bool, shaped: bool) -> tuple[float, Tensor, Tensor, Tensor, Tensor]:
        def read(values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            level, slopes, shape = values.split([1, covariates.shape[1], _SHAPE_NUMBERS])
            slopes = slopes * varies
            steadiness = (2 * shape[-1] - 1).sigmoid() * (shaped and not spiked)
            shares, offsets, widths = _components(shape[:-1] if shaped else None, skewed, rows)
            if spiked and skewed:  # the noise keeps the residuals' mean
                mean = weight @ residuals / (weight @ (level + known + covariates @ slopes).exp())
                offsets = offsets - shares @ offsets + mean
            return level, slopes, steadiness, torch.stack([shares, offsets, widths])

        def cost(values: Tensor) -> Tensor:
            level, slopes, steadiness, (shares, offsets, widths) = read(values)
            log_scale = level + known + covariates @ slopes
            inverse = (-log_scale).exp()
            added = blur * inverse.square() if blur else 0.0
            means, sds = offsets[:, None], widths[:, None]
            if shaped:
                core = shares[:_CORE] @ offsets[:_CORE] / shares[:_CORE].sum()
                in_tail = torch.arange(len(shares))[:, None] >= _CORE
                factors = (steadiness * (level - log_scale)).exp().where(in_tail, 1.0)
                means, sds = core + (means - core) * factors, sds * factors
            variances = sds.square() + added
            squares = ((residuals * inverse - means).square() + added) / variances
            densities = (shares[:, None].log() - (variances.log() + squares) / 2).logsumexp(0)
            prior = (slopes / _SLOPE_SD).square().sum() + values[-_SHAPE_NUMBERS:].square().sum()
            if spiked:  # and their size, which a component with no share would be free to set
                square = shares @ (offsets.square() + widths.square()) * (2 * log_scale).exp()
                prior = (
                    prior + rows * (weight @ square / (weight @ residuals.square())).log().square()
                )
            return weight @ (log_scale - densities) + prior / (2 * rows)

        values, least = minimise(cost, 1 + covariates.shape[1] + _SHAPE_NUMBERS)
        added = varies * covariates.shape[1] + shaped * 4  # the prior holds the shape's others
        return least * rows + _NATS_PER_NUMBER * added, *read(values)

    attempts = [attempt(varies, shaped) for varies in (False, True) for shaped in (False, True)]
    _, level, slopes, steadiness, (shares, offsets, widths) = min(attempts, key=lambda a: a[0])
    mean = shares @ offsets
    sd = (shares @ ((offsets - mean).square() + widths.square())).sqrt()
    noise = Noise(shares.tolist(), ((offsets - mean) / sd).tolist(), (widths / sd).tolist())
    # As in Student's t, an sd that comes from few rows is widened.
    log_sd = float(level + (unit * sd).log()) + math.log1p(2 / rows)
    return NoiseFit(noise, log_sd, slopes.tolist(), float(mean / sd), float(steadiness))


def _components(shape: Tensor | None, skewed: bool, rows: float) -> Tensor:
    """Shares, offsets and widths. The last guards against an error too rare to have been met."""
    if shape is None:
        found = torch.tensor([[1.0], [0.0], [1.0]], dtype=torch.float64)
    else:
        logits, offsets, log_widths = shape.view(3, 3)
        shares = (shape.new_tensor(_START_SHARES).log() + 2 * logits).softmax(0)
        widths = shape.new_tensor(_START_WIDTHS) * log_widths.exp()
        found = torch.stack([shares, offsets * skewed, widths])
    rare = 0.5 / (rows + 10)
    width = _GUARD_WIDTH * (found[0] @ found[2].square()).sqrt()
    guard = torch.stack([width.new_tensor(rare), width.new_zeros(()), width])
    return torch.column_stack([found * found.new_tensor([[1 - rare], [1], [1]]), guard])
