"""The calculus between penalties and priors: formulas in, formulas out.

A penalty r(mu, sigma) on a posterior q is Bayesian if r + K = KL(q, prior) for some prior and
constant K. `kl` and `derive` go from a prior to its penalty, `analyse` goes back, and `solve` fills
in the unknown parts of a penalty. Start with `analyse`, in `theorems/verdict.py`.

Each part imports only those above it, and none imports torch or SciPy:

- `formula/` parses, prints and evaluates formulas.
- `families.py` describes the variational families.
- `analysis/` finds limits, singularities, integrals and expectations.
- `custom_families.py` derives a family from a density or a characteristic function.
- `theorems/` applies the results of Wolinski, Charpiat and Ollivier, "An Equivalence between
  Bayesian Priors and Penalties in Variational Inference", whose numbering is used throughout.
- `account/` knows regularisers by name, and puts an analysis in plain words: `explain`.
"""

from priorwise.calculus.account.regularisers import REGULARISERS
from priorwise.calculus.account.wording import Account, explain
from priorwise.calculus.analysis.normaliser import log_normaliser
from priorwise.calculus.custom_families import from_characteristic, from_density
from priorwise.calculus.families import FAMILY_NAMES, Family, gamma, get_family, student_t
from priorwise.calculus.formula.deadline import TIME_LIMIT
from priorwise.calculus.formula.grammar import FUNCTIONS
from priorwise.calculus.formula.parser import parse
from priorwise.calculus.formula.printer import to_latex, to_text
from priorwise.calculus.formula.symbols import MU, SIGMA, THETA, U, Z
from priorwise.calculus.theorems.divergence import Derivation, derive, kl
from priorwise.calculus.theorems.results import Analysis, Check, Divergence
from priorwise.calculus.theorems.templates import Solution, solve
from priorwise.calculus.theorems.verdict import analyse, analyse_kl

__all__ = [
    "FAMILY_NAMES",
    "FUNCTIONS",
    "MU",
    "REGULARISERS",
    "SIGMA",
    "THETA",
    "TIME_LIMIT",
    "Account",
    "Analysis",
    "Check",
    "Derivation",
    "Divergence",
    "Family",
    "Solution",
    "U",
    "Z",
    "analyse",
    "analyse_kl",
    "derive",
    "explain",
    "from_characteristic",
    "from_density",
    "gamma",
    "get_family",
    "kl",
    "log_normaliser",
    "parse",
    "solve",
    "student_t",
    "to_latex",
    "to_text",
]
