"""The fused pass: chain rule, penalty gradient, optimiser and next draw, for one weight.

Everything here derives from the family's and the penalty's formulas, and runs on any
operations. Autograd supplies only the loss's gradient in the drawn weights.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from priorwise.calculus import MU, SIGMA, Z
from priorwise.engine.update.remainder import FINITE, Remainder
from priorwise.engine.update.rule import move_location, move_log_sigma, move_particle, within_bounds
from priorwise.formulas import Operations, Program, stabilise
from priorwise.objective.families import Gaussian, MeanField
from priorwise.objective.families.mean_field import inside_unit

_NORMAL = Program(Gaussian().noise_formulas[0])


class FusedPass:
    """Maps the tensors of a `FusedState`, by name, to the new values of those that change."""

    def __init__(
        self,
        family: MeanField,
        positive: bool,
        closed: sympy.Expr,
        remainder: sympy.Expr,
        features: int,
        draws: int,
        paired: bool,
        temperature: float,
    ) -> None:
        self._draws, self._paired, self._positive = draws, paired, positive
        self._temperature = temperature
        self._has_scale = family.marginal.has_scale
        self._noise_variance = family.noise_variance if paired else None
        weight = family.marginal.weight
        self._penalty_slopes = Program(*_slopes(stabilise(closed), positive))
        self._weight_slopes = Program(*_slopes(weight, positive))
        self._remainder = (
            None if remainder == 0 else Remainder(remainder, family.marginal, features)
        )
        self._weight = Program(weight)
        self._noise = Program(*family.noise_formulas)

    def runs_on(self, operations: type) -> bool:
        programs = [self._penalty_slopes, self._noise]
        programs += self._remainder.programs if self._remainder else []
        return all(program.runs_on(operations) for program in programs)

    def __call__(
        self, ops: Operations, uniform: Callable[[], Any], now: Mapping[str, Any]
    ) -> dict[str, Any]:
        sigma = ops.exp(now["log_sigma"]) if self._has_scale else 0.0
        along_location, along_log_sigma = self._gradient(ops, now, sigma)
        if self._temperature:
            heat = now["factor"] * self._temperature
            along_location = along_location - heat * float(self._positive)  # the log's Jacobian
            new = move_particle(ops, now, along_location, heat, sample(_NORMAL, ops, uniform)[0])
        else:
            new = move_location(ops, now, along_location, sigma)
        if self._has_scale:
            step, new["log_sigma_square"] = move_log_sigma(ops, now, along_log_sigma)
            new["log_sigma"] = within_bounds(ops, now, now["log_sigma"] + step)
            sigma = ops.exp(new["log_sigma"])
        mu = self._mu(ops, new["location"])
        for draw in range(self._draws):
            side = draw % 2 if self._paired else 0
            if side == 0:
                pair = sample(self._noise, ops, uniform)
            noise = pair[side]
            at = {"mu": mu, "sigma": sigma, Z.name: noise}
            new[f"weight {draw}"] = self._weight(ops, at)[0]
            new[f"gradient {draw}"] = 0.0
            if self._has_scale:
                new[f"noise {draw}"] = noise
        return new

    def _mu(self, ops: Operations, location: Any) -> Any:
        return ops.exp(location) if self._positive else location

    def _gradient(self, ops: Operations, now: Mapping[str, Any], sigma: Any) -> tuple[Any, Any]:
        """The objective's slopes in the location and in log(sigma)."""
        at = values_in(now)
        at.update({"mu": self._mu(ops, now["location"]), "sigma": sigma})
        along_location, along_log_sigma = self._penalty_slopes(ops, at)
        along_location = now["factor"] * _zero_at_cusp(ops, along_location, at["mu"])
        along_log_sigma = now["factor"] * along_log_sigma
        share = 1 / self._draws
        noises = [now[f"noise {k}"] if self._has_scale else 0.0 for k in range(self._draws)]
        if self._noise_variance:  # as Family.steadied
            squares = sum([z * z for z in noises]) * (share / self._noise_variance)
            along_log_sigma = along_log_sigma * squares
        for draw in range(self._draws):
            at.update({"theta": now[f"weight {draw}"], Z.name: noises[draw]})
            pull = now[f"gradient {draw}"] * (now["loss_scale"] * share)
            chain = self._weight_slopes(ops, at)
            along_location = along_location + pull * chain[0]
            along_log_sigma = along_log_sigma + pull * chain[1]
            if self._remainder is not None:
                slopes = self._remainder.slopes(ops, now, at, chain)
                along_location = along_location + now["factor"] * share * slopes[0]
                along_log_sigma = along_log_sigma + now["factor"] * share * slopes[1]
        return along_location, along_log_sigma


@functools.lru_cache(maxsize=128)
def fused_pass(*arguments: Any) -> FusedPass:
    return FusedPass(*arguments)


def sample(noise: Program, ops: Operations, uniform: Callable[[], Any]) -> list[Any]:
    """The formulas' values at new uniform numbers."""
    return noise(ops, {name: inside_unit(ops, uniform()) for name in noise.inputs})


def values_in(now: Mapping[str, Any]) -> dict[str, Any]:
    """The penalty's constants, by the names that its formulas use."""
    return {name[6:]: value for name, value in now.items() if name.startswith("value ")}


def _slopes(formula: sympy.Expr, positive: bool) -> tuple[sympy.Expr, sympy.Expr]:
    """In the location, which is mu or its logarithm, and in log(sigma)."""
    return _log_slope(formula, MU) if positive else formula.diff(MU), _log_slope(formula, SIGMA)


def _log_slope(formula: sympy.Expr, variable: sympy.Symbol) -> sympy.Expr:
    # Term by term, so that the entropy's 1/sigma cancels.
    return sympy.Add(*(variable * term for term in sympy.Add.make_args(formula.diff(variable))))


def _zero_at_cusp(ops: Operations, slope: Any, weight: Any) -> Any:
    """sqrt(abs(mu)) has the slope 0/0 at 0, where biases often start."""
    if isinstance(slope, float):
        return slope
    return ops.where((weight == 0) & ~(ops.abs(slope) < FINITE), 0.0, slope)
