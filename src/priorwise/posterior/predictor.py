"""Joins the three stages of a prediction: draws, outputs and summary."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator

from priorwise._util.checks import count
from priorwise.data.batches import Batch
from priorwise.models.frozen import FrozenParameters
from priorwise.models.language import decodes_labels
from priorwise.posterior.contents import Contents
from priorwise.posterior.moments import member_means
from priorwise.posterior.outputs import HeldOutputs, Outputs, RecomputedOutputs, SampledModel
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.posterior.prediction.marginal import MarginalOutputs, marginal_prediction
from priorwise.posterior.sampler import as_seed

_DEFAULT_DRAWS = 32
_SOLVED_DRAWS, _MOST_SOLVED_WEIGHTS = 256, 2_000  # an exact posterior's predictions are too
_MOST_CACHED_WEIGHTS = 2**23


def predict(
    model: SampledModel, batches: Iterable[Batch], differentiable: bool = False
) -> Prediction:
    """The prediction for these batches, which a large one must be able to read again.

    If `differentiable`, it keeps its graph back to their inputs.
    """
    posterior, sampler = model.posterior, model.sampler
    context = posterior.loss, posterior.learned, posterior.record.target_axes
    if marginals := model.marginal_model and model.marginal_model(batches, differentiable):
        seed = sampler.seed  # `model` is only borrowed, and goes on to other seeds

        def draw() -> Outputs:
            return _drawn(SampledModel(posterior, sampler.draws, seed), batches, differentiable)

        outputs = MarginalOutputs(marginals, posterior.loss, posterior.units, sampler.draws, draw)
        return marginal_prediction(outputs, *context)
    return prediction(_drawn(model, batches, differentiable), *context)


def _drawn(model: SampledModel, batches: Iterable[Batch], differentiable: bool) -> Outputs:
    if differentiable:
        return HeldOutputs(model.with_graph([*batches]))
    return RecomputedOutputs(model, batches).held_if_small()


class Predictor:
    """Turns a user's `samples`, `mean_weights` and `seed` into a posterior's `SampledModel`.

    Drawing is most of the cost of a few rows, so it caches the last one if its draws are small.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents, self._size = contents, sum(q.size for q in contents.blocks)
        trained = {site.name for q in contents.blocks for site in q.sites}
        self.frozen = FrozenParameters(contents.model, trained)
        self.decodes_labels = decodes_labels(contents.model)
        self._cache: dict[tuple[int, bool], SampledModel] = {}

    def draws(self, samples: int | None) -> int:
        """How many draws to make: of points each once at most, and of members equally many."""
        members = self._contents.members or 1
        wanted = None if samples is None else count("samples", samples)
        if not self._contents.has_spread:
            return min(members, wanted or members)
        is_read_closely = self._contents.record.method and self._size <= _MOST_SOLVED_WEIGHTS
        usual = _SOLVED_DRAWS if is_read_closely else _DEFAULT_DRAWS
        return members * math.ceil((wanted or usual) / members)

    def new_model(self, samples: int | None, seed: int, mean_weights: bool = False) -> SampledModel:
        """A model that is the caller's to keep."""
        self.frozen.check()
        contents, draws = self._contents, self.draws(samples)
        if mean_weights and contents.members:  # the mean of different networks is not one of them
            at_means = dataclasses.replace(contents, blocks=[*map(member_means, contents.blocks)])
            return SampledModel(at_means, contents.members, seed)
        if mean_weights or not (contents.has_spread or contents.members):
            return SampledModel(contents, None, seed)
        return SampledModel(contents, draws, seed)

    @contextlib.contextmanager
    def cached_model(
        self, samples: int | None, seed: int, mean_weights: bool
    ) -> Iterator[SampledModel]:
        """Lends a model. It is out of the cache meanwhile, so that two threads never share it."""
        key, seed = (self.draws(samples), mean_weights), as_seed(seed)
        if model := self._cache.pop(key, None):
            self.frozen.check()
        else:
            model = self.new_model(samples, seed, mean_weights)
        model.sampler.reseed(seed)
        yield model
        self._cache = {key: model} if model.sampler.held_weights <= _MOST_CACHED_WEIGHTS else {}
