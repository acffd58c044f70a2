"""Losses made from the user's functions, and the stand-in for a loss that was never given."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from priorwise.errors import DataError, ObjectiveError, PriorwiseError
from priorwise.objective.distributions import elementwise, support_of
from priorwise.objective.losses.loss import Likelihood, Loss, per_row, same_when_squeezed

_EXAMPLE = "FromDistribution(lambda output: torch.distributions.Gamma(2.0, output.exp()))"


class FunctionLoss(Loss):
    """The loss function(output, target), summed over each row. It has no likelihood."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor]) -> None:
        parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
        if any(parameter.requires_grad for parameter in parameters):
            raise ObjectiveError(
                f"{_name_of(function)} has parameters of its own, which fit would not train. Move "
                "them into the model, or subclass pw.losses.Loss and return them from `start`."
            )
        self.function = function
        self._from_torch = type(function).__module__ == torch.nn.MSELoss.__module__

    def _values(self, output: Any, target: Tensor) -> Tensor:
        # Torch's losses would broadcast (n, 1) against (n,). A user's function may expect either.
        if self._from_torch and same_when_squeezed(output.shape, target.shape):
            takes_indices = isinstance(self.function, torch.nn.MultiLabelMarginLoss)
            dtype = target.dtype if takes_indices else output.dtype
            target = target.reshape(output.shape).to(dtype)
        return self.function(output, target)

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        return per_row(self._values(output, target))

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        shape = self._checked_shape(output, target)
        if shape[:1] != target.shape[:1]:
            raise ObjectiveError(
                f"The loss must give one value per example, but for {len(target)} rows {self!r} "
                f"gave shape {shape}. Do not average or sum over rows: use reduction='none'. "
                "To predict probabilities or intervals, use a likelihood instead, such as "
                "pw.losses.Categorical() or pw.losses.Gaussian()."
            )
        if isinstance(output, Tensor) and self._broadcasts(output, target, shape):
            raise DataError(
                f"{self!r} gave shape {shape}: it compares every output with every target, "
                f"since their shapes, {tuple(output.shape)} and {tuple(target.shape)}, "
                "broadcast. Give them one shape, for instance with output.squeeze(-1)."
            )
        return {}

    def _broadcasts(self, output: Tensor, target: Tensor, shape: tuple[int, ...]) -> bool:
        """Whether the function compares every output with every target. `shape` is its result's."""
        if len(shape) > 1:
            twice = self._checked_shape(torch.cat([output, output]), torch.cat([target, target]))
            return twice[1:] != shape[1:]
        # A sum may hide it. Then rows mix, and stop doing so once the shapes are the same.
        if output.shape != target.shape and same_when_squeezed(output.shape, target.shape):
            with contextlib.suppress(Exception):  # the user's code need not take other shapes
                reshaped = target.reshape(output.shape)
                return self._mixes_rows(output, target) and not self._mixes_rows(output, reshaped)
        return False

    def _mixes_rows(self, output: Tensor, target: Tensor) -> bool:
        """Whether the loss of the first two rows depends on the other rows."""
        in_batch, alone = self(output, target)[:2], self(output[:2], target[:2])
        return not torch.allclose(in_batch, alone, rtol=1e-3, equal_nan=True)

    def _checked_shape(self, output: Any, target: Tensor) -> tuple[int, ...]:
        """The shape of the function's result, which is refused unless it is a float tensor."""
        try:
            values = self._values(output, target)
        except PriorwiseError:
            raise
        except Exception as error:
            raise ObjectiveError(
                f"{self!r} failed on the first batch ({error}). A loss takes (output, target) and "
                "returns one value per row. A function from the output to a torch distribution "
                "goes in pw.losses.FromDistribution."
            ) from error
        if not isinstance(values, Tensor) or not values.is_floating_point():
            found = values.dtype if isinstance(values, Tensor) else type(values).__name__
            raise ObjectiveError(
                f"{self!r} returns {found}, which has no gradient. "
                "Compute a float tensor with torch operations."
            )
        return tuple(values.shape)

    def __repr__(self) -> str:
        return _name_of(self.function)


@dataclass(frozen=True, repr=False)
class FromDistribution(Likelihood):
    """The likelihood -function(output).log_prob(y), where `function` returns a torch distribution.

    >>> waiting = FromDistribution(lambda output: torch.distributions.Exponential(output.exp()))
    >>> waiting(torch.zeros(1), torch.tensor([2.0]))
    tensor([2.])
    """

    function: Callable[[Any], Distribution]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ObjectiveError(
                f"{self.function!r} is not a function of the model's output. Write {_EXAMPLE}."
            )

    def distribution(self, output: Any, /, **learned: Tensor) -> Distribution:
        return elementwise(self.function(output))  # a row's targets are summed over anyway

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        try:
            distribution = self.distribution(output)
        except (TypeError, ValueError) as error:
            first_line = str(error).partition("\n")[0]
            raise ObjectiveError(
                f"{self!r} failed on the model's output: {first_line}\n"
                f"Map the output into each parameter's range, as in {_EXAMPLE}."
            ) from error
        if not isinstance(distribution, Distribution):
            raise ObjectiveError(
                f"{self!r} returns a {type(distribution).__name__}, not a torch distribution. "
                f"Write {_EXAMPLE}, or pass a function of (output, target) as the loss itself."
            )
        if distribution.batch_shape[:1] != target.shape[:1]:
            raise ObjectiveError(
                f"{self!r} gives a batch of shape {tuple(distribution.batch_shape)} for "
                f"{len(target)} rows. Keep the rows as the first axis of its parameters."
            )
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        check_support(self.distribution(output), target)

    def __repr__(self) -> str:
        return f"FromDistribution({_name_of(self.function)})"


def check_support(distribution: Distribution, target: Tensor) -> None:
    """Refuses a target that is impossible under a distribution of this kind."""
    support = support_of(distribution)
    # Bounds that are tensors belong to the first batch's rows, not to these.
    varies_by_row = any(isinstance(bound, Tensor) for bound in vars(support).values())
    if varies_by_row or support.event_dim or support is constraints.real:
        return
    wrong = target[~support.check(target if target.is_floating_point() else target.long())]
    if len(wrong):
        raise DataError(
            f"The target {float(wrong[0]):g} is impossible under "
            f"{type(distribution).__name__}, whose support is {support}. "
            "Drop such rows, or choose a distribution that covers them."
        )


@dataclass(frozen=True, repr=False)
class Unstated(Loss):
    """The stand-in for the loss of a user's training loop, which priorwise never saw."""

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        raise ObjectiveError(
            "The loss of your own loop is not known. State it: bnn.posterior(loss=...)."
        )

    def __repr__(self) -> str:
        return "an unstated loss (see bnn.posterior(loss=...))"


def as_loss(given: Any) -> Loss:
    """The `Loss` that a user's `loss` argument stands for."""
    if isinstance(given, Loss):
        return given
    if isinstance(given, type):
        raise ObjectiveError(f"{given.__name__} is a class. Make one: {given.__name__}(...).")
    if callable(given):
        return FunctionLoss(given)
    raise ObjectiveError(
        f"{given!r} is not a loss. Use one of pw.losses, such as pw.losses.Categorical() or "
        "pw.losses.Gaussian(noise=0.5), or a function of (output, target)."
    )


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or type(function).__name__
