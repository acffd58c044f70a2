"""Several targets: an estimator then holds one of its own kind for each, in `estimators_`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

_Method = TypeVar("_Method", bound=Callable[..., Any])


def target_columns(y: Any) -> list[Any]:
    """The columns of a `y` that has several, and otherwise none."""
    if isinstance(y, pd.DataFrame):
        return [column for _, column in y.items()] if y.shape[1] > 1 else []
    array = np.asarray(y)
    return list(array.T) if array.ndim == 2 and array.shape[1] > 1 else []


def for_each_target(join: Callable[[list[Any]], Any]) -> Callable[[_Method], _Method]:
    """Makes a method call each target's estimator, if there are several, and `join` the results."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not hasattr(self, "estimators_"):
                return method(self, *args, **kwargs)
            return join([method(each, *args, **kwargs) for each in self.estimators_])

        return cast(_Method, call)

    return decorate


def side_by_side(results: list[Any]) -> Any:
    """Arrays as the columns of one, or tuples of arrays as a tuple of such."""
    if isinstance(results[0], tuple):
        return tuple(map(np.column_stack, zip(*results, strict=True)))
    return np.column_stack(results)
