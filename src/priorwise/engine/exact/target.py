"""A job's posterior as a density over unconstrained coordinates."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints

from priorwise._util.devices import as_float64
from priorwise._util.trees import tensors_in, to_device
from priorwise.data.batches import Batch
from priorwise.engine.groups import penalties_of
from priorwise.engine.job import Job
from priorwise.engine.objective import LOSS_PREFIX, without_prefix
from priorwise.errors import ObjectiveError
from priorwise.exact.energy import Energy
from priorwise.exact.whitening import Whitening
from priorwise.models.replica import replicate, reset_to_eval, unwrap
from priorwise.models.runners.loop import parameter_uses
from priorwise.models.state import SavedState
from priorwise.models.statistical import Model
from priorwise.models.statistical.coordinates import Coordinates, Parameter
from priorwise.models.statistical.priors import OwnPrior
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Dirac
from priorwise.objective.losses import Returned
from priorwise.objective.losses.loss import per_row
from priorwise.objective.penalties import Penalty
from priorwise.objective.penalties.own import OwnPriors
from priorwise.objective.priors import Flat

_REAL, _POSITIVE = OwnPrior(Flat()), OwnPrior(Flat(constraints.positive))
LOG_NOISE = LOSS_PREFIX + "log_noise"
_LEAST_NOISE = 1e-11  # times the targets' spread: float64 can still measure such a curvature


class Target:
    """The minimiser of a job's objective, as an energy. The loss's parameters come last.

    Args:
        batches: all the data.
        integrates: whether the loss's parameters are random too, under its `weak_priors`.

    Attributes:
        temperature: the factor times the weight of the KL, by which the loss is divided.
        loss_priors: by the names after `LOSS_PREFIX`.
    """

    def __init__(self, job: Job, batches: Sequence[Batch], integrates: bool) -> None:
        info, objective = job.info, job.objective
        self.job, self.like = job, as_float64(job.run.like)
        self.batches = [
            b.map(lambda t: t.to(self.like.device)).cast(torch.float64) for b in batches
        ]
        found_sites = {s.name: s for group in objective.groups for s in group.sites}
        self.sites = tuple(found_sites[site.name] for site in info.sites)
        self.model = reset_to_eval(replicate(info.model, {}))
        if self.like.device != job.run.like.device:  # which lacks float64
            self.model.to(self.like.device)
        self._state = None if isinstance(self.model, Model) else SavedState(self.model)
        self._uses = parameter_uses(self.model, info.weights)
        self._penalties: dict[Penalty, list[Site]] = {}
        for site, penalty in penalties_of(objective.groups).items():
            self._kl_weight = penalty.entropy_weight
            if not isinstance(penalty, OwnPriors):
                self._penalties.setdefault(penalty, []).append(site)
        self.temperature = objective.factor * self._kl_weight
        self.loss_priors: dict[str, Normal] = {}
        if integrates and objective.loss_params:
            targets = [batch.target.to(self.like.device) for batch in batches]
            starts = to_device(without_prefix(objective.loss_params), self.like.device)
            found = objective.loss.weak_priors(targets, starts)
            self.loss_priors = {LOSS_PREFIX + name: prior for name, prior in found.items()}
        self.coordinates = self._coordinates()

    def _coordinates(self) -> Coordinates:
        info, objective = self.job.info, self.job.objective
        penalised = {site.name for sites in self._penalties.values() for site in sites}
        own = {name: prior for name, prior in info.priors.items() if name in info.weights}
        priors = {
            s.name: _POSITIVE if s.positive else _REAL for s in info.sites if s.name not in own
        }
        parameters = [
            Parameter(name, as_float64(info.weights[name]), prior, name not in penalised)
            for name, prior in (priors | own).items()
        ]
        for name, start in objective.loss_params.items():
            prior = OwnPrior(self.loss_priors[name]) if name in self.loss_priors else _REAL
            parameters.append(Parameter(name, as_float64(start), prior, name in self.loss_priors))
        for site in info.sites:
            if site.positive and not (info.weights[site.name] > 0).all():
                raise ObjectiveError(f"{site.name!r} is a positive parameter. Start it above 0.")
        frozen = {n: p for n, p in self.model.named_parameters() if n not in info.weights}
        return Coordinates.of(parameters, frozen if own else {})

    def output(self, values: Mapping[str, Tensor], batch: Batch) -> Any:
        """The model's output at these weights."""
        batch = batch.unlabelled().map(Tensor.clone)  # it may work in place
        weights = {use: values[name] for use, name in self._uses.items()}
        call = functools.partial(torch.func.functional_call, tie_weights=False)
        output = call(self.model, weights, batch.args, batch.kwargs)
        if self._state:  # a cache must not carry these weights to the next call
            self._state.restore()
        return unwrap(output, batch)

    def row_losses(self, values: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """Each row's loss, unweighted."""
        loss = self.job.objective.loss
        if isinstance(loss, Returned) and isinstance(self.model, Model):
            # The distribution is used as it is, and not rebuilt from columns of its parameters.
            inputs = batch.unlabelled().map(Tensor.clone)
            found: Distribution = self.model.evaluate(values, inputs.args, inputs.kwargs)
            target = (
                batch.target if batch.target.is_floating_point() else batch.target.to(self.like)
            )
            return -per_row(found.log_prob(loss.observed(found, target)))
        learned = without_prefix({name: values[name] for name in self.job.objective.loss_params})
        return loss(self.output(values, batch), batch.target, **learned)

    def total_loss(self, values: Mapping[str, Tensor]) -> Tensor:
        """The loss, summed over the rows by their weights."""
        sums = []
        for batch in self.batches:
            losses = self.row_losses(values, batch)
            sums.append((losses if batch.weight is None else losses * batch.weight).sum())
        return sum(sums[1:], sums[0])

    def _energy(self, with_loss: bool, flat: Tensor) -> Tensor:
        values, log_prior, _ = self.coordinates(flat)
        total = -log_prior
        for penalty, sites in self._penalties.items():
            mu = torch.cat([values[site.name].reshape(-1) for site in sites])
            point = Block(Dirac(), tuple(sites), mu, self.like.new_zeros(len(mu)))
            total = total + penalty.value(point) / self._kl_weight
        if not with_loss:
            return total
        return total + (self.total_loss(values) + self._rounding(values)) / self.temperature

    def _rounding(self, values: Mapping[str, Tensor]) -> Tensor | float:
        """What the targets' rounding errors cost. Without it, exact data would have no noise."""
        if (prior := self.loss_priors.get(LOG_NOISE)) is None:
            return 0.0
        shares = (2 * (prior.loc - values[LOG_NOISE])).exp() * _LEAST_NOISE**2
        return self.outputs * shares.mean() / 2

    @property
    def outputs(self) -> int:
        """How many numbers the model gives for all the rows."""
        info = self.job.info
        width = sum(tensor.numel() for tensor in tensors_in(info.output)) / info.batch.rows
        return round(width * sum(batch.rows for batch in self.batches))

    @functools.cached_property
    def energy(self) -> Energy:
        work = self.job.data.training.rows * self.job.info.work_per_row
        function = functools.partial(self._energy, True)
        return Energy(function, self.coordinates.start, self.outputs, work)

    @functools.cached_property
    def prior_energy(self) -> Energy:
        return Energy(
            functools.partial(self._energy, False), self.coordinates.start, 1, 0, few=True
        )

    @functools.cached_property
    def prior(self) -> Whitening:
        """The prior's scale along each coordinate, or 1 where it has none, around the start."""
        start = self.coordinates.start
        up, down = self.prior_energy(torch.stack([start + 0.5, start - 0.5]))[1]
        curvature = up - down
        scale = curvature.rsqrt().where(curvature > 0, start.abs().clamp(min=1))
        return Whitening.diagonal(start, scale)

    def reparameterised(self, points: Tensor) -> tuple[Self, Tensor] | None:
        if (found := self.coordinates.recentred(points)) is None:
            return None
        changed = copy.copy(self)
        changed.coordinates, points = found
        for stale in ("energy", "prior_energy", "prior"):
            vars(changed).pop(stale, None)
        return changed, points

    @property
    def has_evidence(self) -> bool:
        """Whether the loss is a log-likelihood, and every weight has a KL to a proper prior."""
        proper = (p.is_proper_kl(site) for p, sites in self._penalties.items() for site in sites)
        return self.job.objective.loss.is_log_loss and self.coordinates.is_proper and all(proper)
