"""Where each parameter lies in a flat buffer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.kernels.lanes import WIDTH
from priorwise.objective.block import Site


class Layout:
    """Each parameter starts on a new row of `WIDTH` numbers, so what is constant within a
    parameter is stored once per row."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = tuple(sites)
        self._rows = [math.ceil(site.size / WIDTH) for site in sites]
        self.size = WIDTH * sum(self._rows)

    def pieces(self, flat: Tensor) -> list[Tensor]:
        """A view of each parameter's entries in the last axis, without the padding."""
        padded = flat.split([WIDTH * rows for rows in self._rows], dim=-1)
        return [piece[..., : site.size] for piece, site in zip(padded, self.sites, strict=True)]

    def read(self, flat: Tensor) -> Tensor:
        """A copy without the padding."""
        return torch.cat(self.pieces(flat), dim=-1)

    def write(self, flat: Tensor, joined: Tensor) -> None:
        """The inverse of `read`."""
        values = joined.split([site.size for site in self.sites], dim=-1)
        for piece, own in zip(self.pieces(flat), values, strict=True):
            piece.copy_(own)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            site.name: piece.view((*flat.shape[:-1], *site.shape))
            for piece, site in zip(self.pieces(flat), self.sites, strict=True)
        }

    def pack(self, values: Sequence[Tensor]) -> Tensor:
        """One value or tensor per parameter, as the smallest grid that broadcasts to
        (1, rows, WIDTH). Padding repeats a real entry, so formulas stay finite on it."""
        if all(value.numel() == 1 for value in values):
            each = torch.stack([value.reshape(()) for value in values])
            if (each == each[0]).all():
                return each[:1].view(1, 1, 1)
            return each.repeat_interleave(each.new_tensor(self._rows, dtype=torch.long))[
                None, :, None
            ]
        return self.pack_members([value[None] for value in values], 1)

    def pack_members(self, values: Sequence[Tensor], members: int) -> Tensor:
        """As a whole (members, rows, WIDTH) grid, for values whose first axis is the member."""
        padded = []
        for value, site, rows in zip(values, self.sites, self._rows, strict=True):
            missing = (1,) * (len(site.shape) + 1 - value.ndim)
            value = value.reshape(len(value), *missing, *value.shape[1:])
            flat = value.expand(members, *site.shape).reshape(members, -1)
            padded += [flat, flat[:, -1:].expand(-1, WIDTH * rows - site.size)]
        return torch.cat(padded, 1).view(members, -1, WIDTH)
