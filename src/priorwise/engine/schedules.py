"""How to search for the minimum: batches, step sizes and starting scales.

Nothing here changes the objective. Every default follows from the job's size and shape, never from
a clock. `choose_schedule` picks one of three subclasses of `Schedule`, and for particles at a
temperature it adds `Langevin` dynamics.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise.data.sources import DataSource
from priorwise.engine.adapters import adapter_steps, prior_sd, steadied
from priorwise.engine.objective import LOSS_PREFIX, Objective
from priorwise.engine.options import Options
from priorwise.engine.update import Rates
from priorwise.models.inspection.info import BATCH_SIZE, FINE_TUNING_BATCH_SIZE, ModelInfo
from priorwise.models.inspection.pretrained import is_freshly_initialised
from priorwise.models.inspection.trial import InputSize
from priorwise.objective.block import Site
from priorwise.objective.priors.per_parameter import is_filters, typical_size, unit_sizes

_DEFAULT_STEPS, _FEWEST_EPOCHS = 4_000, 20
MIXED_DRAWS = 16  # of all members together, for a loss that mixes them
_SEARCHING_SHARE, _ADAPTING_SHARE = 0.3, 0.5  # of the steps
_LEAST_PEAK = 0.04  # a network's largest step, in units
_SMALL_SIZE = 0.02  # the size assumed for a bias, or for weights that start at 0
_LARGE_INPUT, _COHERENT_INPUT = 2.0, 6.0  # beyond these sizes, a layer's steps shrink in proportion
_USUAL_INPUT = InputSize(1.0, 1.0)


@dataclass(frozen=True)
class Budget:
    """How much training there will be.

    `batches` counts those of one epoch, and `draws` the weight samples of one step. `loss_scale`
    turns a batch's summed loss into an estimate of the whole data set's.
    """

    epochs: int
    batches: int
    batch_size: int
    loss_scale: float
    draws: int = 1
    antithetic: bool = False

    @property
    def steps(self) -> int:
        return self.epochs * self.batches

    def progress(self, step: int) -> float:
        """The share of the run that is done at a step, counted from 1."""
        return min(1.0, (step - 0.5) / max(self.steps, 1))


_OPEN_ENDED = Budget(epochs=0, batches=1, batch_size=BATCH_SIZE, loss_scale=1.0)


class Langevin:
    """Langevin dynamics: Adam's search fades out, the steps adapt, and then it samples."""

    HEATING = 0.2  # the noise of batches raises the temperature by at most half of this
    # A network's particles give each weight a different role, so theirs cannot be pooled.
    pools_second_moments = False

    def __init__(self, budget: Budget, weights: int) -> None:
        self._budget, self._weights = budget, weights

    def is_sampling(self, step: int) -> bool:
        """Whether the particles have finished warming up."""
        return self._budget.progress(step) > _ADAPTING_SHARE

    def adjusted(self, rates: Rates, step: int) -> Rates:
        """The search's `rates`, with those of the dynamics filled in."""
        warm_up = min(1.0, self._budget.progress(step) / _SEARCHING_SHARE)
        friction, per_variance = self._friction_and_step()
        return rates._replace(
            square_rate=1 / min(step, self._memory(step)),
            searching=self._search_share(warm_up) if warm_up < 1 else 0.0,
            adapting=float(not self.is_sampling(step)),
            friction=friction,
            per_variance=per_variance,
        )

    def _search_share(self, warm_up: float) -> float:
        return (1 + math.cos(math.pi * warm_up)) / 2

    def _memory(self, step: int) -> float:
        # A step that followed one particle's recent gradients would draw it to flat ground.
        return 10 + step / 3

    def _friction_and_step(self) -> tuple[float, float]:
        return 0.1, self.HEATING


