"""Earlier releases' posteriors: the file format's versions 1 and 2, and 0.3.0's pickles."""

from typing import Any

# Contents, Predictor, Prediction, Diagnostics and export.Ensemble are still where 0.3.0 had them.
PICKLED_CLASSES: dict[str, str | None] = {
    "network.batches.Batch": "data.batches.Batch",
    "network.padding.Padding": "models.inspection.padding.Padding",
    "network.precision.Precision": "models.precision.Precision",
    "network.quick_layers.QuickForward": "models.fast_cpu.FastForward",
    "network.replica._stay": "models.replica.do_nothing",
    "network.statistical.Model": "models.statistical.Model",
    "network.statistical.Positive": "models.statistical.Positive",
    "posterior.posterior.Posterior": "results.Posterior",
    "posterior.prediction.classes.Binary": "posterior.prediction.mixtures.BinaryPrediction",
    "posterior.prediction.classes.Classes": "posterior.prediction.mixtures.ClassPrediction",
    "posterior.prediction.quantities.Quantities": (
        "posterior.prediction.mixtures.RegressionPrediction"
    ),
    "posterior.prediction.tiles.Held": "posterior.outputs.HeldOutputs",
    "posterior.record.Epoch": "posterior.contents.Epoch",
    "posterior.record.Record": "posterior.contents.Record",
}

# What 0.3.0's Posterior kept, and cached, besides any attributes of the user's.
_POSTERIOR_ATTRIBUTES = frozenset(
    {"contents", "blocks", "loss", "record", "learned", "mean", "std", "_names", "_predictor"}
)


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """A saved posterior's header, in the current version."""
    if header["version"] < 2:
        for block in header["blocks"]:
            block["sites"] = [{"pretrained": False} | site for site in block["sites"]]
    if header["version"] < 3:
        header["behaviour"] = None
    return header


def upgrade_pickled_posterior(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled Posterior's state, in the current version. 0.3.0 pickled its attributes."""
    if "_predictor" not in state:
        return state
    contents = vars(state["contents"])
    return {
        "version": 2,
        "contents": contents | {"record": vars(contents["record"])},
        "attributes": {k: v for k, v in state.items() if k not in _POSTERIOR_ATTRIBUTES},
    }


def upgrade_pickled_model(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled `Model`'s state, in the current version. 0.3.0 pickled its attributes."""
    if "_positive" not in state:
        return state
    module = dict(state)
    function = module.pop("_function", None) or module["_modules"]["_function"]
    positive = module.pop("_positive")
    return {"version": 1, "function": function, "positive": positive, "module": module}
