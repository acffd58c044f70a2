"""The defaults of a fit. They follow from the job's size and shape, never from a clock."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise._util.patterns import assign
from priorwise.data.sources import DataSource
from priorwise.engine import fine_tuning
from priorwise.engine.options import Options
from priorwise.engine.snapshot import LEARNED
from priorwise.engine.update.rule import Rates
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.input_sizes import InputSize
from priorwise.objective.block import Site

BATCH_SIZE = 128
_LARGEST_PLAIN_MODEL = 2_000  # weights
_MOST_PLAIN_BATCHES = 100
_FREE_WORK = 2**21  # multiplications that cost less than Python's overhead on a step
_MOST_PLAIN_DRAWS = 16
_DEFAULT_STEPS = 4_000
_FEWEST_EPOCHS = 20
_AVERAGED_SHARE = 0.6
_SEARCHING_SHARE, _ADAPTING_SHARE = 0.3, 0.5
_HEATING = 0.2  # the noise of batches raises the temperature by at most half of this
_LARGEST_SAMPLED_BATCH = 4_096
_LEAST_PEAK = 0.04  # a network's largest step, in units
_LOOK_AHEAD = 0.15  # for labels only: on few rows, a closer fit makes a learned noise too narrow
_SMALL_SIZE = 0.02  # the size assumed for a bias, or for weights that start at 0
_LOUD_INPUT, _COHERENT_INPUT = 2.0, 6.0  # beyond these sizes, a layer's steps shrink in proportion
_LEAST_STEP_SHARE = 0.2  # weights that start too large for their input must still get away
_USUAL_INPUT = InputSize(1.0, 1.0)


@dataclass(frozen=True)
class Recipe:
    """How to search for the minimum. Nothing here changes the objective.

    A *plain* model is small and has no hidden layer. Its users read the posterior itself, so
    the search is precise: it finds weights of any size, then settles in units of `sigma`, and
    averages its last steps. A network gets Adam on a cosine schedule.
    """

    plain: bool
    depth: int
    labels: bool
    epochs: int
    batches: int
    loss_scale: float
    draws: int = 1
    antithetic: bool = False
    anchored: bool = False
    sampled_weights: int = 0  # how many follow Langevin dynamics
    lr: float | None = None
    init_sigma: Mapping[str, Tensor] = field(default_factory=dict)  # those that were given
    batch_size: int = BATCH_SIZE
    constant: bool = False  # whether steps keep their size throughout
    fine_tuning: bool = False
    last: str = ""  # the last matrix to be defined
    input_sizes: Mapping[str, InputSize] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.epochs * self.batches

    def _progress(self, step: int) -> float:
        return min(1.0, (step - 0.5) / max(self.steps, 1))

    def rates(self, step: int) -> Rates:
        """For steps counted from 1."""
        rates = self._search_rates(step)
        if not self.sampled_weights:
            return rates
        past_search = step - _SEARCHING_SHARE * self.steps
        warm_up = min(1.0, self._progress(step) / _SEARCHING_SHARE)
        searching = 1e-4**warm_up**2 if self.plain else (1 + math.cos(math.pi * warm_up)) / 2
        # A step that followed one particle's recent gradients would draw it to flat ground. So
        # memory spans many swings, unless the particles pool their gradients.
        memory = min(step, 10 + step / 3)
        if self.pools_gradients:
            memory = min(step, 10 + step / 20 + max(0.0, past_search) / 4)
        friction, per_variance = 0.1, _HEATING
        if self.plain and self.batches == 1:
            # In units of the variances, no curvature exceeds the number of weights.
            friction = 0.05
            per_variance = min(0.1, 2 / self.sampled_weights) / friction
        return rates._replace(
            square_rate=1 / memory,
            searching=searching * (warm_up < 1),
            adapting=float(not self.is_sampling(step)),
            friction=friction,
            per_variance=per_variance,
        )

    @property
    def pools_gradients(self) -> bool:
        """A network's particles give each weight a different role, so theirs cannot be pooled."""
        return self.plain and bool(self.sampled_weights)

    def is_sampling(self, step: int) -> bool:
        """Whether Langevin particles have finished warming up."""
        return bool(self.sampled_weights) and self._progress(step) > _ADAPTING_SHARE

    def _search_rates(self, step: int) -> Rates:
        progress = self._progress(step)
        cosine = 1.0 if self.constant else (1 + math.cos(math.pi * progress)) / 2
        # Memory grows with time, so large early gradients, which would stall sigma, soon fade.
        averaging = (self.loss_scale, max(0.1, 1 / step), 1 / min(step, 10 + step / 10))
        if not self.plain:
            peak = self.lr or min(0.12, max(_LEAST_PEAK, 5.5 / math.sqrt(self.steps + 1)))
            for_scales = self.lr or 0.01
            if self.fine_tuning:  # an `lr` that suits the means would leave the scales unmoved
                peak, for_scales = self.lr or _LEAST_PEAK, fine_tuning.log_sigma_step(self.steps)
            warm_up = 1.0 if self.constant else min(1.0, step / min(100, 1 + self.steps / 10))
            ahead = _LOOK_AHEAD * (self.labels and not (self.fine_tuning or self.lr))
            return Rates(*averaging, peak * cosine * warm_up, 0.0, 0.0, for_scales * cosine, ahead)
        log_sigma_step = 0.2 * 0.03**progress
        if self.lr:
            return Rates(*averaging, self.lr * cosine, 0.0, 0.0, log_sigma_step)
        search = 1e-5**progress**2
        # A batch's gradient is sqrt(loss_scale) times as noisy as the posterior is wide.
        settle = 0.5 * (0.7 / math.sqrt(self.loss_scale)) ** progress
        return Rates(*averaging, 0.05 * search, 0.1 * search, settle, log_sigma_step)

    def averaging_weight(self, step: int) -> float:
        """How much the state after this step counts toward the final one. The window tapers,
        so that part of an epoch at either end cannot favour some examples."""
        if not self.plain or self.sampled_weights:
            return 0.0
        left = (1 - self._progress(step)) / _AVERAGED_SHARE
        return max(0.0, left * (1 - left))

    def leap_epoch(self, has_scale: bool) -> int | None:
        """When L-BFGS takes over: before scales settle around the means, or last for points."""
        if not self.plain or self.lr:
            return None
        return math.floor(_SEARCHING_SHARE * self.epochs) if has_scale else self.epochs

    def trusts_anchors(self, step: int) -> bool:
        return self._progress(step) > 0.25

    def unit(self, site: Site, start: Tensor) -> float:
        """The length that this parameter's steps are measured in."""
        if self.lr:  # one that suits pretrained weights would leave a learned noise unmoved
            learned = self.fine_tuning and site.name.startswith(LEARNED)
            return max(1.0, fine_tuning.NOISE_STEP / self.lr) if learned else 1.0
        if self.plain:
            return site.spread
        if site.pretrained or self.fine_tuning:
            return fine_tuning.step(site, start, self.depth, site.name == self.last) / _LEAST_PEAK
        typical, coherent = self.input_sizes.get(site.name, _USUAL_INPUT)
        excess = max(1.0, typical / _LOUD_INPUT, coherent / _COHERENT_INPUT)
        usual = min(site.spread, site.gain * (0.1 if len(site.shape) == 1 else 0.25))
        return usual * max(_LEAST_STEP_SHARE, 1 / excess)

    def start_sigma(self, site: Site, start: Tensor, preferred: float) -> float | Tensor:
        """A scale at which the model still works, though the noise of all its layers adds up."""
        if site.name in self.init_sigma:
            return self.init_sigma[site.name]
        if site.pretrained or self.fine_tuning:
            return fine_tuning.start_sigma(site, start).clamp(max=preferred)
        size = float(start.square().mean().sqrt()) if start.ndim > 1 else _SMALL_SIZE
        # With real targets, the learned noise would take the blame for a wide start and units
        # would switch off. So they start as narrow as the scales have time to recover from.
        total = max(0.05, 0.5 * math.exp(-self.steps / 1_500))
        if self.labels:  # noise guards against overfitting, of which few epochs have little
            total = 2.6 * math.sqrt(min(1.0, (self.epochs or math.inf) / _FEWEST_EPOCHS))
        excess = max(1.0, self.input_sizes.get(site.name, _USUAL_INPUT).typical / _LOUD_INPUT)
        share = 0.1 if self.plain else total / max(self.depth, 3) / excess
        return min(share * min(size or _SMALL_SIZE, site.spread), preferred)


