"""A fitted result: draws, predictions, metrics and the file format."""

from priorwise.posterior.base import BasePosterior
from priorwise.posterior.prediction import Prediction

__all__ = ["BasePosterior", "Prediction"]
