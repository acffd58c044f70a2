"""The activations of a dense chain as formulas, for the compiled pass. Torch has its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from priorwise.formulas import Operations
from priorwise.formulas.matrices import Formula

_CUBIC, _ROOT_TWO_OVER_PI = 0.044715, math.sqrt(2 / math.pi)


class Activation(NamedTuple):
    """A formula that gives an activation's value and its slope, and the settings that it takes."""

    formula: Formula
    settings: tuple[float, ...] = ()


def _leaky_relu(ops: Operations, x: Any, negative_slope: Any) -> tuple:
    slope = ops.where(x > 0, 1.0, negative_slope)
    return slope * x, slope


def _relu(ops: Operations, x: Any) -> tuple:
    return ops.maximum(x, 0.0), ops.where(x > 0, 1.0, 0.0)


def _tanh(ops: Operations, x: Any) -> tuple:
    y = ops.tanh(x)
    return y, 1 - y * y


def _sigmoid(ops: Operations, x: Any) -> tuple:
    y = ops.sigmoid(x)
    return y, y * (1 - y)


def _silu(ops: Operations, x: Any) -> tuple:
    gate = ops.sigmoid(x)
    return x * gate, gate * (1 + x * (1 - gate))


def _gelu(ops: Operations, x: Any) -> tuple:
    gate = 0.5 * ops.erfc(x * -math.sqrt(0.5))
    return x * gate, gate + x * ops.exp(-0.5 * x * x) * (_ROOT_TWO_OVER_PI / 2)


def _tanh_gelu(ops: Operations, x: Any) -> tuple:
    gate = ops.sigmoid(2 * _ROOT_TWO_OVER_PI * x * (1 + _CUBIC * x * x))
    inner_slope = 2 * _ROOT_TWO_OVER_PI * (1 + 3 * _CUBIC * x * x)
    return x * gate, gate * (1 + x * (1 - gate) * inner_slope)


def _elu(ops: Operations, x: Any, alpha: Any) -> tuple:
    below = alpha * ops.expm1(x)
    return ops.where(x > 0, x, below), ops.where(x > 0, 1.0, below + alpha)


def _softplus(ops: Operations, x: Any, beta: Any, threshold: Any) -> tuple:
    is_linear = beta * x > threshold
    curved = ops.logaddexp(beta * x, 0.0) / beta
    return ops.where(is_linear, x, curved), ops.where(is_linear, 1.0, ops.sigmoid(beta * x))


_BY_TYPE: dict[type, Callable[[Any], Activation]] = {
    nn.ReLU: lambda layer: Activation(_relu),
    nn.LeakyReLU: lambda layer: Activation(_leaky_relu, (layer.negative_slope,)),
    nn.Tanh: lambda layer: Activation(_tanh),
    nn.Sigmoid: lambda layer: Activation(_sigmoid),
    nn.SiLU: lambda layer: Activation(_silu),
    nn.GELU: lambda layer: Activation(_gelu if layer.approximate == "none" else _tanh_gelu),
    nn.ELU: lambda layer: Activation(_elu, (layer.alpha,)),
    nn.Softplus: lambda layer: Activation(_softplus, (layer.beta, layer.threshold)),
}


def as_formula(layer: nn.Module) -> Activation:
    return _BY_TYPE[type(layer)](layer)
