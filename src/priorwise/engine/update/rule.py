"""The optimiser: Adam, with a step that can follow each weight's own size and spread.

It is written for any operations, so tensors and CPU lanes run the same lines.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from priorwise.formulas import Operations

PARTICLE_STATE = ("step", "last_noise")
_STEEPEST = 10.0  # times a particle's usual gradient
_EPSILON = 1e-8
_NEGLIGIBLE = 1e-30  # keeps decaying averages out of the slow, subnormal range


class Rates(NamedTuple):
    """What the schedule sets at each step.

    A location moves by about `per_unit * unit + per_size * |location| + per_sigma * sigma`.
    """

    loss_scale: float = 0.0  # from a batch's summed loss to the whole data set's
    momentum_rate: float = 0.0
    square_rate: float = 0.0
    per_unit: float = 0.0
    per_size: float = 0.0
    per_sigma: float = 0.0
    log_sigma_step: float = 0.0
    ahead: float = 0.0  # how far the step leans from the momentum to this gradient, as Nesterov's
    far: float = 1.0  # 0 once the means are known to be near their optimum
    # For Langevin particles; see move_particle.
    searching: float = 0.0
    adapting: float = 0.0
    friction: float = 0.0
    per_variance: float = 0.0


def move_location(
    ops: Operations, now: Mapping[str, Any], gradient: Any, sigma: Any
) -> dict[str, Any]:
    """The next `location`, `momentum` and `square`, from those and the rates in `now`."""
    momentum = now["momentum"] + now["momentum_rate"] * (gradient + _NEGLIGIBLE - now["momentum"])
    square = _average_square(now["square"], gradient, now["square_rate"])
    step = now["per_unit"] * now["unit"] + now["per_size"] * ops.abs(now["location"])
    if not isinstance(sigma, float):  # a point has no sigma to settle by
        step = now["far"] * step + now["per_sigma"] * sigma
    direction = momentum + now["ahead"] * (gradient - momentum)
    location = now["location"] - step * direction / (ops.sqrt(square) + _EPSILON)
    return {"location": location, "momentum": momentum, "square": square}


def move_log_sigma(ops: Operations, now: Mapping[str, Any], gradient: Any) -> tuple[Any, Any]:
    """The step in log(sigma), and the next `log_sigma_square`.

    This gradient is mostly noise, so momentum would cost memory and gain nothing.
    """
    square = _average_square(now["log_sigma_square"], gradient, now["square_rate"])
    return -(now["log_sigma_step"] * gradient / (ops.sqrt(square) + _EPSILON)), square


def move_particle(
    ops: Operations, now: Mapping[str, Any], gradient: Any, temperature: Any, noise: Any
) -> dict[str, Any]:
    """One step of Langevin dynamics with friction, towards exp(-objective / temperature).

    The scheme is Gronbech-Jensen and Farago's (2013), which is exact for a Gaussian at any stable
    step. Each weight's `step` tends to a share of its variance, which at equilibrium is
    temperature**2 / square. Once `adapting` ends it is held, so that it cannot change the
    distribution, and it only shrinks to avoid an instability. While `searching`, Adam's step is
    added without its noise, which brings a particle in from afar.
    """
    # One step up a cliff must neither fling the particle away nor leave it too slow to return.
    limit = ops.where(now["square"] > 0, _STEEPEST * ops.sqrt(now["square"]), math.inf)
    gradient = (
        ops.maximum(ops.minimum(gradient, limit), -limit) + 0 * gradient
    )  # keeps infinity visible
    square = _average_square(now["square"], gradient, now["square_rate"])
    wanted = now["per_variance"] * temperature / (square + _NEGLIGIBLE)
    # Where the gradient happens to vanish, a step must not leap to the size that suggests.
    grown = 1.2 * now["step"] + 1e-8 * now["unit"] * now["unit"] / temperature
    step = ops.where(now["adapting"] > 0, ops.minimum(wanted, grown), now["step"])
    step = ops.minimum(step, 4 * wanted)
    search = now["per_unit"] * now["unit"] + now["per_size"] * ops.abs(now["location"])
    drift = step + now["searching"] * search / (ops.sqrt(square) + _EPSILON)
    kick = ops.sqrt(step * temperature * 0.5) * (noise + now["last_noise"]) - drift * gradient
    velocity = now["momentum"] + now["friction"] * (kick - now["momentum"])
    return {
        "location": now["location"] + velocity,
        "momentum": velocity,
        "square": square,
        "step": step,
        "last_noise": noise,
    }


def within_bounds(ops: Operations, now: Mapping[str, Any], log_sigma: Any) -> Any:
    return ops.minimum(ops.maximum(log_sigma, now["lowest"]), now["highest"])


def _average_square(average: Any, gradient: Any, rate: Any) -> Any:
    return average + rate * (gradient * gradient + _NEGLIGIBLE - average)
