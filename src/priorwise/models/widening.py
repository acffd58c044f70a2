"""Runs a user's code in float64, whatever the dtype of the tensors that it holds or makes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from priorwise._util.devices import as_float64

_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}
_FACTORIES |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like}
_NOT_ARITHMETIC = ("__get__", "__set__", "dim", "size", "numel", "__len__", "__repr__")


def _cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix, upper=upper)
    return factor.masked_fill(failed[..., None, None] != 0, torch.nan)


def _column_stack(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part if part.ndim > 1 else part.reshape(-1, 1) for part in parts], 1)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.column_stack: _column_stack,  # which vmap cannot batch
    # A sampler may try a matrix that is singular. That point has no density, which is no error.
    torch.linalg.cholesky: _cholesky,
    torch.linalg.inv: lambda *args: torch.linalg.inv_ex(*args)[0],
    torch.linalg.solve: lambda *args, **named: torch.linalg.solve_ex(*args, **named)[0],
}


class Widening(TorchFunctionMode):
    """A context in which torch's functions take and give floats in `dtype`.

    `zero` is added to each new tensor. Under `vmap`, a batched zero lets code fill one in place.
    """

    def __init__(self, dtype: torch.dtype, zero: Tensor | None = None) -> None:
        super().__init__()
        self._dtype, self._zero = dtype, zero

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _NOT_ARITHMETIC:
            return function(*args, **kwargs)
        if name == "float":
            return args[0].to(self._dtype)
        changes_first = name == "__setitem__" or (name.endswith("_") and name[0] != "_")
        wide = [*args[:changes_first], *map(self._wide, args[changes_first:])]
        named = {key: self._wide(value) for key, value in kwargs.items()}
        result = _STAND_INS.get(function, function)(*wide, **named)
        if changes_first or not isinstance(result, Tensor):
            return result
        result = self._wide(result)
        is_new = self._zero is not None and function in _FACTORIES and result.is_floating_point()
        return result + self._zero if is_new else result

    def _wide(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_narrow = value.dtype != self._dtype and value.is_floating_point()
            if is_narrow and self._dtype == torch.float64:
                return as_float64(value)
            return value.to(self._dtype) if is_narrow else value
        return type(value)(map(self._wide, value)) if type(value) in (list, tuple) else value
