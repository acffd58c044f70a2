# TEMPORARY-SHIM
from priorwise.posterior.prediction.mixtures import RegressionPrediction as Quantities  # noqa
