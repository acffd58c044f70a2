"""Moves the factor and the loss's parameters during training, by the rows that are held out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise.data.folds import HeldOut
from priorwise.engine.hooks.automatic_factor import FactorController
from priorwise.engine.hooks.calibration import calibration
from priorwise.engine.objective import LOSS_PREFIX
from priorwise.engine.step import Step
from priorwise.engine.validation import measure_at_draws
from priorwise.objective.losses import Loss

_FIRST, _LAST = 0.1, 0.75  # the share of the steps done at the first and the last check of a noise
_MOST_CHECKS, _STEPS_PER_CHECK = 24, 50
_STARTING_NOISE = 0.3  # times the targets' spread; at 1, the prior would silence a deep network
LEAST_NOISE = 1e-4  # likewise
_OFFSETS = (0.0, -0.1, 0.1, -0.3, 0.3, -0.8, 0.8, -2.0, 2.0)  # tried for each loss parameter


class Setting(NamedTuple):
    """One candidate's factor, and its loss's parameters if they are steered."""

    factor: float
    loss_params: dict[str, Tensor]


def apply(step: Step, settings: Sequence[Setting]) -> None:
    """Gives each candidate's members, which are consecutive, its setting."""
    members = [each for each in settings for _ in range(len(step.factors) // len(settings))]
    step.factors.copy_(torch.tensor([each.factor for each in members], device="cpu"))
    if members[0].loss_params:
        names = [site.name.removeprefix(LOSS_PREFIX) for site in step.states[-1].group.sites]
        rows = [torch.cat([each.loss_params[name].flatten() for name in names]) for each in members]
        step.states[-1].place(torch.stack(rows))


class Steering:
    """The settings of a step whose members are, for each candidate, one copy for each fold.

    A network is trained beside the noise that it shows on held-out rows. The penalty then weighs
    against the loss as much as the real errors warrant, where a noise that was learned on the
    training rows would shrink as they were overfitted, and overfit them further. A classifier's
    factor follows its calibration, as under `factor="auto"`.

    Attributes:
        checks: the steps after which `adjust` is to be called.
    """

    def __init__(self, step: Step, held_out: HeldOut, factors: Sequence[float]) -> None:
        self._step, self._held_out, self._factors = step, held_out, factors
        job, objective, plan = step.job, step.job.objective, step.job.objective.plan
        assert plan is not None
        self._loss, steps = objective.loss, job.schedule.budget.steps
        self._controller, self.checks = None, list[int]()
        self._sizes_factor = bool(plan.factors)
        self.settings = [Setting(factor, starting_loss_params(step)) for factor in factors]
        if objective.steers_loss_params or plan.factors:
            count = max(2, min(_MOST_CHECKS, steps // _STEPS_PER_CHECK))
            shares = torch.linspace(_FIRST, _LAST, count, device="cpu")
            self.checks = sorted(set((shares * steps).ceil().long().tolist()))
        elif objective.factor_is_automatic:
            self._controller = FactorController(job, held_out.rows, share=1.0)
            self.checks = self._controller.checks

    def adjust(self) -> None:
        """Measures the held-out rows, and applies new settings."""
        step, held_out = self._step, self._held_out
        if self._controller:
            found = calibration(step, held_out.batches, held_out)
            self.settings = [Setting(self._controller.update(found, step.count), {})]
        else:
            outputs = measure_at_draws(step, held_out.batches, _flat_output, 1, step.count)
            by_row = outputs.view(
                len(self._factors), -1, held_out.rows, *step.job.info.output[0].shape
            )
            own = by_row[:, held_out.folds, torch.arange(held_out.rows, device=outputs.device)]
            self.settings = [*map(self._setting, own, self._factors, self.settings)]
        apply(step, self.settings)

    def _setting(self, output: Tensor, factor: float, before: Setting) -> Setting:
        if not output.isfinite().all():
            return before
        held_out, loss_params = self._held_out, before.loss_params
        if loss_params:
            least = starting_loss_params(self._step)["log_noise"] + math.log(LEAST_NOISE)
            loss_params = fitted_loss_params(self._loss, output, held_out.target, held_out.weight)
            loss_params["log_noise"] = loss_params["log_noise"].maximum(least)
        if self._sizes_factor:
            given = loss_params or self._loss.start(output, held_out.target)
            factor *= repetition(self._loss, given, output, held_out)
        return Setting(factor, loss_params)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        controller = self._controller and self._controller.state()
        settings = [*map(list, self.settings)]
        return {"factors": [*self._factors], "settings": settings, "controller": controller}

    def restore(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
        self._factors = state["factors"]
        self.settings = [Setting(*each) for each in state["settings"]]
        if self._controller:
            self._controller.restore(state["controller"])


def starting_loss_params(step: Step) -> dict[str, Tensor]:
    """The loss's parameters before any rows have been checked, if held-out rows are to set them."""
    objective = step.job.objective
    if not objective.steers_loss_params:
        return {}
    start = {name.removeprefix(LOSS_PREFIX): value for name, value in objective.loss_params.items()}
    return start | {"log_noise": start["log_noise"] + math.log(_STARTING_NOISE)}


@torch.no_grad()
def fitted_loss_params(
    loss: Loss, output: Tensor, target: Tensor, weight: Tensor
) -> dict[str, Tensor]:
    """The noise, and any other parameters of the loss, that suit these rows best."""
    best = loss.start(output, target)
    assert loss.likelihood is not None
    if loss.is_log_loss and loss.likelihood.has_normal_noise and (weight == weight[0]).all():
        return best  # its start is the optimum
    for name in [*best] * (2 if loss.learns_noise else 4):  # only a noise starts near its best
        tried = [best | {name: best[name] + offset} for offset in _OFFSETS]
        totals = torch.stack([loss(output, target, **each) @ weight for each in tried])
        best = tried[int(totals.nan_to_num(math.inf).argmin())]
    return best


def repetition(
    loss: Loss, loss_params: Mapping[str, Tensor], output: Tensor, held_out: HeldOut
) -> float:
    """How many times the data count each independent error: the design effect of survey sampling.

    It is the variance of the loss's gradient, summed within groups of near copies, over what that
    would be for independent rows. It is 1 for those, and k if each has a weight of k or k copies.
    Counts that vary more than their likelihood allows say less in the same way, as in a
    quasi-Poisson model.
    """
    with torch.enable_grad():
        output = output.detach().requires_grad_()
        (grads,) = torch.autograd.grad(loss(output, held_out.target, **loss_params).sum(), output)
    grads, weight = grads.reshape(len(grads), -1), held_out.weight[:, None]
    sums = torch.zeros_like(grads).index_add_(0, held_out.groups, weight * grads)
    if_independent = (weight * grads.square()).sum()
    ratio = float(sums.square().sum() / if_independent)
    if loss.is_log_loss and loss.has_log_link:
        ones = torch.ones_like(output)[None]
        root = loss.curvature_root(output.detach(), held_out.target, ones, **loss_params)
        expected = (weight * root.reshape(grads.shape).square()).sum()
        ratio *= max(1.0, float(if_independent / expected))
    return ratio if 0 < ratio < math.inf else 1.0


def _flat_output(output: Tensor, target: Tensor, **loss_params: Tensor) -> Tensor:
    return output.flatten()
