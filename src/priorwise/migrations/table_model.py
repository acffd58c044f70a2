"""Earlier releases' table models: the file format's version 1, and 0.3.0's pickled estimators."""

from typing import Any

# Features, Number, Category, Design, Network, Expansion and Noise are still where 0.3.0 had them.
PICKLED_CLASSES: dict[str, str | None] = {
    "tabular.classifier.Classifier": "tabular.Classifier",
    "tabular.regressor.Regressor": "tabular.Regressor",
    "tabular.bounds.Bounded": "tabular.regression.BoundedPrediction",
    "training.factor.heuristic.Heuristic": "Heuristic",  # as an estimator's `factor`
    "tabular.ensemble.Ensemble": None,
    "tabular.labels.Odds": None,
    "tabular.own_likelihood.AsFitted": None,
    "tabular.quantities.Spread": None,
    "tabular.tables.columns.Column": None,
    "tabular.tables.parsing.Spelling": None,
    "tabular.tables.schema.Schema": None,
}

_BLEND_NAMES = {"AsFitted": "as-fitted", "Odds": "odds", "Spread": "spread"}


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """A fitted estimator's state, from a file or a pickle, in the current version."""
    if state["version"] < 2:
        state = state | {"version": 2, "unit": None}
        if state["blend"] == "spread":
            state["calibration"] = state["calibration"] | {"bounds": [None, None]}
    return state


def upgrade_pickled_estimator(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of what a pickled estimator holds, in the current version."""
    attributes = dict(attributes)
    if "_priorwise_state" not in attributes:  # 0.3.0 pickled its attributes
        fitted = _take_fitted_state(attributes) if "ensembles_" in attributes else {}
        attributes["_priorwise_state"] = {"version": 2, **fitted}
    attributes["_priorwise_state"] = upgrade_state(attributes["_priorwise_state"])
    return attributes


def _take_fitted_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Removes 0.3.0's fitted attributes, and returns them as version 2 of the state.

    That version's keys are the names that the attributes' fields then had.
    """
    schema, features = attributes.pop("schema_"), vars(attributes.pop("features_"))
    ensembles, blend = attributes.pop("ensembles_"), attributes.pop("blend_")
    columns = [vars(column) | {"spelling": vars(column.spelling)} for column in schema.columns]
    return {
        "target": attributes.pop("target_name_"),
        "unit": attributes.pop("target_unit_"),
        "classes": attributes.pop("classes_", None),
        "schema": {"columns": columns, "named": schema.named},
        "features": {kind: [*map(vars, features[kind])] for kind in ("numbers", "categories")},
        "ensembles": [vars(ensemble.design) for ensemble in ensembles],
        "blend": _BLEND_NAMES[type(blend).__name__],
        "calibration": vars(blend),
        "posteriors": [ensemble.posterior for ensemble in ensembles],
    }
