"""A part whose whole update is one elementwise pass over flat buffers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from priorwise.objective.block import Block, map_positive
from priorwise.objective.families import MeanField
from priorwise.training.group import Group, Variant, Wiring
from priorwise.training.lanes import WIDTH, Kernel, LaneOperations
from priorwise.training.parts import Part
from priorwise.training.remainder import feature_places
from priorwise.training.rule import PARTICLE_STATE
from priorwise.training.slopes import fused_pass
from priorwise.training.tensor_kernel import TensorKernel

_MOST_UNROLLED_DRAWS = 32


def can_fuse(part: Part) -> bool:
    return isinstance(part.family, MeanField) and part.forms is not None


class FusedGroup(Group):
    """`backend` is "lanes" (CPU only), "tensors", or "compiled" for tensors under torch.compile."""

    def __init__(self, variants: Sequence[Variant], wiring: Wiring, backend: str) -> None:
        super().__init__(variants, wiring, backend)
        part = self.part
        assert part.forms is not None
        self.tensors = self._state(variants)
        self._saved = [name for name in self.tensors if not name.startswith(("weight", "gradient"))]
        self._saved.append("unit")  # it follows the starting weights, which a resumed fit lacks
        self.tensors |= {name: rate.view(1, 1, 1) for name, rate in wiring.rates.items()}
        self.tensors["factor"] = wiring.factors.view(-1, 1, 1)
        constants = [*map(self._constants, variants)]
        self.tensors |= {name: _joined([own[name] for own in constants]) for name in constants[0]}
        draws = wiring.weights.shape[1]
        form = part.forms[0]
        positive = part.sites[0].positive
        function = fused_pass(
            part.family,
            positive,
            form.closed,
            form.remainder,
            sum(name.startswith("feature") for name in self.tensors),
            draws,
            wiring.antithetic,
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
        wiring, starts = self.wiring, variants[0].starts
        members, draws, _ = wiring.weights.shape
        grid = (members, wiring.layout.size // WIDTH, WIDTH)
        state = {"location": wiring.layout.pack_members([s.location for s in starts], members)}
        zeros = ["momentum", "square", *(PARTICLE_STATE if self.part.temperature else ())]
        if self.part.family.marginal.has_scale:
            log_sigma = _joined(
                [wiring.layout.pack([s.log_sigma for s in v.starts]) for v in variants]
            )
            state["log_sigma"] = log_sigma.expand(grid).clone()
            zeros += ["log_sigma_square", *(f"noise {draw}" for draw in range(draws))]
        state |= {name: torch.zeros_like(state["location"]) for name in zeros}
        for draw in range(draws):
            state[f"weight {draw}"] = wiring.weights[:, draw].view(grid)
            state[f"gradient {draw}"] = wiring.gradients[:, draw].view(grid)
        return state

    def _constants(self, variant: Variant) -> dict[str, Tensor]:
        pack, like, forms = self.wiring.layout.pack, self.wiring.weights, variant.part.forms or ()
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
        self.wiring.layout.write(self.tensors["location"].flatten(1), location)
        for name in ("momentum", "square"):
            self.tensors[name].zero_()

    def pool_squares(self, mean: Callable[[Tensor], Tensor]) -> None:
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
        location, *log_sigma = (self.wiring.layout.read(t.flatten(1)) for t in self.parameters())
        mu = map_positive(torch.exp, location, self.part.sites)
        sigma = log_sigma[0].exp_() if log_sigma else torch.zeros_like(mu)
        return Block(self.part.family, self.part.sites, mu, sigma)


def _joined(grids: Sequence[Tensor]) -> Tensor:
    """One grid for all members, or each member's."""
    if all(torch.equal(grid, grids[0]) for grid in grids[1:]):
        return grids[0]
    return torch.cat(torch.broadcast_tensors(*grids))