class PreciseLangevin(Langevin):
    """Langevin dynamics for a shallow model, whose particles all explore the same mode."""

    pools_second_moments = True

    def _search_share(self, warm_up: float) -> float:
        return 1e-4**warm_up**2

    def _memory(self, step: int) -> float:
        past_search = max(0.0, step - _SEARCHING_SHARE * self._budget.steps)
        return 10 + step / 20 + past_search / 4

    def _friction_and_step(self) -> tuple[float, float]:
        if self._budget.batches > 1:
            return super()._friction_and_step()
        # In units of the variances, no curvature exceeds the number of weights.
        friction = 0.05
        return friction, min(0.1, 2 / self._weights) / friction


class Schedule(ABC):
    """The search of one fit: its `budget`, its `rates` at each step, and where it starts.

    Without `data` the user's loop will train, for an unknown number of steps.
    """

    is_precise = False  # whether the posterior itself is read, and so must be the exact optimum
    can_steer_factor = True
    last_epoch_margin = 0.0  # standard errors by which an earlier epoch must beat the last
    warm_share = 0.5  # of the usual epochs, for a fit that starts from an earlier posterior
    _dynamics = Langevin

    def __init__(
        self, info: ModelInfo, objective: Objective, options: Options, data: DataSource | None
    ) -> None:
        self._info, self._objective, self._lr = info, objective, options.lr
        self._decays = options.schedule == "cosine"
        self._work = 0  # multiplications in one step, for one draw
        self.budget = _OPEN_ENDED if data is None else self._plan(options, data)
        self.langevin = None
        if objective.langevin_weights:
            self.langevin = self._dynamics(self.budget, objective.langevin_weights)

    def _plan(self, options: Options, data: DataSource) -> Budget:
        batch_size = options.batch_size or self._default_batch_size(data.rows)
        batches, rows_per_epoch = data.epoch(batch_size)
        members = self._objective.members or 1
        self._work = members * self._info.work_per_row * rows_per_epoch // batches
        mixes = self._objective.loss.mixes_draws
        usual = 2 * math.ceil(MIXED_DRAWS / 2 / members) if mixes else self._default_draws()
        draws = (options.draws or usual) if self._objective.has_scales else 1
        epochs = self._default_epochs(batches)
        epochs = math.ceil(self.warm_share * epochs) if self._info.is_warm else epochs
        return Budget(
            epochs=epochs if options.epochs is None else options.epochs,
            batches=batches,
            batch_size=batch_size,
            # Every example weighs the same, even in a short last batch.
            loss_scale=batches * data.rows / rows_per_epoch,
            draws=draws,
            antithetic=options.antithetic and draws % 2 == 0,
        )

    def _default_batch_size(self, rows: int) -> int:
        return BATCH_SIZE

    def _default_epochs(self, batches: int) -> int:
        plan = self._objective.plan
        steps = _DEFAULT_STEPS * (plan.share_of_steps if plan else 1)
        return max(_FEWEST_EPOCHS, math.ceil(steps / batches))

    def _default_draws(self) -> int:
        return 1

    def rates(self, step: int) -> Rates:
        """The optimiser's settings at a step, counted from 1."""
        progress = self.budget.progress(step)
        cosine = (1 + math.cos(math.pi * progress)) / 2 if self._decays else 1.0
        # Memory grows with time, so large early gradients, which would stall sigma, soon fade.
        momentum_rate, square_rate = max(0.1, 1 / step), 1 / min(step, 10 + step / 10)
        step_sizes = self._step_sizes(step, progress, cosine)
        rates = Rates(self.budget.loss_scale, momentum_rate, square_rate, *step_sizes)
        return self.langevin.adjusted(rates, step) if self.langevin else rates

    @abstractmethod
    def _step_sizes(self, step: int, progress: float, cosine: float) -> tuple[float, ...]:
        """The fields of `Rates` from `per_unit` to `ahead`."""

    @abstractmethod
    def step_unit(self, site: Site, weight: Tensor) -> float:
        """The length that a parameter's steps are measured in."""

    def start_sigma(self, site: Site, location: Tensor, preferred: float) -> float | Tensor:
        """A scale at which the model still works, and no more than the penalty has `preferred`."""
        if site.pretrained:
            return _pretrained_sigma(site, location).clamp(max=preferred)
        size = float(location.square().mean().sqrt()) if location.ndim > 1 else _SMALL_SIZE
        return min(self._noise_share(site) * min(size or _SMALL_SIZE, site.spread), preferred)

    def _noise_share(self, site: Site) -> float:
        """The starting scale, as a share of the weights' size."""
        return 0.1

    def start_members(self, site: Site, weight: Tensor, noise: Tensor) -> Tensor:
        """Where an ensemble's members start, given standard normal `noise` for each.

        Weights that may have been trained are only nudged, never drawn anew.
        """
        if site.pretrained:
            return weight + _pretrained_sigma(site, weight) * noise
        if is_freshly_initialised(weight):
            # Its entries are independent and symmetric, so a shuffle is as good as a new draw.
            order = torch.rand(len(noise), site.size, device=weight.device).argsort(1)
            return weight.flatten()[order].view_as(noise) * noise.sign()
        return weight + 0.1 * (weight - site.centre).abs().mean() * noise

    @property
    def reference_samples(self) -> int:
        """How many fixed weights each step also runs at, to cancel the noise of its batch."""
        return 0

    @property
    def refinement_epoch(self) -> int | None:
        """The epoch after which L-BFGS moves the locations to their optimum, if any."""
        return None


