"""Where each parameter lies in a flat buffer."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

WIDTH = 16  # the numbers in one row of a flat buffer, and in one SIMD vector


class NamedShape(Protocol):
    """All that a layout needs to know of a parameter."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class Layout:
    """The places of several parameters in the last axis of a flat buffer, of length `size`.

    Each parameter is padded to whole rows of `WIDTH` numbers. A value that is constant within each
    parameter can then be stored once per row.
    """

    def __init__(self, sites: Sequence[NamedShape]) -> None:
        self._shapes = {site.name: site.shape for site in sites}
        self._sizes = [math.prod(site.shape) for site in sites]
        self._rows = [math.ceil(size / WIDTH) for size in self._sizes]
        self.size = WIDTH * sum(self._rows)

    def pieces(self, flat: Tensor) -> list[Tensor]:
        """A view of each parameter's entries in the last axis, without the padding."""
        padded = flat.split([WIDTH * rows for rows in self._rows], dim=-1)
        return [piece[..., :size] for piece, size in zip(padded, self._sizes, strict=True)]

    def read(self, flat: Tensor) -> Tensor:
        """A copy of the buffer without its padding."""
        return torch.cat(self.pieces(flat), dim=-1)

    def write(self, flat: Tensor, joined: Tensor) -> None:
        """Copies into the buffer a tensor that has no padding: the inverse of `read`."""
        for piece, values in zip(self.pieces(flat), joined.split(self._sizes, dim=-1), strict=True):
            piece.copy_(values)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter by name, as a view in its shape after the buffer's leading axes."""
        return {
            name: piece.view((*flat.shape[:-1], *shape))
            for piece, (name, shape) in zip(self.pieces(flat), self._shapes.items(), strict=True)
        }

    def pack(self, values: Sequence[Tensor]) -> Tensor:
        """One number or tensor per parameter, as the smallest grid that broadcasts to
        (1, rows, WIDTH)."""
        if any(value.numel() != 1 for value in values):
            return self.pack_members([value[None] for value in values], 1)
        numbers = torch.stack([value.reshape(()) for value in values])
        if (numbers == numbers[0]).all():
            return numbers[:1].view(1, 1, 1)
        repeats = numbers.new_tensor(self._rows, dtype=torch.long)
        return numbers.repeat_interleave(repeats)[None, :, None]

    def pack_members(self, values: Sequence[Tensor], members: int) -> Tensor:
        """One tensor per parameter, each with a first axis for the members, as a whole
        (members, rows, WIDTH) grid. Padding repeats a real entry, so formulas stay finite on it."""
        padded = []
        for value, shape, rows in zip(values, self._shapes.values(), self._rows, strict=True):
            missing_axes = (1,) * (len(shape) + 1 - value.ndim)
            value = value.reshape(len(value), *missing_axes, *value.shape[1:])
            flat = value.expand(members, *shape).reshape(members, -1)
            padded += [flat, flat[:, -1:].expand(-1, WIDTH * rows - flat.shape[1])]
        return torch.cat(padded, 1).view(members, -1, WIDTH)
