"""Retraining between the stages of a compression, with the compressed weights held in place."""

import functools
import glob
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.distributions import LogNormal, Normal

from priorwise import calculus
from priorwise._util.checks import count, number
from priorwise._util.patterns import assign
from priorwise._util.randomness import forked_rng
from priorwise.calculus import MU, SIGMA, THETA
from priorwise.calculus.analysis.expectation import expectation
from priorwise.compression.structure import BATCH_NORMS
from priorwise.compression.working_copy import ParameterState, WorkingCopy
from priorwise.engine.hooks.choice import default_hooks
from priorwise.engine.job import Job
from priorwise.engine.loop import Loop
from priorwise.engine.objective import bind
from priorwise.engine.options import Options
from priorwise.engine.run import Data, Run
from priorwise.engine.schedules import choose_schedule
from priorwise.engine.step import Step
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import BATCH_SIZE
from priorwise.models.inspection.pretrained import detect_pretrained
from priorwise.models.replica import aliases, call
from priorwise.models.units import Units
from priorwise.objective.block import Site
from priorwise.objective.families import Family
from priorwise.objective.penalties import KL, Form, Penalty
from priorwise.objective.penalties.penalty import as_penalty
from priorwise.objective.priors import FanIn, Pretrained
from priorwise.posterior import BasePosterior

_FEWEST_EPOCHS = 10
_FEWEST_STEPS = 500
_NORM_BATCHES = 50  # for batch norm's final statistics
_FIT_OPTIONS = ("sample_weight", "batch_size", "lr", "draws", "pretrained", "autocast", "progress")
_OPTIONS = ("epochs", "penalty", "factor", "seed", *_FIT_OPTIONS)

# Far below any sd that data can give a weight, yet the gradient's square still fits float32.
_SLACK = 1e-4  # of the parameter's size
_K_MEAN, _K_SIGMA = sympy.symbols("k_mean k_sigma", positive=True)  # the springs' stiffness
_STRENGTH, _FREQUENCY = sympy.symbols("strength frequency", positive=True)
_POSITION = sympy.Symbol("position", real=True)


