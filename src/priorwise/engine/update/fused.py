"""A part whose whole update is one elementwise pass over flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from priorwise.engine.update.group import GroupBuffers, GroupState, Variant
from priorwise.engine.update.remainder import feature_places
from priorwise.engine.update.rule import PARTICLE_STATE
from priorwise.engine.update.slopes import fused_pass
from priorwise.kernels.lanes import WIDTH, Kernel, LaneOperations
from priorwise.kernels.tensor_kernel import TensorKernel
from priorwise.objective.block import Block, map_positive
from priorwise.objective.families import MeanField

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup

_MOST_UNROLLED_DRAWS = 32


def can_fuse(part: ParameterGroup) -> bool:
    return isinstance(part.family, MeanField) and part.forms is not None


class FusedState(GroupState):
    """`backend` is "lanes" (CPU only), "tensors", or "compiled" for tensors under torch.compile."""

    def __init__(self, variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> None:
        super().__init__(variants, buffers, backend)
        part = self.part
        assert part.forms is not None
        self.tensors = self._state(variants)
        self._saved = [name for name in self.tensors if not name.startswith(("weight", "gradient"))]
        self._saved.append("unit")  # it follows the starting weights, which a resumed fit lacks
        self.tensors |= {name: rate.view(1, 1, 1) for name, rate in buffers.rates.items()}
        self.tensors["factor"] = buffers.factors.view(-1, 1, 1)
        constants = [*map(self._constants, variants)]
        self.tensors |= {name: _joined([own[name] for own in constants]) for name in constants[0]}
        draws = buffers.weights.shape[1]
        form = part.forms[0]
        positive = part.sites[0].positive
        function = fused_pass(
            part.family,
            positive,
            form.closed,
            form.remainder,
            sum(name.startswith("feature") for name in self.tensors),
            draws,
            buffers.antithetic,
            part.temperature,
        )
        self.kernel: Callable[[int], None]
        if (
            backend == "lanes"
            and draws <= _MOST_UNROLLED_DRAWS
            and function.runs_on(LaneOperations)
        ):
            self.kernel = Kernel(function, self.tensors)
        else:
            self.kernel = TensorKernel(function, self.tensors, compiled=backend == "compiled")

    def _state(self, variants: Sequence[Variant]) -> dict[str, Tensor]:
        buffers, starts = self.buffers, variants[0].starts
        members, draws, _ = buffers.weights.shape
        grid = (members, buffers.layout.size // WIDTH, WIDTH)
        state = {"location": buffers.layout.pack_members([s.location for s in starts], members)}
        zeros = ["momentum", "square", *(PARTICLE_STATE if self.part.temperature else ())]
        if self.part.family.marginal.has_scale:
            log_sigma = _joined(
                [buffers.layout.pack([s.log_sigma for s in v.starts]) for v in variants]
            )
            state["log_sigma"] = log_sigma.expand(grid).clone()
            zeros += ["log_sigma_square", *(f"noise {draw}" for draw in range(draws))]
        state |= {name: torch.zeros_like(state["location"]) for name in zeros}
        for draw in range(draws):
            state[f"weight {draw}"] = buffers.weights[:, draw].view(grid)
            state[f"gradient {draw}"] = buffers.gradients[:, draw].view(grid)
        return state

    def _constants(self, variant: Variant) -> dict[str, Tensor]:
        pack, like, forms = self.buffers.layout.pack, self.buffers.weights, variant.part.forms or ()
        constants = {
            name: pack([getattr(start, name) for start in variant.starts])
            for name in ("lowest", "highest", "unit")
        }
        # One for each row even if all are alike, so that those of any checkpoint fit.
        constants["unit"] = constants["unit"].expand(1, like.shape[-1] // WIDTH, 1).clone()
        for name in forms[0].values:
            values = [torch.as_tensor(f.values[name], dtype=like.dtype) for f in forms]
            constants[f"value {name}"] = pack([value.to(like.device) for value in values])
        for index, by_site in enumerate(feature_places(forms)):
            constants[f"feature {index}"] = pack([*like.new_tensor(by_site)])
        return constants

    def advance(self, key: int) -> None:
        self.kernel(key)

    def place(self, location: Tensor) -> None:
        self.buffers.layout.write(self.tensors["location"].flatten(1), location)
        for name in ("momentum", "square"):
            self.tensors[name].zero_()

    def pool_second_moments(self, mean: Callable[[Tensor], Tensor]) -> None:
        self.tensors["square"].copy_(mean(self.tensors["square"]))

    def state(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self._saved}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        state = {"unit": self.tensors["unit"], **state}  # version 1 has none
        for name in self._saved:
            self.tensors[name].copy_(state[name])

    def parameters(self) -> list[Tensor]:
        return [self.tensors[name] for name in ("location", "log_sigma") if name in self.tensors]

    def block(self) -> Block:
        location, *log_sigma = (self.buffers.layout.read(t.flatten(1)) for t in self.parameters())
        mu = map_positive(torch.exp, location, self.part.sites)
        sigma = log_sigma[0].exp_() if log_sigma else torch.zeros_like(mu)
        return Block(self.part.family, self.part.sites, mu, sigma)


def _joined(grids: Sequence[Tensor]) -> Tensor:
    """One grid for all members, or each member's."""
    if all(torch.equal(grid, grids[0]) for grid in grids[1:]):
        return grids[0]
    return torch.cat(torch.broadcast_tensors(*grids))
