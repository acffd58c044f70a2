"""The torch back end: a kernel as ordinary tensor operations.

It serves accelerators, functions that have no SIMD version, and second derivatives. Its noise comes
from torch's generators, and so differs from the JIT's.
"""

import logging
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise.formulas import TensorOperations
from priorwise.kernels.kernel import Kernel, KernelSpec, ListKernel, Segments, working_dtype

_LARGEST_JOINED = 2**18  # elements; below it, launching operations costs more than copying them
_log = logging.getLogger(__name__)


def seeded_generator(key: int, stream: int, device: torch.device) -> torch.Generator:
    """A new generator, which gives the same numbers whenever its key and stream are the same."""
    return torch.Generator(device).manual_seed((key + stream * 0x9E3779B97F4A7C15) % 2**64)


class TorchKernel(Kernel):
    """A kernel for a flat buffer that runs eagerly, on any device.

    It ignores the key. Its noise comes from the device's default generator, which a CUDA graph can
    replay with new numbers.
    """

    def __init__(self, spec: KernelSpec, tensors: Sequence[Tensor]) -> None:
        self._spec, self._tensors = spec, list(tensors)
        self._ops = TensorOperations(working_dtype(tensors[0].dtype), tensors[0].device)

    def __call__(self, key: int) -> None:
        with torch.no_grad():
            self._update_in_place()

    def _update_in_place(self) -> None:
        values = dict(zip(self._spec.inputs, self._tensors, strict=True))
        for name, result in _evaluate(self._spec, self._ops, values).items():
            values[name].copy_(self._ops.lift(result))


class CompiledTorchKernel(TorchKernel):
    """A kernel for a flat buffer, fused by `torch.compile`. If compiling fails, it runs eagerly."""

    def __init__(self, spec: KernelSpec, tensors: Sequence[Tensor]) -> None:
        super().__init__(spec, tensors)
        # Torch limits the compilations of one code object, so each kernel gets a copy of it.
        code = TorchKernel._update_in_place.__code__.replace()
        update = types.FunctionType(code, globals())
        self._compiled: Callable | None = torch.compile(update, fullgraph=True, dynamic=False)

    @property
    def compiled(self) -> bool:
        """Whether compiling has not failed."""
        return self._compiled is not None

    def _update_in_place(self) -> None:
        if self._compiled is not None:
            try:
                return self._compiled(self)
            except Exception as error:  # compiling fails before anything is written
                _log.info("Training without torch.compile, which failed: %s", error)
                self._compiled = None
        return super()._update_in_place()


class TorchListKernel(ListKernel):
    """A kernel for separate tensors that runs eagerly, on any device. Autograd records it."""

    def __init__(self, spec: KernelSpec, segments: Segments) -> None:
        self._spec, self._segments = spec, segments

    def __call__(
        self, tensors: Sequence[Tensor], table: Tensor, factor: Any, key: int
    ) -> list[Tensor]:
        """Large segments run one by one, and all the small ones are joined to run at once."""
        spec, segments, count = self._spec, self._segments, len(self._segments.streams)
        ops = TensorOperations(working_dtype(segments.dtype), tensors[0].device)
        table = table.to(ops.device, ops.dtype)
        sizes = [tensor.numel() for tensor in tensors[:count]]
        batches = [[index] for index in range(count) if sizes[index] > _LARGEST_JOINED]
        if small := [index for index in range(count) if sizes[index] <= _LARGEST_JOINED]:
            batches.append(small)

        outputs: dict[tuple[str, int], Tensor] = {}
        totals = []
        for batch in batches:
            inputs = [self._inputs(ops, tensors[i::count], segments.streams[i], key) for i in batch]
            rows = [table[segments.rows[index]] for index in batch]
            values = {"factor": ops.lift(factor)} | self._join(inputs, rows)
            like, results = values[spec.inputs[0]], _evaluate(spec, ops, values)
            for name in spec.outputs:
                pieces = _split(ops.lift(results[name]), like, [tensors[i] for i in batch])
                outputs |= {(name, i): piece for i, piece in zip(batch, pieces, strict=True)}
            if spec.summed is not None:
                totals.append(ops.lift(results[spec.summed]).expand(like.shape).sum())
        ordered = [outputs[name, index] for name in spec.outputs for index in range(count)]
        return [*ordered, torch.stack(totals).sum()] if totals else ordered

    def _inputs(
        self, ops: TensorOperations, tensors: Sequence[Tensor], stream: int, key: int
    ) -> dict[str, Tensor]:
        """One segment's tensors and noise, by name."""
        spec = self._spec
        inputs = {
            name: tensor.to(ops.device, ops.dtype)
            for name, tensor in zip(spec.inputs, tensors, strict=True)
        }
        if spec.noise is not None and "noise" not in inputs:
            generator = seeded_generator(key, stream, ops.device)
            inputs["noise"] = spec.noise.noise_like(inputs[spec.inputs[0]], generator)
        return inputs

    def _join(
        self, inputs: Sequence[dict[str, Tensor]], rows: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """The settings and inputs of several segments, as those of one flat segment."""
        if len(inputs) == 1:
            return dict(zip(self._spec.settings, rows[0], strict=True)) | inputs[0]
        likes = [segment[self._spec.inputs[0]] for segment in inputs]
        per_element = [
            row[:, None].expand(-1, like.numel()) for row, like in zip(rows, likes, strict=True)
        ]
        values = dict(zip(self._spec.settings, torch.cat(per_element, 1), strict=True))
        for name in inputs[0]:
            pairs = zip(inputs, likes, strict=True)
            values[name] = torch.cat([each[name].expand_as(like).flatten() for each, like in pairs])
        return values


def _evaluate(
    spec: KernelSpec, ops: TensorOperations, values: Mapping[str, Tensor]
) -> Mapping[str, Any]:
    like = values[spec.inputs[0]]
    return spec.function(ops, lambda: torch.rand_like(like), values)


def _split(result: Tensor, like: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `_join`. The caller may write to the pieces, so they share no memory."""
    if len(templates) == 1:
        return [result.clone() if result is like else result]
    pieces = result.expand(like.shape).split([template.numel() for template in templates])
    pairs = zip(pieces, templates, strict=True)
    return [piece.view(template.shape).clone() for piece, template in pairs]
