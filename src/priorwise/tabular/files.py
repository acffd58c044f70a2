"""The model file: safetensors, with a versioned JSON header and each ensemble's saved posterior.

See docs/tables.md.
"""

import dataclasses
import itertools
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from priorwise._util.archive import explaining, read_header
from priorwise._util.atomic import write_bytes
from priorwise.errors import FileError
from priorwise.objective import families, losses
from priorwise.objective.settings import describe, rebuild
from priorwise.posterior.files import decode, encode
from priorwise.results import Posterior
from priorwise.tables import Schema
from priorwise.tabular.classifier import Classifier
from priorwise.tabular.ensemble import Ensemble
from priorwise.tabular.estimator import Estimator
from priorwise.tabular.features import Category, Features, Number
from priorwise.tabular.labels import Odds
from priorwise.tabular.networks import Design, Network
from priorwise.tabular.own_likelihood import AsFitted
from priorwise.tabular.quantities import Spread
from priorwise.tabular.regressor import Regressor

FORMAT_VERSION = 2
_HEADER = "priorwise-table"
_BLENDS = {"spread": Spread, "odds": Odds, "as-fitted": AsFitted}
_CATALOGUES = {"loss": losses, "family": families}


def write(path: str | os.PathLike, model: Estimator) -> None:
    header = {
        "version": FORMAT_VERSION,
        "parameters": {n: _as_data(n, value) for n, value in model.get_params(deep=False).items()},
        "target": model.target_name_,
        "unit": model.target_unit_,
        "classes": _describe_classes(model.classes_) if isinstance(model, Classifier) else None,
        "schema": dataclasses.asdict(model.schema_),
        "features": dataclasses.asdict(model.features_),
        "ensembles": [dataclasses.asdict(ensemble.design) for ensemble in model.ensembles_],
        "blend": next(name for name, kind in _BLENDS.items() if isinstance(model.blend_, kind)),
        "calibration": vars(model.blend_),
    }
    posteriors = {
        f"posterior/{index}": np.frombuffer(encode(ensemble.posterior.contents), np.uint8)
        for index, ensemble in enumerate(model.ensembles_)
    }
    write_bytes(path, safetensors.numpy.save(posteriors, {_HEADER: json.dumps(header)}))


def load(path: str | os.PathLike, *, loss: Any = None, family: Any = None) -> Any:
    """Opens a saved Regressor or Classifier.

    The file holds no code, so a `loss` or `family` of your own must be passed again.
    """
    with (
        explaining(path, "table model", "fit and save the model", clear=FileError),
        safetensors.safe_open(os.path.expanduser(path), framework="np") as archive,
    ):
        if _HEADER not in (archive.metadata() or {}):
            raise FileError(
                f"{path} holds tensors but no table model. For a posterior, use pw.load."
            )
        header = read_header(path, archive.metadata()[_HEADER], FORMAT_VERSION)
        return _assemble(path, header, archive, {"loss": loss, "family": family})


def _assemble(
    path: str | os.PathLike, header: dict[str, Any], archive: Any, own: dict[str, Any]
) -> Estimator:
    parameters = dict(header["parameters"])
    for name, catalogue in _CATALOGUES.items():
        if own[name] is not None:
            parameters[name] = own[name]
        elif isinstance(saved := parameters[name], dict):
            if "custom" in saved:
                raise FileError(
                    f"{path} was fitted with your own {saved['custom']}, and files hold no code. "
                    f"Pass it again: priorwise.tabular.load(path, {name}=...)."
                )
            parameters[name] = rebuild(saved, catalogue)
    if parameters["hidden"] is not None:
        parameters["hidden"] = tuple(parameters["hidden"])
    classes = header["classes"]
    model: Any = (Regressor if classes is None else Classifier)(**parameters)
    if classes is not None:
        model.classes_ = np.array(classes["values"], classes["dtype"])
    model.target_name_, model.target_unit_ = header["target"], header.get("unit")
    model.schema_ = Schema.from_dict(header["schema"])
    model.blend_ = _BLENDS[header["blend"]](**header["calibration"])
    model.features_ = Features(
        [Number(**number) for number in header["features"]["numbers"]],
        [Category(**category) for category in header["features"]["categories"]],
    )
    model.ensembles_ = []
    with torch.random.fork_rng([]):
        for index, saved in enumerate(header["ensembles"]):
            design = Design(**saved | {"hidden": tuple(saved["hidden"])})
            content = archive.get_tensor(f"posterior/{index}").tobytes()
            widths = (1, *design.hidden, design.outputs)
            if sum(a * b for a, b in itertools.pairwise(widths)) > len(content):
                raise ValueError("its layers are larger than its weights")
            contents = decode(content, path, Network(model.features_, design).double(), **own)
            model.ensembles_.append(Ensemble(design, Posterior(contents)))
    return model


def _as_data(name: str, value: Any) -> Any:
    """A penalty object or a random generator is kept only as a record, since neither predicts."""
    value = value.tolist() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if name == "hidden":
        return [*map(int, value)]
    if name in _CATALOGUES and not isinstance(value, dict):
        return describe(value, _CATALOGUES[name])
    return None if name == "random_state" else repr(value)


def _describe_classes(classes: np.ndarray) -> dict[str, Any]:
    values = classes.astype(str).tolist() if classes.dtype.kind in "MS" else classes.tolist()
    if not all(isinstance(value, str | bool | int | float) for value in values):
        raise FileError(
            f"A file cannot hold labels such as {values[0]!r}. Fit with text labels: y.astype(str)."
        )
    return {"values": values, "dtype": classes.dtype.str}
