"""Predictions of real numbers and counts."""

import contextlib
import functools
from typing import ClassVar

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.formulas.tensors import widest_dtype
from priorwise.objective.distributions import support_of
from priorwise.posterior.prediction.averages import Mean
from priorwise.posterior.prediction.base import Undefined, Wanted
from priorwise.posterior.prediction.inversion import by_bisection, by_secants
from priorwise.posterior.prediction.mixture import Mixture

_FAR_TAIL = 1e-5  # a float32 cdf rounds it by about 1%


class Quantities(Mixture):
    """Each output's moments and quantiles are those of its own marginal."""

    _SUMMARIES: ClassVar[Wanted] = {
        **Mixture._SUMMARIES,
        "noise_variance": (Mean, lambda part, _: part._moment("variance")),
    }

    def _moment(self, name: str) -> Tensor:
        try:
            values = getattr(self._distribution, name)
        except NotImplementedError:
            raise self._unknown(f"a {name}", "Estimate it from `sample`") from None
        if values.isnan().any() and not self.outputs.isnan().any():
            raise self._unknown(f"a {name}", "Use `quantile(0.5)` and `interval`")
        return self._by_draw(values)

    def _unknown(self, what: str, remedy: str) -> Undefined:
        return Undefined(f"{type(self._distribution).__name__} does not define {what}. {remedy}.")

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._moment("mean")

    def _cdfs(self, values: Tensor) -> Tensor:
        try:
            each = self._likelihood.cdf(self._distribution, self._for_each_draw(values))
        except NotImplementedError:
            remedy = "Use the quantiles of `sample(4000)`, or define `cdf` on a Likelihood"
            raise self._unknown("a cdf, so it has no exact intervals", remedy) from None
        return self._by_draw(each)

    def _quantiles(self, *probabilities: float) -> list[Tensor]:
        wanted = [number("probability", each, above=0, below=1) for each in probabilities]
        is_far = min(min(wanted), 1 - max(wanted)) < _FAR_TAIL
        parts = map(self._wide_part if is_far else self._part, self._tiles.strips())
        found = [[part._quantile(probability) for probability in wanted] for part in parts]
        joined = (torch.cat(pieces).to(self._tiles.example) for pieces in zip(*found, strict=True))
        return [*map(self._like_targets, joined)]

    def _wide_part(self, outputs: Tensor) -> "Quantities":
        dtype = widest_dtype(outputs)
        learned = {name: value.to(dtype) for name, value in self._learned.items()}
        return Quantities(outputs.to(dtype), self._loss, learned, self._target_axes)

    def _cdf(self, values: Tensor) -> Tensor:
        return self._cdfs(values).mean(0)

    def _quantile(self, probability: float) -> Tensor:
        shape = self._distribution.batch_shape + self._distribution.event_shape
        values = self.outputs.new_empty(self.outputs.shape[1], *shape[1:])
        unsolved = torch.ones(len(values), dtype=torch.bool, device=values.device)
        with contextlib.suppress(Undefined):
            if not support_of(self._distribution).is_discrete:
                sd = self._summary("model_std").hypot(self._summary("noise_variance").sqrt())
                if sd.isfinite().all():
                    values, solved = by_secants(self._cdf, probability, self._summary("mean"), sd)
                    unsolved = ~solved.reshape(len(solved), -1).all(1)
        if unsolved.any():
            rest = self._part(self.outputs[:, unsolved])
            values[unsolved] = by_bisection(rest._cdf, probability, values[unsolved])
        return values

    def _to_score(self, target: Tensor) -> Wanted:
        def cdfs(part: Quantities, rows: slice) -> Tensor:
            """Below each target and up to it, along a last axis."""
            observed = self._observed(target[rows])
            up_to = part._cdfs(observed)
            discrete = support_of(part._distribution).is_discrete
            return torch.stack([part._cdfs(observed - 1) if discrete else up_to, up_to], -1)

        return {"mean": self._SUMMARIES["mean"], "cdfs": (Mean, cdfs)}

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
