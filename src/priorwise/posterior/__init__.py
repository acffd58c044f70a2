"""A fitted result: draws, predictions, metrics and the file format."""

from priorwise.posterior.posterior import Posterior, load
from priorwise.posterior.prediction import Prediction

__all__ = ["Posterior", "Prediction", "load"]
