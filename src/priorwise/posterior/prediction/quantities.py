"""Predictions of real numbers and counts."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.checks import number
from priorwise.objective.losses.cdfs import support_of
from priorwise.posterior.prediction.mixture import Mixture

_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Unknown(ObjectiveError):
    """The likelihood's distribution lacks what was asked for."""


class Quantities(Mixture):
    """Each output's moments and quantiles are those of its own marginal."""

    def _moment(self, name: str) -> Tensor:
        try:
            values = getattr(self._distribution, name)
        except NotImplementedError:
            raise self._unknown(f"a {name}", "Estimate it from `sample`") from None
        if values.isnan().any() and not self.outputs.isnan().any():
            raise self._unknown(f"a {name}", "Use `quantile(0.5)` and `interval`")
        return self._by_draw(values)

    def _unknown(self, what: str, remedy: str) -> _Unknown:
        return _Unknown(f"{type(self._distribution).__name__} does not define {what}. {remedy}.")

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._moment("mean")

    @property
    def noise_std(self) -> Tensor:
        return self._like_targets(self._moment("variance").mean(0).sqrt())

    def _cdf(self, values: Tensor) -> Tensor:
        try:
            each = self._likelihood.cdf(self._distribution, self._for_each_draw(values))
        except NotImplementedError:
            remedy = "Use the quantiles of `sample(4000)`, or define `cdf` on a Likelihood"
            raise self._unknown("a cdf, so it has no exact intervals", remedy) from None
        return self._by_draw(each).mean(0)

    def quantile(self, probability: float) -> Tensor:
        probability = number("probability", probability, above=0, below=1)
        shape = self._distribution.batch_shape + self._distribution.event_shape
        like = self.outputs.new_empty(self.outputs.shape[1], *shape[1:])
        return self._like_targets(_least(lambda values: self._cdf(values) >= probability, like))

    def _target_scores(self, observed: Tensor, level: float) -> dict[str, Tensor]:
        scores, tail = {}, (1 - level) / 2
        with contextlib.suppress(_Unknown):
            scores["error"] = observed - self._means.mean(0)
        with contextlib.suppress(_Unknown):
            up_to = self._cdf(observed)
            below = self._cdf(observed - 1) if support_of(self._distribution).is_discrete else up_to
            scores["covered"] = (up_to >= tail) & (below < 1 - tail)
        return scores


def _least(holds: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """For each element, the least float at which a rising condition holds.

    It bisects the floats' bit patterns, which sort as they do. So it needs no bracket or
    moments, takes one step per bit at any scale, and lands on a count exactly.
    """
    integer = _INTEGERS_BY_SIZE[like.element_size()]

    def as_float(rank: Tensor) -> Tensor:
        return rank.sign() * rank.abs().view(like.dtype)

    high = torch.full_like(like, torch.inf).view(integer)
    low = -high
    for _ in range(8 * like.element_size()):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # their sum could overflow
        reached = holds(as_float(middle))
        low, high = low.where(reached, middle), middle.where(reached, high)
    return as_float(high)
