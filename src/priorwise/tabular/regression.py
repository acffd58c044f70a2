"""Regression: how models are trained for real targets, blended, and given their noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from priorwise.data.batches import as_tensor
from priorwise.objective.losses import Gaussian, Loss, StudentT
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.posterior.prediction.mixtures import RegressionPrediction
from priorwise.results import Posterior
from priorwise.tabular.features import centre_and_scale
from priorwise.tabular.folds import Rows
from priorwise.tabular.linear import ridge
from priorwise.tabular.noise import EitherNoise, Noise, fit_noise
from priorwise.tabular.task import best_alone, minimise, stack_outputs

_TIED = 0.02  # the chance that two targets are equal, above which they are lumpy
_WILDEST = 1e3  # standard deviations
_FAR = 3.0  # standard deviations outside the data, where doubt nears the target's own sd
_LEAST_GAIN = 4.0  # nats over all the rows, by which a blend must beat the linear model
_PRECISION_SHARE, _FINEST = 0.4, 1e-3
_MOST_CORES = 4.0  # times the noise's median width, that count as a usual error
_MOST_ADDED = 2.0  # of the target's standard deviations, by widening
_MOST_DOUBT = 30.0  # of the target's standard deviations
_MEDIAN_SQUARE = 0.455  # of a standard normal number
_LEAST_SPREAD = 1 / 16  # of the members' variance, that a prediction keeps
_TINY = 1e-7
# What it takes for a target to show a bound.
_FEWEST_ROWS = 30  # a new row like them is beyond them all once in 31 times at most
_FEWEST_PILED, _LEAST_PILED_SHARE = 10, 0.02
_NEARLY_FULL = 0.9


class Regression:
    """The `Task` for real targets, whose noise is fitted afterwards to the held-out residuals.

    The models give a location, and perhaps a raw scale, for the standardised target.
    """

    is_calibrated: ClassVar[bool] = True

    def __init__(self, rows: Rows, loss: Loss | None) -> None:
        self._centre, self._scale = centre_and_scale(rows.target)
        self.target = ((rows.target - self._centre) / self._scale).clip(-_WILDEST, _WILDEST)
        self._rows, self._loss = rows, None if loss is None else loss.rescaled(self._scale)
        values, counts = np.unique(self.target, return_counts=True)
        # On ratings, counts and runs of zeros, a flexible noise would fit the commonest value.
        self._lumpy = counts @ (counts - 1) > _TIED * len(rows) ** 2
        self.is_spiked = len(counts) > 1 and counts.max() > len(rows) / 2
        self._step = float(np.median(np.diff(values))) if self._lumpy and len(values) > 1 else 0.0

    def objective(self, linear: bool) -> tuple[Loss, int]:
        if self._loss is not None:
            has_scale = self._loss.is_location_scale and not self._loss.output_in_target_units
            return self._loss, 1 + has_scale
        return (Gaussian(), 1) if linear or self._lumpy else (StudentT(4.0, noise="input"), 2)

    def responses(self, count: int) -> Tensor:
        # One slip of the pen must not be chased.
        limit = 2 * np.quantile(abs(self.target), 0.995, method="lower") or _WILDEST
        return torch.from_numpy(self.target[None, :count].clip(-limit, limit)).float()

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        strength, solutions = ridge(x, self.target[: len(x)], rows, robust=not self._lumpy)
        raw_scales = self.objective(linear=True)[1] - 1
        return strength, np.pad(solutions, [(0, 0), (0, raw_scales), (0, 0)])

    def _first(self, count: int) -> tuple[Tensor, Tensor]:
        """The first rows' targets, and their weights as shares of 1."""
        weight = torch.from_numpy(self._rows.weight[:count])
        return torch.from_numpy(self.target[:count]), weight / weight.sum()

    def score(self, outputs: Tensor) -> float:
        target, weight = self._first(len(outputs))
        if self._loss is not None and self._loss.likelihood is None:
            return float(weight @ self._loss(outputs, target, **self._loss.start(outputs, target)))
        # The NLL under a generalised Gaussian of the best scale, trusting the model's or not.
        power = 2.0 if self._lumpy else 1.0
        errors, log_scale = (target - outputs[:, 0]).abs() + _TINY, _log_scale(outputs)
        return min(
            float((weight @ (errors / tried.exp()) ** power).log() / power + weight @ tried)
            for tried in (0 * log_scale, log_scale / 2, log_scale)
        )

    def costs(self, outputs: Tensor, rows: np.ndarray) -> Tensor:
        return (torch.from_numpy(self.target[rows]) - outputs[:, 0]).square()

    def shares(self, outputs: list[Tensor]) -> Tensor:
        if self._loss is not None:
            return best_alone([*map(self.score, outputs)])
        target, weight = self._first(len(outputs[0]))
        errors = target - torch.stack([each[:, 0] for each in outputs])
        errors = errors - errors.median(1, keepdim=True).values
        # Squared errors, but for the rare gross one.
        bend = float(errors.abs().quantile(0.98, dim=1).min()) + _TINY

        def cost(logits: Tensor) -> Tensor:
            blended = logits.softmax(0) @ errors / bend
            centred = blended - weight @ blended.clamp(-1, 1)
            squares = weight @ functional.huber_loss(centred, 0 * centred, "none")
            # A slight gain in those must not cost the precision of rows that have little noise.
            roots = weight @ (blended.square() + _FINEST**2) ** 0.25
            return torch.lerp((squares + _TINY).log(), 4 * roots.log(), _PRECISION_SHARE)

        # The networks were stopped and blended on these same rows, which flatters them.
        logits, least = minimise(cost, len(outputs))
        linear = torch.eye(len(outputs), dtype=torch.float64)[0]
        rows = len(target) * self._rows.independent_share(errors[0].numpy())
        gain = rows * (float(cost(linear.log())) - least) / 2
        return logits.softmax(0) if gain > _LEAST_GAIN else linear

    def calibrate(
        self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor, widening: Tensor
    ) -> "NoiseBlend":
        target, weight = self._first(len(outputs[0]))
        stacked = stack_outputs(outputs)
        location, covariates = shares @ stacked[..., 0], _noise_covariates(stacked, shares)
        usual = weight @ covariates
        found = fit_noise(
            target - location,
            covariates - usual,
            weight,
            self._loss is None,
            self.is_spiked,
            self._step,
            self._rows.independent_share((target - location).numpy()),
            widening.log(),
        )
        slopes = usual.new_tensor(found.slopes)
        level = found.level - float(usual @ slopes)
        noise, absorbed = found.noise, 0.0
        if self._rows.group is None:  # or a member has also learned the group's own effect
            # The variance of the gap between two members is twice theirs: once for what a
            # prediction adds again, and once for what their average removes.
            learned = shares @ stack_outputs(seen)[..., 0]
            gaps = (location - learned) / (level + covariates @ slopes).exp()
            noise, absorbed = noise.without(float(gaps.square().median()) / _MEDIAN_SQUARE)
        return NoiseBlend(
            shares.tolist(),
            self._centre,
            self._scale,
            level,
            found.slopes,
            [covariates.amin(0).tolist(), covariates.amax(0).tolist()],
            found.bias,
            noise,
            target_bounds(self._rows.target),
            absorbed,
            [found.steadiness, found.level] if found.steadiness else None,
        )


