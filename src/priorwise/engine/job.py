"""From a model, data and a user's choices to a step that is ready to run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from priorwise._util.checks import number
from priorwise._util.randomness import forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine import recipe
from priorwise.engine.factor.auto import Tuner
from priorwise.engine.factor.calibration import is_measurable
from priorwise.engine.factor.heuristic import Heuristic
from priorwise.engine.factor.reshaped import penalties_of, stretched
from priorwise.engine.groups import ParameterGroup, split_into_parts, unpenalised
from priorwise.engine.options import Options
from priorwise.engine.processes.team import Team
from priorwise.engine.reach import refuse_unreachable
from priorwise.engine.scatter import scattered
from priorwise.engine.snapshot import LEARNED, Snapshot
from priorwise.engine.step import Setup, Step
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.padding import Padding
from priorwise.models.inspection.pretrained import detect_pretrained
from priorwise.models.inspection.probe import probe
from priorwise.models.inspection.sites import sites_of
from priorwise.models.inspection.subset import random_parameters
from priorwise.models.precision import at_least_float32
from priorwise.models.replica import aliases, replicate, trainable
from priorwise.objective.block import Site
from priorwise.objective.families import Particles
from priorwise.objective.losses import Loss, as_loss, default_loss
from priorwise.objective.losses.location_scale import LocationScale
from priorwise.posterior.contents import Contents, Record
from priorwise.results import Posterior

_HEURISTICS = {"heuristic": Heuristic(), "heuristic-rescaled": Heuristic(rescale=True)}


class Rival(NamedTuple):
    """One member of a sweep. `prior_scale` is None if the sweep leaves the priors alone."""

    factor: float
    prior_scale: float | None = None


class _Objective(NamedTuple):
    factor: float
    parts: list[ParameterGroup]
    penalty: str  # as the summary shows it


class Job:
    """Everything that can be refused is refused here, before any training.

    It makes one posterior, or one for each of `rivals`, and `records` has an entry for each.
    """

    loss: Loss
    output: Any  # the model's, on the `first` batch
    given_parts: list[ParameterGroup]  # as the user asked, without the loss's own

    def __init__(
        self,
        model: nn.Module,
        data: DataSource,
        choices: Options,
        rivals: Sequence[Rival] = (),
        team: Team | None = None,
        validation: DataSource | None = None,
    ) -> None:
        self.data, self.model, self.seed = data, _in_training_mode(model), choices.seed
        self.choices, self.team, self.rivals = choices, team or Team(), len(rivals) > 1
        self.weights: dict[str, Any] = {n: at_least_float32(p) for n, p in trainable(model).items()}
        self._automatic = False
        task = self._examine(model)
        self.members = _count_members(self.given_parts, choices)
        own_parts = self._start_loss()
        self.output = _detached(self.output)  # its graph holds a copy of the weights and gradients
        objectives = [*map(self._rival, rivals)] or [self._objective(task)]
        self.factor, self.parts = objectives[0].factor, objectives[0].parts + own_parts
        self.work_per_row = _work_per_row(model, self.first)
        sampled = sum(site.size for part in self.parts if part.temperature for site in part.sites)
        task = task._replace(sampled=sampled)
        self.recipe = recipe.choose(choices, task, data, self.members, self.work_per_row)
        self.batch_size, self.epochs = self.recipe.batch_size, self.recipe.epochs
        self.records = [self._record(objective) for objective in objectives]
        scaled = len({rival.prior_scale for rival in rivals}) > 1
        self.setup = Setup(
            self.model,
            self.weights,
            [own.parts + own_parts for own in objectives] if scaled else [self.parts],
            self.loss,
            self.recipe,
            [own.factor for own in objectives] * (self.members or 1),
            self.seed,
            Padding(model),
            self._locations(),
            choices.autocast,
            self.rivals,
        )
        self.step = self.new_step(self.setup.factors)
        self.tuner = self._tuner(validation) if self._automatic else None

    def _tuner(self, validation: DataSource | None) -> Tuner | None:
        points = isinstance(self.parts[0].family, Particles)
        weighted = self.first.weight is not None  # the rows that count are then not a fair sample
        if points or weighted or self.recipe.fine_tuning or not is_measurable(self.loss):
            return None
        with forked_rng(self.seed, self.step.factors.device):  # alike for any number of ranks
            tuner = Tuner(self.data, validation, self.output, self.recipe, self.factor)
        if not tuner.is_useful:
            return None
        self.data = tuner.data
        return tuner

    def _examine(self, model: nn.Module) -> recipe.Task:
        """Runs the model once, and settles the loss and what each parameter is given."""
        choices, origin = self.choices, detect_pretrained(model, self.choices.pretrained)
        size = choices.batch_size or recipe.network_batch_size(origin.fine_tuning)
        self.first = self.data.first(size)
        trial = probe(model, self.first)
        self.output = trial.output
        targets = (self.data.in_memory or self.first).target
        self.loss = (
            default_loss(self.output, targets) if choices.loss is None else as_loss(choices.loss)
        )
        likelihood = self.loss.likelihood
        labels = likelihood is not None and likelihood.predicts_labels
        in_units = isinstance(likelihood, LocationScale) and likelihood.noise != "input"
        self._sites = sites_of(model, trial.used, targets if in_units else None, origin)
        learns_noise = isinstance(likelihood, LocationScale) and likelihood.noise is None
        if learns_noise and choices.penalty is None and choices.factor is None and trial.depth <= 1:
            refuse_unreachable(model, self._sites, self.first, self.data.rows)
        self._aliases = aliases(model)
        self._random = random_parameters(model, choices.random, self.first)
        self.size = sum(site.size for site in self._sites if site.name in trial.used)
        self.given_parts = self._split(choices.penalty)
        self._described = describe_penalty(choices.penalty, self.given_parts)
        self.random = any(part.family.marginal.has_scale for part in self.given_parts)
        facts = trial.depth, self.size, labels, self.random, 0, origin.fine_tuning
        return recipe.Task(self._sites, self._aliases, *facts, self._random, trial.input_sizes)

    def _split(self, penalty: Any) -> list[ParameterGroup]:
        given = self._aliases, penalty, self.choices.family, self.weights, self._random
        return split_into_parts(self._sites, *given)

    def _objective(self, task: recipe.Task) -> _Objective:
        factor, parts = self.choices.factor, self.given_parts
        described = self._described
        factor = _HEURISTICS.get(factor, factor) if isinstance(factor, str) else factor
        if isinstance(factor, Heuristic):
            value, penalties = factor.objective(self.model, self.first, parts)
            changed = penalties != {s.name: own for s, own in penalties_of(parts).items()}
            how = "with its prior rescaled" if factor.rescale else "weighted layer by layer"
            return _Objective(
                value, self._split(penalties), described + f", {how} by the heuristic" * changed
            )
        if factor is None or (isinstance(factor, str) and factor == "auto"):
            return _Objective(self._default_factor(task), parts, described)
        if isinstance(factor, str) or number("factor", factor) < 0:
            raise ObjectiveError(
                f"factor must be 0 or more, or 'auto', 'heuristic' or 'heuristic-rescaled', "
                f"not {factor!r}."
            )
        if factor == 0:
            refuse_learned_scale(parts)
            parts = [dataclasses.replace(part, temperature=0, repulsions=()) for part in parts]
        return _Objective(float(factor), parts, described)

    def _default_factor(self, task: recipe.Task) -> float:
        # Points need all of the prior to keep a learned noise from collapsing; labels have none.
        particles = isinstance(self.given_parts[0].family, Particles)
        tempers = self.random or task.fine_tuning or (task.labels and not particles)
        if (self.choices.penalty is not None and self.choices.factor is None) or not tempers:
            return 1.0
        self._automatic = task.depth > 1
        return recipe.default_factor(task, self.data.rows)

    def _rival(self, rival: Rival) -> _Objective:
        (factor, scale), parts = rival, self.given_parts
        if scale is not None:
            parts = self._split(stretched(penalties_of(parts), scale))
        wider = f", with its prior {scale:g} times as wide" if scale not in (None, 1) else ""
        return _Objective(factor, parts, self._described + wider)

    def _record(self, objective: _Objective) -> Record:
        return Record(
            penalty=objective.penalty,
            factor=objective.factor,
            rows=self.data.rows,
            epochs=self.epochs,
            seed=self.seed,
            target_axes=self.first.target.ndim,
            inputs=len(self.first.args),
            columns=self.choices.columns,
        )

    def _locations(self) -> dict[str, Tensor]:
        if not self.members:
            return {}
        own = [site for part in self.parts if not part.shared for site in part.sites]
        return scattered(own, self.weights, self.members, self.recipe.plain, self.choices.start)

    def _start_loss(self) -> list[ParameterGroup]:
        """The part that holds the loss's own parameters, if it has any."""
        target = self.first.target
        learned = self.loss.start(self.output, target)
        self.vet(self.data)
        values = self.loss(self.output, target, **learned)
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
        self.weights |= learned
        sites = [Site(name, tuple(value.shape)) for name, value in learned.items()]
        return [unpenalised(sites, shared=self.members is not None)] if sites else []

    def vet(self, data: DataSource) -> None:
        data.check_targets(lambda target: self.loss.check_targets(self.output, target))

    @property
    def leap_epoch(self) -> int | None:
        whole = not (self.members or self.rivals or self.team.mode == "fsdp")
        return self.recipe.leap_epoch(self.random) if whole else None

    def new_step(self, factors: Sequence[float], backend: str | None = None) -> Step:
        setup = dataclasses.replace(self.setup, factors=factors)
        step = _team_step(setup, self.team, backend) if self.team.mode else Step(setup, backend)
        step.prepare(self.first)
        return step

    def posterior(
        self,
        snapshot: Snapshot,
        index: int = 0,
        trace: Mapping[str, Tensor] | None = None,
        **facts: Any,
    ) -> Posterior:
        """From a snapshot of that one posterior. `facts` go into its record."""
        blocks, learned = list(snapshot.blocks), {}
        if blocks[-1].sites[0].name.startswith(LEARNED):
            last = blocks.pop().member(0)
            learned = {n.removeprefix(LEARNED): v for n, v in last.split(last.mu).items()}
        for q in blocks:
            self.setup.padding.restore(q.split(q.mu))
            self.setup.padding.restore(q.split(q.sigma), scale=0.0)
        blocks = blocks if self.members else [q.member(0) for q in blocks]
        model = replicate(self.step.replica(0), snapshot.buffers[0])
        record = dataclasses.replace(self.records[index], **facts)
        buffers = snapshot.differing_buffers()
        return Posterior(Contents(model, blocks, self.loss, learned, record, buffers, trace or {}))


