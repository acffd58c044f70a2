"""Predictions under a likelihood: of classes, of yes-or-no labels, and of numbers.

Each is the even mixture over S draws of the likelihood's distributions:

    p(y | x) = (1 / S) sum_s p(y | f(x; w_s))
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from priorwise._util.checks import count, number
from priorwise._util.devices import widest_dtype
from priorwise._util.randomness import forked_rng
from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.distributions import support_of
from priorwise.objective.losses import Likelihood, Loss, Tokens
from priorwise.objective.losses.implied import implied_likelihood
from priorwise.objective.losses.loss import per_row
from priorwise.posterior.conformal import Band, HeldOut, class_scores
from priorwise.posterior.outputs import Outputs
from priorwise.posterior.prediction.averages import RunningLogMean, RunningMean
from priorwise.posterior.prediction.base import Prediction, Summaries, UndefinedSummary
from priorwise.posterior.prediction.crps import crps
from priorwise.posterior.prediction.inversion import by_bisection, by_secants
from priorwise.posterior.prediction.nodes import safe_sqrt
from priorwise.posterior.sampler import seed_or_any

_MOST_SAMPLED_OUTPUTS = 2**22
_BAND_TAIL = 0.05
_FAR_TAIL = 1e-5  # a float32 cdf rounds it by about 1%


def prediction(
    outputs: Tensor | Outputs, loss: Loss, learned: Mapping[str, Tensor], target_axes: int
) -> Prediction:
    """The kind of prediction that the loss supports, for outputs by draw and row."""
    example = outputs[0] if isinstance(outputs, Tensor) else outputs.example
    return prediction_type(example, loss, learned)(outputs, loss, learned, target_axes)


def prediction_type(example: Tensor, loss: Loss, learned: Mapping[str, Tensor]) -> type[Prediction]:
    """That kind, from one draw's output."""
    likelihood = loss.likelihood
    if likelihood is None:
        return OwnLossPrediction
    distribution = likelihood.distribution(example, **learned)
    if not distribution.batch_shape:
        raise DataError(
            f"The model's output has shape {tuple(example.shape)}, with no axis for the rows. "
            "Give a single example as x[None]."
        )
    if isinstance(distribution, Bernoulli):
        return BinaryPrediction
    if isinstance(likelihood, Tokens):
        return TokenPrediction
    if likelihood.predicts_labels or isinstance(distribution, Categorical):
        return ClassPrediction
    return RegressionPrediction


