"""Keeps a posterior's history and its best state so far."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from priorwise.posterior.record import Epoch
from priorwise.training.recipe import Recipe
from priorwise.training.snapshot import Snapshot

_LUCK = 4.0  # standard errors


class Best:
    """`ending` is None for as long as training goes on."""

    def __init__(self, recipe: Recipe, start: Snapshot, factor: float) -> None:
        self._recipe = recipe
        self.snapshot, self.epoch, self.factor = start, 0, factor
        self.history: list[Epoch] = []
        self.ending: str | None = None
        self._scores: Tensor | None = None

    def consider(
        self, epoch: Epoch, scores: Tensor | None, factor: float, snapshot: Callable[[], Snapshot]
    ) -> None:
        self.history.append(epoch)
        if self._is_beaten(scores, last=epoch.epoch == self._recipe.epochs):
            self.snapshot, self.epoch, self.factor = snapshot(), epoch.epoch, factor
            self._scores = scores

    def _is_beaten(self, scores: Tensor | None, last: bool) -> bool:
        # Picking among a sampler's states would change the distribution that they follow.
        if scores is None or self._scores is None or self._recipe.sampled_weights:
            return True
        worse = (scores - self._scores.to(scores).nan_to_num(math.inf, math.inf)).double()
        if self._recipe.plain and last and len(worse) > 1:
            # The search's noisy states can score better by luck, and the last one is exact.
            return bool(
                worse.mean() <= _LUCK * worse.std() / math.sqrt(len(worse)) or worse.mean() <= 0
            )
        return bool(worse.mean() <= 0)

    def state(self) -> dict[str, Any]:
        return {
            "snapshot": self.snapshot.state(),
            "history": [*map(list, self.history)],
            "facts": [self.epoch, self.factor, self.ending, self._scores],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.snapshot = self.snapshot.restored(state["snapshot"])
        self.history = [Epoch(*epoch) for epoch in state["history"]]
        self.epoch, self.factor, self.ending, self._scores = state["facts"]