class NetworkSchedule(Schedule):
    """Adam on a cosine schedule, with steps and starting scales that suit each layer."""

    warm_share = 0.25
    _LOOK_AHEAD = 0.15  # for labels only: a closer fit would make a learned noise too narrow
    _USUAL_DEPTH = 3
    _LEAST_STEP_SHARE = 0.2  # weights that start too large for their input must still get away

    def __init__(
        self, info: ModelInfo, objective: Objective, options: Options, data: DataSource | None
    ) -> None:
        super().__init__(info, objective, options, data)
        steps = self.budget.steps
        self._warm_up = _warm_up_steps(steps) if self._decays else 1
        usual = _LEAST_PEAK if info.is_warm else 5.5 / math.sqrt(steps + 1)
        self._peak = self._lr or min(0.12, max(_LEAST_PEAK, usual))
        self._log_sigma_peak = self._lr or 0.01
        self._classifies = objective.loss.predicts_labels and data is not None
        self._ahead = self._LOOK_AHEAD if self._classifies and not self._lr else 0.0

    def _step_sizes(self, step: int, progress: float, cosine: float) -> tuple[float, ...]:
        per_unit = self._peak * cosine * min(1.0, step / self._warm_up)
        return per_unit, 0.0, 0.0, self._log_sigma_peak * cosine, self._ahead

    def step_unit(self, site: Site, weight: Tensor) -> float:
        if self._objective.steers_loss_params and site.name.startswith(LOSS_PREFIX):
            return 0.0
        if self._lr:
            return 1.0
        if site.pretrained:
            return _pretrained_step(site, weight) / _LEAST_PEAK
        typical, coherent = self._info.input_sizes.get(site.name, _USUAL_INPUT)
        excess = max(1.0, typical / _LARGE_INPUT, coherent / _COHERENT_INPUT)
        usual = min(site.spread, 0.1 if len(site.shape) == 1 else 0.25)
        if site.name in self._info.restored_weights:  # along a plain chain, the steps add up
            usual *= min(1.0, math.sqrt(self._USUAL_DEPTH / self._info.depth))
        return usual * max(self._LEAST_STEP_SHARE, 1 / excess)

    def _noise_share(self, site: Site) -> float:
        if self._classifies:  # noise guards against overfitting, of which few epochs have little
            total = 2.6 * math.sqrt(min(1.0, (self.budget.epochs or math.inf) / _FEWEST_EPOCHS))
        else:
            # A learned noise would take the blame for a wide start, and units would switch off.
            # So the scales start as narrow as they have time to recover from.
            total = max(0.05, 0.5 * math.exp(-self.budget.steps / 1_500))
        typical = self._info.input_sizes.get(site.name, _USUAL_INPUT).typical
        # The noise of all the layers adds up.
        return total / max(self._info.depth, 3) / max(1.0, typical / _LARGE_INPUT)


