"""A part trained by plain autograd.

This serves any family and any penalty, and is the reference that the fused pass must match.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from priorwise._util.trees import to_device
from priorwise.engine.update.group import GroupBuffers, GroupState, Variant
from priorwise.engine.update.rule import (
    PARTICLE_STATE,
    move_location,
    move_log_sigma,
    move_particle,
    within_bounds,
)
from priorwise.errors import ObjectiveError
from priorwise.formulas import TensorOperations
from priorwise.objective.block import Block, map_positive, per_weight

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup

_CHANGING = ("state", "_extras", "_extra_averages", "_noise")  # of a member
_MOST_HALVINGS = 30
_WAY_BACK = 4.0  # in log(sigma), from a start that lies outside the penalty's domain


class AutogradState(GroupState):
    def __init__(self, variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> None:
        super().__init__(variants, buffers, backend)
        shared = [
            {
                name: per_weight([getattr(s, name) for s in starts], part.sites, buffers.weights)
                for name in ("log_sigma", "lowest", "highest", "unit")
            }
            for part, starts in variants
        ]
        rows = [s.location.reshape(len(s.location), -1) for s in variants[0].starts]
        self.members = []
        for index, location in enumerate(torch.cat(rows, 1).expand(len(buffers.factors), -1)):
            own = index % len(variants)
            start = shared[own] | {"location": location}
            self.members.append(Member(variants[own].part, start, buffers, index))

    def advance(self, key: int) -> None:
        for member in self.members:
            member.advance()
        self.buffers.gradients.zero_()

    def place(self, location: Tensor) -> None:
        for member in self.members:
            member.state |= {"location": location.clone(), **_averages(location)}

    def pool_second_moments(self, mean: Callable[[Tensor], Tensor]) -> None:
        pooled = mean(torch.stack([member.state["square"] for member in self.members]))
        for member in self.members:
            member.state["square"] = pooled

    def state(self) -> list[dict[str, Any]]:
        return [{name: getattr(member, name) for name in _CHANGING} for member in self.members]

    def restore(self, state: Sequence[Mapping[str, Any]]) -> None:
        for member, own in zip(self.members, state, strict=True):
            vars(member).update(to_device(own, self.buffers.weights.device))

    def parameters(self) -> list[Tensor]:
        return [parameter for member in self.members for parameter in member.parameters()]

    def block(self) -> Block:
        each = [member.block() for member in self.members]
        mu, sigma = torch.stack([q.mu for q in each]), torch.stack([q.sigma for q in each])
        extras = {name: torch.stack([q.extras[name] for q in each]) for name in each[0].extras}
        return Block(self.part.family, self.part.sites, mu, sigma, extras)


class Member:
    """One member's parameters, with the optimiser's averages and the noise last drawn."""

    def __init__(
        self, part: ParameterGroup, start: dict[str, Tensor], buffers: GroupBuffers, index: int
    ) -> None:
        self._part, self._buffers, self._index = part, buffers, index
        location, log_sigma = start["location"].clone(), start["log_sigma"].clone()
        self._ops = TensorOperations(location.dtype, location.device)
        self.state = start | _averages(location) | {"location": location, "log_sigma": log_sigma}
        self.state |= dict.fromkeys(("log_sigma_square", *PARTICLE_STATE), location * 0)
        self._extras = part.family.start_extras(location)
        self._extra_averages = {name: _averages(value) for name, value in self._extras.items()}
        self._noise: Tensor | None = None

        narrow = torch.maximum(log_sigma - _WAY_BACK, start["lowest"])
        self._stay_finite([location, narrow, *self._extras.values()])
        if (value := part.penalty.value(self.block())).numel() > 1:
            raise ObjectiveError(
                f"The value of {part.penalty!r} has shape {tuple(value.shape)}. Return its sum."
            )
        if not value.isfinite():
            raise ObjectiveError(
                f"{part.penalty!r} is {float(value)} at the starting weights of "
                f"{part.sites[0].name!r}, with {part.family!r}. Choose a prior that covers the "
                "family's draws, or another family."
            )

    def parameters(self) -> list[Tensor]:
        return [self.state["location"], self.state["log_sigma"], *self._extras.values()]

    def block(self, location: Tensor | None = None) -> Block:
        family, sites = self._part.family, self._part.sites
        location = self.state["location"] if location is None else location
        sigma = self.state["log_sigma"].exp() * family.marginal.has_scale
        return Block(family, sites, map_positive(torch.exp, location, sites), sigma, self._extras)

    def advance(self) -> None:
        if self._noise is not None:
            before = self.parameters()
            self._move(self._gradients(self._noise))
            self._stay_finite(before)
        draws, antithetic = self._buffers.weights.shape[1], self._buffers.antithetic
        self.draw(self._part.family.noise(self.block(), draws, None, antithetic))

    def draw(self, noise: Tensor) -> None:
        """Writes the weights for this noise."""
        self._noise, q = noise, self.block()
        self._buffers.layout.write(self._buffers.weights[self._index], q.family.draw(q, noise))

    @torch.enable_grad()
    def _gradients(self, noise: Tensor) -> list[Tensor]:
        """The objective's gradient in the location, and in a step of each other parameter."""
        buffers, family = self._buffers, self._part.family
        location, *others = self.parameters()
        leaves = [x.requires_grad_() for x in (location.detach(), *map(torch.zeros_like, others))]
        extras = dict(zip(self._extras, leaves[2:], strict=True))
        q = family.moved(self.block(leaves[0]), leaves[1], extras)

        pull = buffers.layout.read(buffers.gradients[self._index])
        loss = buffers.rates["loss_scale"] * (family.draw(q, noise) * pull).sum(1).mean()
        by_loss = _gradient(loss, leaves)
        by_penalty = _gradient(buffers.factors[self._index] * self._part.penalty.value(q), leaves)
        if buffers.antithetic:  # without pairs, a batch's own noise would swamp the gain
            by_penalty[1:] = family.steadied(by_penalty[1:], noise)
        by_penalty[0] = torch.where((q.mu == 0) & ~by_penalty[0].isfinite(), 0.0, by_penalty[0])
        return [a + b for a, b in zip(by_loss, by_penalty, strict=True)]

    def _move(self, gradients: list[Tensor]) -> None:
        along_location, along_log_sigma, *along_extras = gradients
        ops, q, now = self._ops, self.block(), {**self._buffers.rates, **self.state}
        if self._part.temperature:
            heat = self._buffers.factors[self._index] * self._part.temperature
            along_location = along_location - heat * q.sites[0].positive  # the log's Jacobian
            self.state |= move_particle(ops, now, along_location, heat, torch.randn_like(q.mu))
            return
        has_scale = q.family.marginal.has_scale
        self.state |= move_location(ops, now, along_location, q.sigma if has_scale else 0.0)
        if not has_scale:
            return
        step, self.state["log_sigma_square"] = move_log_sigma(ops, now, along_log_sigma)
        from_zero = {"location": 0.0, "unit": 1.0, "per_unit": now["log_sigma_step"]}
        steps = {}
        for (name, averages), along in zip(self._extra_averages.items(), along_extras, strict=True):
            averages |= move_location(ops, {**now, **averages, **from_zero}, along, 0.0)
            steps[name] = averages.pop("location")
        q = q.family.moved(q, step, steps)
        self.state["log_sigma"] = within_bounds(ops, now, q.sigma.log())
        self._extras = dict(q.extras)

    def _stay_finite(self, safe: list[Tensor]) -> None:
        """Halves the way from `safe` until the penalty is finite."""
        for _ in range(_MOST_HALVINGS if self._part.penalty.has_barrier else 0):
            if self._part.penalty.value(self.block()).isfinite():
                return
            for parameter, old in zip(self.parameters(), safe, strict=True):
                parameter.copy_((parameter + old) / 2)


def _averages(like: Tensor) -> dict[str, Tensor]:
    return dict.fromkeys(("momentum", "square"), torch.zeros_like(like))


def _gradient(term: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    if not term.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(term, leaves, retain_graph=True, materialize_grads=True))