@dataclass(frozen=True)
class NoiseBlend:
    """The `Blend` for real targets: the blended location with calibrated noise.

    Attributes:
        centre, scale: from the standardised target back to its units.
        level, slopes: the noise's sd is exp(level + covariates @ slopes).
        covariate_range: each covariate's least and greatest value in training.
        bias: how many sds the mean is above the location.
        bounds: the target's lower and upper bound, or None for each that it lacks.
        absorbed: the part of the members' variance that the noise stands for, in its own units.
        tail: the noise's `steadiness`, and the log sd at which its tail is not stretched, or None.
    """

    name: ClassVar[str] = "spread"
    shares: list[float]
    centre: float
    scale: float
    level: float
    slopes: list[float]
    covariate_range: list[list[float]]
    bias: float
    noise: Noise
    bounds: list[float | None]
    absorbed: float
    tail: list[float] | None

    def predict(
        self, outputs: Tensor, distance: Tensor, widening: Tensor, posterior: Posterior
    ) -> Prediction:
        shares, slopes, ends = map(
            outputs.new_tensor, (self.shares, self.slopes, self.covariate_range)
        )
        covariates = torch.stack(
            [_noise_covariates(draw, shares) for draw in outputs.unbind(1)]
        ).mean(0)
        log_sd = self.level + covariates.clamp(*ends) @ slopes + widening.clamp(max=1).log()
        sd, stretch = log_sd.exp(), []
        bias = self.bias * sd
        if self.tail:
            stretch = [self.tail[0] * (self.tail[1] - log_sd)]
            moved, grown = (each[:, 0] for each in self.noise.stretched(stretch[0][:, None])[:2])
            bias, sd = bias + moved * sd, grown * sd
        means = torch.tensordot(shares, outputs[..., 0], 1) + bias
        # What widening adds is an error of the model, which lacks the noise's sharp peak. Rare
        # wild targets say nothing of its size.
        usual = sd.minimum(_MOST_CORES * self.noise.median_width * log_sd.exp())
        added = (usual.square() * (widening.square() - 1)).clamp(0, _MOST_ADDED**2)
        # Held-out errors already hold the members' usual disagreement, so it is not added again.
        spread, centre = means.var(0, correction=0), means.mean(0)
        kept = (1 - self.absorbed * sd.square() / (spread + _TINY**2)).clamp(min=_LEAST_SPREAD)
        means = centre + kept.sqrt() * (means - centre)
        variance = torch.maximum(sd.square() - kept * spread, sd.square() / 2)

        # Members can agree far from the data by chance, so distance adds doubt of its own. Most
        # of it sets the draws apart, and the rest widens each enough to fill the gaps.
        far = distance / _FAR
        doubt = (far.square() / (1 + far / 8)).clamp(max=_MOST_DOUBT)
        doubt = (doubt.square() + added + _TINY**4).sqrt()
        ranks = (means.argsort(dim=0, stable=True).argsort(0).double() + 0.5) / len(means)
        means = means + 0.9 * doubt * torch.special.ndtri(ranks)
        sd = (variance + (0.5 * doubt).square()).sqrt().expand_as(means)
        columns = self.centre + self.scale * means, self.scale * sd, *stretch
        unscaled = torch.stack(torch.broadcast_tensors(*columns), -1)
        bounded = BoundedPrediction(unscaled, self.noise, {}, 1)
        bounded.ends = _row_bounds(self.bounds, unscaled[..., 0].mean(0), distance > 0)
        return bounded

    def to_state(self) -> dict[str, Any]:
        return {
            "shares": self.shares,
            "centre": self.centre,
            "scale": self.scale,
            "level": self.level,
            "slopes": self.slopes,
            "cue_range": self.covariate_range,
            "bias": self.bias,
            "noise": self.noise.to_state(),
            "bounds": self.bounds,
            "absorbed": self.absorbed,
            "tail": self.tail,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "NoiseBlend":
        return cls(
            shares=state["shares"],
            centre=state["centre"],
            scale=state["scale"],
            level=state["level"],
            slopes=state["slopes"],
            covariate_range=state["cue_range"],
            bias=state["bias"],
            noise=Noise.from_state(state["noise"]),
            bounds=state["bounds"],
            absorbed=state.get("absorbed", 0.0),
            tail=state.get("tail"),
        )

    def __str__(self) -> str:
        size = "a size that depends on the inputs" if any(self.slopes) else "constant size"
        ends = zip(("at least", "at most"), self.bounds, strict=True)
        bounds = " and ".join(f"{words} {bound:g}" for words, bound in ends if bound is not None)
        return f"{self.noise!r} of {size}{f', and values {bounds}' * bool(bounds)}"


def _log_scale(outputs: Tensor) -> Tensor:
    raw = outputs[..., 1] if outputs.shape[-1] > 1 else torch.zeros_like(outputs[..., 0])
    return (functional.softplus(raw) + _TINY).log()


def _noise_covariates(outputs: Tensor, shares: Tensor) -> Tensor:
    """What may tell of a row's noise: the location, and each model's idea of the scale."""
    location = (shares @ outputs[..., 0] / 2).asinh()
    return torch.column_stack([2 * location, 2 * location.square(), _log_scale(outputs).T])


def target_bounds(target: np.ndarray) -> list[float | None]:
    """A target's lower and upper bound, or None for each that its values do not show."""
    values, counts = np.unique(target, return_counts=True)
    least, greatest = values[[0, -1]].tolist()
    if len(target) < _FEWEST_ROWS or least == greatest:
        return [None, None]
    piled = counts >= max(_FEWEST_PILED, _LEAST_PILED_SHARE * len(target))
    # Shares end at 1, and percentages at 100.
    full = [top for top in (1.0, 100.0) if least >= 0 and _NEARLY_FULL * top < greatest <= top]
    low = least if piled[0] else 0.0 if least >= 0 else None
    high = greatest if piled[-1] else 0.0 if greatest <= 0 else min(full, default=None)
    return [low, high]


def _row_bounds(bounds: list[float | None], mean: Tensor, outside: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper bound of each row's prediction.

    The evidence for a bound is from rows like the training rows. For those `outside` them only the
    target's sign is kept, and only until the trend itself crosses 0.
    """

    def end(bound: float | None, side: int) -> Tensor:
        free = torch.full_like(mean, side * math.inf)
        if bound is None:
            return free
        signed = free.masked_fill((side * mean <= 0) & (side * bound <= 0), 0.0)
        return signed.masked_fill(~outside, bound)

    return end(bounds[0], -1), end(bounds[1], 1)


class BoundedPrediction(RegressionPrediction):
    """A prediction whose means and quantiles are clamped to each row's `ends`.

    The density is left as it is, so that a value past a bound keeps a finite score. So are the
    samples, whose sums would be biased if they were clipped.
    """

    ends: tuple[Tensor, Tensor]

    @classmethod
    def either(cls, outputs: Tensor, pair: Any, is_second: Tensor) -> "BoundedPrediction":
        """One prediction in which each row has the noise and the bounds of one of a `pair`."""
        choice = is_second.to(outputs).expand(outputs.shape[:2])[..., None]
        found = cls(torch.cat([outputs, choice], -1), EitherNoise(*(p._loss for p in pair)), {}, 1)
        low, high = (pair[1].ends[end].where(is_second, pair[0].ends[end]) for end in (0, 1))
        found.ends = low, high
        return found

    @property
    def mean(self) -> Tensor:
        return super().mean.clamp(*self.ends)

    def quantile(self, probability: float) -> Tensor:
        return super().quantile(probability).clamp(*self.ends)

    def _ends(self) -> tuple[Tensor, Tensor]:
        return self.ends

    def _own_interval(self, level: float) -> tuple[Tensor, Tensor]:
        low, high = super()._own_interval(level)
        return low.clamp(*self.ends), high.clamp(*self.ends)

    def _own_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        scores, (least, most) = super()._own_scores(y, level), self.ends
        target = as_tensor(y, least.dtype).reshape(-1)
        scores["error"] = target - self.mean
        if ((target <= least) | (target >= most)).any():  # between them, the cdf has told
            low, high = self._own_interval(level)
            scores["covered"] = (low <= target) & (target <= high)
        return scores


class LikelihoodRegression:
    """The `Task` for a likelihood with no location and scale, such as a Poisson for counts.

    The target keeps its units, and the best model predicts with the likelihood as it is.
    """

    is_calibrated: ClassVar[bool] = False

    def __init__(self, rows: Rows, loss: Loss) -> None:
        self.target, self._weight, self._loss = rows.target, rows.weight, loss

    def objective(self, linear: bool) -> tuple[Loss, int]:
        return self._loss, 1

    def responses(self, count: int) -> Tensor:
        return torch.from_numpy(self.target[None, :count]).float()

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        return 1.0, np.zeros((rows.folds, 1, x.shape[1] + 1))  # no solver, so training does it all

    def costs(self, outputs: Tensor, rows: np.ndarray) -> Tensor:
        target = torch.from_numpy(self.target[rows])
        return self._loss(outputs, target, **self._loss.start(outputs, target))

    def score(self, outputs: Tensor) -> float:
        costs = self.costs(outputs, np.arange(len(outputs)))
        return float(np.average(costs.numpy(), weights=self._weight[: len(outputs)]))

    def shares(self, outputs: list[Tensor]) -> Tensor:
        return best_alone([*map(self.score, outputs)])

    def calibrate(
        self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor, widening: Tensor
    ) -> "LikelihoodBlend":
        return LikelihoodBlend(shares.tolist())


@dataclass(frozen=True)
class LikelihoodBlend:
    """The `Blend` that takes the best ensemble's prediction, without calibration."""

    name: ClassVar[str] = "as-fitted"
    shares: list[float]

    def predict(
        self, outputs: Tensor, distance: Tensor, widening: Tensor, posterior: Posterior
    ) -> Prediction:
        return prediction(outputs[0], posterior.loss, posterior.learned, 1)

    def to_state(self) -> dict[str, Any]:
        return {"shares": self.shares}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "LikelihoodBlend":
        return cls(state["shares"])

    def __str__(self) -> str:
        return "the likelihood's own noise"
