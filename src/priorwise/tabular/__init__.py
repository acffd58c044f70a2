"""Tables in, calibrated predictions out: scikit-learn estimators built on `fit`.

Start with `Estimator.fit` in `estimators`. It encodes the table (`priorwise.tables`), finds its
groups and times (`dependence`), deals the rows into `folds`, and scales them (`features`).
`search` then fits a `linear` model and two
`networks`, each as an ensemble with one member for each fold. What depends on the kind of target
is a `task`: `regression`, with its `noise`, or `classification`. The task blends and calibrates
the ensembles on their held-out rows, and the result is a `model`, which `files` saves. For rows
in time, `drift` widens later predictions.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from priorwise.tabular.estimators import Classifier, Regressor, load

__all__ = ["Classifier", "Regressor", "load"]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that the command line reads a table before it loads torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.estimators"), name)


def __dir__() -> list[str]:
    return __all__