def _team_step(setup: Setup, team: Team, backend: str | None) -> Step:
    from priorwise.engine.processes.steps import DataParallelStep, MemberParallelStep

    if team.mode == "fsdp":
        from priorwise.engine.processes.sharded import ShardedStep  # FSDP2 is slow to import

        return ShardedStep(setup, team, backend)
    return (DataParallelStep if team.mode == "ddp" else MemberParallelStep)(setup, team, backend)


def _count_members(parts: list[ParameterGroup], choices: Options) -> int | None:
    """None for a single posterior."""
    family = parts[0].family
    if not any(isinstance(part.family, Particles) for part in parts):
        if choices.start is not None and not choices.members:
            raise ObjectiveError("start is for particles or members. Set the model's own weights.")
        return choices.members
    if choices.members or any(part.family != family for part in parts if not part.shared):
        raise ObjectiveError(
            "Each particle is a whole set of weights, so Particles takes no `members` and no other "
            "family beside it. Use family=pw.Particles(m) alone, and freeze what they should share."
        )
    assert isinstance(family, Particles)
    return family.count


def _detached(output: Any) -> Any:
    if type(output) is dict:
        return {key: _detached(value) for key, value in output.items()}
    if type(output) in (tuple, list):
        return type(output)(map(_detached, output))
    return output.detach() if isinstance(output, Tensor) else output


def _in_training_mode(model: nn.Module) -> nn.Module:
    """A copy to train. Layers that the user put in eval mode on their own stay in it."""
    replica = replicate(model, {})
    return replica if model.training else replica.train()


def _work_per_row(model: nn.Module, batch: Batch) -> int:
    """A rough count of one example's multiplications, frozen layers included."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    inputs = sum(tensor.numel() for _, tensor in batch.named())
    return max(weights, inputs // batch.rows)


def refuse_learned_scale(parts: list[ParameterGroup]) -> None:
    for part in parts:
        if part.family.marginal.has_scale and not part.family.sigma_bounds[0]:
            raise ObjectiveError(
                "With factor=0 nothing stops sigma from going to 0. Use family='dirac' for "
                "unpenalised training, or fix the scale: pw.families.Gaussian(sigma=0.01)."
            )


def describe_penalty(given: Any, parts: Sequence[ParameterGroup]) -> str:
    if isinstance(given, dict):
        return repr(dict(given))
    shown = parts if given is None else parts[:1]
    return " and ".join(dict.fromkeys(repr(part.penalty) for part in shown))
