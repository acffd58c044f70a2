"""Squared error and log loss in one form, for the solvers that fit all the members at once.

Responses and outputs have the output on their first axis. One response is a quantity, and several
are the indicators of classes. Either way, the loss's gradient is the expected response less the
observed one.
"""

import torch
from torch import Tensor


def expected(outputs: Tensor) -> Tensor:
    """The responses that these outputs predict."""
    return outputs if len(outputs) == 1 else outputs.softmax(0)


def constant_outputs(responses: Tensor, weights: Tensor) -> Tensor:
    """Each member's best outputs without inputs, as (output, member). No class is ruled out."""
    sums, total = responses @ weights.T, weights.sum(1)
    return sums / total if len(responses) == 1 else ((sums + 0.1) / total).log()


def mean_loss(outputs: Tensor, responses: Tensor, weight: Tensor) -> float:
    """The weighted mean over the rows, in nats. A quantity has Gaussian noise of the best size."""
    share = weight / weight.sum()
    if len(outputs) == 1:
        return float((share @ (outputs - responses)[0].square() + 1e-12).log()) / 2
    return -float(share @ torch.linalg.vecdot(outputs.log_softmax(0), responses, dim=0))
