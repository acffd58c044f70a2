"""Finds out, by trying it, whether a loss of the user's own reads the output as logits."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from priorwise.objective.losses.discrete import Bernoulli, Categorical
from priorwise.objective.losses.loss import Likelihood, Loss

_LOGITS = (-1.5, 0.3, -0.6, 0.8)  # one for each row of the trial
_TOLERANCE = 1e-3

Costs = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def implied_likelihood(
    loss: Loss, learned: Mapping[str, Tensor], output: Tensor, target_axes: int
) -> Likelihood | None:
    """`Categorical` or `Bernoulli`, if the loss treats outputs like this one as their logits."""

    def costs(logits: Tensor, labels: Tensor) -> Tensor:
        return loss(logits.clone(), labels, **learned)

    trials: list[tuple[Likelihood, Callable[[], bool]]] = []
    if output.ndim == target_axes + 1 and output.is_floating_point():
        for dim in [d for d in dict.fromkeys((output.ndim - 1, 1)) if output.shape[d] > 1]:
            trials.append((Categorical(dim), lambda d=dim: _reads_a_softmax(costs, output, d)))  # type: ignore[misc]
    trials.append((Bernoulli(), lambda: _reads_a_sigmoid(costs, output, target_axes)))
    for likelihood, trial in trials:
        try:
            if trial():
                return likelihood
        except Exception:  # the user's code need not take labels at all
            continue
    return None


def _rows(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor with rows of this shape, each filled with one of `_LOGITS`."""
    return like.new_tensor(_LOGITS).view(-1, *[1] * len(shape)).expand(-1, *shape).clone()


def _reads_a_softmax(costs: Costs, output: Tensor, dim: int) -> bool:
    """Whether it rewards the label's own output, and ignores a shift of them all.

    A model that ends in a log-softmax has taken the shift out itself.
    """
    logits = _rows(output, output.shape[1:])
    labels = torch.ones_like(logits.select(dim, 0), dtype=torch.long)
    logits.select(dim, 1).zero_()
    raised = logits.clone()
    raised.select(dim, 1).add_(1)
    if (output.logsumexp(dim).abs() < _TOLERANCE).all():
        return _falls(*(costs(each.log_softmax(dim), labels) for each in (logits, raised)))
    before = costs(logits, labels)
    is_invariant = torch.allclose(before, costs(logits + 3, labels), _TOLERANCE, _TOLERANCE)
    return is_invariant and _falls(before, costs(raised, labels))


def _reads_a_sigmoid(costs: Costs, output: Tensor, target_axes: int) -> bool:
    """Whether a 1 costs less as the output rises, and a 0 is its mirror image, up to a weight."""
    logits = _rows(output, output.shape[1:])
    ones = torch.ones_like(logits)
    ones = ones.squeeze(-1) if ones.ndim > target_axes else ones
    ones = ones[..., None] if ones.ndim < target_axes else ones
    for_one, for_zero = costs(logits, ones), costs(-logits, 0 * ones)
    ratios = for_one / for_zero
    is_mirrored = torch.allclose(ratios, ratios[:1], _TOLERANCE)
    return is_mirrored and _falls(for_one, costs(logits + 4, ones))


def _falls(before: Tensor, after: Tensor) -> bool:
    return bool((after <= before).all() and (after < before).any())
