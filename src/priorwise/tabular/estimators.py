"""The scikit-learn estimators: their parameters, their checks of the input, and their state."""

import dataclasses
import numbers
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor, nn

from priorwise._util.checks import count
from priorwise._util.devices import host_by_default
from priorwise._util.pickling import reduced
from priorwise._util.runtime import seeded_alone
from priorwise.data.order import aligned
from priorwise.errors import DataError, FileError, ObjectiveError
from priorwise.migrations.table_model import upgrade_pickled_estimator
from priorwise.objective.families import Dirac, as_family
from priorwise.objective.losses import Loss, as_loss
from priorwise.posterior.conformal import BY_CLASS, CalibratedRows, Calibration, check_count
from priorwise.posterior.files import decode, encode
from priorwise.posterior.grouping import group_names
from priorwise.posterior.prediction import Prediction
from priorwise.results import Posterior
from priorwise.tables import Encoded, Schema
from priorwise.tables.cells import MOST_CLASSES
from priorwise.tables.schema import NEW_GROUP
from priorwise.tabular import files
from priorwise.tabular.classification import Classification
from priorwise.tabular.dependence import Dependence
from priorwise.tabular.features import Features
from priorwise.tabular.folds import Rows
from priorwise.tabular.model import TableModel
from priorwise.tabular.neighbourhoods import Neighbourhoods
from priorwise.tabular.problem import Problem, Settings
from priorwise.tabular.regression import LikelihoodBlend, LikelihoodRegression, Regression
from priorwise.tabular.search import search
from priorwise.tabular.targets import for_each_target, side_by_side, target_columns
from priorwise.tabular.task import Task

_CHUNK_ROWS = 8_192
_FITTED_ATTRIBUTES = (
    "schema_",
    "model_",
    "classes_",
    "target_name_",
    "target_unit_",
    "calibration_",
)


