"""The divergences to a prior other than the KL. Each is a `Penalty`.

Start with `base.py`, which chooses between a closed form and quadrature for each parameter.
`target.py` answers questions about the prior, and every other file holds one kind of divergence.

These pairs of a family and a prior have closed forms. A prior counts as Gaussian by its density.

- Gaussian and Gaussian: all.
- Log-normal and log-normal: all but `Fisher`, `Wasserstein` and `MMD`.
- Gaussian or log-normal, and any prior: `ReverseKL`, and `Jeffreys` as far as the KL has one.
- Dirac or any location family: `Wasserstein`, and `Fisher` if the log-prior is a polynomial.
- Dirac and Gaussian: `MMD`.
- Full or low rank: `ReverseKL`, `Jeffreys` and `Fisher` for any prior, and `Renyi`, `Gamma` and
  `Wasserstein` for a Gaussian one.

To be finite at some scale:

- All but `Wasserstein` and `MMD` need a family with a density, and all but `Fisher` a proper prior.
- `ReverseKL` and `Jeffreys` need a family that covers the prior's support and tails.
- `Renyi` and `Alpha` above 1, and `Beta` and `Gamma` below 1, need a prior that covers the
  family's.
- `Beta` and `Gamma` need a prior whose power has a finite integral.
- `Fisher` needs no jump, pole or sharp cusp, and `Wasserstein` a prior with a variance.
"""

from priorwise.objective.divergences.fisher import Fisher
from priorwise.objective.divergences.mmd import MMD
from priorwise.objective.divergences.powers import Alpha, Beta, Gamma, Renyi
from priorwise.objective.divergences.reverse import Jeffreys, ReverseKL
from priorwise.objective.divergences.wasserstein import Wasserstein

__all__ = [
    "MMD",
    "Alpha",
    "Beta",
    "Fisher",
    "Gamma",
    "Jeffreys",
    "Renyi",
    "ReverseKL",
    "Wasserstein",
]
