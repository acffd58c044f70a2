"""The errors that priorwise raises. Each message names the cause and the remedy."""

import inspect
import warnings
from typing import Any


class PriorwiseError(ValueError):
    """Base of every error that a user can put right."""


class FormulaError(PriorwiseError):
    """A formula cannot be read, or is past a limit."""


class ObjectiveError(PriorwiseError):
    """A loss, penalty, family or setting has no meaning, alone or with the others."""


class DataError(PriorwiseError):
    """The data do not fit the model or the loss."""


class ModelError(PriorwiseError):
    """The module cannot be trained as it stands."""


class FileError(PriorwiseError):
    """A saved posterior cannot be read or written, or belongs to another model."""


class DivergenceError(PriorwiseError, FloatingPointError):
    """Training met NaN or infinity. `posterior` is the last good state."""

    def __init__(self, message: str, posterior: Any = None) -> None:
        super().__init__(message)
        self.posterior = posterior


def warn(message: str) -> None:
    """Issues a warning that points at the user's line, however deep in priorwise it arose."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("priorwise.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
