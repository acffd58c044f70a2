"""Faster CPU versions of a few torch operations: oneDNN's matrix product, 2x2 max-pooling,
convolutions in cache-sized pieces, and the channels-last layout.

Each falls back to torch where it would not gain. Setting `ENABLED` to False, or the environment
variable PRIORWISE_FAST_CPU to 0, turns them all off.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise._util import compat
from priorwise.data.batches import Batch

ENABLED = os.environ.get("PRIORWISE_FAST_CPU") != "0"

_FEWEST_MULTIPLICATIONS = 800_000  # oneDNN takes 10 microseconds to start
_FEWEST_ROWS = 8
_FEWEST_NUMBERS = 2**13  # in a weight or an image batch, to make up for a call through Python
_FEWEST_CHANNELS = 16  # one vector register
_CACHED_NUMBERS = 2**17  # of a convolution's input channel


def _is_supported(x: Tensor) -> bool:
    """Whether this module's operations may be used on `x`: a dense float32 tensor on a CPU."""
    return (
        ENABLED
        and type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.dtype == torch.float32
        and x.layout == torch.strided
    )


# Matrix products, without gradients.


# On AMD's processors MKL leaves AVX-512 unused, and oneDNN's products run twice as fast.
_HAS_ONEDNN_LINEAR = (
    compat.has_onednn_linear() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def _onednn_gains(x: Tensor, rows: int, multiplications: int) -> bool:
    return (
        multiplications >= _FEWEST_MULTIPLICATIONS
        and rows >= _FEWEST_ROWS
        and _HAS_ONEDNN_LINEAR
        and _is_supported(x)
        and bool(torch.backends.mkldnn.enabled)
    )


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With gaps between its rows, a weight would get oneDNN's slow reference code.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return compat.onednn_linear(x, weight, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`."""
    rows = input.numel() // max(1, input.shape[-1])
    if (
        _onednn_gains(input, rows, rows * weight.numel())
        and _is_supported(weight)
        and weight.shape[1:] == input.shape[-1:]  # or torch explains what is wrong
        and (bias is None or (_is_supported(bias) and bias.shape == weight.shape[:1]))
        and (bias is None or bias.is_contiguous())
    ):
        return _onednn_linear(input, weight, bias)
    return functional.linear(input, weight, bias)


def mm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.mm`."""
    if _onednn_gains(left, min(left.shape), left.shape[0] * right.numel()):
        return _onednn_linear(left, right.T, None)
    return torch.mm(left, right)


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total.addmm_(left, right)`."""
    if _onednn_gains(left, min(left.shape), left.shape[0] * right.numel()):
        total.add_(_onednn_linear(left, right.T, None))
    else:
        total.addmm_(left, right)


# Images, without gradients.


def conv2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`functional.conv2d`, a few images at a time, since oneDNN pads and reorders a copy."""
    rows = max(16, _CACHED_NUMBERS // max(1, input.shape[-1] * input.shape[-2]))
    if not _is_supported(input) or input.ndim != 4 or len(input) < 2 * rows:
        return functional.conv2d(input, *args, **kwargs)
    pieces = input.tensor_split(len(input) // rows)
    return torch.cat([functional.conv2d(piece, *args, **kwargs) for piece in pieces])


def max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`functional.max_pool2d`, which is twenty times slower for finding where each maximum was."""
    if not (_is_supported(input) and _is_2x2_pool(*args, **kwargs)):
        return functional.max_pool2d(input, *args, **kwargs)
    rows = torch.maximum(input[..., :-1:2, :], input[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def _is_2x2_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> bool:
    """Whether a max-pool with these settings takes the largest of each 2 by 2 square."""
    return (
        kernel_size in (2, (2, 2))
        and stride in (None, 2, (2, 2))
        and padding in (0, (0, 0))
        and dilation in (1, (1, 1))
        and not (ceil_mode or return_indices)
    )


# What may stand in for each of torch's functions where no gradient is needed.
REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.conv2d: conv2d,
    functional.max_pool2d: max_pool2d,
}


# Layers, with gradients.


def use_fast_layers(model: nn.Module) -> None:
    """Gives a `FastForward` to each of the model's large linear layers and 2x2 max-pools."""
    for layer in model.modules():
        if "forward" not in vars(layer) and _has_fast_version(layer):
            layer.forward = FastForward(layer)


def remove_fast_layers(model: nn.Module) -> None:
    """Undoes `use_fast_layers`."""
    for layer in model.modules():
        if isinstance(vars(layer).get("forward"), FastForward):
            del layer.forward


def _has_fast_version(layer: nn.Module) -> bool:
    if compat.has_backward_hooks(layer) or compat.has_global_hooks():
        return False  # the older kind of hook is given the gradients of the last operation
    if type(layer) is nn.MaxPool2d:
        window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        return _is_2x2_pool(*window, layer.ceil_mode, layer.return_indices)
    return (
        type(layer) is nn.Linear
        and _is_supported(layer.weight)
        and layer.weight.numel() >= _FEWEST_NUMBERS
    )


class FastForward:
    """A replacement for one layer's `forward`, which uses the class's for inputs that are small."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        # Under torch.func a custom Function refuses to start. Any other error comes again below.
        with contextlib.suppress(RuntimeError):
            if self._gains(input):
                if type(layer) is not nn.Linear:
                    return _MaxPool2x2.apply(input)
                if input.ndim == 2:
                    return _Linear.apply(input, layer.weight, layer.bias)
                # Reshaped out here, since a view made inside a Function cannot be written to.
                rows = _Linear.apply(input.flatten(0, -2), layer.weight, layer.bias)
                return rows.unflatten(0, input.shape[:-1])
        return type(layer).forward(layer, input)

    def _gains(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return False
        if not _is_supported(x):
            return False
        if type(self.layer) is nn.Linear:
            rows = x.numel() // self.layer.in_features
            return _onednn_gains(x, rows, x.numel() * self.layer.out_features)
        even = x.ndim == 4 and x.shape[2] % 2 == x.shape[3] % 2 == 0
        return even and x.is_contiguous() and x.numel() >= _FEWEST_NUMBERS


class _Linear(torch.autograd.Function):
    """A linear layer whose three products all go through oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # A model that differentiates itself needs a backward pass that has one in turn.
        product = torch.mm if torch.is_grad_enabled() else mm
        needs = ctx.needs_input_grad
        return (
            product(grad, weight) if needs[0] else None,
            product(grad.T, x) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


class _MaxPool2x2(torch.autograd.Function):
    """The largest of each 2 by 2 square. Among equals, one takes the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        upper, lower = x[..., ::2, :], x[..., 1::2, :]
        rows = torch.maximum(upper, lower)
        left, right = rows[..., ::2], rows[..., 1::2]
        # As floats, since torch's comparisons into booleans are not vectorised.
        ctx.save_for_backward((rows - upper).sign_(), (right - left).sign_().relu_())
        return torch.maximum(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        is_lower, is_right = ctx.saved_tensors
        right = grad * is_right
        rows = torch.stack([grad - right, right], -1).flatten(-2)
        lower = rows * is_lower
        return torch.stack([rows - lower, lower], -2).flatten(-3, -2)


# The channels-last layout.


def prefers_channels_last(model: nn.Module) -> bool:
    """Whether the model's convolutions are wide enough to gain from `channels_last`."""
    widths = [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return ENABLED and bool(widths) and widths[0] >= _FEWEST_CHANNELS


def channels_last(batch: Batch) -> Batch:
    """The batch with its images' channels last in memory.

    Torch's layers keep their input's layout, so the weights can stay as they are.
    """

    def converted(x: Tensor) -> Tensor:
        return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x

    kwargs = {key: converted(x) for key, x in batch.kwargs.items()}
    return batch._replace(args=tuple(map(converted, batch.args)), kwargs=kwargs)
