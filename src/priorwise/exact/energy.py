"""An `Energy` gives a negative log-density and its gradient at many points at once."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.runtime import uncompiled, unvalidated_distributions
from priorwise.exact.tape import Tape, Unrecordable
from priorwise.models.widening import Widening

_FEWEST_CHAINS, _MOST_CHAINS = 16, 64
_CACHED_NUMBERS, _MOST_TAPED_NUMBERS, _MOST_NUMBERS = 2**14, 2**19, 2**21  # in one tensor
_EAGER_NANOSECONDS, _NANOSECONDS_PER_NUMBER = 1e6, 30


class Energy:
    """`function` of one point, for any number of points. Where it is not finite, it is infinite.

    The points run as one batch under `vmap`, from a tape if that agrees with running them. A
    function that `vmap` refuses, such as one that branches on a parameter, runs in a loop.

    Args:
        example: a point at which the function works.
        numbers: the size of the largest tensor that it makes, such as the model's output.
        work: its multiplications.
        few: whether it will be called too seldom to repay a tape.

    Attributes:
        chains: how many points it is best given at a time.
        cost: a rough count of the nanoseconds that so many take. No clock is read.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        example: Tensor,
        numbers: int,
        work: int,
        few: bool = False,
    ) -> None:
        self._function, self.size = function, len(example)
        numbers += self.size
        self.chains = max(_FEWEST_CHAINS, min(_MOST_CHAINS, _CACHED_NUMBERS // numbers // 8 * 8))
        self._width = max(1, min(self.chains, _MOST_NUMBERS // numbers))
        arithmetic = self.chains * (_NANOSECONDS_PER_NUMBER * numbers + work / 4)
        self.cost = _EAGER_NANOSECONDS + arithmetic
        self._tape: Tape | None = None
        self._run: Callable[[Tensor], Sequence[Tensor]] = self._in_turn
        shape = (self._width, self.size)
        first, second = example + 1e-3 * torch.randn(2, *shape, device="cpu").to(example)
        for batches_new_tensors in (False, True):
            together = functools.partial(self._together, batches_new_tensors)
            with contextlib.suppress(RuntimeError, TypeError):
                expected, self._run = together(second), together
                break
        else:
            self.chains = self._width = _FEWEST_CHAINS // 2
            self.cost = self.chains * _EAGER_NANOSECONDS + arithmetic
            return
        if self._width * numbers <= _MOST_TAPED_NUMBERS and not few:
            with contextlib.suppress(Unrecordable, RuntimeError, TypeError, ValueError):
                tape = Tape(together, first)
                if all(map(_agree, tape(second), expected)):
                    self._tape, self.cost = tape, tape.cost * self.chains / self._width

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's energy and gradient. The gradient is 0 where the energy is infinite."""
        if len(points) <= self._width:
            return self._piece(points)
        values, gradients = zip(*map(self._piece, points.split(self._width)), strict=True)
        return torch.cat(values), torch.cat(gradients)

    def _piece(self, points: Tensor) -> tuple[Tensor, Tensor]:
        count = len(points)
        if self._tape is not None and count == self._width:
            values, gradients = self._tape(points)
        elif self._tape is not None and self._tape.cost < 10 * count * _EAGER_NANOSECONDS:
            padded = torch.cat([points, points[:1].expand(self._width - count, -1)])
            values, gradients = (each[:count] for each in self._tape(padded))
        else:
            values, gradients = self._run(points)
        # An infinite or NaN gradient, times 0, is NaN.
        values = values.add(gradients.sum(1), alpha=0.0).nan_to_num_(*[torch.inf] * 3)
        return values, gradients.nan_to_num(0.0, 0.0, 0.0)

    def _together(self, batches_new_tensors: bool, points: Tensor) -> Sequence[Tensor]:
        def one(point: Tensor) -> Tensor:
            with Widening(point.dtype, point.new_zeros(()) if batches_new_tensors else None):
                return self._function(point)

        with _evaluating():
            points = points.detach().requires_grad_()
            return _with_gradient(torch.vmap(one)(points), points)

    def _in_turn(self, points: Tensor) -> Sequence[Tensor]:
        with _evaluating():
            points = points.detach().requires_grad_()
            with Widening(points.dtype):
                values = [self._function(point) for point in points]
            return _with_gradient(torch.stack(values), points)


@contextlib.contextmanager
def _evaluating() -> Iterator[None]:
    with torch.enable_grad(), uncompiled(), unvalidated_distributions(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def _with_gradient(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    if not values.requires_grad:
        return values, torch.zeros_like(points)
    (gradients,) = torch.autograd.grad(values.sum(), points, materialize_grads=True)
    return values.detach(), gradients


def _agree(found: Tensor, expected: Any) -> bool:
    is_finite = expected.isfinite()
    tolerance = torch.finfo(found.dtype).eps ** 0.5 * expected[is_finite].abs().sum()
    return bool(is_finite.any() and (found - expected)[is_finite].abs().sum() <= tolerance)
