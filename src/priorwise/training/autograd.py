"""A part trained by plain autograd.

This serves any family and any penalty, and is the reference that the fused pass must match.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.objective.block import Block
from priorwise.objective.formulas import TensorOperations
from priorwise.training.group import Group, Wiring
from priorwise.training.parts import Part, Start
from priorwise.training.rule import move_location, move_log_sigma


class AutogradGroup(Group):
    def __init__(self, part: Part, starts: Sequence[Start], wiring: Wiring) -> None:
        super().__init__(part, starts, wiring)
        self._ops = TensorOperations(wiring.weights.dtype, wiring.weights.device)
        flat = {
            name: torch.cat([getattr(s, name).expand(s.location.shape).flatten() for s in starts])
            for name in ("location", "log_sigma", "lowest", "highest", "unit")
        }
        self.members = [_Member(part, flat) for _ in wiring.factors]

    def advance(self, key: int) -> None:
        wiring = self.wiring
        for index, member in enumerate(self.members):
            if member.noise is not None:
                pull = torch.cat(wiring.layout.pieces(wiring.gradients[index]), dim=1)
                self._move(member, self._gradients(member, pull, wiring.factors[index]))
            q = member.block()
            self.redraw(index, q.family.noise(q, wiring.weights.shape[1], None, wiring.antithetic))
        wiring.gradients.zero_()

    def redraw(self, index: int, noise: Tensor) -> None:
        """Writes one member's weights for this noise."""
        member = self.members[index]
        member.noise = noise
        q = member.block()
        drawn = q.family.draw(q, noise).split([site.size for site in q.sites], dim=1)
        pieces = self.wiring.layout.pieces(self.wiring.weights[index])
        for piece, values in zip(pieces, drawn, strict=True):
            piece.copy_(values)

    @torch.enable_grad()
    def _gradients(self, member: "_Member", pull: Tensor, factor: Tensor) -> list[Tensor]:
        """The objective's gradient in each of the member's parameters."""
        assert member.noise is not None
        leaves = [parameter.detach().requires_grad_() for parameter in member.parameters()]
        q = member.block(leaves)
        loss = (q.family.draw(q, member.noise) * pull).sum(1).mean()
        terms = (self.wiring.rates["loss_scale"] * loss, factor * self.part.penalty.value(q))
        by_loss, by_penalty = (_gradient(term, leaves) for term in terms)
        variance = q.family.control_variance
        if self.wiring.antithetic and variance:  # see FusedPass
            by_penalty[1] = by_penalty[1] * member.noise.square().mean(0) / variance
        by_penalty[0] = torch.where((q.mu == 0) & ~by_penalty[0].isfinite(), 0.0, by_penalty[0])
        return [a + b for a, b in zip(by_loss, by_penalty, strict=True)]

    def _move(self, member: "_Member", gradients: list[Tensor]) -> None:
        along_location, along_log_sigma, *along_extras = gradients
        rates, state = self.wiring.rates, member.state
        sigma = member.block().sigma
        state |= move_location(self._ops, {**rates, **state}, along_location, sigma)
        if self.part.family.marginal.has_scale:
            state |= move_log_sigma(self._ops, {**rates, **state}, along_log_sigma)
        for extra, gradient in zip(member.extras.values(), along_extras, strict=True):
            own = {"per_unit": rates["log_sigma_step"], "per_size": 0.0, "unit": 1.0}
            extra |= move_location(self._ops, {**rates, **own, **extra}, gradient, 0.0)

    def parameters(self) -> list[Tensor]:
        return [parameter for member in self.members for parameter in member.parameters()]

    def block(self, member: int) -> Block:
        own = self.members[member]
        return own.block([parameter.clone() for parameter in own.parameters()])


class _Member:
    """One member's parameters, with the optimiser's averages."""

    def __init__(self, part: Part, start: dict[str, Tensor]) -> None:
        self._part = part
        self.state = (
            start | _searching(start["location"]) | {"log_sigma": start["log_sigma"].clone()}
        )
        self.state["log_sigma_square"] = torch.zeros_like(start["location"])
        extras = part.family.start_extras(start["location"])
        self.extras = {name: _searching(value) for name, value in extras.items()}
        self.noise: Tensor | None = None

    def parameters(self) -> list[Tensor]:
        extras = [extra["location"] for extra in self.extras.values()]
        return [self.state["location"], self.state["log_sigma"], *extras]

    def block(self, parameters: list[Tensor] | None = None) -> Block:
        mu, log_sigma, *extras = parameters or self.parameters()
        family = self._part.family
        sigma = log_sigma.exp() if family.marginal.has_scale else torch.zeros_like(mu)
        return Block(
            family, self._part.sites, mu, sigma, dict(zip(self.extras, extras, strict=True))
        )


def _searching(value: Tensor) -> dict[str, Tensor]:
    zeros = torch.zeros_like(value)
    return {"location": value.clone(), "momentum": zeros, "square": zeros}


def _gradient(term: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    if not term.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(term, leaves, retain_graph=True, materialize_grads=True))
