"""The derivatives of the two default losses. On a small network, autograd would double the step."""

import functools
import math
from collections.abc import Mapping

from torch import Tensor

from priorwise.network.row_loss import Slopes
from priorwise.objective.losses import Categorical, Gaussian, Loss
from priorwise.objective.losses.constants import constant

_HALF_LOG_TAU = math.log(math.tau) / 2
Result = tuple[Tensor, Tensor, dict[str, Tensor]]


def slopes_of(loss: Loss) -> Slopes | None:
    if type(loss) is Categorical and not loss.weighted and loss.ignore_index is None:
        return _categorical
    if type(loss) is Gaussian and loss.noise != "input":
        return functools.partial(_gaussian, loss.noise)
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


def _gaussian(
    noise: float | tuple[float, ...] | None,
    output: Tensor,
    target: Tensor,
    others: Mapping[str, Tensor],
    weight: Tensor | None,
) -> Result:
    learned = [value.unsqueeze(-2) for value in others.values()]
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
