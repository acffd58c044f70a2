"""Tables in, calibrated predictions out: scikit-learn estimators built on `fit`.

Start with `Estimator.fit` in `estimators`. It encodes the table (`priorwise.tables`), finds its
groups and times (`dependence`), deals the rows into `folds`, and scales them (`features`).
`search` then fits several kinds of model to that `problem`, each with one member for each fold:
`network_fits` has the `linear` models and the `networks`, and `tree_fits` the `boosting`. What
depends on the kind of target is a `task`: `regression`, with its `noise`, or `classification`. The
task blends and calibrates them on their held-out rows, and the result is a `model`, which `files`
saves. `novelty` widens predictions in gaps, and `drift` those after the last time.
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
