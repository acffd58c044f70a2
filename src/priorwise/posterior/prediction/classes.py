"""Predictions of labels."""

import functools

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.posterior.prediction.mixture import Mixture


class Classes(Mixture):
    """One label among several. `mean` and the sds describe each class's indicator."""

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._by_draw(self._distribution.probs)

    def _like_means(self, values: Tensor) -> Tensor:
        return values

    @property
    def _class_probs(self) -> Tensor:
        return self._means

    @property
    def noise_std(self) -> Tensor:
        return self._like_means((self._means * (1 - self._means)).mean(0).sqrt())

    def quantile(self, probability: float) -> Tensor:
        raise ObjectiveError("Classes have no order, so no intervals. Use `probs` or `entropy`.")

    def _target_scores(self, observed: Tensor, level: float) -> dict[str, Tensor]:
        confidence, labels = self._class_probs.mean(0).max(-1)
        return {"confidence": confidence, "correct": labels == observed}


class Binary(Classes):
    """Yes-or-no labels. `probs` is the probability of a 1, in the targets' shape."""

    def _like_means(self, values: Tensor) -> Tensor:
        return self._like_targets(values)

    @functools.cached_property
    def _class_probs(self) -> Tensor:
        logits = self._by_draw(self._distribution.logits)
        return torch.stack([-logits, logits], -1).sigmoid()

    @property
    def probs(self) -> Tensor:
        return self.mean
