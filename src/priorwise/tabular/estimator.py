"""What the regressor and the classifier share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d

from priorwise._util.checks import count
from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.families import Dirac, Particles, as_family
from priorwise.objective.losses import Loss, as_loss
from priorwise.posterior.prediction import Prediction
from priorwise.results import Posterior
from priorwise.tables import Encoded, Schema
from priorwise.tabular.features import Features
from priorwise.tabular.quantities import side_by_side
from priorwise.tabular.rows import Rows, take
from priorwise.tabular.search import Search, Settings
from priorwise.tabular.task import Task

_CHUNK_ROWS = 8_192


class Estimator(BaseEstimator, ABC):
    """Ensembles of a linear model and two kinds of network, blended and calibrated on folds.

    Args:
        loss: one of `pw.losses`, or a function. By default it suits the target.
        penalty: as for `pw.fit`. By default, a KL to the fan-in prior.
        family: each member's posterior family, as for `pw.fit`.
        factor: the penalty's weight. By default 0.1 for the networks, or 1 with a `penalty`.
        hidden: the widths of the networks' hidden layers. `()` leaves the linear model alone.
        members: how many folds there are, each left out by one member of every ensemble.
        epochs: the most passes over the data for each model. By default it suits their size.
        random_state: fixes the result.
        progress: whether to show progress on standard error.
    """

    def __init__(
        self,
        *,
        loss: Any = None,
        penalty: Any = None,
        family: Any = "dirac",
        factor: float | None = None,
        hidden: Any = None,
        members: int = 8,
        epochs: int | None = None,
        random_state: Any = None,
        progress: bool = False,
    ) -> None:
        self.loss, self.penalty, self.family, self.factor = loss, penalty, family, factor
        self.hidden, self.members, self.epochs = hidden, members, epochs
        self.random_state, self.progress = random_state, progress

    @abstractmethod
    def _read_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """The target as numbers, and the attributes that it sets."""

    @abstractmethod
    def _task(self, rows: Rows, loss: Loss | None) -> Task: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns from a DataFrame or array. Weights say how much each row counts."""
        settings, X = self._settings(), _table(X)
        loss = None if self.loss is None else as_loss(self.loss)
        family = settings.family
        folds = family.count if isinstance(family, Particles) else self.members
        folds = count("The number of members", folds, least=2)
        name, (y, weight) = getattr(y, "name", None), _target_and_weight(len(X), y, sample_weight)
        counted = slice(None) if weight.all() else weight > 0
        target, attributes = self._read_target(y[counted])
        schema = Schema.learn(X[counted])

        generator = np.random.default_rng(settings.seed)
        rows = Rows.deal(schema.encode(X[counted]), target, weight[counted], folds, generator)
        if isinstance(family, Particles) and rows.folds < folds:
            raise DataError(f"{family!r} needs a row for each particle to leave out. Use fewer.")
        features, task = Features.learn(rows.inputs, generator), self._task(rows, loss)
        with torch.inference_mode(False), torch.enable_grad():
            ensembles, blend = Search(task, rows, features, settings).run()

        # Only now, so that a fit which fails leaves the estimator as it was.
        self.__dict__.update(attributes)
        self.schema_, self.features_, self.blend_ = schema, features, blend
        self.ensembles_ = ensembles
        self.target_name_ = None if name is None else str(name)
        self.target_unit_: str | None = None  # only the command line sees how y was written
        return self

    def _settings(self) -> Settings:
        hidden = self.hidden
        if hidden is not None:
            if not isinstance(hidden, tuple | list):
                raise ObjectiveError(
                    f"hidden must be the widths of the layers, such as (64, 64), not {hidden!r}."
                )
            hidden = tuple(count("Each of hidden", width) for width in hidden)
        family = self.family if isinstance(self.family, dict) else as_family(self.family)
        chosen = any(choice is not None for choice in (self.loss, self.penalty, self.factor))
        return Settings(
            self.penalty,
            family,
            self.factor,
            hidden,
            None if self.epochs is None else count("epochs", self.epochs),
            self.progress,
            seed=int(check_random_state(self.random_state).randint(2**31)),
            exact=type(family) is Dirac and not chosen,
        )

    @property
    def posterior_(self) -> Posterior:
        """That of the ensemble with the largest share. It works on scaled inputs and targets."""
        return self.ensembles_[0].posterior

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.schema_.named:
            raise AttributeError("The estimator was fitted on columns without names.")
        return np.array([column.name for column in self.schema_.columns], dtype=object)

    def predict_distribution(self, X: Any) -> Prediction:
        """A priorwise prediction: with `log_prob`, `sample`, `metrics` and the rest."""
        return self._prediction(self._encode(X))

    def _encode(self, X: Any) -> Encoded:
        check_is_fitted(self)
        X = _table(X)
        if isinstance(X, np.ndarray) and X.shape[1] != self.n_features_in_:
            raise DataError(  # in the words that scikit-learn requires
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Give the columns that it was fitted on."
            )
        return self.schema_.encode(X)

    def _in_chunks(self, X: Any) -> Iterator[Prediction]:
        """A prediction holds every draw, so a long table is summarised a part at a time."""
        inputs = self._encode(X)
        for start in range(0, len(inputs.numbers), _CHUNK_ROWS):
            yield self._prediction(take(inputs, slice(start, start + _CHUNK_ROWS)))

    def _prediction(self, inputs: Encoded) -> Prediction:
        matrix = self.features_.matrix(inputs)
        outputs = [ensemble.outputs(self.features_, matrix) for ensemble in self.ensembles_]
        distance = torch.from_numpy(self.features_.distance(inputs))
        return self.blend_.predict(side_by_side(outputs), distance, self.posterior_)

    def summary(self) -> str:
        """What the fit chose."""
        check_is_fitted(self)
        shares = zip(self.blend_.shares, self.ensembles_, strict=True)
        return "\n".join(
            [
                f"Ensembles of {self.posterior_.members} members, with {self.blend_}:",
                *(f"{share:5.0%} {ensemble}" for share, ensemble in shares),
            ]
        )

    def save(self, path: str | os.PathLike) -> None:
        """Writes one file, with no pickle. An earlier file stays whole until the new one is."""
        from priorwise.tabular.files import write  # which needs the subclasses

        check_is_fitted(self)
        write(path, self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def joined(parts: Any) -> np.ndarray:
    return torch.cat(list(parts)).numpy()


def _table(X: Any) -> Any:
    """A DataFrame with rows and columns, or else such an array."""
    if sparse.issparse(X):
        raise DataError("The table is sparse, and only dense ones are read. Call its toarray().")
    X = X.to_pandas() if hasattr(X, "to_pandas") else X
    if not hasattr(X, "iloc") or X.ndim != 2:
        return check_array(X, dtype=None, ensure_all_finite=False)
    if X.empty:
        raise DataError(f"The table is empty: its shape is {X.shape}. Give it rows and columns.")
    return X


def _target_and_weight(rows: int, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
    if y is None:
        raise DataError("The estimator requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series) and pd.api.types.is_extension_array_dtype(y):
        y = y.to_numpy(object)  # or nullable integers and booleans would become floats
    y = column_or_1d(y, warn=True)
    if len(y) != rows:
        raise DataError(f"X has {rows} rows but y has {len(y)}. Give one target for each row.")
    if missing := int(pd.isna(y).sum()):
        raise DataError(f"y is NaN or missing in {missing} of {rows} rows. Drop those rows.")
    weight = np.ones(rows) if sample_weight is None else np.asarray(sample_weight, np.float64)
    weight = np.full(rows, weight) if weight.ndim == 0 else weight
    if (
        weight.shape != (rows,)
        or not (np.isfinite(weight) & (weight >= 0)).all()
        or not weight.any()
    ):
        raise DataError(
            f"sample_weight must hold one finite number for each of the {rows} rows: none "
            "negative, and not every weight zero."
        )
    return y, weight
