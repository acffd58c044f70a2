"""The last stage of a prediction: summaries of the model's outputs over the draws.

Start with `base.py`, which lists all that a `Prediction` can be asked. `mixtures.py` has the
answers that need a likelihood.
"""

from priorwise.posterior.prediction.base import Prediction
from priorwise.posterior.prediction.mixtures import prediction

__all__ = ["Prediction", "prediction"]
