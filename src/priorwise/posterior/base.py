"""`BasePosterior`: all that a fitted posterior does without training, compression or plots."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from priorwise._util.checks import count, number
from priorwise.data.batches import Batch, check_columns
from priorwise.data.order import unshuffled
from priorwise.data.sources import Convert, DataSource, Reading, as_source
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.language import with_few_logits
from priorwise.models.replica import count_rows, refresh, replicate, reset_to_eval
from priorwise.models.statistical.new_groups import extended, lengths_needed
from priorwise.models.units import Units
from priorwise.objective.block import Block
from priorwise.objective.families import Sampled
from priorwise.objective.priors import Prior
from priorwise.objective.priors.per_parameter import FittedPrior
from priorwise.posterior import files, moments
from priorwise.posterior.arviz import to_arviz
from priorwise.posterior.conformal import BY_CLASS, CalibratedRows, Calibration
from priorwise.posterior.contents import LOSS_PREFIX, Contents, Epoch
from priorwise.posterior.diagnostics import Diagnostics
from priorwise.posterior.export import Ensemble, plain_copy
from priorwise.posterior.generation import Generation, generate
from priorwise.posterior.grouping import as_rule, by_batch, group_names, groups_by_rule
from priorwise.posterior.metrics import summarise, validation_scores
from priorwise.posterior.outputs import RepeatableBatches
from priorwise.posterior.prediction import Prediction
from priorwise.posterior.predictor import Predictor, predict
from priorwise.posterior.sampler import as_seed, draw_weights, seed_or_any
from priorwise.posterior.summary import Summary, readable, summary
from priorwise.posterior.units import (
    EarlierPosterior,
    covariance,
    folded_blocks,
    stds,
    unlinearised,
    unwidened,
)

_BATCH_SIZE = 1024
_NEW_GROUP_DRAWS = 4_096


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

    @functools.cached_property
    def diagnostics(self) -> Diagnostics | None:
        """Whether a sampler's chains or Langevin particles have mixed. None for any other."""
        is_independent = self.record.method and self.record.divergent is None
        chains = {} if is_independent else self._chains()
        return Diagnostics.of(readable(chains), self.record.divergent) if chains else None

    def _chains(self) -> dict[str, Tensor]:
        """The draws that it holds, as (chain, draw, ...), with those of the loss's parameters."""
        q = self.blocks[0]
        held = self.units.weights(q.split(q.extras["draws"])) if "draws" in q.extras else {}
        trace = self.contents.trace
        return held | {name: trace[name] for name in sorted(trace)}  # a file keeps no other order

    def to_arviz(self, samples: int = 1000, *, data: Any = None) -> Any:
        """The draws for ArviZ: a sampler's chains, or else one of particles or `samples` draws.

        Given labelled `data`, it adds pointwise log-likelihoods and predictive draws, for LOO and
        predictive checks. A small statistical model has its own data until it is saved.
        """
        chains, batches = self._chains(), self.contents.data
        if all(name.startswith(LOSS_PREFIX) for name in chains):
            shapes = [each.shape[:2] for each in chains.values()]
            shape = shapes[0] if shapes else torch.Size([1, self._predictor.draws(samples)])
            draws = self.sample(shape.numel(), seed=0)
            chains = {name: each.unflatten(0, shape) for name, each in draws.items()} | chains
        if data is not None:
            check_columns(data, self.record.columns)
            batches = [*self.source(data).batches(_BATCH_SIZE)]
        return to_arviz(self.contents, chains, batches)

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
        blocks = [*map(unwidened, self.blocks)] if self.record.had_default_penalty else self.blocks
        return EarlierPosterior(blocks, self.units) if self.units else FittedPrior(blocks)

    def standardised(self) -> Self:
        """This posterior as it was trained: for standardised inputs and targets."""
        target, changes = self.units.target, dict[str, Any](units=Units(), calibration=None)
        if target:
            changes["loss"] = self.loss.rescaled(target.scale.squeeze().numpy())
            changes["learned"] = self.units.learned(self.learned, inverse=True)
        return type(self)(dataclasses.replace(self.contents, **changes))

    def folded(self) -> Self:
        """An approximation without `units`, whose blocks hold the user's own weights."""
        blocks = folded_blocks([*map(unlinearised, self.blocks)], self.units)
        contents = dataclasses.replace(self.contents, calibration=None)
        return type(self)(dataclasses.replace(contents, blocks=blocks, units=Units()))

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
        by: Any = None,
    ) -> Prediction:
        """Predicts from `samples` draws of the weights (by default 32), or from their means.

        By default particles are all used, and a small statistical model takes 256 draws.

        `x` is an array, a tuple or dict of arrays, a Dataset or a DataLoader, which is read without
        shuffling or dropping rows. The same `seed` gives the same draws, whichever rows are
        predicted together. A large prediction keeps only its summaries, and reads `x` again for
        anything else. If a tensor in `x` requires a gradient, means and sds are differentiable.
        After `calibrate` by groups that the inputs do not show, `by` gives each row's.
        """
        samples, rows = self._calibrated(x, self.record.inputs, by, samples, seed, mean_weights)
        source, size = self._inputs(x), count("batch_size", batch_size)
        keeps_graph = bool(source.in_memory and source.in_memory.requires_grad)
        keeps_graph = keeps_graph and torch.is_grad_enabled()
        batches = [*source.batches(size)] if keeps_graph else RepeatableBatches(source, size)
        with self._covering(source, seed).cached_model(samples, seed, mean_weights) as model:
            return predict(model, batches, keeps_graph).summarised().with_calibration(rows)

    def predict_batches(
        self,
        x: Any,
        samples: int | None = None,
        *,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
        by: Any = None,
    ) -> Iterator[Prediction]:
        """As `predict`, for one batch at a time. All of them meet the same draws."""
        samples, rows = self._calibrated(x, self.record.inputs, by, samples, seed, mean_weights)
        source = self._inputs(x)
        batches = source.batches(count("batch_size", batch_size))
        with self._covering(source, seed).cached_model(samples, seed, mean_weights) as model:
            for batch, part in by_batch(rows, batches):
                yield (
                    predict(model, [batch], batch.requires_grad).summarised().with_calibration(part)
                )

    def generate(
        self, prompts: Any, samples: int = 8, *, seed: int = 0, **options: Any
    ) -> Generation:
        """A language model's answer at each of `samples` draws, with the doubt about each token.

        Args:
            prompts: what a tokenizer returns, padded on the left for a causal model.
            seed: fixes the draws, which are those of `predict`, and any sampling of tokens.
            options: those of Hugging Face's `generate`, such as `max_new_tokens`. Unless
                `do_sample=True`, decoding is greedy, so answers differ only through the weights.
        """
        batch = self._inputs(prompts).in_memory
        if batch is None:
            raise DataError("Give one batch of prompts, as a tokenizer returns it, and no loader.")
        batch = batch.map(lambda tensor: tensor.to(self.blocks[0].mu.device))
        return generate(self._predictor.new_model(samples, as_seed(seed)), batch, options)

    def calibrate(
        self,
        data: Any,
        by: Any = None,
        *,
        joint: bool = False,
        samples: int | None = None,
        batch_size: int = _BATCH_SIZE,
    ) -> Self:
        """A copy whose `interval(level)` and `sets(level)` are conformal, at every level.

        They hold a new row's target with probability at least `level`, however wrong the model is,
        provided that the row is exchangeable with those of `data`. All else is unchanged.

        Args:
            data: labelled rows that played no part in the fit, not even as validation.
            by: gives that coverage within each group: "class", a column's name or number, a
                function of the inputs, or a group for each row. The last must be given to
                `predict` too, and so must a function after `load`.
            joint: whether all of a row's targets are covered at once, and not each on its own.
            samples: draws of the weights, which the copy then predicts with.
            batch_size: rows per pass.
        """
        check_columns(data, self.record.columns)
        data, columns = _in_order(data), self.record.columns
        is_class = (
            isinstance(by, str)
            and by == BY_CLASS
            and (self.loss.predicts_labels or by not in columns)
        )
        rule = BY_CLASS if is_class else as_rule(by, columns)
        groups = None if is_class else self._groups(data, None, by)
        source = self.source(data)
        batches = self._to_score(source, batch_size)
        with self._covering(source, 0).cached_model(samples, 0, mean_weights=False) as model:
            held_out = [predict(model, [batch]).held_out(batch.target) for batch in batches]
        found = Calibration.of(held_out, rule, groups, bool(joint))
        found = dataclasses.replace(found, samples=self._predictor.draws(samples))
        return type(self)(dataclasses.replace(self.contents, calibration=found))

    def _groups(self, data: Any, inputs: int | None, by: Any) -> list | None:
        """Each row's group, from the user's own values."""
        if (rule := as_rule(by, self.record.columns)) is None:
            return None if by is None else group_names(by)
        source = self.source(data, "the data", inputs, lambda batch, _: batch)
        return groups_by_rule(rule, source.batches(_BATCH_SIZE))

    def _calibrated(
        self, data: Any, inputs: int | None, by: Any, samples: int | None, seed: int, at_means: bool
    ) -> tuple[int | None, CalibratedRows | None]:
        """The draws to predict these rows with, and the calibration that applies to them."""
        found = self.contents.calibration
        if found is None or not found.has_groups:
            if by is not None:
                raise ObjectiveError("`by` is for a posterior from calibrate(data, by=groups).")
            if found is None:
                return samples, None
        groups = (
            self._groups(data, inputs, found.by if by is None else by) if found.has_groups else None
        )
        samples, warning = found.samples if samples is None else samples, ""
        is_redrawn = self.contents.has_spread and (seed != 0 or at_means)
        if is_redrawn or self._predictor.draws(samples) != found.samples:
            warning = (
                f"The calibration is for {found.samples} draws at seed 0, so with others its "
                "coverage is not guaranteed. Leave out `samples`, `seed` and `mean_weights`."
            )
        return samples, CalibratedRows(found, groups, warning)

    def _covering(self, source: DataSource, seed: int) -> Predictor:
        """The predictor, or one with effects for any groups in `source` that the fit never saw."""
        model = self.contents.model
        if not (lengths := lengths_needed(model, source.batches(_BATCH_SIZE))):
            return self._predictor
        draws = extended(model, self.sample(_NEW_GROUP_DRAWS, seed=0), lengths, as_seed(seed))
        known = (site for q in self.blocks for site in q.sites)
        sites = tuple(dataclasses.replace(s, shape=tuple(draws[s.name].shape[1:])) for s in known)
        flat = torch.cat([draws[site.name].reshape(1, _NEW_GROUP_DRAWS, -1) for site in sites], -1)
        blocks = [Sampled().block(sites, flat, flat)]
        return BasePosterior(dataclasses.replace(self.contents, blocks=blocks))._predictor

    def _inputs(self, x: Any) -> DataSource:
        check_columns(x, self.record.columns)
        return self.source(x, "the inputs", self.record.inputs)

    def source(
        self,
        data: Any,
        place: str = "the data",
        inputs: int | None = None,
        convert: Convert | None = None,
    ) -> DataSource:
        """The user's data as this posterior's model and loss take them. See `as_source`."""
        like, convert = self.blocks[0].mu, convert or self.units.for_prediction
        counter = functools.partial(count_rows, self.contents.model)
        reading = Reading(inputs, self.record.batching, counter, self._predictor.decodes_labels)
        return as_source(data, like, place, reading, convert=convert)

    def _to_score(self, source: DataSource, batch_size: int) -> Iterator[Batch]:
        batches = source.batches(count("batch_size", batch_size))
        return with_few_logits(batches, self.contents.model, self.loss)

    def evaluate(
        self,
        data: Any,
        samples: int | None = None,
        *,
        level: float = 0.9,
        full: bool = False,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
        by: Any = None,
    ) -> dict[str, float]:
        """`Prediction.metrics` on labelled data, which are read one batch at a time."""
        check_columns(data, self.record.columns)
        data = _in_order(data) if self.contents.calibration else data
        samples, rows = self._calibrated(data, None, by, samples, seed, mean_weights)
        source = self.source(data)
        batches = self._to_score(source, batch_size)
        level = number("level", level, above=0, below=1)
        with self._covering(source, seed).cached_model(samples, seed, mean_weights) as model:
            scores = (
                predict(model, [batch]).with_calibration(part).scores(batch.target, level, full)
                for batch, part in by_batch(rows, batches)
            )
            return summarise(scores, full)

    def row_scores(self, source: DataSource, samples: int) -> Tensor:
        """What validation minimises: each row's predictive NLL, or else its expected loss."""
        model = self._predictor.new_model(samples, seed=0)

        def scores(batch: Batch) -> Tensor:
            if model.marginal_model and self.loss.is_log_loss:
                return -predict(model, [batch]).log_prob(batch.target)

            def losses(output: Any, _: Any) -> Tensor:
                return self.loss(self.units.outputs(output), batch.target, **self.learned)

            return validation_scores(model(batch, losses), self.loss)

        return torch.cat([*map(scores, self._to_score(source, _BATCH_SIZE))])

    def save(self, path: str | os.PathLike) -> None:
        """Writes one safetensors file. An earlier file stays whole until the new one is."""
        self.check_frozen()
        files.write(path, self.contents)

    def summary(self) -> Summary:
        """The objective and a table of the parameters: a string, which also has `to_frame`."""
        return summary(self.contents, self.mean, self.std, self.diagnostics, self._chains())

    def __repr__(self) -> str:
        return str(self.summary())


def _in_order(data: Any) -> Any:
    """The data in an order that a second pass, or a group for each row, will match."""
    return unshuffled(data) if isinstance(data, DataLoader) else data


def _by_name(contents: Contents, statistic: Callable[[Block], Tensor]) -> dict[str, Tensor]:
    """A flat statistic of each block, cut into parameters and in the model's order."""
    found: dict[str, Tensor] = {}
    for q in contents.blocks:
        found |= q.split(statistic(q))
    return {name: found[name] for name, _ in contents.model.named_parameters() if name in found}


def _cloned(q: Block) -> Block:
    extras = {name: value.clone() for name, value in q.extras.items()}
    return Block(q.family, q.sites, q.mu.clone(), q.sigma.clone(), extras)
