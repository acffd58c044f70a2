"""`BasePosterior`: all that a fitted posterior does without training, compression or plots."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from priorwise._util.checks import count, number
from priorwise.data.batches import Batch, check_columns
from priorwise.data.sources import DataSource, Reading, as_source
from priorwise.errors import ObjectiveError
from priorwise.models.replica import count_rows, refresh, replicate, reset_to_eval
from priorwise.models.units import Units
from priorwise.objective.block import Block
from priorwise.objective.priors import Prior
from priorwise.objective.priors.per_parameter import FittedPrior
from priorwise.posterior import files, moments
from priorwise.posterior.contents import Contents, Epoch
from priorwise.posterior.diagnostics import Diagnostics
from priorwise.posterior.export import Ensemble, plain_copy
from priorwise.posterior.metrics import summarise, validation_scores
from priorwise.posterior.outputs import RepeatableBatches
from priorwise.posterior.prediction import Prediction
from priorwise.posterior.predictor import Predictor, predict
from priorwise.posterior.sampler import as_seed, draw_weights, seed_or_any
from priorwise.posterior.summary import summary
from priorwise.posterior.units import (
    EarlierPosterior,
    covariance,
    folded_blocks,
    stds,
    unlinearised,
)

_BATCH_SIZE = 1024


class BasePosterior:
    """A distribution over a model's weights. Users hold its subclass, `priorwise.Posterior`."""

    def __init__(self, contents: Contents) -> None:
        means = _by_name(contents, moments.mean)
        model = refresh(reset_to_eval(replicate(contents.model, means)), means)
        self._hold(dataclasses.replace(contents, model=model))

    def _hold(self, contents: Contents) -> None:
        """Takes contents whose model is already a replica at the mean weights, in eval mode."""
        self.contents = contents
        self.blocks, self.loss, self.record = contents.blocks, contents.loss, contents.record
        self.learned = contents.learned  # the loss's parameters, such as `log_noise`
        self._predictor = Predictor(contents)

    @property
    def units(self) -> Units:
        """How the fit standardised its data. `blocks` alone are not in the user's units."""
        return self.contents.units

    def check_frozen(self) -> None:
        """Raises if a frozen parameter, which it shares with the user's model, has changed."""
        self._predictor.frozen.check()

    @functools.cached_property
    def mean(self) -> dict[str, Tensor]:
        """A copy of each trained parameter's mean, by its name in the model."""
        return self.units.weights(_by_name(self.contents, lambda q: moments.mean(q).clone()))

    @functools.cached_property
    def std(self) -> dict[str, Tensor]:
        """Each trained parameter's standard deviation, by its name in the model."""
        found = stds(self.blocks, self.units)
        return {name: found[name] for name in self.mean}

    @property
    def members(self) -> int | None:
        """How many particles or members it mixes, if it is an ensemble."""
        return self.contents.members

    def member(self, index: int) -> Self:
        """One member of an ensemble, with its buffers, as a separate posterior."""
        if not self.members:
            raise ObjectiveError("This posterior is no ensemble. Fit with `members` or Particles.")
        if count("index", index, least=0) >= self.members:
            raise ObjectiveError(f"The members are numbered 0 to {self.members - 1}, not {index}.")
        self.check_frozen()
        buffers = {name: each[index].clone() for name, each in self.contents.member_buffers.items()}
        model = replicate(self.contents.model, buffers)
        # Copies, so that keeping one member does not keep the memory of them all.
        blocks = [_cloned(q.member(index)) for q in self.blocks]
        record = dataclasses.replace(self.record, elbo=None)
        return type(self)(
            Contents(model, blocks, self.loss, self.learned, record, units=self.units)
        )

    @property
    def particles(self) -> dict[str, Tensor]:
        """Each parameter's values, one row per particle."""
        if not self.members or self.contents.has_spread:
            raise ObjectiveError("This posterior has no particles. For draws, use `sample`.")
        return self.units.weights(_by_name(self.contents, lambda q: q.mu.clone()))

    @property
    def diagnostics(self) -> Diagnostics | None:
        """Whether Langevin particles have mixed. None for other posteriors, and very short runs."""
        return Diagnostics.of(self.contents.trace) if self.contents.trace else None

    def to_arviz(self, samples: int = 1000) -> Any:
        """As `arviz.InferenceData`: each Langevin particle's path is a chain.

        Any other posterior gives one chain, of its particles or of `samples` draws.
        """
        try:
            import arviz
        except ImportError:
            raise ImportError("Export needs ArviZ. Install priorwise's `arviz` extra.") from None
        chains = self.contents.trace
        if not chains:
            draws = self.sample(self._predictor.draws(samples), seed=0)
            chains = {name: each[None] for name, each in draws.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "More chains")
            return arviz.from_dict(posterior={name: c.cpu().numpy() for name, c in chains.items()})

    @property
    def factor(self) -> float:
        """What the penalty was multiplied by."""
        return self.record.factor

    @property
    def history(self) -> tuple[Epoch, ...]:
        """Each epoch's training loss and validation score."""
        return self.record.history

    @property
    def elbo(self) -> float | None:
        """A Monte Carlo estimate of the lower bound on the log evidence, in nats.

        It is None unless the loss was a log-likelihood, every weight is random, and every
        penalty was a KL to a proper prior: only then is there such a bound.
        """
        return self.record.elbo

    def as_prior(self) -> Prior:
        """This posterior as a prior for more data: `penalty=pw.KL(posterior.as_prior())`."""
        if self.members:
            raise ObjectiveError(
                "An ensemble cannot be a prior. Fit one Gaussian posterior for that."
            )
        return EarlierPosterior(self.blocks, self.units) if self.units else FittedPrior(self.blocks)

    def standardised(self) -> Self:
        """This posterior as it was trained: for standardised inputs and targets."""
        target, changes = self.units.target, dict[str, Any](units=Units())
        if target:
            changes["loss"] = self.loss.rescaled(target.scale.squeeze().numpy())
            changes["learned"] = self.units.learned(self.learned, inverse=True)
        return type(self)(dataclasses.replace(self.contents, **changes))

    def folded(self) -> Self:
        """An approximation without `units`, whose blocks hold the user's own weights."""
        blocks = folded_blocks([*map(unlinearised, self.blocks)], self.units)
        return type(self)(dataclasses.replace(self.contents, blocks=blocks, units=Units()))

    def covariance(self, *names: str) -> Tensor:
        """The covariance matrix of these parameters, by default all, flattened in that order.

        A log-normal parameter takes part through its logarithm.
        """
        return covariance(self.blocks, self.units, names or tuple(self.mean))

    def sample(self, samples: int = 1, *, seed: int | None = None) -> dict[str, Tensor]:
        """Draws of each parameter, along a new first axis."""
        generator = torch.Generator(self.blocks[0].mu.device).manual_seed(seed_or_any(seed))
        members, samples = self.members or 1, count("samples", samples)
        # As evenly as the number allows, so that asking for all particles gives each once.
        turns = torch.randperm(max(samples, members), generator=generator, device=generator.device)
        return self.units.weights(draw_weights(self.blocks, turns[:samples] % members, generator))

    def mean_model(self) -> nn.Module:
        """A plain copy of the model at the mean weights, in eval mode."""
        self.check_frozen()
        means = _by_name(self.contents, moments.mean)
        if self.members and sum(mean.ndim > 1 for mean in means.values()) > 1:
            raise ObjectiveError(
                "The mean of an ensemble's weights is not a working network. Use "
                "predict(mean_weights=True), which runs each member at its own."
            )
        return self.units.attached_to(plain_copy(self.contents.model, self.units.weights(means)))

    def sample_models(self, samples: int | None = None, *, seed: int = 0) -> list[nn.Module]:
        """Plain copies of the model, in eval mode, at the draws that `predict` would use.

        For a linearised posterior each is a small module that evaluates the linearised network.
        """
        return self._predictor.new_model(samples, as_seed(seed)).copies(self.units)

    def ensemble_model(self, samples: int | None = None, *, seed: int = 0) -> nn.Module:
        """One module that runs all of `sample_models`, and stacks their outputs by draw."""
        return Ensemble(self.sample_models(samples, seed=seed)).eval()

    def predict(
        self,
        x: Any,
        samples: int | None = None,
        *,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
    ) -> Prediction:
        """Predicts from `samples` draws of the weights (32, or all particles), or from their means.

        `x` is an array, a tuple or dict of arrays, a Dataset or a DataLoader, which is read without
        shuffling or dropping rows. The same `seed` gives the same draws, whichever rows are
        predicted together. A large prediction keeps only its summaries, and reads `x` again for
        anything else. If a tensor in `x` requires a gradient, means and sds are differentiable.
        """
        source, size = self._inputs(x), count("batch_size", batch_size)
        keeps_graph = bool(source.in_memory and source.in_memory.requires_grad)
        keeps_graph = keeps_graph and torch.is_grad_enabled()
        batches = [*source.batches(size)] if keeps_graph else RepeatableBatches(source, size)
        with self._predictor.cached_model(samples, seed, mean_weights) as model:
            return predict(model, batches, keeps_graph).summarised()

    def predict_batches(
        self,
        x: Any,
        samples: int | None = None,
        *,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
    ) -> Iterator[Prediction]:
        """As `predict`, for one batch at a time. All of them meet the same draws."""
        batches = self._inputs(x).batches(count("batch_size", batch_size))
        with self._predictor.cached_model(samples, seed, mean_weights) as model:
            for batch in batches:
                yield predict(model, [batch], batch.requires_grad).summarised()

    def _inputs(self, x: Any) -> DataSource:
        check_columns(x, self.record.columns)
        return self.source(x, "the inputs", self.record.inputs)

    def source(self, data: Any, place: str = "the data", inputs: int | None = None) -> DataSource:
        """The user's data as this posterior's model and loss take them. See `as_source`."""
        like, convert = self.blocks[0].mu, self.units.for_prediction
        counter = functools.partial(count_rows, self.contents.model)
        reading = Reading(inputs, self.record.batching, counter)
        return as_source(data, like, place, reading, convert=convert)

    def evaluate(
        self,
        data: Any,
        samples: int | None = None,
        *,
        level: float = 0.9,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
    ) -> dict[str, float]:
        """`Prediction.metrics` on labelled data, which are read one batch at a time."""
        check_columns(data, self.record.columns)
        source = self.source(data)
        level = number("level", level, above=0, below=1)
        with self._predictor.cached_model(samples, seed, mean_weights) as model:
            return summarise(
                predict(model, [batch]).scores(batch.target, level)
                for batch in source.batches(count("batch_size", batch_size))
            )

    def row_scores(self, source: DataSource, samples: int) -> Tensor:
        """What validation minimises: each row's predictive NLL, or else its expected loss."""
        model = self._predictor.new_model(samples, seed=0)

        def scores(batch: Batch) -> Tensor:
            if model.marginal_model and self.loss.is_log_loss:
                return -predict(model, [batch]).log_prob(batch.target)

            def losses(output: Any, _: Any) -> Tensor:
                return self.loss(self.units.outputs(output), batch.target, **self.learned)

            return validation_scores(model(batch, losses), self.loss)

        return torch.cat([*map(scores, source.batches(_BATCH_SIZE))])

    def save(self, path: str | os.PathLike) -> None:
        """Writes one safetensors file. An earlier file stays whole until the new one is."""
        self.check_frozen()
        files.write(path, self.contents)

    def summary(self) -> str:
        """The objective and a table of the parameters, as `print` shows them."""
        return summary(self.contents, self.mean, self.std, self.diagnostics)

    __repr__ = summary


def _by_name(contents: Contents, statistic: Callable[[Block], Tensor]) -> dict[str, Tensor]:
    """A flat statistic of each block, cut into parameters and in the model's order."""
    found: dict[str, Tensor] = {}
    for q in contents.blocks:
        found |= q.split(statistic(q))
    return {name: found[name] for name, _ in contents.model.named_parameters() if name in found}


def _cloned(q: Block) -> Block:
    extras = {name: value.clone() for name, value in q.extras.items()}
    return Block(q.family, q.sites, q.mu.clone(), q.sigma.clone(), extras)