class Retraining:
    """A budget of epochs, spent stage by stage on fitting a working copy again.

    With no data it has no epochs, and a stage only compresses.
    """

    def __init__(self, work: WorkingCopy, data: Any, options: Mapping[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        for name in given:
            if name not in _OPTIONS:
                raise ObjectiveError(
                    f"{name!r} is no option here. Retraining takes {', '.join(_OPTIONS)}."
                )
            if data is None and name not in ("seed", "progress"):
                raise ObjectiveError(f"{name} is for retraining. Give the training data as `data`.")
        record = work.posterior.record
        if data is None or "epochs" in given:
            self._epochs = count("epochs", given.get("epochs", 0), least=0)
        else:
            batch_size = count("batch_size", given.get("batch_size", BATCH_SIZE))
            steps_per_epoch = work.source(data).epoch(batch_size)[0]
            enough = math.ceil(_FEWEST_STEPS / steps_per_epoch)
            self._epochs = max(record.epochs, _FEWEST_EPOCHS, enough)
        self.epochs_run = 0
        self._work, self._data = work, data
        self._penalty = given.get("penalty")
        self._factor = number("factor", given.get("factor", record.factor))
        if self._factor < 0:
            raise ObjectiveError(f"factor must be 0 or more, not {self._factor:g}.")
        self._seeds = itertools.count(count("seed", given.get("seed", record.seed), least=0) + 1)
        self._fit_options = {name: given[name] for name in _FIT_OPTIONS if name in given}
        if self._epochs and "pretrained" not in given:
            self._fit_options["pretrained"] = _pretrained_patterns(work)

    def stages(self, shares: Sequence[float]) -> list[tuple[int, int]]:
        """Splits the epochs by these shares: the index and epochs of each stage that gets any.

        The last stage is always there, since it completes the compression.
        """
        if not self._epochs:
            return [(len(shares) - 1, 0)]
        shares_left = [sum(shares[index:]) / sum(shares) for index in range(len(shares))]
        epochs_left = [max(round(self._epochs * share), 1) for share in shares_left]
        spans = (start - end for start, end in itertools.pairwise([*epochs_left, 0]))
        return [(index, epochs) for index, epochs in enumerate(spans) if epochs]

    def run(self, epochs: int, compressed: Collection[str], strength: float = 0.0) -> None:
        """Trains with a `CompressionPenalty` on the `compressed` parameters."""
        if not epochs:
            return
        self.epochs_run += epochs
        work = self._work
        states = {glob.escape(name): state for name, state in work.states.items()}
        sigmas = {
            pattern: state.sigma.masked_fill(state.pruned, _slack(state))
            for pattern, state in states.items()
            if state.has_scale
        }
        model = work.model().train()
        for norm in _batch_norms(model, frozen=True):
            norm.eval()
        factor = self._factor or 1.0  # at 0 the base penalty is dropped, but the springs must act
        options = Options(
            loss=work.posterior.loss,
            penalty=self._penalties(compressed, factor, strength),
            family={pattern: state.family for pattern, state in states.items()},
            factor=factor,
            init_sigma=sigmas or None,
            epochs=epochs,
            distributed=False,
            seed=next(self._seeds),
            **self._fit_options,
        )
        fitted = _train(model, self._data, options, work.units)
        if fitted.record.ending == "interrupted":  # half a compression is no result
            raise KeyboardInterrupt
        work.update(fitted)

    def finish(self) -> None:
        """Brings batch norm's statistics in line with the final weights."""
        if self._data is not None:
            _refresh_batch_norms(self._work, self._data, next(self._seeds))

    def _penalties(
        self, compressed: Collection[str], factor: float, strength: float
    ) -> dict[str, Penalty]:
        """Each parameter's penalty, by a pattern that matches it alone."""
        work, bases = self._work, self._base_penalties()
        states = {name: work.states[name] for name in compressed}
        extra = CompressionPenalty(states, factor, work.grid_steps, strength)
        # Parameters that share a penalty object share one pass of the optimiser.
        sums = {base: base + extra for base in bases.values()}
        return {
            glob.escape(name): sums[base] if name in compressed else base
            for name, base in bases.items()
        }

    def _base_penalties(self) -> dict[str, Penalty]:
        """Each parameter's penalty without compression: the user's, or else the default."""
        work = self._work
        if not self._factor:
            return dict.fromkeys(work.states, Penalty("0"))
        patterns = self._penalty if isinstance(self._penalty, Mapping) else {"*": self._penalty}
        given = {key: as_penalty(value) for key, value in patterns.items() if value is not None}
        defaults = _default_penalties(
            work,
            as_in_fit=bool(given) or work.posterior.record.had_default_penalty,
            fine_tuning=self._fit_options["pretrained"] is not False,
        )
        return defaults | assign(given, aliases(work.template))


def _train(model: nn.Module, data: Any, options: Options, units: Units) -> BasePosterior:
    """The stages of `fit`, in one process. The posterior is left in standard units."""
    run = Run.begin(model, options)
    with run.isolated():
        info = run.inspect(rows := Data(run.source(data, units.for_training)))
        objective = bind(info, options, rows)
        schedule = choose_schedule(info, objective, options, rows.training)
        step = Step(Job(run, rows, info, [objective], schedule))
        return Loop(step, default_hooks(step), BasePosterior).run()[0]


class CompressionPenalty(Penalty):
    """A penalty that holds the fixed weights in place, and draws the others to a grid.

        (k_mean (mu - position)**2 + k_sigma sigma**2) / 2  -  E[strength cos(2 pi theta / step)]

    `k_mean` is 0 but for fixed weights, `k_sigma` but for pruned ones, and `strength` but for free
    ones. Added to a KL, the cosine tilts its prior into `pw.priors.Periodic`. Unlike masks, the
    springs need no change to the model, so they hold in any module and rename no parameter.
    """

    def __init__(
        self,
        states: Mapping[str, ParameterState],
        factor: float,
        grid_steps: Mapping[str, float],
        strength: float,
    ) -> None:
        self._values: dict[str, dict[str, float | Tensor]] = {}
        for name, state in states.items():
            stiffness = 1 / (factor * _slack(state) ** 2)
            self._values[name] = {
                _K_MEAN.name: stiffness * state.fixed.to(state.mean),
                _K_SIGMA.name: stiffness * state.pruned.to(state.mean),
                _POSITION.name: state.mean,
            }
            if strength:
                self._values[name][_STRENGTH.name] = strength * (~state.fixed).to(state.mean)
                self._values[name][_FREQUENCY.name] = 2 * math.pi / grid_steps[name]

    def form(self, family: Family, site: Site | None) -> Form:
        assert site is not None
        values = self._values[site.name]
        closed, remainder = _compression_formulas(family.marginal, _STRENGTH.name in values)
        return Form(closed, remainder, values)


@functools.cache
def _compression_formulas(family: calculus.Family, periodic: bool) -> tuple[sympy.Expr, sympy.Expr]:
    """The penalty's closed form, and the integrand of its Monte Carlo term."""
    on_sigma = _K_SIGMA * SIGMA**2 if family.has_scale else 0
    springs = (_K_MEAN * (MU - _POSITION) ** 2 + on_sigma) / 2
    if not periodic:
        return springs, sympy.S.Zero
    closed, remainder = expectation(-_STRENGTH * sympy.cos(_FREQUENCY * THETA), family, SIGMA)
    return springs + closed, remainder


def _slack(state: ParameterState) -> float:
    """How far a fixed weight may stray in training, which is also a pruned weight's scale."""
    root_mean_square = float(state.initial_mean.square().mean().sqrt())
    return _SLACK * max(root_mean_square, state.site.spread / 10)


def _default_penalties(work: WorkingCopy, as_in_fit: bool, fine_tuning: bool) -> dict[str, Penalty]:
    """The defaults of `fit`, or wide priors for a posterior whose penalty cannot be rebuilt."""
    fan_in, positive = KL(FanIn()), KL(LogNormal(0.0, 1.0))
    pretrained = KL(Pretrained({name: state.initial_mean for name, state in work.states.items()}))

    def default(state: ParameterState) -> Penalty:
        if state.site.pretrained and not state.site.positive:
            return pretrained if fine_tuning else _wide_kl(state)
        if not as_in_fit:
            return _wide_kl(state)
        return positive if state.site.positive else fan_in

    return {name: default(state) for name, state in work.states.items()}


def _wide_kl(state: ParameterState) -> Penalty:
    """The KL to a wide prior at the fitted means, in place of a penalty recorded only as text.

    It neither forgets what that penalty knew, nor counts the data twice.
    """
    mean, site = state.initial_mean, state.site
    if site.positive:
        return KL(LogNormal(mean.log(), mean.new_ones(())))
    scale = max(float((mean - site.centre).square().mean().sqrt()), float(state.sigma.max()))
    return KL(Normal(mean, mean.new_tensor(scale or site.spread)))


def _pretrained_patterns(work: WorkingCopy) -> list[str] | bool:
    """The parameters that were pretrained in the first fit, as `fit` takes them.

    Left to detect them, `fit` would find that every parameter has been trained.
    """
    frozen = detect_pretrained(work.template).pretrained - set(work.states)
    trained = [name for name, state in work.states.items() if state.site.pretrained]
    return [glob.escape(name) for name in (*trained, *sorted(frozen))] or False


def _batch_norms(model: nn.Module, frozen: bool) -> list[Any]:
    """The batch norms whose parameters are all frozen, or else all the other batch norms."""

    def is_frozen(norm: nn.Module) -> bool:
        trained = [parameter.requires_grad for parameter in norm.parameters()]
        return bool(trained) and not any(trained)

    norms = (module for module in model.modules() if isinstance(module, BATCH_NORMS))
    return [norm for norm in norms if is_frozen(norm) == frozen]


@torch.no_grad()
def _refresh_batch_norms(work: WorkingCopy, data: Any, seed: int) -> None:
    """Measures the running statistics again, at the final weights and with no noise or dropout."""
    model = work.model().eval()
    norms = _batch_norms(model, frozen=False)
    counts = [norm.num_batches_tracked for norm in norms if norm.num_batches_tracked is not None]
    if not counts:
        return
    for norm in norms:
        norm.train().momentum = None  # an unweighted average of the batches since the count was 0
    for batches_tracked in counts:
        batches_tracked.zero_()
    with forked_rng(seed, work.like.device):
        batches = work.source(data).batches(BATCH_SIZE, shuffle=True)
        for batch in itertools.islice(batches, _NORM_BATCHES):
            if batch.rows > 1:
                call(model, batch)
    for buffer, measured in zip(work.template.buffers(), model.buffers(), strict=True):
        buffer.copy_(measured)
