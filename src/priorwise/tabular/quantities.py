"""Real targets: how models are trained for them, blended, and given their noise."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from priorwise.objective.losses import Gaussian, Loss, StudentT
from priorwise.objective.losses.location_scale import LocationScale
from priorwise.objective.losses.robust import Robust
from priorwise.posterior.prediction import Prediction
from priorwise.results import Posterior
from priorwise.tabular.bounds import Bounded, plain_bounds, row_bounds
from priorwise.tabular.features import centre_and_scale
from priorwise.tabular.linear import ridge
from priorwise.tabular.minimise import minimise
from priorwise.tabular.noise import Noise, fit_noise
from priorwise.tabular.rows import Rows

_TIED = 0.02  # the chance that two targets are equal, above which they are lumpy
_WILDEST = 1e3  # standard deviations
_FAR = 3.0  # standard deviations outside the data, where doubt nears the target's own sd
_LUCK = 4.0  # nats, over all the rows
_AVERAGING = 0.17  # the sd shrinks as this power of the ratio of seen to held-out errors
_MOST_DOUBT = 30.0  # of the target's standard deviations
_TINY = 1e-7


class Quantities:
    """The models give a location, and perhaps a raw scale, for the standardised target."""

    def __init__(self, rows: Rows, loss: Loss | None) -> None:
        self._centre, self._scale = centre_and_scale(rows.target)
        self.target = ((rows.target - self._centre) / self._scale).clip(-_WILDEST, _WILDEST)
        self._rows, self._given = rows, None if loss is None else _rescaled(loss, self._scale)
        values, counts = np.unique(self.target, return_counts=True)
        # On ratings, counts and runs of zeros, a flexible noise would fit the commonest value.
        self._lumpy = counts @ (counts - 1) > _TIED * len(rows) ** 2
        self._spiked = len(counts) > 1 and counts.max() > len(rows) / 2
        self._step = float(np.median(np.diff(values))) if self._lumpy and len(values) > 1 else 0.0

    def objective(self, linear: bool) -> tuple[Loss, int]:
        if self._given is not None:
            return self._given, 1 + (getattr(self._given.likelihood, "noise", None) == "input")
        return (Gaussian(), 1) if linear or self._lumpy else (StudentT(4.0, noise="input"), 2)

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        strength, solutions = ridge(x, self.target[: len(x)], rows, robust=not self._lumpy)
        raw_scales = self.objective(linear=True)[1] - 1
        return strength, np.pad(solutions, [(0, 0), (0, raw_scales), (0, 0)])

    def _first(self, count: int) -> tuple[Tensor, Tensor]:
        weight = torch.from_numpy(self._rows.weight[:count])
        return torch.from_numpy(self.target[:count]), weight / weight.sum()

    def score(self, outputs: Tensor) -> float:
        target, weight = self._first(len(outputs))
        if self._given is not None and self._given.likelihood is None:
            return float(
                weight @ self._given(outputs, target, **self._given.start(outputs, target))
            )
        # The NLL under a generalised Gaussian of the best scale, trusting the model's own or not.
        power = 2.0 if self._lumpy else 1.0
        errors, log_scale = (target - outputs[:, 0]).abs() + _TINY, _log_scale(outputs)
        return min(
            float((weight @ (errors / own.exp()) ** power).log() / power + weight @ own)
            for own in (0 * log_scale, log_scale / 2, log_scale)
        )

    def shares(self, outputs: list[Tensor]) -> Tensor:
        if self._given is not None:
            return best_alone([*map(self.score, outputs)])
        target, weight = self._first(len(outputs[0]))
        errors = target - torch.stack([own[:, 0] for own in outputs])
        errors = errors - errors.median(1, keepdim=True).values
        # Squared errors, but for the rare gross one.
        bend = float(errors.abs().quantile(0.98, dim=1).min()) + _TINY

        def cost(logits: Tensor) -> Tensor:
            blended = logits.softmax(0) @ errors / bend
            blended = blended - weight @ blended.clamp(-1, 1)
            return (weight @ functional.huber_loss(blended, 0 * blended, "none") + _TINY).log()

        # The networks were stopped and blended on these same rows, which flatters them.
        logits, least = minimise(cost, len(outputs))
        linear = torch.eye(len(outputs), dtype=torch.float64)[0]
        gain = len(target) * (float(cost(linear.log())) - least) / 2
        return logits.softmax(0) if gain > _LUCK else linear

    def calibrate(self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor) -> "Spread":
        target, weight = self._first(len(outputs[0]))
        stacked = side_by_side(outputs)
        location, cues = shares @ stacked[..., 0], _cues(stacked, shares)
        usual = weight @ cues
        found = fit_noise(
            target - location, cues - usual, weight, self._given is None, self._spiked, self._step
        )
        # A single member made each held-out error. The more that members memorise their own rows,
        # the more of that error their average removes.
        errors = [
            weight @ (target - at).abs() + _TINY
            for at in (shares @ side_by_side(seen)[..., 0], location)
        ]
        averaging = _AVERAGING * float((errors[0] / errors[1]).clamp(0.4, 1).log())
        return Spread(
            shares.tolist(),
            self._centre,
            self._scale,
            found.level + averaging - float(usual @ usual.new_tensor(found.slopes)),
            found.slopes,
            [cues.amin(0).tolist(), cues.amax(0).tolist()],
            found.bias / math.exp(averaging),
            dataclasses.asdict(found.noise),
            plain_bounds(self._rows.target),
        )


@dataclass(frozen=True)
class Spread:
    """The blended location with calibrated noise, in the target's own units."""

    shares: list[float]
    centre: float
    scale: float
    level: float
    slopes: list[float]
    cue_range: list[list[float]]
    bias: float
    noise: dict[str, list[float]]
    bounds: list[float | None] = dataclasses.field(default_factory=lambda: [None, None])

    def predict(self, outputs: Tensor, distance: Tensor, posterior: Posterior) -> Prediction:
        shares, slopes, ends = map(outputs.new_tensor, (self.shares, self.slopes, self.cue_range))
        cues = torch.stack([_cues(draw, shares) for draw in outputs.unbind(1)]).mean(0)
        sd = (self.level + cues.clamp(*ends) @ slopes).exp()
        means = torch.tensordot(shares, outputs[..., 0], 1) + self.bias * sd
        # Held-out errors already hold the members' usual disagreement, so it is not added again.
        variance = torch.maximum(sd.square() - means.var(0, correction=0), sd.square() / 2)

        # Members can agree far from the data by chance, so distance adds doubt of its own. Most
        # of it sets the draws apart, and the rest widens each enough to fill the gaps.
        far = distance / _FAR
        doubt = (far.square() / (1 + far / 8)).clamp(max=_MOST_DOUBT)
        ranks = (means.argsort(dim=0, stable=True).argsort(0).double() + 0.5) / len(means)
        means = means + 0.9 * doubt * torch.special.ndtri(ranks)
        sd = (variance + (0.5 * doubt).square()).sqrt().expand_as(means)
        own_units = torch.stack([self.centre + self.scale * means, self.scale * sd], -1)
        prediction = Bounded(own_units, Noise(**self.noise), {}, 1)
        prediction.ends = row_bounds(self.bounds, own_units[..., 0].mean(0), distance > 0)
        return prediction

    def __str__(self) -> str:
        size = "a size that depends on the inputs" if any(self.slopes) else "constant size"
        ends = zip(("at least", "at most"), self.bounds, strict=True)
        bounds = " and ".join(f"{words} {bound:g}" for words, bound in ends if bound is not None)
        return f"{Noise(**self.noise)!r} of {size}{f', and values {bounds}' * bool(bounds)}"


