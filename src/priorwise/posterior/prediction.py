"""What a posterior says about new inputs."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributions

from priorwise.errors import DataError, ObjectiveError
from priorwise.network.batches import as_tensor
from priorwise.objective.checks import number
from priorwise.objective.losses import Likelihood, Loss
from priorwise.objective.losses.base import per_row
from priorwise.posterior.metrics import summarise

_BISECTIONS = 48


class Prediction:
    """The model's outputs at each draw of the weights: `outputs[draw, row]`.

    This base serves a loss that is not a likelihood. It knows the model's uncertainty, but
    nothing of the observations' noise, so it gives no intervals or densities.
    """

    def __init__(self, outputs: Tensor, loss: Loss, target_axes: int) -> None:
        self.outputs, self._loss, self._target_axes = outputs, loss, target_axes

    def _like_targets(self, values: Tensor) -> Tensor:
        """Drops a last axis of length 1 that the targets lacked, so that `y - mean` is safe."""
        return values.squeeze(-1) if values.ndim == self._target_axes + 1 else values

    @functools.cached_property
    def _means(self) -> Tensor:
        return self.outputs

    @property
    def mean(self) -> Tensor:
        return self._like_targets(self._means.mean(0))

    @property
    def model_std(self) -> Tensor:
        """How much the draws disagree about the mean. More data would shrink it."""
        return self._like_targets(self._means.std(0, correction=0))

    @property
    def noise_std(self) -> Tensor:
        """The observations' own spread. More data would not shrink it."""
        raise self._needs_likelihood()

    @property
    def std(self) -> Tensor:
        """The spread of a new observation: both kinds of uncertainty together."""
        return torch.hypot(self.model_std, self.noise_std)

    @property
    def _class_probs(self) -> Tensor:
        """By draw, with the classes last."""
        raise ObjectiveError(f"{self._loss!r} predicts no classes. Use `mean` and `std`.")

    @property
    def probs(self) -> Tensor:
        return self._class_probs.mean(0)

    @property
    def labels(self) -> Tensor:
        return self._class_probs.mean(0).argmax(-1)

    @property
    def entropy(self) -> Tensor:
        """All the uncertainty about the label, in nats."""
        return torch.special.entr(self._class_probs.mean(0)).sum(-1)

    @property
    def noise_entropy(self) -> Tensor:
        """The part that would remain if the weights were known."""
        return torch.special.entr(self._class_probs).sum(-1).mean(0)

    @property
    def model_entropy(self) -> Tensor:
        """The part due to the weights: their mutual information with the label."""
        return (self.entropy - self.noise_entropy).clamp(min=0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`."""
        tail = (1 - number("level", level, above=0, below=1)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def quantile(self, probability: float) -> Tensor:
        raise self._needs_likelihood()

    def log_prob(self, y: Any) -> Tensor:
        """The log-density of each row's target, under the mixture over draws."""
        raise self._needs_likelihood()

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        """What each row or target adds to the metrics."""
        raise self._needs_likelihood()

    def metrics(self, y: Any, level: float = 0.9) -> dict[str, float]:
        """NLL, with accuracy and calibration error or with RMSE and the coverage at `level`."""
        return summarise([self.scores(y, number("level", level, above=0, below=1))])

    def _needs_likelihood(self) -> ObjectiveError:
        return ObjectiveError(
            f"{self._loss!r} is not a likelihood, so nothing is known of the observations' noise. "
            "Use `mean`, `model_std` and `outputs`, or fit with a likelihood."
        )

    def __repr__(self) -> str:
        draws, rows = self.outputs.shape[:2]
        return f"Prediction({rows} rows, {draws} draws, {self._loss!r})"


class Mixture(Prediction):
    """The even mixture, over draws, of a likelihood's distributions."""

    def __init__(
        self, outputs: Tensor, likelihood: Likelihood, learned: Mapping[str, Tensor], axes: int
    ) -> None:
        super().__init__(outputs, likelihood, axes)
        self._likelihood = likelihood
        # Draws pose as rows, so a likelihood needs no notion of them.
        self._distribution = likelihood.distribution(outputs.flatten(0, 1), **learned)
        self._one_draw = likelihood.distribution(outputs[0], **learned)

    def _by_draw(self, values: Tensor) -> Tensor:
        return values.unflatten(0, self.outputs.shape[:2])

    def _for_each_draw(self, values: Tensor) -> Tensor:
        return values.expand(len(self.outputs), *values.shape).flatten(0, 1)

    def _observed(self, y: Any) -> Tensor:
        target = as_tensor(y, self.outputs.dtype).to(self.outputs.device)
        if not target.isfinite().all():
            raise DataError("y holds NaN or infinite values. Drop those rows.")
        self._likelihood.check_targets(self.outputs[0], target)
        return self._likelihood.observed(self._one_draw, target)

    def log_prob(self, y: Any) -> Tensor:
        each = per_row(self._distribution.log_prob(self._for_each_draw(self._observed(y))))
        return self._by_draw(each).logsumexp(0) - math.log(len(self.outputs))


class Quantities(Mixture):
    """A prediction of real numbers."""

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._by_draw(self._distribution.mean)

    @property
    def noise_std(self) -> Tensor:
        return self._like_targets(self._by_draw(self._distribution.variance).mean(0).sqrt())

    def _cdf(self, values: Tensor) -> Tensor:
        each = self._likelihood.cdf(self._distribution, self._for_each_draw(values))
        return self._by_draw(each).mean(0)

    def quantile(self, probability: float) -> Tensor:
        probability = number("probability", probability, above=0, below=1)
        centre = self._means.mean(0)
        reach = self.std.nan_to_num(1.0, 1.0).reshape(centre.shape).clamp(min=1e-30)
        for _ in range(100):
            short = self._cdf(centre - reach) > probability
            short |= self._cdf(centre + reach) < probability
            if not short.any():
                break
            reach = torch.where(short, 2 * reach, reach)
        low, high = centre - reach, centre + reach
        for _ in range(_BISECTIONS if centre.dtype == torch.float64 else _BISECTIONS // 2):
            middle = (low + high) / 2
            below = self._cdf(middle) < probability
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return self._like_targets(high)

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        target = self._observed(y)
        return {
            "log_prob": self.log_prob(y),
            "error": (target - self._means.mean(0)).flatten(),
            "covered": ((self._cdf(target) - 0.5).abs() <= level / 2).flatten(),
        }


class Classes(Mixture):
    """A prediction of labels. `mean` and the sds describe each class's indicator."""

    _distribution: distributions.Categorical

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._by_draw(self._distribution.probs)

    @property
    def _class_probs(self) -> Tensor:
        return self._means

    @property
    def noise_std(self) -> Tensor:
        return (self._means * (1 - self._means)).mean(0).sqrt()

    def quantile(self, probability: float) -> Tensor:
        raise ObjectiveError("Classes have no order, so no intervals. Use `probs` or `entropy`.")

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        confidence, labels = self.probs.max(-1)
        return {
            "log_prob": self.log_prob(y),
            "confidence": confidence.flatten(),
            "correct": (labels == self._observed(y)).flatten(),
        }


def prediction(
    outputs: Tensor, loss: Loss, learned: Mapping[str, Tensor], target_axes: int
) -> Prediction:
    likelihood = loss.likelihood
    if likelihood is None:
        return Prediction(outputs, loss, target_axes)
    kind = Classes if likelihood.predicts_labels else Quantities
    return kind(outputs, likelihood, learned, target_axes)