class MixturePrediction(Prediction):
    """A prediction under a likelihood, which also has densities and can sample observations."""

    @property
    def _likelihood(self) -> Likelihood:
        return cast(Likelihood, self._loss.likelihood)

    def _distribution_at(self, outputs: Tensor) -> Distribution:
        # Draws pose as rows, so a likelihood needs no notion of them.
        return self._likelihood.distribution(outputs.flatten(0, 1), **self._learned)

    @functools.cached_property
    def _distribution(self) -> Any:
        return self._distribution_at(self.outputs)

    def _by_draw(self, values: Tensor) -> Tensor:
        """Splits the distribution's first axis back into draws and rows."""
        return values.unflatten(0, self.outputs.shape[:2])

    def _for_each_draw(self, values: Tensor) -> Tensor:
        """Repeats values by row, to match the distribution's first axis."""
        return values.expand(len(self.outputs), *values.shape).flatten(0, 1)

    def _observed(self, target: Tensor) -> Tensor:
        """The targets in the shape and type that the likelihood takes."""
        example = self._tiles.example
        outputs = example[:1].expand(len(target), *example.shape[1:])
        return self._likelihood.read(outputs, target, **self._learned)[1]

    @property
    def noise_std(self) -> Tensor:
        return self._like_means(safe_sqrt(self._summary("noise_variance")))

    def log_prob(self, y: Any) -> Tensor:
        return self._over_draws(self._log_probs(self._target(y)))["log_prob"]

    def _log_probs(self, target: Tensor) -> Summaries:
        def each(part: MixturePrediction, rows: slice) -> Tensor:
            observed = part._for_each_draw(self._observed(target[rows]))
            densities = self._likelihood.log_densities(part._distribution, observed)
            return part._by_draw(per_row(densities))

        return {"log_prob": (RunningLogMean, each)}

    def _to_score(self, target: Tensor) -> Summaries:
        """The summaries that `_target_scores` needs."""
        return {}

    def _target_scores(
        self, found: dict[str, Tensor], observed: Tensor, level: float
    ) -> dict[str, Tensor]:
        """What each target adds to the metrics, in the shape of `observed`."""
        return {}

    def _own_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        target, pieces = self._target(y), []
        for rows, found in self._by_rows({**self._log_probs(target), **self._to_score(target)}):
            observed = self._observed(target[rows])
            counted = self._likelihood.counted(observed)
            if counted is None:
                counted = torch.ones_like(observed, dtype=torch.bool)
            scores = self._target_scores(found, observed, level)
            pieces.append({"log_prob": found["log_prob"][per_row(counted) > 0]})
            pieces[-1] |= {name: each[counted] for name, each in scores.items()}
        names = [name for name in pieces[0] if all(name in piece for piece in pieces)]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in names}

    def sample(self, samples: int = 1, *, seed: int | None = None) -> Tensor:
        samples, seed = count("samples", samples), seed_or_any(seed)
        with forked_rng(seed, self._tiles.example.device):  # distributions take no generator
            return self._sample_at(torch.randint(self._tiles.draws, (samples,), device="cpu"))

    def _sample_at(self, draws: Tensor) -> Tensor:
        """One new observation of every row for each of these draws."""
        result = None
        for tile in self._tiles.joint():
            inside = ((draws >= tile.draws.start) & (draws < tile.draws.stop)).nonzero().flatten()
            most = max(1, _MOST_SAMPLED_OUTPUTS // max(1, tile.outputs[0].numel()))
            for places in inside.split(most) if len(inside) else ():
                chosen = tile.outputs[draws[places] - tile.draws.start]
                values = self._like_targets(self._distribution_at(chosen).sample())
                if result is None:
                    result = values.new_empty(len(draws), self._tiles.rows, *values.shape[1:])
                result[places, tile.rows] = values.unflatten(0, chosen.shape[:2])
        return cast(Tensor, result)


class ClassPrediction(MixturePrediction):
    """A prediction of one class among several. Moments are of each class's indicator."""

    _SUMMARIES: ClassVar[Summaries] = {
        **MixturePrediction._SUMMARIES,
        "noise_variance": (RunningMean, lambda part, _: part._means * (1 - part._means)),
        "noise_entropy": (
            RunningMean,
            lambda part, _: torch.special.entr(part._class_probs).sum(-1),
        ),
    }
    _CLASSES: ClassVar[str] = "mean"  # the summary that has each class's probability
    _BRIER_SHARE: ClassVar[float] = 1.0

    @functools.cached_property
    def _means(self) -> Tensor:
        by_class = self.outputs.movedim(-1, 0)
        if self._likelihood.is_softmax and by_class.is_contiguous():  # as a marginal's nodes are
            return by_class.softmax(0).movedim(0, -1)
        distribution = self._distribution
        if type(distribution) is not Categorical or "probs" in vars(distribution):
            return self._by_draw(distribution.probs)
        # Its logits are normalised already, and torch's softmax is slow for a few classes.
        probs = distribution.logits.exp()
        return self._by_draw(probs / probs.sum(-1, keepdim=True))

    def _like_means(self, values: Tensor) -> Tensor:
        return values

    @property
    def _class_probs(self) -> Tensor:
        """Each class's probability, by draw and with the classes last."""
        return self._means

    def _of_classes(self, name: str) -> Tensor:
        return self._summary(self._CLASSES if name == "classes" else name)

    def _quantiles(self, *probabilities: float) -> list[Tensor]:
        raise ObjectiveError("Classes have no order, so no intervals. Use `probs` or `sets`.")

    def _to_score(self, target: Tensor) -> Summaries:
        return {"classes": self._SUMMARIES[self._CLASSES]}

    def _target_scores(
        self, found: dict[str, Tensor], observed: Tensor, level: float
    ) -> dict[str, Tensor]:
        confidence, labels = found["classes"].max(-1)
        return {"confidence": confidence, "correct": labels == observed}

    def _further_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        probs = self._of_classes("classes")
        chosen, _, counted = self._at_labels(probs, y)
        brier = (probs.square().sum(-1).view_as(chosen) - 2 * chosen + 1).clamp(min=0)
        scores = {"brier": self._BRIER_SHARE * brier[counted]}
        if counted.shape[1] > 1:
            scores["nll_per_token"] = (
                -chosen[counted].clamp(min=torch.finfo(probs.dtype).tiny).log()
            )
        return scores

    @property
    def _has_labels(self) -> bool:
        return True

    def _at_labels(self, values: Tensor, y: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Of values for each class, each label's own, with the labels and which are not padding."""
        observed = self._observed(self._target(y))
        counted = self._likelihood.counted(observed)
        counted = torch.ones_like(observed, dtype=torch.bool) if counted is None else counted
        labels = observed.long().where(counted, 0).reshape(len(values), -1).to(values.device)
        chosen = values.reshape(*labels.shape, -1).gather(-1, labels[..., None])[..., 0]
        return chosen, labels, counted.reshape(labels.shape).to(values.device)

    def held_out(self, y: Any) -> HeldOut:
        scores, labels, counted = self._at_labels(class_scores(self._of_classes("classes")), y)
        return HeldOut(scores.where(counted, math.nan), labels)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        return self._own_interval(level)  # which refuses, calibrated or not

    def _region_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        sets = self.sets(level)
        covered, _, counted = self._at_labels(sets, y)
        return {"covered": covered[counted], "set_size": sets.sum(-1).view_as(counted)[counted]}


class TokenPrediction(ClassPrediction):
    """A language model's prediction. Its metrics, the NLL among them, are means over tokens."""

    def _to_score(self, target: Tensor) -> Summaries:
        def each(part: TokenPrediction, rows: slice) -> Tensor:
            observed = part._for_each_draw(self._observed(target[rows]))
            return part._by_draw(self._likelihood.log_densities(part._distribution, observed))

        return {**super()._to_score(target), "tokens": (RunningLogMean, each)}

    def _target_scores(
        self, found: dict[str, Tensor], observed: Tensor, level: float
    ) -> dict[str, Tensor]:
        by_token = {"log_prob": found["tokens"], "nll_per_token": -found["tokens"]}
        return super()._target_scores(found, observed, level) | by_token


class BinaryPrediction(ClassPrediction):
    """A prediction of yes-or-no labels. `probs` is that of a 1, in the targets' shape."""

    _SUMMARIES: ClassVar[Summaries] = {
        **ClassPrediction._SUMMARIES,
        "classes": (RunningMean, lambda part, _: part._class_probs),
    }
    _CLASSES = "classes"
    _BRIER_SHARE = 0.5  # by convention it counts the error of one class, and not of both

    def _like_means(self, values: Tensor) -> Tensor:
        return self._like_targets(values)

    @functools.cached_property
    def _class_probs(self) -> Tensor:
        logits = self._by_draw(self._distribution.logits)
        return torch.stack([-logits, logits], -1).sigmoid()

    @property
    def probs(self) -> Tensor:
        return self.mean


class RegressionPrediction(MixturePrediction):
    """A prediction of real numbers or counts. Moments and quantiles are marginal, by output."""

    _SUMMARIES: ClassVar[Summaries] = {
        **MixturePrediction._SUMMARIES,
        "noise_variance": (RunningMean, lambda part, _: part._moment("variance")),
    }

    def _moment(self, name: str) -> Tensor:
        try:
            values = getattr(self._distribution, name)
        except NotImplementedError:
            raise self._unknown(f"a {name}", "Estimate it from `sample`") from None
        if values.isnan().any() and not self.outputs.isnan().any():
            raise self._unknown(f"a {name}", "Use `quantile(0.5)` and `interval`")
        return self._by_draw(values)

    def _unknown(self, what: str, remedy: str) -> UndefinedSummary:
        return UndefinedSummary(
            f"{type(self._distribution).__name__} does not define {what}. {remedy}."
        )

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._moment("mean")

    def _cdfs(self, values: Tensor) -> Tensor:
        """Each draw's cdf at one value for each target."""
        try:
            each = self._likelihood.cdf(self._distribution, self._for_each_draw(values))
        except NotImplementedError:
            remedy = "Use the quantiles of `sample(4000)`, or define `cdf` on a Likelihood"
            raise self._unknown("a cdf, so it has no exact intervals", remedy) from None
        return self._by_draw(each)

    @torch.no_grad()
    def _quantiles(self, *probabilities: float) -> list[Tensor]:
        wanted = [number("probability", each, above=0, below=1) for each in probabilities]
        is_far = min(min(wanted), 1 - max(wanted)) < _FAR_TAIL
        parts = map(self._wide_part if is_far else self._part, self._tiles.strips())
        found = [[part._quantile(probability) for probability in wanted] for part in parts]
        joined = (torch.cat(pieces).to(self._tiles.example) for pieces in zip(*found, strict=True))
        return [*map(self._like_targets, joined)]

    def _wide_part(self, outputs: Tensor) -> "RegressionPrediction":
        """A part in float64, where the device has it."""
        dtype = widest_dtype(outputs)
        learned = {name: value.to(dtype) for name, value in self._learned.items()}
        return RegressionPrediction(outputs.to(dtype), self._loss, learned, self._target_axes)

    def _cdf(self, values: Tensor) -> Tensor:
        return self._cdfs(values).mean(0)

    def _quantile(self, probability: float) -> Tensor:
        """A part's quantile: by secants where the cdf is smooth, and otherwise by bisection."""
        shape = self._distribution.batch_shape + self._distribution.event_shape
        values = self.outputs.new_empty(self.outputs.shape[1], *shape[1:])
        unsolved = torch.ones(len(values), dtype=torch.bool, device=values.device)
        is_whole = support_of(self._distribution).is_discrete
        with contextlib.suppress(UndefinedSummary):
            if not is_whole:
                sd = self._summary("model_std").hypot(self._summary("noise_variance").sqrt())
                if sd.isfinite().all():
                    values, solved = by_secants(self._cdf, probability, self._summary("mean"), sd)
                    unsolved = ~solved.reshape(len(solved), -1).all(1)
        if unsolved.any():
            rest = self._part(self.outputs[:, unsolved])
            values[unsolved] = by_bisection(rest._cdf, probability, values[unsolved], is_whole)
        return values

    @functools.cached_property
    def _support(self) -> Any:
        return support_of(self._distribution_at(self._tiles.example[None]))

    def _ends(self) -> tuple[Any, Any]:
        """The least and the most that a target can be. Bounds that vary by row are left out."""
        low, high = (getattr(self._support, f"{end}_bound", None) for end in ("lower", "upper"))
        return (
            low if isinstance(low, int | float) else -math.inf,
            high if isinstance(high, int | float) else math.inf,
        )

    @functools.cached_property
    def _band(self) -> Band:
        try:
            low, centre, high = self._quantiles(_BAND_TAIL, 0.5, 1 - _BAND_TAIL)
        except UndefinedSummary:
            centre, spread = self.mean, self.std.nan_to_num(posinf=1.0)
            low, high = centre - spread, centre + spread
        return Band.of(low, centre, high, self._ends(), self._support.is_discrete)

    def _cdf_parts(self) -> Iterator["RegressionPrediction"]:
        """Parts with all the draws of a few rows each, whose cdfs are this prediction's."""
        return map(self._part, self._tiles.strips())

    @torch.no_grad()
    def _further_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        try:
            low, high = self._own_interval(level)
        except UndefinedSummary:
            return {}
        observed, found, done = self._observed(self._target(y)), [], 0
        columns = [
            observed,
            *(each.reshape(observed.shape).to(observed) for each in self._band[:3]),
        ]
        for part in self._cdf_parts():
            rows = slice(done, done := done + part.outputs.shape[1])
            target, centre, below, above = (each[rows] for each in columns)
            found.append(crps(part._cdf, target, centre, below, above, self._band.whole).flatten())
        return {"width": (high - low).flatten(), "crps": torch.cat(found)}

    def _to_score(self, target: Tensor) -> Summaries:
        def cdfs(part: RegressionPrediction, rows: slice) -> Tensor:
            """P(Y < y) and P(Y <= y) for each target y, along a last axis."""
            observed = self._observed(target[rows])
            up_to = part._cdfs(observed)
            discrete = support_of(part._distribution).is_discrete
            return torch.stack([part._cdfs(observed - 1) if discrete else up_to, up_to], -1)

        if not self._likelihood.targets_are_values:
            return {}
        return {"mean": self._SUMMARIES["mean"], "cdfs": (RunningMean, cdfs)}

    def _target_scores(
        self, found: dict[str, Tensor], observed: Tensor, level: float
    ) -> dict[str, Tensor]:
        scores, tail = {}, (1 - level) / 2
        if "mean" in found:
            scores["error"] = observed - found["mean"]
        if "cdfs" in found:
            below, up_to = found["cdfs"].unbind(-1)
            scores["covered"] = (up_to >= tail) & (below < 1 - tail)
        return scores


class OwnLossPrediction(Prediction):
    """A prediction under a loss that has no likelihood. Its moments are of the raw outputs.

    If the loss reads those as logits, it also has all that their softmax or sigmoid gives.
    """

    @functools.cached_property
    def _as_labels(self) -> Prediction | None:
        example, axes = self._tiles.example, self._target_axes
        found = implied_likelihood(self._loss, self._learned, example, axes)
        return prediction(self._tiles, found, {}, axes) if found else None

    @property
    def _has_labels(self) -> bool:
        return self._as_labels is not None

    def _of_classes(self, name: str) -> Tensor:
        return self._as_labels._of_classes(name) if self._as_labels else super()._of_classes(name)

    @property
    def probs(self) -> Tensor:
        return self._as_labels.probs if self._as_labels else super().probs

    def held_out(self, y: Any) -> HeldOut:
        return self._as_labels.held_out(y) if self._as_labels else super().held_out(y)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        return self._as_labels.interval(level) if self._as_labels else super().interval(level)

    def _region_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        if self._as_labels and self._calibrated:
            return self._as_labels.with_calibration(self._calibrated)._region_scores(y, level)
        return super()._region_scores(y, level)

    def _further_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        return (
            self._as_labels._further_scores(y, level)
            if self._as_labels
            else super()._further_scores(y, level)
        )

    def _own_scores(self, y: Any, level: float) -> dict[str, Tensor]:
        scores = super()._own_scores(y, level)
        with contextlib.suppress(DataError):  # the loss may take soft labels, or padding
            scores |= self._as_labels._own_scores(y, level) if self._as_labels else {}
        return scores
