"""Everything that a prediction can be asked, and the answers that need no likelihood."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.data.batches import as_tensor
from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.losses import Loss
from priorwise.objective.losses.loss import same_when_squeezed
from priorwise.posterior.conformal import (
    Band,
    CalibratedRows,
    HeldOut,
    as_scores,
    class_scores,
)
from priorwise.posterior.metrics import risk_coverage, roc_curve, summarise
from priorwise.posterior.outputs import HeldOutputs, Outputs
from priorwise.posterior.prediction.averages import RunningMean, RunningStd, RunningSummary

# By name: how to summarise over draws, and the values by draw, given a part and its rows.
Summaries = Mapping[str, tuple[type[RunningSummary], Callable[[Any, slice], Tensor]]]
_UNCERTAINTIES = ("entropy", "model_entropy", "std", "model_std")


class UndefinedSummary(ObjectiveError):
    """The loss does not define what was asked for."""


class Prediction:
    """What a posterior says about some rows, from the model's `outputs[draw, row]`.

    Under a likelihood, the uncertainty about a new observation has two parts:

        std**2 = model_std**2 + noise_std**2,    entropy = model_entropy + noise_entropy

    A loss that is not a likelihood says nothing of the noise, so gives no intervals or densities.

    >>> from priorwise import losses
    >>> from priorwise.posterior.prediction import prediction
    >>> two_draws = torch.tensor([[-3.0], [3.0]])
    >>> p = prediction(two_draws, losses.Gaussian(4.0), {}, target_axes=1)
    >>> p.model_std, p.noise_std, p.std
    (tensor([3.]), tensor([4.]), tensor([5.]))
    """

    # Every answer is gathered from *parts*: predictions of the same kind for some of the draws and
    # rows, small enough to hold their outputs. Only a part's private members read `outputs`.

    _SUMMARIES: ClassVar[Summaries] = {
        "mean": (RunningMean, lambda part, _: part._means),
        "model_std": (RunningStd, lambda part, _: part._means),
    }
    _calibrated: CalibratedRows | None = None

    def __init__(
        self, outputs: Tensor | Outputs, loss: Loss, learned: Mapping[str, Tensor], target_axes: int
    ) -> None:
        self._tiles = HeldOutputs(outputs) if isinstance(outputs, Tensor) else outputs
        self._loss, self._learned, self._target_axes = loss, learned, target_axes
        self._summaries: dict[str, Tensor] = {}

    @functools.cached_property
    def outputs(self) -> Tensor:
        """The model's raw outputs, by draw and row. A large prediction makes them when asked."""
        return self._tiles.whole()

    def _part(self, outputs: Tensor) -> Self:
        """A prediction of the same kind, for a piece of the outputs."""
        if isinstance(self._tiles, HeldOutputs) and outputs is self.outputs:
            return self
        return type(self)(outputs, self._loss, self._learned, self._target_axes)

    def _by_rows(self, wanted: Summaries) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        """The summaries for each span of rows, in one pass, less those that the loss lacks."""
        for rows, tiles in itertools.groupby(self._tiles, lambda tile: tile.rows):
            summaries = {name: kind() for name, (kind, _) in wanted.items()}
            for tile in tiles:
                part = self._part(tile.outputs)
                for name in list(summaries):
                    try:
                        summaries[name].add(wanted[name][1](part, rows))
                    except UndefinedSummary:
                        if len(wanted) == 1:
                            raise
                        del summaries[name]
            yield rows, {name: summary.result() for name, summary in summaries.items()}

    def _over_draws(self, wanted: Summaries) -> dict[str, Tensor]:
        """The same, joined over the rows."""
        spans = [summaries for _, summaries in self._by_rows(wanted)]
        names = [name for name in wanted if all(name in span for span in spans)]
        return {name: torch.cat([span.pop(name) for span in spans]) for name in names}

    def summarised(self) -> Self:
        """Takes every summary in one pass, unless the outputs are held to take them from."""
        if self._tiles.is_costly:
            self._summaries = self._over_draws(self._SUMMARIES)
        return self

    def _summary(self, name: str) -> Tensor:
        """One of `_SUMMARIES`, as a copy that the user may change."""
        if name not in self._summaries:
            self._summaries |= self._over_draws({name: self._SUMMARIES[name]})
        return self._summaries[name].clone()

    def _like_targets(self, values: Tensor) -> Tensor:
        """Drops or adds axes of length 1 to match the targets, so that `y - mean` is safe."""
        if values.ndim == 1:
            return values.view(-1, *[1] * (self._target_axes - 1))
        for axis in range(values.ndim - 1, 0, -1):
            values = values.squeeze(axis) if values.ndim > self._target_axes else values
        return values

    def _target(self, y: Any) -> Tensor:
        """A user's targets as a checked tensor."""
        example, rows = self._tiles.example, self._tiles.rows
        target = as_tensor(y, example.dtype).to(example.device)
        target = target.view(1) if target.ndim == 0 else target
        if len(target) != rows:
            raise DataError(
                f"y has shape {tuple(target.shape)}, but the prediction has {rows} rows. "
                "Give one target for each."
            )
        if not target.isfinite().all():
            raise DataError("y holds NaN or infinite values. Drop those rows.")
        self._loss.check_targets(example, target)
        return target

    @functools.cached_property
    def _means(self) -> Tensor:
        """The mean of a new observation at each draw."""
        return self.outputs if self.outputs.is_floating_point() else self.outputs.float()

    @property
    def mean(self) -> Tensor:
        """The mean of a new observation, or without a likelihood of the model's output."""
        return self._like_means(self._summary("mean"))

    def _like_means(self, values: Tensor) -> Tensor:
        return self._like_targets(values)

    @property
    def model_std(self) -> Tensor:
        """How much the draws disagree about the mean. More data would shrink it."""
        return self._like_means(self._summary("model_std"))

    @property
    def noise_std(self) -> Tensor:
        """The spread that would remain if the weights were known. More data would not shrink it."""
        raise self._needs_likelihood()

    @property
    def std(self) -> Tensor:
        """The spread of a new observation: both kinds of uncertainty together."""
        return torch.hypot(self.model_std, self.noise_std)

    def _of_classes(self, name: str) -> Tensor:
        """A summary that only labels have. In "classes", their probabilities go last."""
        raise ObjectiveError(f"{self._loss!r} predicts no classes. Use `mean` and `model_std`.")

    @property
    def probs(self) -> Tensor:
        """Each class's probability, with the classes last. For yes-or-no labels, that of a 1."""
        return self._of_classes("classes")

    @property
    def labels(self) -> Tensor:
        """The most probable label of each row."""
        return self._like_targets(self._of_classes("classes").argmax(-1))

    @property
    def entropy(self) -> Tensor:
        """All the uncertainty about each label, in nats."""
        return self._like_targets(torch.special.entr(self._of_classes("classes")).sum(-1))

    @property
    def noise_entropy(self) -> Tensor:
        """The entropy that would remain if the weights were known."""
        return self._like_targets(self._of_classes("noise_entropy"))

    @property
    def model_entropy(self) -> Tensor:
        """The entropy due to the weights: their mutual information with the label."""
        return (self.entropy - self.noise_entropy).clamp(min=0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`.

        For counts it includes both ends, and holds at least that probability. After `calibrate` it
        is conformal, and holds that probability even if the model is wrong.
        """
        if self._calibrated is None:
            return self._own_interval(level)
        band, like = self._band, self._tiles.example
        low, high = band.interval(self._calibrated.thresholds(level, band.centre.shape))
        dtype = like.dtype if like.is_floating_point() else torch.float32
        return low.to(like.device, dtype), high.to(like.device, dtype)

    def _own_interval(self, level: float) -> tuple[Tensor, Tensor]:
        tail = (1 - number("level", level, above=0, below=1)) / 2
        low, high = self._quantiles(tail, 1 - tail)
        return low, high

    def sets(self, level: float = 0.9) -> Tensor:
        """Which classes are in a set that holds the label with probability `level`, classes last.

        After `calibrate` it is conformal, and may be empty. Before, it is the fewest classes whose
        probabilities add up to `level`. A yes-or-no label has two classes, 0 and 1.
        """
        probs = self._class_probs_like_targets()
        if self._calibrated is None:
            ranked, order = probs.sort(-1, descending=True)
            is_needed = ranked.cumsum(-1) - ranked < number("level", level, above=0, below=1)
            return torch.empty_like(is_needed).scatter_(-1, order, is_needed)
        thresholds = self._calibrated.thresholds(level, probs.shape[:-1], probs.shape[-1])
        return (class_scores(probs) <= thresholds).to(probs.device)

    def _class_probs_like_targets(self) -> Tensor:
        """The probabilities of each label's classes. A label for each row gives two axes."""
        probs = self._of_classes("classes")
        if probs.shape == self.probs.shape:
            return probs
        return probs.view(*self.probs.shape, -1)

    def with_calibration(self, rows: CalibratedRows | None) -> Self:
        """Returns this prediction, with its intervals and sets made conformal by any `rows`."""
        self._calibrated = rows
        return self

    def held_out(self, y: Any) -> HeldOut:
        """The conformal scores of these rows' targets, from which a calibration is made."""
        band, target = self._band, as_scores(self._target(y))
        if not same_when_squeezed(target.shape, band.centre.shape):
            raise DataError(
                f"y has shape {tuple(target.shape)}, and the mean {tuple(band.centre.shape)}. "
                "Intervals need one output for each target."
            )
        return HeldOut(band.scores(target.reshape(band.centre.shape)).reshape(len(target), -1))

    @functools.cached_property
    def _band(self) -> Band:
        """What a calibration stretches. Nothing is known of the noise, so all rows' are alike."""
        mean = self.mean
        return Band(
            as_scores(mean), *as_scores(torch.tensor([1, 1, -math.inf, math.inf], device="cpu"))
        )

    def quantile(self, probability: float) -> Tensor:
        """The least value that a new observation is at or below with this probability."""
        return self._quantiles(probability)[0]

    def _quantiles(self, *probabilities: float) -> list[Tensor]:
        raise self._needs_likelihood()

    def log_prob(self, y: Any) -> Tensor:
        """The log-density of each row's target, under the mixture over draws."""
        raise self._needs_likelihood()

    def sample(self, samples: int = 1, *, seed: int | None = None) -> Tensor:
        """New observations, along a new first axis. The rows of one sample share their weights."""
        raise self._needs_likelihood()

    def scores(self, y: Any, level: float, full: bool = False) -> dict[str, Tensor]:
        """What each row or target adds to the metrics."""
        scores = self._own_scores(y, level)
        scores |= self._region_scores(y, level) if self._calibrated else {}
        return (self._further_scores(y, level) if full else {}) | scores

    def _further_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        """Those that may take further passes over the outputs."""
        return {}

    def _region_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        """Whether each target is in its interval or set, and how large that is."""
        low, high = self.interval(level)
        target = self._target(y).reshape(low.shape)
        is_covered = (low <= target) & (target <= high)
        return {"covered": is_covered.flatten(), "width": (high - low).clamp(min=0).flatten()}

    def _own_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        target = self._target(y)

        @torch.no_grad()
        def losses(part: Prediction, rows: slice) -> Tensor:
            return torch.stack([self._loss(o, target[rows], **self._learned) for o in part.outputs])

        return self._over_draws({"loss": (RunningMean, losses)})

    def metrics(self, y: Any, level: float = 0.9, *, full: bool = False) -> dict[str, float]:
        """NLL, with accuracy and calibration error or with RMSE and the coverage at `level`.

        A loss that is not a likelihood gives its mean. `full` adds the Brier score, the NLL of a
        token and the area under `risk_coverage`, or else CRPS and the intervals' width.
        """
        return summarise([self.scores(y, number("level", level, above=0, below=1), full)], full)

    def risk_coverage(self, y: Any) -> tuple[Tensor, Tensor]:
        """Each share of the targets that might be kept, surest first, and the mean risk of those.

        Labels are ranked by confidence, and their risk is the error rate. Quantities are ranked by
        `std`, and theirs is the squared error.
        """
        scores = self._own_scores(y, 0.5)
        if "correct" in scores:
            return risk_coverage(-scores["confidence"], ~scores["correct"])
        if "error" not in scores:
            raise self._needs_likelihood()
        return risk_coverage(self.std.flatten(), scores["error"].square())

    def roc_curve(self, unfamiliar: "Prediction", by: str | None = None) -> tuple[Tensor, Tensor]:
        """The shares of these rows, and of `unfamiliar`'s, above each threshold of uncertainty.

        `by` names the uncertainty: by default "entropy" for labels, and otherwise "model_std". It
        may also be "model_entropy" or "std". A row with several targets has their mean.
        """
        by = by or ("entropy" if self._has_labels else "model_std")
        if by not in _UNCERTAINTIES:
            raise ObjectiveError(f"by must be one of {_UNCERTAINTIES}, not {by!r}.")
        if not isinstance(unfamiliar, Prediction):
            raise DataError("Give the unfamiliar rows as a prediction: posterior.predict(x).")
        uncertainties = (getattr(each, by) for each in (self, unfamiliar))
        return roc_curve(*(each.reshape(len(each), -1).mean(1) for each in uncertainties))

    def auroc(self, unfamiliar: "Prediction", by: str | None = None) -> float:
        """The area under `roc_curve`: the chance that an `unfamiliar` row is the less certain."""
        false, true = self.roc_curve(unfamiliar, by)
        return float(torch.trapezoid(true, false))

    @property
    def _has_labels(self) -> bool:
        return False

    def _needs_likelihood(self) -> ObjectiveError:
        return ObjectiveError(
            f"{self._loss!r} is not a likelihood, so nothing is known of the observations' noise. "
            "Use `mean`, `model_std` and `outputs`, or fit with a likelihood."
        )

    def __repr__(self) -> str:
        return f"Prediction({self._tiles.rows} rows, {self._tiles.draws} draws, {self._loss!r})"