class Task(NamedTuple):
    """What the defaults depend on, of the model and the objective."""

    sites: Sequence[Site]
    aliases: Mapping[str, Sequence[str]]
    depth: int
    size: int  # of the weights in use
    labels: bool
    random: bool  # whether any weight has a scale
    sampled: int  # how many weights follow Langevin dynamics
    fine_tuning: bool = False
    chosen: Collection[str] | None = None  # the parameters that `random` names
    input_sizes: Mapping[str, InputSize] = {}


def choose(
    choices: Options, task: Task, data: DataSource, members: int | None, work_per_row: int
) -> Recipe:
    plain = is_plain(task.depth, task.size) and not task.fine_tuning
    batch_size = choices.batch_size or (
        plain_batch_size(data.rows, task.sampled > 0)
        if plain
        else network_batch_size(task.fine_tuning)
    )
    batches, rows_per_epoch = data.epoch(batch_size)
    epochs = (fine_tuning.epochs if task.fine_tuning else default_epochs)(batches)
    work = (members or 1) * work_per_row * rows_per_epoch // batches
    draws = (choices.draws or default_draws(plain, work)) if task.random else 1
    return Recipe(
        plain,
        task.depth,
        task.labels,
        epochs if choices.epochs is None else choices.epochs,
        batches,
        # Every example weighs the same, even in a short last batch.
        loss_scale=batches * data.rows / rows_per_epoch,
        draws=draws,
        antithetic=choices.antithetic and draws % 2 == 0,
        anchored=is_anchored(plain, batches, work) and not members,
        sampled_weights=task.sampled,
        lr=choices.lr,
        init_sigma=given_sigmas(choices.init_sigma, task.sites, task.aliases),
        batch_size=batch_size,
        constant=choices.schedule == "constant",
        fine_tuning=task.fine_tuning,
        last=next((site.name for site in reversed(task.sites) if len(site.shape) > 1), ""),
        input_sizes=task.input_sizes,
    )


