"""The table model's file: safetensors, with a versioned JSON header, as in docs/tables.md.

It holds an estimator's state, as plain data and tensors, and each ensemble's posterior, as bytes.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from priorwise._util import archive
from priorwise.errors import FileError
from priorwise.migrations.table_model import upgrade_state
from priorwise.objective import families, losses
from priorwise.objective.settings import describe, rebuild

FORMAT_VERSION = 3
_FORMAT = archive.Format(
    "priorwise-table",
    FORMAT_VERSION,
    checked_since=3,
    if_absent="no table model. For a posterior, use pw.load.",
)
_CATALOGUES = {"loss": losses, "family": families}


def write(
    path: str | os.PathLike, parameters: Mapping[str, Any], states: Sequence[Mapping[str, Any]]
) -> None:
    """Saves an estimator's parameters and its fitted state for each target, atomically."""
    first, *others = plain = [
        {
            **state,
            "classes": None if state["classes"] is None else _classes_as_data(state["classes"]),
        }
        for state in states
    ]
    tensors = {
        f"posterior/{index}": torch.frombuffer(bytearray(content), dtype=torch.uint8)
        for index, content in enumerate(c for state in plain for c in state.pop("posteriors"))
    }
    data = {name: _parameter_as_data(name, value) for name, value in parameters.items()}
    header = {"parameters": data, **first, "other_targets": others}
    _FORMAT.write(path, archive.Archive(_moved_to(tensors, header), tensors))


def explaining(path: str | os.PathLike) -> AbstractContextManager[None]:
    """Turns a failure to read this file, or to make sense of it, into a FileError."""
    return archive.explaining(path, "table model", "fit and save the model", clear=FileError)


def read(
    path: str | os.PathLike, custom: Mapping[str, Any]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The parameters and the states that `write` was given. Call it within `explaining`.

    `custom` holds the "loss" and the "family" that the user passed again, or None for each.
    """
    header, tensors = _FORMAT.read(path)
    first, index = upgrade_state(_taken_from(tensors, header)), itertools.count()
    states = [first, *first.get("other_targets", ())]
    for state in states:
        state["posteriors"] = []
        for design in state["ensembles"] + (state.get("newcomers") or {}).get("ensembles", []):
            content = tensors[f"posterior/{next(index)}"].numpy().tobytes()
            widths = (1, *design["hidden"], design["outputs"])
            # A damaged header must not make us build a network of any size.
            if sum(a * b for a, b in itertools.pairwise(widths)) > len(content):
                raise ValueError("its layers are larger than its weights")
            state["posteriors"].append(content)
        if (classes := state["classes"]) is not None:
            state["classes"] = np.array(classes["values"], classes["dtype"])
    return _parameters_from_data(path, first.pop("parameters"), custom), states


def _moved_to(tensors: dict[str, torch.Tensor], data: Any) -> Any:
    """The data with a reference in place of each tensor, which is added to `tensors`."""
    if isinstance(data, torch.Tensor):
        tensors[name := f"tensor/{len(tensors)}"] = data
        return {"tensor": name}
    if isinstance(data, dict):
        return {key: _moved_to(tensors, value) for key, value in data.items()}
    return [_moved_to(tensors, value) for value in data] if isinstance(data, list) else data


def _taken_from(tensors: Mapping[str, torch.Tensor], data: Any) -> Any:
    """The inverse of `_moved_to`."""
    if isinstance(data, dict) and isinstance(data.get("tensor"), str):
        return tensors[data["tensor"]].clone()
    if isinstance(data, dict):
        return {key: _taken_from(tensors, value) for key, value in data.items()}
    return [_taken_from(tensors, value) for value in data] if isinstance(data, list) else data


def _parameter_as_data(name: str, value: Any) -> Any:
    """A parameter as JSON data. A penalty object or a generator is lost, but neither predicts."""
    value = value.tolist() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if name == "hidden":
        return [*map(int, value)]
    if name in _CATALOGUES and not isinstance(value, dict):
        return describe(value, _CATALOGUES[name])
    return None if name == "random_state" else repr(value)


def _parameters_from_data(
    path: str | os.PathLike, data: Mapping[str, Any], custom: Mapping[str, Any]
) -> dict[str, Any]:
    parameters = dict(data)
    for name, catalogue in _CATALOGUES.items():
        if custom[name] is not None:
            parameters[name] = custom[name]
        elif isinstance(saved := parameters[name], dict):
            if "custom" in saved:
                raise FileError(
                    f"{path} was fitted with your own {saved['custom']}, and files hold no code. "
                    f"Pass it again: priorwise.tabular.load(path, {name}=...)."
                )
            parameters[name] = rebuild(saved, catalogue)
    if parameters["hidden"] is not None:
        parameters["hidden"] = tuple(parameters["hidden"])
    return parameters


def _classes_as_data(classes: np.ndarray) -> dict[str, Any]:
    values = classes.astype(str).tolist() if classes.dtype.kind in "MS" else classes.tolist()
    if not all(isinstance(value, str | bool | int | float) for value in values):
        raise FileError(
            f"A file cannot hold labels such as {values[0]!r}. Fit with text labels: y.astype(str)."
        )
    return {"values": values, "dtype": classes.dtype.str}
