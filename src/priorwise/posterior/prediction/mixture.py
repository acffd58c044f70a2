"""A prediction under a likelihood."""

import functools
import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from priorwise.objective.checks import count
from priorwise.objective.losses import Likelihood
from priorwise.objective.losses.base import per_row
from priorwise.posterior.prediction.base import Prediction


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

    def _observed(self, y: Any) -> Tensor:
        return self._likelihood.read(self.outputs[0], self._target(y), **self._learned)[1]

    def log_prob(self, y: Any) -> Tensor:
        return self._log_prob(self._observed(y))

    def _log_prob(self, observed: Tensor) -> Tensor:
        each = self._likelihood.log_densities(self._distribution, self._for_each_draw(observed))
        return self._by_draw(per_row(each)).logsumexp(0) - math.log(len(self.outputs))

    def _target_scores(self, observed: Tensor, level: float) -> dict[str, Tensor]:
        """What each target adds to the metrics, in the shape of `observed`."""
        return {}

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        observed = self._observed(y)
        counted = self._likelihood.counted(observed)
        counted = torch.ones_like(observed, dtype=torch.bool) if counted is None else counted
        scores = {
            name: each[counted] for name, each in self._target_scores(observed, level).items()
        }
        return {"log_prob": self._log_prob(observed)[per_row(counted) > 0], **scores}

    def sample(self, samples: int = 1, *, seed: int | None = None) -> Tensor:
        samples = count("samples", samples)
        seed = int(torch.randint(2**62, ())) if seed is None else count("seed", seed, least=0)
        device = self.outputs.device
        on_cpu = device.type == "cpu"
        # Distributions take no generator, so the global one is seeded and then put back.
        with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if not on_cpu:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            chosen = self.outputs[torch.randint(len(self.outputs), (samples,))]
            values = self._like_targets(self._distribution_at(chosen).sample())
        return values.unflatten(0, chosen.shape[:2])
