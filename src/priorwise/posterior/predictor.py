"""From batches of inputs to predictions."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from priorwise._util.checks import count
from priorwise.data.batches import Batch
from priorwise.objective.losses.base import single_tensor
from priorwise.posterior import mixture
from priorwise.posterior.contents import Contents
from priorwise.posterior.draws import Draws
from priorwise.posterior.outputs import outputs_of
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.posterior.seeds import as_seed

_SAMPLES = 32


class Predictor:
    """Drawing is most of the cost of a few rows, so it keeps its last draws if they are small."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._kept: dict[tuple[int, bool], Draws] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def count(self, samples: int | None) -> int:
        """Points are each used once at most, and members with a spread equally often."""
        members = self._contents.members or 1
        wanted = None if samples is None else count("samples", samples)
        if not self._contents.has_spread:
            return min(members, wanted or members)
        return members * math.ceil((wanted or _SAMPLES) / members)

    def draws(self, samples: int | None, seed: int, mean_weights: bool = False) -> Draws:
        contents, wanted = self._contents, self.count(samples)
        if mean_weights and contents.members:  # the mean of different networks is not one of them
            means = [mixture.member_means(q) for q in contents.blocks]
            return Draws(dataclasses.replace(contents, blocks=means), contents.members, seed)
        single = mean_weights or not (contents.has_spread or contents.members)
        return Draws(contents, None if single else wanted, seed)

    @contextlib.contextmanager
    def predicting(
        self, samples: int | None, mean_weights: bool, seed: int
    ) -> Iterator[Callable[[Iterable[Batch]], Prediction]]:
        """A function of batches, whose every call meets the same draws."""
        key, seed = (self.count(samples), mean_weights), as_seed(seed)
        again = functools.partial(self.draws, samples, seed, mean_weights)
        # Taken out while in use, so that two threads never share them.
        draws = self._kept.pop(key, None) or again()
        draws.reseed(seed)
        yield functools.partial(self._predict, draws, again)
        self._kept = {key: draws} if draws.is_small else {}

    def _predict(
        self, draws: Draws, again: Callable[[], Draws], batches: Iterable[Batch]
    ) -> Prediction:
        own = self._contents
        by_row = own.loss.likelihood is not None  # a plain function may read any shape
        outputs = outputs_of(batches, draws, again, self._output, by_row)
        return prediction(outputs, own.loss, own.learned, own.record.target_axes)

    def _output(self, output: Any, others: dict[str, Tensor]) -> Tensor:
        return single_tensor(output, self._contents.loss)
