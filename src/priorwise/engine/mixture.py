"""The gradient of a loss that mixes the draws, such as `Predictive`, from the usual runners.

With S samples of the weights, a row costs L = -log mean_s exp(-loss_s). Its gradient in sample s is
that of loss_s, times exp(L - loss_s) / S. So a first pass finds every loss_s, and a second is the
ordinary backward pass, with those ratios as the rows' weights.

Points are mixed as any family is: by a few independent draws from the posterior, here a few picks
among them for each row. If each row met them all, each point would settle on rows of its own, and
a learned noise would shrink to fit those.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from priorwise._util.randomness import rewound_rng
from priorwise.data.batches import Batch
from priorwise.engine.job import Job
from priorwise.engine.schedules import MIXED_DRAWS
from priorwise.errors import ObjectiveError
from priorwise.models.runners import LossFn, RowLoss, Runner
from priorwise.posterior.metrics import mixture_loss


class Mixture:
    """The loss of the mixture over a step's samples. In a sweep, each member has its own.

    `gather` adds the members of other processes to this one's, and `local` takes them away again.
    """

    def __init__(
        self,
        job: Job,
        loss: LossFn,
        gather: Callable[[Tensor], Tensor],
        local: Callable[[Tensor], Tensor],
    ) -> None:
        objective, weight = job.objective, job.info.batch.weight
        self._draws, self._is_ensemble = job.schedule.budget.draws, bool(objective.members)
        self._loss, self._value_and_grad, self._gather = loss, objective.loss.value_and_grad, gather
        self._local, self._picks = local, 0
        if self._is_ensemble and not objective.has_scales:
            self._picks = job.run.options.draws or MIXED_DRAWS
        if self._picks == 1 or (
            objective.has_scales and self._draws == 1 and not self._is_ensemble
        ):
            raise ObjectiveError(
                f"{objective.loss!r} averages the predictions of a step's draws, and there is only "
                "one. Raise `draws`, or leave it out."
            )
        if not self._is_ensemble and any(group.linearised for group in objective.groups):
            raise ObjectiveError(
                f"{objective.loss!r} trains a posterior's spread, and a linearised one gets its "
                "spread after training. Use family='gaussian', or pw.Particles(m)."
            )
        if job.run.processes.mode == "fsdp" or (weight is not None and weight.ndim == 2):
            raise ObjectiveError(
                f"{objective.loss!r} takes neither distributed='fsdp' nor a sample_weight for each "
                "member. Use 'ddp' or 'members', and one weight for each row."
            )

    def backward(self, runner: Runner, batch: Batch) -> Tensor:
        """As `Runner.backward`, but each sample's sum is that of its mixture."""
        # Both passes must meet the same dropout.
        rewound = rewound_rng(batch.target.device) if runner.runs_user_code else None
        with torch.no_grad(), rewound or contextlib.nullcontext():
            copy = batch.map(Tensor.clone)  # a model may work in place
            losses = runner.outputs(copy, RowLoss(self._loss, copy, summed=False))
        if self._picks:
            mixed, ratios = self._of_picks(losses)
        else:
            mixed = self._of_all(losses)
            ratios = (mixed - losses).exp_()
        if batch.weight is not None:
            ratios, mixed = ratios * batch.weight, mixed * batch.weight
        runner.backward(batch._replace(weight=ratios.T), self._loss, self._value_and_grad)
        return mixed.sum(1)

    def _of_all(self, losses: Tensor) -> Tensor:
        """For each sample and row, the loss of the mixture that the sample is in."""
        if self._is_ensemble:
            return mixture_loss(self._gather(losses)).expand_as(losses)
        by_member = losses.unflatten(0, (-1, self._draws))
        return mixture_loss(by_member).repeat_interleave(self._draws, 0)

    def _of_picks(self, losses: Tensor) -> tuple[Tensor, Tensor]:
        """The same for a random mixture of points, and the rows' weights for each point."""
        every = self._gather(losses)
        picks = torch.randint(len(every), (self._picks, every.shape[1]), device=every.device)
        picked = every.gather(0, picks)
        shares = torch.zeros_like(every).scatter_add_(0, picks, picked.neg().softmax(0))
        return mixture_loss(picked).expand_as(losses), len(every) * self._local(shares)
