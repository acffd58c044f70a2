"""Predictions of labels."""

import functools
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Categorical

from priorwise.errors import ObjectiveError
from priorwise.posterior.prediction.averages import Mean
from priorwise.posterior.prediction.base import Wanted
from priorwise.posterior.prediction.mixture import Mixture


class Classes(Mixture):
    """One label among several. `mean` and the sds describe each class's indicator."""

    _SUMMARIES: ClassVar[Wanted] = {
        **Mixture._SUMMARIES,
        "noise_variance": (Mean, lambda part, _: part._means * (1 - part._means)),
        "noise_entropy": (Mean, lambda part, _: torch.special.entr(part._class_probs).sum(-1)),
    }
    _CLASSES: ClassVar[str] = "mean"  # the summary that has each class's probability

    @functools.cached_property
    def _means(self) -> Tensor:
        distribution = self._distribution
        if type(distribution) is not Categorical or "probs" in vars(distribution):
            return self._by_draw(distribution.probs)
        # Its logits are normalised already, and torch's softmax is slow for a few classes.
        probs = distribution.logits.exp()
        return self._by_draw(probs.div_(probs.sum(-1, keepdim=True)))

    def _like_means(self, values: Tensor) -> Tensor:
        return values

    @property
    def _class_probs(self) -> Tensor:
        """By draw, with the classes last."""
        return self._means

    def _of_classes(self, name: str) -> Tensor:
        return self._summary(self._CLASSES if name == "classes" else name)

    def _quantiles(self, *probabilities: float) -> list[Tensor]:
        raise ObjectiveError("Classes have no order, so no intervals. Use `probs` or `entropy`.")

    def _to_score(self, target: Tensor) -> Wanted:
        return {"classes": self._SUMMARIES[self._CLASSES]}

    def _target_scores(
        self, found: dict[str, Tensor], observed: Tensor, level: float
    ) -> dict[str, Tensor]:
        confidence, labels = found["classes"].max(-1)
        return {"confidence": confidence, "correct": labels == observed}


class Binary(Classes):
    """Yes-or-no labels. `probs` is the probability of a 1, in the targets' shape."""

    _SUMMARIES: ClassVar[Wanted] = {
        **Classes._SUMMARIES,
        "classes": (Mean, lambda part, _: part._class_probs),
    }
    _CLASSES = "classes"

    def _like_means(self, values: Tensor) -> Tensor:
        return self._like_targets(values)

    @functools.cached_property
    def _class_probs(self) -> Tensor:
        logits = self._by_draw(self._distribution.logits)
        return torch.stack([-logits, logits], -1).sigmoid()

    @property
    def probs(self) -> Tensor:
        return self.mean