class FineTuningSchedule(Schedule):
    """Few, small steps from a narrow start, for adjusting a pretrained network."""

    can_steer_factor = False
    _FEWEST_EPOCHS, _MOST_EPOCHS, _WANTED_STEPS = 3, 20, 150
    _NOISE_STEP = 0.05  # a learned noise may have to shrink many times over
    _LARGEST_ADAPTER_RANK = 64

    def __init__(
        self, info: ModelInfo, objective: Objective, options: Options, data: DataSource | None
    ) -> None:
        super().__init__(info, objective, options, data)
        self._a_steps, self._b_steps = adapter_steps(info.adapters, self.budget.steps)
        self._log_sigma_peak = steadied(log_sigma_step(self.budget.steps), info.adapters)
        self._idle_sigmas = {each.a: prior_sd(each) for each in info.adapters if each.is_idle}

    def _default_batch_size(self, rows: int) -> int:
        return FINE_TUNING_BATCH_SIZE

    def _default_epochs(self, batches: int) -> int:
        wanted = math.ceil(self._WANTED_STEPS / batches)
        return max(self._FEWEST_EPOCHS, min(self._MOST_EPOCHS, wanted))

    def _step_sizes(self, step: int, progress: float, cosine: float) -> tuple[float, ...]:
        steps = self.budget.steps
        warm_up = min(1.0, step / _warm_up_steps(steps)) if self._decays else 1.0
        per_unit = (self._lr or _LEAST_PEAK) * cosine * warm_up
        # An `lr` that suits the means would leave the scales unmoved.
        return per_unit, 0.0, 0.0, self._log_sigma_peak * cosine, 0.0

    def step_unit(self, site: Site, weight: Tensor) -> float:
        is_noise = site.name.startswith(LOSS_PREFIX)
        own = self._NOISE_STEP if is_noise else self._a_steps.get(site.name, 0.0)
        if self._lr:  # a usual one would leave a learned noise unmoved, and an A lost in its noise
            return max(1.0, own / self._lr)
        usual = _pretrained_step if site.pretrained else self._new_step
        return (own or self._b_steps.get(site.name) or usual(site, weight)) / _LEAST_PEAK

    def _new_step(self, site: Site, weight: Tensor) -> float:
        """Adam's largest step for a parameter that was not pretrained, such as a head's."""
        if self._info.depth <= 1 or weight.ndim < 2:
            return 1e-2
        # An adapter's second matrix has too few inputs for its fan-in to be a guide.
        if not weight.any():
            return 1e-3
        # A head's wide hidden layer, moved as fast as its last, would make it overconfident.
        last = self._info.last_matrix
        is_last = last is not None and site.name == last.name
        is_wide = weight.ndim == 2 and min(site.shape) > self._LARGEST_ADAPTER_RANK and not is_last
        return min(1e-2, (0.003 if is_wide else 0.028) * site.spread)

    def start_sigma(self, site: Site, location: Tensor, preferred: float) -> float | Tensor:
        if site.name in self._idle_sigmas:
            return min(self._idle_sigmas[site.name], preferred)
        return _pretrained_sigma(site, location).clamp(max=preferred)


