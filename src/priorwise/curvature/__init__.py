"""A network's linearisation in its weights, and the Gaussian that the loss's curvature gives.

Start with `gaussian.py`, whose `linearise` turns a trained model and its data into a block of the
linearised family. It takes each row's derivatives from `jacobians.py`, which reads most of them
off `layers.py`, and leaves the linear algebra to `exact.py` or `kronecker.py`. `marginals.py` has
the covariance of the outputs under such a block, and `objective/spectral.py` what a block holds.
`priors.py` reads a prior off a penalty, and `evidence.py` scores that prior's scale.
"""

from priorwise.curvature.gaussian import linearise
from priorwise.curvature.jacobians import Jacobians, RowGradients
from priorwise.curvature.marginals import MOST_OUTPUTS, output_moments
from priorwise.curvature.priors import GaussianPrior, prior_of

__all__ = [
    "MOST_OUTPUTS",
    "GaussianPrior",
    "Jacobians",
    "RowGradients",
    "linearise",
    "output_moments",
    "prior_of",
]
