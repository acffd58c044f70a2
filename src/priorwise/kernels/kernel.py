"""The interface of a kernel: an elementwise function, applied to a list of segments.

A segment is a run of elements that every operand has. Operands come in one of two arrangements.

- **A flat buffer**, as in `fit`, is a single segment that a `Kernel` updates in place. Each operand
  is one tensor of shape (members, rows, WIDTH). Along an axis where it does not vary, its length
  may be 1.
- **Separate tensors**, as in `Variational`, are one segment each, of any shape. An operand is one
  tensor per segment, and a `ListKernel` is given them anew at each call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from priorwise.formulas import Operations

# Each call gives new, independent numbers in [0, 1], one for each element.
Uniform = Callable[[], Any]
# Maps values to results, both by name. They are tensors or SIMD vectors, to suit the operations.
Elementwise = Callable[[Operations, Uniform, Mapping[str, Any]], Mapping[str, Any]]


class NoiseSampler(Hashable, Protocol):
    """A distribution of standard noise, in the form that each back end draws fastest."""

    def noise_pair(self, ops: Operations, uniform: Uniform) -> Sequence[Any]:
        """Two independent samples, as formulas of uniform numbers."""

    def noise_like(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """One sample for each element of `like`."""


class KernelSpec(NamedTuple):
    """What a kernel computes. Kernels with equal specs share their machine code.

    Attributes:
        function: is given `inputs` and `settings`. On a flat buffer, its results overwrite the
            inputs of the same names.
        inputs: the operands' names. The first operand has the full shape and sets the dtype.
        outputs: the results that come back as new tensors, one for each segment.
        settings: the names of the columns of a `ListKernel`'s table.
        noise: draws the value "noise", unless that is an input. As the last input, it is used up:
            the first output may take over its memory.
        summed: the result whose total over all elements comes back last, if any.
    """

    function: Elementwise
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    noise: NoiseSampler | None = None
    summed: str | None = None


class Segments(NamedTuple):
    """What a kernel needs to know of separate tensors before it is given them.

    Attributes:
        streams: for each segment, the number that picks its noise.
        rows: for each segment, its row in the table of settings.
        dtype: that of the first operand.
    """

    streams: list[int]
    rows: list[int]
    dtype: torch.dtype


class Kernel(ABC):
    """An elementwise function bound to a flat buffer, in the order of `spec.inputs`."""

    @abstractmethod
    def __init__(self, spec: KernelSpec, tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def __call__(self, key: int) -> None:
        """Updates the buffer, with the noise of `key`."""


class ListKernel(ABC):
    """An elementwise function of separate tensors. It keeps nothing of them between calls."""

    @abstractmethod
    def __init__(self, spec: KernelSpec, segments: Segments) -> None: ...

    @abstractmethod
    def __call__(
        self, tensors: Sequence[Tensor], table: Tensor, factor: Any, key: int
    ) -> list[Tensor]:
        """Runs with the noise of `key`, and returns the outputs, in the order that inputs have.

        Args:
            tensors: the first input's tensor for each segment, then the second input's, and so on.
            table: the settings, which are constant within a segment.
            factor: the value "factor", which all segments share.
        """


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a kernel computes on such operands, which has 32 bits or more."""
    return torch.float64 if dtype is torch.float64 else torch.float32
