"""What the user's loop shows of the model's inputs, outputs and loss, which predictions need."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.data.batches import as_tensor
from priorwise.errors import ObjectiveError
from priorwise.models.replica import logits_of
from priorwise.objective.losses import Categorical, Loss, Unstated

_ROUNDING = 0.02  # allows for bfloat16


class Usage(nn.Module):
    """Until a backward pass has `settled` it, `classes` is a guess from the last layer's shape."""

    def __init__(self, classes: bool) -> None:
        super().__init__()
        self.classes, self.settled, self.output_axes, self.inputs = classes, False, 2, 1

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.classes, self.settled, self.output_axes, self.inputs])

    def set_extra_state(self, state: Tensor) -> None:
        self.classes, self.settled, self.output_axes, self.inputs = state.tolist()

    def watch(self, args: tuple, output: Any) -> None:
        if self.settled or not isinstance(output := logits_of(output), Tensor):
            return
        self.inputs, self.output_axes = len(args), output.ndim
        if (shown := _shows_classes(output.detach())) is not None:
            self.classes = shown
        if output.grad_fn is not None:
            output.register_hook(functools.partial(self._judge, shown))

    def _judge(self, shown: bool | None, gradient: Tensor | None) -> None:
        """A loss on a softmax ignores a shift of all the logits, so its slopes sum to 0."""
        if gradient is None or self.settled:
            return
        if shown is not None:
            self.classes, self.settled = shown, True
        else:
            size, shift = gradient.float().abs().sum(), gradient.float().sum(-1).abs().sum()
            if 0 < size < torch.inf:
                self.classes, self.settled = bool(shift < _ROUNDING * size), True

    def loss(self) -> Loss:
        return Categorical() if self.classes else Unstated()

    def target_axes(self, loss: Loss) -> int:
        return max(1, self.output_axes - isinstance(loss.likelihood, Categorical))


def _shows_classes(output: Tensor) -> bool | None:
    """Whether it is for a softmax, if its values tell. Probabilities have had theirs."""
    if output.ndim < 2 or output.shape[-1] < 2:
        return False
    tolerance, output = _ROUNDING if output.element_size() < 4 else 1e-5, output.float()
    if (output.logsumexp(-1).abs() < tolerance).all():
        return True
    return False if (output >= 0).all() and ((output.sum(-1) - 1).abs() < tolerance).all() else None


def learned_values(loss: Loss, given: Mapping[str, Any] | None, like: Tensor) -> dict[str, Tensor]:
    """The loss's own parameters, if they are enough for it to predict with."""
    learned = {n: as_tensor(v, like.dtype).to(like, copy=True) for n, v in (given or {}).items()}
    try:
        if loss.likelihood is not None:
            loss.likelihood.distribution(like.new_zeros(1, 2), **learned)
    except KeyError as error:
        raise ObjectiveError(
            f"{loss!r} learns {error} in pw.fit, but your loop did not tell it. Fix the value, as "
            f"in pw.losses.Gaussian(noise=0.5), or pass learned={{{error}: ...}}."
        ) from None
    except (RuntimeError, ValueError, IndexError, TypeError):
        pass  # the trial output has the wrong shape for it, which says nothing
    return learned