class Estimator(BaseEstimator, ABC):
    """Ensembles of linear models, networks and boosted trees, blended and calibrated on folds.

    Args:
        loss: one of `pw.losses`, or a function. By default it suits the target.
        penalty: as for `pw.fit`. By default, a KL to the fan-in prior.
        family: each member's posterior family, as for `pw.fit`.
        factor: the penalty's weight. By default 0.1 for the networks, or 1 with a `penalty`.
        hidden: the widths of the networks' hidden layers. `()` leaves the linear model alone.
            With any of these first five, no other kind of model is tried.
        members: how many folds there are, each left out by one member of every ensemble.
        epochs: the most passes over the data for each network, and the most trees.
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

    def _known_target(self, y: np.ndarray) -> np.ndarray:
        """The target of further rows, as the fitted model takes it."""
        return self._read_target(y)[0]

    @abstractmethod
    def _task(self, rows: Rows, loss: Loss | None) -> Task:
        """The task for this loss, which is refused if it suits another kind of target."""

    @host_by_default()
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, time: Any = None
    ) -> Self:
        """Learns from a DataFrame or array. `y` may have a column for each of several targets.

        Args:
            sample_weight: how much each row counts.
            groups: the name of a column, or a value for each row, that says which rows belong
                together, such as one patient's. By default, a repeated id or near copies do.
            time: likewise, when each row was observed. By default, a column of dates says so.
                False turns either off.
        """
        if columns := target_columns(y):
            fits = (clone(self).fit(X, each, sample_weight, groups, time) for each in columns)
            return self.holding(list(fits))
        settings, X = self._settings(), _table(X)
        loss = None if self.loss is None else as_loss(self.loss)
        folds = count("The number of members", settings.particles or self.members, least=2)
        name = getattr(y, "name", None)
        y, sample_weight, groups, time = (_like(X, v) for v in (y, sample_weight, groups, time))
        y, weight = _target(y, len(X)), _weight(sample_weight, len(X))
        counted = slice(None) if weight.all() else weight > 0
        groups, time = (_by_row(*v, counted, len(X)) for v in (("groups", groups), ("time", time)))
        X, weight = X[counted], weight[counted]
        target, attributes = self._read_target(y[counted])
        schema = Schema.learn(X)
        inputs = schema.encode(X)
        found = Dependence.find(X, schema, inputs, target, groups, time)
        if found.group_column:
            schema = schema.with_groups(found.group_column, X)
            inputs = schema.encode(X)

        def fitted(inputs: Encoded, group: np.ndarray | None) -> TableModel:
            generator = np.random.default_rng(settings.seed)
            rows = Rows.deal(inputs, target, weight, folds, generator, group, found.time)
            if settings.particles and rows.folds < folds:
                raise DataError(
                    f"{settings.family!r} needs a row or a group for each particle to leave out. "
                    "Use fewer."
                )
            features, task = Features.learn(rows.inputs, generator), self._task(rows, loss)
            matrix = features.matrix(rows.inputs).astype(np.float32)
            problem = Problem(task, rows, features, settings, matrix)
            with seeded_alone(), torch.inference_mode(False), torch.enable_grad():
                return search(problem, schema, found.time_column)

        # Where it can be told whether a row's group was seen, each kind of row has its own model.
        places = schema.category_places(found.group_column)
        model = fitted(inputs, None if places else found.group)
        if places and not isinstance(model.blend, LikelihoodBlend):
            inputs.categories[:, places] = NEW_GROUP
            model = dataclasses.replace(model, newcomers=fitted(inputs, found.group))
        elif groups is None and found.group is not None and not found.group_column:
            numbers = model.features.matrix(inputs)[:, : inputs.numbers.shape[1]]
            near = Neighbourhoods.learn(numbers, found.group)
            if near and not isinstance(model.blend, LikelihoodBlend):
                seen = fitted(inputs, None)
                model = dataclasses.replace(seen, newcomers=model, neighbourhoods=near)

        # Only now, so that a fit which fails leaves the estimator as it was.
        self._forget()
        self.__dict__.update(attributes)
        self.schema_, self.model_ = schema, model
        self.target_name_ = None if name is None else str(name)
        self.target_unit_: str | None = None  # only the command line sees how y was written
        self.calibration_: Calibration | None = None
        return self

    def _forget(self) -> None:
        for name in (*_FITTED_ATTRIBUTES, "estimators_"):
            self.__dict__.pop(name, None)

    def holding(self, estimators: list[Self]) -> Self:
        """This estimator as one of several targets, from a fitted one for each."""
        self._forget()
        self.estimators_, self.schema_ = estimators, estimators[0].schema_
        if is_classifier(self):
            self.__dict__["classes_"] = [vars(each)["classes_"] for each in estimators]
        return self

    @property
    def by_target(self) -> list[Self]:
        """A fitted estimator for each target: `estimators_`, or else this one alone."""
        check_is_fitted(self)
        return getattr(self, "estimators_", [self])

    @host_by_default()
    def calibrate(self, X: Any, y: Any, by: Any = None) -> Self:
        """Makes the intervals or sets conformal, from rows that `fit` did not see.

        They then hold a new row's target with at least the probability asked for, if the row is
        exchangeable with these. `by` gives that coverage within each group: "class", a column's
        name or number, or a group for each row, which new rows must then come with too.
        """
        if hasattr(self, "estimators_"):
            if len(columns := target_columns(y)) != len(self.estimators_):
                raise DataError(f"y needs a column for each of {len(self.estimators_)} targets.")
            for each, column in zip(self.estimators_, columns, strict=True):
                each.calibrate(X, column, by)
            return self
        inputs, X = self._encode(X), _table(X)
        y, by = _target(_like(X, y), len(X)), _like(X, by)
        by = int(by) if isinstance(by, numbers.Integral) else by
        rule: Any = {"column": by} if isinstance(by, str | int) else None
        groups = None if rule or by is None else group_names(by)
        if is_classifier(self) and (rule == {"column": BY_CLASS} or groups == group_names(y)):
            rule, groups = BY_CLASS, None
        elif rule:
            groups = group_names(_column(X, by))
        target = self._known_target(y)
        held_out = [part.held_out(target[rows]) for rows, part in self._chunks(inputs)]
        self.calibration_ = Calibration.of(held_out, rule, groups)
        return self

    def _settings(self) -> Settings:
        hidden = self.hidden
        if hidden is not None:
            if not isinstance(hidden, tuple | list):
                raise ObjectiveError(
                    f"hidden must be the widths of the layers, such as (64, 64), not {hidden!r}."
                )
            hidden = tuple(count("Each of hidden", width) for width in hidden)
        by_name = isinstance(self.family, dict)
        family = self.family if by_name else as_family(self.family)
        chosen = any(choice is not None for choice in (self.loss, self.penalty, self.factor))
        return Settings(
            penalty=self.penalty,
            family=family,
            particles=None if by_name else family.particles,
            factor=self.factor,
            hidden=hidden,
            epochs=None if self.epochs is None else count("epochs", self.epochs),
            progress=self.progress,
            seed=int(check_random_state(self.random_state).randint(2**31)),
            exact=family == Dirac() and not chosen,
        )

    @property
    def posterior_(self) -> Posterior:
        """The posterior of the ensemble with the largest share, on scaled inputs and targets."""
        return self.model_.ensembles[0].posterior

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the rises in held-out loss when one column is shuffled."""
        return self._importances()[:, 0].mean(0)

    @property
    def feature_importances_std_(self) -> np.ndarray:
        """The standard errors of `feature_importances_`."""
        errors = self._importances()[:, 1]
        return np.linalg.norm(errors, axis=0) / len(errors)

    def _importances(self) -> np.ndarray:
        found = [each.model_.importances for each in self.by_target]
        if None in found:
            raise AttributeError("An earlier release saved no importances. Fit the model again.")
        return np.array(found)

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.schema_.named:
            raise AttributeError("The estimator was fitted on columns without names.")
        return np.array([column.name for column in self.schema_.columns], dtype=object)

    @for_each_target(list)
    @host_by_default()
    def predict_distribution(self, X: Any, by: Any = None) -> Prediction:
        """A priorwise prediction: with `log_prob`, `sample`, `metrics` and the rest."""
        inputs = self._encode(X)
        return self.model_.predict(inputs).with_calibration(self._calibrated(X, by))

    def _calibrated(self, X: Any, by: Any) -> CalibratedRows | None:
        """The calibration that applies to these rows. `by` holds their groups."""
        found, X = self.calibration_, _table(X)
        if found is None or not found.has_groups:
            if by is not None:
                raise ObjectiveError("`by` is for an estimator after calibrate(X, y, by=groups).")
            return CalibratedRows(found) if found else None
        by = found.by["column"] if by is None and found.by else by
        by = _column(X, by) if isinstance(by, str | numbers.Integral) else by
        groups = None if by is None else group_names(by)
        check_count(groups, len(X))
        return CalibratedRows(found, groups)

    def _encode(self, X: Any) -> Encoded:
        check_is_fitted(self)
        X = _table(X)
        if isinstance(X, np.ndarray) and X.shape[1] != self.n_features_in_:
            raise DataError(  # in the words that scikit-learn requires
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Give the columns that it was fitted on."
            )
        labels = list(getattr(X, "columns", ()))
        is_named, name = any(isinstance(label, str) for label in labels), type(self).__name__
        if is_named != self.schema_.named and not self.schema_.is_labelled_as([*map(str, labels)]):
            warnings.warn(  # in scikit-learn's words, which users filter by
                f"X {'has' if is_named else 'does not have valid'} feature names, but {name} was "
                f"fitted {'without' if is_named else 'with'} feature names",
                stacklevel=2,
            )
        return self.schema_.encode(X)

    def _chunks(self, inputs: Encoded) -> Iterator[tuple[slice, Prediction]]:
        """The prediction for each chunk of rows, since one holds every draw of all its rows."""
        for start in range(0, len(inputs.numbers), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            yield rows, self.model_.predict(inputs.take(rows))

    def _in_chunks(self, X: Any) -> Iterator[Prediction]:
        return (part for _, part in self._chunks(self._encode(X)))

    def _in_calibrated_chunks(self, X: Any, by: Any) -> Iterator[Prediction]:
        inputs, found = self._encode(X), self._calibrated(X, by)
        for rows, part in self._chunks(inputs):
            yield part.with_calibration(found and found.select(rows))

    @for_each_target("\n\n".join)
    def summary(self) -> str:
        """What the fit chose."""
        check_is_fitted(self)
        return str(self.model_) + (
            f"\nCoverage is {self.calibration_}." if self.calibration_ else ""
        )

    def save(self, path: str | os.PathLike) -> None:
        """Writes one file, with no pickle. An earlier file stays whole until the new one is."""
        states = [each._fitted_state(lambda p: encode(p.contents)) for each in self.by_target]
        files.write(path, self.get_params(deep=False), states)

    def _fitted_state(self, store: Callable[[Posterior], Any]) -> dict[str, Any]:
        """What `fit` learned, as files and pickles hold it. See `TableModel.to_state`."""
        conformal = self.calibration_ and self.calibration_.to_state()
        return {
            "target": self.target_name_,
            "unit": self.target_unit_,
            "classes": getattr(self, "classes_", None),
            "schema": self.schema_.to_state(),
            "conformal": conformal and conformal | {"scores": conformal["scores"].tolist()},
            **self.model_.to_state(store),
        }

    @host_by_default()
    def _set_fitted_state(
        self, state: Mapping[str, Any], restore: Callable[[Any, nn.Module], Posterior]
    ) -> None:
        self.target_name_, self.target_unit_ = state["target"], state["unit"]
        if state["classes"] is not None:
            self.classes_ = state["classes"]
        self.schema_ = Schema.from_state(state["schema"])
        self.model_ = TableModel.from_state(state, restore)
        self.calibration_ = (saved := state.get("conformal")) and Calibration.from_state(saved)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, "priorwise.tabular", self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        """The parameters and any attributes of the user's, with the versioned state among them."""
        attributes = super().__getstate__()
        state = {"version": files.FORMAT_VERSION}
        if "estimators_" in attributes:  # which are pickled in turn
            attributes = {k: v for k, v in attributes.items() if k not in _FITTED_ATTRIBUTES}
        elif "model_" in attributes:
            attributes = {k: v for k, v in attributes.items() if k not in _FITTED_ATTRIBUTES}
            # A network is rebuilt from its design, so the pickle need not name its class.
            state |= self._fitted_state(lambda posterior: _with_model(posterior, nn.Identity()))
        return attributes | {"_priorwise_state": state}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = upgrade_pickled_estimator(attributes)
        state = attributes.pop("_priorwise_state")
        if state["version"] > files.FORMAT_VERSION:
            raise FileError(
                f"This pickled estimator has format version {state['version']}, and this "
                f"priorwise reads up to {files.FORMAT_VERSION}. Upgrade priorwise."
            )
        super().__setstate__(attributes)
        if "posteriors" in state:
            self._set_fitted_state(state, _with_model)
        elif "estimators_" in attributes:
            self.holding(self.estimators_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class Regressor(RegressorMixin, Estimator):
    __doc__ = f"Predicts a quantity from a raw table, with its uncertainty.\n\n{Estimator.__doc__}"

    def _read_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        try:
            target = y.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(f"y must hold numbers ({error}). For labels, use Classifier.") from None
        if not np.isfinite(target).all():
            raise DataError("y holds NaN or infinity. Drop those rows.")
        return target, {}

    def _task(self, rows: Rows, loss: Loss | None) -> Task:
        if loss is None or loss.likelihood is None or loss.is_location_scale:
            return Regression(rows, loss)
        if loss.predicts_labels:
            raise ObjectiveError(f"{loss!r} is a loss for labels. Use Classifier.")
        return LikelihoodRegression(rows, loss)

    @for_each_target(side_by_side)
    @host_by_default()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of a new observation, and if asked its sd, with noise and model uncertainty."""
        if not return_std:
            return _joined(part.mean for part in self._in_chunks(X))
        return tuple(map(_joined, zip(*((p.mean, p.std) for p in self._in_chunks(X)), strict=True)))

    @for_each_target(side_by_side)
    @host_by_default()
    def predict_interval(
        self, X: Any, level: float = 0.9, by: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central interval that holds a new observation with this probability.

        After `calibrate` it is conformal, and `by` gives any groups that are not in `X`.
        """
        parts = self._in_calibrated_chunks(X, by)
        low, high = zip(*(part.interval(level) for part in parts), strict=True)
        return _joined(low), _joined(high)


class Classifier(ClassifierMixin, Estimator):
    __doc__ = f"Predicts a label from a raw table, with its probability.\n\n{Estimator.__doc__}"

    classes_: np.ndarray

    def _read_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        if y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all():
            raise DataError("Unknown label type: y is continuous or infinite. Use Regressor.")
        # Booleans and numbers that pandas holds as objects get their own type back.
        y = pd.Series(y).infer_objects().to_numpy() if y.dtype == object else y
        try:
            classes, codes = np.unique(y, return_inverse=True)
        except TypeError:
            raise DataError("y mixes kinds of label. Make them all text: y.astype(str).") from None
        if len(classes) == 1:
            raise DataError(
                f"y has only one class, {classes.tolist()[0]!r}. Give rows of two or more."
            )
        if len(classes) > MOST_CLASSES:
            raise DataError(
                f"y has {len(classes):,} classes, and the limit is {MOST_CLASSES:,}. Merge the "
                "rare ones, or use Regressor if y is a quantity."
            )
        return codes, {"classes_": classes}

    def _known_target(self, y: np.ndarray) -> np.ndarray:
        codes = pd.Index(self.classes_).get_indexer(y)
        if (codes < 0).any():
            raise DataError(
                f"y holds the label {y[codes < 0].tolist()[0]!r}, which the fit never saw, so no "
                "set could cover it. Fit with rows of every class."
            )
        return codes

    def _task(self, rows: Rows, loss: Loss | None) -> Task:
        if loss and loss.likelihood and (loss.has_binary_labels or not loss.predicts_labels):
            raise ObjectiveError(
                f"A Classifier has one logit for each class, which {loss!r} does not take. Use "
                "pw.losses.Categorical(), a robust loss around it, or a function of the logits."
            )
        return Classification(rows, loss)

    @for_each_target(list)
    @host_by_default()
    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`."""
        return _joined(part.probs for part in self._in_chunks(X))

    @for_each_target(list)
    @host_by_default()
    def predict_set(self, X: Any, level: float = 0.9, by: Any = None) -> np.ndarray:
        """For each row and each of `classes_`, whether it is in a set that holds the label.

        The set does so with probability `level`: by the model's own probabilities, or after
        `calibrate` whatever they are worth. `by` gives any groups that are not in `X`.
        """
        return _joined(part.sets(level) for part in self._in_calibrated_chunks(X, by))

    @for_each_target(side_by_side)
    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


def load(path: str | os.PathLike, *, loss: Any = None, family: Any = None) -> Any:
    """Opens a saved Regressor or Classifier.

    The file holds no code, so a `loss` or `family` of your own must be passed again.
    """

    def restore(content: bytes, network: nn.Module) -> Posterior:
        return Posterior(decode(content, path, network, loss, family))

    with files.explaining(path):
        parameters, states = files.read(path, {"loss": loss, "family": family})
        kind: Any = Regressor if states[0]["classes"] is None else Classifier
        estimators = [kind(**parameters) for _ in states]
        for estimator, state in zip(estimators, states, strict=True):
            estimator._set_fitted_state(state, restore)
    return kind(**parameters).holding(estimators) if len(states) > 1 else estimators[0]


def _with_model(posterior: Posterior, model: nn.Module) -> Posterior:
    return Posterior(dataclasses.replace(posterior.contents, model=model))


def _joined(parts: Iterable[Tensor]) -> np.ndarray:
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


def _like(X: Any, values: Any) -> Any:
    """A pandas object in the order of a frame that has the same index labels."""
    return aligned((X, values))[1] if hasattr(values, "iloc") else values


def _by_row(name: str, given: Any, counted: Any, rows: int) -> Any:
    """`groups` or `time`, with only the `counted` rows if it has a value for each."""
    if given is None or given is False or isinstance(given, str):
        return given
    if np.shape(given) != (rows,):
        raise DataError(
            f"`{name}` has shape {np.shape(given)}. Give a column's name, or a value for each of "
            f"the {rows} rows."
        )
    return pd.Series(given)[counted]


def _column(X: Any, key: Any) -> Any:
    """A table's column, by its name or else by its number."""
    names = list(getattr(X, "columns", ()))
    index = names.index(key) if key in names else key
    if isinstance(index, str) or not -X.shape[1] <= index < X.shape[1]:
        raise DataError(f"X has no column {key!r} to group by. Give `by` a group for each row.")
    return X.iloc[:, index] if names else X[:, index]


def _target(y: Any, rows: int) -> np.ndarray:
    """The target as an array, with a value for each row."""
    if y is None:
        raise DataError("The estimator requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series) and pd.api.types.is_extension_array_dtype(y):
        y = y.to_numpy(object)  # or nullable integers and booleans would become floats
    y = column_or_1d(y, warn=True)
    if len(y) != rows:
        raise DataError(f"X has {rows} rows but y has {len(y)}. Give one target for each row.")
    if missing := int(pd.isna(y).sum()):
        raise DataError(f"y is NaN or missing in {missing} of {rows} rows. Drop those rows.")
    return y


def _weight(sample_weight: Any, rows: int) -> np.ndarray:
    """Each row's weight, of which at least one is above 0."""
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
    return weight
