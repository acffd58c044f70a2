"""The result of a fit, and all that it does by itself: draws, predictions, metrics and files.

Start with `base.py` for the methods, and `contents.py` for what a posterior holds. A prediction
has three stages, which `predictor.py` joins:

1. `sampler.py` draws the weights.
2. `outputs.py` runs the model at those draws, through a runner.
3. `prediction/` summarises the outputs over the draws.

`conformal.py` calibrates any prediction's intervals and sets, within the groups of `grouping.py`.
`generation.py` has a language model write text at each draw.
"""

from priorwise.posterior.base import BasePosterior
from priorwise.posterior.prediction import Prediction

__all__ = ["BasePosterior", "Prediction"]
