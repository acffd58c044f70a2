"""From a model, data and a user's choices to a step that is ready to run."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from priorwise.errors import ObjectiveError
from priorwise.network.batches import Batch
from priorwise.network.fan_in import fan_in_priors
from priorwise.network.probe import probe
from priorwise.network.replica import aliases, replicate, trainable
from priorwise.network.sources import Source
from priorwise.network.statistical import positive_parameters
from priorwise.objective.block import Site
from priorwise.objective.losses.choice import as_loss, default_loss
from priorwise.posterior import Posterior
from priorwise.posterior.record import Record
from priorwise.training import recipe
from priorwise.training.parts import Part, split_into_parts, unpenalised
from priorwise.training.step import LEARNED, Step


@dataclass(frozen=True)
class Choices:
    """The arguments of `fit`, with None for a default that depends on the job."""

    loss: Any = None
    penalty: Any = None
    family: Any = None
    factor: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    init_sigma: float | None = None
    draws: int | None = None
    antithetic: bool = True
    seed: int = 0


class Job:
    """Everything that can be refused is refused here, before any training."""

    def __init__(self, model: nn.Module, data: Source, choices: Choices) -> None:
        self.data, self.model, self.seed = data, _in_training_mode(model), choices.seed
        self.weights: dict[str, Any] = dict(trainable(model))
        priors = fan_in_priors(model)
        positive = positive_parameters(model)
        sites = [
            Site(name, tuple(weight.shape), *priors[name], positive=name in positive)
            for name, weight in self.weights.items()
        ]
        self.parts = split_into_parts(sites, aliases(model), choices.penalty, choices.family)
        self._random = any(part.family.marginal.has_scale for part in self.parts)

        self.first = next(data.batches(choices.batch_size or recipe.BATCH_SIZE, shuffle=True))
        trial = probe(model, self.first)
        self._output, self._depth = trial.output, trial.depth
        self._size = sum(site.size for site in sites if site.name in trial.used)
        self._choose_loss(choices.loss)
        self._choose_recipe(choices)
        self.factor = self._choose_factor(choices)
        self._record = Record(
            penalty=_describe(choices.penalty, self.parts[0]),
            factor=self.factor,
            rows=data.rows,
            epochs=self.epochs,
            seed=choices.seed,
            target_axes=self.first.target.ndim,
        )
        self.step = self.new_step([self.factor])

    def _choose_recipe(self, choices: Choices) -> None:
        plain = recipe.is_plain(self._depth, self._size)
        self.batch_size = choices.batch_size or recipe.default_batch_size(plain, self.data.rows)
        batches, rows_per_epoch = self.data.epoch(self.batch_size)
        self.epochs = recipe.default_epochs(batches) if choices.epochs is None else choices.epochs
        self.work_per_row = _work_per_row(self.model, self.first)
        work = self.work_per_row * rows_per_epoch // batches
        draws = (choices.draws or recipe.default_draws(plain, work)) if self._random else 1
        self.recipe = recipe.Recipe(
            plain,
            self._depth,
            self.epochs,
            batches,
            # Every example weighs the same, even in a short last batch.
            loss_scale=batches * self.data.rows / rows_per_epoch,
            draws=draws,
            antithetic=choices.antithetic and draws % 2 == 0,
            anchored=recipe.is_anchored(plain, batches, work),
            lr=choices.lr,
            init_sigma=choices.init_sigma,
        )

    def _choose_factor(self, choices: Choices) -> float:
        if choices.factor == 0:
            _refuse_learned_scale(self.parts)
        if choices.factor is not None:
            return choices.factor
        if choices.penalty is not None or not self._random:
            return 1.0
        labels = self.loss.likelihood is not None and self.loss.likelihood.predicts_labels
        return recipe.default_factor(self._depth, self.data.rows, self._size, labels)

    def _choose_loss(self, given: Any) -> None:
        target = self.first.target
        known = self.data.targets_in_memory
        seen = target if known is None else known
        self.loss = default_loss(self._output, seen) if given is None else as_loss(given)
        learned = self.loss.start(self._output, target)
        self.vet(self.data)
        values = self.loss(self._output, target, **learned)
        if values.shape != (self.first.rows,):
            raise ObjectiveError(
                f"The loss must give one value per example, but for {self.first.rows} rows it gave "
                f"shape {tuple(values.shape)}. Do not average it: use reduction='none'."
            )
        learned = {LEARNED + name: value.detach() for name, value in learned.items()}
        if learned:
            self.weights |= learned
            self.parts.append(unpenalised([Site(n, tuple(v.shape)) for n, v in learned.items()]))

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
            backend,
        )
        step.prepare(self.first)
        return step

    def posterior(self, member: int = 0) -> Posterior:
        """A copy of the step's present state."""
        blocks = self.step.blocks(member)
        learned = {}
        if blocks[-1].sites[0].name.startswith(LEARNED):
            last = blocks.pop()
            learned = {n.removeprefix(LEARNED): v for n, v in last.split(last.mu).items()}
        return Posterior(self.step.replica(member), blocks, self.loss, learned, self._record)


def _in_training_mode(model: nn.Module) -> nn.Module:
    """A copy to train. Layers that the user put in eval mode on their own stay in it."""
    replica = replicate(model, {})
    return replica if model.training else replica.train()


def _work_per_row(model: nn.Module, batch: Batch) -> int:
    """A rough count of one example's multiplications, frozen layers included."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    inputs = sum(tensor.numel() for _, tensor in batch.named())
    return max(weights, inputs // batch.rows)


def _refuse_learned_scale(parts: list[Part]) -> None:
    for part in parts:
        if part.family.marginal.has_scale and not part.family.sigma_bounds[0]:
            raise ObjectiveError(
                "With factor=0 nothing stops sigma from going to 0. Use family='dirac' for "
                "unpenalised training, or fix the scale: pw.families.Gaussian(sigma=0.01)."
            )


def _describe(given: Any, first: Part) -> str:
    return repr(dict(given) if isinstance(given, dict) else first.penalty)