class PreciseSchedule(Schedule):
    """The search for a shallow model, whose users read the posterior itself.

    It finds weights of any size, and then settles in units of `sigma`. The hooks in
    `hooks/precise.py` add control variates, an L-BFGS refinement and iterate averaging.
    """

    is_precise = True
    last_epoch_margin = 4.0  # the last epoch is the exact one
    _dynamics = PreciseLangevin
    _MOST_BATCHES, _MOST_DRAWS = 100, 16
    _LARGEST_LANGEVIN_BATCH = 4_096
    _FREE_WORK = 2**21  # multiplications that cost less than Python's overhead on a step

    def _default_batch_size(self, rows: int) -> int:
        if self._objective.langevin_weights:  # exact gradients allow far longer Langevin steps
            return self._LARGEST_LANGEVIN_BATCH
        return max(BATCH_SIZE, math.ceil(rows / self._MOST_BATCHES))

    def _default_draws(self) -> int:
        # A small model's draws run together, almost free.
        return 2 * max(1, min(self._MOST_DRAWS, self._FREE_WORK // self._work) // 2)

    def _step_sizes(self, step: int, progress: float, cosine: float) -> tuple[float, ...]:
        for_scales = 0.2 * 0.03**progress
        if self._lr:
            return self._lr * cosine, 0.0, 0.0, for_scales, 0.0
        search = 1e-5**progress**2
        # A batch's gradient is sqrt(loss_scale) times as noisy as the posterior is wide.
        settle = 0.5 * (0.7 / math.sqrt(self.budget.loss_scale)) ** progress
        return 0.05 * search, 0.1 * search, settle, for_scales, 0.0

    def step_unit(self, site: Site, weight: Tensor) -> float:
        return 1.0 if self._lr else site.spread

    def start_members(self, site: Site, weight: Tensor, noise: Tensor) -> Tensor:
        return weight + torch.where(weight == 0, site.spread, 0.5 * weight.abs()) * noise

    @property
    def reference_samples(self) -> int:
        is_cheap = self._work <= self._FREE_WORK and not self._objective.loss.mixes_draws
        return 2 if is_cheap and self.budget.batches > 1 and not self._objective.members else 0

    @property
    def refinement_epoch(self) -> int | None:
        # Before the scales settle around the means, or last for points.
        if self._lr or self._objective.members:
            return None
        epochs = self.budget.epochs
        return math.floor(_SEARCHING_SHARE * epochs) if self._objective.has_scales else epochs


def choose_schedule(
    info: ModelInfo, objective: Objective, options: Options, data: DataSource | None = None
) -> Schedule:
    """The schedule that suits this kind of model."""
    if info.fine_tuning:
        return FineTuningSchedule(info, objective, options, data)
    kind = PreciseSchedule if info.is_shallow and not objective.function else NetworkSchedule
    return kind(info, objective, options, data)


def log_sigma_step(steps: int) -> float:
    """A step in log(sigma) that lets the scales leave a narrow start within so many steps."""
    return min(0.3, max(0.01, 20.0 / max(steps, 1)))


def _warm_up_steps(steps: int) -> float:
    return min(100, 1 + steps / 10)


def _pretrained_step(site: Site, weight: Tensor) -> float:
    """Adam's largest step for a pretrained parameter, which follows its size.

    It comes to about 5e-5 in BERT's layers and 3e-4 in a ResNet's, as is usual for each.
    """
    size = typical_size(weight, site)
    if weight.ndim < 2:
        return 3e-4 * size
    root_fan_in = math.sqrt(weight[0].numel())
    if is_filters(weight):  # an image filter moves in proportion to its length
        return 3e-4 * size * root_fan_in
    return 0.035 * size / max(root_fan_in, 16)


def _pretrained_sigma(site: Site, weight: Tensor) -> Tensor:
    """A narrow starting scale for each unit, in proportion to its size.

    A batch norm amplifies a weak unit and its noise alike.
    """
    typical, sizes = typical_size(weight, site), unit_sizes(weight)
    narrowest = 0.01 * typical if sizes.any() else typical
    return 0.002 * sizes.clamp(narrowest, typical)
