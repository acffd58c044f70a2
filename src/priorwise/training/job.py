"""From a model, data and a user's choices to a step that is ready to run."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.errors import ObjectiveError
from priorwise.network.batches import Batch
from priorwise.network.padding import Padding
from priorwise.network.probe import probe
from priorwise.network.replica import aliases, replicate, trainable
from priorwise.network.sources import Source
from priorwise.objective.block import Site
from priorwise.objective.families import Particles
from priorwise.objective.losses.choice import as_loss, default_loss
from priorwise.objective.losses.location_scale import LocationScale
from priorwise.posterior import Posterior
from priorwise.posterior.contents import Contents
from priorwise.posterior.record import Record
from priorwise.training import recipe
from priorwise.training.choices import Choices
from priorwise.training.parts import Part, split_into_parts, unpenalised
from priorwise.training.scatter import scattered
from priorwise.training.sites import sites_of
from priorwise.training.step import LEARNED, Step


class Job:
    """Everything that can be refused is refused here, before any training."""

    def __init__(self, model: nn.Module, data: Source, choices: Choices) -> None:
        self.data, self.model, self.seed = data, _in_training_mode(model), choices.seed
        self.weights: dict[str, Any] = dict(trainable(model))
        self.first = next(data.batches(choices.batch_size or recipe.BATCH_SIZE, shuffle=True))
        trial = probe(model, self.first)
        self._output, self._depth, self._padding = trial.output, trial.depth, Padding(model)
        known = data.targets_in_memory
        targets = self.first.target if known is None else known
        self.loss = (
            default_loss(self._output, targets) if choices.loss is None else as_loss(choices.loss)
        )
        likelihood = self.loss.likelihood
        self._labels = likelihood is not None and likelihood.predicts_labels
        in_units = isinstance(likelihood, LocationScale) and likelihood.noise != "input"
        sites = sites_of(model, trial.used, targets if in_units else None)
        self._size = sum(site.size for site in sites if site.name in trial.used)
        self.parts = split_into_parts(sites, aliases(model), choices.penalty, choices.family)
        self.members = _count_members(self.parts, choices)
        self.random = any(part.family.marginal.has_scale for part in self.parts)
        self._start_loss()
        self.factor = self._choose_factor(choices)
        if self.factor == 0:
            self.parts = [dataclasses.replace(p, temperature=0, repulsions=()) for p in self.parts]
        self.work_per_row = _work_per_row(model, self.first)
        sampled = sum(site.size for part in self.parts if part.temperature for site in part.sites)
        task = recipe.Task(
            sites, aliases(model), self._depth, self._size, self._labels, self.random, sampled
        )
        self.recipe = recipe.choose(choices, task, data, self.members, self.work_per_row)
        self.batch_size, self.epochs = self.recipe.batch_size, self.recipe.epochs
        self._locations = None
        if self.members:
            own = [site for part in self.parts if not part.shared for site in part.sites]
            self._locations = scattered(
                own, self.weights, self.members, self.recipe.plain, choices.start
            )
        self._record = Record(
            penalty=describe_penalty(choices.penalty, self.parts[0]),
            factor=self.factor,
            rows=data.rows,
            epochs=self.epochs,
            seed=choices.seed,
            target_axes=self.first.target.ndim,
            inputs=len(self.first.args),
            columns=choices.columns,
        )
        self.step = self.new_step([self.factor] * (self.members or 1))

    def _choose_factor(self, choices: Choices) -> float:
        if choices.factor == 0:
            refuse_learned_scale(self.parts)
        if choices.factor is not None:
            return choices.factor
        # Points need all of the prior to keep a learned noise from collapsing; labels have none.
        tempers = self.random or (self._labels and not isinstance(self.parts[0].family, Particles))
        if choices.penalty is not None or not tempers:
            return 1.0
        return recipe.default_factor(self._depth, self.data.rows, self._size, self._labels)

    def _start_loss(self) -> None:
        target = self.first.target
        learned = self.loss.start(self._output, target)
        self.vet(self.data)
        values = self.loss(self._output, target, **learned)
        if values.shape != (self.first.rows,):
            raise ObjectiveError(
                f"The loss must give one value per example, but for {self.first.rows} rows it gave "
                f"shape {tuple(values.shape)}. Do not average it: use reduction='none'."
            )
        if not values.isfinite().all():
            raise ObjectiveError(
                f"{self.loss!r} is NaN or infinite before any training. Scale the inputs, and "
                "check that the targets are possible and that the output is mapped into each "
                "parameter's range."
            )
        like = next(iter(self.weights.values()))
        learned = {LEARNED + name: value.detach().to(like) for name, value in learned.items()}
        if learned:
            self.weights |= learned
            sites = [Site(name, tuple(value.shape)) for name, value in learned.items()]
            self.parts.append(unpenalised(sites, shared=self.members is not None))

    def vet(self, data: Source) -> None:
        data.check_targets(lambda target: self.loss.check_targets(self._output, target))

    def new_step(self, factors: list[float], backend: str | None = None) -> Step:
        step = Step(
            self.model,
            self.weights,
            self.parts,
            self.loss,
            self.recipe,
            factors,
            self.seed,
            self._padding,
            backend,
            self._locations,
        )
        step.prepare(self.first)
        return step

    def posterior(self) -> Posterior:
        """A copy of the step's present state."""
        blocks, learned = self.step.blocks(), {}
        if blocks[-1].sites[0].name.startswith(LEARNED):
            last = blocks.pop().member(0)
            learned = {n.removeprefix(LEARNED): v for n, v in last.split(last.mu).items()}
        for q in blocks:
            self._padding.restore(q.split(q.mu))
            self._padding.restore(q.split(q.sigma), scale=0.0)
        blocks = blocks if self.members else [q.member(0) for q in blocks]
        model, buffers = self.step.replica(0), self._member_buffers()
        return Posterior(Contents(model, blocks, self.loss, learned, self._record, buffers))

    def _member_buffers(self) -> dict[str, Tensor]:
        """Those that differ between members, such as a batch norm's statistics."""
        if not self.members or self.step.members.batched:
            return {}
        each = [dict(self.step.replica(index).named_buffers()) for index in range(self.members)]
        return {
            name: torch.stack([own[name] for own in each])
            for name, first in each[0].items()
            if not all(torch.equal(own[name], first) for own in each)
        }