def best_alone(scores: list[float]) -> Tensor:
    return torch.eye(len(scores), dtype=torch.float64)[np.nan_to_num(scores, nan=math.inf).argmin()]


def side_by_side(outputs: list[Tensor]) -> Tensor:
    """Stacked, with zeros for the outputs that a model lacks."""
    width = max(own.shape[-1] for own in outputs)
    return torch.stack([functional.pad(own, (0, width - own.shape[-1])) for own in outputs])


def _log_scale(outputs: Tensor) -> Tensor:
    raw = outputs[..., 1] if outputs.shape[-1] > 1 else torch.zeros_like(outputs[..., 0])
    return (functional.softplus(raw) + _TINY).log()


def _cues(outputs: Tensor, shares: Tensor) -> Tensor:
    """What may tell of a row's noise: the location, and each model's own idea of the scale."""
    location = (shares @ outputs[..., 0] / 2).asinh()
    return torch.column_stack([2 * location, 2 * location.square(), _log_scale(outputs).T])


def _rescaled(loss: Any, scale: float) -> Loss:
    """A fixed noise is given in the target's own units."""
    if isinstance(loss, Robust):
        return dataclasses.replace(loss, likelihood=_rescaled(loss.likelihood, scale))  # type: ignore
    if isinstance(loss, LocationScale) and isinstance(loss.noise, float | tuple):
        return dataclasses.replace(loss, noise=np.divide(loss.noise, scale))  # type: ignore
    return loss
