"""Everything that a prediction can be asked, and the answers that need no likelihood."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from priorwise.errors import DataError, ObjectiveError
from priorwise.network.batches import as_tensor
from priorwise.objective.checks import number
from priorwise.objective.losses import Loss
from priorwise.posterior.metrics import summarise


class Prediction:
    """The model's outputs at each draw of the weights: `outputs[draw, row]`.

    This base serves a loss that is not a likelihood. It knows the model's uncertainty, but
    nothing of the observations' noise, so it gives no intervals or densities.
    """

    def __init__(
        self, outputs: Tensor, loss: Loss, learned: Mapping[str, Tensor], target_axes: int
    ) -> None:
        self.outputs, self._loss, self._learned = outputs, loss, learned
        self._target_axes = target_axes

    def _like_targets(self, values: Tensor) -> Tensor:
        """Drops or adds axes of length 1 to match the targets, so that `y - mean` is safe."""
        if values.ndim == 1:
            return values.view(-1, *[1] * (self._target_axes - 1))
        for axis in range(values.ndim - 1, 0, -1):
            values = values.squeeze(axis) if values.ndim > self._target_axes else values
        return values

    def _target(self, y: Any) -> Tensor:
        target = as_tensor(y, self.outputs.dtype).to(self.outputs.device)
        rows = self.outputs.shape[1]
        target = target.view(1) if target.ndim == 0 else target
        if len(target) != rows:
            raise DataError(
                f"y has shape {tuple(target.shape)}, but the prediction has {rows} rows. "
                "Give one target for each."
            )
        if not target.isfinite().all():
            raise DataError("y holds NaN or infinite values. Drop those rows.")
        self._loss.check_targets(self.outputs[0], target)
        return target

    @functools.cached_property
    def _means(self) -> Tensor:
        return self.outputs

    @property
    def mean(self) -> Tensor:
        return self._like_means(self._means.mean(0))

    def _like_means(self, values: Tensor) -> Tensor:
        return self._like_targets(values)

    @property
    def model_std(self) -> Tensor:
        """How much the draws disagree about the mean. More data would shrink it."""
        return self._like_means(self._means.std(0, correction=0))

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
        raise ObjectiveError(f"{self._loss!r} predicts no classes. Use `mean` and `model_std`.")

    @property
    def probs(self) -> Tensor:
        return self._class_probs.mean(0)

    @property
    def labels(self) -> Tensor:
        return self._like_targets(self._class_probs.mean(0).argmax(-1))

    @property
    def entropy(self) -> Tensor:
        """All the uncertainty about each label, in nats."""
        return self._like_targets(torch.special.entr(self._class_probs.mean(0)).sum(-1))

    @property
    def noise_entropy(self) -> Tensor:
        """The part that would remain if the weights were known."""
        return self._like_targets(torch.special.entr(self._class_probs).sum(-1).mean(0))

    @property
    def model_entropy(self) -> Tensor:
        """The part due to the weights: their mutual information with the label."""
        return (self.entropy - self.noise_entropy).clamp(min=0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`.

        For counts it includes both ends, and holds at least that probability.
        """
        tail = (1 - number("level", level, above=0, below=1)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def quantile(self, probability: float) -> Tensor:
        """The least value that a new observation is at or below with this probability."""
        raise self._needs_likelihood()

    def log_prob(self, y: Any) -> Tensor:
        """The log-density of each row's target, under the mixture over draws."""
        raise self._needs_likelihood()

    def sample(self, samples: int = 1, *, seed: int | None = None) -> Tensor:
        """New observations, along a new first axis. The rows of one sample share their weights."""
        raise self._needs_likelihood()

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        """What each row or target adds to the metrics."""
        target = self._target(y)
        with torch.no_grad():
            losses = [self._loss(output, target, **self._learned) for output in self.outputs]
        return {"loss": torch.stack(losses).mean(0)}

    def metrics(self, y: Any, level: float = 0.9) -> dict[str, float]:
        """NLL, with accuracy and calibration error or with RMSE and the coverage at `level`.

        A loss that is not a likelihood has only its own mean.
        """
        return summarise([self.scores(y, number("level", level, above=0, below=1))])

    def _needs_likelihood(self) -> ObjectiveError:
        return ObjectiveError(
            f"{self._loss!r} is not a likelihood, so nothing is known of the observations' noise. "
            "Use `mean`, `model_std` and `outputs`, or fit with a likelihood."
        )

    def __repr__(self) -> str:
        draws, rows = self.outputs.shape[:2]
        return f"Prediction({rows} rows, {draws} draws, {self._loss!r})"
