"""Ragged batches, whose inputs do not have one row for each example.

A collate function makes them: bags with offsets, packed sequences, lists of tensors, graphs. They
reach the model as they are, and only their targets or the model's output tell their rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from priorwise.data.batches import TARGET_KEYS, Batch, as_tensor
from priorwise.data.containers import tensors_within
from priorwise.errors import DataError

UNCOUNTED = -1  # the `ragged_rows` of inputs that came without targets


def as_ragged_batch(item: Any, inputs: int | None, batching: str) -> Batch:
    """A batch from what a collate function returned.

    It has targets, unless `inputs` says how many positional inputs to read from it. `batching` is
    that of the batches before it, as `Batch.batching` has it.
    """
    given, target = _split_target(item, inputs, batching)
    if target is None and inputs is None:
        raise DataError(
            "The data have no targets. Have the collate function return them last, or in an "
            f"object or a dict under one of the names {TARGET_KEYS}."
        )
    target = None if target is None else as_tensor(target, None)
    if target is not None and not (target.ndim and len(target)):
        raise DataError("The targets have no rows. Give each batch one for each of its examples.")
    rows = UNCOUNTED if target is None else len(target)
    # A list is one input if it has an entry for each example, and otherwise several.
    is_one_list = batching == "list" or (batching == "rows" and _length(given) == rows)
    args, kwargs = (), {}
    if isinstance(given, Mapping):
        kwargs = {key: _converted(value) for key, value in given.items()}
    else:
        are_several = type(given) is tuple or (type(given) is list and not is_one_list)
        args = tuple(_converted(value) for value in (given if are_several else [given]))
    if next(tensors_within([args, kwargs]), None) is None:
        raise DataError("The inputs hold no tensor. Encode text and categories as numbers first.")
    return Batch(args, kwargs, target if inputs is None else None, None, rows)


def _split_target(item: Any, inputs: int | None, batching: str) -> tuple[Any, Any]:
    """The inputs, and the target or None."""
    if isinstance(item, Mapping):
        key = next((key for key in TARGET_KEYS if key in item), None)
        return {name: value for name, value in item.items() if name != key}, item.get(key)
    if type(item) not in (tuple, list):  # a graph holds its own targets
        found = (getattr(item, key, None) for key in TARGET_KEYS)
        return item, next((each for each in found if isinstance(each, Tensor | np.ndarray)), None)
    if not item:
        return item, None
    are_grouped = type(item[0]) in (tuple, list) or isinstance(item[0], Mapping)
    if inputs is not None and batching == "list" and not are_grouped:
        return list(item), None
    has_target = len(item) > (inputs or 1) or (len(item) == 2 and are_grouped and inputs != 2)
    has_target = has_target or (len(item) == 2 and type(item[0]) is tuple)
    parts, target = (item[:-1], item[-1]) if has_target else (item, None)
    return (parts[0] if len(parts) == 1 else tuple(parts)), target


def _length(given: Any) -> int | None:
    return len(given) if type(given) is list else None


def _converted(value: Any) -> Any:
    """The value with tensors in place of its arrays, and detached ones in place of its tensors."""
    if isinstance(value, np.ndarray):
        return as_tensor(value, None)
    if type(value) in (tuple, list):
        return type(value)(map(_converted, value))
    return as_tensor(value, None) if isinstance(value, Tensor) else value
