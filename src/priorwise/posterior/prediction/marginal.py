"""Predictions from each row's Gaussian marginal of the outputs, as a linearised posterior has.

A few draws would make a mixture of spikes wherever the model's sd is far above the noise. So the
summaries average over fixed nodes of the marginal, or are in closed form. Only `outputs` and
`sample`, which are joint over the rows, come from draws.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Chi2, Distribution, Normal

from priorwise._util.checks import number
from priorwise._util.devices import widest_dtype
from priorwise.models.units import Units
from priorwise.objective.distributions import SharedStudentT
from priorwise.objective.losses import Likelihood, Loss
from priorwise.posterior.linearised import Marginals
from priorwise.posterior.outputs import HeldOutputs, Outputs, Tile
from priorwise.posterior.prediction.averages import RunningLogMean, RunningMean
from priorwise.posterior.prediction.base import Prediction, Summaries
from priorwise.posterior.prediction.convolution import Convolution
from priorwise.posterior.prediction.mixtures import (
    BinaryPrediction,
    MixturePrediction,
    RegressionPrediction,
    prediction,
    prediction_type,
)
from priorwise.posterior.prediction.nodes import lower_root, normal_nodes, safe_sqrt

_LINE_NODES, _PLANE_NODES, _FEWEST_NODES = 128, 256, 64  # for one output, up to four, and more
_MOST_NUMBERS = {True: 2**19, False: 2**24}  # in one tile, on a CPU and elsewhere
# Far from the data, a log-normal rate's mean comes from values that have all but no probability.
_LOG_MOST_RATE_OVER_MEDIAN = math.log(100)
_LOG_LARGEST_RATE = 80.0  # in float32
# Among a posterior's learned values, it makes a normal prediction a Student-t of the same variance.
TAIL_DF = "log_tail_df"


class MarginalOutputs(Outputs):
    """Outputs whose tiles hold nodes of each row's marginal, with the members side by side.

    `draw` makes the `draws` joint draws, if they are ever asked for.
    """

    is_costly = False

    def __init__(
        self,
        marginals: Marginals,
        loss: Loss,
        units: Units,
        draws: int,
        draw: Callable[[], Outputs],
    ) -> None:
        self.means, self._covariances = marginals
        self.example = units.outputs(self.means[0].detach())
        self.draws, self.rows = draws, self.means.shape[1]
        # An affine change of units keeps a marginal Gaussian. That of predicted scales does not.
        self.pending_units = units if units.has_scales else Units()
        if units.target and not units.has_scales:
            self.means = units.outputs(self.means)
            gains = units.target.scale.to(self.means).expand_as(self.means[0, :1]).flatten()
            self._covariances = gains[:, None] * self._covariances * gains
        self._likelihood, self._draw = loss.likelihood, draw
        size = self._covariances.shape[-1]
        self._is_joint = not (self._likelihood and self._likelihood.is_elementwise) and size > 1
        count = _LINE_NODES
        if self._likelihood and self._likelihood.has_normal_noise:
            count = 2  # they serve only for the mean and the sd
        elif self._is_joint:
            count = max(
                _FEWEST_NODES, 4 * 2 ** math.ceil(math.log2(size)), _PLANE_NODES * (size < 5)
            )
        self._nodes = normal_nodes(count, size if self._is_joint else 1, self.means)

    def scaled(self, scale: float) -> Self:
        """The same with covariances `scale` times as large, and no new factorisation."""
        other = object.__new__(type(self))
        vars(other).update(
            vars(self),
            _covariances=scale * self._covariances,
            sds=math.sqrt(scale) * self.sds,
            roots=math.sqrt(scale) * self.roots,
        )
        return other

    @functools.cached_property
    def sds(self) -> Tensor:
        """Each output's sd, in the shape of `means`."""
        return safe_sqrt(self._covariances.diagonal(dim1=-2, dim2=-1)).reshape(self.means.shape)

    @functools.cached_property
    def roots(self) -> Tensor:
        """A square root of each covariance."""
        return lower_root(self._covariances)

    def spans(self) -> Iterator[slice]:
        """The rows of each tile."""
        per_row = max(_FEWEST_NODES, len(self._nodes)) * self.means[:, 0].numel()
        most = max(1, _MOST_NUMBERS[self.means.is_cpu] // per_row)
        return (slice(at, min(at + most, self.rows)) for at in range(0, self.rows, most))

    def nodes(self, rows: slice, for_moments: bool = True) -> Tensor:
        """The outputs at the nodes, as (member and node, row, ...)."""
        means = self.means[:, rows]
        if self._is_joint:
            outputs = self._joint_nodes(means.flatten(2), self.roots[:, rows])
            outputs = self.pending_units.outputs(outputs.unflatten(2, means.shape[2:]))
        else:
            shifts = self._nodes.view(-1, *[1] * (means.ndim - 1)) * self.sds[:, None, rows]
            outputs = (means[:, None] + shifts).flatten(0, 1)
        if not (self._likelihood and self._likelihood.has_log_link):
            return outputs
        if for_moments:
            most = means[:, None] + _LOG_MOST_RATE_OVER_MEDIAN
            outputs = outputs.unflatten(0, (len(means), -1)).minimum(most).flatten(0, 1)
        return outputs.clamp(max=_LOG_LARGEST_RATE)

    def _joint_nodes(self, means: Tensor, roots: Tensor) -> Tensor:
        """A softmax is fastest with the longer of the rows and the outputs last in memory."""
        if means.shape[2] > means.shape[1]:
            shifts = (self._nodes @ roots.flatten(1, 2).mT).unflatten(2, means.shape[1:])
            return shifts.add_(means[:, None]).flatten(0, 1)
        shifts = self._nodes @ roots.permute(2, 0, 3, 1).contiguous()
        outputs = shifts.add_(means.permute(2, 0, 1).contiguous()[:, :, None])
        return outputs.flatten(1, 2).permute(1, 2, 0)

    def __iter__(self) -> Iterator[Tile]:
        count = len(self.means) * len(self._nodes)
        return (Tile(slice(0, count), rows, self.nodes(rows)) for rows in self.spans())

    def strips(self) -> Iterator[Tensor]:
        return map(self.nodes, self.spans())

    @functools.cached_property
    def _joint(self) -> Outputs:
        return self._draw()

    def joint(self) -> Outputs:
        return self._joint

    def whole(self) -> Tensor:
        return self._joint.whole()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_draw": None, "_joint": HeldOutputs(self.whole())}


def marginal_prediction(
    outputs: MarginalOutputs, loss: Loss, learned: Mapping[str, Tensor], target_axes: int
) -> Prediction:
    """The kind of prediction that the loss supports, for these marginals."""
    kind = prediction_type(outputs.example, loss, learned)
    if kind is RegressionPrediction:
        kind = MarginalRegression
    elif kind is BinaryPrediction and outputs.example[0].numel() > 1:
        kind = MarginalLabels
    return kind(outputs, loss, learned, target_axes)


class _MarginalDensity(MixturePrediction):
    """A prediction whose `log_prob` integrates over the marginal, with no need of the tiles."""

    _tiles: MarginalOutputs

    def _part(self, outputs: Tensor) -> Any:
        return prediction(outputs, self._loss, self._learned, self._target_axes)

    def _log_probs(self, target: Tensor) -> Summaries:
        wide = widest_dtype(self._tiles.means)
        learned = {name: value.to(wide) for name, value in self._learned.items()}
        target = target.to(wide) if target.is_floating_point() else target
        log_scale = 0.0
        if affine := self._tiles.pending_units.target:
            target = affine.standardised(self._observed(target), wide, "y")
            log_scale = float(affine.scale.log().expand_as(target[:1]).sum())

        def by_member(_: Any, rows: slice) -> Tensor:
            means, roots = self._tiles.means[:, rows].to(wide), self._tiles.roots[:, rows].to(wide)
            densities = [
                Convolution(self._likelihood, learned, mean, root, target[rows]).log_density()
                for mean, root in zip(means, roots, strict=True)
            ]
            return (torch.stack(densities) - log_scale).to(self._tiles.means)

        return {"log_prob": (RunningLogMean, by_member)}


class MarginalLabels(_MarginalDensity, BinaryPrediction):
    """A prediction of several yes-or-no labels for each row, whose density is joint."""


class _LocationAndSd(Likelihood):
    """Normal or Student-t targets, whose mean and sd lie along the output's last axis."""

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Distribution:
        mean, sd = output[..., 0], output[..., 1]
        if TAIL_DF not in learned:
            return Normal(mean, sd, validate_args=False)
        df = learned[TAIL_DF].to(output).exp()
        return SharedStudentT(df, mean, sd * (1 - 2 / df).sqrt())


class MarginalRegression(_MarginalDensity, RegressionPrediction):
    """A prediction of real numbers or counts, from marginals."""

    def _with_noise(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Under normal noise, each member's mean and sd of a new observation."""
        means = self._tiles.means[:, rows]
        noise = self._distribution_at(means).stddev.reshape(means.shape)
        return means, self._tiles.sds[:, rows].hypot(noise)

    def _for_cdfs(self, rows: slice) -> RegressionPrediction:
        """A prediction that holds its outputs, and has the cdfs of these rows."""
        if not self._likelihood.has_normal_noise:
            return self._part(self._tiles.nodes(rows, for_moments=False))
        outputs = torch.stack(self._with_noise(rows), -1)
        return RegressionPrediction(outputs, _LocationAndSd(), self._learned, self._target_axes)

    def _cdf_parts(self) -> Iterator[RegressionPrediction]:
        return map(self._for_cdfs, self._tiles.spans())

    def _quantiles(self, *probabilities: float) -> list[Tensor]:
        if self._likelihood.has_normal_noise and len(self._tiles.means) == 1:
            (mean,), (sd,) = self._with_noise(slice(None))
            wanted = [number("probability", each, above=0, below=1) for each in probabilities]
            return [self._like_targets(mean + self._z_score(p) * sd) for p in wanted]
        found = [self._for_cdfs(rows)._quantiles(*probabilities) for rows in self._tiles.spans()]
        return [torch.cat(pieces) for pieces in zip(*found, strict=True)]

    def _z_score(self, probability: float) -> float:
        if TAIL_DF not in self._learned:
            return NormalDist().inv_cdf(probability)
        from scipy.special import stdtrit  # slow to import

        df = math.exp(float(self._learned[TAIL_DF]))
        return float(stdtrit(df, probability)) * math.sqrt(1 - 2 / df)

    def _log_probs(self, target: Tensor) -> Summaries:
        if TAIL_DF not in self._learned:
            return super()._log_probs(target)

        def densities(_: Any, rows: slice) -> Tensor:
            return self._for_cdfs(rows).log_prob(target[rows])[None]

        return {"log_prob": (RunningLogMean, densities)}

    def _sample_at(self, draws: Tensor) -> Tensor:
        values = super()._sample_at(draws)
        if TAIL_DF not in self._learned:
            return values
        df = self._learned[TAIL_DF].to(values).exp()
        return self.mean.lerp(values, ((df - 2) / Chi2(df).sample(values.shape)).sqrt())

    def _to_score(self, target: Tensor) -> Summaries:
        summaries = super()._to_score(target)
        cdfs = summaries["cdfs"][1]
        return {
            **summaries,
            "cdfs": (RunningMean, lambda _, rows: cdfs(self._for_cdfs(rows), rows)),
        }