def given_sigmas(
    given: Any, sites: Sequence[Site], aliases: Mapping[str, Sequence[str]]
) -> dict[str, Tensor]:
    """`init_sigma` as `fit` takes it, by parameter."""
    if given is None:
        return {}
    found = assign(given if isinstance(given, Mapping) else {"*": given}, aliases)
    sigmas = {}
    for site in (site for site in sites if site.name in found):
        try:
            sigma = torch.as_tensor(found[site.name], dtype=torch.float64).detach()
            # A posterior's own scales may be given, and a padding row's are 0.
            valid = bool((sigma.expand(site.shape) >= 0).all() and 0 < sigma.sum() < math.inf)
        except (TypeError, ValueError, RuntimeError):
            valid = False
        if not valid:
            raise ObjectiveError(
                f"init_sigma for {site.name!r} must be a number above 0, or a tensor of them that "
                f"fits the shape {site.shape}."
            )
        sigmas[site.name] = sigma.where(sigma > 0, sigma.max())
    return sigmas


def is_plain(depth: int, weights: int) -> bool:
    return depth <= 1 and weights <= _LARGEST_PLAIN_MODEL


def network_batch_size(is_fine_tuning: bool) -> int:
    return fine_tuning.BATCH_SIZE if is_fine_tuning else BATCH_SIZE


def plain_batch_size(rows: int, sampled: bool) -> int:
    if sampled:  # exact gradients allow far longer Langevin steps
        return _LARGEST_SAMPLED_BATCH
    return max(BATCH_SIZE, math.ceil(rows / _MOST_PLAIN_BATCHES))


def default_draws(plain: bool, work: int) -> int:
    """For `work` multiplications per pass. A small model's draws run together, almost free."""
    return 2 * max(1, min(_MOST_PLAIN_DRAWS, _FREE_WORK // work) // 2) if plain else 1


def is_anchored(plain: bool, batches: int, work: int) -> bool:
    return plain and batches > 1 and work <= _FREE_WORK


def default_epochs(batches: int) -> int:
    return max(_FEWEST_EPOCHS, math.ceil(_DEFAULT_STEPS / batches))


def default_factor(task: Task, rows: int) -> float:
    """1 without hidden layers. With them, a mean-field posterior predicts best when tempered,
    the more so the fewer examples there are per weight. Labels can take more tempering than
    quantities, whose learned noise would shrink to fit the training data."""
    if task.depth <= 1:
        return 1.0
    if task.fine_tuning:
        weights = sum(site.size for site in task.sites if site.name in (task.chosen or ()))
        factor = max(fine_tuning.LEAST_FACTOR, 0.1 * rows / (weights or task.size))
    else:
        per_weight = rows / task.size
        factor = max(1e-3, 0.1 * per_weight if task.labels else 0.35 * math.sqrt(per_weight))
    return float(f"{min(1.0, factor):.2g}")
