"""The fused pass without its optimiser, cut in two: a draw, and the slopes at that draw."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy

from priorwise.calculus import SIGMA, U, Z
from priorwise.engine.update.rule import within_bounds
from priorwise.engine.update.slopes import FusedPass, sample, values_in
from priorwise.formulas import Operations, Program, stabilise
from priorwise.kernels.lanes import LaneOperations
from priorwise.objective.families import Gaussian, MeanField
from priorwise.objective.families.mean_field import V

_LOG_SIGMA = sympy.Symbol("log sigma", real=True)
_OTHER_UNIFORMS = {own: sympy.Symbol(f"other {own}", **own.assumptions0) for own in (U, V)}


def log_sigma(now: Mapping[str, Any]) -> Any:
    """The optimiser moves `widening`, which starts near 0. So weight decay draws a scale toward
    its start rather than toward 1, and `gain` lets it move at the means' learning rate."""
    return now["start"] + now["gain"] * now["widening"] if "widening" in now else now["start"]


class Passes(FusedPass):
    """Elementwise functions of a slot's tensors, settings and noise, by name.

    Where the penalty has no closed form, its value and slopes are estimates from the draw.
    """

    def __init__(
        self,
        family: MeanField,
        positive: bool,
        closed: sympy.Expr,
        remainder: sympy.Expr,
        features: int,
    ) -> None:
        super().__init__(
            family, positive, closed, remainder, features, draws=1, paired=False, temperature=0.0
        )
        self.family = family
        closed = stabilise(closed).xreplace({sympy.log(SIGMA): _LOG_SIGMA})  # which is at hand
        self._penalty = Program(closed, stabilise(remainder))
        noise = family.noise_formulas[0]
        # Box and Muller's sine is independent of their cosine, and comes almost free.
        normal = noise == Gaussian().noise_formulas[0]
        twin = noise.replace(sympy.cos, sympy.sin) if normal else noise.xreplace(_OTHER_UNIFORMS)
        self._noise = Program(noise, twin)
        self.runs_on_lanes = self.runs_on(LaneOperations) and self._penalty.runs_on(LaneOperations)

    def two_noises(self, ops: Operations, uniform: Callable[[], Any]) -> list[Any]:
        return sample(self._noise, ops, uniform)

    def _at(self, ops: Operations, now: Mapping[str, Any]) -> dict[str, Any]:
        at, sigma = values_in(now), 0.0
        if self._has_scale:
            at[_LOG_SIGMA.name] = within_bounds(ops, now, log_sigma(now))
            sigma = ops.exp(at[_LOG_SIGMA.name])
        at |= {"mu": self._mu(ops, now["location"]), "sigma": sigma, Z.name: now["noise"]}
        return at | {"theta": self._weight(ops, at)[0]}

    def weight(self, ops: Operations, now: Mapping[str, Any]) -> dict[str, Any]:
        return {"weight": self._at(ops, now)["theta"], "noise": now["noise"]}

    def weight_and_penalty(self, ops: Operations, now: Mapping[str, Any]) -> dict[str, Any]:
        at = self._at(ops, now)
        closed, remainder = self._penalty(ops, at)
        # Among billions of draws, a few land on a pole exactly.
        if not isinstance(remainder, float):
            remainder = ops.where(ops.abs(remainder) == float("inf"), 0.0, remainder)
        value = now["factor"] * (closed + remainder)
        return {"weight": at["theta"], "noise": now["noise"], "sum": value}

    def slopes(self, ops: Operations, now: Mapping[str, Any]) -> dict[str, Any]:
        """For the `gradient` in the weight, and the penalty times `factor`."""
        at = self._at(ops, now)
        drawn = {"weight 0": at["theta"], "noise 0": now["noise"], "gradient 0": now["gradient"]}
        along = self._gradient(ops, {**now, **drawn, "loss_scale": 1.0}, at["sigma"])
        return {"along location": along[0], "along widening": along[1] * now["gain"]}


passes = functools.lru_cache(maxsize=128)(Passes)


class Task(NamedTuple):
    """One function of `passes`, with the names of a slot's settings, inputs and wanted outputs."""

    passes: Passes
    function: str
    settings: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