def _count_members(parts: list[Part], choices: Choices) -> int | None:
    """None for a single posterior."""
    family = parts[0].family
    if not any(isinstance(part.family, Particles) for part in parts):
        if choices.start is not None and not choices.members:
            raise ObjectiveError("start is for particles or members. Set the model's own weights.")
        return choices.members
    if choices.members or any(part.family != family for part in parts):
        raise ObjectiveError(
            "Each particle is a whole set of weights, so Particles takes no `members` and no other "
            "family beside it. Use family=pw.Particles(m) alone, and freeze what they should share."
        )
    assert isinstance(family, Particles)
    return family.count


def _in_training_mode(model: nn.Module) -> nn.Module:
    """A copy to train. Layers that the user put in eval mode on their own stay in it."""
    replica = replicate(model, {})
    return replica if model.training else replica.train()


def _work_per_row(model: nn.Module, batch: Batch) -> int:
    """A rough count of one example's multiplications, frozen layers included."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    inputs = sum(tensor.numel() for _, tensor in batch.named())
    return max(weights, inputs // batch.rows)


def refuse_learned_scale(parts: list[Part]) -> None:
    for part in parts:
        if part.family.marginal.has_scale and not part.family.sigma_bounds[0]:
            raise ObjectiveError(
                "With factor=0 nothing stops sigma from going to 0. Use family='dirac' for "
                "unpenalised training, or fix the scale: pw.families.Gaussian(sigma=0.01)."
            )


def describe_penalty(given: Any, first: Part) -> str:
    return repr(dict(given) if isinstance(given, dict) else first.penalty)
