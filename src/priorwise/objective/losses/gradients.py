"""The derivatives of the default losses. On a small network, autograd would double the step."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from priorwise.objective.losses import Bernoulli, Categorical, Gaussian, Loss, StudentT
from priorwise.objective.losses.constants import constant
from priorwise.objective.losses.location_scale import LEAST_PREDICTED_NOISE

_HALF_LOG_TAU = math.log(math.tau) / 2
Result = tuple[Tensor, Tensor, dict[str, Tensor]]


def slopes_of(loss: Loss) -> Callable[..., Result] | None:
    if type(loss) is Categorical and not loss.weighted and loss.ignore_index is None:
        return _categorical
    if type(loss) is Bernoulli and not loss.weighted:
        return _bernoulli
    if type(loss) is Gaussian and loss.noise != "input":
        return functools.partial(_gaussian, loss.noise)
    if type(loss) is StudentT and loss.noise == "input" and loss.df is not None:
        return functools.partial(_student_t, loss.df)
    return None


def _categorical(
    output: Tensor, target: Tensor, others: Mapping[str, Tensor], weight: Tensor | None
) -> Result:
    # With the rows last, torch's softmax works on several of them at once.
    logs = output.mT.log_softmax(-2)
    labels = target.long().view(1, -1).expand(*logs.shape[:-2], 1, -1)
    chosen = logs.gather(-2, labels)
    slope = logs.exp_().scatter_(-2, labels, chosen.expm1())
    if weight is not None:
        chosen.mul_(weight.unsqueeze(-2))
        slope.mul_(weight.unsqueeze(-2))
    return chosen.sum((-2, -1)).neg_(), slope.mT, {}


def _bernoulli(
    output: Tensor, target: Tensor, others: Mapping[str, Tensor], weight: Tensor | None
) -> Result:
    signs = 1 - 2 * target.reshape(output.shape[-2:]).to(output.dtype)
    against = output * signs
    costs, slope = functional.softplus(against), against.sigmoid_().mul_(signs)
    if weight is not None:
        costs.mul_(weight.unsqueeze(-1))
        slope.mul_(weight.unsqueeze(-1))
    return costs.sum((-2, -1)), slope, {}


def _gaussian(
    noise: float | tuple[float, ...] | None,
    output: Tensor,
    target: Tensor,
    others: Mapping[str, Tensor],
    weight: Tensor | None,
) -> Result:
    learned = [value.view(*output.shape[:-2], 1, -1) for value in others.values()]
    log_noise = learned[0] if noise is None else constant(noise, output).log()
    inverse = log_noise.neg().exp_()
    gaps = (output - target.reshape(output.shape[-2:])).mul_(inverse)
    squares, slope = gaps.square(), gaps.mul_(inverse)
    costs = log_noise.add(squares, alpha=0.5).add_(_HALF_LOG_TAU)
    along_noise = squares.neg_().add_(1)
    if weight is not None:
        for each in (costs, slope, along_noise):
            each.mul_(weight.unsqueeze(-1))
    return costs.sum((-2, -1)), slope, {name: along_noise.sum(-2) for name in others}


def _student_t(
    df: float, output: Tensor, target: Tensor, others: Mapping[str, Tensor], weight: Tensor | None
) -> Result:
    """With a predicted scale, as the estimators for tables train."""
    log_area = math.log(math.pi * df) / 2 + math.lgamma(df / 2) - math.lgamma((df + 1) / 2)
    location, raw = output.mT.chunk(2, -2)  # with the rows last, as a stack holds them
    scale = functional.softplus(raw).add_(LEAST_PREDICTED_NOISE)
    gaps = (location - target.reshape(len(target), -1).T).div_(scale)
    excess = gaps.square().div_(df)
    costs = scale.log().add_(excess.log1p(), alpha=(df + 1) / 2).add_(log_area)
    along_gaps = gaps.div(excess.add_(1)).mul_((df + 1) / df)
    along_raw = raw.sigmoid().mul_(1 - along_gaps * gaps)
    slope = torch.cat([along_gaps.div_(scale), along_raw.div_(scale)], -2)
    if weight is not None:
        costs.mul_(weight.unsqueeze(-2))
        slope.mul_(weight.unsqueeze(-2))
    return costs.sum((-2, -1)), slope.mT, {}
