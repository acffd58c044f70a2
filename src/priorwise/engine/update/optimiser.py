"""The optimiser's rules for one weight: a variant of Adam, and Langevin dynamics for particles.

Each takes `ops`, so the same lines run on tensors and on SIMD vectors. Each reads the weight's
state and the fields of `Rates` from `values`, by name, and changes nothing in place.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from priorwise.formulas import Operations

ADAM_STATE = ("momentum", "second_moment")
LANGEVIN_STATE = ("step", "last_noise")  # besides Adam's
_GRADIENT_CLIP = 10.0  # times a particle's usual gradient
_EPSILON = 1e-8
_NEGLIGIBLE = 1e-30  # keeps decaying averages out of the slow, subnormal range


class Rates(NamedTuple):
    """The optimiser's hyperparameters, which the schedule sets at each step.

    A location moves by about `per_unit * unit + per_size * |location| + per_sigma * sigma`, where
    `unit` is its parameter's own learning rate. With the defaults, nothing moves.
    """

    loss_scale: float = 0.0  # from a batch's summed loss to the whole data set's
    momentum_rate: float = 0.0  # Adam's 1 - beta1, with its bias correction
    square_rate: float = 0.0  # the same for beta2
    per_unit: float = 0.0
    per_size: float = 0.0
    per_sigma: float = 0.0
    log_sigma_step: float = 0.0
    ahead: float = 0.0  # how far the step leans from the momentum to this gradient, as Nesterov's
    far: float = 1.0  # 0 once the means are known to be near their optimum
    # For particles; see langevin_step.
    searching: float = 0.0
    adapting: float = 0.0
    friction: float = 0.0
    per_variance: float = 0.0


def adam_step(ops: Operations, values: Mapping[str, Any], grad: Any, sigma: Any) -> dict[str, Any]:
    """The next `location`, `momentum` and `second_moment`.

    Unlike Adam's, the step size can follow the weight's magnitude and its `sigma`, which is a
    plain float if the family has no scale.
    """
    momentum = values["momentum"]
    momentum = momentum + values["momentum_rate"] * (grad + _NEGLIGIBLE - momentum)
    second_moment = _next_second_moment(values["second_moment"], grad, values["square_rate"])
    step = _step_size(ops, values)
    if not isinstance(sigma, float):
        step = values["far"] * step + values["per_sigma"] * sigma
    direction = momentum + values["ahead"] * (grad - momentum)
    location = values["location"] - step * direction / (ops.sqrt(second_moment) + _EPSILON)
    return {"location": location, "momentum": momentum, "second_moment": second_moment}


def extra_step(ops: Operations, values: Mapping[str, Any], grad: Any) -> tuple[Any, dict[str, Any]]:
    """The change in one of a family's extra parameters, and its next `ADAM_STATE`.

    It is Adam's step, at the learning rate of log(sigma).
    """
    from_zero = {"location": 0.0, "unit": 1.0, "per_unit": values["log_sigma_step"]}
    state = adam_step(ops, {**values, **from_zero}, grad, 0.0)
    return state.pop("location"), state


def rmsprop_step(ops: Operations, values: Mapping[str, Any], grad: Any) -> tuple[Any, Any]:
    """The change in log(sigma), and the next `log_sigma_second_moment`.

    This gradient is mostly noise, so momentum would cost memory and gain nothing.
    """
    second_moment = _next_second_moment(
        values["log_sigma_second_moment"], grad, values["square_rate"]
    )
    return -(values["log_sigma_step"] * grad / (ops.sqrt(second_moment) + _EPSILON)), second_moment


def langevin_step(
    ops: Operations, values: Mapping[str, Any], grad: Any, temperature: Any, noise: Any
) -> dict[str, Any]:
    """One step of Langevin dynamics with friction, towards exp(-objective / temperature).

    The scheme is Gronbech-Jensen and Farago's (2013), which is exact for a Gaussian at any stable
    step. Each weight's `step` tends to a fraction of its variance, which at equilibrium is
    temperature**2 / second_moment. Once `adapting` ends it is held, so that it cannot change the
    distribution, and it only shrinks to avoid an instability. While `searching`, Adam's step is
    added without its noise, which brings a particle in from afar.
    """
    # One step up a cliff must neither fling the particle away nor leave it too slow to return.
    previous = values["second_moment"]
    limit = ops.where(previous > 0, _GRADIENT_CLIP * ops.sqrt(previous), math.inf)
    clipped = ops.maximum(ops.minimum(grad, limit), -limit)
    grad = clipped + 0 * grad  # an infinite gradient must still show, as NaN
    second_moment = _next_second_moment(previous, grad, values["square_rate"])

    wanted = values["per_variance"] * temperature / (second_moment + _NEGLIGIBLE)
    # Where the gradient happens to vanish, a step must not jump to the size that suggests.
    grown = 1.2 * values["step"] + 1e-8 * values["unit"] * values["unit"] / temperature
    step = ops.where(values["adapting"] > 0, ops.minimum(wanted, grown), values["step"])
    step = ops.minimum(step, 4 * wanted)

    search = _step_size(ops, values)
    drift = step + values["searching"] * search / (ops.sqrt(second_moment) + _EPSILON)
    kick = ops.sqrt(step * temperature * 0.5) * (noise + values["last_noise"]) - drift * grad
    velocity = values["momentum"] + values["friction"] * (kick - values["momentum"])
    return {
        "location": values["location"] + velocity,
        "momentum": velocity,
        "second_moment": second_moment,
        "step": step,
        "last_noise": noise,
    }


def clamp_log_sigma(ops: Operations, values: Mapping[str, Any], log_sigma: Any) -> Any:
    """`log_sigma`, held between the weight's `lowest` and `highest`."""
    return ops.minimum(ops.maximum(log_sigma, values["lowest"]), values["highest"])


def _step_size(ops: Operations, values: Mapping[str, Any]) -> Any:
    return values["per_unit"] * values["unit"] + values["per_size"] * ops.abs(values["location"])


def _next_second_moment(average: Any, grad: Any, rate: Any) -> Any:
    return average + rate * (grad * grad + _NEGLIGIBLE - average)
