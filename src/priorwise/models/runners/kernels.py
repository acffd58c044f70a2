"""Quicker ways to compute a few of torch's functions on a CPU, without gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_MULTIPLICATIONS = 800_000  # oneDNN takes 10 microseconds to start
_FEWEST_ROWS = 8
_CACHED_NUMBERS = 2**17  # of a convolution's input channel
_SIGNATURE = "(Tensor X, Tensor W, Tensor? B, str attr, Scalar?[] scalars, str? algorithm)"


def is_wide(x: Tensor, rows: int, multiplications: int) -> bool:
    """Whether `linear` gains on torch's own for a product of this size."""
    return (
        multiplications >= _FEWEST_MULTIPLICATIONS
        and rows >= _FEWEST_ROWS
        and _HAS_WIDE_PRODUCTS
        and is_plain(x)
        and bool(torch.backends.mkldnn.enabled)
    )


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and (
        x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.numel() // max(1, input.shape[-1])
    if (
        is_wide(input, rows, rows * weight.numel())
        and is_plain(weight)
        and weight.shape[1:] == input.shape[-1:]  # or torch explains what is wrong
        and (bias is None or (is_plain(bias) and bias.shape == weight.shape[:1]))
        and (bias is None or bias.is_contiguous())
    ):
        return _wide(input, weight, bias)
    return functional.linear(input, weight, bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    if is_wide(left, min(left.shape), left.shape[0] * right.numel()):
        return _wide(left, right.T, None)
    return torch.mm(left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if is_wide(left, min(left.shape), left.shape[0] * right.numel()):
        total.add_(_wide(left, right.T, None))
    else:
        total.addmm_(left, right)


def _wide(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With gaps between its rows, a weight would get oneDNN's slow reference code.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    # What torch.compile calls. The public way, through to_mkldnn, copies twice.
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _has_wide_products() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN's products run twice as fast.

    Torch does not promise to keep that operator, so its signature must be the known one.
    """
    operator = getattr(getattr(torch.ops.mkldnn, "_linear_pointwise", None), "default", None)
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and _SIGNATURE in str(getattr(operator, "_schema", ""))
    )


_HAS_WIDE_PRODUCTS = _has_wide_products()


def conv2d(input: Tensor, *others: Any, **named: Any) -> Tensor:
    """A few images at a time, since oneDNN pads the channels of a copy that it then reorders."""
    rows = max(16, _CACHED_NUMBERS // max(1, input.shape[-1] * input.shape[-2]))
    if not is_plain(input) or input.ndim != 4 or len(input) < 2 * rows:
        return functional.conv2d(input, *others, **named)
    pieces = input.tensor_split(len(input) // rows)
    return torch.cat([functional.conv2d(piece, *others, **named) for piece in pieces])


def halves(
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


def max_pool2d(input: Tensor, *settings: Any, **named: Any) -> Tensor:
    """Torch's own also finds where each maximum was, which takes twenty times as long."""
    if not (is_plain(input) and halves(*settings, **named)):
        return functional.max_pool2d(input, *settings, **named)
    rows = torch.maximum(input[..., :-1:2, :], input[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


QUICKER: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.conv2d: conv2d,
    functional.max_pool2d: max_pool2d,
}
