"""Tables in, calibrated predictions out: scikit-learn estimators built on `fit`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from priorwise.tabular.classifier import Classifier as Classifier
    from priorwise.tabular.files import load as load
    from priorwise.tabular.regressor import Regressor as Regressor

# Names load on first use, so that tables can be read without torch.
_HOMES = {"Classifier": "classifier", "Regressor": "regressor", "load": "files"}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
