"""Notices a change to the frozen parameters, which a posterior shares with the user's model."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.errors import ModelError

_MOST_KEPT_WHOLE = 2**12  # numbers
_STRIDE = 61  # a prime, so that the sample meets every row and every column
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class FrozenParameters:
    """A record of a model's parameters that are not `trained`, in a sixtieth of their memory."""

    def __init__(self, model: nn.Module, trained: Collection[str]) -> None:
        self._records = {
            name: _Record(parameter)
            for name, parameter in model.named_parameters()
            if name not in trained and parameter.layout == torch.strided and not parameter.is_meta
        }

    def check(self) -> None:
        """Refuses to go on if one has other values than it had."""
        for name, record in self._records.items():
            if not record.holds():
                raise ModelError(
                    f"The frozen parameter {name!r} has changed since the fit. A posterior shares "
                    "frozen parameters with your model, so its predictions would be wrong. Put "
                    "the values back. If you will go on to change a model, fit a deep copy of it."
                )


class _Record:
    """A sample of a tensor's numbers, and the sum of all their bits.

    The sum is taken again only after a write that torch has counted. The sample also shows those
    that it does not count, such as through `.data`.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._sample, self._sum = self._sampled().clone(), self._summed()
        self._version = compat.version_or_zero(self._tensor)

    def holds(self) -> bool:
        version = compat.version_or_zero(self._tensor)
        if not torch.equal(self._sampled(), self._sample):
            return False
        if version != self._version and not torch.equal(self._summed(), self._sum):
            return False
        self._version = version
        return True

    def _bits(self) -> Tensor:
        """Its numbers as integers, which compare and add exactly, in their order in memory."""
        tensor = self._tensor.detach()
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        flat = tensor.permute(order).contiguous().view(-1)
        return flat.view(_BITS.get(tensor.element_size(), torch.int32))

    def _sampled(self) -> Tensor:
        bits = self._bits()
        return bits if len(bits) <= _MOST_KEPT_WHOLE else bits[::_STRIDE]

    def _summed(self) -> Tensor:
        bits = self._bits()
        return bits.sum(dtype=bits.dtype)  # it wraps round; a wider type would take a copy
