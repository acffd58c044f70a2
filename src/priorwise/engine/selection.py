"""Keeps a posterior's history and its best state so far."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from priorwise.engine.recipe import Recipe
from priorwise.engine.snapshot import Snapshot
from priorwise.posterior.contents import Epoch

# Standard errors by which an earlier epoch must beat the last. A plain model's last is the exact
# one, and under a steered factor the earlier ones had not settled on it or seen every row.
_LUCK_IF_PLAIN, _LUCK_IF_STEERED = 4.0, 3.0


class Best:
    """`ending` is None for as long as training goes on."""

    def __init__(self, recipe: Recipe, start: Snapshot, factor: float, steered: bool) -> None:
        self._recipe = recipe
        self._luck = _LUCK_IF_PLAIN if recipe.plain else _LUCK_IF_STEERED * steered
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
        if self._luck and last and len(worse) > 1 and worse.mean() > 0:
            return bool(worse.mean() <= self._luck * worse.std() / math.sqrt(len(worse)))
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
