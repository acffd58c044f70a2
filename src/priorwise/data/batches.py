"""One batch of a user's data, in the form that the model and the loss take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from priorwise.data.containers import map_within, paths_within, tensors_within
from priorwise.errors import DataError

TARGET_KEYS = ("labels", "label", "target", "y")


class Batch(NamedTuple):
    """Some examples, one in each row of every tensor.

    The model is called with `*args, **kwargs`, and `weight` multiplies each example's loss.
    In a ragged batch the inputs may be any objects, cannot be cut, and hold `ragged_rows` examples.
    """

    args: tuple[Tensor, ...]
    kwargs: dict[str, Tensor]
    target: Any = None  # a tensor, in labelled data
    weight: Tensor | None = None
    ragged_rows: int = 0

    def named(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor, with what a message calls it."""
        if self.ragged_rows:
            yield from (("x", tensor) for tensor in tensors_within((self.args, self.kwargs)))
        else:
            for index, tensor in enumerate(self.args):
                yield "x" if len(self.args) == 1 else f"input {index}", tensor
            for key, tensor in self.kwargs.items():
                yield f"input {key!r}", tensor
        for name, last in (("y", self.target), ("sample_weight", self.weight)):
            if last is not None:
                yield name, last

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `function` of each tensor."""
        if self.ragged_rows:
            return Batch(*map_within(function, tuple(self)))
        return Batch(
            tuple([function(tensor) for tensor in self.args]),
            {key: function(tensor) for key, tensor in self.kwargs.items()},
            None if self.target is None else function(self.target),
            None if self.weight is None else function(self.weight),
        )

    def inputs(self) -> dict[int | str, list[Tensor]]:
        """The input tensors by position or keyword, with a path for those within one: "0.nodes"."""
        found: dict[int | str, list[Tensor]] = {}
        given: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        for name, value in given:
            # A tensor that an object holds under two names is listed once.
            for path, tensor in {id(t): (path, t) for path, t in paths_within(value)}.values():
                found.setdefault(f"{name}{path}" if path else name, []).append(tensor)
        return found

    def map_input(self, key: int | str, function: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `function` of the tensors that `inputs` has under `key`."""
        chosen = set(map(id, self.inputs()[key]))
        own = str(key).partition(".")[0]

        def mapped(name: int | str, value: Any) -> Any:
            if str(name) != own:
                return value
            return map_within(lambda t: function(t) if id(t) in chosen else t, value)

        args = tuple(mapped(*pair) for pair in enumerate(self.args))
        return self._replace(args=args, kwargs={n: mapped(n, v) for n, v in self.kwargs.items()})

    def unlabelled(self) -> "Batch":
        """The batch without its targets and weights."""
        return self._replace(target=None, weight=None)

    @staticmethod
    def joined(batches: Sequence["Batch"]) -> "Batch":
        """The rows of these batches in turn. They must be alike in shape, and not ragged."""
        columns = zip(*([tensor for _, tensor in batch.named()] for batch in batches), strict=True)
        return batches[0].map(lambda _: torch.cat(next(columns)))

    def cast(self, dtype: torch.dtype) -> "Batch":
        """The batch with its floats in `dtype`."""
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def select(self, rows: slice) -> "Batch":
        """Views of some of the rows. A ragged batch cannot be cut, and stays whole."""
        return self if self.ragged_rows else self.map(lambda tensor: tensor[rows])

    def split(self, rows: int) -> list["Batch"]:
        """Views of at most so many rows at a time, or a ragged batch whole."""
        starts = [0] if self.ragged_rows else range(0, self.rows, rows)
        return [self.select(slice(start, start + rows)) for start in starts]

    def padded(self, other: "Batch", dtype: torch.dtype) -> "Batch":
        """The batch with rows of a larger one at no weight, if they fit beside its own.

        The loss is the same, but layers that compare rows, as a batch norm does, have enough.
        """
        own, theirs = dict(self.named()), dict(other.named())
        shapes = [{n: (t.shape[1:], t.layout) for n, t in each.items()} for each in (own, theirs)]
        is_dense = all(layout == torch.strided for _, layout in shapes[0].values())
        if self.ragged_rows or other.ragged_rows or shapes[0] != shapes[1] or not is_dense:
            return self
        others = iter(theirs.values())
        joined = self.map(lambda tensor: torch.cat([tensor, next(others)[self.rows :]]))
        weight = joined.weight
        if weight is None:
            weight = torch.ones(joined.rows, dtype=dtype, device=self.target.device)
        weight[self.rows :] = 0
        return joined._replace(weight=weight)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients are wanted in any of its tensors."""
        return any(tensor.requires_grad for _, tensor in self.named())

    @property
    def rows(self) -> int:
        """The number of examples."""
        return self.ragged_rows or (self.args[0] if self.args else next(self.named())[1]).shape[0]

    @property
    def batching(self) -> str:
        """How it holds examples: in "rows", in one "list", or in any other "ragged" way."""
        if not self.ragged_rows:
            return "rows"
        return "list" if [*map(type, self.args)] == [list] else "ragged"


def as_batch(item: Any, dtype: torch.dtype | None, *, labelled: bool, detach: bool = True) -> Batch:
    """A checked batch from `(x, y)`, `(x1, x2, y)`, `({...}, y)` or a dict with a "labels" entry.

    Without `labelled`, all of `item` is input. Floats take `dtype`, if it is given.
    """
    inputs, target = _split_target(item) if labelled else (item, None)
    if inputs is None:
        raise DataError("x is None. For a model with no inputs, pass the row numbers as x.")
    args, kwargs = (), {}
    if isinstance(inputs, Mapping):
        kwargs = {key: value for key, value in inputs.items() if value is not None}
    else:
        args = tuple(inputs) if _is_group(inputs) else (inputs,)
    batch = Batch(args, kwargs, target).map(lambda values: as_tensor(values, dtype, detach))
    lengths = {name: len(tensor) if tensor.ndim else None for name, tensor in batch.named()}
    if not lengths or None in lengths.values():
        raise DataError("The data have no rows axis. Give arrays with one row per example.")
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise DataError(
            f"The numbers of rows differ: {found}. Give one row per example in each, or ragged "
            "examples in a DataLoader with a collate_fn."
        )
    if batch.rows == 0:
        raise DataError("The data have no rows. Give at least one example.")
    return batch


def _is_group(inputs: Any) -> bool:
    """Whether it is several inputs, rather than one array written as nested lists."""
    if isinstance(inputs, list):
        return bool(inputs) and all(isinstance(part, Tensor) and part.ndim for part in inputs)
    return isinstance(inputs, tuple) and not isinstance(inputs, PackedSequence)


def _split_target(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        for key in TARGET_KEYS:
            if key in item:
                return {name: value for name, value in item.items() if name != key}, item[key]
        raise DataError(f"A dict of data needs its target under one of the keys {TARGET_KEYS}.")
    if isinstance(item, float):
        raise DataError(f"The data are the number {item}. To hold rows out, split them yourself.")
    if not isinstance(item, tuple | list) or len(item) < 2 or item[-1] is None:
        raise DataError(
            "The data have no targets. Give (x, y), or a Dataset or DataLoader that yields (x, y)."
        )
    return (item[0] if len(item) == 2 else tuple(item[:-1])), item[-1]


def as_tensor(values: Any, dtype: torch.dtype | None, detach: bool = True) -> Tensor:
    """Numbers as a tensor, sharing their memory where it can. Floats take `dtype`."""
    if type(values) is not Tensor and not isinstance(values := _without_mask(values), Tensor):
        try:
            array = np.asarray(values)
            array = array.astype(float) if array.dtype == object else array
            values = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The data must be rectangular arrays of numbers ({error}). "
                "Encode text and categories as numbers first."
            ) from None
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch can hardly use them
        return values.long()
    values = values.detach() if detach else values
    return values.to(dtype or values.dtype) if values.is_floating_point() else values


def _without_mask(values: Any) -> Any:
    """Refuses masked entries, since the numbers beneath them mean nothing."""
    if isinstance(values, torch.masked.MaskedTensor):
        hidden, values = not values.get_mask().all(), values.get_data()
    elif isinstance(values, list | tuple):
        hidden = any(np.ma.is_masked(row) for row in values if isinstance(row, np.ndarray))
    else:
        hidden = isinstance(values, np.ndarray) and np.ma.is_masked(values)
    if hidden:
        raise DataError(
            "The data have masked entries. Only rows whose targets are all masked can be left "
            "out, from arrays. Drop the others, or fill them in with the array's filled()."
        )
    return values


def without_masked_targets(data: Any) -> tuple[Batch, Tensor | None]:
    """A labelled batch less the rows whose targets are masked, and a mask of those that stay."""
    inputs, target = _split_target(data)
    if not (isinstance(target, np.ma.MaskedArray) and target.ndim and np.ma.is_masked(target)):
        return as_batch(data, None, labelled=True), None
    kept = ~np.ma.getmaskarray(target).reshape(len(target), -1).all(1)
    if not kept.any():
        raise DataError("Every target is masked, so there is nothing to learn from or to score.")

    def cut(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: cut(value) for key, value in part.items() if value is not None}
        if _is_group(part):
            return tuple(map(cut, part))
        part = part if isinstance(part, np.ma.MaskedArray) else as_tensor(part, None)
        if part.shape[:1] != kept.shape:
            raise DataError(
                f"y has {len(target)} rows, but an input has shape {tuple(part.shape)}."
            )
        return part[kept]

    return as_batch((cut(inputs), target[kept]), None, labelled=True), torch.from_numpy(kept)


def check_finite(batch: Batch, place: str, first_row: int = 0) -> None:
    """Refuses a NaN or an infinity. The message names `place`, and counts from `first_row`."""
    for name, tensor in batch.named():
        # A finite sum clears the whole tensor without a second copy of it.
        if not tensor.is_floating_point() or tensor.sum().isfinite():
            continue
        tensor = torch.atleast_1d(tensor)
        bad = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten()
        if len(bad):
            kind = "NaN" if tensor[bad[0]].isnan().any() else f"infinite (in {tensor.dtype})"
            more = f", and not finite in {len(bad) - 1} more" if len(bad) > 1 else ""
            raise DataError(
                f"In {place}, {name} is {kind} in row {first_row + int(bad[0])}{more}. "
                "Drop those rows or fill them in."
            )


def column_names(data: Any) -> tuple[str, ...]:
    """The column names of `data` or of its first part, if that is a data frame."""
    first = data[0] if isinstance(data, tuple | list) and data else data
    return tuple(map(str, getattr(first, "columns", ())))


def check_columns(data: Any, fitted: Sequence[str]) -> None:
    """Refuses a data frame with other columns than the fit's: a model sees only their order."""
    given = column_names(data)
    if given and fitted and given != tuple(fitted):
        raise DataError(
            f"The fit had the columns {list(fitted)}, and these are {list(given)}. "
            "Select the same ones in the same order."
        )
