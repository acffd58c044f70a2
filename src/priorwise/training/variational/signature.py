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


class OutputSignature(nn.Module):
    """What has been seen of the model's calls. It is a module so that state dicts hold it.

    Attributes:
        classes: whether the outputs are logits for a softmax.
        settled: whether a backward pass has shown that. Until then it is a guess.
        output_axes: the number of axes of an output.
        inputs: the number of positional arguments.
    """

    def __init__(
        self, classes: bool, settled: bool = False, output_axes: int = 2, inputs: int = 1
    ) -> None:
        super().__init__()
        self.classes, self.settled = classes, settled
        self.output_axes, self.inputs = output_axes, inputs

    def to_state(self) -> list[int]:
        """The constructor's arguments."""
        return [self.classes, self.settled, self.output_axes, self.inputs]

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.to_state())

    def set_extra_state(self, state: Tensor) -> None:
        self.classes, self.settled, self.output_axes, self.inputs = state.tolist()

    def observe(self, args: tuple, output: Any) -> None:
        """Learns from one forward pass, and later from its gradient."""
        if self.settled or not isinstance(output := logits_of(output), Tensor):
            return
        self.inputs, self.output_axes = len(args), output.ndim
        if (shown := _shows_classes(output.detach())) is not None:
            self.classes = shown
        if output.grad_fn is not None:
            output.register_hook(functools.partial(self._observe_gradient, shown))

    def _observe_gradient(self, shown: bool | None, gradient: Tensor | None) -> None:
        """A loss on a softmax ignores a shift of all the logits, so its gradient sums to 0."""
        if gradient is None or self.settled:
            return
        if shown is not None:
            self.classes, self.settled = shown, True
        else:
            size, shift = gradient.float().abs().sum(), gradient.float().sum(-1).abs().sum()
            if 0 < size < torch.inf:
                self.classes, self.settled = bool(shift < _ROUNDING * size), True

    def loss(self) -> Loss:
        """The loss that the user's loop seems to compute."""
        return Categorical() if self.classes else Unstated()

    def target_axes(self, loss: Loss) -> int:
        return max(1, self.output_axes - loss.class_axes)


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
