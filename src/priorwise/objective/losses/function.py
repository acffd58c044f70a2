"""Any function of the output and the target as a loss."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from priorwise.errors import DataError, ObjectiveError, PriorwiseError
from priorwise.objective.losses.base import Loss, per_row, same_but_for_ones


class Function(Loss):
    """function(output, target), summed over every axis but the rows. It is no likelihood."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor]) -> None:
        if isinstance(function, torch.nn.Module) and any(
            p.requires_grad for p in function.parameters()
        ):
            raise ObjectiveError(
                f"{name_of(function)} has parameters of its own, which fit would not train. Move "
                "them into the model, or subclass pw.losses.Loss and return them from `start`."
            )
        self._function = function
        self._from_torch = type(function).__module__ == torch.nn.MSELoss.__module__

    def _values(self, output: Any, target: Tensor) -> Tensor:
        # Torch's losses would broadcast (n, 1) against (n,). A user's own may expect either.
        if self._from_torch and same_but_for_ones(output.shape, target.shape):
            indices = isinstance(self._function, torch.nn.MultiLabelMarginLoss)
            target = target.reshape(output.shape).to(target.dtype if indices else output.dtype)
        return self._function(output, target)

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        return per_row(self._values(output, target))

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        shape = self._trial(output, target)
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
        if len(shape) > 1:
            twice = self._trial(torch.cat([output, output]), torch.cat([target, target]))
            return twice[1:] != shape[1:]
        # A sum may hide it. Then rows mix, and stop doing so once the shapes are the same.
        if output.shape != target.shape and same_but_for_ones(output.shape, target.shape):
            with contextlib.suppress(Exception):  # the user's code need not take other shapes
                alike = target.reshape(output.shape)
                return self._mixes_rows(output, target) and not self._mixes_rows(output, alike)
        return False

    def _mixes_rows(self, output: Tensor, target: Tensor) -> bool:
        among, apart = self(output, target)[:2], self(output[:2], target[:2])
        return not torch.allclose(among, apart, rtol=1e-3, equal_nan=True)

    def _trial(self, output: Any, target: Tensor) -> tuple[int, ...]:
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
        return name_of(self._function)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


@dataclass(frozen=True, repr=False)
class Unstated(Loss):
    """Stands for the loss of a user's own loop, which priorwise never saw."""

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        raise ObjectiveError(
            "The loss of your own loop is not known. State it: bnn.posterior(loss=...)."
        )

    def __repr__(self) -> str:
        return "an unstated loss (see bnn.posterior(loss=...))"
