"""What a posterior says about new inputs."""

from priorwise.posterior.prediction.base import Prediction
from priorwise.posterior.prediction.choice import prediction

__all__ = ["Prediction", "prediction"]
