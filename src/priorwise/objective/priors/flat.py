"""The improper flat distribution, which gives a parameter a shape and a support but no prior."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from priorwise.errors import ObjectiveError


class Flat(Distribution):
    """A constant density over `support`, for a parameter of a `pw.Model`. It is not normalised.

    >>> Flat(constraints.positive, [2]).log_prob(torch.ones(2))
    tensor([0., 0.])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, support: constraints.Constraint = constraints.real, shape: Sequence[int] | int = ()
    ) -> None:
        size = torch.Size([shape] if isinstance(shape, int) else shape)
        if not isinstance(support, constraints.Constraint) or support.event_dim > len(size):
            raise ObjectiveError(
                "Flat takes one of torch.distributions.constraints, and then a shape that suits "
                f"it, as in Flat(constraints.simplex, [3]). It got {support!r} and {tuple(size)}."
            )
        self._support, axes = support, len(size) - support.event_dim
        super().__init__(size[:axes], size[axes:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Flat":
        return Flat(self._support, [*batch_shape, *self.event_shape])

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(value.shape[: value.ndim - len(self.event_shape)])

    def __repr__(self) -> str:
        return f"Flat({self._support!r})"
