"""The calculus between penalties and priors: formulas in, formulas out. It never imports torch."""

from priorwise.calculus.analysis import Analysis, Check
from priorwise.calculus.derivation import Derivation, derive
from priorwise.calculus.divergence import Divergence, kl
from priorwise.calculus.explain import TIME_LIMIT, analyse, analyse_kl
from priorwise.calculus.families import FAMILY_NAMES, Family, gamma, get_family, student_t
from priorwise.calculus.functions import FUNCTIONS
from priorwise.calculus.normaliser import log_normaliser
from priorwise.calculus.own_family import from_characteristic, from_density
from priorwise.calculus.parser import parse
from priorwise.calculus.printer import to_latex, to_text
from priorwise.calculus.solution import Solution, solve
from priorwise.calculus.symbols import MU, SIGMA, THETA, U, Z

__all__ = [
    "FAMILY_NAMES",
    "FUNCTIONS",
    "MU",
    "SIGMA",
    "THETA",
    "TIME_LIMIT",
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
