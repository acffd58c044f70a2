"""A prediction under a likelihood."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from priorwise._util.checks import count
from priorwise._util.randomness import forked_rng
from priorwise.objective.losses import Likelihood
from priorwise.objective.losses.base import per_row
from priorwise.posterior.prediction.averages import LogMean
from priorwise.posterior.prediction.base import Prediction, Wanted
from priorwise.posterior.seeds import seed_or_any

_MOST_SAMPLED_OUTPUTS = 2**22


class Mixture(Prediction):
    """The even mixture, over draws, of a likelihood's distributions."""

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
        return values.unflatten(0, self.outputs.shape[:2])

    def _for_each_draw(self, values: Tensor) -> Tensor:
        return values.expand(len(self.outputs), *values.shape).flatten(0, 1)

    def _observed(self, target: Tensor) -> Tensor:
        """The targets in the shape and type that the likelihood takes."""
        example = self._tiles.example
        outputs = example[:1].expand(len(target), *example.shape[1:])
        return self._likelihood.read(outputs, target, **self._learned)[1]

    @property
    def noise_std(self) -> Tensor:
        return self._like_means(self._summary("noise_variance").sqrt())

    def log_prob(self, y: Any) -> Tensor:
        return self._over_draws(self._log_probs(self._target(y)))["log_prob"]

    def _log_probs(self, target: Tensor) -> Wanted:
        def each(part: Mixture, rows: slice) -> Tensor:
            observed = part._for_each_draw(self._observed(target[rows]))
            densities = self._likelihood.log_densities(part._distribution, observed)
            return part._by_draw(per_row(densities))

        return {"log_prob": (LogMean, each)}

    def _to_score(self, target: Tensor) -> Wanted:
        """The summaries that `_target_scores` needs."""
        return {}

    def _target_scores(
        self, found: dict[str, Tensor], observed: Tensor, level: float
    ) -> dict[str, Tensor]:
        """What each target adds to the metrics, in the shape of `observed`."""
        return {}

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        target, pieces = self._target(y), []
        for rows, found in self._by_rows({**self._log_probs(target), **self._to_score(target)}):
            observed = self._observed(target[rows])
            counted = self._likelihood.counted(observed)
            counted = torch.ones_like(observed, dtype=torch.bool) if counted is None else counted
            scores = self._target_scores(found, observed, level)
            pieces.append({"log_prob": found["log_prob"][per_row(counted) > 0]})
            pieces[-1] |= {name: each[counted] for name, each in scores.items()}
        names = [name for name in pieces[0] if all(name in piece for piece in pieces)]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in names}

    def sample(self, samples: int = 1, *, seed: int | None = None) -> Tensor:
        samples, seed = count("samples", samples), seed_or_any(seed)
        with forked_rng(seed, self._tiles.example.device):  # distributions take no generator
            return self._sample_at(torch.randint(self._tiles.draws, (samples,)))

    def _sample_at(self, draws: Tensor) -> Tensor:
        """One new observation of every row for each of these draws."""
        result = None
        for tile in self._tiles:
            inside = ((draws >= tile.draws.start) & (draws < tile.draws.stop)).nonzero().flatten()
            most = max(1, _MOST_SAMPLED_OUTPUTS // max(1, tile.outputs[0].numel()))
            for places in inside.split(most) if len(inside) else ():
                chosen = tile.outputs[draws[places] - tile.draws.start]
                values = self._like_targets(self._distribution_at(chosen).sample())
                if result is None:
                    result = values.new_empty(len(draws), self._tiles.rows, *values.shape[1:])
                result[places, tile.rows] = values.unflatten(0, chosen.shape[:2])
        return cast(Tensor, result)
